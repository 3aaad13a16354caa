"""The principal values of symmetric tensors."""

from collections.abc import Iterator

import numpy as np

from tpuapps import linalg
from tpuapps.bench.suites.tensor_calculus.shared import SIZES as SIZES
from tpuapps.bench.suites.tensor_calculus.shared import field
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    tensors = field(inputs, n)
    baseline = Baseline("NumPy", np.linalg.eigvalsh)
    yield Workload(f"Eigenvalues, {n:,}", (tensors + tensors.mT,), linalg.principal_values, baseline)
