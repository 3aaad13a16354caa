"""Random queries against DuckDB, with thresholds so low that a few thousand rows take the large paths."""

import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tpuapps as ta
from tests.db.query.helpers import STRATEGIES, assert_same_rows, plain_rows
from tpuapps import db

duckdb = pytest.importorskip("duckdb")

THRESHOLDS = {
    "columns.chunks.SAMPLE_ROWS": 64,
    "physical.collecting._FIRST_GUESS_ROWS": 64,
    "physical.collecting._MOST_MASKED_RESULT_ROWS": 256,
    "physical.collecting.SMALL_TABLE_ROWS": 64,
    "physical.joins._MOST_SPARSE_ROWS": 256,
    "physical.keys._ALWAYS_DENSE": 64,
    "physical.operators._FEW_ROWS": 256,
    "physical.query._BLOCK_ROWS": 512,
    "physical.query._CACHED_BLOCK_ROWS": 512,
    "physical.rows._FEWEST_COMPACTED": 256,
    "physical.rows._ROWS_PER_SHARE": 2048,
}
# Columns with many values, which joins use, and with few.
KEYS = ["id", "perm", "k", "run", "sparse", "huge", "wide", "name", "word", "x"]
GROUPS = ["g", "h", "tag", "flag", "day", "f"]
EXACT = ["v", "g", "k", "price", "wide", "huge", "id"]


def random_table(rng, rows, values):
    """Floats are quarters, so their sums are exact in any order."""

    def draw(count=values):
        return rng.integers(0, count, rows)

    def column(items, type_=None):
        return pa.array(items, type_, mask=rng.random(rows) < rng.choice([0, 0, 0.02, 0.3]))

    def decimals(numbers, digits):
        return column(np.array([Decimal(f"{n}e-2") for n in numbers], object), pa.decimal128(digits, 2))

    def floats(count):
        return column(np.append(np.arange(count) / 4 - 1, [np.nan, -0.0])[draw(count + 2)])

    return pa.table(
        {
            "id": np.arange(rows) + rng.integers(-3, 3),
            "perm": (rng.permutation(rows) * rng.choice([1, 3])).astype(np.int32),
            "k": column(draw() - 20),
            "run": np.sort(draw()),
            "sparse": column((draw() - 20) * 1_000_003),
            "huge": column(draw().astype(np.uint64).__mul__(np.uint64(0x9E3779B97F4A7C15)).view(np.int64)),
            "wide": decimals([(n - 20) * 10**24 + n % 3 for n in draw().tolist()], 34),
            "name": column(np.array([f"n{n}" for n in draw(4 * rows + 1)], object), pa.string()),
            "word": column(np.array([f"é{n}" for n in draw()], object), pa.string()),
            "x": floats(values),
            "g": column(draw(7) - 3),
            "h": column((draw(40) + 1).astype(np.int32)),
            "tag": column(np.array(["", "a", "B", "ab"], object)[draw(4)], pa.string()),
            "flag": column(draw(2) > 0),
            "day": column((draw(9) + 19_000).astype(np.int32), pa.date32()),
            "f": floats(6),
            "v": column(draw(2000) - 500),
            "price": decimals(draw(10**6).tolist(), 12),
        }
    )


class Queries:
    """Each method gives a random part of a query on the tables a, b and c."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def one(self, *options):
        return self.random.choice(options)

    def some(self, options, least=1, most=3):
        return self.random.sample(options, self.random.randint(least, most))

    def predicate(self, t):
        return self.one(
            f"{t}.v > {self.one(-600, 0, 1000, 1490, 9999)}",
            f"{t}.v BETWEEN 0 AND {self.one(10, 900)}",
            f"{t}.h = {self.one(3, 99)}",
            f"{t}.g <> 1",
            f"{t}.k IS {self.one('', 'NOT')} NULL",
            f"{t}.tag IN ('a', '')",
            f"{t}.name LIKE '%1%'",
            f"{t}.x {self.one('>', '<=')} {self.one(0, 3, 5000)}",
            f"{t}.id < {self.one(1, 100, 1500)}",
            f"({t}.flag OR {t}.price < 100)",
            f"{t}.wide > 0",
            f"{t}.word || {t}.tag LIKE '%1a'",
        )

    def where(self, *names):
        count = self.one(0, 0, 1, 1, 2)
        return " AND ".join(self.predicate(self.one(*names)) for _ in range(count)) or "true"

    def table(self):
        name, key = self.one(*"abc"), self.one(*KEYS)
        return self.one(
            *[name] * 6,
            *[f"(SELECT * FROM {name} t WHERE {self.predicate('t')})"] * 3,
            f"(SELECT * FROM {name} ORDER BY {self.order('')}, id LIMIT {self.one(1, 40, 700)})",
            f"(SELECT * FROM {name} QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY id) = 1)",
            f"(SELECT DISTINCT ON ({key}) * FROM {name} ORDER BY id)",
        )

    def order(self, prefix):
        return ", ".join(
            f"{prefix}{name} {self.one('', 'DESC')} {self.one('', 'NULLS FIRST')}"
            for name in self.some(KEYS + GROUPS, 1, 2)
        )

    def equality(self, s, t):
        numbers = self.one(*KEYS[:4]), self.one(*KEYS[:4])
        left, right = self.one(numbers, [self.one(*KEYS)] * 2, [self.one(*KEYS)] * 2)
        if self.random.random() < 0.1:
            return f"{s}.{left} IS NOT DISTINCT FROM {t}.{right} AND {s}.h = {t}.h"
        if (left, right) == numbers and self.random.random() < 0.3:
            return f"{s}.{left} {self.one('+ 1', '* 2', '* 0.5', '/ 2')} = {t}.{right}"
        return f"{s}.{left} = {t}.{right}"

    def on(self, s, t):
        group = self.one(*GROUPS)
        return self.equality(s, t) + self.one(
            *[""] * 4,
            f" AND {s}.{group} = {t}.{group}",
            f" AND {s}.{group} IS NOT DISTINCT FROM {t}.{group}",
            f" AND {s}.v < {t}.v",
            f" AND {self.predicate(self.one(s, t))}",
            f" AND ({self.predicate(s)} OR {self.predicate(t)})",
        )

    def joined(self, count):
        names, text = ["p"], f"{self.table()} p"
        for name in "qr"[: count - 1]:
            kind = self.one("", "", "", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI")
            text += f" {kind} JOIN {self.table()} {name} ON {self.on(self.one(*names), name)}"
            names += [] if kind in ("SEMI", "ANTI") else [name]
        return names, f"{text} WHERE {self.where(*names)}"

    def columns(self, names, options, least=1, most=3):
        return [f"{self.one(*names)}.{name}" for name in self.some(options, least, most)]

    def measure(self, names, *, is_sum=False):
        s, t, any_ = self.one(*names), self.one(*names), self.one(*KEYS, *GROUPS)
        sums = [
            "count(*)",
            f"count({s}.{any_})",
            f"sum({s}.{self.one(*EXACT, 'f')})",
            f"sum({s}.v * {t}.{self.one('v', 'price', 'h', 'f')})",
            f"sum({s}.price - {t}.v)",
            f"avg({s}.v)",
        ]
        others = [
            f"{self.one('min', 'max')}({s}.{any_})",
            f"{self.one('min', 'max')}({s}.{any_})",
            f"count(DISTINCT {s}.{any_})",
            f"sum({s}.v) FILTER (WHERE {self.predicate(t)})",
            f"median({s}.v)",
        ]
        return self.one(*sums, *others * (not is_sum))

    def rows(self):
        names, source = self.joined(self.one(1, 2, 2, 2, 3))
        return f"SELECT {', '.join(self.columns(names, KEYS + GROUPS))} FROM {source}"

    def groups(self):
        names, source = self.joined(self.one(1, 2, 2, 2, 3))
        keys, is_sum = self.columns(names, self.one(GROUPS, KEYS + GROUPS), 0, 2), self.one(True, False)
        measures = [self.measure(names, is_sum=is_sum) for _ in range(self.one(1, 2, 3))]
        return f"SELECT {', '.join(keys + measures)} FROM {source} GROUP BY ALL"

    def products(self):
        group, keys = self.one(*GROUPS), self.columns("pq", GROUPS, 0, 2)
        measures = [self.measure("pq", is_sum=self.one(True, True, False)) for _ in range(2)]
        on = self.one(f"p.{group} = q.{group}", f"p.{group} IS NOT DISTINCT FROM q.{group}", "true")
        return (
            f"SELECT {', '.join(keys + measures)} FROM {self.one('a', 'b')} p {self.one('', '', 'LEFT')} "
            f"JOIN (SELECT * FROM c t WHERE id < 60 AND {self.where('t')}) q ON {on} GROUP BY ALL"
        )

    def top(self):
        names, source = self.joined(self.one(1, 1, 2))
        ids = ", ".join(f"{name}.id" for name in names)
        return (
            f"SELECT {ids} FROM {source} ORDER BY {self.order(self.one(*names) + '.')}, {ids} "
            f"LIMIT {self.one(0, 1, 7, 100, 1100)} OFFSET {self.one(0, 0, 5, 900)}"
        )

    def subquery(self):
        key, inner = self.one(*KEYS), f"FROM {self.table()} q WHERE {self.where('q')}"
        tied, no = f"{inner} AND {self.on('p', 'q')}", self.one("", "NOT")
        test = self.one(
            f"{no} EXISTS (SELECT 1 {tied})",
            f"p.{key} {no} IN (SELECT q.{key} {inner})",
            f"p.g {no} IN (SELECT q.g {tied})",
            f"p.v > {self.one('ALL', 'ANY')} (SELECT q.v {tied})",
            f"p.v < (SELECT {self.one('avg(q.v)', 'count(*)', 'max(q.v)')} {tied})",
            f"p.h > (SELECT q.h {tied} ORDER BY q.v, q.id LIMIT 1)",
        )
        if self.one(True, False):
            return f"SELECT p.id, {test} FROM {self.table()} p WHERE {self.where('p')}"
        return f"SELECT p.id FROM {self.table()} p WHERE {self.where('p')} AND {test}"

    def shared(self):
        key, other = self.one(*KEYS), self.one("", "", ", g")
        return (
            f"WITH w AS (SELECT {key} AS key, count(*) AS n, sum(v) AS s FROM {self.table()} t "
            f"WHERE {self.where('t')} GROUP BY {key}{other}) "
        ) + self.one(
            f"SELECT p.id, n, s FROM {self.table()} p {self.one('', 'LEFT')} JOIN w ON p.{key} = key",
            f"SELECT p.g, sum(n), max(s) FROM w RIGHT JOIN {self.table()} p ON p.{key} = key GROUP BY 1",
            "SELECT p.key, q.s FROM w p LEFT JOIN w q ON p.key = q.key AND q.n > 1",
            "SELECT key FROM w WHERE n = (SELECT max(n) FROM w)",
        )

    def sets(self):
        columns = ", ".join(self.some(KEYS + GROUPS, 1, 2))
        parts = [f"SELECT {columns} FROM {self.table()} t WHERE {self.where('t')}" for _ in range(2)]
        return f" {self.one('UNION', 'UNION ALL', 'INTERSECT', 'EXCEPT')} ".join(parts)

    def windows(self):
        any_, order = self.one(*KEYS, *GROUPS), f"ORDER BY {self.order('')}"
        start, end = self.one("UNBOUNDED", 3, 70), self.one("CURRENT ROW", "2 FOLLOWING", "1 PRECEDING")
        over_frame = f"sum({self.one(*EXACT)})", f"min({any_})", f"max({any_})", f"count({any_})"
        function, rest = self.one(
            (self.one("rank()", "dense_rank()", *over_frame), order),
            (self.one("row_number()", f"lag({any_}, 2)", f"first_value({any_})"), f"{order}, id"),
            (self.one(*over_frame), f"{order}, id ROWS BETWEEN {start} PRECEDING AND {end}"),
        )
        partition = self.one("", f"PARTITION BY {self.one(*KEYS, *GROUPS)}")
        return (
            f"SELECT id, {function} OVER ({partition} {rest}) FROM {self.table()} t WHERE {self.where('t')}"
        )

    def query(self):
        """Its text, and whether its rows have one order."""
        kinds = [self.rows, self.groups, self.subquery] * 2
        kind = self.one(*kinds, self.products, self.top, self.shared, self.sets, self.windows)
        return kind(), kind == self.top

    def options(self):
        return {
            "plan_for": self.one(None, None, "tpu-v5e", "gpu-h100"),
            "memory_limit": self.one(None, None, "64kB", "400kB"),
        }


class Tables:
    """The same three tables in DuckDB, and in each form that `db.sql` takes."""

    def __init__(self, seed, folder, scale=1):
        rng = np.random.default_rng(seed)
        sizes = [3000 * scale, rng.choice([512, 1024, 2500]) * scale, rng.choice([0, 1, 90, 90, 600, 600])]
        values = rng.choice([500, 2000]) * scale
        self.connection = duckdb.connect(config={"threads": 1})
        self.forms = {"frames": {}, "files": {}, "persisted": {}}
        for name, rows in zip("abc", sizes, strict=True):
            table, path = random_table(rng, int(rows), values), folder / f"{name}.parquet"
            self.connection.from_arrow(table).create(name)
            pq.write_table(table, path, row_group_size=700 * scale)
            self.forms["frames"][name] = table.to_pandas(types_mapper=pd.ArrowDtype)
            self.forms["files"][name] = path
            self.forms["persisted"][name] = db.lazy(path).persist()

    def expected(self, query):
        return plain_rows(self.connection.execute(query).fetchall())


@pytest.fixture(autouse=True)
def low_thresholds(monkeypatch):
    for name, value in THRESHOLDS.items():
        monkeypatch.setattr(f"tpuapps.db.{name}", value)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (1, 2, 3))])
def test_random_queries_match_duckdb(seed, tmp_path):
    tables, queries = Tables(seed, tmp_path), Queries(seed)
    for _ in range(40):
        (query, is_ordered), options = queries.query(), queries.options()
        form, strategy = queries.one(*tables.forms, "persisted"), queries.one(*STRATEGIES, "auto")
        print(form, strategy, options, query)
        with ta.config(backend="numpy", **options):
            result = db.sql(query, tables.forms[form], strategy=strategy)
        assert_same_rows(result, tables.expected(query), is_ordered)


def test_threads_share_persisted_tables(tmp_path):
    tables, queries = Tables(100, tmp_path), Queries(100)
    cases = [case for _ in range(8) for case in [queries.query()] * 3]

    def run(case):
        with ta.config(backend="numpy"):
            return db.sql(case[0], tables.forms["persisted"])

    with ThreadPoolExecutor(4) as pool:
        for (query, is_ordered), result in zip(cases, pool.map(run, cases), strict=True):
            assert_same_rows(result, tables.expected(query), is_ordered)
