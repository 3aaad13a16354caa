"""Dense linear systems and inverses, with SciPy's signatures."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import scipy.linalg

from tpuapps.linalg.dense.batched import Batched, BySciPy, Degrees, Stacks, example_stack, run_on_matrices
from tpuapps.linalg.inputs import as_matrices, as_numbers, float_dtype, require_finite
from tpuapps.ops.factor import systems
from tpuapps.ops.factor.batches import Parts, name_matrices, over_right_sides, refuse
from tpuapps.ops.factor.stacks import is_emulated
from tpuapps.ops.operands import is_tracing
from tpuapps.runtime import Budget, Operation, explainable
from tpuapps.runtime.labels import require_aligned

_STRUCTURES: dict[Any, str | None] = {
    **{name: name for name in ("gen", "sym", "her", "pos", "diagonal", "tridiagonal", "banded")},
    **{name: name for name in ("upper triangular", "lower triangular")},
    **{"general": "gen", "symmetric": "sym", "hermitian": "her", "positive definite": "pos", None: None},
}
_WARNINGS = {
    "ill_conditioned": "ill-conditioned: the result may have no correct digits.",
    "unrefined": "too ill-conditioned to reach float64 by refining a float32 factorisation. It was factored "
    "again in the device's emulated float64, which is slower and has 49 bits.",
}


class Solve(Batched):
    effort = 0.7
    copies = 10
    kernel = staticmethod(systems.solve)

    def degrees(self, problem: Stacks) -> Degrees:
        return {"solution": (-1, 1)}

    def options(self, problem: Stacks, budget: Budget) -> Mapping[str, Hashable]:
        # Traced code cannot try again if refinement fails, so it factors in 64 bits at once.
        pays = is_emulated(problem.dtype, budget.target) and not budget.inline
        return {**problem.options, "refine": problem.options["refine"] and pays, "check_condition": True}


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


def _run(
    operation: Operation[Stacks, Parts], strategy: str, assume_a: str | None, *arrays: Any, **options: bool
) -> Parts:
    """Solve by refinement where that pays, and if it does not converge, again without it."""
    if assume_a not in _STRUCTURES:
        raise ValueError(f"{operation.name}: assume_a must be one of {list(_STRUCTURES)}, not {assume_a!r}.")
    run = functools.partial(
        run_on_matrices, operation, strategy, *arrays, structure=_STRUCTURES[assume_a], **options
    )
    parts = run(refine=True)
    if is_tracing() or not np.asarray(parts["unrefined"]).any():
        return parts
    return {**run(refine=False), "unrefined": parts["unrefined"]}


def _checked_solution(function: str, parts: Parts, assume_a: str | None) -> Any:
    fault = "singular or not positive definite" if _STRUCTURES[assume_a] == "pos" else "singular"
    refuse(function, parts["failed"], fault, "Check its rank with linalg.matrix_rank.")
    for flag, problem in _WARNINGS.items():
        if not is_tracing() and (chosen := np.asarray(parts[flag])).any():
            message = f"{function}: {name_matrices(chosen)} {problem}"
            warnings.warn(message, scipy.linalg.LinAlgWarning, stacklevel=4)
            break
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
    require_aligned("linalg.solve", {"a": -1 if transposed else -2, "b": -2}, a=a, b=b)
    a = as_matrices("linalg.solve", "a", a, square=True, check_finite=check_finite)
    b = as_numbers("linalg.solve", "b", b)
    if check_finite:
        require_finite("linalg.solve", "b", b)
    if transposed and float_dtype(a, b).kind == "c":
        raise NotImplementedError(
            "linalg.solve: as in SciPy, transposed is for real matrices. Pass a.T instead."
        )
    run = functools.partial(_run, SOLVE, strategy, assume_a, lower=bool(lower), transpose=bool(transposed))
    parts = over_right_sides(SOLVE.name, run, a, b if b.ndim else b.reshape(1))
    return _checked_solution(SOLVE.name, parts, assume_a)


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
    parts = _run(INV, strategy, assume_a, a, lower=bool(lower), transpose=False)
    return _checked_solution(INV.name, parts, assume_a)
