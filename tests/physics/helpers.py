"""What the physics tests share."""

import numpy as np
from hypothesis import HealthCheck, settings
from scipy import ndimage

import tpuapps as ta

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
STRATEGIES = ["shift", "conv", "matmul", "spectral"]
HEAT_WEIGHTS = np.array([[0, 0.2, 0], [0.15, 0.3, 0.15], [0, 0.2, 0]])


def examples(count):
    return settings(
        max_examples=count,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def noise(shape, dtype=np.float64, seed=0):
    """Read-only, so that any test notices a write to its input."""
    values = np.random.default_rng(seed).standard_normal(shape).astype(dtype)
    values.flags.writeable = False
    return values


def assert_close(ours, theirs, roundings=40):
    """Equal to within so many roundings of the dtype, relative to the largest magnitude."""
    assert ours.dtype == theirs.dtype
    assert ours.shape == theirs.shape
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=roundings * np.finfo(theirs.dtype).eps * scale)


def ndimage_loop(field, weights, steps, mode="reflect", cval=0.0):
    for _ in range(steps):
        field = ndimage.correlate(field, weights, mode=mode, cval=cval)
    return field


def in_batches(limit, function, *args, **kwargs):
    """The result under a memory limit, after checking that the limit really split the work."""
    with ta.config(memory_limit=limit):
        assert ta.explain(function, *args, **kwargs).steps[0].peak_bytes <= limit
        with ta.profile() as profile:
            result = function(*args, **kwargs)
    assert profile.steps[0].batches > 1
    return result
