import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests import processes
from tests.runtime.toy import SQUARES, Elementwise, squares_below
from tpuapps.runtime import executors, mapping, programs
from tpuapps.runtime.report import progress
from tpuapps.runtime.tiling import resident


def out_of_memory(backend):
    if backend == "jax":
        return sys.modules["jax"].errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes."
        )
    if backend == "tensorflow":
        return sys.modules["tensorflow"].errors.ResourceExhaustedError(None, None, "OOM when allocating")
    return MemoryError()


def limit_device(monkeypatch, backend, rows):
    run = programs.Call.run

    def limited(call, device):
        if call.specs[0].shape[0] > rows:
            raise out_of_memory(backend)
        return run(call, device)

    monkeypatch.setattr(programs.Call, "run", limited)


def test_batches_halve_when_the_device_runs_out(backend, monkeypatch):
    limit_device(monkeypatch, backend, 300)
    with ta.profile() as profile:
        assert SQUARES(np.arange(1000), strategy="elementwise") == squares_below(1000)
    assert profile.steps[0].batches == 4
    assert "out of memory" in profile.steps[0].reason


def test_halving_ends_in_a_clear_error(backend, monkeypatch):
    limit_device(monkeypatch, backend, 0)
    with pytest.raises(MemoryError, match="smallest piece"):
        SQUARES(np.arange(1000), strategy="elementwise")


@pytest.mark.exhaustive
def test_a_real_failed_allocation_is_recognised(framework):
    huge = ta.jit(lambda x: tnp.broadcast_to(x, (2**24, 2**24)))
    with pytest.raises(Exception) as caught:
        huge(np.float32(1))
    assert ta.backends.load(framework).is_out_of_memory(caught.value)


def test_other_errors_are_not_retried(monkeypatch):
    calls = []
    monkeypatch.setattr(Elementwise, "kernel", staticmethod(lambda x: calls.append(1) or 1 / 0))
    with ta.config(backend="numpy"), pytest.raises(ZeroDivisionError):
        SQUARES(np.arange(1000), strategy="elementwise")
    assert len(calls) == 1


def test_serial_kernels_give_the_same_answer_on_several_cores(backend, monkeypatch):
    monkeypatch.setattr(Elementwise, "uses_one_core", True)
    monkeypatch.setattr(Elementwise, "cost", lambda *_: 10.0)
    with ta.profile() as profile:
        assert SQUARES(np.arange(5000), strategy="elementwise") == squares_below(5000)
    assert profile.steps[0].batches >= 20


def test_threads_keep_their_own_settings_and_64_bit_answers(backend):
    def work(seed):
        with ta.config(backend=backend, memory_limit=2048 << (seed % 2)), ta.profile() as profile:
            total = SQUARES(np.arange(1024) + 2**20 * seed, strategy="elementwise")
        return total, [(step.backend, step.batches) for step in profile.steps]

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, range(24)))
    for seed, result in enumerate(results):
        assert result == (sum((n + 2**20 * seed) ** 2 for n in range(1024)), [(backend, 8 >> (seed % 2))])


@pytest.mark.parametrize(
    ("terminal", "setting", "shown"),
    [(True, "auto", True), (False, "auto", False), (True, False, False), (False, True, True)],
)
def test_progress_shows_in_a_terminal_and_not_in_a_pipe(monkeypatch, capsys, terminal, setting, shown):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with ta.config(backend="numpy", memory_limit=2048, progress=setting):
        SQUARES(np.arange(1024), strategy="elementwise")
    printed = capsys.readouterr()
    assert printed.out == ""
    assert ("test.squares" in printed.err and "/8" in printed.err) if shown else printed.err == ""


def test_progress_shows_in_a_notebook(monkeypatch, capsys):
    import tqdm.auto  # noqa: F401 (it must not meet the stand-in below)

    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    with ta.config(backend="numpy", memory_limit=2048):
        SQUARES(np.arange(1024), strategy="elementwise")
    assert "test.squares" in capsys.readouterr().err


@pytest.mark.exhaustive
def test_ctrl_c_stops_work_that_would_take_hours(framework):
    script = """
        import numpy as np, signal
        from tpuapps import physics
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def heat(steps):
            grid = np.random.default_rng(0).random((256, 256))
            return physics.heat(grid, diffusivity=1, dx=1, boundary="neumann", steps=steps, strategy="shift")
        try:
            heat(100)
            print("running", flush=True)
            heat(10**9)
        except KeyboardInterrupt:
            print("stopped", heat(1).shape)
    """
    variables = processes.environment(TPUAPPS_BACKEND=framework)
    with subprocess.Popen(
        processes.command(script), env=variables, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout.readline() == "running\n"
            with pytest.raises(subprocess.TimeoutExpired):
                child.wait(1.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "stopped (256, 256)\n"
        finally:
            child.kill()


@pytest.mark.parametrize(("error", "tries"), [(MemoryError, 1), (RuntimeError, 4)])
def test_a_result_that_cannot_be_held_is_not_halved_for_ever(monkeypatch, error, tries):
    calls = []

    def combine(self, x, outputs):
        calls.append(next(outputs))
        raise error("no room for the result")

    resident.release_all()  # another test's would earn one more try
    monkeypatch.setattr(Elementwise, "combine", combine)
    monkeypatch.setattr(type(ta.backends.load("numpy")), "is_out_of_memory", lambda *_: True)
    with ta.config(backend="numpy"), pytest.raises(error, match="no room for the result"):
        SQUARES(np.arange(1000), strategy="elementwise")
    assert len(calls) == tries


def test_two_batches_at_once_spare_code_that_is_not_made_for_threads(framework, monkeypatch):
    monkeypatch.setattr(executors, "cores", lambda: 2)
    monkeypatch.setattr(mapping, "_CACHED_BYTES", 1024)
    x, local = np.arange(256, dtype=np.float32), threading.local()
    local.scale = 3

    class File:
        shape, dtype = x.shape, x.dtype

        def __getitem__(self, region):
            self.position = region
            time.sleep(0.005)
            return x[self.position]

    with ta.profile() as profile:
        result = ta.map_batches(lambda rows, y: rows * local.scale + y, File(), shared=(np.ones(1, "f"),))
    assert profile.steps[0].batches > 1
    np.testing.assert_array_equal(result, x * 3 + 1)
