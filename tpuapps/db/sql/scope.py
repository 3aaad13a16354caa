"""The names that a clause of a query can see, and the errors of the SQL front end."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sqlglot import ErrorLevel, exp

from tpuapps.db.columns.sources import Table
from tpuapps.db.errors import UnsupportedQueryError
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Expression, column_for

ONE_ROW = Table("one row", 1, {})
_CLAUSE_NAMES = {"db": "a schema", "catalog": "a catalog", "key_expressions": "USING KEY"}
Outputs = list[tuple[str, Expression]]


@dataclass(frozen=True)
class Relation:
    """A bound query: a plan, and the names and expressions of its columns."""

    node: plan.Node
    names: Sequence[str]
    values: Sequence[Expression]

    def computed(self) -> Relation:
        """With a column of its own plan for each value, which an outer join can make null."""
        refs = {value: column_for(value) for value in self.values if value not in plan.outputs(self.node)}
        node = plan.Compute(self.node, {ref: value for value, ref in refs.items()}) if refs else self.node
        return Relation(node, self.names, [refs.get(value, value) for value in self.values])


def renamed(relation: Relation, alias: exp.TableAlias | None) -> Relation:
    """Apply the column names of `AS name(a, b)`."""
    given = [column.name for column in alias.columns] if alias else []
    if alias and any(column.args.get("kind") for column in alias.columns):
        raise unsupported(alias, "a type in an alias")
    if len(given) > len(relation.names):
        raise ValueError(f"{len(given)} column names are given for {len(relation.names)} columns.")
    return replace(relation, names=[*given, *relation.names[len(given) :]])


def one_row() -> plan.Node:
    return plan.Scan(ONE_ROW, {})


@dataclass(frozen=True)
class Entry:
    """A column in scope. A `hidden` one is a key of USING, which only its table's name still reaches."""

    table: str | None
    name: str
    expression: Expression
    hidden: bool = False
    other_name: str | None = None


Side = tuple[plan.Node, list[Entry]]  # some tables of FROM


def find(scope: Sequence[Entry], name: str, table: str = "") -> Entry | None:
    """Look a column up without regard to case, though an exact spelling wins."""
    entries, wanted = visible(scope, table), name.lower()
    matches = [entry for entry in entries if entry.name.lower() == wanted]
    matches = matches or [entry for entry in entries if entry.other_name == wanted]
    # The key of a USING has no table, and hides the other columns of its name.
    matches = [entry for entry in matches if entry.table is None] or matches
    if len({entry.table for entry in matches}) > 1:
        choices = " or ".join(f"{entry.table}.{entry.name}" for entry in matches)
        raise ValueError(f"column {name!r} is ambiguous. Write {choices}.")
    exact = [entry for entry in matches if entry.name == name]
    return next(iter(exact or matches), None)


def visible(scope: Sequence[Entry], table: str = "") -> list[Entry]:
    if table:
        return [entry for entry in scope if (entry.table or "").lower() == table.lower()]
    return [entry for entry in scope if not entry.hidden]


def unknown(what: str, name: str, known: Iterable[str]) -> KeyError:
    names = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name, names, n=1)
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    advice = f"Did you mean {close[0]!r}?" if close else f"The {what}s are: {listed or 'none'}."
    return KeyError(f"there is no {what} {name!r}. {advice}")


def unsupported(node: exp.Expression, what: str | None = None) -> UnsupportedQueryError:
    text = node.sql(dialect="duckdb", unsupported_level=ErrorLevel.IGNORE).strip()
    if what is None and isinstance(node, exp.Func) and (name := text.partition("(")[0]).isidentifier():
        what = f"the function {name.upper()}"
    shown = text if len(text) <= 80 else text[:77] + "..."
    return UnsupportedQueryError(f"{what or node.key.upper()} is not supported, in: {shown}")


def check_clauses(node: exp.Expression, *known: str) -> None:
    """Refuse any part of `node` that the caller would otherwise ignore. All tables are in the schema main."""
    for key, value in node.args.items():
        if value and key not in known and (key, getattr(value, "name", "").lower()) != ("db", "main"):
            part = value[0] if isinstance(value, list) else value
            is_named = isinstance(part, exp.Expression) and part.key not in ("identifier", "alias", "var")
            name = _CLAUSE_NAMES.get(key, part.key if is_named else key)
            raise unsupported(node, name.strip("_").replace("_", " ").upper())
