"""Sums, counts and means over the parts of a file, as running totals with one slot for each key.

Preparing a part's measures, labelling its groups and merging them takes as long as adding up a million rows.
Integer keys and numbers without nulls need none of that: parts whose keys have the same ranges have the same
codes, so their sums add up slot by slot.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tpuapps.db import keys
from tpuapps.db.query import cells
from tpuapps.db.query.context import Context
from tpuapps.db.query.evaluation import evaluate
from tpuapps.db.query.plan import Aggregate
from tpuapps.db.query.table import Column, Table, Values, unwrapped
from tpuapps.db.query.totals import SUMS, Partial, Sums
from tpuapps.db.query.values import INT64_MAX


def has_plain_sums(node: Aggregate) -> bool:
    """Whether `DenseTotals` may apply. The rest depends on the columns."""
    return bool(node.keys) and all(one.function in SUMS and not one.where for one in node.measures.values())


@dataclass
class DenseTotals:
    """`totals` are the sums of each argument, and `bound` is a number that no sum of integers passes.

    Unless a measure needs them, `sizes` only tell which groups exist. Parts of one `layout` add up.
    """

    layout: tuple[object, ...]
    labels: Callable[[np.ndarray], list[pd.Index]]
    sizes: np.ndarray
    totals: Sequence[np.ndarray]
    bound: int

    @classmethod
    def of(cls, table: Table, node: Aggregate, context: Context, *, counts: bool) -> DenseTotals | None:
        """None if the columns are not plain. With `counts`, rows are counted in the same pass as the sums."""
        measures = node.measures.values()
        arguments = [one.argument for one in measures if one.argument is not None]
        columns = [
            unwrapped(one.values) for one in evaluate(table, [*node.keys.values(), *arguments], context)
        ]
        key_columns, channels = columns[: len(node.keys)], columns[len(node.keys) :]
        bound = max(table.size, 1) * max(map(_magnitude, channels), default=0)
        if bound > INT64_MAX or not all(map(keys.is_integer_array, key_columns)):
            return None
        groups = keys.encode(key_columns, sort=False)
        if groups.ranges is None:
            return None

        def sums(channels: cells.Channels) -> list[np.ndarray]:
            return cells.sums(channels, groups.codes, groups.count, context.sums, is_part=context.is_part)

        wide = [
            values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values
            for values in channels
        ]
        if counts or not wide or any(one.function != "sum" for one in measures):
            sizes, *totals = sums([None, *wide])
        else:
            # A sum that is not zero proves that its group exists.
            totals = sums(wide)
            sizes = np.ones(groups.count, np.int64) if totals[0].all() else sums([None])[0]
        if any(np.isnan(total).any() for total in totals):
            return None
        layout = groups.ranges, *(values.dtype for values in columns)
        return cls(layout, groups.labels, sizes, totals, bound)

    def absorb(self, other: DenseTotals) -> bool:
        """Add another part's totals, if they fit these."""
        if other.layout != self.layout or self.bound + other.bound > INT64_MAX:
            return False
        with np.errstate(all="ignore"):
            self.totals = list(map(np.add, self.totals, other.totals))
        self.sizes, self.bound = self.sizes + other.sizes, self.bound + other.bound
        return True

    def partial(self, node: Aggregate) -> Partial:
        used = np.flatnonzero(self.sizes)
        labels = (Column.of(unwrapped(index)) for index in self.labels(used))
        totals, sums = iter(self.totals), {}
        for ref, measure in node.measures.items():
            total = None if measure.argument is None else next(totals)[used]
            count = None if measure.function == "sum" else self.sizes[used]
            sums[ref] = Sums(count, total if measure.function in ("sum", "mean") else None)
        return Partial(Table(dict(zip(node.keys, labels, strict=True)), len(used)), sums)


def _magnitude(values: Values) -> int:
    """A bound on signed integers, 0 for floats, and more than any sum can take for other columns."""
    kind = values.dtype.kind if isinstance(values, np.ndarray) and values.dtype.isnative else None
    if kind == "f" and values.itemsize <= 8:
        return 0
    bounds = keys.small_range(values, 2**62) if kind == "i" else None
    return 2**64 if bounds is None else max(-bounds[0], bounds[1])
