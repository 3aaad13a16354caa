"""``elastic``, against plane waves, Rayleigh's wave and the fields of a line force and of an explosion."""

import numpy as np
import pytest
from scipy import special

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.gradients import assert_gradient
from tests.physics.helpers import noise
from tests.physics.models.test_maxwell import PULSE, filtered, misfit
from tpuapps import physics

pytestmark = pytest.mark.usefixtures("on_numpy")


@pytest.mark.parametrize("order", [2, 4, 6])
def test_plane_waves_converge_at_the_order_of_the_differences(order):
    def error(cells):
        x = 2 * np.pi / cells * np.indices((cells, cells)).sum(axis=0) + np.pi / cells
        p, s, dt = np.array([np.cos(x), np.cos(x)]), np.array([np.sin(x), -np.sin(x)]), 0.02
        options = {
            "dx": 2 * np.pi / cells,
            "dt": dt,
            "duration": 25 * dt,
            "boundary": "periodic",
            "order": order,
        }
        ours = physics.elastic(np.full(x.shape, 2.0), 1, 3, initial=p + s, **options)
        # The frequency that leapfrog gives with exact derivatives, which leaves the error in space.
        p_phase, s_phase = 50 * np.arcsin(np.sqrt(2) * np.array([2, 1]) * dt / 2)
        return misfit(ours.velocity, p * np.cos(p_phase) + s * np.cos(s_phase))

    assert np.log2(error(12) / error(24)) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("direction", [None, (1, 0)])
def test_point_sources_converge_at_second_order(one_framework, direction):
    vp, vs, density, r = 4e8, 2.5e8, 3.0, 0.2

    def response(omega):
        """The velocity along the line from the source, which is that of the force."""
        p, s = omega / vp * r, omega / vs * r
        if direction is None:
            return -1j * omega / vp * special.hankel2(1, p) / (4 * density * vp**2)
        far = special.hankel2(0, p) / vp**2
        return (
            omega
            / 4
            / density
            * (far - special.hankel2(1, p) / p / vp**2 + special.hankel2(1, s) / s / vs**2)
        )

    def error(cells):
        options = {
            "sources": [(0.04, 0.04)],
            "wavelet": PULSE,
            "receivers": [(0.24, 0.04)],
            "absorb_width": 12,
            "cross_damping": 0,
        }
        model = np.full((cells, cells // 3), vp)
        ours = physics.elastic(
            model, vs, density, dx=0.3 / cells, duration=3.5e-9, direction=direction, **options
        )
        return misfit(ours.traces[:, 0, 0], filtered(ours.times, response))

    coarse, fine = error(15), error(30)
    assert fine < 0.03
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize("order", [2, 4])
def test_a_free_surface_carries_rayleighs_wave(order):
    """A standing wave in a Poisson solid, in which it travels at 0.9194 of the speed of shear."""
    speed = np.sqrt(2 - 2 / np.sqrt(3))
    p, s = np.sqrt(1 - speed**2 / 3), np.sqrt(1 - speed**2)

    def error(cells):
        dx = 2 * np.pi / cells
        z, x = (np.indices((4 * cells, cells)) + 0.5) * dx
        down = (p * np.exp(-p * (z + dx / 2)) - 2 * p / (1 + s * s) * np.exp(-s * (z + dx / 2))) * np.cos(x)
        along = (np.exp(-p * z) - 2 * p * s / (1 + s * s) * np.exp(-s * z)) * np.sin(x + dx / 2)
        options = {
            "boundary": {0: ("free", "rigid"), 1: "periodic"},
            "initial": (down, along),
            "order": order,
        }
        ours = physics.elastic(np.full(z.shape, 3**0.5), 1, 1, dx=dx, duration=4.5 / speed, **options)
        mode = np.array([down, along])
        return abs(np.vdot(ours.velocity, mode) / np.vdot(mode, mode) - np.cos(4.5))

    coarse, fine = error(16), error(32)
    assert fine < 0.03
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.3)


def test_water_over_rock_reflects_by_their_impedances_and_carries_no_shear():
    is_rock = np.arange(200)[:, None].repeat(2, 1) >= 140
    materials = np.where(is_rock, 3000.0, 1500), 1700.0 * is_rock, np.where(is_rock, 2500, 1000)
    bump = np.exp(-(((np.arange(200) - 70) / 8) ** 2))[:, None]
    options = {"boundary": {0: "absorbing", 1: "periodic"}, "initial": (bump, 0), "receivers": [(100, 0)]}
    shot = physics.elastic(*materials, dx=1, duration=0.09, **options)
    assert shot.traces.min() / shot.traces.max() == pytest.approx((1.5 - 7.5) / (1.5 + 7.5), rel=0.01)
    assert not shot.stress[2, :140].any()


def test_air_over_rock_is_stable():
    is_rock = np.arange(12)[:, None].repeat(6, 1) >= 5
    materials = np.where(is_rock, 4000.0, 340), 2300.0 * is_rock, np.where(is_rock, 2600, 0.3)
    shot = physics.elastic(
        *materials, dx=1, duration=0.005, boundary="rigid", initial=noise((2, 12, 6)) * ~is_rock
    )
    assert np.abs(shot.velocity).max() < 20


def test_waves_that_a_soft_layer_guides_do_not_grow_in_the_absorbing_ones(one_framework):
    is_soft = np.arange(20)[:, None].repeat(4, 1) < 4
    materials = np.where(is_soft, 1500, 4000).astype(np.float32), np.where(is_soft, 300, 2300), 2000
    options = {"boundary": {0: ("free", "absorbing"), 1: "absorbing"}, "initial": noise((2, 20, 4))}
    assert np.abs(physics.elastic(*materials, dx=10, duration=5, **options).velocity).max() < 1


def test_gradients(planned):
    def loss(vp, vs, density, wavelet):
        options = {"sources": [(1.2, 2)], "direction": (1, 0.5), "receivers": [(3, 1.5)], "absorb_width": 2}
        boundary = {0: ("free", "absorbing"), 1: "periodic"}
        shot = physics.elastic(
            vp, vs, density, dx=1, dt=0.1, duration=0.8, wavelet=wavelet, boundary=boundary, **options
        )
        return tnp.sum(shot.traces**2) + tnp.sum(shot.stress**2)

    vp, vs, density = np.random.default_rng(0).random((3, 5, 6))
    assert_gradient(loss, 3 + vp, 1 + vs, 1 + density, noise(8))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("largest stable step is 0.303045", {"dt": 0.31}),
        ("bulk modulus is negative", {"vs": 1.9}),
        ("density must be finite and positive", {"density": 0}),
        ("must have 2 dimensions", {"vp": np.ones(4)}),
        ("order must be 2, 4 or 6", {"order": 3}),
        ("Use 'absorbing', 'free', 'rigid'", {"boundary": physics.Dirichlet(1)}),
    ],
)
def test_bad_input(message, changes):
    with pytest.raises(ValueError, match=message):
        physics.elastic(
            **{"vp": np.full((4, 4), 2), "vs": 1, "density": 1, "dx": 1, "duration": 1, **changes}
        )


def test_a_traced_model_is_checked_too():
    def run(vs, dt=0.1):
        return physics.elastic(np.full((4, 4), 2), vs, 1, dx=1, duration=0.2, dt=dt, boundary="free").velocity

    with pytest.raises(ValueError, match="bulk modulus is negative"):
        ta.jit(run)(np.full((4, 4), 1.9))
