"""The square of a matrix."""

from collections.abc import Iterator

from tpuapps import ops
from tpuapps.bench.suites.nds.shared import from_disk
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 2048, 65536, lambda n: 40 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield from_disk(
        f"GEMM, {n}²", inputs, inputs.uniform(0, 1, n, n), lambda a: ops.matmul(a, a), lambda a: a @ a, n**3
    )
