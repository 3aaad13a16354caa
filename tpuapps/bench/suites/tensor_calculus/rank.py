"""Each tensor's rank. Rows are zeroed at random, so that every rank occurs."""

from collections.abc import Iterator

import numpy as np

from tpuapps import linalg
from tpuapps.bench.suites.tensor_calculus.shared import SIZES as SIZES
from tpuapps.bench.suites.tensor_calculus.shared import field
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    tensors = field(inputs, n) * (inputs.uniform(0, 1, n, 3, 1) < 0.7)
    yield Workload(f"Rank, {n:,}", (tensors,), linalg.matrix_rank, Baseline("NumPy", np.linalg.matrix_rank))
