"""``maxwell``, against cavity modes, Fresnel's coefficients and the fields of a line and of a dipole."""

import numpy as np
import pytest
from scipy import constants, special

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.gradients import assert_gradient
from tests.physics.helpers import assert_close, noise
from tpuapps import physics

pytestmark = pytest.mark.usefixtures("on_numpy")

C, PULSE = constants.c, physics.ricker(1e9, delay=1.5e-9)


def filtered(times, response):
    """The pulse after a system whose response to exp(iωt) is `response(ω)`."""
    dt, count = times[1], 16 * len(times)
    omega = 2 * np.pi * np.fft.rfftfreq(count, dt)
    spectrum = np.fft.rfft(PULSE(np.arange(count) * dt))
    return np.fft.irfft(np.r_[0, spectrum[1:] * response(omega[1:])], count)[: len(times)]


def misfit(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


@pytest.mark.parametrize("wall", ["pec", "pmc", "periodic"])
@pytest.mark.parametrize("ndim", [2, 3])
def test_a_mode_of_a_box_converges_at_second_order(ndim, wall):
    def error(cells):
        k = np.pi * (2 if wall == "periodic" else 1) * np.array([1, 1, ndim == 3]) / [1, 1.5, 0.5]
        shape, dx = (cells,) * ndim, np.array([1, 1.5, 0.5][:ndim]) / cells
        along, across = (np.sin, np.cos) if wall == "pmc" else (np.cos, np.sin)
        amplitudes = np.cross(k * (-1 if wall == "pmc" else 1), [0.3, 1, -2])
        mode = np.ones((3, *shape)) * amplitudes.reshape(3, *[1] * ndim)
        for c, axis in np.ndindex(3, ndim):
            x = (np.indices(shape)[axis] + (1 if axis == c else 0.5)) * dx[axis]
            mode[c] *= (along if axis == c else across)(k[axis] * x)
        omega = C / 3 * np.linalg.norm(k)
        options = {"dx": dx, "permeability": 2, "boundary": wall, "initial": mode}
        ours = physics.maxwell(np.full(shape, 4.5), duration=1.2 / omega, **options)
        return misfit(ours.E, mode * np.cos(1.2))

    assert error(16) < min(0.02, error(8) / 2**1.9)


def test_a_line_current_in_lossy_ground_converges_at_second_order():
    def error(cells):
        options = {
            "sources": [(0.05, 0.06)],
            "wavelet": PULSE,
            "receivers": [(0.17, 0.11)],
            "conductivity": 0.01,
        }
        ours = physics.maxwell(np.full((cells, cells), 2.0), dx=0.2 / cells, duration=3.5e-9, **options)

        def response(omega):
            k = omega / C * np.sqrt(2 - 0.01j / omega / constants.epsilon_0)
            return -omega * constants.mu_0 / 4 * special.hankel2(0, k * 0.13)

        assert not ours.traces[..., :2].any()
        return misfit(ours.traces[:, 0, 2], filtered(ours.times, response))

    coarse, fine = error(20), error(40)
    assert fine < 0.01
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.2)


def test_a_dipole_radiates_as_hertz_found():
    options = {"sources": [(0.01, 0.015, 0.02)], "wavelet": PULSE, "receivers": [(0.13, 0.015, 0.02)]}
    ours = physics.maxwell(
        np.ones((15, 4, 5)), dx=0.01, duration=3e-9, direction="y", absorb_width=7, **options
    )

    def response(omega):
        kr = omega / C * 0.12
        return (
            -1j
            * omega
            * constants.mu_0
            / (4 * np.pi * 0.12)
            * (1 + 1 / (1j * kr) - kr**-2)
            * np.exp(-1j * kr)
        )

    assert misfit(ours.traces[:, 0, 1], filtered(ours.times, response)) < 0.04


def test_glass_and_metal_reflect_as_fresnel_found():
    options = {"dx": 0.004, "duration": 7e-9, "sources": [0], "wavelet": PULSE, "receivers": [0.02]}
    behind = np.arange(160) >= 150
    for material, ratio in (({"permittivity": 1 + 3.0 * behind}, -1 / 3), ({"metal": behind}, -1)):
        trace = physics.maxwell(
            **{"permittivity": np.ones(160), **material}, **options, direction=(0, 1, 0)
        ).traces
        first, echo = np.array_split(trace[:, 0, 1], 2)
        assert echo.max() / first.min() == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize("direction", ["z", "x"])
def test_the_layers_return_less_than_a_thousandth(direction):
    def trace(margin):
        at = np.array([(4, 5), (1, 18)]) + margin
        options = {
            "sources": at[:1] * 0.01,
            "receivers": at[1:] * 0.01,
            "wavelet": PULSE,
            "direction": direction,
        }
        return physics.maxwell(np.ones((20 + 2 * margin,) * 2), dx=0.01, duration=3.5e-9, **options).traces

    assert misfit(trace(0), trace(40)) < 1e-3


OPTIONS = {
    "dx": 0.01,
    "dt": 1.5e-11,
    "duration": 1.2e-10,
    "absorb_width": 2,
    "sources": [(0.012, 0.02)],
    "receivers": [(0.03, 0.015)],
    "boundary": {0: ("pec", "absorbing"), 1: "absorbing"},
}


def test_frameworks_and_plans_agree_with_numpy(planned):
    options = {**OPTIONS, "wavelet": noise(8), "snapshot_every": 4}
    ours = physics.maxwell(1 + noise((5, 6), np.float32) ** 2, **options)
    with ta.config(backend="numpy", strict=False, plan_for=None):
        theirs = physics.maxwell(1 + noise((5, 6), np.float32) ** 2, **options)
    for name in ("E", "H", "traces", "snapshots"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert_close(ours.snapshots[1], ours.E)
    assert ours.E.dtype == np.float32


def test_gradients(planned):
    def loss(permittivity, conductivity, wavelet):
        result = physics.maxwell(permittivity, conductivity=conductivity, wavelet=wavelet, **OPTIONS)
        return tnp.sum(result.traces**2) + tnp.sum(result.E**2)

    assert_gradient(loss, 1 + noise((5, 6)) ** 2, 0.1 + noise((5, 6), seed=1) ** 2, noise(8))


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"largest stable step is 2\.35865e-11", {"dt": 3e-11}),
        (ValueError, "permittivity must be finite and positive", {"permittivity": -np.ones((4, 4))}),
        (ValueError, "conductivity must be finite and not negative", {"conductivity": -1}),
        (ValueError, "unknown boundary 'dirichlet'. Use 'absorbing', 'pec'", {"boundary": "dirichlet"}),
        (ValueError, "Give 3 components", {"direction": (1, 0)}),
        (ValueError, "3 components", {"initial": np.ones((4, 4))}),
        (ValueError, "outside the grid", {"receivers": [(1, 1)]}),
        (ValueError, "go together", {"sources": [(0, 0)]}),
        (TypeError, "must hold booleans", {"metal": np.ones((4, 4))}),
        (MemoryError, "Check the units", {"duration": 100}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        physics.maxwell(**{"permittivity": np.ones((4, 4)), "dx": 0.01, "duration": 1e-10, **changes})
