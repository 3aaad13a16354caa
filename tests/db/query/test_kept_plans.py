"""A repeated query keeps its plan and reads its frames in place, and still sees every change to them."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import assert_like_duckdb, examples
from tpuapps import db
from tpuapps.db.columns import borrowing
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.physical import execution
from tpuapps.db.physical.query import Query, budget_for

PRODUCT = "SELECT g, h, SUM(v * w) FROM a JOIN b USING (k) GROUP BY g, h"
QUERIES = [
    PRODUCT,
    "SELECT s, COUNT(*), MAX(v) FROM a WHERE s <> 'y' GROUP BY s",
    "SELECT id, v, w FROM a JOIN b ON a.k = b.n WHERE v > 1",
    "SELECT id FROM a WHERE k IN (SELECT n FROM b WHERE w > 1)",
    "SELECT upper(s) || CAST(v AS VARCHAR) FROM a",
]


def tables(rows=300):
    random = np.random.default_rng(0)

    def columns(*names):
        return {name: random.integers(4, size=rows) for name in names}

    a = pd.DataFrame({"id": np.arange(rows), **columns("k", "g", "v"), "s": ["x", "y", "z"] * (rows // 3)})
    return {"a": a, "b": pd.DataFrame({"n": np.arange(rows), **columns("k", "h", "w")})}


@pytest.fixture
def planned(monkeypatch):
    """How many runs have built their programs' terms."""
    runs, result = [], execution._result
    monkeypatch.setattr(execution, "_result", lambda *given: runs.append(1) or result(*given))
    return runs.__len__


def test_other_values_with_the_same_ranges_share_a_plan(planned):
    frames = tables()
    for _ in range(3):
        assert_like_duckdb(PRODUCT, frames)
        frames["a"].loc[[0, 1], "v"] = frames["a"].v[[1, 0]].to_numpy()
        frames["a"] = frames["a"].assign(g=np.roll(frames["a"].g, 1))
    assert planned() == 1


CHANGES = st.tuples(st.sampled_from(["a.k", "a.g", "a.v", "a.s", "b.n", "b.w"]), st.integers(0, 299))


@examples(25)
@given(st.sampled_from(QUERIES), st.lists(st.tuples(CHANGES, st.sampled_from([0, 2, -1, 2**40])), max_size=3))
def test_a_change_in_place_is_seen(query, changes):
    frames = tables()
    assert_like_duckdb(query, frames)
    for (place, row), value in changes:
        table, column = place.split(".")
        frames[table].loc[row, column] = "xyw"[value % 3] if column == "s" else value
        assert_like_duckdb(query, frames)


def test_a_fault_is_seen_by_a_kept_plan():
    query = "SELECT SUM(x * y) FROM t"
    assert db.sql(query, t=pd.DataFrame({"x": [1, 2**62], "y": [4, 1]})).iloc[0, 0] == 2**62 + 4
    with pytest.raises(ValueError, match=r"verflow|does not fit"):
        db.sql(query, t=pd.DataFrame({"x": [1, 2**62], "y": [1, 4]}))


def test_categories_are_part_of_a_table():
    for order in (["a", "b"], ["b", "a"]):
        table = pd.DataFrame({"c": pd.Categorical(["a", "b"], order)})
        assert db.sql("SELECT c FROM t ORDER BY c", t=table).c.tolist() == order


def test_a_kept_plan_holds_no_frame():
    values = np.arange(5000)
    db.sql("SELECT SUM(x) FROM t", t=pd.DataFrame({"x": values}, copy=False))
    alive = weakref.ref(values)
    del values
    gc.collect()
    assert alive() is None


def test_a_kept_plan_holds_no_long_list_of_categories():
    table = pd.DataFrame({"x": 1, "c": pd.Categorical([f"n{n}" for n in range(2000)])})
    assert db.sql("SELECT SUM(x) FROM t", t=table).iloc[0, 0] == 2000
    alive = weakref.ref(table.c.dtype)
    del table
    gc.collect()
    assert alive() is None


def test_a_kept_plan_holds_no_long_texts(planned):
    table = pd.DataFrame({"s": ["a" * 200_000, "b" * 200_000]})
    for _ in range(2):
        assert db.sql("SELECT SUM(length(s)) FROM t", t=table).iloc[0, 0] == 400_000
    assert planned() == 2


def test_fetching_a_borrowed_column_leaves_it_as_other_partitions_know_it(monkeypatch):
    monkeypatch.setattr(borrowing, "BLOCK_ROWS", 16)
    values = np.arange(120)
    word = borrowing.columns({"x": Chunk(BIGINT, (values,))}, 120)["x"].data.term
    (fetched,) = Query("auto", budget_for(0)).fetch([word])
    assert fetched[:120].tolist() == values.tolist()
    assert word.value is values


def test_a_long_dictionary_is_tested_by_every_call():
    table = db.lazy(pd.DataFrame({"s": [f"n{n}" for n in range(2000)]})).persist()
    for _ in range(3):
        with ta.profile() as profile:
            assert db.sql("SELECT COUNT(*) FROM t WHERE s LIKE '%7'", t=table).iloc[0, 0] == 200
        assert "db.text" in [step.operation for step in profile.steps]


def test_a_profile_lists_the_same_steps_again(planned):
    frames, listed = tables(), []
    db.sql(PRODUCT, frames)
    for _ in range(2):
        with ta.profile() as profile:
            db.sql(PRODUCT, frames)
        listed.append([(step.operation, step.strategy, step.reason) for step in profile.steps])
    assert listed[0] == listed[1]
    assert planned() == 2


@pytest.mark.parametrize("rows", [4097, 5120])
@pytest.mark.parametrize("start", [0, 1, 7])
def test_borrowed_columns(backend, monkeypatch, rows, start):
    """They start anywhere in a cache line, and end just after the borrowed rows or with the padded ones."""
    if backend == "tensorflow" or (backend == "jax" and (rows, start) != (4097, 1)):
        pytest.skip("only JAX borrows, and NumPy checks the same terms sooner")
    monkeypatch.setattr(execution, "reads_in_place", lambda budget: True)
    monkeypatch.setattr(borrowing, "BLOCK_ROWS", 1024)
    monkeypatch.setattr("tpuapps.db.physical.query._CACHED_BLOCK_ROWS", 1024)
    random = np.random.default_rng(rows)
    size = rows + start
    columns = {
        "k": random.integers(-5, 200, size),
        "u": random.integers(2**32, size=size, dtype=np.uint32),
        "x": random.integers(99, size=size) / 4,
        "id": random.permutation(size).astype(np.int32),
    }
    frames = {"t": pd.DataFrame({name: one[start:] for name, one in columns.items()}, copy=False)}
    query = (
        "SELECT a.k % 3, SUM(a.u), SUM(b.x) FROM t a JOIN t b ON a.k = b.id WHERE a.k IN (4, 8) GROUP BY 1"
    )
    assert_like_duckdb(query, frames)
    columns["u"][-1], columns["k"][-1] = 7, 8
    assert_like_duckdb(query, frames)
    # Columns that are only compared have no known range, and must not wrap into that of the other side.
    columns["k"][-2] = 2**32 + 8
    frames["d"] = pd.DataFrame({"key": [8, 4, -3, 5], "g": [1, 2, 2, 3]})
    star = "SELECT g, SUM(x) FROM t, d WHERE k = key AND u >= 1000 AND id < 3000000000 GROUP BY g"
    assert_like_duckdb(star, frames)
