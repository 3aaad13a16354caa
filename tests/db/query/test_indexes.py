"""Which key a join looks up, and the indexes that a persisted table keeps."""

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.helpers import STRATEGIES, assert_like_duckdb, assert_same_rows, in_duckdb
from tpuapps import db


def test_statistics_of_codes_say_nothing_of_repeated_texts():
    frame = pd.DataFrame({"s": ["n0", *(f"n{n}" for n in range(9000))], "v": range(9001)})
    tables = {"p": db.lazy(frame).persist(), "l": pd.DataFrame({"s": ["n0", "n1", "n2"]})}
    query = "SELECT v FROM l LEFT JOIN (SELECT DISTINCT ON (s) * FROM p ORDER BY s, v) USING (s) ORDER BY s"
    for strategy in STRATEGIES:
        for text in (query, query.replace(" ORDER BY s, v", "")):
            assert db.sql(text, tables, strategy=strategy).v.tolist() == [0, 2, 3]


def test_a_widened_key_builds_its_index_once(framework):
    keys = np.random.default_rng(0).permutation(5000).astype(np.int32) * 3
    frames = {"p": pd.DataFrame({"k": keys, "v": range(5000)}), "l": pd.DataFrame({"k": np.arange(9000)})}
    tables, fetches = {**frames, "p": db.lazy(frames["p"]).persist()}, []
    for right in ("p", "(SELECT k::BIGINT AS k, v FROM p)", "(FROM p WHERE v > 9)"):
        query = f"SELECT COUNT(*), SUM(v) FROM l LEFT JOIN {right} USING (k)"
        with ta.profile() as profile:
            result = db.sql(query, tables)
        assert_same_rows(result, in_duckdb(query, frames)[1], ordered=True)
        fetches.append(profile.fetches)
    assert fetches == [2, 1, 1]


@pytest.fixture
def many_rows():
    """With the wrong key, these would make billions of pairs."""
    row = np.arange(100_000)
    with ta.config(backend="numpy"):
        yield {"a": pd.DataFrame({"f": row % 2 * 1.0, "k": row // 4, "v": row})}


@pytest.mark.parametrize("weak", ["p.f = q.f", "p.v % 2 = q.v % 2"])
def test_a_key_without_statistics_is_not_looked_up_alone(many_rows, weak):
    assert_like_duckdb(
        f"SELECT COUNT(*), MAX(p.v - q.v) FROM a p JOIN a q ON {weak} AND p.k = q.k", many_rows
    )


def test_not_in_pairs_only_the_rows_with_nulls_with_all(many_rows):
    query = "SELECT COUNT(*) FROM a WHERE (k, nullif(v, 9)) NOT IN (SELECT k * 2, nullif(v, 900) FROM a)"
    # The four rows of the key 0 are found. (2, null) may be, and so may the four rows beside (450, null).
    assert db.sql(query, many_rows).iloc[0, 0] == 100_000 - 4 - 1 - 4


@pytest.mark.parametrize("repeats", [0, 1])
def test_a_long_key_of_text_is_unique_only_if_its_values_are(repeats):
    names = [f"n{number}" for number in range(5000)]
    tables = {
        "a": pd.DataFrame({"k": names[::7] * 9}),
        "b": pd.DataFrame({"k": names + names[:repeats], "w": range(5000 + repeats)}),
    }
    assert_like_duckdb("SELECT count(*), sum(w) FROM a LEFT JOIN b USING (k) WHERE w < 50", tables)
