"""Aligning many short stretches of reads, each within a band of diagonals.

Row i and column c of a band pair letter i of the query with letter `low + i + c` of the target. A gap lies
between two pairs of letters, so a row depends only on the row above, and all its cells are computed at once.
Letters outside the target count as N.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.align.substitution import put_rows, take_rows
from tpuapps.bio.constants import DELETE, INSERT, PAIR
from tpuapps.bio.mapping.groups import Columns, changes, end_to_end, flattened
from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, NO_BASE, Spans, translate
from tpuapps.bio.sequences.database import encode
from tpuapps.core import Array
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, UnsupportedError, Work, spans
from tpuapps.runtime.strategy import native_start

FREE = -1
NARROWEST_GAPPED = 32
_CACHED_CELLS, _ACCELERATOR_CELLS = 1 << 12, 1 << 18  # in one row of all the lanes
_NATIVE_CELLS = 1 << 25


class Costs(NamedTuple):
    match: int
    mismatch: int
    gap_open: int
    gap_extend: int


@dataclass(frozen=True, eq=False)
class Bands(Columns):
    """`firsts` and `lasts` are the columns at which the first and last letters must pair, or `FREE`.

    At a free end, any number of letters may be left out.
    """

    queries: Spans
    targets: Spans
    lows: np.ndarray
    widths: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray

    @classmethod
    def local(cls, queries: Spans, targets: Spans, lows: np.ndarray, width: int) -> Bands:
        free = np.full(len(lows), FREE)
        return cls(queries, targets, lows, np.full(len(lows), width), free, free)

    def by_shape(self) -> Iterator[tuple[int, int, np.ndarray]]:
        """A number of rows, a width, and the bands that are padded to these."""
        heights = 128 << np.ceil(np.log2(np.maximum(self.queries.lengths, 128) / 128)).astype(np.int64)
        shapes = self.widths << 32 | heights
        order = np.argsort(shapes, kind="stable")
        for members in np.split(order, np.flatnonzero(changes(shapes[order])))[1:]:
            yield int(heights[members[0]]), int(self.widths[members[0]]), members


@dataclass(frozen=True, eq=False)
class Paths(Columns):
    """A run is its length × 4 + its step, where 0 stands for equal letters and `PAIR` for others.

    A band in which nothing scores has no runs, and its positions mean nothing.
    """

    score: np.ndarray
    query_start: np.ndarray
    query_end: np.ndarray
    start: np.ndarray
    end: np.ndarray
    runs: Spans


@dataclass(frozen=True, eq=False)
class BandProblem:
    bands: Bands
    costs: Costs

    @property
    def cells(self) -> int:
        return int(self.bands.queries.lengths @ self.bands.widths)

    def reach(self, rows: int, width: int) -> int:
        """A bound on how far from zero a score on a best path can be."""
        match, mismatch, gap_open, gap_extend = self.costs
        return rows * (2 * match - mismatch) + 2 * gap_open + width * gap_extend


def _example() -> BandProblem:
    target = "CCGATTACAGGCTTAACCGTAGCATTGGATCCATGACT"
    queries = encode([target[2:15] + target[17:], "TT" + target[4:20] + "A" + target[20:]], "example").spans
    bands = Bands.local(queries, encode([target] * 2, "example").spans, np.array([-12, -12]), 32)
    return BandProblem(replace(bands, firsts=np.array([14, FREE])), Costs(2, -3, 7, 2))


EXTEND: Operation[BandProblem, Paths] = Operation("bio.map_reads.align", example=_example)


def _in_order(parts: Iterable[tuple[np.ndarray, Paths]]) -> Paths:
    nothing = np.zeros(0, np.int64)
    empty = Paths(*[nothing] * 5, end_to_end(nothing.astype(np.int32), nothing))  # type: ignore[call-arg,arg-type]
    members, paths = zip((nothing, empty), *parts, strict=True)
    order = np.concatenate(members)
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    found = Paths.joined(paths)[places]
    return replace(found, runs=end_to_end(flattened(found.runs), found.runs.lengths))


@EXTEND.register
class Rows(Strategy[BandProblem, Paths]):
    """Bands lie side by side in lanes. One loop fills their rows, and another walks back through them."""

    name = "gather"
    uses_one_core = True

    def work(self, problem: BandProblem, target: Target) -> Work:
        letters = problem.bands.queries.total
        trips = 2 * problem.cells / (_CACHED_CELLS if target.prefers_cached_blocks else _ACCELERATOR_CELLS)
        return Work(shifted=60 * problem.cells, host_steps=30 * letters, loop_trips=trips)

    def loop_steps(self, problem: BandProblem) -> float:
        return problem.bands.queries.lengths.max(initial=0) / 8 + 2 * problem.cells / _CACHED_CELLS

    def split(self, problem: BandProblem, budget: Budget) -> list[Piece]:
        pieces, in_cache = [], budget.target.prefers_cached_blocks
        for rows, width, members in problem.bands.by_shape():
            dtype = np.dtype(np.int32 if problem.reach(rows, width) < 1 << 28 else np.int64)
            lane_bytes = (rows + 16) * (width + 3) * dtype.itemsize
            most = max((_CACHED_CELLS if in_cache else _ACCELERATOR_CELLS) // width, 1)
            lanes = budget.by_memory_alone().batch(len(members), lane_bytes, at_most=most)
            for chosen in spans(len(members), lanes):
                load = partial(_packed, problem.bands, members[chosen], (rows, width, lanes))
                inputs = [load, np.array(problem.costs, dtype)]
                pieces.append(Piece(inputs, {}, lanes * lane_bytes, members[chosen], rows))
        return pieces

    @staticmethod
    def kernel(lanes: Lanes, costs: Array) -> tuple[Array, ...]:
        sweep = _Sweep(lanes, costs)
        paired, score, last_row = sweep.forward()
        in_last_row = core.gather_along_axis(paired, core.maximum(last_row, 0)[None, None], 0)[0]
        column = core.argmax(core.where(sweep.may_end, in_last_row, sweep.lowest), axis=0)
        return score, last_row, column, sweep.backward(paired, score, last_row, column)

    def combine(self, problem: BandProblem, outputs: Outputs) -> Paths:
        return _in_order(
            (piece.where, _unpacked(problem.bands.lows[piece.where], output)) for piece, output in outputs
        )


class Lanes(NamedTuple):
    """Bases, with a different number on each side for those that match nothing."""

    queries: Any  # (rows, lanes)
    targets: Any  # (rows + width, lanes)
    lengths: Any
    firsts: Any
    lasts: Any


def _packed(bands: Bands, members: np.ndarray, shape: tuple[int, int, int]) -> Lanes:
    bands, (rows, width, lanes) = bands[members], shape
    places = bands.lows + np.arange(rows + width)[:, None]
    letters = bands.targets.codes.take(places + bands.targets.starts, mode="clip")
    bases = translate(letters * ((places >= 0) & (places < bands.targets.lengths)), BASE_OF_CODE)
    numbers = np.array([bands.queries.lengths, bands.firsts, bands.lasts], np.int32)
    padding = (0, 0), (0, lanes - len(members))
    return Lanes(
        translate(bands.queries.padded(rows, lanes).T, BASE_OF_CODE),
        np.pad(bases + (bases == NO_BASE), padding),
        *np.pad(numbers, padding, constant_values=FREE),
    )


class _Sweep:
    def __init__(self, lanes: Lanes, costs: Array) -> None:
        self.lanes, self.dtype = lanes, costs.dtype
        self.match, self.mismatch, self.gap_open, self.gap_extend = (costs[index] for index in range(4))
        self.rows, self.count = lanes.queries.shape
        self.width = len(lanes.targets) - self.rows
        self.columns = core.iota(self.width)[:, None]
        self.lowest = self.dtype.type(np.iinfo(self.dtype).min // 2)
        self.may_end = (lanes.lasts == FREE) | (self.columns == lanes.lasts)

    def _is_equal(self, row: Array) -> Array:
        return take_rows(self.lanes.targets, row, self.width) == take_rows(self.lanes.queries, row)

    def _moved(self, cells: Array, by: int) -> Array:
        padded = core.pad_constant(cells, [(max(by, 0), max(-by, 0)), (0, 0)], self.lowest)
        return padded[: self.width] if by > 0 else padded[-self.width :]

    def forward(self) -> tuple[Array, Array, Array]:
        """The score of every cell whose letters pair, each lane's best score, and the row that has it."""
        lanes, lowest = self.lanes, self.lowest
        floor = core.where(lanes.firsts == FREE, self.dtype.type(0), lowest)

        def next_row(row: Array, state: Any) -> Any:
            above, inserted, kept, score, last_row = state
            paired = core.maximum(above, floor) + core.where(self._is_equal(row), self.match, self.mismatch)
            best = paired
            if self.width > 1:
                opened = paired - self.gap_open
                deleted = self._moved(opened, 1)
                for step in (1 << power for power in range(self.width.bit_length() - 1)):
                    deleted = core.maximum(deleted, self._moved(deleted - step * self.gap_extend, step))
                best = core.maximum(paired, core.maximum(deleted, inserted))
                inserted = self._moved(core.maximum(inserted - self.gap_extend, opened), -1)
            here = core.max(core.where(self.may_end, paired, lowest), axis=0)
            ends = core.where(lanes.lasts == FREE, here > score, row == lanes.lengths - 1)
            found = core.where(ends, here, score), core.where(ends, core.astype(row, np.int32), last_row)
            return best, inserted, put_rows(kept, row, paired[None]), *found

        shape = self.width, self.count
        state = (
            core.where(self.columns == lanes.firsts, self.dtype.type(0), lowest),
            core.full(shape, lowest, self.dtype),
            core.zeros((self.rows, *shape), self.dtype),
            core.zeros(self.count, self.dtype),
            core.full(self.count, -1, np.int32),
        )
        return core.fori_loop(0, core.max(lanes.lengths), next_row, state)[2:]

    def backward(self, paired: Array, score: Array, last_row: Array, column: Array) -> Array:
        """For each row: 0 if it is left out, else 1 + its step, + 8 × the letters deleted after it.

        The scores alone settle each step. Ties go to a pair, then to the shortest deletion.
        """
        top = core.max(last_row)

        def step_back(taken: Array, state: Any) -> Any:
            owed, column, inserted, is_done, steps = state
            row, skipped = top - taken, column - self.columns
            is_here = (row <= last_row) & ~is_done
            size = core.astype(core.abs(skipped), self.dtype)
            cost = core.where(size > 0, self.gap_open + (size - 1) * self.gap_extend, 0)
            cells = take_rows(paired, row)[0]
            fits = core.where(inserted > 0, skipped == -inserted, skipped >= 0) & (cells - cost == owed)
            chosen = core.max(core.where(fits & is_here, self.columns, -1), axis=0)
            is_pair, is_chosen = chosen >= 0, self.columns == chosen
            is_equal = core.any(is_chosen & self._is_equal(row), axis=0)
            before = core.max(core.where(is_chosen, cells, self.lowest), axis=0)
            before = before - core.where(is_equal, self.match, self.mismatch)
            step = core.where(is_equal, 1, 1 + PAIR) + 8 * core.maximum(column - chosen, 0)
            step = core.where(is_pair, step, core.where(is_here, 1 + INSERT, 0))
            return (
                core.where(is_pair, before, owed),
                core.where(is_pair, chosen, column),
                core.where(is_here & ~is_pair, inserted + 1, 0),
                is_done | (is_pair & (before == 0) & (self.lanes.firsts == FREE)),
                put_rows(steps, row, core.astype(step, steps.dtype)[None]),
            )

        steps = core.zeros((self.rows, self.count), np.int16 if self.width < 4096 else np.int32)
        state = score, column, core.zeros(self.count, np.int32), core.zeros(self.count, bool), steps
        return core.fori_loop(0, top + 1, step_back, state)[-1]


def _unpacked(lows: np.ndarray, output: Any) -> Paths:
    count = len(lows)
    score, last_row, column = (np.asarray(part)[:count].astype(np.int64) for part in output[:3])
    rows = np.pad(np.asarray(output[3]).T[:count], [(0, 0), (0, 1)])
    steps = rows.ravel()
    lasts = np.flatnonzero(np.r_[(steps[:-1] >= 8) | (steps[:-1] != steps[1:] & 7), True])
    sizes = np.stack([np.diff(lasts, prepend=-1) * (steps[lasts] > 0), steps[lasts] >> 3], axis=1).ravel()
    kinds = np.stack([(steps[lasts] & 7) - 1, np.full(len(lasts), DELETE)], axis=1).ravel()
    sizes, kinds, lanes = (x[sizes > 0] for x in (sizes, kinds, np.repeat(lasts // rows.shape[1], 2)))
    taken = (np.bincount(lanes, sizes * (kinds != idle), count).astype(np.int64) for idle in (DELETE, INSERT))
    query_end, end = last_row + 1, lows + last_row + 1 + column * (last_row >= 0)
    runs = end_to_end((sizes * 4 + kinds).astype(np.int32), np.bincount(lanes, minlength=count))
    return Paths(score, query_end - next(taken), query_end, end - next(taken), end, runs)


@EXTEND.register
class Native(Strategy[BandProblem, Paths]):
    """The same rows, for a register of bands at a time."""

    name = "native"
    uses_one_core = True

    def work(self, problem: BandProblem, target: Target) -> Work:
        bands, costs = problem.bands, problem.costs
        reach = problem.reach(int(bands.queries.lengths.max(initial=0)), int(bands.widths.max(initial=0)))
        if reach > 32000 or costs.match - costs.mismatch > 4096:
            raise UnsupportedError("scores could pass 16 bits")
        return native_start() + Work(host_steps=problem.cells / 4 + 8 * bands.queries.total)

    def split(self, problem: BandProblem, budget: Budget) -> list[Piece]:
        pieces = []
        for rows, width, members in problem.bands.by_shape():
            fixed, lane_bytes = 32 * (rows + 4) * (width + 4), 8 * rows + 160
            most = max(_NATIVE_CELLS // (rows * (width + 32)), 16)
            lanes = budget.batch(len(members), lane_bytes, fixed_bytes=fixed, at_most=most)
            for chosen in spans(len(members), lanes):
                load = partial(problem.bands.__getitem__, members[chosen])
                pieces.append(
                    Piece([load], {"costs": problem.costs}, fixed + lanes * lane_bytes, members[chosen])
                )
        return pieces

    @staticmethod
    def kernel(bands: Bands, *, costs: Costs) -> Paths:
        from tpuapps.bio.mapping import native

        queries, targets = bands.queries, bands.targets
        numbers = queries.starts, queries.lengths, targets.starts, targets.lengths, bands.lows
        table = np.stack([*numbers, bands.firsts, bands.lasts], axis=1)
        codes = native.read_only(queries.codes), native.read_only(targets.codes)
        (*found, counts), runs = native.band_paths(*codes, table, int(bands.widths[0]), *costs)
        return Paths(*found, end_to_end(runs, counts))  # type: ignore[call-arg,arg-type]

    def combine(self, problem: BandProblem, outputs: Outputs) -> Paths:
        return _in_order((piece.where, output) for piece, output in outputs)
