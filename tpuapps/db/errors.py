"""Errors of queries, each with the name of the public function in front."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tpuapps.core.errors import UnsupportedError


class UnsupportedQueryError(UnsupportedError, ValueError):
    """The query is valid SQL or pandas, but uses something that tpuapps does not offer."""


class NotFactorable(ArithmeticError):
    """An aggregate below a join has met an infinity or an error. The query starts again, and joins first."""


class OutOfRangeError(OverflowError, ValueError):
    """A value in the query is too large for its type."""


@contextmanager
def reported_as(operation: str) -> Iterator[None]:
    """Say which call failed, keeping the error's type and traceback."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{operation}: the query is nested too deeply. Split it into steps.") from None
    except OverflowError as error:
        raise OutOfRangeError(f"{operation}: a number or a time is out of range ({error}).") from error
    except (ValueError, TypeError, KeyError, MemoryError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str) and not error.args[0].startswith("db."):
            error.args = (f"{operation}: {error.args[0]}",)
        raise
