"""The names that DuckDB gives to the columns of a result."""

from __future__ import annotations

from sqlglot import ErrorLevel, exp

_OPERATORS = {
    **{exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.IntDiv: "//", exp.Mod: "%"},
    **{exp.EQ: "=", exp.NEQ: "!=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="},
    exp.DPipe: "||",
}


def default_name(node: exp.Expression) -> str:
    """DuckDB's name for functions, plain aggregates and arithmetic; the SQL text for the rest."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if isinstance(node, exp.And | exp.Or):
        return "(" + f" {node.key.upper()} ".join(map(default_name, node.flatten())) + ")"
    if type(node) in _OPERATORS:
        return f"({default_name(node.this)} {_OPERATORS[type(node)]} {default_name(node.expression)})"
    if isinstance(node, exp.Count) and isinstance(node.this, exp.Star | None):
        return "count_star()"
    if isinstance(node, exp.Sum | exp.Count | exp.Avg | exp.Min | exp.Max | exp.Median):
        return f"{node.key}({default_name(node.this)})"
    if isinstance(node, exp.Anonymous):
        return f"{node.name.lower()}({', '.join(map(default_name, node.expressions))})"
    if isinstance(node, exp.Column) and not any(part.args.get("quoted") for part in node.parts):
        return ".".join(part.name for part in node.parts)
    return node.sql(dialect="duckdb", normalize_functions="lower", unsupported_level=ErrorLevel.IGNORE)
