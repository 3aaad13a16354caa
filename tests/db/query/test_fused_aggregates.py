"""Group-bys and the join product by the fused kernel."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tpuapps import db
from tpuapps.backends.base import KernelError
from tpuapps.bench.jobs import tables
from tpuapps.ops.segments import windows
from tpuapps.ops.segments.problem import Segments
from tpuapps.ops.segments.sums import FusedSums
from tpuapps.runtime import fused, programs

COUNTS = "SELECT k, COUNT(*) AS n FROM t GROUP BY k ORDER BY k"


def keyed(rows, groups):
    random = np.random.default_rng(0)
    whole = pd.array(random.integers(-(2**40), 2**40, rows), "Int64")
    whole[::5] = None
    return pd.DataFrame({"k": random.integers(groups, size=rows), "i": whole, "x": random.normal(size=rows)})


def compare(query, frames, strategy):
    with ta.profile() as profile:
        found = db.sql(query, frames, strategy=strategy)
    expected = tables.with_duckdb(query, frames)()
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-15, atol=1e-13)
    return [step for step in profile.steps if step.operation == "db.aggregate"]


@pytest.mark.parametrize(
    ("groups", "measures"),
    [
        (9000, "SUM(i), COUNT(i)"),
        pytest.param(9000, "SUM(i), SUM(x), MAX(i)", marks=pytest.mark.exhaustive),
        pytest.param(7, "AVG(x), COUNT(i)", marks=pytest.mark.exhaustive),
    ],
)
def test_a_group_by_over_several_blocks(with_kernels, monkeypatch, groups, measures):
    monkeypatch.setattr("tpuapps.db.physical.query._CACHED_BLOCK_ROWS", 4096)
    table = keyed(9000, groups)
    table.loc[[3, 4, 8000], ["k", "x"]] = [[1, np.inf], [2, np.inf], [2, -np.inf]]
    query = f"SELECT k, {measures} FROM t WHERE k <> 5 GROUP BY k ORDER BY k"
    with ta.config(plan_for="tpu-v5e"):
        assert "fused" in [step.strategy for step in compare(query, {"t": table}, "fused")]


@pytest.mark.parametrize("floats", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_join_and_a_sum(with_kernels, floats):
    steps = compare(f"{tables.QUERY} ORDER BY g, h", tables.join_tables(3000, 11, floats), "fused")
    assert {step.strategy for step in steps} == {"fused"}


def test_the_pandas_call_takes_it(with_kernels):
    table = keyed(500, 20)
    pd.testing.assert_series_equal(
        db.groupby(table, "k", strategy="fused")["i"].sum(), table.groupby("k")["i"].sum()
    )


@pytest.mark.parametrize(
    ("groups", "floats", "calls"),
    [
        (1024, False, 2),
        *(pytest.param(*one, marks=pytest.mark.exhaustive) for one in [(1000, False, 2), (1024, True, 10)]),
    ],
)
def test_a_tpus_plan_of_the_join_has_no_scatter_and_no_gather(lowered, groups, floats, calls):
    plan = lowered.planned("tpu-v5e", db.sql, tables.QUERY, tables.join_tables(1_000_000, groups, floats))
    assert lowered.indexed(plan) == {"sort": 2, "kernel": calls}


@pytest.fixture
def first_contact(with_kernels, monkeypatch):
    """With a smaller sample, which compiles sooner."""
    table = keyed(1 << 16, 20_000)
    sample = np.arange(3000) * 5
    monkeypatch.setattr(FusedSums, "sample", lambda *_: Segments((None,), sample, 15_000))
    monkeypatch.setattr(fused, "cache_folder", lambda: None)
    monkeypatch.setattr(fused, "_outcomes", {})
    monkeypatch.setattr(fused, "_MOST_REHEARSED_SECONDS", 10)
    monkeypatch.setattr(programs, "cache", programs.BoundedCache(16))
    with ta.config(plan_for="tpu-v5e"):
        yield lambda: compare(COUNTS, {"t": table}, "auto")[-1]


def test_a_query_waits_for_the_trial(first_contact):
    assert first_contact().strategy == "fused"
    assert list(fused._outcomes.values()) == [""]


def test_a_wrong_kernel_gives_way(first_contact, monkeypatch):
    monkeypatch.setattr(windows, "ordered", lambda ids, columns, _: [ids[::-1], *columns])
    with pytest.warns(UserWarning, match="other results"):
        assert first_contact().strategy == "scatter"
    assert "not fused: its kernel gave other results" in first_contact().reason


def test_a_query_starts_again_if_its_kernel_does_not_compile(first_contact, monkeypatch):
    monkeypatch.setattr(fused, "_outcome", lambda key: fused._outcomes.get(key, ""))
    monkeypatch.setattr("tpuapps.backends.jax.fused.segments.call", Mock(side_effect=NotImplementedError))
    with pytest.warns(UserWarning, match="did not compile"):
        assert first_contact().strategy == "scatter"
    with pytest.raises(KernelError, match="did not compile"):
        db.sql(COUNTS, {"t": keyed(50, 5)}, strategy="fused")


def test_where_it_cannot_run(backend):
    table = keyed(1 << 16, 20_000)
    with ta.config(plan_for="gpu-h100"), pytest.raises(ta.UnsupportedError, match="adds atomically"):
        db.sql(COUNTS, t=table, strategy="fused")
    if backend != "jax":
        assert "not fused: its kernels need JAX" in str(
            ta.explain(db.sql, COUNTS, t=table, plan_for="tpu-v5e")
        )
        with pytest.raises(ta.UnsupportedError, match="need JAX"):
            db.sql(COUNTS, t=table, strategy="fused")
