"""``lattice_boltzmann``, against closed forms, Ghia's cavity, and the cylinder of Schäfer and Turek."""

import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import tpuapps.numpy as tnp
from tests.gradients import assert_gradient
from tests.physics.helpers import noise
from tests.physics.models.test_maxwell import misfit
from tpuapps import physics
from tpuapps.physics import Dirichlet

pytestmark = pytest.mark.usefixtures("on_numpy")

# Table 1 of Ghia, Ghia and Shin, J. Comput. Phys. 48 (1982), as OpenLB's example cavity2d gives it: the
# velocity along the lid, on the vertical centre line, at a Reynolds number of 100.
GHIA_Y = np.array([125, 124, 123, 122, 109, 94, 79, 64, 58, 36, 22, 13, 9, 8, 7]) / 128
GHIA_U = [0.84123, 0.78871, 0.73722, 0.68717, 0.23151, 0.00332, -0.13641, -0.20581, -0.21090, -0.15662]
GHIA_U += [-0.10150, -0.06434, -0.04775, -0.04192, -0.03717]
# Case 2D-1 of Schäfer and Turek (1996), as the tests of DuMux give it.
DRAG_COEFFICIENT = 5.57953523384


@pytest.mark.parametrize("plane", [(0, 1, 2), (2, 0, 3)])
def test_a_taylor_green_vortex_decays_with_second_order_accuracy(plane):
    a, b, ndim = plane

    def error(cells):
        k, speed, steps = 2 * np.pi / cells, 0.4 / cells, cells**2 // 8
        x = k * np.indices([cells if axis in (a, b) else 2 for axis in range(ndim)])
        u = np.zeros(x.shape)
        u[a], u[b] = speed * np.cos(x[a]) * np.sin(x[b]), -speed * np.sin(x[a]) * np.cos(x[b])
        pressure = -(speed**2) / 4 * (np.cos(2 * x[a]) + np.cos(2 * x[b]))
        ours = physics.lattice_boltzmann(
            u, pressure=pressure, viscosity=0.1, steps=steps, boundary="periodic"
        )
        return misfit(ours.velocity, u * np.exp(-0.2 * k**2 * steps))

    assert np.log2(error(8) / error(16)) == pytest.approx(2, abs=0.15)


def test_a_force_between_plates_gives_a_parabola_and_they_bear_all_of_it():
    y = np.arange(6) - 0.5
    solid = ((y < 0) | (y > 4)).reshape(1, 6, 1)
    # At this viscosity, bouncing back puts the wall exactly halfway.
    viscosity = 3**0.5 / 12
    options = {"viscosity": viscosity, "force": (0, 0, 1e-3), "solid": solid, "boundary": "periodic"}
    ours = physics.lattice_boltzmann(
        np.zeros((3, 2, 6, 1)), steps=2000, tolerance=1e-9, record_drag=True, **options
    )
    assert ours.converged
    assert ours.steps < 300
    assert misfit(ours.velocity[2, 0, :, 0], (1e-3 / 2 / viscosity * y * (4 - y)).clip(0)) < 1e-5
    np.testing.assert_allclose(ours.drag, [0, 0, 8e-3], atol=1e-7)
    assert ours.drag_history.shape == (ours.steps, 3)
    np.testing.assert_allclose(ours.drag_history[-1], ours.drag, atol=1e-15)


def test_an_inlet_and_an_outflow_keep_poiseuilles_flow():
    y = (np.arange(10) + 0.5) / 10
    profile = np.array([0.08 * y * (1 - y), 0 * y])
    boundary = {0: (Dirichlet(profile), "outflow"), 1: "wall"}
    ours = physics.lattice_boltzmann(
        profile[:, None].repeat(20, 1), viscosity=0.15, steps=400, boundary=boundary
    )
    assert misfit(ours.velocity[:, -1], profile) < 0.02
    assert ours.pressure[8, 5] - ours.pressure[18, 5] == pytest.approx(10 * 0.15 * 0.16 / 100, rel=0.03)
    assert abs(ours.pressure[-1]).max() < 1e-3


def test_the_lid_driven_cavity_of_ghia(one_framework):
    boundary = {0: "wall", 1: ("wall", Dirichlet((0.1, 0)))}
    options = {"viscosity": 0.1 * 41 / 100, "boundary": boundary, "receivers": [(20, 20)]}
    ours = physics.lattice_boltzmann(np.zeros((2, 41, 41), np.float32), steps=7000, **options)
    profile = CubicSpline((np.arange(41) + 0.5) / 41, ours.velocity[0, 20] / 0.1)
    np.testing.assert_allclose(profile(GHIA_Y), GHIA_U, atol=0.008)
    np.testing.assert_array_equal(ours.traces[-1, 0], ours.velocity[:, 20, 20])
    assert abs(ours.pressure.mean()) < 1e-6


@pytest.mark.exhaustive
def test_the_drag_on_a_cylinder_in_a_channel(one_framework):
    x, y = np.indices((160, 82)) + 0.5
    profile = np.array([0.3 * y * (82 - y) / 82**2, 0 * y], np.float32)  # a mean speed of 0.05
    boundary = {0: (Dirichlet(profile[:, 0]), "outflow"), 1: "wall"}
    solid = np.hypot(x - 40, y - 40) < 10
    ours = physics.lattice_boltzmann(profile, viscosity=0.05, steps=16000, boundary=boundary, solid=solid)
    assert 2 * ours.drag[0] / 0.05**2 / 20 == pytest.approx(DRAG_COEFFICIENT, rel=0.04)


@pytest.mark.exhaustive
def test_gradients(planned):
    def loss(velocity, viscosity, inflow, force):
        boundary = {0: (Dirichlet(inflow), "outflow"), 1: "wall"}
        options = {"boundary": boundary, "solid": np.arange(30).reshape(6, 5) == 12, "receivers": [(4, 1.5)]}
        ours = physics.lattice_boltzmann(velocity, viscosity=viscosity, force=force, steps=6, **options)
        return ours.drag[0] + 100 * tnp.sum(ours.traces**2) + 100 * tnp.sum(ours.pressure**2)

    assert_gradient(loss, 0.02 * noise((2, 6, 5)), np.float64(0.1), 0.02 * noise((2, 5)), 1e-3 * noise(2))


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        (r"Give \(2, nx, ny\)", {"velocity": np.zeros((8, 8))}),
        ("viscosity must be finite and positive", {"viscosity": 0}),
        ("a velocity of 1 was given", {"boundary": {0: "wall", 1: Dirichlet((1, 0))}}),
        ("must have 2 components", {"boundary": Dirichlet(0.1)}),
        ("none is .outflow", {"boundary": {0: (Dirichlet((0.1, 0)), "wall"), 1: "wall"}}),
        ("Use 'wall', 'outflow', Dirichlet", {"boundary": "neumann"}),
        ("became unstable", {"velocity": 0.15 * noise((2, 8, 8)), "viscosity": 1e-6, "steps": 100}),
    ],
)
def test_bad_input(message, changes):
    options = {"velocity": np.zeros((2, 8, 8)), "viscosity": 0.1, "steps": 2, "boundary": "wall"}
    with pytest.raises(ValueError, match=message), np.errstate(all="ignore"):
        physics.lattice_boltzmann(**options | changes)
