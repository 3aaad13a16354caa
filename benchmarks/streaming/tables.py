"""A group-by on a Parquet file."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks._files import new_path
from benchmarks.streaming import Job
from tpuapps import db


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    return pd.DataFrame({"k": random.integers(0, 1024, rows), "v": random.random(rows)})


def group_by(rows: Any, out: Any) -> Any:
    return db.lazy(rows).groupby("k").agg(total=("v", "sum")).collect().total


def saved(frame: pd.DataFrame) -> Path:
    frame.to_parquet(path := new_path(".parquet"))
    return path


JOBS = [Job("group-by sum, 42M rows of Parquet", group_by, lambda n: (table(n),), saved, 10 << 22)]
