"""Generators of the tables of H2O's db-benchmark, for its group-by questions and its joins.

They follow the distributions of its `groupby-datagen.R` and `join-datagen.R`, unsorted and without nulls.
The random numbers are not R's, so answers are compared between programs and not with published ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc


def groupby_table(rows: int, k: int = 100, seed: int = 0, *, text: Any = "str") -> pd.DataFrame:
    """`id1`, `id2`, `id4` and `id5` have `k` values; `id3` and `id6` have `rows / k`.

    `id1` to `id3` have the dtype `text`: "str" for the installed default, "category", object and so on.

    >>> list(groupby_table(1000))
    ['id1', 'id2', 'id3', 'id4', 'id5', 'id6', 'v1', 'v2', 'v3']
    """
    random, many = np.random.default_rng(seed), max(rows // k, 1)

    def draw(most: int) -> np.ndarray:
        return random.integers(1, most + 1, rows)

    names = {"id1": (k, 3), "id2": (k, 3), "id3": (many, 10)}
    columns = {name: _text(draw(most), text, digits) for name, (most, digits) in names.items()}
    columns |= {"id4": draw(k), "id5": draw(k), "id6": draw(many), "v1": draw(5), "v2": draw(15)}
    return pd.DataFrame({**columns, "v3": _measure(random, rows)})


def join_tables(rows: int, seed: int = 0, *, text: Any = "str") -> dict[str, pd.DataFrame]:
    """`x`, and the tables joined to it: `small` on `id1`, `medium` on `id2` or `id5`, `big` on `id3`.

    `id4` to `id6` are `id1` to `id3` as text. A tenth of each side's keys have no partner.
    The benchmark starts at ten million rows; below that, no table has fewer than ten.

    >>> {name: table.shape for name, table in join_tables(20_000).items()}
    {'x': (20000, 7), 'small': (10, 3), 'medium': (20, 5), 'big': (20000, 7)}
    """
    if rows < 10:
        raise ValueError(f"h2o.join_tables: rows must be at least 10, not {rows}.")
    random = np.random.default_rng(seed)
    sizes = [max(rows // 10**6, 10), max(rows // 10**3, 10), rows]
    pools = [random.permutation(size + size // 10) + 1 for size in sizes]
    left = [pool[:size] for pool, size in zip(pools, sizes, strict=True)]
    right = [pool[-size:] for pool, size in zip(pools, sizes, strict=True)]

    def table(keys: list[np.ndarray], length: int, measure: str) -> pd.DataFrame:
        ids = [random.permutation(np.append(key, random.choice(key, length - len(key)))) for key in keys]
        columns = {f"id{number}": values for number, values in enumerate(ids, 1)}
        columns |= {f"id{number}": _text(values, text) for number, values in enumerate(ids, 4)}
        return pd.DataFrame({**columns, measure: _measure(random, length)})

    others = {
        name: table(right[: i + 1], sizes[i], "v2") for i, name in enumerate(("small", "medium", "big"))
    }
    return {"x": table(left, rows, "v1"), **others}


def _measure(random: np.random.Generator, rows: int) -> np.ndarray:
    return np.round(random.uniform(0, 100, rows), 6)


def _text(numbers: np.ndarray, dtype: Any, digits: int = 1) -> Any:
    padded = pc.utf8_lpad(pa.array(np.arange(numbers.max(initial=0) + 1)).cast(pa.string()), digits, "0")
    names = pc.binary_join_element_wise("id", padded, "").to_pandas()
    if dtype == "category":
        return pd.Series(pd.Categorical.from_codes(numbers, names).remove_unused_categories())
    return (names if dtype == "str" else names.astype(dtype)).take(numbers).reset_index(drop=True)
