"""Tables whose columns are gathered only when something reads them.

Filters, joins and sorts only note which rows they chose, so a column that is read after three such steps
is copied once, and one that is never read is never copied.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db import keys
from tpuapps.db.query.expressions import Ref
from tpuapps.db.query.threads import share_rows

Values = Any  # a NumPy array, an ExtensionArray or an Index
MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_UNCACHED_BYTES = 1 << 24
_ROWS_PER_THREAD = 1 << 15


def unwrapped(values: pd.Series | Values) -> Values:
    """The array behind a Series or Index: NumPy's, except for the dtypes that pandas adds and for times."""
    if not isinstance(values, pd.Series | pd.Index):
        return values
    is_plain = isinstance(values.dtype, np.dtype) and values.dtype.kind not in "mM"
    return values.to_numpy() if is_plain else values.array


def column_values(frame: pd.DataFrame, position: int) -> Values:
    """As `unwrapped` gives them. Going through a Series would take a hundred times as long."""
    return frame._get_column_array(position)


def as_series(values: Values) -> pd.Series:
    """Naming the dtype keeps pandas from reading objects as text or times."""
    return pd.Series(unwrapped(values), dtype=values.dtype, copy=False)


def with_nulls(values: np.ndarray, nulls: np.ndarray) -> Values:
    """Numbers with some of them null, as SQL has them: NaN among floats, a mask on the others."""
    if not nulls.any():
        return values
    if values.dtype.kind in "fO":
        null: Any = np.nan if values.dtype.kind == "f" else None
        return np.where(nulls, null, values)
    return (pd.arrays.BooleanArray if values.dtype == bool else pd.arrays.IntegerArray)(values, nulls)


def _gathered(values: Values, rows: np.ndarray) -> Values:
    """Scattered reads from a long array wait for memory, so several cores do them faster."""
    is_long = isinstance(values, np.ndarray) and values.nbytes >= _UNCACHED_BYTES and values.dtype != object
    if not is_long or len(rows) < 2 * _ROWS_PER_THREAD:
        return values.take(rows)
    taken = np.empty(len(rows), values.dtype)
    # Only this mode and "clip" write straight to `out`.
    share_rows(
        lambda part: values.take(rows[part], out=taken[part], mode="wrap"), len(rows), _ROWS_PER_THREAD
    )
    return taken


class Column:
    """Some values, a function that loads them, or chosen rows of another column."""

    def __init__(self, source: Values | Callable[[], Values] | Column, size: int, rows: Any = None) -> None:
        self.size = size
        self.is_own = False
        self._source = source
        self._rows = rows
        self._values = None if isinstance(source, Column) or callable(source) else source

    @classmethod
    def of(cls, values: Values) -> Column:
        return cls(values, len(values))

    @classmethod
    def own(cls, values: Values) -> Column:
        """Values that the query has computed, and that a result may therefore keep without a copy."""
        column = cls.of(values)
        column.is_own = True
        return column

    def take(self, rows: np.ndarray) -> Column:
        return Column(self, len(rows), rows)

    def take_or_null(self, rows: np.ndarray, *, pandas: bool) -> Column:
        """Like `take`, but the row `size` is a null. pandas then makes floats of integers; SQL does not."""

        def padded() -> Values:
            values = unwrapped(self.values)
            positions = np.append(np.arange(self.size), -1)
            if not pandas and keys.is_integer_array(values):
                return with_nulls(np.append(values, values.dtype.type(0)), positions < 0)
            return pd.api.extensions.take(values, positions, allow_fill=True)

        return Column(padded, self.size + 1).take(rows)

    def take_where(self, found: np.ndarray, *, pandas: bool) -> Column:
        """A column with these values where `found` is true, and nulls elsewhere."""
        if found.all():
            return self
        return self.take_or_null(np.where(found, np.cumsum(found) - 1, self.size), pandas=pandas)

    @property
    def dtype(self) -> Any:
        return self._source.dtype if isinstance(self._source, Column) else self.values.dtype

    def _rows_of(self, is_far_enough: Callable[[Column], bool]) -> tuple[Column, np.ndarray | None]:
        column, rows = self, None
        while isinstance(column._source, Column) and not is_far_enough(column):
            rows = column._rows if rows is None else column._rows.take(rows)
            column = column._source
        return column, rows

    @property
    def values(self) -> Values:
        """The values. They may be those of the caller's frame, so never write to them."""
        if self._values is None:
            column, rows = self._rows_of(lambda column: column._values is not None)
            self._values = column._source() if rows is None else _gathered(column.values, rows)  # type: ignore[operator]
        return self._values

    def copy(self) -> Values:
        """The values in memory of their own."""
        column, rows = self._rows_of(lambda column: column._values is not None)
        return column.values.copy() if rows is None else column.values.take(rows)

    def dictionary(self) -> tuple[Values, np.ndarray | None]:
        """The fewest values that this column was taken from, and its rows among them (None: all)."""
        smallest = column = self
        while isinstance(column._source, Column):
            column = column._source
            smallest = column if column.size < smallest.size else smallest
        _, rows = self._rows_of(lambda column: column is smallest)
        return unwrapped(smallest.values), rows

    def encode(self, *, sort: bool = True, dropna: bool = False) -> keys.Groups:
        """Codes for the values. A column that came from a small table is encoded there."""
        values, rows = self.dictionary()
        groups = keys.encode([values], sort=sort, dropna=dropna)
        return groups if rows is None else keys.Groups(groups.codes.take(rows), groups.count, groups.labels)


def decoded(groups: keys.Groups, codes: np.ndarray, *, are_own: bool = False) -> Column:
    """The keys behind some codes of one column. Codes that `are_own` may be kept as the keys themselves."""
    if are_own and groups.count <= len(codes):
        labels = unwrapped(groups.labels(np.arange(groups.count))[0])
        column = Column.of(labels).take(codes)
        if labels.dtype == codes.dtype and np.array_equal(labels, np.arange(groups.count)):
            column._values, column.is_own = codes, True
        return column
    if groups.count > len(codes):
        return Column(lambda: unwrapped(groups.labels(codes)[0]), len(codes))
    return Column(lambda: unwrapped(groups.labels(np.arange(groups.count))[0]), groups.count).take(codes)


@dataclass(frozen=True, eq=False)
class Table:
    columns: Mapping[Ref, Column]
    size: int

    def take(self, rows: np.ndarray) -> Table:
        return Table({ref: column.take(rows) for ref, column in self.columns.items()}, len(rows))

    def take_or_null(self, rows: np.ndarray, *, pandas: bool) -> Table:
        """Like `take`, but the row -1 is all nulls."""
        missing = rows < 0
        if not missing.any():
            return self.take(rows)
        rows = np.where(missing, self.size, rows)
        columns = {ref: column.take_or_null(rows, pandas=pandas) for ref, column in self.columns.items()}
        return Table(columns, len(rows))

    def beside(self, columns: Mapping[Ref, Column]) -> Table:
        return Table({**self.columns, **columns}, self.size)


def concatenated(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) and part.dtype == parts[0].dtype for part in parts):
        return np.concatenate(parts)
    if all(isinstance(part, np.ndarray) and part.dtype.kind in "iuf" for part in parts):
        return np.concatenate(parts)  # pandas 2 would ignore the dtypes of empty parts
    if all(isinstance(part, pd.Index) for part in parts):
        return parts[0].append(list(parts[1:]))
    if all(isinstance(part, pd.Categorical) and not part.ordered for part in parts):
        return pd.api.types.union_categoricals(parts)
    return unwrapped(pd.concat([as_series(part) for part in parts], ignore_index=True))
