"""The groups of a pandas group-by as codes, and the way back from codes to its result index."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.groupby.ops import BaseGrouper

from tpuapps.db.columns.sources import on_threads
from tpuapps.db.pandas import costs, keys, reductions, windows
from tpuapps.db.pandas.adapter import dtypes
from tpuapps.db.pandas.adapter.dtypes import PANDAS_VERSION
from tpuapps.db.pandas.plans import Numbers


@dataclass
class _Known:
    """What the steps of one group-by share. pandas, too, reads its keys only once."""

    seen: int = 0
    expected: float = 0
    surveys: list[keys.Survey] | None = None
    groups: _OwnGroups | None = None


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def expect(grouper: Any, steps: Sequence[Any]) -> None:
    """Take note of steps to come. One that pandas will do makes it hash the keys whatever the others do."""
    known = _known.setdefault(grouper, _Known())
    are_ours = all(isinstance(step, str) and step in costs.REDUCTIONS for step in steps)
    known.expected = max(known.expected, known.seen + len(steps) if are_ours else math.inf)


def next_step(grouper: Any) -> costs.Grouping:
    """What the planner needs to know of the keys."""
    known = _known.setdefault(grouper, _Known())
    known.seen += 1
    columns = _unhashed_keys(grouper)
    if columns and known.surveys is None:
        known.surveys = list(map(keys.survey, columns))
    share = 1 / max(known.expected - known.seen + 1, 1)
    surveys = known.surveys if columns and known.surveys else []
    return costs.Grouping(columns, surveys, share, known.groups is not None, not columns or grouper._sort)


def known_rows(grouper: Any) -> GroupedRows | None:
    """The groups, if earlier steps have labelled them and pandas has not."""
    groups = _known[grouper].groups if grouper in _known else None
    return GroupedRows(grouper, groups, "auto") if groups and groups.is_labelled else None


def rows_of(grouper: Any, strategy: str) -> GroupedRows:
    known = _known.setdefault(grouper, _Known())
    if known.groups is None and (columns := _unhashed_keys(grouper)):
        known.groups = _OwnGroups(grouper, columns, strategy)
    return GroupedRows(grouper, known.groups, strategy)


def _ids(grouper: Any) -> np.ndarray:
    return grouper.ids if PANDAS_VERSION >= (3, 0) else grouper.group_info[0]


def _unhashed_keys(grouper: Any) -> list[Any]:
    """The key columns of a group-by, if our codes may stand in for pandas' and it has none yet."""
    if type(grouper) is not BaseGrouper or len(grouper.axis) == 0:
        return []
    if {"result_index_and_ids", "group_info"} & getattr(grouper, "_cache", {}).keys():
        return []
    columns = [
        _plain_key(grouping) if grouping._sort == grouper._sort else None for grouping in grouper.groupings
    ]
    return [] if any(column is None for column in columns) else columns


def _plain_key(grouping: Any) -> Any:
    """The key's array, unless its labels depend on more than its distinct values."""
    key = grouping.grouping_vector
    if (
        grouping._uniques is not None
        or isinstance(key, pd.MultiIndex)
        or getattr(key, "freq", None) is not None
    ):
        return None
    key = key._values if isinstance(key, pd.Series | pd.Index) else key
    if isinstance(key, pd.Categorical):
        return key if grouping._observed else None
    if not isinstance(key, np.ndarray | pd.api.extensions.ExtensionArray) or key.dtype == np.float16:
        return None
    if key.dtype == object:
        return key if pd.api.types.infer_dtype(key[:: len(key) // 64 + 1]) == "string" else None
    return key if dtypes.family(key) != "other" or keys.is_text(key) else None


class _OwnGroups:
    """Groups that pandas has not hashed. Which of the codes are in use is known from the first aggregate."""

    def __init__(self, grouper: Any, columns: Sequence[Any], strategy: str) -> None:
        self._groupings, self._sort, self._dropna = list(grouper.groupings), grouper._sort, grouper.dropna
        self._are_integers = list(map(keys.is_integer_array, columns))
        self._texts = [one.copy() if keys.is_text(one) and keys.is_in_arrow(one) else None for one in columns]
        self.keys = list(map(keys.encode, columns))
        self.count, rows = math.prod(key.count for key in self.keys), len(columns[0])
        self._is_dense = len(columns) == 1 or self.count <= keys.dense_limit(rows)
        if self._is_dense:
            self.codes = keys.mixed(self.keys)
        else:
            self.codes, self.count = windows.leaders([key.codes for key in self.keys], strategy), rows
        self.is_labelled = False

    @cached_property
    def dropped(self) -> np.ndarray | None:
        found = None
        for key, grouping, is_integer in zip(self.keys, self._groupings, self._are_integers, strict=True):
            if grouping._dropna and not is_integer and (is_null := np.asarray(pd.isna(key.all_labels))).any():
                own = keys.taken(is_null, key.codes)
                found = own if found is None else found | own
        return found if found is not None and found.any() else None

    def label(self, used: np.ndarray) -> None:
        """Find `order`, the code of each row of the result, and its `index`."""
        is_used = np.zeros(self.count, bool)
        is_used[used] = True
        groups = np.flatnonzero(is_used)
        if not self._is_dense:
            digits = [
                x.codes if len(groups) == self.count else keys.taken(x.codes, groups) for x in self.keys
            ]
        else:
            if not self._sort and not (len(self.keys) == 1 and self.keys[0].is_in_order):
                groups = keys.first_rows(self.codes, self.count, len(groups))[0]
            digits = (
                list(np.unravel_index(groups, [key.count for key in self.keys]))
                if self.keys[1:]
                else [groups]
            )
        found = on_threads(lambda place: self._level(place, digits[place]), range(len(digits)), len(groups))
        levels, places = ([pair[side] for pair in found] for side in (0, 1))
        rows: Any = slice(None)
        if any(own.min() < 0 for own in places):
            rows = np.flatnonzero(np.min(places, axis=0) >= 0)
        if self._sort and not (self._is_dense and all(map(self._ascends, range(len(levels))))):
            rows = np.arange(len(groups))[rows]
            rows = rows[_lexical_order([own[rows] for own in places], list(map(len, levels)))]
        self.order = groups[rows]
        self.index: Any = levels[0]
        if levels[1:]:
            names = [grouping.name for grouping in self._groupings]
            self.index = pd.MultiIndex(
                levels, [own[rows] for own in places], names=names, verify_integrity=False
            )
        self.is_labelled = True

    def key_column(self, place: int) -> pd.Index:
        """One key of each row of the result. If the rows are the groups, their text need not be copied."""
        if self._sort or len(self.order) < len(self.codes) or (text := self._texts[place]) is None:
            return self.index.get_level_values(place)
        return pd.Index(text.copy(), name=self.index.names[place])

    def _ascends(self, place: int) -> bool:
        """Whether a key's codes ascend as its values do."""
        return self._are_integers[place] and not self.keys[place].is_in_order

    def _level(self, place: int, digits: np.ndarray) -> tuple[pd.Index, np.ndarray]:
        """One key's labels, and each group's place among them or -1. pandas sees only distinct values."""
        key, grouping, seen = self.keys[place], self._groupings[place], digits
        if self.keys[1:] and key.is_in_order:
            seen = np.arange(key.count)
        elif self.keys[1:]:
            is_seen = np.zeros(key.count, bool)
            is_seen[digits] = True
            seen = np.flatnonzero(is_seen)
            if not self._sort:
                seen = keys.first_rows(digits, key.count, len(seen))[0]
        labels = key.labels(seen)
        if self._ascends(place) or (self._are_integers[place] and not self._sort):
            level, ids = pd.Index(labels, name=grouping.name, copy=False), np.arange(len(seen))
        else:
            stand_in = copy.copy(grouping)
            is_index = isinstance(grouping.grouping_vector, pd.Index)
            stand_in.grouping_vector = pd.Index(labels, dtype=labels.dtype) if is_index else labels
            stand_in._cache = {"name": grouping.name}
            grouper = BaseGrouper(pd.RangeIndex(len(seen)), [stand_in], self._sort, self._dropna)
            level, ids = grouper.result_index, _ids(grouper)
        if not self.keys[1:]:
            return level, ids
        table = np.empty(key.count, np.min_scalar_type(-key.count - 1))
        table[seen] = ids
        return level, keys.taken(table, digits)


def _lexical_order(digits: Sequence[np.ndarray], sizes: Sequence[int]) -> np.ndarray:
    if 0 < math.prod(sizes) < 2**62:
        return np.argsort(np.ravel_multi_index(tuple(digits), tuple(sizes)))
    return np.lexsort(digits[::-1])


class GroupedRows:
    """A code below `count` for each row of a pandas grouper. pandas' own codes are -1 for a dropped key."""

    def __init__(self, grouper: Any, own: _OwnGroups | None, strategy: str) -> None:
        self.strategy, self._grouper, self._own = strategy, grouper, own
        self.codes = own.codes if own else _ids(grouper)
        self.count: int = own.count if own else grouper.ngroups

    @cached_property
    def dropped(self) -> np.ndarray | None:
        """Which rows have no group, if any."""
        if self._own:
            return self._own.dropped
        return self.codes < 0 if self._grouper.has_dropped_na else None

    def aggregate(
        self, columns: Sequence[Numbers], lower: Callable[..., Any], dtype: np.dtype, neutral: int | None
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each result in the order of the result index, and where it is missing.

        A group without rows gets `neutral`, if there is one.
        """
        used, results = reductions.aggregate(self.codes, columns, lower, self.strategy)
        if self._own and not self._own.is_labelled:
            self._own.label(used)
        order = self._own.order if self._own else np.arange(self.count)
        found = [
            (one.filled(0, dtype), np.zeros(len(used), bool) if one.valid is None else ~one.valid)
            for one in results
        ]
        if np.array_equal(used, order):
            return found
        places = np.full(self.count + 1, -1)
        places[used] = np.arange(len(used))
        places = places[order]
        return [
            (np.append(values, dtype.type(neutral or 0))[places], np.append(missing, neutral is None)[places])
            for values, missing in found
        ]

    def sizes(self) -> np.ndarray:
        return self.aggregate([], lambda measures: [measures.add("count")], np.dtype(np.int64), 0)[0][0]

    def places(self) -> np.ndarray:
        """For each row, that of its group in the result index, or -1."""
        if not self._own:
            return self.codes
        if not self._own.is_labelled:
            self.sizes()
        table = np.full(self.count, -1, np.min_scalar_type(-self.count - 1))
        table[self._own.order] = np.arange(len(self._own.order))
        return keys.taken(table, self.codes)

    @property
    def result_index(self) -> pd.Index:
        """Known after an aggregate. Each result gets an index of its own, which its user may rename."""
        return self._own.index.view() if self._own else self._grouper.result_index

    def labeller(self, groupby: Any) -> Any:
        """A stand-in for `groupby` that labels results without hashing the keys."""
        stand_in = copy.copy(groupby)
        if self._own:
            index, grouper = self.result_index, copy.copy(self._grouper)
            grouper._cache = {"result_index_and_ids": (index, None), "result_index": index}
            if not groupby.as_index:  # the keys become columns, and the index is thrown away
                levels = on_threads(self._own.key_column, range(index.nlevels), len(index))
                if PANDAS_VERSION < (3, 0):
                    grouper.get_group_levels = lambda: [level._values for level in levels]
                elif index.nlevels > 1:
                    index.get_level_values = levels.__getitem__
            stand_in._grouper = grouper
        return stand_in
