"""The product of two tensors at each point."""

from collections.abc import Iterator
from typing import Any

from tpuapps.bench.suites.tensor_calculus import shared
from tpuapps.bench.workloads import Inputs, Workload

SIZES = shared.SIZES


def compose(xp: Any, a: Any, b: Any) -> Any:
    return a @ b


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield shared.batched("Composition", compose, shared.field(inputs, n), shared.field(inputs, n))
