import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest

import tpuapps as ta
from tpuapps.backends.hardware import core_sharers
from tpuapps.runtime import TaskGroup, fork_join, settings

PATIENCE = 30


def run_script(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tasks_see_the_settings_and_their_share_of_the_cores():
    seen = []

    def look(_=None):
        seen.append((settings().memory_limit, core_sharers.get()))

    with ta.config(memory_limit=1234):
        with TaskGroup(3) as tasks:
            tasks.submit(look).result()
        with TaskGroup(3, share_cores=True) as tasks:
            tasks.submit(fork_join, look, range(2)).result()
        look()
    assert seen == [(1234, 1), (1234, 6), (1234, 6), (1234, 1)]


def test_tasks_of_tasks_all_run_at_once():
    everyone = threading.Barrier(16, timeout=PATIENCE)
    places = []
    fork_join(lambda _: fork_join(lambda _: places.append(everyone.wait()), range(4)), range(4))
    assert sorted(places) == list(range(16))


def test_threads_are_used_again():
    threads = set()
    for _ in range(200):
        fork_join(lambda _: threads.add(threading.current_thread()), range(2))
    assert 2 <= len(threads) < 20


def test_a_group_keeps_to_its_limit():
    pair, running, counts = threading.Barrier(2, timeout=PATIENCE), [], []

    def work():
        running.append(None)
        pair.wait()
        counts.append(len(running))
        running.pop()

    with TaskGroup(2) as tasks:
        for task in [tasks.submit(work) for _ in range(20)]:
            task.result()
    assert max(counts) == 2


@pytest.mark.parametrize("failing", [0, 1])
def test_fork_join_raises_once_all_have_ended(failing):
    ended = []

    def work(index):
        if index == failing:
            raise KeyError(index)
        time.sleep(0.05)
        ended.append(index)

    with pytest.raises(KeyError):
        fork_join(work, range(3))
    assert len(ended) == 2


def test_ctrl_c_cancels_queued_tasks_and_waits_for_the_running_one(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    queued, ended = threading.Event(), []

    def interrupt():
        queued.wait(PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        deadline = time.monotonic() + PATIENCE
        while not later.cancelled() and time.monotonic() < deadline:
            time.sleep(0.01)
        ended.append("first")

    with pytest.raises(KeyboardInterrupt), TaskGroup(1) as tasks:
        first, later = tasks.submit(interrupt), tasks.submit(ended.append, "later")
        queued.set()
        while not first.done():  # a signal that comes just before an endless wait does not end it
            time.sleep(0.01)
    assert ended == ["first"]


def test_an_error_fails_the_queued_tasks():
    queued, ran = threading.Event(), []
    with TaskGroup(1) as tasks:
        started = [tasks.submit(lambda: queued.wait(PATIENCE) / 0), tasks.submit(ran.append, 1)]
        queued.set()
        assert [type(task.exception()) for task in started] == [ZeroDivisionError] * 2
    assert not ran


def test_a_failed_task_frees_its_input_without_the_garbage_collector():
    values = np.ones(3)
    alive = weakref.ref(values)
    gc.disable()
    try:
        with TaskGroup(1) as tasks:
            assert isinstance(tasks.submit(lambda x: x[3], values).exception(), IndexError)
            tasks.submit(int).result()
        del values
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_starts_threads_of_its_own():
    source = """
import os, signal, threading
from tpuapps.runtime import TaskGroup, fork_join
forked = threading.Event()
with TaskGroup(1) as tasks:
    tasks.submit(forked.wait)
    fork_join(abs, range(3))
    if child := os.fork():
        forked.set()
    else:
        signal.alarm(30)
        fork_join(abs, range(3))
        print(tasks.submit(abs, -7).result(), flush=True)
if child:
    assert os.waitpid(child, 0)[1] == 0
"""
    assert run_script(source) == "7\n"


def test_an_abandoned_group_does_not_hold_up_the_exit():
    source = """
import threading
from tpuapps.runtime.executors import pool
pool._EXIT_SECONDS = 0.1
def results():
    with pool.TaskGroup(1) as tasks:
        yield tasks.submit(threading.Event().wait), tasks.submit(print, "queued")
abandoned = results()
next(abandoned)
"""
    assert run_script(source) == ""
