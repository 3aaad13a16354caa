"""Gaussian elimination on a diagonally dominant matrix: the authors' Pascal matrix overflows past n = 128."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from tpuapps import linalg
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(32, 1024, 4096, lambda n: 60 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    matrix = inputs.uniform(0, 1, n, n) + n * np.eye(n, dtype=np.float32)
    arguments = matrix, matrix @ inputs.uniform(0, 1, n)
    yield Workload(
        f"Gaussian, {n}²", arguments, linalg.solve, Baseline("SciPy", scipy.linalg.solve), products=n**3 / 3
    )
