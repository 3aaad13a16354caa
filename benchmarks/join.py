"""A many-to-many join followed by a sum, against engines that build the row pairs."""

import dataclasses
import functools
from collections.abc import Iterator

import pandas as pd

from benchmarks._shared import tpu_estimate
from tpuapps import db
from tpuapps.bench.harness import Case, Figure
from tpuapps.bench.jobs.tables import QUERY, join, join_tables


def chain(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    pairs = db.lazy(a).merge(db.lazy(b), on="k").assign(x=lambda t: t.v * t.w)
    return pairs.groupby(["g", "h"], as_index=False).agg(total=("x", "sum")).collect()


def cases() -> Iterator[Case | Figure]:
    frames, goals = join_tables(200_000, 256), {"DuckDB": 100, "Polars": None, "pandas": None}
    case = join(frames).against(goals)
    yield dataclasses.replace(case, name=f"{case.name}, db.sql")
    yield dataclasses.replace(case, name=f"{case.name}, db.lazy", run=functools.partial(chain, **frames))
    yield join(join_tables(200_000, 256, floats=True)).against(goals, name=f"{case.name}, float64")
    yield join(join_tables(1_000_000, 1024)).against({"DuckDB": 1000})
    yield join(join_tables(10_000_000, 1024)).against({})
    yield tpu_estimate("join + sum, 200k rows, 256² groups", db.sql, QUERY, frames)
