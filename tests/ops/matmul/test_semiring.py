"""The nine semiring products against their definitions in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.ops.helpers import assert_matches, batched, quick, random_array
from tpuapps import ops

DEFINITIONS = {
    "plus-mul": (np.add, np.multiply),
    "min-plus": (np.minimum, np.add),
    "max-plus": (np.maximum, np.add),
    "min-mul": (np.minimum, np.multiply),
    "max-mul": (np.maximum, np.multiply),
    "min-max": (np.minimum, np.maximum),
    "max-min": (np.maximum, np.minimum),
    "or-and": (np.logical_or, np.logical_and),
    "plus-norm": (np.add, lambda x, y: (x - y) ** 2),
}
SELECTING = [name for name in DEFINITIONS if name.startswith("m")]
CASES = [(name, "sweep") for name in DEFINITIONS] + [(n, "matmul") for n in DEFINITIONS if n not in SELECTING]


def assert_product(actual, name, a, b, c=None):
    add, multiply = DEFINITIONS[name]
    with np.errstate(invalid="ignore"):
        terms = multiply(a[..., None], b[..., None, :, :])
        expected = add.reduce(terms, -2, terms.dtype)
    expected = expected if c is None else add(expected, c)
    assert_matches(actual, expected, scale=0 if name in SELECTING else 10 * a.shape[-1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name, strategy", CASES)
def test_each_semiring(backend, name, strategy):
    a, b, c = (
        random_array(shape, "float32", seed) for seed, shape in enumerate([(70, 37), (37, 66), (70, 66)])
    )
    if name == "or-and":
        a, b, c = (x * (x > 1) for x in (a, b, c))
    assert_product(ops.semiring_matmul(a, b, name, c, strategy=strategy), name, a, b, c)


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("inner", [256, 263])
def test_few_long_rows(name, inner):
    a, b = random_array((2, 3, inner), "float64").copy(), random_array((2, inner, 5), "float64", 1).copy()
    a[0, 0, 7], a[1, 1, -1], a[1, 2, 9], b[1, -1, 0], b[1, 9, 1] = np.nan, np.inf, 0, -np.inf, np.inf
    if name == "or-and":
        a, b = a > 1.5, b > 1.5
    with ta.config(backend="numpy"):
        assert_product(ops.semiring_matmul(tnp.asarray(a), b, name, strategy="sweep"), name, a, b)


@pytest.mark.parametrize("name, strategy", CASES)
@quick
@given(
    st.tuples(*[st.integers(1, 40)] * 3),
    st.sampled_from([(), (2,)]),
    st.sampled_from(["uint8", "int32", "int64", "float64"]),
    st.sampled_from(["cpu", "tpu-v5e"]),
)
def test_any_shape_and_dtype(name, strategy, sizes, stack, dtype, plan_for):
    a, b = random_array((*stack, *sizes[:2]), dtype), random_array((*stack, *sizes[1:]), dtype, 1)
    with ta.config(backend="numpy", plan_for=plan_for):
        assert_product(ops.semiring_matmul(a, b, name, strategy=strategy), name, a, b)


@pytest.mark.parametrize("name", SELECTING)
@quick
@given(
    arrays(
        np.float32,
        (3, 3, 3),
        elements=st.sampled_from([0, 1, -2, 3, np.inf, -np.inf, np.nan]),
        fill=st.just(1),
    )
)
def test_special_values(name, matrices):
    with ta.config(backend="numpy"):
        assert_product(ops.semiring_matmul(*matrices[:2], name, matrices[2]), name, *matrices)


def test_nan_in_a_long_reduction(backend, target):
    a, b = random_array((3, 100_000), "float32").copy(), random_array((100_000, 2), "float32", 1).copy()
    a[0, 60_000], a[1, 5], b[5, 1] = np.nan, np.inf, -np.inf
    assert_product(ops.semiring_matmul(a, b, "max-plus", strategy="sweep"), "max-plus", a, b)


def test_close_points_keep_their_distance(backend, target):
    points = np.float32([[-1e4, 0], [1e4, 0], [1e4, 0.25]])
    assert ops.semiring_matmul(points, points.T, "plus-norm")[1, 2] == 0.0625


@pytest.mark.parametrize("name", ["min-plus", "plus-norm"])
def test_blocks_of_all_three_axes(backend, name):
    a, b, c = (
        random_array((30, 50), "int32"),
        random_array((50, 41), "int32", 1),
        random_array(41, "int32", 2),
    )
    assert_product(batched(ops.semiring_matmul, a, b, name, c, memory_limit=30_000), name, a, b, c)


def test_inside_a_compiled_function_and_on_the_device(backend):
    a = random_array((9, 9), "float64")
    assert_product(ta.jit(lambda a: ops.semiring_matmul(a, a, "min-max", a))(a), "min-max", a, a, a)
    on_device = ops.semiring_matmul(tnp.asarray(a), a[0], "min-plus")
    assert isinstance(on_device, ta.Array)
    assert_product(on_device[:, None], "min-plus", a, a[0][:, None])


def test_an_empty_sum_is_the_identity():
    assert_matches(ops.semiring_matmul(np.ones((2, 0)), np.ones((0, 1)), "min-plus"), np.full((2, 1), np.inf))


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (([1], [1], "min-minus"), ValueError, "Choose one of plus-mul, min-plus"),
        (([1], [1, 2], "min-plus"), ValueError, "do not align"),
        (([1j], [1], "min-plus"), TypeError, "not defined on complex128"),
        (([[1]], [[1]], "min-plus", [1, 2]), ValueError, r"c has shape \(2,\)"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"ops.semiring_matmul.*{message}"):
        ops.semiring_matmul(*arguments)


def test_a_minimum_has_no_ordinary_product():
    with pytest.raises(ta.UnsupportedError, match="can only add"):
        ops.semiring_matmul([1], [1], "min-plus", strategy="matmul")


def test_a_python_number_as_c_is_treated_as_in_numpy():
    for dtype, c in [(np.float32, np.inf), (np.float32, 1.5), (np.int8, 1), (np.int8, 1.5)]:
        ones = np.ones((2, 2), dtype)
        result = ops.semiring_matmul(ones, ones, "min-plus", c)
        np.testing.assert_array_equal(result, np.minimum(ones + ones, c), strict=True)
    for dtype, c in [(np.int8, 1000), (np.uint8, -1)]:
        with pytest.raises(OverflowError, match="out of bounds"):
            ops.semiring_matmul(np.ones((2, 2), dtype), np.ones((2, 2), dtype), "max-plus", c)
