"""Errors in compiled code. A program carries its first failure along, and it is raised when that returns."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core.dispatch import current_trace

# The code of the first check that failed, or 0, and the number that its message shows.
Status = tuple[Any, Any]
PASSED: Status = np.zeros((), np.int32), np.zeros((), np.float64)

_raisers: dict[int, Callable[[float], Any]] = {}
# The modules through which an index passes on its way from the code that wrote it.
_INDEXING = frozenset(
    f"tpuapps.{name}"
    for name in (
        *("core.array", "core.tapes", "core.views", "core.exchange", "core.primitives.selection"),
        *("core.primitives.indexing", "numpy.searching", "numpy.support", "numpy.functions"),
    )
)


class FirstCheck(BaseException):
    """A loop or a branch turned out to hold a check, so it starts again with the status in its state."""


def is_checking() -> bool:
    """Whether `require` has any effect here."""
    trace = current_trace()
    return trace is not None and trace.is_checked


def require(holds: Any, value: Any, fail: Callable[..., Any], *details: Any) -> None:
    """Have `fail(*details, value)` raise once the program has run, unless the traced scalar `holds` is true.

    `value` is a traced number for the message. The library's own kernels are not checked.
    """
    trace = current_trace()
    if trace is None or not trace.is_checked:
        return
    if trace.status is None:
        raise FirstCheck
    # The same in every process, since it is part of the program's text.
    code = zlib.crc32(repr((fail.__module__, fail.__qualname__, details)).encode()) >> 1 or 1
    _raisers[code] = functools.partial(fail, *details)
    earlier, shown = trace.status
    is_first = core.logical_not(holds) & (earlier == 0)
    trace.status = core.where(is_first, np.int32(code), earlier), core.where(is_first, value, shown)


def checks_indices() -> bool:
    """Whether the index at hand is the user's. The library's code counts on clamping."""
    trace, frame = current_trace(), sys._getframe(1)
    if trace is None or not trace.is_checked:
        return False
    while (module := frame.f_globals.get("__name__", "")) in _INDEXING and frame.f_back:
        frame = frame.f_back
    return not module.startswith("tpuapps.") or module.startswith("tpuapps.runtime.transforms.")


@contextlib.contextmanager
def checking() -> Iterator[list[Any]]:
    """Turn checks on. Afterwards the list holds the status, which the program must return, or nothing."""
    trace: Any = current_trace()
    found: list[Any] = []
    trace.is_checked, trace.status = True, PASSED
    yield found
    found += () if trace.status is PASSED else trace.status


def raise_failure(status: Any) -> None:
    """Wait for a program's status, if it has one, and raise what failed."""
    if status and (code := int(status[0])):
        if code in _raisers:
            _raisers[code](float(status[1]))
        raise ValueError(f"A compiled function met the invalid value {float(status[1]):g}, such as an index.")
