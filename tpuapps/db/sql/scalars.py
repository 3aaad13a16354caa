"""Bind the expressions of a query: look up their names and turn their syntax into calls."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import pandas as pd
from sqlglot import exp

from tpuapps.db.query.arithmetic import within_limit
from tpuapps.db.query.dates import PARTS
from tpuapps.db.query.expressions import Call, Expression, Literal, call
from tpuapps.db.query.plan import Relation
from tpuapps.db.sql import parsing
from tpuapps.db.sql.scope import check_clauses, is_date, unsupported

_BINARY = {
    **{"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "truediv", "IntDiv": "floordiv", "Mod": "mod"},
    **{"EQ": "eq", "NEQ": "ne", "LT": "lt", "LTE": "le", "GT": "gt", "GTE": "ge", "NullSafeEQ": "same"},
    **{"Pow": "pow", "DPipe": "join_text", "StartsWith": "starts_with", "EndsWith": "ends_with"},
    **{"Contains": "contains", "Left": "left", "Right": "right", "RegexpLike": "regexp_matches"},
}
_UNARY = {
    **{"Not": "not", "Abs": "abs", "Floor": "floor", "Ceil": "ceil", "Sqrt": "sqrt", "Exp": "exp"},
    **{"Ln": "ln", "Sign": "sign", "Sin": "sin", "Cos": "cos", "Lower": "lower", "Upper": "upper"},
    "Length": "length",
}
# Each function with the keys under which sqlglot keeps its arguments.
_FUNCTIONS = {
    **{kind: (name, "this", "expression") for kind, name in _BINARY.items()},
    **{kind: (name, "this") for kind, name in _UNARY.items()},
    "Coalesce": ("coalesce", "this", "expressions"),
    "Greatest": ("greatest", "this", "expressions"),
    "Least": ("least", "this", "expressions"),
    "Round": ("round", "this", "decimals"),
    "Substring": ("substring", "this", "start", "length"),
    "Replace": ("replace", "this", "expression", "replacement"),
    "TimeToStr": ("strftime", "this", "format"),
    "StrToTime": ("strptime", "this", "format"),
}
_PART_FUNCTIONS = {
    **{
        name.title(): name for name in ("year", "quarter", "month", "week", "day", "hour", "minute", "second")
    },
    **{"WeekOfYear": "week", "DayOfMonth": "day", "DayOfWeek": "dow", "DayOfWeekIso": "isodow"},
    **{"DayOfYear": "doy", "TimeToUnix": "epoch", "Monthname": "monthname", "Dayname": "dayname"},
}
_PART_SPELLINGS = {"dayofweek": "dow", "weekday": "dow", "dayofyear": "doy", "dayofmonth": "day"}
_TYPES = {
    **{"TINYINT": "int8", "SMALLINT": "int16", "INT": "int32", "BIGINT": "int64", "INT128": "int64"},
    **{"UTINYINT": "uint8", "USMALLINT": "uint16", "UINT": "uint32", "FLOAT": "float32", "DOUBLE": "float64"},
    **{"BOOLEAN": "bool", "TEXT": "text", "VARCHAR": "text", "CHAR": "text", "DATE": "date"},
    **{"TIMESTAMP": "timestamp", "TIMESTAMPNTZ": "timestamp", "DATETIME": "timestamp"},
    "TIMESTAMPTZ": "timestamptz",
}
_EXACT_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_MONTHS = {"month": 1, "quarter": 3, "year": 12}
_DURATIONS = ("week", "day", "hour", "minute", "second", "millisecond", "microsecond")


@dataclass(frozen=True)
class Binder:
    """Binds the expressions of one clause. `special` gets the first look, for aggregates and windows."""

    column: Callable[[exp.Column], Expression]
    parameters: Mapping[str, Any]
    subquery: Callable[[exp.Expression], Relation]
    special: Callable[[Binder, exp.Expression], Expression | None]

    def with_columns(self, column: Callable[[exp.Column], Expression]) -> Binder:
        return replace(self, column=column)

    def bind(self, node: exp.Expression | None) -> Expression:
        if not isinstance(node, exp.Expression):
            raise ValueError("a function or an operator lacks an argument.")
        if isinstance(node, exp.Column) and not node.is_star:
            return self.column(node)
        if isinstance(node, exp.Paren):
            return self.bind(node.this)
        result = self.special(self, node) or self._constant(node) or self._predicate(node)
        result = result or self._function(node) or self._date_function(node)
        if result is None:
            raise unsupported(node, "* in an expression" if node.is_star else None)
        return result

    def whole_number(self, node: exp.Expression, what: str) -> int:
        value = self.bind(node)
        if not (isinstance(value, Literal) and type(value.value) is int):
            raise ValueError(f"{what} must be a whole number, not {node.sql(dialect='duckdb')}.")
        return value.value

    def _constant(self, node: exp.Expression) -> Expression | None:
        match node:
            case exp.Literal() if node.is_string:
                return Literal(node.this)
            case exp.Literal():
                return _number(node.this.replace("_", ""))
            case exp.Boolean():
                return Literal(bool(node.this))
            case exp.Null():
                return Literal(None)
            case exp.Pi():
                return Literal(3.141592653589793)
            case exp.Placeholder():
                return parsing.constant(self.parameters[node.name.lower()])
            case exp.Interval():
                return self._interval(node)
            case exp.Subquery():
                return Call("subquery", (), self._one_column(node))
            case exp.Exists():
                return Call("exists", (), self.subquery(node.this))
        return None

    def _one_column(self, node: exp.Expression) -> Relation:
        relation = self.subquery(node)
        if len(relation.columns) != 1:
            raise ValueError(f"a subquery used as a value must give one column, not {len(relation.columns)}.")
        return relation

    def _predicate(self, node: exp.Expression) -> Expression | None:
        result: Expression
        match node:
            case exp.And() | exp.Or():
                return call(node.key, *map(self.bind, node.flatten(unnest=False)))
            case exp.NullSafeNEQ():
                return call("not", call("same", self.bind(node.this), self.bind(node.expression)))
            case exp.Is() if isinstance(node.expression, exp.Null):
                result = call("is_null", self.bind(node.this))
            case exp.Is() if isinstance(node.expression, exp.Boolean):
                result = call("same", self.bind(node.this), self.bind(node.expression))
            case exp.Between():
                check_clauses(node, "this", "low", "high")
                value, low, high = (self.bind(node.args[key]) for key in ("this", "low", "high"))
                return call("and", call("ge", value, low), call("le", value, high))
            case exp.In():
                result = self._membership(node)
            case exp.Like() | exp.ILike():
                return self._like(node, Literal(""))
            case exp.Escape() if isinstance(node.this, exp.Like | exp.ILike):
                return self._like(node.this, self.bind(node.expression))
            case _:
                return None
        return call("not", result) if node.args.get("negate") else result

    def _like(self, node: exp.Expression, escape: Expression) -> Expression:
        result = call(node.key, self.bind(node.this), self.bind(node.expression), escape)
        return call("not", result) if node.args.get("negate") else result

    def _membership(self, node: exp.In) -> Expression:
        check_clauses(node, "this", "expressions", "query", "field", "negate")
        value = self.bind(node.this)
        if node.args.get("query"):
            return Call("in_query", (value,), self._one_column(node.args["query"]))
        options: list[Expression] = []
        for item in node.expressions or [node.args.get("field")]:
            given = self.parameters[item.name.lower()] if isinstance(item, exp.Placeholder) else None
            if parsing.is_list(given):
                options.extend(map(parsing.constant, given))  # type: ignore[arg-type]
            elif node.expressions:
                options.append(self.bind(item))
            else:
                raise ValueError("IN needs a list in parentheses, a subquery or a parameter that is a list.")
        return call("in", value, *options)

    def _function(self, node: exp.Expression) -> Expression | None:
        kind = type(node).__name__
        if kind in _FUNCTIONS:
            name, *keys = _FUNCTIONS[kind]
            flags = [key for key, value in node.args.items() if isinstance(value, bool)]
            check_clauses(node, *keys, *flags)
            parts = [node.args[key] for key in keys if node.args.get(key)]
            nodes = [item for part in parts for item in (part if isinstance(part, list) else [part])]
            return _simplified(call(name, *map(self.bind, nodes)))
        match node:
            case exp.Neg():
                value = self.bind(node.this)
                return Literal(-value.value) if _is_exact(value) else call("neg", value)  # type: ignore[union-attr]
            case exp.Case():
                return self._case(node)
            case exp.If():
                return call("case", *(self.bind(node.args.get(key) or exp.Null()) for key in node.arg_types))
            case exp.Nullif():
                value = self.bind(node.this)
                return call("case", call("eq", value, self.bind(node.expression)), Literal(None), value)
            case exp.Log():
                base, value = (node.this, node.expression) if node.expression else (None, node.this)
                return _logarithm(self.bind(value), self.bind(base) if base else Literal(10))
            case exp.Concat() if not isinstance(node, exp.ConcatWs):
                texts = (call("cast", self.bind(part), option="text") for part in node.expressions)
                return call("join_text", *(call("coalesce", text, Literal("")) for text in texts))
            case exp.Trim():
                side = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(str(node.args.get("position")), "trim")
                return call(side, self.bind(node.this), self.bind(node.expression or exp.Literal.string(" ")))
            case exp.Cast():
                return self._cast(node)
        return None

    def _case(self, node: exp.Case) -> Expression:
        subject = node.this and self.bind(node.this)
        arguments: list[Expression] = []
        for branch in node.args["ifs"]:
            condition = self.bind(branch.this)
            arguments += [
                call("eq", subject, condition) if subject else condition,
                self.bind(branch.args["true"]),
            ]
        return call("case", *arguments, self.bind(node.args.get("default") or exp.Null()))

    def _cast(self, node: exp.Cast) -> Expression:
        function = "try_cast" if isinstance(node, exp.TryCast) else "cast"
        value, target = self.bind(node.this), node.to.this.name
        if target == "DECIMAL":
            sizes = [int(size.name) for size in node.to.expressions] or [18, 3]
            return call("round", call(function, value, option="float64"), Literal([*sizes, 0][1]))
        if target not in _TYPES:
            raise unsupported(node, f"the type {node.to.sql(dialect='duckdb')}")
        if _TYPES[target] == "text" and is_date(value):
            return call("strftime", value, Literal("%Y-%m-%d"))
        if "int" in _TYPES[target] and isinstance(value, Literal) and isinstance(value.value, Decimal):
            # Exact decimals round away from zero, floats to the even neighbour.
            value = call("round", value)
        return call(function, value, option=_TYPES[target])

    def _date_function(self, node: exp.Expression) -> Expression | None:
        kind = type(node).__name__
        if kind in _PART_FUNCTIONS:
            return call("part", self.bind(node.this), option=_PART_FUNCTIONS[kind])
        match node:
            case exp.Extract():
                return call("part", self.bind(node.expression), option=self._part(node.this))
            case exp.Anonymous() if (
                node.name.lower() in ("date_part", "datepart") and len(node.expressions) == 2
            ):
                return call("part", self.bind(node.expressions[1]), option=self._part(node.expressions[0]))
            case exp.Anonymous() if (
                node.name.lower() in ("weekday", "isoyear") and len(node.expressions) == 1
            ):
                return call("part", self.bind(node.expressions[0]), option=self._part(exp.var(node.name)))
            case exp.TimestampTrunc() | exp.DateTrunc():
                return call("truncate", self.bind(node.this), option=self._part(node.args["unit"]))
            case exp.DateDiff():
                start, end = self.bind(node.expression), self.bind(node.this)
                return call("date_diff", start, end, option=self._part(node.args["unit"]))
            case exp.Date() if not node.expressions and not node.args.get("zone"):
                return call("cast", self.bind(node.this), option="date")
        return None

    def _part(self, node: exp.Expression) -> str:
        text = self.parameters[node.name.lower()] if isinstance(node, exp.Placeholder) else node.name
        name = str(text).lower().removesuffix("s")
        name = _PART_SPELLINGS.get(name, name)
        if name not in PARTS:
            raise unsupported(node, f"the date part {str(text).upper()}")
        return name

    def _interval(self, node: exp.Interval) -> Literal:
        amount = self.bind(node.this)
        if not isinstance(amount, Literal):
            raise unsupported(node, "an INTERVAL that is not constant")
        text = f"{amount.value} {node.text('unit')}".lower().strip()
        pattern = r"(-?\d+(?:\.\d+)?)\s*([a-z]+?)s?\b\s*"
        months, duration = 0, pd.Timedelta(0, "us")
        if not re.fullmatch(f"(?:{pattern})+", text):
            raise unsupported(node, "this form of INTERVAL")
        for number, unit in re.findall(pattern, text):
            if unit in _MONTHS and "." not in number:
                months += int(number) * _MONTHS[unit]
            elif unit in _DURATIONS:
                duration += pd.Timedelta(**{unit + "s": float(number)}).as_unit("us")
            else:
                raise unsupported(node, f"an INTERVAL of {number} {unit}")
        microseconds = duration // pd.Timedelta(1, "us")
        return Literal(pd.DateOffset(months=months, microseconds=microseconds) if months else duration)


def _logarithm(value: Expression, base: Expression) -> Expression:
    """Powers of the base give whole numbers, though ln(1000) / ln(10) falls just short of 3."""
    value, base = (call("cast", operand, option="float64") for operand in (value, base))
    quotient = call("truediv", call("ln", value), call("ln", base))
    nearest = call("round", quotient)
    return call("case", call("eq", call("pow", base, nearest), value), nearest, quotient)


def _number(text: str) -> Literal:
    """As in DuckDB, a number too long for a DECIMAL or a HUGEINT is a DOUBLE."""
    try:
        rounded = float(text)
    except ValueError:
        raise ValueError(f"cannot read {text} as a number.") from None
    if text.isdigit() and rounded <= 2.0**128:
        return Literal(int(text))
    return Literal(Decimal(text) if 1e-38 < rounded < 1e38 or not text.strip("0.") else rounded)


def _is_exact(value: Expression) -> bool:
    return isinstance(value, Literal) and type(value.value) in (int, Decimal)


def _simplified(function: Call) -> Expression:
    arguments: Any = function.arguments
    if function.function in _EXACT_FOLDS and all(map(_is_exact, arguments)):
        # `0.06 + 0.01` is 0.07 in SQL's decimals, but not in floats.
        value = _EXACT_FOLDS[function.function](arguments[0].value, arguments[1].value)
        if isinstance(value, Decimal) and value and not 1e-38 < abs(value) < 1e38:
            return Literal(float(value))
        return Literal(within_limit(value))
    if function.function == "sub" and all(map(is_date, arguments)):
        return call("date_diff", arguments[1], arguments[0], option="day")
    if function.function == "join_text":
        return call("join_text", *(call("cast", part, option="text") for part in arguments))
    return function
