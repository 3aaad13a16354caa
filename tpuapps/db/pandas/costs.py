"""What a step costs in pandas, and on the engine. The host's times were measured on two x86 cores.

Work that both ways do alike is left out. On a CPU much of the gain is in encoding the keys. pandas hashes
them once for all the steps of a group-by, so each step is credited with only its share of that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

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
_SORTING_KEY = 1e-7
_LABELLING = 4e-8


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
    **dict.fromkeys(("first", "last", "prod"), _Step(3e-9, 4)),
    **dict.fromkeys(("idxmin", "idxmax"), _Step(3e-9, 8, 2)),
    **dict.fromkeys(("var", "std"), _Step(6e-9, 10, 2)),
    "median": _Step(2.5e-8, 2, 2, 4),
    "quantile": _Step(8e-8, 2, 2, 4),
    "nunique": _Step(6e-8, 30, 30),
}
REDUCTIONS = frozenset(_REDUCTIONS)
_STEPS = {
    **_REDUCTIONS,
    **dict.fromkeys(("cumcount", "head", "tail"), _Step(5e-8, 5, 10, 1)),
    "cumsum": _Step(5e-9, 5, 40, 1),
    "shift": _Step(3e-9, 5, 20, 1),
    "rank": _Step(3e-7, 5, 30, 4),
    "rolling": _Step(1.5e-7, 5, 50, 2),
    "merge_asof": _Step(1e-8, 5, 40, 4),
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
        per_key = 0 if is_sorted else _NEW_KEY + sorts * _SORTING_KEY
        return len(column) * (_HASHING / (1 + 4 * is_sorted) - _ENCODING) + survey.distinct * per_key
    if survey.method is None:  # pandas then looks at the distinct values once more
        return -survey.distinct * _NEW_KEY * 2
    return len(column) * _WIDENING


def of_group_step(how: str, rows: int, blocks: Sequence[Any], grouping: Callable[[], Grouping]) -> Estimate:
    """`grouping` is asked only about a long table."""
    columns = max(1, sum(1 if block.ndim == 1 else len(block) for block in blocks))
    step, own = _STEPS[how], grouping() if rows >= _WORTH_SAMPLING else Grouping()
    groups = min(math.prod(one.distinct for one in own.surveys), rows) if own.surveys else rows / 16
    saved = sum(_saved_by_encoding(*pair, own.sorts) for pair in zip(own.columns, own.surveys, strict=True))
    if len(own.columns) > 1:
        saved += rows * _COMBINING + groups * _NEW_KEY * (len(own.columns) - 1)
    if own.is_encoded:
        saved = max(saved, 0) + groups * _LABELLING
    if groups > _KEYS_IN_CACHE * 8:
        step = step._replace(scatters=3 * step.scatters, seconds=2 * step.seconds)
    # Labels and extension arrays are unpacked on the host first.
    unpacking = sum(rows * step.seconds for block in blocks if block.dtype.kind not in "biuf")
    host = own.share * max(-saved, 0) + unpacking + groups * _LABELLING * own.share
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
    # NumPy finds small integers in a table, as we would.
    return theirs * (not keys.is_integer_array(column)), _engine(len(column), _Step(0, 0, 2), ours)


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
    rows = len(columns[0])
    surveys = _surveyed(columns) if is_stable and not keys.seems_sorted(columns[0]) else []
    are_narrow = all(
        x.dtype.kind not in "fmM" and (one.method == "range" or x.dtype.kind not in "iu")
        for x, one in zip(columns, surveys, strict=False)
    )
    is_narrow = bool(surveys) and are_narrow and math.prod(one.distinct for one in surveys) * rows < 2**58
    is_radix = all(
        x.dtype.itemsize <= 2 if isinstance(x, np.ndarray) else hasattr(x, "codes") for x in columns
    )
    theirs = rows * len(columns) * (6e-8 if is_narrow and not is_radix else _HASHING)
    return theirs, _engine(rows, _Step(0, 0, 2, 1 if is_narrow else 4 * len(columns)))


def of_selection(rows: int, n: int) -> Estimate:
    return rows * 2e-8, _engine(rows, _Step(0, 1, 4, 4 * (n > 1024)))


def of_merge(probes: Sequence[Any], builds: Sequence[Any], sorts: bool) -> Estimate:
    """The rows of `probes` look for theirs in `builds`."""
    probe, build = probes[0], builds[0]
    rows = len(probe) + len(build)
    if rows < _WORTH_SAMPLING or not len(probe) or not len(build):
        return rows * _HASHING, _engine(rows, _Step(0, 10, 20, sorts))
    own, theirs = keys.survey(probe), keys.survey(build)
    is_lookup = len(probes) == 1 and theirs.distinct >= 0.7 * len(build) and _starts_unique(build)
    step = _Step(0, 1, 2, sorts) if is_lookup else _Step(0, 4, 10, len(build) / rows + sorts)
    seconds = rows * (_HASHING if is_lookup else 3e-8) + max(theirs.distinct - _KEYS_IN_CACHE, 0) * _NEW_KEY
    if len(probes) == 1 and keys.is_in_arrow(probe) and keys.is_text(probe):
        seconds += rows * _BOXING_TEXT
    elif len(probes) > 1 or own.method is None or (keys.seems_sorted(probe) and keys.seems_sorted(build)):
        seconds = rows * 3e-9
    elif keys.is_integer_array(probe) and (own.method, theirs.method) != ("range", "range"):
        step = step._replace(scatters=step.scatters + 10, gathers=step.gathers + 20)
    return seconds, _engine(rows, step)


def _starts_unique(values: Any) -> bool:
    """Among n values, some 8√n hold dozens of repeats if each value occurs twice."""
    head = values[: 8 * math.isqrt(len(values))]
    return (
        keys.encode(head).count >= len(head)
        if not keys.is_integer_array(head)
        else len(np.unique(head)) == len(head)
    )
