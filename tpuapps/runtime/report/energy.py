"""Energy counters: NVML for NVIDIA GPUs, and RAPL for CPUs where the system lets us read it."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tpuapps.core.optional import is_available, require

POWERCAP = Path("/sys/class/powercap")
NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Energy:
    """What the machine's processors used, other programs' share included.

    `source` names the counters, or says "not measured", or that `joules` is an estimate.
    """

    joules: float | None
    seconds: float
    source: str

    @property
    def delay_product(self) -> float | None:
        """Joules times seconds."""
        return None if self.joules is None else self.joules * self.seconds

    def __str__(self) -> str:
        if self.joules is None:
            return f"energy: {self.source}"
        return (
            f"energy: {self.joules:.3g} J, energy-delay product {self.delay_product:.3g} J·s ({self.source})"
        )


@dataclass(frozen=True)
class _Counter:
    source: str
    joules: Callable[[], float]
    wraps_at: float = float("inf")


def _microjoules(path: Path) -> float:
    return int(path.read_text()) / 1e6


def _rapl() -> list[_Counter]:
    counters = []
    for zone in sorted(POWERCAP.glob("intel-rapl:*")):
        try:
            # Other zones are parts of a package, or contain it.
            if (zone / "name").read_text().startswith("package"):
                read = functools.partial(_microjoules, zone / "energy_uj")
                read()
                counters.append(_Counter("RAPL", read, _microjoules(zone / "max_energy_range_uj")))
        except OSError:  # most systems show the counter only to root
            continue
    return counters


def _nvml() -> list[_Counter]:
    if not is_available("pynvml"):
        return []
    nvml = require("pynvml")

    def joules(handle: object) -> float:
        return nvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3

    try:
        nvml.nvmlInit()
        handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
        for handle in handles:
            joules(handle)
    except nvml.NVMLError:  # no driver, or a GPU from before Volta
        return []
    return [_Counter("NVML", functools.partial(joules, handle)) for handle in handles]


@functools.cache
def counters() -> list[_Counter]:
    return [*_nvml(), *_rapl()]


class Meter:
    """Measures from when it is made. Without a counter, `watts` gives an estimate."""

    def __init__(self, watts: float | None = None) -> None:
        if watts is not None and not watts > 0:
            raise ValueError(f"watts must be a positive rated power, not {watts}.")
        self._watts = watts
        self._starts = [(counter, counter.joules()) for counter in counters()]
        self._started = time.perf_counter()

    def read(self) -> Energy:
        seconds = time.perf_counter() - self._started
        if self._starts:
            joules = sum((counter.joules() - start) % counter.wraps_at for counter, start in self._starts)
            return Energy(joules, seconds, " and ".join(dict.fromkeys(c.source for c, _ in self._starts)))
        if self._watts is None:
            return Energy(None, seconds, NOT_MEASURED)
        return Energy(self._watts * seconds, seconds, f"estimated from a rated {self._watts:g} W")
