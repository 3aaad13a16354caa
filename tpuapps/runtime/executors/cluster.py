"""A Dask cluster: what the planner needs to know of it, and how tasks are sent to it."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpuapps.backends import hardware
from tpuapps.core.errors import DeviceError
from tpuapps.core.optional import require
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.report import profiling

_FORWARDED = ("backend", "device", "precision", "plan_for")
_WAIT_SECONDS = 60
_MOST_REPEATED_BYTES = 1 << 20


@dataclass(frozen=True)
class Workers:
    """The kind of device that all workers have, and the memory of the smallest one's threads."""

    kind: str
    memory: int


_known: "weakref.WeakKeyDictionary[Any, Workers]" = weakref.WeakKeyDictionary()


def _describe(dask_worker: Any) -> Workers:
    memory = dask_worker.memory_manager.memory_limit or hardware.host_memory()
    return Workers(hardware.best_kind(), memory // dask_worker.state.nthreads)


def threads(client: Any) -> int:
    """How many pieces the cluster runs at once. Waits for its first worker."""
    if client.status != "running":
        raise DeviceError(f"The cluster's client is {client.status}. Connect a new one, or set cluster=None.")
    if not (counts := client.nthreads()):
        try:
            client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except TimeoutError:
            raise DeviceError(
                f"The cluster has had no worker for {_WAIT_SECONDS} s. Start one with `dask worker ADDRESS`."
            ) from None
        counts = client.nthreads()
    return sum(counts.values())


def workers(client: Any) -> Workers:
    if client not in _known:
        threads(client)
        found = client.run(_describe).values()
        kinds = {worker.kind for worker in found}
        _known[client] = Workers(kinds.pop() if len(kinds) == 1 else "cpu", min(w.memory for w in found))
    return _known[client]


@dataclass(frozen=True)
class Literal:
    """Keeps Dask from reading a value's tuples and lists as tasks."""

    value: Any


def submit(client: Any, task: Callable[..., Any], *arguments: Any, also: tuple[str, ...] = ()) -> Any:
    """Start `task` on `Literal` or `shared` arguments. The future gives its result and its profile.

    The worker takes the caller's device settings, and `also` these. Where one is "auto" or None, it chooses.
    """
    chosen = {name: getattr(settings(), name) for name in (*_FORWARDED, *also)}
    forwarded = {name: value for name, value in chosen.items() if value not in ("auto", None)}
    return _submit(client, _run_on_worker, Literal((task, forwarded, profiling.is_recording())), *arguments)


def _submit(client: Any, task: Callable[..., Any], *arguments: Any) -> Any:
    """Scattered data would be lost with its worker, so large arguments go in the task on purpose."""
    with require("dask").config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        return client.submit(task, *arguments, pure=False)


def _run_on_worker(call: Literal, *arguments: Literal) -> tuple[Any, profiling.Profile]:
    task, forwarded, is_recording = call.value
    recording = profiling.profile() if is_recording else contextlib.nullcontext(profiling.Profile())
    with config(**forwarded, cluster=None, progress=False), recording as profile:
        return task(*(argument.value for argument in arguments)), profile


def _hold(literal: Literal) -> Literal:
    return literal


def shared(client: Any, literal: Literal) -> Any:
    """An argument for many tasks. A large one becomes a task of its own, and a small one travels with each.

    Dask puts a task on the worker that holds its input, and rebalances only slowly.
    """
    arrays: list[Any] = []  # these are measured, not copied
    rest = require("cloudpickle").dumps(literal, protocol=5, buffer_callback=arrays.append)
    is_small = len(rest) + sum(memoryview(array).nbytes for array in arrays) < _MOST_REPEATED_BYTES
    return literal if is_small else _submit(client, _hold, literal)
