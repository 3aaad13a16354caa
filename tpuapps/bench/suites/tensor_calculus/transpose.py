"""Each tensor's transpose, as a new array."""

from collections.abc import Iterator

from tpuapps.bench.suites.tensor_calculus import shared
from tpuapps.bench.workloads import Inputs, Workload

SIZES = shared.SIZES


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield shared.batched("Transpose", lambda xp, a: a.mT.copy(), shared.field(inputs, n))
