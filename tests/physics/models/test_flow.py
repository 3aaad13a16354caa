import numpy as np
import pytest

import tpuapps as ta
from tests.physics.helpers import assert_close, noise
from tpuapps import physics

DX = 2 * np.pi / 16, 2 * np.pi / 24
X, Y = np.meshgrid(np.arange(16) * DX[0], np.arange(24) * DX[1], indexing="ij")
EDDIES = np.sin(X) + 2 * np.cos(2 * Y) + np.sin(X + Y)


def test_taylor_green_decay(backend, target):
    ours = physics.flow((2 * np.sin(X) * np.sin(Y)).astype(np.float32), viscosity=0.1, dx=DX, duration=2)
    decay = np.exp(-2 * 0.1 * 2)
    assert_close(ours.vorticity, (2 * decay * np.sin(X) * np.sin(Y)).astype(np.float32))
    assert_close(
        ours.velocity, (decay * np.array([np.sin(X) * np.cos(Y), -np.cos(X) * np.sin(Y)])).astype(np.float32)
    )


def test_vorticity_is_carried_by_the_flow(backend):
    # Taylor-Green vortices have no net advection, so they cannot tell its sign.
    u, v = np.cos(X + Y) / 2 - np.sin(2 * Y), -np.cos(X) - np.cos(X + Y) / 2
    rate = -u * (np.cos(X) + np.cos(X + Y)) - v * (np.cos(X + Y) - 4 * np.sin(2 * Y))
    ours = physics.flow(EDDIES, viscosity=0, dx=DX, duration=1e-7)
    np.testing.assert_allclose((ours.vorticity - EDDIES) / 1e-7, rate, atol=1e-5)
    np.testing.assert_allclose(ours.velocity, [u, v], atol=1e-6)


def test_fourth_order_in_time_and_no_loss_without_viscosity(framework):
    runs = [physics.flow(EDDIES, viscosity=0.05, dx=DX, duration=1, dt=dt) for dt in (0.05, 0.025, 0.002)]
    coarse, fine = (np.abs(run.vorticity - runs[2].vorticity).max() for run in runs[:2])
    assert [run.steps for run in runs] == [20, 40, 500]
    assert np.log2(coarse / fine) == pytest.approx(4, abs=0.2)
    inviscid = physics.flow(EDDIES, viscosity=0, dx=DX, duration=3, dt=0.01)
    assert (inviscid.vorticity**2).mean() == pytest.approx((EDDIES**2).mean(), rel=1e-6)


def test_rounds_change_nothing(monkeypatch):
    with ta.config(backend="numpy"):
        whole = physics.flow(EDDIES, viscosity=0.05, dx=DX, duration=0.3)
        monkeypatch.setattr("tpuapps.physics.models.fluids.flow.SECONDS_PER_PIECE", 1e-9)
        with ta.profile() as profile:
            cut = physics.flow(EDDIES, viscosity=0.05, dx=DX, duration=0.3)
    assert profile.steps[0].batches == cut.steps == whole.steps > 1
    assert_close(cut.vorticity, whole.vorticity)


def test_a_grid_over_the_memory_limit_goes_by_lines(backend):
    options = {"viscosity": 0.05, "dx": DX, "duration": 0.1}
    start = EDDIES[:, :-1] + noise((16, 23)) / 10
    with ta.config(backend="numpy", strict=False):
        whole = physics.flow(start, **options)
    with ta.config(memory_limit=16_000), ta.profile() as profile:
        cut = physics.flow(start, **options)
        with pytest.raises(ValueError, match="unstable"):
            physics.flow(start, **{**options, "duration": 1, "dt": 0.5})
    assert max(step.batches for step in profile.steps) > 1
    assert cut.steps == whole.steps > 1
    assert_close(cut.vorticity, whole.vorticity)
    assert_close(cut.velocity, whole.velocity)


def test_still_water_and_no_time():
    assert not physics.flow(np.zeros((4, 5), int), viscosity=1, dx=1, duration=5).vorticity.any()
    assert_close(physics.flow(EDDIES, viscosity=1, dx=DX, duration=0).vorticity, EDDIES)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("unstable. The largest stable step is 0.1", {"dt": 0.5}),
        ("2D grid", {"vorticity": np.ones(8)}),
        ("must be finite", {"vorticity": EDDIES * np.nan}),
        ("viscosity must be zero or positive", {"viscosity": -1}),
    ],
)
def test_bad_input(message, changes):
    with pytest.raises(ValueError, match=message):
        physics.flow(**{"vorticity": EDDIES, "viscosity": 0.1, "dx": DX, "duration": 1, **changes})
