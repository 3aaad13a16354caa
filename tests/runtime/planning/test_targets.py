"""Counts of work, the devices' rates, and calibration."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

import tpuapps as ta
from tests.processes import run_python
from tpuapps import ops
from tpuapps.bench import selfcheck
from tpuapps.runtime.planning import calibration, measured_rates, probes, targets
from tpuapps.runtime.planning.targets import TARGETS
from tpuapps.runtime.planning.work import RATE_OF

PACKAGE = Path(ta.__file__).parent


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUAPPS_CACHE_DIR", str(tmp_path))
    targets._calibrated.cache_clear()
    yield tmp_path
    targets._calibrated.cache_clear()


def test_work_adds_up_and_is_priced_by_each_rate():
    target = TARGETS["gpu-h100"]
    work = 2 * (ta.Work(gathered=target.gather_rate) + ta.Work(gathered=target.gather_rate, launches=3))
    assert target.seconds(work) == pytest.approx(4 + 6 / target.launch_rate)
    assert target.seconds(products=3.35e13, dtype=np.complex128) == pytest.approx(4)


def test_arithmetic_overlaps_with_memory_traffic():
    target = TARGETS["gpu-t4"]
    assert target.seconds(elementwise=target.elementwise_rate, bytes_moved=3 * target.bandwidth) == 3


def test_an_unknown_unit_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"flops is no unit.*elementwise"):
        TARGETS["cpu"].seconds(flops=1)


@pytest.mark.parametrize(
    ("kind", "model", "name"),
    [
        ("gpu", "Tesla T4", "gpu-t4"),
        ("gpu", "NVIDIA A100-SXM4-40GB", "gpu-a100"),
        ("gpu", "NVIDIA H100 80GB HBM3", "gpu-h100"),
        ("gpu", "NVIDIA H200", "gpu-h100"),
        ("gpu", "NVIDIA T400", "gpu"),
        ("gpu", "NVIDIA RTX A1000", "gpu"),
        ("tpu", "TPU v5 lite", "tpu-v5e"),
        ("tpu", "TPU v6 lite", "tpu-v6e"),
        ("tpu", "TPU7x", "tpu-v6e"),
    ],
)
def test_a_real_device_is_matched_by_its_name(kind, model, name):
    assert targets.target_of(ta.Device(kind, 0, model, "jax", None)).name == name


def test_a_t4_has_neither_bf16_nor_fast_float64():
    """The expected values are the TFLOP/s of NVIDIA's data sheets."""
    t4, a100 = TARGETS["gpu-t4"], TARGETS["gpu-a100"]
    seconds = {dtype: t4.seconds(products=1e12 / 2, dtype=dtype) for dtype in t4.product_rates}
    assert seconds["float32"] == seconds["bfloat16"] == pytest.approx(1 / 8.1, rel=0.02)
    assert seconds["float64"] == pytest.approx(32 / 8.1, rel=0.02)
    assert seconds[t4.narrow_float] == pytest.approx(1 / 65)
    assert a100.seconds(products=1e12 / 2, dtype="float64") == pytest.approx(1 / 19.5)
    assert a100.seconds(products=1e12 / 2, dtype=a100.narrow_float) == pytest.approx(1 / 312)


def test_slow_float64_changes_a_choice():
    """A banded product multiplies many zeros, which only a fast unit makes up for."""
    signal, weights = np.ones(1 << 22), np.ones(33)
    chosen = {
        card: ta.explain(ops.conv, signal, weights, plan_for=card).steps[0].strategy
        for card in ("gpu-t4", "gpu-h100")
    }
    assert chosen == {"gpu-t4": "shift", "gpu-h100": "conv"}


@pytest.mark.parametrize("name", [name for name in selfcheck.library_operations() if name[:3] != "db."])
def test_strategies_count_their_work(name):
    operation = selfcheck.library_operations()[name]
    for strategy in operation.strategies.values():
        assert type(strategy).cost is ta.Strategy.cost
        for target in TARGETS.values():
            try:
                assert 0 < strategy.cost(operation.example(), target) < math.inf
            except ta.UnsupportedError:
                continue


def test_domains_ask_what_a_device_can_do_and_not_which_kind_it_is():
    asks_kind = re.compile(
        r"""(==|!=|\bin|startswith\() ?\(?"(cpu|gpu|tpu)"|(target|device)(\(\))?\.kind\]"""
    )
    folders = ("numpy", "ops", "linalg", "graph", "bio", "physics", "storage")
    files = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    assert len(files) > 100
    assert [path.name for path in files if asks_kind.search(path.read_text(encoding="utf-8"))] == []


def test_calibration_measures_every_unit_and_later_processes_use_it(framework, cache, monkeypatch):
    monkeypatch.setattr(calibration, "_SECONDS_PER_PROBE", 0)
    monkeypatch.setattr(calibration, "_CACHED_ELEMENTS", 1 << 14)
    result = calibration.calibrate()
    (rates,) = result.rates.values()
    unmeasured = {"host_imports"} | ({"factored"} if framework == "tensorflow" else set())
    assert set(rates) == {*RATE_OF, *TARGETS["cpu"].product_rates} - unmeasured
    assert all(targets.host_target().rate(unit) == rate for unit, rate in rates.items())
    assert json.loads(result.paths[0].read_text())["version"] == 1
    assert str(result.paths[0]) in str(result)
    code = "from tpuapps.runtime.planning.targets import host_target; print(host_target().sort_rate)"
    assert float(run_python(code).stdout) == rates["sorted"]


def test_measured_rates_change_the_plan_of_their_device_only(cache):
    values = np.ones(1 << 22, np.float32)
    with ta.config(backend="numpy"):
        assert ta.explain(ops.cumsum, values).steps[0].strategy == "host"
        targets.keep_rates(ta.devices()[0], {"host_steps": 1e3, "scanned": 1e15})
        assert ta.explain(ops.cumsum, values).steps[0].strategy == "scan"
    card = targets.target_of(ta.Device("gpu", 0, "Tesla T4", "jax", None))
    assert (card.scan_rate, card.host_step_rate) == (TARGETS["gpu-t4"].scan_rate, 1e3)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[1]",
        '{"version": 2, "rates": {"sorted": 1}}',
        '{"version": 1, "rates": {"sorted": -1, "x": "y"}}',
    ],
)
def test_a_damaged_or_newer_file_leaves_the_shipped_rates(cache, content):
    card = ta.Device("gpu", 0, "Tesla T4", "jax", None)
    path = measured_rates.path_for(card.name)
    path.parent.mkdir()
    path.write_text(content)
    assert targets.target_of(card) == TARGETS["gpu-t4"]


def test_calibration_names_what_it_lacks(monkeypatch):
    with ta.config(backend="numpy"), pytest.raises(ta.DeviceError, match='"jax" or "tensorflow"'):
        calibration.calibrate()
    monkeypatch.setenv("TPUAPPS_CACHE_DIR", "")
    with pytest.raises(ValueError, match="Set TPUAPPS_CACHE_DIR"):
        calibration.calibrate()


@pytest.mark.parametrize("card", ["gpu", "gpu-t4", "gpu-a100", "gpu-h100"])
def test_a_cards_memory_does_not_set_the_pace_of_its_probes_of_arithmetic(card):
    size, target = 1 << 14, TARGETS[card]
    for probe in probes.device_probes(size, target.prefers_cached_blocks):
        if probe.work.counts.keys() & {"elementwise", "elementwise64", "shifted"}:
            nbytes = sum(x.nbytes for x in probe.inputs()) + probe.inputs()[0].nbytes
            assert target.seconds(probe.work) > target.seconds(bytes_moved=nbytes)
