"""Score `db.sql` on DuckDB's own test files: python -m tests.db.query.duckdb_suite CHECKOUT [PATH ...]

The installed DuckDB runs each file's other statements, gives the tables to `db.sql` as Arrow, and supplies
the expected answer. SET and PRAGMA are skipped, so both have their defaults. A query is right, refused (an
error that says why), wrong, crashed (any other error) or slow. The report counts those left out, by reason.
"""

import argparse
import collections
import contextlib
import math
import pickle
import re
import signal
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import duckdb
import pandas as pd
import pyarrow as pa

import tpuapps as ta
from tests.db.query.logic_files import records
from tpuapps.db.errors import reported_as
from tpuapps.db.sql import statements
from tpuapps.db.sql.syntax import dialect

FOLDERS = ("aggregate", "join", "window", "subquery")
VERDICTS = ("right", "refused", "wrong", "crashed", "slow")
MOST_ROWS, DUCKDB_SECONDS, OUR_SECONDS = 20_000, 2, 10
_QUERY = re.compile(r"[\s(]*(select|with|from|values|pivot|unpivot|describe|summarize)\b", re.I)
_NESTED_TYPE = re.compile(r"\[\d*\]|^(STRUCT|MAP|UNION|VARIANT|TUPLE|AGGREGATE_STATE)")
_NESTED_SQL = re.compile(
    r"[\[{]|\b(list\w*|array\w*|struct\w*|map\w*|unnest|histogram\w*|union_value|row)\s*\(|export_state", re.I
)
_CATALOGUE = re.compile(
    r"\b(duckdb_\w+|pragma_\w+|test_\w+_types|read_\w+|nextval|stats)\s*\(|\browid\b", re.I
)
_RANDOM = re.compile(r"\b(random|uuid|gen_random_uuid|now)\s*\(|\b(using\s+|table)sample\b", re.I)
_ESTIMATED = ("approx_unique", "q25", "q50", "q75")


class Case(NamedTuple):
    place: str
    sql: str
    left_out: str = ""
    tables: dict | None = None
    expected: pa.Table | None = None


def _connect():
    config = {"threads": 1, "enable_external_access": False, "memory_limit": "1GB"}
    connection = duckdb.connect(config=config | {"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'UTC'")
    return connection


@contextlib.contextmanager
def _interrupting(connection):
    timer = threading.Timer(DUCKDB_SECONDS, connection.interrupt)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _arrow(relation):
    return pa.table(relation.limit(MOST_ROWS + 1).arrow())


class _Database:
    """One file's DuckDB, and copies of the tables that no statement has changed since they were read."""

    def __init__(self):
        self.connection, self.copies, self.names, self.defined = _connect(), {}, None, set()

    def change(self, sql):
        self.copies, self.names = {}, None
        with contextlib.suppress(duckdb.Error), _interrupting(self.connection):
            self.connection.execute(sql)
        made = r"create\s+(?:or\s+replace\s+)?(?:temp\w*\s+)?(?:macro|function|type|schema)\s+(\w+)"
        self.defined.update(re.findall(made, sql.lower()))
        self.defined.update(re.findall(r"create\s+table\s+(\w+)[^;]*\bcollate\b", sql.lower()))

    def case(self, place, sql):
        words = set(re.findall(r"\w+", sql.lower()))
        bare = re.sub(r"'[^']*'", "''", sql)
        if words & self.defined or _CATALOGUE.search(bare):
            return Case(place, sql, "DDL: macros, types, schemas, collated columns, the catalogue")
        if _RANDOM.search(bare):
            return Case(place, sql, "random")
        try:
            with _interrupting(self.connection):
                if self.names is None:
                    self.names = [name for (name,) in self.connection.execute("SHOW TABLES").fetchall()]
                read = {name: self._copy(name) for name in self.names if name.lower() in words}
                relation = self.connection.sql(sql)
                if relation is None:
                    return Case(place, sql, "not a query")
                if any(len(table) > MOST_ROWS for table, _ in read.values()):
                    return Case(place, sql, f"over {MOST_ROWS:,} rows")
                expected = _arrow(relation)
        except (duckdb.Error, pa.ArrowException, OSError):
            return Case(place, sql, f"the installed DuckDB fails, or takes over {DUCKDB_SECONDS} s")
        types = [kind for _, kinds in read.values() for name, kind in kinds.items() if name.lower() in words]
        is_nested = _NESTED_SQL.search(bare) or any(
            _NESTED_TYPE.search(str(kind)) for kind in [*types, *relation.types]
        )
        if len(expected) > MOST_ROWS:
            return Case(place, sql, f"over {MOST_ROWS:,} rows")
        tables = {name: table for name, (table, _) in read.items()}
        if is_nested and any("map<null" in str(one.schema) for one in (expected, *tables.values())):
            return Case(place, sql, "nested types")  # Arrow cannot read such a map back from the cache.
        return Case(place, sql, "nested types" if is_nested else "", tables, expected)

    def _copy(self, name):
        if name not in self.copies:
            relation = self.connection.sql(f'FROM "{name}"')
            self.copies[name] = _arrow(relation), dict(zip(relation.columns, relation.types, strict=True))
        return self.copies[name]


def cases_of(path, name):
    database, cases, seen = _Database(), [], set()
    for record in records(path.read_text(errors="replace")):
        sql, place = record.sql, f"{name}:{record.line}"
        if record.header[:2] == ["statement", "error"] or re.match(r"\s*(set|reset|pragma)\b", sql, re.I):
            continue
        if _QUERY.match(sql) and not re.search(
            r"\b(insert\s+into|delete\s+from|update\s+\w+\s+set)\b", sql, re.I
        ):
            if sql not in seen:
                cases.append(database.case(place, sql))
            seen.add(sql)
        elif not re.match(r"\s*explain\b", sql, re.I):
            database.change(sql)
            seen.clear()
    return cases


def _as_input(table):
    """An ENUM is a categorical, and an interval without months a duration."""
    for place, column in enumerate(table.columns):
        is_interval = column.type == pa.month_day_nano_interval()
        if is_interval and not any(one and one.months for one in column.to_pylist()):
            durations = pa.array(_values(column), pa.duration("us"))
            table = table.set_column(place, table.column_names[place], durations)
    if not any(map(pa.types.is_dictionary, table.schema.types)):
        return table
    return table.to_pandas(
        types_mapper=lambda one: None if pa.types.is_dictionary(one) else pd.ArrowDtype(one)
    )


def _values(column):
    """Times and intervals become microseconds."""
    kind = column.type
    if kind == pa.month_day_nano_interval():
        return [
            one and (one.months * 30 + one.days) * 86_400_000_000 + one.nanoseconds // 1000
            for one in column.to_pylist()
        ]
    if pa.types.is_temporal(kind):
        ticks = column.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).to_pylist()
        size = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}.get(getattr(kind, "unit", ""), 86_400 * 10**9)
        return [one and one * size // 1000 for one in ticks]
    return column.to_pylist()


def _rows(columns):
    return list(zip(*map(_values, columns), strict=True))


def _is_equal(one, other):
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6, abs_tol=1e-9) or (math.isnan(one) and math.isnan(other))
    return one == other or (one, other) == ("nan", "-nan")


def _are_equal(rows, others):
    return len(rows) == len(others) and all(
        row == other or (len(row) == len(other) and all(map(_is_equal, row, other)))
        for row, other in zip(rows, others, strict=True)
    )


def _sorted(rows):
    def key(value):
        is_number = isinstance(value, int | float) or hasattr(value, "as_tuple")
        return (
            (f"{float(value) + 0:.5e}", value if isinstance(value, int) else 0)
            if is_number
            else (str(value), 0)
        )

    return sorted(rows, key=lambda row: list(map(key, row)))


def _ordered_columns(case):
    """The places of the result's columns whose order the query fixes. Ties may come in any order."""
    order = dialect.parse(case.sql)[0].args.get("order")
    names, places = [name.lower() for name in case.expected.column_names], []
    for key in [item.this for item in order.expressions] if order else []:
        if key.is_int:
            places.append(int(key.name) - 1)
        elif key.key == "column" and names.count(key.name.lower()) == 1 and not key.table:
            places.append(names.index(key.name.lower()))
        else:
            return range(len(names))
    return places


def _agree(case, rows, expected):
    if _are_equal(rows, expected):
        return True
    if not _are_equal(_sorted(rows), _sorted(expected)):
        return False
    places = _ordered_columns(case)
    return _are_equal(*([[row[place] for place in places] for row in side] for side in (rows, expected)))


def _excuse(case, rows, expected):
    """Why no answer can be expected, if DuckDB shows that on the same Arrow tables."""

    def answer(step):
        connection = _connect()
        for name, table in case.tables.items():
            connection.register(name, table.take(pa.array(range(len(table))[::step], pa.int64())))
        return _rows(_arrow(connection.sql(case.sql)).columns)

    if re.match(r"\s*summarize\b", case.sql, re.I):
        exact = [place for place, name in enumerate(case.expected.column_names) if name not in _ESTIMATED]
        is_right = _are_equal(*([[row[at] for at in exact] for row in side] for side in (rows, expected)))
        return "differs, in the columns of SUMMARIZE that DuckDB estimates" if is_right else None
    if re.search(r"\bdescribe\b", case.sql, re.I) and "struct<" in str(rows):
        return "differs, in DESCRIBE, which gives Arrow's names for nested types"
    with contextlib.suppress(duckdb.Error):
        if _agree(case, rows, answer(1)):
            return "differs, as DuckDB's own answer does on the tables as Arrow holds them"
        if not _agree(case, answer(1), answer(-1)):
            return "differs, as DuckDB's own answer does with the rows reversed"
    return None


def _time_out(*_):
    raise TimeoutError


def judge(case):
    """A verdict, or "left out", and its reason. A query on nested types counts only if it goes wrong."""
    if case.expected is None:
        return "left out", case.left_out
    verdict, reason = _verdict(case)
    return ("left out", case.left_out) if case.left_out and verdict in VERDICTS[:2] else (verdict, reason)


def _verdict(case):
    tables = {name: _as_input(table) for name, table in case.tables.items()}
    # Processor time, so that a busy machine changes no verdict.
    handler = signal.signal(signal.SIGPROF, _time_out)
    signal.setitimer(signal.ITIMER_PROF, OUR_SECONDS)
    try:
        with reported_as("db.sql"):
            rows = _rows([chunk.to_arrow() for chunk in statements.run(case.sql, tables, None, "auto")[1]])
    except TimeoutError:
        return "slow", f"over {OUR_SECONDS} s"
    except Exception as error:  # noqa: BLE001 (a crash is a verdict)
        is_ours = isinstance(error, ValueError | TypeError | KeyError | MemoryError) and _is_raised_by_us(
            error
        )
        message = str(error.args[0] if error.args else "").removeprefix("db.sql: ")
        return ("refused", message) if is_ours else ("crashed", f"{type(error).__name__}: {message}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    expected = _rows(case.expected.columns)
    if _agree(case, rows, expected):
        return "right", ""
    if excuse := _excuse(case, rows, expected):
        return "left out", excuse
    pairs = zip(rows, expected, strict=False)
    first = next((f"{one} for {other}" for one, other in pairs if not _are_equal([one], [other])), "")
    return "wrong", f"{len(rows)} rows for {len(expected)}; {first}"


def _is_raised_by_us(error):
    """A `raise` of tpuapps, unlike a slip that Python or a library reports with the same type."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return "tpuapps" in Path(last.filename).parts and "raise " in last.line


def results(checkout, paths=FOLDERS, cache=None):
    """Each case under the `paths`, which are prefixes within test/sql, with its verdict and reason."""
    root = Path(checkout, "test", "sql")
    for path in sorted(root.rglob("*.test")):
        if not (name := path.relative_to(root).as_posix()).startswith(tuple(paths)):
            continue
        kept = cache and Path(cache, duckdb.__version__, f"{name}.pickle")
        cases = pickle.loads(kept.read_bytes()) if kept and kept.exists() else cases_of(path, name)
        if kept and not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_bytes(pickle.dumps(cases))
        for case in cases:
            yield case, *judge(case)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("paths", nargs="*", default=FOLDERS, help="prefixes of paths within test/sql")
    parser.add_argument("--cache", help="a folder that keeps DuckDB's tables and answers between runs")
    parser.add_argument("--log", type=Path, help="a file for each query that is not right, on one line")
    parser.add_argument("--backend", default="numpy")
    options = parser.parse_args()
    counts, reasons, lines = collections.defaultdict(collections.Counter), collections.Counter(), []
    with ta.config(backend=options.backend):
        for case, verdict, reason in results(options.checkout, options.paths, options.cache):
            for folder in (case.place.partition("/")[0], "total"):
                counts[folder][verdict] += 1
            if verdict in ("refused", "left out"):
                reasons[verdict, re.sub(r"'[^']*'", "_", reason.partition(", in: ")[0])[:90]] += 1
            if verdict not in ("right", "left out"):
                lines.append(" ".join(f"{verdict} {case.place} | {reason[:200]} | {case.sql}".split()))
    if options.log:
        options.log.write_text("".join(f"{line}\n" for line in lines))
    print(*(line[:400] for line in lines if not line.startswith("refused")), sep="\n")
    for (verdict, reason), count in sorted(reasons.most_common(50), key=lambda item: item[0][0]):
        print(f"{count:5} {verdict}: {reason}")
    for folder, count in sorted(counts.items(), key=lambda item: item[0] == "total"):
        share = count["right"] / max(1, sum(count[verdict] for verdict in VERDICTS))
        print(f"{folder:10} {share:6.1%}", *(f"{count[one]:5} {one}" for one in (*VERDICTS, "left out")))


if __name__ == "__main__":
    main()
