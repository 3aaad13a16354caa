"""The index of a reference: every k-mer in sorted order, with its position."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tpuapps import core
from tpuapps.bio.kmers.counting import Kmers
from tpuapps.bio.kmers.words import KmerEncoding
from tpuapps.bio.sequences.alphabets import BASE_OF_CODE, NO_BASE, Encoded, translate
from tpuapps.bio.sequences.database import encode
from tpuapps.core import Array
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Residents,
    Strategy,
    Target,
    Tile,
    Work,
    spans,
)
from tpuapps.runtime.planning.plans import current_explanation
from tpuapps.runtime.strategy import native_start

MAX_LETTERS = 2**31 - 1
_NO_WORD = 2**31 - 1
_CACHED_LETTERS = 1 << 16
_SEEDS_PER_PIECE = 1 << 16
_NAMES = "mapping.words", "mapping.positions", "mapping.directory"


@dataclass(frozen=True, eq=False)
class Index:
    """The words that start with the bits `b` lie from `directory[b]` to `directory[b + 1]`."""

    k: int
    words: np.ndarray
    positions: np.ndarray
    directory: np.ndarray
    residents: Residents


def seed_length(letters: int) -> int:
    """Long enough that one seed in 64 matches by chance, and short enough for 32 bits."""
    return int(np.clip(np.ceil(np.log2(max(letters, 1)) / 2) + 3, 11, 15))


def index_arrays(reference: Encoded, strategy: str = "auto") -> dict[str, np.ndarray]:
    """What a database keeps and saves of the index."""
    size = len(reference.spans.codes)
    if size > MAX_LETTERS:
        raise ValueError(
            f"{reference.where}: {size:,} letters are past the limit of {MAX_LETTERS:,} for mapping. "
            "Map to fewer chromosomes at a time."
        )
    k = seed_length(size)
    words, positions = SORT.run(
        Kmers(reference.spans, KmerEncoding(k, "dna")),
        strategy,
        stand_in=lambda: (np.zeros(size, np.int32),) * 2,
    )
    bits = max(size.bit_length() - 3, 0)
    directory = np.searchsorted(words, np.arange((1 << bits) + 1, dtype=np.int32) << 2 * k - bits)
    return dict(zip(_NAMES, (words, positions, directory.astype(np.int32)), strict=True))


def index_of(reference: Encoded, strategy: str) -> Index:
    # Under `explain` the index is made up, and must not be found by a later call.
    arrays = reference.arrays if current_explanation() is None else dict(reference.arrays)
    if _NAMES[-1] not in arrays:
        arrays.update(index_arrays(reference, strategy))
    words, positions, directory = (arrays[name] for name in _NAMES)
    return Index(seed_length(len(reference.spans.codes)), words, positions, directory, reference.residents)


Sorted = tuple[np.ndarray, np.ndarray]


def _example_kmers() -> Kmers:
    reference = encode(["CCGATTACAGGCTTAACCGTAGCATTNGATTACAGGCTTA", "TTTTTTTTTTTTTT"], "example")
    return Kmers(reference.spans, KmerEncoding(11, "dna"))


SORT: Operation[Kmers, Sorted] = Operation("bio.map_reads.index", example=_example_kmers)


def _merged(parts: Any, size: int, kind: Any) -> Sorted:
    """Word and position share 64 bits, which NumPy sorts far faster than it sorts one by the other."""
    pairs, count = np.empty((size, 2), "<i4"), 0
    for words, positions in parts:
        pairs[count : count + len(words), 1], pairs[count : count + len(words), 0] = words, positions
        count += len(words)
    pairs[:count].view("<i8").sort(axis=0, kind=kind)
    return pairs[:count, 1].copy(), pairs[:count, 0].copy()


@SORT.register
class Sort(Strategy[Kmers, Sorted]):
    name = "sort"
    uses_one_core = True

    def work(self, kmers: Kmers, target: Target) -> Work:
        return kmers.size * Work(sorted=1, transferred=9, host_steps=20)

    def split(self, kmers: Kmers, budget: Budget) -> list[Piece]:
        size = budget.batch(kmers.size, 48, fixed_bytes=1024)
        return kmers.pieces(kmers.encoding, size, 48 * size + 1024)

    @staticmethod
    def kernel(symbols: Array, *, encoding: KmerEncoding) -> tuple[Array, ...]:
        (words,), counts = encoding.words(symbols, core)
        return core.sort_together(core.where(counts, words, _NO_WORD), core.iota(len(words)))

    def combine(self, kmers: Kmers, outputs: Outputs) -> Sorted:
        def kept(piece: Piece, output: Any) -> Sorted:
            words, positions = map(np.asarray, output)
            count = np.searchsorted(words, np.int32(_NO_WORD))
            return words[:count], positions[:count] + piece.where

        return _merged((kept(*item) for item in outputs), kmers.size, "stable")


@SORT.register
class Host(HostStrategy[Kmers, Sorted]):
    def work(self, kmers: Kmers, target: Target) -> Work:
        return Work(host_calls=5, host_steps=48 * kmers.size)

    def run(self, kmers: Kmers) -> Sorted:
        parts = map(kmers.host_words, spans(kmers.size, _CACHED_LETTERS))
        return _merged(((words, positions) for (words,), positions in parts), kmers.size, None)


@dataclass(frozen=True, eq=False)
class Seeds:
    """The k-mers that start at `starts` in `codes`."""

    codes: np.ndarray
    starts: np.ndarray
    index: Index

    def bases(self, chosen: slice, size: int) -> np.ndarray:
        letters = sliding_window_view(self.codes, self.index.k)[self.starts[chosen]]
        return np.pad(translate(letters, BASE_OF_CODE).T, [(0, 0), (0, size - len(letters))])


def _example() -> Seeds:
    words, positions = Host().run(_example_kmers())
    index = Index(11, words, positions, np.array([0, len(words)], np.int32), Residents())
    return Seeds(encode("GATTACAGGCTTAATTTTTTTTTTTN", "example").spans.codes, np.arange(16), index)


Hits = tuple[np.ndarray, np.ndarray]
"""For each seed, its first entry in the index and the number of them. Without any, both are 0."""

LOOK_UP: Operation[Seeds, Hits] = Operation("bio.map_reads.seeds", example=_example)


@LOOK_UP.register
class Gather(Strategy[Seeds, Hits]):
    """Descends a tree of every so-manieth word. A seed gathers one whole row at each level."""

    name = "gather"
    uses_one_core = True

    def work(self, seeds: Seeds, target: Target) -> Work:
        levels = 1 + len(seeds.index.words).bit_length() // 4
        return len(seeds.starts) * Work(gathered=32 * levels, elementwise=64 * levels, host_steps=60)

    def split(self, seeds: Seeds, budget: Budget) -> list[Piece]:
        words, fan_out = seeds.index.words, 16 if budget.target.prefers_cached_blocks else 128
        if not len(words) or not len(seeds.starts):
            return []
        budget.require(1 << 14)
        width = min(budget.bucket(len(words), 256), 1 << (budget.nbytes // 16).bit_length() - 1)
        seed_bytes = 128 + 16 * fan_out
        size = replace(budget, seconds=0).batch(
            max(len(seeds.starts), 256), seed_bytes, fixed_bytes=8 * width, at_most=_SEEDS_PER_PIECE
        )
        return [
            Piece(
                [partial(seeds.bases, chosen, size), stored],
                {"fan_out": fan_out},
                8 * width + size * seed_bytes,
                chosen,
            )
            for part in spans(len(words), width)
            for stored in [
                seeds.index.residents.keep("mapping.words", Tile(words, (part,), (width,), _NO_WORD))
            ]
            for chosen in spans(len(seeds.starts), size)
        ]

    @staticmethod
    def kernel(bases: Array, words: Array, *, fan_out: int) -> Array:
        shifts = 2 * core.flip(core.iota(len(bases)))[:, None]
        seeds = core.sum(core.astype(bases & 3, np.int32) << shifts, axis=0, dtype=np.int32)
        bounds = core.where(core.all(bases < NO_BASE, axis=0), seeds + core.iota(2)[:, None], 0)
        return core.reshape(_count_below(words, core.reshape(bounds, -1), fan_out), (2, -1))

    def combine(self, seeds: Seeds, outputs: Outputs) -> Hits:
        bounds = np.zeros((2, len(seeds.starts)), np.int32)
        for piece, output in outputs:  # the parts of the index add up
            bounds[:, piece.where] += np.asarray(output)[:, : piece.where.stop - piece.where.start]
        return bounds[0] * (bounds[1] > bounds[0]), bounds[1] - bounds[0]


def _count_below(ordered: Array, values: Array, fan_out: int) -> Array:
    rows = core.split_axis(ordered, fan_out, value=_NO_WORD)
    row = core.zeros_like(values)
    if len(rows) > 1:
        row = core.maximum(_count_below(rows[:, 0], values, fan_out) - 1, 0)
        rows = core.gather(rows, row)
    return row * fan_out + core.sum(rows < values[:, None], axis=1, dtype=np.int32)


@LOOK_UP.register
class Native(Strategy[Seeds, Hits]):
    name = "native"
    uses_one_core = True

    def work(self, seeds: Seeds, target: Target) -> Work:
        return native_start() + Work(host_steps=40 * len(seeds.starts))

    def split(self, seeds: Seeds, budget: Budget) -> list[Piece]:
        size = budget.batch(len(seeds.starts), 24, at_most=_SEEDS_PER_PIECE)
        return [
            Piece([partial(replace, seeds, starts=seeds.starts[chosen])], {}, 24 * size)
            for chosen in spans(len(seeds.starts), size)
        ]

    @staticmethod
    def kernel(seeds: Seeds) -> np.ndarray:
        from tpuapps.bio.mapping import native

        index = seeds.index
        arrays = map(native.read_only, (seeds.codes, seeds.starts, index.words, index.directory))
        return native.look_up(*arrays, index.k)

    def combine(self, seeds: Seeds, outputs: Outputs) -> Hits:
        firsts, counts = np.concatenate([output for _, output in outputs], axis=1)
        return firsts, counts
