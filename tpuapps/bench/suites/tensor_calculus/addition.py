"""The sum of two tensor fields."""

from collections.abc import Iterator

from tpuapps.bench.suites.tensor_calculus import shared
from tpuapps.bench.workloads import Inputs, Workload

SIZES = shared.SIZES


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield shared.batched("Addition", lambda xp, a, b: a + b, shared.field(inputs, n), shared.field(inputs, n))
