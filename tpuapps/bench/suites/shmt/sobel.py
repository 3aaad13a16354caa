"""Edge strength: the mean magnitude of the two Sobel derivatives."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage

from tpuapps import physics
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)


def edges(library: Any, image: np.ndarray, **options: Any) -> np.ndarray:
    down, across = (library.sobel(image, axis, mode="mirror", **options) for axis in (0, 1))
    return (abs(down) + abs(across)) / 2


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    ours, baseline = functools.partial(edges, physics), Baseline("SciPy", functools.partial(edges, ndimage))
    yield Workload(f"Sobel, {n}²", (inputs.image(n),), ours, baseline, quantised(ours), 12 * n**2)
