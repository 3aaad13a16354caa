"""The matrix decompositions in JAX's terms. `numpy/linalg.py` says what each one means."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tpuapps.backends.base import Raw


def _lu(stack: Raw) -> tuple[Raw, Raw, Raw]:
    packed, pivots, order = lax.linalg.lu(stack)
    return packed, order, jnp.sum(pivots != lax.iota(pivots.dtype, pivots.shape[1])[None], 1, jnp.int32)


def _svd(stack: Raw, vectors: bool, complete: bool) -> tuple[Raw, ...]:
    factors = lax.linalg.svd(stack, full_matrices=complete, compute_uv=vectors)
    return tuple(factors) if vectors else (factors,)


def _in_turns(decompose: Callable[..., Any], *stacks: Raw, at_once: int = 0, **options: bool) -> Any:
    """Decompose no more than `at_once` matrices in one call, if that is given, even in a batch of stacks."""
    whole = functools.partial(decompose, **options)
    if not at_once:
        return whole(*stacks)

    @jax.custom_batching.custom_vmap
    def few(*stacks: Raw) -> Any:
        count = len(stacks[0])
        if count <= at_once:
            return whole(*stacks)
        trips = -(-count // at_once)
        padded = (jnp.pad(x, [(0, -count % trips), (0, 0), (0, 0)]) for x in stacks)
        with jax.disable_jit(False):  # or the loop is unrolled
            results = lax.map(lambda xs: whole(*xs), [x.reshape(trips, -1, *x.shape[1:]) for x in padded])
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], results)

    @few.def_vmap
    def merged(size: int, is_mapped: list[bool], *stacks: Raw) -> Any:
        batch = [x if flag else lax.broadcast(x, [size]) for x, flag in zip(stacks, is_mapped, strict=True)]
        results = few(*(lax.collapse(x, 0, 2) for x in batch))
        split = jax.tree.map(lambda x: x.reshape(*batch[0].shape[:2], *x.shape[1:]), results)
        return split, jax.tree.map(lambda _: True, split)

    return few(*stacks)


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "lu": _lu,
    "cholesky": lambda stack: lax.linalg.cholesky(stack, symmetrize_input=False),
    "solve_triangular": lambda stack, right, lower: lax.linalg.triangular_solve(
        stack, right, left_side=True, lower=lower
    ),
    "qr": lambda stack, complete: tuple(lax.linalg.qr(stack, full_matrices=complete)),
    "eigh": lambda stack: tuple(lax.linalg.eigh(stack, symmetrize_input=False))[::-1],
    "eig": lambda stack: tuple(lax.linalg.eig(stack, compute_left_eigenvectors=False)),
    "svd": _svd,
}
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_in_turns, function) for name, function in _DECOMPOSITIONS.items()},
    "top_k": lambda x, count: tuple(lax.top_k(x, count)),
}
