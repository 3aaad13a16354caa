"""Exact integers against Python's, and columns on their way from Arrow and back."""

import datetime
import decimal
import operator

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.db.query.helpers import examples
from tpuapps.db.columns import chunks
from tpuapps.db.columns.sources import Table
from tpuapps.db.columns.types import HUGEINT
from tpuapps.db.physical.query import Query, budget_for

EDGES = [
    sign * (2**bits + step)
    for bits in (0, 29, 30, 31, 60, 62, 63, 90, 120)
    for sign in (1, -1)
    for step in (-1, 0)
]
WHOLE = st.lists(st.sampled_from(EDGES) | st.integers(-(10**37), 10**37), min_size=3, max_size=3)


def values_of(terms):
    return Query("auto", budget_for(0)).fetch(terms)


def exact(values):
    return chunks.encode(pa.array(map(decimal.Decimal, values), pa.decimal128(38, 0)), HUGEINT).data


def in_python(integers):
    words = [word[:3].tolist() for word in values_of(integers.words)]
    values = [sum(word << 30 * place for place, word in enumerate(row)) for row in zip(*words, strict=True)]
    assert all(integers.low <= value <= integers.high for value in values)
    return values


@examples(60)
@given(WHOLE, WHOLE, st.sampled_from([1, 7, 10**9, 10**20]))
def test_integers_equal_pythons(left, right, divisor):
    one, other = exact(left), exact(right)
    for function in (operator.add, operator.sub, operator.mul):
        assert in_python(function(one, other)) == list(map(function, left, right))
        assert in_python(function(one, right[0])) == [function(value, right[0]) for value in left]
    assert in_python(one // divisor) == [value // divisor for value in left]
    assert in_python(abs(one)) == list(map(abs, left))
    less, equal, floats = (
        x[:3].tolist() for x in values_of([one < other, one.equals(other), one.to_float()])
    )
    assert less == list(map(operator.lt, left, right)) and equal == list(map(operator.eq, left, right))
    assert floats == pytest.approx(list(map(float, left)), rel=1e-15)


@pytest.mark.parametrize(
    ("values", "arrow"),
    [
        ([-128, None, 127], pa.int8()),
        ([200, None, 255], pa.uint8()),
        ([2**64 - 1, None, 2**63], pa.uint64()),
        ([-(2**63), None, 2**63 - 1], pa.int64()),
        ([-0.0, None, np.inf], pa.float32()),
        ([5e-324, None, -1e300], pa.float64()),
        ([True, None, False], pa.bool_()),
        ([decimal.Decimal("-0.01"), None, decimal.Decimal("9.99")], pa.decimal128(3, 2)),
        ([decimal.Decimal(1 - 10**38), None, decimal.Decimal(-1)], pa.decimal128(38, 0)),
        ([datetime.date(1, 1, 1), None, datetime.date(9999, 12, 31)], pa.date32()),
        ([0, None, -(2**62)], pa.timestamp("ns", "Asia/Tokyo")),
        (["é", None, ""], pa.large_string()),
        ([[1], None, []], pa.list_(pa.int8())),
        ([None, None, None], pa.null()),
    ],
    ids=str,
)
def test_every_type_comes_back_as_it_went(values, arrow):
    whole = pa.array(values, arrow)
    column = chunks.encode(pa.chunked_array([whole[2:], whole[:0], whole[1:2], whole]))
    (batch,) = Table("t", 5, {"x": column}).read(["x"], ())
    assert batch.columns["x"].to_arrow().equals(pa.concat_arrays([whole[2:], whole[1:2], whole]))
