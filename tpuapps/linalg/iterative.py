"""Conjugate gradients, for any operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.linalg.inputs import as_numbers, float_dtype, require_finite
from tpuapps.ops.operands import cast, whole_number
from tpuapps.runtime import closure_convert, custom_vjp, explainable, fall_back, jit, vjp
from tpuapps.runtime.labels import require_aligned

_NAME = "linalg.cg"
Operator = Callable[[Array], Array]


def _inner(left: Array, right: Array) -> Array:
    return core.sum(core.real(core.conj(left) * right))


def _iterate(
    multiply: Operator, precondition: Operator, b: Array, start: Array | None, tolerance: Array, limit: Array
) -> tuple[Array, Array]:
    # The squares of a small right side would underflow.
    scale = core.max(abs(b))
    is_zero, scale = scale == 0, core.where(scale == 0, 1, scale)
    b = b / scale
    size = core.where(is_zero, 1, _inner(b, b))

    def error(residual: Array) -> Array:
        return core.sqrt(_inner(residual, residual) / size)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, x, residual, direction, last = state
        guess = precondition(residual)
        product = _inner(residual, guess)
        direction = guess + product / last * direction
        image = multiply(direction)
        length = product / _inner(direction, image)
        residual = residual - length * image
        return count + 1, error(residual), x + length * direction, residual, direction, product

    x = core.zeros_like(b) if start is None else core.where(is_zero, 0, start / scale)
    residual = b if start is None else b - multiply(x)
    state = np.int32(0), error(residual), x, residual, core.zeros_like(b), core.ones_like(scale)
    _, reached, x, *_ = core.while_loop(lambda now: (now[0] < limit) & (now[1] > tolerance), step, state)
    return x * scale, reached


def solve_symmetric(
    multiply: Operator,
    b: Array,
    precondition: Operator,
    tolerance: Array,
    limit: Array,
    *,
    start: Array | None = None,
    rounds: Array | None = None,
    adjoint_tolerance: Array | None = None,
) -> tuple[Array, Array]:
    """Inside a trace: the ``x`` with ``multiply(x) = b``, and its residual's norm over that of ``b``.

    Each of the ``rounds`` starts from the true residual, from which the updated one drifts. The derivative is
    that of the exact solution, and takes one more solve. It is NaN if that does not converge.
    """
    (operator, in_operator), (inverse, in_inverse) = (closure_convert(f, b) for f in (multiply, precondition))

    def forward(in_operator: Any, b: Array, start: Any, tolerances: Any, fixed: Any) -> tuple[Array, Array]:
        in_inverse, limit, rounds = fixed
        functions = functools.partial(operator, in_operator), functools.partial(inverse, in_inverse)
        if rounds is None:
            return _iterate(*functions, b, start, tolerances[0], limit)
        state = core.zeros_like(b) if start is None else start, tolerances[0]
        return core.fori_loop(
            0, rounds, lambda _, last: _iterate(*functions, b, last[0], tolerances[0], limit), state
        )

    def backward(saved: Any, cotangent: Any, _: Any) -> tuple[Any, ...]:
        (in_operator, _, _, (_, tolerance), fixed), (x, _) = saved
        # The transpose of a Hermitian operator is its conjugate.
        adjoint, reached = solve(in_operator, core.conj(cotangent[0]), None, (tolerance, tolerance), fixed)
        adjoint = core.conj(adjoint) * core.where(reached <= tolerance, core.ones_like(reached), np.nan)
        return vjp(lambda values: operator(values, x), in_operator)[1](-adjoint)[0], adjoint, None, None, None

    solve = custom_vjp(forward, backward)
    tolerances = tolerance, tolerance if adjoint_tolerance is None else adjoint_tolerance
    return solve(in_operator, b, start, tolerances, (in_inverse, limit, rounds))


def _as_function(name: str, function: Any, matrix: Any, b: Array) -> Operator:
    def apply(x: Array) -> Array:
        if isinstance(matrix, tuple):
            rows, columns, values = matrix
            return ops.segment_sum(values * core.gather(x, columns, 0), rows, len(x))
        if matrix is not None:
            return ops.matmul(matrix, x)
        image = core.asarray(x if function is None else function(x.copy()))
        if image.shape != b.shape or not np.can_cast(image.dtype, b.dtype, "same_kind"):
            raise ValueError(
                f"{_NAME}: {name} must give an array like b, of shape {b.shape} and dtype {b.dtype}, but it "
                f"gives {image.shape} and {image.dtype}."
            )
        return core.astype(image, b.dtype)

    return apply


@jit(static_argnames="functions")
def _cg(matrices: Any, b: Any, x0: Any, limits: Any, functions: tuple[Any, Any]) -> tuple[Array, Array]:
    b, (rtol, atol, maxiter) = core.asarray(b), map(core.asarray, limits)
    multiply, precondition = map(functools.partial(_as_function, b=b), "AM", functions, matrices)
    sizes = core.stop_gradient(abs(b))
    most = core.where(core.any(sizes > 0), core.max(sizes), 1)
    tolerance = core.maximum(rtol, atol / most / core.sqrt(core.maximum(core.sum((sizes / most) ** 2), 1)))
    for_adjoint = core.maximum(rtol, np.finfo(b.dtype).eps)
    x, reached = solve_symmetric(
        multiply, b, precondition, tolerance, maxiter, start=x0, adjoint_tolerance=for_adjoint
    )
    return x, core.where(reached <= tolerance, 0, maxiter)


def _as_matrix(name: str, value: Any, b: Any) -> Any:
    """A dense matrix, or the rows, columns and values of a sparse one. None for a function."""
    if value is None or callable(value):
        return None
    matrix = value.tocoo() if hasattr(value, "tocoo") else as_numbers(_NAME, name, value)
    if b.shape[1:] not in ((), (1,)) or not b.ndim or matrix.shape != (len(b),) * 2:
        raise ValueError(
            f"{_NAME}: {name} has shape {matrix.shape} and b has shape {b.shape}. "
            "Give a square matrix and a vector as long, or a function."
        )
    return (matrix.row, matrix.col, matrix.data) if hasattr(value, "tocoo") else matrix


@explainable
def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Any, Any]:
    """Solve ``A x = b`` for a Hermitian, positive definite ``A``, as ``scipy.sparse.linalg.cg`` does.

    ``A`` and the preconditioner ``M``, which approximates its inverse, are dense or sparse matrices, or
    functions written with ``tpuapps.numpy``. For functions, ``b`` may have any shape. The result is ``(x,
    info)``: ``info`` is 0 if the residual's norm fell to ``max(rtol * norm(b), atol)``, and else ``maxiter``.
    Gradients reach ``b``, a dense ``A``, and whatever a function ``A`` reads.

    >>> x, info = cg(lambda x: np.array([1.0, 2.0, 4.0]) * x, [1.0, 1.0, 1.0])
    >>> x.round(6), info
    (array([1.  , 0.5 , 0.25]), 0)
    """
    if not (0 <= rtol < np.inf and 0 <= atol < np.inf):
        raise ValueError(f"{_NAME}: rtol and atol must be finite and not negative, not {rtol} and {atol}.")
    require_aligned(_NAME, {"A": 0, "b": 0, "x0": 0}, A=A, b=b, x0=x0)
    b = as_numbers(_NAME, "b", b)
    maxiter = min(10 * b.size if maxiter is None else whole_number(_NAME, "maxiter", maxiter), 2**31 - 1)
    if any(hasattr(operator, "matvec") for operator in (A, M)):
        from scipy.sparse import linalg

        call = functools.partial(linalg.cg, A, np.asarray(b), x0, rtol=rtol, atol=atol, maxiter=maxiter, M=M)
        return fall_back(_NAME, "a LinearOperator works on NumPy arrays", call)
    if A is None:
        raise TypeError(f"{_NAME}: A must be a matrix or a function, not None.")
    matrices = [_as_matrix(name, value, b) for name, value in (("A", A), ("M", M))]
    b = b if all(matrix is None for matrix in matrices) else b.reshape(-1)
    dtype = float_dtype(b, *(m[2] if isinstance(m, tuple) else m for m in matrices if m is not None))
    require_finite(_NAME, "b", b)
    if x0 is not None:
        x0 = as_numbers(_NAME, "x0", x0)
        if x0.shape not in (b.shape, (*b.shape, 1)):
            raise ValueError(f"{_NAME}: x0 has shape {x0.shape}, but must have that of b, {b.shape}.")
        x0 = cast(x0, dtype).reshape(b.shape)
    if not b.size:
        return b.astype(dtype), 0
    real = np.finfo(dtype).dtype
    limits = np.array(rtol, real), np.array(atol, real), np.array(maxiter, np.int32)
    functions = tuple(value if callable(value) else None for value in (A, M))
    x, info = _cg(matrices, cast(b, dtype), x0, limits, functions)
    return x, info if isinstance(info, Array) and info.traced else int(info)
