"""Stars and COLUMNS: what stands for several columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from tpuapps.db.logical.expressions import Literal
from tpuapps.db.sql.expressions.scalars import Binder
from tpuapps.db.sql.scope import Entry, check_clauses, unknown, unsupported, visible

Picked = list[tuple[str, Entry | exp.Expression]]  # each with its name; REPLACE gives an expression


def _is_star(node: exp.Expression | None) -> bool:
    return isinstance(node, exp.Star) or (isinstance(node, exp.Column) and node.is_star)


def _pattern_star(node: exp.Expression) -> exp.Expression | None:
    """The star of `* LIKE 'a%'` and the like."""
    if isinstance(node, exp.Not | exp.Escape):
        return _pattern_star(node.this)
    is_match = isinstance(node, exp.Like | exp.ILike | exp.RegexpFullMatch | exp.SimilarTo | exp.Glob)
    return node.this if is_match and _is_star(node.this) else None


def _starred(node: exp.Expression, scope: Sequence[Entry]) -> Picked:
    star, table = node if isinstance(node, exp.Star) else node.this, node.text("table")
    check_clauses(star, "except_", "replace", "rename")
    entries = visible(scope, table)
    if not entries:
        raise unknown("table", table or "*", (entry.table for entry in scope if entry.table))

    def matching(column: exp.Expression) -> list[Entry]:
        if not isinstance(column, exp.Column):
            raise ValueError(
                f"EXCLUDE needs the names of columns, as does RENAME, in {star.sql(dialect='duckdb')}."
            )
        own = visible(entries, column.table or table)
        if not (found := [entry for entry in own if entry.name.lower() == column.name.lower()]):
            raise unknown("column", column.name, (entry.name for entry in entries))
        return found

    excluded = {entry for one in star.args.get("except_") or [] for entry in matching(one)}
    replaced = {
        entry: one for one in star.args.get("replace") or [] for entry in matching(exp.column(one.alias))
    }
    names = {entry: one.alias for one in star.args.get("rename") or [] for entry in matching(one.this)}
    if clash := excluded & {*replaced, *names} or replaced.keys() & names.keys():
        raise ValueError(f"column {clash.pop().name!r} can be in only one of EXCLUDE, REPLACE and RENAME.")
    return [
        (replaced[entry].alias, replaced[entry].this)
        if entry in replaced
        else (names.get(entry, entry.name), entry)
        for entry in entries
        if entry not in excluded
    ]


def _swapped(node: exp.Expression, olds: Sequence[exp.Expression], new: exp.Expression) -> exp.Expression:
    """A copy with `new` in the place of each of some parts."""
    copy = exp.Paren(this=node.copy())
    for part, copied in list(zip(node.walk(), copy.this.walk(), strict=True)):
        if any(part is old for old in olds):
            copied.replace(new.copy())
    return copy.this


def _passing(picked: Picked, test: exp.Expression, names: Sequence[exp.Expression], binder: Binder) -> Picked:
    """Those for which a condition holds, with their name in the place of its parts `names`."""
    results = [binder.condition(_swapped(test, names, exp.Literal.string(name))) for name, _ in picked]
    if not all(isinstance(result, Literal) for result in results):
        raise ValueError(f"{test.sql(dialect='duckdb')} may read only a column's name.")
    return [one for one, result in zip(picked, results, strict=True) if getattr(result, "value", None)]


def picked(node: exp.Expression, scope: Sequence[Entry], binder: Binder) -> Picked | None:
    """The columns of a star, or None for anything else."""
    if star := _pattern_star(node):
        return _some(_passing(_starred(star, scope), node, [star], binder), node)
    return _starred(node, scope) if _is_star(node) else None


def _some(columns: Picked, node: exp.Expression) -> Picked:
    if not columns:
        raise ValueError(f"no column matches {node.sql(dialect='duckdb')}.")
    return columns


def _text(node: exp.Expression, binder: Binder) -> str:
    value = binder.bind(node)
    if not (isinstance(value, Literal) and isinstance(value.value, str)):
        raise unsupported(node, "COLUMNS of anything but a star, a pattern, a list of names or a lambda")
    return value.value


def _matched(node: exp.Expression, scope: Sequence[Entry], binder: Binder) -> Picked:
    """The columns of COLUMNS."""
    if (columns := picked(given := node.this, scope, binder)) is not None:
        return _some(columns, node)
    columns = _starred(exp.Star(), scope)
    if isinstance(given, exp.Lambda):
        variable = given.expressions[0].name.lower()
        uses = [one for one in given.this.find_all(exp.Identifier) if one.name.lower() == variable]
        uses = [one.parent if isinstance(one.parent, exp.Column) else one for one in uses]  # type: ignore[misc]
        return _some(_passing(columns, given.this, uses, binder), node)
    if isinstance(given, exp.Array):
        wanted, names = [_text(one, binder).lower() for one in given.expressions], dict(columns)
        if missing := set(wanted).difference(map(str.lower, names)):
            raise unknown("column", min(missing), names)
        return _some([one for one in columns if one[0].lower() in wanted], node)
    flags = pc.match_substring_regex(pa.array([name for name, _ in columns]), _text(given, binder))
    return _some([one for one, flag in zip(columns, flags.to_pylist(), strict=True) if flag], node)


def _syntax(column: Entry | exp.Expression) -> exp.Expression:
    return exp.column(column.name, column.table) if isinstance(column, Entry) else column.copy()


def _uses(node: exp.Expression) -> list[exp.Expression]:
    """A COLUMNS in a subquery is that query's."""
    parts = node.walk(prune=lambda part: isinstance(part, exp.Query | exp.Columns))
    return [part for part in parts if isinstance(part, exp.Columns)]


def _copies(
    node: exp.Expression, scope: Sequence[Entry], binder: Binder
) -> list[tuple[str | None, exp.Expression]]:
    """The expression once for each column of its COLUMNS, with that column's name."""
    if any(one.args.get("unpack") for one in _uses(node)):
        node = exp.Paren(this=node.copy())
        for one in [one for one in _uses(node) if one.args.get("unpack")]:
            columns = [_syntax(column) for _, column in _matched(one, scope, binder)]
            if one.parent is None or one.parent is node or "expressions" not in one.parent.arg_types:
                raise unsupported(one, "*COLUMNS outside the arguments of a function")
            if one.arg_key == "this":
                one.parent.set("expressions", columns[1:] + one.parent.expressions)
            one.replace(columns[0] if one.arg_key == "this" else columns)
        node = node.this
    if not (uses := _uses(node)):
        return [(None, node)]
    if any(one != uses[0] for one in uses):
        raise ValueError(
            f"all the COLUMNS of an expression must be the same, in {node.sql(dialect='duckdb')}."
        )
    return [(name, _swapped(node, uses, _syntax(one))) for name, one in _matched(uses[0], scope, binder)]


def expanded(node: exp.Expression, scope: Sequence[Entry], binder: Binder) -> list[exp.Expression]:
    if (columns := picked(node, scope, binder)) is not None:
        return [_syntax(column) for _, column in columns]
    return [one for _, one in _copies(node, scope, binder)]


def items(node: exp.Expression, scope: Sequence[Entry], binder: Binder) -> list[Entry | exp.Expression]:
    r"""For an item of a select list. In the alias of COLUMNS, \0 is the name and \1 a pattern's group."""
    if (columns := picked(node, scope, binder)) is not None:
        return [
            replace(one, name=name) if isinstance(one, Entry) else exp.Alias(this=one.copy(), alias=name)
            for name, one in columns
        ]
    copies = _copies(node, scope, binder)
    if copies[0][0] is None:
        return [copies[0][1]]
    names = [name for name, _ in copies]
    if isinstance(node, exp.Alias):
        given = _uses(node)[0].this
        pattern = _text(given, binder) if isinstance(given, exp.Literal | exp.Placeholder) else ""
        names = pc.replace_substring_regex(
            pa.array(names), f"(?s)^.*?(?:{pattern}).*$", node.alias
        ).to_pylist()
    return [exp.Alias(this=one.unalias(), alias=name) for name, (_, one) in zip(names, copies, strict=True)]
