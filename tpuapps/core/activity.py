"""Counting launches, uploads and fetches, and dividing wall time between the host and the devices.

Nothing here does any work unless a profile is open.
"""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

from tpuapps import backends, core
from tpuapps.backends import Device

if TYPE_CHECKING:
    from tpuapps.core.array import Array

Value = TypeVar("Value")


@dataclass(kw_only=True)
class Usage:
    """What a stretch of work took. `docs/profiles.md` defines the figures."""

    host_seconds: float = 0.0
    device_seconds: float = 0.0
    launches: int = 0
    fetches: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0


FIGURES = tuple(field.name for field in fields(Usage))
_HOST, _DEVICE, _WAITING = "host_seconds", "device_seconds", "waiting"


def figures_of(usage: Any) -> dict[str, Any]:
    return {name: getattr(usage, name) for name in FIGURES}


def add_figures(usage: Usage, figures: Mapping[str, float]) -> None:
    for name, amount in figures.items():
        setattr(usage, name, getattr(usage, name) + amount)


@dataclass(eq=False)
class Account:
    """One step's part of a profile. `waited` is the part of its host time in which no thread here worked."""

    clock: Clock
    usage: Usage
    waited: float = 0.0

    def charge(self, figures: Mapping[str, float]) -> None:
        with _lock:
            if self.clock.is_running:
                add_figures(self.usage, figures)
                add_figures(self.clock.total, figures)

    def take_over(self, figures: Mapping[str, float]) -> None:
        """Add figures that the total has already."""
        with _lock:
            add_figures(self.usage, figures)


class Clock:
    """Shares each moment equally among the threads that work in it, so that the accounts add up."""

    def __init__(self, total: Usage) -> None:
        self.total = total
        self.is_running = True
        self._since = time.perf_counter()
        self._threads: dict[int, tuple[Account, str]] = {}

    def switch(self, thread: int, state: tuple[Account, str] | None) -> tuple[Account, str] | None:
        """Settle the time so far, and note what a thread does from now on. Gives what it did before."""
        with _lock:
            now = time.perf_counter()
            states = list(self._threads.values())
            sharers = [state for state in states if state[1] != _WAITING] or states
            for account, doing in sharers:
                share = (now - self._since) / len(sharers)
                account.charge({_DEVICE if doing == _DEVICE else _HOST: share})
                account.waited += share if doing == _WAITING else 0
            self._since = now
            previous = self._threads.pop(thread, None)
            if state is not None:
                self._threads[thread] = state
            return previous


_accounts: contextvars.ContextVar[tuple[Account, ...]] = contextvars.ContextVar(
    "tpuapps.accounts", default=()
)
_lock = threading.RLock()


def renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def accounts() -> tuple[Account, ...]:
    """The innermost step's account in each open profile."""
    return _accounts.get()


@contextlib.contextmanager
def charging(chosen: tuple[Account, ...]) -> Iterator[None]:
    """Charge what happens in the block to these accounts."""
    token = _accounts.set(chosen)
    try:
        with _doing(_HOST):
            yield
    finally:
        _accounts.reset(token)


@contextlib.contextmanager
def _doing(what: str) -> Iterator[None]:
    thread = threading.get_ident()
    earlier = [(account.clock, account.clock.switch(thread, (account, what))) for account in accounts()]
    try:
        yield
    finally:
        for clock, state in earlier:
            clock.switch(thread, state)


def waiting() -> contextlib.AbstractContextManager[None]:
    """A block in which this thread only waits for others, so that the time is theirs."""
    return _doing(_WAITING) if accounts() else contextlib.nullcontext()


def working() -> contextlib.AbstractContextManager[None]:
    """A block in which a worker thread shares in the time."""
    return _doing(_HOST) if accounts() else contextlib.nullcontext()


def result_of(future: Any) -> Any:
    with waiting():
        return future.result()


def _is_counted(device: Device) -> bool:
    return bool(_accounts.get()) and (device.backend != "numpy" or core.dispatch.ambient.numpy_is_device())


def _count(**figures: int) -> None:
    for account in accounts():
        account.charge(figures)


def launch(
    start: Callable[[], Value], device: Device, operands: Iterable[Any] = (), *, compiles: bool = False
) -> Value:
    """Start a program, which gives one or more raw arrays. If starting it `compiles`, that is host time.

    In a profile this waits for the program, or else its time would pass for that of whatever comes next.
    """
    if not _is_counted(device):
        return start()
    uploaded = sum(x.nbytes for x in operands if getattr(x, "device", None) != device)
    _count(launches=1, bytes_to_device=uploaded)
    with _doing(_HOST if compiles else _DEVICE):
        result = start()
    _finish(result, device)
    return result


def upload(start: Callable[[], Value], device: Device, nbytes: int) -> Value:
    if not _is_counted(device):
        return start()
    _count(bytes_to_device=nbytes)
    with _doing(_DEVICE):
        result = start()
    _finish(result, device)
    return result


def _finish(result: Any, device: Device) -> None:
    # Inside the caller's own `jax.jit` the arrays are JAX's tracers, which have no method for waiting.
    with _doing(_DEVICE), contextlib.suppress(AttributeError):
        backends.load(device.backend).wait(result if isinstance(result, tuple | list) else [result])


@dataclass
class Arrival:
    """Shared by the results of one program, for which the host waits only once."""

    is_awaited: bool = False


def arrive_together(results: Sequence[Array]) -> None:
    if _accounts.get():
        arrival = Arrival()
        for result in results:
            result.arrival = arrival


def _is_new_wait(array: Array) -> bool:
    arrival = array.arrival = array.arrival or Arrival()
    is_new, arrival.is_awaited = not arrival.is_awaited, True
    return is_new


def wait_for(arrays: Sequence[Array]) -> None:
    """Return once these have been computed."""
    counted = [array for array in arrays if _is_counted(array.device)]
    if counted:
        _count(fetches=min(sum(map(_is_new_wait, counted)), 1))
    with _doing(_DEVICE) if counted else contextlib.nullcontext():
        for array in arrays:
            backends.load(array.device.backend).wait([array.raw])


def fetch(read: Callable[[Any], Value], array: Array) -> Value:
    """Bring an array to the host with a backend's `get` or `release`."""
    if not _is_counted(array.device):
        return read(array.raw)
    _count(fetches=int(_is_new_wait(array)), bytes_to_host=array.nbytes)
    array.arrival = None  # to read it again is to fetch it again
    with _doing(_DEVICE):
        return read(array.raw)
