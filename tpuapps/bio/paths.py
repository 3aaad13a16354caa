"""The operation that finds best alignments, and turns their moves into coordinates and CIGAR strings."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.constants import DELETE, INSERT, PAIR, STOP
from tpuapps.bio.lanes import Pairs
from tpuapps.bio.pair_scores import (
    WavefrontStrategy,
    check_native_scoring,
    example_pairs,
    native_start_seconds,
    read_only,
    runs,
)
from tpuapps.bio.scoring import identity_table
from tpuapps.bio.wavefront import path_kernel
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target

COUNTS = (
    "score",
    "query_start",
    "query_end",
    "target_start",
    "target_end",
    "length",
    "matches",
    "mismatches",
    "gaps",
)
_MATCH = STOP  # once moves are compacted, this number is free to mean a pair of equal letters
_SYMBOLS = np.array(["=", "X", "D", "I"], object)
_MOST_NATIVE_BYTES = 1 << 28

_example = partial(example_pairs, crossed=False)
ALIGN: Operation[Pairs, pd.DataFrame] = Operation("bio.align", example=_example)
SEARCH_ALIGN: Operation[Pairs, pd.DataFrame] = Operation("bio.search.align", example=_example)


def describe(
    pairs: Pairs, scores: Any, query_ends: Any, target_ends: Any, moves: list[np.ndarray]
) -> dict[str, Any]:
    """The columns of `COUNTS` and "cigar", from each pair's end and moves. `STOP` there is filler."""
    paths, starts = [], []
    for path, row, column in zip(moves, query_ends.tolist(), target_ends.tolist(), strict=True):
        path = path[path != STOP]
        row -= np.count_nonzero(path != DELETE)
        column -= np.count_nonzero(path != INSERT)
        # The walk ends at the first row or column. Where end gaps cost, they belong to the alignment.
        if row and pairs.mode in ("global", "infix"):
            path, row = np.concatenate([np.full(row, INSERT, np.uint8), path]), 0
        if column and pairs.mode == "global":
            path, column = np.concatenate([np.full(column, DELETE, np.uint8), path]), 0
        paths.append(path)
        starts.append((row, column))
    query_starts, target_starts = np.array(starts, np.int64).T
    lengths = np.array([len(path) for path in paths])
    firsts, owners = np.cumsum(lengths) - lengths, np.repeat(np.arange(len(paths)), lengths)
    steps = np.concatenate(paths)

    paired = np.flatnonzero(steps == PAIR)
    letters = []
    for chosen, offsets, idle in (
        (pairs.queries, query_starts, DELETE),
        (pairs.targets, target_starts, INSERT),
    ):
        consumed = np.concatenate([[0], np.cumsum(steps != idle)])
        letters.append(
            chosen.codes[(chosen.starts + offsets - consumed[firsts])[owners[paired]] + consumed[paired]]
        )
    same = identity_table(pairs.scoring.alphabet, 1, 0)[letters[0], letters[1]] == 1
    steps[paired[same]] = _MATCH

    breaks = np.flatnonzero(np.diff(owners * 4 + steps, prepend=-1))
    tokens = np.diff(breaks, append=len(steps)).astype(str).astype(object) + _SYMBOLS[steps[breaks]]
    cigars = ["".join(part) for part in np.split(tokens, np.searchsorted(breaks, firsts[1:]))]
    kinds = owners[steps == _MATCH], owners[steps == PAIR], owners[breaks[steps[breaks] >= DELETE]]
    tallies = (np.bincount(kind, minlength=len(paths)) for kind in kinds)
    values = scores, query_starts, query_ends, target_starts, target_ends, lengths, *tallies
    return dict(zip(COUNTS, values, strict=True)) | {"cigar": cigars}


def _table(pairs: Pairs, found: Iterable[tuple[np.ndarray, Any]]) -> pd.DataFrame:
    columns = {name: np.zeros(len(pairs.queries), np.int64) for name in COUNTS}
    columns["cigar"] = np.full(len(pairs.queries), "", object)
    for rows, parts in found:
        for name, values in describe(pairs.chosen(rows), *parts).items():
            columns[name][rows] = values
    return pd.DataFrame(columns)


@ALIGN.register
@SEARCH_ALIGN.register
class Wavefront(WavefrontStrategy):
    name = "wavefront"
    kernel = staticmethod(path_kernel)
    with_paths = True

    def combine(self, pairs: Pairs, outputs: Outputs) -> pd.DataFrame:
        def unpacked(rows: np.ndarray, best: Any, moves: Any) -> tuple[np.ndarray, Any]:
            ends = [np.asarray(part)[: len(rows)] for part in best]
            return rows, (*ends, list(np.ascontiguousarray(np.asarray(moves).T[: len(rows)])))

        return _table(pairs, (unpacked(piece.where.queries, *output) for piece, output in outputs))


@ALIGN.register
@SEARCH_ALIGN.register
class Gather(Wavefront):
    name = "gather"


@SEARCH_ALIGN.register
class Native(Strategy[Pairs, pd.DataFrame]):
    """One pair at a time, with a byte for every cell."""

    name = "native"
    uses_one_core = True

    def cost(self, pairs: Pairs, target: Target) -> float:
        check_native_scoring(pairs)
        # The wavefront's checkpoints need far less memory, which is worth more than speed for the largest
        # pairs.
        is_large = self._nbytes(pairs) > _MOST_NATIVE_BYTES
        return native_start_seconds() + pairs.cells / (2e7 if is_large else 5e8)

    def _nbytes(self, pairs: Pairs) -> int:
        return int(((pairs.queries.lengths + 160) * pairs.targets.lengths).max(initial=0))

    def split(self, pairs: Pairs, budget: Budget) -> list[Piece]:
        budget.require(nbytes := self._nbytes(pairs))
        blocks = runs(np.arange(len(pairs.queries)), pairs.queries.lengths * pairs.targets.lengths * 20, 1024)
        return [Piece([partial(pairs.chosen, rows)], {}, nbytes, rows) for rows in blocks if len(rows)]

    @staticmethod
    def kernel(pairs: Pairs) -> Any:
        from tpuapps.bio import _native

        queries, targets, scoring = pairs.queries, pairs.targets, pairs.scoring
        costs = scoring.table, scoring.gap_open, scoring.gap_extend
        found = [
            _native.local_path(read_only(queries.letters(index)), read_only(targets.letters(index)), *costs)
            for index in range(len(queries))
        ]
        *ends, moves = zip(*found, strict=True)
        return *map(np.array, ends), list(moves)

    def combine(self, pairs: Pairs, outputs: Outputs) -> pd.DataFrame:
        return _table(pairs, ((piece.where, output) for piece, output in outputs))
