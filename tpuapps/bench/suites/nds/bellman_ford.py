"""Three rounds of Bellman-Ford on a matrix of distances."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import ops
from tpuapps.bench.suites.nds.shared import from_disk, iterated, sweeps
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 4096, 65536, lambda n: 16 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    lengths = inputs.uniform(1, 100, n, n)
    np.fill_diagonal(lengths, 0)
    start = lengths[0].copy()
    yield from_disk(
        f"Bellman-Ford, {n} nodes",
        inputs,
        lengths,
        lambda a: iterated(a, start, functools.partial(ops.semiring_matmul, semiring="min-plus")),
        lambda a: sweeps(a, start, lambda best, block: (best[:, None] + block).min(axis=0)),
    )
