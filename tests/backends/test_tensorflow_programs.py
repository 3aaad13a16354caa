"""TensorFlow's programs on a CPU, each of which runs in a session of its own."""

import functools
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.conftest import BACKENDS
from tpuapps.runtime import programs

pytestmark = pytest.mark.skipif("tensorflow" not in BACKENDS, reason="TensorFlow is not under test")


@pytest.fixture(autouse=True)
def tf():
    module = pytest.importorskip("tensorflow")
    with ta.config(backend="tensorflow", device="cpu"):
        yield module


def mappings():
    gc.collect()
    return len(Path("/proc/self/maps").read_text().splitlines())


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize("source", ["jit", "loop", "primitive"])
def test_dropped_programs_free_their_machine_code(monkeypatch, source):
    from tpuapps.backends.tensorflow import backend as adapter

    monkeypatch.setattr(programs, "cache", programs.BoundedCache(1))
    monkeypatch.setattr(
        adapter, "_compiled_primitive", functools.lru_cache(1)(adapter._compiled_primitive.__wrapped__)
    )
    monkeypatch.setattr(adapter, "XLA_ONLY", {"multiply"})
    square = {
        "jit": ta.jit(lambda x: x * x),
        "loop": lambda x: ta.while_loop(lambda y: y[0] < 9, lambda y: y * x, x),
        "primitive": lambda x: x * x,
    }[source]

    def mappings_after(sizes):
        for size in sizes:
            assert np.asarray(square(tnp.asarray(np.full(size, 3.0)))).tolist() == [9] * size
        return mappings()

    before = mappings_after(range(2, 5))
    assert mappings_after(range(5, 15)) - before < 20  # a program that stays has 3 or more


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
def test_a_large_result_does_not_share_the_memory_of_an_argument(dtype):
    x = np.ones(1 << 19, dtype)
    x = x[-x.ctypes.data % 64 // x.itemsize :]
    same, reverse = ta.jit(lambda x: (x.copy(), x[::-1].copy()))(x)
    x[:] = 0
    for result in (same, reverse):
        np.testing.assert_array_equal(result, np.ones_like(x), strict=True)


def test_threads_run_one_program_at_once():
    double, x = ta.jit(lambda x: x * 2), np.arange(8.0)
    double(x)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)

    def run(_):
        with ta.config(backend="tensorflow", strict=True):
            return double(x).sum()

    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(run, range(600))) == {56}
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_drop_its_parents_programs(monkeypatch):
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(1))
    assert ta.jit(lambda x: x + 1)(1) == 2
    if not (child := os.fork()):
        programs.cache = None
        gc.collect()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
