"""Distances between sequences from their k-mers: one product of the (sequence x k-mer) matrix with itself."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd

from tpuapps import core, ops
from tpuapps.bio.kmers.counting import Kmers, as_kmers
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
    Work,
    bucket,
    current_target,
    explainable,
    host_memory,
    spans,
)

METRICS = ("jaccard", "cosine", "mash")
_DIRECT_BITS = 14
_WORDS_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class Occurrences:
    """The row (sequence) and column (k-mer) of every k-mer, by rising row.

    A k-mer that occurs just once can be shared with no other sequence, so it needs no column: `singles`
    counts those for each row.
    """

    rows: np.ndarray
    columns: np.ndarray
    width: int
    singles: np.ndarray
    presence_only: bool

    @cached_property
    def count_bits(self) -> int:
        """No count is larger than its row's sum."""
        return 1 if self.presence_only else max(int(np.bincount(self.rows).max(initial=0)).bit_length(), 1)

    def with_singles(self, products: np.ndarray) -> np.ndarray:
        products[np.diag_indices(len(products))] += self.singles
        return products


def _occurrences(kmers: Kmers, presence_only: bool) -> Occurrences:
    parts = [kmers.host_words(part) for part in spans(kmers.size, _WORDS_AT_ONCE)]
    words = [np.concatenate(word) for word in zip(*(part[0] for part in parts), strict=True)]
    firsts = np.searchsorted(np.concatenate([part[1] for part in parts]), kmers.sequences.starts)
    rows = np.repeat(np.arange(len(firsts), dtype=np.int32), np.diff(firsts, append=len(words[0])))
    if (bits := kmers.encoding.k * kmers.encoding.bits) <= _DIRECT_BITS:
        return Occurrences(rows, words[0], 1 << bits, np.zeros(len(firsts), np.int64), presence_only)
    columns = pd.factorize(words[0])[0]
    for word in words[1:]:
        codes, distinct = pd.factorize(word)
        columns = pd.factorize(columns * len(distinct) + codes)[0]
    is_shared = np.bincount(columns) > 1
    kept = is_shared[columns]
    singles = np.bincount(rows[~kept], minlength=len(firsts))
    return Occurrences(
        rows[kept], (np.cumsum(is_shared) - 1)[columns[kept]], int(is_shared.sum()), singles, presence_only
    )


def _example() -> Occurrences:
    return _occurrences(as_kmers("example", encode(["ACGTACGA", "CGTTT"], "example"), 3, False, "dna"), True)


GRAM: Operation[Occurrences, np.ndarray] = Operation("bio.kmer_distance", example=_example)


@GRAM.register
class Matmul(Strategy[Occurrences, np.ndarray]):
    """Dense tiles of the matrix, multiplied in pairs. Only the upper triangle is computed."""

    name = "matmul"

    def work(self, problem: Occurrences, target: Target) -> Work:
        count = len(problem.singles)
        products = count * (count + 512) / 2 * problem.width * (1 if problem.presence_only else 2)
        scattered = len(problem.rows) * (1 + count / 512)
        return Work(
            products=products,
            dtype=target.narrow_float,
            scattered=scattered,
            host_steps=30 * len(problem.rows),
        )

    def split(self, problem: Occurrences, budget: Budget) -> list[Piece]:
        count = len(problem.singles)
        height = min(budget.bucket(count), 512 if budget.target.prefers_cached_blocks else 4096)
        width = min(budget.bucket(problem.width, 64), 4096)

        def nbytes() -> int:
            return 48 * height * width + 16 * height * height

        while nbytes() > budget.nbytes and max(height, width) > 1:
            height, width = (height, width // 2) if width >= height else (height // 2, width)
        budget.require(nbytes())
        bands, stripes = -(-count // height), -(-problem.width // width)
        stripe, offsets = np.divmod(problem.columns, width) if stripes > 1 else (0, problem.columns)
        tiles = stripe * bands + problem.rows // height
        cells = (problem.rows % height * width + offsets).astype(np.int32)
        if stripes > 1:
            order = np.argsort(tiles.astype(np.min_scalar_type(bands * stripes)), kind="stable")
            tiles, cells = tiles[order], cells[order]
        bounds = np.searchsorted(tiles, np.arange(bands * stripes + 1))
        # Tiles of one stripe are padded alike, so that few programs are compiled.
        sizes = [bucket(most, 256) for most in np.diff(bounds).reshape(stripes, bands).max(axis=1, initial=0)]

        def tile(index: int) -> np.ndarray:
            entries = cells[bounds[index] : bounds[index + 1]]
            return np.pad(entries, (0, sizes[index // bands] - len(entries)), constant_values=-1)

        loads = [partial(tile, index) for index in range(bands * stripes)]
        options = {
            "shape": (height, width),
            "bits": problem.count_bits,
            "presence_only": problem.presence_only,
        }
        return [
            Piece(
                [loads[first + upper], loads[first + lower]],
                options,
                nbytes(),
                (upper * height, lower * height),
            )
            for first in range(0, bands * stripes, max(bands, 1))
            for upper in range(bands)
            for lower in range(upper, bands)
        ]

    @staticmethod
    def kernel(
        upper: Array, lower: Array, *, shape: tuple[int, int], bits: int, presence_only: bool
    ) -> Array:
        empty = core.zeros(shape[0] * shape[1], np.int32)
        left, right = (core.reshape(core.scatter(empty, cells, 1, "add"), shape) for cells in (upper, lower))
        if not presence_only:
            return ops.matmul(core.astype(left, np.int64), core.astype(right, np.int64).T, bits=(bits, bits))
        exact = current_target().narrow_float
        shared = core.dot(
            core.astype(left > 0, exact), core.astype(right > 0, exact), (1, 1), dtype=np.float32
        )
        return core.astype(shared, np.int32)

    def combine(self, problem: Occurrences, outputs: Outputs) -> np.ndarray:
        products = np.zeros((len(problem.singles),) * 2, np.int64)
        for piece, output in outputs:
            (top, left), block = piece.where, np.asarray(output)
            region = slice(top, top + len(block)), slice(left, left + len(block))
            block = block[tuple(map(slice, products[region].shape))]
            products[region] += block
            if top != left:
                products[region[::-1]] += block.T
        return problem.with_singles(products)


@GRAM.register
class Host(HostStrategy[Occurrences, np.ndarray]):
    """SciPy's sparse product, which wins on a CPU when few sequences share each k-mer."""

    def work(self, problem: Occurrences, target: Target) -> Work:
        sharers = np.minimum(np.bincount(problem.columns), len(problem.singles)).astype(float)
        return Work(host_calls=25, host_steps=100 * len(problem.rows) + 3 * float(sharers @ sharers))

    def run(self, problem: Occurrences) -> np.ndarray:
        from scipy import sparse

        entries = np.ones(len(problem.rows), np.int64), (problem.rows, problem.columns)
        counts = sparse.csr_array(entries, shape=(len(problem.singles), problem.width))
        if problem.presence_only:
            counts.data[:] = 1
        return problem.with_singles((counts @ counts.T).toarray())


@explainable
def kmer_distance(
    seqs: SequenceInput,
    k: int,
    metric: str = "jaccard",
    *,
    canonical: bool = False,
    alphabet: str = "auto",
    strategy: str = "auto",
) -> pd.DataFrame:
    """The distance of every sequence from every other, as a DataFrame labelled with their ids.

    "jaccard" compares the sets of k-mers, and "cosine" their counts: both give 1 - similarity. "mash"
    estimates the share of mutated letters, -ln(2j / (1 + j)) / k for the exact Jaccard index j, and at most
    1. Sequences without any k-mer are at 0 from each other and 1 from the rest. K-mers are those of
    `kmer_counts`: pass `canonical=True` if strands are unknown. `strategy` is "auto", "matmul" or "host".

    >>> kmer_distance({"a": "ACGT", "b": "ACGA"}, 2).loc["a", "b"].item()
    0.5
    """
    if metric not in METRICS:
        raise ValueError(f"bio.kmer_distance: metric is {metric!r}. Use one of {list(METRICS)}.")
    encoded = encode(seqs, "bio.kmer_distance")
    if 16 * len(encoded.spans) ** 2 > host_memory():
        raise MemoryError(
            f"bio.kmer_distance: a table for {len(encoded.spans):,} sequences is larger than this machine's "
            "memory. Pass fewer."
        )
    kmers = as_kmers("bio.kmer_distance", encoded, k, canonical, alphabet)
    products = GRAM.run(_occurrences(kmers, metric != "cosine"), strategy)
    sizes = products.diagonal().astype(float)
    distances = np.empty(products.shape)
    for rows in spans(len(sizes), 64):  # temporaries stay in cache
        distances[rows] = _distances(products[rows], sizes[rows, None], sizes, metric, k)
    np.fill_diagonal(distances, 0)
    ids = pd.Index(encoded.ids)
    return pd.DataFrame(distances, ids, ids, copy=False)


def _distances(shared: np.ndarray, left: np.ndarray, right: np.ndarray, metric: str, k: int) -> np.ndarray:
    both = left + right
    if metric == "cosine":
        distances = np.maximum(1 - shared / np.sqrt(np.maximum(left * right, 1)), 0)
    elif metric == "jaccard":
        distances = 1 - shared / np.maximum(both - shared, 1)
    else:
        with np.errstate(divide="ignore"):
            distances = np.minimum(np.log(np.maximum(both, 1) / (2 * shared)) / k, 1)
    distances[both == 0] = 0
    return distances
