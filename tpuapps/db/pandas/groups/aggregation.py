"""The operation that finds one statistic of each group, and its strategies."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core, ops
from tpuapps.core import Array
from tpuapps.db.pandas.groups.statistics import STATISTICS, Part, Segments
from tpuapps.db.pandas.order_keys import as_bits, order_key
from tpuapps.db.pandas.partitions import rows_by_range
from tpuapps.ops.segments import problem as segment_problem
from tpuapps.ops.segments.sums import SEGMENT_SUM, OneHotProduct
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    Tile,
    UnsupportedError,
    spans,
)

_SLOTS_IN_CACHE = 100_000
_SLOT_BYTES = 24
_MOST_ROWS = 1 << 30
_MOST_SCRATCH = 1 << 30


@dataclass(frozen=True)
class Aggregate:
    """A key of `STATISTICS`, over the rows that have a code, are `valid` and are not NaN."""

    statistic: str
    values: np.ndarray | None
    valid: np.ndarray | None
    codes: np.ndarray
    count: int

    @property
    def row_bytes(self) -> int:
        return sum(column.itemsize for column in (self.values, self.valid, self.codes) if column is not None)

    @property
    def adds_float64(self) -> bool:
        return (
            self.statistic.startswith("sum") and self.values is not None and self.values.dtype == np.float64
        )

    @property
    def like_sums(self) -> segment_problem.Segments:
        """Segment sums that are about as much work."""
        passes = STATISTICS[self.statistic].passes
        columns = (self.values,) if passes == 1 else (None, *[self.values] * (passes - 1))
        return segment_problem.Segments(columns, self.codes, self.count)


AGGREGATE: Operation[Aggregate, Part] = Operation(
    "db.aggregate",
    example=lambda: Aggregate("sum", np.arange(90, dtype=np.int32) - 9, None, np.arange(90) % 7 - 1, 6),
)


class _Aggregation(Strategy[Aggregate, Part]):
    """A piece is a batch of rows, all from one range of the groups if those do not all fit in memory."""

    temporary_bytes = 24

    def most_rows(self, problem: Aggregate, budget: Budget, slots: int) -> int:
        return segment_problem.cpu_piece_rows(slots) if budget.target.kind == "cpu" else _MOST_ROWS

    def split(self, problem: Aggregate, budget: Budget) -> Sequence[Piece]:
        statistic = STATISTICS[problem.statistic]
        slot_bytes = _SLOT_BYTES * statistic.passes
        slots = min(budget.bucket(problem.count), max(budget.nbytes // (2 * slot_bytes), 1))
        row_bytes = problem.row_bytes + self.temporary_bytes * statistic.passes
        at_most = self.most_rows(problem, budget, slots)
        size = budget.batch(len(problem.codes), row_bytes, fixed_bytes=slots * slot_bytes, at_most=at_most)
        values, kind = problem.values, None
        # A TPU would round float64 values on arrival, so they travel as bits, and so do their sums.
        adds_bits = problem.adds_float64 and not budget.target.has_native_64_bit
        if values is not None and (statistic.compares or adds_bits):
            values, kind = as_bits(values)
        windows = spans(problem.count, slots)
        options = {"strategy": self.name, "statistic": problem.statistic, "slots": slots, "kind": kind}
        if len(windows) == 1:
            arrays = (problem.codes, values) if budget.device.kind == "cpu" else ()
            cuts = segment_problem.row_batches(len(problem.codes), size, arrays, repeatable=True)
            batches: list[tuple[slice, Any, int]] = [(windows[0], *cut) for cut in cuts]
        else:
            ranges = rows_by_range(problem.codes, [0, *(window.stop for window in windows)])
            size = min(size, budget.bucket(max(map(len, ranges))))
            batches = [
                (window, rows[batch], size)
                for window, rows in zip(windows, ranges, strict=True)
                for batch in spans(len(rows), size)
            ]
        pieces = []
        for window, rows, length in batches:
            tiles = [
                None if column is None else Tile(column, (rows,), (length,), fill)
                for column, fill in ((problem.codes, -1), (values, 0), (problem.valid, False))
            ]
            first_code = np.int32(window.start) if len(windows) > 1 else None
            nbytes = size * row_bytes + slots * slot_bytes
            pieces.append(Piece([*tiles, first_code], options, nbytes, where=(rows, window)))
        return pieces

    @staticmethod
    def kernel(
        codes: Array,
        values: Any,
        valid: Array | None,
        first_code: Array | None,
        *,
        strategy: str,
        statistic: str,
        slots: int,
        kind: str | None,
    ) -> Part:
        is_unfiltered = valid is None and first_code is None and kind is None
        if statistic == "sum alone" and strategy != "sort" and is_unfiltered:
            # The commonest call of all needs no pass of its own over the codes.
            return ops.segment_sum((values,), codes, slots, skip_nan=True, strategy=strategy)
        ids = codes.astype(np.int32)
        if first_code is not None:
            ids = core.maximum(ids - first_code, -1)
        if valid is not None:
            ids = core.where(valid, ids, -1)
        if kind is not None:
            keys = order_key(values, kind)
            if kind == "f":
                ids = core.where(keys == np.iinfo(keys.dtype).max, -1, ids)
            if not STATISTICS[statistic].compares:
                return STATISTICS[statistic].find(Segments(ids, slots, strategy, adds_bits=True), values)
            values = keys.astype(np.promote_types(keys.dtype, np.int32))
        elif values is not None and values.dtype.kind == "f":
            ids = core.where(core.isnan(values), -1, ids)
        return tuple(STATISTICS[statistic].find(Segments(ids, slots, strategy), values))

    def combine(self, problem: Aggregate, outputs: Outputs) -> Part:
        statistic = STATISTICS[problem.statistic]
        merged: dict[int, Part] = {}
        for piece, output in outputs:
            rows, window = piece.where
            part = [_widened(np.asarray(array)[: window.stop - window.start]) for array in output]
            if problem.adds_float64:
                part[-1] = part[-1].view(np.float64)
            if statistic.gives_rows and isinstance(rows, slice):
                part[-1] = part[-1] + rows.start
            elif statistic.gives_rows and len(rows):
                part[-1] = rows.take(part[-1], mode="clip")
            with np.errstate(all="ignore"):
                earlier = merged.get(window.start)
                merged[window.start] = (
                    tuple(part) if earlier is None else statistic.merge(earlier, tuple(part))
                )
        return tuple(np.concatenate(arrays) for arrays in zip(*merged.values(), strict=True))


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(f"{array.dtype.kind}8", copy=False)


def _transfer_seconds(problem: Aggregate, target: Target) -> float:
    """Rows are not copied for a CPU. The host merges each batch's table."""
    row_bytes = 2 if target.kind == "cpu" else problem.row_bytes
    table_bytes = 32 * problem.count * STATISTICS[problem.statistic].arrays
    return target.seconds(transferred=len(problem.codes) * row_bytes + table_bytes)


def aggregate_seconds(problem: Aggregate, target: Target) -> float:
    """The time of the fastest strategy."""
    times = []
    for strategy in AGGREGATE.strategies.values():
        with contextlib.suppress(UnsupportedError):
            times.append(strategy.cost(problem, target))
    return min(times)


@AGGREGATE.register
class Scatter(_Aggregation):
    name = "scatter"
    uses_one_core = True

    def cost(self, problem: Aggregate, target: Target) -> float:
        if target.kind != "cpu":
            return SEGMENT_SUM.strategies[self.name].cost(problem.like_sums, target)
        rows, passes = len(problem.codes), STATISTICS[problem.statistic].passes
        slowdown = 3 if problem.count > _SLOTS_IN_CACHE else 1
        return target.seconds(scattered=rows * passes * slowdown) + _transfer_seconds(problem, target)


@AGGREGATE.register
class Matmul(_Aggregation):
    """Sums as products with the rows' one-hot codes."""

    name = "matmul"

    def cost(self, problem: Aggregate, target: Target) -> float:
        if not STATISTICS[problem.statistic].only_adds:
            raise UnsupportedError(f"{problem.statistic} is not a sum of products")
        return SEGMENT_SUM.strategies[self.name].cost(problem.like_sums, target)

    def most_rows(self, problem: Aggregate, budget: Budget, slots: int) -> int:
        if budget.device.kind == "tpu":  # it never stores the one-hot operands
            return _MOST_ROWS
        scratch = OneHotProduct().scratch_bytes(problem.like_sums, slots)
        return max(min(budget.nbytes // 2, _MOST_SCRATCH) // scratch, 1)


@AGGREGATE.register
class Sort(_Aggregation):
    """Sorts the rows by group first. It serves a call that also wants statistics which need that order."""

    name = "sort"
    uses_one_core = True
    temporary_bytes = 48

    def cost(self, problem: Aggregate, target: Target) -> float:
        rows, passes = len(problem.codes), STATISTICS[problem.statistic].passes
        return target.seconds(sorted=rows, gathered=rows * passes) + Scatter().cost(problem, target)
