"""The kernel of each decomposition: from a stack of matrices and the caller's options to named results."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor import factorizations, householder
from tpuapps.ops.factor.batches import Parts
from tpuapps.ops.factor.stacks import (
    adjoint,
    column_numbers,
    divide_by_real,
    identity_like,
    largest_magnitude,
    main_diagonal,
    matmul,
    mirrored,
    nonzero_or_one,
    pad_to,
    row_numbers,
    take_columns,
    take_rows,
    transposed,
    unit_lower_triangle,
    upper_triangle,
)
from tpuapps.ops.operands import namespace
from tpuapps.runtime import Target
from tpuapps.runtime.transforms.custom import custom_jvp


def lu(stack: Array, *, permute_l: bool, p_indices: bool, by_columns: bool = False) -> Parts:
    """`by_columns` gives the transposes of "l" and "u", which is how LAPACK stores them."""
    rank = min(stack.shape[1:])
    packed, order, _ = factorizations.lu(stack)
    if by_columns:
        lower, upper = transposed(packed)[:, :rank], transposed(packed)[:, :, :rank]
        lower = core.where(identity_like(lower) == 1, 1, upper_triangle(lower))
        upper = core.where(row_numbers(upper.shape[1]) >= column_numbers(rank), upper, 0)
    else:
        lower, upper = unit_lower_triangle(packed[:, :, :rank]), upper_triangle(packed[:, :rank])
    rows = core.argsort(order)
    if permute_l:
        return {"l": (take_columns if by_columns else take_rows)(lower, rows), "u": upper}
    permutation = core.astype(rows[:, :, None] == column_numbers(stack.shape[1]), np.finfo(stack.dtype).dtype)
    return {"p": rows if p_indices else permutation, "l": lower, "u": upper}


def cholesky(stack: Array, *, lower: bool) -> Parts:
    factor, is_definite = factorizations.cholesky(mirrored(stack, lower))
    return {"factor": factor if lower else adjoint(factor), "failed": ~is_definite}


def qr(stack: Array, *, complete: bool, basis: bool = True, pivoting: bool = False) -> Parts:
    parts = {"p": householder.pivot_order(core.stop_gradient(stack))} if pivoting else {}
    q, r = factorizations.qr(take_columns(stack, parts["p"]) if pivoting else stack, complete=complete)
    return {**parts, "q": q, "r": r} if basis else {**parts, "r": pad_to(r, *stack.shape[1:])}


def eigh(
    stack: Array,
    metric: Array | None = None,
    *,
    lower: bool,
    vectors: bool = True,
    kind: int = 1,
    subset: tuple[int, int] | None = None,
) -> Parts:
    stack = mirrored(stack, lower)
    parts = {}
    if metric is not None:
        # With metric = L Lᴴ, the problem becomes an ordinary one for L⁻¹ A L⁻ᴴ, or for Lᴴ A L.
        root, is_definite = factorizations.cholesky(mirrored(metric, lower))
        parts["failed"] = ~is_definite
        for _ in range(2):
            is_divided = kind == 1
            stack = adjoint(
                factorizations.solve_triangular(root, stack, lower=True)
                if is_divided
                else matmul(adjoint(root), stack)
            )
        stack = mirrored(stack, lower=True)
    values, basis = factorizations.eigh(stack)
    kept = slice(None) if subset is None else slice(subset[0], subset[1] + 1)
    parts["values"], basis = values[:, kept], basis[:, :, kept]
    if vectors and metric is not None:
        basis = (
            matmul(root, basis)
            if kind == 3
            else factorizations.solve_triangular(adjoint(root), basis, lower=False)
        )
    return {**parts, "vectors": basis} if vectors else parts


def svd(stack: Array, *, vectors: bool, complete: bool = False) -> Parts:
    if not vectors:
        return {"values": factorizations.singular_values(stack)}
    return dict(zip(("left", "values", "right"), factorizations.svd(stack, complete=complete), strict=True))


def eig(stack: Array) -> Parts:
    return dict(zip(("values", "vectors"), factorizations.eig(stack), strict=True))


def determinant(stack: Array) -> Parts:
    return custom_jvp(_determinant, _determinant_tangents)(stack) if stack.size else _determinant(stack)


def _determinant_tangents(args: tuple[Array], parts: Parts, change: Array) -> Parts:
    """Jacobi's formula. A singular matrix gets its adjugate from a neighbour within rounding."""
    packed, order, swaps = factorizations.lu(*args)
    tiny = np.finfo(packed.dtype).eps * nonzero_or_one(largest_magnitude(core.stop_gradient(packed), (1, 2)))
    is_zero = (packed == 0) & (identity_like(packed) != 0)
    packed = packed + core.where(is_zero, tiny, 0)
    trace = core.sum(
        transposed(factorizations.solve_lu(packed, order, identity_like(packed))) * change, (1, 2)
    )
    nearby = core.astype(1 - 2 * (swaps & 1), packed.dtype) * core.prod(main_diagonal(packed), axis=1)
    value = core.where(core.any(is_zero, (1, 2)), nearby, parts["value"])
    # A determinant may overflow where its logarithm does not, and is then not used.
    of_value = core.where(core.isfinite(value), value * trace, trace * np.inf)
    return {
        "value": of_value,
        "sign": parts["sign"] * (trace - core.real(trace)),
        "logarithm": core.real(trace),
    }


def _determinant(stack: Array) -> Parts:
    packed, _, swaps = factorizations.lu(stack)
    pivots = main_diagonal(packed)
    parity = core.astype(1 - 2 * (swaps & 1), stack.dtype)
    sizes = core.abs(pivots)
    phases = divide_by_real(pivots, nonzero_or_one(sizes)) if stack.dtype.kind == "c" else core.sign(pivots)
    sign = parity * core.prod(phases, axis=1)
    sign = core.where(sign == 0, 0, sign)  # never -0.0
    logarithm = core.sum(core.log(sizes), axis=1)
    # The product keeps more digits, but may leave the dtype's range on its way.
    product = parity * core.prod(pivots, axis=1)
    value = core.where(core.isfinite(core.abs(product)) & (product != 0), product, sign * core.exp(logarithm))
    return {"value": value, "sign": sign, "logarithm": logarithm}


def significant(
    values: Any, shape: tuple[int, ...], target: Target, tol: Any = None, rtol: Any = None
) -> Any:
    """Which descending singular values of matrices of this shape exceed `tol`, or `rtol` times the first."""
    xp = namespace(values)
    if tol is not None:
        return values > xp.asarray(tol)[..., None]
    if rtol is None:
        rtol = max(shape[-2:]) * factorizations.epsilon(values.dtype, target)
    return values > values[..., :1] * xp.asarray(rtol, values.dtype)[..., None]
