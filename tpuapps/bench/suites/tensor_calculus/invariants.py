"""The principal invariants: the coefficients of each tensor's characteristic polynomial."""

from collections.abc import Iterator

import numpy as np

from tpuapps import linalg
from tpuapps.bench.suites.tensor_calculus.shared import SIZES as SIZES
from tpuapps.bench.suites.tensor_calculus.shared import field
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def with_numpy(tensors: np.ndarray) -> np.ndarray:
    trace, trace_of_square = np.einsum("nii->n", tensors), np.einsum("nij,nji->n", tensors, tensors)
    return np.stack([trace, (trace**2 - trace_of_square) / 2, np.linalg.det(tensors)], axis=1)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    baseline = Baseline("NumPy", with_numpy)
    yield Workload(
        f"Invariants, {n:,}", (field(inputs, n),), lambda a: linalg.invariants(a).principal, baseline
    )
