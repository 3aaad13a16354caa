"""Every elementwise function against array-api-strict, on ordinary and special values."""

import contextlib
import inspect
import itertools

import array_api_strict as strict
import numpy as np
import pytest
import scipy.special

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.numpy.helpers import DTYPES, combinations, evaluate, primitives_for_tpu
from tpuapps.core.primitives import complex_parts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ARITIES = {
    name: len(inspect.signature(function).parameters)
    for name, function in vars(strict).items()
    if getattr(function, "__module__", "").endswith("_elementwise_functions") and name != "clip"
}
# The sign of a zero that these give is not defined.
UNSIGNED_ZEROS = ("maximum", "minimum", "sign")


def values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        chosen = [limits.min, limits.max, 0, 1, 2, 3, 7, limits.bits - 1, limits.bits, 100, -1, -7]
        return np.array([value for value in chosen if value >= limits.min], dtype)
    if dtype.kind == "f":
        sizes = [0.0, 1e-10, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 8.0, 1000.0, 1e30, np.inf]
        return np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    return np.array([1 + 2j, -0.5 + 0.25j, 3 - 1j, -2 - 0.75j, 0.5j, -0.5, 2, -3, 0.05 + 0.05j], dtype)


def operands(name, x1, x2):
    """The standard leaves negative shifts and negative integer exponents undefined."""
    if x2.dtype.kind == "i" and (name == "pow" or "shift" in name):
        x2 = x2 * (x2 > 0)
    return (x1, x2)[: ARITIES[name]]


def mismatches(name, got, expected):
    if expected.dtype.kind not in "fc":
        return got != expected
    wrong = ~np.isclose(
        got, expected, 100 * np.finfo(got.dtype).eps, np.finfo(got.dtype).tiny, equal_nan=True
    )
    if expected.dtype.kind == "f" and name not in UNSIGNED_ZEROS:
        wrong |= (expected == 0) & (np.signbit(got) != np.signbit(expected))
    return wrong


@combinations(DTYPES, compiled=["bool", "int8", "uint64", "float64", "complex64"], eager=["uint8", "float32"])
def test_matches_array_api_strict(backend, dtype, compiled):
    x1, x2 = np.array([*itertools.product(values(dtype), repeat=2)], dtype).T
    expected = {}
    for name in ARITIES:
        if "shift" in name and x1.dtype.kind not in "iu":
            continue
        try:
            expected[name] = np.asarray(getattr(strict, name)(*map(strict.asarray, operands(name, x1, x2))))
        except TypeError:  # the standard does not define this function for this dtype
            continue
    assert len(expected) >= 10
    cases = {name: lambda xp, *x, name=name: getattr(xp, name)(*operands(name, *x)) for name in expected}
    report = []
    for name, result in evaluate(cases, (x1, x2), compiled).items():
        got = np.asarray(result)
        assert got.dtype == expected[name].dtype, name
        if (wrong := mismatches(name, got, expected[name])).any():
            columns = (*operands(name, x1, x2), got, expected[name])
            examples = dict.fromkeys(str(row.tolist()) for row in np.column_stack(columns)[wrong])
            report.append(f"{name} (operands, got, expected): {' '.join(list(examples)[:5])}")
    assert not report, "\n".join(report)


def test_dtypes_promote_as_in_numpy():
    with ta.config(backend="numpy"):
        for first, second in itertools.product(DTYPES, [*DTYPES, True, 2, 2.5, 2j]):
            a, b = np.ones(2, first), np.ones(2, second) if isinstance(second, str) else second
            for name in ("add", "divide", "pow", "equal"):
                ours, theirs = getattr(tnp, name)(tnp.asarray(a), b), getattr(np, name)(a, b)
                np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


def test_a_tpus_plan_builds_complex128_from_parts():
    z = np.array([3 + 4j, -1e200 + 1e200j, 1e-200j, 2])
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        np.testing.assert_allclose(tnp.abs([*z, 0, np.inf]), np.abs([*z, 0, np.inf]), rtol=1e-15)
        np.testing.assert_allclose(tnp.divide(z[0], z), z[0] / z, rtol=1e-15)
        bases, exponents = np.array([[0], [2], [-3 + 1j]]), np.array([0, 0.5, 2 - 1j, -1])
        np.testing.assert_allclose(tnp.pow(bases, exponents), bases**exponents, rtol=1e-14)
        np.testing.assert_allclose(2 / tnp.asarray(z), 2 / z, rtol=1e-15)


@pytest.mark.parametrize("name", complex_parts.FUNCTIONS)
def test_a_tpus_complex128_functions_match_numpy_on_both_sides_of_each_cut(name):
    sizes = [0.0, 1e-12, 0.3, 0.9, 1.0, 1.5, 4.0, 30.0, 1e9]
    z = np.array([complex(*parts) for parts in itertools.product([*sizes, *np.negative(sizes)], repeat=2)])
    # NumPy's own log1p loses the digits of small complex numbers.
    expected = (scipy.special.log1p if name == "log1p" else getattr(np, name))(z)
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        got = np.asarray(getattr(tnp, name)(z))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_allclose(got[finite], expected[finite], rtol=4e-15)


def test_a_tpus_plan_leaves_only_plain_complex128_primitives():
    with primitives_for_tpu() as steps:
        z = tnp.asarray(values("complex128"))
        for name, arity in ARITIES.items():
            with contextlib.suppress(TypeError):  # not defined for complex numbers
                getattr(tnp, name)(*[z] * arity)
    used = {name for name, operands in steps if any(x.dtype == z.dtype for x in operands)}
    arithmetic = {"add", "subtract", "multiply", "negative", "conjugate", "equal", "not_equal"}
    assert used == {"constant", "real", "imag", "where", *arithmetic}


def test_a_tpus_plan_refuses_nextafter_in_float64_only():
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert tnp.nextafter(np.float32(1), 2) == 1 + 2.0**-23
        with pytest.raises(ta.UnsupportedError, match="Use float32"):
            tnp.nextafter([1.0], 2)


def test_integers_compare_by_value(backend):
    signed, unsigned = np.array([-1, 2**53 + 1, 2**62]), np.array([2**64 - 1, 2**53, 2**62], np.uint64)
    results = ta.jit(lambda a, b: (a == b, a < b, b <= a, b > -1, a.astype("int8") < 300))(signed, unsigned)
    assert np.array(results).tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 1], [1, 1, 1], [1, 1, 1]]


def test_logarithms_of_whole_powers_are_whole(backend):
    assert tnp.log2(2.0 ** np.arange(-60, 60)).tolist() == list(range(-60, 60))
    assert tnp.log10(10 ** np.arange(19)).tolist() == list(range(19))


def test_division_by_a_count_is_correctly_rounded(backend):
    mean, rounded = ta.jit(lambda x: (tnp.mean(x), tnp.round(x[0] / 163, 1)))(np.full(49, 49.0))
    assert (mean, rounded) == (49.0, 0.3)


def test_error_function_matches_scipy(backend):
    x = np.linspace(-6, 6, 25)
    np.testing.assert_allclose(tnp.erf(x), scipy.special.erf(x), rtol=1e-14)
    np.testing.assert_allclose(tnp.erfc(x), scipy.special.erfc(x), rtol=1e-13)


def test_the_compiled_error_function_is_within_a_few_ulps(framework):
    sizes = np.r_[np.linspace(0, 7, 200_001), np.geomspace(1e-300, 1e300, 601), np.nextafter(1, 0), np.inf]
    x = np.r_[sizes, -sizes, np.nan]
    got, expected = ta.jit(tnp.erf)(x), scipy.special.erf(x)
    np.testing.assert_array_max_ulp(got[:-1], expected[:-1], 4)
    assert np.isnan(got[-1]) and (np.signbit(got) == np.signbit(x))[:-1].all()
    assert np.abs(got[np.abs(x) >= 6]).min() == np.abs(got[:-1]).max() == 1


@pytest.mark.parametrize("dtype", [tnp.float16, tnp.bfloat16])
def test_16_bit_floats_keep_their_dtype_and_sum_in_32(backend, dtype):
    def work(x):
        return tnp.sum(x), tnp.mean(x), tnp.max(tnp.sqrt(x * 4) / 2), tnp.copysign(x, -x)[0], tnp.std(x)

    results = ta.jit(work)(np.ones(8192, dtype))
    assert [(float(x), x.dtype) for x in results] == [(value, dtype) for value in (8192, 1, 1, -1, 0)]
