"""Group-bys. With dense keys, a pipeline merges each block into a total for every possible key. Other keys,
and measures that need to see a group's rows together, take the rows as a table first.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.statistics import ROW_NUMBERS
from tpuapps.db.columns.terms import Term, positions
from tpuapps.db.columns.types import HUGEINT
from tpuapps.db.logical import plan, printing
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Expression, Ref
from tpuapps.db.physical import collecting, keys
from tpuapps.db.physical.groups import Groups, needs_table
from tpuapps.db.physical.keys import Packing
from tpuapps.db.physical.rows import Rows, total_of
from tpuapps.db.physical.totals import MOST_REDUCED_SLOTS, SingleRows, Totals
from tpuapps.runtime import Work

_FEWEST_COUNTED_ROWS = 1 << 16  # from here on it pays to wait and see whether the keys are unique
_PASSES_PER_SLOT = 3  # each is cleared, merged between the cores, and tested for rows


def with_results(groups: Rows, columns: Mapping[Ref, Column]) -> Rows:
    """The groups with their measures. A sum that its type cannot hold is an error."""
    checked = {
        ref: column.checked(f"{ref} does not fit in {column.type}. Cast its values to DOUBLE.")
        if column.type == HUGEINT or column.type.kind in ("decimal", "interval", "months")
        else column
        for ref, column in columns.items()
    }
    groups = groups.failing([fault for column in checked.values() for fault in column.faults])
    return groups.beside({ref: replace(column, faults=()) for ref, column in checked.items()})


def slot_rows(like: Rows, size: int, mask: Term, estimate: float) -> Rows:
    return Rows(like.query, {}, size, mask, size, min(estimate, size), size)


def aggregate(rows: Rows, node: plan.Aggregate, estimates: Estimates) -> Rows:
    def subject() -> str:
        return printing.title(node)

    arguments = list(dict.fromkeys(part for one in node.measures.values() for part in one.expressions))
    rows = rows.ready_for(Work(scattered=(1 + len(node.measures)) * bool(node.keys)))
    own_keys = [rows.evaluator.value(key) for key in node.keys.values()]
    deciding = [
        one
        for one, key in zip(own_keys, node.keys.values(), strict=True)
        if not estimates.is_implied(key, node.keys.values())
    ]
    group_keys = [keys.group_key(column) for column in deciding]
    packing = Packing(group_keys)
    has_floats = any(column.type.kind == "float" for column in own_keys)
    is_dense = len(deciding) == len(own_keys) and not has_floats and rows.query.strategy != "sort"
    work = max(rows.estimate, rows.scanned / _PASSES_PER_SLOT)
    is_dense = not own_keys or (is_dense and packing.is_dense(rows.query, work, 16 * (1 + len(arguments))))
    if not is_dense or any(needs_table(one, rows) for one in node.measures.values()):
        rows = collecting.packed(
            rows.unblocked(),
            plan.reads(node).union(name for name in rows.entries if not isinstance(name, Ref)),
        )
    rows, columns = rows.evaluate([*node.keys.values(), *arguments])
    values: dict[Expression, Column] = dict(zip([*node.keys.values(), *arguments], columns, strict=True))
    group_keys = [
        keys.group_key(values[key])
        for key in node.keys.values()
        if not estimates.is_implied(key, node.keys.values())
    ]

    if is_dense:
        packing = Packing(group_keys)
        size = terms.padded_size(packing.slots)
        sums = Totals(
            rows, packing.words(group_keys)[0], size if size > MOST_REDUCED_SLOTS else packing.slots
        )
    else:
        strategy = rows.query.choose("db.group", subject, keys.numbering_work(rows.size))
        leaders = keys.first_rows(rows, group_keys, strategy)
        firsts = leaders.equals(positions(rows.size))
        is_first: Term | None = firsts
        groups_guess = min(estimates.rows(node), rows.estimate)
        if rows.size >= _FEWEST_COUNTED_ROWS:
            (groups_guess,) = rows.query.sizes([total_of(firsts)], [groups_guess])
            is_first = None if isinstance(rows.count, int) and groups_guess == rows.count else firsts
        sums = SingleRows(rows) if is_first is None else Totals(rows, leaders, rows.size)
    measuring = Groups(sums, values, subject, may_be_empty=not node.keys)
    results = {ref: measuring.result(one) for ref, one in node.measures.items()}
    if not is_dense:
        sums.run(subject)
        groups = rows.beside({ref: values[key] for ref, key in node.keys.items()}).only(node.keys)
        groups = groups.where(is_first, groups_guess)
        return with_results(groups, {ref: result() for ref, result in results.items()})

    exists = sums.present() if node.keys else lambda: terms.TRUE
    sums.run(subject)
    places = positions(size)
    fitted: Callable[[Term], Term] = (
        (lambda term: term) if sums.count == size else lambda term: term.take(places)
    )
    mask = fitted(exists()) if sums.count == size else fitted(exists()) & (places < sums.count)
    groups = replace(
        slot_rows(rows, size, mask, estimates.rows(node)), bound=min(packing.slots, max(rows.bound, 1))
    )
    named = zip(node.keys.items(), packing.keys(places), strict=True)
    key_columns = {ref: keys.from_group_key(key, values[expression]) for (ref, expression), key in named}
    if len(key_columns) == 1:
        key_columns = {ref: replace(column, statistics=ROW_NUMBERS) for ref, column in key_columns.items()}
    return with_results(
        groups.beside(key_columns), {ref: result().map(fitted) for ref, result in results.items()}
    )
