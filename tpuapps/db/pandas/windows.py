"""What each row gets from the other rows of its group, as the engine's window functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tpuapps.db.columns.types import BIGINT, DOUBLE
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.logical.measures import Frame, SortKey, WindowFunction
from tpuapps.db.pandas import parts, plans
from tpuapps.db.pandas.plans import Numbers
from tpuapps.runtime import spans

_SO_FAR, _WHOLE = Frame(None, 0, False), Frame(None, None, False)


def _windows(
    codes: Sequence[np.ndarray],
    columns: Sequence[Numbers],
    lower: Callable[..., tuple[Sequence[WindowFunction], Sequence[SortKey]]],
    strategy: str,
) -> list[Numbers]:
    """Each row's results of `lower(*columns)`: some functions, and an order whose ties stay as they are."""

    def run(rows: np.ndarray | slice) -> list[Numbers]:
        table, refs = plans.scan(*(one[rows] for one in codes), *(one.take(rows) for one in columns))
        functions, order = lower(*refs[len(codes) :])
        results = {Ref(str(one), one.type): one for one in functions}
        node = plan.Window(table, results, tuple(refs[: len(codes)]), tuple(order))
        return plans.run(node, list(results), strategy)

    most = most_rows(len(codes[0]), len(codes))
    if len(codes[0]) <= most:
        return run(slice(None))
    divided = list(parts.by_key(codes, most))
    places = np.empty(len(codes[0]), np.intp)
    places[np.concatenate(divided)] = np.arange(len(places))
    return [plans.joined(found).take(places) for found in zip(*map(run, divided), strict=True)]


def most_rows(rows: int, keys: int = 1) -> int:
    """Of one window query. Only `leaders`, `places` and `running_sums` can divide a longer group."""
    return plans.most_rows(rows, keys + 1)


def why_too_long(rows: int, codes: Callable[[], np.ndarray]) -> str | None:
    most = most_rows(rows)
    is_too_long = rows > most and parts.longest_group(codes()) > most
    return "a group does not fit in memory_limit" if is_too_long else None


def _carried(codes: np.ndarray, totals: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Running totals from those within stretches of rows. Codes start at -1."""
    most = most_rows(len(codes))
    if len(codes) <= most:
        return totals(slice(None))
    found = [totals(rows) for rows in spans(len(codes), most)]
    carried = np.zeros(int(codes.max()) + 2, found[0].dtype)
    for rows, own in zip(spans(len(codes), most), found, strict=True):
        with np.errstate(all="ignore"):
            own += carried[codes[rows]]
        carried[codes[rows]] = own  # the last row of each group stays
    return np.concatenate(found)


def _summed(given: Expression) -> Expression:
    return cast(given, {"float": DOUBLE, "boolean": BIGINT}.get(given.type.kind, given.type))


def _rows(codes: np.ndarray) -> Numbers:
    return Numbers(plans.row_numbers(len(codes)))


def leaders(codes: Sequence[np.ndarray], strategy: str) -> np.ndarray:
    """The first row that has each row's codes."""
    most = most_rows(len(codes[0]), len(codes))
    if len(codes[0]) <= most:
        return _windows(
            codes, [_rows(codes[0])], lambda row: ([WindowFunction("min", row, frame=_WHOLE)], ()), strategy
        )[0].values
    first = plans.row_numbers(len(codes[0]))
    for rows in parts.by_key(codes, most):
        first[rows] = rows[0 if len(rows) > most else leaders([one[rows] for one in codes], strategy)]
    return first


def places(codes: np.ndarray, strategy: str) -> np.ndarray:
    """How many rows of its group come before each.

    >>> places(np.array([0, 1, 0, 0]), "auto").tolist()
    [0, 0, 1, 2]
    """

    def counts(rows: slice) -> np.ndarray:
        (numbers,) = _windows([codes[rows]], [], lambda: ([WindowFunction("row_number")], ()), strategy)
        return numbers.filled(0, np.int64)

    return _carried(codes, counts) - 1


def leading_rows(codes: np.ndarray, count: int, most: int, strategy: str) -> np.ndarray:
    """The first `most` rows of each of about `count` groups, in order."""
    if 8 * count * most > len(codes) or len(codes) > most_rows(len(codes)):
        return np.flatnonzero(places(codes, strategy) < most)
    # Given an order, the engine drops most of the rows before it sorts.
    table, (code, row) = plans.scan(codes, _rows(codes))
    number = Ref("number", BIGINT)
    node = plan.Window(table, {number: WindowFunction("row_number")}, (code,), (SortKey(row),))
    (rows,) = plans.run(plan.Filter(node, (call("le", number, literal(most)),)), [row], strategy)
    return np.sort(rows.values)


def running_sums(codes: np.ndarray, column: Numbers, strategy: str) -> np.ndarray:
    """As int64, which wraps, or as float64."""

    def totals(rows: slice) -> np.ndarray:
        (sums,) = _windows(
            [codes[rows]],
            [column.take(rows)],
            lambda x: ([WindowFunction("sum", _summed(x), frame=_SO_FAR)], ()),
            strategy,
        )
        return sums.filled(0, np.float64 if column.values.dtype.kind == "f" else np.int64)

    return _carried(codes, totals)


def shifted_rows(codes: np.ndarray, periods: int, strategy: str) -> np.ndarray:
    """The row of its group that is `periods` before each, or -1."""
    frame = Frame(-periods, -periods, False)
    (rows,) = _windows(
        [codes], [_rows(codes)], lambda x: ([WindowFunction("first_value", x, frame=frame)], ()), strategy
    )
    return rows.filled(-1, np.int64)


def ranks(
    codes: np.ndarray, column: Numbers, method: str, ascending: bool, nulls: str, pct: bool, strategy: str
) -> np.ndarray:
    """pandas' `rank`, whose `na_option` is `nulls`."""
    column = column.without_nan()
    least, most = WindowFunction("rank"), WindowFunction("last_rank")
    functions = {
        **{"average": [least, most], "min": [least], "max": [most]},
        **{"first": [WindowFunction("row_number")], "dense": [WindowFunction("dense_rank")]},
    }[method]
    found = _windows(
        [codes], [column], lambda x: (functions, [SortKey(x, not ascending, nulls == "top")]), strategy
    )
    result = (found[0].values.astype(np.float64) + found[-1].values) / 2
    counted = Numbers(found[0].values, column.valid if nulls == "keep" else None)
    if pct:
        how = "max" if method == "dense" else "count"
        (sizes,) = _windows(
            [codes], [counted], lambda x: ([WindowFunction(how, x, frame=_WHOLE)], ()), strategy
        )
        result /= np.maximum(sizes.filled(1, np.int64), 1)
    return Numbers(result, counted.valid).filled(np.nan, np.float64)


def rolling(
    codes: np.ndarray, values: np.ndarray, how: str, frame: Frame, fewest: int, ddof: int, strategy: str
) -> np.ndarray:
    """The "sum", "mean", "min", "max", "var" or "std" of float64s, where a frame has at least `fewest`."""
    names = {"mean": "sum", "var": "squares", "std": "squares"}.get(how, how), "count"
    found, (counts, _) = _windows(
        [codes],
        [Numbers(values)],
        lambda x: ([WindowFunction(n, x, frame=frame) for n in names], ()),
        strategy,
    )
    result = found.filled(0 if how == "sum" else np.nan, np.float64)
    if how in ("mean", "var", "std"):
        free = counts - np.float64(0 if how == "mean" else ddof)
        result /= np.where(free > 0, free, np.nan)
    result[counts < fewest] = np.nan
    return np.sqrt(result) if how == "std" else result
