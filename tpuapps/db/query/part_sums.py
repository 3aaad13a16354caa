"""The group sums of one part of a file, as a single call of a single program.

`ops.segment_sum` would cut the rows into batches for all the cores. But each core already has a part of its
own, whose columns a CPU can read where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core, ops
from tpuapps.db import keys
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Tile, bucket


@dataclass(frozen=True)
class Part:
    """A channel of None counts rows."""

    channels: Sequence[np.ndarray | None]
    codes: np.ndarray
    count: int

    @property
    def nbytes(self) -> int:
        row_bytes = sum(values.itemsize for values in (self.codes, *self.channels) if values is not None)
        return bucket(len(self.codes)) * row_bytes + 32 * len(self.channels) * bucket(self.count)


def _example() -> Part:
    return Part([None, np.arange(100, dtype=np.int32)], np.arange(100, dtype=np.int32) % 7, 7)


PART_SUMS: Operation[Part, list[np.ndarray]] = Operation("db.part_sums", example=_example)


def _plain_dtypes(part: Part, target: Target) -> tuple[type, ...]:
    """The dtypes of the channels that one scatter over all the rows sums accurately."""
    if not target.has_native_64_bit:
        return ()
    rows = len(part.codes)
    is_crowded = keys.seems_crowded(part.codes.take(keys.random_rows(rows)), rows)
    return (np.int64,) if is_crowded else (np.int64, np.float64)


@PART_SUMS.register
class Scatter(Strategy[Part, list[np.ndarray]]):
    name = "scatter"

    def cost(self, problem: Part, target: Target) -> float:
        return target.seconds(
            scattered=len(problem.codes) * len(problem.channels), bytes_moved=problem.nbytes
        )

    def split(self, problem: Part, budget: Budget) -> list[Piece]:
        budget.require(problem.nbytes)
        shape, rows = (bucket(len(problem.codes)),), (slice(None),)
        channels = [None if values is None else Tile(values, rows, shape) for values in problem.channels]
        inputs = [Tile(problem.codes, rows, shape, fill=-1), *channels]
        options = {"count": bucket(problem.count), "plain": _plain_dtypes(problem, budget.target)}
        return [Piece(inputs, options, problem.nbytes)]

    @staticmethod
    def kernel(codes: Any, *channels: Any, count: int, plain: tuple[type, ...]) -> list[Any]:
        """`segment_sum` copies its rows a block at a time, which takes as long as adding them up."""
        return [
            core.scatter(core.zeros(count, values.dtype), codes, values, "add")
            if values is not None and values.dtype in plain
            else ops.segment_sum((values,), codes, count, strategy="scatter")[0]
            for values in channels
        ]

    def loop_steps(self, problem: Part) -> float:
        return len(problem.channels) * len(problem.codes) / 8192

    def combine(self, problem: Part, outputs: Outputs) -> list[np.ndarray]:
        return [core.to_host(totals)[: problem.count] for totals in next(outputs)[1]]
