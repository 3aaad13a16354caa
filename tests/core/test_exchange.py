"""Arrays among other libraries: NumPy's functions, pandas, SciPy, DLPack, pickle and printing."""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.conftest import BACKENDS

SCIPY_PROGRAM = """
import sys
import numpy as np, scipy.special, scipy.stats, tpuapps as ta, tpuapps.numpy as tnp

host = np.random.default_rng(0).normal(size=(3, 5))
for backend in sys.argv[1:]:
    with ta.config(backend=backend):
        for function in (scipy.special.softmax, scipy.special.logsumexp, scipy.stats.zscore):
            result = function(tnp.asarray(host), axis=1)
            assert isinstance(result, ta.Array) and result.device.backend == backend
            np.testing.assert_allclose(np.asarray(result), function(host, axis=1), rtol=1e-12)
        compiled = ta.jit(lambda x: scipy.special.softmax(x, axis=1))(host)
        np.testing.assert_allclose(compiled, scipy.special.softmax(host, axis=1), rtol=1e-12)
    print(backend)
"""


@pytest.mark.exhaustive
def test_scipy_runs_on_our_arrays_in_its_array_api_mode():
    # SciPy reads the variable once, on import.
    present = [name for name in BACKENDS if ta.backends.is_installed(name)]
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    run = subprocess.run(
        [sys.executable, "-c", SCIPY_PROGRAM, *present], env=environment, capture_output=True
    )
    assert run.stdout.decode().split() == present, run.stderr.decode()


def test_numpy_functions_stay_on_the_device_or_run_on_the_host(backend):
    host = np.array([3.0, 1.0, 2.0])
    x = tnp.asarray(host)
    for call in (
        np.sum,
        np.sqrt,
        np.diff,
        lambda x: host * x,
        lambda x: np.stack([x, host]),
        np.fft.fftshift,
    ):
        assert call(x).device == x.device
        np.testing.assert_allclose(np.asarray(call(x)), call(host))
    for call in (
        np.unwrap,
        np.add.reduce,
        lambda x: np.pad(x, 1, "median"),
        lambda x: np.sum(x, where=x > 1),
        lambda x: np.negative(x, out=np.empty(3)),
        lambda x: np.multiply(x, np.timedelta64(2, "s")),
    ):
        assert type(call(x)) is type(call(host))
        np.testing.assert_array_equal(call(x), call(host))
    with pytest.raises(ValueError, match="read-only"):
        np.put(x, 0, 0)
    pd.testing.assert_series_equal(np.add(pd.Series(host), x), pd.Series(2 * host))


@pytest.mark.parametrize(
    ("call", "name", "reason"),
    [
        (np.unwrap, "numpy.unwrap", "no function of that name"),
        (np.add.reduce, "numpy.add.reduce", "no function of that name"),
        (lambda x: np.linalg.cond(x[None]), "numpy.linalg.cond", "no function of that name"),
        (lambda x: np.sum(x, initial=1), "numpy.sum", "initial"),
        (lambda x: np.pad(x, 1, "median"), "numpy.pad", "no mode 'median'"),
        (
            lambda x: np.concatenate([x, np.array(["a"])]),
            "numpy.concatenate",
            "a dtype that device arrays lack",
        ),
    ],
)
def test_a_call_that_numpy_runs_is_a_fallback_with_a_reason(call, name, reason):
    with ta.config(backend="numpy"):
        x = tnp.asarray([3.0, 1.0, 2.0])
    with ta.profile() as profile:
        call(x)
    assert [(step.operation, step.strategy) for step in profile.steps] == [(name, "host")]
    assert reason in profile.steps[0].reason
    with ta.config(strict=True), pytest.raises(ta.UnsupportedError, match=reason):
        call(x)


def test_strict_allows_fetching_and_numpys_other_spellings(framework):
    x, total = tnp.asarray([3.0, 1.0, 2.0]), np.ones(3)
    with ta.profile() as profile:
        total += x
        assert np.array_equal(x, total - 1)
        results = np.amax(x), np.clip(x, a_min=2, a_max=None), np.argsort(x, kind="stable")
    assert [result.device for result in results] == [x.device] * 3 and not profile.steps
    assert [result.tolist() for result in results] == [3, [3, 2, 2], [1, 2, 0]]


@pytest.mark.parametrize(("ours", "theirs"), [(tnp, np), (tnp.fft, np.fft)])
def test_arguments_are_in_numpys_order(ours, theirs):
    """NumPy's functions hand their arguments on as they are, so each position must mean the same."""
    renamed = {"a_min": "min", "a_max": "max", "reps": "repetitions", "newshape": "shape"}
    compared = 0
    for name in ours.__all__:
        function, namesake = getattr(ours, name), getattr(theirs, name, None)
        if not inspect.isfunction(function) or not inspect.isfunction(inspect.unwrap(namesake or len)):
            continue
        pairs = zip(*(inspect.signature(f).parameters.values() for f in (function, namesake)), strict=False)
        for mine, other in pairs:
            if mine.kind is mine.POSITIONAL_OR_KEYWORD and other.kind <= other.POSITIONAL_OR_KEYWORD:
                assert mine.name == renamed.get(other.name, other.name), name
                compared += 1
    assert compared > 20


def test_dlpack_goes_both_ways(backend):
    host = np.arange(6).reshape(2, 3) + 2**40
    x = tnp.from_dlpack(host)
    host_before = host.copy()
    host[0, 0] = 0
    np.testing.assert_array_equal(np.from_dlpack(x.T), host_before.T, strict=True)
    assert x.__dlpack_device__() == (1, 0)
    if backend == "numpy":
        return
    single = tnp.asarray([1.5, 2.5], dtype=tnp.float32)
    framework = sys.modules[backend]
    if backend == "jax":
        foreign = framework.numpy.from_dlpack(single)
    else:
        foreign = framework.experimental.dlpack.from_dlpack(single.__dlpack__())
    assert tnp.from_dlpack(foreign).tolist() == [1.5, 2.5]


def test_arrays_keep_64_bits_and_print_readably(backend):
    x = tnp.asarray([2**32 + 5, -1]) + 1
    assert repr(x) == "Array([4294967302,          0], dtype=int64, device='cpu')"
    assert str(x) == str(np.asarray(x))
    assert f"{tnp.asarray(1 + 1e-10) * 1:.10f}" == "1.0000000001"
    assert pickle.loads(pickle.dumps(x)).tolist() == copy.deepcopy(x).tolist() == [2**32 + 6, 0]
    assert (0 in x, x == None, x.__array_namespace__()) == (True, False, tnp)  # noqa: E711


def test_results_follow_their_operands_device(backend):
    x = tnp.asarray([3.0, 1.0])
    with ta.config(backend="numpy"):
        results = [x[:0], tnp.argsort(x), np.ones((2, 2)) @ x, tnp.ones_like(x), tnp.eye(2, device=x.device)]
        moved = x.to_device("cpu")
    assert {result.device for result in results} == {x.device}
    assert moved.device.backend == "numpy"
    with pytest.raises(ta.DeviceError):
        tnp.zeros(2, device="cpu:99")
