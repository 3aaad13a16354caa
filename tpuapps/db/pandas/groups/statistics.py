"""Statistics of groups that can be found piece by piece: the part in a kernel, and how parts merge.

A kernel's part is a tuple of arrays with one slot for each group. The first is always the number of
rows that took part, unless the caller has no use for it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.db.kernels.sorting import sort_with_rows
from tpuapps.ops.segments import totals

Part = tuple[Any, ...]
NO_ROW = np.iinfo(np.int32).max


class Segments:
    """Reduces columns by group. `ids` is -1 for a row that takes no part.

    "sort" puts the rows in order, and then scatters. With `adds_bits`, float64s and their sums are bits.
    """

    def __init__(self, ids: Array, slots: int, strategy: str, *, adds_bits: bool = False) -> None:
        self.ids, self._slots, self._adds_bits = ids, slots, adds_bits
        self._strategy, self._ordered = strategy, ids
        self._order: Array | None = None
        if strategy == "sort":
            self._strategy, (self._ordered, self._order) = "scatter", sort_with_rows([ids])

    def _in_order(self, column: Array | None) -> Any:
        return column if column is None or self._order is None else core.gather(column, self._order)

    def add(self, *columns: Array | None) -> tuple[Array, ...]:
        """The sum of each column; None counts the rows."""
        *counted, last = ordered = tuple(map(self._in_order, columns))
        if not self._adds_bits:
            return ops.segment_sum(ordered, self._ordered, self._slots, strategy=self._strategy)
        counts = [ops.segment_count(self._ordered, self._slots, strategy=self._strategy) for _ in counted]
        return *counts, totals.narrow_sums(last, self._ordered, self._slots, self._strategy, is_float=True)

    def reduce(self, how: str, column: Array) -> Array:
        """The "min", "max" or "mul" of a column."""
        column = self._in_order(column)
        if how == "mul":
            ones = core.ones((self._slots,), column.dtype)
            return totals.merge_into(ones, self._ordered, column, how, "scatter")
        return (ops.segment_min if how == "min" else ops.segment_max)(column, self._ordered, self._slots)


@dataclass(frozen=True)
class Statistic:
    """`find(segments, values)` is traced. `merge(earlier, later)` runs on the host, on widened parts.

    If `compares`, the values are `order_key`s of their bits as signed integers.
    If `gives_rows`, the last array of a part holds row numbers.
    `passes` counts the columns reduced, and `arrays` those of a part. If `only_adds`, products can do it all.
    """

    find: Callable[[Segments, Any], Part]
    merge: Callable[[Part, Part], Part]
    passes: int
    arrays: int = 2
    only_adds: bool = False
    compares: bool = False
    gives_rows: bool = False


def _add_parts(earlier: Part, later: Part) -> Part:
    return tuple(one + other for one, other in zip(earlier, later, strict=True))


def _find_halves(segments: Segments, values: Array) -> Part:
    """The sums of the upper and lower 32 bits: unlike the sum of the whole, neither can wrap round."""
    upper = (values >> 32).astype(f"{values.dtype.kind}4")
    return segments.add(None, upper, values.astype(np.uint32))


def _find_nonzero(segments: Segments, keys: Array) -> Part:
    return segments.add(None, keys != 0)


def _find_moments(segments: Segments, values: Array) -> Part:
    """The count, an estimate of the mean, and the sums of the deviations from it and of their squares."""
    values = values if values.dtype.kind == "f" else values.astype(np.float64)
    counts, sums = segments.add(None, values)
    centres = sums / core.maximum(counts, 1).astype(values.dtype)
    deviations = values - core.gather(centres, segments.ids)
    return counts, centres, *segments.add(deviations, deviations * deviations)


def _merge_moments(earlier: Part, later: Part) -> Part:
    """Move the later sums to the earlier centre c: x - c = (x - its own centre) + shift."""
    counts, centres, linear, squares = earlier
    later_counts, later_centres, later_linear, later_squares = later
    centres = np.where(counts > 0, centres, later_centres)
    shift = np.where(later_counts > 0, later_centres - centres, 0)
    squares = squares + later_squares + shift * (2 * later_linear + later_counts * shift)
    linear = linear + later_linear + later_counts * shift
    counts = counts + later_counts
    # Then centre on the new mean, or a stray first piece would leave the centre far from the data.
    means = centres + linear / np.maximum(counts, 1)
    shift = centres - means
    return counts, means, linear + counts * shift, squares + shift * (2 * linear + counts * shift)


def _choose(prefers_later: Callable[[Part, Part], Any]) -> Callable[[Part, Part], Part]:
    """A merge that keeps one side's answer for each group."""

    def merge(earlier: Part, later: Part) -> Part:
        takes_later = (later[0] > 0) & ((earlier[0] == 0) | prefers_later(earlier, later))
        chosen = (np.where(takes_later, new, old) for old, new in zip(earlier[1:], later[1:], strict=True))
        return earlier[0] + later[0], *chosen

    return merge


def _extreme(how: str, with_row: bool) -> Statistic:
    def find(segments: Segments, keys: Array) -> Part:
        best = segments.reduce(how, keys)
        if not with_row:
            return *segments.add(None), best
        rows = core.where(keys == core.gather(best, segments.ids), core.iota(len(keys)), NO_ROW)
        return *segments.add(None), best, segments.reduce("min", rows)

    better = np.less if how == "min" else np.greater
    merge = _choose(lambda earlier, later: better(later[1], earlier[1]))
    return Statistic(find, merge, 2 + 2 * with_row, 2 + with_row, compares=True, gives_rows=with_row)


def _end(how: str) -> Statistic:
    def find(segments: Segments, _: Any) -> Part:
        return *segments.add(None), segments.reduce(how, core.iota(len(segments.ids)))

    return Statistic(find, _choose(lambda *_: how == "max"), passes=2, compares=True, gives_rows=True)


def _find_product(segments: Segments, values: Array) -> Part:
    # Signed and unsigned products have the same bits.
    factors = values if values.dtype.kind == "f" else values.astype(np.int64)
    return *segments.add(None), segments.reduce("mul", factors)


STATISTICS = {
    "count": Statistic(lambda segments, _: segments.add(None), _add_parts, 1, arrays=1, only_adds=True),
    "sum": Statistic(lambda segments, values: segments.add(None, values), _add_parts, 2, only_adds=True),
    "sum alone": Statistic(
        lambda segments, values: segments.add(values), _add_parts, 1, arrays=1, only_adds=True
    ),
    "halves": Statistic(_find_halves, _add_parts, 3, arrays=3, only_adds=True),
    "nonzero": Statistic(_find_nonzero, _add_parts, 2, only_adds=True, compares=True),
    "moments": Statistic(_find_moments, _merge_moments, 5, arrays=4, only_adds=True),
    "prod": Statistic(_find_product, lambda one, other: (one[0] + other[0], one[1] * other[1]), 2),
    "min": _extreme("min", with_row=False),
    "max": _extreme("max", with_row=False),
    "idxmin": _extreme("min", with_row=True),
    "idxmax": _extreme("max", with_row=True),
    "first": _end("min"),
    "last": _end("max"),
}
