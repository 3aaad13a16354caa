"""A 3 × 3 box blur."""

import functools
from collections.abc import Iterator

from scipy import ndimage

from tpuapps import physics
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    blur = functools.partial(physics.uniform_filter, size=3, mode="mirror")
    baseline = Baseline("SciPy", functools.partial(ndimage.uniform_filter, size=3, mode="mirror"))
    yield Workload(f"Mean, {n}²", (inputs.image(n),), blur, baseline, quantised(blur), 9 * n**2)
