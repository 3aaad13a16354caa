"""The critical paths of an acyclic graph: the closure under (max, +)."""

from collections.abc import Iterator

import numpy as np

from tpuapps.bench.suites.simd2.shared import closure, weights
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 16384, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    matrix = weights(inputs, "DAG_rmat_4096.txt", n, 0.001, -10, 10, acyclic=True)
    yield closure("Longest paths", matrix, "max-plus", np.maximum, np.add, none=-np.inf, empty=0)
