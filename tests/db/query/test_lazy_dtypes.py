"""Every kind of dtype through the operators, methods, group-bys and joins of `db.lazy`, against pandas."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tpuapps as ta
from tests.db.query.helpers import IS_PANDAS_3, assert_like_pandas
from tpuapps import db

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::RuntimeWarning")

WORDS = ["a", None, "Bé ", "", "a"]
TIMES = pd.to_datetime(["2020-02-29 13:14:15", None, "1969-12-31 23:59:59", "2021-10-31 12:00:00", None])
PRICES = [Decimal("1.10"), None, Decimal("-0.05"), Decimal("3.00"), Decimal("1.10")]
DAYS = [datetime.date(2020, 1, 1), None, datetime.date(1960, 5, 5), datetime.date(2020, 1, 1), None]
TABLE = pd.DataFrame(
    {
        "int8": np.int8([0, 100, -128, 3, 100]),
        "int64": [0, 2**62, -7, 3, 0],
        "uint64": np.array([0, 2**64 - 1, 7, 3, 0], np.uint64),
        "float64": [0, np.nan, -2.5, np.inf, 0],
        "float32": np.float32([0.1, np.nan, -2.5, 2, 0.1]),
        "bool": [True, False, True, False, True],
        "Int16": pd.array([0, None, -7, 3, 0], "Int16"),
        "Float64": pd.array([0, None, -2.5, 3, 0], "Float64"),
        "boolean": pd.array([True, None, False, True, True]),
        "arrow": pd.array([1, None, -7, 3, 1], "int64[pyarrow]"),
        "text": WORDS,
        "object": pd.Series(WORDS, dtype=object),
        "string": pd.array(WORDS, "string"),
        "arrow_text": pd.array(WORDS, pd.ArrowDtype(pa.string())),
        "category": pd.Categorical(["a", None, "z", "m", "a"], ["z", "m", "a", "q"], ordered=True),
        "intervals": pd.cut([1, np.nan, 3, 4, 1], 2),
        "time": TIMES,
        "zoned": TIMES.tz_localize("Europe/Oslo").as_unit("ms"),
        "span": pd.to_timedelta(["1.5s", None, "-3 days 1h", "0s", "1.5s"]),
        "decimal": PRICES,
        "date": DAYS,
        "period": TIMES.to_period("M"),
        "g": [2, 1, 2, 0, 2],
    }
)
NUMBERS = "int8 int64 uint64 float64 float32 Int16 Float64"
TEXTS = "text object string arrow_text category"
ON_DEVICE = {
    "ring": (f"{NUMBERS} arrow", lambda x, t: (x * x + 1) * 3 - abs(x)),
    "quotient": (NUMBERS, lambda x, t: x / x),
    "floor division": ("int8 int64 Int16", lambda x, t: x // -3 + x % 5),
    "order": (f"{NUMBERS} arrow decimal", lambda x, t: (x > -0.05) & ~(x >= 3) | (x != x)),
    "isin": (f"{NUMBERS} arrow", lambda x, t: x.isin([0, 3])),
    "where": (f"{NUMBERS} bool time", lambda x, t: x.where(t.g > 0)),
    "where nothing changes": ("int8 bool", lambda x, t: x.where(t.g >= 0)),
    "clip": ("int64 float64 Int16", lambda x, t: x.clip(2, 0)),
    "round": ("float64 float32 Float64", lambda x, t: x.fillna(0.25).round(1)),
    "astype": ("int64 float32 Int16", lambda x, t: x.fillna(1).astype("int8")),
    "ufuncs": ("int64 float64 float32", lambda x, t: np.maximum(np.sqrt(x), 1) + np.isnan(x)),
    "weekday": ("time zoned", lambda x, t: x.dt.day_of_week),
    "times": ("time zoned", lambda x, t: (x + pd.Timedelta("1ms") - x).dt.total_seconds()),
    "steps": ("time span", lambda x, t: x.dt.ceil("h")),
    "time and text": ("time zoned", lambda x, t: x > "2020-02-29 13:14:15"),
    "dates": ("date", lambda x, t: x < datetime.date(2020, 1, 1)),
    "decimals": ("decimal", lambda x, t: x * (1 - x) + Decimal("0.001")),
}
ON_HOST = {
    "zero divisor": ("int8 Int16", lambda x, t: 7 // x),
    "len": (TEXTS, lambda x, t: x.str.len()),
    "contains": (TEXTS, lambda x, t: x.str.upper().str.contains("A|É", na=True)),
    "map": ("text int64 float64 category", lambda x, t: x.map({"a": 1, 0: 2})),
    "replace": ("text int64 float64", lambda x, t: x.replace([0, np.inf], np.nan)),
    "categories": ("text Int16 time", lambda x, t: x.astype("category")),
    "as text": ("int64 float64 time", lambda x, t: x.astype(str)),
    "strftime": ("time zoned", lambda x, t: x.dt.strftime("%Y %H")),
    "order of categories": ("category", lambda x, t: x > "m"),
}


def on_each(names, formula):
    columns = {name: lambda t, name=name: formula(t[name], t) for name in names.split()}
    return lambda t: t.assign(**columns)[list(columns)]


def assert_planned(chain):
    """No step may need whole frames. Gives the reasons of the calls on the host."""
    with ta.config(backend="numpy"), ta.profile() as profile:
        assert_like_pandas(chain, TABLE)
    assert not [step for step in profile.steps if step.operation.startswith(("db.lazy", "db.groupby"))]
    return [step.reason for step in profile.steps if step.strategy == "host"]


@pytest.mark.parametrize("name", ON_DEVICE)
def test_operations_that_need_no_host(name):
    # pandas 2 keeps NaN apart from the nulls of its nullable floats, and compares it itself.
    assert assert_planned(on_each(*ON_DEVICE[name])) == [] or not IS_PANDAS_3


def test_those_operations_as_tensor_programs(framework, target):
    def chain(t):
        for name in ("ring", "floor division", "order", "astype", "weekday"):
            columns, formula = ON_DEVICE[name]
            t = t.assign(**{f"{name} {x}": formula(t[x], t) for x in columns.split()[:3]})
        return t

    assert_like_pandas(chain, TABLE)


@pytest.mark.parametrize("name", ON_HOST)
def test_operations_on_the_host_need_no_whole_frames(name):
    assert_planned(on_each(*ON_HOST[name]))


def test_a_result_of_mixed_objects_needs_whole_columns():
    chain = on_each("int64 text", lambda x, t: x.where(t.g > 0, datetime.time(1)))
    assert_like_pandas(chain, TABLE)
    with ta.config(strict=True), pytest.raises(ta.UnsupportedError, match=r"where of int64 .* needs whole"):
        chain(db.lazy(TABLE)).collect()


@pytest.mark.parametrize("name", TABLE.columns[:-1])
def test_any_dtype_is_a_key(name):
    table = TABLE[[name, "g"]].assign(n=np.arange(5))
    with ta.config(backend="numpy"):
        assert_like_pandas(lambda t: t.sort_values(name, ascending=False, kind="stable"), table)
        assert_like_pandas(lambda t: t.drop_duplicates(name, keep="last").dropna(), table)
        assert_like_pandas(lambda t: t.groupby([name, "g"], observed=False).n.agg(["sum", "max"]), table)
        assert_like_pandas(lambda t: t.query("n > 0").reset_index(), table.set_index(name))
        for how in ("left", "outer"):
            assert_like_pandas(lambda a, b: a.merge(b, on=name, how=how), table[:4], table.iloc[[4, 1, 0, 4]])  # noqa: B023


@pytest.mark.parametrize("name", [*NUMBERS.split(), "bool", "boolean", "arrow"])
def test_reductions_of_numbers(name):
    functions = [
        "sum",
        "count",
        "size",
        "mean",
        "min",
        "max",
        "var",
        "std",
        "first",
        "last",
        "any",
        "all",
        "nunique",
        "median",
    ]
    assert_planned(lambda t: t.groupby("g")[name].agg(functions))


def test_reductions_of_other_dtypes():
    functions = {
        **{name: ["min", "last", "nunique"] for name in ("string", "category", "zoned", "span")},
        **{"decimal": ["sum", "first"], "period": ["count", "nunique"]},
    }
    assert_planned(lambda t: t.groupby("g").agg(functions))


@pytest.mark.parametrize("late", [7, None, Decimal("0.125")], ids=repr)
@pytest.mark.parametrize("usual", ["a", Decimal("1.5")], ids=repr)
def test_one_odd_object_among_many(usual, late):
    table = pd.DataFrame({"x": pd.Series([usual] * 1001 + [late] + [usual] * 1000, dtype=object)})
    assert_like_pandas(lambda t: t.loc[lambda t: t.x != usual], table)


@pytest.mark.parametrize(
    ("left", "right"),
    [([3, 2**40], [5, 2**40]), ([2.0, np.inf], [0.0, 4.0]), ([1e300, 1.0], [1e300, -1.0])],
    ids=["wraps", "gives NaN", "overflows"],
)
def test_a_product_across_a_join_that_is_no_product_of_sums(left, right):
    def chain(a, b):
        return a.merge(b).assign(x=lambda t: t.v * t.w).groupby(["g", "h"]).x.agg(["sum", "count", "mean"])

    a, b = pd.DataFrame({"k": 0, "g": 0, "v": left}), pd.DataFrame({"k": 0, "h": [0, 1], "w": right})
    with ta.config(backend="numpy"):
        assert_like_pandas(chain, a, b, strategies=["matmul", "gather"])


@pytest.mark.parametrize("dtype", [int, float])
def test_a_product_across_a_join_builds_no_pairs(dtype):
    side = pd.DataFrame({"k": 0, "g": np.arange(100_000) % 2, "v": np.full(100_000, 3, dtype)})
    pairs = db.lazy(side).merge(side, on="k").assign(x=lambda t: t.v_x * t.v_y)
    assert pairs.groupby(["g_x", "g_y"]).x.sum().collect().tolist() == [9 * 50_000**2] * 4


def test_a_row_without_a_partner_is_not_converted():
    a, b = pd.DataFrame({"k": [1, 2], "v": [1.5, np.nan]}), pd.DataFrame({"k": [1, 1], "h": 0})

    def rows(a, b):
        return a.merge(b).assign(x=lambda t: t.v.astype(int))

    assert_like_pandas(lambda a, b: rows(a, b).groupby("h").x.sum(), a, b, strategies=["matmul"])
    assert_like_pandas(lambda a, b: rows(a, b).query("x > 0").groupby("h").size(), a, b)
    with pytest.raises(ValueError, match="missing value cannot become int64"):
        db.lazy(a).v.astype(int).collect()
