"""JPEG's round trip: the cosine transform of each 8 × 8 block, rounding, and the inverse."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.fft

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)
BASIS = scipy.fft.dct(np.eye(8), axis=0, norm="ortho")
_ROWS = (
    (32, 33, 51, 81, 66, 39, 34, 17), (33, 36, 48, 47, 28, 23), (51, 48, 47, 28, 23), (81, 47, 28, 23),
    (66, 28, 23), (39, 23), (34,), (17,),
)  # fmt: skip
STEPS = np.array([row + (12,) * (8 - len(row)) for row in _ROWS], float)


def round_trip(xp: Any, image: Any) -> Any:
    blocks = image.reshape(-1, 8, image.shape[1] // 8, 8).transpose(0, 2, 1, 3)
    rounded = xp.rint(BASIS @ blocks @ BASIS.T / STEPS) * STEPS
    return (BASIS.T @ rounded @ BASIS).transpose(0, 2, 1, 3).reshape(image.shape)


def _on_bands(bands: Any) -> Any:
    return round_trip(tnp, bands.reshape(-1, bands.shape[-1])).reshape(bands.shape)


def in_batches(image: np.ndarray) -> np.ndarray:
    """Each band of eight rows is independent of the others."""
    return ta.map_batches(_on_bands, image.reshape(-1, 8, image.shape[1])).reshape(image.shape)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    # Whole grey levels, or float32, would put coefficients on the ties where two programs may round apart.
    image = inputs.image(n) + inputs.random.random((n, n))
    numpy = Baseline("NumPy", functools.partial(round_trip, np))
    yield Workload(f"DCT8x8, {n}²", (image,), in_batches, numpy, products=32 * n**2)
