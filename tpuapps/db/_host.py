"""The building blocks' host strategies step aside once a whole call is bound for a tensor program."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from tpuapps.runtime import UnsupportedError

_tensor_only: ContextVar[bool] = ContextVar("tpuapps.db.tensor_only", default=False)


@contextlib.contextmanager
def tensor_programs_only() -> Iterator[None]:
    token = _tensor_only.set(True)
    try:
        yield
    finally:
        _tensor_only.reset(token)


def is_tensor_only() -> bool:
    return _tensor_only.get()


def host_cost(seconds: float) -> float:
    """What a host strategy's `cost` returns."""
    if is_tensor_only():
        raise UnsupportedError("the call is bound for a tensor program")
    return seconds
