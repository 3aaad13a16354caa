"""The entries of the (sequence x k-mer) matrix, in as many groups of its columns as the memory needs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from tpuapps.bio.kmers.counting import Kmers
from tpuapps.runtime import host_memory, settings, spans

_DIRECT_BITS = 14
_WORDS_AT_ONCE = 1 << 17
_BYTES_PER_WORD = 256
_LEAST_WORDS, _MOST_WORDS = 1 << 16, 1 << 24
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Source = tuple[Kmers, np.ndarray]
"""Sequences, and the row of each."""


@dataclass(frozen=True, eq=False)
class Occurrences:
    """The row (sequence) and column (k-mer) of every entry, by rising row. Entries of one cell add up.

    Each entry counts once, unless there are `weights`. A k-mer with a single entry can be shared with no
    other sequence, so it needs no column: `singles` is what those add to each row's product with itself.
    """

    rows: np.ndarray
    columns: np.ndarray
    width: int
    singles: np.ndarray
    presence_only: bool
    weights: np.ndarray | None = None

    @cached_property
    def count_bits(self) -> int:
        """No count is larger than its row's sum."""
        if self.presence_only:
            return 1
        return max(int(np.bincount(self.rows, self.weights).max(initial=0)).bit_length(), 1)

    def with_singles(self, products: np.ndarray) -> np.ndarray:
        products[np.diag_indices(len(products))] += self.singles
        return products


def occurrences(sources: Sequence[Source], count: int, presence_only: bool) -> Iterator[Occurrences]:
    """Groups that share no k-mer, so that their products add up. There is at least one."""
    encoding = sources[0][0].encoding
    fitting = (settings().memory_limit or host_memory() // 2) // (_BYTES_PER_WORD * len(encoding.parts))
    most = int(np.clip(fitting, _LEAST_WORDS, _MOST_WORDS))
    groups, bits = -(-sum(kmers.size for kmers, _ in sources) // most), encoding.k * encoding.bits
    if groups <= 1:
        rows, *words = map(np.concatenate, zip(*_chunks(sources, _WORDS_AT_ONCE), strict=True))
        yield _numbered(rows, words, None, bits, count, presence_only)
        return
    for rows, weights, *words in _grouped(_chunks(sources, most // 2), groups):
        weights = None if presence_only else weights.astype(np.int32)
        yield _numbered(rows.astype(np.int32), words, weights, bits, count, presence_only)


def _chunks(sources: Sequence[Source], size: int) -> Iterator[list[np.ndarray]]:
    """The rows of some k-mers, and then their words."""
    for kmers, rows in sources:
        for part in spans(kmers.size, size):
            words, positions = kmers.host_words(part)
            starts = kmers.sequences.starts
            first, last = np.searchsorted(starts, [part.start, part.stop - 1], "right")
            chosen = slice(max(first - 1, 0), last)
            counts = np.diff(np.searchsorted(positions, starts[chosen]), append=len(positions))
            yield [np.repeat(rows[chosen].astype(np.int32), counts), *words]


def _grouped(chunks: Iterable[list[np.ndarray]], groups: int) -> Iterator[np.ndarray]:
    """Rows, weights and words, dealt out by a hash of the words through a temporary file.

    Equal entries of a chunk become one, so that a k-mer which is very common does not fill its group.
    """
    with tempfile.TemporaryFile() as file:
        bounds = []
        for rows, *words in chunks:
            hashes = np.zeros(len(rows), np.uint64)
            for word in words:
                hashes = (hashes ^ hashes >> np.uint64(31) ^ word.astype(np.uint64)) * _MIXER
            # The sort needs only the hash's first half, which leaves room for the entry's place.
            keys = np.sort(hashes >> np.uint64(32) << np.uint64(32) | np.arange(len(rows), dtype=np.uint64))
            order = keys.astype(np.uint32)
            entries = np.stack(
                [rows[order], np.zeros_like(rows), *(word[order] for word in words)], dtype=np.int64
            )
            firsts = np.flatnonzero(np.diff(entries, prepend=-1).any(axis=0))
            entries = entries[:, firsts]
            entries[1] = np.diff(firsts, append=len(rows))
            labels = ((keys[firsts] >> np.uint64(32)) * np.uint64(groups) >> np.uint64(32)).astype(np.int64)
            bounds.append(file.tell() + 8 * len(entries) * np.searchsorted(labels, np.arange(groups + 1)))
            file.write(entries.T.tobytes())
        for group in range(groups):
            data = bytearray()
            for starts in bounds:
                file.seek(starts[group])
                data += file.read(starts[group + 1] - starts[group])
            found = np.frombuffer(data, np.int64).reshape(-1, len(entries))
            yield found.T[:, np.argsort(found[:, 0], kind="stable")]


def _numbered(
    rows: np.ndarray,
    words: list[np.ndarray],
    weights: np.ndarray | None,
    bits: int,
    count: int,
    presence_only: bool,
) -> Occurrences:
    if bits <= _DIRECT_BITS:
        return Occurrences(rows, words[0], 1 << bits, np.zeros(count, np.int64), presence_only, weights)
    columns = pd.factorize(words[0])[0]
    for word in words[1:]:
        codes, distinct = pd.factorize(word)
        columns = pd.factorize(columns * len(distinct) + codes)[0]
    is_shared = np.bincount(columns) > 1
    kept, singles = is_shared[columns], np.zeros(count, np.int64)
    np.add.at(singles, rows[~kept], 1 if weights is None else weights[~kept].astype(np.int64) ** 2)
    columns, weights = (
        (np.cumsum(is_shared) - 1)[columns[kept]],
        weights if weights is None else weights[kept],
    )
    return Occurrences(rows[kept], columns, int(is_shared.sum()), singles, presence_only, weights)
