"""Counting k-mers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral

import numpy as np
import pandas as pd

from tpuapps import core, ops
from tpuapps.bio.kmers.words import KmerEncoding
from tpuapps.bio.sequences.alphabets import Encoded, Spans, choose_alphabet
from tpuapps.bio.sequences.database import encode
from tpuapps.bio.sequences.inputs import SequenceInput
from tpuapps.core import Array
from tpuapps.runtime import (
    Budget,
    HostStrategy,
    Operation,
    Outputs,
    Piece,
    Strategy,
    Target,
    UnsupportedError,
    Work,
    explainable,
    spans,
)

MAX_K = 64

Counts = tuple[np.ndarray, np.ndarray]
"""The distinct k-mers as strings, in alphabetical order, and how often each occurs."""


@dataclass(frozen=True, eq=False)
class Kmers:
    sequences: Spans
    encoding: KmerEncoding

    @property
    def size(self) -> int:
        return len(self.sequences.codes)

    def pieces(self, encoding: KmerEncoding, size: int, nbytes: int, **options: str) -> list[Piece]:
        return [
            Piece(
                [partial(encoding.symbols, self.sequences, part, size)],
                {"encoding": encoding, **options},
                nbytes,
                part.start,
            )
            for part in spans(self.size, size)
        ]

    def host_words(self, part: slice) -> tuple[list[np.ndarray], np.ndarray]:
        """The words of the k-mers that count, and where they start."""
        symbols = self.encoding.symbols(self.sequences, part, max(part.stop - part.start, 1))
        words, counts = self.encoding.words(symbols, np)
        return [word[counts] for word in words], np.flatnonzero(counts) + part.start


def as_kmers(operation: str, encoded: Encoded, k: int, canonical: bool, alphabet: str) -> Kmers:
    return Kmers(encoded.spans, choose_encoding(operation, [encoded], k, canonical, alphabet))


def choose_encoding(
    operation: str, inputs: list[Encoded], k: int, canonical: bool, alphabet: str
) -> KmerEncoding:
    if not isinstance(k, Integral) or isinstance(k, bool):
        raise TypeError(f"{operation}: k is {k!r}. Pass a whole number.")
    if not 1 <= k <= MAX_K:
        raise ValueError(f"{operation}: k is {k}. Use 1 to {MAX_K}.")
    alphabet = choose_alphabet("dna" if canonical and alphabet == "auto" else alphabet, inputs, operation)
    if canonical and alphabet != "dna":
        raise ValueError(f"{operation}: proteins have no other strand. Leave out canonical=True.")
    for encoded in inputs:
        encoded.check_alphabet(alphabet)
    return KmerEncoding(int(k), alphabet, bool(canonical))


COUNT: Operation[Kmers, Counts] = Operation(
    "bio.kmer_counts",
    example=lambda: as_kmers("example", encode(["ACGTNACGA", "CGT"], "example"), 3, True, "dna"),
)


@COUNT.register
class Scatter(Strategy[Kmers, Counts]):
    """A histogram with a bin for every possible k-mer."""

    name = "scatter"
    uses_one_core = True
    most_bits = 24

    def bins(self, kmers: Kmers) -> int:
        if (bits := kmers.encoding.k * kmers.encoding.bits) > self.most_bits:
            raise UnsupportedError(f"k={kmers.encoding.k} would need 2**{bits} bins")
        return 1 << bits

    def work(self, kmers: Kmers, target: Target) -> Work:
        counting = Work(elementwise=6 * kmers.size * kmers.encoding.k, scattered=kmers.size)
        # The whole table comes back, and is searched for the k-mers that occur.
        return counting + self.bins(kmers) * Work(transferred=8, host_steps=16)

    def split(self, kmers: Kmers, budget: Budget) -> list[Piece]:
        fixed = 16 * self.bins(kmers)
        size = budget.batch(kmers.size, 24, fixed_bytes=fixed, at_most=max(1 << 20, fixed // 4))
        return kmers.pieces(kmers.encoding, size, fixed + 24 * size, strategy=self.name)

    @staticmethod
    def kernel(symbols: Array, *, encoding: KmerEncoding, strategy: str) -> Array:
        (words,), counts = encoding.words(symbols, core)
        return ops.segment_count(
            core.where(counts, words, -1), 1 << encoding.k * encoding.bits, strategy=strategy
        )

    def combine(self, kmers: Kmers, outputs: Outputs) -> Counts:
        totals = np.zeros(self.bins(kmers), np.int64)
        for _, output in outputs:
            totals += np.asarray(output)
        present = np.flatnonzero(totals)
        return kmers.encoding.decode([present]), totals[present]


@COUNT.register
class Matmul(Scatter):
    """The same histogram, as a product of the one-hot halves of each word."""

    name = "matmul"
    uses_one_core = False
    most_bits = 20

    def work(self, kmers: Kmers, target: Target) -> Work:
        bins = self.bins(kmers)
        return kmers.size * Work(products=bins, dtype="bfloat16", elementwise=48 * bins**0.5)


@COUNT.register
class Sort(Strategy[Kmers, Counts]):
    """Sorts the words and measures the runs of equal ones."""

    name = "sort"
    uses_one_core = True

    def work(self, kmers: Kmers, target: Target) -> Work:
        return Work(sorted=kmers.size * len(kmers.encoding.parts))

    def split(self, kmers: Kmers, budget: Budget) -> list[Piece]:
        encoding = (
            kmers.encoding if budget.target.has_native_64_bit else replace(kmers.encoding, word_bits=30)
        )
        item_bytes = 24 + 32 * len(encoding.parts)
        size = budget.batch(kmers.size, item_bytes, fixed_bytes=MAX_K * item_bytes)
        return kmers.pieces(encoding, size, (size + MAX_K) * item_bytes)

    @staticmethod
    def kernel(symbols: Array, *, encoding: KmerEncoding) -> tuple[tuple[Array, ...], Array]:
        """The sorted words, and at the end of each run its length."""
        words, counts = encoding.words(symbols, core)
        ordered = core.sort_together(core.where(counts, words[0], -1), *words[1:], keys=len(words))
        differs = core.any(core.stack([word[1:] != word[:-1] for word in ordered]), axis=0)
        positions = core.iota(len(counts))
        firsts = core.accumulate(core.where(core.pad_constant(differs, [(1, 0)], True), positions, 0), "max")
        is_last = core.pad_constant(differs, [(0, 1)], True) & (ordered[0] >= 0)
        return ordered, core.where(is_last, positions - firsts + 1, 0)

    def combine(self, kmers: Kmers, outputs: Outputs) -> Counts:
        parts = []
        for piece, (words, lengths) in outputs:
            ends = np.flatnonzero(np.asarray(lengths))
            parts.append([np.asarray(column)[ends] for column in (*words, lengths)])
            encoding = piece.options["encoding"]
        *words, counts = map(np.concatenate, zip(*parts, strict=True))
        assert isinstance(encoding, KmerEncoding)
        return _totals(encoding, words, counts)


@COUNT.register
class Host(HostStrategy[Kmers, Counts]):
    """NumPy's sort, which a CPU runs several times faster than a compiled one."""

    def work(self, kmers: Kmers, target: Target) -> Work:
        # NumPy sorts single words with vector instructions, and several by comparing them.
        is_single = len(kmers.encoding.parts) == 1
        return Work(host_calls=5) + kmers.size * (Work(host_steps=48) if is_single else Work(host_sorted=3))

    def split(self, kmers: Kmers, budget: Budget) -> list[Piece]:
        budget.require(kmers.size * 64 * len(kmers.encoding.parts))
        return list(super().split(kmers, budget))

    def run(self, kmers: Kmers) -> Counts:
        words, _ = kmers.host_words(slice(0, kmers.size))
        if len(words) > 1:
            return _totals(kmers.encoding, words, np.ones(len(words[0]), np.int64))
        distinct, counts = np.unique(words[0], return_counts=True)
        return kmers.encoding.decode([distinct]), counts


def _totals(encoding: KmerEncoding, words: list[np.ndarray], counts: np.ndarray) -> Counts:
    order = np.lexsort(words[::-1])
    words = [word[order] for word in words]
    firsts = np.flatnonzero(np.any([np.diff(word, prepend=-1) for word in words], axis=0))
    return encoding.decode([word[firsts] for word in words]), np.add.reduceat(
        counts[order], firsts, dtype=np.int64
    )


@explainable
def kmer_counts(
    seqs: SequenceInput, k: int, canonical: bool = False, *, alphabet: str = "auto", strategy: str = "auto"
) -> pd.Series:
    """How often each k-mer occurs in all of `seqs`, as a Series in alphabetical order. `k` is at most 64.

    Windows with an ambiguity code (in proteins, X or `*`) are skipped. With `canonical=True` a k-mer and its
    reverse complement count as the first of the two. `strategy` is "auto", "scatter", "matmul", "sort" or
    "host".

    >>> kmer_counts("ACgtNAC", 2).to_dict()
    {'AC': 2, 'CG': 1, 'GT': 1}
    """
    kmers = as_kmers("bio.kmer_counts", encode(seqs, "bio.kmer_counts"), k, canonical, alphabet)
    names, counts = COUNT.run(kmers, strategy)
    return pd.Series(counts, pd.Index(names, name="kmer"), np.int64, "count")
