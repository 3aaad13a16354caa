"""The distances to the 10 nearest of n points, for n queries in n dimensions."""

from collections.abc import Iterator

import numpy as np
import scipy.spatial

from tpuapps import linalg
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 16384, lambda n: 60 * n**2)


def by_all_distances(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    return np.sort(scipy.spatial.distance.cdist(queries, points))[:, :10]


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    arguments = tuple(inputs.uniform(0, 10, 2, n, n))
    baseline = Baseline("SciPy", by_all_distances)
    yield Workload(
        f"kNN, {n} points", arguments, lambda a, b: linalg.knn(a, b, k=10)[0], baseline, products=n**3
    )
