"""Special values, narrow integers and Python numbers, where a plain translation gives another answer."""

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.numpy.helpers import assert_same, evaluate
from tests.processes import run_python

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MATRIX = np.arange(12, dtype=np.int8).reshape(3, 4)
WEIGHTS = np.array([np.inf, 2, 1, np.nan])
COMPLEX = np.array([1, 2 + 1j, np.inf, complex(0, np.nan), complex(1, np.nan), complex(np.nan, 1)])
CASES = {
    "unsigned arguments": lambda xp, x, v, z: (
        xp.diag(x[0], np.uint8(1)),
        xp.diagonal(x, np.uint8(1)),
        xp.linalg.trace(x, offset=np.int8(-128)),
        xp.size(x, (0, -1)),
    ),
    "narrow shifts": lambda xp, x, v, z: (
        xp.roll(x, x[0, 1].astype("uint8"), 0),
        xp.roll(x, x[0, 1].astype("uint64"), 0),
        xp.roll(xp.arange(300), x[0, 0] - 127 - 1),
    ),
    "dtypes": lambda xp, x, v, z: (xp.rint(x), xp.stack([x[0, 0], 300]), divmod(7, x + 1)),
    "weights that are not finite": lambda xp, x, v, z: (
        xp.convolve(x.ravel() + 1, v[:3]),
        xp.correlate(x.ravel() + 1, v[1:], "same"),
        xp.correlate(v[1:], x.ravel() + 1, "full"),
    ),
    "square roots": lambda xp, x, v, z: (-v) ** 0.5,
    "complex NaN": lambda xp, x, v, z: (xp.searchsorted(z, z), xp.searchsorted(z, z, "right"), xp.isin(z, z)),
}


def test_matches_numpy(backend):
    arguments = MATRIX, WEIGHTS, COMPLEX
    expected = {name: case(np, *arguments) for name, case in CASES.items()}
    for compiled in (True, False) if backend == "numpy" else (True,):
        assert_same(evaluate(CASES, arguments, compiled), expected)


def test_a_traced_python_integer_compares_by_value(backend):
    def compare(xp, x, n):
        return x < n, x >= n, n > x, n == x, x != n, xp.clip(x, -300, abs(n)), xp.clip(x, -abs(n), 5)

    compiled = ta.jit(lambda *arguments: compare(tnp, *arguments))
    for x in (np.array([-128, 0, 44, 127], np.int8), np.array([0, 44, 2**64 - 1], np.uint64)):
        for n in (300, 44, 127, -1, -129, 2**40):
            assert_same({n: compiled(x, n)}, {n: compare(np, x, n)})


def test_bfloat16_is_known_by_name_before_its_library_is_loaded():
    script = """
        import sys, tpuapps as ta, tpuapps.numpy as tnp
        ta.configure(backend="numpy")
        print(tnp.finfo(tnp.ones(2, "float16") * 2).bits, "ml_dtypes" in sys.modules)
        print(tnp.finfo(tnp.ones(2, "bfloat16") * 2).eps, tnp.bfloat16)
    """
    assert run_python(script).stdout.split() == ["16", "False", "0.0078125", "bfloat16"]


def test_nextafter_steps_through_16_bit_floats(backend):
    x = np.array([0, -0.0, 1, -1, 6e-8, 65504, np.inf, -np.inf, np.nan], np.float16)
    np.testing.assert_array_equal(
        ta.jit(tnp.nextafter)(x[:, None], x), np.nextafter(x[:, None], x), strict=True
    )


def test_updates_do_not_order_complex_numbers(backend):
    with pytest.raises(TypeError, match="needs real numbers"):
        tnp.asarray(COMPLEX).at[[0, 0]].max(1j)


def test_a_traced_index_beyond_32_bits_does_not_wrap(backend):
    read = ta.jit(lambda x, index: x[index])
    for index in (2**32, 2**31, -(2**32) - 3):
        with pytest.raises(IndexError, match=f"index {index} is out"):
            read(np.arange(5), np.array(index))


def test_a_scans_outputs_take_the_dtype_that_its_carry_ends_with(backend):
    def before(x):
        return [ta.scan(lambda total, row: (total + row, total), start, x)[1] for start in (0, 0.0)]

    for totals in ta.jit(before)(np.full(3, 0.5, np.float32)):
        np.testing.assert_array_equal(totals, np.array([0, 0.5, 1], np.float32), strict=True)


def test_a_python_number_that_a_loop_adds_arrays_to_keeps_their_width(backend):
    def total(wide, narrow):
        count, value = ta.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + wide), (0, 0))
        return count + narrow, value + narrow

    count, value = ta.jit(total)(np.int64(2**40), np.int32(1))
    assert (count.dtype, value) == (np.int32, 2**41 + 1)


def test_a_host_array_is_read_when_a_traced_function_uses_it(backend):
    def reuse(x):
        scratch = np.ones(x.shape)
        first, kept = x + scratch, tnp.asarray(scratch)
        scratch[:] = 5
        return first, kept, x + scratch

    for size in (2, 1024):
        assert [result[0] for result in ta.jit(reuse)(np.zeros(size))] == [1, 1, 5]


def test_a_large_mirrored_matrix_compiles(framework):
    """XLA on a CPU once took minutes over this from a side of 256."""
    lower = np.tril(np.ones((256, 256)))
    np.testing.assert_allclose(tnp.linalg.cholesky(np.tril(lower @ lower.T)), lower, atol=1e-12)
