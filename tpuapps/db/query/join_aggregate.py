"""The fused join-aggregate of two tables, and the choice of how to do it.

Each side is a sparse matrix: groups by keys on the left, keys by groups on the right. Their product is the
aggregate of the join.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tpuapps.db import pairs
from tpuapps.db.keys import PairCodes
from tpuapps.db.query import cells, program
from tpuapps.db.query.cells import Cells
from tpuapps.db.query.context import Context
from tpuapps.db.query.dense_product import KEYS_PER_BLOCK, Blocks, dense_product, refuse_cells
from tpuapps.db.query.joins import pair_batches, rows_per_code
from tpuapps.db.query.limits import pairs_per_batch
from tpuapps.db.query.steps import summarised
from tpuapps.runtime.devices import planned_target

_SAMPLE_ROWS = 1 << 13
# Host work, measured on two x86 cores.
_SECONDS_PER_PAIR = 5e-8
_SECONDS_PER_HASHED_ROW = 5e-8
_SECONDS_PER_CELL = 3e-9
_SECONDS_PER_BLOCK = 2e-3
_SECONDS_PER_JOIN = 1e-3


@dataclass(frozen=True)
class _Estimate:
    """What each way would cost, from the counts of groups, keys and row pairs."""

    left: Cells
    right: Cells
    pairs: float

    @classmethod
    def of(cls, left: Cells, right: Cells) -> _Estimate:
        count = left.shape[1]
        sides = [left.columns, right.rows]
        # With few keys, a sample tells how they are spread.
        strides = [max(len(side) // max(_SAMPLE_ROWS, 8 * count), 1) for side in sides]
        counts = [rows_per_code(side[::stride], count) for side, stride in zip(sides, strides, strict=True)]
        return cls(left, right, float(counts[0].astype(float) @ counts[1]) * math.prod(strides))

    def _product_seconds(self, products: float, result_cells: float) -> float:
        side, target = self.left, planned_target()
        sums = max(len(side.channels) - side.minima, 1)
        device = target.seconds(
            products=products * sums, dtype="float64", elementwise=2 * products * side.minima
        )
        return device + result_cells * (sums + side.minima) * _SECONDS_PER_CELL

    @property
    def dense(self) -> float:
        (height, depth), (_, width) = self.left.shape, self.right.shape
        return self._product_seconds(height * depth * width, height * depth + depth * width + height * width)

    def blocked(self, blocks: Blocks) -> float:
        result_cells = blocks.result_cells()
        merging = min(result_cells, self.pairs) * _SECONDS_PER_HASHED_ROW
        overhead = len(blocks.pairs) * _SECONDS_PER_BLOCK
        return self._product_seconds(result_cells * KEYS_PER_BLOCK, result_cells) + merging + overhead

    @property
    def paired(self) -> float:
        rows = len(self.left) + len(self.right)
        return _SECONDS_PER_JOIN + (rows / 2 + self.pairs) * _SECONDS_PER_PAIR

    @property
    def hashing(self) -> float:
        return _SECONDS_PER_JOIN + (len(self.left) + len(self.right)) * _SECONDS_PER_HASHED_ROW

    def __str__(self) -> str:
        (height, depth), (_, width) = self.left.shape, self.right.shape
        return f"{height:,} × {width:,} groups, {depth:,} keys, about {self.pairs:,.0f} row pairs"


def join_aggregate(left: Cells, right: Cells, context: Context) -> Cells:
    """The product of two sides, with one entry for each pair of groups that share a key.

    1. If every way would cost much more than hashing the rows, each side is first summed by group and key,
       and its unused codes are dropped.
    2. A dense product ("matmul") does groups × keys × groups multiply-adds, whatever the data.
    3. A "blocked" product multiplies each block of keys over only the groups that it touches.
    4. "gather" and "sort" list the pairs of entries, a batch at a time, and so cost by the pair.

    The cheapest wins, among those that the caller allows.
    """
    estimate = _Estimate.of(left, right)
    allowed = {"auto": ("dense", "paired"), "host": ("dense", "paired"), "matmul": ("dense",), "blocked": ()}
    ways = allowed.get(context.strategy, ("paired",))
    groups = None
    if min((getattr(estimate, way) for way in ways), default=math.inf) > 4 * estimate.hashing:
        left, right, groups = _compacted(left, right, context)
        estimate = _Estimate.of(left, right)
    costs = {way: getattr(estimate, way) for way in ways}
    blocks = None
    if ways != ("paired",) and min(costs.values(), default=math.inf) > 4 * estimate.hashing:
        blocks = Blocks.of(left, right)
        costs["blocked"] = estimate.blocked(blocks)
    way = min(costs, key=costs.__getitem__)

    def multiply() -> Cells:
        strategy = {"auto": "auto", "host": "host"}.get(context.strategy, "matmul")
        if way == "dense":
            return dense_product(left, right, strategy)
        parts = blocks.products(strategy) if blocks and way == "blocked" else _paired(left, right, context)
        return _accumulated(parts, context)

    names = {"dense": "matmul", "blocked": "blocked", "paired": _pair_strategy(left, right, way)}
    times = ", ".join(f"{names[way]} {seconds * 1e3:.3g} ms" for way, seconds in costs.items())
    is_forced = context.strategy != "auto"
    reason = f"{estimate}; " + ("requested" if is_forced else f"estimated {times}")
    result = summarised("db.join_aggregate", context.strategy if is_forced else names[way], reason, multiply)
    if groups is None:
        return result
    return replace(result, rows=groups[0][result.rows], columns=groups[1][result.columns])


def _pair_strategy(left: Cells, right: Cells, way: str) -> str:
    """The row-pair join that the planner prefers here."""
    if way != "paired":
        return "gather"
    problem, target = pairs.Join(left.columns, right.rows, left.shape[1]), planned_target()
    return min(("gather", "sort"), key=lambda name: pairs.JOIN.strategies[name].cost(problem, target))


def _compacted(
    left: Cells, right: Cells, context: Context
) -> tuple[Cells, Cells, tuple[np.ndarray, np.ndarray]]:
    """Both sides summed by group and key, over the keys that both have, and the old codes of their groups."""
    count = left.shape[1]
    shared = (rows_per_code(left.columns, count) > 0) & (rows_per_code(right.rows, count) > 0)
    renumbered = np.cumsum(shared) - 1
    left = left.take(np.flatnonzero(shared[left.columns])).merged(context.others)
    right = right.take(np.flatnonzero(shared[right.rows])).merged(context.others)
    rows, left_groups = pd.factorize(left.rows, sort=True)
    columns, right_groups = pd.factorize(right.columns, sort=True)
    height, depth, width = (max(size, 1) for size in (len(left_groups), int(shared.sum()), len(right_groups)))
    left = replace(left, rows=rows, columns=renumbered[left.columns], shape=(height, depth))
    right = replace(right, rows=renumbered[right.rows], columns=columns, shape=(depth, width))

    # All the pairs of groups that one key has are distinct, and so are all that one group has.
    left_counts, right_counts = rows_per_code(left.columns, depth), rows_per_code(right.rows, depth)
    widest = np.zeros(height, np.int64)
    np.maximum.at(widest, left.rows, right_counts[left.columns])
    fewest = int(widest.sum())
    is_exact = fewest == min(int(left_counts @ right_counts), height * width)
    refuse_cells(fewest, left, "the result has" if is_exact else "the result has at least")
    return left, right, (left_groups, right_groups)


def _paired(left: Cells, right: Cells, context: Context) -> Iterator[Cells]:
    """The product's terms, one for each pair of entries with the same key."""
    is_turned = len(right) > len(left)
    longer, shorter = (right.rows, left.columns) if is_turned else (left.columns, right.rows)
    codes = PairCodes(longer, shorter, left.shape[1])
    for batch in pair_batches(codes, context):
        left_rows, right_rows = batch[::-1] if is_turned else batch
        factors = zip(
            cells.take_channels(left.channels, left_rows),
            cells.take_channels(right.channels, right_rows),
            strict=True,
        )
        channels = []
        for position, (one, other) in enumerate(factors):
            if one is None or other is None:
                channels.append(other if one is None else one)
                continue
            function = "multiply" if position < len(left.channels) - left.minima else "add"
            dtype = np.result_type(one, other, np.int64 if function == "multiply" else np.float32)
            term = program.apply(
                function, program.column(one).astype(dtype), program.column(other).astype(dtype)
            )
            channels.extend(context.compute([term], len(left_rows)))
        shape = left.shape[0], right.shape[1]
        yield Cells(left.rows[left_rows], right.columns[right_rows], shape, channels, left.minima).merged(
            context.others
        )


def _accumulated(parts: Iterable[Cells], context: Context) -> Cells:
    """The sum of partial results, merged whenever they have doubled, so that memory follows the result."""
    held: list[Cells] = []
    for part in parts:
        held.append(part)
        if len(held) > 1 and sum(map(len, held[1:])) > max(len(held[0]), pairs_per_batch()):
            held = [cells.joined(held).merged(context.others)]
            refuse_cells(4 * len(held[0]), part, "merging the result takes")
    return held[0] if len(held) == 1 else cells.joined(held).merged(context.others)
