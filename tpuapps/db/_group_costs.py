"""What a group-by step costs in pandas and as tensor programs. Times were measured on two x86 cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpuapps.db import keys
from tpuapps.db._aggregate import Aggregate, aggregate_seconds
from tpuapps.db._running import running_seconds
from tpuapps.db.sorting import sort_seconds
from tpuapps.runtime import Target

_HASHING = 8e-9
_SCANNING = 1e-9
_LABELLING = 5e-8
_CALL = 6e-3  # planning, threads, padding and labelling
_WORTH_SAMPLING = 50_000

# pandas' seconds for one row of one column, once the keys are hashed, and the statistic that we find.
_STEPS = {
    "sum": (3e-9, "sum alone"),
    "size": (2e-9, "count"),
    "count": (2e-9, "count"),
    "value_counts": (-4e-9, "first"),  # it counts as it hashes, which is cheaper than numbering the rows
    "mean": (3e-9, "sum"),
    "var": (6e-9, "moments"),
    "std": (6e-9, "moments"),
    "any": (2e-9, "nonzero"),
    "all": (2e-9, "nonzero"),
    "median": (3e-8, "count"),
    "quantile": (1e-7, "count"),
    "nunique": (8e-8, "sum"),
    "cumsum": (5e-9, ""),
    "cumcount": (3e-8, ""),
}
_OTHER_STEP = 2e-9


def estimate(
    how: str, rows: int, blocks: Sequence[Any], own_code_count: Callable[[], int | None]
) -> tuple[float, Callable[[Target], float]]:
    """pandas' seconds, and ours on a target. `own_code_count` gives None for keys that need hashing."""
    columns = max(1, sum(1 if block.ndim == 1 else len(block) for block in blocks))
    own = own_code_count() if rows >= _WORTH_SAMPLING else None
    if own is not None and own > keys.dense_limit(rows):
        own = None
    row_seconds, statistic = _STEPS.get(how, (_OTHER_STEP, how))
    # Hashing that both sides pay is left out. Until it is done, the number of groups is unknown.
    host_seconds = rows * max(columns * row_seconds + (_HASHING if own else 0), 0)
    groups = own or max(rows // 16, 1)

    def tensor_seconds(target: Target) -> float:
        if host_seconds < _CALL:
            return _CALL
        if not statistic:
            column = running_seconds(target, rows)
        else:
            alike = np.broadcast_to(np.int64(0), rows)
            column = aggregate_seconds(Aggregate(statistic, alike, None, alike, groups), target)
        if how in ("median", "quantile", "nunique"):
            column += sort_seconds(target, rows, keys=2) + rows * _HASHING
        return columns * (_CALL + column) + (rows * _SCANNING + groups * _LABELLING if own else 0)

    return host_seconds, tensor_seconds
