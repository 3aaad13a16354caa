"""Read the text of `DataFrame.query` by walking its syntax tree. It is never run as Python."""

from __future__ import annotations

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.lazy.series import ROW_WISE_NAMES, LazySeries

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: operator.invert,
}  # fmt: skip
_FUNCTIONS = {"abs", "sqrt", "exp", "log", "log10", "log1p", "floor", "ceil", "sin", "cos", "tan", "tanh"}
_WHOLE_COLUMN_METHODS = {
    *("mean", "median", "min", "max", "sum", "std", "var", "quantile"),
    *("duplicated", "rank"),
}
_PIECES = re.compile(r"""('(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?)|`([^`]*)`|@(\w+)|([&|])""")
_MAX_CHARACTERS = 100_000


def parse_query(text: str, variables: Mapping[str, Any]) -> Callable[[Callable[[str], Any]], Any]:
    """Give a function that computes the condition, from a function that looks columns up by name."""
    if not isinstance(text, str):
        raise TypeError(f"the condition must be text, not {type(text).__name__}. Use loc for a function.")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"the text is longer than {_MAX_CHARACTERS:,} characters. Pass lists as @variables.")
    quoted: dict[str, str] = {}
    values: dict[str, Any] = {"inf": np.inf}

    def as_python(piece: re.Match[str]) -> str:
        string, column, variable, symbol = piece.groups()
        if column is not None:
            quoted[f"_quoted_{piece.start()}"] = column
            return f" _quoted_{piece.start()} "
        if variable is not None:
            if variable not in variables:
                raise KeyError(f"the variable @{variable} is not defined.")
            values[f"_variable_{variable}"] = variables[variable]
            return f"_variable_{variable}"
        # In pandas' queries, & and | bind as loosely as `and` and `or`.
        return string or {"&": " and ", "|": " or "}[symbol]

    try:
        tree = ast.parse(f"({_PIECES.sub(as_python, text)}\n)", mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise ValueError(
            f"cannot read the condition {text!r}: {getattr(error, 'msg', 'too deep')}."
        ) from None

    def condition(column: Callable[[str], Any]) -> Any:
        result = _Walker(column, quoted, values).value(tree)
        if not (_is_column(result) or np.ndim(result) == 1) or isinstance(result, tuple):
            raise ValueError(f"the condition {text!r} does not give a value for each row.")
        return result

    return condition


def _calculated(operation: ast.operator, left: Any, right: Any) -> Any:
    """Constants may not repeat, format or raise one another into something that fills the memory."""
    if not (_is_column(left) or _is_column(right)):
        if not isinstance(operation, ast.Add) and any(
            isinstance(one, str | bytes | list | tuple) for one in (left, right)
        ):
            raise TypeError(
                "text and lists can only be added in a query's text. Pass the result as an @variable."
            )
        if (
            isinstance(operation, ast.Pow)
            and type(left) is int
            and type(right) is int
            and (right > 64 or left.bit_length() > 64)
        ):
            return np.float64(left) ** right
    try:
        return _OPERATORS[type(operation)](left, right)
    except ZeroDivisionError:
        raise ValueError("a constant is divided by zero.") from None


def _is_column(value: Any) -> bool:
    return isinstance(value, LazySeries | pd.Series)


@dataclass(frozen=True)
class _Walker:
    column: Callable[[str], Any]
    quoted: Mapping[str, str]
    values: Mapping[str, Any]

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant() if node.value is not ...:
                return node.value
            case ast.Name() if node.id in self.values:
                return self.values[node.id]
            case ast.Name():
                return self.column(self.quoted.get(node.id, node.id))
            case ast.List() | ast.Tuple():
                items = [self.value(item) for item in node.elts]
                return items if isinstance(node, ast.List) else tuple(items)
            case ast.BoolOp():
                return functools.reduce(_OPERATORS[type(node.op)], map(self.value, node.values))
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](self.value(node.operand))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _calculated(node.op, self.value(node.left), self.value(node.right))
            case ast.Compare():
                operands = [self.value(operand) for operand in (node.left, *node.comparators)]
                return functools.reduce(operator.and_, map(_compare, node.ops, operands, operands[1:]))
            case ast.Attribute() if not callable(member := self._member(node)):
                return member
            case ast.Call(func=ast.Name(id=name), keywords=[], args=[argument]) if name in _FUNCTIONS:
                return getattr(np, name)(self.value(argument))
            case ast.Call(func=ast.Attribute() as method):
                keywords = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
                return self._member(method)(*map(self.value, node.args), **keywords)
        raise _unsupported(node)

    def _member(self, node: ast.Attribute) -> Any:
        if node.attr not in ROW_WISE_NAMES and node.attr not in _WHOLE_COLUMN_METHODS:
            raise _unsupported(node)
        owner = self.value(node.value)
        if isinstance(owner, int | float | complex | str | bytes | list | tuple | None) and not hasattr(
            owner, node.attr
        ):
            raise _unsupported(node)
        return getattr(owner, node.attr)


def _unsupported(node: ast.expr) -> UnsupportedQueryError:
    shown = ast.unparse(node).replace("_variable_", "@")
    return UnsupportedQueryError(f"{shown} is not supported in a query's text. Use loc[lambda t: ...].")


def _compare(comparison: ast.cmpop, left: Any, right: Any) -> Any:
    tests_list = isinstance(comparison, ast.Eq | ast.NotEq) and (
        isinstance(left, list) or isinstance(right, list)
    )
    if tests_list or isinstance(comparison, ast.In | ast.NotIn):
        column, options = (left, right) if _is_column(left) else (right, left)
        if not _is_column(column):
            raise ValueError("`in` needs a column on one side.")
        found = column.isin(options if pd.api.types.is_list_like(options) else [options])
        return ~found if isinstance(comparison, ast.NotEq | ast.NotIn) else found
    if type(comparison) not in _OPERATORS:
        raise UnsupportedQueryError("`is` is not supported in a query's text. Use == or isna().")
    return _OPERATORS[type(comparison)](left, right)
