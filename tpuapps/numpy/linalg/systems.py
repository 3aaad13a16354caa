"""Linear systems, inverses, determinants and ranks, with NumPy's signatures."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy import products
from tpuapps.numpy.linalg.arguments import as_floats, as_matrices, compiled
from tpuapps.numpy.linalg.decompositions import svd, svdvals
from tpuapps.ops.factor import decompositions, derivatives, systems
from tpuapps.ops.factor.batches import Parts, check_matrices, check_rank_tolerances, over_right_sides, refuse
from tpuapps.ops.factor.decompositions import significant
from tpuapps.ops.factor.stacks import adjoint, matmul, squared_magnitude
from tpuapps.ops.operands import whole_number
from tpuapps.runtime import current_target, jit
from tpuapps.runtime.transforms.custom import custom_jvp


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@jit
def _solve(a: Array, b: Array) -> Parts:
    return over_right_sides("linalg.solve", compiled(systems.solve), a, b)


def solve(a: Any, b: Any) -> Array:
    """The `x` with `a @ x = b`. `b` is one vector, or matrices whose leading axes broadcast with `a`'s.

    A singular matrix raises `LinAlgError`.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0]))
    array([1., 2.])
    """
    parts = _solve(as_matrices("solve", a, square=True), as_floats(b))
    if math.prod(parts["solution"].shape[:-2]):  # an empty batch factors nothing
        refuse("linalg.solve", parts["failed"], "singular", "Use lstsq for a least-squares answer.")
    return parts["solution"]


def inv(a: Any) -> Array:
    """The inverse. A singular matrix raises `LinAlgError`.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.inv([[2.0, 0.0], [0.0, 4.0]])).diagonal()
    array([0.5 , 0.25])
    """
    parts = compiled(systems.solve)(as_matrices("inv", a, square=True))
    refuse("linalg.inv", parts["failed"], "singular", "Use pinv for the pseudo-inverse.")
    return parts["solution"]


def det(a: Any) -> Array:
    """The determinant.

    >>> import tpuapps.numpy as tnp
    >>> round(float(tnp.linalg.det([[1.0, 2.0], [3.0, 4.0]])), 6)
    -2.0
    """
    return compiled(decompositions.determinant)(as_matrices("det", a, square=True))["value"]


def slogdet(a: Any) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude, which does not overflow.

    >>> import tpuapps.numpy as tnp
    >>> [float(part) for part in tnp.linalg.slogdet([[0.0, 1.0], [1.0, 0.0]])]
    [-1.0, 0.0]
    """
    parts = compiled(decompositions.determinant)(as_matrices("slogdet", a, square=True))
    return SlogdetResult(parts["sign"], parts["logarithm"])


def matrix_power(a: Any, n: int) -> Array:
    """`a` multiplied by itself `n` times; for negative `n`, its inverse.

    >>> import tpuapps.numpy as tnp
    >>> int(tnp.linalg.matrix_power([[1, 1], [1, 0]], 10)[0, 1])
    55
    """
    a = core.asarray(a)
    check_matrices("linalg.matrix_power", "a", a, square=True, error=np.linalg.LinAlgError)
    n = whole_number("linalg.matrix_power", "the exponent", n, -math.inf)
    if n == 0:
        return core.broadcast_to(core.to_device(np.eye(a.shape[-1], dtype=a.dtype), a.device), a.shape)
    result = base = a if n > 0 else inv(a)
    for bit in f"{abs(n):b}"[1:]:
        result = products.matmul(result, result)
        if bit == "1":
            result = products.matmul(result, base)
    return result


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """How many singular values exceed `tol`, or `rtol` times the largest.

    By default `rtol` is epsilon times the longer side.

    >>> import tpuapps.numpy as tnp
    >>> int(tnp.linalg.matrix_rank([[1.0, 2.0], [2.0, 4.0]]))
    1
    """
    check_rank_tolerances(tol, rtol)
    A = as_floats(A)
    if A.ndim < 2:
        return core.astype(core.any(A != 0), np.int64)
    return core.sum(significant(svdvals(A), A.shape, current_target(), tol, rtol), axis=-1)


def _inverted(values: Array, kept: Array) -> Array:
    return core.where(kept | core.isnan(values), 1 / values, 0)


def _pinv(a: Array, rtol: Any) -> Array:
    left, values, right = svd(a, full_matrices=False)
    kept = significant(values, a.shape, current_target(), rtol=rtol)
    return matmul(adjoint(right), _inverted(values, kept)[..., None] * adjoint(left))


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """The pseudo-inverse. It drops the singular values that `matrix_rank` would at this `rtol` or `rcond`.

    >>> import tpuapps.numpy as tnp
    >>> np.asarray(tnp.linalg.pinv([[3.0, 4.0]])).round(6)
    array([[0.12],
           [0.16]])
    """
    if rcond is not None and rtol is not None:
        raise ValueError("linalg.pinv takes rcond or rtol, not both.")
    return custom_jvp(_pinv, derivatives.pseudo_inverse)(
        as_matrices("pinv", a), rtol if rcond is None else rcond
    )


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `|a @ x - b|`, the squared residuals, the rank and the singular values.

    Under `ta.jit`, shapes cannot depend on values, so a tall matrix has residuals even without full rank.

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
    rtol = np.finfo(a.dtype).eps if rcond is not None and rcond < 0 else rcond
    kept = significant(values, a.shape, current_target(), rtol=rtol)
    solution = matmul(adjoint(right), _inverted(values, kept)[:, None] * matmul(adjoint(left), sides))
    if core.is_differentiating():
        solution = core.with_slope_of(solution, matmul(pinv(a, rtol), sides))
    residuals = core.sum(squared_magnitude(sides - matmul(a, solution)), axis=0)
    rank = core.sum(kept)
    has_residuals = a.shape[0] > a.shape[1] and (rank.traced or rank == a.shape[1])
    return (
        solution[:, 0] if b.ndim == 1 else solution,
        residuals if has_residuals else residuals[:0],
        rank,
        values,
    )
