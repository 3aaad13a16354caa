import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuapps.db.pandas import keys

POOLS = {
    "int8": pd.Series([-128, -1, 0, 127], dtype="int8"),
    "uint8": pd.Series([0, 1, 200, 255], dtype="uint8"),
    "years": pd.Series([1992, 1993, 1997, 1998]),
    "wide": pd.Series([-(2**63), 0, 2**53 + 1, 2**63 - 1]),
    "top": pd.Series([2**64 - 9, 2**64 - 3, 2**64 - 2, 2**64 - 1], dtype="uint64"),
    "sparse": pd.Series([0, 5, 300, 60_000], dtype="int32"),
    "bool": pd.Series([False, True, False, True]),
    "float": pd.Series([-0.5, np.nan, 5.0, 2.0**53]),
    "nullable": pd.Series([5, None, 0, 2**53], dtype="Int64"),
    "object": pd.Series(["b", np.nan, "a", ""], dtype=object),
    "string": pd.Series(["b", None, "c", ""], dtype="string[pyarrow]"),
    "category": pd.Series(["c", None, "a", "b"], dtype=pd.CategoricalDtype(["c", "z", "b", "a"])),
    "time": pd.Series(pd.to_datetime(["2020-01-02", None, "1960-01-01", "2020-01-01"], utc=True)),
}


def draw_column(data, name, rows):
    picks = data.draw(st.lists(st.integers(0, 3), min_size=rows, max_size=rows))
    return POOLS[name].take(picks).reset_index(drop=True)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.data(),
    st.lists(st.sampled_from(list(POOLS)), min_size=1, max_size=3),
    st.integers(0, 8),
    st.booleans(),
)
def test_codes_follow_pandas_groups_and_give_back_the_keys(data, names, rows, dropna):
    columns = [draw_column(data, name, rows) for name in names]
    groups = keys.encode(columns, dropna=dropna)
    kept = groups.codes >= 0
    expected = pd.Series(0, index=range(rows)).groupby(columns, dropna=dropna, observed=True).ngroup()
    assert np.unique(groups.codes[kept], return_inverse=True)[1].tolist() == expected.dropna().tolist()
    assert (groups.codes < groups.count).all()
    for column, labels in zip(columns, groups.labels(groups.codes[kept]), strict=True):
        pd.testing.assert_series_equal(
            pd.Series(labels, dtype=labels.dtype), column[kept].reset_index(drop=True)
        )


def test_samples_tell_distinct_sorted_and_unique_keys():
    shuffled = np.random.default_rng(0).permutation(1_000_000)
    assert 500 < keys.sampled_distinct(shuffled % 1000 * 1000) < 2000
    assert keys.sampled_distinct(shuffled) > 500_000
    assert [keys.seems_unique(column) for column in (shuffled, shuffled & -2)] == [True, False]
    assert [keys.seems_sorted(column) for column in (shuffled, np.arange(5000) // 7)] == [False, True]


def test_a_negative_key_that_the_sample_misses_is_found():
    column = np.arange(10_000) % 50
    column[1] = -3
    groups = keys.encode([column])
    assert groups.labels(groups.codes)[0].tolist() == column.tolist()
    assert groups.codes.min() == 0
