"""Random numbers: published answers, JAX's bits, the same on every backend, and the right distributions."""

import numpy as np
import pytest
import scipy.stats

import tpuapps as ta
from tpuapps import random


def draw(key):
    first, second = random.split(key)
    return {
        "bits": random.bits(random.fold_in(first, 7), (3, 5), np.uint64),
        "single": random.uniform(second, (3, 5), np.float32),
        "double": random.uniform(second, 9),
        "normal": random.normal(second, 9, np.float32),
    }


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), [0x6B200159, 0x99BA4EFE]),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(key, counter, expected):
    with ta.config(backend="numpy"):
        words = random.threefry(ta.numpy.asarray(key, np.uint32), *np.array(counter, np.uint32))
    assert [int(word) for word in words] == expected


def test_keys_and_bits_are_those_of_jax():
    jax = pytest.importorskip("jax")
    theirs = jax.random.PRNGKey(1234)
    with ta.config(backend="numpy"):
        ours = random.key(1234)
        np.testing.assert_array_equal(random.split(ours, 3), jax.random.split(theirs, 3))
        np.testing.assert_array_equal(random.fold_in(ours, 9), jax.random.fold_in(theirs, 9))
        np.testing.assert_array_equal(
            random.uniform(ours, (4, 5), "float32"), jax.random.uniform(theirs, (4, 5))
        )


def test_every_backend_gives_the_same_numbers(framework):
    with ta.config(backend="numpy", strict=False):
        expected = {name: np.asarray(values) for name, values in draw(random.key(2**40 + 3)).items()}
    compiled = ta.jit(lambda seed: draw(random.key(seed)))(2**40 + 3)
    for name in ("bits", "single", "double"):
        np.testing.assert_array_equal(compiled[name], expected[name], strict=True)
    np.testing.assert_allclose(compiled["normal"], expected["normal"], atol=1e-6)
    eager = random.uniform(random.key(5), 4)
    with ta.config(backend="numpy", strict=False):
        assert eager.tolist() == random.uniform(random.key(5), 4).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distributions(dtype):
    with ta.config(backend="numpy"):
        first, second = random.split(random.key(0))
        uniform = np.asarray(random.uniform(first, 100_000, dtype, -2, 3))
        normal = np.asarray(random.normal(second, 100_000, dtype))
        narrow = np.asarray(random.uniform(first, 100, dtype, 1, 1 + np.finfo(dtype).eps))
    assert uniform.dtype == normal.dtype == dtype
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-2, 5).cdf).pvalue > 0.001
    assert scipy.stats.kstest(normal, scipy.stats.norm.cdf).pvalue > 0.001
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 0.01
    assert (narrow == 1).all()


def test_bad_arguments_are_explained():
    with ta.config(backend="numpy"):
        key = random.key(0)
        for call, error, message in [
            (lambda: random.uniform(0), TypeError, r"ta\.random\.key\(seed\)"),
            (lambda: random.normal(random.split(key)), TypeError, "one row"),
            (lambda: random.key(1.5), TypeError, "must be an integer"),
            (lambda: random.key(2**64), ValueError, "64 bits"),
            (lambda: random.uniform(key, 2, int), TypeError, "float32 or float64"),
            (lambda: random.uniform(key, 2, maxval=np.ones(3)), ValueError, "shape"),
            (lambda: random.bits(key, -1), ValueError, "negative"),
        ]:
            with pytest.raises(error, match=message):
                call()
