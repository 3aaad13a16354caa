"""grad, vjp and vmap: their conventions, and how they compose with each other and with control flow."""

import pickle

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.gradients import assert_gradient
from tpuapps import core
from tpuapps.runtime import closure_convert, custom_vjp

X = np.array([0.3, -1.2, 0.8])
M = np.random.default_rng(0).normal(size=(4, 3))


def test_conventions_of_grad(framework):
    def loss(p, scale, power=2):
        return scale * tnp.sum(p["w"] ** power) + p["b"][0] * 3, {"size": tnp.argmax(p["w"])}

    p = {"w": X.astype(np.float32), "b": (1.0,)}
    (value, aux), (of_p, of_scale) = ta.value_and_grad(loss, (0, -1), has_aux=True)(p, 2.0, power=3)
    assert aux == {"size": 2} and of_p["b"] == (3.0,) and of_p["w"].dtype == np.float32
    np.testing.assert_allclose([value, of_scale], [2 * np.sum(X**3) + 3, np.sum(X**3)], rtol=1e-6)
    np.testing.assert_allclose(of_p["w"], 6 * X**2, rtol=1e-6)
    assert isinstance(ta.grad(tnp.sum)(tnp.asarray(X)), ta.Array)
    assert ta.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)
    assert ta.grad(lambda z: z**2, holomorphic=True)(3 + 4j) == 6 + 8j
    assert ta.grad(lambda x: 1.0)(2.0) == 0
    assert pickle.loads(pickle.dumps(ta.grad(tnp.sin)))(0.0) == 1


def test_a_gradient_follows_what_the_function_reads_and_is_traced_once(framework):
    weights = X.copy()

    def loss(x, rate):
        return tnp.sum(x * weights) * rate

    for rate in (1.0, 2.0):
        with ta.profile() as profile:
            np.testing.assert_allclose(ta.grad(loss)(X, rate), X * rate)
    assert not profile.steps[0].compiled
    weights[0] = 7
    assert ta.grad(loss)(X, 1.0)[0] == 7


def test_vjp(framework):
    x = X.copy()
    (y, n), pullback, aux = ta.vjp(lambda x, k: ((x**2 * k, k + 1), x[0]), x, 3, has_aux=True)
    x[:] = 0
    np.testing.assert_allclose(pullback((np.ones(3), 0))[0], 6 * X)
    assert (n, aux, y.shape) == (4, 0.3, (3,))
    with pytest.raises(ValueError, match="cotangent of shape"):
        pullback((np.ones(4), 0))
    jacobian = ta.vmap(ta.vjp(lambda x: M @ x, X)[1])(np.eye(4))[0]
    np.testing.assert_allclose(jacobian, M)


def test_vmap(backend):
    def f(p, shift, scale):
        return {"dot": p["a"] @ p["b"] * scale + shift, "row": p["a"], "same": p["b"] * 2}

    axes = {"dot": 0, "row": -1, "same": None}
    found = ta.vmap(f, ({"a": 1, "b": None}, None), axes)({"b": X, "a": M.T}, 1, scale=np.arange(4))
    np.testing.assert_allclose(found["dot"], M @ X * np.arange(4) + 1)
    np.testing.assert_array_equal(found["row"], M.T)
    np.testing.assert_array_equal(found["same"], 2 * X)
    np.testing.assert_array_equal(ta.vmap(ta.vmap(tnp.multiply, (None, 0)), (0, None))(X, X), np.outer(X, X))
    doublings = ta.vmap(lambda n: ta.while_loop(lambda k: k < 100, lambda k: k * 2, n))
    np.testing.assert_array_equal(doublings(np.array([1, 3, 200])), [128, 192, 200])
    with pytest.raises(IndexError, match="index 5"):
        ta.vmap(lambda x, i: x[i])(M, np.array([0, 1, 5, 2]))
    with pytest.raises(ValueError, match="differs along"):
        ta.vmap(tnp.sum, out_axes=None)(M)
    with pytest.raises(ValueError, match="one length"):
        ta.vmap(tnp.add)(M, X)


def test_an_empty_batch_passes_its_checks(backend):
    assert ta.vmap(lambda x, i: x[i])(M[:0], np.zeros(0, int)).shape == (0,)


def test_dicts_keep_their_order(framework):
    def first(p):
        return {"z": next(iter(p.values())), "y": 0.0}

    p = {"b": 1.0, "a": 2.0}
    (value, aux), gradient = ta.value_and_grad(lambda p: (first(p)["z"], first(p)), has_aux=True)(p)
    assert (value, list(aux), list(gradient.items())) == (1, ["z", "y"], [("b", 1), ("a", 0)])
    result, pullback = ta.vjp(first, p)
    assert list(result.items()) == [("z", 1), ("y", 0)]
    assert list(pullback({"y": 5.0, "z": 3.0})[0].items()) == [("b", 3), ("a", 0)]
    assert list(ta.vmap(first)({"b": X, "a": X})) == ["z", "y"]


def test_a_batch_of_systems_shares_its_right_side(framework):
    a = np.stack([M.T @ M, M.T @ M + 1])
    np.testing.assert_allclose(ta.vmap(tnp.linalg.solve, (0, None))(a, X), np.linalg.solve(a, X))


def recurrence(x, m):
    def step(carry, row):
        carry = ta.cond(row[0] > 0, lambda c: tnp.sin(c * row), lambda c: c * x, carry)
        return carry + x, tnp.sum(carry**2)

    return ta.scan(step, x, m, reverse=True)


def nested_loops(x, m):
    def outer(state, row):
        return core.fori_loop(1, 4, lambda i, u: tnp.tanh(u * row + x / i), state), state[0]

    return ta.scan(outer, tnp.ones(3), m)


def python_loops(x, m):
    u, seen = x.copy(), []
    for i in range(5):
        for j in range(20):
            u[1:] += 0.01 * (i + j) * tnp.sin(u[:-1]) * m[j % 4, 0] + 0.001 * i
        seen.append(u[0] * u[2])
    return u, seen


COMPOSITIONS = {
    "scan and cond": recurrence,
    "nested loops": nested_loops,
    "python loops": python_loops,
    "jit": ta.jit(lambda x, m: tnp.exp(m @ x)),
    "checkpoint": lambda x, m: ta.checkpoint(lambda y: (tnp.sin(m * y), tnp.argmax(y)))(x * 2),
    "vmap": lambda x, m: ta.vmap(lambda row: recurrence(row * x, m))(m),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_gradients_through_control_flow(framework, name):
    assert_gradient(COMPOSITIONS[name], X, M)


def test_higher_derivatives(framework):
    assert ta.grad(ta.grad(ta.grad(lambda x: tnp.sum(tnp.stack([x, x]) ** 2) ** 2)))(2.0) == pytest.approx(
        192
    )
    assert ta.grad(lambda x: x * ta.grad(lambda y: x + y)(x))(1.0) == 1  # the two are not confused
    gradient = ta.grad(lambda x, m: tnp.sum(recurrence(x, m)[1]))
    assert_gradient(gradient, X, M, differenced_on=framework)
    each = ta.jit(ta.vmap(gradient, (0, None)))(M, M)
    np.testing.assert_allclose(each, [gradient(row, M) for row in M])


def test_a_gradient_inside_loops_and_batches(framework):
    slope = ta.grad(lambda x, target: tnp.sum((x - target) ** 2))
    found = ta.scan(lambda x, _: (x - 0.25 * slope(x, X), None), np.zeros(3), length=40)[0]
    np.testing.assert_allclose(np.asarray(found), X)
    np.testing.assert_allclose(ta.map_batches(lambda rows: slope(rows, X), M), 2 * (M - X))


def test_the_untaken_side_of_where_gives_no_nan(framework):
    x = np.array([-1.0, 0.0, 4.0])
    of_x, of_scale = ta.grad(lambda x, s: tnp.where(x > 0, s * tnp.sin(tnp.sqrt(x)) / x, x).sum(), (0, 1))(
        x, 1.0
    )
    np.testing.assert_allclose([*of_x, of_scale], [1, 1, np.cos(2) / 16 - np.sin(2) / 16, np.sin(2) / 4])


def test_the_slope_of_a_quotient_stays_in_range(framework):
    large = np.float32(1e25)
    assert ta.grad(lambda y: large / y)(large) == pytest.approx(-1e-25, abs=0)


def test_a_gradient_can_be_explained_and_exported(framework, tmp_path):
    gradient = ta.grad(lambda x: tnp.sum(recurrence(x, M)[1]))
    assert ta.explain(gradient, X, plan_for="tpu-v5e").steps[0].strategy == "jit"
    ta.export(gradient, X, path=tmp_path / "gradient.mlir")
    assert "stablehlo.cosine" in (tmp_path / "gradient.mlir").read_text()


def test_custom_rules(framework):
    def scaled(x, c):
        closed, captured = closure_convert(lambda y: y * c, x)

        def backward(residuals, seed, wanted):
            (captured, x), _ = residuals
            return ta.vjp(closed, captured, x)[1](2 * seed)

        return custom_vjp(closed, backward)(captured, x)

    assert ta.grad(scaled, (0, 1))(3.0, 5.0) == (10, 6)
    sine = custom_vjp(tnp.sin, lambda slope, seed, _: (slope * seed,), lambda x: (tnp.sin(x), tnp.cos(x)))
    assert ta.grad(ta.grad(sine))(1.0) == pytest.approx(-np.sin(1))


def test_checks_survive_differentiation(framework):
    def picked(x, indices):
        return ta.scan(lambda total, i: (total + x[i], None), 0.0, indices)[0]

    np.testing.assert_array_equal(ta.grad(picked)(X, np.array([2, 2, 0])), [1, 0, 2])
    with pytest.raises(IndexError, match="index 3"):
        ta.grad(picked)(X, np.array([2, 3, 0]))


def halved(x):
    return ta.while_loop(lambda y: y > 1, lambda y: y / 2, x)


def test_a_loop_may_follow_a_carry_that_does_not_vary(framework):
    def f(x):
        (power, time), _ = ta.scan(lambda c, _: ((c[0] * x, c[1] + 1.5), None), (x, 0.0), length=4)
        return power * halved(time)

    assert ta.grad(f)(2.0) == 5 * 2**4 * 0.75


def test_any_work_may_follow_a_stopped_gradient(framework):
    def f(x):
        fixed = ta.stop_gradient(x)
        return tnp.sum(x * tnp.sort(M @ fixed)[:3]) + halved(fixed[2] * 8)

    np.testing.assert_allclose(ta.grad(f)(X), np.sort(M @ X)[:3])


def test_what_has_no_derivative_raises(framework):
    assert ta.grad(lambda x: x * ta.stop_gradient(halved(x)))(6.0) == 0.75
    assert ta.grad(lambda x: (x, halved(x)), has_aux=True)(6.0) == (1, 0.75)
    for function, argument, error, text in [
        (halved, 6.0, ta.UnsupportedError, "ta.scan"),
        (lambda x: core.bitcast(core.bitcast(x, np.int64), np.float64), 1.0, ta.UnsupportedError, "bits"),
        (lambda x: float(x) * x, 1.0, TypeError, "must be traced"),
        (lambda x: np.asarray(x).sum(), X, TypeError, "must be traced"),
        (lambda x: x * 2, X, TypeError, "scalar"),
        (lambda x: (x, x), 1.0, TypeError, "has_aux"),
        (lambda x: x * 1j, 1.0, TypeError, "holomorphic"),
        (lambda x: x * 2.0, 3, TypeError, "int64"),
    ]:
        with pytest.raises(error, match=text):
            ta.grad(function)(argument)


def test_numpy_has_no_gradients():
    with ta.config(backend="numpy"), pytest.raises(ta.UnsupportedError, match='backend="jax"'):
        ta.grad(tnp.sin)(1.0)
