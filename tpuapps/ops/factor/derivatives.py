"""The derivatives of the factorisations, from their factors. The ways to those are loops that end on values.

Most are written as the linear map from a change of the matrices to that of the factors, for `custom_jvp`.
"""

from __future__ import annotations

from typing import Any

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor import factorizations
from tpuapps.ops.factor.stacks import (
    adjoint,
    identity_like,
    is_complex,
    main_diagonal,
    matmul,
    pad_to,
    take_rows,
    transposed,
    unit_lower_triangle,
    upper_triangle,
)
from tpuapps.runtime import custom_vjp


def _lower_triangle(x: Array, k: int = 0) -> Array:
    return transposed(upper_triangle(transposed(x), -k))


def _over_upper(x: Array, triangle: Array) -> Array:
    """x · triangle⁻¹."""
    return transposed(factorizations.solve_triangular(transposed(triangle), transposed(x), lower=True))


def _quotient_backward(residuals: Any, seed: Array, _: Any) -> tuple[Array, Array]:
    (x, divisor), _ = residuals
    divisor = core.where((seed == 0) & (divisor == 0), 1, divisor)
    return seed / divisor, -(seed / divisor) * (x / divisor)


def quotient(x: Array, divisor: Array) -> Array:
    """Repeated or zero values leave vectors without a derivative, which matters only if those are used."""
    return custom_vjp(core.divide, _quotient_backward)(
        x, core.broadcast_to(core.astype(divisor, x.dtype), x.shape)
    )


def _over_gaps(x: Array, values: Array) -> Array:
    """x[i, j] / (values[j] − values[i]), and zero on the diagonal."""
    is_diagonal = identity_like(x) != 0
    return quotient(
        core.where(is_diagonal, 0, x), core.where(is_diagonal, 1, values[:, None] - values[..., None])
    )


def solve_triangular(
    residuals: Any, seed: Array, wanted: tuple[bool, bool], *, lower: bool
) -> tuple[Any, Array]:
    (stack, _), solution = residuals
    of_right = factorizations.solve_triangular(transposed(stack), seed, lower=not lower)
    triangle = _lower_triangle if lower else upper_triangle
    return triangle(-matmul(of_right, transposed(solution))) if wanted[0] else None, of_right


def lu(_: Any, result: tuple[Array, Array, Array], change: Array) -> tuple[Array, Array, Array]:
    packed, order, swaps = result
    height, breadth = packed.shape[1:]
    rank = min(height, breadth)
    lower = unit_lower_triangle(pad_to(packed[:, :, :rank], height, height))
    upper = pad_to(upper_triangle(packed[:, :rank]), breadth, breadth, diagonal=True)
    inner = _over_upper(factorizations.solve_triangular(lower, take_rows(change, order), lower=True), upper)
    return matmul(lower, _lower_triangle(inner, -1)) + matmul(upper_triangle(inner), upper), order, swaps


def cholesky(_: Any, result: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    root, is_definite = result
    inner = _over_upper(factorizations.solve_triangular(root, change, lower=True), adjoint(root))
    return matmul(root, _lower_triangle(inner) - 0.5 * inner * identity_like(inner)), is_definite


def qr(_: Any, result: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    """Of the reduced factors. The diagonal of R stays real."""
    basis, triangle = result
    rank = min(change.shape[1:])
    thin = basis[:, :, :rank]
    scaled = _over_upper(change[:, :, :rank], triangle[:, :rank, :rank])
    inner = matmul(adjoint(thin), scaled)
    turn = _lower_triangle(inner, -1) - adjoint(_lower_triangle(inner, -1))
    turn = turn + (inner - core.real(inner)) * identity_like(inner) if is_complex(inner) else turn
    of_triangle = upper_triangle(matmul(adjoint(thin), change) - matmul(turn, triangle[:, :rank]))
    return pad_to(matmul(thin, turn - inner) + scaled, *basis.shape[1:]), pad_to(
        of_triangle, *triangle.shape[1:]
    )


def eigh(_: Any, result: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    values, vectors = result
    inner = matmul(adjoint(vectors), matmul(change, vectors))
    return core.real(main_diagonal(inner)), matmul(vectors, _over_gaps(inner, values))


def eig(_: Any, result: tuple[Array, Array], change: Array) -> tuple[Array, Array]:
    values, vectors = result
    packed, order, _ = factorizations.lu(vectors)
    inner = factorizations.solve_lu(packed, order, matmul(core.astype(change, vectors.dtype), vectors))
    moved = matmul(vectors, _over_gaps(inner, values))
    return main_diagonal(inner), moved - vectors * core.sum(core.conj(vectors) * moved, axis=1, keepdims=True)


def svd(_: Any, result: tuple[Array, Array, Array], change: Array) -> tuple[Array, Array, Array]:
    """Of the reduced factors."""
    values, (height, breadth) = result[1], change.shape[1:]
    rank = min(height, breadth)
    left, right = result[0][:, :, :rank], adjoint(result[2][:, :rank])
    image = matmul(change, right)
    inner = matmul(adjoint(left), image)
    by_column, by_row = inner * values[:, None], inner * values[..., None]
    left_turn, right_turn = (_over_gaps(x + adjoint(x), values * values) for x in (by_column, by_row))
    if is_complex(inner):
        left_turn = left_turn + quotient((inner - core.real(inner)) * identity_like(inner), values[:, None])
    of_left, of_right = matmul(left, left_turn), matmul(right, right_turn)
    if height > rank:
        of_left = of_left + quotient(image - matmul(left, inner), values[:, None])
    if breadth > rank:
        outside = matmul(adjoint(change), left) - matmul(right, adjoint(inner))
        of_right = of_right + quotient(outside, values[:, None])
    of_values = core.real(main_diagonal(inner))
    return pad_to(of_left, *result[0].shape[1:]), of_values, pad_to(adjoint(of_right), *result[2].shape[1:])


def singular_values(args: tuple[Array], _: Any, change: Array) -> Array:
    left, _, right = factorizations.svd(*args, complete=False)
    return core.real(core.sum(core.conj(left) * matmul(change, adjoint(right)), axis=1))


def pseudo_inverse(args: tuple[Array, ...], inverse: Array, change: Array, *_: Any) -> Array:
    """Golub and Pereyra's formula, which holds for repeated singular values too."""
    matrix, turned = args[0], adjoint(change)
    outside_range = turned - matmul(matmul(turned, matrix), inverse)
    outside_rows = turned - matmul(inverse, matmul(matrix, turned))
    return (
        matmul(matmul(inverse, adjoint(inverse)), outside_range)
        + matmul(outside_rows, matmul(adjoint(inverse), inverse))
        - matmul(matmul(inverse, change), inverse)
    )
