"""float64 work beyond a TPU's range, which a CPU that runs the TPU's plan must notice too."""

import numpy as np
import pytest
from scipy import ndimage, signal

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps import linalg, ops, physics

X = np.random.default_rng(0).uniform(1, 2, (6, 4))
# A function, its arguments after the array, and the reference.
CALLS = {
    "cumsum": (ops.cumsum, (), np.cumsum),
    "conv": (ops.conv, (X[:2, :2],), lambda x, w: signal.correlate(x, w, "valid", "direct")),
    "dft": (ops.dft, (), np.fft.fft),
    "semiring": (ops.semiring_matmul, (X.T, "max-mul"), lambda a, b, _: (a[..., None] * b).max(1)),
    "evolve": (physics.evolve, ([[0.5]], 2), lambda x, *_: x / 4),
    "knn": (lambda *both: linalg.knn(*both)[0], (0 * X[:1],), lambda x, _: np.hypot.reduce(x, 1).min()),
}


@pytest.fixture(autouse=True)
def planned_for_a_tpu():
    with ta.config(plan_for="tpu-v5e"):
        yield


def moved(call):
    """The call's result, and whether its profile says that it left the device."""
    with ta.profile() as profile:
        result = call()
    return result, any("has no room for" in step.reason for step in profile.steps)


@pytest.mark.parametrize("scale", [1, 1e-40, 6e42, 1e20])
@pytest.mark.parametrize("name", CALLS)
def test_any_operation_takes_such_values_to_the_cpu(name, scale):
    function, others, reference = CALLS[name]
    with ta.config(backend="numpy"):
        result, has_moved = moved(lambda: function(X * scale, *others))
        planned = ta.explain(linalg.knn if name == "knn" else function, X * scale, *others).steps[0]
    np.testing.assert_allclose(result, reference(X * scale, *others), rtol=1e-12)
    assert has_moved == (planned.device == "cpu") == ("has no room for" in planned.reason) == (scale != 1)


def test_a_late_batch_and_a_device_array_are_checked(framework):
    x = np.append(np.zeros(500), [1e-40, 1])
    with ta.config(memory_limit="8kB"):
        for given in (x, tnp.asarray(x[-3:])):
            result, has_moved = moved(lambda: ops.cumsum(given, strategy="scan"))  # noqa: B023
            assert has_moved and result.tolist()[-2:] == [1e-40, 1]


def test_what_the_device_can_do_stays_there():
    gaussian = np.exp(-(np.linspace(0, 20, 4000) ** 2))
    with ta.config(backend="numpy"):
        assert not moved(lambda: ops.matmul(X * 1e200, X.T * 1e-100))[1]
        assert not moved(lambda: linalg.inv(X[:4] * 1e200))[1]
        assert not moved(lambda: ops.cumsum([np.inf, np.nan, 0, 1]))[1]
        assert not moved(lambda: physics.evolve(gaussian, [0.25, 0.5, 0.25], 3))[1]
        assert moved(lambda: physics.evolve(gaussian + 1e-40, [0.25, 0.5, 0.25], 3))[1]


def test_a_rule_that_overflows_runs_again_on_the_cpu():
    with ta.config(backend="numpy"):
        result, has_moved = moved(lambda: physics.evolve([2.0, 1.0], lambda u: u[0] * u[0], 8))
    assert has_moved and result.tolist() == [2.0**256, 1]


def test_integers_are_truncated_as_by_scipy():
    image = (X * 100).astype(np.uint8)
    with ta.config(backend="numpy"), ta.profile() as profile:
        np.testing.assert_array_equal(physics.gaussian_filter(image, 1), ndimage.gaussian_filter(image, 1))
    assert "too short to truncate" in profile.steps[0].reason


@pytest.mark.parametrize(
    ("function", "scale", "leaves"),
    [
        (lambda xp, x: xp.var(x), 1, False),
        (lambda xp, x: xp.var(x), 1e-40, True),
        (lambda xp, x: xp.linalg.det(x[:4]), 1, False),
        (lambda xp, x: x * 6e42 / 3e42, 1, True),
        (lambda xp, x: xp.exp(x), 100, True),
        (lambda xp, x: xp.log(xp.exp(-x)), 100, True),
        (lambda xp, x: xp.log(xp.cosh(x)), 100, True),
        (lambda xp, x: xp.log(x**-20.5), 100, True),
        (lambda xp, x: xp.exp(-x) + xp.exp(-1e4 * x) + (0 * x) ** 1.5, 10, False),
    ],
)
def test_compiled_functions_are_checked_for_arguments_constants_and_results(function, scale, leaves):
    with ta.config(backend="numpy"):
        result, has_moved = moved(lambda: ta.jit(lambda x: function(tnp, x))(X * scale))
    np.testing.assert_allclose(result, function(np, X * scale), rtol=1e-12)
    assert has_moved == leaves


def test_an_update_that_overflows_is_made_once(framework):
    @ta.jit
    def grow(x):
        x **= 10

    x = tnp.asarray([1e10, 2.0]) + 0
    assert moved(lambda: grow(x))[1]
    np.testing.assert_allclose(x, [1e100, 1024])


@pytest.mark.parametrize("scale", [1, 1e-40, 6e42])
def test_single_calls_are_checked(backend, scale):
    result, has_moved = moved(lambda: tnp.var(X * scale))
    np.testing.assert_allclose(result, np.var(X * scale), rtol=1e-12)
    assert has_moved == (scale != 1)
    for factor, leaves in ((100, True), (-100, True), (-10, False)):
        assert moved(lambda: tnp.exp(tnp.asarray(X) * factor))[1] == leaves  # noqa: B023
