"""Each tensor's triangular factor, by Householder reflections."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import linalg
from tpuapps.bench.suites.tensor_calculus.shared import SIZES as SIZES
from tpuapps.bench.suites.tensor_calculus.shared import field
from tpuapps.bench.workloads import Baseline, Inputs, Workload


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    yield Workload(
        f"Householder, {n:,}",
        (field(inputs, n),),
        lambda tensors: linalg.qr(tensors, mode="r")[0],
        Baseline("NumPy", functools.partial(np.linalg.qr, mode="r")),
        answer=np.abs,  # the sign of each row is a convention
    )
