"""The matrix decompositions in JAX's terms. `numpy/linalg.py` says what each one means."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from tpuapps.backends.base import Raw


def _lu(stack: Raw) -> tuple[Raw, Raw, Raw]:
    packed, pivots, order = lax.linalg.lu(stack)
    return packed, order, jnp.sum(pivots != lax.iota(pivots.dtype, pivots.shape[1])[None], 1, jnp.int32)


def _svd(stack: Raw, vectors: bool, complete: bool) -> tuple[Raw, ...]:
    factors = lax.linalg.svd(stack, full_matrices=complete, compute_uv=vectors)
    return tuple(factors) if vectors else (factors,)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "lu": _lu,
    "cholesky": lambda stack: lax.linalg.cholesky(stack, symmetrize_input=False),
    "solve_triangular": lambda stack, right, lower: lax.linalg.triangular_solve(
        stack, right, left_side=True, lower=lower
    ),
    "qr": lambda stack, complete: tuple(lax.linalg.qr(stack, full_matrices=complete)),
    "eigh": lambda stack: tuple(lax.linalg.eigh(stack, symmetrize_input=False))[::-1],
    "eig": lambda stack: tuple(lax.linalg.eig(stack, compute_left_eigenvectors=False)),
    "svd": _svd,
    "top_k": lambda x, count: tuple(lax.top_k(x, count)),
}
