"""`profile`: what ran where, for how long, and why."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from tpuapps.runtime.configuration import debug_level
from tpuapps.runtime.tables import format_table


@dataclass(frozen=True)
class ProfileStep:
    """One operation that ran. `compiled` tells whether `seconds` includes compiling a program."""

    operation: str
    strategy: str
    device: str
    backend: str
    seconds: float
    compiled: bool
    reason: str
    batches: int = 1


@dataclass
class Profile:
    """The steps that ran inside a `profile` block, in the order in which they finished."""

    steps: list[ProfileStep] = field(default_factory=list)

    def __str__(self) -> str:
        header = ("operation", "strategy", "device", "backend", "ms", "batches", "compiled", "reason")
        return format_table(header, map(_row, self.steps))


def _row(step: ProfileStep) -> tuple[object, ...]:
    milliseconds, compiled = f"{step.seconds * 1e3:.2f}", "yes" if step.compiled else "no"
    return (
        step.operation,
        step.strategy,
        step.device,
        step.backend,
        milliseconds,
        step.batches,
        compiled,
        step.reason,
    )


_open: ContextVar[tuple[Profile, ...]] = ContextVar("tpuapps.profiles", default=())


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Record every operation that this thread or task runs in the block. Each waits for its device.

    >>> import numpy as np, tpuapps as ta
    >>> with ta.profile() as p:
    ...     _ = ta.map_batches(lambda rows: rows * 2, np.ones((4, 2)))
    >>> p.steps[0].operation
    'map_batches'
    """
    result = Profile()
    token = _open.set((*_open.get(), result))
    try:
        yield result
    finally:
        _open.reset(token)


def is_recording() -> bool:
    return bool(_open.get()) or debug_level() > 0


def record(step: ProfileStep) -> None:
    for result in _open.get():
        result.steps.append(step)
    if level := debug_level():
        details = [f"tpuapps: {step.operation}: {step.strategy} on {step.device} ({step.backend})"]
        if level >= 2:
            details.append(f"{step.seconds * 1e3:.2f} ms{', compiled' if step.compiled else ''}")
        if level >= 3:
            details.append(f"{step.batches} batches; {step.reason}")
        print("; ".join(details), file=sys.stderr)
