"""The values behind the codes of a text column. They stay on the host, in Arrow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns import terms
from tpuapps.db.columns.terms import Term


@dataclass(frozen=True, eq=False)
class Dictionary:
    """It may repeat values, and hold some that no row has. A row whose value here is null is not valid."""

    values: pa.Array
    is_distinct: bool = False
    is_sorted: bool = False  # and distinct

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def distinct(self) -> tuple[Dictionary, Term]:
        """A dictionary without repeats, and the new code for each old one."""
        merged, (codes,) = merge([self.values], is_sorted=False)
        return merged, terms.array(codes)

    @cached_property
    def sorted(self) -> tuple[Dictionary, Term]:
        """As `distinct`, in the order of the values' bytes."""
        merged, (codes,) = merge([self.values], is_sorted=True)
        return merged, terms.array(codes)


def merge(parts: Sequence[pa.Array], *, is_sorted: bool) -> tuple[Dictionary, list[np.ndarray]]:
    """One dictionary of the distinct values of several arrays, and the codes of each array in it."""
    try:
        encoded = pc.dictionary_encode(pa.concat_arrays(parts) if len(parts) > 1 else parts[0])
    except pa.ArrowNotImplementedError:
        raise TypeError(
            f"values of the type {parts[0].type} cannot be compared, grouped or sorted."
        ) from None
    values, codes = encoded.dictionary, encoded.indices.fill_null(0).to_numpy()
    if is_sorted and len(values):
        order = pc.sort_indices(values).to_numpy()
        ranks = np.empty(len(order), np.int32)
        ranks[order] = np.arange(len(order))
        values, codes = values.take(order), ranks[codes]
    return Dictionary(values, True, is_sorted), np.split(codes, np.cumsum([len(part) for part in parts[:-1]]))
