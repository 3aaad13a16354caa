"""``poisson`` and ``heat`` with varying coefficients, masks and stretched grids, and their gradients."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.gradients import assert_gradient
from tests.physics.helpers import assert_close, examples, noise
from tests.physics.models.test_heat import MIXED, conduction, euler, grids
from tpuapps import physics
from tpuapps.physics import Dirichlet, Neumann, Robin

pytestmark = pytest.mark.usefixtures("on_numpy")


def material(shape, seed=1):
    return 0.1 + 0.7 * np.random.default_rng(seed).random(shape)


def stretched(cells):
    """The widths and centres of cells that grow sevenfold across [0, 1]."""
    edges = np.expm1(2 * np.linspace(0, 1, cells + 1)) / np.expm1(2)
    return np.diff(edges), (edges[1:] + edges[:-1]) / 2


@given(grid=grids(), is_stretched=st.booleans(), is_masked=st.booleans())
@examples(30)
def test_poisson_matches_a_dense_solve(grid, is_stretched, is_masked):
    field, dx, boundary = grid
    if is_stretched:
        dx = [length * (0.5 + material(size, size)) for length, size in zip(dx, field.shape, strict=True)]
    coefficient, held = material(field.shape), noise(field.shape, seed=3)
    mask = (material(field.shape, 2) < 0.3) & is_masked
    matrix, constant = conduction(field.shape, coefficient, dx, boundary)
    volumes = np.prod(np.meshgrid(*map(np.broadcast_to, dx, field.shape), indexing="ij"), axis=0).ravel()
    floats = np.abs(matrix.sum(axis=1)).max() < 1e-9 and not mask.any()
    field = field - floats * np.average(field.ravel() - constant, weights=volumes)
    matrix[mask.ravel()] = np.eye(field.size)[mask.ravel()]
    right = np.where(mask.ravel(), held.ravel(), field.ravel() - constant)
    theirs = np.linalg.solve(matrix + floats * volumes, right).reshape(field.shape)
    ours = physics.poisson(
        field, dx=dx, boundary=boundary, coefficient=coefficient, mask=mask, mask_value=held
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-9)


@given(grid=grids(), varies=st.booleans())
@examples(20)
def test_heat_on_a_stretched_grid_matches_a_dense_loop(grid, varies):
    field, dx, boundary = grid
    options = {
        "diffusivity": material(field.shape) if varies else 0.8,
        "dx": [length * (1 + material(size, size)) for length, size in zip(dx, field.shape, strict=True)],
        "source": 0.3 if varies else noise(field.shape, seed=5),
    }
    options |= {"boundary": boundary, "steps": 7, "dt": 0.05}
    np.testing.assert_allclose(physics.heat(field, **options), euler(field, **options), atol=1e-13)


def test_poisson_converges_at_second_order_in_a_graded_medium_on_a_stretched_grid():
    def error(cells):
        (widths, x), y = stretched(cells), (np.arange(cells) + 0.5) / cells
        exact, k = np.sin(2 * x)[:, None] * np.cos(np.pi * y), np.exp(x)[:, None]
        f = k * (2 * np.cos(2 * x)[:, None] * np.cos(np.pi * y) - (4 + np.pi**2) * exact)
        ends = (
            Neumann(-2 * np.cos(np.pi * y)),
            Dirichlet(np.sin(2 * (x[-1] + widths[-1])) * np.cos(np.pi * y)),
        )
        ours = physics.poisson(f, dx=(widths, 1 / cells), boundary={0: ends, 1: "neumann"}, coefficient=k)
        return np.abs(ours - exact).max()

    assert np.log2(error(32) / error(64)) == pytest.approx(2, abs=0.1)


def test_heat_converges_at_second_order_on_a_stretched_grid():
    def error(cells):
        widths, x = stretched(cells)
        ours = physics.heat(np.cos(np.pi * x), diffusivity=1, dx=widths, duration=0.02, boundary="neumann")
        return np.abs(ours - np.exp(-0.02 * np.pi**2) * np.cos(np.pi * x)).max()

    assert np.log2(error(50) / error(100)) == pytest.approx(2, abs=0.1)


def test_the_preconditioner_is_exact_on_a_stretched_grid_and_keeps_iterations_few():
    f, widths = noise((60, 50)), np.geomspace(1, 100, 60)
    physics.poisson(f, dx=(widths, 3), boundary=MIXED, tolerance=1e-9, max_iterations=1)
    k = 1 + 3 * (f > 0)
    physics.poisson(f, dx=1, boundary="dirichlet", coefficient=k, tolerance=1e-9, max_iterations=21)
    with pytest.raises(np.linalg.LinAlgError, match="raise max_iterations"):
        physics.poisson(f, dx=1, boundary="dirichlet", coefficient=k, max_iterations=3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f8", 1e-10)])
def test_layers_of_great_contrast_in_small_units(one_framework, dtype, tolerance):
    k, dx = np.repeat([1e-5, 1e-11, 1e-5, 1e-11], 8), 1e-9
    resistance = np.cumsum(1 / k) - 0.5 / k + 0.5 / k[0]
    ours = physics.poisson(np.zeros(32, dtype), dx=dx, coefficient=k, boundary=(Dirichlet(1), "dirichlet"))
    np.testing.assert_allclose(ours, 1 - resistance / (resistance[-1] + 1 / k[-1]), atol=tolerance)


def test_a_number_as_the_coefficient_is_solved_directly():
    f = noise((6, 5))
    matrix, constant = conduction(f.shape, 2.5, (1, 2), MIXED)
    options = {"dx": (1, 2), "boundary": MIXED, "coefficient": 2.5}
    assert ta.explain(physics.poisson, f, **options).steps[0].strategy != "cg"
    assert_close(physics.poisson(f, **options), np.linalg.solve(matrix, f.ravel() - constant).reshape(6, 5))


def test_holes_pass_nothing():
    k, f = np.ones((7, 4)), noise((7, 4))
    k[3] = 0
    ours = physics.poisson(f, dx=1, boundary="dirichlet", coefficient=k)
    assert_close(
        ours[:3], physics.poisson(f[:3], dx=1, boundary={0: ("dirichlet", "neumann"), 1: "dirichlet"}), 4000
    )
    assert not ours[3].any()
    with pytest.raises(np.linalg.LinAlgError, match="shut no source in"):
        physics.poisson(
            f, dx=1, boundary={0: ("dirichlet", "neumann"), 1: "neumann"}, coefficient=k, max_iterations=200
        )


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "not negative, but it holds -1", {"coefficient": -np.eye(3)}),
        (ValueError, "positive, but it holds 0", {"coefficient": 0}),
        (TypeError, "must hold booleans", {"mask": np.eye(3)}),
        (ValueError, "needs a mask", {"mask_value": 3}),
        (ValueError, "width of each cell", {"dx": (np.ones(4), 1)}),
        (ValueError, "dx must be positive", {"dx": ([1, 0, 1], 1)}),
        (ValueError, r"mean is 1\.0 too high", {"boundary": "neumann", "coefficient": np.ones((3, 3))}),
        (ta.UnsupportedError, "equal cells of one material", {"dx": ([1, 2, 3], 1), "strategy": "spectral"}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        physics.poisson(np.ones((3, 3)), **{"dx": 1, "boundary": "dirichlet", **changes})


def sides(value, numbers):
    return {0: (Dirichlet(value), Neumann(numbers[0])), 1: (Robin(1.3, numbers[1]), Robin(numbers[2], 0.5))}


SHAPE, NUMBERS = (5, 6), np.array([0.7, 0.4, 2.0])


@pytest.mark.exhaustive
def test_gradients_of_poisson_in_a_medium(planned):
    def loss(f, k, held, value, numbers):
        options = {"coefficient": k, "mask": np.eye(*SHAPE, 2, bool), "mask_value": held}
        return tnp.sum(
            physics.poisson(f, dx=(stretched(5)[0], 0.3), boundary=sides(value, numbers), **options) ** 2
        )

    assert_gradient(loss, noise(SHAPE), material(SHAPE), np.float64(1.5), noise(6), NUMBERS)


def test_jax_differentiates_by_the_data_of_a_side():
    jax = pytest.importorskip("jax")

    def total(value):
        return physics.poisson(np.zeros(3, np.float32), dx=1, boundary=(Dirichlet(value), "dirichlet")).sum()

    with ta.config(backend="jax"):
        assert float(jax.grad(total)(2.0)) == pytest.approx(0.75 + 0.5 + 0.25)


@pytest.mark.parametrize("varies", [False, True])
def test_gradients_of_poisson_with_no_fixed_edge(one_framework, varies):
    def loss(f, flux):
        boundary = {0: (Neumann(flux), Neumann(-flux)), 1: "periodic"}
        k = material(SHAPE) if varies else 1
        return tnp.sum(tnp.exp(physics.poisson(f - f.mean(), dx=0.5, boundary=boundary, coefficient=k)))

    assert_gradient(loss, noise(SHAPE), noise(6))


@pytest.mark.parametrize("kind", ["uniform", "varying", "stretched"])
def test_gradients_of_heat(planned, kind):
    def loss(u, source, value, numbers, k=0.6):
        numbers = numbers if kind == "stretched" else [*numbers[:2], 2.0]
        dx = (5 * stretched(5)[0], 1) if kind == "stretched" else 1
        options = {"diffusivity": k, "source": source, "boundary": sides(value, numbers)}
        return tnp.sum(physics.heat(u, dx=dx, dt=0.05, steps=6, **options) ** 2)

    more = [] if kind == "uniform" else [material(SHAPE)]
    assert_gradient(loss, noise(SHAPE), noise(SHAPE, seed=1), noise(6), NUMBERS, *more)
