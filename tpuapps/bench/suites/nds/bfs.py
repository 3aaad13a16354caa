"""Three levels of breadth-first search on an adjacency matrix."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import ops
from tpuapps.bench.suites.nds.shared import from_disk, iterated, sweeps
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 4096, 65536, lambda n: 12 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    edges = (inputs.uniform(0, n, n, n) < 4) | np.eye(n, dtype=bool)
    start = np.arange(n) == 0
    yield from_disk(
        f"BFS, {n} nodes",
        inputs,
        edges,
        lambda a: iterated(a, start, functools.partial(ops.semiring_matmul, semiring="or-and")),
        lambda a: sweeps(a, start, lambda seen, block: (seen[:, None] & block).any(axis=0)),
    )
