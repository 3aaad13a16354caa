"""What a group-by step costs in pandas and as tensor programs. Times were measured on two x86 cores.

On a CPU we gain by not hashing the keys. pandas hashes them once for all the steps of a group-by, so each
step is credited with only its share of that.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.db.pandas import keys
from tpuapps.db.pandas.groups.aggregation import Aggregate, aggregate_seconds
from tpuapps.db.pandas.groups.reductions import NEEDS_SORTING
from tpuapps.db.pandas.groups.rows import own_code_count, unhashed_keys
from tpuapps.db.pandas.groups.running_totals import running_seconds
from tpuapps.db.pandas.groups.statistics import STATISTICS
from tpuapps.db.pandas.routing import CALL_SECONDS
from tpuapps.db.pandas.sorting import sort_seconds
from tpuapps.runtime import Target

Estimate = tuple[float, Callable[[Target], float]]

# Seconds for a row.
_HASHING = 1.4e-8
_SCANNING = 1e-9
# Seconds for a group.
_NEW_KEY = 3e-8
_SORTING_KEY = 1e-7
_LABELLING = 5e-8
_WORTH_SAMPLING = 100_000

# pandas' seconds for one row of one column, once the keys are hashed, and the statistic that we find.
_STEPS = {
    "sum": (3e-9, "sum alone"),
    "size": (2e-9, "count"),
    "count": (2e-9, "count"),
    "value_counts": (-1e-8, "first"),  # it counts as it hashes, which is cheaper than numbering the rows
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
_SLOWEST_STEP = max(seconds for seconds, _ in _STEPS.values())
_WITHOUT_HASHING = (_STEPS.keys() | STATISTICS.keys()) - NEEDS_SORTING


@dataclass
class _Tally:
    """The steps of one group-by: those so far, and all that are known to come."""

    seen: int = 0
    expected: float = 0


_tallies: weakref.WeakKeyDictionary[Any, _Tally] = weakref.WeakKeyDictionary()


def expect(grouper: Any, steps: Sequence[Any]) -> None:
    """Take note of steps to come. One that pandas will do makes it hash the keys whatever the others do."""
    tally = _tallies.setdefault(grouper, _Tally())
    needs_hashing = not all(isinstance(step, str) and step in _WITHOUT_HASHING for step in steps)
    tally.expected = max(tally.expected, math.inf if needs_hashing else tally.seen + len(steps))


def most_host_seconds(cells: int) -> float:
    """No step on a table of so many cells gets a higher estimate for pandas."""
    return cells * _SLOWEST_STEP if cells < _WORTH_SAMPLING else math.inf


def estimate_step(how: str, rows: int, blocks: Sequence[Any], grouper: Any) -> Estimate:
    """pandas' seconds for one step of a group-by, and ours on a target."""
    columns = max(1, sum(1 if block.ndim == 1 else len(block) for block in blocks))
    if rows < _WORTH_SAMPLING:
        return _estimate(how, rows, columns, [])
    tally = _tallies.setdefault(grouper, _Tally())
    tally.seen += 1
    unhashed = unhashed_keys(grouper)
    sorts = not unhashed or grouper._sort
    return _estimate(how, rows, columns, unhashed, 1 / max(tally.seen, tally.expected), sorts)


def estimate_value_counts(series: Any) -> Estimate:
    """As `estimate_step`."""
    unhashed = [series] if len(series) >= _WORTH_SAMPLING else []
    return _estimate("value_counts", len(series), 1, unhashed, sorts=False)


def _hashing_seconds(key_columns: Sequence[Any], sorts: bool) -> float:
    """What pandas pays for numbering integer keys."""
    rows = len(key_columns[0])
    if len(key_columns) == 1 and keys.seems_sorted(key_columns[0]):
        return rows * _HASHING / 2
    distinct = min(math.prod(map(keys.sampled_distinct, key_columns)), rows)
    return rows * len(key_columns) * _HASHING + distinct * (_NEW_KEY + sorts * _SORTING_KEY)


def _estimate(
    how: str, rows: int, columns: int, unhashed: Sequence[Any], share: float = 1, sorts: bool = True
) -> Estimate:
    own = own_code_count(unhashed)
    row_seconds, statistic = _STEPS.get(how, (_OTHER_STEP, how))
    # Hashing that both sides pay is left out. Until it is done, the number of groups is unknown.
    hashing = share * _hashing_seconds(unhashed, sorts) if own else 0
    host_seconds = max(rows * columns * row_seconds + hashing, 0)
    groups = own or max(rows // 16, 1)

    def pass_seconds(statistic: str, target: Target) -> float:
        alike = np.broadcast_to(np.int64(0), rows)
        return aggregate_seconds(Aggregate(statistic, alike, None, alike, groups), target)

    def tensor_seconds(target: Target) -> float:
        if host_seconds < CALL_SECONDS:
            return CALL_SECONDS
        column = pass_seconds(statistic, target) if statistic else running_seconds(target, rows)
        if how in ("median", "quantile", "nunique"):
            column += sort_seconds(target, rows, keys=2) + rows * _HASHING
        labelling = rows * _SCANNING + groups * _LABELLING if own else 0
        if own and not sorts:  # groups are put in the order of their first rows
            labelling += groups * _SORTING_KEY
            labelling += 0 if statistic == "first" else CALL_SECONDS + pass_seconds("first", target)
        return columns * (CALL_SECONDS + column) + labelling

    return host_seconds, tensor_seconds
