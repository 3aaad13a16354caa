"""A cube times a vector, and its contraction with a matrix."""

import functools
from collections.abc import Iterator

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.suites.nds.shared import from_disk
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(32, 256, 2048, lambda n: 40 * n**3)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    cube = inputs.uniform(0, 1, n, n, n)
    for name, other in (("Tensor times vector", cube[0, 0]), ("Tensor contraction", cube[0])):
        ours = functools.partial(ta.map_batches, tnp.matmul, shared=(other,))
        yield from_disk(f"{name}, {n}³", inputs, cube, ours, other.__rmatmul__, n**2 * other.size)
