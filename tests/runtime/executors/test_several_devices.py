import numpy as np
import pytest

import tpuapps as ta
from tests.processes import run_python
from tpuapps import core
from tpuapps.runtime.executors.queue import has_wide_range
from tpuapps.runtime.planning import compilers


@pytest.mark.exhaustive
def test_eight_virtual_devices(framework):
    done = run_python(
        "from tests.runtime import several_devices; several_devices.main()",
        TPUAPPS_BACKEND=framework,
        CUDA_VISIBLE_DEVICES="",
        JAX_PLATFORMS="cpu",
        XLA_FLAGS="--xla_force_host_platform_device_count=8",
    )
    assert "check_batches" in done.stdout


def test_a_grid_compiles_for_four_chips_with_halo_exchange(tpu_compiler_present, monkeypatch):
    pytest.importorskip("jax")
    reports = []
    analyse = compilers.analyse
    monkeypatch.setattr(compilers, "analyse", lambda *args: reports.append(analyse(*args)) or reports[-1])
    step = ta.jit(lambda u: core.roll(u, 1, 0) + core.roll(u, -1, 0))
    grid = np.ones((1024, 1024), np.float32)
    for device in ("auto", "all"):
        with ta.config(backend="jax", device=device):
            ta.explain(step, grid, plan_for="tpu-v5e", compile=True)
    assert ["collective-permute" in report.text for report in reports] == [False, True]
    assert "all-gather" not in reports[1].text
    assert "f32[256,1024]" in reports[1].text


def test_wide_ranges():
    narrow = np.random.default_rng(0).normal(size=(256, 256))
    spiked = narrow.copy()
    spiked[100, 7] = 1000
    tiles = [narrow, np.pad(narrow, (0, 256)), np.zeros(9), spiked, np.logspace(-3, 3, 99)]
    assert [has_wide_range(tile) for tile in tiles] == [False, False, False, True, True]
