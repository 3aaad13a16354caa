"""Columns of every usual dtype, and the comparison with pandas."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, settings

import tpuapps as ta

PANDAS_3 = int(pd.__version__.split(".")[0]) >= 3
TIMES = [
    "2020-01-02 03:04:05.5",
    None,
    "1960-01-01 00:00:00.0",
    "2020-01-01 00:00:00.0",
    "2031-07-01 12:00:00.0",
]

POOLS = {
    "int8": pd.Series([-128, -1, 0, 100, 127], dtype="int8"),
    "int16": pd.Series([1992, 1993, 1997, 1998, 2000], dtype="int16"),
    "int32": pd.Series([0, 5, -300, 2**31 - 1, 7], dtype="int32"),
    "int64": pd.Series([0, 1, 2, 3, 7]),
    "wide": pd.Series([-(2**40), 0, 2**53 + 1, 2**53, 2**62]),
    "uint8": pd.Series([0, 1, 200, 255, 3], dtype="uint8"),
    "uint32": pd.Series([0, 1, 2**32 - 1, 2**31, 3], dtype="uint32"),
    "uint64": pd.Series([2**64 - 1, 2**63, 0, 1, 5], dtype="uint64"),
    "bool": pd.Series([False, True, False, True, True]),
    "float32": pd.Series([-0.5, np.nan, 5.25, 0.0, 1024.0], dtype="float32"),
    "float64": pd.Series([-0.125, np.nan, 5.0, -0.0, 1e6]),
    "Int8": pd.Series([5, None, 0, 127, -3], dtype="Int8"),
    "UInt64": pd.Series([5, None, 0, 2**40, 1], dtype="UInt64"),
    "Float32": pd.Series([0.5, None, 0, -2.25, 8], dtype="Float32"),
    "boolean": pd.Series([True, None, False, True, False], dtype="boolean"),
    "object": pd.Series(["b", np.nan, "a", "", "é"], dtype=object),
    "words": pd.Series(["b", "c", "a", "", "é"], dtype=object),
    "str": pd.Series(["b", np.nan, "a", "", "é"]),
    "string": pd.Series(["b", None, "c", "", "B"], dtype="string[pyarrow]"),
    "category": pd.Series(["c", None, "a", "b", "a"], dtype=pd.CategoricalDtype(["c", "z", "b", "a"])),
    "ordered": pd.Series([3, None, 1, 2, 3], dtype=pd.CategoricalDtype([3, 2, 1], ordered=True)),
    "datetime": pd.Series(pd.to_datetime(TIMES)).astype("datetime64[ns]"),
    "zoned": pd.Series(pd.to_datetime(TIMES, utc=True).tz_convert("Asia/Tokyo").as_unit("ms")),
    "timedelta": pd.Series(pd.to_timedelta([5, None, -3, 0, 86400], unit="s")),
    "arrow int": pd.Series([5, None, 0, -7, 2], dtype="int32[pyarrow]"),
    "arrow float": pd.Series([0.5, None, 0, -7, 2], dtype="double[pyarrow]"),
    "arrow time": pd.Series(pd.to_datetime(TIMES)).astype("timestamp[us][pyarrow]"),
}
if not PANDAS_3:
    del POOLS["arrow time"]  # pandas 2 takes its nulls for times in a median, and cannot sort them in a merge


def examples(count):
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow, HealthCheck.differing_executors]
    return settings(max_examples=count, deadline=None, derandomize=True, suppress_health_check=checks)


def column(name, rows, random):
    """`rows` values from a pool, often from only a part of it."""
    choices = random.choice(5, random.integers(1, 8))
    return POOLS[name].take(random.choice(choices, rows)).reset_index(drop=True)


def assert_equal(ours, expected):
    assert type(ours) is type(expected)
    is_frame = isinstance(expected, pd.DataFrame)
    dtypes = list(expected.dtypes) if is_frame else [expected.dtype]
    exact = not any(dtype.kind == "f" for dtype in dtypes)
    narrow = any(str(dtype).lower() == "float32" for dtype in dtypes)
    tolerance = {} if exact else {"rtol": 1e-5 if narrow else 1e-11, "atol": 0}
    compare = pd.testing.assert_frame_equal if is_frame else pd.testing.assert_series_equal
    compare(ours, expected, check_exact=exact, **tolerance)


def check(ours, theirs, *, on_tensors=True):
    """Call both: they give the same or raise alike. Returns the steps that `ours` ran."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas' notes on its own future
        try:
            expected = theirs()
        except (TypeError, ValueError, LookupError, NotImplementedError) as error:
            with pytest.raises((type(error), ta.UnsupportedError)):
                ours()
            return []
        with ta.profile() as profile:
            result = ours()
    assert_equal(result, expected)
    if on_tensors:
        assert profile.steps
        assert "host" not in {step.strategy for step in profile.steps}, profile
    return profile.steps
