"""Write the argument of a sum as a sum of products, with one factor from each table of a join.

Then the sum over the join is a product of per-table sums, and the join need not be built:

    sum of a.v * b.w over pairs with equal keys = sum over keys of (sum of a.v) * (sum of b.w)
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpuapps.db.query import program
from tpuapps.db.query.context import Context
from tpuapps.db.query.evaluation import Evaluator
from tpuapps.db.query.expressions import Call, Expression, conjuncts
from tpuapps.db.query.logic import holds
from tpuapps.db.query.network import owns
from tpuapps.db.query.plan import Measure
from tpuapps.db.query.program import Term
from tpuapps.db.query.table import MASKED, Table, as_series, unwrapped
from tpuapps.db.query.values import INT64_MAX, Value, all_of, for_sql, number, presence

# One array for each table that has a say in a product. A table that is absent contributes ones.
Channel = dict[int, np.ndarray]

_MOST_PRODUCTS = 16
_SAMPLE_ROWS = 512
_LARGEST_FLOAT_SUM = 1e300


class NotFactorable(Exception):
    """The measure can only be computed from the pairs of rows themselves. The message says why."""


@dataclass(frozen=True)
class Summand:
    """A measure's channels. The `products` add up to its sum, and `counted` to its number of values.

    Integer products wrap round at 64 bits. If a sum may go further, `estimates` give it again in floats,
    which tells how many times it wrapped.
    """

    counted: Channel
    products: Sequence[Channel] = ()
    estimates: Sequence[Channel] = ()


@dataclass(frozen=True)
class _Leaf:
    table: int
    values: np.ndarray


@dataclass(frozen=True)
class _Polynomial:
    """Signed products of leaves, and bounds on the value in any row."""

    terms: list[tuple[int, tuple[_Leaf, ...]]]
    low: float
    high: float

    def __neg__(self) -> _Polynomial:
        return _Polynomial([(-sign, leaves) for sign, leaves in self.terms], -self.high, -self.low)

    def __add__(self, other: _Polynomial) -> _Polynomial:
        return _Polynomial(self.terms + other.terms, self.low + other.low, self.high + other.high)

    def __mul__(self, other: _Polynomial) -> _Polynomial:
        corners = [one * two for one in (self.low, self.high) for two in (other.low, other.high)]
        terms = [
            (a * b, left + right) for (a, left), (b, right) in itertools.product(self.terms, other.terms)
        ]
        return _Polynomial(terms, min(corners), max(corners))

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))


@dataclass
class Factoring:
    """Prepares measures over some tables. `no_rows` has the columns of them all.

    With `samples_nan`, a lone table's floats count as free of NaN if a sample is. A sum of NaN disproves it.
    """

    tables: Sequence[Table]
    no_rows: Table
    context: Context
    samples_nan: bool = False
    _valid: dict[int, list[Term]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._evaluators = [Evaluator(table, self.context) for table in self.tables]
        self._typing = Evaluator(self.no_rows, self.context)

    def owner(self, expression: Expression) -> int | None:
        return next((position for position, table in enumerate(self.tables) if owns(table, expression)), None)

    def value(self, expression: Expression) -> tuple[int, Value]:
        position = self.owner(expression)
        if position is None:
            raise NotFactorable(f"{expression} reads several tables and is not a sum of products")
        value = self._evaluators[position].value(expression)
        # Only rows that the measure's filter keeps may fail, and in a join only those that have a partner.
        wanted = all_of(self._valid.get(position, []))
        failing = [fault.rows if wanted is None else fault.rows & wanted for fault in value.faults]
        for fault, rows in zip(
            value.faults, self.context.compute(failing, self.tables[position].size), strict=True
        ):
            if rows.any():
                raise (NotFactorable if len(self.tables) > 1 else ValueError)(fault.message)
        return position, Value(value.data, value.valid)

    def _require(self, position: int, condition: Term | None) -> None:
        if condition is not None:
            self._valid.setdefault(position, []).append(condition)

    def _start(self, measure: Measure) -> None:
        self._valid = {}
        for condition in conjuncts(measure.where) if measure.where else []:
            position, value = self.value(condition)
            self._require(position, holds(value))

    def _masks(self) -> Channel:
        masks = {
            position: self.context.compute([all_of(conditions)], self.tables[position].size)[0]  # type: ignore[list-item]
            for position, conditions in self._valid.items()
        }
        return {position: mask for position, mask in masks.items() if not mask.all()}

    def extreme(self, measure: Measure) -> tuple[int, Value, Channel]:
        """The table and the values of a minimum or maximum, and which rows of each table take part."""
        assert measure.argument is not None
        self._start(measure)
        position, value = self.value(measure.argument)
        self._require(position, presence(value))
        return position, value, self._masks()

    def summand(self, measure: Measure) -> Summand:
        self._start(measure)
        argument = measure.argument
        if measure.function == "size" or argument is None:
            return Summand(self._masks())
        if measure.function == "count" and self.owner(argument) is not None:
            position, value = self.value(argument)
            self._require(position, presence(value))
            return Summand(self._masks())
        purpose = {"mean": "AVG"}.get(measure.function, measure.function.upper())
        is_float = self._dtype(argument, purpose).kind == "f"
        polynomial = self._expand(argument, is_float)
        masks = self._masks()
        if measure.function == "count":
            return Summand(masks)
        largest_sum = polynomial.magnitude * math.prod(table.size for table in self.tables)
        if is_float and len(self.tables) > 1 and not largest_sum < _LARGEST_FLOAT_SUM:
            raise NotFactorable(f"the sum of {argument} may overflow")
        products = self._channels(polynomial, masks, np.float64 if is_float else np.int64)
        may_wrap = not is_float and largest_sum > INT64_MAX
        return Summand(masks, products, self._channels(polynomial, masks, np.float64) if may_wrap else ())

    def _dtype(self, expression: Expression, purpose: str) -> np.dtype:
        position = self.owner(expression)
        value = (self._typing if position is None else self._evaluators[position]).value(expression)
        return np.dtype(np.int64) if value.kind == "big" else number(value, purpose).data.dtype

    def _expand(self, expression: Expression, is_float: bool) -> _Polynomial:
        if not isinstance(expression, Call) or self.owner(expression) is not None:
            return self._leaf(expression)
        name = expression.function.strip("._")
        is_widening = name == "cast" and expression.option == "float64"
        if not (name in ("add", "sub", "mul", "neg", "truediv") or is_widening):
            raise NotFactorable(f"{expression} reads several tables and is not a sum of products")
        first = self._expand(expression.arguments[0], is_float)
        if name == "truediv":
            result = first * self._leaf(expression.arguments[1], reciprocal=True)
        elif len(expression.arguments) == 1:
            result = first if is_widening else -first
        elif name == "mul":
            result = first * self._expand(expression.arguments[1], is_float)
        else:
            second = self._expand(expression.arguments[1], is_float)
            second = -second if name == "sub" else second
            if is_float and min(first.low, second.low) < 0 < max(first.high, second.high):
                raise NotFactorable(f"summing the terms of {expression} apart could cancel digits")
            result = first + second
        if len(result.terms) > _MOST_PRODUCTS:
            raise NotFactorable(f"{expression} has more than {_MOST_PRODUCTS} products")
        low, high = _range(self._dtype(expression, "arithmetic"))
        if not low <= result.low <= result.high <= high:
            raise NotFactorable(f"{expression} may overflow")
        return result

    def _leaf(self, expression: Expression, *, reciprocal: bool = False) -> _Polynomial:
        position, value = self.value(expression)
        size = self.tables[position].size
        if reciprocal or value.kind == "null":
            value = number(value, "arithmetic")
        if reciprocal:
            value = Value(program.apply("divide", 1.0, value.data.astype(np.float64)), value.valid)
        values = unwrapped(self.context.column(value, size).values)
        values = values if value.kind == "big" else for_sql(values)
        if isinstance(values, MASKED) or values.dtype == object:
            self._require(position, presence(value))
            plain = getattr(values.dtype, "numpy_dtype", object)
            values = as_series(values).to_numpy(plain, na_value=np.dtype(plain).type(0))
        low, high = self._bounds(values)
        if math.isnan(high):
            present = ~program.apply("isnan", program.column(values))
            self._require(position, present)
            (values,) = self.context.compute([program.where(present, program.column(values), 0)], size)
            low, high = self._bounds(values)
        if len(self.tables) > 1 and not (math.isfinite(low) and math.isfinite(high)):
            raise NotFactorable(f"{expression} has infinities, which would spoil a matrix product")
        return _Polynomial([(1, (_Leaf(position, values),))], low, high)

    def _bounds(self, values: np.ndarray) -> tuple[Any, Any]:
        """As Python numbers, so that arithmetic on them cannot wrap. NaN if there is one."""
        if len(values) == 0:
            return 0, 0
        if values.dtype.kind == "f":
            high = float((values[:: len(values) // _SAMPLE_ROWS or 1] if self.samples_nan else values).max())
            # The floats of a lone table are not multiplied out, so all that matters is whether there is NaN.
            return -math.inf if len(self.tables) == 1 else float(values.min()), high
        if values.dtype.kind == "i" and values[0] >= 0:
            # Read as unsigned, a negative number is huge, so that one pass usually finds both bounds.
            high = int(values.view(f"u{values.itemsize}").max())
            if high <= np.iinfo(values.dtype).max:
                return 0, high
        return int(values.min()), int(values.max())

    def _channels(self, polynomial: _Polynomial, masks: Channel, dtype: Any) -> list[Channel]:
        channels = []
        for sign, leaves in polynomial.terms:
            factors: dict[int, list[Term]] = {position: [] for position in masks}
            for leaf in leaves:
                factors.setdefault(leaf.table, []).append(program.column(_numeric(leaf.values, dtype)))
            if sign < 0:
                factors[leaves[0].table].append(program.constant(-1))
            channels.append(
                {at: self._product(terms, masks.get(at), at, dtype) for at, terms in factors.items()}
            )
        return channels

    def _product(self, terms: list[Term], mask: np.ndarray | None, position: int, dtype: Any) -> np.ndarray:
        if not terms:
            assert mask is not None
            return mask
        is_ready = len(terms) == 1 and dtype is np.int64 and terms[0].dtype.kind in "bi"
        widened = terms if is_ready else [term.astype(dtype) for term in terms]
        product = functools.reduce(functools.partial(program.apply, "multiply"), widened)
        masked = product if mask is None else program.where(program.column(mask), product, 0)
        return self.context.compute([masked], self.tables[position].size)[0]


def _range(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind == "f":
        return -float(np.finfo(dtype).max), float(np.finfo(dtype).max)
    return (0, 1) if dtype == bool else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _numeric(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Python's integers, as floats or as their last 64 bits."""
    if values.dtype != object:
        return values
    return values.astype(np.float64) if dtype is np.float64 else (values % 2**64).astype(np.uint64)
