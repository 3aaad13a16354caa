"""Aggregate a join of any number of tables by multiplying them two at a time.

A *factor* is a table reduced to codes and channels. A code's *variable* is a group key, or the key of a
join that is still to come. Multiplying two factors sums over the variables that they share.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpuapps.db import keys
from tpuapps.db.query import cells
from tpuapps.db.query.cells import Cells, Channels
from tpuapps.db.query.context import Context
from tpuapps.db.query.join_aggregate import join_aggregate


@dataclass(frozen=True, eq=False)
class Factor:
    size: int
    codes: Mapping[Hashable, np.ndarray]
    channels: Channels

    def without_nulls(self, variables: Sequence[Hashable]) -> Factor:
        """Drop the rows that have the code -1 in one of these variables."""
        nullable = [self.codes[one] for one in variables if self.codes[one].min(initial=0) < 0]
        if not nullable:
            return self
        rows = np.flatnonzero(np.logical_and.reduce([codes >= 0 for codes in nullable]))
        codes = {variable: codes[rows] for variable, codes in self.codes.items()}
        return Factor(len(rows), codes, cells.take_channels(self.channels, rows))


def eliminate(
    factors: Sequence[Factor], counts: Mapping[Hashable, int], minima: int, context: Context
) -> Factor:
    """The product of all the factors. `counts` gives the number of codes of each variable."""

    def cost(pair: tuple[Factor, Factor]) -> tuple[bool, float]:
        one, other = (factor.codes.keys() for factor in pair)
        kept = math.prod(counts[variable] for variable in one ^ other)
        shared = max((counts[variable] for variable in one & other), default=1)
        return not one & other, min(kept, pair[0].size * pair[1].size / max(shared, 1))

    remaining = list(factors)
    while len(remaining) > 1:
        one, other = min(itertools.combinations(remaining, 2), key=cost)
        remaining[remaining.index(one)] = _multiply(one, other, counts, minima, context)
        remaining.remove(other)
    return remaining[0]


def _multiply(
    left: Factor, right: Factor, counts: Mapping[Hashable, int], minima: int, context: Context
) -> Factor:
    shared = [variable for variable in left.codes if variable in right.codes]
    pairs = [keys.PairCodes(left.codes[one], right.codes[one], counts[one]) for one in shared]
    everything = lambda: keys.PairCodes(np.zeros(left.size, np.int32), np.zeros(right.size, np.int32), 1)  # noqa: E731
    key = keys.combine_pairs(pairs, sort=False) if pairs else everything()
    left_kept, right_kept = ([one for one in factor.codes if one not in shared] for factor in (left, right))
    left_groups, right_groups = _groups(left, left_kept, counts), _groups(right, right_kept, counts)
    height, depth, width = (max(count, 1) for count in (left_groups.count, key.count, right_groups.count))
    product = join_aggregate(
        Cells(left_groups.codes, key.left, (height, depth), left.channels, minima),
        Cells(key.right, right_groups.codes, (depth, width), right.channels, minima),
        context,
    )
    codes = dict(zip(left_kept, map(np.asarray, left_groups.labels(product.rows)), strict=True))
    codes.update(zip(right_kept, map(np.asarray, right_groups.labels(product.columns)), strict=True))
    return Factor(len(product), codes, product.channels)


def _groups(factor: Factor, variables: Sequence[Hashable], counts: Mapping[Hashable, int]) -> keys.Groups:
    return combined_codes(
        [factor.codes[one] for one in variables], [counts[one] for one in variables], factor.size
    )


def combined_codes(codes: Sequence[np.ndarray], counts: Sequence[int], size: int) -> keys.Groups:
    """One code for each combination of codes, whose labels are those codes."""
    if len(codes) > 1:
        return keys.encode(codes, sort=False)
    if codes:
        return keys.Groups(codes[0], counts[0], lambda used: [used])
    return keys.Groups(np.zeros(size, np.int32), 1, lambda used: [])
