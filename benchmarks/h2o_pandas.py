"""H2O db-benchmark's group-bys and joins as plain pandas, with and without `db.accelerate()`.

    python -m benchmarks.h2o_pandas [--rows 10000000] [--text str] [--only q1 j5]

The group-by with a Python callable is left out. "first" is a call on text columns that no call has read yet,
and "again" one on columns whose codes are remembered. Programs are compiled beforehand for both.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tpuapps import db
from tpuapps.bench import h2o
from tpuapps.db.columns import dictionaries

OPTIONS = {"as_index": False, "sort": False, "observed": True, "dropna": False}
IDS = [f"id{number}" for number in range(1, 7)]


def _grouped(by: Any, **functions: Any) -> Callable[[pd.DataFrame], pd.DataFrame]:
    return lambda x: x.groupby(by, **OPTIONS).agg(functions)


def _range(x: pd.DataFrame) -> pd.DataFrame:
    ends = _grouped("id3", v1="max", v2="min")(x)
    return ends.assign(range_v1_v2=ends["v1"] - ends["v2"])[["id3", "range_v1_v2"]]


def _largest_two(x: pd.DataFrame) -> pd.DataFrame:
    ordered = x[~x["v3"].isna()][["id6", "v3"]].sort_values("v3", ascending=False)
    return ordered.groupby("id6", **OPTIONS).head(2).reset_index(drop=True)


GROUP_BYS = {
    "q1 sum v1 by id1": _grouped("id1", v1="sum"),
    "q2 sum v1 by id1:id2": _grouped(["id1", "id2"], v1="sum"),
    "q3 sum v1 mean v3 by id3": _grouped("id3", v1="sum", v3="mean"),
    "q4 mean v1:v3 by id4": _grouped("id4", v1="mean", v2="mean", v3="mean"),
    "q5 sum v1:v3 by id6": _grouped("id6", v1="sum", v2="sum", v3="sum"),
    "q6 median v3 sd v3 by id4 id5": _grouped(["id4", "id5"], v3=["median", "std"]),
    "q7 max v1 - min v2 by id3": _range,
    "q8 largest two v3 by id6": _largest_two,
    "q10 sum v3 count by id1:id6": _grouped(IDS, v3="sum", v1="size"),
}
JOINS = {
    "j1 small inner on int": lambda t: t["x"].merge(t["small"], on="id1"),
    "j2 medium inner on int": lambda t: t["x"].merge(t["medium"], on="id2"),
    "j3 medium outer on int": lambda t: t["x"].merge(t["medium"], how="left", on="id2"),
    "j4 medium inner on text": lambda t: t["x"].merge(t["medium"], on="id5"),
    "j5 big inner on int": lambda t: t["x"].merge(t["big"], on="id3"),
}


def _seconds(question: Callable[[Any], Any], data: Any) -> float:
    start = time.perf_counter()
    question(data)
    return time.perf_counter() - start


def _times(question: Callable[[Any], Any], data: Any, repeats: int) -> list[float]:
    """The least seconds of pandas, of a first call and of a later one."""
    with db.accelerate():
        ours = question(data)
    expected = question(data)
    if not (ours.equals(expected) and ours.dtypes.equals(expected.dtypes)):  # which is far quicker
        inexact = expected.select_dtypes("float").columns
        pd.testing.assert_frame_equal(ours[inexact], expected[inexact], rtol=1e-11, atol=0)
        assert ours.columns.equals(expected.columns)
        assert ours.drop(columns=inexact).equals(expected.drop(columns=inexact))
    del ours, expected
    turns = []
    for _ in range(repeats):
        dictionaries.forget()
        plain = _seconds(question, data)
        with db.accelerate():
            turns.append((plain, _seconds(question, data), _seconds(question, data)))
    return [min(times) for times in zip(*turns, strict=True)]


def report(title: str, questions: Mapping[str, Any], make: Callable[[], Any], options: Any) -> None:
    chosen = {
        name: one for name, one in questions.items() if name.split()[0] in (options.only or name.split())
    }
    if not chosen:
        return
    data, ratios = make(), []
    with db.accelerate(min_rows=0):  # the planner imports no framework for one short call
        pd.Series(np.arange(1 << 21) % 2).value_counts()
    print(f"{title:<32}{'pandas':>9}{'first':>9}{'':>8}{'again':>9}")
    for name, question in chosen.items():
        plain, first, again = _times(question, data, options.repeats)
        ratios.append((plain / first, plain / again))
        print(f"{name:<32}{plain:8.3f}s{first:8.3f}s{plain / first:7.2f}×{again:8.3f}s{plain / again:7.2f}×")
    for name, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        first, again = map(summary, zip(*ratios, strict=True))
        print(f"{name:<50}{first:7.2f}×{again:16.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--text", default="str", help="the dtype of text: str, object or category")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", nargs="*")
    options = parser.parse_args()
    print(f"pandas {pd.__version__}, {options.rows:,} rows, text as {options.text}")
    report("Group-bys", GROUP_BYS, lambda: h2o.groupby_table(options.rows, text=options.text), options)
    report("Joins", JOINS, lambda: h2o.join_tables(options.rows, text=options.text), options)


if __name__ == "__main__":
    main()
