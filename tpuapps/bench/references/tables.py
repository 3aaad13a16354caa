"""The steps of merges and group-bys, by pandas. A code of -1 stands for a missing key."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.bench.references.known import Known, noise, widened


def _sums(values: np.ndarray | None, problem: Any) -> np.ndarray:
    """The sum for each code, or with no values, the count."""
    terms = pd.Series(np.ones(len(problem.codes), int) if values is None else widened(values))
    return terms.groupby(problem.codes).sum().reindex(range(problem.count), fill_value=0).to_numpy()


def _join(problem: Any) -> list[np.ndarray]:
    left, right = (pd.DataFrame({"key": keys}).reset_index() for keys in (problem.left, problem.right))
    pairs = left.merge(right[right["key"] >= 0], "left", on="key").fillna(-1).astype(int)
    return [pairs["index_x"].to_numpy(), pairs["index_y"].to_numpy()]


def _running_totals(problem: Any) -> np.ndarray:
    return pd.Series(problem.terms).groupby(problem.codes).cumsum().where(problem.codes >= 0, 0).to_numpy()


def _sort(problem: Any) -> list[np.ndarray]:
    columns = [
        bits.view(f"{kind}{bits.itemsize}") for bits, kind in zip(problem.bits, problem.kinds, strict=True)
    ]
    ordered = pd.DataFrame(dict(enumerate(columns))).sort_values(list(range(len(columns))), kind="stable")
    return [ordered.index.to_numpy(), ~ordered.duplicated().to_numpy()]


def _close_keys(problem: Any) -> Any:
    """Integers that differ only in their high bits, and floats that differ only in their low ones."""
    return problem.of([np.arange(40) % 3 << 40, 1 + 1e-15 * (np.arange(40) * 5 % 7)])


REFERENCES = {
    "db.aggregate": Known(
        lambda problem: [_sums(None, problem), _sums(problem.values, problem)],
        lambda problem: replace(problem, values=noise("i8", len(problem.codes))),
        lambda problem: replace(problem, values=noise("f8", len(problem.codes))),
    ),
    "db.join": Known(_join),
    "db.running_totals": Known(
        _running_totals, lambda problem: replace(problem, terms=noise("i8", len(problem.codes)))
    ),
    "db.sort": Known(_sort, _close_keys),
}
