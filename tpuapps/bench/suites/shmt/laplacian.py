"""The Laplacian along the diagonals."""

import functools
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from tpuapps import physics
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)
WEIGHTS = np.array([[2, 0, 2], [0, -8, 0], [2, 0, 2]], np.float32)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    ours = functools.partial(physics.correlate, mode="mirror")
    baseline = Baseline("SciPy", functools.partial(ndimage.correlate, mode="mirror"))
    yield Workload(f"Laplacian, {n}²", (inputs.image(n), WEIGHTS), ours, baseline, quantised(ours), 5 * n**2)
