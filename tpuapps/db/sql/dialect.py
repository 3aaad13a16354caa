"""sqlglot's parser of DuckDB's dialect, which here leaves the calls of row-wise functions as written."""

from __future__ import annotations

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.tokens import TokenType

from tpuapps.db.functions import SQL_NAMES

_DIALECT = DuckDB()
_DIALECT.INDEX_OFFSET = 0  # or some versions would read x[1] as x[0]


def parse(query: str) -> list[exp.Expression]:
    """Such a call is an `exp.Anonymous`, so its name and its arguments' order are those of the registry."""
    tokens, opened = _DIALECT.tokenize(query), []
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
