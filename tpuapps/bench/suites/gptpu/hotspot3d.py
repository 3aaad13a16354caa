"""One step of the heat in a chip of eight layers."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import physics
from tpuapps.bench.suites.formulae import RODINIA_DT, rodinia_step
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(32, 1024, 8192, lambda n: 500 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    temp, power = inputs.uniform(320, 340, n, n, 8), inputs.uniform(0, 1, n, n, 8)
    files = [inputs.file(f"{name}_64x8") for name in ("temp", "power")]
    if files[0] and files[1]:
        temp, power = (np.loadtxt(path, np.float32).reshape(64, 64, 8) for path in files if path)
    side = 0.016 * len(temp) / 1024  # GPTPU keeps the cell of a 1024² chip at every size
    step = functools.partial(physics.hotspot, steps=1, ambient=80, chip_size=(side, side))
    numpy = Baseline("NumPy", functools.partial(rodinia_step, side=side, dt=RODINIA_DT))
    yield Workload(f"HotSpot3D, {len(temp)}² × 8", (temp, power), step, numpy, quantised(step), 7 * temp.size)
