"""Gotoh's recurrence as a tensor program.

Pairs lie side by side in lanes. The query is cut into strips of rows, and a strip is swept along its
anti-diagonals, whose cells do not depend on each other. The *edge* has the latest cell of each column. An
anti-diagonal is held in the order of its columns, so it is a window that slides along the edge, and reads the
cells above it there. A strip leaves its last row in the edge, for the next.

Cell (i, j) has three scores: `paired` ends in two aligned letters, `across` in a gap along the target, and
`down` in a gap along the query. Usually a gap opens from the best of the three. If extending costs more than
opening, it must open from the other two, so each cell then works out the gap scores of its next cells itself.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.align.substitution import FORMS, put_rows, take_rows
from tpuapps.bio.constants import DELETE, INSERT, PAIR, STOP
from tpuapps.core import Array
from tpuapps.core.control import in_one_kernel

Edge = tuple[Array, Array]


def gotoh(maximum: Any, paired: Any, across: Any, left: Any, down: Any, above: Any, extend: Any) -> Any:
    """A cell's best, `across` and `down` scores. `left` and `above` are best scores less `gap_open`."""
    across, down = maximum(across - extend, left), maximum(down - extend, above)
    return maximum(paired, maximum(across, down)), across, down


class Batch(NamedTuple):
    """One piece's input, beside its targets. Where lanes share their queries, a lane axis has length 1."""

    strips: Any  # (strips, rows, lanes): the queries' letters
    first_rows: Any  # (strips,): how many letters of its query precede each strip
    query_lengths: Any  # (strips, lanes)
    target_lengths: Any  # (lanes,)
    table: Any
    costs: Any  # gap_open, gap_extend and a score below every real one, in the dtype of the scores
    trips: Any  # how many strips, and how many steps of each, hold anything
    diagonals: Any = None  # (2, lanes): in local mode, the lowest and highest on which letters may pair


class Best(NamedTuple):
    """Per lane, the best score so far and the cell where it ends."""

    score: Array
    row: Array
    column: Array


class Sweeper:
    """Sweeps the strips of one batch over `targets`, which are (width, lanes).

    `reopens` says that extending a gap costs more than opening one. `whole_width` fixes the number of steps
    in the program.
    """

    def __init__(
        self, batch: Batch, targets: Array, *, mode: str, form: str, reopens: bool, whole_width: bool
    ) -> None:
        self.batch, self.targets, self.mode, self.reopens = batch, targets, mode, reopens
        self.rows = batch.strips.shape[1]
        self.width, self.lanes = targets.shape
        self.dtype = batch.costs.dtype
        self.gap_open, self.gap_extend, self.lowest = (batch.costs[index] for index in range(3))
        self.steps = self.width - 1 if whole_width else batch.trips[1]
        self.on_cpu = not whole_width
        self.form = FORMS[form](batch.table, targets, self.rows)

    def _row_zero(self, columns: Array) -> Array:
        if self.mode != "global":
            return core.zeros(columns.shape, self.dtype)
        extended = core.astype(core.maximum(columns - 1, 0), self.dtype) * self.gap_extend
        return core.where(columns > 0, -self.gap_open - extended, 0)

    def first_edge(self) -> Edge:
        """Best and `down` scores of row 0. An edge holds column j at index j + rows."""
        columns = core.iota(self.width + self.rows)[:, None] - self.rows
        best = core.broadcast_to(self._row_zero(columns), (len(columns), self.lanes))
        return best, best - self.gap_open

    def first_best(self, query_lengths: Array) -> Best:
        """Row 0 offers the empty alignment, where the mode allows it."""
        lengths, zeros = self.batch.target_lengths, core.zeros(self.lanes, np.int32)
        score = self._row_zero(lengths)
        if self.mode in ("global", "infix"):
            score = core.where(query_lengths == 0, score, self.lowest)
        return Best(score, zeros, lengths if self.mode in ("global", "overlap") else zeros)

    def _may_end(self, strip: Array, step: Array) -> Array:
        offsets = _offsets(self.rows)
        rows_left = (
            take_rows(self.batch.query_lengths, strip) - take_rows(self.batch.first_rows, strip) - offsets - 1
        )
        columns_left = self.batch.target_lengths - step + offsets
        if self.mode == "global":
            return (rows_left == 0) & (columns_left == 0)
        last = rows_left == 0 if self.mode == "infix" else (rows_left == 0) | (columns_left == 0)
        return last & (rows_left >= 0) & (columns_left >= 0) & (step >= offsets)

    def sweep(self, strip: Array, edge: Edge, visit: Any, tally: Any, *, with_sources: bool = False) -> Any:
        """Run one strip below `edge`, and give its own edge and the tally.

        At each step, `tally = visit(tally, step, cells)` sees the best scores, or else the sources.
        """
        rows = self.rows
        diagonals = self.form(core.flip(take_rows(self.batch.strips, strip)[0], 0))
        if (band := self.batch.diagonals) is not None:
            on_main_diagonal = take_rows(self.batch.first_rows, strip) + 2 * _offsets(rows) + 1
            first_steps, last_steps = on_main_diagonal + band[0], on_main_diagonal + band[1]

        def gap(running: Array, opened_from: Array) -> Array:
            return core.maximum(running - self.gap_extend, opened_from - self.gap_open)

        def pairing(step: Array, before: Array) -> Array:
            paired = before + core.astype(diagonals(step), self.dtype)
            if self.mode == "local":
                paired = core.maximum(paired, 0)
            if band is not None:
                paired = core.where((first_steps <= step) & (step <= last_steps), paired, 0)
            return paired

        def advance(step: Array, state: Any) -> Any:
            left, paired, across, down, edge, tally = state
            edge = put_rows(edge[0], step, left), put_rows(edge[1], step, down)
            above, down = (take_rows(part, step + 1, rows) for part in edge)
            if self.reopens:
                best = core.maximum(paired, core.maximum(across, down))
            else:
                opened = left - self.gap_open, above - self.gap_open
                best, across, down = gotoh(
                    core.maximum, paired, across, opened[0], down, opened[1], self.gap_extend
                )
            tally = visit(tally, step, self._sources(paired, across, down) if with_sources else best)
            if self.reopens:
                across, down = (
                    gap(across, core.maximum(paired, down)),
                    gap(down, core.maximum(paired, across)),
                )
            return best, pairing(step + 1, above), across, down, edge, tally

        # Left of column 0, padding scores zero, so these values last until the sweep reaches column 0.
        starts_anywhere = self.mode in ("local", "overlap")
        outside = core.full((rows, self.lanes), self.lowest, self.dtype)
        left = core.full((rows, self.lanes), 0 if starts_anywhere else self.lowest, self.dtype)
        return self.each_step(advance, (left, left, outside, outside, edge, tally))[-2:]

    def each_step(self, body: Any, state: Any) -> Any:
        loop = partial(core.fori_loop, 0, self.steps, body, state)
        return in_one_kernel(loop) if self.on_cpu else loop()

    def _sources(self, paired: Array, across: Array, down: Array) -> Array:
        """Two bits each for the moves that give the best score, the next `across` and the next `down`."""

        def choose(condition: Array, chosen: Any, other: Any) -> Array:
            return core.where(condition, *(np.uint8(x) if isinstance(x, int) else x for x in (chosen, other)))

        best = core.maximum(paired, core.maximum(across, down))
        source = choose(paired == best, PAIR, choose(across == best, DELETE, INSERT))
        if self.mode == "local":
            source = choose(best > 0, source, STOP)
        extends = across - self.gap_extend > core.maximum(paired, down) - self.gap_open
        source = source | choose(extends, DELETE << 2, choose(paired >= down, PAIR << 2, INSERT << 2))
        extends = down - self.gap_extend > core.maximum(paired, across) - self.gap_open
        return source | choose(extends, INSERT << 4, choose(paired >= across, PAIR << 4, DELETE << 4))

    def improve(self, strip: Array, edge: Edge, best: Best, *, locate: bool) -> tuple[Edge, Best]:
        """Sweep a strip, and take its best cell if that is better. Ties go to the first row, then column."""
        counter = self.dtype if self.width <= np.iinfo(self.dtype).max else np.dtype(np.int32)

        def visit(tally: tuple[Array, ...], step: Array, cells: Array) -> tuple[Array, ...]:
            if self.mode != "local":
                cells = core.where(self._may_end(strip, step), cells, self.lowest)
            steps = [core.where(cells > tally[0], core.astype(step, counter), tally[1])] if locate else []
            return core.maximum(tally[0], cells), *steps

        shape = self.rows, self.lanes
        start = core.full(shape, self.lowest, self.dtype), *([core.zeros(shape, counter)] if locate else [])
        edge, tally = self.sweep(strip, edge, visit, start)
        score = core.max(tally[0], axis=0)
        if not locate:
            return edge, best._replace(score=core.maximum(best.score, score))
        offset = core.argmax(core.flip(tally[0], 0), axis=0)
        row = take_rows(self.batch.first_rows, strip) + offset + 1
        found = score, row, core.astype(_at_rows(tally[1], offset), np.int32) - offset
        return edge, Best(
            *(core.where(score > best.score, new, old) for new, old in zip(found, best, strict=True))
        )


def _offsets(rows: int) -> Array:
    """For each cell of an anti-diagonal, how many of the strip's rows are above it."""
    return rows - 1 - core.iota(rows)[:, None]


def _at_rows(cells: Array, offsets: Array) -> Array:
    """Each lane's cell at its own offset, without a gather, which a TPU does one element at a time."""
    return core.max(core.where(_offsets(len(cells)) == offsets, cells, 0), axis=0)


def score_kernel(
    batch: Batch,
    targets: Array,
    state: Any = None,
    trips: Any = None,
    only_starts: bool = False,
    **options: Any,
) -> Any:
    """The best score of each lane after each strip. A query's last strip has its answer.

    To run in turns, `only_starts` gives a state, and then each call takes it through a range of `trips`. The
    state ends with the result.
    """
    sweeper = Sweeper(batch, targets, **options)
    top = sweeper.first_edge()

    def next_strip(strip: Array, state: tuple[Edge, Array]) -> tuple[Edge, Array]:
        edge, scores = state
        is_first = take_rows(batch.first_rows, strip) == 0
        edge = core.where(is_first, top[0], edge[0]), core.where(is_first, top[1], edge[1])
        best = sweeper.first_best(take_rows(batch.query_lengths, strip)[0])
        best = best._replace(
            score=core.where(is_first, best.score, take_rows(scores, core.maximum(strip - 1, 0))[0])
        )
        edge, best = sweeper.improve(strip, edge, best, locate=False)
        return edge, put_rows(scores, strip, best.score[None])

    if state is not None:
        return core.fori_loop(trips[0], core.minimum(trips[1], batch.trips[0]), next_strip, state)
    state = top, core.zeros((len(batch.strips), sweeper.lanes), sweeper.dtype)
    return state if only_starts else core.fori_loop(0, batch.trips[0], next_strip, state)[1]


def path_kernel(
    batch: Batch,
    targets: Array,
    state: Any = None,
    trips: Any = None,
    only_starts: bool = False,
    **options: Any,
) -> Any:
    """Each lane's best cell, and the moves that lead there, with `STOP` wherever there is none.

    The move into cell (i, j) is at index i + j. The first pass keeps only the strips' edges. The second goes
    from the last strip to the first, computes one strip's sources again and walks back through them, so
    memory grows far slower than the number of cells. Turns are those of `score_kernel`, with a trip for each
    strip in each pass.
    """
    sweeper = Sweeper(batch, targets, **options)
    strips, rows, lanes, used = len(batch.strips), sweeper.rows, sweeper.lanes, batch.trips[0]
    is_whole = state is None
    if is_whole:
        top, best = sweeper.first_edge(), sweeper.first_best(batch.query_lengths[0])
        edges = tuple(core.zeros((strips, *part.shape), part.dtype) for part in top)
        moves = core.zeros((strips * rows + sweeper.width, lanes), np.uint8)
        state = top, edges, (best.row, best.column, core.full(lanes, PAIR, np.int32)), (best, moves)
    if only_starts:
        return state
    first_trip, last_trip = (0, 2 * used) if is_whole else (trips[0], core.minimum(trips[1], 2 * used))
    edge, edges, position, (best, moves) = state

    def forward(strip: Array, state: Any) -> Any:
        edge, edges, best = state
        edges = tuple(put_rows(kept, strip, part[None]) for kept, part in zip(edges, edge, strict=True))
        edge, best = sweeper.improve(strip, edge, best, locate=True)
        return edge, edges, best

    edge, edges, best = core.fori_loop(
        first_trip, core.minimum(last_trip, used), forward, (edge, edges, best)
    )

    def backward(trip: Array, walk: Any) -> Any:
        strip = 2 * used - 1 - trip
        edge = take_rows(edges[0], strip)[0], take_rows(edges[1], strip)[0]
        _, sources = sweeper.sweep(
            strip,
            edge,
            lambda kept, step, cells: put_rows(kept, step, cells[None]),
            core.zeros((sweeper.width, rows, lanes), np.uint8),
            with_sources=True,
        )

        def step_back(taken: Array, walk: Any) -> Any:
            row, column, last_move, moves = walk
            step = sweeper.steps - 1 - taken
            offset = row - 1 - strip * rows
            is_here = (offset >= 0) & (offset + column == step) & (column > 0) & (last_move != STOP)
            cell = core.astype(_at_rows(take_rows(sources, step)[0], offset), np.int32)
            move = core.where(is_here, (cell >> (2 * core.maximum(last_move - PAIR, 0))) & 3, STOP)
            row = row - core.astype((move == PAIR) | (move == INSERT), np.int32)
            column = column - core.astype((move == PAIR) | (move == DELETE), np.int32)
            moves = put_rows(moves, step, core.astype(move, np.uint8)[None])
            return row, column, core.where(is_here, move, last_move), moves

        *position, moves = walk
        no_moves = core.zeros((sweeper.width, lanes), np.uint8)
        *position, new_moves = sweeper.each_step(step_back, (*position, no_moves))
        first = strip * rows + 1
        return *position, put_rows(moves, first, take_rows(moves, first, sweeper.width) | new_moves)

    row, column = (core.where(first_trip < used, *ends) for ends in zip(best[1:], position, strict=False))
    needed = 2 * used - 1 - (core.max(best.row) - 1) // rows
    walk = row, column, position[2], moves
    *position, moves = core.fori_loop(core.maximum(first_trip, needed), last_trip, backward, walk)
    return (best, moves) if is_whole else (edge, edges, tuple(position), (best, moves))
