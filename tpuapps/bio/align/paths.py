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
    example_pairs,
)
from tpuapps.bio.align.turns import InTurns
from tpuapps.bio.align.wavefront import path_kernel
from tpuapps.bio.constants import DELETE, INSERT, PAIR, STOP
from tpuapps.bio.scoring.scheme import identity_table
from tpuapps.runtime import Operation, Piece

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

ALIGN: Operation[Pairs, pd.DataFrame] = Operation("bio.align", example=partial(example_pairs, crossed=False))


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


@ALIGN.register
class Wavefront(InTurns):
    name = "wavefront"
    kernel = staticmethod(path_kernel)
    with_paths = True

    def empty(self, pairs: Pairs) -> dict[str, np.ndarray]:
        columns = {name: np.zeros(len(pairs.queries), np.int64) for name in COUNTS}
        return columns | {"cigar": np.full(len(pairs.queries), "", object)}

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
class Gather(Wavefront):
    name = "gather"
