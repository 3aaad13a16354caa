"""How often each byte occurs."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import ops
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload

SIZES = Sizes(64, 4096, 8192, lambda n: 20 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    values = inputs.random.integers(0, 256, n * n, np.uint8)
    numpy = Baseline("NumPy", functools.partial(np.bincount, minlength=256))
    yield Workload(
        f"Histogram, {n}²", (values,), functools.partial(ops.segment_count, num_segments=256), numpy
    )
