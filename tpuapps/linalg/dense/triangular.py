"""The factorisations with a triangular factor: LU, Cholesky and QR, with SciPy's signatures."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import scipy.linalg

from tpuapps.linalg.dense.batched import Batched, BySciPy, Degrees, Stacks, example_stack, run_on_matrices
from tpuapps.linalg.inputs import as_matrices
from tpuapps.ops.factor import decompositions
from tpuapps.ops.factor.batches import Parts, refuse
from tpuapps.runtime import Budget, Operation, Outputs, explainable, fall_back

_LARGE_SIDE = 256

LU: Operation[Stacks, Parts] = Operation(
    "linalg.lu",
    example=lambda: Stacks((example_stack(2, 5)[:, ::-1],), {"permute_l": False, "p_indices": False}),
)


@LU.register
class Lu(Batched):
    effort = 0.6
    kernel = staticmethod(decompositions.lu)

    def degrees(self, problem: Stacks) -> Degrees:
        return {"u": (1,)}

    def options(self, problem: Stacks, budget: Budget) -> Mapping[str, Hashable]:
        return {**problem.options, "by_columns": self._is_by_columns(problem)}

    def combine(self, problem: Stacks, outputs: Outputs) -> Parts:
        parts, turned = super().combine(problem, outputs), "lu" if self._is_by_columns(problem) else ""
        return {name: x.swapaxes(1, 2) if name in turned else x for name, x in parts.items()}

    def _is_by_columns(self, problem: Stacks) -> bool:
        """NumPy transposes for nothing, while XLA on a CPU would take as long over it as over factoring."""
        (stack,) = problem.arrays
        return isinstance(stack, np.ndarray) and min(stack.shape[1:]) >= _LARGE_SIDE


@LU.register
class LuOnHost(BySciPy):
    effort = 2 * Lu.effort  # writing three dense factors takes as long again

    @staticmethod
    def for_one(matrix: np.ndarray, *, permute_l: bool, p_indices: bool) -> Parts:
        factors = scipy.linalg.lu(matrix, permute_l, check_finite=False, p_indices=p_indices)
        parts = dict(zip("lu" if permute_l else "plu", factors, strict=True))
        if not permute_l:  # SciPy's dtypes differ for the smallest matrices
            parts["p"] = parts["p"].real.astype(np.int32 if p_indices else matrix.real.dtype, copy=False)
        return parts


@explainable
def lu(
    a: Any,
    permute_l: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    p_indices: bool = False,
    *,
    strategy: str = "auto",
) -> tuple[Any, ...]:
    """`p, l, u` with `a = p @ l @ u`, by partial pivoting, as `scipy.linalg.lu`.

    `permute_l` gives `p @ l, u`. `p_indices` gives `p` as row numbers, with `a = l[p] @ u`.

    >>> from tpuapps import linalg
    >>> p, l, u = linalg.lu([[1.0, 3.0], [2.0, 4.0]])
    >>> u
    array([[2., 4.],
           [0., 1.]])
    """
    a = as_matrices("linalg.lu", "a", a, square=False, check_finite=check_finite)
    parts = run_on_matrices(LU, strategy, a, permute_l=bool(permute_l), p_indices=bool(p_indices))
    return tuple(parts[name] for name in "plu" if name in parts)


CHOLESKY: Operation[Stacks, Parts] = Operation(
    "linalg.cholesky", example=lambda: Stacks((example_stack(2, 5),), {"lower": False})
)


@CHOLESKY.register
class Cholesky(Batched):
    effort = 0.4
    kernel = staticmethod(decompositions.cholesky)

    def degrees(self, problem: Stacks) -> Degrees:
        return {"factor": (0.5,)}


@CHOLESKY.register
class CholeskyOnHost(BySciPy):
    effort = Cholesky.effort

    @staticmethod
    def for_one(matrix: np.ndarray, *, lower: bool) -> Parts:
        try:
            return {"factor": scipy.linalg.cholesky(matrix, lower, check_finite=False), "failed": False}
        except np.linalg.LinAlgError:
            return {"factor": np.full_like(matrix, np.nan), "failed": True}


@explainable
def cholesky(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    strategy: str = "auto",
) -> Any:
    """The upper factor `u` with `a = uᴴ @ u`, or the lower one, as `scipy.linalg.cholesky`.

    Only that triangle of `a` is read. A matrix that is not positive definite raises `LinAlgError`.

    >>> from tpuapps import linalg
    >>> linalg.cholesky([[4.0, 2.0], [2.0, 10.0]])
    array([[2., 1.],
           [0., 3.]])
    """
    a = as_matrices("linalg.cholesky", "a", a, square=True, check_finite=check_finite)
    parts = run_on_matrices(CHOLESKY, strategy, a, lower=bool(lower))
    refuse(
        "linalg.cholesky", parts["failed"], "not positive definite", "Check its eigenvalues with linalg.eigh."
    )
    return parts["factor"]


QR: Operation[Stacks, Parts] = Operation(
    "linalg.qr",
    example=lambda: Stacks(
        (example_stack(2, 5)[:, :, :3],), {"complete": False, "basis": True, "pivoting": True}
    ),
)


@QR.register
class Qr(Batched):
    uses_one_core = True
    effort = 3
    kernel = staticmethod(decompositions.qr)

    def degrees(self, problem: Stacks) -> Degrees:
        return {"r": (1,)}


@QR.register
class QrOnHost(BySciPy):
    effort = Qr.effort

    @staticmethod
    def for_one(matrix: np.ndarray, *, complete: bool, basis: bool, pivoting: bool) -> Parts:
        mode = "r" if not basis else "full" if complete else "economic"
        factors = scipy.linalg.qr(matrix, mode=mode, pivoting=pivoting, check_finite=False)
        return dict(zip("qrp" if basis else "rp", factors, strict=False))


@explainable
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
    *,
    strategy: str = "auto",
) -> tuple[Any, ...]:
    """`q, r` with `a = q @ r`, by blocked Householder reflections, as `scipy.linalg.qr`.

    `mode` is "full", "economic", or "r" for `(r,)` alone. `pivoting` adds the order `p` of the columns, with
    `a[:, p] = q @ r`.

    >>> from tpuapps import linalg
    >>> q, r = linalg.qr([[3.0], [4.0]], mode="economic")
    >>> r
    array([[-5.]])
    """
    if mode not in ("full", "qr", "economic", "r", "raw"):
        raise ValueError(f'linalg.qr: mode must be "full", "economic", "r" or "raw", not {mode!r}.')
    a = as_matrices("linalg.qr", "a", a, square=False, check_finite=check_finite)
    if mode == "raw":
        return fall_back(
            "linalg.qr",
            'mode="raw" asks for LAPACK\'s own storage',
            lambda: scipy.linalg.qr(np.asarray(a), mode="raw", pivoting=pivoting, check_finite=False),
        )
    parts = run_on_matrices(
        QR, strategy, a, complete=mode in ("full", "qr"), basis=mode != "r", pivoting=bool(pivoting)
    )
    return tuple(parts[name] for name in "qrp" if name in parts)
