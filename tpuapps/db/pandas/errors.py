"""Errors of the pandas-shaped calls, in the caller's terms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pandas as pd

_MOST_COLUMNS_NAMED = 20


def require_table(operation: str, table: Any) -> None:
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise TypeError(
            f"{operation} needs a pandas DataFrame or Series, but got {type(table).__name__}. "
            "Convert it with pd.DataFrame(...) first."
        )


@contextlib.contextmanager
def naming_missing_columns(operation: str, **tables: Any) -> Iterator[None]:
    """pandas' KeyError holds little more than the name: add the operation and the columns to choose from."""
    try:
        yield
    except KeyError as error:
        frames = {role: table for role, table in tables.items() if isinstance(table, pd.DataFrame)}
        if not frames or not error.args:
            raise
        missing = error.args[0]
        problem = missing if " not found" in str(missing) else f"no column {missing!r}"
        choices = "; ".join(f"{role} has {_some(frame.columns)}" for role, frame in frames.items())
        raise KeyError(f"{operation}: {problem} ({choices}).") from error


def _some(columns: pd.Index) -> str:
    named = ", ".join(map(repr, columns[:_MOST_COLUMNS_NAMED])) or "no columns"
    return (
        named
        if len(columns) <= _MOST_COLUMNS_NAMED
        else f"{named} and {len(columns) - _MOST_COLUMNS_NAMED} more"
    )
