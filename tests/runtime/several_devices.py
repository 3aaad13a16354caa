"""Checks that need eight virtual CPU devices, which a process must ask for before its framework starts."""

import os

import numpy as np
import pandas as pd

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.runtime import workloads
from tests.runtime.toy import SQUARES, Elementwise, squares_below
from tpuapps import core, db, ops
from tpuapps.db.physical import execution

BACKEND = os.environ.get("TPUAPPS_BACKEND")
RANDOM = np.random.default_rng(0)


def where(call):
    with ta.profile() as profile:
        result = call()
    return result, profile.steps[-1]


def check_batches():
    rows, weights = RANDOM.normal(size=(1001, 8)), RANDOM.normal(size=(8, 3))
    result, step = where(lambda: ta.map_batches(tnp.matmul, rows, shared=(weights,)))
    np.testing.assert_allclose(result, rows @ weights, atol=1e-13)
    assert step.device == "cpu×8" if BACKEND == "jax" else "cpu:7 took" in step.reason, step
    assert SQUARES(np.arange(5000)) == squares_below(5000)


def check_serial_kernels_are_dealt_out():
    Elementwise.uses_one_core = True
    total, step = where(lambda: SQUARES(np.arange(5000), strategy="elementwise"))
    assert total == squares_below(5000)
    assert step.reason.count("took") == 8, step


def check_profiles_count_every_device():
    Elementwise.uses_one_core = True
    _, step = where(lambda: SQUARES(np.arange(4096), strategy="elementwise"))
    assert (step.launches, step.fetches, step.bytes_to_device, step.bytes_to_host) == (8, 8, 4096 * 8, 64), (
        step
    )


def check_partitions_of_a_query_are_dealt_out():
    table = pd.DataFrame({"k": np.arange(1 << 17) % 7, "v": np.arange(1 << 17)})
    with ta.profile() as profile:
        result = db.sql("SELECT k, SUM(v) AS v FROM t GROUP BY k ORDER BY k", t=table)
    pd.testing.assert_frame_equal(result, table.groupby("k", as_index=False).sum())
    assert len({step.device for step in profile.steps if step.operation == "db.program"}) >= 8


def check_arrays_are_sharded():
    def smooth(u):
        return core.fori_loop(0, 5, lambda _, u: (core.roll(u, 1, 0) + core.roll(u, -1, 0)) / 2, u)

    for rows in (64, 61):
        grid = expected = RANDOM.normal(size=(rows, 16))
        for _ in range(10):
            expected = (np.roll(expected, 1, 0) + np.roll(expected, -1, 0)) / 2
        result = ta.jit(smooth)(ta.jit(smooth)(tnp.asarray(grid))) + 0
        np.testing.assert_allclose(np.asarray(result), expected, atol=1e-14)
    if BACKEND == "jax":
        result = ta.jit(smooth)(tnp.ones((64, 16)))
        assert [shard.data.shape for shard in result.raw.addressable_shards] == [(8, 16)] * 8


def check_sharded_programs_are_kept_on_disk():
    grid = RANDOM.normal(size=(64, 16))
    for _ in range(2):  # each new function is a new key to the cache in memory
        result, step = where(lambda: ta.jit(lambda u: core.roll(u, 1, 0) - u)(grid))
        np.testing.assert_array_equal(result, np.roll(grid, 1, 0) - grid)
    assert step.compiled == (BACKEND != "jax")


def check_domains_run_unchanged():
    execution._FEWEST_SHARED_ROWS = 1000  # so that these small tables are dealt out too
    for workload in workloads.ALL:
        with ta.profile() as profile:
            workload()
        assert any(step.device != "cpu" for step in profile.steps), profile


def check_wide_tiles_go_to_the_exact_device():
    a, b = RANDOM.normal(size=(2048, 64)).astype(np.float32), RANDOM.normal(size=(64, 64)).astype(np.float32)
    a[1024:] *= 10 ** RANDOM.uniform(-3, 3, (1024, 64))
    with ta.config(device=["cpu:1", "cpu"], memory_limit="500kB"):
        result, step = where(lambda: ops.matmul(a, b, precision="int8"))
    errors = np.abs(result - a.astype(float) @ b).max(axis=1) / np.abs(a).sum(axis=1)
    assert errors[1024:].max() < 1e-6
    assert 1e-4 < errors[:1024].max() < 0.05, step


def main():
    if BACKEND == "tensorflow":
        import tensorflow as tf

        cpus = [tf.config.LogicalDeviceConfiguration()] * 8
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
    assert len(ta.devices()) == 8
    for name, check in globals().items():
        if name.startswith("check_"):
            with ta.config(device="all"):
                check()
            print(name)
