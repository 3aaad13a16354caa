"""Encoding keys, on several threads and in short blocks."""

import gc
import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.db.helpers import POOLS, column, examples
from tpuapps import db
from tpuapps.db.columns import chunks, dictionaries, statistics, threads, words
from tpuapps.db.pandas import keys


@pytest.fixture
def short_shares(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 3)
    monkeypatch.setattr(threads, "_SHORTEST_SHARE", 500)
    monkeypatch.setattr(threads, "_CACHED_ROWS", 300)
    monkeypatch.setattr(words, "_BLOCK_ROWS", 128)


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("rows", [0, 7, 6000])
def test_codes_are_equal_where_pandas_finds_the_values_equal(name, rows, short_shares):
    series = column(name, rows, np.random.default_rng(rows))
    found = keys.encode(series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array)
    np.testing.assert_array_equal(pd.factorize(found.codes)[0], series.factorize(use_na_sentinel=False)[0])
    pd.testing.assert_series_equal(pd.Series(found.labels(found.codes), dtype=series.dtype), series)


@examples(40)
@given(
    prefix=st.sampled_from(["", "id", "é00000", "a long prefix"]),
    digits=st.integers(1, 9),
    stray=st.sampled_from([(), (None,), ("",), ("short", "longer than that"), "shifted", "other prefix"]),
    cuts=st.lists(st.integers(0, 4000), max_size=2),
    type_=st.sampled_from([pa.string(), pa.large_string()]),
)
def test_text_gets_codes_in_order_of_appearance(prefix, digits, stray, cuts, type_, short_shares):
    texts = [f"{prefix}{n:0{digits}}"[: len(prefix) + digits] for n in np.arange(4003) * 7919 % 211]
    if stray == "shifted":  # the lengths still add up
        texts[2500:2502] = texts[2500][:-1], texts[2500][-1] + texts[2501]
    elif stray == "other prefix":
        texts[2500] = texts[2500].replace("id", "no").replace("é", "è")
    else:
        texts[2500 : 2500 + len(stray)] = stray
    whole, ends = pa.array(texts, type_)[3:], [0, *sorted(cuts), 4000]
    codes, found = dictionaries.encode(pa.chunked_array(whole[a:b] for a, b in itertools.pairwise(ends)))
    assert found.to_pylist() == list(dict.fromkeys(texts[3:]))
    assert found.take(codes).equals(whole)


@pytest.mark.parametrize("stray", [3, 128, -1, 2**40])
def test_a_value_that_the_sample_misses_is_not_cut_short(stray):
    values = np.arange(70_000) % 100
    values[np.setdiff1d(np.arange(69_000, 70_000), statistics.sample_rows(70_000))[0]] = stray
    data = chunks.encode(pa.array(values)).data
    assert (data.low, data.high) == (values.min(), values.max())
    np.testing.assert_array_equal(data.words[0].value[:70_000], values)


def test_equal_objects_at_other_addresses_share_a_code(short_shares):
    objects = np.array(["".join(["a", "b"]), "".join(["a", "b"]), None, float("nan"), "c"] * 1000, object)
    assert keys.survey(objects).method == "hash"
    assert keys.encode(objects).codes.tolist() == [0, 0, 1, 1, 2] * 1000


def test_a_few_common_values_do_not_hide_many_rare_ones():
    values = np.where(np.arange(400_000) % 2, 0, np.arange(400_000) << 30)
    assert keys.survey(values).method is None


@pytest.mark.parametrize("dtype", ["string[pyarrow]", "string[python]", object, "category"])
def test_a_changed_frame_never_gives_a_stale_answer(dtype):
    frame = pd.DataFrame({"k": pd.Series(list("abab"), dtype=dtype), "n": [0, 1, 0, 1], "v": [1, 2, 4, 8]})

    def answers():
        sums = [frame.groupby(key, observed=True)["v"].sum().to_dict() for key in ("k", "n")]
        return sums, frame["k"].isin(["a"]).tolist(), len(frame.merge(frame, on="k"))

    for change in (
        lambda: None,
        lambda: frame.loc.__setitem__((1, "k"), "a"),
        lambda: frame["k"].array.__setitem__(0, "b") if dtype != object else None,
        lambda: frame.iloc.__setitem__((2, slice(1, 3)), 5),
        lambda: frame.__setitem__("k", frame["k"].array[::-1]),
    ):
        change()
        with db.accelerate(0):
            ours = answers()
        assert ours == answers()


def test_a_query_on_a_changed_frame_reads_its_text_anew():
    frame = pd.DataFrame({"k": pd.array(["b", None, "a"] * 2000, "string[pyarrow]")})
    for value in ("b", "c", None):
        frame.loc[0, "k"] = value
        found = db.sql("SELECT k, COUNT(*) FROM t WHERE k IS NOT NULL GROUP BY k", t=frame)
        assert dict(found.to_numpy()) == frame["k"].value_counts().to_dict()


def test_the_codes_of_text_last_as_long_as_its_array():
    values = pd.array(["a", "b", "a"], "string[pyarrow]")
    assert keys.encode(values).codes is keys.encode(values).codes
    gc.collect()
    held = len(dictionaries._remembered)
    del values
    gc.collect()
    assert len(dictionaries._remembered) == held - 1
