"""Our functions under the caller's own JAX transformations, with x64 off, and on TensorFlow's tapes."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.conftest import BACKENDS
from tpuapps import core, linalg, ops, physics

rng = np.random.default_rng(0)
M = (rng.normal(size=(3, 3)) + 3 * np.eye(3)).astype(np.float32)
IDS = np.array([1, 0, 1])


def framework_named(name):
    if name not in BACKENDS:
        pytest.skip(f"{name} is not being tested")
    return pytest.importorskip(name)


@pytest.fixture
def jax():
    module = framework_named("jax")
    yield module
    assert not module.config.jax_enable_x64


@pytest.fixture
def tf():
    return framework_named("tensorflow")


def loss(m):
    solved = linalg.solve(m, physics.laplace(m) + tnp.ones(3, np.float32) * m)
    return tnp.sum(tnp.sin(ops.segment_sum(solved, IDS, 2)) * M[0])


def test_jax_s_transformations(jax):
    with ta.config(backend="jax"):
        value, gradient = ta.value_and_grad(loss)(M)
    found = jax.jit(jax.value_and_grad(loss))(M)
    assert isinstance(found[0], jax.Array) and found[0].dtype == np.float32
    np.testing.assert_allclose(found[0], value, 1e-5)
    np.testing.assert_allclose(found[1], gradient, 1e-4, 1e-6)
    whole = ta.jit(loss)
    np.testing.assert_allclose(jax.grad(whole)(M), gradient, 1e-4, 1e-6)
    each = jax.jit(jax.grad(lambda stack: jax.vmap(whole, 2)(stack).sum()))(np.stack([M, M], 2))
    np.testing.assert_allclose(each[..., 1], gradient, 1e-4, 1e-6)


def test_forward_and_second_derivatives_under_jax(jax):
    cubes = ta.jit(lambda x: tnp.sum(x**3))
    np.testing.assert_allclose(jax.jit(jax.hessian(cubes))(M[0]), np.diag(6 * M[0]), 1e-6)
    assert jax.jit(jax.grad(lambda x: jax.jvp(cubes, [x], [x])[1]))(2.0) == 36
    assert jax.jit(ta.grad(cubes))(2.0) == 12


def test_tracers_that_a_function_closes_over(jax):
    def power(k):
        return ta.scan(lambda product, _: (product * k, None), 1.0, length=3)[0] + ta.stop_gradient(k)

    assert jax.jit(jax.grad(power))(2.0) == 12
    assert jax.grad(lambda k: ta.jit(lambda u: tnp.sum(u * k))(np.ones(4)))(2.0) == 4


def test_an_array_that_jax_has_narrowed_keeps_its_digits_here(jax):
    x = np.full((32, 32), 0.1)
    narrowed = jax.jit(lambda y: y + x)
    narrowed(1.0)
    with ta.config(backend="jax"):
        np.testing.assert_array_equal(ta.jit(lambda x: 2 * x)(x), 2 * x, strict=True)
        np.testing.assert_array_equal(np.asarray(core.to_device(x)), x, strict=True)


def test_optax(jax):
    optax = pytest.importorskip("optax")
    optimizer, target = optax.sgd(0.25), M[0]

    @jax.jit
    def step(parameters, state):
        gradient = jax.grad(lambda p: tnp.sum(tnp.square(p["x"] - target)))(parameters)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(parameters, updates), state

    parameters = {"x": np.zeros(3, np.float32)}
    state = optimizer.init(parameters)
    for _ in range(30):
        parameters, state = step(parameters, state)
    np.testing.assert_allclose(parameters["x"], target, 1e-6)


@pytest.mark.parametrize("strategy", ["scatter", "matmul"])
def test_exact_sums_under_jax_jit(jax, strategy):
    sums = jax.jit(lambda x: ops.segment_sum(x, np.array([0, 0, 0, 1]), 2, strategy=strategy))
    assert sums(np.array([2**30, 1, -(2**30), 7], np.float32)).tolist() == [1, 7]
    assert sums(np.array([2**31 - 1, 2**31 - 1, -(2**31), 7], np.int32)).tolist() == [2**31 - 2, 7]
    with pytest.raises(Exception, match="only 32 bits"):
        np.asarray(sums(np.array([2**31 - 1, 1, 0, 7], np.int32)))


def test_the_compiler_s_faults_under_jax_jit(jax):
    column, shape = (np.arange(1024) % 3).astype(np.float32)[:, None], (2, 1024, 1024)

    @ta.jit
    def sums(x):
        wide = tnp.broadcast_to(tnp.astype(x, np.float64), shape)
        return tnp.sum(tnp.broadcast_to(x, shape)), tnp.sum(wide + 1), tnp.einsum("abc,abc->", wide, wide)

    compiled = jax.jit(lambda x: (*sums(x), tnp.sum(tnp.broadcast_to(x, shape))))
    expected = 2048 * 1023, 2048 * 2047, 2048 * 1705, 2048 * 1023
    assert {tuple(map(float, compiled(column))) for _ in range(30)} == {expected}
    slope = jax.jit(jax.grad(ta.jit(lambda k, x: tnp.sum(k * tnp.broadcast_to(x, shape)))))
    assert {float(slope(1.0, column)) for _ in range(30)} == {2048 * 1023}
    points = rng.random((16385, 3), np.float32)
    lengths = jax.jit(lambda m, x: tnp.sum(tnp.matmul(m, x.T) ** 2, axis=0))(M, points)
    np.testing.assert_allclose(lengths, np.sum((M @ points.T) ** 2, axis=0), rtol=1e-5)
    x = rng.random((3, 1, 2, 2, 8, 8, 8), np.float32)
    total = jax.jit(lambda a, b: tnp.sum(a * b, axis=3))(x, x + 1)
    np.testing.assert_allclose(total, np.sum(x * (x + 1), axis=3), rtol=1e-6)


def test_what_jax_s_arrays_cannot_do_raises(jax):
    @ta.jit
    def clear(u):
        u[0] = 0

    def store(x):
        tnp.zeros(3)[...] = x

    with pytest.raises(TypeError, match="cannot be written"):
        jax.jit(clear)(M)
    with pytest.raises(ta.UnsupportedError, match="as an argument"):
        jax.jit(store)(M[0])
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(lambda x: tnp.astype(x, np.float64))(M)
    with pytest.raises(Exception, match="index 7 is out of bounds"):
        np.asarray(jax.jit(tnp.take)(M[0], 7))


def test_gradient_tapes(tf):
    with ta.config(backend="tensorflow"):
        expected = ta.grad(loss)(M) + 1
    variable, whole = tf.Variable(M), ta.jit(loss)

    def gradient(function):
        with tf.GradientTape() as tape:
            total = function(variable) + tf.reduce_sum(variable)
        return tape.gradient(total, variable)

    np.testing.assert_allclose(gradient(loss), expected, 1e-4)
    np.testing.assert_allclose(tf.function(gradient, autograph=False)(whole), expected, 1e-4)
    np.testing.assert_array_equal(physics.laplace(variable), physics.laplace(M))


def test_a_watched_tensor_is_found_anywhere_in_a_long_list(tf):
    x = tf.Variable(2.0, dtype=tf.float64)
    with tf.GradientTape() as tape:
        total = tnp.sum(tnp.asarray([[0.0]] * 40 + [[3 * x]] + [[0.0]] * 40))
    assert float(tape.gradient(total, x)) == 3


def test_nested_tapes_and_complex_values(tf):
    x, z = tf.Variable(2.0), tf.Variable(1 + 2j)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            cube = tnp.pow(x, 3)
        slope = inner.gradient(cube, x)
    assert [float(slope), float(outer.gradient(slope, x))] == [12, 12]
    with tf.GradientTape(persistent=True) as tape:
        ours, theirs = (tf.math.imag(exp(z * 1j) * (2 - 1j)) for exp in (tnp.exp, tf.exp))
    np.testing.assert_allclose(tape.gradient(ours, z), tape.gradient(theirs, z))


def test_a_variable_that_a_compiled_function_reads(tf):
    scale = tf.Variable(2.0, dtype=tf.float64)
    scaled = ta.jit(lambda u: tnp.sum(u * scale))
    with ta.config(backend="tensorflow"):
        assert scaled(np.ones(3)) == 6
        scale.assign(3.0)
        assert scaled(np.ones(3)) == 9
        with tf.GradientTape() as tape:
            total = scaled(np.ones(3))
    assert float(tape.gradient(total, scale)) == 3
