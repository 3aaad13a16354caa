"""The best local alignment of each pair, as its moves. A pair may have a substitution table of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.align.lanes import Pairs, filled
from tpuapps.bio.align.pair_scores import (
    as_arrays,
    check_native_scoring,
    example_pairs,
    runs,
)
from tpuapps.bio.align.turns import InTurns, WavefrontStrategy
from tpuapps.bio.align.wavefront import Batch, path_kernel
from tpuapps.bio.constants import STOP
from tpuapps.bio.sequences.alphabets import CODES, TRANSPOSED_AT_ONCE, Spans
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, UnsupportedError, Work, spans
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.runtime.planning.targets import host_target
from tpuapps.runtime.strategy import native_start
from tpuapps.runtime.tiling.pieces import is_rehearsal

_MOST_NATIVE_CELLS = 1 << 27
_MOST_REHEARSED_BYTES = 1 << 27  # over all strips, which a CPU sweeps in a few seconds


@dataclass(frozen=True, eq=False)
class Tracing(Pairs):
    """With `tables`, the table of `scoring` is only a bound on their entries.

    `diagonals` has a row for each pair: the lowest and highest of column less row at which letters may pair.
    In `rooms`, the native kernel leaves its memory for later calls, since fresh pages must first be zeroed.
    """

    tables: np.ndarray | None = None
    diagonals: np.ndarray | None = None
    rooms: list[np.ndarray] | None = None

    def bands(self) -> np.ndarray:
        return (
            np.c_[-self.queries.lengths, self.targets.lengths] if self.diagonals is None else self.diagonals
        )

    def some(self, rows: np.ndarray) -> Tracing:
        tables = None if self.tables is None else self.tables[rows]
        sides = self.queries[rows], self.targets[rows]
        return Tracing(*sides, self.scoring, tables=tables, diagonals=self.bands()[rows], rooms=self.rooms)


class Paths(NamedTuple):
    """`moves` has those of all the paths in turn."""

    scores: np.ndarray
    query_ends: np.ndarray
    target_ends: np.ndarray
    lengths: np.ndarray
    moves: np.ndarray

    def spans(self) -> Spans:
        return Spans(self.moves, np.cumsum(self.lengths) - self.lengths, self.lengths)

    @staticmethod
    def in_order(parts: Iterable[tuple[np.ndarray, Paths]]) -> Paths:
        """From parts that each come with the rows of their pairs."""
        nothing = np.zeros(0, np.int64)
        rows, found = zip(
            (nothing, Paths._make([*[nothing] * 4, np.zeros(0, np.uint8)])), *parts, strict=True
        )
        order, paths = np.argsort(np.concatenate(rows)), Paths(*map(np.concatenate, zip(*found, strict=True)))
        if (np.diff(order) > 0).all():
            return paths
        return Paths._make([*(column[order] for column in paths[:-1]), paths.spans()[order].flattened()])


def _example() -> Tracing:
    pairs = example_pairs(crossed=False)
    return Tracing(pairs.queries, pairs.targets, pairs.scoring, tables=np.stack([pairs.narrow_table] * 2))


TRACE: Operation[Tracing, Paths] = Operation("bio.search.traceback", example=_example)


def _is_large(pairs: Pairs) -> np.ndarray:
    """For these pairs the wavefront's far smaller memory is worth more than the native kernel's speed."""
    return pairs.queries.lengths * pairs.targets.lengths > _MOST_NATIVE_CELLS


def best_paths(problem: Tracing, strategy: str) -> Paths:
    """Large pairs are planned apart, so that one of them does not slow all the others."""
    is_large = _is_large(problem)
    if is_large.all() or not is_large.any():
        return TRACE.run(problem, strategy)
    groups = np.flatnonzero(~is_large), np.flatnonzero(is_large)
    return Paths.in_order((rows, TRACE.run(problem.some(rows), strategy)) for rows in groups)


def _are_too_large_to_rehearse(sweeps: list[Piece], budget: Budget) -> bool:
    """An accelerator's padding and products take a CPU fifty times as long as its own shapes."""
    swept = sum(sweep.nbytes * sweep.iterations for sweep in sweeps)
    return is_rehearsal(budget) and current_explanation() is None and swept > _MOST_REHEARSED_BYTES


class _WithTables(WavefrontStrategy):
    def split(self, problem: Any, budget: Budget) -> list[Any]:
        def completed(load: Callable[[], Batch], rows: np.ndarray) -> Batch:
            batch = load()
            lanes = len(batch.target_lengths)
            if problem.tables is not None:
                batch = batch._replace(
                    table=np.pad(problem.tables[rows], [(0, lanes - len(rows)), (0, 0), (0, 0)])
                )
            return batch._replace(diagonals=np.stack([filled(x, lanes) for x in problem.bands()[rows].T]))

        sweeps = super().split(problem, budget)
        if _are_too_large_to_rehearse(sweeps, budget):
            return _WithTables.split(Gather(), problem, replace(budget, target=host_target()))
        return [
            replace(x, inputs=[partial(completed, x.inputs[0], x.where.queries), *x.inputs[1:]])
            for x in sweeps
        ]


@TRACE.register
class Wavefront(InTurns, _WithTables):
    name = "wavefront"
    with_paths = True
    kernel = staticmethod(path_kernel)

    def empty(self, pairs: Pairs) -> list[tuple[np.ndarray, Paths]]:
        return []

    def fill(self, pairs: Pairs, result: Any, sweep: Piece, output: Any) -> None:
        rows, moves = sweep.where.queries, np.asarray(output[1])
        best = np.array([*map(np.asarray, output[0])], np.int64)
        for lanes in spans(len(rows), TRANSPOSED_AT_ONCE):
            ends = best[:, lanes]
            some = np.ascontiguousarray(moves[: (ends[1] + ends[2]).max() + 1, lanes]).T.copy()
            places = np.flatnonzero(some != STOP)
            lengths = np.diff(np.searchsorted(places, np.arange(len(some) + 1) * some.shape[1]))
            result.append((rows[lanes], Paths._make([*ends, lengths, some.take(places)])))

    def finished(self, result: Any) -> Paths:
        return Paths.in_order(result)


@TRACE.register
class Gather(Wavefront):
    name = "gather"


def _room(pairs: Pairs) -> int:
    """The most cells of any pair, with a row of zeros and up to a register of padding."""
    return int(((pairs.queries.lengths + 1) * (pairs.targets.lengths + 16)).max(initial=0))


@contextmanager
def _borrowed(rooms: list[np.ndarray] | None, size: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    """An array from `rooms`, which threads share, or a new one if that is too small."""
    rooms, nbytes = [] if rooms is None else rooms, size * dtype.itemsize
    try:
        room = rooms.pop()
    except IndexError:
        room = None
    if room is None or len(room) < nbytes:
        room = core.aligned_empty((nbytes,), np.uint8)
    yield room[:nbytes].view(dtype)
    rooms.append(room)


@TRACE.register
class Native(Strategy[Tracing, Paths]):
    """One pair at a time, with the score of every cell: in 16 bits, and then in 32 if those overflow."""

    name = "native"
    uses_one_core = True

    def work(self, pairs: Tracing, target: Target) -> Work:
        check_native_scoring(pairs)
        if pairs.scoring.gap_extend == pairs.scoring.gap_open:
            raise UnsupportedError("it needs gap_extend below gap_open")
        return native_start() + Work(host_steps=pairs.cells * (50 if _is_large(pairs).any() else 0.5))

    def split(self, pairs: Tracing, budget: Budget) -> list[Piece]:
        queries, targets = pairs.queries, pairs.targets
        if not len(queries):
            return []
        itemsize = pairs.dtype_for(queries, targets).itemsize
        budget.require(nbytes := (_room(pairs) + (CODES + 4) * int(targets.lengths.max())) * itemsize)
        most = budget.nbytes // (CODES * CODES + 4 * int(queries.lengths.max() + targets.lengths.max()))
        blocks = runs(np.arange(len(queries)), queries.lengths * targets.lengths * 3, min(max(most, 1), 1024))
        return [Piece([partial(pairs.some, rows)], {}, nbytes, rows) for rows in blocks]

    @staticmethod
    def kernel(pairs: Tracing, dtype: type = np.int16) -> Paths:
        from tpuapps.bio import native

        scoring = pairs.scoring
        table = pairs.narrow_table if pairs.tables is None else pairs.tables
        moves = np.empty(pairs.queries.total + pairs.targets.total, np.uint8)
        inputs = *as_arrays(pairs.queries), *as_arrays(pairs.targets), pairs.bands(), table.ravel()
        with _borrowed(pairs.rooms, _room(pairs), np.dtype(dtype)) as room:
            found, moves = native.local_paths(*inputs, scoring.gap_open, scoring.gap_extend, room, moves)
        paths, is_full = Paths._make([*found, moves[::-1].copy()]), found[0] == np.iinfo(dtype).max
        if not is_full.any():
            return paths
        done, left = np.flatnonzero(~is_full), np.flatnonzero(is_full)
        again = Native.kernel(pairs.some(left), np.int32)
        return Paths.in_order([(done, Paths._make([*found[:, done], paths.moves])), (left, again)])

    def combine(self, pairs: Tracing, outputs: Outputs) -> Paths:
        return Paths.in_order((piece.where, output) for piece, output in outputs)
