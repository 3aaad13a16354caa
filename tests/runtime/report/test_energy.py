"""Energy counters, as files and a library that the tests set up."""

import json
import types

import numpy as np
import pytest

import tpuapps as ta
from tests.runtime.toy import SQUARES
from tpuapps.runtime.report import energy
from tpuapps.runtime.report.profiling import ProfileStep


@pytest.fixture(autouse=True)
def no_counters(monkeypatch, tmp_path):
    monkeypatch.setattr(energy, "POWERCAP", tmp_path)
    monkeypatch.setattr(energy, "is_available", lambda name: False)
    monkeypatch.setattr(energy, "counters", energy.counters.__wrapped__)


def zone(folder, name, microjoules):
    folder.mkdir(exist_ok=True)
    for file, value in (("name", name), ("energy_uj", microjoules), ("max_energy_range_uj", 10**7)):
        (folder / file).write_text(f"{value}\n")


def test_without_a_counter_nothing_is_made_up():
    with (
        ta.profile(energy=True) as unknown,
        ta.profile(energy=True, watts=50) as rated,
        ta.profile() as plain,
    ):
        SQUARES(np.arange(3))
    assert (unknown.energy.joules, unknown.energy.delay_product, plain.energy) == (None, None, None)
    assert "not measured" in str(unknown)
    assert rated.energy.joules == 50 * rated.energy.seconds
    assert "estimated" in str(rated)


def test_rapl_counts_each_package_once_and_across_a_wrap(tmp_path):
    zone(tmp_path / "intel-rapl:0", "package-0", 9 * 10**6)
    zone(tmp_path / "intel-rapl:0:0", "core", 0)
    (tmp_path / "intel-rapl:1").mkdir()
    with ta.profile(energy=True, watts=50) as profile:
        zone(tmp_path / "intel-rapl:0", "package-0", 2 * 10**6)
        zone(tmp_path / "intel-rapl:0:0", "core", 10**6)
    assert (profile.energy.joules, profile.energy.source) == (3, "RAPL")
    assert profile.energy.delay_product == 3 * profile.energy.seconds


def test_nvml_sums_the_gpus(monkeypatch):
    millijoules = [1000, 5000]
    nvml = types.SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetTotalEnergyConsumption=lambda index: millijoules[index],
    )
    monkeypatch.setattr(energy, "is_available", lambda name: True)
    monkeypatch.setattr(energy, "require", lambda name: nvml)
    with ta.profile(energy=True) as profile:
        millijoules[:] = 3000, 5500
    assert (profile.energy.joules, profile.energy.source) == (2.5, "NVML")


def test_a_profile_writes_trace_events(tmp_path):
    with ta.profile() as profile:
        SQUARES(np.arange(3))
        SQUARES(np.arange(4))
    profile.write_trace(tmp_path / "trace.json")
    first, second = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (first["name"], first["ph"], first["ts"], first["args"]["strategy"]) == (
        "test.squares",
        "X",
        0,
        "host",
    )
    assert second["ts"] >= first["dur"] > 0


def test_a_rated_power_alone_asks_for_energy():
    with ta.profile(watts=50) as rated:
        SQUARES(np.arange(3))
    assert rated.energy.joules == 50 * rated.energy.seconds


def test_steps_that_overlap_get_lanes_of_their_own(tmp_path):
    def step(started, finished):
        return ProfileStep("x", "host", "cpu", "numpy", finished - started, False, "", finished=finished)

    ta.Profile([step(0, 2), step(1, 3), step(2.5, 4)]).write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["tid"] for event in events] == [1, 2, 1]
