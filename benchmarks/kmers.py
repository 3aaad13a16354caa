"""All-against-all k-mer distances beside scipy.spatial.distance.pdist."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist, squareform

from benchmarks._shared import DATA, tpu_estimate
from tpuapps import bio
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.limits import MinimumWork

COUNT, LENGTH, K = 2000, 1000, 6


@functools.cache
def sequences() -> list[str]:
    """Seeded stretches of phage lambda, so that some overlap and most do not."""
    genome = bio.read(DATA / "sequences/dna/lambda_virus.fa")[0].sequence
    starts = np.random.default_rng(0).integers(len(genome) - LENGTH, size=COUNT)
    return [genome[start : start + LENGTH] for start in starts]


def scipy_peer(metric: str) -> Callable[[], Any]:
    """SciPy is handed the finished table of counts, while tpuapps starts from the letters."""
    counts = np.zeros((COUNT, 4**K))
    for row, sequence in enumerate(sequences()):
        bases = np.array(["ACGT".index(letter) for letter in sequence])
        counts[row] = np.bincount(np.convolve(bases, 4 ** np.arange(K), "valid"), minlength=4**K)
    return functools.partial(pdist, counts > 0 if metric == "jaccard" else counts, metric)


def cases() -> Iterator[Case | Figure]:
    for metric in ("jaccard", "cosine"):
        yield Case(
            f"{metric.title()} distance, {COUNT:,} sequences, k={K}",
            lambda metric=metric: bio.kmer_distance(sequences(), K, metric),
            [Peer("pdist", functools.partial(scipy_peer, metric), goal=5)],
            lambda ours, theirs: np.testing.assert_allclose(ours, squareform(theirs), atol=1e-12),
            work=MinimumWork(products=COUNT * (COUNT + 1) / 2 * 4**K),  # one triangle of the dense product
        )
    yield tpu_estimate("Jaccard distance", bio.kmer_distance, sequences(), K)
