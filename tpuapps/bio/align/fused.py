"""Scores by a fused kernel: how pairs are cut into its blocks of lanes and strips of rows."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.align.lanes import Pairs, filled, strip_counts
from tpuapps.bio.align.wavefront import gotoh
from tpuapps.bio.convolution import one_hot
from tpuapps.bio.sequences.alphabets import CODES, PAD, Spans
from tpuapps.core import Array
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Target, UnsupportedError, Work, bucket, spans
from tpuapps.runtime.fused import FusedStrategy, language_of, launch

_FEWEST_PAIRS = 64
_MOST_KINDS = 8  # of letters, whose scores then fill half a register
_CELLS_PER_LAUNCH = 1 << 40  # seconds of work, during which Ctrl-C waits
_BLOCKS_OF_A_FULL_GPU = 1024


class _Tiling(NamedTuple):
    """Rows are as many as the registers hold: two for each if all lanes share the query, and else three."""

    lanes: tuple[int, ...]
    shared_rows: int
    own_rows: int
    keeps_edge: bool  # on the chip

    @property
    def size(self) -> int:
        return int(np.prod(self.lanes))

    def rows(self, pairs: Pairs) -> int:
        return self.shared_rows if pairs.crossed else self.own_rows

    def strips(self, pairs: Pairs) -> np.ndarray:
        return strip_counts(pairs.queries.lengths, self.rows(pairs))


_TILINGS = {"mosaic": _Tiling((8, 128), 24, 16, True), "triton": _Tiling((128,), 64, 52, False)}


def _width(columns: int) -> int:
    """With room for the column that the kernel reads ahead."""
    return bucket(columns + 1, 128)


def _scores(pairs: Pairs) -> np.ndarray:
    """With the cost of opening a gap added back. In global mode, a row of padding must not pair letters."""
    table = pairs.scoring.table + pairs.scoring.gap_open
    table[PAD] *= pairs.mode != "global"
    return table


def _tpu_table(pairs: Pairs) -> np.ndarray:
    """Two registers of bytes, or one of words if the letters are of few kinds, as DNA's are.

    That one has each letter's kind, then where its row of scores starts, and then those rows.
    """
    table = _scores(pairs)
    _, letters, kinds = np.unique(np.hstack([table, table.T]), return_index=True, return_inverse=True, axis=0)
    if len(letters) > _MOST_KINDS:
        return table.astype(np.int8).view("<i4").reshape(2, -1)
    words = np.r_[kinds, 2 * CODES + kinds * len(letters), table[np.ix_(letters, letters)].ravel()]
    return filled(words, 4 * CODES)[None]


def _blocks(pairs: Pairs, tiling: _Tiling, fit: np.ndarray) -> list[np.ndarray]:
    """The targets of each block of lanes, the longest first. Pairs with like queries come together."""
    heights = np.zeros(len(pairs.targets)) if pairs.crossed else np.ceil(2 * np.log2(tiling.strips(pairs)))
    order = np.lexsort((-pairs.targets.lengths, -heights))
    order = order[fit[order]]
    return [order[span] for span in spans(len(order), tiling.size)]


def _fit(pairs: Pairs, tiling: _Tiling, target: Target) -> np.ndarray:
    """Which targets the chip can hold: an edge, and two buffers each for the letters and the query."""
    lengths = pairs.targets.lengths
    if not tiling.keeps_edge:
        return np.ones(len(lengths), bool)
    strip_bytes = 2 * 4 * tiling.rows(pairs) * (tiling.lanes[-1] if pairs.crossed else tiling.size)
    strips, room = tiling.strips(pairs), target.on_chip_bytes - (1 << 20)
    is_short = pairs.crossed | (2 * strips * strip_bytes < room)
    room -= bucket(strips[is_short].max(initial=1), 4) * strip_bytes
    distinct = np.unique(lengths).tolist()
    count = bisect_right(distinct, room, key=lambda length: (4 + 2) * tiling.size * _width(length))
    return (lengths <= [-1, *distinct][count]) & (pairs.crossed or is_short)


def _without(pairs: Pairs, fit: np.ndarray) -> Pairs:
    """What is left for the plain program."""
    left = np.flatnonzero(~fit)
    return (
        replace(pairs, targets=pairs.targets[left], residents=None) if pairs.crossed else pairs.chosen(left)
    )


def _operation() -> Operation[Pairs, np.ndarray]:
    from tpuapps.bio.align.pair_scores import SCORES  # which registers this module's strategy

    return SCORES


class FusedScores(FusedStrategy[Pairs, np.ndarray]):
    plain = "wavefront"

    def variant(self, pairs: Pairs) -> str:
        return (
            f"{pairs.mode}, {'crossed' if pairs.crossed else f'pairwise, {len(_tpu_table(pairs))} registers'}"
        )

    def sample(self, pairs: Pairs, target: Target) -> Pairs:
        tiling, random = _TILINGS[language_of(target)], np.random.default_rng(0)
        count, longest = 2 * tiling.size + 37, 2 * tiling.rows(pairs) + 5
        letters = np.flatnonzero(pairs.scoring.table.any(axis=1))
        codes = random.choice(letters if len(letters) else [PAD], 256).astype(np.uint8)
        # Overlapping stretches of one sequence, so that alignments are long and cross the strips.
        targets = Spans(np.delete(codes, np.s_[::13]), *random.integers(0, (20, 100), (count, 2)).T)
        queries = Spans(codes, *random.integers(0, (20, longest), (7 if pairs.crossed else count, 2)).T)
        return replace(pairs, queries=queries, targets=targets, residents=None)

    def work(self, pairs: Pairs, target: Target) -> Work:
        tiling, scoring, lengths = _TILINGS[language_of(target)], pairs.scoring, pairs.targets.lengths
        if 0 in pairs.shape:
            return Work()
        if scoring.gap_extend > scoring.gap_open or np.abs(_scores(pairs)).max() > 127:
            raise UnsupportedError("it needs scores and gap_open up to 127, and gap_extend no larger")
        reach = pairs.queries.lengths.max() + lengths.max() + 2 * tiling.rows(pairs)
        if reach * max(int(scoring.table.max()), scoring.gap_extend) + 3 * 127 >= 1 << 31:
            raise UnsupportedError("scores could pass 32 bits")
        if not (fit := _fit(pairs, tiling, target)).any():
            raise UnsupportedError("the sequences do not fit on the chip")
        strips = tiling.strips(pairs)
        steps = [
            float(lengths[block].max()) * (strips.sum() if pairs.crossed else strips[block].max())
            for block in _blocks(pairs, tiling, fit)
        ]
        # A GPU is only full with some 40,000 lanes at work, and a TPU takes its blocks in turn.
        longest = 0 if tiling.keeps_edge else 256.0 * lengths.max() * strips.max()
        work = Work(elementwise=24 * max(sum(steps), longest) * tiling.rows(pairs) * tiling.size)
        plain = _operation().strategies[self.plain]
        return work if fit.all() else work + plain.work(_without(pairs, fit), target)

    def is_worthwhile(self, pairs: Pairs) -> bool:
        return len(pairs.targets) >= _FEWEST_PAIRS

    def split(self, pairs: Pairs, budget: Budget) -> list[Piece]:
        if 0 in pairs.shape:
            return []
        tiling = _TILINGS[language_of(budget.target)]
        strips, alike = tiling.strips(pairs), dict[tuple[int, int], list[np.ndarray]]()
        for block in _blocks(pairs, tiling, _fit(pairs, tiling, budget.target)):
            height = 0 if pairs.crossed else bucket(strips[block].max(), 4)
            alike.setdefault((_width(pairs.targets.lengths[block].max()), height), []).append(block)
        budget = budget.by_memory_alone()
        return [piece for blocks in alike.values() for piece in self._pieces(pairs, tiling, blocks, budget)]

    def _pieces(
        self, pairs: Pairs, tiling: _Tiling, blocks: list[np.ndarray], budget: Budget
    ) -> Iterator[Piece]:
        """For blocks of one padded size."""
        strips, rows, width = (
            tiling.strips(pairs),
            tiling.rows(pairs),
            _width(pairs.targets.lengths[blocks[0]].max()),
        )
        height = bucket(strips.max() if pairs.crossed else strips[blocks[0]].max(), 4)
        pair_bytes = tiling.size * (4 + (0 if tiling.keeps_edge else 2 * width))
        query_bytes = 4 * (height * rows * 2 * tiling.lanes[-1] + tiling.size) if pairs.crossed else 0
        block_bytes = tiling.size * (width + 8 + (0 if pairs.crossed else 5 * height * rows))
        cells = tiling.size * width * rows * (strips.mean() if pairs.crossed else height)
        timely = max(int(_CELLS_PER_LAUNCH / cells), 1 if tiling.keeps_edge else _BLOCKS_OF_A_FULL_GPU)
        most = budget.batch(
            len(blocks), 2 * (block_bytes + pair_bytes), fixed_bytes=2 * query_bytes, at_most=timely
        )
        most = min(most, bucket(len(blocks), 1))
        count = len(strips) if pairs.crossed else 1
        each = query_bytes + most * pair_bytes
        fitting = budget.batch(count, each, fixed_bytes=most * block_bytes, at_most=min(timely // most, 256))
        count = min(fitting, bucket(count, 1))
        options = {"mode": pairs.mode, "crossed": pairs.crossed}
        for span in spans(len(blocks), most):
            columns = np.concatenate(blocks[span])
            targets: Callable[[], object] = partial(_targets, pairs.targets[columns], tiling, most, width)
            if pairs.residents is not None:
                targets = pairs.residents.keep(("fused", columns.tobytes(), tiling, most, width), targets)
            for chosen in (
                [np.arange(len(strips))[run] for run in spans(len(strips), count)]
                if pairs.crossed
                else [columns]
            ):
                queries = partial(_queries, pairs, chosen, tiling, count if pairs.crossed else most, height)
                yield Piece([queries, targets], options, most * block_bytes + count * each, (chosen, columns))

    @staticmethod
    def kernel(queries: tuple[Array, ...], targets: tuple[Array, ...], *, mode: str, crossed: bool) -> Array:
        costs, strips, table, letters, lengths = queries
        if crossed:  # The profile is a product, since a TPU gathers slowly.
            letters = core.dot(
                one_hot(letters, CODES, np.float32), core.astype(table, np.float32), dtype=np.float32
            )
        operands = costs, strips, targets[0], table, core.astype(letters, np.int32), lengths, *targets[1:]
        return launch("alignment", *operands, cell=gotoh, mode=mode, crossed=crossed)

    def combine(self, pairs: Pairs, outputs: Outputs) -> np.ndarray:
        scores, is_done = np.zeros(pairs.shape, np.int64), np.zeros(len(pairs.targets), bool)
        for piece, output in outputs:
            queries, targets = piece.where
            is_done[targets] = True
            found = np.moveaxis(np.asarray(output), 1, 0).reshape(output.shape[1], -1)[:, : len(targets)]
            if pairs.crossed:
                scores[np.ix_(queries, targets)] = found[: len(queries)]
            else:
                scores[targets] = found[0]
        if scores.size and not is_done.all():
            scores[..., ~is_done] = _operation().run(_without(pairs, is_done), self.plain)
        return scores


def _targets(targets: Spans, tiling: _Tiling, blocks: int, width: int) -> tuple[np.ndarray, ...]:
    """Each block's columns, its letters, and its lanes' lengths."""
    words = targets.padded(width, blocks * tiling.size).view("<i4").reshape(blocks, *tiling.lanes, -1)
    lengths = filled(targets.lengths, blocks * tiling.size).reshape(blocks, -1)
    return (
        lengths.max(axis=1),
        np.ascontiguousarray(np.moveaxis(words, -1, 1)),
        lengths.reshape(blocks, *tiling.lanes),
    )


def _queries(
    pairs: Pairs, chosen: np.ndarray, tiling: _Tiling, count: int, height: int
) -> tuple[np.ndarray, ...]:
    """The costs, how many strips each query or block has, the table, the letters and their lengths."""
    queries, rows, lanes = pairs.queries[chosen], tiling.rows(pairs), 1 if pairs.crossed else tiling.size
    lengths = filled(queries.lengths, count * lanes).reshape(count, lanes)
    strips = filled(tiling.strips(pairs)[chosen], count * lanes).reshape(count, lanes).max(axis=1)
    # Each query ends where its last strip does.
    places = np.arange(height * rows, dtype=np.int32) - (strips[:, None] * rows - lengths).reshape(-1, 1)
    letters = np.take_along_axis(
        queries.padded(height * rows, count * lanes), places % (height * rows), axis=1
    )
    table = _scores(pairs)
    if pairs.crossed:
        letters = letters.reshape(count, height, rows)
        table = np.pad(table, [(0, 0), (0, tiling.lanes[-1] - CODES if tiling.keeps_edge else 0)]).astype(
            np.int32
        )
        lengths = np.repeat(lengths, tiling.size, axis=1)
    else:
        letters = np.ascontiguousarray(
            np.moveaxis(letters.reshape(count, *tiling.lanes, height, rows), (-2, -1), (1, 2))
        )
        table = _tpu_table(pairs) if tiling.keeps_edge else table.astype(np.int32).ravel()
    costs = np.array([pairs.scoring.gap_open, pairs.scoring.gap_extend], np.int32)
    return costs, strips, table, letters, lengths.reshape(count, *tiling.lanes)
