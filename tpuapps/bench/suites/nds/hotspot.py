"""Four steps of the conduction in HotSpot's chip."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import physics
from tpuapps.bench.jobs.grids import ndimage_loop
from tpuapps.bench.suites.nds.shared import from_disk
from tpuapps.bench.workloads import Inputs, Sizes, Workload

SIZES = Sizes(128, 2048, 65536, lambda n: 48 * n**2)
WEIGHTS = np.array([[0, 0.136533, 0], [0.136533, 0.453868, 0.136533], [0, 0.136533, 0]])
STEPS = 4


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    ours = functools.partial(physics.evolve, weights=WEIGHTS, steps=STEPS, mode="nearest")
    yield from_disk(
        f"HotSpot, {n}²",
        inputs,
        inputs.uniform(323, 344, n, n),
        ours,
        functools.partial(ndimage_loop, weights=WEIGHTS, steps=STEPS, mode="nearest"),
        5 * STEPS * n**2,
    )
