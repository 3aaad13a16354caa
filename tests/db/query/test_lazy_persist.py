"""`persist`: resident columns that serve later chains as pandas would, and `db.sql` as their source would."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tpuapps as ta
from tests.db.query.helpers import assert_same_frame
from tests.db.query.test_lazy_dtypes import TABLE
from tpuapps import db
from tpuapps.storage import files
from tpuapps.storage.like_pandas import PandasSource

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

STORED = pa.table(
    {
        "k": pa.array([1, 2, 1, 2], pa.int32()),
        "n": [2**53 + 1, None, 3, 4],
        "x": [0.5, float("nan"), None, 2.0],
        "price": pa.array([Decimal(f"{10**18 + n}.10") for n in range(4)], pa.decimal128(24, 2)),
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)] + [None],
        "word": pa.array(["b", "a", None, "b"]).dictionary_encode(),
        "flag": [True, None, False, True],
        "items": [[1], None, [], [2, 3]],
    }
)


@pytest.fixture(params=["small", "large"])
def path(request, tmp_path, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(files, "SMALL_FILE_BYTES", 0)
    pq.write_table(STORED, tmp_path / "t.parquet", row_group_size=3)
    return tmp_path / "t.parquet"


def test_a_file_is_persisted_without_pandas_and_reads_as_its_path(path, monkeypatch):
    monkeypatch.delattr(PandasSource, "_frame")
    kept, query = db.lazy(path).persist(), "SELECT *, price * 3 AS p, day + 1 AS d, x IS NULL AS m FROM t"
    expected, frame = db.sql(query, t=path), pd.read_parquet(path)
    pd.testing.assert_frame_equal(db.sql(query, t=db.lazy(path)), expected)
    path.unlink()
    pd.testing.assert_frame_equal(db.sql(query, t=kept), expected, check_exact=True)
    pd.testing.assert_frame_equal(kept.collect(), frame)


def test_decimals_stay_exact_in_a_chain(path):
    def chain(t):
        rows = t[t["day"] > datetime.date(2023, 1, 1)].assign(p=lambda t: t.price * t.k - Decimal("0.001"))
        return rows.groupby("k").agg(p=("p", "sum"), x=("x", "count"))

    expected = chain(pd.read_parquet(path))
    for table in (db.lazy(path), db.lazy(path).persist()):
        assert chain(table).collect().to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(10, 2, -2, name="r"), pd.Index(list("wxyz")), pd.Index([2, 4, 6, 8], name="n")],
    ids=str,
)
def test_a_stored_index_comes_back(path, index):
    frame = pd.DataFrame({"v": [1, 2, 3, 4]}, index)
    frame.to_parquet(path, row_group_size=3)
    kept = db.lazy(path).persist()
    pd.testing.assert_frame_equal(db.sql("FROM t", t=kept), db.sql("FROM t", t=path))
    for table in (db.lazy(path), kept):
        pd.testing.assert_frame_equal(table.query("v != 2").collect(), frame.query("v != 2"))
        pd.testing.assert_frame_equal(table.reset_index().collect(), frame.reset_index())


def test_a_file_with_options_of_sql(path):
    path = path.with_suffix(".csv")
    path.write_text("k;n;day\n1;;2024-01-01\n2;5;2024-01-02\n")
    kept = db.lazy(db.file(path)).persist()
    pd.testing.assert_frame_equal(db.sql("FROM t", t=kept), db.sql("FROM t", t=path))
    pd.testing.assert_frame_equal(kept.collect(), db.lazy(db.file(path)).collect())


CHAINS = {
    "no step": lambda t: t,
    "rows": lambda t: t.query("g > 0").sort_values("g", kind="stable").assign(y=lambda t: t.int8 * 2),
    "join": lambda t: t.merge(t[["g", "int8", "bool"]].head(2), on="g", how="left"),
    "groups": lambda t: t.groupby(["category", "g"], observed=True).agg(s=("int8", "sum")),
    "in pandas": lambda t: t.assign(z=lambda t: t.g.cumsum()),
    "one column": lambda t: t["Int16"] + 1,
    "no rows": lambda t: t.query("g > 9")[["g", "text"]],
}


@pytest.mark.parametrize("name", CHAINS)
def test_any_chain_can_be_persisted(name):
    table = TABLE.set_axis(pd.date_range("2020", periods=5, name="when"))
    with ta.config(backend="numpy"):
        kept, expected = CHAINS[name](db.lazy(table)).persist(), CHAINS[name](table)
        assert_same_frame(kept.collect(), expected)
        assert_same_frame(kept.head(2).reset_index().collect(), expected.head(2).reset_index())
        if expected.ndim == 2:
            ours, theirs = db.sql("FROM t", t=kept), db.sql("FROM t", t=expected)
            pd.testing.assert_frame_equal(ours, theirs)


def test_a_persisted_frame_is_apart_from_its_input_and_its_results():
    frame = pd.DataFrame({"v": [1, 2], "mixed": [1, "a"]})
    kept, before = db.lazy(frame).persist(), frame.copy()
    for changed in (frame, kept.collect()):
        for place in range(2):
            changed._get_column_array(place)[0] = 9
    pd.testing.assert_frame_equal(kept.collect(), before)


def test_resident_columns_are_neither_read_nor_sent_again(framework, target):
    frame = pd.DataFrame({"k": np.arange(50_000) % 7, "v": np.arange(50_000)})
    kept = db.lazy(frame).query("k > 0").persist()

    def both():
        sql = db.sql("SELECT SUM(v) AS v FROM t GROUP BY k ORDER BY k", t=kept)
        return sql.v.tolist(), kept.groupby("k").v.sum().collect().tolist()

    both()
    with ta.profile() as profile:
        results = both()
    assert results == (frame.query("k > 0").groupby("k").v.sum().tolist(),) * 2
    assert "db.read" not in [step.operation for step in profile.steps]
    assert sum(step.bytes_to_device for step in profile.steps) < 10_000
