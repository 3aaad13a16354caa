"""`profile`: what ran where, for how long, and why."""

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import cast

from tpuapps.core import activity
from tpuapps.core.activity import Account, Clock, Usage, figures_of
from tpuapps.core.dispatch import ambient
from tpuapps.outputs import open_output
from tpuapps.runtime.configuration import debug_level, settings
from tpuapps.runtime.forks import in_forked_child
from tpuapps.runtime.report.energy import Energy, Meter
from tpuapps.runtime.report.tables import format_table
from tpuapps.runtime.tiling.pieces import format_bytes


@dataclass(frozen=True)
class ProfileStep:
    """One operation that ran. `compiled` tells whether `seconds` includes compiling a program.

    `seconds` is its wall time. The figures from `host_seconds` on leave out the steps inside it.
    """

    operation: str
    strategy: str
    device: str
    backend: str
    seconds: float
    compiled: bool
    reason: str
    batches: int = 1
    finished: float = field(default_factory=time.perf_counter, repr=False, compare=False)
    _: KW_ONLY
    host_seconds: float = 0.0
    device_seconds: float = 0.0
    launches: int = 0
    fetches: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0


@dataclass
class Profile(Usage):
    """The steps that ran inside a `profile` block, in the order in which they finished, and its totals.

    These are `host_seconds` and `device_seconds`, which add up to the block's wall time, `launches`,
    `fetches`, `bytes_to_device` and `bytes_to_host`.
    """

    steps: list[ProfileStep] = field(default_factory=list)
    energy: Energy | None = None

    @property
    def outside_steps(self) -> Usage:
        """The part of the totals that belongs to no step, such as reading a file or single `tnp` calls."""
        rest = {
            name: max(total - sum(getattr(step, name) for step in self.steps), 0)
            for name, total in figures_of(self).items()
        }
        return Usage(**rest)

    def __str__(self) -> str:
        figures = "host ms", "device ms", "launches", "fetches", "to device", "to host"
        header = "operation", "strategy", "device", "backend", *figures, "batches", "compiled", "reason"
        sums = {"outside any step": self.outside_steps, "total": self}
        rows = [(name, "", "", "", *_cells(usage), "", "", "") for name, usage in sums.items()]
        table = format_table(header, [*map(_row, self.steps), *rows])
        return table + (f"\n{self.energy}" if self.energy else "")

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps in the Trace Event format, which Perfetto and Chrome open."""
        origin = min((step.finished - step.seconds for step in self.steps), default=0)
        events = [
            {
                **{"name": step.operation, "cat": step.strategy, "ph": "X", "pid": os.getpid(), "tid": lane},
                **{"ts": (step.finished - step.seconds - origin) * 1e6, "dur": step.seconds * 1e6},
                "args": asdict(step),
            }
            for step, lane in _in_lanes(self.steps)
        ]
        with open_output(path) as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": 1}}, file)


def _in_lanes(steps: list[ProfileStep]) -> Iterator[tuple[ProfileStep, int]]:
    """Each step with the first lane that is free: Perfetto drops events of one thread that overlap."""
    free_from: list[float] = []
    for step in sorted(steps, key=lambda step: step.finished - step.seconds):
        started = step.finished - step.seconds
        lane = next((lane for lane, moment in enumerate(free_from) if moment <= started), len(free_from))
        free_from[lane : lane + 1] = [step.finished]
        yield step, lane + 1


def _row(step: ProfileStep) -> tuple[object, ...]:
    where = step.operation, step.strategy, step.device, step.backend
    return *where, *_cells(step), step.batches, "yes" if step.compiled else "no", step.reason


def _cells(usage: Usage | ProfileStep) -> tuple[object, ...]:
    times = (f"{seconds * 1e3:.2f}" for seconds in (usage.host_seconds, usage.device_seconds))
    sizes = map(format_bytes, (usage.bytes_to_device, usage.bytes_to_host))
    return *times, usage.launches, usage.fetches, *sizes


@contextlib.contextmanager
def profile(*, energy: bool = False, watts: float | None = None) -> Iterator[Profile]:
    """Record every operation that this thread or task runs in the block, and account for all of its time.

    The host waits for each program, so that neither hides the other's time. With `energy=True`, the profile's
    `energy` has the block's `joules` and `delay_product` afterwards. Without a counter they are None, or an
    estimate if `watts` gives the rated power.

    >>> import numpy as np, tpuapps as ta
    >>> with ta.profile() as p:
    ...     _ = ta.map_batches(lambda rows: rows * 2, np.ones((8, 2)))
    >>> p.steps[0].operation, p.launches, p.bytes_to_device
    ('map_batches', 1, 128)
    """
    result = Profile()
    meter = Meter(watts) if energy or watts is not None else None
    clock = Clock(result)
    try:
        with activity.charging((*activity.accounts(), Account(clock, Usage()))):
            yield result
    finally:
        clock.is_running = False
        result.energy = meter.read() if meter else None


def is_recording() -> bool:
    return bool(activity.accounts()) or debug_level() > 0


class OpenStep:
    """A step under way. Unless it is described, it is not listed, and its figures go to the step round it."""

    description: Callable[..., ProfileStep] | None = None

    def describe(
        self,
        operation: str,
        strategy: str,
        reason: str,
        device: str = "cpu",
        backend: str = "numpy",
        compiled: bool = False,
        batches: int = 1,
    ) -> None:
        self.description = functools.partial(
            ProfileStep,
            operation,
            strategy,
            device,
            backend,
            compiled=compiled,
            reason=reason,
            batches=batches,
        )


def step() -> contextlib.AbstractContextManager[OpenStep | None]:
    """Measure a block as one step. Gives None if nothing is recording."""
    return _measured() if is_recording() else contextlib.nullcontext()


@contextlib.contextmanager
def _measured() -> Iterator[OpenStep]:
    with contextlib.nullcontext() if activity.accounts() else profile():  # TPUAPPS_DEBUG alone needs one too
        outer = activity.accounts()
        inner = tuple(Account(account.clock, Usage()) for account in outer)
        opened, started = OpenStep(), time.perf_counter()
        try:
            with activity.charging(inner):
                yield opened
        finally:
            finished = time.perf_counter()
            for parent, account in zip(outer, inner, strict=True):
                figures = figures_of(account.usage)
                if opened.description is None:
                    parent.take_over(figures)
                else:
                    done = opened.description(seconds=finished - started, finished=finished, **figures)
                    _list(done, account, prints=account is inner[0])


def record_remote(*parts: Usage | ProfileStep) -> None:
    """Add what a cluster's workers measured: steps to be listed, or more usage of the present step.

    Workers run side by side, so their times are scaled to fill the time that was spent waiting for them.
    """
    worked = sum(part.host_seconds + part.device_seconds for part in parts)
    for index, account in enumerate(activity.accounts()):
        waited, account.waited = account.waited if worked else 0, 0
        account.charge({"host_seconds": -waited})
        for part in parts:
            figures = figures_of(part)
            for name in ("host_seconds", "device_seconds"):
                figures[name] *= waited / (worked or 1)
            if isinstance(part, ProfileStep):
                Account(account.clock, Usage()).charge(figures)
                _list(replace(part, **figures), account, prints=index == 0)
            else:
                account.charge(figures)


def _list(step: ProfileStep, account: Account, prints: bool) -> None:
    cast(Profile, account.clock.total).steps.append(step)
    if prints and (level := debug_level()):
        details = [f"tpuapps: {step.operation}: {step.strategy} on {step.device} ({step.backend})"]
        if level >= 2:
            details.append(f"{step.seconds * 1e3:.2f} ms{', compiled' if step.compiled else ''}")
        if level >= 3:
            details.append(f"{step.batches} batches; {step.reason}")
        print("; ".join(details), file=sys.stderr)


in_forked_child(activity.renew_lock)
ambient.numpy_is_device = lambda: settings().backend == "numpy" and settings().cluster is None
