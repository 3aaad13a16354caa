"""Random calls of every supported kind give what pandas gives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tpuapps as ta
from tests.db import calls
from tests.db.helpers import check, examples
from tpuapps import db
from tpuapps.db.pandas import plans
from tpuapps.db.pandas.routing import Request, observed


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("make_call", "count"),
    [
        *((calls.random_groupby, 200), (calls.random_merge, 100), (calls.random_summary, 30)),
        *((calls.random_window, 100), (calls.random_choice_of_rows, 100), (calls.random_asof, 40)),
    ],
)
def test_accelerated_pandas_equals_pandas(make_call, count):
    steps = []

    @examples(count)
    @given(st.integers(0, 2**32), st.sampled_from(["cpu", "tpu-v5e"]))
    def compare(seed, target):
        call, description = make_call(np.random.default_rng(seed))
        print(description)

        def accelerated():
            with (
                ta.config(backend="numpy", plan_for=target),
                db.accelerate(min_rows=0),
                observed(steps.append),
            ):
                return call()

        check(accelerated, call, on_tensors=False)

    compare()
    assert np.mean([isinstance(step, Request) for step in steps]) > 0.7


@examples(40)
@given(
    st.integers(0, 2**32),
    st.sampled_from([calls.random_groupby, calls.random_merge, calls.random_choice_of_rows]),
)
def test_a_device_that_holds_a_few_rows_gives_the_same(monkeypatch, seed, make_call):
    monkeypatch.setattr(plans, "most_rows", lambda *_: 5)
    call, description = make_call(np.random.default_rng(seed))
    print(description)
    with ta.config(backend="numpy"):
        check(db.accelerate(min_rows=0)(call), call, on_tensors=False)
