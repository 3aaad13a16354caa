"""Any text gives a result or a clear error, and text that would fill the memory is refused at once."""

import contextlib
import cProfile
import pstats

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import assert_like_duckdb, examples
from tpuapps import db
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.physical import streaming

TABLE = pd.DataFrame(
    {
        "k": [1, 1, 2],
        "v": [0.5, None, 2],
        "s": ["a", None, "1"],
        "d": pd.to_datetime(["2024-02-29", None, None]),
    }
)
CLEAR_ERRORS = ValueError, TypeError, KeyError, ta.UnsupportedError


def expressions(atoms, operators, functions):
    def extend(inner):
        calls = st.builds(
            "{}({})".format, st.sampled_from(functions.split()), st.lists(inner, max_size=3).map(", ".join)
        )
        return calls | st.builds("({} {} {})".format, inner, st.sampled_from(operators.split()), inner)

    return st.recursive(st.sampled_from(atoms.split("|")), extend, max_leaves=4)


SQL = expressions(
    "k|v|s|d|NULL|0|-1|2.5|1e999999999|99999999999999999999|'%'|'year'|*|()|?|INTERVAL 9999999999 YEAR",
    "+ - * / // % ** || = < AND OR LIKE IN IS AS",
    "sum count arg_min quantile_cont round log greatest coalesce if substr replace date_trunc lag cast",
)
ENDINGS = ["", "GROUP BY ALL", "ORDER BY {}", "LIMIT {}", "WHERE {}", "JOIN t u ON {}", "{}"]


@examples(250)
@given(SQL, st.sampled_from(ENDINGS), SQL)
def test_any_sql_gives_a_frame_or_a_clear_error(selected, ending, other):
    with contextlib.suppress(*CLEAR_ERRORS):
        assert isinstance(db.sql(f"SELECT {selected} FROM t {ending.format(other)}", t=TABLE), pd.DataFrame)


@examples(150)
@given(
    expressions(
        "k|v|`v`|index|0|-1|2.5|1e400|99999999999999999999|'a'|'|[1,2]|()|...|@absent|k.isin|v.mean()",
        "+ - * / % ** == < and | in is",
        "abs sqrt k.isin v.between v.fillna (1).round open",
    )
)
def test_any_condition_gives_rows_or_a_clear_error(text):
    with contextlib.suppress(*CLEAR_ERRORS):
        assert set(db.lazy(TABLE).query(text).collect().index) <= set(TABLE.index)


def doubling(first, step):
    return ", ".join([f"{first} AS a0", *(f"{step.format(f'a{n}')} AS a{n + 1}" for n in range(50))])


@pytest.mark.parametrize(
    ("selected", "words"),
    [
        (doubling("10", "{0} * {0}"), "does not fit in BIGINT"),
        ("replace(" * 9 + "'a'" + f", 'a', '{'a' * 100}')" * 9, "the limit is 16,777,216"),
        ("(" * 5000 + "1" + ")" * 5000, "nested too deeply"),
        ("1" + " " * 1_000_000, "the limit is 1,000,000"),
        (f"INTERVAL '{'1 day  ' * 50}!'", "as an INTERVAL"),
        ("arg_min()", "lacks an argument"),
        ("* EXCLUDE (1)", "EXCLUDE needs"),
    ],
    ids=lambda text: text[:20],
)
def test_sql_past_a_limit_is_refused(selected, words):
    with pytest.raises(ValueError, match=words):
        db.sql(f"SELECT {selected} FROM t", t=TABLE)


def test_a_condition_that_is_used_twice_at_each_level_is_worked_out_once():
    query = f"SELECT k FROM (SELECT k, {doubling('k > 1', '{0} AND {0}')} FROM t) WHERE a50"
    assert db.sql(query, t=TABLE).k.tolist() == [2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("s == 'a' * 999999999999", "can only be added"),
        ("'\\" * 40_000, "cannot read"),
        ("(" * 5000 + "k" + ")" * 5000, "cannot read"),
        ("k" + " " * 100_000, "longer than 100,000"),
        ("k > 1 % 0", "divided by zero"),
        ("1 > 0", "a value for each row"),
    ],
    ids=lambda text: text[:20],
)
def test_a_condition_past_a_limit_is_refused(text, words):
    with pytest.raises((ValueError, TypeError), match=words):
        db.lazy(TABLE).query(text).collect()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT 1 FROM t GROUP BY ALL",
        "SELECT 1 + 1 FROM t WHERE k > 9 GROUP BY ALL",
        "SELECT 1, COUNT(*) FROM t WHERE k > 9 GROUP BY ALL",
        "SELECT 'x', k FROM t GROUP BY ALL",
        "SELECT 1 FROM t GROUP BY ALL HAVING COUNT(*) > 1",
        "SELECT 1e60 * 2, 0.0 + 0.1, 1e-50, 0 * 1.5 + 0.06 + 0.01",
        "SELECT 0.0 + 0.06 + 0.01 = 0.07, 0.5 - 0.5 + 0.1 + 0.2 = 0.3",
    ],
)
def test_constants_act_as_in_duckdb(query):
    assert_like_duckdb(query, {"t": TABLE})


@pytest.mark.parametrize(
    ("first", "term", "last"),
    [("k < 0", " OR k + 1 = {0}", ""), ("CASE", " WHEN k + 1 = {0} THEN -{0}", " END")],
    ids=["or", "case"],
)
def test_a_long_expression_takes_work_in_proportion(first, term, last):
    def calls(count):
        query = f"SELECT {first}{''.join(map(term.format, range(count)))}{last} FROM t"
        with cProfile.Profile() as profile:
            result = db.sql(query, t=TABLE)
        assert result.iloc[:, 0].tolist() in ([True] * 3, [-2, -2, -3])
        return pstats.Stats(profile).total_calls

    with ta.config(backend="numpy"):
        calls(4)
        assert calls(600) < 4.5 * calls(150)


def test_too_many_tables_are_refused():
    with pytest.raises(ValueError, match="more than 1000 tables"):
        db.sql(f"SELECT {', '.join(['(SELECT MAX(k) FROM t)'] * 1001)}", t=TABLE)


@pytest.mark.parametrize(
    "keys", [np.arange(6000) // 2, np.arange(6000) ** 5 % 2**62 - 2**61, np.arange(6000) % 2]
)
def test_integer_keys_are_dealt_out_by_their_ranges(keys):
    a = pd.DataFrame({"k": pd.array(keys, "Int64"), "v": np.arange(6000)})
    a.loc[::50, "k"] = None
    b = pd.DataFrame({"k": pd.array(np.r_[keys[:2], np.arange(-3000, 3000)], "Int64"), "w": np.arange(6002)})
    with ta.config(memory_limit="128kB"):
        assert_like_duckdb("SELECT v, w FROM a LEFT JOIN b ON a.k IS NOT DISTINCT FROM b.k", {"a": a, "b": b})
        assert_like_duckdb("SELECT k, median(v) FROM a GROUP BY k", {"a": a})


def test_keys_with_a_period_are_dealt_out_evenly():
    ids, days = np.divmod(np.arange(31_000), 31)
    keys = [Chunk(BIGINT, (days * 1000 + ids,))]
    assert np.bincount(streaming._dealer([keys], 8)(keys)).max() < 1.5 * 31_000 / 8
