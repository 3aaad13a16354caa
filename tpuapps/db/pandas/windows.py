"""What each row gets from the other rows of its group, as the engine's window functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tpuapps.db.columns.types import BIGINT, DOUBLE
from tpuapps.db.functions import call, cast, literal
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.logical.measures import Frame, SortKey, WindowFunction
from tpuapps.db.pandas import plans
from tpuapps.db.pandas.plans import Numbers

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

    parts = _whole_groups(codes, plans.most_rows(len(codes[0]), len(codes) + len(columns)))
    if not parts:
        return run(slice(None))
    places = np.empty(len(codes[0]), np.intp)
    places[np.concatenate(parts)] = np.arange(len(places))
    return [_joined(found).take(places) for found in zip(*map(run, parts), strict=True)]


def _whole_groups(codes: Sequence[np.ndarray], most: int) -> list[np.ndarray]:
    """The rows in parts of about `most` that divide no group, or none if they all fit."""
    if len(codes[0]) <= most:
        return []
    count = -(-len(codes[0]) // most)
    mixed = np.zeros(len(codes[0]), np.uint32)
    for one in codes:
        mixed = (mixed + one.astype(np.uint32)) * np.uint32(0x9E3779B1)
    part = ((mixed >> 8) % count).astype(np.min_scalar_type(count))
    parts = np.split(np.argsort(part, kind="stable"), np.cumsum(np.bincount(part)))
    return [rows for rows in parts if len(rows)]


def _joined(parts: Sequence[Numbers]) -> Numbers:
    flags = [np.ones(len(values), bool) if valid is None else valid for values, valid in parts]
    return Numbers(np.concatenate([values for values, _ in parts]), np.concatenate(flags))


def _summed(given: Expression) -> Expression:
    return cast(given, {"float": DOUBLE, "boolean": BIGINT}.get(given.type.kind, given.type))


def _rows(codes: np.ndarray) -> Numbers:
    return Numbers(plans.row_numbers(len(codes)))


def leaders(codes: Sequence[np.ndarray], strategy: str) -> np.ndarray:
    """The first row that has each row's codes."""
    first = _windows(
        codes, [_rows(codes[0])], lambda row: ([WindowFunction("min", row, frame=_WHOLE)], ()), strategy
    )
    return first[0].values


def places(codes: np.ndarray, strategy: str) -> np.ndarray:
    """How many rows of its group come before each.

    >>> places(np.array([0, 1, 0, 0]), "auto").tolist()
    [0, 0, 1, 2]
    """
    return _windows([codes], [], lambda: ([WindowFunction("row_number")], ()), strategy)[0].values - 1


def leading_rows(codes: np.ndarray, count: int, most: int, strategy: str) -> np.ndarray:
    """The first `most` rows of each of about `count` groups, in order."""
    if 8 * count * most > len(codes) or len(codes) > plans.most_rows(len(codes), 2):
        return np.flatnonzero(places(codes, strategy) < most)
    # Given an order, the engine drops most of the rows before it sorts.
    table, (code, row) = plans.scan(codes, _rows(codes))
    number = Ref("number", BIGINT)
    node = plan.Window(table, {number: WindowFunction("row_number")}, (code,), (SortKey(row),))
    (rows,) = plans.run(plan.Filter(node, (call("le", number, literal(most)),)), [row], strategy)
    return np.sort(rows.values)


def running_sums(codes: np.ndarray, column: Numbers, strategy: str) -> np.ndarray:
    """As int64, which wraps, or as float64."""
    (sums,) = _windows(
        [codes], [column], lambda x: ([WindowFunction("sum", _summed(x), frame=_SO_FAR)], ()), strategy
    )
    return sums.filled(0, np.float64 if column.values.dtype.kind == "f" else np.int64)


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
