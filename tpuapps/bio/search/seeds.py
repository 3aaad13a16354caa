"""The prefilter by seeds: only places that share a seed are compared, and an index lists those.

A hit's score is that of the best ungapped alignment in the window round it. Of the hits on one diagonal in
one stride of the query, only the first counts. Hits on near diagonals add up their evidence.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.constants import BLOCK, LEAD, SEED_WINDOW, STRIDE
from tpuapps.bio.scoring.statistics import background, ungapped_decay
from tpuapps.bio.search.compaction import FETCHED, MOST_CELLS, Survivors, listed, survivors
from tpuapps.bio.search.index import SEEDS, SLAB, Slab, classes, is_indexed, slabs
from tpuapps.bio.search.regions import PREFILTER, Anchors, Candidates, PrefilterProblem
from tpuapps.bio.search.text import Text
from tpuapps.bio.sequences.alphabets import CODES
from tpuapps.core import Array
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Work,
    bucket,
    cores,
    fork_join,
    spans,
)
from tpuapps.runtime.strategy import native_start

# Scores here are in nats. A hit counts from the first of these, and adds what it has over the second.
_LEAST_HIT = {"protein": 12.3, "dna": 16.5}
_CHANCE_HIT = {"protein": 10.0, "dna": 16.5}
_NEAR_DIAGONALS = 48
_HIGHEST = 255
_HITS_PER_SURVIVOR = 64
_LEAST_SHARED_HITS = 1 << 17
_STEPS_PER_TRIP = 4  # a compiler that is given the whole window computes its running sums many times over
_SLAB_BYTES = 48  # for each letter, while its index is made


class Seeds(NamedTuple):
    """A query's seed at `rows` occurs at `counts` places of a slab from `firsts` on. A hit needs `lowest`."""

    rows: Any
    firsts: Any
    counts: Any
    lowest: Any


def _hit_count(problem: PrefilterProblem) -> float:
    """As between random sequences. The index is made once for all searches, and is not counted."""
    seed, (codes, shares) = SEEDS[problem.scoring.alphabet], background(problem.scoring.alphabet)
    chance = (np.bincount(classes(seed.groups)[codes], shares) ** 2).sum() ** len(seed.shape)
    return chance * problem.queries.total * problem.targets.letters.total


def _slab_size(budget: Budget) -> int:
    budget.require(4 * BLOCK * _SLAB_BYTES)
    return min(1 << (budget.nbytes // _SLAB_BYTES).bit_length() - 1, SLAB)


def _matches(problem: PrefilterProblem, slab_size: int) -> Iterator[tuple[Slab, Seeds]]:
    alphabet, text = problem.scoring.alphabet, Text(problem.queries)
    rows, keys = SEEDS[alphabet].keys(problem.queries.codes)
    lowest = np.minimum(problem.enough, _LEAST_HIT[alphabet] / ungapped_decay(problem.scoring))
    lowest = np.clip(np.ceil(lowest), 1, _HIGHEST).astype(np.int32)[text.owners(rows // BLOCK)]
    for slab in slabs(problem.targets, slab_size):
        firsts, ends = (slab.bounds[np.searchsorted(slab.keys, keys, side)] for side in ("left", "right"))
        if len(found := np.flatnonzero(ends > firsts)):
            yield slab, Seeds(rows[found], firsts[found], (ends - firsts)[found], lowest[found])


def _passing(problem: PrefilterProblem, queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The evidence that these pairs need, in nats. A larger region has more hits by chance."""
    lengths = problem.queries.lengths[queries], problem.targets.letters.lengths[targets]
    shorter = np.minimum(*lengths).astype(float)
    cells = shorter * np.minimum(np.maximum(*lengths), 4 * shorter)
    return 17.4 + np.log(cells / 2e5) + 0.5 * np.log(min(problem.letters / 1e7, 1))


def _candidates(problem: PrefilterProblem, hits: list[np.ndarray]) -> Candidates:
    """`hits` are arrays of (position in the queries' text, position in the targets' text, score)."""
    joined = np.concatenate([np.zeros((3, 0), np.int64), *hits], axis=1)
    count = min(cores(), joined.shape[1] // _LEAST_SHARED_HITS)
    if count < 2:
        return problem.candidates(_anchors(problem, *joined))
    # Evidence adds up only within a query, so each core takes a run of whole queries.
    starts, end = Text(problem.queries).starts, len(problem.queries.codes)
    bounds = np.r_[starts, end][np.searchsorted(starts, np.linspace(0, end, count + 1))]
    parts: dict[int, Anchors] = {}

    def weigh(part: int) -> None:
        chosen = np.flatnonzero((bounds[part] <= joined[0]) & (joined[0] < bounds[part + 1]))
        parts[part] = _anchors(problem, *joined.take(chosen, axis=1))

    fork_join(weigh, range(count))
    return problem.candidates(Anchors.joined([parts[part] for part in range(count)]))


def _anchors(problem: PrefilterProblem, rows: np.ndarray, columns: np.ndarray, scores: np.ndarray) -> Anchors:
    """The hits whose evidence is enough, in the order of query, target and diagonal."""
    queries, rows = Text(problem.queries).locate(rows)
    targets, columns = Text(problem.targets.letters).locate(columns)
    # The diagonals of all pairs on one line, with those of different pairs far apart.
    height = int(problem.queries.lengths.max(initial=0)) + _NEAR_DIAGONALS
    ends = np.cumsum(problem.targets.letters.lengths + height)
    diagonals = queries * ends.max(initial=0) + np.r_[0, ends][targets] + columns - rows + height
    order = np.argsort(diagonals)
    steps = np.diff(diagonals[order], prepend=-_NEAR_DIAGONALS - 1)
    is_first = steps > _NEAR_DIAGONALS
    groups, firsts, lines = np.cumsum(is_first) - 1, order[is_first], np.flatnonzero(steps)
    # Windows on one diagonal may hold the same letters, so only its best counts.
    decay, chance = ungapped_decay(problem.scoring), _CHANCE_HIT[problem.scoring.alphabet]
    best = decay * np.maximum.reduceat(scores[order], lines)
    strongest = np.maximum.reduceat(best, np.flatnonzero(is_first[lines]))
    evidence = np.bincount(groups[lines], np.maximum(best - chance, 0), len(firsts)) + np.minimum(
        strongest, chance
    )
    needed = np.minimum(
        _passing(problem, queries[firsts], targets[firsts]), decay * problem.enough[queries[firsts]]
    )
    kept = order[(evidence >= needed - 1e-9)[groups]]
    return Anchors(queries, targets, rows, columns, np.zeros_like(rows)).chosen(kept)


def _table(problem: PrefilterProblem) -> np.ndarray:
    return np.clip(problem.scoring.table, -127, 127).astype(np.int8).ravel()


@PREFILTER.register
class Lookup(Strategy[PrefilterProblem, Candidates]):
    """A piece is a grid of hits. A row holds one seed of a query, and some of its places in the targets."""

    name = "seeds"
    uses_one_core = True
    hit_bytes = 32

    def work(self, problem: PrefilterProblem, target: Target) -> Work:
        letters = 1.3 * SEED_WINDOW * _hit_count(problem)  # with the grids' padding
        return Work(
            gathered=2 * letters, elementwise=8 * letters, launches=letters / SEED_WINDOW / MOST_CELLS
        )

    def split(self, problem: PrefilterProblem, budget: Budget) -> list[Piece]:
        seed, pieces = SEEDS[problem.scoring.alphabet], []
        kinds = classes(seed.groups)
        # An entry is twice the score, and one more where the letters are of one group.
        table = 2 * _table(problem).astype(np.int32) + ((kinds[:, None] == kinds) & (kinds >= 0)).ravel()
        query = Residents().keep("queries", partial(_padded, problem.queries.codes))
        most = min(
            1 << 18 if budget.target.prefers_cached_blocks else MOST_CELLS,
            budget.nbytes // 2 // self.hit_bytes,
        )
        for slab, seeds in _matches(problem, _slab_size(budget)):
            width = min(bucket(seeds.counts.mean() / 4, 1), 256, 1 << most.bit_length() - 1)
            ends = np.cumsum(-(-seeds.counts // width))
            height = min(bucket(ends[-1], 64), 1 << (most // width).bit_length() - 1)
            name = problem.targets.reading, "seeds", slab.start, len(slab.text)
            index = problem.targets.residents.keep(name, partial(_padded_index, slab))
            nbytes = height * width * self.hit_bytes + 5 * len(slab.text)
            for rows in spans(int(ends[-1]), height):
                load = partial(_grid_rows, seeds, ends, rows, height, width)
                options = {"shape": seed.shape, "width": width}
                pieces.append(
                    Piece(
                        [load, query, index, table],
                        options,
                        nbytes,
                        (slab, seeds, ends, rows.start),
                        fetched=FETCHED,
                    )
                )
        return pieces

    @staticmethod
    def kernel(
        seeds: Seeds,
        query: Array,
        index: tuple[Array, Array],
        table: Array,
        *,
        shape: tuple[int, ...],
        width: int,
    ) -> Survivors:
        (text, places), lanes, rows = index, core.iota(width), seeds.rows[:, None]
        columns = core.gather(places, seeds.firsts[:, None] + lanes)

        def advance(trip: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            run, best, alike = state
            for step in range(_STEPS_PER_TRIP):
                offset = trip * _STEPS_PER_TRIP + step - LEAD
                letters = core.astype(core.gather(query, rows + offset), np.int32)
                entries = core.gather(table, letters * CODES + core.gather(text, columns + offset))
                run = core.clip(run + (entries >> 1), 0, _HIGHEST)
                best = core.maximum(best, run)
                # Offsets that matter to no seed share the first bit and the last.
                alike = alike | (entries & 1) << core.clip(offset + STRIDE, 0, 30)
            return run, best, alike

        start = (core.zeros_like(columns),) * 3
        _, best, alike = core.fori_loop(0, SEED_WINDOW // _STEPS_PER_TRIP, advance, start)
        # Bit `STRIDE - n` stands for a seed that starts n letters earlier.
        starts = reduce(core.bitwise_and, (alike >> offset for offset in shape))
        is_first = (starts & (1 << STRIDE) - 2) >> STRIDE - rows % STRIDE == 0
        passes = is_first & (lanes < seeds.counts[:, None]) & (best >= seeds.lowest[:, None])
        return survivors(core.astype(core.where(passes, best, 0), np.uint8), _HITS_PER_SURVIVOR)

    def combine(self, problem: PrefilterProblem, outputs: Outputs) -> Candidates:
        hits = []
        for piece, output in outputs:
            (slab, seeds, ends, first), width = piece.where, piece.options["width"]
            cells, scores = listed(output)
            cells += first * width
            owners = np.searchsorted(ends, cells // width, "right")
            entries = seeds.firsts[owners] + cells - np.where(owners, ends[owners - 1], 0) * width
            hits.append(np.stack([seeds.rows[owners], slab.places[entries] + np.int64(slab.start), scores]))
        return _candidates(problem, hits)


def _padded(values: np.ndarray) -> np.ndarray:
    return np.pad(values, (0, bucket(len(values), 1024) - len(values)))


def _padded_index(slab: Slab) -> tuple[np.ndarray, np.ndarray]:
    return _padded(slab.text), _padded(slab.places)


def _grid_rows(seeds: Seeds, ends: np.ndarray, rows: slice, height: int, width: int) -> Seeds:
    """These of the rows that come of cutting each seed's places into runs. `ends` counts the runs."""
    first, last = np.searchsorted(ends, [rows.start, rows.stop - 1], "right")
    some = Seeds(*(column[first : last + 1] for column in seeds))
    runs = -(-some.counts // width)
    skipped, count = rows.start - ends[first] + runs[0], rows.stop - rows.start
    # A row's offset in its seed's places is its number less that of the seed's first row.
    bases = (np.cumsum(runs, dtype=np.int32) - runs) * width
    columns = np.stack([some.rows, some.firsts - bases, some.counts + bases, some.lowest])
    grid = np.zeros((4, height), np.int32)
    grid[:, :count] = np.repeat(columns, runs, axis=1)[:, skipped : skipped + count]
    offsets = np.arange(skipped, skipped + count, dtype=np.int32) * width
    grid[1, :count] += offsets
    grid[2, :count] -= offsets
    return Seeds(*grid)


@PREFILTER.register
class Native(Strategy[PrefilterProblem, Candidates]):
    """The same hits as "seeds"."""

    name = "native"
    uses_one_core = True
    hits_per_piece = 1 << 24

    def work(self, problem: PrefilterProblem, target: Target) -> Work:
        return native_start() + Work(host_steps=3 * _hit_count(problem))

    def split(self, problem: PrefilterProblem, budget: Budget) -> list[Piece]:
        pieces, seed = [], SEEDS[problem.scoring.alphabet]
        rule = _table(problem), classes(seed.groups), np.array(seed.shape)
        # An index that is there is read in place. Another, in smaller slabs, would only take more memory.
        for slab, seeds in _matches(problem, SLAB if is_indexed(problem.targets) else _slab_size(budget)):
            labels = np.cumsum(seeds.counts, dtype=np.int64) // self.hits_per_piece
            for some in np.split(np.stack(seeds, axis=1), np.flatnonzero(np.diff(labels)) + 1):
                inputs = [problem.queries.codes, some, slab.text, slab.places, *rule]
                pieces.append(Piece(inputs, {}, min(5 * len(slab.text), budget.nbytes), slab.start))
        return pieces

    @staticmethod
    def kernel(query: np.ndarray, seeds: np.ndarray, *others: np.ndarray) -> np.ndarray:
        from tpuapps.bio import native

        count = int(seeds[:, 2].sum()) // _HITS_PER_SURVIVOR + 64
        while True:
            found = np.empty((count, 3), np.int32)
            count = native.seed_hits(*map(_readonly, (query, seeds, *others)), found)
            if count <= len(found):
                return found[:count].copy()

    def combine(self, problem: PrefilterProblem, outputs: Outputs) -> Candidates:
        return _candidates(problem, [(found + np.array([0, piece.where, 0])).T for piece, found in outputs])


def _readonly(values: np.ndarray) -> np.ndarray:
    """Numba would compile once for a mapped file's arrays, and again for writable ones."""
    values = np.asarray(values).view()
    values.flags.writeable = False
    return values
