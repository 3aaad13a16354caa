"""The widest paths: the closure under (max, min)."""

from collections.abc import Iterator

import numpy as np

from tpuapps.bench.suites.simd2.shared import closure, weights
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 16384, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    matrix = weights(inputs, "parsed_rmat_1024.txt", n, 0.01, 0, 10)
    yield closure("Max capacity", matrix, "max-min", np.maximum, np.minimum, none=-np.inf, empty=np.inf)
