"""What the strategies with a Numba kernel share: two-dimensional host arrays, cut into bands of rows."""

import math
from typing import Any

import numpy as np

from tpuapps.runtime import UnsupportedError, cores, spans

_POINTS_PER_THREAD = 1 << 17


def require_2d(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise UnsupportedError("the Numba kernel is for two dimensions")


def row_bands(shape: tuple[int, ...], sharers: int = 1) -> list[slice]:
    """A band of rows for each core that the grid keeps busy, if so many grids share the cores."""
    threads = max(1, min(cores() // sharers, math.prod(shape) // _POINTS_PER_THREAD, shape[0] // 64))
    return spans(shape[0], -(-shape[0] // threads))


def on_host(array: Any) -> np.ndarray:
    """A native kernel's input in the one layout that it is compiled for: contiguous and writable."""
    return np.require(np.asarray(array), None, ["C", "W", "E"])
