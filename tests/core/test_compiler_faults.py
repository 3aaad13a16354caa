"""Programs that some version of XLA for CPUs gets wrong, crashes on, or never ends."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.processes import run_python
from tpuapps import core


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_of_a_broadcast_is_the_same_every_time(framework, dtype):
    column = (np.arange(1024) % 3).astype(dtype)[:, None]
    shape = (2, 1024, 1024)
    sums = ta.jit(lambda x: (tnp.sum(tnp.broadcast_to(x, shape)), tnp.sum((x + 1) * tnp.ones(shape, dtype))))
    assert {tuple(map(float, sums(column))) for _ in range(100)} == {(2048 * 1023, 2048 * 2047)}


def test_an_inner_product_of_broadcasts_is_the_same_every_time(framework):
    column = (np.arange(1024.0) % 3)[:, None]

    @ta.jit
    def products(x):
        wide = tnp.broadcast_to(x, (2, 1024, 1024))
        return tnp.einsum("abc,abc->", wide, wide), wide.reshape(-1) @ (wide + 1).reshape(-1)

    assert {tuple(map(float, products(column))) for _ in range(100)} == {(2048 * 1705, 2048 * 2728)}


@pytest.mark.parametrize(
    ("dtype", "total"), [("float64", "float64"), ("bfloat16", "float32"), ("int8", "float32")]
)
def test_long_inner_products_pair_their_axes(framework, dtype, total):
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 3, 40, 41, 2))
    left, right = core.astype(a[:, None], dtype), core.astype(b.T[..., None], dtype)
    products = ta.jit(lambda x, y: core.dot(x, y, ((3, 2), (1, 2)), ((4, 0), (0, 3)), dtype=total))
    expected = np.einsum("abcd,abcd->da", a, b).astype(total)[..., None, None]
    np.testing.assert_array_equal(np.asarray(products(left, right)), expected, strict=True)


def test_a_long_sum_keeps_its_digits_and_special_values(framework):
    rows = np.full((4, 1 << 20), 0.1, np.float32)
    rows[1, 7], rows[2, -1], rows[3, [5, 9000]] = np.nan, np.inf, (np.inf, -np.inf)
    sums = ta.jit(lambda x: tnp.sum(x, axis=1))(rows)
    np.testing.assert_allclose(sums, [0.1 * 2**20, np.nan, np.inf, np.nan], rtol=2e-6)


def test_the_last_column_of_a_summed_product(framework):
    generator = np.random.default_rng(0)
    matrix, points = generator.random((3, 3)), generator.random((16385, 3))
    lengths = ta.jit(lambda m, x: tnp.sum((m @ x.T) ** 2, axis=0))(matrix, points)
    np.testing.assert_allclose(lengths, np.sum((matrix @ points.T) ** 2, axis=0), rtol=1e-12)


def test_a_sum_of_products_with_seven_axes(framework):
    x = np.random.default_rng(0).random((3, 1, 2, 2, 8, 8, 8), np.float32)
    total = ta.jit(lambda a, b: tnp.sum(a * b, axis=3))(x, x + 1)
    np.testing.assert_allclose(total, np.sum(x * (x + 1), axis=3), rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("compiler", ["ta", "jax"])
def test_several_transforms_at_once_end(compiler):
    pytest.importorskip("jax")
    script = f"""
        import faulthandler, jax, numpy as np, tpuapps as ta, tpuapps.numpy as tnp
        faulthandler.dump_traceback_later(120, exit=True)
        x = np.random.default_rng(0).random((8, 512, 512))
        trip = lambda x, i: tnp.fft.irfft2(tnp.fft.rfft2(tnp.sin(x + i)) * i)
        trips = {compiler}.jit(lambda x: [trip(x, i) for i in range(1, 5)])
        error = 1e-8 if {compiler} is ta else 1e-4
        print(all(np.allclose(trips(x)[2], 3 * np.sin(x + 3), atol=error) for _ in range(5)))
    """
    assert run_python(script, TPUAPPS_BACKEND="jax").stdout == "True\n"


def test_programs_that_differ_only_in_a_large_constant_are_told_apart(framework):
    for scale in (1, 2):
        weights = scale * np.arange(1000.0)
        assert ta.jit(lambda x: tnp.sum(x * weights))(np.ones(1000)) == weights.sum()  # noqa: B023
