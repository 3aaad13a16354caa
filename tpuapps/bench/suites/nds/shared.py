"""Putting one array on disk in both layouts."""

from collections.abc import Callable
from typing import Any

import numpy as np

import tpuapps as ta
from tpuapps import storage
from tpuapps.bench.workloads import Baseline, Inputs, Workload

BLOCKS, STEPS = 4, 3


def from_disk(
    name: str,
    inputs: Inputs,
    array: np.ndarray,
    ours: Callable[[Any], Any],
    theirs: Callable[[Any], Any],
    products: float = 0,
) -> Workload:
    tiled = storage.save(inputs.scratch / "tiled", array)
    path = inputs.scratch / "row-major.npy"
    np.save(path, array)
    baseline = Baseline("NumPy, SciPy", lambda _: theirs(np.load(path, mmap_mode="r")))
    # Each side opens its file in each call, so nothing stays in memory from the call before.
    return Workload(
        name, (tiled.path,), lambda at: ours(storage.open(at)), baseline, products=products, tolerance=1e-4
    )


def iterated(matrix: Any, vector: np.ndarray, step: Callable[[np.ndarray, Any], Any]) -> np.ndarray:
    """Replace `vector` by `step(vector, matrix)` several times. A product cuts a stored matrix up itself."""
    for _ in range(STEPS):
        vector = step(vector, matrix)
    return vector


def sweeps(matrix: Any, vector: np.ndarray, step: Callable[[np.ndarray, np.ndarray], Any]) -> np.ndarray:
    """The same for NumPy, which is given the matrix in blocks of columns."""
    columns = ta.spans(matrix.shape[1], matrix.shape[1] // BLOCKS)
    return iterated(matrix, vector, lambda x, a: np.concatenate([step(x, a[:, block]) for block in columns]))
