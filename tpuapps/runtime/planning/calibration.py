"""Measuring this machine's rates, so that plans rest on them and not on the figures that are shipped."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.backends.caches import cache_folder
from tpuapps.core.dispatch import has_primitive
from tpuapps.core.errors import DeviceError
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.mapping import map_batches
from tpuapps.runtime.planning import probes, targets
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.programs import Call
from tpuapps.runtime.report.tables import format_table

# Probes have as many elements as the library's pieces: a CPU's stay in its cache, and others' are large.
_CACHED_ELEMENTS, _MOST_ELEMENTS, _FEWEST_ELEMENTS = 1 << 19, 1 << 25, 1 << 14
_SECONDS_PER_PROBE, _SECONDS_PER_SAMPLE = 0.25, 0.002
_BYTES_PER_ELEMENT = 64
# A slow compiler must not keep the user waiting. Units that are left keep their shipped rates.
_SECONDS_FOR_ALL = 50
# The share of a probe's time that is put down to its unit, however much the others seem to explain.
_LEAST_SHARE = 0.05


@dataclasses.dataclass(frozen=True)
class Calibration:
    """The rates that were measured, for each device by unit of work, and the files that keep them."""

    rates: dict[Device, dict[str, float]]
    paths: list[Path | None]

    def __str__(self) -> str:
        tables = []
        for (device, rates), path in zip(self.rates.items(), self.paths, strict=True):
            shipped = targets.nearest(device.kind, device.name)
            rows = [(unit, f"{rate:.3g}", f"{shipped.rate(unit):.3g}") for unit, rate in rates.items()]
            table = format_table(("unit of work", "per second", f"assumed for {shipped.name}"), rows)
            tables.append(f"{device.label}: {device.name} ({device.backend})\n{table}\nKept in {path}")
        return "\n\n".join(tables)


def calibrate() -> Calibration:
    """Measure the configured device, and the CPU that it competes with. Later plans use these rates."""
    if cache_folder() is None:
        raise ValueError("There is no cache folder to keep the rates in. Set TPUAPPS_CACHE_DIR to one.")
    deadline = time.monotonic() + _SECONDS_FOR_ALL
    device = devices.chosen_devices(settings())[0]
    if device.backend == "numpy":
        raise DeviceError('Calibration times compiled programs. Use the backend "jax" or "tensorflow".')
    with config(device="cpu"):
        cpu = device if device.kind == "cpu" else devices.current_device()
    on_host = dict(_host_rates())
    rates = {each: _device_rates(each, deadline) for each in dict.fromkeys([device, cpu])}
    rates[cpu] |= on_host
    return Calibration(rates, [targets.keep_rates(*pair) for pair in rates.items()])


def _host_rates() -> Iterator[tuple[str, float]]:
    for probe in probes.host_probes():
        ((unit, count),) = probe.work.counts.items()
        yield unit, count / _seconds(functools.partial(probe.function, *probe.inputs()))


def _device_rates(device: Device, deadline: float) -> dict[str, float]:
    shipped = targets.nearest(device.kind, device.name)
    with config(device=device, plan_for=None, precision="highest", cluster=None, progress=False):
        fitting = max(devices.memory_limit(device, settings()) // _BYTES_PER_ELEMENT, _FEWEST_ELEMENTS)
        most = _CACHED_ELEMENTS if shipped.prefers_cached_blocks else _MOST_ELEMENTS
        size = min(most, 1 << (fitting.bit_length() - 1))
        # These two go through the planner and an executor, as a caller's arrays do.
        launch, round_trip = (
            _seconds(functools.partial(map_batches, core.negative, np.ones(count, np.float32)))
            for count in (8, 4 * size)
        )
        rates = {
            "launches": 1 / launch,
            "transferred": 32 * size / max(round_trip - launch, launch),
        }
        for probe in probes.device_probes(size, shipped.prefers_cached_blocks):
            (unit, count), *others = probe.work.counts.items()
            if time.monotonic() < deadline and _can_measure(unit, shipped):
                call = Call(probe.function, [core.to_device(x, device) for x in probe.inputs()], {})
                seconds = _seconds(functools.partial(call.run, device))
                explained = sum(n / rates.get(other, shipped.rate(other)) for other, n in others)
                rates[unit] = count / max(seconds - explained, _LEAST_SHARE * seconds)
    return rates


def _can_measure(unit: str, target: Target) -> bool:
    """Emulated float64 products are built from others, and a slow compiler's factorisation takes minutes."""
    if unit == "factored":
        return has_primitive("qr") and not target.compiles_slowly
    return unit != "float64" or target.has_native_64_bit


def _seconds(start: Callable[[], Any]) -> float:
    """The least time of a warm call. Short calls are queued several at once, which hides their latency."""

    def timed(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = start()
        core.block_until_ready(result)
        return (time.perf_counter() - started) / calls

    timed(1)
    ending, least = time.perf_counter() + _SECONDS_PER_PROBE, timed(1)
    while time.perf_counter() < ending:
        least = min(least, timed(min(math.ceil(_SECONDS_PER_SAMPLE / least), 8)))
    return least
