"""A substitution table for each pair, adjusted to the two compositions (Yu and Altschul 2005).

The adjusted target frequencies are the nearest to the matrix's own that have the pair's letter frequencies as
their margins, and a given relative entropy. Their log-odds are `power * odds[i, j] + u[i] + v[j]`. For a few
fixed powers, Sinkhorn's iteration finds u and v by products that all pairs share. The entropy then says where
each pair lies between those powers.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.bio.align.lanes import Pairs
from tpuapps.bio.align.pair_scores import example_pairs
from tpuapps.bio.convolution import one_hot
from tpuapps.bio.scoring.matrices import blosum62_frequencies
from tpuapps.bio.scoring.scheme import Scoring
from tpuapps.bio.scoring.statistics import background, ungapped_decay
from tpuapps.bio.sequences.alphabets import CODES, PAD, codes_of
from tpuapps.runtime import Budget, Operation, Outputs, Piece, Strategy, Target, Work, bucket, current_target

SCALE = 4
"""Adjusted tables count in quarters of the matrix's unit."""
# These two, and the limits in `_is_unlike`, are BLAST's.
ENTROPY, PSEUDOCOUNTS = 0.44, 20
POWERS = np.array([0.75, 0.9, 1.0, 1.15, 1.35, 1.6])
_SHRINKAGES = np.linspace(0.5, 1, 6)
_ITERATIONS = 7
_ROW = 64
_PAIR_BYTES, _LETTER_BYTES = 24 * CODES * CODES, 16
_CODES, _ = background("protein")
_PLACE_OF_CODE = np.argmax(np.arange(CODES)[:, None] == _CODES, axis=1).astype(np.int32)
_IS_ADJUSTED = np.outer(*[np.isin(np.arange(CODES), _CODES)] * 2).astype(np.int8)


class Basis(NamedTuple):
    """A matrix as log-odds in nats over `shares`. `fixed` scores all but the twenty amino acids."""

    odds: Any
    shares: Any
    powers: Any
    units: Any
    fixed: Any

    @staticmethod
    def of(scoring: Scoring) -> Basis:
        scores, decay = scoring.table[np.ix_(_CODES, _CODES)], ungapped_decay(scoring)
        shares = blosum62_frequencies().sum(axis=0)
        odds = np.log(blosum62_frequencies() / np.outer(shares, shares))
        if np.abs(2 * odds / np.log(2) - scores).max() > 0.51:  # then only whole scores are known
            odds, shares = decay * scores, background("protein")[1]
        entropy = shares @ (odds * np.exp(odds)) @ shares
        fixed = SCALE * scoring.table.astype(np.float64)
        fixed[codes_of("X")] = fixed[:, codes_of("X")] = -SCALE
        fixed[PAD] = fixed[:, PAD] = 0
        return Basis(odds, shares, POWERS * np.sqrt(ENTROPY / entropy), np.array(SCALE / decay), fixed)


class Letters(NamedTuple):
    """Distinct sequences cut into `rows`, the sequence of each row, and the two sequences of each pair."""

    rows: Any
    owners: Any
    pairs: Any


@dataclass(frozen=True, eq=False)
class Adjustment:
    """Query i against target i."""

    pairs: Pairs

    @cached_property
    def basis(self) -> Basis:
        return Basis.of(self.pairs.scoring)


ADJUST: Operation[Adjustment, np.ndarray] = Operation(
    "bio.search.composition", example=lambda: Adjustment(example_pairs(crossed=False))
)


def adjusted_tables(pairs: Pairs, strategy: str) -> np.ndarray:
    """An int8 array (pairs, `CODES`, `CODES`). A run of equal pairs is adjusted once."""
    places = [column for side in (pairs.queries, pairs.targets) for column in (side.starts, side.lengths)]
    is_new = np.diff(places, prepend=-1).any(axis=0)
    pairs = pairs.chosen(np.flatnonzero(is_new))
    plain = np.broadcast_to(pairs.narrow_table, (len(pairs.queries), CODES, CODES))
    tables = ADJUST.run(Adjustment(pairs), strategy, stand_in=lambda: plain)
    return tables if is_new.all() else tables[np.cumsum(is_new) - 1]


def _times(vectors: Any, matrices: Any, xp: Any) -> Any:
    if xp is np or current_target().has_native_64_bit:
        return vectors @ matrices
    return xp.sum(vectors[..., None] * matrices[:, None], axis=-2)


def _weights(values: Any, wanted: float, xp: Any) -> Any:
    """For interpolating to where `values`, which rise along their first axis, reach `wanted`."""
    place = xp.sum(
        xp.clip((wanted - values[:-1]) / xp.maximum(values[1:] - values[:-1], 1e-12), 0, 1), axis=0
    )
    return xp.maximum(1 - xp.abs(place - np.arange(len(values), dtype=np.float64)[:, None]), 0)


def _is_unlike(shares: Any, lengths: Any, usual: Any, xp: Any) -> Any:
    """Pairs that differ in length and in their bias. BLAST only scales the matrix for them."""

    def divergence(first: Any, second: Any) -> Any:
        mean = xp.maximum((first + second) / 2, 1e-30)
        return xp.sum(sum(x * xp.log(xp.maximum(x, 1e-30) / mean) for x in (first, second)), axis=-1) / 2

    sides, between = divergence(shares, usual), divergence(shares[0], shares[1])
    cosine = (sides[0] + sides[1] - between) / xp.sqrt(xp.maximum(4 * sides[0] * sides[1], 1e-30))
    top = xp.max(shares, axis=-1)[..., None]
    is_tied = xp.sum(shares == top, axis=-1) > 1
    two_commonest = top[..., 0] + xp.where(is_tied, top[..., 0], xp.max(shares * (shares < top), axis=-1))
    is_skewed = xp.any((two_commonest > 0.4 + 1e-9) & (lengths > 50), axis=0)
    is_uneven = xp.max(lengths, axis=0) > 3 * xp.min(lengths, axis=0)
    return ~is_skewed & is_uneven & (between > 0.16**2) & (cosine < np.cos(np.radians(70)))


def _tables(counts: Any, basis: Basis, xp: Any) -> Any:
    """From the letter counts (2, pairs, `CODES`). In float64, so that every device rounds to the same."""
    take = np.take if xp is np else core.gather
    counts = xp.astype(counts, np.float64)
    lengths, counts = xp.sum(counts[..., PAD + 1 :], axis=2), take(counts, _CODES, 2)
    totals = xp.sum(counts, axis=2)[..., None]
    first, second = (counts + PSEUDOCOUNTS * basis.shares) / (totals + PSEUDOCOUNTS)

    odds = basis.powers[:, None, None] * basis.odds
    ratios, right = xp.exp(odds), second[None]
    for _ in range(_ITERATIONS):
        left = first / _times(right, ratios, xp)
        right = second / _times(left, ratios, xp)
    u, v = xp.log(left / first), xp.log(right / second)
    entropies = xp.sum(first * u + second * v + _times(left, ratios * odds, xp) * right, axis=2)
    weights = _weights(entropies, ENTROPY, xp)
    power = xp.sum(weights * basis.powers[:, None], axis=0)

    shares, shrinkages = counts / xp.maximum(totals, 1), _SHRINKAGES[:, None]
    means = xp.sum(_times(shares[:1], xp.exp(shrinkages[..., None] * basis.odds), xp) * shares[1], axis=2)
    shrinkage = xp.sum(_weights(xp.log(xp.maximum(means, 1e-30)) / shrinkages, 0, xp) * shrinkages, axis=0)
    is_unlike = _is_unlike(shares, lengths, basis.shares, xp)
    power, weights = xp.where(is_unlike, shrinkage, power), xp.where(is_unlike, 0, weights) * basis.units

    u, v = (xp.sum(weights[..., None] * x, axis=0) for x in (u, v))
    scores = power[:, None, None] * (basis.odds * basis.units) + u[:, :, None] + v[:, None]
    scores = xp.astype(xp.rint(xp.clip(scores, -127, 127)), np.int8)
    scores = take(take(scores, _PLACE_OF_CODE, 2), _PLACE_OF_CODE, 1)
    return scores * _IS_ADJUSTED + xp.astype(basis.fixed, np.int8) * (1 - _IS_ADJUSTED)  # faster than `where`


@ADJUST.register
class Products(Strategy[Adjustment, np.ndarray]):
    name = "matmul"
    uses_one_core = True
    pads = True

    def work(self, problem: Adjustment, target: Target) -> Work:
        pairs, products = problem.pairs, 2 * _ITERATIONS * len(POWERS) * len(_CODES) ** 2
        each = Work(
            products=products, dtype="float64", elementwise64=40 * CODES * CODES, transferred=CODES * CODES
        )
        return len(pairs.queries) * each + Work(
            elementwise=4 * CODES * (pairs.queries.total + pairs.targets.total)
        )

    def split(self, problem: Adjustment, budget: Budget) -> list[Piece]:
        pairs = problem.pairs
        if not len(pairs.queries):
            return []
        letter_bytes = _LETTER_BYTES * (pairs.queries.total + pairs.targets.total) / len(pairs.queries)
        most = 256 if budget.target.prefers_cached_blocks else 4096
        size = min(
            bucket(len(pairs.queries), 64),
            most,
            1 << int(max(budget.nbytes / (_PAIR_BYTES + letter_bytes), 1)).bit_length() - 1,
        )
        return [
            Piece(
                [partial(self._letters, pairs, slice(start, start + size), size), problem.basis],
                {},
                min(int(size * (_PAIR_BYTES + letter_bytes)), budget.nbytes),
                slice(start, start + size),
            )
            for start in range(0, len(pairs.queries), size)
        ]

    def _letters(self, pairs: Pairs, chosen: slice, size: int) -> Letters:
        sides, count = [], 0
        for side in (pairs.queries[chosen], pairs.targets[chosen]):
            _, firsts, places = np.unique(side.starts * (side.lengths.max() + 1) + side.lengths, True, True)
            parts, owners = side[firsts].cut(_ROW)
            sides.append(
                (
                    parts.padded(_ROW, len(parts)),
                    owners + count,
                    np.pad(places + count, (0, size - len(side))),
                )
            )
            count += len(firsts)
        rows, owners, places = (np.concatenate(both) for both in zip(*sides, strict=True))
        padding = 0, (1 << max(len(rows), 16 * size).bit_length()) - len(rows) if self.pads else 0
        return Letters(
            np.pad(rows, [padding, (0, 0)]),
            np.pad(owners, padding).astype(np.int32),
            places.astype(np.int32).reshape(2, -1),
        )

    @staticmethod
    def kernel(letters: Letters, basis: Basis) -> Any:
        in_rows = core.sum(one_hot(letters.rows, CODES, np.int8), axis=1, dtype=np.int32)
        counts = core.scatter(
            core.zeros((letters.pairs.size, CODES), np.int32), letters.owners, in_rows, "add"
        )
        return _tables(core.gather(counts, letters.pairs), basis, core)

    def combine(self, problem: Adjustment, outputs: Outputs) -> np.ndarray:
        tables = np.empty((len(problem.pairs.queries), CODES, CODES), np.int8)
        for piece, output in outputs:
            tables[piece.where] = np.asarray(output)[: len(tables[piece.where])]
        return tables


@ADJUST.register
class OnHost(Products):
    """The same steps by NumPy, which spares a search by native kernels the import of a framework."""

    name = "host"
    uses_one_core = False  # its steps are so short that threads would fight for Python's lock
    pads = False

    def work(self, problem: Adjustment, target: Target) -> Work:
        return 0.9 * super().work(problem, target)

    @staticmethod
    def kernel(letters: Letters, basis: Basis) -> Any:
        cells = (letters.owners[:, None].astype(np.intp) * CODES + letters.rows).ravel()
        counts = np.bincount(cells, minlength=letters.pairs.size * CODES).reshape(-1, CODES)
        return _tables(counts[letters.pairs], basis, np)
