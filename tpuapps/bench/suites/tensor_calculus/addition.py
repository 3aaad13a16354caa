"""The sum of two tensor fields."""

from collections.abc import Iterator

from tpuapps.bench.suites.tensor_calculus import _fields
from tpuapps.bench.workloads import Inputs, Workload

SIZES = _fields.SIZES


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield _fields.batched(
        "Addition", lambda xp, a, b: a + b, _fields.field(inputs, n), _fields.field(inputs, n)
    )
