"""A Dask cluster of two worker processes on the loopback address."""

import functools
import os
import signal
import time

import numpy as np
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests import processes
from tests.runtime import workloads
from tests.runtime.toy import SQUARES, Elementwise, squares_below
from tpuapps import storage
from tpuapps.cli import main
from tpuapps.runtime import devices
from tpuapps.runtime.executors.partitions import map_partitions

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, env={"PYTHONPATH": str(processes.ROOT)}, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def on_cluster(client, call, **options):
    with ta.config(cluster=client, **options), ta.profile() as profile:
        result = call()
    assert "cluster" in {step.device for step in profile.steps}, profile
    return result


@pytest.mark.exhaustive
def test_every_worker_takes_pieces(client):
    rows, weights = np.arange(3000.0).reshape(1000, 3), np.eye(3) * 2
    with distributed.get_task_stream(client) as stream, ta.profile() as profile:
        result = on_cluster(
            client, lambda: ta.map_batches(tnp.matmul, rows, shared=(weights,)), memory_limit="10kB"
        )
    np.testing.assert_array_equal(result, rows * 2)
    tasks = [task for task in stream.data if "run_on_worker" in task["key"]]
    assert len(tasks) == profile.steps[0].batches > 2
    assert len({task["worker"] for task in tasks}) == 2
    assert profile.steps[0].backend in ("jax", "tensorflow")


def test_a_worker_traces_a_lambda_once(client, tmp_path):
    def negative(rows):
        with open(tmp_path / str(os.getpid()), "a") as log:
            log.write("traced\n")
        return -rows

    rows = np.arange(4096.0)
    with ta.profile() as profile:
        result = on_cluster(client, lambda: ta.map_batches(negative, rows), memory_limit="10kB")
    np.testing.assert_array_equal(result, -rows)
    assert profile.steps[0].batches >= 8
    assert {path.read_text() for path in tmp_path.iterdir() if path.name != str(os.getpid())} == {"traced\n"}


def test_a_killed_worker_does_not_change_the_answer(client, monkeypatch):
    client.wait_for_workers(2, timeout=120)
    victim = next(iter(client.run(os.getpid).values()))

    def combine_and_kill(self, x, outputs):
        total = int(next(outputs)[1])
        os.kill(victim, signal.SIGKILL)
        return total + sum(int(output) for _, output in outputs)

    monkeypatch.setattr(Elementwise, "combine", combine_and_kill)
    total = on_cluster(client, lambda: SQUARES(np.arange(5000), strategy="elementwise"), memory_limit=4096)
    assert total == squares_below(5000)
    client.wait_for_workers(2, timeout=120)
    assert victim not in client.run(os.getpid).values()


def test_a_kernels_error_reaches_the_caller(client):
    def only_small(rows):
        if len(rows) > 16:
            raise ValueError("too many rows")
        return rows

    with pytest.raises(ValueError, match="too many rows"):
        on_cluster(client, lambda: ta.map_batches(only_small, np.ones(1000)))


def test_a_cluster_must_be_a_running_client(client):
    with pytest.raises(ValueError, match=r"Client\(address\)"):
        ta.configure(cluster=client.scheduler.address)
    closed = distributed.Client(client.scheduler.address, set_as_default=False)
    closed.close()
    with ta.config(cluster=closed), pytest.raises(ta.DeviceError, match="closed"):
        SQUARES(np.arange(9))


@pytest.mark.exhaustive
@pytest.mark.parametrize("workload", workloads.ALL)
def test_domains_run_on_the_cluster_unchanged(client, workload):
    on_cluster(client, workload, memory_limit="8MB")


def test_workers_read_their_own_tiles(client, tmp_path, monkeypatch):
    pytest.importorskip("zarr")
    rows = np.arange(40_000.0).reshape(-1, 4)
    storage.save(tmp_path / "rows", rows)
    stored = storage.open(tmp_path / "rows")
    monkeypatch.setattr(type(stored), "__getitem__", lambda *_: pytest.fail("the client read a tile"))
    result = on_cluster(client, lambda: ta.map_batches(tnp.negative, stored), memory_limit="200kB")
    np.testing.assert_array_equal(result, -rows)


def test_commands_take_a_cluster(client, tmp_path, capsys):
    (tmp_path / "t.csv").write_text("k,v\n1,2\n1,3\n")
    query = ["sql", "SELECT k, SUM(v) AS total FROM t GROUP BY k", f"t={tmp_path / 't.csv'}"]
    with ta.profile() as profile:
        assert main([*query, "--cluster", client.scheduler.address]) == 0
    assert capsys.readouterr().out.split()[-1].endswith("5")
    assert "cluster" in {step.device for step in profile.steps}


def test_the_caller_needs_no_device_of_its_own_for_out(client, monkeypatch):
    monkeypatch.setattr(devices, "current_device", lambda: pytest.fail("the client looked for a device"))
    rows, out = np.arange(40.0).reshape(-1, 4), np.zeros((10, 4))
    on_cluster(client, lambda: ta.map_batches(tnp.negative, rows, out=out))
    np.testing.assert_array_equal(out, -rows)


@pytest.mark.parametrize("by_partition", [False, True])
def test_a_profile_holds_the_workers_figures(client, by_partition):
    squares = functools.partial(sum_of_squares, memory_limit=4096)
    with ta.config(cluster=client, backend="numpy"), ta.profile() as profile:
        started = time.perf_counter()
        list(map_partitions("test", squares, [512, 512])) if by_partition else squares(1024)
        wall = time.perf_counter() - started
    step = profile.steps[0]
    assert (step.launches, step.fetches, step.bytes_to_device, step.bytes_to_host) == (4, 4, 1024 * 8, 32)
    assert (profile.launches, profile.device_seconds) == (4, pytest.approx(step.device_seconds))
    assert step.device_seconds > 0
    assert sum(step.host_seconds + step.device_seconds for step in profile.steps) <= wall


def sum_of_squares(count, **options):
    with ta.config(**options):
        return SQUARES(np.arange(count), strategy="elementwise")
