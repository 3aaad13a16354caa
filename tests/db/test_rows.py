"""Sorts, choices of rows and windows under `accelerate`, compiled and in batches, and the shortcuts."""

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.helpers import assert_equal, check
from tpuapps import db
from tpuapps.bench import h2o
from tpuapps.db.logical import plan
from tpuapps.db.pandas import costs
from tpuapps.db.pandas.adapter import frames
from tpuapps.db.physical import execution

OPTIONS = {"as_index": False, "sort": False, "dropna": False}


def table(rows):
    random = np.random.default_rng(0)
    frame = h2o.groupby_table(rows, 7).assign(t=np.sort(random.integers(rows, size=rows)))
    return frame.assign(
        id1=frame.id1.where(random.random(rows) < 0.9), v3=frame.v3.round().where(frame.v2 > 1)
    )


GROUPED = {
    "text keys": lambda t: t.groupby(["id1", "id2"], **OPTIONS).agg({"v1": "sum", "v3": "mean"}),
    "many keys": lambda t: t.groupby(["id1", "id3", "id6", "t"], **OPTIONS).agg({"v3": "sum", "v1": "size"}),
    "unique keys": lambda t: t.reset_index().groupby(["id1", "id3", "index"], **OPTIONS).agg({"v1": "sum"}),
    "statistics": lambda t: t.groupby("id3").agg(
        {"v3": ["median", "std", "nunique"], "v1": ["idxmax", "prod"]}
    ),
    "head": lambda t: t.groupby("id1").head(2),
    "tail": lambda t: t.groupby("id4").tail(-3),
    "rank": lambda t: t.groupby("id1").v3.rank(pct=True),
    "diff": lambda t: t.groupby("id6").v3.diff(2),
    "no shift": lambda t: t.groupby("id1").v1.shift(0),
    "numeric_only": lambda t: t.assign(flag=True).groupby("id6")[["id2", "flag", "v1"]].rolling(2).sum(True),
    "cumsum": lambda t: t.groupby("id6").v3.cumsum(),
    "rolling": lambda t: t.groupby("id1").v3.rolling(4, min_periods=2).mean(),
    "many to many": lambda t: t[["id6", "v1"]].merge(t[["id6", "v2"]], "left", "id6"),
    "merge_asof": lambda t: pd.merge_asof(t, t[::3], on="t", by="id2", direction="nearest", tolerance=9),
}
WHOLE = {
    "sort_values": lambda t: t.sort_values(["id1", "v3"], ascending=[False, True], na_position="first"),
    "nlargest": lambda t: t.v3.nlargest(5, keep="all"),
    "drop_duplicates": lambda t: t.drop_duplicates(["id1", "v1"], keep="last"),
    "isin": lambda t: t.id1.isin(["id002", "id005", "none"]),
}


def on_engine(call, frame):
    def ours():
        with db.accelerate(0):
            return call(frame)

    steps = check(ours, lambda: call(frame))
    assert "db.program" in {step.operation for step in steps}
    return steps


@pytest.mark.parametrize("name", GROUPED | WHOLE)
def test_each_call_runs_on_the_engine(name, backend):
    on_engine((GROUPED | WHOLE)[name], table(200))


@pytest.fixture
def longest_table(monkeypatch):
    """The most rows that the device has been given at once."""
    seen, run = [0], execution._run_on_device

    def watched(strategy, node, *more):
        seen.extend(
            x.source.rows for x in plan.nodes_in(node) if isinstance(x, plan.Scan) and strategy != "host"
        )
        return run(strategy, node, *more)

    monkeypatch.setattr(execution, "_run_on_device", watched)
    return lambda: max(seen)


def long_groups(frame):
    return frame.assign(id1=frame.id1.where(frame.v1 == 1, "id001"))


REDUCTIONS = ["median", "var", "nunique", "first", "last", "idxmin", "idxmax", "prod", "count"]
IN_PARTS = {
    **{name: call for name, call in GROUPED.items() if name != "merge_asof"},
    "sort_values": WHOLE["sort_values"],
    "floats of a long group": lambda t: (t.v3 / 40).groupby(long_groups(t).id1).agg(REDUCTIONS),
    "integers of a long group": lambda t: long_groups(t).groupby("id1").v2.agg(REDUCTIONS),
    "quantiles of a long group": lambda t: long_groups(t).groupby("id1").t.quantile([0.1, 0.75]),
    "cumsum of a long group": lambda t: long_groups(t).groupby("id1").v3.cumsum(),
    "cumcount of a long group": lambda t: long_groups(t).groupby("id1").cumcount(ascending=False),
    "many keys of a long group": lambda t: t.groupby([t.t * (t.v1 == 1), t.index * (t.v1 == 1)]).v2.sum(),
    "a long key on the right": lambda t: t[:6].merge(long_groups(t), "outer", "id1"),
}


@pytest.mark.parametrize("name", IN_PARTS)
def test_work_beyond_the_memory_limit_runs_in_parts(name, longest_table):
    with ta.config(backend="numpy", memory_limit="56kB"):
        on_engine(IN_PARTS[name], table(3000))
    assert longest_table() < 1200


@pytest.mark.parametrize("name", ["rank", "rolling", "merge_asof"])
def test_what_cannot_be_divided_goes_to_pandas(name):
    frame = long_groups(table(3000))
    with ta.config(backend="numpy", memory_limit="40kB"), db.accelerate(0), ta.profile() as profile:
        result = GROUPED[name](frame)
    assert_equal(result, GROUPED[name](frame))
    assert any("does not fit in memory_limit" in step.reason for step in profile.steps)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_unobserved_category_leaves_the_dtype_of_the_rows_labels():
    frame = pd.DataFrame({"k": pd.Categorical(["a", "a"], ["a", "b"]), "v": [1, 2]})
    with ta.config(backend="numpy"), db.accelerate(0):
        result = frame.groupby("k", observed=False).v.transform("idxmax")
    assert_equal(result, pd.Series([1, 1], name="v"))


def test_the_first_rows_of_long_groups():
    with ta.config(backend="numpy"):
        on_engine(lambda t: t.groupby("id4").tail(3), table(20_000))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda t: t.sort_values("v1"), "order of ties"),
        (lambda t: t.sort_values("v1", key=abs), "callable"),
        (lambda t: t.v1.astype("int64[pyarrow]").nlargest(2), "no tensor program"),
        (lambda t: t[["v1", "v1"]].duplicated(), "one name"),
        (lambda t: t.id1.astype(object).drop_duplicates(), "NaN and NaT"),
        (lambda t: t.v1.astype("Float64").isin([1]), "no codes"),
    ],
)
def test_strict_refuses_what_only_pandas_can_do(call, reason, framework):
    frame = table(200)
    with db.accelerate(0), ta.config(strict=True), pytest.raises(ta.UnsupportedError, match=reason):
        call(frame)


def test_strict_leaves_pandas_its_own_sorts(framework):
    frame = pd.DataFrame({"v": [2, 1, 2]}, dtype="Float64")
    with db.accelerate(0), ta.config(strict=True), ta.profile() as profile:
        result = frame.query("v in [2]", engine="python")
    assert_equal(result, frame.query("v in [2]", engine="python"))
    assert "host" in {step.strategy for step in profile.steps}


def test_a_group_by_s_own_windows_take_a_strategy():
    frame = table(50)
    with ta.config(backend="numpy"):
        for call in (lambda g: g.rolling(2).v1.std(), lambda g: g.v3.shift(), lambda g: g.head(1)):
            ours = db.groupby(frame[["id4", "v1", "v3"]], "id4", strategy="sort")
            check(lambda: call(ours), lambda: call(frame[["id4", "v1", "v3"]].groupby("id4")))  # noqa: B023


def test_the_results_of_one_group_by_do_not_share_their_index():
    groups = db.groupby(table(50), "id4", strategy="scatter").v1
    groups.sum().index.name = "renamed"
    assert groups.max().index.name == "id4"


@pytest.mark.parametrize("text", ["str", object, "string[python]"])
def test_steps_that_pandas_does_get_codes_and_rows_from_all_cores(text, monkeypatch):
    monkeypatch.setattr(costs, "_WORTH_SAMPLING", 100)
    monkeypatch.setattr(frames, "_FEWEST_COPIED_ON_THREADS", 10)
    frame = table(300).astype({"id2": "category", "v1": "Int8", "id5": "M8[s]"}).assign(flag=True)
    frame = frame if text == "str" else frame.astype({"id1": text})
    calls = [
        lambda t: t.groupby(["id1", "id3"], dropna=False).v3.sem(),
        lambda t: t.groupby("id1", sort=False).v3.cummax(),
        lambda t: t[t.id2 != "id003"].groupby("id2", sort=False, observed=True).v3.sem(),
        lambda t: t.groupby(t.id1.astype("category"), dropna=False, observed=True).v3.sem(),
        lambda t: t.sort_values("v2", ascending=False),
        lambda t: t.merge(t[:20], "left", "id3"),
        lambda t: t[t.v2 > 3].sort_values("v2"),
        lambda t: pd.merge_asof(t, t[::3], on="t", by="id1"),
    ]
    for call in calls:
        with db.accelerate(10**9):
            result = call(frame)
        assert_equal(result, call(frame))


LAZY = {
    "nlargest": lambda t, _: t.nlargest(7, ["v1", "v2"]),
    "nsmallest": lambda t, _: t.v3.nsmallest(195),
    "all ties": lambda t, _: t.nlargest(2, "v1", keep="all"),
    "head": lambda t, _: t.sort_values(["v3", "t"]).groupby("id1")[["v1", "t"]].head(2),
    "isin": lambda t, other: t[t.id1.isin(other.id1) & ~t.id6.isin(other.v2)],
    "isin itself": lambda t, _: t.assign(seen=t.t.isin(t.id6)).groupby("seen").v1.sum(),
    "isin unlike": lambda t, other: t.v3.isin(other.v2),
}


@pytest.mark.parametrize("name", LAZY)
def test_lazy_frames_choose_rows_too(name):
    frame = table(200)
    other = frame[frame.id1.isna() | (frame.id1 < "id003")].head(6)
    assert_equal(LAZY[name](db.lazy(frame), db.lazy(other)).collect(), LAZY[name](frame, other))


def test_lazy_frames_name_what_they_cannot_choose_by():
    with pytest.raises(TypeError, match="nlargest needs numbers or times"):
        db.lazy(table(9)).nlargest(1, "id1").collect()
