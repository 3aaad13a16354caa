"""sqlglot's parser of DuckDB's dialect, which here leaves the calls of row-wise functions as written."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.tokens import Token, TokenType

from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.functions import SQL_NAMES

_DIALECT = DuckDB()
_DIALECT.INDEX_OFFSET = 0  # or sqlglot would read x[1] as x[0]
# sqlglot would refuse DISTINCT before the two arguments of these aggregates.
_AS_WRITTEN = {*SQL_NAMES, "corr", "covar_pop", "covar_samp", "arg_min", "arg_max", "min_by", "max_by"}
_AS_WRITTEN |= {
    f"regr_{name}" for name in ["avgx", "avgy", "count", "intercept", "r2", "slope", "sxx", "sxy", "syy"]
}
_ENDINGS = (TokenType.ORDER_BY, TokenType.LIMIT, TokenType.OFFSET)
_ITEM_ENDS = (TokenType.COMMA, TokenType.R_PAREN, TokenType.GROUP_BY, TokenType.SEMICOLON, *_ENDINGS)
_QUERIES = (TokenType.SELECT, TokenType.FROM, TokenType.WITH)


@dataclass
class _Depth:
    """What is known of the tokens between two parentheses."""

    may_pivot: bool = True
    pivot: int | None = None  # the place of a PIVOT or UNPIVOT statement
    is_in_item: bool = False


def _mark(text: str) -> Token:
    return Token({"(": TokenType.L_PAREN, ")": TokenType.R_PAREN, "FROM": TokenType.FROM}[text], text)


def _with_readable_pivots(tokens: Sequence[Token]) -> list[Token]:
    """sqlglot reads only part of a PIVOT statement's syntax, so the rest gets parentheses.

    Each item of USING and IN has its own, and before ORDER BY or LIMIT the statement becomes `FROM (...)`.
    """
    result: list[Token] = []
    depths = [_Depth()]
    for place, token in enumerate(tokens):
        kind, depth, opens_item = token.token_type, depths[-1], False
        if depth.is_in_item and kind in _ITEM_ENDS:
            result.append(_mark(")"))
            depth.is_in_item = opens_item = kind == TokenType.COMMA
        if kind == TokenType.L_PAREN:
            follows_in = depth.pivot is not None and tokens[place - 1].token_type == TokenType.IN
            is_query = any(one.token_type in _QUERIES for one in tokens[place + 1 : place + 2])
            opens_item = follows_in and not (depth.is_in_item or is_query)
            depths.append(_Depth(is_in_item=opens_item))
        elif kind == TokenType.R_PAREN and len(depths) > 1:
            depths.pop()
        elif kind in (TokenType.PIVOT, TokenType.UNPIVOT) and depth.may_pivot:
            depth.pivot = len(result)
        elif kind in (TokenType.SELECT, TokenType.FROM, TokenType.JOIN) and not depth.is_in_item:
            depth.may_pivot, depth.pivot = False, None
        elif kind == TokenType.USING and depth.pivot is not None:
            depth.is_in_item = opens_item = True
        elif kind in _ENDINGS and depth.pivot is not None:
            result[depth.pivot : depth.pivot] = _mark("FROM"), _mark("(")
            result.append(_mark(")"))
            depth.pivot = None
        result += [token, _mark("(")] if opens_item else [token]
    return [*result, _mark(")")] if depths[-1].is_in_item else result


def _with_fractions_apart(tokens: Sequence[Token]) -> Iterator[Token]:
    """`INTERVAL '1.5' DAY` is one day. sqlglot would read it as `INTERVAL '1.5 day'`, which is 36 hours."""
    for place, token in enumerate(tokens):
        beside = [one.token_type for one in tokens[place - 1 : place + 2 : 2]]
        if beside == [TokenType.INTERVAL, TokenType.VAR] and re.fullmatch(r"-?\d*\.\d+", token.text):
            yield from (_mark("("), Token(TokenType.NUMBER, token.text), _mark(")"))
        else:
            yield token


def parse(query: str) -> list[exp.Expression]:
    """Such a call is an `exp.Anonymous`, so its name and its arguments' order are those of the registry."""
    tokens, opened = list(_with_fractions_apart(_with_readable_pivots(_DIALECT.tokenize(query)))), []
    if tokens[0].token_type == TokenType.TABLE:
        tokens[0] = _mark("FROM")
    for place, token in enumerate(tokens):
        token.comments = []
        if token.token_type == TokenType.LT and tokens[place - 1].token_type == TokenType.RANGE:
            tokens[place - 1].token_type = TokenType.VAR  # the column of range(), and not a type RANGE<...>
        is_bare = token.token_type == TokenType.VAR and tokens[place - 1].token_type == TokenType.R_PAREN
        if is_bare and token.text.upper() == "EXPORT_STATE":  # which sqlglot would take for an alias
            raise UnsupportedQueryError("EXPORT_STATE is not supported.")
        if token.token_type == TokenType.L_PAREN:
            opened.append(tokens[place - 1].text.lower())
        elif token.token_type == TokenType.R_PAREN and opened and opened.pop() in _AS_WRITTEN:
            token.comments = [exp.SQLGLOT_ANONYMOUS]
    trees = [tree for tree in _DIALECT.parser().parse(tokens, query) if isinstance(tree, exp.Expression)]
    for node in (node for tree in trees for node in tree.walk()):
        node.comments = None
    return trees
