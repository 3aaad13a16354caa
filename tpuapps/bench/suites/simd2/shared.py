"""What the graph applications share: their input, and a baseline for any semiring."""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from tpuapps import graph
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def rmat(inputs: Inputs, n: int, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Edges among 2^k nodes. Each picks a quadrant of the matrix k times, with R-MAT's usual odds."""
    quadrants = inputs.random.choice(
        4, (max(int(share * n * n), 2 * n), n.bit_length() - 1), p=(0.45, 0.22, 0.22, 0.11)
    )
    places = 1 << np.arange(quadrants.shape[1])
    return (quadrants >> 1) @ places, (quadrants & 1) @ places


def weights(
    inputs: Inputs, file: str, n: int, share: float, low: float, high: float, acyclic: bool = False
) -> np.ndarray:
    """A dense matrix of edge weights, with NaN for no edge: from the authors' file, or generated."""
    if path := inputs.file(file):
        listed = np.loadtxt(path, skiprows=1)
        sources, targets = listed[:, :2].astype(int).T
        values = listed[:, 2] if listed.shape[1] > 2 else np.ones(len(listed))
        declared = np.loadtxt(path, str, max_rows=1, ndmin=1)[0]  # the last nodes may have no edge
        n = int(declared) if declared.isdigit() else max(sources.max(), targets.max()) + 1
    else:
        sources, targets = rmat(inputs, n, share)
        values = inputs.uniform(low, high, len(sources))
    kept = sources < targets if acyclic else sources != targets
    matrix = np.full((n, n), np.nan, np.float32)
    matrix[sources[kept], targets[kept]] = values[kept]
    return matrix


def as_sparse(matrix: np.ndarray) -> Any:
    present = np.nonzero(~np.isnan(matrix))
    return scipy.sparse.csr_array((matrix[present], present), matrix.shape)


def closure(
    name: str, matrix: np.ndarray, semiring: str, add: np.ufunc, multiply: np.ufunc, none: float, empty: float
) -> Workload:
    """The best paths, beside Floyd-Warshall in NumPy. No path is worth `none`, staying put `empty`."""

    def floyd_warshall(_: Any) -> np.ndarray:
        best = np.where(np.isnan(matrix), np.float32(none), matrix)
        np.fill_diagonal(best, empty)
        for via in range(len(best)):
            add(best, multiply(best[:, via, None], best[via]), out=best)
        return best

    ours = functools.partial(graph.closure, semiring=semiring)
    return Workload(
        f"{name}, {len(matrix)} nodes", (as_sparse(matrix),), ours, Baseline("NumPy", floyd_warshall)
    )
