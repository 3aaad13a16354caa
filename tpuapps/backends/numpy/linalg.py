"""The matrix decompositions, by LAPACK. This is their reference definition.

Operands are stacks (batch, rows, columns) of real or complex floats with no empty axis. None of these raises
for a singular or indefinite matrix, since compiled code cannot: the result shows it.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np


def _lu(stack: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both factors packed in one matrix, the order of rows that they multiply to, and the number of swaps."""
    from scipy.linalg import get_lapack_funcs

    factor = get_lapack_funcs("getrf", (stack,))
    packed, pivots = map(np.stack, zip(*(factor(matrix)[:2] for matrix in stack), strict=True))
    batch = np.arange(len(stack))
    order = np.tile(np.arange(stack.shape[1], dtype=np.int32), (len(stack), 1))
    for row, pivot in enumerate(pivots.T):
        order[batch, row], order[batch, pivot] = order[batch, pivot], order[batch, row]
    swaps = np.sum(pivots != np.arange(pivots.shape[1]), axis=1)
    return packed, order, np.asarray(swaps, np.int32)


def _cholesky(stack: np.ndarray) -> np.ndarray:
    """The lower factor. Its diagonal is positive only if the matrix is positive definite."""
    factors = np.full_like(stack, np.nan)
    for factor, matrix in zip(factors, stack, strict=True):
        with contextlib.suppress(np.linalg.LinAlgError):
            factor[...] = np.linalg.cholesky(matrix)
    return factors


def _solve_triangular(stack: np.ndarray, right: np.ndarray, lower: bool) -> np.ndarray:
    """Reads only the named triangle."""
    from scipy.linalg import get_blas_funcs

    solve = get_blas_funcs("trsm", (stack,))
    return np.stack(
        [solve(1, matrix, sides, lower=lower) for matrix, sides in zip(stack, right, strict=True)]
    )


def _svd(stack: np.ndarray, vectors: bool, complete: bool) -> tuple[np.ndarray, ...]:
    factors = np.linalg.svd(stack, full_matrices=complete, compute_uv=vectors)  # type: ignore[call-overload]
    return tuple(factors) if vectors else (factors,)


def _eig(stack: np.ndarray) -> tuple[np.ndarray, ...]:
    """Complex results, also where every eigenvalue is real."""
    return tuple(part.astype(np.result_type(stack, np.complex64)) for part in np.linalg.eig(stack))


def _top_k(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The largest values along the last axis and their positions: descending, and equal ones in order."""
    positions = np.argsort(-x, axis=-1, kind="stable")[..., :count]
    return np.take_along_axis(x, positions, -1), positions.astype(np.int32)


PRIMITIVES: dict[str, Callable[..., Any]] = {
    "lu": _lu,
    "cholesky": _cholesky,
    "solve_triangular": _solve_triangular,
    "qr": lambda stack, complete: tuple(np.linalg.qr(stack, "complete" if complete else "reduced")),
    "eigh": lambda stack: tuple(np.linalg.eigh(stack)),
    "eig": _eig,
    "svd": _svd,
    "top_k": _top_k,
}
