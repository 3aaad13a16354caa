"""The plain factorisations and triangular solves, for use inside kernels.

Each takes a stack (batch, rows, columns) of real or complex floats, which may be empty. It uses the backend's
own decomposition where there is a good one, and else one built here from other primitives. A TPU's own would
multiply 64-bit types by slow emulation, so there too it uses these, whose products run on the matrix unit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dispatch import device_for, has_primitive
from tpuapps.ops.factor import derivatives, elimination, householder, jacobi, schur
from tpuapps.ops.factor.stacks import (
    adjoint,
    balancing_scale,
    divide_by_real,
    euclidean_norm,
    identity,
    identity_like,
    is_complex,
    is_emulated,
    largest_magnitude,
    main_diagonal,
    matmul,
    nonzero_or_one,
    take_rows,
    transposed,
    unit_lower_triangle,
    upper_triangle,
)
from tpuapps.runtime import Target, current_target, custom_vjp
from tpuapps.runtime.planning.targets import target_of
from tpuapps.runtime.transforms.custom import custom_jvp, without_derivative

# The spacing of numbers near one in a TPU's float64, which is a pair of float32.
_EMULATED_EPSILON = 2.0**-48
# A TPU's own LU is compiled panel by panel, at nearly two seconds each. Ours is one loop.
_LONGEST_UNROLLED_SIDE = 1024
# Eliminating in so many such matrices at once is faster than a call of LAPACK for each.
_MANY, _TINY_SIDE = 1024, 4
# jaxlib shares a batch among threads from this many operations on. It counts up to these multiples of n³.
_LEAST_SHARED_WORK = 200_000
_WORK = {"lu": 1, "cholesky": 1, "solve_triangular": 1, "qr": 4, "eigh": 10, "svd": 10, "eig": 30}
_COMPLETION = (
    "The columns that complete a basis are not unique, and so have no derivative. "
    'Ask for the reduced factors, as with full_matrices=False, or mode="economic" or "reduced".'
)

Function = TypeVar("Function", bound=Callable[..., Any])


def _differentiable(function: Function) -> Function:
    """A factorisation of one stack, with the derivative of its name. Its options are keywords."""

    @functools.wraps(function)
    def with_rule(stack: Array, **options: bool) -> Any:
        if not (core.is_differentiating() and stack.size):
            return function(stack, **options)
        tangents = getattr(derivatives, function.__name__)
        factors = custom_jvp(functools.partial(function, **options), tangents)(stack)
        if not options.get("complete"):
            return factors
        rank = min(stack.shape[1:])
        is_completed = (x.ndim == 3 and min(x.shape[1:]) > rank for x in factors)
        return tuple(
            without_derivative(x, _COMPLETION) if flag else x
            for x, flag in zip(factors, is_completed, strict=True)
        )

    return with_rule  # type: ignore[return-value]


def epsilon(dtype: np.dtype, target: Target) -> float:
    return _EMULATED_EPSILON if is_emulated(dtype, target) else float(np.finfo(dtype).eps)


def to_single(stack: Array) -> Array:
    return core.astype(stack, np.complex64 if is_complex(stack) else np.float32)


def _calls_lapack_from_jax(stack: Array) -> bool:
    device = device_for(stack)
    return device.backend == "jax" and target_of(device).has_lapack


def _is_native(name: str, stack: Array) -> bool:
    are_many_and_tiny = len(stack) >= _MANY and max(stack.shape[1:]) <= _TINY_SIDE
    if name in ("lu", "solve_triangular") and are_many_and_tiny and _calls_lapack_from_jax(stack):
        return False
    if name == "lu" and current_target().compiles_slowly and min(stack.shape[1:]) > _LONGEST_UNROLLED_SIDE:
        return False
    return has_primitive(name, stack) and not is_emulated(stack.dtype, current_target())


def _native(name: str, *stacks: Array, **options: bool) -> Any:
    """The backend's own decomposition, given so few matrices at a time that JAX on a CPU does not share them.

    To share them it blocks one of XLA's threads, so as many such calls at once as there are cores never end.
    """
    if not _calls_lapack_from_jax(stacks[0]):
        return core.bind(name, *stacks, **options)
    rows, columns = stacks[-1].shape[1:]
    work = _WORK[name] * (3 if is_complex(stacks[0]) else 1) * rows * columns * max(rows, columns)
    return core.bind(name, *stacks, at_once=max(_LEAST_SHARED_WORK // max(work, 1), 1), **options)


@_differentiable
def lu(stack: Array) -> tuple[Array, Array, Array]:
    """L and U packed in one matrix, the order of the rows in `L @ U`, and the number of swaps."""
    if not stack.size:
        return (
            stack,
            core.broadcast_to(core.iota(stack.shape[1]), stack.shape[:2]),
            core.zeros(len(stack), np.int32),
        )
    return _native("lu", stack) if _is_native("lu", stack) else elimination.lu(stack)


@_differentiable
def cholesky(stack: Array) -> tuple[Array, Array]:
    """The lower factor of Hermitian matrices, NaN unless positive definite, and which ones are."""
    if not stack.size:
        return stack, core.ones(len(stack), bool)
    factor = _native("cholesky", stack) if _is_native("cholesky", stack) else elimination.cholesky(stack)
    is_definite = core.all(core.real(main_diagonal(factor)) > 0, axis=1)
    return core.where(
        is_definite[:, None, None], transposed(upper_triangle(transposed(factor))), np.nan
    ), is_definite


def solve_triangular(stack: Array, right: Array, *, lower: bool) -> Array:
    """Solve `stack @ x = right`, reading only one triangle."""
    if not right.size:
        return right
    if core.is_differentiating():
        solve, backward = (
            functools.partial(f, lower=lower) for f in (solve_triangular, derivatives.solve_triangular)
        )
        return custom_vjp(solve, backward)(stack, right)
    if _is_native("solve_triangular", stack):
        return _native("solve_triangular", stack, right, lower=lower)
    if lower:
        return elimination.solve_lower(stack, right)
    return core.flip(elimination.solve_lower(core.flip(stack, (1, 2)), core.flip(right, 1)), 1)


def solve_lu(packed: Array, order: Array, right: Array) -> Array:
    forward = solve_triangular(unit_lower_triangle(packed), take_rows(right, order), lower=True)
    return solve_triangular(packed, forward, lower=False)


def solve_cholesky(root: Array, right: Array) -> Array:
    return solve_triangular(adjoint(root), solve_triangular(root, right, lower=True), lower=False)


@_differentiable
def qr(stack: Array, *, complete: bool) -> tuple[Array, Array]:
    if not stack.size:
        batch, height, breadth = stack.shape
        kept = height if complete else min(height, breadth)
        return identity(batch, height, kept, stack.dtype), identity(batch, kept, breadth, stack.dtype)
    if not _is_native("qr", stack):
        return householder.qr(stack, complete)
    # A TPU's QR squares the columns as they are. Scaling a column scales that of R, and leaves Q alone.
    scales = balancing_scale(largest_magnitude(stack, 1))
    basis, triangle = _native("qr", stack * scales, complete=complete)
    return basis, divide_by_real(triangle, scales)


def _normalized(stack: Array) -> tuple[Array, Array]:
    """Matrices scaled to about one, and the scales.

    One with a NaN or an infinity, on which iterations need not end, becomes zero, and its scale NaN.
    """
    largest = largest_magnitude(stack, (1, 2))
    scales = core.where(core.isfinite(largest), balancing_scale(largest), np.nan)
    return core.where(core.isfinite(largest), stack * scales, 0), scales


def _nan_where_unscaled(vectors: Array, scales: Array) -> Array:
    return core.where(core.isnan(scales), np.nan, vectors)


def _reorthonormalized(rows: Array, dtype: np.dtype) -> Array:
    """Rows that are orthonormal in 32 bits, made so in 64. Each Newton-Schulz step squares the error."""

    def newton_schulz(_: Array, rows: Array) -> Array:
        return 1.5 * rows - 0.5 * matmul(matmul(rows, adjoint(rows)), rows)

    return core.fori_loop(0, 3, newton_schulz, core.astype(rows, dtype))


def _jacobi_eigh(stack: Array) -> tuple[Array, Array]:
    target = current_target()
    basis = identity_like(stack)
    if is_emulated(stack.dtype, target):
        # From the 32-bit answer, a sweep or two are enough.
        basis = _reorthonormalized(adjoint(eigh(to_single(stack))[1]), stack.dtype)
        stack = matmul(matmul(basis, stack), adjoint(basis))
    values, basis = jacobi.diagonalize(stack, basis, epsilon(stack.dtype, target))
    values, order = core.sort_together(values, core.broadcast_to(core.iota(values.shape[1]), values.shape))
    return values, adjoint(take_rows(basis, order))


@_differentiable
def eigh(stack: Array) -> tuple[Array, Array]:
    """The ascending eigenvalues of Hermitian matrices, and their eigenvectors as columns."""
    if not stack.size:
        return core.real(main_diagonal(stack)), stack
    stack, scales = _normalized(stack)
    values, vectors = _native("eigh", stack) if _is_native("eigh", stack) else _jacobi_eigh(stack)
    return values / scales[:, 0], _nan_where_unscaled(vectors, scales)


@_differentiable
def eig(stack: Array) -> tuple[Array, Array]:
    """Eigenvalues in no order and unit eigenvectors, both complex."""
    dtype = np.result_type(stack.dtype, np.complex64)
    if not stack.size:
        return core.zeros(stack.shape[:2], dtype), core.zeros(stack.shape, dtype)
    stack, scales = _normalized(stack)
    target = current_target()
    if _is_native("eig", stack) and target.has_lapack:
        values, vectors = _native("eig", stack)
    else:
        values, vectors = schur.eig(core.astype(stack, dtype), epsilon(dtype, target))
    return divide_by_real(values, scales[:, 0]), _nan_where_unscaled(vectors, scales)


def _jacobi_svd(stack: Array, vectors: bool, complete: bool) -> tuple[Array, ...]:
    batch, height, breadth = stack.shape
    if height < breadth:
        factors = _jacobi_svd(adjoint(stack), vectors, complete)
        return (adjoint(factors[2]), factors[1], adjoint(factors[0])) if vectors else factors
    if height > 4 * breadth:
        # Rotations then work on a small square, not on the long columns.
        basis, triangle = qr(stack, complete=complete)
        factors = _jacobi_svd(triangle[:, :breadth], vectors, False)
        if not vectors:
            return factors
        return core.concat(
            [matmul(basis[:, :, :breadth], factors[0]), basis[:, :, breadth:]], axis=2
        ), *factors[1:]

    target = current_target()
    rows, right = adjoint(stack), identity(batch, breadth, breadth, stack.dtype)
    if is_emulated(stack.dtype, target):
        right = _reorthonormalized(svd(to_single(stack), complete=False)[2], stack.dtype)
        rows = matmul(right, rows)
    rows, right = jacobi.orthogonalize(rows, right, epsilon(stack.dtype, target))
    positions = core.broadcast_to(core.iota(breadth), (batch, breadth))
    negated, order = core.sort_together(-euclidean_norm(rows, axis=2)[:, :, 0], positions)
    if not vectors:
        return (-negated,)
    # QR normalises the rotated columns, and makes up orthogonal ones where the singular values vanish.
    left, triangle = qr(adjoint(take_rows(rows, order)), complete=complete)
    diagonal = nonzero_or_one(transposed(main_diagonal(triangle)[:, None, :]))
    return left, -negated, take_rows(right, order) * divide_by_real(diagonal, core.abs(diagonal))


def _svd(stack: Array, vectors: bool, complete: bool) -> tuple[Array, ...]:
    # JAX's own SVD crashes the TPU compiler at some shapes, 4 × 4 among them.
    if _is_native("svd", stack) and current_target().has_svd:
        return _native("svd", stack, vectors=vectors, complete=complete)
    return _jacobi_svd(stack, vectors, complete)


@_differentiable
def svd(stack: Array, *, complete: bool) -> tuple[Array, Array, Array]:
    """`U`, the descending singular values and `Vh`."""
    if not stack.size:
        left, right = (qr(x, complete=complete)[0] for x in (stack, adjoint(stack)))
        return left, singular_values(stack), adjoint(right)
    stack, scales = _normalized(stack)
    left, values, right = _svd(stack, True, complete)
    return _nan_where_unscaled(left, scales), values / scales[:, 0], _nan_where_unscaled(right, scales)


@_differentiable
def singular_values(stack: Array) -> Array:
    if not stack.size:
        return core.real(main_diagonal(stack))
    stack, scales = _normalized(stack)
    return _svd(stack, False, False)[0] / scales[:, 0]
