"""Eigenvalues, singular values and ranks, with SciPy's signatures."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from tpuapps.linalg.dense.batched import Batched, BySciPy, Degrees, Stacks, example_stack, run_on_matrices
from tpuapps.linalg.inputs import as_matrices, as_numbers, float_dtype
from tpuapps.ops.factor import decompositions
from tpuapps.ops.factor.batches import Parts, check_rank_tolerances, refuse
from tpuapps.ops.operands import cast
from tpuapps.runtime import Operation, explainable, like_inputs
from tpuapps.runtime.devices import planned_target
from tpuapps.runtime.labels import require_aligned

_EIGH_DRIVERS = (None, "ev", "evd", "evr", "evx", "gv", "gvd", "gvx")

# The examples leave the vectors out: their signs are arbitrary, so strategies may differ in them.
EIGH: Operation[Stacks, Parts] = Operation(
    "linalg.eigh",
    example=lambda: Stacks(
        (example_stack(2, 5),), {"lower": True, "vectors": False, "kind": 1, "subset": None, "driver": None}
    ),
)


@EIGH.register
class Eigh(Batched):
    uses_one_core = True
    effort = 10
    copies = 10
    kernel = staticmethod(decompositions.eigh)

    def degrees(self, problem: Stacks) -> Degrees:
        kind = problem.options["kind"]
        return {"values": (1, -1 if kind == 1 else 1), "vectors": (0, 0.5 if kind == 3 else -0.5)}


@EIGH.register
class EighOnHost(BySciPy):
    effort = Eigh.effort

    @staticmethod
    def for_one(
        matrix: np.ndarray,
        metric: np.ndarray | None = None,
        *,
        lower: bool,
        vectors: bool,
        kind: int,
        subset: tuple[int, int] | None,
        driver: str | None,
    ) -> Parts:
        options = {"lower": lower, "type": kind, "subset_by_index": subset, "driver": driver}
        parts: Parts = {} if metric is None else {"failed": False}
        try:
            result = scipy.linalg.eigh(
                matrix, metric, eigvals_only=not vectors, check_finite=False, **options
            )
        except np.linalg.LinAlgError as error:
            if "positive definite" not in str(error):
                raise
            count = len(matrix) if subset is None else subset[1] + 1 - subset[0]
            blank = np.full((len(matrix), count), np.nan, matrix.dtype)
            parts, result = {"failed": True}, (blank[0].real, blank) if vectors else blank[0].real
        return (
            {**parts, "values": result[0], "vectors": result[1]} if vectors else {**parts, "values": result}
        )


def _index_range(subset: Sequence[int] | None, size: int) -> tuple[int, int] | None:
    if subset is None:
        return None
    first, last = map(operator.index, subset)
    if not 0 <= first <= last < size:
        raise ValueError(
            f"linalg.eigh: subset_by_index must be a rising pair within [0, {size - 1}], not {[first, last]}."
        )
    return first, last


def _within(parts: Parts, bounds: Sequence[float]) -> Parts:
    """The eigenpairs with values in (low, high]. The values are sorted, so that is a slice."""
    first, stop = np.searchsorted(np.asarray(parts["values"]), bounds, side="right")
    return {name: part[..., first:stop] for name, part in parts.items()}


@explainable
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
    subset_by_value: Sequence[float] | None = None,
    driver: str | None = None,
    strategy: str = "auto",
) -> Any:
    """Ascending eigenvalues of Hermitian matrices and eigenvectors as columns, as `scipy.linalg.eigh`.

    With a positive definite `b`, it solves `a v = w b v` (`type` 1), `a b v = w v` (2) or `b a v = w v` (3).
    `driver` matters only when SciPy does the work.

    >>> from tpuapps import linalg
    >>> linalg.eigh([[2.0, 1.0], [1.0, 2.0]], eigvals_only=True)
    array([1., 3.])
    """
    require_aligned("linalg.eigh", a=a, b=b)
    given = {"a": a} if b is None else {"a": a, "b": b}
    arrays = [
        as_matrices("linalg.eigh", *item, square=True, check_finite=check_finite) for item in given.items()
    ]
    size = arrays[0].shape[-1]
    if arrays[-1].shape[-1] != size:
        raise ValueError(f"linalg.eigh: a has shape {arrays[0].shape}, but b has {arrays[-1].shape}.")
    if type not in (1, 2, 3) or driver not in _EIGH_DRIVERS:
        raise ValueError(
            f"linalg.eigh: type must be 1, 2 or 3 and driver one of {_EIGH_DRIVERS}, "
            f"not {type!r} and {driver!r}."
        )
    if subset_by_value is not None:
        if subset_by_index is not None or any(array.ndim > 2 for array in arrays):
            raise ValueError("linalg.eigh: subset_by_value takes one matrix, and no subset_by_index.")
        if not subset_by_value[0] < subset_by_value[1]:
            raise ValueError(f"linalg.eigh: subset_by_value must be a rising pair, not {subset_by_value}.")
    parts = run_on_matrices(
        EIGH,
        strategy,
        *(cast(array, float_dtype(*arrays)) for array in arrays),
        lower=bool(lower),
        vectors=not eigvals_only,
        kind=int(type),
        subset=_index_range(subset_by_index, size),
        driver=driver,
    )
    if b is not None:
        refuse(
            "linalg.eigh, argument b", parts.pop("failed"), "not positive definite", "Check its eigenvalues."
        )
    if subset_by_value is not None:
        parts = _within(parts, subset_by_value)
    return parts["values"] if eigvals_only else (parts["values"], parts["vectors"])


SVD: Operation[Stacks, Parts] = Operation(
    "linalg.svd",
    example=lambda: Stacks(
        (example_stack(2, 5)[:, :3],), {"vectors": False, "complete": False, "driver": "gesdd"}
    ),
)


@SVD.register
class Svd(Batched):
    uses_one_core = True
    effort = 20
    copies = 12
    kernel = staticmethod(decompositions.svd)

    def degrees(self, problem: Stacks) -> Degrees:
        return {"values": (1,)}


@SVD.register
class SvdOnHost(BySciPy):
    effort = Svd.effort

    @staticmethod
    def for_one(matrix: np.ndarray, *, vectors: bool, complete: bool, driver: str) -> Parts:
        result = scipy.linalg.svd(matrix, complete, vectors, check_finite=False, lapack_driver=driver)
        return dict(zip(("left", "values", "right"), result, strict=True)) if vectors else {"values": result}


@explainable
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
    *,
    strategy: str = "auto",
) -> Any:
    """`u, s, vh` with `a = u @ diag(s) @ vh`, or `s` alone without `compute_uv`, as `scipy.linalg.svd`.

    >>> from tpuapps import linalg
    >>> linalg.svd([[0.0, 2.0], [3.0, 0.0]], compute_uv=False)
    array([3., 2.])
    """
    if lapack_driver not in ("gesdd", "gesvd"):
        raise ValueError(f'linalg.svd: lapack_driver must be "gesdd" or "gesvd", not {lapack_driver!r}.')
    a = as_matrices("linalg.svd", "a", a, square=False, check_finite=check_finite)
    vectors = bool(compute_uv)
    parts = run_on_matrices(
        SVD, strategy, a, vectors=vectors, complete=vectors and bool(full_matrices), driver=lapack_driver
    )
    return (parts["left"], parts["values"], parts["right"]) if vectors else parts["values"]


@explainable
def matrix_rank(
    A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None, strategy: str = "auto"
) -> Any:
    """How many singular values exceed `tol`, or `rtol` times the largest, as `numpy.linalg.matrix_rank`.

    By default `rtol` is the device's epsilon times the longer side.

    >>> from tpuapps import linalg
    >>> int(linalg.matrix_rank([[1, 2], [2, 4]]))
    1
    """
    check_rank_tolerances(tol, rtol)
    A = as_numbers("linalg.matrix_rank", "A", A)
    A = cast(A, np.dtype(float)) if A.dtype.kind in "biu" else A
    A = as_matrices("linalg.matrix_rank", "A", A[None] if A.ndim == 1 else A, square=False, check_finite=True)
    values = svd(A, compute_uv=False, check_finite=False, strategy=strategy)
    counted = decompositions.significant(values, A.shape, planned_target(), tol, rtol)
    return like_inputs(counted.sum(axis=-1), A)[()]
