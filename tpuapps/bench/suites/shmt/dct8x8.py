"""JPEG's round trip: the cosine transform of each 8 × 8 block, rounding, and the inverse."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.fft

from tpuapps.bench.workloads import Inputs, Sizes, Workload, written_once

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


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    # Whole grey levels, or float32, would put coefficients on the ties where two programs may round apart.
    image = inputs.image(n) + inputs.random.random((n, n))
    yield Workload(f"DCT8x8, {n}²", (image,), *written_once(round_trip), products=32 * n**2)
