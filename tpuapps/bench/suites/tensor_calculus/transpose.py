"""Each tensor's transpose, as a new array."""

from collections.abc import Iterator

from tpuapps.bench.suites.tensor_calculus import _fields
from tpuapps.bench.workloads import Inputs, Workload

SIZES = _fields.SIZES


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield _fields.batched("Transpose", lambda xp, a: a.mT.copy(), _fields.field(inputs, n))
