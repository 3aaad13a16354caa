import numpy as np
import pytest

import tpuapps as ta
from tests.physics.helpers import STRATEGIES, assert_close, noise
from tpuapps import physics

RODINIA_STEP = 0.001 * 0.5 * 0.0005 * 1.75e6 / 3e6


def rodinia(temp, power, steps, dt=RODINIA_STEP):
    """Rodinia's update, in float64."""
    height, width = 0.016 / temp.shape[0], 0.016 / temp.shape[1]
    capacitance = 0.5 * 1.75e6 * 0.0005 * width * height
    vertical = 0.0005 / (100 * width * height) / (temp.shape[2] if temp.ndim == 3 else 1)
    resistances = [height / (2 * 100 * 0.0005 * width), width / (2 * 100 * 0.0005 * height), vertical]
    temp = temp.astype(float)
    for _ in range(steps):
        flow = power + (80 - temp) / vertical
        for axis, size in enumerate(temp.shape):
            both = (np.take(temp, np.arange(size) + step, axis, mode="clip") for step in (-1, 1))
            flow += (sum(both) - 2 * temp) / resistances[axis]
        temp = temp + dt / capacitance * flow
    return temp


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", [(9, 14), (6, 5, 4)])
def test_matches_rodinia(strategy, shape):
    temp, power = 320 + 5 * noise(shape), noise(shape, seed=1) ** 2
    assert_close(
        physics.hotspot(temp, power, steps=21, ambient=80, dt=1e-4, strategy=strategy),
        rodinia(temp, power, 21, 1e-4),
    )


@pytest.fixture(scope="module")
def chip_512(data):
    files = (data / "grids/hotspot" / f"{name}_512.gz" for name in ("temp", "power"))
    temp, power = (physics.read_grid(file, shape=(512, 512)).astype(np.float32) for file in files)
    return temp, power, rodinia(temp, power, 40).astype(np.float32)


def test_rodinias_512_chip(chip_512, framework, target):
    temp, power, theirs = chip_512
    assert np.abs(theirs - temp).max() > 0.1
    assert_close(physics.hotspot(temp, power, steps=40, ambient=80), theirs, roundings=60)


def test_rodinias_3d_chip(data, framework):
    files = (data / "grids/hotspot3d" / f"{name}_64x8" for name in ("temp", "power"))
    temp, power = (physics.read_grid(file, shape=(64, 64, 8)) for file in files)
    assert_close(physics.hotspot(temp, power, steps=30, ambient=80), rodinia(temp, power, 30), roundings=200)


@pytest.mark.parametrize("strategy", ["spectral", "matmul", "host"])
@pytest.mark.parametrize("shape", [(9, 14), (6, 5, 4)])
def test_the_steady_state_is_where_stepping_ends(strategy, shape):
    power = noise(shape) ** 2
    steady = physics.hotspot_steady(power, ambient=80, strategy=strategy)
    assert_close(rodinia(steady, power, 1, 1e-4), steady)
    np.testing.assert_allclose(
        physics.hotspot(np.full(shape, 300), power, steps=10**7, ambient=80), steady, rtol=1e-9
    )


def test_a_chip_without_power_settles_at_45_degrees_celsius():
    idle = np.zeros((4, 4))
    np.testing.assert_allclose(physics.hotspot_steady(idle), 273.15 + 45)
    np.testing.assert_allclose(physics.hotspot(idle + 330, idle, steps=10**7), 273.15 + 45)


def test_int8_stays_close(backend):
    temp, power = 320 + 5 * noise((16, 16), np.float32), noise((16, 16), np.float32) ** 2
    error = np.abs(
        physics.hotspot(temp, power, steps=1, dt=1e-4, ambient=80, precision="int8")
        - rodinia(temp, power, 1, 1e-4)
    )
    assert 1e-3 < error.max() < 0.3


def test_rodinias_step_is_unstable_on_a_fine_grid():
    fine = np.broadcast_to(np.float32(320), (1400, 1400))
    with pytest.raises(ValueError, match=r"largest stable step is 1\.428"):
        physics.hotspot(fine, 0.0, steps=1, dt=RODINIA_STEP)
    with pytest.warns(UserWarning, match="unstable"):
        ta.explain(physics.hotspot, fine, 0.0, steps=1)


def test_bad_input():
    with pytest.raises(ValueError, match=r"power has shape \(2, 2\)"):
        physics.hotspot(np.eye(3), np.eye(2), steps=1)
    with pytest.raises(ValueError, match="rows, columns"):
        physics.hotspot_steady(np.ones(9))
    with pytest.raises(ValueError, match="chip_size must be positive"):
        physics.hotspot_steady(np.eye(3), chip_size=(0, 1))
