"""What `tpuapps.numpy` has beyond the standard, against NumPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.numpy.helpers import assert_same, combinations, difference, evaluate, primitives_for_tpu, sample

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]
CASES = {
    "einsum": lambda xp, x: (
        xp.einsum("ij,kj->ik", x, x),
        xp.einsum("ii", x[:, :3]),
        xp.einsum("...j,...j", x, x[0]),
        xp.einsum("ij,jk,kl->li", x, x.T, x),
        xp.einsum(x, [0, 1], x[0], [1], [1, 0]),
    ),
    "pad": lambda xp, x: [xp.pad(x, ((1, 2), (9, 0)), mode) for mode in MODES],
    "pad with values": lambda xp, x: xp.pad(x, 1, constant_values=((1, 2), (3, 4))),
    "convolve": lambda xp, x: [xp.convolve(x[0], x.ravel(), mode) for mode in ("full", "same", "valid")],
    "correlate": lambda xp, x: (xp.correlate(x.ravel(), x[0]), xp.correlate(x[0], x.ravel(), "same")),
    "histogram": lambda xp, x: (xp.histogram(x, 4, (-4, 4)), xp.histogram(x, [-1, 0, 3], density=True)),
    "dot outer trace": lambda xp, x: (xp.dot(x, x[0]), xp.dot(x, 2), xp.outer(x[0], x), xp.trace(x, 1)),
    "diag": lambda xp, x: (xp.diag(x[0], -1), xp.diag(x, 2), xp.diagonal(x, -5), xp.identity(2)),
    "joining": lambda xp, x: (
        xp.vstack([x, x[0]]),
        xp.hstack([x, x]),
        xp.split(x, 2, 1),
        xp.split(x, [1, 9]),
    ),
    "lists": lambda xp, x: (xp.array([[x[0, 0], x[1, 1]]]), xp.sum([x, x]), x[[x[0, 0].astype(int) * 0, 1]]),
    "median": lambda xp, x: (xp.median(x), xp.median(x, 0, keepdims=True)),
    "round": lambda xp, x: (xp.round(x, 1), xp.round(x * 7, -1)),
    "close": lambda xp, x: (xp.isclose(x, 3, atol=1), xp.allclose(x, x + 1e-9)),
    "isin": lambda xp, x: (xp.isin(x, [3, 0], invert=True), xp.isin(x, x[:0])),
    "roll by an array": lambda xp, x: xp.roll(x, x[0].argmax() - 6, 1),
    "fft2": lambda xp, x: (xp.fft.ifft2(xp.fft.fft2(x)), xp.fft.irfft2(xp.fft.rfft2(x))),
    "reducing methods": lambda xp, x: (
        x.sum(0),
        x.prod(1),
        x.mean(),
        x.std(ddof=1),
        x.var(0),
        x.max(),
        x.min(1),
    ),
    "searching methods": lambda xp, x: (x.any(), x.all(0), x.argmax(), x.argmin(0), x.take([5, -1])),
    "shaping methods": lambda xp, x: (
        x.reshape(2, 6),
        x.transpose(1, 0),
        x.flatten(),
        x.swapaxes(0, 1).copy(),
    ),
    "other methods": lambda xp, x: (x.cumsum(), x.cumprod(0), x.clip(0, 2), x.repeat(2), x.real, x.imag, +x),
    "NumPy's own functions": lambda xp, x: (
        np.sum(np.tanh(x * 1.0), axis=0),
        np.concatenate([x, np.ones((1, 4), x.dtype)]),
        np.arange(4) - x,
        np.where(x > 0, x, 0),
        np.fft.fftshift(x),
        np.linalg.norm(x),
    ),
}
EAGER_CASES = {
    "bincount": lambda xp, x: (
        xp.bincount(abs(x.ravel()).astype("int32"), minlength=9),
        xp.bincount(x.ravel() > 0, x.ravel()),
    ),
    "unique": lambda xp, x: (
        xp.unique(x, True, True, True),
        xp.unique([np.nan, 1, np.nan]),
        xp.unique(x[:0]),
    ),
    "where": lambda xp, x: xp.where(x > 0),
    "histogram of the whole range": lambda xp, x: xp.histogram(x, 3, weights=x),
}


@combinations(["int32", "float32", "float64"], compiled=["int32", "float32"], eager=["float32"])
def test_matches_numpy(backend, dtype, compiled):
    x = sample(dtype)
    cases = CASES if compiled else CASES | EAGER_CASES
    assert_same(evaluate(cases, [x], compiled), {name: case(np, x) for name, case in cases.items()})


def test_fixed_sizes_make_counting_compile(backend, target):
    x = np.array([0, 3, 3, 9, -1])
    counts, (places,) = ta.jit(lambda x: (tnp.bincount(x, length=4), tnp.nonzero(x == 3, size=3)))(x)
    assert (counts.tolist(), places.tolist()) == ([1, 0, 0, 2], [1, 2, 0])


def test_extremes_keep_nan_at_any_size(backend):
    x = np.arange(100_000, dtype=np.float32)
    x[70_001] = np.nan
    results = ta.jit(lambda x: (x.max(), x.min(), tnp.maximum(x, 0)[70_001], x.argmax(), x.argmin()))(x)
    np.testing.assert_equal([*results, float(tnp.max(x))], [np.nan, np.nan, np.nan, 70_001, 70_001, np.nan])


def test_nan_sorts_last(backend):
    x = np.array([np.nan, 2, -0.0, -np.nan, 0.0, -np.inf, np.inf])
    order, places = ta.jit(lambda x: (tnp.argsort(x), tnp.searchsorted(tnp.sort(x), x)))(x)
    assert order.tolist() == np.argsort(x, kind="stable").tolist()
    assert places.tolist() == np.searchsorted(np.sort(x), x).tolist()


def test_large_integers_stay_exact(backend, target):
    x = np.random.default_rng(0).integers(-(2**40), 2**40, (96, 96))
    product, contracted = ta.jit(lambda x: (x @ x, tnp.einsum("ij,ij->i", x, x)))(x)
    np.testing.assert_array_equal(product, x @ x, strict=True)
    np.testing.assert_array_equal(contracted, (x * x).sum(1), strict=True)


@pytest.mark.parametrize("dtype", ["int64", "float64", "complex128"])
def test_a_tpus_plan_multiplies_64_bit_matrices_in_narrow_parts(dtype):
    x = sample(dtype, (4, 4))
    with primitives_for_tpu() as steps:
        tnp.asarray(x) @ x, tnp.einsum("ij,kj->ik", x, x), tnp.tensordot(x, x), tnp.dot(x[0], x)
    widths = [operands[0].itemsize for name, operands in steps if name in ("dot", "conv")]
    assert len(widths) >= 4 and max(widths) <= 2


def test_isin_tells_large_integers_apart(backend):
    found = tnp.isin(np.array([2**53 + 1, 2**53, -1]), np.array([2**53, 2**64 - 1], np.uint64))
    assert found.tolist() == [False, True, False]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.text("abcd", max_size=4), min_size=1, max_size=4), st.permutations("abcd"), st.integers(0, 5)
)
def test_einsum_matches_numpy(terms, order, kept):
    lengths = {"a": 2, "b": 3, "c": 1, "d": 4}
    operands = [sample("int64", [lengths[letter] for letter in term], n) for n, term in enumerate(terms)]
    output = "".join(letter for letter in order[:kept] if letter in "".join(terms))
    subscripts = ",".join(terms) + ("" if kept == 5 else f"->{output}")
    with ta.config(backend="numpy", plan_for="tpu-v5e" if kept % 2 else None):
        assert difference(tnp.einsum(subscripts, *operands), np.einsum(subscripts, *operands)) is None


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(0, 12), st.integers(0, 12), st.sampled_from(MODES))
def test_pad_matches_numpy(length, before, after, mode):
    x = np.arange(length)
    with ta.config(backend="numpy"):
        assert difference(tnp.pad(x, (before, after), mode), np.pad(x, (before, after), mode)) is None


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 7), st.integers(1, 7), st.sampled_from(["full", "same", "valid"]), st.booleans())
def test_convolve_and_correlate_match_numpy(first, second, mode, is_complex):
    a, v = (sample("complex128" if is_complex else "int8", (n,), n) for n in (first, second))
    with ta.config(backend="numpy"):
        assert difference(tnp.convolve(a, v, mode), np.convolve(a, v, mode)) is None
        assert difference(tnp.correlate(a, v, mode), np.correlate(a, v, mode)) is None


BAD_CALLS = {
    "broadcast": lambda xp, x: x + x.T,
    "matmul": lambda xp, x: x @ x,
    "integer matmul": lambda xp, x: x.astype(int) @ x.astype(int),
    "axis": lambda xp, x: xp.sum(x, axis=2),
    "repeated axis": lambda xp, x: xp.mean(x, axis=(0, 0)),
    "reshape": lambda xp, x: xp.reshape(x, (5, -1)),
    "concatenate": lambda xp, x: xp.concatenate([x, x.T]),
    "stack": lambda xp, x: xp.stack([x, x[0]]),
    "shift of floats": lambda xp, x: x << 1,
    "negative power": lambda xp, x: x.astype(int) ** -1,
    "overflow": lambda xp, x: x.astype("int8") + 300,
    "empty maximum": lambda xp, x: x[:0].max(),
    "take": lambda xp, x: xp.take(x, [12]),
    "einsum shapes": lambda xp, x: xp.einsum("ij,jk", x, x),
    "einsum subscripts": lambda xp, x: xp.einsum("ij->k", x),
    "tensordot": lambda xp, x: xp.tensordot(x, x, 1),
    "pad width": lambda xp, x: xp.pad(x, -1),
    "pad mode": lambda xp, x: xp.pad(x, 1, "mirror"),
    "pad empty": lambda xp, x: xp.pad(x[:0], 1, "wrap"),
    "convolve": lambda xp, x: xp.convolve(x, x),
    "bincount": lambda xp, x: xp.bincount(x[0]),
    "split": lambda xp, x: xp.split(x, 2),
    "repeat": lambda xp, x: xp.repeat(x, [1, 2], axis=0),
    "fft length": lambda xp, x: xp.fft.fft(x, 0),
    "fft norm": lambda xp, x: xp.fft.fft(x, norm="unit"),
    "zeros": lambda xp, x: xp.zeros(-1),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_bad_calls_raise_what_numpy_raises(backend, compiled):
    x = sample("float32")
    for name, call in BAD_CALLS.items():
        with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as theirs:
            call(np, x)
        with pytest.raises(theirs.type) as ours:
            evaluate({name: call}, [x], compiled)
        assert not any(word in str(ours.value).lower() for word in ("jax", "tensor ", "xla")), name


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda x: x if x[0] > 0 else -x, "ta.cond"),
        (lambda x: x[x > 0], "tnp.where"),
        (tnp.nonzero, "size="),
        (tnp.bincount, "length="),
        (tnp.unique, "outside the compiled function"),
        (np.unwrap, "NumPy's unwrap"),
    ],
)
def test_needing_a_traced_value_names_the_remedy(framework, call, remedy):
    with pytest.raises(ta.UnsupportedError, match=remedy):
        ta.jit(call)(np.arange(3))


def test_names_that_we_lack_are_numpys_own():
    assert (tnp.random, tnp.errstate, tnp.linalg.multi_dot) == (np.random, np.errstate, np.linalg.multi_dot)
    with ta.config(backend="numpy"):
        x = tnp.arange(3.0)
        assert [tnp.isscalar(value) for value in (x.sum(), 1.0, x, tnp.zeros(()))] == [1, 1, 0, 0]
        np.testing.assert_array_equal(ta.jit(lambda x: tnp.append(x, 7))(x), [0, 1, 2, 7])
    for name in ("flipud", "nonsense", "__version__"):  # NumPy's `flipud` would give a stale view
        assert not hasattr(tnp, name)


def test_labels_count_in_choices_products_and_batches():
    frame = pd.DataFrame(np.eye(2), index=["p", "q"], columns=["x", "y"])
    for call in (
        lambda: tnp.where(frame > 0, frame, frame[["y", "x"]]),
        lambda: tnp.matmul(frame, frame.iloc[0][::-1]),
        lambda: ta.map_batches(lambda a, b: a[:, 0] - b, frame[["x"]], frame[::-1].x),
    ):
        with ta.config(backend="numpy"), pytest.raises(ValueError, match="position"):
            call()


@pytest.mark.parametrize("module", [tnp, tnp.linalg, tnp.fft], ids=["numpy", "linalg", "fft"])
def test_functions_are_pickled_by_name(module):
    functions = [one for name in module.__all__ if callable(one := getattr(module, name))]
    assert [one for one in functions if pickle.loads(pickle.dumps(one)) is not one] == []
