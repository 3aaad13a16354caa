"""What a forked process may do. A framework's threads stay behind in the parent, so its calls would hang."""

import os
from collections.abc import Callable
from typing import Any

from tpuapps import backends
from tpuapps.core.errors import DeviceError

_RUNS_WORK = ("apply", "apply_now", "compile", "cond", "put", "run_now", "while_loop")
_inherited: list[str] = []


class _Inherited:
    """A proxy for a backend that the parent started. Its arrays can still be read."""

    def __init__(self, backend: backends.Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        if name in _RUNS_WORK:
            raise DeviceError(
                f"{self._backend.name} cannot run in this process, which was forked after it had started. "
                'Start workers with multiprocessing.get_context("spawn"), or use backend="numpy" in them.'
            )
        return getattr(self._backend, name)


def inherited_framework() -> str | None:
    """The framework that had started when this process was forked, if any."""
    return _inherited[0] if _inherited else None


def why_no_framework() -> str:
    """The reason why this process cannot use a framework, or "" if it can."""
    return f"forked after {_inherited[0]} had started, so no framework can run" if _inherited else ""


def in_forked_child(function: Callable[[], None]) -> Callable[[], None]:
    """Have `function` called in each forked child, where a lock may be held by a thread that is gone."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
    return function


@in_forked_child
def _disown_frameworks() -> None:
    _inherited[:] = backends.replace_frameworks(_Inherited)
