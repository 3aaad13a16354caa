"""The distances from 64 queries to their 10 nearest rows."""

from collections.abc import Iterator

import numpy as np
import scipy.spatial

from tpuapps import linalg
from tpuapps.bench.suites.nds.shared import from_disk
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 2048, 65536, lambda n: 32 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    queries = inputs.uniform(0, 10, 64, n)
    yield from_disk(
        f"kNN, {n}²",
        inputs,
        inputs.uniform(0, 10, n, n),
        lambda points: linalg.knn(points, queries, 10).distances,
        lambda points: np.sort(scipy.spatial.distance.cdist(queries, points))[:, :10],
        64 * n**2,
    )
