"""Turn the text of a query into a syntax tree, and its parameters into constants."""

from __future__ import annotations

import collections
import datetime
import decimal
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokens import TokenType

from tpuapps.db import functions
from tpuapps.db.columns.types import DATE, TIMESTAMP, Type
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.logical.expressions import Literal
from tpuapps.db.sql.syntax import dialect

MAX_QUERY_CHARACTERS = 1_000_000
NOW = "now()"  # The clock is a parameter, so that all of a query reads the same time.
_QUERY_STARTS = {"SELECT", "WITH", "FROM", "(", "VALUES", "TABLE"}
_QUERY_STARTS |= {"DESCRIBE", "DESC", "SUMMARIZE", "PIVOT", "UNPIVOT"}
_CLOCKS = {
    **dict.fromkeys(["currentdate", "today"], DATE),
    **dict.fromkeys(["localtimestamp", "current_localtimestamp"], TIMESTAMP),
    **dict.fromkeys(["currenttimestamp", "now", "get_current_timestamp"], Type("timestamp", zone="UTC")),
}
_SCALARS = (
    np.generic
    | int
    | float
    | str
    | decimal.Decimal
    | datetime.date
    | datetime.time
    | datetime.timedelta
    | None
)
_LISTS = (list, tuple, set, frozenset, np.ndarray, pd.Series, pd.Index)


@dataclass(frozen=True)
class Statement:
    """The tree is shared between calls, so nothing may change it."""

    tree: exp.Expression
    parameters: frozenset[str]
    table_uses: Mapping[str, int]
    reads_clock: bool


@functools.lru_cache(maxsize=128)
def parse(query: str) -> Statement:
    if len(query) > MAX_QUERY_CHARACTERS:
        raise ValueError(
            f"the query has {len(query):,} characters and the limit is {MAX_QUERY_CHARACTERS:,}. "
            "Pass long lists as parameters or as tables."
        )
    try:
        trees = dialect.parse(_checked_and_numbered(query))
    except TokenError as error:
        raise ValueError(f"cannot read the query; is a quote left open? {error}") from None
    except ParseError as error:
        if "recursion" in str(error):
            raise RecursionError from None
        if not error.errors:
            raise ValueError(f"syntax error: {error}") from None
        first = error.errors[0]
        problem = str(first["description"]).partition(" but got")[0].partition(" for <class")[0]
        place = f"line {first['line']}, column {first['col']}, near {first['highlight']!r}"
        raise ValueError(f"syntax error at {place}: {problem}.") from None
    trees = [tree for tree in trees if not isinstance(tree, exp.Semicolon)]
    if len(trees) != 1:
        raise ValueError(f"expected one query but found {len(trees)}. Run them one at a time.")
    (tree,) = trees
    assert isinstance(tree, exp.Expression)
    parameters = frozenset(mark.name.lower() for mark in tree.find_all(exp.Placeholder))
    uses = collections.Counter(one.name.lower() for one in tree.find_all(exp.Table))
    return Statement(tree, parameters, uses, any(map(clock_type, tree.find_all(exp.Func))))


def clock_type(node: Any) -> Type | None:
    """The type in which it gives the present time, if it does."""
    is_named = isinstance(node, exp.Anonymous) and not node.expressions
    return _CLOCKS.get(node.name.lower() if is_named else node.key)


def _checked_and_numbered(query: str) -> str:
    """Write `?, ?` as `$1, $2`: the tree does not keep the order of the text."""
    tokens = sqlglot.tokenize(query, dialect="duckdb")
    if not tokens:
        raise ValueError("the query is empty.")
    if tokens[0].text.upper() not in _QUERY_STARTS:
        raise UnsupportedQueryError(f"{tokens[0].text.upper()} is not supported: only SELECT queries are.")
    marks = [
        token.start
        for token in tokens
        if query[token.start] == "?" and token.token_type not in (TokenType.STRING, TokenType.IDENTIFIER)
    ]
    pieces = [query[start + 1 : stop] for start, stop in zip([-1, *marks], [*marks, None], strict=True)]
    return pieces[0] + "".join(f"${number} {piece}" for number, piece in enumerate(pieces[1:], start=1))


def bind_parameters(statement: Statement, params: Any) -> dict[str, Any]:
    """The value of each parameter, by its name or number."""
    if isinstance(params, Mapping):
        values = {str(name).lower(): value for name, value in params.items()}
    elif params is None or (
        isinstance(params, Sequence | np.ndarray) and not isinstance(params, str | bytes)
    ):
        values = {
            str(number): value for number, value in enumerate([] if params is None else params, start=1)
        }
    else:
        raise TypeError(f"params must be a list (for ?) or a dict (for $name), not {type(params).__name__}.")
    if missing := statement.parameters - values.keys():
        raise ValueError(f"no value was given for parameter {', '.join(sorted(missing))}. Pass it in params.")
    if extra := values.keys() - statement.parameters:
        raise ValueError(f"the query has no parameter {', '.join(sorted(extra))}. Remove it from params.")
    return {**values, NOW: datetime.datetime.now().astimezone()} if statement.reads_clock else values


def is_list(value: Any) -> bool:
    return isinstance(value, _LISTS)


def constant(value: Any) -> Literal:
    """A parameter's value as an expression. It is never read as SQL."""
    if not is_list(value) and pd.isna(value) is True:
        value = None
    if not isinstance(value, _SCALARS):
        raise TypeError(
            f"parameters are a number, text, a date, None or a list after IN, not {type(value).__name__}."
        )
    return functions.literal(value)
