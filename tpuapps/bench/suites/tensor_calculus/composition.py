"""The product of two tensors at each point."""

from collections.abc import Iterator
from typing import Any

from tpuapps.bench.suites.tensor_calculus import _fields
from tpuapps.bench.workloads import Inputs, Workload

SIZES = _fields.SIZES


def compose(xp: Any, a: Any, b: Any) -> Any:
    return a @ b


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield _fields.batched("Composition", compose, _fields.field(inputs, n), _fields.field(inputs, n))
