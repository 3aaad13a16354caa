"""Inputs and comparisons that the operators' tests share."""

import numpy as np
from hypothesis import HealthCheck, settings

import tpuapps as ta

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
quick = settings(
    max_examples=20, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def random_array(shape, dtype, seed=0):
    """Integers over their whole range, or normal floats. The array is read-only."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        values = generator.random(shape) < 0.3
    elif dtype.kind in "iu":
        values = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    else:
        values = generator.normal(size=shape) + (
            1j * generator.normal(size=shape) if dtype.kind == "c" else 0
        )
    values = np.array(values, dtype)
    values.flags.writeable = False
    return values


def widened(x):
    """Floats in the widest precision, for a reference."""
    return x.astype({"f": np.longdouble, "c": np.clongdouble}.get(x.dtype.kind, x.dtype))


def assert_matches(actual, expected, dtype=None, scale=None, ulps=8):
    """Equal shapes, dtypes, integers and special values; other floats within `ulps` of `scale`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert actual.dtype == (dtype or expected.dtype)
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    scale = np.broadcast_to(np.abs(expected) if scale is None else scale, expected.shape)
    error = np.abs(actual[finite] - expected[finite])
    np.testing.assert_array_equal(error <= ulps * np.finfo(actual.dtype).eps * scale[finite], True)


def batched(function, *args, memory_limit, **kwargs):
    """The result under a memory limit, having checked that it took several batches within that limit."""
    with ta.config(memory_limit=memory_limit):
        steps = ta.explain(function, *args, **kwargs).steps
        assert max(step.batches for step in steps) > 1
        assert max(step.peak_bytes for step in steps) <= memory_limit
        return function(*args, **kwargs)
