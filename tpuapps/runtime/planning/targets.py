"""The devices that the planner knows. Their capabilities and rates are in `targets.toml`."""

import dataclasses
import functools
import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from tpuapps.backends import Device, hardware
from tpuapps.runtime.planning import measured_rates
from tpuapps.runtime.planning.work import RATE_OF, Work

_ARITHMETIC = ("elementwise", "elementwise64", "shifted")


@dataclass(frozen=True, repr=False)
class Target:
    """What a device can do, and how fast. Every rate is per second; see `docs/planner.md`."""

    name: str
    kind: str
    memory: int | None
    product_rates: Mapping[str, float] = field(compare=False)  # multiply-adds, by dtype
    elementwise_rate: float
    bandwidth: float
    gather_rate: float
    scatter_rate: float
    sort_rate: float
    transfer_rate: float
    _: KW_ONLY
    elementwise64_rate: float = math.inf
    shift_rate: float = math.inf
    convolution_rate: float = math.inf
    rearrangement_rate: float = math.inf
    butterfly_rate: float = math.inf
    factoring_rate: float = math.inf
    scan_rate: float = math.inf
    loop_rate: float = math.inf
    launch_rate: float = math.inf
    host_call_rate: float = math.inf
    host_step_rate: float = math.inf
    host_copy_rate: float = math.inf
    host_sort_rate: float = math.inf
    host_import_rate: float = math.inf

    has_matrix_unit: bool = True
    narrow_float: str = "bfloat16"  # the fastest type for products of whole numbers up to 256
    lanes: int = 128  # the width that fills the unit that multiplies
    has_native_64_bit: bool = True  # else float64 has 49 bits and the range of float32
    shares_host_memory: bool = False
    has_serial_kernels: bool = False  # a loop or a scatter uses one core, so pieces should run side by side
    prefers_cached_blocks: bool = False
    reduces_rows_slowly: bool = False  # one value at a time, where elementwise work takes whole vectors
    has_tiled_layout: bool = False  # the last two axes are padded to 8 × 128
    has_fast_gather: bool = True
    fuses_product_operands: bool = False  # a one-hot operand is never stored
    has_lapack: bool = False  # and so a general eigensolver
    has_svd: bool = True
    compiles_slowly: bool = False  # on a large FFT, product or factorisation, unless it is a loop over blocks
    kernel_language: str = ""  # of its fused kernels, if it has any
    on_chip_bytes: int = 0  # that such a kernel may use

    def __repr__(self) -> str:
        return f"Target(name={self.name!r}, kind={self.kind!r}, memory={self.memory})"

    def seconds(self, work: Work | None = None, /, **counts: Any) -> float:
        """Estimate the time of some `Work`, or of the counts that would make one.

        Arithmetic overlaps with the traffic to the device's memory. Everything else adds to the longer.
        """
        times = {unit: count / self.rate(unit) for unit, count in (work or Work(**counts)).counts.items()}
        arithmetic = sum(time for unit, time in times.items() if unit in _ARITHMETIC or unit not in RATE_OF)
        return sum(times.values()) - min(arithmetic, times.get("bytes_moved", 0))

    def rate(self, unit: str) -> float:
        """How many of a unit of `Work` take a second. For products, the unit is their dtype's name."""
        return getattr(self, RATE_OF[unit]) if unit in RATE_OF else self.product_rates[unit]


def _host_rates(values: Mapping[str, Any]) -> dict[str, float]:
    return {key: rate for key, rate in values.items() if key.startswith("host_")}


_ENTRIES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _from_entry(name: str) -> Target:
    own = {key: value for key, value in _ENTRIES[name].items() if key not in ("like", "models")}
    if like := _ENTRIES[name].get("like"):
        return dataclasses.replace(_from_entry(like), name=name, **own)
    return Target(name, **{"memory": None, **_host_rates(_ENTRIES["cpu"]), **own})


TARGETS = {name: _from_entry(name) for name in _ENTRIES}


def nearest(kind: str, model: str = "") -> Target:
    """The entry for a real device, by its name: "Tesla T4", "NVIDIA A100-SXM4-40GB", "TPU v6 lite"."""
    words = set(re.findall(r"\w+", model))
    of_kind = [name for name, target in TARGETS.items() if target.kind == kind]
    return TARGETS[
        next((name for name in of_kind if words & {*_ENTRIES[name].get("models", ())}), of_kind[0])
    ]


def target_of(device: Device) -> Target:
    """What a real device can do, at the rates that were measured here if it has been calibrated."""
    return host_target() if device.kind == "cpu" else _calibrated(device.kind, device.name)


def host_target() -> Target:
    """The target of this machine's CPU."""
    return _calibrated("cpu", "")


@functools.cache
def _calibrated(kind: str, model: str) -> Target:
    shipped = nearest(kind, model)
    rates: dict[str, Any] = {} if kind == "cpu" else _host_rates(vars(host_target()))
    measured = measured_rates.read(_identity(kind, model))
    products = {dtype: measured.get(dtype, rate) for dtype, rate in shipped.product_rates.items()}
    rates |= {name: measured[unit] for unit, name in RATE_OF.items() if unit in measured}
    return dataclasses.replace(shipped, product_rates=products, **rates)


def keep_rates(device: Device, rates: Mapping[str, float]) -> Path | None:
    """Use these rates, by unit of work, for `device` from now on. Gives the file that keeps them."""
    path = measured_rates.write(_identity(device.kind, device.name), rates)
    _calibrated.cache_clear()
    return path


def _identity(kind: str, model: str) -> str:
    return f"{hardware.cpu_device('numpy').name}, {os.cpu_count()} cores" if kind == "cpu" else model
