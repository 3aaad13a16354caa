"""A join followed by a sum: from few keys with many pairs, through clusters, to many keys with few pairs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.sweeps import Draw, Point
from tpuapps import db
from tpuapps.bench.jobs.tables import QUERY, same_totals


def join_and_sum(rows: int, keys: int, groups: int, clusters: int) -> Callable[..., Any]:
    """The keys of one cluster meet only the groups of that cluster."""
    random = np.random.default_rng(0)

    def table(group: str, value: str) -> pd.DataFrame:
        key, size = random.integers(keys, size=rows), groups // clusters
        member = key % clusters * size + random.integers(size, size=rows)
        return pd.DataFrame({"k": key, group: member, value: random.integers(256, size=rows)})

    return functools.partial(db.sql, QUERY, a=table("g", "v"), b=table("h", "w"))


def points(draw: Draw) -> Iterator[Point]:
    for _ in range(6):
        rows, groups, clusters = draw.size(2e3, 1e5), 8 * draw.size(1, 64), draw.choice([1, 1, 8])
        keys = draw.size(max(rows**2 / 1e6, 100), max(rows, 1e4))
        name = f"join + sum, {rows:,} rows, {keys:,} keys, {groups:,}² groups"
        name += f" in {clusters} clusters" if clusters > 1 else ""
        prepare = functools.partial(join_and_sum, rows, keys, groups, clusters)
        yield Point(name, prepare, ("matmul", "blocked", "gather", "sort", "host"), same_totals)
