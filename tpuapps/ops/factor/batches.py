"""Batches of matrices from the caller: checking shapes, flattening leading axes, and naming failures.

`tpuapps.linalg` and `tpuapps.numpy.linalg` both go through here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tpuapps import core
from tpuapps.ops.operands import cast, is_tracing, namespace

# Results by name, each with one entry for each matrix.
Parts = dict[str, Any]


def check_matrices(function: str, name: str, x: Any, *, square: bool, error: type[Exception]) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        wanted = "a square matrix" if square else "a matrix"
        raise error(f"{function}: {name} must be {wanted} or a batch of them, but has shape {x.shape}.")


def check_rank_tolerances(tol: Any, rtol: Any) -> None:
    if tol is not None and rtol is not None:
        raise ValueError("linalg.matrix_rank takes tol or rtol, not both.")


def _batch_shape(function: str, *arrays: Any) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in arrays)
        raise ValueError(f"{function}: the batch axes of shapes {shapes} do not broadcast.") from None


def _broadcast(x: Any, leading: tuple[int, ...]) -> Any:
    return x if x.shape[:-2] == leading else namespace(x).broadcast_to(x, leading + x.shape[-2:])


def over_batches(function: str, run: Callable[..., Parts], *arrays: Any) -> Parts:
    """Call `run` with each array as (batch, rows, columns), and give its results the arrays' leading axes."""
    leading = _batch_shape(function, *arrays)
    parts = run(*(_broadcast(x, leading).reshape(math.prod(leading), *x.shape[-2:]) for x in arrays))
    return {name: part.reshape(leading + part.shape[1:]) for name, part in parts.items()}


def over_right_sides(function: str, solve: Callable[[Any, Any], Parts], a: Any, b: Any) -> Parts:
    """Call `solve` with `b` as columns. Each matrix of `a` is factored once, however `b` broadcasts."""
    size, dtype = a.shape[-1], np.result_type(a.dtype, b.dtype)
    right = b[:, None] if b.ndim == 1 else b
    if right.ndim < 2 or right.shape[-2] != size:
        raise ValueError(
            f"{function}: a has shape {a.shape}, so b must be ({size},) or (..., {size}, k), but it is "
            f"{b.shape}. For a batch of vectors, pass b[..., None]."
        )
    a, right, leading = cast(a, dtype), cast(right, dtype), _batch_shape(function, a, right)
    own = (1,) * (len(leading) + 2 - a.ndim) + a.shape[:-2]
    if own == leading:
        parts = solve(a, right)
        return {**parts, "solution": parts["solution"][..., 0]} if b.ndim == 1 else parts
    shared = [axis for axis, count in enumerate(own) if count != leading[axis]]
    among_columns = range(-len(shared) - 1, -1)
    moved = namespace(right).moveaxis(_broadcast(right, leading), shared, among_columns)
    parts = solve(a, moved.reshape(*a.shape[:-1], math.prod(moved.shape[among_columns[0] :])))
    solution = parts["solution"].reshape(moved.shape)
    return {**parts, "solution": namespace(solution).moveaxis(solution, among_columns, shared)}


def refuse(function: str, failed: Any, fault: str, remedy: str) -> None:
    """Raise if any matrix failed. Under `ta.jit`, once the program has run."""
    if not is_tracing():
        if np.asarray(failed).any():
            raise LinAlgError(f"{function}: {name_matrices(np.asarray(failed))} {fault}. {remedy}")
    elif failed.size:
        first = core.astype(core.argmax(core.reshape(failed, (-1,)), 0), np.float64)
        core.checks.require(~core.any(failed), first, _refuse_later, function, failed.shape, fault, remedy)


def _refuse_later(function: str, shape: tuple[int, ...], fault: str, remedy: str, first: float) -> None:
    refuse(function, np.arange(math.prod(shape)).reshape(shape) == first, fault, remedy)


def name_matrices(chosen: np.ndarray) -> str:
    """The start of a sentence about the matrices of a batch that are marked true."""
    if chosen.size == 1:
        return "the matrix is"
    first = np.argwhere(chosen)[0].tolist()
    others = f" (like {chosen.sum() - 1} more)" if chosen.sum() > 1 else ""
    return f"the matrix at index {first}{others} is"
