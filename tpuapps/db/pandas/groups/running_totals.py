"""The operation that gives each row the running total of its group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.kernels.sorting import ends_run, sort_with_rows, starts_run
from tpuapps.db.kernels.totals import doublings, running_sums
from tpuapps.db.pandas.routing import host_cost
from tpuapps.runtime import Budget, HostStrategy, Operation, Outputs, Piece, Strategy, Target, Tile, spans

_ROW_BYTES = 80


@dataclass(frozen=True)
class RunningTotals:
    """`terms` are int64, float32 or float64. A row whose code is -1 gets 0."""

    terms: np.ndarray
    codes: np.ndarray
    count: int


RUNNING_TOTALS: Operation[RunningTotals, np.ndarray] = Operation(
    "db.running_totals", example=lambda: RunningTotals(np.arange(60), np.arange(60) % 7 - 1, 6)
)


def running_seconds(target: Target, rows: int) -> float:
    moved = 32 * rows * doublings(rows)
    return target.seconds(
        sorted=rows, gathered=rows, scattered=2 * rows, bytes_moved=moved, transferred=21 * rows
    )


@RUNNING_TOTALS.register
class Sort(Strategy[RunningTotals, np.ndarray]):
    """Sorts a batch by group and scans each run. A group's total is carried from batch to batch."""

    name = "sort"
    uses_one_core = True

    def cost(self, problem: RunningTotals, target: Target) -> float:
        return running_seconds(target, len(problem.codes))

    def loop_steps(self, problem: RunningTotals) -> float:
        return doublings(len(problem.codes))

    def split(self, problem: RunningTotals, budget: Budget) -> Sequence[Piece]:
        size = budget.batch(len(problem.codes), _ROW_BYTES, at_most=1 << 30)
        return [
            Piece(
                [Tile(problem.codes, (rows,), (size,), -1, np.int32), Tile(problem.terms, (rows,), (size,))],
                nbytes=size * _ROW_BYTES,
                where=rows,
            )
            for rows in spans(len(problem.codes), size)
        ]

    @staticmethod
    def kernel(codes: Array, terms: Array) -> tuple[Array, Array]:
        """The running totals, and which rows are the last of their group."""
        ordered, order = sort_with_rows([codes])
        is_new = starts_run([ordered])
        running = running_sums(core.where(ordered >= 0, core.gather(terms, order), 0), is_new)
        is_last = ends_run(is_new) & (ordered >= 0)
        return core.scatter(terms, order, running), core.scatter(is_last, order, is_last)

    def combine(self, problem: RunningTotals, outputs: Outputs) -> np.ndarray:
        result = np.empty(len(problem.codes), problem.terms.dtype)
        # The extra slot, which stays 0, is the one that the code -1 reads.
        carried = np.zeros(problem.count + 1, f"{result.dtype.kind}8")
        for piece, output in outputs:
            codes = problem.codes[piece.where]
            running, is_last = (np.asarray(array)[: len(codes)] for array in output)
            with np.errstate(all="ignore"):
                totals = running + carried[codes] if piece.where.start else running
                result[piece.where] = totals
            carried[codes[is_last]] = totals[is_last]
        return result


@RUNNING_TOTALS.register
class Host(HostStrategy[RunningTotals, np.ndarray]):
    def cost(self, problem: RunningTotals, target: Target) -> float:
        return host_cost(3e-4 + 2e-8 * len(problem.codes))

    def run(self, problem: RunningTotals) -> np.ndarray:
        totals = pd.Series(problem.terms).groupby(problem.codes.astype(np.intp), sort=False).cumsum()
        return np.where(problem.codes >= 0, totals.to_numpy(), 0)
