"""Stars and boxes in 1 to 3 dimensions, in float64, on about n cells with periodic boundaries."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import physics
from tpuapps.bench.jobs.grids import ndimage_loop
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(1 << 12, 1 << 21, 10240**2, lambda n: 100 * n)
STEPS = 6
# dimensions, radius, and whether the stencil is a whole box or only its axes
KERNELS = {
    "Heat-1D": (1, 1, False),
    "1D5P": (1, 2, False),
    "Heat-2D": (2, 1, False),
    "Box-2D9P": (2, 1, True),
    "Star-2D13P": (2, 3, False),
    "Box-2D49P": (2, 3, True),
    "Heat-3D": (3, 1, False),
    "Box-3D27P": (3, 1, True),
}


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    ours = functools.partial(physics.evolve, steps=STEPS, mode="wrap")
    for name, (dimensions, radius, is_box) in KERNELS.items():
        offsets = np.indices((2 * radius + 1,) * dimensions) - radius
        weights = inputs.random.random(offsets.shape[1:]) * (
            is_box | (np.count_nonzero(offsets, axis=0) <= 1)
        )
        grid = inputs.random.random((round(n ** (1 / dimensions)),) * dimensions)
        yield Workload(
            f"{name}, {grid.size:,} cells, {STEPS} steps",
            (grid, weights / weights.sum()),
            ours,
            Baseline("SciPy", functools.partial(ndimage_loop, steps=STEPS, mode="wrap")),
            quantised(ours),
            STEPS * grid.size * int(np.count_nonzero(weights)),
            tolerance=1e-11,
        )
