import numpy as np
import pytest
from scipy import special

import tpuapps as ta
from tests.physics.helpers import in_batches
from tpuapps import physics

RUN = {"temperature": 2.4, "sweeps": 5, "seed": 2**40 + 7, "spins": "random"}


def energy(spins):
    return -sum((spins * np.roll(spins, 1, axis)).sum() for axis in range(spins.ndim)) / spins.size


def assert_mean(series, expected):
    """Within four standard errors, which come from the means of blocks."""
    blocks = series[len(series) // 5 :].reshape(20, -1).mean(axis=1)
    error = blocks.std(ddof=1) / np.sqrt(len(blocks))
    assert error < 0.01
    assert abs(blocks.mean() - expected) < 4 * error


def test_onsagers_magnetisation_and_energy(framework):
    run = physics.ising((64, 64), temperature=2.0, sweeps=2500, seed=1)
    assert_mean(run.magnetization, (1 - np.sinh(1.0) ** -4) ** 0.125)
    modulus = 2 * np.sinh(1.0) / np.cosh(1.0) ** 2
    assert_mean(
        run.energy, -(1 + 2 / np.pi * (2 * np.tanh(1.0) ** 2 - 1) * special.ellipk(modulus**2)) / np.tanh(1.0)
    )
    assert_mean(physics.ising((64, 64), temperature=4.0, sweeps=500, seed=1).magnetization, 0)


def test_a_chain_has_the_exact_energy(framework):
    assert_mean(physics.ising(512, temperature=1.5, sweeps=2000, seed=3).energy, -np.tanh(1 / 1.5))


@pytest.mark.parametrize("strategy", ["shift", "matmul"])
def test_a_seed_gives_one_run_everywhere(backend, strategy):
    with ta.config(backend="numpy"):
        theirs = physics.ising((10, 12), **RUN, strategy="shift")
    with ta.config(plan_for="tpu-v5e"):
        ours = physics.ising((10, 12), **RUN, strategy=strategy)
    np.testing.assert_array_equal(ours.spins, theirs.spins, strict=True)
    np.testing.assert_array_equal(ours.energy, theirs.energy)


@pytest.mark.parametrize("strategy", ["shift", "matmul"])
@pytest.mark.parametrize("shape", [(2, 6), (4, 6, 4)])
def test_the_series_describe_the_spins(shape, strategy):
    with ta.config(backend="numpy"):
        run = physics.ising(shape, **RUN, snapshot_every=1, strategy=strategy)
        other = physics.ising(shape, **{**RUN, "seed": 8, "temperature": 5}, strategy=strategy)
    np.testing.assert_allclose(run.energy, [energy(spins) for spins in run.snapshots])
    np.testing.assert_allclose(run.magnetization, [spins.mean() for spins in run.snapshots])
    assert (run.spins != other.spins).any()


def test_windows_give_the_same_run():
    with ta.config(backend="numpy"):
        whole, cut = physics.ising((50, 70), **RUN), in_batches(40_000, physics.ising, (50, 70), **RUN)
    for name in ("spins", "magnetization", "energy"):
        np.testing.assert_array_equal(getattr(cut, name), getattr(whole, name))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("even sides", {"shape": (7, 8)}),
        ("temperature must be zero or positive", {"temperature": -1}),
        ("only 1 and -1", {"spins": np.eye(8)}),
        ("limit", {"shape": (2**20, 2**20)}),
    ],
)
def test_bad_input(message, changes):
    with pytest.raises(ValueError, match=message):
        physics.ising(**{"shape": (8, 8), **RUN, **changes})
