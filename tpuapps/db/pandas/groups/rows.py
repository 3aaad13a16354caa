"""The groups of a pandas group-by as codes, and the way back from codes to its result index."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.pandas import keys
from tpuapps.db.pandas.groups.reductions import reduce

_SMALL_SPAN = 1024


def is_factorized(grouper: Any) -> bool:
    """Whether pandas has already paid for hashing the keys of this group-by."""
    cached = getattr(grouper, "_cache", {})
    return "result_index_and_ids" in cached or "group_info" in cached


def unhashed_keys(grouper: Any) -> list[Any]:
    """The key columns of a group-by, if they may stand in for pandas' codes and it has none yet."""
    if type(grouper).__name__ != "BaseGrouper" or is_factorized(grouper):
        return []
    groupings = grouper.groupings
    if any(grouping._sort != grouper._sort or grouping._uniques is not None for grouping in groupings):
        return []
    return [grouping.grouping_vector for grouping in groupings]


def own_code_count(columns: Sequence[Any]) -> int | None:
    """About how many codes some keys need if they can be their own codes; None if they must be hashed."""
    count = math.prod(keys.sampled_span(column) or 0 for column in columns)
    return count if columns and 0 < count <= max(len(columns[0]), _SMALL_SPAN) else None


def first_rows(codes: np.ndarray, count: int, strategy: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The codes in use, in order of appearance, with the first row and the number of rows of each."""
    is_matmul = strategy == "matmul"  # a product can count rows, but cannot find the first
    first = reduce("first", None, codes, count, strategy="auto" if is_matmul else strategy)
    sizes = reduce("size", None, codes, count, strategy=strategy).counts if is_matmul else first.counts
    used = np.flatnonzero(sizes)
    used = used[np.argsort(first.values[used])]
    return used, first.values[used], sizes[used]


class GroupedRows:
    """A code below `count` for each row of a pandas grouper, or -1 where the key is dropped.

    Small integers are their own codes, and then which groups exist is only known from the device.
    All other keys take pandas' codes, so that its rules for nulls and categories hold as they stand.
    """

    def __init__(self, grouper: Any, strategy: str) -> None:
        self.strategy = strategy
        self._grouper = grouper
        self._own: keys.Groups | None = None
        self._all_codes_used = False
        if own_code_count(columns := unhashed_keys(grouper)) is not None:
            self._own = keys.encode(columns)
            self.codes, self.count = self._own.codes, self._own.count
        else:
            self.codes = grouper.ids if hasattr(grouper, "ids") else grouper.group_info[0]
            self.count = grouper.ngroups

    @property
    def drops_rows(self) -> bool:
        return self._own is None and bool(self._grouper.has_dropped_na)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of rows of each code."""
        return reduce("size", None, self.codes, self.count, strategy=self.strategy).counts

    def note_used(self, used: np.ndarray) -> None:
        """Take note of codes that a result proves to be in use: if all are, `sizes` need not be counted."""
        self._all_codes_used = self._all_codes_used or bool(used.all())

    @cached_property
    def order(self) -> np.ndarray:
        """The code of each row of the result."""
        if self._own is None:
            return np.arange(self.count)
        if not self._grouper._sort:
            return first_rows(self.codes, self.count, self.strategy)[0]
        return np.arange(self.count) if self._all_codes_used else np.flatnonzero(self.sizes)

    @cached_property
    def labelled_grouper(self) -> Any:
        """A grouper with the right result index. For own codes, pandas builds it from one row per group."""
        if self._own is None:
            return self._grouper
        originals = self._grouper.groupings
        labels = [
            index.rename(original.name)
            for index, original in zip(self._own.labels(self.order), originals, strict=True)
        ]
        grouper = pd.Series(self.order).groupby(labels, sort=self._grouper._sort)._grouper
        for grouping, original in zip(grouper.groupings, originals, strict=True):
            grouping.in_axis = original.in_axis
        return grouper

    def labeller(self, groupby: Any) -> Any:
        """A stand-in for `groupby` that labels results without hashing the keys."""
        stand_in = copy.copy(groupby)
        stand_in._grouper = self.labelled_grouper
        return stand_in
