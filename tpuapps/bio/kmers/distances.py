"""Distances between sequences from their k-mers: one product of the (sequence x k-mer) matrix with itself."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import core, ops
from tpuapps.bio.kmers.counting import Kmers, as_kmers, choose_encoding
from tpuapps.bio.kmers.occurrences import Occurrences, occurrences
from tpuapps.bio.sequences.database import encode
from tpuapps.bio.sequences.inputs import SequenceInput, is_file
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
from tpuapps.storage.text import source_name

METRICS = ("jaccard", "cosine", "mash")


def _example() -> Occurrences:
    kmers = as_kmers("example", encode(["ACGTACGA", "CGTTT"], "example"), 3, False, "dna")
    return next(occurrences([(kmers, np.arange(2))], 2, presence_only=True))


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
        weights = problem.weights
        if stripes > 1:
            order = np.argsort(tiles.astype(np.min_scalar_type(bands * stripes)), kind="stable")
            tiles, cells, weights = tiles[order], cells[order], weights if weights is None else weights[order]
        bounds = np.searchsorted(tiles, np.arange(bands * stripes + 1))
        # Tiles of one stripe are padded alike, so that few programs are compiled.
        sizes = [bucket(most, 256) for most in np.diff(bounds).reshape(stripes, bands).max(axis=1, initial=0)]

        def tile(index: int) -> tuple[np.ndarray, Any]:
            chosen = slice(bounds[index], bounds[index + 1])
            padding = 0, sizes[index // bands] - chosen.stop + chosen.start
            counts = 1 if weights is None else np.pad(weights[chosen], padding)
            return np.pad(cells[chosen], padding, constant_values=-1), counts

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
        upper: tuple[Array, Any],
        lower: tuple[Array, Any],
        *,
        shape: tuple[int, int],
        bits: int,
        presence_only: bool,
    ) -> Array:
        empty = core.zeros(shape[0] * shape[1], np.int32)
        left, right = (core.reshape(core.scatter(empty, *tile, "add"), shape) for tile in (upper, lower))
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

        weights = np.ones(len(problem.rows)) if problem.weights is None else problem.weights
        entries = weights.astype(np.int64), (problem.rows, problem.columns)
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
    canonical: bool | None = None,
    alphabet: str = "auto",
    strategy: str = "auto",
) -> pd.DataFrame:
    """The distance of every sequence from every other, as a DataFrame labelled with their ids.

    A list or dict of files gives a row for each file, whose records count together, as a genome's contigs do.

    "jaccard" compares the sets of k-mers, and "cosine" their counts: both give 1 - similarity. "mash"
    estimates the share of mutated letters, -ln(2j / (1 + j)) / k for the exact Jaccard index j, and at most
    1. Sequences without any k-mer are at NaN from each other and 1 from the rest. K-mers are those of
    `kmer_counts`. `canonical` is True by default for "mash" on DNA, as in Mash, and otherwise False.
    `strategy` is "auto", "matmul" or "host".

    >>> kmer_distance({"a": "ACGT", "b": "ACGA"}, 2).loc["a", "b"].item()
    0.5
    """
    if metric not in METRICS:
        raise ValueError(f"bio.kmer_distance: metric is {metric!r}. Use one of {list(METRICS)}.")
    if isinstance(seqs, Iterator | ValuesView | set) and not is_file(seqs):  # such as `Path.glob`
        seqs = list(seqs)
    files = _files(seqs)
    inputs = [encode(file, f"bio.kmer_distance, {name}") for name, file in files]
    inputs = inputs or [encode(seqs, "bio.kmer_distance")]
    ids = pd.Index([name for name, _ in files] or inputs[0].ids)
    if 24 * len(ids) ** 2 > host_memory():
        raise MemoryError(
            f"bio.kmer_distance: a table for {len(ids):,} sequences is larger than this machine's "
            "memory. Pass fewer."
        )
    encoding = choose_encoding("bio.kmer_distance", inputs, k, bool(canonical), alphabet)
    if canonical is None and metric == "mash":
        encoding = replace(encoding, canonical=encoding.alphabet == "dna")
    sources = [
        (Kmers(encoded.spans, encoding), np.full(len(encoded), row) if files else np.arange(len(encoded)))
        for row, encoded in enumerate(inputs)
    ]
    parts = (GRAM.run(part, strategy) for part in occurrences(sources, len(ids), metric != "cosine"))
    products = reduce(operator.iadd, parts)
    sizes = products.diagonal().astype(float)
    distances = np.empty(products.shape)
    for rows in spans(len(sizes), 64):  # temporaries stay in cache
        distances[rows] = _distances(products[rows], sizes[rows, None], sizes, metric, k)
    np.fill_diagonal(distances, 0)
    return pd.DataFrame(distances, ids, ids, copy=False)


def _files(seqs: Any) -> list[tuple[str, Any]]:
    """The label and the file of each row, if `seqs` is a collection of files."""
    is_labelled = isinstance(seqs, Mapping | pd.Series)
    if not is_labelled and not isinstance(seqs, list | tuple | np.ndarray):
        return []
    values = seqs.values() if isinstance(seqs, Mapping) else seqs
    files = list(filter(is_file, values))
    if len(files) < len(values):
        # Letters with gaps look like paths, and have an error of their own.
        if found := next((file for file in files if not isinstance(file, str) or os.path.exists(file)), None):
            raise ValueError(
                f"bio.kmer_distance: {source_name(found)} is a file, but other items are not. Pass only "
                "files or only sequences. A path needs a '.' or '/', as in './genome'."
            )
        return []
    if is_labelled:
        return [(str(label), file) for label, file in seqs.items()]
    return [(source_name(file), file) for file in seqs]


def _distances(shared: np.ndarray, left: np.ndarray, right: np.ndarray, metric: str, k: int) -> np.ndarray:
    both = left + right
    if metric == "cosine":
        distances = np.maximum(1 - shared / np.sqrt(np.maximum(left * right, 1)), 0)
    elif metric == "jaccard":
        distances = 1 - shared / np.maximum(both - shared, 1)
    else:
        with np.errstate(divide="ignore"):
            distances = np.minimum(np.log(np.maximum(both, 1) / (2 * shared)) / k, 1)
    distances[both == 0] = np.nan
    return distances
