"""Dense linear systems and inverses, with SciPy's signatures.

A TPU multiplies in bfloat16 and only emulates float64. There a float64 system is factored in float32, and the
solution is refined with residuals from `ops.matmul`, which keeps float64 accuracy on the matrix unit.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import scipy.linalg

from tpuapps import core
from tpuapps.core import Array
from tpuapps.linalg.dense.stackwise import (
    BySciPy,
    Degrees,
    OverStacks,
    Parts,
    Stacks,
    example_stack,
    run_on_matrices,
)
from tpuapps.linalg.inputs import as_matrices, as_numbers, cast, float_dtype, require_finite
from tpuapps.numpy.linalg.arguments import name_matrices, refuse
from tpuapps.ops.factor import factorizations
from tpuapps.ops.factor.stacks import (
    adjoint,
    balancing_scale,
    column_numbers,
    divide_by_real,
    identity,
    is_emulated,
    largest_magnitude,
    length,
    main_diagonal,
    matmul,
    mirrored,
    row_numbers,
    transposed,
)
from tpuapps.ops.operands import is_traced, namespace
from tpuapps.runtime import Budget, Operation, current_target, explainable

# Each step gains the digits that float32 has beyond the condition number. LAPACK stops at the same count.
MOST_REFINEMENTS = 30

_STRUCTURES: dict[Any, str | None] = {
    **{name: name for name in ("gen", "sym", "her", "pos", "diagonal", "tridiagonal", "banded")},
    **{name: name for name in ("upper triangular", "lower triangular")},
    **{"general": "gen", "symmetric": "sym", "hermitian": "her", "positive definite": "pos", None: None},
}
# How many diagonals below and above the main one are read.
_BANDS = {
    "diagonal": (0, 0),
    "tridiagonal": (1, 1),
    "upper triangular": (0, None),
    "lower triangular": (None, 0),
}

Solver = Callable[[Array], Array]


def _assumed(stack: Array, structure: str | None, lower: bool) -> Array:
    """The matrix that the caller describes, whatever its other entries hold."""
    if structure in ("sym", "her", "pos"):
        return mirrored(stack, lower, conjugate=structure != "sym")
    if structure not in _BANDS:
        return stack
    size = stack.shape[1]
    below, above = (size if count is None else count for count in _BANDS[structure])
    offsets = column_numbers(size) - row_numbers(size)
    return core.where((offsets >= -below) & (offsets <= above), stack, 0)


def _factor(stack: Array, is_definite: bool) -> tuple[Solver, Array]:
    """A function that solves for right-hand sides, and which matrices could not be factored."""
    if not is_definite:
        packed, order, _ = factorizations.lu(stack)
        return functools.partial(factorizations.solve_lu, packed, order), factorizations.has_zero_pivot(
            packed
        )
    root, succeeded = factorizations.cholesky(stack)

    def solve_with_root(right: Array) -> Array:
        halfway = factorizations.solve_triangular(root, right, lower=True)
        return factorizations.solve_triangular(adjoint(root), halfway, lower=False)

    return solve_with_root, ~succeeded


def _infinity_norm(stack: Array) -> Array:
    return core.max(core.sum(core.abs(stack), axis=2, keepdims=True), axis=1, keepdims=True)


def _refine(stack: Array, right: Array, is_definite: bool, epsilon: float) -> tuple[Array, Array]:
    """The solution from a 32-bit factorisation, and which matrices it did not reach to 64 bits."""
    solve_roughly, _ = _factor(factorizations.narrowed(stack), is_definite)

    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        solution, residual, gaining, step = state
        better = solution + core.astype(solve_roughly(factorizations.narrowed(residual)), stack.dtype)
        remainder = right - matmul(stack, better)
        # The first residual may exceed the right-hand side, and still shrink from there on.
        gaining = gaining & (
            (step == 0) | (largest_magnitude(remainder, 1) < 0.5 * largest_magnitude(residual, 1))
        )
        return (
            core.where(gaining, better, solution),
            core.where(gaining, remainder, residual),
            gaining,
            step + 1,
        )

    start = (core.zeros_like(right), right, core.ones((len(right), 1, right.shape[2]), bool), np.int32(0))
    solution, residual, _, _ = core.while_loop(
        lambda state: core.any(state[2]) & (state[3] < MOST_REFINEMENTS), improve, start
    )
    allowed = math.sqrt(stack.shape[1]) * epsilon * _infinity_norm(stack) * largest_magnitude(solution, 1)
    return solution, ~core.all(
        (largest_magnitude(residual, 1) <= allowed) & core.isfinite(allowed), axis=(1, 2)
    )


def _equilibrium(stack: Array, is_definite: bool) -> tuple[Array, Array]:
    """Powers of two for the rows and the columns that bring their entries near one."""
    if is_definite:
        columns = balancing_scale(core.sqrt(core.abs(main_diagonal(stack))))[:, None, :]
        return transposed(columns), columns
    rows = balancing_scale(largest_magnitude(stack, 2))
    return rows, balancing_scale(largest_magnitude(stack * rows, 1))


def _solve_kernel(
    stack: Array,
    right: Array | None = None,
    *,
    structure: str | None,
    lower: bool,
    transpose: bool,
    refine: bool,
) -> Parts:
    batch, size, _ = stack.shape
    stack = _assumed(stack, structure, lower)
    stack = transposed(stack) if transpose else stack
    right = identity(batch, size, size, stack.dtype) if right is None else right
    is_definite = structure == "pos"
    target = current_target()
    epsilon = factorizations.epsilon(stack.dtype, target)

    is_balanced = is_emulated(stack.dtype, target)
    if is_balanced:
        # float32 has less range, and the error of a product is relative to whole rows and columns.
        rows, columns = _equilibrium(stack, is_definite)
        sides = balancing_scale(largest_magnitude(right * rows, 1))
        stack, right = stack * rows * columns, right * rows * sides

    # The solution for a random vector is about as long as the inverse's Frobenius norm.
    probes = np.random.default_rng(0).normal(size=(1, size, 2)).astype(stack.dtype)
    right = core.concat([right, core.broadcast_to(probes, (batch, size, 2))], axis=2)
    unrefined = failed = core.zeros(batch, bool)
    if refine:
        solution, unrefined = _refine(stack, right, is_definite, epsilon)
    else:
        solve_exactly, failed = _factor(stack, is_definite)
        solution = solve_exactly(right)
    condition = _infinity_norm(stack) * core.max(length(solution[:, :, -2:], axis=1), axis=2, keepdims=True)

    solution = solution[:, :, :-2]
    if is_balanced:
        solution = divide_by_real(solution * transposed(columns), sides)
    return {
        "solution": core.where(failed[:, None, None], np.nan, solution),
        "failed": failed,
        "unrefined": unrefined,
        "ill_conditioned": ~(condition[:, 0, 0] * epsilon < 1),
    }


class Solve(OverStacks):
    effort = 0.7
    copies = 10
    kernel = staticmethod(_solve_kernel)

    def degrees(self, problem: Stacks) -> Degrees:
        return {"solution": (-1, 1)}

    def options(self, problem: Stacks, budget: Budget) -> Mapping[str, Hashable]:
        # Traced code cannot try again if refinement fails, so it factors in 64 bits at once.
        pays = is_emulated(problem.dtype, budget.target) and not budget.inline
        return {**problem.options, "refine": problem.options["refine"] and pays}


class SolveOnHost(BySciPy):
    effort = Solve.effort

    @staticmethod
    def for_one(
        matrix: np.ndarray,
        right: np.ndarray | None = None,
        *,
        structure: str | None,
        lower: bool,
        transpose: bool,
        refine: bool,
    ) -> Parts:
        # SciPy gives its own warning for an ill-conditioned matrix.
        flags = {"failed": False, "unrefined": False, "ill_conditioned": False}
        sides = matrix if right is None else right
        # SciPy divides by a matrix of one entry without looking at its sign.
        if structure == "pos" and np.any(matrix.diagonal().real <= 0):
            return {**flags, "solution": np.full_like(sides, np.nan), "failed": True}
        try:
            if right is None and structure is None:
                return {**flags, "solution": scipy.linalg.inv(matrix, check_finite=False)}
            sides = np.eye(len(matrix), dtype=matrix.dtype) if right is None else right
            options = {"assume_a": structure} if structure else {}
            solution = scipy.linalg.solve(
                matrix, sides, lower, check_finite=False, transposed=transpose, **options
            )
        except np.linalg.LinAlgError:
            return {**flags, "solution": np.full_like(sides, np.nan), "failed": True}
        return {**flags, "solution": solution}


_PLAIN = {"structure": None, "lower": False, "transpose": False, "refine": True}
SOLVE: Operation[Stacks, Parts] = Operation(
    "linalg.solve", example=lambda: Stacks((example_stack(2, 5, float), np.ones((2, 5, 1))), _PLAIN)
)
INV: Operation[Stacks, Parts] = Operation(
    "linalg.inv", example=lambda: Stacks((example_stack(2, 5),), _PLAIN)
)
for _operation in (SOLVE, INV):
    _operation.register(Solve)
    _operation.register(SolveOnHost)


def _warn(function: str, chosen: np.ndarray, message: str) -> None:
    warnings.warn(f"{function}: {name_matrices(chosen)} {message}", scipy.linalg.LinAlgWarning, stacklevel=4)


def _run(
    operation: Operation[Stacks, Parts],
    strategy: str,
    arrays: tuple[Any, ...],
    assume_a: str | None,
    **options: bool,
) -> Any:
    if assume_a not in _STRUCTURES:
        raise ValueError(f"{operation.name}: assume_a must be one of {list(_STRUCTURES)}, not {assume_a!r}.")
    structure = _STRUCTURES[assume_a]
    parts = run_on_matrices(operation, strategy, *arrays, structure=structure, refine=True, **options)
    if is_traced():
        return parts["solution"]
    unrefined = np.asarray(parts["unrefined"])
    if unrefined.any():
        parts = run_on_matrices(operation, strategy, *arrays, structure=structure, refine=False, **options)
    fault = "singular or not positive definite" if structure == "pos" else "singular"
    refuse(
        operation.name.removeprefix("linalg."),
        parts["failed"],
        fault,
        "Check its rank with linalg.matrix_rank.",
    )
    if (ill_conditioned := np.asarray(parts["ill_conditioned"])).any():
        _warn(operation.name, ill_conditioned, "ill-conditioned: the result may have no correct digits.")
    elif unrefined.any():
        _warn(
            operation.name,
            unrefined,
            "too ill-conditioned to reach float64 by refining a float32 factorisation. It was factored "
            "again in the device's emulated float64, which is slower and has 49 bits.",
        )
    return parts["solution"]


@explainable
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    *,
    strategy: str = "auto",
) -> Any:
    """The `x` with `a @ x = b`, as `scipy.linalg.solve`.

    `b` is one vector, or matrices that broadcast with `a`. A singular matrix raises `LinAlgError`, and an
    ill-conditioned one gives a `LinAlgWarning`.

    >>> from tpuapps import linalg
    >>> linalg.solve([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
    array([1., 2.])
    """
    a = as_matrices("linalg.solve", "a", a, square=True, check_finite=check_finite)
    b = as_numbers("linalg.solve", "b", b)
    size = a.shape[-1]
    right = b.reshape(b.size, 1) if b.ndim < 2 else b
    if right.shape[-2] != size:
        raise ValueError(
            f"linalg.solve: a has shape {a.shape}, so b must be ({size},) or (..., {size}, k), but it is "
            f"{b.shape}. For a batch of vectors, pass b[..., None]."
        )
    if check_finite:
        require_finite("linalg.solve", "b", b)
    dtype = float_dtype(a, b)
    if transposed and dtype.kind == "c":
        raise NotImplementedError(
            "linalg.solve: as in SciPy, transposed is for real matrices. Pass a.T instead."
        )
    a, right = cast(a, dtype), cast(right, dtype)
    options = {"lower": bool(lower), "transpose": bool(transposed)}
    if a.ndim == 2 and right.ndim > 2:
        # One matrix is factored once, with the whole batch as its columns.
        moved = namespace(right).moveaxis(right, -2, 0)
        solution = _run(
            SOLVE, strategy, (a, moved.reshape(size, math.prod(moved.shape[1:]))), assume_a, **options
        )
        return namespace(solution).moveaxis(solution.reshape(moved.shape), 0, -2)
    solution = _run(SOLVE, strategy, (a, right), assume_a, **options)
    return solution[..., 0] if b.ndim < 2 else solution


@explainable
def inv(
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
    strategy: str = "auto",
) -> Any:
    """The inverse, as `scipy.linalg.inv`, with the errors and warnings of `solve`.

    >>> from tpuapps import linalg
    >>> linalg.inv([[2.0, 0.0], [0.0, 4.0]]).diagonal()
    array([0.5 , 0.25])
    """
    a = as_matrices("linalg.inv", "a", a, square=True, check_finite=check_finite)
    return _run(INV, strategy, (a,), assume_a, lower=bool(lower), transpose=False)
