"""The operation that scores pairs of sequences, and its strategies."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tpuapps.bio.align.fused import FusedScores
from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.turns import InTurns
from tpuapps.bio.align.wavefront import score_kernel
from tpuapps.bio.scoring.scheme import resolve_scoring
from tpuapps.bio.sequences.alphabets import Spans
from tpuapps.bio.sequences.database import encode
from tpuapps.runtime import (
    Budget,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    Work,
    spans,
)
from tpuapps.runtime.strategy import native_start

_NATIVE_CELLS_PER_PIECE = 1e9
_NATIVE_PAIRS_PER_PIECE = 1 << 16


def example_pairs(*, crossed: bool) -> Pairs:
    queries, targets = encode(["MKVLAW", "HEAGAWGHEE"], "example"), encode(["MKLAW", "PAWHEAE"], "example")
    return Pairs(
        queries.spans, targets.spans, resolve_scoring("example", [queries, targets]), crossed=crossed
    )


SCORES: Operation[Pairs, np.ndarray] = Operation("bio.scores", example=partial(example_pairs, crossed=True))


@SCORES.register
class Wavefront(InTurns):
    name = "wavefront"
    kernel = staticmethod(score_kernel)

    def empty(self, pairs: Pairs) -> np.ndarray:
        return np.zeros(pairs.shape, np.int64)

    def fill(self, pairs: Pairs, result: np.ndarray, sweep: Piece, output: Any) -> None:
        queries, targets, last_strips = sweep.where
        result[np.ix_(queries, targets) if pairs.crossed else queries] = np.asarray(output)[
            last_strips if pairs.crossed else last_strips[0], : len(targets)
        ]


@SCORES.register
class Gather(Wavefront):
    name = "gather"


SCORES.register(FusedScores)


def check_native_scoring(pairs: Pairs) -> None:
    scoring = pairs.scoring
    if pairs.mode != "local":
        raise UnsupportedError("it does only local alignment")
    if pairs.narrow_table.dtype != np.int8 or not scoring.gap_extend <= scoring.gap_open <= 127:
        raise UnsupportedError("it needs costs up to 127, and gap_extend no larger than gap_open")
    if min(pairs.queries.lengths.max(initial=0), pairs.targets.lengths.max(initial=0)) >= 1 << 24:
        raise UnsupportedError("scores could pass 32 bits")


@SCORES.register
class Native(Strategy[Pairs, np.ndarray]):
    """One query against a register of targets, in 8 bits, then 16 and 32 for the pairs that overflow."""

    name = "native"
    uses_one_core = True

    def work(self, pairs: Pairs, target: Target) -> Work:
        check_native_scoring(pairs)
        partners = len(pairs.targets) if pairs.crossed else len(pairs.queries) / pairs.distinct_queries
        # One step takes a cell of each pair in a register.
        steps = pairs.cells / np.clip(partners, 1, 32)
        # A huge pair has its register and its core to itself, overflows twice, and cannot be interrupted.
        rows, columns = pairs.queries.lengths.astype(float), pairs.targets.lengths
        largest = (
            rows.max(initial=0) * columns.max(initial=0) if pairs.crossed else (rows * columns).max(initial=0)
        )
        return native_start() + Work(host_steps=steps + 8 * largest * (largest > _NATIVE_CELLS_PER_PIECE / 2))

    def split(self, pairs: Pairs, budget: Budget) -> list[Piece]:
        if 0 in pairs.shape:
            return []
        queries, targets = pairs.queries.lengths, pairs.targets.lengths
        fixed = 4096 + 64 * int(queries.max()) + 32 * int(targets.max())
        most = budget.batch(int(np.prod(pairs.shape)), 96, fixed_bytes=fixed, at_most=_NATIVE_PAIRS_PER_PIECE)
        if pairs.crossed:
            order = np.argsort(-targets, kind="stable")
            blocks = [
                (rows[:, None], columns)
                for columns in (order[span] for span in spans(len(order), most))
                for rows in runs(
                    np.arange(len(queries)), queries * targets[columns].sum(), most // len(columns)
                )
            ]
        else:
            order = np.lexsort((-targets, pairs.queries.starts))
            blocks = [(rows, rows) for rows in runs(order, (queries * targets)[order] * 8, most)]
        return [
            Piece([partial(_chosen, pairs, *block)], {"bytes_first": pairs.crossed}, fixed + 96 * most, block)
            for block in blocks
        ]

    @staticmethod
    def kernel(pairs: Pairs, *, bytes_first: bool) -> np.ndarray:
        from tpuapps.bio import native

        queries, targets, scoring = pairs.queries, pairs.targets, pairs.scoring
        scores = np.zeros(len(queries), np.int64)
        left = np.arange(len(queries))
        for dtype in ("int8", "int16", "int32")[0 if bytes_first else 1 :]:
            scores[left] = native.local_scores(
                *as_arrays(queries[left]),
                *as_arrays(targets[left]),
                pairs.narrow_table.ravel(),
                scoring.gap_open,
                scoring.gap_extend,
                native.workspace(queries.lengths[left].max(), np.dtype(dtype)),
            )
            left = left[scores[left] == np.iinfo(dtype).max]
            if not len(left):
                break
        return scores

    def combine(self, pairs: Pairs, outputs: Outputs) -> np.ndarray:
        scores = np.zeros(pairs.shape, np.int64)
        for piece, output in outputs:
            rows, columns = piece.where
            scores[(rows, columns) if pairs.crossed else rows] = output.reshape(
                np.broadcast(rows, columns).shape
            )
        return scores


def runs(items: np.ndarray, cells: np.ndarray, most: int) -> list[np.ndarray]:
    """Cut `items` into runs of at most `most`, each of about a native piece's worth of cells."""
    labels = np.cumsum(cells) // _NATIVE_CELLS_PER_PIECE + np.arange(len(items)) // most
    return np.split(items, np.flatnonzero(np.diff(labels)) + 1)


def _chosen(pairs: Pairs, rows: np.ndarray, columns: np.ndarray) -> Pairs:
    return pairs.chosen(*(index.ravel() for index in np.broadcast_arrays(rows, columns)))


def as_arrays(chosen: Spans) -> tuple[np.ndarray, np.ndarray]:
    """Numba compiles once for writable arrays and again for the others, so it is given only one kind."""
    codes = chosen.codes.view()
    codes.flags.writeable = False
    return codes, np.stack([chosen.starts, chosen.lengths], axis=1)
