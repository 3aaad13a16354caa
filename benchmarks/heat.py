"""The heat equation and Rodinia's HotSpot, beside scipy.ndimage, NumPy and Devito."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks._files import random_grid
from benchmarks._shared import DATA, tpu_estimate
from tpuapps import physics
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.grids import RATE, agree, alloy, heat, ndimage_loop, plate, varying_heat

SIDE = 2048
STRICT = {"strict": True}


@functools.cache
def _chip() -> list[np.ndarray]:
    files = (DATA / "grids/hotspot" / f"{name}_512.gz" for name in ("temp", "power"))
    return [physics.read_grid(file, shape=(512, 512)).astype(np.float32) for file in files]


def _rodinia_loop(steps: int) -> Callable[[], np.ndarray]:
    temp, power = _chip()
    cell_area = (0.016 / 512) ** 2
    kelvin_per_watt = 0.001 / 3e6 / cell_area
    side, cooling = kelvin_per_watt * 0.1, kelvin_per_watt * 100 * cell_area / 0.0005
    weights = np.array([[0, side, 0], [side, 1 - 4 * side - cooling, side], [0, side, 0]])
    return lambda: ndimage_loop(temp, weights, steps, "reflect", kelvin_per_watt * power + 80 * cooling)


def cases() -> Iterator[Case | Figure]:
    u, diffusivity = plate(SIDE), alloy(SIDE)
    yield heat(u, 100, "neumann").against({"ndimage loop": 8}, config=STRICT)
    for boundary, goal in (("dirichlet", 5), ("periodic", 20)):
        yield heat(u, 2000, boundary).against({"Devito": goal}, config=STRICT)
    case = varying_heat(u, diffusivity, 300)
    yield case.against({"Devito": 1.2})
    yield case.against({"Devito": 1}, name=f"{case.name}, tensor program", config=STRICT)
    case = varying_heat(u, diffusivity, 100)
    yield case.against({"NumPy loop": 5}, name=f"{case.name}, tensor program", config=STRICT)

    if DATA.is_dir():
        loop = Peer("ndimage loop", lambda: _rodinia_loop(1000))
        yield Case(
            "HotSpot 512², 1,000 steps",
            lambda: physics.hotspot(*_chip(), steps=1000, ambient=80),
            [loop],
            agree(1e-4),
            STRICT,
        )
    options = {"diffusivity": 1.0, "dx": 1, "dt": RATE, "steps": 1000, "boundary": "neumann"}
    yield tpu_estimate("heat 4096², 1,000 steps", physics.heat, random_grid(4096), **options)
