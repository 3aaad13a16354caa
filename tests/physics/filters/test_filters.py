import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.physics.helpers import MODES, STRATEGIES, assert_close, examples, in_batches, noise
from tpuapps import physics

NAMES = [
    "correlate",
    "convolve",
    "correlate1d",
    "convolve1d",
    "laplace",
    "gaussian_filter",
    "uniform_filter",
    "sobel",
]
INTEGERS = ["uint8", "int8", "uint16", "int16", "int32", "uint32", "int64"]


@st.composite
def calls(draw, dtypes, whole_weights=False):
    """A filter's name, a grid, and keyword arguments."""
    shape = draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
    ndim, name, dtype = len(shape), draw(st.sampled_from(NAMES)), np.dtype(draw(st.sampled_from(dtypes)))
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    field = (
        rng.standard_normal(shape)
        if dtype.kind == "f"
        else rng.integers(0, 120, shape) * rng.integers(0, 2, shape)
    )
    options = {"mode": draw(st.sampled_from(MODES)), "cval": draw(st.sampled_from([0.0, 2.0]))}

    def weights(size):
        return rng.integers(-3, 4, size) / 2 if whole_weights else rng.standard_normal(size)

    def origin(size):
        return draw(st.integers(-(size // 2), (size - 1) // 2))

    sizes = [draw(st.integers(1, 5)) for _ in shape]
    if name in ("correlate", "convolve"):
        options |= {"weights": weights(sizes), "origin": [origin(size) for size in sizes]}
    elif name.endswith("1d"):
        line = weights(draw(st.integers(1, 12)))
        line = line + draw(st.sampled_from([0, 1, -1])) * line[::-1]
        options |= {"weights": line, "axis": draw(st.integers(-ndim, ndim - 1)), "origin": origin(len(line))}
    else:
        options["mode"] = [draw(st.sampled_from(MODES)) for _ in shape]
    if name == "gaussian_filter" and whole_weights:
        name = "laplace"
    if name == "gaussian_filter":
        options |= {
            "sigma": [draw(st.sampled_from([0, 0.6, 1.5])) for _ in shape],
            "order": draw(st.integers(0, 2)),
        }
    elif name == "uniform_filter":
        options |= {"size": sizes, "origin": [origin(size) for size in sizes]}
    elif name == "sobel":
        options["axis"] = draw(st.integers(0, ndim - 1))
    return name, field.astype(dtype), options


@pytest.mark.parametrize("strategy", [*STRATEGIES, "host"])
@given(call=calls(["float32", "float64"]))
@examples(80)
def test_floats_match_ndimage(strategy, call):
    name, field, options = call
    with ta.config(backend="numpy"):
        ours = getattr(physics, name)(field, **options, strategy=strategy)
    theirs = getattr(ndimage, name)(field, **options)
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1000 * np.finfo(field.dtype).eps)


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(data=st.data())
@examples(80)
def test_integers_match_ndimage_exactly(strategy, data):
    name, field, options = data.draw(calls(INTEGERS, whole_weights=strategy != "shift"))
    with ta.config(backend="numpy"):
        ours = getattr(physics, name)(field, **options, strategy=strategy)
    np.testing.assert_array_equal(ours, getattr(ndimage, name)(field, **options), strict=True)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_mode_on_the_frameworks_and_plans(framework, target, strategy):
    field, weights = noise((13, 21), np.float32), noise((3, 4), seed=1)
    for mode in MODES:
        options = {"mode": mode, "cval": 1.5, "origin": (0, -1)}
        ours = physics.correlate(field, weights, **options, strategy=strategy)
        assert_close(ours, ndimage.correlate(field, weights, **options))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_float64_and_integers_on_a_tpu_plan(strategy):
    field = noise((12, 9))
    image = (field * 40 + 128).astype(np.uint8)
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert_close(
            physics.convolve1d(field, [1, 2.1, 3], strategy=strategy), ndimage.convolve1d(field, [1, 2.1, 3])
        )
        np.testing.assert_array_equal(
            physics.sobel(image, strategy=strategy), ndimage.sobel(image), strict=True
        )


def test_truncation_to_integers_follows_scipy_to_the_last_bit(backend):
    # On flat patches the sum lands a rounding above or below a whole number, and the cast shows which.
    image = np.repeat(np.arange(256, dtype=np.uint8), 12)[:, None] * np.ones(5, np.uint8)
    for name, argument in [
        ("gaussian_filter", 1.1),
        ("uniform_filter", 3),
        ("correlate", np.full((3, 3), 1 / 9)),
    ]:
        ours = getattr(physics, name)(image, argument, strategy="shift")
        np.testing.assert_array_equal(ours, getattr(ndimage, name)(image, argument), strict=True)
    with pytest.raises(ta.UnsupportedError, match="truncated"):
        physics.gaussian_filter(image, 1.1, strategy="conv")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_known_edge_cases(strategy):
    def run(name, *args, **options):
        return getattr(physics, name)(*args, **options, strategy=strategy).tolist()

    by_mode = {"reflect": [1, 1, 2], "mirror": [2, 1, 2], "wrap": [4, 1, 2], "constant": [0, 1, 2]}
    assert {mode: run("correlate", [1, 2, 4], [1, 0, 0], mode=mode) for mode in by_mode} == by_mode
    spike = [0, 0, 1, 0, 0]
    assert run("correlate", spike, [1, 2, 3]) == [0, 3, 2, 1, 0]
    assert run("convolve", spike, [1, 2, 3]) == [0, 1, 2, 3, 0]
    assert run("correlate", spike, [1, 2]) == [0, 0, 2, 1, 0]
    assert run("convolve", spike, [1, 2]) == [0, 1, 2, 0, 0]
    assert run("laplace", [0, 9, 0]) == [9, -18, 9]
    assert run("laplace", np.array([0, 9, 0], np.uint8)) == [9, 238, 9]


@pytest.mark.parametrize("strategy", ["shift", "host"])
def test_laplace_with_spacing_by_axis(strategy):
    ours = physics.laplace(np.pad([[1]], 1), mode="constant", dx=(0.5, 2), strategy=strategy)
    assert ours.tolist() == [[0, 4, 0], [0.25, -8.5, 0.25], [0, 4, 0]]


def test_nan_spreads_no_further_than_in_scipy(framework, target):
    field = noise((13, 21), np.float32).copy()
    field[0, 0], field[6, 9] = np.inf, np.nan
    weights = noise((7, 7)) * (noise((7, 7), seed=1) > -1)
    assert_close(
        physics.correlate(field, weights, mode="constant"), ndimage.correlate(field, weights, mode="constant")
    )
    with pytest.raises(ta.UnsupportedError, match="NaN"):
        physics.correlate(field, weights, strategy="conv")


def test_many_taps_are_summed_in_a_loop(backend):
    field, weights = noise((20, 20)), noise((13, 12), seed=1)
    assert_close(physics.correlate(field, weights, strategy="shift"), ndimage.correlate(field, weights))


@pytest.mark.parametrize("strategy", ["shift", "host"])
def test_complex_bool_output_and_axes(strategy):
    field, weights = noise((5, 6, 4)), noise((3, 2), seed=1)
    twisted = field + 1j * field[::-1]
    for name, values, options in [
        ("correlate", twisted, {"weights": weights * (1 + 2j), "axes": (2, 0), "origin": (-1, 1)}),
        ("convolve", field.astype(np.float32), {"weights": weights * 1j, "axes": (0, 1)}),
        ("correlate1d", twisted, {"weights": [1j, 2], "mode": "constant", "cval": 1j}),
        ("gaussian_filter", twisted, {"sigma": 1, "axes": 1, "radius": 2}),
        ("sobel", (field * 50).astype(np.int8), {"output": np.float32}),
        ("laplace", field.reshape(5, 3, 2, 4), {"axes": (1, 3)}),
    ]:
        assert_close(
            getattr(physics, name)(values, **options, strategy=strategy),
            getattr(ndimage, name)(values, **options),
        )
    for values, options in [
        (field > 0, {}),
        (field * 9, {"output": "int16"}),
        ((field > 0) * np.uint64(2**61), {}),
    ]:
        ours = physics.correlate1d(values, [1, 2, 3], **options, strategy=strategy)
        np.testing.assert_array_equal(ours != 0, ndimage.correlate1d(values, [1, 2, 3], **options) != 0)
    target = field.copy()
    assert physics.laplace(target, output=target, strategy=strategy) is target
    assert_close(target, ndimage.laplace(field))


def test_signatures_extend_ndimages():
    for name in NAMES:
        ours = inspect.signature(getattr(physics, name)).parameters
        theirs = inspect.signature(getattr(ndimage, name)).parameters
        assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [
            (p.name, p.default) for p in theirs.values()
        ]


def test_arguments_come_in_scipys_order():
    assert physics.correlate([1, 2, 4], [1, 0, 0], None, "wrap").tolist() == [4, 1, 2]
    assert physics.correlate([1, 2, 4], [1, 0, 0], None, "constant", 7, 1).tolist() == [7, 7, 1]
    with pytest.raises(TypeError, match="Write mode='wrap'"):
        physics.correlate([1, 2, 4], [1, 0, 0], "wrap")


def test_empty_and_zero_dimensional_input():
    assert physics.laplace(np.zeros((0, 3), np.float32)).shape == (0, 3)
    assert physics.gaussian_filter(2.0, 1) == 2


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("mode", MODES)
def test_windows_give_the_same_answer(strategy, mode):
    field = noise((45, 70))
    with ta.config(backend="numpy"):
        ours = in_batches(60_000, physics.gaussian_filter, field, 0.8, mode=mode, cval=2, strategy=strategy)
    assert_close(ours, ndimage.gaussian_filter(field, 0.8, mode=mode, cval=2))


def test_similar_lengths_share_a_program(framework):
    with ta.profile() as profile:
        for length in range(1000, 1020):
            field = noise(length, np.float32)
            assert_close(physics.laplace(field, mode="wrap"), ndimage.laplace(field, mode="wrap"))
    assert sum(step.compiled for step in profile.steps) <= 1


def test_device_arrays_stay_and_trace(framework):
    field = noise((13, 21), np.float32)
    ours = physics.laplace(tnp.asarray(field))
    assert isinstance(ours, ta.Array)
    assert_close(np.asarray(ours), ndimage.laplace(field))
    assert_close(ta.jit(lambda u: 2 * physics.laplace(u))(field), 2 * ndimage.laplace(field))
    large = (field * 1e8).astype(np.int32)
    ours = ta.jit(lambda u: physics.laplace(u, strategy="shift"))(large)
    np.testing.assert_array_equal(ours, ndimage.laplace(large), strict=True)


def test_int8_is_close_but_quantised(backend):
    field, weights = 300 + noise((16, 16), np.float32), np.abs(noise((3, 3)))
    error = np.abs(
        physics.correlate(field, weights, precision="int8") - ndimage.correlate(field, weights)
    ).max()
    assert 1e-3 < error < 0.3


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "unknown mode 'symmetric'", lambda: physics.correlate([1.0], [1], mode="symmetric")),
        (ValueError, "need 2 axes", lambda: physics.correlate(np.eye(3), [1, 2])),
        (ValueError, "invalid origin 2", lambda: physics.correlate1d([1.0], [1, 2, 3], origin=2)),
        (ValueError, "sigma has 3 entries", lambda: physics.gaussian_filter(np.eye(3), (1, 1, 1))),
        (ValueError, "past the limit", lambda: physics.gaussian_filter(np.eye(3), 1e12)),
        (ValueError, "out of bounds", lambda: physics.sobel(np.eye(3), axis=2)),
        (TypeError, "float16", lambda: physics.laplace(np.eye(3, dtype=np.float16))),
        (ValueError, "precision", lambda: physics.laplace(np.eye(3), precision="int4")),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
