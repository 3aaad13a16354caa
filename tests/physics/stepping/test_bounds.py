"""Fused steps and transforms keep the sign, the range and the background that single steps keep."""

import numpy as np
import pytest
from scipy import ndimage

import tpuapps as ta
from tpuapps import physics

SHAPE = (96, 96)
HEAT = {"diffusivity": 1, "dx": 1, "steps": 400, "boundary": "neumann"}


def spiked(background, spike, dtype="float64"):
    field = np.full(SHAPE, background, dtype)
    field[2, 3] = spike
    return field


@pytest.fixture(autouse=True)
def on_numpy():
    with ta.config(backend="numpy"):
        yield


@pytest.mark.parametrize(
    ("field", "options"),
    [
        (spiked(100, 1e21), {}),
        (spiked(1e-3, 1e6, "float32"), {}),
        (spiked(100, 1e21) * (np.arange(96) < 90), {}),
        (spiked(100, 100), {"source": spiked(0, 1e21)}),
        (spiked(0, 0), {"source": spiked(1, 1e21)}),
        (spiked(100, 100), {"boundary": {0: (physics.Dirichlet(1e21), "neumann"), 1: "periodic"}}),
    ],
)
def test_a_background_is_not_drowned(field, options, target):
    ours, stepped = (physics.heat(field, **HEAT | options, strategy=name) for name in ("auto", "shift"))
    np.testing.assert_allclose(ours, stepped, rtol=1e3 * np.finfo(field.dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ordinary_fields_are_still_transformed(dtype):
    random, radius = np.random.default_rng(0), np.hypot(*np.mgrid[-8:8:256j, -8:8:256j])
    for field in (
        random.random((256, 256)),
        random.normal(size=(256, 256)),
        radius < 1,
        np.exp(-(radius**2)),
    ):
        assert ta.explain(physics.heat, field.astype(dtype), **HEAT).steps[0].strategy == "spectral"


@pytest.mark.parametrize("strategy", ["spectral", "matmul"])
@pytest.mark.parametrize(
    ("field", "options", "low", "high"),
    [
        (spiked(0, 1), {}, 0, 1),
        (spiked(300, 0), {"boundary": physics.Dirichlet(300)}, 0, 300),
        (spiked(20, 20), {"boundary": physics.Robin(1, 300)}, 20, 300),
        (spiked(20, 20), {"boundary": physics.Neumann(-1)}, -np.inf, 20),
        (spiked(0, 0), {"source": spiked(0, 5)}, 0, np.inf),
    ],
)
def test_the_range_of_stepping_is_kept(field, options, low, high, strategy):
    options = HEAT | options | {"steps": 8}
    ours, stepped = (physics.heat(field, **options, strategy=name) for name in (strategy, "shift"))
    assert low <= ours.min() and ours.max() <= high
    np.testing.assert_allclose(ours, stepped, atol=1e-13 * abs(stepped).max())


def test_a_wide_filter_keeps_them_too():
    weights = np.random.default_rng(0).random((31, 31))
    assert ta.explain(physics.correlate, spiked(0, 1), weights).steps[0].strategy == "spectral"
    assert physics.correlate(spiked(0, 1), weights).min() == 0
    field = spiked(100, 1e21)
    np.testing.assert_allclose(
        physics.correlate(field, weights), ndimage.correlate(field, weights), rtol=1e-12
    )


@pytest.mark.parametrize("spike", [1e21, np.nan, np.inf])
def test_a_mean_over_a_box_forgets_what_has_left_the_box(spike):
    field = spiked(100, spike)
    with ta.config(backend="auto"):
        means = physics.uniform_filter(field, 9)
    np.testing.assert_allclose(means, ndimage.correlate(field, np.full((9, 9), 1 / 81)), rtol=1e-12)
