"""``heat`` and ``poisson``, against a finite-volume matrix built here and against closed forms."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import STRATEGIES, assert_close, examples, in_batches, noise
from tpuapps import physics
from tpuapps.physics import Dirichlet, Neumann, Robin

WALLS = [Dirichlet(), Dirichlet(2.0), Neumann(), Neumann(0.7), Robin(1.3, 0.4), Robin(40.0)]
MIXED = {0: (Dirichlet(2.0), Neumann(0.7)), 1: (Robin(1.3, 0.4), Dirichlet())}


def conduction(shape, diffusivity, dx, boundary):
    """``(A, b)`` with ``du/dt = A u + b``, one face at a time."""
    diffusivity = np.broadcast_to(diffusivity, shape)
    number = np.arange(np.prod(shape)).reshape(shape)
    matrix, constant = np.zeros((number.size, number.size)), np.zeros(number.size)
    for cell in np.ndindex(*shape):
        for axis, side in np.ndindex(len(shape), 2):
            widths = np.broadcast_to(dx[axis], shape[axis])
            row, own, h = number[cell], diffusivity[cell], widths[cell[axis]]
            position = cell[axis] + 2 * side - 1
            wall = boundary[axis][side]
            if 0 <= position < shape[axis] or wall == "periodic":
                other = (*cell[:axis], position % shape[axis], *cell[axis + 1 :])
                rate = 2 / (h / own + widths[other[axis]] / diffusivity[other]) / h
                matrix[row, number[other]] += rate
            elif isinstance(wall, Neumann):
                rate = 0
                constant[row] += wall.flux / h
            else:
                rate = own / h**2 if isinstance(wall, Dirichlet) else 1 / (1 / wall.h + h / 2 / own) / h
                constant[row] += rate * (wall.value if isinstance(wall, Dirichlet) else wall.ambient)
            matrix[row, row] -= rate
    return matrix, constant


def euler(field, *, diffusivity, dx, boundary, steps, dt, source=0.0):
    matrix, constant = conduction(field.shape, diffusivity, dx, boundary)
    values = field.ravel().astype(float)
    for _ in range(steps):
        values = values + dt * (matrix @ values + constant + np.broadcast_to(source, field.shape).ravel())
    return values.reshape(field.shape).astype(field.dtype)


@st.composite
def grids(draw, ndims=(1, 2, 3)):
    shape = tuple(draw(st.integers(1, 6)) for _ in range(draw(st.sampled_from(ndims))))
    wall = st.sampled_from(WALLS)
    sides = st.just(("periodic",) * 2) | st.tuples(wall, wall) | wall.map(lambda one: (one, one))
    dx = [draw(st.sampled_from([0.5, 1.0, 2.0])) for _ in shape]
    return noise(shape, seed=draw(st.integers(0, 99))), dx, {axis: draw(sides) for axis in range(len(shape))}


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", [*STRATEGIES, "auto"])
@given(grid=grids(), steps=st.sampled_from([1, 6, 17]), heated=st.sampled_from([0, 1, 2]))
@examples(40)
def test_heat_at_every_boundary(strategy, grid, steps, heated):
    field, dx, boundary = grid
    source = [0.0, 0.3, noise(field.shape, seed=5)][heated]
    options = {
        "diffusivity": 0.8,
        "dx": dx,
        "boundary": boundary,
        "steps": steps,
        "dt": 0.05,
        "source": source,
    }
    with ta.config(backend="numpy"):
        np.testing.assert_allclose(
            physics.heat(field, **options, strategy=strategy), euler(field, **options), atol=1e-13
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["shift", "blocked", "native"])
@given(data=st.data(), heated=st.booleans())
@examples(25)
def test_varying_diffusivity_at_every_boundary(strategy, data, heated):
    if strategy == "native":
        pytest.importorskip("numba")
    field, dx, boundary = data.draw(grids((1, 2, 3)))
    diffusivity = 0.1 + 0.7 * np.random.default_rng(1).random(field.shape)
    source = noise(field.shape, seed=5) if heated else 0.3
    options = {
        "diffusivity": diffusivity,
        "dx": dx,
        "boundary": boundary,
        "steps": 19,
        "dt": 0.05,
        "source": source,
    }
    with ta.config(backend="numpy"):
        np.testing.assert_allclose(
            physics.heat(field, **options, strategy=strategy), euler(field, **options), atol=1e-13
        )


@pytest.mark.parametrize("strategy", [*STRATEGIES, "varying"])
def test_heat_on_the_frameworks_and_plans(framework, target, strategy):
    field = noise((9, 12), np.float32)
    diffusivity = 0.1 + np.abs(field) / 8 if strategy == "varying" else 0.8
    options = {"diffusivity": diffusivity, "dx": (0.5, 1), "boundary": MIXED, "steps": 12, "dt": 0.05}
    ours = physics.heat(field, **options, strategy="auto" if strategy == "varying" else strategy)
    assert_close(ours, euler(field, **options))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_step_count_and_the_stability_limit(strategy):
    def run(field, dt, steps):
        return physics.heat(
            field, diffusivity=1, dx=1, dt=dt, steps=steps, boundary="periodic", strategy=strategy
        )

    assert_close(run([0, 0, 16, 0, 0], 0.25, 1), np.array([0.0, 4, 8, 4, 0]))
    assert_close(run([0, 0, 16, 0, 0], 0.25, 2), np.array([1.0, 4, 6, 4, 1]))
    assert_close(run([1, -1, 1, -1], 0.5, 10), np.array([1.0, -1, 1, -1]))
    with pytest.raises(ValueError, match=r"dt=0\.6 is unstable\. The largest stable step is 0\.5\."):
        run([1, -1, 1, -1], 0.6, 10)


def test_a_gaussian_spreads_with_second_order_accuracy():
    def error(cells):
        x, dx = np.linspace(-8, 8, cells, endpoint=False, retstep=True)
        squared = x[:, None] ** 2 + x[::2] ** 2
        ours = physics.heat(
            np.exp(-squared), diffusivity=0.5, dx=(dx, 2 * dx), duration=0.7, boundary="periodic"
        )
        return np.abs(ours - np.exp(-squared / 2.4) / 2.4).max()

    assert np.log2(error(128) / error(256)) == pytest.approx(2, abs=0.1)


def test_a_layered_wall_settles_to_the_series_resistance():
    diffusivity = np.repeat([1.0, 0.25], 3)
    walls = (Neumann(3.0), Robin(h=2.0, ambient=20.0))
    ours = physics.heat(np.zeros(6), diffusivity=diffusivity, dx=0.1, duration=12, boundary=walls)
    x = (np.arange(6) + 0.5) * 0.1
    np.testing.assert_allclose(
        ours, 20 + 3 / 2 + 3 * (np.minimum(0.6 - x, 0.3) / 0.25 + np.maximum(0.3 - x, 0)), rtol=1e-4
    )


@pytest.mark.parametrize("strategy", ["shift", "blocked", "native"])
def test_an_insulator_stops_heat_and_windows_change_nothing(strategy):
    if strategy == "native":
        pytest.importorskip("numba")
    field, diffusivity = np.zeros((140, 2000)), np.ones((140, 2000))
    field[:68], diffusivity[75:77] = 1 + noise((68, 2000)) ** 2, 0
    options = {"diffusivity": diffusivity, "dx": 1, "steps": 20, "boundary": {0: "neumann", 1: "periodic"}}
    with ta.config(backend="numpy"):
        whole = physics.heat(field, **options, strategy=strategy)
        assert_close(in_batches(5_000_000, physics.heat, field, **options, strategy=strategy), whole)
    assert whole[74].all()
    assert not whole[75:].any()
    assert whole.sum() == pytest.approx(field.sum(), rel=1e-13)


def test_a_mask_serves_as_the_diffusivity():
    field, mask = noise((5, 4)), np.arange(20).reshape(5, 4) % 3 > 0
    with np.errstate(divide="ignore"):
        matrix, constant = conduction(field.shape, mask.astype(float), (1, 1), MIXED)
    ours = physics.heat(field, diffusivity=mask, dx=1, dt=0.1, steps=1, boundary=MIXED, strategy="shift")
    assert_close(ours, field + 0.1 * (matrix @ field.ravel() + constant).reshape(field.shape))


def test_everything_runs_without_numba(monkeypatch):
    monkeypatch.setattr("tpuapps.runtime.strategy.is_available", lambda package: False)
    field = np.ones((512, 512), np.float32)
    options = {"diffusivity": field, "dx": 1, "steps": 1000, "boundary": "neumann"}
    with ta.config(backend="numpy"):
        assert ta.explain(physics.heat, field, **options).steps[0].strategy in ("shift", "blocked")
        assert ta.explain(physics.wave, field, dx=1, duration=500).steps[0].strategy == "shift"
    with pytest.raises(ta.UnsupportedError, match="Numba, which is not installed"):
        physics.heat(field, **options, strategy="native")


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "spacing dx must be positive", {"dx": (1, 0)}),
        (ValueError, "spacing dx must be finite", {"dx": np.nan}),
        (ValueError, "Check its units", {"dx": 1e-200}),
        (ValueError, "Check its units", {"dx": (1, 1e200)}),
        (ValueError, "3 entries for 2 axes", {"dx": (1, 1, 1)}),
        (ValueError, "not negative", {"diffusivity": -1}),
        (ValueError, "holds nan", {"diffusivity": np.full((3, 3), np.nan)}),
        (ValueError, r"source has shape \(3,\)", {"source": np.ones(3)}),
        (ValueError, "steps or duration", {"steps": None}),
        (ValueError, "at most two", {"duration": 1, "dt": 0.1}),
        (ValueError, "unstable", {"duration": 100}),
        (ValueError, "unknown boundary 'wrap'", {"boundary": "wrap"}),
        (ValueError, "no entry for axis 1", {"boundary": {0: "periodic"}}),
        (ValueError, "one side only", {"boundary": {0: ("periodic", "neumann"), 1: "neumann"}}),
        (TypeError, "axes or sides", {"boundary": ("neumann", "dirichlet")}),
        (ValueError, "that side of the grid", {"boundary": Dirichlet([1, 2])}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        physics.heat(np.eye(3), **{"diffusivity": 1, "dx": 1, "boundary": "neumann", "steps": 2, **changes})


@pytest.mark.parametrize("way", ["spectral", "fft", "matmul", "auto"])
@given(grid=grids())
@examples(60)
def test_poisson_at_every_boundary(way, grid):
    field, dx, boundary = grid
    matrix, constant = conduction(field.shape, 1.0, dx, boundary)
    if np.abs(matrix.sum(axis=0)).max() < 1e-9:  # nothing drains an excess
        field = field - (field.ravel() - constant).mean()
    theirs = (np.linalg.pinv(matrix, 1e-11) @ (field.ravel() - constant)).reshape(field.shape)
    if np.abs(matrix).max() < 1e-9:
        theirs[...] = 0
    with pytest.MonkeyPatch.context() as patch, ta.config(backend="numpy"):
        if way == "fft":
            patch.setattr("tpuapps.physics.grid.eigenbasis.product_work", lambda *_: ta.Work(products=1e12))
        ours = physics.poisson(field, dx=dx, boundary=boundary, strategy=way.replace("fft", "spectral"))
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


@pytest.mark.parametrize("strategy", ["spectral", "matmul"])
def test_poisson_on_the_frameworks_and_plans(framework, target, strategy):
    field = noise((9, 12), np.float32)
    matrix, constant = conduction(field.shape, 1.0, (0.5, 1), MIXED)
    ours = physics.poisson(tnp.asarray(field), dx=(0.5, 1), boundary=MIXED, strategy=strategy)
    assert isinstance(ours, ta.Array)
    assert_close(
        np.asarray(ours), np.linalg.solve(matrix, field.ravel() - constant).reshape(9, 12).astype(np.float32)
    )


def test_poisson_converges_at_second_order_with_data_along_the_sides():
    def error(cells):
        # A Dirichlet wall is a cell away, and a Neumann or Robin wall half a cell.
        x, y = np.arange(1, cells + 1) / (cells + 1), (np.arange(cells) + 0.5) / cells
        exact = np.exp(x)[:, None] * np.sin(2 * y)
        ambient = np.exp(x) * (np.sin(2) + 2 * np.cos(2) / 3)
        boundary = {
            0: (Dirichlet(np.sin(2 * y)), Dirichlet(np.e * np.sin(2 * y))),
            1: (Neumann(-2 * np.exp(x)), Robin(3, ambient)),
        }
        return np.abs(physics.poisson(-3 * exact, dx=(x[0], 1 / cells), boundary=boundary) - exact).max()

    assert np.log2(error(40) / error(80)) == pytest.approx(2, abs=0.1)


def test_poisson_refuses_a_source_that_nothing_drains(backend):
    field, solve = np.arange(8.0), lambda f: physics.poisson(f, dx=1, boundary="periodic")
    for call in (solve, lambda f: solve(tnp.asarray(f)), ta.jit(solve)):
        with pytest.raises(ValueError, match=r"mean is 3\.5 too high"):
            call(field)
        u = np.asarray(call(field - 3.5))
        assert_close(np.roll(u, 1) - 2 * u + np.roll(u, -1), field - 3.5)


@pytest.mark.parametrize(("shape", "dtype"), [((2052, 520), "f4"), ((6, 24, 22), "f8")])
@pytest.mark.parametrize("others", ["dirichlet", "neumann", "periodic"])
def test_poisson_by_elimination_along_an_awkward_axis(shape, dtype, others):
    field, boundary = noise(shape, dtype), {**dict.fromkeys(range(len(shape)), others), 0: Dirichlet(2)}
    options = {"dx": [0.5, 2, 1][: len(shape)], "boundary": boundary}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tpuapps.physics.models.potentials.elliptic._LEAST_SWEPT", np.inf)
        by_transforms = physics.poisson(field.astype(float), **options, strategy="host")
    assert_close(physics.poisson(field, **options, strategy="host"), by_transforms.astype(dtype))


def test_poisson_in_batches():
    field = noise((50, 37))
    with ta.config(backend="numpy"):
        whole = physics.poisson(field, dx=1, boundary=MIXED)
        assert_close(in_batches(12_000, physics.poisson, field, dx=1, boundary=MIXED), whole)


def test_a_tpu_multiplies_a_long_axis_in_blocks(backend):
    f = noise((530, 6)).astype(np.float32)
    exact = physics.poisson(f.astype(np.float64), dx=1, boundary="dirichlet", strategy="spectral")
    with ta.config(plan_for="tpu-v5e"):
        ours = physics.poisson(f, dx=1, boundary="dirichlet", strategy="matmul")
    assert_close(ours, exact.astype(np.float32))
