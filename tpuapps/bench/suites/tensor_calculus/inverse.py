"""Each tensor's inverse."""

from collections.abc import Iterator

import numpy as np

from tpuapps import linalg
from tpuapps.bench.suites.tensor_calculus.shared import SIZES as SIZES
from tpuapps.bench.suites.tensor_calculus.shared import field
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield Workload(f"Inverse, {n:,}", (field(inputs, n),), linalg.inv, Baseline("NumPy", np.linalg.inv))
