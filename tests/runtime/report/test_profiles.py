"""A profile's figures. Time is simulated, so that each share has one right value."""

import pickle
import threading
import types

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.runtime.toy import SQUARES, Elementwise, Host
from tpuapps import db
from tpuapps.core import activity
from tpuapps.runtime import TaskGroup
from tpuapps.runtime.executors.partitions import map_partitions
from tpuapps.runtime.report import profiling


def counts(usage):
    return usage.launches, usage.fetches, usage.bytes_to_device, usage.bytes_to_host


def times(usage):
    return usage.host_seconds, usage.device_seconds


@pytest.fixture
def spend(monkeypatch):
    """Time passes only through `spend(seconds)`."""
    now = [0.0]
    for module in (activity, profiling):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(seconds):
        now[0] += seconds

    return spend


def slow_device(monkeypatch, backend, spend):
    """Compiling takes 100 s. A program is dispatched at once, and takes 10 s when it is waited for."""
    kind = type(ta.backends.load(backend))
    compile, wait, running = kind.compile, kind.wait, []

    def slow_compile(self, *args):
        program, compiled = compile(self, *args)
        spend(100)
        return lambda *raws: running.append(10) or program(*raws), compiled

    def slow_wait(self, raws):
        while running:
            spend(running.pop())
        wait(self, raws)

    monkeypatch.setattr(kind, "compile", slow_compile)
    monkeypatch.setattr(kind, "wait", slow_wait)


@pytest.mark.parametrize("uses_one_core", [False, True])
def test_every_piece_is_counted(backend, target, uses_one_core, monkeypatch):
    monkeypatch.setattr(Elementwise, "uses_one_core", uses_one_core)
    with ta.config(memory_limit=4096), ta.profile() as profile:
        SQUARES(np.arange(1024), strategy="elementwise")
    assert counts(profile) == counts(profile.steps[0]) == (4, 4, 1024 * 8, 4 * 8)
    assert counts(profile.outside_steps) == (0, 0, 0, 0)


def test_single_calls_are_counted_outside_the_steps(backend):
    with ta.profile() as profile:
        x = tnp.asarray(np.ones(100, np.float32))
        assert counts(profile) == (0, 0, 400, 0)
        y = x + x
        assert counts(profile) == (1, 0, 400, 0)
        np.asarray(ta.block_until_ready(y + np.ones(100, np.float32)))
    assert counts(profile) == counts(profile.outside_steps) == (2, 1, 800, 400)
    np.asarray(y)
    assert (profile.steps, profile.fetches) == ([], 1)


def test_a_loop_is_one_launch(backend):
    x = tnp.ones(4)
    with ta.profile() as profile:
        ta.while_loop(lambda x: x[0] < 100, lambda x: x + x, x)
    assert counts(profile) == (1, 0, 0, 0)


def test_the_results_of_one_program_are_one_fetch(backend):
    both, host = ta.jit(lambda x: (x + 1, x.sum())), np.ones(10)
    on_device = tnp.asarray(host)
    with ta.profile() as profile:
        both(host)
        both(on_device)
    assert [counts(step) for step in profile.steps] == [(1, 1, 80, 88), (1, 0, 0, 0)]


def test_host_strategies_and_small_work_are_host_time():
    with ta.config(backend="auto"), ta.profile() as profile:
        SQUARES(np.arange(10), strategy="host")
        SQUARES(np.arange(10), strategy="elementwise")
    assert [step.backend for step in profile.steps] == ["numpy", "numpy"]
    assert (profile.device_seconds, *counts(profile)) == (0, 0, 0, 0, 0)
    assert profile.host_seconds > 0


def test_time_is_divided_between_host_and_device(backend, monkeypatch, spend):
    class Fresh(Elementwise):
        kernel = staticmethod(lambda x: tnp.sum(x))

        def combine(self, x, outputs):
            return [spend(4) for _ in outputs]  # without a profile, the next piece would run meanwhile

    operation = ta.Operation("test.timed", encode=lambda x: spend(1) or x, decode=lambda x, _: spend(2))
    operation.register(Fresh)
    slow_device(monkeypatch, backend, spend)
    with ta.config(memory_limit=4096), ta.profile() as profile:
        spend(0.5)
        operation(np.arange(768))
    assert times(profile.steps[0]) == (1 + 100 + 3 * 4 + 2, 3 * 10)
    assert times(profile.outside_steps) == (0.5, 0)
    assert sum(times(profile)) == profile.steps[0].seconds + 0.5 == 145.5
    *_, outside, total = (line.split() for line in str(profile).splitlines())
    assert outside[:5] == ["outside", "any", "step", "500.00", "0.00"]
    assert total[:5] == ["total", "115500.00", "30000.00", "3", "3"]


def test_a_first_call_that_compiles_is_host_time(framework, monkeypatch, spend):
    kind = type(ta.backends.load(framework))
    apply_now = kind.apply_now
    monkeypatch.setattr(kind, "apply_now", lambda *args: spend(1) or apply_now(*args))
    x = tnp.asarray(np.ones((3, 17, 19), np.float32))
    with ta.profile() as profile:
        for _ in range(3):
            tnp.arctan(x)
    assert times(profile) == (1, 2)


def test_nested_steps_and_profiles_count_nothing_twice(backend, monkeypatch, spend):
    def run(self, x):
        spend(1)
        with ta.profile() as inner:
            spend(2)
            SQUARES(x, strategy="elementwise")
        return inner.host_seconds

    monkeypatch.setattr(Host, "run", run)
    monkeypatch.setattr(Elementwise, "combine", lambda _, x, outputs: spend(4) or int(next(outputs)[1]))
    with ta.profile() as profile:
        assert SQUARES(np.arange(8), strategy="host") == 6
    assert [(step.seconds, step.host_seconds, step.launches) for step in profile.steps] == [
        (4, 4, 1),
        (7, 3, 0),
    ]
    assert (profile.host_seconds, profile.launches) == (7, 1)


def test_a_step_that_fails_is_still_in_the_totals(monkeypatch, spend):
    monkeypatch.setattr(Host, "run", lambda *_: spend(3) or 1 / 0)
    with ta.profile() as profile, pytest.raises(ZeroDivisionError):
        SQUARES(np.arange(8), strategy="host")
    assert (profile.steps, profile.outside_steps.host_seconds) == ([], 3)


def test_threads_share_a_moment_and_one_that_waits_takes_none(spend):
    """For 8 s one thread works on the host while another waits for the device."""
    together, device = threading.Barrier(3, timeout=60), ta.backends.load("numpy").devices()[0]

    def meet_twice():
        together.wait()
        together.wait()
        return []

    with ta.config(backend="numpy"), ta.profile() as profile, TaskGroup(2) as tasks:
        tasks.submit(meet_twice)
        tasks.submit(activity.launch, meet_twice, device)
        with activity.waiting():
            together.wait()
            spend(8)
            together.wait()
    assert times(profile) == (4, 4)


def test_partitions_on_threads_add_up(backend):
    with ta.profile() as profile:
        list(map_partitions("test", lambda x: SQUARES(x, strategy="elementwise"), [np.arange(8)] * 5))
    assert [counts(step) for step in profile.steps] == [(1, 1, 64, 8)] * 5
    assert sum(step.device_seconds for step in profile.steps) == pytest.approx(profile.device_seconds)
    assert sum(step.host_seconds for step in profile.steps) < profile.host_seconds


def test_a_query_s_steps_add_up(framework):
    left = pd.DataFrame({"k": np.arange(3000) % 50, "g": np.arange(3000) % 7, "x": 1.0})
    right = pd.DataFrame({"k": np.arange(50), "y": 2.0})
    with ta.config(plan_for="tpu-v5e"), ta.profile() as profile:
        db.sql("SELECT g, sum(x * y) FROM a JOIN b USING (k) GROUP BY g", a=left, b=right)
    assert {"db.read", "db.join", "db.aggregate", "db.program"} <= {step.operation for step in profile.steps}
    assert sum(step.launches for step in profile.steps) == profile.launches > 0
    assert sum(step.host_seconds for step in profile.steps) < profile.host_seconds
    assert pickle.loads(pickle.dumps(profile)) == profile


def test_jax_s_own_transformations_work_inside_a_profile():
    jax = pytest.importorskip("jax")
    with ta.config(backend="jax"), ta.profile():
        x = tnp.ones(3, np.float32)
        assert jax.jit(lambda: (x + x).raw)().tolist() == [2, 2, 2]


def test_without_a_profile_no_clock_is_read_and_nothing_waits(backend, monkeypatch):
    monkeypatch.setattr(activity, "time", None)
    monkeypatch.setattr(type(ta.backends.load(backend)), "wait", None)
    assert float(ta.jit(tnp.sum)(tnp.ones(3) * 2)) == 6
