"""Arguments and results that are large enough to go through buffers of our own."""

import faulthandler
import functools
import sys

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.backends import Spec, hardware
from tpuapps.runtime import copy_into, copying


def test_results_keep_their_values_while_later_calls_run(monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setattr(hardware, "HUGE_ARRAY_BYTES", 8192)
    monkeypatch.setattr(
        hardware, "has_huge_pages_on_request", lambda: hasattr(hardware.mmap, "MADV_HUGEPAGE")
    )

    @ta.jit
    def update(total, x):
        total += x
        return x.copy(), total[::-1] * 2, total[:3] + 1

    x = np.arange(2048.0)
    with ta.config(backend="jax"):
        total = tnp.zeros(2048)
        results = [update(total, x) for _ in range(3)]
    np.testing.assert_array_equal(total, 3 * x)
    for count, found in enumerate(results, 1):
        for ours, expected in zip(found, (x, 2 * count * x[::-1], count * x[:3] + 1), strict=True):
            np.testing.assert_array_equal(ours, expected)


def test_untouched_buffers_raise_no_alarm_of_nans(monkeypatch):
    jax = pytest.importorskip("jax")
    from tpuapps.backends.jax import huge_pages, internals

    monkeypatch.setattr(hardware, "request_huge_pages", lambda *_: None)
    monkeypatch.setattr(internals, "buffer_callback", lambda *_: lambda: [np.float32([np.nan, np.inf])])
    allocate = huge_pages.allocator.__wrapped__((Spec((2,), np.dtype(np.float32)),), jax.devices("cpu")[0])
    with jax.debug_nans(True), jax.debug_infs(True):
        assert allocate()[0].shape == (2,)


def test_a_program_may_be_started_while_the_last_one_runs():
    pytest.importorskip("jax")
    halve = ta.jit(lambda x: tnp.sqrt(x * x) / 2)
    # A deadlock would keep the interpreter's lock, so that nothing else could end the test.
    faulthandler.dump_traceback_later(300, exit=True, file=sys.__stderr__)
    try:
        with ta.config(backend="jax"):
            x = tnp.asarray(np.full(1 << 21, 256, np.float32))
            for _ in range(8):
                x = halve(x)
        assert (np.asarray(x) == 1).all()
    finally:
        faulthandler.cancel_dump_traceback_later()


def test_elementwise_programs_on_short_rows_are_flattened(monkeypatch):
    flattening = pytest.importorskip("tpuapps.backends.jax.flattening", exc_type=ImportError)
    found, flattened = [], flattening.flattened
    monkeypatch.setattr(flattening, "_LEAST_SIZE", 2)
    monkeypatch.setattr(flattening, "flattened", lambda traced: found.append(flattened(traced)) or found[-1])

    def pointwise(xp, x, y, scale):
        return xp.where(x > y, x / y, scale) * 2 + len(x), x < 1, y, xp.ones_like(x)

    def transposing(xp, x, y, scale):
        return (x.T + y * scale,)

    x, y = np.arange(1, 19, dtype=np.float32).reshape(3, 3, 2).transpose(2, 0, 1).copy()[::-1]
    x[0, 1] = np.nan
    for function in (pointwise, transposing):
        with ta.config(backend="jax", strict=True):
            results = ta.jit(functools.partial(function, tnp))(x, y, 0.5)
        assert (found[-1] is not None) == (function is pointwise)
        for ours, expected in zip(results, function(np, x, y, 0.5), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(1 << 20,), (1, 1025, 1023)])
def test_a_copy_on_several_cores(shape):
    source = np.arange(np.prod(shape), dtype=np.int64).reshape(shape)[..., ::-1]
    copy_into(target := np.zeros(shape, np.int64), source)
    assert np.array_equal(target, source)


def test_one_large_batch_unmasks_its_out(monkeypatch):
    monkeypatch.setattr(copying, "HUGE_ARRAY_BYTES", 8)
    with ta.config(backend="numpy"):
        ta.map_batches(tnp.negative, np.ones(4), out=(out := np.ma.masked_all(4)))
    assert out.tolist() == [-1] * 4
