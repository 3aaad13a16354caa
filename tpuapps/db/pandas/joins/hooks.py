"""The step of pandas' merges that tensor programs take over: finding which rows go together."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.pandas import keys
from tpuapps.db.pandas.joins.blocks import RowPairs
from tpuapps.db.pandas.joins.lookups import join_seconds
from tpuapps.db.pandas.joins.pairs import PAIR_BYTES, join_rows, join_size, refuse_if_too_large
from tpuapps.db.pandas.keys import PairCodes
from tpuapps.db.pandas.routing import CALL_SECONDS, Refusal, Request, hook
from tpuapps.db.pandas.sorting import argsort, sort_seconds
from tpuapps.runtime import Target, host_memory

pandas_merge: Any = importlib.import_module("pandas.core.reshape.merge")

_OPERATION = "db.merge"
# pandas' seconds for a row of either side, beyond the hashing that both ways pay.
_PAIRING = 1e-8
_HASHING_INTEGERS = 8e-9
_MERGING_SORTED = 3e-9
_BOXING_TEXT = 1e-7  # it turns Arrow strings into objects to see whether they are sorted
_NEW_KEY = 1e-7  # for each row of the table that is looked up in, beyond those in the cache
_KEYS_IN_CACHE = 50_000
_WORTH_SAMPLING = 200_000
_ROWS_PER_SAMPLE = 500
_FEWEST_SAMPLES = 64


def match_rows(codes: PairCodes, how: str, sort: bool, strategy: str, row_bytes: int = 0) -> RowPairs:
    """The left and right row of each row of a merge, in pandas' order. -1 stands for no row."""
    if how == "right":
        return match_rows(PairCodes(codes.right, codes.left, codes.count), "left", sort, strategy, row_bytes)[
            ::-1
        ]
    left, rows = codes.left, None
    if how == "outer":
        # A stand-in on the left for each key that only the right has turns it into a left join.
        only_right = np.zeros(codes.count, bool)
        only_right[codes.right] = True
        only_right[codes.left] = False
        left = np.concatenate([left, np.flatnonzero(only_right)])
    if sort or how == "outer":
        rows = argsort([left.astype(np.int32)], strategy="sort" if strategy != "auto" else strategy)
        left, rows = left[rows], np.where(rows < len(codes.left), rows, -1)
    kind = "inner" if how == "inner" else "left"
    left_rows, right_rows = join_rows(
        left, codes.right, codes.count, how=kind, strategy=strategy, row_bytes=row_bytes, ends_plan=True
    )
    return (left_rows if rows is None else rows[left_rows]), right_rows


def _encode(left: Sequence[Any], right: Sequence[Any], sort: bool) -> PairCodes:
    """pandas encodes all but small integers, so that its rules for mixed types and for nulls hold."""
    pairs = [
        keys.own_pair_codes(one, other) or PairCodes(*pandas_merge._factorize_keys(one, other, sort=sort))
        for one, other in zip(left, right, strict=True)
    ]
    return keys.combine_pairs(pairs, sort=sort)


def _request(
    left: Sequence[Any],
    right: Sequence[Any],
    how: str,
    sort: bool,
    finish: Callable[..., Any],
    row_bytes: int = 0,
) -> Request:
    """A join of two lists of key arrays. `finish(left_rows, right_rows)` gives what the hook returns."""
    probe, build = (right, left) if how == "right" else (left, right)
    probe_rows, build_rows = len(probe[0]), len(build[0])
    rows = probe_rows + build_rows
    _refuse_explosion(left, right, PAIR_BYTES + row_bytes)
    lookup_seconds = _pandas_lookup_seconds(probe, build) if rows >= _WORTH_SAMPLING else None

    def tensor_seconds(target: Target) -> float:
        pairs = probe_rows if lookup_seconds is None else None
        seconds = CALL_SECONDS + join_seconds(target, probe_rows, build_rows, pairs)
        return seconds + (sort_seconds(target, probe_rows) if sort or how == "outer" else 0)

    def run(strategy: str) -> Any:
        return finish(*match_rows(_encode(left, right, sort), how, sort, strategy, row_bytes))

    return Request(_OPERATION, rows, lookup_seconds or rows * _PAIRING, tensor_seconds, run)


def _refuse_explosion(left: Sequence[Any], right: Sequence[Any], row_bytes: int) -> None:
    """Refuse a result too large for memory, whoever would build it. Samples clear most joins quickly."""
    all_pairs, memory = len(left[0]) * len(right[0]), host_memory()
    if all_pairs * row_bytes <= memory:
        return
    random, samples = np.random.default_rng(0), []
    for side in (left, right):
        rows = random.integers(len(side[0]), size=max(len(side[0]) // _ROWS_PER_SAMPLE, _FEWEST_SAMPLES))
        samples.append([key.take(rows) for key in side])
    # Hashed, since so few rows would be lost in a table with a slot for every integer.
    hashed = [
        PairCodes(*pandas_merge._factorize_keys(*pair, sort=False)) for pair in zip(*samples, strict=True)
    ]
    codes = keys.combine_pairs(hashed, sort=False)
    share = join_size(codes.left, codes.right, codes.count) / (len(codes.left) * len(codes.right))
    if share * all_pairs * row_bytes > memory / 2:
        codes = _encode(left, right, sort=False)
        refuse_if_too_large(join_size(codes.left, codes.right, codes.count), row_bytes)


def _pandas_lookup_seconds(probes: Sequence[Any], builds: Sequence[Any]) -> float | None:
    """pandas' time, if the keys need little hashing by us and a row seems to have one partner at most."""
    (probe, *others), build = probes, builds[0]
    rows = len(probe) + len(build)
    if others:
        return None
    if all(isinstance(key, pd.arrays.ArrowStringArray) for key in (probe, build)):
        is_lookup = len(build) <= len(probe) // 4 and len(build.unique()) == len(build)
        return rows * _BOXING_TEXT if is_lookup else None
    probe_span, build_span = keys.sampled_span(probe), keys.sampled_span(build)
    if probe_span is None or build_span is None or max(probe_span, build_span) > rows:
        return None
    if not keys.seems_unique(build):
        return None
    if keys.seems_sorted(probe) and keys.seems_sorted(build):
        return rows * _MERGING_SORTED
    return rows * (_PAIRING + _HASHING_INTEGERS) + max(len(build) - _KEYS_IN_CACHE, 0) * _NEW_KEY


def _row_bytes(operation: Any) -> int:
    """About how much memory a row of the result takes."""
    return 8 * (len(operation.left.columns) + len(operation.right.columns))


def _unless_all(rows: np.ndarray, length: int) -> np.ndarray | None:
    """pandas writes None for all the rows in their own order, and then copies nothing."""
    return None if pandas_merge.is_range_indexer(rows, length) else rows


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
    return _request(left, right, how, operation.sort, finish, _row_bytes(operation))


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
