"""TCUDB's queries with their known answers, the Star Schema Benchmark, nycflights13 and Chinook."""

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.query.helpers import (
    STRATEGIES,
    assert_like_duckdb,
    assert_like_pandas,
    assert_same_rows,
    in_duckdb,
)
from tpuapps import db
from tpuapps.bench import ssb

BEER = "id beer factory style abv"
SONGS = "id song artist album genre price copyright elapse released"
TCUDB_FILES = {
    "mata": ("micro_k4096_4096A.tbl", "id val"),
    "matb": ("micro_k4096_4096B.tbl", "id val"),
    "mat1": ("A_256x256.tbl.gz", "i j val"),
    "mat2": ("B_256x256.tbl.gz", "i j val"),
    "pagerank": ("pagerank_4096.tbl", "id ranking"),
    "outdegree": ("outdegree_4096.tbl", "id degree"),
    "beer_a": ("beer_tableA.tbl", BEER),
    "beer_b": ("beer_tableB.tbl", BEER),
    "songs_a": ("iTunes_tableA.tbl.gz", SONGS),
    "songs_b": ("iTunes_tableB.tbl.gz", SONGS),
}
MATRIX_QUERY = """SELECT mat1.j, mat2.i, SUM(mat1.val * mat2.val) AS total FROM mat1, mat2
    WHERE mat1.i = mat2.j GROUP BY mat1.j, mat2.i"""


@pytest.fixture(scope="module")
def tcudb(data):
    folder = data / "papers" / "tcudb"
    return {
        name: db.lazy(folder / file, names=columns.split()).collect()
        for name, (file, columns) in TCUDB_FILES.items()
    }


@pytest.mark.parametrize("strategy", ["auto", "matmul", "gather", "sort"])
def test_tcudb_micro_benchmark_and_pagerank(tcudb, strategy):
    def run(select, ending=""):
        return db.sql(
            f"SELECT {select} FROM mata, matb WHERE mata.id = matb.id {ending}", tcudb, strategy=strategy
        )

    pairs = run("mata.val, matb.val")
    assert (len(pairs), pairs.sum().tolist()) == (3970, [2_037_830, 2_008_202])
    groups = run("SUM(mata.val) AS total, matb.val", "GROUP BY matb.val")
    assert (len(groups), groups.total.sum()) == (938, 2_037_830)
    assert run("SUM(mata.val * matb.val)").iloc[0, 0] == 1_030_765_111
    step = """SELECT SUM(0.85 * pagerank.ranking / outdegree.degree) FROM pagerank, outdegree WHERE
       outdegree.id = pagerank.id"""
    assert db.sql(step, tcudb, strategy=strategy).iloc[0, 0] == pytest.approx(0.068837325099248, rel=1e-13)


def test_tcudb_pagerank_setup(tcudb):
    start = db.sql("SELECT id, 0.15 / (SELECT COUNT(*) FROM outdegree) AS ranking FROM outdegree", tcudb)
    np.testing.assert_allclose(start.ranking, tcudb["pagerank"].ranking, rtol=1e-5)
    assert_like_duckdb("SELECT id, COUNT(val) FROM mata GROUP BY id", tcudb)


def test_tcudb_matrix_query_is_one_product(tcudb, backend, target):
    with ta.profile() as profile:
        result = db.sql(MATRIX_QUERY, tcudb).set_index(["j", "i"]).total
    assert [step.strategy for step in profile.steps if step.operation == "db.join_aggregate"] == ["matmul"]
    assert (len(result), result.sum(), result.min(), result.max()) == (
        65_536,
        272_116_015_473,
        3_249_064,
        5_207_603,
    )
    assert (result[0, 0], result[0, 1]) == (4_505_309, 4_629_459)


def test_tcudb_matrix_query_as_a_lazy_chain(tcudb):
    rows = db.lazy(tcudb["mat1"]).merge(tcudb["mat2"], left_on="i", right_on="j")
    products = rows.assign(x=lambda t: t.val_x * t.val_y).groupby(["j_x", "i_y"])
    result = products.x.agg(["sum", "count", "mean"]).collect(strategy="matmul")
    a, b = (tcudb[name].pivot(index="i", columns="j", values="val").to_numpy() for name in ("mat1", "mat2"))
    np.testing.assert_array_equal(result["sum"].unstack(), a.T @ b.T)
    assert (result["count"] == 256).all() and (result["mean"] == result["sum"] / 256).all()


@pytest.mark.parametrize(
    ("name", "key", "sums", "counts"),
    [
        ("beer", "beer", [366_291, 316_760], {"beer": 217, "factory": 2226, "style": 0, "abv": 2_222_933}),
        (
            "songs",
            "album",
            [125_187_570, 1_200_937_565],
            {
                "album": 44_254,
                "copyright": 31_543,
                "artist": 1_049_573,
                "elapse": 1_721_026,
                "genre": 0,
                "price": 159_626_746,
            },
        ),
    ],
)
def test_tcudb_entity_matching(tcudb, name, key, sums, counts):
    tables = {"a": tcudb[f"{name}_a"], "b": tcudb[f"{name}_b"]}
    assert db.sql(f"SELECT a.id, b.id FROM a, b WHERE a.{key} = b.{key}", tables).sum().tolist() == sums
    for column, count in counts.items():
        assert db.sql(f"SELECT COUNT(*) FROM a, b WHERE a.{column} = b.{column}", tables).iloc[0, 0] == count
        if count < 2_000_000:
            assert len(db.sql(f"SELECT a.id, b.id FROM a, b WHERE a.{column} = b.{column}", tables)) == count


@pytest.fixture(scope="module")
def star():
    tables = ssb.generate(0.2, seed=3, orders=70_000)
    # At this size hardly a line would pass the narrowest filters, so more businesses move to one city.
    for prefix, name in (("c", "customer"), ("s", "supplier")):
        places = [f"{prefix}_city", f"{prefix}_nation", f"{prefix}_region"]
        tables[name].loc[::10, places] = ["UNITED KI1", "UNITED KINGDOM", "EUROPE"]
    return tables


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ssb.QUERIES)
def test_star_schema_benchmark(star, name):
    query = ssb.QUERIES[name]
    with ta.config(backend="numpy"):
        result = assert_like_duckdb(query.sql, star, ["gather", "sort", "auto"], ordered=True)
    assert len(result) > 0 and result.total.notna().all()
    pd.testing.assert_frame_equal(result, query.in_pandas(star))


def test_star_schema_benchmark_as_tensor_programs(star, framework, target):
    assert_like_duckdb(ssb.QUERIES["4.2"].sql, star, ordered=True)


def test_the_generator_follows_the_specification():
    tables = ssb.generate(0.01)
    lines = tables["lineorder"]
    assert set(lines.groupby("lo_orderkey").size()) == set(range(1, 8)) and lines.lo_orderkey.max() == 15_000
    assert (lines.lo_custkey % 3 != 0).all() and lines.lo_orderdate.max() == 19980802
    assert set(lines.lo_discount) == set(range(11)) and set(lines.lo_quantity) == set(range(1, 51))
    assert set(lines.loc[lines.lo_partkey == 1234, "lo_supplycost"]) == {6 * (90_000 + 123 + 23_400) // 10}
    assert tables["date"].set_index("d_datekey").d_weeknuminyear[[19940106, 19940107]].tolist() == [1, 2]
    assert tables["customer"].c_city.str.len().eq(10).all() and tables["part"].p_category.nunique() == 25


@pytest.fixture(scope="module")
def flights(data):
    names = ("flights", "planes", "airlines", "airports", "weather")
    return {name: pd.read_csv(data / "tables" / "nycflights13" / f"{name}.csv.gz") for name in names}


def delays_by_maker(flights, planes):
    rows = flights.merge(planes, on="tailnum").assign(miles=lambda t: t.distance * t.seats)
    named = {"miles": ("miles", "sum"), "arrived": ("arr_delay", "count"), "delay": ("arr_delay", "mean")}
    return rows.groupby(["origin", "manufacturer"]).agg(**named)


@pytest.mark.exhaustive
def test_flights_with_planes(flights):
    with ta.config(backend="numpy"):
        assert_like_pandas(delays_by_maker, flights["flights"][::5], flights["planes"], strategies=STRATEGIES)


@pytest.mark.exhaustive
def test_flights_with_planes_as_matrix_products(flights, framework):
    with ta.profile() as profile:
        assert_like_pandas(
            delays_by_maker, flights["flights"][::10], flights["planes"], strategies=["matmul"]
        )
    assert {step.strategy for step in profile.steps if step.operation == "db.join_aggregate"} == {"matmul"}


@pytest.mark.parametrize(
    "query",
    [
        """SELECT airlines.name, tzone, COUNT(*) AS n, AVG(dep_delay), MAX(seats) FROM flights JOIN
           airlines USING (carrier) LEFT JOIN planes USING (tailnum) JOIN airports ON dest = faa
           WHERE month BETWEEN 6 AND 8 GROUP BY ALL HAVING n > 100""",
        """SELECT origin, CASE WHEN visib < 2 THEN 'fog' ELSE 'clear' END, AVG(dep_delay)
           FROM flights JOIN weather USING (origin, time_hour) GROUP BY 1, 2""",
        """SELECT a.origin, b.origin, COUNT(*), SUM(a.distance * b.distance) FROM flights a JOIN
           flights b USING (tailnum) WHERE a.month = 1 AND b.month = 2 GROUP BY 1, 2""",
        """WITH days AS (SELECT origin, month, day, AVG(arr_delay) AS delay FROM flights GROUP BY
           ALL) SELECT *, rank() OVER (PARTITION BY origin ORDER BY delay DESC) AS place FROM days
           QUALIFY place <= 3""",
    ],
    ids=["star", "two keys", "many to many", "window"],
)
def test_flights_in_sql(flights, query):
    assert_like_duckdb(query, flights)


def test_the_flights_file_has_pandas_nulls(data, flights):
    path = data / "tables" / "nycflights13" / "flights.csv.gz"
    pd.testing.assert_frame_equal(
        db.lazy(path)[["tailnum", "dep_time"]].collect(), flights["flights"][["tailnum", "dep_time"]]
    )
    path = db.file(path, na_values="NA")
    assert db.sql("SELECT COUNT(*) FROM f WHERE tailnum IS NULL", f=path).iloc[0, 0] == 2512


@pytest.mark.parametrize(
    "query",
    [
        """SELECT Genre.Name, Artist.Name, SUM(l.UnitPrice * Quantity) FROM InvoiceLine l JOIN
           Track USING (TrackId) JOIN Genre USING (GenreId) JOIN Album USING (AlbumId) JOIN Artist
           USING (ArtistId) GROUP BY 1, 2""",
        """SELECT p.Name, c.Country, COUNT(*), SUM(l.UnitPrice) FROM Playlist p JOIN PlaylistTrack
           USING (PlaylistId) JOIN InvoiceLine l USING (TrackId) JOIN Invoice USING (InvoiceId)
           JOIN Customer c USING (CustomerId) GROUP BY ALL""",
        """SELECT e.LastName, boss.LastName FROM Employee e LEFT JOIN Employee boss ON e.ReportsTo
           = boss.EmployeeId""",
        """SELECT y, revenue - lag(revenue) OVER (ORDER BY y), SUM(revenue) OVER (ORDER BY y)
           FROM (SELECT year(InvoiceDate::timestamp) AS y, SUM(Total) AS revenue FROM Invoice GROUP BY y)""",
        """SELECT Name FROM Track WHERE Composer LIKE '%Jobim%' AND TrackId NOT IN (SELECT TrackId
           FROM InvoiceLine)""",
    ],
    ids=["snowflake", "many to many", "self join", "windows", "subquery"],
)
def test_chinook_from_its_files(data, query):
    files = {path.stem: path for path in (data / "tables" / "chinook").glob("*.csv") if path.stem in query}
    _, expected = in_duckdb(query, {name: pd.read_csv(path) for name, path in files.items()})
    assert_same_rows(db.sql(query, files), expected, ordered=False)
