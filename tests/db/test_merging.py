import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.calls import HOWS
from tests.db.helpers import PANDAS_3, check
from tpuapps import db
from tpuapps.db.pandas import plans

STRATEGIES = ["matmul", "gather", "sort"]
LEFT = pd.DataFrame({"k": [3, 1, 3, 2]})
RIGHT = pd.DataFrame({"k": [3, 2, 3], "w": [7, 8, 9]})


@pytest.fixture(params=STRATEGIES)
def strategy(request, backend):
    return request.param


def compare(left, right, strategy, **options):
    steps = check(
        lambda: db.merge(left, right, strategy=strategy, **options), lambda: pd.merge(left, right, **options)
    )
    used = {step.strategy.replace("hash", "gather") for step in steps if step.operation == "db.join"}
    assert strategy in used or strategy == "auto" or left.empty or right.empty
    return db.merge(left, right, strategy=strategy, **options)


def test_row_order_with_duplicate_keys(strategy):
    orders = {
        "inner": [7, 9, 7, 9, 8],
        "left": [7, 9, np.nan, 7, 9, 8],
        "right": [7, 7, 8, 9, 9],
        "outer": [np.nan, 8, 7, 9, 7, 9],
    }
    for how, expected in orders.items():
        np.testing.assert_array_equal(compare(LEFT, RIGHT, strategy, how=how)["w"], expected)


def test_nulls_match_and_categories_join_by_value(strategy):
    assert (
        len(compare(pd.DataFrame({"k": [1, np.nan, np.nan]}), pd.DataFrame({"k": [np.nan, 1]}), strategy))
        == 3
    )
    left = pd.DataFrame({"k": pd.Categorical(["x", "y"]), "v": [1, 2]})
    right = pd.DataFrame({"k": pd.Categorical(["y", "z"]), "w": [3, 4]})
    assert compare(left, right, strategy).to_numpy().tolist() == [["y", 2, 3]]


def test_large_integers_match_as_in_pandas(strategy):
    left = pd.DataFrame({"k": [2**53 + 1, 2**53]})
    assert len(compare(left, left[:1], strategy)) == 1
    compare(left, pd.DataFrame({"k": np.array([2**53 + 1, 5], np.uint64)}), strategy)


def test_dtypes_of_unmatched_and_empty_results(strategy):
    right = pd.DataFrame({"k": [1], "n": [5], "f": [True]})
    for keys, how, dtypes in [([1, 2], "left", "ifO"), ([1, 1], "left", "iib"), ([2, 2], "inner", "iib")]:
        result = compare(pd.DataFrame({"k": keys}), right, strategy, how=how)
        assert "".join(dtype.kind for dtype in result.dtypes) == dtypes


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("how", HOWS)
def test_every_way_to_name_keys(strategy, how):
    random = np.random.default_rng(0)
    left, right = (
        pd.DataFrame(
            {"a": random.integers(9, size=rows), "b": random.choice(list("xyz"), rows), "v": range(rows)}
        )
        for rows in (60, 25)
    )
    before, on = (left.copy(), right.copy()), ["a", "b"]
    with ta.config(backend="numpy"):
        for sort in (True, False) if PANDAS_3 else (True,):
            options = {"how": how, "sort": sort}
            compare(left, right, strategy, on=on, suffixes=("", "_r"), indicator=True, **options)
            compare(left, right, strategy, left_on="a", right_on="v", validate="m:1", **options)
            compare(left, right.set_index(on), strategy, left_on=on, right_index=True, **options)
            compare(
                left.set_index(on),
                right.set_index(on),
                strategy,
                left_index=True,
                right_index=True,
                **options,
            )
            compare(left[:0], right, strategy, on=on, **options)
        compare(left, right, strategy, how="cross")
    pd.testing.assert_frame_equal(left, before[0])
    pd.testing.assert_frame_equal(right, before[1])


@pytest.mark.parametrize("repeats", [1, 2])
def test_products_serve_any_number_of_keys(repeats, monkeypatch):
    monkeypatch.setattr(plans, "PRODUCT_CODES", 16)
    left, right = (
        pd.DataFrame({"k": np.arange(70) << 40}),
        pd.DataFrame({"k": np.arange(90, 20, -2).repeat(repeats) << 40}),
    )
    with ta.config(backend="numpy"):
        compare(left, right.reset_index(), "matmul", how="left")


def test_flights_with_planes(framework, data):
    folder = data / "tables/nycflights13"
    flights = pd.read_csv(folder / "flights.csv.gz", usecols=["tailnum", "distance"], nrows=50_000)
    compare(flights, pd.read_csv(folder / "planes.csv.gz"), "auto", how="left", on="tailnum")


@pytest.mark.parametrize("strategy", ["auto", "gather"])
def test_a_result_too_large_for_memory_is_refused_with_its_size(strategy):
    table = pd.DataFrame({"k": np.arange(2_000_000) % 2})
    with pytest.raises(MemoryError, match="2,000,000,000,000 rows"):
        db.merge(table, table, on="k", strategy=strategy)


def test_explain_follows_the_device():
    assert [step.strategy for step in ta.explain(db.merge, LEFT, RIGHT, on="k").steps] == ["host"]

    def on_a_tpu(left, right):
        steps = ta.explain(db.merge, left, right, on="k", plan_for="tpu-v5e").steps
        return next(step.strategy for step in steps if step.operation == "db.join")

    assert on_a_tpu(LEFT, RIGHT) in STRATEGIES
    many = pd.DataFrame({"k": np.arange(1_000_000)})
    assert on_a_tpu(many, many) != "matmul"


@pytest.mark.parametrize("strategy", ["auto", "gather"])
def test_bad_input_is_named(strategy):
    with pytest.raises(KeyError, match=r"db.merge: no column 'w' \(left has 'k'; right has 'k', 'w'\)"):
        db.merge(LEFT, RIGHT, on="w", strategy=strategy)
    with pytest.raises(ValueError, match=r"int64 and (str|object) columns for key 'k'"):
        db.merge(LEFT, RIGHT.astype(str), on="k", strategy=strategy)
    with pytest.raises(pd.errors.MergeError, match="not unique"):
        db.merge(LEFT, RIGHT, validate="1:1", strategy=strategy)
