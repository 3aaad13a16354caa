"""Bind the expressions of a query: look up their names and turn their syntax into calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from tpuapps.db.columns import types
from tpuapps.db.columns.types import BOOLEAN, DATE, DOUBLE, INTERVAL, TEXT, TIMESTAMP, Type
from tpuapps.db.functions import SQL_NAMES, call, cast, literal
from tpuapps.db.logical.expressions import Expression, Literal
from tpuapps.db.sql.expressions import enums
from tpuapps.db.sql.expressions.subqueries import Subqueries
from tpuapps.db.sql.scope import Relation, check_clauses, unsupported
from tpuapps.db.sql.syntax import parsing

_BINARY = {
    **{"Add": "add", "Sub": "sub", "Mul": "mul", "Div": "truediv", "IntDiv": "floordiv", "Mod": "mod"},
    **{"EQ": "eq", "NEQ": "ne", "LT": "lt", "LTE": "le", "GT": "gt", "GTE": "ge", "NullSafeEQ": "same"},
    **{"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseLeftShift": "<<", "BitwiseRightShift": ">>"},
    **{"Pow": "pow", "DPipe": "||", "StartsWith": "starts_with", "Glob": "_glob"},
    **{
        "RegexpLike": "regexp_matches",
        **dict.fromkeys(["RegexpFullMatch", "SimilarTo"], "regexp_full_match"),
    },
}
_UNARY = {"Not": "not", "Neg": "neg", "Abs": "abs", "BitwiseNot": "~", "Floor": "floor", "Ceil": "ceil"}
# What has a syntax of its own, with the keys under which sqlglot keeps its arguments.
_SYNTAX = {
    **{kind: (name, "this", "expression") for kind, name in _BINARY.items()},
    **{kind: (name, "this") for kind, name in _UNARY.items()},
    "Coalesce": ("coalesce", "this", "expressions"),
    "Substring": ("substring", "this", "start", "length"),
    "StrPosition": ("strpos", "this", "substr"),
    "Overlay": ("overlay", "this", "expression", "from_", "for_"),
    "DayOfWeek": ("dow", "this"),  # as some versions read EXTRACT(dow FROM x)
    "Chr": ("chr", "expressions"),
    "AtTimeZone": ("timezone", "zone", "this"),
}
_TYPES = {
    **{
        name: Type("integer", 8 << size) for size, name in enumerate(("TINYINT", "SMALLINT", "INT", "BIGINT"))
    },
    **{
        f"U{name}": Type("integer", 8 << size, False)
        for size, name in enumerate(("TINYINT", "SMALLINT", "INT", "BIGINT"))
    },
    **{"INT128": types.HUGEINT, "FLOAT": types.FLOAT, "DOUBLE": DOUBLE, "BOOLEAN": BOOLEAN},
    **{"TEXT": TEXT, "VARCHAR": TEXT, "CHAR": TEXT, "DATE": DATE, "TIME": types.TIME, "INTERVAL": INTERVAL},
    **{"TIMESTAMP": TIMESTAMP, "TIMESTAMPNTZ": TIMESTAMP, "DATETIME": TIMESTAMP},
    **{f"TIMESTAMP_{unit.upper()}": Type("timestamp", unit=unit) for unit in ("s", "ms", "ns")},
    "TIMESTAMPTZ": Type("timestamp", zone="UTC"),
}
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "neg", "abs", "subtract", "multiply", "divide", "<<")
_ORDERING = ("lt", "le", "gt", "ge", "greatest", "least")
_COMPARISONS = exp.EQ | exp.NEQ | exp.LT | exp.LTE | exp.GT | exp.GTE
# In DuckDB these bind more tightly than ~ and @, and in sqlglot less.
_TIGHTER = exp.Add | exp.Sub | exp.Mul | exp.Div | exp.IntDiv | exp.Mod | exp.Pow
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


@dataclass(frozen=True)
class Binder:
    """Binds the expressions of one clause. `special` gets the first look, for aggregates and windows."""

    column: Callable[[exp.Column], Expression]
    parameters: Mapping[str, Any]
    query: Callable[[exp.Expression, Binder], Relation]
    subqueries: Subqueries
    special: Callable[[Binder, exp.Expression], Expression | None]

    def with_columns(self, column: Callable[[exp.Column], Expression]) -> Binder:
        return replace(self, column=column)

    def bind(self, node: exp.Expression | None) -> Expression:
        if not isinstance(node, exp.Expression):
            raise ValueError("a function or an operator lacks an argument.")
        node = _as_column(node)
        if isinstance(node, exp.Column) and not node.is_star:
            return self.column(node)
        if isinstance(node, exp.Paren):
            return self.bind(node.this)
        result = self.special(self, node) or self._constant(node) or self._subquery(node)
        result = result or self._predicate(node) or self._function(node)
        if result is None:
            raise unsupported(node, "* in an expression" if node.is_star else None)
        return enums.checked(result)

    def condition(self, node: exp.Expression) -> Expression:
        return cast(self.bind(node), BOOLEAN)

    def constant(self, node: exp.Expression | None) -> Any:
        """The Python value of an expression, or None if it is null or reads a column."""
        value = self.bind(node)
        return value.to_python() if isinstance(value, Literal) and value.type.is_number else None

    def whole_number(self, node: exp.Expression, what: str) -> int:
        value = self.constant(node)
        if type(value) is not int:
            raise ValueError(f"{what} must be a whole number, not {node.sql(dialect='duckdb')}.")
        return value

    def _constant(self, node: exp.Expression) -> Expression | None:
        if type_ := parsing.clock_type(node):
            now = parsing.constant(self.parameters[parsing.NOW])
            return now if type_.zone else cast(now, type_)
        match node:
            case exp.RawString() | exp.ByteString() | exp.Literal() if not node.is_number:
                return literal(node.this)
            case exp.Literal():
                return _number(node.this)
            case exp.Neg() if isinstance(node.this, exp.Literal) and not node.this.is_string:
                return _number(f"-{node.this.this}")
            case exp.Boolean():
                return literal(bool(node.this))
            case exp.Null():
                return literal(None)
            case exp.Placeholder():
                return parsing.constant(self.parameters[node.name.lower()])
            case exp.Interval():
                return call("interval", self.bind(node.this), option=node.text("unit") or None)
        return None

    def _subquery(self, node: exp.Expression) -> Expression | None:
        match node:
            case exp.Subquery() | exp.Select() | exp.SetOperation():
                return self.subqueries.value(self.query(node, self))
            case exp.Exists():
                return self.subqueries.exists(self.query(node.this, self))
            case exp.In() if query := node.args.get("query") or _listed_values(node):
                check_clauses(node, "this", "query", "expressions", "negate")
                found = self._any("eq", node.this, query)
                return call("not", found) if node.args.get("negate") else found
        if isinstance(node, _COMPARISONS) and isinstance(node.expression, exp.Any | exp.All):
            name, query = _BINARY[type(node).__name__], node.expression.this
            if isinstance(node.expression, exp.Any):
                return self._any(name, node.this, query)
            return call("not", self._any(_OPPOSITES[name], node.this, query))
        return None

    def _any(self, comparison: str, value: exp.Expression, query: exp.Expression) -> Expression:
        if comparison != "eq":
            return self.subqueries.any(comparison, self.bind(value), self.query(query, self))
        values = value.expressions if isinstance(value, exp.Tuple) else [value]
        return self.subqueries.contains(list(map(self.bind, values)), self.query(query, self))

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
                result = call("same", self.condition(node.this), self.bind(node.expression))
            case exp.Between():
                check_clauses(node, "this", "low", "high")
                return call("between", *(self.bind(node.args[key]) for key in ("this", "low", "high")))
            case exp.In():
                result = self._membership(node)
            case exp.Like() | exp.ILike():
                return self._like(node)
            case exp.Escape() if isinstance(node.this, exp.Like | exp.ILike):
                return self._like(node.this, self.bind(node.expression))
            case _:
                return None
        return call("not", result) if node.args.get("negate") else result

    def _like(self, node: exp.Expression, *escape: Expression) -> Expression:
        result = call(node.key, self.bind(node.this), self.bind(node.expression), *escape)
        return call("not", result) if node.args.get("negate") else result

    def _membership(self, node: exp.In) -> Expression:
        check_clauses(node, "this", "expressions", "field", "negate")
        value = self.bind(node.this)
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

    def _call(self, name: str, nodes: Iterable[exp.Expression]) -> Expression:
        arguments = list(map(self.bind, nodes))
        if name in _ORDERING:
            return enums.in_order(functools.partial(call, name), *arguments)
        return call(name, *(_widened(arguments) if name in _ARITHMETIC else arguments))

    def _function(self, node: exp.Expression) -> Expression | None:
        if (
            isinstance(node, exp.BitwiseNot | exp.Abs)
            and isinstance(node.parent, _TIGHTER)
            and node.arg_key == "this"
        ):
            raise ValueError(
                f"put parentheses round {node.sql(dialect='duckdb')}, or round all that it applies to."
            )
        if syntax := _SYNTAX.get(type(node).__name__):
            name, *keys = syntax
            flags = [key for key, value in node.args.items() if isinstance(value, bool)]
            check_clauses(node, *keys, *flags)
            parts = [node.args[key] for key in keys if node.args.get(key)]
            return self._call(
                name, (one for part in parts for one in (part if isinstance(part, list) else [part]))
            )
        match node:
            case exp.Anonymous() if node.name.lower() in SQL_NAMES:
                return self._call(SQL_NAMES[node.name.lower()], node.expressions)
            case exp.Dot(expression=exp.Anonymous() as method) if method.name.lower() in SQL_NAMES:
                return self._call(SQL_NAMES[method.name.lower()], [node.this, *method.expressions])
            case exp.Bracket() if len(node.expressions) == 1:
                return self._subscript(node.this, *node.expressions)
            case exp.RegexpILike():
                return self._call("regexp_matches", [node.this, node.expression, exp.Literal.string("i")])
            case exp.Extract():
                return call("part", self.bind(node.expression), option=node.this.name)
            case exp.Date() if not node.expressions and not node.args.get("zone"):
                return cast(self.bind(node.this), DATE)
            case exp.Case():
                return self._case(node)
            case exp.If():
                return call("case", *(self.bind(node.args.get(key) or exp.Null()) for key in node.arg_types))
            case exp.Trim():
                side = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(str(node.args.get("position")), "trim")
                return self._call(side, filter(None, [node.this, node.expression]))
            case exp.Cast():
                return self._cast(node)
        return None

    def _subscript(self, values: exp.Expression, index: exp.Expression) -> Expression:
        if not isinstance(index, exp.Slice):
            return self._call("list_extract", [values, index])
        check_clauses(index, "this", "expression")
        ends = index.this or exp.Literal.number(1), index.expression or exp.Literal.number(-1)
        return self._call("array_slice", [values, *ends])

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
        name = node.to.this.name
        if name == "DECIMAL":
            sizes = [int(size.name) for size in node.to.expressions] or [18, 3]
            target = types.decimal(sizes[0], [*sizes, 0][1])
            if not 0 <= target.scale <= target.precision <= types.MOST_DIGITS or not target.precision:
                raise ValueError(
                    f"there is no {target}. It has 1 to 38 digits, counting those after the point."
                )
        elif (target := _TYPES.get(name)) is None:  # type: ignore[assignment]
            raise unsupported(node, f"the type {node.to.sql(dialect='duckdb')}")
        if target == TIMESTAMP and node.to.expressions:
            digits = min(int(node.to.expressions[0].name), 9)
            target = replace(target, unit=("s", "ms", "us", "ns")[(digits + 2) // 3])
        value = enums.as_text(self.bind(node.this))
        is_interval = target == INTERVAL and value.type.kind in ("interval", "months")
        if is_interval or (target.zone and value.type.zone):
            return value
        return cast(value, target, is_try=isinstance(node, exp.TryCast))


def _as_column(node: exp.Expression) -> exp.Expression:
    """Anywhere before the dot of `f(x).upper()`, sqlglot takes a column's name for a schema's."""
    match node:
        case exp.Identifier():
            return exp.Column(this=node.copy())
        case exp.Dot(this=exp.Identifier() as table, expression=exp.Identifier() as name):
            return exp.Column(this=name.copy(), table=table.copy())
    return node


def _listed_values(node: exp.In) -> exp.Expression | None:
    return node.expressions[0] if [item.key for item in node.expressions] == ["values"] else None


def _widened(operands: list[Expression]) -> list[Expression]:
    """Unlike DuckDB's, integer arithmetic is signed and has at least 64 bits: frames are often downcast."""
    if any(one.type.kind != "integer" for one in operands):
        return operands
    fits = all(one.type.limits[1] <= types.BIGINT.limits[1] for one in operands)
    return [cast(one, types.BIGINT if fits else types.HUGEINT) for one in operands]


def _number(text: str) -> Literal:
    """As in DuckDB, a number with an exponent, or too long for a DECIMAL or a HUGEINT, is a DOUBLE."""
    text = text.replace("_", "")
    try:
        rounded = float(text)
    except ValueError:
        raise ValueError(f"cannot read {text} as a number.") from None
    whole, point, fraction = text.lstrip("-").partition(".")
    digits = whole + fraction
    if digits.isdigit() and not point and abs(rounded) < 2.0**127:
        return literal(int(text))
    if digits.isdigit() and point and len(digits) <= types.MOST_DIGITS:
        return Literal(int(text.replace(".", "")), types.decimal(len(digits), len(fraction)))
    return literal(rounded)
