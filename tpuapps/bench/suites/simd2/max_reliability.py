"""The paths most likely to hold: the closure under (max, ×)."""

from collections.abc import Iterator

import numpy as np

from tpuapps.bench.suites.simd2.shared import closure, weights
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(64, 1024, 16384, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    matrix = weights(inputs, "maxrp_rmat_4096.txt", n, 0.01, 0.001, 0.999)
    yield closure("Max reliability", matrix, "max-mul", np.maximum, np.multiply, none=0, empty=1)
