"""Row-wise functions against DuckDB: the same types, the same values, and errors in the same rows."""

import datetime as dt
import functools
import math
import random
import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db.query.helpers import examples, needs_duckdb_2
from tpuapps import db
from tpuapps.db import functions
from tpuapps.db.columns import chunks
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.sql import statements

duckdb = pytest.importorskip("duckdb")
pytestmark = needs_duckdb_2
ROWS = 48
NAN, INF = math.nan, math.inf


def decimals(precision, scale, *integers):
    return pa.array([Decimal(f"{one}e-{scale}") for one in integers], pa.decimal128(precision, scale))


def times(*texts):
    return [dt.datetime.fromisoformat(text) for text in texts]


MOMENTS = times(
    *("1969-12-31 23:59:59.999999", "1970-01-01", "2024-02-29 12:30:45.5", "2021-01-03 00:00:01"),
    *("2020-12-31 23:00", "1900-03-01 06:00", "2000-01-31 10:11:12.000123", "2100-02-28 01:02:03"),
)
VALUES = {
    "t": pa.array([0, 1, -1, 7, 127, -128], pa.int8()),
    "i": pa.array([0, 1, -1, 2, -7, 15, 25, -250, 2**31 - 1, -(2**31)], pa.int32()),
    "n": pa.array([0, 1, 2, 3, -1, -2, 5, -6, 13], pa.int32()),
    "b": pa.array([0, 3, -1, 2**53 + 1, 2**63 - 1, -(2**63), 10**18, -(10**10)], pa.int64()),
    "u": pa.array([0, 1, 200, 255], pa.uint8()),
    "ub": pa.array([0, 5, 2**63, 2**64 - 1], pa.uint64()),
    "f": pa.array([0, 1.5, -2.5, 0.1, 123456789.0, NAN, -INF], pa.float32()),
    "d": pa.array(
        [0, -0.0, 0.1, 0.5, 2.5, -3.5, 1.005, 1e-5, 1e16, 1e30, -1e300, NAN, INF, 0.49999999999999994]
    ),
    "e": pa.array([0.1, 0.3, 0.07, -2.5, 10.0, 1000.0, 8.0, 123456.789]),
    "m": decimals(15, 2, 0, 7, 10, 150, -250, -1, 99, 10**15 - 1, 123456),
    "s": decimals(4, 3, 1005, -1005, 0, 9999, 500, -9999, 1),
    "w": decimals(38, 10, 0, 1, -5 * 10**9, 10**38 - 1, -(10**30) - 7, 10**19 + 5, 3 * 10**10, 2**64),
    "k": decimals(38, 0, 10**18, 10**18 + 1, 1 - 10**38, 10**25 + 3, 0, -7, 2**63),
    "o": pa.array([True, False]),
    "x": pa.array(
        ["", "a", "abc", " a b ", "ÄßİΣ", "a%c", "a_c", "ab\nc", "abcabc", "日本語", "a.c\\", "ABC"]
    ),
    "y": pa.array(["", "a", "a%", "%c", "_b_", "%b%c%", "bc", "abc"]),
    "z": pa.array(["é", "ae\u0301b", "São Zoë", "\u00a0a\t ", "🇫🇷🇩🇪", "a👩\u200d🚀👍🏽", "한글"]),
    "digits": pa.array(
        [
            *(
                "1",
                " -12 ",
                "+7",
                "2.5",
                "-2.5",
                "1.005",
                ".5",
                "1.",
                "1e2",
                "1.5E-1",
                "0x1f",
                "1_000",
                "1__0",
            ),
            *(
                "",
                "abc",
                "nan",
                "-inf",
                "127.5",
                "9223372036854775808",
                "0" * 50 + "3",
                "9" * 45,
                "-",
                "TRUE",
                "n",
            ),
        ]
    ),
    "stamps": pa.array(
        [
            *("2024-02-29", "2023-02-29", "2024-1-5", "2024/01/05", " 2024-01-05 10:11 ", "2024-13-01"),
            *("2024-01-05T10:11:12.3456789", "1969-12-31 23:59:59.5+02:30", "2024-01-05 10:11:12Z", "soon"),
            *("01/02/2024", "2024-03-10  02:30:00 America/New_York", "9999-12-31 10:00:00 CET"),
        ]
    ),
    "day": pa.array([moment.date() for moment in MOMENTS] + [dt.date(1, 1, 1), dt.date(9000, 12, 31)]),
    "ts": pa.array(MOMENTS),
    "ns": pa.array(MOMENTS, pa.timestamp("ns")),
    "sec": pa.array([moment.replace(microsecond=0) for moment in MOMENTS], pa.timestamp("s")),
    "utc": pa.array(MOMENTS, pa.timestamp("us", "UTC")),
    "tm": pa.array([moment.time() for moment in MOMENTS]),
    "iv": pa.array([dt.timedelta(seconds=seconds) for seconds in (0, 1.5, -3661, 86399, 60)]),
}
CASES = {
    "integers": """
        i * b; b + 1; b + NULL; b - i; -b; abs(b); u + t; ub + i; ub + b; ub * b; b::HUGEINT * b; i % n;
        b // n; b % i; b // 10; ub % 7; b::HUGEINT * b // (ub + 2::HUGEINT); b::HUGEINT * i % 1000; i / n;
        sign(b); round(i, -1); round(b, -18); round(t, -2); round(i); round(u); floor(i); b = i; trunc(i);
        ub > b; i < 2147483648; t = 1000; o = n
    """,
    "decimals": """
        m + s; m - 1; 1 - m; m * s; m * m; m * (1 - s) * (1 + s); m + b; m * i; w + m; w - w; w + w; w * s;
        w * w; k + 1; k * n; k - m; -w; abs(w); abs(m); m % s; m % 2; w % m; w % 1234567890123.5; k % 10;
        k % b; m / s; m // 2; w / 3; sign(w); round(s, 2); round(m); round(m, 1); round(m, 5); round(m, -2);
        round(w, 3); round(w); floor(m); ceil(m); floor(w); trunc(m); trunc(w); ceil(w); m = 0.07; m < 0.071;
        m > s; w >= m; k = 1000000000000000001; k > b; m = 0.07e0; m BETWEEN 0.08 - 0.01 AND 0.08 + 0.02;
        0.10 + 0.20 - 0.30; round(1.005, 2); m + e; m * f; coalesce(m, s); greatest(m, s, 1);
        CASE WHEN o THEN w ELSE n END; m IN (0.07, 1.5, 0.001)
    """,
    "floats": """
        d + e; d * e; e * 10 - 1; d / e; e / 0.1 / 3; floor(e / 0.1); d / 0; f + 1.5; f * f; f / n; f + d;
        d % e; d % 0; d // e; -d; abs(d); sign(d); floor(d); ceil(f); round(d); round(d, 2); round(e, -1);
        round(e, n); round(f, 1); sqrt(d); ln(d); exp(e); log(e); log(2, e); pow(e, n); pow(d, 0); sin(e);
        cos(e); tan(e); atan2(e, n); tanh(e); asin(e / 1e6); trunc(d); isnan(d); isinf(d); isfinite(f);
        log2(e); d = d; d < e; d >= f; d = 0; d IS NULL; d IS DISTINCT FROM f; greatest(d, e);
        least(d, e, NULL); d IN (0, 'nan'::DOUBLE); nullif(d, 0.5)
    """,
    "casts": """
        i::TINYINT; b::INT; i::UBIGINT; ub::BIGINT; b::DOUBLE; i::FLOAT; i::BOOLEAN; o::INT; o::DOUBLE;
        o::DECIMAL(3,1); d::INT; d::BIGINT; d::HUGEINT; d::UTINYINT; f::INT; d::FLOAT; f::DOUBLE; d::BOOLEAN;
        d::DECIMAL(9,2); e::DECIMAL(30,4); m::INT; w::BIGINT; w::HUGEINT; m::DOUBLE; w::DOUBLE;
        s::DECIMAL(3,2); w::DECIMAL(20,1); m::DECIMAL(38,24); b::DECIMAL(18,0); w::BOOLEAN;
        TRY_CAST(b AS INT); TRY_CAST(d AS SMALLINT); TRY_CAST(b * b AS TINYINT); TRY_CAST(w AS DECIMAL(5,2));
        day::TIMESTAMP; ts::DATE; ts::TIME; ns::TIMESTAMP; sec::DATE; utc::DATE; ts::TIMESTAMPTZ
    """,
    "reading": """
        digits::TINYINT; digits::BIGINT; digits::HUGEINT; digits::DECIMAL(6,2); digits::DECIMAL(38,10);
        digits::DOUBLE; digits::BOOLEAN; TRY_CAST(digits AS INT); stamps::DATE; stamps::TIMESTAMP;
        stamps::TIMESTAMPTZ; TRY_CAST(stamps AS DATE); TRY_CAST('2024-1-2' AS DATE);
        TRY_CAST(nullif(if(o, 'infinity', stamps), 'infinity') AS DATE);
        tm::VARCHAR::TIME; iv::VARCHAR::INTERVAL;
        strptime(stamps, '%d/%m/%Y'); i = '15'; day = '2024-02-29'; ts > '2021-01-03'; digits = 1;
        stamps::TIMESTAMP_S; TRY_CAST(stamps AS TIMESTAMP(3))::TIMESTAMP
    """,
    "writing": """
        b::VARCHAR; ub::VARCHAR; (b::HUGEINT * b)::VARCHAR; m::VARCHAR; w::VARCHAR; k::VARCHAR; d::VARCHAR;
        f::VARCHAR; (s % 1)::DECIMAL(3,3)::VARCHAR; o::VARCHAR; day::VARCHAR; ts::VARCHAR; ns::VARCHAR;
        sec::VARCHAR; utc::VARCHAR; tm::VARCHAR; iv::VARCHAR; (ts - sec)::VARCHAR;
        (INTERVAL 1 MONTH * n)::VARCHAR; 'on ' || day; x || n || y; concat(x, NULL, m, o);
        strftime(ts, '%Y-%m-%d %H:%M:%S.%f %%'); strftime(ns, '%a %-d %b %y, %I %p %j %g')
    """,
    "logic": """
        o AND n > 0; o OR n > 0; NOT o; o AND NULL; o IS TRUE; CASE WHEN n <> 0 THEN b // n END;
        CASE WHEN o THEN 1 WHEN b // n > 0 THEN 2.5 ELSE b * t END; CASE WHEN n > 100 THEN 1 % 0 ELSE 1 END;
        CASE n WHEN 1 THEN 'one' WHEN 2 THEN x ELSE y END; coalesce(i, 1 % n); coalesce(x, y, 'none');
        coalesce(day, ts); coalesce(NULL, t, 1); if(o, day, NULL); nullif(n, 1); nullif(x, 'a'); n IN (1, 2);
        n IN (1, NULL); n NOT IN (i, 3); x IN ('a', 'abc', 'zz'); x NOT IN ('a', NULL); x IN (y, 'a');
        n IS NOT DISTINCT FROM i; x IS DISTINCT FROM y; x IS DISTINCT FROM 'a'; greatest(n, i, t);
        least(x, y, 'ab'); greatest(o, n > 1); o < (n > 0); n AND o
    """,
    "text": r"""
        x = 'abc'; x <> 'zz'; x < 'abc'; x <= 'abc'; 'ab' < x; x >= 'b'; x = y; x > y; lower(x) = 'abc';
        lower(x) < 'abc'; x LIKE 'a%'; x LIKE '%c'; x LIKE '%b%'; x LIKE 'a_c'; x LIKE '%a%c%';
        x LIKE 'a%b%c'; x LIKE '%'; x LIKE ''; x LIKE 'a.c\'; x LIKE '_本_'; x LIKE 'a!%c' ESCAPE '!';
        x LIKE 'abc%abc'; x LIKE 'ab%bc'; x NOT LIKE y; 'abc' LIKE y; x ILIKE 'A%C'; x LIKE NULL; length(x);
        upper(x); lower(x); trim(x); ltrim(x, 'a '); rtrim(x, y); substr(x, 2); substr(x, 0, 2);
        substr(x, -2, 1); substr(x, n); substr(x, n, 2); substr(x, 3, n); substr(x, -2, n); left(x, n);
        right(x, n); left('hello', n); replace(x, 'a', 'xy'); replace(x, y, '-'); starts_with(x, y);
        ends_with(x, 'c'); contains(x, '.'); contains(x, y); regexp_matches(x, '^a.*c$'); x || '!' || x;
        x || y; reverse(y); strpos(x, 'c'); strpos(x, y); repeat(x, n); split_part(x, 'b', n);
        split_part(x, '', n)
    """,
    "more numbers": """
        cbrt(e); cbrt(n * n * n::BIGINT); cbrt(d); even(e); power(e, 2); asinh(e); acosh(e); atanh(e);
        cot(e); degrees(e); radians(m); pi(); fmod(e, 3); fdiv(e, 3); mod(i, 7); ceiling(m); trunc(m, 1);
        trunc(e, 2); trunc(i, -1); round_even(m, 0); round_even(s, 2); round_even(e, 0); divide(b, n);
        multiply(b, n); i & n; b | i; xor(t, i); ub & 6; b::HUGEINT * b & 255; ~i; ~u; ~ub; b << n; b >> n;
        i >> t; bit_count(b); bit_count(t); gcd(b, i); gcd(n, 4); lcm(i, n); factorial(n); factorial(t);
        typeof(m * s); typeof(ns); ifnull(n, 0); @b
    """,
    "more text": r"""
        concat_ws('-', x, NULL, n); concat_ws(y, x, x); lpad(x, 5, '*-'); rpad(x, n, y); ascii(x); ord(x);
        chr(i); strlen(x); len(x); instr(x, 'c'); position('c' IN x); ucase(x); translate(x, 'aab本', '12');
        strip_accents(z); nfc_normalize(z); reverse(z); trim(z); md5(x); sha256(x); url_encode(x);
        url_decode(url_encode(x)); url_decode(y); x[2]; x[n]; x[2:]; x[:n]; x[n:3]; x[-2:-1];
        x.upper().lower(); given.x.upper();
        replace(x, given.y, (x)).upper(); overlay(x PLACING 'Z' FROM 2 FOR 1); x ^@ 'a';
        x || E'\t' || $$'$$; string_split(x, 'b')[2]; str_split(x, y)[-1]; len(string_split(x, 'c'));
        list_contains(split(x, 'b'), 'a'); string_split('a b', ' ')[n];
        regexp_split_to_array(x, '[b ]+')[2]; levenshtein(x, y); levenshtein(x, 'abcac'); hamming(x, y);
        jaccard(x, y); jaro_similarity(x, 'cabcab'); jaro_winkler_similarity(x, y);
        format('{} {:>6.2f} {{{:,}}}', x, m, b); format('{1}{0:5}|{2}', y, o, day);
        format('{} {:+05d}', e, t); printf('%-4s|%5s|%05d|%+.1f%%|%,d', y, y, n, e, i);
        printf('%-05d|%-05s', n, y);
        printf('%2$s %1$.2e', e, x); bit_length(x); jaro_winkler_similarity(z, 'èae'); jaccard(z, 'èa');
        array_to_string(string_split(x, 'b'), '+'); array_to_string(regexp_extract_all(x, '(.)c', 1), '-')
    """,
    "patterns": r"""
        regexp_matches(x, 'ABC', 'i'); regexp_matches(x, 'b.c'); regexp_matches(x, 'b.c', 's');
        regexp_matches(x, 'a.c', 'l'); regexp_full_match(x, 'a|abc'); x SIMILAR TO 'a.c';
        x NOT SIMILAR TO 'a'; regexp_extract(x, '[bc]+'); regexp_extract(x, '(a)(.)?', 2);
        regexp_extract(x, 'A(B)', 1, 'i'); regexp_extract(x, 'a', 1); regexp_extract(x, '\Bc$');
        regexp_replace(x, 'a|c', '<\0>'); regexp_replace(x, '(a)(.)', '\2\1\\', 'g');
        regexp_replace(x, '\Bb', '-'); regexp_replace(x, '', '-', 'g'); regexp_replace(x, '^a', y, 'g');
        regexp_replace(x, 'b*', '-'); regexp_escape(x); x GLOB 'a*c'; x GLOB '?'; x GLOB '[!b-z]?c*';
        x GLOB 'a[%_]c'; x GLOB 'a[b'
    """,
    "moments": """
        epoch_ms(ts); epoch_us(day); epoch_ns(ns); epoch_ms(iv); epoch_ms(i); to_timestamp(e);
        to_timestamp(i); make_timestamp(b // 10); make_timestamp(2024, 2, 29, n, 5, 1.25);
        make_time(n, 59, e); ts + to_days(n); ts + to_months(n); ts + to_seconds(e);
        date_add(day, INTERVAL 1 MONTH); days_in_month(day); yearweek(day); weekofyear(ts);
        datepart('dow', ts); date_sub('month', sec, ts); date_sub('year', ts, DATE '2024-02-28');
        datesub('hour', day, ts); date_sub('week', ts, day); year(age(ts, sec)); month(age(day, ts));
        sec + age(ts, sec); time_bucket(INTERVAL 15 MINUTE, ts); time_bucket(INTERVAL 1 WEEK, day);
        time_bucket('5 months', ts); time_bucket(INTERVAL 7 HOUR, utc);
        time_bucket(INTERVAL 2 DAY, ts, sec); time_bucket(INTERVAL 1 DAY, ts, INTERVAL 6 HOUR);
        time_bucket(INTERVAL 3 MONTH, day, DATE '2001-02-01'); ts AT TIME ZONE 'Asia/Tokyo';
        utc AT TIME ZONE 'America/New_York'; timezone('europe/paris', utc);
        try_strptime(stamps, '%d/%m/%Y'); strftime('%Y', ts); ts::TIMESTAMP_S;
        now() > TIMESTAMP '2025-01-01'; current_date - today()
    """,
    "dates": """
        year(day); quarter(day); month(day); day(day); week(day); dayofweek(day); isodow(day);
        dayofyear(day); isoyear(day); monthname(day); dayname(ts); epoch(day); epoch(ts); year(ns); day(utc);
        hour(ts); minute(ns); second(sec); hour(day); minute(tm); epoch(tm); epoch(iv); minute(iv);
        extract(millisecond FROM ts); extract(microsecond FROM ns); extract(century FROM day);
        extract(decade FROM day); date_trunc('year', day); date_trunc('quarter', ts);
        date_trunc('month', utc); date_trunc('week', ts); date_trunc('day', sec); date_trunc('hour', ts);
        date_trunc('second', utc); date_diff('year', day, ts); date_diff('quarter', sec, ts);
        date_diff('month', day, DATE '2000-01-31'); date_diff('week', day, ts::DATE);
        date_diff('day', sec, ts); date_diff('hour', day, ts); last_day(ts);
        make_date(2024, n, t + 28::BIGINT); millennium(day)
    """,
    "intervals": """
        day + 1; n + day; day - DATE '2024-01-01'; day - DATE '2024-01-01' > 30; day + INTERVAL 1 DAY;
        day + tm; ts + INTERVAL 1 MONTH; ts - INTERVAL 1 YEAR; utc + INTERVAL (n) MONTH;
        sec + INTERVAL (n) HOUR; ns + iv; ts + INTERVAL '1 month 2 days 3 hours';
        ts - INTERVAL '1 year 1 day'; INTERVAL 2 MONTH + ts; ts - sec; ts - day; tm + iv;
        tm - INTERVAL 90 MINUTE; iv + iv; -iv; iv * n; iv * 1.5; iv / 2; iv / 7; iv < INTERVAL 1 MINUTE;
        INTERVAL 1 MONTH = INTERVAL 30 DAY; day < ts; ns = ts; utc > sec;
        day <= DATE '2024-03-01' - INTERVAL 1 DAY; day < TIMESTAMP '2024-02-29 00:00:01';
        sec < TIMESTAMP '1970-01-01 00:00:00.25'; tm > TIME '10:00:00'; ts - sec > INTERVAL 1 YEAR;
        ts + (INTERVAL 1 MONTH)::INTERVAL; iv < '1 month'; quarter(INTERVAL (n * 7) MONTH);
        ts + (INTERVAL 1 MONTH + iv) * 2; year(INTERVAL (n * 7) MONTH); month(INTERVAL (n * 7) MONTH);
        epoch(INTERVAL (n * 7) MONTH); (INTERVAL '1 year 2 days' - INTERVAL 3 MONTH)::VARCHAR; day(ts - sec);
        month(iv); ts + INTERVAL '1.5' DAY; ts + INTERVAL '1.5 days'; ts + INTERVAL '1.5' SECOND;
        ts + INTERVAL '-1.375 years'; ts + TRY_CAST('1 month 2 days ago' AS INTERVAL)
    """,
}
# These meet or make doubles that a TPU's arithmetic does not hold, which send a query to the CPU.
BEYOND_A_TPU = re.compile(
    r"\b[df]\b|/ [ns]\b|^[ws] / |\b[bw]::DOUBLE|digits::DOUBLE|exp\(|pow\(|log|m // |round\(e, n|acosh|atanh"
)


def expressions_of(kind):
    return [" ".join(text.split()) for text in CASES[kind].split(";")]


@functools.cache
def mixed_table():
    """Every value and a null in each column, paired with the others' at random."""
    columns = {"id": np.arange(ROWS)}
    for name, values in VALUES.items():
        picks = [*range(len(values)), None] * ROWS
        columns[name] = values.take(random.Random(name).sample(picks[:ROWS], ROWS))
    return pa.table(columns)


@pytest.fixture(scope="module")
def oracle():
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'UTC'")
        yield connection


def in_duckdb(oracle, expression):
    """The type, and the value in each row that has one."""
    found = oracle.sql(f"SELECT TRY({expression}), len(TRY([{expression}])) = 1 FROM given ORDER BY id")
    rows = enumerate(zip(*map(plain, found.to_arrow_table().columns), strict=True))
    return str(found.types[0]), {row: value for row, (value, has_one) in rows if has_one}


def plain(values):
    if pa.types.is_interval(values.type):
        return [
            one and dt.timedelta(one.days, microseconds=one.nanoseconds // 1000) for one in values.to_pylist()
        ]
    if pa.types.is_timestamp(values.type):
        return values.cast(pa.timestamp("us", values.type.tz)).cast(pa.int64()).to_pylist()
    return (values.cast(pa.int32()) if pa.types.is_date(values.type) else values).to_pylist()


def ours(expressions, table, where="true", strategy="auto"):
    query = f"SELECT {', '.join(expressions)} FROM given WHERE {where}"
    return statements.run(query, {"given": table}, None, strategy)[1]


def is_same(one, other, tolerance):
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=tolerance) or (math.isnan(one) and math.isnan(other))
    if isinstance(one, str) and other == "-nan":
        return one == "nan"
    return one == other


def assert_like_duckdb(oracle, expressions, table, strategy="auto", *, checks_errors=False):
    """All in one query. CASE keeps each from the rows in which DuckDB has no answer."""
    oracle.register("arrow", table).execute("CREATE OR REPLACE TABLE given AS FROM arrow")
    answers = [in_duckdb(oracle, expression) for expression in expressions]
    guarded = []
    for number, (expression, (_, values)) in enumerate(zip(expressions, answers, strict=True)):
        failing = [row for row in range(len(table)) if row not in values]
        if failing:
            table = table.append_column(f"ok{number}", pa.array([row in values for row in range(len(table))]))
        guarded.append(f"CASE WHEN ok{number} THEN {expression} END" if failing else expression)
        for row in failing[:2] if checks_errors else ():
            with pytest.raises(
                ValueError,
                match=r"^(overflow|division by zero|a value|cannot read|the text|make_|no char|\w+ needs)",
            ):
                ours([expression], table, f"id = {row}")
    wrong = []
    for expression, (type_, values), chunk in zip(
        expressions, answers, ours(guarded, table, strategy=strategy), strict=True
    ):
        if str(chunk.type) != type_.removesuffix("_NS").removesuffix("_S"):
            wrong.append(f"{expression} is {chunk.type}, not {type_}")
        found, tolerance = plain(chunk.to_arrow()), 2e-7 if type_ == "FLOAT" else 1e-14
        wrong += [
            f"{expression} in row {row} is {found[row]!r}, not {value!r}"
            for row, value in values.items()
            if not is_same(found[row], value, tolerance)
        ][:3]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("kind", CASES)
def test_types_values_and_errors(oracle, kind):
    with ta.config(backend="numpy"):
        assert_like_duckdb(oracle, expressions_of(kind), mixed_table(), checks_errors=True)


@pytest.mark.parametrize("kind", CASES)
def test_as_tensor_programs(oracle, framework, target, kind):
    expressions = expressions_of(kind)
    if target != "cpu":
        expressions = [one for one in expressions if not BEYOND_A_TPU.search(one)]
    # Compiling is slow, so each framework and plan takes another share of the expressions.
    first = 2 * (framework == "jax") + (target == "cpu")
    assert_like_duckdb(oracle, expressions[first::4], mixed_table(), "gather")


def test_floats_beyond_a_tpus_range_are_right(oracle, backend):
    with ta.config(plan_for="tpu-v5e"):
        assert_like_duckdb(oracle, ["d * e", "e / 0", "isnan(d)", "d::FLOAT"], mixed_table(), "gather")


@st.composite
def decimal_columns(draw):
    precision = draw(st.sampled_from([1, 4, 9, 10, 18, 19, 28, 37, 38]))
    scale, most = draw(st.integers(0, min(precision, 19))), 10 ** draw(st.integers(1, precision)) - 1
    integers = st.integers(-most, most) | st.sampled_from([most, -most, (most + 1) // 2, -(most + 1) // 2])
    return decimals(precision, scale, *draw(st.lists(integers, min_size=6, max_size=6)))


@examples(25)
@given(decimal_columns(), decimal_columns(), st.integers(-3, 12))
def test_any_decimals(oracle, a, b, digits):
    """DuckDB fails if an operand overflows on the way, so only the rows that it answers are compared."""
    expressions = [
        "a + b",
        "a - b",
        "a * b",
        "a < b",
        "a = b",
        "floor(a)",
        "ceil(a)",
        "a::VARCHAR",
        "a::BIGINT",
    ]
    expressions += [f"round(a, {digits})", f"a::DECIMAL({b.type.precision}, {b.type.scale})"]
    whole = max(one.type.precision - one.type.scale for one in (a, b))
    if whole + max(a.type.scale, b.type.scale) <= 38:
        expressions.append("a % b")
    with ta.config(backend="numpy"):
        assert_like_duckdb(oracle, expressions, pa.table({"id": range(6), "a": a, "b": b}))


@examples(10)
@given(st.integers(-(10**8), 10**8), st.integers(1, 400), st.integers(-30, 30))
def test_any_dates(oracle, first, step, months):
    days = pa.array(first // step + np.arange(800, dtype=np.int32) * step, pa.int32()).view(pa.date32())
    fields = "year", "quarter", "month", "day", "week", "isoyear", "dow", "doy", "century"
    expressions = [f"extract({field} FROM day)" for field in fields]
    expressions += ["last_day(day)", "date_trunc('week', day)", f"day + INTERVAL ({months}) MONTH"]
    with ta.config(backend="numpy"):
        assert_like_duckdb(oracle, expressions, pa.table({"id": range(800), "day": days}))


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y %j", "%d/%m/%y", "%I", "%a, %-d %b %Y %I:%M %p %z", "%X.%g"])
def test_strptime(oracle, form):
    texts = [
        "20240229",
        "20230229",
        "202411",
        "2024131",
        "2024 366",
        "2023 366",
        "5/3/68",
        "5/3/69",
        "12",
        "0",
    ]
    texts += [" Fri,  05 JAN 2024 12:02 am -0330 ", "10:11:12.5", "10:11:12.1234", "10:11:61.0", "", None]
    assert_like_duckdb(
        oracle, [f"try_strptime(x, '{form}')"], pa.table({"id": range(len(texts)), "x": texts})
    )


@examples(25)
@given(st.lists(st.sampled_from(["%", "%", "_", "ab", "aba", "é", "b.a", "abéab"]), max_size=5).map("".join))
def test_any_pattern_on_many_texts(oracle, pattern):
    """So many that their bytes are scanned at once, where a word may straddle two of them."""
    with ta.config(backend="numpy"):
        expressions = [f"x LIKE '{pattern}'", f"x LIKE '%{pattern}%'", f"contains(x, '{pattern.strip('%')}')"]
        assert_like_duckdb(oracle, expressions, many_texts())


@functools.cache
def many_texts():
    generator = random.Random(0)
    texts = ["".join(generator.choices("aabbé.", k=generator.randrange(24))) for _ in range(5000)]
    return pa.table({"id": range(5001), "x": [None, *texts]})


@pytest.mark.parametrize("zone", ["America/New_York", "Australia/Lord_Howe", "Asia/Kolkata"])
def test_a_time_is_read_in_its_own_zone(backend, zone):
    """Every half hour round the changes of the clocks, and a month before them."""
    starts = times(
        "2024-03-10", "2024-04-06", "2024-10-05", "2024-11-03", "2024-02-10", "2024-10-03", "1965-07-01"
    )
    moments = [start + dt.timedelta(minutes=30 * n) for start in starts for n in range(48)]
    table = pa.table({"id": range(len(moments)), "z": pa.array(moments, pa.timestamp("us", zone))})
    expressions = ["hour(z)", "minute(z)", "day(z)", "z::DATE", "z::TIMESTAMP", "z::VARCHAR", "epoch(z)"]
    expressions += ["date_trunc('day', z)", "date_trunc('month', z)", "date_trunc('minute', z)"]
    expressions += ["z + INTERVAL 1 MONTH", "z - INTERVAL 5 HOUR", "strftime(z, '%d %H:%M %z %Z')"]
    with duckdb.connect(config={"threads": 1}) as oracle:
        assert_like_duckdb(oracle.execute(f"SET TimeZone = '{zone}'"), expressions, table, "gather")


def values_of(expression, where="true"):
    return ours([expression], mixed_table(), where)[0].to_arrow().to_pylist()


def test_an_operand_that_settles_a_row_hides_the_others_errors():
    assert values_of("n <> 0 AND 6 // n > 0", "n = 0") == values_of("6 // n > 0 AND n <> 0", "n = 0")
    assert set(values_of("n <> 0 AND 6 // n > 0", "n = 0")) == {False}
    assert set(values_of("n = 0 OR 6 % n = 0", "n = 0")) == {True}
    with pytest.raises(ValueError, match="division by zero"):
        values_of("n = 0 AND 6 // n > 0")


def test_narrow_integers_have_64_bits_in_arithmetic():
    assert values_of("t * t - u + i * n") == values_of("t::BIGINT * t - u + i::BIGINT * n")
    assert 127 * 127 in values_of("t * t")


def test_nanoseconds_compare_with_times_beyond_their_range():
    assert set(values_of("ns < DATE '9999-12-31' AND ns > '1000-01-01'")) == {True, None}


def test_a_double_is_rounded_by_its_exact_value(backend):
    values = (np.arange(-2000, 2000) * 10 + 5) / 1000
    (found,) = ours(["round(x, 2)"], pa.table({"x": values}), strategy="gather")
    assert found.to_arrow().to_pylist() == [
        float(Decimal(one).quantize(Decimal("0.01"), "ROUND_HALF_UP")) for one in values.tolist()
    ]


def test_the_clock_moves_on_in_a_kept_plan():
    table = db.lazy(pa.table({"x": [1]})).persist()
    first, second = (db.sql("SELECT now() AS t FROM given", given=table).t[0] for _ in range(2))
    assert first < second <= dt.datetime.now(dt.UTC)


def test_nan_is_not_null():
    table = pa.table({"x": [1.0, NAN, None]})
    counts = db.sql("SELECT count(x), count(x - x), count(sqrt(-x)) FROM t", t=table)
    assert counts.iloc[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("column", ["n", "e", "m", "k", "x", "day"])
def test_long_lists(oracle, backend, column):
    literals = {
        "n": lambda n: f"{n - 20}",
        "e": lambda n: f"{n / 10 - 3:.1f}e0",
        "m": lambda n: f"{n / 100:.2f}",
        "k": lambda n: f"{10**25 + n}",
        "x": lambda n: f"'{'abc'[: n % 4]}{n // 4 or ''}'",
        "day": lambda n: f"'{dt.date(2024, 2, 1) + dt.timedelta(n)}'",
    }
    items = [literals[column](n) for n in (*range(0, 40, 3), *range(33))]
    branches = " ".join(f"WHEN {item} THEN {'NULL' if n == 1 else n}" for n, item in enumerate(items))
    expressions = [
        f"{column} IN ({', '.join(items)})",
        f"{column} NOT IN ({', '.join(items)}, NULL)",
        " OR ".join(f"{column} = {item}" for item in items) + " OR o",
        f"CASE {column} {branches} ELSE t END",
    ]
    assert_like_duckdb(oracle, expressions, mixed_table(), "gather")


def test_other_literals_compile_nothing(framework):
    table = db.lazy(mixed_table().select(["n", "s", "x", "ts", "e"]).to_pandas()).persist()
    query = """
        SELECT n * $1 + 1, s * $2, e / $3, x LIKE $4, year(ts + INTERVAL ($1) DAY)
        FROM t WHERE x <> $5 AND n NOT IN ($1, 99) AND ts > $6
    """
    db.sql(query, t=table, params=[3, Decimal("1.5"), 2.0, "a%", "abc", "1960-01-01"], strategy="gather")
    with ta.profile() as profile:
        db.sql(query, t=table, params=[4, Decimal("2.7"), 0.3, "%b_", "zz", "1961-05-05"], strategy="gather")
    assert profile.steps and not any(step.compiled for step in profile.steps)


def test_bounds_spare_checks_and_width():
    prices = chunks.encode(decimals(15, 2, 90_000, 10_000_000))
    rates = chunks.encode(decimals(15, 2, 0, 10))
    price, rate = Ref("price", prices.type), Ref("rate", rates.type)
    net = functions.call("mul", price, functions.call("sub", functions.literal(1), rate))
    column = functions.Evaluator({price: prices, rate: rates}.get).value(net)
    assert functions.can_fail(net) and not column.faults
    assert [word.dtype for word in column.data.words] == [np.int32]


def test_work_on_a_large_dictionary_is_a_host_step():
    with ta.profile() as profile:
        db.sql("SELECT count(*) FROM t WHERE x LIKE '%aba%b'", t=many_texts())
    assert [step.strategy for step in profile.steps if step.operation == "db.text"] == ["host"]


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("x + 1", TypeError, r"add cannot take \(VARCHAR, INTEGER\)"),
        ("length(n)", TypeError, r"length cannot take \(INTEGER\)"),
        ("day = n", TypeError, "cannot compare DATE with INTEGER"),
        ("coalesce(x, n)", TypeError, "cannot combine VARCHAR with INTEGER"),
        ("coalesce(iv, '1 month')", TypeError, "cannot combine"),
        ("day::INT", TypeError, "cannot cast DATE to INTEGER"),
        ("year(n)", TypeError, "needs times"),
        ("round(m, n)", TypeError, "constant whole number"),
        ("w * w * w * w", TypeError, "40 decimal places"),
        ("x LIKE 'a!' ESCAPE '!'", ValueError, "ends with its escape"),
        ("regexp_matches(x, '(')", ValueError, "not a regular expression"),
        ("repeat(x, 1000000000)", ValueError, "the limit is"),
        ("strftime(ts, '%Q')", ValueError, "does not know %Q"),
        ("strptime(x, '%U')", ValueError, "does not know %U"),
        ("regexp_split_to_array(x, '^a')", ValueError, "an anchor"),
        ("regexp_extract_all(x, '(z)?b', 1)", ValueError, "empty matches"),
        ("TRY_CAST(n || ' months' AS INTERVAL)", ta.UnsupportedError, "intervals such as"),
        ("sum(n) EXPORT_STATE", ta.UnsupportedError, "EXPORT_STATE"),
        ("~n + 1", ValueError, "put parentheses"),
        ("printf('%q', n)", ta.UnsupportedError, "the format %q"),
        ("format('{0.real}', n)", ta.UnsupportedError, "the format"),
        ("regexp_replace(x, 'a', '\\1')", ValueError, "a group's number"),
        ("ts AT TIME ZONE 'Mars'", ValueError, "no time zone 'Mars'"),
        ("'soon'::DATE", ValueError, "cannot read the text 'soon' as DATE"),
        ("TRY_CAST(if(o, 'infinity', x) AS DATE)", ValueError, "cannot read 'infinity'"),
        ("TRY_CAST('0044-03-15 (BC)' AS TIMESTAMP)", ValueError, "a year BC"),
        ("INTERVAL '1 eon'", ValueError, "INTERVAL"),
        ("date_trunc('dow', ts)", ValueError, "Choose from"),
        ("INTERVAL 1 MONTH / 2", ta.UnsupportedError, "multiplied by an integer"),
        ("ts + if(o, INTERVAL '1 month 1 day', iv)", ta.UnsupportedError, "both months and days"),
    ],
)
def test_mistakes_are_named(expression, error, message):
    with pytest.raises(error, match=message):
        values_of(expression)
