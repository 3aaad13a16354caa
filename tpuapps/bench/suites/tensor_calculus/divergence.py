"""The divergence of a tensor field on a cube of about n points."""

from collections.abc import Iterator

import numpy as np

from tpuapps import physics
from tpuapps.bench.suites.tensor_calculus.shared import SIZES as SIZES
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def with_numpy(stress: np.ndarray) -> np.ndarray:
    return np.sum([np.gradient(row, axis=1 + axis) for axis, row in enumerate(stress)], axis=0)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    side = round(n ** (1 / 3))
    stress = inputs.uniform(-1, 1, 3, 3, side, side, side)
    yield Workload(f"Divergence, {side}³", (stress,), physics.divergence, Baseline("NumPy", with_numpy))
