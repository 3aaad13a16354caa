"""Indexing, functional updates and assignment, against NumPy."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpuapps as ta
import tpuapps.numpy as tnp

X = np.arange(60).reshape(3, 4, 5) % 7
UFUNCS = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

bounds = st.none() | st.integers(-6, 6)
entries = st.one_of(
    st.integers(-4, 3),
    st.builds(slice, bounds, bounds, st.sampled_from([None, 2, 3, -1, -2])),
    st.sampled_from([None, Ellipsis, slice(None), True, False, np.array(1), np.array([[0], [-1]]), []]),
    st.lists(st.integers(-3, 3), min_size=2, max_size=2).map(np.array),
    st.sampled_from([X[:, 0, 0] > 0, X[0, :, 0] > 2, X[0, 0] > 1, X[0] > 3]),
)


def updated(key, how, values):
    result = X.copy()
    if how == "set":
        result[key] = values
    else:
        UFUNCS[how].at(result, key, values)
    return result


def with_traced_indices(function, key):
    """Compile `function(x, key)`, with the key's integers and integer arrays as arguments."""
    traced = {
        place: entry
        for place, entry in enumerate(key)
        if type(entry) is int or (isinstance(entry, np.ndarray) and entry.dtype != bool)
    }
    return ta.jit(lambda x, given: function(x, tuple(given.get(*item) for item in enumerate(key))))(X, traced)


@pytest.mark.exhaustive
@settings(max_examples=700, deadline=None, derandomize=True)
@given(st.lists(entries, max_size=4).map(tuple), st.sampled_from(["set", *UFUNCS]))
def test_any_key_reads_and_writes_as_in_numpy(key, how):
    with ta.config(backend="numpy"):
        x = tnp.asarray(X)
        try:
            # Older NumPy only warns of an index out of range when the result is empty.
            with warnings.catch_warnings(action="error", category=DeprecationWarning):
                expected = X[key]
        except (IndexError, DeprecationWarning):
            with pytest.raises(IndexError):
                x[key]
            return
        # Where one element is set twice, it gets the same value both times.
        values = expected + 10 if how == "set" else np.arange(expected.size).reshape(expected.shape) % 5

        def both(x, key):
            return x[key], getattr(x.at[key], how)(values)

        for read, written in (both(x, key), with_traced_indices(both, key)):
            np.testing.assert_array_equal(np.asarray(read), expected, strict=True)
            np.testing.assert_array_equal(np.asarray(written), updated(key, how, values), strict=True)


@pytest.mark.parametrize(
    ("key", "how"),
    [
        (np.s_[::2, 1:, ::-2], "set"),
        (np.s_[1, :, -2], "add"),
        (np.s_[np.array([0, 0, -1]), 1:3, np.array([4, 4, 1])], "multiply"),
        (np.s_[:, np.array([[3], [3]])], "max"),
    ],
)
def test_keys_compile(backend, key, how):
    read, written = with_traced_indices(lambda x, key: (x[key], getattr(x.at[key], how)(3)), key)
    np.testing.assert_array_equal(read, X[key], strict=True)
    np.testing.assert_array_equal(written, updated(key, how, 3), strict=True)


def test_assignment_through_a_traced_mask(backend):
    def work(x):
        x[x > 4] = 0
        x[:, x[0, :, 0] > 0] = np.arange(5)
        x[1:] += 1
        return x

    np.testing.assert_array_equal(ta.jit(work)(X.copy()), work(X.copy()), strict=True)
