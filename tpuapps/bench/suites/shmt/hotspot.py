"""One step of the heat in a chip, at a thousandth of Rodinia's time step."""

import functools
from collections.abc import Iterator

import numpy as np

from tpuapps import physics
from tpuapps.bench.suites.formulae import RODINIA_DT, rodinia_step
from tpuapps.bench.workloads import Baseline, Inputs, Sizes, Workload, quantised

SIZES = Sizes(64, 2048, 8192, lambda n: 150 * n**2)


def workloads(n: int, inputs: Inputs) -> Iterator[Workload]:
    temp, power = inputs.uniform(323, 344, n, n), inputs.uniform(0, 1e-3, n, n)
    files = [inputs.file(f"{name}_512") for name in ("temp", "power")]
    if files[0] and files[1]:
        temp, power = (np.loadtxt(path, np.float32).reshape(512, 512) for path in files if path)
    step = functools.partial(physics.hotspot, steps=1, ambient=80, dt=RODINIA_DT / 1000)
    numpy = Baseline("NumPy", functools.partial(rodinia_step, side=0.016, dt=RODINIA_DT / 1000))
    yield Workload(f"HotSpot, {len(temp)}²", (temp, power), step, numpy, quantised(step), 5 * temp.size, 5e-7)
