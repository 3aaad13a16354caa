"""The step of pandas' merges that the engine takes over: finding which rows go together."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas._libs import join as join_kernels

from tpuapps.db.pandas import costs, joins, keys
from tpuapps.db.pandas.routing import Refusal, Request, Shortcut, hook, shortcut
from tpuapps.runtime import host_memory

pandas_merge: Any = importlib.import_module("pandas.core.reshape.merge")

_OPERATION = "db.merge"
_ROWS_PER_SAMPLE = 500
_FEWEST_SAMPLES = 64
_factorize_keys = pandas_merge._factorize_keys


def _pair_codes(left: Any, right: Any, sort: bool) -> tuple[np.ndarray, np.ndarray, int]:
    """pandas compares the values, each only once if they repeat, so its rules for types and nulls hold."""
    # What pandas casts integers to can depend on their values, and a range has values that no row has.
    found = [None if keys.is_integer_array(side) else keys.repeats(side) for side in (left, right)]
    labels = [side if one is None else one.all_labels for side, one in zip((left, right), found, strict=True)]
    *tables, count = _factorize_keys(*labels, sort=sort)
    left, right = (
        table if one is None else keys.taken(table.astype(np.min_scalar_type(-count - 1)), one.codes)
        for table, one in zip(tables, found, strict=True)
    )
    return left, right, count


def _encode(left: Sequence[Any], right: Sequence[Any], sort: bool) -> tuple[joins.Keys, joins.Keys]:
    def as_integers(*pair: Any) -> Sequence[np.ndarray]:
        are_plain = all(keys.is_integer_array(x) and x.dtype not in (bool, np.uint64) for x in pair)
        return pair if are_plain else _pair_codes(pair[0], pair[1], sort)

    pairs = list(map(as_integers, left, right))
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


@shortcut("_factorize_keys", pandas_merge)
def _encode_text(lk: Any, rk: Any, sort: bool = True, how: Any = None) -> Shortcut | None:
    """For the merges that pandas does, such as `merge_asof` with `by`."""
    if not costs.is_worth_encoding(max(lk, rk, key=len)):
        return None

    def run(_: Any) -> tuple[np.ndarray, np.ndarray, int]:
        left, right, count = _pair_codes(lk, rk, sort)
        return left.astype(np.intp), right.astype(np.intp), count

    return Shortcut(run)


def _request(
    left: Sequence[Any],
    right: Sequence[Any],
    how: str,
    sort: bool,
    finish: Callable[..., Any],
    row_bytes: int = 0,
    takes_none: bool = False,
) -> Request:
    """A join of two lists of key arrays. `finish(left_rows, right_rows)` gives what the hook returns.

    If it `takes_none`, that may stand for all the rows of a side.
    """
    _refuse_explosion(left, right, joins.PAIR_BYTES + row_bytes)
    times = costs.of_merge(*((right, left) if how == "right" else (left, right)), sort or how == "outer")

    def run(strategy: str) -> Any:
        pairs = joins.match_rows(*_encode(left, right, sort or how == "outer"), how, sort, strategy)
        sides = zip(pairs, (left, right), strict=True)
        return finish(*(np.arange(len(own[0])) if x is None and not takes_none else x for x, own in sides))

    return Request(_OPERATION, len(left[0]) + len(right[0]), *times, run)


def _refuse_explosion(left: Sequence[Any], right: Sequence[Any], row_bytes: int) -> None:
    """Refuse a result too large for memory, whoever would build it. Samples clear most joins quickly."""
    all_pairs, memory = len(left[0]) * len(right[0]), host_memory()
    if all_pairs * row_bytes <= memory:
        return
    random, samples = np.random.default_rng(0), []
    for side in (left, right):
        rows = random.integers(len(side[0]), size=max(len(side[0]) // _ROWS_PER_SAMPLE, _FEWEST_SAMPLES))
        samples.append([key.take(rows) for key in side])
    one, other, _ = zip(
        *(_factorize_keys(*pair, sort=False) for pair in zip(*samples, strict=True)), strict=True
    )
    share = joins.join_size(one, other) / (len(one[0]) * len(other[0]))
    if share * all_pairs * row_bytes > memory / 2:
        joins.refuse_if_too_large(joins.join_size(*_encode(left, right, sort=False)), row_bytes)


def _row_bytes(operation: Any) -> int:
    """About how much memory a row of the result takes."""
    return 8 * (len(operation.left.columns) + len(operation.right.columns))


def _unless_all(rows: np.ndarray | None, length: int) -> np.ndarray | None:
    """pandas writes None for all the rows in their own order, and then copies nothing."""
    return None if rows is None or pandas_merge.is_range_indexer(rows, length) else rows


@hook("_get_join_indexers", pandas_merge._MergeOperation)
def _join_on_keys(operation: Any) -> Request:
    left, right, how = operation.left_join_keys, operation.right_join_keys, operation.how
    left_length, right_length = len(left[0]), len(right[0])
    if len(left) == 1:
        left, right = ([pd.Index(side[0], copy=False)._values] for side in (left, right))

    def finish(left_rows: np.ndarray, right_rows: np.ndarray) -> tuple[Any, Any]:
        # pandas has a short cut for an empty table, and the dtypes of the key columns depend on it.
        is_empty = left_length == 0 or right_length == 0
        keeps_all = how in ("outer", "right" if left_length == 0 else "left")
        if is_empty and not (keeps_all and operation.sort):
            return left_rows, right_rows
        return _unless_all(left_rows, left_length), _unless_all(right_rows, right_length)

    if left_length == 0 or right_length == 0:
        longer = [
            _comparable(*pair)
            for pair in zip(*((left, right) if left_length else (right, left)), strict=True)
        ]
        left, right = ([key[:length] for key in longer] for length in (left_length, right_length))
    return _request(
        left, right, how, operation.sort, finish, _row_bytes(operation), left_length * right_length > 0
    )


def _comparable(key: Any, empty: Any) -> Any:
    """pandas lets an empty table have keys of any type, and orders keys of unlike types as objects."""
    is_alike = key.dtype == empty.dtype or key.dtype.kind == empty.dtype.kind != "O"
    return key if is_alike else np.asarray(key, dtype=object)


@hook("_left_join_on_index", pandas_merge)
def _join_keys_to_index(
    left_ax: pd.Index, right_ax: pd.Index, join_keys: list[Any], sort: bool = False
) -> Any:
    if isinstance(right_ax, pd.MultiIndex) and _has_nulls(right_ax):
        return Refusal(_OPERATION, "a MultiIndex with nulls is joined by rules of its own")

    def finish(left_rows: np.ndarray, right_rows: np.ndarray) -> tuple[Any, Any, Any]:
        if sort or len(left_rows) != len(left_ax):
            return left_ax.take(left_rows), left_rows, right_rows
        return left_ax, None, right_rows

    return _request(join_keys, _levels(right_ax), "left", sort, finish)


def _levels(index: pd.Index) -> list[Any]:
    return [index.get_level_values(level)._values for level in range(index.nlevels)]


@hook("_get_join_info", pandas_merge._MergeOperation)
def _join_indexes(operation: Any) -> Request | Refusal | None:
    if not (operation.left_index and operation.right_index) or operation.how == "asof":
        return None
    left, right, how = operation.left.index, operation.right.index, operation.how
    if reason := _why_indexes_need_pandas(left, right):
        return Refusal(_OPERATION, reason)

    def finish(left_rows: np.ndarray, right_rows: np.ndarray) -> tuple[Any, Any, Any]:
        kept = _unless_all(left_rows, len(left)), _unless_all(right_rows, len(right))
        if how == "outer" and kept[0] is not None:
            index = left.append(right).take(np.where(left_rows < 0, len(left) + right_rows, left_rows))
            index = index.astype(left.dtype).set_names(left.names)
        else:
            source, rows = (right, kept[1]) if how == "right" else (left, kept[0])
            index = source if rows is None else source.take(rows)
        return (
            operation._handle_anti_join(index, *kept)
            if getattr(operation, "anti_join", False)
            else (index, *kept)
        )

    return _request(_levels(left), _levels(right), how, operation.sort, finish, _row_bytes(operation))


def _why_indexes_need_pandas(left: pd.Index, right: pd.Index) -> str | None:
    are_nested = [isinstance(index, pd.MultiIndex) for index in (left, right)]
    if any(are_nested) and not (all(are_nested) and left.names == right.names):
        return "indexes with different levels are joined on those that they share"
    if len(left) == 0 or len(right) == 0:
        return "an index is empty"
    for one, other in zip(*(getattr(index, "levels", [index]) for index in (left, right)), strict=True):
        if one.dtype != other.dtype:
            return f"the indexes differ in type: {one.dtype} and {other.dtype}"
        if not all(level.dtype.kind in "biufmM" or level.inferred_type == "string" for level in (one, other)):
            return f"an index of {one.dtype} with these values is ordered by rules of its own"
    for index in (left, right):
        if _has_nulls(index):
            return "an index with nulls is ordered by rules of its own"
        if getattr(index, "freq", None) is not None or (isinstance(index, pd.RangeIndex) and index.step < 0):
            return "pandas joins regular ranges by their bounds"
    return None


def _has_nulls(index: pd.Index) -> bool:
    if isinstance(index, pd.MultiIndex):
        return any((codes < 0).any() for codes in index.codes)
    return bool(index.hasnans)


def _join_all(operation: Any) -> Request:
    left, right = (np.zeros(len(side), np.int8) for side in (operation.left, operation.right))
    return _request([left], [right], "inner", False, lambda *rows: rows, _row_bytes(operation))


if hasattr(pandas_merge, "_CrossMergeOperation"):  # older versions join on a constant column
    hook("_get_join_indexers", pandas_merge._CrossMergeOperation)(_join_all)


def _join_nearest(
    direction: str,
    left: np.ndarray,
    right: np.ndarray,
    left_by: np.ndarray | None,
    right_by: np.ndarray | None,
    is_exact: bool = True,
    tolerance: Any = None,
    *_: Any,
) -> Request | Refusal:
    """The kernel of `merge_asof`. pandas has checked that the times ascend, and has encoded `by`."""
    if left.dtype != right.dtype or left.dtype.kind not in "iuf" or left.dtype == np.float16:
        return Refusal("db.merge_asof", f"keys of {left.dtype} have no tensor program")
    rows = len(left) + len(right)
    sides = [[times] if by is None else [times, by] for times, by in ((left, left_by), (right, right_by))]

    def side(is_forward: bool, strategy: str) -> tuple[np.ndarray, np.ndarray]:
        comparison = ("l" if is_forward else "g") + ("e" if is_exact else "t")
        found = joins.nearest_rows(sides[0], sides[1], comparison, strategy)
        times = right[found] if len(right) else left
        with np.errstate(all="ignore"):
            gaps = times - left if is_forward else left - times
        return found if tolerance is None else np.where(gaps > left.dtype.type(tolerance), -1, found), gaps

    def run(strategy: str) -> tuple[np.ndarray, np.ndarray]:
        found, gaps = side(direction == "forward", strategy)
        if direction == "nearest":
            later, later_gaps = side(True, strategy)
            found = np.where((later < 0) | ((found >= 0) & (gaps <= later_gaps)), found, later)
        return np.arange(len(left)), found

    def obstacle() -> str | None:
        return (
            "the right table does not fit in memory_limit"
            if len(right) > joins.most_right_rows(*sides)
            else None
        )

    return Request("db.merge_asof", rows, *costs.of_window("merge_asof", rows), run, obstacle)


for _direction in ("backward", "forward", "nearest"):
    hook(f"asof_join_{_direction}_on_X_by_Y", join_kernels, is_optional=True)(
        functools.partial(_join_nearest, _direction)
    )
