"""What the planner may know of a stored column. Each fact is worked out on the host when first asked for."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

SAMPLE_ROWS = 4096
_SLOTS_PER_ROW = 16


@functools.lru_cache(maxsize=64)
def sample_rows(rows: int) -> np.ndarray:
    """A fixed sample without repeats, which no period in the data falls into step with."""
    return np.sort(
        np.random.default_rng(0).choice(rows, min(rows, SAMPLE_ROWS), replace=False, shuffle=False)
    )


def distinct_values(counts: np.ndarray, rows: int) -> float:
    """rows / (the rows that share a value with a typical row), from the counts of the values in a sample.

    That is the number of values if all are equally common. It is less under skew, which makes joins large.
    """
    size = int(counts.sum())
    chance = float(np.square(counts).sum() - size) / max(size * (size - 1), 1)
    return max(rows / (1 + chance * (rows - 1)), 1.0)


class Statistics:
    """Of the integers that stand for a column's values. Null rows count as having some value."""

    def __init__(self, values: np.ndarray, low: int, high: int, *, has_nulls: bool = False) -> None:
        self.rows, self.has_nulls = len(values), has_nulls
        self._values = values
        self._span = high - low + 1
        self._low = low
        self.indexes: dict[Hashable, Any] | None = None
        """Where a persisted table keeps the key indexes of this column."""

    def known(self) -> dict[str, Any]:
        """The facts that have been asked for so far, by name."""
        facts = ("distinct", "is_sorted", "is_unique", "counts_rows")
        return {name: vars(self)[name] for name in facts if name in vars(self)}

    def agrees_with(self, known: Mapping[str, Any]) -> bool:
        """With what is `known` of another column. `distinct` is only an estimate, so it need not be equal."""
        return all(
            math.isclose(getattr(self, name), fact, rel_tol=0.2 if name == "distinct" else 0)
            for name, fact in known.items()
        )

    @cached_property
    def _sample(self) -> np.ndarray:
        return self._values[sample_rows(len(self._values))]

    @cached_property
    def distinct(self) -> float:
        if self._span <= _SLOTS_PER_ROW * len(self._sample):
            counts = np.bincount(np.subtract(self._sample, self._low, dtype=np.intp))
        else:
            counts = np.unique(self._sample, return_counts=True)[1]
        return min(distinct_values(counts, len(self._values)), self._span)

    @cached_property
    def is_sorted(self) -> bool:
        return all(bool((values[:-1] <= values[1:]).all()) for values in (self._sample, self._values))

    @cached_property
    def is_unique(self) -> bool:
        values = self._values
        if len(values) > self._span or self.distinct < len(values):
            return len(values) < 2
        if not self.is_sorted and self._span <= _SLOTS_PER_ROW * len(values):
            seen = np.zeros(self._span, bool)
            seen[np.subtract(values, self._low, dtype=np.intp)] = True
            return np.count_nonzero(seen) == len(values)
        ordered = values if self.is_sorted else np.sort(values)
        return bool((ordered[:-1] != ordered[1:]).all())

    @cached_property
    def counts_rows(self) -> bool:
        """Whether the values are the row numbers plus a constant, and so are their own index."""
        return len(self._values) == self._span and self.is_sorted and self.is_unique


ROW_NUMBERS = Statistics(np.zeros(1, np.int32), 0, 0)
