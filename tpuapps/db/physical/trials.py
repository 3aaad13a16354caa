"""Whether a query may add by the fused kernel. It shares that kernel's trial with `ops.segment_sum`."""

from dataclasses import replace

import numpy as np

from tpuapps.db.physical.query import Query
from tpuapps.ops.segments.problem import Segments
from tpuapps.ops.segments.sums import FUSED_SUMS, SEGMENT_SUM
from tpuapps.runtime import Budget, UnsupportedError, fused
from tpuapps.runtime.planning.targets import host_target


def _problem(rows: int, slots: int, dtype: type) -> Segments:
    ids, values = (np.broadcast_to(one(0), rows) for one in (np.int32, dtype))
    return Segments((values,), ids, slots)


def is_offered(query: Query, rows: float, slots: int) -> bool:
    if query.strategy != "auto":
        return query.strategy == "fused"
    return query.target.kernel_language == "mosaic" and FUSED_SUMS.is_worthwhile(
        _problem(int(rows), slots, np.int32)
    )


def refusal(query: Query, rows: float, slots: int, *, has_floats: bool) -> str | None:
    """Why the query cannot use the kernel, if it cannot. The first to ask on a device waits for the trial."""
    problem = _problem(int(rows), slots, np.float64 if has_floats else np.int32)
    if query.strategy == "fused":
        if reason := fused.refusal(FUSED_SUMS, problem, query.budget, is_forced=True):
            raise UnsupportedError(f'the query cannot have the strategy "fused": {reason}. Use "auto".')
        return None
    budget = replace(query.budget, seconds=FUSED_SUMS.cost(problem, host_target()))
    if not (query.explanation or fused.refusal(FUSED_SUMS, problem, budget, is_forced=False)):
        fused.run_if_trusted(FUSED_SUMS, problem, budget, SEGMENT_SUM.run, tuple)
    return fused.refusal(FUSED_SUMS, problem, budget, is_forced=False)


def distrust(budget: Budget, error: fused.KernelError) -> None:
    """After this, `refusal` gives the error."""
    fused.distrust(FUSED_SUMS, _problem(0, 0, np.int32), budget, error)
