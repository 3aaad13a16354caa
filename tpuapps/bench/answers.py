"""Comparing a query's result with DuckDB's: exact types digit for digit, and tied rows in any order."""

import collections
import dataclasses
import datetime
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pandas as pd

_ENDING = re.compile(r"(?:ORDER BY ([\w\s,]+?))?\s*(LIMIT (\d+))?\s*$")
_TOLERANCE = 1e-12


def _plain(value: Any) -> Any:
    """A float as it is, and anything else in a form that is equal only if all its digits are."""
    if isinstance(value, float):
        return value
    if pd.isna(value):
        return None
    if isinstance(value, datetime.date):
        return pd.Timestamp(value)
    return Decimal(value).as_tuple() if isinstance(value, int | Decimal) else value


def _exact_part(row: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(float if isinstance(value, float) else value for value in map(_plain, row))


def _has_close_doubles(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(math.isclose(x, y, rel_tol=_TOLERANCE) for x, y in pairs if isinstance(y, float))


@dataclasses.dataclass(frozen=True)
class Answer:
    """All `rows` of a query, of which it gives the first `limit`. `keys` are the columns of its order."""

    names: Sequence[str]
    rows: Sequence[Sequence[Any]]
    keys: Sequence[int] = ()
    limit: int | None = None

    @staticmethod
    def of(connection: Any, query: str) -> "Answer":
        """DuckDB's answer to a query that is ordered, if at all, by the names of its own exact columns.

        The limit is left out, since any of the rows that tie at the limit is right.
        """
        ending = _ENDING.search(query)
        assert ending is not None
        order, clause, limit = ending.groups()
        cursor = connection.execute(query[: ending.start(2)] if clause else query)
        names = [column[0] for column in cursor.description]
        keys = [names.index(key.split()[0]) for key in order.split(",")] if order else []
        return Answer(names, cursor.fetchall(), keys, int(limit) if clause else None)

    def verify(self, result: pd.DataFrame) -> None:
        """Raise an AssertionError that names the first difference."""
        expected = self.rows[: self.limit]
        if (list(result.columns), len(result)) != (list(self.names), len(expected)):
            raise AssertionError(
                f"{len(result)} rows of {list(result.columns)} stand for {len(expected)} of {self.names}"
            )
        unused = collections.defaultdict(list)
        for row in self.rows:
            unused[_exact_part(row)].append(row)
        # Through objects, since a null among floats or text may be NaN.
        rows = result.astype(object).where(result.notna(), None).itertuples(index=False, name=None)
        for place, (ours, theirs) in enumerate(zip(rows, expected, strict=True)):
            alike = unused[_exact_part(ours)]
            match = next((row for row in alike if _has_close_doubles(ours, row)), None)
            if match is None or any(_plain(ours[key]) != _plain(theirs[key]) for key in self.keys):
                raise AssertionError(f"row {place} is {ours}, not {theirs}")
            alike.remove(match)
