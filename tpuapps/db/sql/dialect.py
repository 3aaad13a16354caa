"""sqlglot's parser of DuckDB's dialect, which here leaves the calls of row-wise functions as written."""

from __future__ import annotations

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.tokens import Token, TokenType

from tpuapps.db.functions import SQL_NAMES

_DIALECT = DuckDB()
_DIALECT.INDEX_OFFSET = 0  # or some versions would read x[1] as x[0]
_ENDINGS = (TokenType.ORDER_BY, TokenType.LIMIT, TokenType.OFFSET)


def _with_pivots_in_from(tokens: list[Token]) -> list[Token]:
    """Write `PIVOT t ON a ORDER BY b`, which sqlglot cannot read, as `FROM (PIVOT t ON a) ORDER BY b`."""
    result: list[Token] = []
    # At each depth: the place of a PIVOT statement, or whether one may still come.
    pivots: list[int | bool] = [True]
    for token in tokens:
        kind, start = token.token_type, pivots[-1]
        if kind == TokenType.L_PAREN:
            pivots.append(True)
        elif kind == TokenType.R_PAREN and len(pivots) > 1:
            pivots.pop()
        elif kind in (TokenType.PIVOT, TokenType.UNPIVOT) and start is True:
            pivots[-1] = len(result)
        elif kind in (TokenType.SELECT, TokenType.FROM, TokenType.JOIN):
            pivots[-1] = False
        elif kind in _ENDINGS and not isinstance(start, bool):
            result[start:start] = Token(TokenType.FROM, "FROM"), Token(TokenType.L_PAREN, "(")
            result.append(Token(TokenType.R_PAREN, ")"))
            pivots[-1] = False
        result.append(token)
    return result


def parse(query: str) -> list[exp.Expression]:
    """Such a call is an `exp.Anonymous`, so its name and its arguments' order are those of the registry."""
    tokens, opened = _with_pivots_in_from(_DIALECT.tokenize(query)), []
    for place, token in enumerate(tokens):
        token.comments = []
        if token.token_type == TokenType.L_PAREN:
            opened.append(tokens[place - 1].text.lower())
        elif token.token_type == TokenType.R_PAREN and opened and opened.pop() in SQL_NAMES:
            token.comments = [exp.SQLGLOT_ANONYMOUS]
    trees = [tree for tree in _DIALECT.parser().parse(tokens, query) if isinstance(tree, exp.Expression)]
    for node in (node for tree in trees for node in tree.walk()):
        node.comments = None
    return trees
