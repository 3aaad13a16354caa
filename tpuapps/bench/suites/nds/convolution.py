"""A separable convolution of radius 8."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage

from tpuapps import physics
from tpuapps.bench.suites.nds.shared import from_disk
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 2048, 65536, lambda n: 48 * n**2)
TAPS = np.hanning(19)[1:-1] / 9


def tiled(image: Any) -> np.ndarray:
    return physics.correlate1d(physics.correlate1d(image, TAPS, 0), TAPS, 1)


def row_major(image: np.ndarray) -> np.ndarray:
    return ndimage.correlate1d(ndimage.correlate1d(image, TAPS, 0), TAPS, 1)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield from_disk(f"Convolution, {n}²", inputs, inputs.image(n), tiled, row_major, 34 * n**2)
