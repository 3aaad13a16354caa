"""Alignment, search, mapping, k-mers and motifs, on seeded random sequences."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.sweeps import Draw, Point
from tpuapps import bio

DNA, PROTEIN = "ACGT", "ARNDCQEGHILKMFPSTWYV"


def sequences(letters: str, count: int, length: int, seed: int = 0) -> list[str]:
    codes = np.random.default_rng(seed).choice(np.frombuffer(letters.encode(), np.uint8), (count, length))
    return [row.tobytes().decode() for row in codes]


def pairs(function: Any, letters: str, queries: int, targets: int, length: int, **options: Any) -> Any:
    sides = sequences(letters, queries, length), sequences(letters, targets, length, seed=1)
    return functools.partial(function, *sides, **options)


def search(queries: int, targets: int) -> Callable[..., Any]:
    database = sequences(PROTEIN, targets, 200)
    return functools.partial(bio.search, database[:queries], database)


def mapping(reads: int, length: int) -> Callable[..., Any]:
    (genome,) = sequences(DNA, 1, length)
    starts = np.random.default_rng(1).integers(length - 100, size=reads)
    return functools.partial(bio.map_reads, [genome[start : start + 100] for start in starts], genome)


def on_dna(function: Any, count: int, length: int, *arguments: Any) -> Callable[..., Any]:
    return functools.partial(function, sequences(DNA, count, length), *arguments)


def same(ours: Any, theirs: Any) -> None:
    if isinstance(ours, pd.DataFrame | pd.Series):
        assert ours.equals(theirs)
    else:
        np.testing.assert_array_equal(ours, theirs)


def points(draw: Draw) -> Iterator[Point]:
    def point(
        name: str, strategies: str, prepare: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Point:
        return Point(name, functools.partial(prepare, *arguments, **options), strategies.split(), same)

    for _ in range(6):
        letters, mode = draw.choice([(PROTEIN, "local"), (PROTEIN, "local"), (DNA, "global")])
        length = draw.size(50, 1000)
        shape = (*draw.shape(2, 1, 3e7 / length**2), length)
        name = "{} scores, {} × {} of {}".format(mode, *shape)
        yield point(name, "native gather wavefront", pairs, bio.scores, letters, *shape, mode=mode)
    length = draw.size(200, 2000)
    yield point(f"alignment of {length}", "gather wavefront", pairs, bio.align, DNA, 1, 1, length)
    for _ in range(2):
        queries, targets = draw.size(1, 16), draw.size(20, 500)
        yield point(f"search, {queries} in {targets}", "native gather conv", search, queries, targets)
    for _ in range(3):
        length = draw.size(2000, 1e6)
        reads = draw.size(2, min(5e6 / length, 200))
        yield point(f"mapping, {reads} reads to {length:,}", "scatter gather conv", mapping, reads, length)
    for _ in range(6):
        length, k = draw.size(1e4, 1e6), draw.size(3, 40)
        strategies = "host scatter" + " sort" * (length < 3e5) + " matmul" * (k <= 5)
        yield point(f"{k}-mers of {length:,}", strategies, on_dna, bio.kmer_counts, 1, length, k)
    for _ in range(4):
        count, k = draw.size(20, 800), draw.size(3, 11)
        yield point(f"distances of {count}, k={k}", "host matmul", on_dna, bio.kmer_distance, count, 500, k)
    for _ in range(3):
        length, motifs = draw.size(1e4, 1e6), draw.size(1, 16)
        patterns = sequences("ACGTRY", motifs, 12)
        yield point(
            f"{motifs} motifs in {length:,}", "conv shift", on_dna, bio.scan_motifs, 1, length, patterns
        )
