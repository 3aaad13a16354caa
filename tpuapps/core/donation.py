"""Which buffers an update may overwrite, so that it need not copy the whole array.

Only a buffer that an earlier update made is ever donated, and only while a single Array holds it and it
has never been shown to NumPy or DLPack.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

UPDATES = ("dynamic_update_slice", "scatter")

_private: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# During an assignment: the id of the buffer that may be overwritten, or 0.
offered: ContextVar[int | None] = ContextVar("tpuapps.offered", default=None)


def keep_private(raw: Any) -> None:
    _private[id(raw)] = raw


def share(raw: Any) -> None:
    _private.pop(id(raw), None)


def is_sole_owner(array: Any) -> bool:
    # One reference is the array's, and one is the argument of `getrefcount`.
    return id(array.held) in _private and sys.getrefcount(array.held) == 2


@contextlib.contextmanager
def offering(array: Any) -> Iterator[None]:
    """An assignment, after which nothing reads `array` again."""
    token = offered.set(id(array.held) if is_sole_owner(array) else 0)
    try:
        yield
    finally:
        offered.reset(token)
