"""The prefilter by windows: ungapped windows of each query against every position of the targets.

Both strategies compute the same scores. A block of positions passes when its best window is unlikely by
chance.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.align.substitution import put_rows, take_rows
from tpuapps.bio.constants import BLOCK, HIGHEST_WINDOW_ENTRY, LOWEST_WINDOW_ENTRY, STRIDE, WINDOW
from tpuapps.bio.convolution import one_hot, slide
from tpuapps.bio.scoring.statistics import background
from tpuapps.bio.search.compaction import FETCHED, Survivors, listed, survivors
from tpuapps.bio.search.regions import PREFILTER, Anchors, Candidates, PrefilterProblem
from tpuapps.bio.search.text import Text
from tpuapps.bio.sequences.alphabets import CODES, LETTERS, Spans, repeated, translate
from tpuapps.core import Array
from tpuapps.runtime import (
    Budget,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Work,
    current_target,
    spans,
)

# A window passes if its chance is below _CHANCE * (cells / _CELLS) ** -_STRICTNESS. Larger pairs have more
# windows, so they are held to more. Chosen on protein searches, to keep 99% of the hits at E <= 1e-10.
_CHANCE, _CELLS, _STRICTNESS = 4e-6, 1e5, 0.63
_HIGHEST = 127
_CLASSES = 64  # of the targets' sizes, up to 3 billion letters
# Between proteins, one cell in 100 to 300 passes.
_CELLS_PER_SURVIVOR = 64


class Rows(NamedTuple):
    """Parts of queries. `passing[c, r]` is the score that row `r` needs against targets of size class `c`."""

    letters: Any
    lengths: Any
    passing: Any


class TargetBlocks(NamedTuple):
    """Blocks of the targets, and the size class of each block's target."""

    letters: Any
    classes: Any


def _window_table(problem: PrefilterProblem) -> np.ndarray:
    return np.clip(problem.scoring.table, LOWEST_WINDOW_ENTRY, HIGHEST_WINDOW_ENTRY).astype(np.int8)


def _size_class(lengths: np.ndarray) -> np.ndarray:
    """Lengths in half powers of two, so that the class of a pair is a sum."""
    return np.rint(2 * np.log2(np.maximum(lengths, 1))).astype(np.uint8)


def _thresholds(problem: PrefilterProblem) -> np.ndarray:
    """The passing score for each size class, from the exact distribution of a random window's score."""
    codes, shares = background(problem.scoring.alphabet)
    entries = _window_table(problem)[np.ix_(codes, codes)] - LOWEST_WINDOW_ENTRY
    one_pair = np.bincount(entries.ravel(), np.outer(shares, shares).ravel())
    chances = np.ones(1)
    for _ in range(WINDOW):
        chances = np.convolve(chances, one_pair)
    tail = np.cumsum(chances[::-1])[::-1]
    wanted = _CHANCE * (2 ** (np.arange(256) / 2) / _CELLS) ** -_STRICTNESS
    return np.clip(np.searchsorted(-tail, -wanted) + WINDOW * LOWEST_WINDOW_ENTRY, 1, _HIGHEST).astype(
        np.int8
    )


def _passing(problem: PrefilterProblem, thresholds: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """The passing score of each of these queries, against each size class of target."""
    classes = np.arange(_CLASSES)[:, None] + _size_class(problem.queries.lengths[queries])
    return np.minimum(thresholds[classes], np.clip(problem.enough[queries], 1, _HIGHEST).astype(np.int8))


def _classes(text: Text, blocks: slice, size: int) -> np.ndarray:
    lengths = text.spans.lengths[text.owners(blocks)]
    return np.pad(np.minimum(_size_class(lengths), _CLASSES - 1), (0, size - len(lengths)))


class WindowStrategy(Strategy[PrefilterProblem, Candidates]):
    """Queries are cut into rows of `windows` windows. A kernel lists the pairs of row and block that pass."""

    windows = 32
    most_blocks: int
    most_rows = 256
    scores: Callable[[Array, Array, Array, Array], Array]
    """`scores(letters, lengths, text, table)`: the best score for each row and block, or 0 for padding."""

    @abstractmethod
    def nbytes(self, rows: int, blocks: int) -> int: ...

    def operands(self, problem: PrefilterProblem) -> tuple[np.ndarray, np.ndarray]:
        """The table of query codes against text symbols, and each code's symbol."""
        return _window_table(problem), np.arange(CODES, dtype=np.uint8)

    def cells(self, problem: PrefilterProblem) -> float:
        return float((problem.queries.lengths + STRIDE).sum()) * float(
            (problem.targets.letters.lengths + 48).sum()
        )

    def _rows(self, queries: Spans) -> tuple[Spans, np.ndarray, np.ndarray]:
        """The rows, with each one's query and its offset there."""
        step = self.windows * STRIDE
        counts = np.maximum(-(-(queries.lengths - STRIDE) // step), 1)
        owners, ranks = repeated(counts)
        offsets = ranks * step
        ends = np.minimum(offsets + step + STRIDE, queries.lengths[owners])
        return queries[owners].narrowed(offsets, ends), owners, offsets

    def _piece_bytes(self, rows: int, blocks: int) -> int:
        """The scores' needs, and those of picking the survivors."""
        return self.nbytes(rows, blocks) + rows * (_CLASSES + 8 * blocks)

    def split(self, problem: PrefilterProblem, budget: Budget) -> list[Piece]:
        text, (rows, owners, _) = Text(problem.targets.masked), self._rows(problem.queries)
        if not len(rows) or not text.blocks:
            return []
        height = min(budget.bucket(len(rows)), self.most_rows)
        width = min(budget.bucket(text.blocks, 64), self.most_blocks)
        while self._piece_bytes(height, width) > budget.nbytes and max(height, width) > 1:
            height, width = (height, width // 2) if width > height else (height // 2, width)
        budget.require(nbytes := self._piece_bytes(height, width))
        (table, symbols), thresholds = self.operands(problem), _thresholds(problem)

        def pack(chosen: slice) -> Rows:
            padding = 0, height - (chosen.stop - chosen.start)
            return Rows(
                rows[chosen].padded((self.windows + 1) * STRIDE, height),
                np.pad(rows.lengths[chosen], padding).astype(np.int32),
                np.pad(_passing(problem, thresholds, owners[chosen]), [(0, 0), padding], constant_values=1),
            )

        def load_blocks(blocks: slice) -> TargetBlocks:
            letters = text.letters(blocks.start, width + 1)  # one more for the last windows to reach into
            return TargetBlocks(translate(letters, symbols), _classes(text, blocks, width))

        name = problem.targets.reading, width, symbols.tobytes()
        texts = [
            (blocks, problem.targets.residents.keep((*name, blocks.start), partial(load_blocks, blocks)))
            for blocks in spans(text.blocks, width)
        ]
        queries: list[tuple[slice, Any]] = [(some, partial(pack, some)) for some in spans(len(rows), height)]
        if len(texts) > 1:
            kept = Residents()
            queries = [(chosen, kept.keep(chosen.start, load)) for chosen, load in queries]
        return [
            Piece([some, part, table], {}, nbytes, (chosen, blocks, width), self.windows, fetched=FETCHED)
            for blocks, part in texts
            for chosen, some in queries
        ]

    @classmethod
    def kernel(cls, rows: Rows, text: TargetBlocks, table: Array) -> Survivors:  # type: ignore[override]
        scores = cls.scores(rows.letters, rows.lengths, text.letters, table)
        passes = scores >= core.transpose(core.gather(rows.passing, text.classes))
        return survivors(core.where(passes, scores, 0), _CELLS_PER_SURVIVOR)

    def combine(self, problem: PrefilterProblem, outputs: Outputs) -> Candidates:
        text, (rows, owners, offsets) = Text(problem.targets.letters), self._rows(problem.queries)
        parts = []
        for piece, output in outputs:
            (chosen, blocks, width), (places, _) = piece.where, listed(output)
            row = chosen.start + places // width
            targets, columns = text.locate((blocks.start + places % width) * BLOCK)
            half = np.maximum(rows.lengths[row], WINDOW) // 2
            parts.append(Anchors(owners[row], targets, offsets[row] + half, columns + BLOCK, half + BLOCK))
        found = Anchors.joined(parts)
        order = np.lexsort((found.columns - found.rows, found.targets, found.queries))
        return problem.candidates(found.chosen(order))


def _window_counts(lengths: Array) -> Array:
    return core.where(lengths > 0, core.maximum((lengths - 1) // STRIDE, 1), 0)


@PREFILTER.register
class Convolution(WindowStrategy):
    """Each window's profile is a filter, and the one-hot text the signal."""

    name = "conv"
    windows = 8
    most_blocks = 1024

    def work(self, problem: PrefilterProblem, target: Target) -> Work:
        products = self.cells(problem) * WINDOW / STRIDE * self.operands(problem)[0].shape[1]
        return Work(
            products=2 * products,
            dtype=target.narrow_float,
            convolved=products,
            bytes_moved=self.cells(problem),
            launches=self.cells(problem)
            / (self.most_rows * self.windows * STRIDE * self.most_blocks * BLOCK),
        )

    def nbytes(self, rows: int, blocks: int) -> int:
        return (blocks + 1) * BLOCK * (
            512 + 4 * rows * self.windows
        ) + rows * self.windows * WINDOW * CODES * 8

    def operands(self, problem: PrefilterProblem) -> tuple[np.ndarray, np.ndarray]:
        """Letters that score alike share a channel, and those that score nothing have none."""
        columns, symbols = np.unique(_window_table(problem)[:, : len(LETTERS)], axis=1, return_inverse=True)
        is_used = columns.any(axis=0)
        channels = np.where(is_used, np.cumsum(is_used) - 1, CODES).astype(np.uint8)
        return np.ascontiguousarray(columns[:, is_used]), channels[symbols.ravel()]

    @staticmethod
    def scores(letters: Array, lengths: Array, text: Array, table: Array) -> Array:
        exact = current_target().narrow_float
        halves = core.reshape(letters, (len(letters), -1, STRIDE))
        windows = core.concat([halves[:, :-1], halves[:, 1:]], axis=2)
        count = windows.shape[1]
        windows = core.where((core.iota(count) < _window_counts(lengths)[:, None])[..., None], windows, 0)
        hot = one_hot(core.reshape(core.transpose(windows), (WINDOW, -1)), CODES, exact)
        profiles = core.astype(core.dot(hot, core.astype(table, exact), dtype=np.float32), exact)
        scores = slide(text[:-1], core.swapaxes(profiles, 1, 2))
        best = core.max(scores, axis=1, has_nan=False)
        best = core.max(core.reshape(best, (len(best), count, -1)), axis=1, has_nan=False)
        return core.transpose(core.astype(core.clip(best, 0, _HIGHEST), np.int8))


@PREFILTER.register
class Gather(WindowStrategy):
    """Scores every letter against the text once, and adds up shifted rows of that profile."""

    name = "gather"
    uses_one_core = True
    most_blocks = 512

    def work(self, problem: PrefilterProblem, target: Target) -> Work:
        pieces = 1 + problem.targets.letters.total // (self.most_blocks * BLOCK)
        # Each piece gathers and converts the profile of its text.
        piece = Work(launches=1, loop_trips=self.loop_steps(problem))
        return pieces * piece + Work(
            shifted=1.5 * self.cells(problem), gathered=2 * CODES * problem.targets.letters.total
        )

    def loop_steps(self, problem: PrefilterProblem) -> float:
        return float(problem.queries.lengths.sum()) / STRIDE

    def nbytes(self, rows: int, blocks: int) -> int:
        return (blocks + 1) * (BLOCK * (2 * CODES + 16) + rows) + rows * (self.windows + 1) * STRIDE * 5

    @staticmethod
    def scores(letters: Array, lengths: Array, text: Array, table: Array) -> Array:
        size = len(text) - BLOCK
        profile = core.reshape(core.gather(table - LOWEST_WINDOW_ENTRY, text, axis=1), -1)
        profile = core.astype(profile, np.uint8)
        starts = core.astype(letters, np.int32) * len(text) + core.iota(letters.shape[1]) % STRIDE

        def half(row_starts: Array, index: Any) -> Array:
            # Entries were shifted to 0..15, so sixteen of them fit a byte.
            chosen = take_rows(row_starts, index * STRIDE, STRIDE)
            parts = [take_rows(profile, chosen[offset], size + STRIDE) for offset in range(STRIDE)]
            return sum(parts[1:], parts[0])

        def next_row(row: Array, result: Array) -> Array:
            row_starts = take_rows(starts, row)[0]

            def next_window(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                previous, best = state
                current = half(row_starts, index + 1)
                both = core.astype(previous[:size], np.int16) + core.astype(current[STRIDE:], np.int16)
                return current, core.maximum(best, both)

            count = _window_counts(take_rows(lengths, row)[0])
            _, best = core.fori_loop(0, count, next_window, (half(row_starts, 0), core.zeros(size, np.int16)))
            best = core.max(core.reshape(best, (-1, BLOCK)), axis=1) + WINDOW * LOWEST_WINDOW_ENTRY
            return put_rows(result, row, core.astype(core.clip(best, 0, _HIGHEST), np.int8)[None])

        return core.fori_loop(0, len(letters), next_row, core.zeros((len(letters), size // BLOCK), np.int8))
