"""Lazy chains against the same chains in pandas: values, dtypes, index, names and order."""

import pickle

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.helpers import IS_PANDAS_3, STRATEGIES, assert_like_pandas, assert_same_frame
from tpuapps import db
from tpuapps.storage import files

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def frames():
    random = np.random.default_rng(2)
    a = pd.DataFrame(
        {
            "k": random.integers(0, 7, 40),
            "g": pd.Series(random.choice(["x", "y", "z", None], 40).tolist()),
            "v": np.where(random.random(40) < 0.2, np.nan, random.integers(-20, 20, 40) / 4),
            "small": random.integers(-100, 100, 40).astype(np.int8),
            "n": pd.array(np.where(random.random(40) < 0.2, None, random.integers(0, 9, 40)), "Int32"),
            "when": pd.Timestamp("2021-01-01") + pd.to_timedelta(random.integers(0, 900, 40), "D"),
        }
    ).set_axis(pd.Index(random.permutation(40) * 2, name="row"))
    b = pd.DataFrame(
        {
            "k": random.integers(2, 9, 24),
            "h": random.integers(0, 3, 24),
            "w": random.integers(-5, 9, 24),
            "v": random.random(24).astype(np.float32),
            "flag": random.random(24) < 0.5,
            "kind": pd.Categorical(random.choice(["q", "p"], 24), categories=["r", "q", "p"]),
        }
    )
    return a, b


def joined(a, b, how="inner"):
    return a.merge(b, on="k", how=how)


FUSED = {
    "product": lambda a, b: (
        joined(a, b)
        .assign(x=lambda t: t.v_x * t.w)
        .groupby(["g", "h"])
        .agg(s=("x", "sum"), n=("x", "count"), m=("x", "mean"))
    ),
    "keys from both sides in turn": lambda a, b: joined(a, b).groupby(["h", "g", "flag"]).w.sum(),
    "every function": lambda a, b: (
        joined(a, b)
        .groupby("g", dropna=False)[["small", "n", "v_y"]]
        .agg(["sum", "mean", "count", "size", "min", "max"])
    ),
    "narrow integers wrap": lambda a, b: (
        joined(a, b.assign(w=lambda t: t.w.astype("int8")))
        .assign(x=lambda t: t.small * t.w)
        .groupby("h")
        .x.sum()
    ),
    "booleans and times": lambda a, b: (
        joined(a, b).groupby("k").agg({"flag": "sum", "when": "max", "g": "count"})
    ),
    "first appearance": lambda a, b: joined(a, b).groupby(["h", "g"], sort=False, as_index=False).size(),
    "unobserved": lambda a, b: (
        joined(a, b).groupby(["kind", "g"], observed=False).agg(s=("w", "sum"), m=("n", "mean"))
    ),
    "observed": lambda a, b: joined(a, b).groupby("kind", observed=True).size(),
    "filters": lambda a, b: joined(a, b).query("small > 0 and w != 2 and n < w").groupby("h").v_x.mean(),
    "nothing matches": lambda a, b: (
        joined(a, b.query("k > 100")).groupby(["g", "h"]).agg({"w": "sum", "v_x": "mean"})
    ),
    "left": lambda a, b: (
        joined(a, b, "left").groupby(["g", "h"], dropna=False).agg({"w": ["sum", "max"], "small": "size"})
    ),
    "outer": lambda a, b: joined(a, b, "outer").groupby("h", dropna=False)[["small", "w"]].sum(),
    "outer by its key": lambda a, b: joined(a, b, "outer").groupby("k").w.count(),
    "null keys match": lambda a, b: a.merge(a, on="g").groupby("k_x").small_y.sum(),
    "chain": lambda a, b: joined(a, b).merge(b, on="h").groupby(["g", "k_y"]).w_y.sum().reset_index(),
    "after a group-by": lambda a, b: a.merge(b.groupby("k", as_index=False).w.sum()).groupby("k").w.mean(),
    "keys of two dtypes": lambda a, b: joined(a, b.assign(k=lambda t: t.k * 1.0)).groupby("k").w.sum(),
    "cross": lambda a, b: a.merge(b, how="cross").groupby("g").w.sum(),
}


@pytest.mark.parametrize("name", FUSED)
def test_join_and_aggregate_on_every_strategy(frames, name):
    with ta.config(backend="numpy"):
        assert_like_pandas(FUSED[name], *frames, strategies=[*STRATEGIES, "host"])
        with ta.config(plan_for="tpu-v5e"):
            assert_like_pandas(FUSED[name], *frames)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["product", "first appearance", "filters"])
def test_join_and_aggregate_as_tensor_programs(frames, framework, target, name):
    assert_like_pandas(FUSED[name], *frames)


limit = 3
CHAINS = {
    "columns": lambda a, b: a[["v", "k"]].rename(columns={"v": "value"}).drop(columns="k"),
    "one column": lambda a, b: (a["v"] * 2).dropna().sort_values(kind="stable").head(4),
    "arithmetic": lambda a, b: a.assign(
        p=lambda t: t.small * 3 - t.k,
        q=lambda t: 1 / t.p + abs(t.v) ** 2,
        r=lambda t: t.k // 2 % 3,
        k=lambda t: -t.k,
    ),
    "division by zero": lambda a, b: a.assign(x=lambda t: 5 // t.k).query("k > 0"),
    "nullable": lambda a, b: a.assign(x=lambda t: t.n * t.k, y=lambda t: t.n.fillna(0) > 2).loc[
        lambda t: t.n > 1
    ],
    "constants": lambda a, b: a.assign(one=1, word="x", nothing=None, day=pd.Timestamp("2020-01-01")),
    "methods": lambda a, b: a.assign(
        p=lambda t: t.v.round().clip(-1, 2),
        q=lambda t: t.k.where(t.v > 0),
        r=lambda t: t.k.map({1: "one"}).isna(),
    ).head(30),
    "numpy": lambda a, b: a.assign(p=lambda t: np.log1p(t.k), q=lambda t: np.where(t.v > 0, t.k, -1)),
    "text and dates": lambda a, b: a.assign(
        u=lambda t: t.g.str.upper(), y=lambda t: t.when.dt.year, z=lambda t: t.g.str.len()
    ).dropna(),
    "whole columns": lambda a, b: a.assign(z=lambda t: t.v - t.v.mean(), c=lambda t: pd.cut(t.k, 2)).query(
        "k > k.mean()"
    ),
    "arrays": lambda a, b: a.assign(x=np.arange(40)).loc[np.arange(40) % 2 == 0],
    "loc": lambda a, b: a.loc[lambda t: t.k.between(1, 4) & ~t.g.isin(["x"]) | (t.v > 2), ["k", "g"]],
    "mask": lambda a, b: a[a["k"] > 2],
    "query": lambda a, b: a.rename(columns={"v": "the v"}).query(
        "1 < k <= @limit | `the v` > 3 & g in ['x', 'y'] and row > 4"
    ),
    "query text": lambda a, b: a.query("g == 'x' or when >= '2022-06-01' or not k != [1, 2]"),
    "dropna": lambda a, b: a.dropna(subset=["g", "v"], how="all").dropna(thresh=5, ignore_index=True),
    "duplicates": lambda a, b: a.drop_duplicates(["k", "g"], keep="last").drop_duplicates("n", keep=False),
    "sort": lambda a, b: a.sort_values(
        ["g", "v", "row"], ascending=[False, True, False], na_position="first"
    ).tail(30),
    "sort categories": lambda a, b: b.sort_values(["kind", "v"], ignore_index=True).head(-2).reset_index(),
    "index": lambda a, b: a.query("k > 2").reset_index().reset_index(drop=True),
    "group one table": lambda a, b: a.groupby("g").agg(
        lo=("v", "min"), sd=("v", "std"), at=("when", "first")
    ),
    "group options": lambda a, b: a.groupby(["k", "g"], as_index=False)[["v"]].sum(min_count=1),
    "group by a function": lambda a, b: (
        a.groupby("k").v.agg(["idxmax", lambda values: values.max() - 1]).reset_index()
    ),
    "group numbers only": lambda a, b: a.groupby("g").mean(numeric_only=True).sort_values("v"),
    "levels": lambda a, b: a.groupby(["k", "g"]).agg({"v": ["sum", "max"]}).reset_index().head(),
}
ORDERED_JOINS = {
    **{how: lambda a, b, how=how: joined(a, b, how) for how in ("inner", "left", "right", "outer")},
    "filter keeps the join's index": lambda a, b: joined(a, b).query("w > 2 and small < 50"),
    "filter keeps the join's dtypes": lambda a, b: joined(a, b, "left").query("k > 1").reset_index(drop=True),
    "computed below an outer join": lambda a, b: joined(a, b.assign(x=lambda t: t.w > 0, one=1), "left"),
    "other names": lambda a, b: a.merge(
        b, left_on=["k", "n"], right_on=["w", "k"], suffixes=("", "_b"), how="left"
    ),
    "index and indicator": lambda a, b: a.merge(
        b, left_on="k", right_index=True, indicator=True, validate="m:1"
    ),
    "head": lambda a, b: joined(a, b).head(7),
    "order matters": lambda a, b: (
        joined(a, b).groupby("h").agg(f=("small", "first"), l=("g", "last"), m=("w", "median"))
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains(frames, name):
    assert_like_pandas(CHAINS[name], *frames)


@pytest.mark.parametrize("name", ["arithmetic", "duplicates", "sort"])
def test_chains_as_tensor_programs(frames, framework, name):
    assert_like_pandas(CHAINS[name], *frames)


@pytest.mark.skipif(not IS_PANDAS_3, reason="pandas 2.2 does not keep its own order in inner joins")
@pytest.mark.parametrize("name", ORDERED_JOINS)
def test_joins_keep_pandas_order(frames, name):
    with ta.config(backend="numpy"):
        assert_like_pandas(ORDERED_JOINS[name], *frames, strategies=STRATEGIES)


def test_a_function_that_needs_values_runs_in_pandas_and_says_so(frames):
    query = db.lazy(frames[0]).assign(z=lambda t: t.v.cumsum())
    with ta.profile() as profile:
        query.collect()
    assert [(step.strategy, "row by row" in step.reason) for step in profile.steps] == [("host", True)]
    with ta.config(strict=True), pytest.raises(ta.UnsupportedError, match="row by row"):
        query.collect()


def test_functions_are_recorded_when_they_are_given(frames):
    query, allowed = db.lazy(frames[0]), [1, 2]
    for number in range(2):
        query = query.assign(**{f"x{number}": lambda t: t.k + number})  # noqa: B023
    query = query.loc[lambda t: t.k.isin(allowed)]
    allowed.clear()
    result = query.collect()
    assert set(result.k) == {1, 2} and (result.x1 - result.x0 == 1).all()


def test_results_share_no_memory_with_inputs_or_between_columns(frames):
    a = frames[0].copy()
    result = db.lazy(a).assign(again=lambda t: t.k).collect()
    assert not np.shares_memory(result.k.to_numpy(), a.k.to_numpy())
    assert not np.shares_memory(result.k.to_numpy(), result.again.to_numpy())
    result.iloc[0, 0] = -1
    pd.testing.assert_frame_equal(a, frames[0])


@pytest.mark.parametrize(
    ("chain", "error", "words"),
    [
        (lambda a, b: a.merge(b, on="h"), KeyError, "merge: there is no column 'h'"),
        (lambda a, b: a.groupby("nope"), KeyError, "no column 'nope'"),
        (lambda a, b: a.assign(x=lambda t: t.nope + 1), KeyError, "no column 'nope'"),
        (lambda a, b: a.query("nope > 1"), KeyError, "no column 'nope'"),
        (lambda a, b: a.query("k > @nope"), KeyError, "@nope is not defined"),
        (lambda a, b: a.query("k >"), ValueError, "cannot read"),
        (lambda a, b: a.query("k.to_csv('file')"), ValueError, "not supported"),
        (
            lambda a, b: a.merge(b, left_on="g", right_on="k").groupby("h").size(),
            ValueError,
            "trying to merge on",
        ),
        (lambda a, b: a.merge(b, on="k", how="sideways"), ValueError, "sideways"),
        (lambda a, b: a.merge(b, on="k", suffixes=(None, None)), ValueError, "overlap"),
        (lambda a, b: a.groupby("k").agg(x=("v", "average")), ValueError, "'average' is not one of"),
        (lambda a, b: a.groupby("k").v.agg("cumsum"), ValueError, "'cumsum' does not aggregate"),
        (lambda a, b: a.loc[lambda t: t.k + 1], TypeError, "booleans"),
        (lambda a, b: a.merge([1]), TypeError, "expected a DataFrame"),
    ],
)
def test_errors_name_the_cause(frames, chain, error, words):
    with pytest.raises(error, match=words):
        chain(*map(db.lazy, frames)).collect()


def test_unknown_strategy(frames):
    with pytest.raises(ValueError, match="no strategy 'fast'"):
        db.lazy(frames[0]).collect(strategy="fast")


def test_a_filter_does_not_meet_text_that_an_earlier_step_dropped():
    a = pd.DataFrame({"k": [1, 2, 3], "size": pd.Series([1, "unknown", 3], dtype=object)})
    b = pd.DataFrame({"k": [1, 3, 3], "w": [4, 5, 6]})
    assert_like_pandas(lambda a: a.loc[lambda t: t["size"] != "unknown"].loc[lambda t: t["size"] > 1], a)
    assert_like_pandas(lambda a, b: a.merge(b).loc[lambda t: t["size"] > 1].groupby("k").w.sum(), a, b)


def test_work_on_the_host_is_listed_and_nullable_integers_need_none(backend):
    frame = pd.DataFrame({"n": pd.array([1, None, 3], "Int32"), "m": [4, 5, 6], "s": ["a", "b", "c"]})

    def host_reasons(call):
        with ta.config(plan_for="tpu-v5e"), ta.profile() as profile:
            call()
        return [step.reason for step in profile.steps if step.strategy == "host"]

    def numbers(t):
        return t.assign(x=lambda t: -t.n * t.m + 2, y=lambda t: t.n > 1, z=lambda t: t.n - t.n)

    assert host_reasons(lambda: assert_like_pandas(numbers, frame)) == []
    (reason,) = host_reasons(db.lazy(frame).assign(x=lambda t: np.hypot(t.m, 2)).collect)
    assert "hypot in pandas" in reason
    texts = db.lazy(pd.DataFrame({"s": np.arange(100_000).astype(str)}))
    assert host_reasons(texts.s.str.upper().collect) == ["str.upper in pandas on 100,000 texts"]


def test_a_text_file_in_parts_keeps_its_flags_and_its_index(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    row = np.arange(3000)
    flags = pd.Series(row % 2 == 0, dtype=object).where(row % 7 > 0)
    frame = pd.DataFrame({"id": row * 3, "flag": flags, "word": np.where(row % 5, "a", None), "v": row})
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    expected = pd.read_csv(path, index_col="id")
    with ta.config(backend="numpy", memory_limit="40kB"), ta.profile() as profile:
        table = db.lazy(path, index_col="id")
        assert_same_frame(table.query("v % 3 == 1").collect(), expected.query("v % 3 == 1"))
        assert_same_frame(table.persist().collect(), expected)
        parts = table._table.parts(["2"], (), 10_000)
    assert sum(step.operation == "db.scan" for step in profile.steps) > 2
    for _ in range(2):  # as a cluster may send them
        sent = pickle.loads(pickle.dumps(parts[::-1]))[::-1]
        assert [v for part in sent for one in part.read() for v in one["2"].to_pylist()] == row.tolist()


def test_explain_asks_nothing_about_dtypes_and_runs_nothing(frames):
    query = (
        joined(*map(db.lazy, frames), "left").assign(x=lambda t: t.w.where(t.small > 0)).groupby("g").x.max()
    )
    with ta.profile() as profile:
        operations = [step.operation for step in query.explain().steps]
    assert operations.count("db.join") == 1 and "db.aggregate" in operations
    assert "db.program" not in [step.operation for step in profile.steps]
