"""A dense matrix product."""

from collections.abc import Iterator

import numpy as np

from tpuapps import ops
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(128, 2048, 16384, lambda n: 48 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    a, b = inputs.uniform(0, 256, 2, n, n)
    yield Workload(
        f"GEMM, {n}²", (a, b), ops.matmul, Baseline("NumPy", np.matmul), quantised(ops.matmul), n**3
    )
