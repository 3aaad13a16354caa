"""The LU factors of min(i, j) + 1, which are triangles of ones and need no pivoting."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from tpuapps import linalg
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(32, 1024, 4096, lambda n: 80 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    matrix = np.minimum.outer(np.arange(n), np.arange(n)).astype(np.float32) + 1
    yield Workload(f"LUD, {n}²", (matrix,), linalg.lu, Baseline("SciPy", scipy.linalg.lu), products=n**3 / 3)
