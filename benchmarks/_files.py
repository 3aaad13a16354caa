"""Scratch files, and values to fill them with."""

import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np

_serial = itertools.count()


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="tpuapps-benchmark-")


def new_path(suffix: str = ".zarr") -> Path:
    return Path(_temporary().name, f"{next(_serial)}{suffix}")


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random(shape, np.float32)


@functools.cache
def random_grid(side: int, seed: int = 0) -> np.ndarray:
    return uniform(side, side, seed=seed)
