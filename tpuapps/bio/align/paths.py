"""The operation that finds best alignments, and turns their moves into coordinates and CIGAR strings."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import (
    as_arrays,
    check_native_scoring,
    example_pairs,
    runs,
)
from tpuapps.bio.align.turns import InTurns
from tpuapps.bio.align.wavefront import path_kernel
from tpuapps.bio.constants import DELETE, INSERT, PAIR, STOP
from tpuapps.bio.scoring.scheme import identity_table
from tpuapps.bio.sequences.alphabets import CODES
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, UnsupportedError, Work
from tpuapps.runtime.strategy import native_start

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
CLIP = 4
_SYMBOLS = np.frombuffer(b"=XDIS", np.uint8)
_MOST_NATIVE_CELLS = 1 << 27
_BYTES_PER_LETTER = 512  # describing a move takes 64 bytes, and several pieces are at work at once

_example = partial(example_pairs, crossed=False)
ALIGN: Operation[Pairs, pd.DataFrame] = Operation("bio.align", example=_example)
SEARCH_ALIGN: Operation[Pairs, pd.DataFrame] = Operation("bio.search.align", example=_example)


def describe(
    pairs: Pairs, ends: Iterable[np.ndarray], steps: np.ndarray, owners: np.ndarray
) -> dict[str, Any]:
    """The columns of `COUNTS` and "cigar", from the pairs' scores and ends, and all their moves."""
    scores, query_ends, target_ends = ends
    count = len(scores)

    def tally(chosen: np.ndarray) -> np.ndarray:
        return np.bincount(owners[chosen], minlength=count)

    lengths = np.diff(np.searchsorted(owners, np.arange(count + 1)))
    query_starts = query_ends - lengths + tally(steps == DELETE)
    target_starts = target_ends - lengths + tally(steps == INSERT)
    # The walk ends at the first row or column. Where end gaps cost, they belong to the alignment.
    if pairs.mode in ("global", "infix"):
        leading = query_starts + target_starts * (pairs.mode == "global")
        places = np.repeat(np.cumsum(lengths) - lengths, leading)
        steps = np.insert(steps, places, np.repeat(np.where(query_starts, INSERT, DELETE), leading))
        lengths = lengths + leading
        owners = np.repeat(np.arange(count), lengths)
        query_starts, target_starts = np.zeros_like(leading), target_starts * (pairs.mode != "global")
    firsts = np.cumsum(lengths) - lengths

    letters = []
    for chosen, offsets, idle in (
        (pairs.queries, query_starts, DELETE),
        (pairs.targets, target_starts, INSERT),
    ):
        consumed = np.concatenate([[0], np.cumsum(steps != idle)])
        positions = np.repeat(chosen.starts + offsets - consumed[firsts], lengths) + consumed[:-1]
        letters.append(chosen.codes[positions[steps == PAIR]])
    kinds = np.where(identity_table(pairs.scoring.alphabet, 1, 0), _MATCH, PAIR).astype(np.uint8)
    steps[steps == PAIR] = kinds.ravel()[letters[0].astype(np.intp) * len(kinds) + letters[1]]

    breaks = np.flatnonzero(np.diff(owners * 4 + steps, prepend=-1))
    sizes, steps, owners = np.diff(breaks, append=len(steps)), steps[breaks], owners[breaks]
    cigars = cigar_strings(sizes, steps, np.searchsorted(owners, np.arange(count + 1)))
    pairings = (np.bincount(owners, sizes * (steps == kind), count) for kind in (_MATCH, PAIR))
    gaps = tally(steps >= DELETE)
    values = scores, query_starts, query_ends, target_starts, target_ends, lengths, *pairings, gaps
    return dict(zip(COUNTS, values, strict=True)) | {"cigar": cigars}


def cigar_strings(sizes: np.ndarray, steps: np.ndarray, bounds: np.ndarray) -> list[str]:
    """Runs of equal steps as text, cut at `bounds`."""
    powers = 10 ** np.arange(len(str(sizes.max(initial=0))))
    offsets = np.r_[0, np.cumsum(np.searchsorted(powers, sizes, "right") + 1)]
    letters, places = np.empty(offsets[-1], np.uint8), offsets[1:] - 1
    letters[places] = _SYMBOLS[steps]
    for _ in powers:
        sizes, digits = np.divmod(sizes, 10)
        letters[places - 1] = digits + ord("0")
        sizes, places = sizes[sizes > 0], places[sizes > 0] - 1
    text = letters.tobytes().decode()
    return [text[first:last] for first, last in itertools.pairwise(offsets[bounds].tolist())]


def _empty_columns(pairs: Pairs) -> dict[str, np.ndarray]:
    columns = {name: np.zeros(len(pairs.queries), np.int64) for name in COUNTS}
    return columns | {"cigar": np.full(len(pairs.queries), "", object)}


def _table(pairs: Pairs, found: Iterable[tuple[np.ndarray, Any]]) -> pd.DataFrame:
    columns = _empty_columns(pairs)
    for rows, described in found:
        for name, values in described.items():
            columns[name][rows] = values
    return pd.DataFrame(columns)


@ALIGN.register
@SEARCH_ALIGN.register
class Wavefront(InTurns):
    name = "wavefront"
    kernel = staticmethod(path_kernel)
    empty = staticmethod(_empty_columns)
    with_paths = True

    def fill(self, pairs: Pairs, result: Any, sweep: Piece, output: Any) -> None:
        rows, (best, moves) = sweep.where.queries, output
        ends = [np.asarray(part)[: len(rows)] for part in best]
        moves = np.ascontiguousarray(np.asarray(moves).T[: len(rows)])
        taken = np.flatnonzero(moves != STOP)
        for name, values in describe(
            pairs.chosen(rows), ends, moves.ravel()[taken], taken // moves.shape[1]
        ).items():
            result[name][rows] = values

    def finished(self, result: Any) -> pd.DataFrame:
        return pd.DataFrame(result)


@ALIGN.register
@SEARCH_ALIGN.register
class Gather(Wavefront):
    name = "gather"


def _is_large(pairs: Pairs) -> np.ndarray:
    """For these pairs the wavefront's far smaller memory is worth more than the native kernel's speed."""
    return pairs.queries.lengths * pairs.targets.lengths > _MOST_NATIVE_CELLS


def align_hits(pairs: Pairs, strategy: str) -> pd.DataFrame:
    """Large pairs are planned apart, so that one of them does not slow all the others."""
    is_large = _is_large(pairs)
    if is_large.all() or not is_large.any():
        return SEARCH_ALIGN.run(pairs, strategy)
    groups = np.flatnonzero(~is_large), np.flatnonzero(is_large)
    tables = [SEARCH_ALIGN.run(pairs.chosen(rows), strategy).set_axis(rows) for rows in groups]
    return pd.concat(tables).sort_index()


def _native_room(pairs: Pairs) -> tuple[int, np.dtype]:
    """The most cells of any pair, with a row of zeros and up to a register of padding, and their type."""
    cells = (pairs.queries.lengths + 1) * (pairs.targets.lengths + 16)
    return int(cells.max()), pairs.dtype_for(pairs.queries, pairs.targets)


@SEARCH_ALIGN.register
class Native(Strategy[Pairs, pd.DataFrame]):
    """One pair at a time, with the score of every cell."""

    name = "native"
    uses_one_core = True

    def work(self, pairs: Pairs, target: Target) -> Work:
        check_native_scoring(pairs)
        if pairs.scoring.gap_extend == pairs.scoring.gap_open:
            raise UnsupportedError("it needs gap_extend below gap_open")
        return native_start() + Work(host_steps=pairs.cells * (50 if _is_large(pairs).any() else 0.5))

    def _nbytes(self, pairs: Pairs) -> int:
        if not len(pairs.queries):
            return 0
        cells, dtype = _native_room(pairs)
        return (cells + (CODES + 2) * int(pairs.targets.lengths.max())) * dtype.itemsize

    def split(self, pairs: Pairs, budget: Budget) -> list[Piece]:
        budget.require(nbytes := self._nbytes(pairs))
        queries, targets = pairs.queries.lengths, pairs.targets.lengths
        fitting = budget.nbytes // (_BYTES_PER_LETTER * int(queries.max(initial=1)))
        blocks = runs(np.arange(len(queries)), queries * targets * 10, min(max(fitting, 1), 256))
        return [Piece([partial(pairs.chosen, rows)], {}, nbytes, rows) for rows in blocks if len(rows)]

    @staticmethod
    def kernel(pairs: Pairs) -> Any:
        from tpuapps.bio import native

        queries, targets, scoring = pairs.queries, pairs.targets, pairs.scoring
        costs = pairs.narrow_table.ravel(), scoring.gap_open, scoring.gap_extend
        work = np.empty(*_native_room(pairs)), np.empty(queries.total + targets.total, np.uint8)
        (*ends, lengths), moves = native.local_paths(*as_arrays(queries), *as_arrays(targets), *costs, *work)
        return describe(pairs, ends, moves[::-1].copy(), np.repeat(np.arange(len(lengths)), lengths))

    def combine(self, pairs: Pairs, outputs: Outputs) -> pd.DataFrame:
        return _table(pairs, ((piece.where, output) for piece, output in outputs))
