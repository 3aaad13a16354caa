"""A clamped convolution with a 7 × 6 filter anchored at (3, 4), which the baseline does by FFT."""

import functools
from collections.abc import Iterator

import numpy as np
from scipy import signal

from tpuapps import physics
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)
ROWS = "DCD011", "078280", "591BB3", "EE8B03", "68ED0A", "ABE120", "5F7517"
FILTER = np.array([[int(digit, 16) for digit in row] for row in ROWS], np.float32)


def by_fft(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return signal.fftconvolve(np.pad(values, ((3, 3), (1, 4)), "edge"), weights, "valid")


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    values = np.floor(inputs.uniform(0, 16, n, n))
    ours = functools.partial(physics.convolve, mode="nearest", origin=(0, 1))
    yield Workload(
        f"FFT, {n}²", (values, FILTER), ours, Baseline("SciPy", by_fft), quantised(ours), 42 * n**2
    )
