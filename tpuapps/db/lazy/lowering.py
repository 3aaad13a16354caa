"""A recorded operation as a typed expression. pandas gives its dtype, from a row or two of made-up values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tpuapps.db.columns import frames
from tpuapps.db.columns.frames import array_of
from tpuapps.db.columns.types import BIGINT, BOOLEAN, TEXT
from tpuapps.db.functions import call, literal, needs_rows
from tpuapps.db.functions.like_pandas import Numbers, as_type
from tpuapps.db.lazy import kinds
from tpuapps.db.lazy.kinds import OBJECT, Kind, sample
from tpuapps.db.lazy.operators import RULES, NoRule, converted, kept_by, require
from tpuapps.db.lazy.recording import Method
from tpuapps.db.lazy.state import INT64, Binder, NeedsRows, Value
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Literal, column_for
from tpuapps.db.logical.plan import Node

FLAGS = Kind(np.dtype(bool), BOOLEAN)
Operands = Sequence[Any]
_NEVER_INFERRED = ("decimal", "date", "other")


class NeedsPandas(Exception):
    """Only pandas, on whole columns, can tell what an operation gives."""


def lowered(binder: Binder, node: Node, method: Method, *operands: Any) -> Value:
    """The result of a call on the rows of `node`. Each operand is a value or a constant."""
    name, first = method.name, operands[0]
    if name == "constant":
        return _constant(array_of(method(pd.Series([0]), operands[1])))
    if name in ("isna", "isnull", "notna", "notnull") and len(operands) == 1:
        is_missing = call("is_null", presence(first))
        return Value(FLAGS, is_missing if name.startswith("is") else call("not", is_missing))
    if name == "infer_objects" and (first.kind.dtype != OBJECT or first.kind.type.kind in _NEVER_INFERRED):
        return first
    if name == "infer_objects" and first.kind.type == TEXT:
        return Value(Kind(kinds.TEXT_DTYPE, TEXT, first.kind.null), first.expression)
    values = [one for one in operands if isinstance(one, Value)]
    if name == "infer_objects":
        raise _needs_pandas(name, values)
    if any(one.kind.is_opaque or one.kind.type.kind == "other" for one in values) or _mixes(name, operands):
        raise _needs_pandas(name, values)
    if _depends_on_values(name, operands):
        return _by_values(binder, node, method, operands)
    try:
        kind, is_unusual = _result_kind(binder, node, method, operands)
    except (ValueError, NoRule):  # the made-up values may be to blame, and the real ones will tell
        raise _needs_pandas(name, values) from None
    if is_unusual is False and name in ("where", "mask", "fillna") and kind.dtype == first.kind.dtype:
        return first
    if kind.is_opaque:
        raise _needs_pandas(name, values)
    if name in ("where", "mask", "np.where") and any(one.kind.null is None for one in values):
        kind = replace(kind, null=None)
    has_rule = name in RULES and not method.keywords and not (is_unusual and name in ("floordiv", "mod"))
    try:
        require(has_rule and (name in ("eq", "ne", "isin") or not any(x.kind.is_categorical for x in values)))
        expression = RULES[name](kind, *operands)
    except NoRule:
        if kind.type.kind in ("decimal", "null"):  # a sample cannot tell their type
            raise _needs_pandas(name, values) from None
        expression = _on_host(method, operands, kind)
    return Value(replace(kind, type=expression.type), expression)


def _needs_pandas(name: str, values: Sequence[Value]) -> NeedsPandas:
    dtypes = " and ".join(dict.fromkeys(str(one.kind.dtype) for one in values))
    return NeedsPandas(f"{name} of {dtypes} needs whole columns, as their values decide its type")


def _constant(one: Any) -> Value:
    kind, array = kinds.encoded(one)
    if array is None:
        return Value(kind, Literal(0, BIGINT), one, Literal(0, BIGINT))
    return Value(kind, converted(one[0], kind.type))


def _mixes(name: str, operands: Operands) -> bool:
    """Whether one column goes into another whose dtype holds some of its values, but maybe not all."""
    first, last = operands[0], operands[-1]
    if name == "np.where":
        return any(isinstance(x, Value) and not x.kind.is_numpy and x.kind.type != TEXT for x in operands)
    if name not in ("where", "mask", "fillna") or len(operands) < 3 - (name == "fillna"):
        return False
    if not isinstance(last, Value) or first.kind.dtype == last.kind.dtype != OBJECT:
        return False
    if first.kind.is_numpy and last.kind.is_numpy and OBJECT not in (first.kind.dtype, last.kind.dtype):
        return not np.can_cast(last.kind.dtype, first.kind.dtype)
    return first.kind.type.kind != last.kind.type.kind or (
        not first.kind.type.is_coded and first.kind.dtype != OBJECT
    )


def _result_kind(binder: Binder, node: Node, method: Method, operands: Operands) -> tuple[Kind, bool | None]:
    """The result's kind; and, if some rows would change that or need pandas, whether there are such rows."""
    name, last = method.name, operands[-1]

    def kind_for(special: Mapping[int, tuple[int | None, ...]]) -> Kind:
        rows = (
            sample(one.kind, *special.get(place, (1, 1))) if isinstance(one, Value) else one
            for place, one in enumerate(operands)
        )
        return kinds.kind_of(array_of(method(*rows)))

    usual = kind_for({"mask": {1: (0, 0)}, "np.where": {0: (1, 0)}}.get(name, {}))
    divides = name in ("floordiv", "mod") and usual.type.kind in ("integer", "float")
    divides &= not isinstance(last, Value) or last.kind.type.kind in ("boolean", "integer", "float")
    is_arrow_in_numpy = isinstance(method.given, np.ufunc) and isinstance(usual.dtype, pd.ArrowDtype)
    if divides and not isinstance(last, Value):
        return usual, bool(last == 0)
    if divides:
        unusual, rows = call("eq", last.expression, literal(0)), {1: (1, 0)}
    elif name in ("where", "mask"):
        unusual, rows = call("not", kept_by(name, operands[1])), {1: (1, 0)}
    elif name.startswith(("str.", "dt.", "fillna")) or is_arrow_in_numpy:
        nullable = {n: x for n, x in enumerate(operands) if isinstance(x, Value) and x.kind.holds_nulls}
        unusual = call("or", *(call("is_null", one.expression) for one in nullable.values()))
        rows = dict.fromkeys(nullable, (1, None))  # type: ignore[arg-type]
    else:
        return usual, None
    try:
        other = kind_for(rows)
    except TypeError:  # pandas will say so itself, if there is such a row
        other = replace(usual, is_opaque=True)
    is_same = all(x(usual) == x(other) for x in map(attrgetter, ("dtype", "type.kind", "is_opaque")))
    if is_same and not (divides and usual.type.kind == "integer"):
        return other, None
    is_met = binder.has_rows(plan.Filter(node, (unusual,)))
    return other if is_met else usual, is_met


@dataclass(frozen=True, eq=False)
class _HostCall:
    """A method on Arrow's arrays, which take the places of the kinds among its operands."""

    method: Method
    operands: Operands

    @property
    def label(self) -> str:
        return f"{self.method.name} in pandas"

    def __call__(self, *arrays: pa.Array) -> pa.Array:
        given = iter(arrays)
        operands = (
            kinds.series_of(kinds.decoded(next(given), one)) if isinstance(one, Kind) else one
            for one in self.operands
        )
        return _whole(frames.to_arrow(array_of(self.method(*operands))))


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _on_host(method: Method, operands: Operands, kind: Kind) -> Expression:
    """The engine runs it on a text's dictionary, or else on the rows, and lists it in the profile."""
    work = _HostCall(method, [one.kind if isinstance(one, Value) else one for one in operands])
    return _host_call(work, [one.expression for one in operands if isinstance(one, Value)], kind)


def _host_call(work: Any, arguments: Sequence[Expression], kind: Kind) -> Expression:
    result = Call("pandas", tuple(arguments), kind.type, work)
    subject = next((one for one in arguments if not isinstance(one, Literal)), arguments[0])
    if needs_rows(result) or (isinstance(subject, Literal) and subject.value is not None):
        return result
    # A dictionary has no entry for null.
    blank = work(*(pa.nulls(1, one.type.to_arrow()) for one in arguments))[0].as_py()
    return (
        result
        if blank is None
        else call("case", call("is_null", subject), converted(blank, kind.type), result)
    )


def _leaves(constant: Any) -> Iterator[Any]:
    if isinstance(constant, Mapping):
        constant = [*constant, *constant.values()]
    yield from (
        (x for one in constant for x in _leaves(one)) if pd.api.types.is_list_like(constant) else [constant]
    )


def _depends_on_values(name: str, operands: Operands) -> bool:
    """Whether the result's dtype, or whether there is one, depends on which values the column has."""
    first, *others = operands
    if name not in ("map", "replace", "astype") or any(isinstance(one, Value) for one in others):
        return False
    if name == "replace":
        return first.kind.dtype != np.float64 or not all(type(x) in (int, float) for x in _leaves(others))
    if name == "map" or first.kind.type == TEXT or first.kind.is_categorical or len(others) != 1:
        return True
    target = pd.api.types.pandas_dtype(others[0])
    return target == OBJECT or isinstance(target, pd.CategoricalDtype)


@dataclass(frozen=True, eq=False)
class _Lookup:
    """Gives the result that stands beside each value among the keys."""

    label: str
    keys: pa.Array
    results: pa.Array

    def __call__(self, values: pa.Array) -> pa.Array:
        if values.type == pa.null():
            return self.results.take(pa.array([0 if len(self.keys) else None] * len(values), pa.int32()))
        # Arrow tells the two zeros apart, and their sum with 0 does not.
        values = pc.add(values, pa.scalar(0, values.type)) if pa.types.is_floating(values.type) else values
        return self.results.take(pc.index_in(values, self.keys.cast(values.type)))


def _by_values(binder: Binder, node: Node, method: Method, operands: Operands) -> Value:
    """The engine finds the distinct values, pandas converts those, and the rows look theirs up."""
    value, key = operands[0], column_for(operands[0].expression)
    if binder.is_dry:
        raise NeedsRows(f"{method.name} of the distinct values")
    keys = binder.run(plan.Aggregate(node, {key: value.expression}, {}), [key])[0].to_arrow()
    keys = pc.add(keys, pa.scalar(0, keys.type)) if key.type.kind == "float" else keys
    results = array_of(method(kinds.series_of(kinds.decoded(keys, value.kind)), *operands[1:]))
    kind, array = kinds.encoded(results)
    lookup = _Lookup(method.name, keys, pa.array(np.arange(len(keys))) if array is None else _whole(array))
    expression = _host_call(lookup, [value.expression], kind)
    return Value(kind, expression, results, expression) if kind.is_opaque else Value(kind, expression)


def presence(value: Value) -> Expression:
    """Something that is null where the value is missing."""
    if not value.kind.is_opaque:
        return value.expression
    return Call("look_up", (value.expression,), BIGINT, Numbers(-np.asarray(pd.isna(value.pool), np.int8)))


def comparable(value: Value) -> Value:
    """The same column, with an expression that is null where it is missing, and equal where it is equal."""
    if not value.kind.is_opaque:
        return value
    codes, distinct = kinds.series_of(value.pool).factorize(sort=True)
    place = Call("look_up", (value.expression,), BIGINT, Numbers(codes))
    return Value(value.kind, place, array_of(distinct.astype(value.kind.dtype)), place)


def rank(value: Value) -> Expression:
    """Something that ascends as the values do, which for categories is in the order of their dtype."""
    kind = value.kind
    if kind.is_opaque or not kind.is_categorical or kind.dtype.categories.is_monotonic_increasing:
        return comparable(value).expression
    categories = _whole(frames.to_arrow(kind.dtype.categories))
    lookup = _Lookup("the order of categories", categories, pa.array(np.arange(len(categories))))
    return _host_call(lookup, [value.expression], INT64)


def widened(value: Value) -> Value:
    """With the dtype that pandas gives a column once some of its rows are missing."""
    if value.kind.holds_nulls:
        return value
    if value.kind.type == BOOLEAN:
        return Value(Kind(OBJECT, BOOLEAN), value.expression)
    kind = kinds.kind_of(np.zeros(0))
    return Value(kind, as_type(value.expression, kind.type))
