"""What a step costs in pandas, and on the engine. The host's times were measured on two x86 cores.

Work that both ways do alike is left out. On a CPU much of the gain is in encoding the keys. pandas hashes
them once for all the steps of a group-by, so each step is credited with only its share of that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tpuapps.db.pandas import keys
from tpuapps.db.pandas.routing import CALL_SECONDS
from tpuapps.runtime import Target, Work, settings

Estimate = tuple[float, Callable[[Target], float]]

_WORTH_SAMPLING = 200_000
_KEYS_IN_CACHE = 50_000
# The host's seconds for a row.
_HASHING = 1e-8
_WIDENING = 6e-9  # of our codes of text, for pandas
_COMBINING = 1e-8
_ENCODING = 1e-9
_SORTING = 2.5e-8
_BOXING_TEXT = 1e-7  # a merge turns Arrow strings into objects to see whether they are sorted
# And for a distinct key.
_NEW_KEY = 6e-8
_LABELLING = 4e-8
_ROLLING_GROUP = 1.5e-5


class _Step(NamedTuple):
    """For one row of one column: pandas' seconds once the keys are hashed, and the engine's passes."""

    seconds: float
    scatters: float = 0
    gathers: float = 0
    sorts: float = 0


_REDUCTIONS = {
    **dict.fromkeys(("size", "count"), _Step(2e-9, 1)),
    **dict.fromkeys(("sum", "mean"), _Step(3.5e-9, 2)),
    **dict.fromkeys(("min", "max", "any", "all"), _Step(3e-9, 2)),
    "prod": _Step(3e-9, 4),
    **dict.fromkeys(("first", "last"), _Step(3e-9, 12)),
    **dict.fromkeys(("idxmin", "idxmax"), _Step(3e-9, 30, 30)),
    **dict.fromkeys(("var", "std"), _Step(6e-9, 12, 4)),
    "median": _Step(2.5e-8, 18, 10),
    "quantile": _Step(8e-8, 18, 10),
    "nunique": _Step(5e-8, 35, 30),
}
REDUCTIONS = frozenset(_REDUCTIONS)
_STEPS = {
    **_REDUCTIONS,
    **dict.fromkeys(("head", "tail"), _Step(3.5e-8, 6, 10)),
    "cumcount": _Step(3e-8, 10, 50, 1),
    "cumsum": _Step(5e-9, 10, 80, 1),
    "shift": _Step(3e-9, 10, 50, 1),
    "rank": _Step(3.5e-7, 20, 120, 8),
    "rolling": _Step(1e-7, 20, 100, 2),
    "merge_asof": _Step(1e-8, 5, 60, 1),
}
_SLOWEST_STEP = max(step.seconds for step in _STEPS.values())


class Grouping(NamedTuple):
    """The keys that pandas has not hashed, if we can encode them, and a step's `share` of that work."""

    columns: Sequence[Any] = ()
    surveys: Sequence[keys.Survey] = ()
    share: float = 1
    is_encoded: bool = False
    sorts: bool = True


def most_host_seconds(cells: int) -> float:
    """No step on a table of so many cells gets a higher estimate for pandas."""
    return cells * _SLOWEST_STEP if cells < _WORTH_SAMPLING else math.inf


def _is_long_text(values: Any) -> bool:
    is_array = getattr(values, "ndim", 0) == 1 and not hasattr(values, "name")  # nor a Series or an Index
    return is_array and len(values) >= _WORTH_SAMPLING and (values.dtype == object or keys.is_text(values))


def is_worth_encoding(values: Any) -> bool:
    """Whether this is an array of text that we hash faster than pandas."""
    return _is_long_text(values) and keys.survey(values).method is not None


def is_worth_recoding(values: pd.Categorical) -> bool:
    return len(values) >= max(_WORTH_SAMPLING, 32 * len(values.categories))


def _engine(rows: float, step: _Step, host: float = 0, calls: int = 1) -> Callable[[Target], float]:
    """The time of so many queries on the rows, and of the host's work beside them."""

    def seconds(target: Target) -> float:
        work = Work(scattered=step.scatters, gathered=step.gathers) * rows
        if target.shares_host_memory and not settings().strict:
            query = target.seconds(work) + rows * step.sorts * _SORTING
        else:
            query = target.seconds(work + Work(sorted=step.sorts, transferred=12) * rows)
        return host + calls * (CALL_SECONDS + rows * _ENCODING + query)

    return seconds


def _saved_by_encoding(column: Any, survey: keys.Survey, sorts: bool) -> float:
    """What pandas takes to number a key, less what we do."""
    if survey.method == "range":
        is_sorted = keys.seems_sorted(column)
        per_key = (
            0 if is_sorted else (1 + sorts) * _NEW_KEY * (0.4 if survey.distinct < 20 * _KEYS_IN_CACHE else 1)
        )
        return len(column) * (_HASHING / (1 + 4 * is_sorted) - _ENCODING) + survey.distinct * per_key
    if survey.method is None:  # pandas then looks at the distinct values once more
        return -survey.distinct * _NEW_KEY * 2
    return len(column) * (_WIDENING if survey.method == "hash" else _WIDENING / 2)


def of_group_step(
    how: str, rows: int, blocks: Sequence[Any], grouping: Callable[[], Grouping], n: int = 1
) -> Estimate:
    """`grouping` is asked only about a long table. `n` rows or quantiles are wanted of each group."""
    columns = max(1, sum(1 if block.ndim == 1 else len(block) for block in blocks))
    step, own = _STEPS[how], grouping() if rows >= _WORTH_SAMPLING else Grouping()
    groups = min(math.prod(one.distinct for one in own.surveys), rows) if own.surveys else rows / 16
    saved = sum(_saved_by_encoding(*pair, own.sorts) for pair in zip(own.columns, own.surveys, strict=True))
    if len(own.columns) > 1:
        saved += rows * _COMBINING + groups * _NEW_KEY * (len(own.columns) - 1)
    if own.is_encoded:
        saved = max(saved, 0) + groups * _LABELLING
    if how in ("head", "tail") and 32 * groups * n > rows:
        step = _STEPS["cumcount"]
    elif how in ("median", "quantile"):  # the engine narrows a few long groups down, and sorts all others
        is_narrowed = groups <= min(rows / 128, _KEYS_IN_CACHE)
        step = step._replace(scatters=n * step.scatters, sorts=0 if is_narrowed else 8)
    elif how == "rolling":
        step = step._replace(
            seconds=step.seconds + _ROLLING_GROUP * groups * bool(own.surveys) / max(rows, 1)
        )
    elif groups > _KEYS_IN_CACHE * 8 and how in REDUCTIONS:
        step = step._replace(scatters=3 * step.scatters, seconds=2 * step.seconds)
    # Labels and extension arrays are unpacked on the host first.
    unpacking = sum(rows * step.seconds for block in blocks if block.dtype.kind not in "biuf")
    labelling = groups * _LABELLING * (1 if own.sorts else 2)  # unsorted groups need their first rows
    host = own.share * (max(-saved, 0) + labelling) + unpacking
    return rows * columns * step.seconds + own.share * max(saved, 0), _engine(rows, step, host, columns)


def of_window(how: str, rows: int) -> Estimate:
    return rows * _STEPS[how].seconds, _engine(rows, _STEPS[how])


def _surveyed(columns: Sequence[Any]) -> list[keys.Survey]:
    """Of a long table, if all its columns are quick to encode."""
    surveys = list(map(keys.survey, columns)) if len(columns[0]) >= _WORTH_SAMPLING else []
    return surveys if all(one.method for one in surveys) else []


def _quick_hashing(column: Any, survey: keys.Survey) -> tuple[float, float]:
    """pandas' seconds to hash a column without numbering its rows, and ours to encode it."""
    rows, new = len(column), survey.distinct * _NEW_KEY
    if survey.method == "hash":
        return rows * (3e-8 if column.dtype == object else _HASHING) + new, rows * _HASHING / 2 + 3 * new
    return rows * (_HASHING / 2 if survey.method == "range" else 2 * _ENCODING) + new, rows * _ENCODING


def of_value_counts(column: Any) -> Estimate:
    surveys = _surveyed([column])
    theirs, ours = _quick_hashing(column, surveys[0]) if surveys else (0, 0)
    labelling = sum(one.distinct * 3 * _NEW_KEY for one in surveys)
    return theirs, _engine(len(column), _STEPS["size"], ours + labelling)


def of_isin(column: Any) -> Estimate:
    surveys = _surveyed([column])
    theirs, ours = _quick_hashing(column, surveys[0]) if surveys else (0, 0)
    # NumPy finds small integers in a table, and Arrow soon rules out text that is not among a few values.
    is_slow = not (keys.is_integer_array(column) or keys.is_in_arrow(column))
    return theirs * is_slow, _engine(len(column), _Step(0, 0, 2), ours)


def of_duplicates(columns: Sequence[Any]) -> Estimate:
    rows, surveys = len(columns[0]), _surveyed(columns)
    if not surveys or math.prod(one.distinct for one in surveys) > 2 * rows:
        return 0, _engine(rows, _Step(0, 30, 30))
    if len(columns) == 1:
        theirs, ours = _quick_hashing(columns[0], surveys[0])
    else:
        theirs, ours = rows * (_COMBINING + len(columns) * _HASHING), rows * len(columns) * _ENCODING
    return theirs, _engine(rows, _Step(0, 2, 4), ours)


def of_sort(columns: Sequence[Any], is_stable: bool) -> Estimate:
    """To tell that an unstable sort has no ties takes a sort, so that one is never worth it on a CPU."""
    rows, theirs, sorts = len(columns[0]), 0.0, 1
    if is_stable and rows >= _WORTH_SAMPLING and not keys.seems_sorted(columns[0]):
        for column in columns:
            found, is_number = keys.survey(column), column.dtype.kind in "iufmM"
            is_wide = found.method is None or (is_number and found.method != "range")
            # NumPy sorts keys of up to 16 bits by radix, and few distinct values soon form runs.
            is_radix = found.method == "categories" or (
                isinstance(column, np.ndarray) and column.itemsize <= 2
            )
            theirs += _HASHING if is_radix else 1e-8 * math.log2(found.distinct + 1)
            sorts += is_wide * (8 if is_number else 40)
    return rows * theirs, _engine(rows, _Step(0, 0, 30, sorts))


def of_selection(rows: int, n: int) -> Estimate:
    return rows * 1.3e-8, _engine(rows, _Step(0, 1, 8, 8 * (n > 1024)))


def of_merge(probes: Sequence[Any], builds: Sequence[Any], sorts: bool) -> Estimate:
    """The rows of `probes` look for theirs in `builds`."""
    probe, build = probes[0], builds[0]
    rows = len(probe) + len(build)
    if rows < _WORTH_SAMPLING or not len(probe) or not len(build):
        return rows * _HASHING, _engine(rows, _Step(0, 10, 20, sorts))
    if len(probes) > 1 or (keys.seems_sorted(probe) and keys.seems_sorted(build)):
        return rows * 3e-9, _engine(rows, _Step(0, 10, 20, sorts))  # pandas hashes as we do, or not at all
    own, theirs = keys.survey(probe), keys.survey(build)
    is_lookup = theirs.distinct >= 0.7 * len(build) and _starts_unique(build)
    step = _Step(0, 1, 2, 4 * sorts) if is_lookup else _Step(0, 20, 80, len(build) / rows + sorts)
    seconds = rows * (_HASHING if is_lookup else 3e-8) + max(theirs.distinct - _KEYS_IN_CACHE, 0) * _NEW_KEY
    if keys.is_in_arrow(probe) and keys.is_text(probe):
        seconds += rows * _BOXING_TEXT
    elif own.method is None:
        seconds = rows * 3e-9
    elif keys.is_integer_array(probe) and (own.method, theirs.method) != ("range", "range"):
        step = step._replace(scatters=step.scatters + 10, gathers=step.gathers + 20)
    return seconds, _engine(rows, step)


def _starts_unique(values: Any) -> bool:
    """Among n values, some 8√n hold dozens of repeats if each value occurs twice."""
    head = values[: 8 * math.isqrt(len(values))]
    return len(pd.unique(head)) == len(head)
