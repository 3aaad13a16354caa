"""Bin pairs by length, and pack them into the wavefront's lanes and strips."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps.bio.align.wavefront import Batch
from tpuapps.bio.scoring.scheme import Scoring, identity_table
from tpuapps.bio.sequences.alphabets import CODES, Spans, codes_of, translate
from tpuapps.runtime import Budget, Piece, Residents, Target, Work, bucket
from tpuapps.runtime.tiling.pieces import SECONDS_PER_PIECE

# (lanes, rows): few shapes, so that few programs are compiled. A CPU's fit its first-level cache.
# LLVM unrolls a loop over 64 lanes or fewer, and then fails to vectorise it.
_CPU_SHAPES = ((1, 64), (1, 512), (1, 2048), (96, 16))
# TensorFlow cannot compile a loop into one kernel, so each step costs more and should do more.
_TENSORFLOW_SHAPES = ((1, 64), (1, 512), (1, 2048), (32, 64), (128, 32))
# NumPy compiles nothing and pays for each step, so it gets many shapes, up to a size whose loops it records.
_NUMPY_SHAPES = tuple(
    (lanes, rows)
    for lanes in (1, 4, 16, 32, 64, 128, 256)
    for rows in (16, 48, 96, 160, 256, 400, 1024, 4096)
    if lanes * rows <= 12288
)
_ACCELERATOR_SHAPES = ((1, 128), (1, 4096), (128, 32), (128, 256), (1024, 64), (1024, 256), (8192, 64))
_SMALL_MEMORY_SHAPES = ((8, 8), (1, 8))
_STRIPS_PER_PIECE = 512
_MOST_COARSE_WIDTH = 8192

# A cell's recurrence, and what each form of its substitution score adds to that.
_CELL = Work(shifted=14, elementwise=20)
_SUBSTITUTION = {
    "profile": Work(gathered=0.01),
    "comparison": Work(gathered=0.01),
    "lookup": Work(gathered=0.5),
    "product": Work(elementwise=48),
}
# In a CPU's compiled loop, these two forms are vectorised and the others are not.
_CPU_SLOWDOWN = {"profile": 0.5, "comparison": 0.5, "lookup": 2.0, "product": 2.0}
_NUMPY_STEP, _NUMPY_CELL = Work(host_calls=7), Work(host_steps=10)


@dataclass(frozen=True, eq=False)
class Pairs:
    """Every query against every target if `crossed`, else query i against target i.

    `residents` is what devices hold of these targets, perhaps from an earlier call. `progress` is what
    earlier rounds have done, if the work takes several.
    """

    queries: Spans
    targets: Spans
    scoring: Scoring
    mode: str = "local"
    crossed: bool = False
    residents: Residents | None = None
    progress: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.queries), len(self.targets)) if self.crossed else (len(self.queries),)

    @cached_property
    def cells(self) -> float:
        rows, columns = self.queries.lengths.astype(float), self.targets.lengths.astype(float)
        return float(rows.sum() * columns.sum() if self.crossed else rows @ columns)

    @cached_property
    def distinct_queries(self) -> int:
        return max(len(np.unique(self.queries.starts)), 1)

    @property
    def loop_steps(self) -> float:
        """A share of the steps, since compiling takes many times what the planner allows small work."""
        if 0 in self.shape:
            return 0
        sweeps = -(-len(self.targets) // 128) * (len(self.queries) if self.crossed else 1)
        return sweeps * (self.queries.lengths.mean() + self.targets.lengths.max() + 32) / 30

    def chosen(self, rows: np.ndarray, columns: np.ndarray | None = None) -> Pairs:
        """These queries and targets, in step."""
        return Pairs(
            self.queries[rows], self.targets[rows if columns is None else columns], self.scoring, self.mode
        )

    def transposed(self) -> Pairs:
        scoring = replace(self.scoring, table=np.ascontiguousarray(self.scoring.table.T))
        return replace(self, queries=self.targets, targets=self.queries, scoring=scoring, residents=None)

    @cached_property
    def is_plain_dna(self) -> bool:
        table = self.scoring.table
        match, mismatch = table[codes_of("A"), codes_of("AC")].tolist()
        return mismatch <= 0 and np.array_equal(table, identity_table("dna", match, mismatch))

    @cached_property
    def narrow_table(self) -> np.ndarray:
        table = self.scoring.table
        return table.astype(np.int8) if np.abs(table).max() <= 127 else table

    def dtype_for(self, queries: Spans, targets: Spans, rows: int = 0, columns: int = 0) -> np.dtype:
        """A type that holds every cell of these pairs, padded to so many rows and columns."""
        table, lengths = self.scoring.table, queries.lengths
        ceiling = int(max(table.max(), 0)) * int(min(lengths.max(), targets.lengths.max()))
        if ceiling > 1 << 14 and table.max() <= 127:
            # No alignment beats the sum of each query letter's best score, which is about half of that.
            gains = table.max(axis=1).astype(np.uint8)
            long = queries[lengths * table.max() > 1 << 14].compacted()
            sums = np.r_[0, np.cumsum(translate(long.codes, gains), dtype=np.int64)]
            ceiling = min(
                ceiling, int((sums[long.starts + long.lengths] - sums[long.starts]).max(initial=1 << 14))
            )
        return self.scoring.narrowest_dtype(self.mode, rows, columns, ceiling)


class Shape(NamedTuple):
    lanes: int
    rows: int


class Placement(NamedTuple):
    """Which queries and targets a piece holds, and the strip at which each query ends."""

    queries: np.ndarray
    targets: np.ndarray
    last_strips: np.ndarray


@dataclass(frozen=True, eq=False)
class Sweep(Piece):
    """A piece with its estimated time. Its `iterations` are its strips."""

    seconds: float = 0.0


@dataclass(frozen=True)
class Packer:
    """Splits pairs into pieces for one strategy on one kind of device."""

    pairs: Pairs
    target: Target
    by_product: bool
    with_paths: bool = False
    backend: str = "jax"

    @property
    def on_numpy(self) -> bool:
        return self.backend == "numpy"

    @property
    def passes(self) -> int:
        return 3 if self.with_paths else 1

    @property
    def _usual_shapes(self) -> tuple[tuple[int, int], ...]:
        if not self._in_cache:
            return _ACCELERATOR_SHAPES
        return {"numpy": _NUMPY_SHAPES, "tensorflow": _TENSORFLOW_SHAPES}.get(self.backend, _CPU_SHAPES)

    def form(self, lanes: int) -> str:
        if self.by_product:
            return "product"
        if self.pairs.is_plain_dna:
            return "comparison"
        return "profile" if self.pairs.crossed and lanes > 1 else "lookup"

    def _cell(self, lanes: int) -> Work:
        return _CELL + _SUBSTITUTION[self.form(lanes)]

    @property
    def _in_cache(self) -> bool:
        return self.target.prefers_cached_blocks

    @cached_property
    def _step_seconds(self) -> dict[Shape, float]:
        """The time of one step of the loop, for each shape."""
        on_numpy, times = self.on_numpy and self._in_cache, {}
        for shape in map(Shape._make, self._usual_shapes + _SMALL_MEMORY_SHAPES):
            step, cell = Work(loop_trips=1), self._cell(shape.lanes)
            if on_numpy:
                step, cell = _NUMPY_STEP, _NUMPY_CELL
            elif self._in_cache:
                cell = _CPU_SLOWDOWN[self.form(shape.lanes)] * cell
            times[shape] = self.target.seconds(step + shape.lanes * shape.rows * cell)
        return times

    def _strip_seconds(self, shape: Shape, columns: Any) -> Any:
        return self.passes * (columns + shape.rows) * self._step_seconds[shape]

    def work(self) -> Work:
        """Padding and the wavefront's ramps add half as many cells again.

        An accelerator's trips cost more than their cells, and are counted for the shape that needs fewest.
        """
        pairs = self.pairs
        work = 1.5 * pairs.cells * self._cell(len(pairs.targets))
        if not self._in_cache and 0 not in pairs.shape:
            work += Work(loop_trips=min(self._trips(Shape(*shape)) for shape in _ACCELERATOR_SHAPES))
        return self.passes * work

    def _trips(self, shape: Shape) -> float:
        queries, targets = self.pairs.queries.lengths, np.sort(self.pairs.targets.lengths)[:: -shape.lanes]
        strips = strip_counts(queries, shape.rows)
        return float((strips.sum() if self.pairs.crossed else strips.mean()) * (targets + shape.rows).sum())

    def _width(self, shape: Shape, columns: int) -> int:
        needed = columns + shape.rows + 2
        if not self._in_cache:  # every step runs, so pad little
            step = max(bucket(needed) // 8, 64)
            return -(-needed // step) * step
        if self.on_numpy:
            return needed + 1
        if shape in _SMALL_MEMORY_SHAPES or needed > _MOST_COARSE_WIDTH:
            return bucket(needed, 64)
        if self.form(shape.lanes) in ("lookup", "comparison") and not self.with_paths:
            return _coarse_bucket(needed, 512)  # unused columns cost next to nothing
        return bucket(needed, 256 if self.with_paths else 128) + 2  # rows 2**n apart would share cache sets

    def _room(self, shape: Shape, strips: int) -> int:
        """The padded number of strips. For paths each one keeps an edge, and otherwise only its letters."""
        if shape in _SMALL_MEMORY_SHAPES or (self.on_numpy and self._in_cache):
            return bucket(strips, 4)
        if self.with_paths:
            return _coarse_bucket(strips, 16) if strips <= 256 else bucket(strips)
        if self.pairs.crossed:
            return bucket(strips, _STRIPS_PER_PIECE)
        # Each lane has strips of its own, and an accelerator is sent the padding too.
        return bucket(strips, 128 if self._in_cache else min(_coarse_bucket(strips, 2), 128))

    def _nbytes(self, shape: Shape, columns: int, strips: int) -> int:
        """Six edges and the letters, the strip's scores, and for paths its sources and all edges."""
        room = self._room(shape, min(strips, _STRIPS_PER_PIECE // 2) if self.pairs.crossed else strips)
        per_column = 32 + (2 * CODES if self.form(shape.lanes) == "profile" else 0)
        per_row = 48 + (320 if self.by_product else 0)
        if self.with_paths:
            per_column += 2 * shape.rows + 8 * room
        letters = room * (12 + (0 if self.pairs.crossed else shape.rows))
        return shape.lanes * (
            (self._width(shape, columns) + shape.rows) * per_column + per_row * shape.rows + letters
        )

    def _outliers(self, lengths: np.ndarray, strips: dict[Shape, int]) -> int:
        """How many of the longest targets to sweep alone, since all the lanes beside one would be padded."""
        *narrow, wide = (
            strips[shape] * self._strip_seconds(shape, lengths) for shape in map(Shape._make, _CPU_SHAPES)
        )
        lanes = _CPU_SHAPES[-1][0]
        alone = np.cumsum(np.r_[0, np.min(narrow, axis=0)[:lanes]])
        seconds = [cost + wide[count::lanes].sum() for count, cost in enumerate(alone)]
        # A small gain would not pay for compiling another program.
        return int(np.argmin(seconds)) if seconds[0] - min(seconds) > 2 * SECONDS_PER_PIECE else 0

    def _groups(self, budget: Budget) -> Iterator[tuple[Shape, np.ndarray]]:
        """From the longest pair down, take as many as the shape that wastes least time on them has lanes."""
        queries, targets, crossed = self.pairs.queries.lengths, self.pairs.targets.lengths, self.pairs.crossed
        # Pairs whose queries are of a similar length come together, in the order of their targets' lengths.
        order = np.lexsort(
            (-targets, np.zeros(len(targets)) if crossed else -np.ceil(1.5 * np.log2(queries + 32)))
        )
        usual = self._usual_shapes
        shapes = [Shape(*shape) for shape in usual + _SMALL_MEMORY_SHAPES]
        shared_strips = {shape: int(strip_counts(queries, shape.rows).sum()) for shape in shapes if crossed}
        first, launch = 0, self.target.seconds(launches=1)
        alone = self._outliers(targets[order], shared_strips) if crossed and usual is _CPU_SHAPES else 0
        while first < len(order):
            options = []
            for shape in shapes if first >= alone else (shape for shape in shapes if shape.lanes == 1):
                members = order[first : first + shape.lanes]
                columns = int(targets[members].max())
                if crossed:
                    strips, useful = shared_strips[shape], (targets[members] + 1).sum()
                else:
                    strips = int(strip_counts(queries[members], shape.rows).max())
                    useful = (queries[members] + 1.0) @ (targets[members] + 1.0)
                seconds = strips * self._strip_seconds(shape, columns) + launch
                excess = max(self._nbytes(shape, columns, strips) - budget.nbytes, 0)
                options.append((excess, shape not in usual, seconds / useful, shape))
            excess, _, _, shape = min(options)
            budget.require(budget.nbytes + excess)
            yield shape, order[first : first + shape.lanes]
            first += shape.lanes

    def pieces(self, budget: Budget) -> list[Piece]:
        if 0 in self.pairs.shape:
            return []
        return [
            self._piece(shape, queries, members)
            for shape, members in self._groups(budget)
            for queries in (self._query_blocks(shape, members) if self.pairs.crossed else [members])
        ]

    def _query_blocks(self, shape: Shape, members: np.ndarray) -> list[np.ndarray]:
        strips = strip_counts(self.pairs.queries.lengths, shape.rows)
        timely = SECONDS_PER_PIECE / self._strip_seconds(
            shape, int(self.pairs.targets.lengths[members].max())
        )
        blocks = np.cumsum(strips) // int(np.clip(timely, 1, _STRIPS_PER_PIECE // 2))
        return np.split(np.arange(len(strips)), np.flatnonzero(np.diff(blocks)) + 1)

    def _piece(self, shape: Shape, query_rows: np.ndarray, target_rows: np.ndarray) -> Piece:
        pairs, in_cache = self.pairs, self._in_cache
        queries, targets = pairs.queries[query_rows], pairs.targets[target_rows]
        counts = strip_counts(queries.lengths, shape.rows)
        last_strips = np.cumsum(counts) - 1 if pairs.crossed else counts.max(keepdims=True) - 1
        strips, columns = int(last_strips[-1]) + 1, int(targets.lengths.max())
        width = self._width(shape, columns)
        dtype = pairs.dtype_for(queries, targets, int(counts.max()) * shape.rows, width + shape.rows)
        dtype = dtype if in_cache else np.promote_types(dtype, np.int32)  # accelerators compute in 32 bits
        options = {
            "mode": pairs.mode,
            "form": self.form(shape.lanes),
            "reopens": pairs.scoring.gap_extend > pairs.scoring.gap_open,
            "whole_width": not in_cache,
        }
        load = partial(self._pack, shape, queries, targets, dtype)
        # The first row is for the empty prefix.
        letters: Callable[[], np.ndarray] = partial(targets.in_columns, width, shape.lanes, top=1)
        if pairs.residents is not None:
            letters = pairs.residents.keep(("lanes", target_rows.tobytes(), width, shape.lanes), letters)
        where = Placement(query_rows, target_rows, last_strips)
        nbytes, seconds = self._nbytes(shape, columns, strips), strips * self._strip_seconds(shape, columns)
        return Sweep([load, letters], options, nbytes, where, strips, seconds=seconds)

    def _pack(self, shape: Shape, queries: Spans, targets: Spans, dtype: np.dtype) -> Batch:
        (lanes, rows), scoring = shape, self.pairs.scoring
        counts = strip_counts(queries.lengths, rows)
        if self.pairs.crossed:
            used = int(counts.sum())
            room = self._room(shape, used)
            owners = np.repeat(np.arange(len(queries)), counts)
            first_rows = (np.arange(used) - (np.cumsum(counts) - counts)[owners]) * rows
            parts = queries[owners]
            strips = parts.narrowed(first_rows, np.minimum(first_rows + rows, parts.lengths)).padded(
                rows, room
            )
            strips, query_lengths = strips[..., None], filled(parts.lengths, room)[:, None]
        else:
            used = int(counts.max())
            room = self._room(shape, used)
            first_rows = np.arange(used) * rows
            strips = queries.in_columns(room * rows, lanes).reshape(room, rows, lanes)
            query_lengths = np.tile(filled(queries.lengths, lanes), (room, 1))
        costs = np.array([scoring.gap_open, scoring.gap_extend, np.iinfo(dtype).min + scoring.slack], dtype)
        trips = np.array([used, targets.lengths.max() + rows + 1], np.int32)
        lengths = filled(targets.lengths, lanes)
        strips = np.ascontiguousarray(strips)
        return Batch(
            strips,
            filled(first_rows, room),
            query_lengths,
            lengths,
            self.pairs.narrow_table,
            costs,
            trips,
        )


def strip_counts(lengths: np.ndarray, rows: int) -> np.ndarray:
    return np.maximum(-(-lengths // rows), 1)


def _coarse_bucket(size: int, minimum: int) -> int:
    """`minimum` times a power of four."""
    while minimum < size:
        minimum *= 4
    return minimum


def filled(values: np.ndarray, size: int) -> np.ndarray:
    return np.pad(values.astype(np.int32), (0, size - len(values)))
