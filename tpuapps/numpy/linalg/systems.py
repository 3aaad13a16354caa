"""Linear systems, inverses, determinants and ranks, with NumPy's signatures."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy.linalg.arguments import (
    as_floats,
    as_matrices,
    check_matrices,
    filled,
    refuse,
    stacked,
    unstacked,
)
from tpuapps.numpy.linalg.decompositions import svd, svdvals
from tpuapps.ops.factor import factorizations
from tpuapps.ops.factor.stacks import (
    adjoint,
    divide_by_real,
    identity_like,
    main_diagonal,
    matmul,
    nonzero_or_one,
    real_dtype,
    squared_magnitude,
)
from tpuapps.runtime import current_target, jit


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@jit
def _solve(a: Array, b: Array | None) -> tuple[Array, Array]:
    """The solution (the inverse, without `b`) and which matrices are singular. Each is factored only once."""
    packed, order, _ = factorizations.lu(stacked(a))
    singular = unstacked(factorizations.has_zero_pivot(packed), a)
    if b is None:
        b = unstacked(identity_like(packed), a)
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    packed, order, b = (
        core.broadcast_to(x, leading + x.shape[-2:])
        for x in (unstacked(packed, a), unstacked(order[:, None], a), b)
    )
    solution = factorizations.solve_lu(stacked(packed), stacked(order)[:, 0], stacked(b))
    return core.where(singular[..., None, None], np.nan, unstacked(solution, b)), singular


def solve(a: Any, b: Any) -> Array:
    """The `x` with `a @ x = b`. `b` is one vector, or matrices whose leading axes broadcast with `a`'s.

    A singular matrix raises `LinAlgError`; inside `ta.jit` it gives NaN.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0]))
    array([1., 2.])
    """
    a, b = as_matrices("solve", a, square=True), as_floats(b)
    right = b[:, None] if b.ndim == 1 else b
    if right.ndim < 2 or right.shape[-2] != a.shape[-1]:
        raise ValueError(
            f"linalg.solve: a has shape {a.shape}, so b must be ({a.shape[-1]},) or (..., {a.shape[-1]}, k), "
            f"but it is {b.shape}. For a stack of vectors, pass b[..., None]."
        )
    dtype = np.result_type(a.dtype, b.dtype)
    shape = np.broadcast_shapes(a.shape[:-2], right.shape[:-2]) + right.shape[-2:]
    if 0 in shape:
        solution = core.broadcast_to(core.astype(right, dtype), shape)
    else:
        solution, singular = _solve(core.astype(a, dtype), core.astype(right, dtype))
        refuse("solve", singular, "singular", "Use lstsq for a least-squares answer.")
    return solution[..., 0] if b.ndim == 1 else solution


def inv(a: Any) -> Array:
    """The inverse. A singular matrix raises `LinAlgError`; inside `ta.jit` it gives NaN.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.inv([[2.0, 0.0], [0.0, 4.0]])).diagonal()
    array([0.5 , 0.25])
    """
    a = as_matrices("inv", a, square=True)
    if a.size == 0:
        return a
    inverse, singular = _solve(a, None)
    refuse("inv", singular, "singular", "Use pinv for the pseudo-inverse.")
    return inverse


@jit
def _determinants(a: Array) -> tuple[Array, Array, Array]:
    packed, _, swaps = factorizations.lu(stacked(a))
    pivots = main_diagonal(packed)
    parity = core.astype(1 - 2 * (swaps & 1), a.dtype)
    sizes = core.abs(pivots)
    phases = divide_by_real(pivots, nonzero_or_one(sizes)) if a.dtype.kind == "c" else core.sign(pivots)
    sign = parity * core.prod(phases, axis=1)
    sign = core.where(sign == 0, 0, sign)  # never -0.0
    logarithm = core.sum(core.log(sizes), axis=1)
    # The product keeps more digits, but may leave the dtype's range on its way.
    product = parity * core.prod(pivots, axis=1)
    determinant = core.where(
        core.isfinite(core.abs(product)) & (product != 0), product, sign * core.exp(logarithm)
    )
    return unstacked(determinant, a), unstacked(sign, a), unstacked(logarithm, a)


def det(a: Any) -> Array:
    """The determinant.

    >>> import tpuapps.numpy as tnp
    >>> round(float(tnp.linalg.det([[1.0, 2.0], [3.0, 4.0]])), 6)
    -2.0
    """
    a = as_matrices("det", a, square=True)
    return _determinants(a)[0] if a.size else filled(a, (), 1)


def slogdet(a: Any) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude, which does not overflow.

    >>> import tpuapps.numpy as tnp
    >>> [float(part) for part in tnp.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])]
    [-1.0, 0.0]
    """
    a = as_matrices("slogdet", a, square=True)
    if a.size == 0:
        return SlogdetResult(filled(a, (), 1), filled(a, (), 0, real_dtype(a.dtype)))
    return SlogdetResult(*_determinants(a)[1:])


def matrix_power(a: Any, n: int) -> Array:
    """`a` multiplied by itself `n` times; for negative `n`, its inverse.

    >>> import tpuapps.numpy as tnp
    >>> int(tnp.linalg.matrix_power([[1, 1], [1, 0]], 10)[0, 1])
    55
    """
    a = core.asarray(a)
    check_matrices("matrix_power", a, square=True)
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"linalg.matrix_power: the exponent must be an integer, not {n!r}.") from None
    if n == 0:
        return filled(a, a.shape[-2:], np.eye(a.shape[-1]))
    result = base = a if n > 0 else inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, base)
    return result


def significant(values: Array, shape: tuple[int, ...], rtol: Any) -> Array:
    """Which of the descending singular values of matrices of this shape exceed `rtol` times the first."""
    if rtol is None:
        rtol = max(shape[-2:]) * factorizations.epsilon(values.dtype, current_target())
    return values > values[..., :1] * core.astype(rtol, values.dtype)[..., None]


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """How many singular values exceed `tol`, or `rtol` times the largest.

    By default `rtol` is epsilon times the longer side.

    >>> import tpuapps.numpy as tnp
    >>> int(tnp.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]))
    1
    """
    if tol is not None and rtol is not None:
        raise ValueError("linalg.matrix_rank takes tol or rtol, not both.")
    A = as_floats(A)
    if A.ndim < 2:
        return core.astype(core.any(A != 0), np.int64)
    values = svdvals(A)
    counted = significant(values, A.shape, rtol) if tol is None else values > core.asarray(tol)[..., None]
    return core.sum(counted, axis=-1)


def _inverted(values: Array, kept: Array) -> Array:
    return core.where(kept | core.isnan(values), 1 / values, 0)


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """The pseudo-inverse. It drops the singular values that `matrix_rank` would at this `rtol` or `rcond`.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.pinv([[3.0, 4.0]])).round(6)
    array([[0.12],
           [0.16]])
    """
    if rcond is not None and rtol is not None:
        raise ValueError("linalg.pinv takes rcond or rtol, not both.")
    a = as_matrices("pinv", a)
    left, values, right = svd(a, full_matrices=False)
    inverses = _inverted(values, significant(values, a.shape, rtol if rcond is None else rcond))
    return matmul(adjoint(right), inverses[..., None] * adjoint(left))


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `|a @ x - b|`, the squared residuals, the rank and the singular values.

    Shapes cannot depend on values, so a tall matrix has residuals even if it lacks full rank.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.lstsq([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], [1.0, 3.0, 5.0])[0]).round(6)
    array([1., 2.])
    """
    a, b = as_matrices("lstsq", a), as_floats(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(
            f"linalg.lstsq needs shapes (m, n) and (m,) or (m, k), but got {a.shape} and {b.shape}."
        )
    a = core.astype(a, np.result_type(a.dtype, b.dtype))
    sides = core.astype(b[:, None] if b.ndim == 1 else b, a.dtype)
    left, values, right = svd(a, full_matrices=False)
    kept = significant(values, a.shape, np.finfo(a.dtype).eps if rcond is not None and rcond < 0 else rcond)
    solution = matmul(adjoint(right), _inverted(values, kept)[:, None] * matmul(adjoint(left), sides))
    residuals = core.sum(squared_magnitude(sides - matmul(a, solution)), axis=0)
    is_tall = a.shape[0] > a.shape[1]
    return (
        solution[:, 0] if b.ndim == 1 else solution,
        residuals if is_tall else residuals[:0],
        core.sum(kept),
        values,
    )
