"""The paths least likely to hold, in an acyclic graph: the closure under (min, ×)."""

from collections.abc import Iterator

import numpy as np

from tpuapps.bench.suites.simd2.shared import closure, weights
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 16384, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    # In float64, so that the product along a long path does not underflow.
    matrix = weights(inputs, "minrp_rmat_4096.txt", n, 0.01, 0.001, 0.999, acyclic=True).astype(np.float64)
    yield closure("Min reliability", matrix, "min-mul", np.minimum, np.multiply, none=np.inf, empty=1)
