"""The join-then-aggregate product: (left groups × keys) times (keys × right groups), on the matrix unit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tpuapps import core
from tpuapps.core import ceil_divide
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers
from tpuapps.db.columns.terms import INT32, Term, all_of, positions, where
from tpuapps.db.columns.types import DOUBLE
from tpuapps.db.logical import plan
from tpuapps.db.logical.expressions import Call, Expression, Ref
from tpuapps.db.logical.measures import Measure
from tpuapps.db.logical.plan import Aggregate
from tpuapps.db.physical import collecting, keys, matrices
from tpuapps.db.physical.aggregates import aggregate, slot_rows, with_results
from tpuapps.db.physical.joins import comparable
from tpuapps.db.physical.keys import Packing, rounded
from tpuapps.db.physical.matrices import Shape
from tpuapps.db.physical.rows import Entries, Rows, Selection, selected, total_of
from tpuapps.db.physical.totals import Result, Totals
from tpuapps.runtime import Work

if TYPE_CHECKING:
    from tpuapps.db.physical.operators import Operators

_BLOCK_BITS = 8
_MOST_CELLS = 1 << 28
_MOST_KEYS = 1 << 23  # so that sums of products of digits are exact in float64
# With fewer pairs to a row, listing them is quicker than numbering sparse keys to see whether a product pays.
_PAIRS_PER_NUMBERED_ROW = 8
# With so many pairs to each possible group, and about so large a share of them estimated, all may have a sum.
_PAIRS_PER_FULL_CELL, _FULL_SHARE = 16, 0.8


@dataclass(frozen=True)
class _Side:
    """Rows, the cell of each in the side's matrices, and the measures that fill those."""

    rows: Rows
    cells: Term
    measures: Mapping[Any, Measure]
    groups: Callable[[Term], Entries]
    group_count: int = 0  # how many of its slots stand for a group, if the slots are the groups' own numbers


Layouts = dict[str, tuple[Shape, Callable[[], list[_Side]]]]  # by strategy


def _work(shape: Shape, channels: int, rows: float) -> Work:
    blocks, height, depth, width = shape
    cells = blocks * (height * depth + depth * width + height * width)
    again = Work(scattered=8 * blocks * height * width * (blocks > 1))
    return (
        Work(products=math.prod(shape), dtype="float64", elementwise=100 * cells, scattered=rows) + again
    ) * channels


def product(operators: Operators, node: Aggregate) -> Rows | None:
    """The groups of an aggregate that `is_product`, or None if its pairs are better listed."""
    query, estimates, join = operators.query, operators.estimates, node.child
    assert isinstance(join, plan.Join)
    channels, pairs = 1 + len(node.measures), estimates.rows(join)
    sides = plan.children(join)
    rows = sum(estimates.rows(side.child if isinstance(side, Aggregate) else side) for side in sides)
    listing = Work(scanned=2, scattered=1 + channels, gathered=4 + 2 * channels) * (pairs + rows)
    listed = "sort" if query.strategy == "sort" else "gather"

    def fits(shape: Shape) -> bool:
        blocks, height, depth, width = shape
        cells = blocks * max(height * depth, depth * width, height * width)
        return cells <= min(query.memory // (16 * channels), _MOST_CELLS) and depth <= _MOST_KEYS

    def pays(shape: Shape) -> bool:
        return query.target.seconds(_work(shape, channels, rows)) <= query.target.seconds(listing)

    layouts: Layouts = {}
    is_forced = query.strategy in ("matmul", "blocked", "fused")
    if query.strategy in ("auto", "host", "matmul", "fused"):
        dense = _dense_sides(operators, node, join).items()
        layouts = {name: one for name, one in dense if fits(one[0]) and (is_forced or pays(one[0]))}
    may_pay = query.strategy in ("auto", "host") and pairs > _PAIRS_PER_NUMBERED_ROW * rows
    may_pay = may_pay and estimates.rows(node) <= _MOST_CELLS
    if not layouts and (is_forced or may_pay):
        layouts = {name: one for name, one in _numbered_sides(operators, node, join).items() if fits(one[0])}

    def subject() -> str:
        sizes = {
            name: " × ".join(f"{n:,}" for n in one[0][one[0][0] == 1 :]) for name, one in layouts.items()
        }
        return "; ".join(
            [f"about {pairs:,.0f} pairs", *(f"{name} is {size}" for name, size in sizes.items())]
        )

    options = {name: _work(shape, channels, rows) for name, (shape, _) in layouts.items()}
    strategy = query.choose("db.join_aggregate", subject, options | {listed: listing})
    if strategy == listed:
        return None
    shape, make_sides = layouts[strategy]
    if (groups := _multiplied(node, make_sides(), shape, estimates.rows(node), pairs)) is None:
        return None
    if shape[0] == 1 and node.keys:
        return groups
    again = {ref: Measure("sum", ref) for ref in node.measures}
    return aggregate(groups, Aggregate(join, {ref: ref for ref in node.keys}, again), estimates)


def _own_groups(node: Aggregate, side: plan.Node) -> dict[Ref, Expression]:
    return {ref: key for ref, key in node.keys.items() if key in plan.outputs(side)}


def _dense_sides(operators: Operators, node: Aggregate, join: plan.Join) -> Layouts:
    """The matrices straight from the rows below both aggregates. Keys and groups are their own numbers."""
    below = [side for side in plan.children(join) if isinstance(side, Aggregate)]
    if len(below) < 2 or any(key.type.kind == "float" for side in below for key in side.keys):
        return {}
    rows: list[Rows] = []
    values: dict[Expression, Column] = {}
    for summed in below:
        own, columns = operators.input_of(summed, frozenset()).evaluate(list(summed.keys.values()))
        rows.append(own)
        values.update(zip(summed.keys, columns, strict=True))
    matched = comparable([values[k.left] for k in join.keys], [values[k.right] for k in join.keys], join.keys)
    depth = Packing(matched[1].values)
    groups = [{ref: values[key] for ref, key in _own_groups(node, side).items()} for side in below]
    group_keys = [list(map(keys.group_key, own.values())) for own in groups]
    packings = list(map(Packing, group_keys))

    def side(place: int) -> _Side:
        (own, valid), packing = matched[place], packings[place]
        kept = rows[place].where(all_of(depth.covers(own), valid))

        def decoded(slots: Term) -> Entries:
            named = zip(groups[place].items(), packing.keys(slots), strict=True)
            return {ref: (keys.from_group_key(key, like), None) for (ref, like), key in named}

        group, key = packing.words(group_keys[place])[0], depth.words(own)[0]
        count = math.prod(one.high - one.low + 1 for one in group_keys[place])
        return _Side(kept, group * depth.slots + key, below[place].measures, decoded, count)

    return {"matmul": ((1, packings[0].slots, depth.slots, packings[1].slots), lambda: [side(0), side(1)])}


def _ranks(table: Rows, key_values: Sequence[Integers]) -> tuple[Term, Term, Term]:
    """Each row's place among the distinct keys in their order, a row for each place, and their number."""
    order = keys.sorted_rows(table, key_values)
    is_new = keys.starts_run(table, key_values, order) & table.mask.take(order)
    numbers = keys.running(is_new.astype(INT32))
    firsts = keys.scattered(table.size, 0, where(is_new, numbers - 1, -1), order)
    return keys.scattered(table.size, 0, order, numbers - 1), firsts, terms.apply(core.max, numbers)


def _numbered_sides(operators: Operators, node: Aggregate, join: plan.Join) -> Layouts:
    """The matrices from both aggregates' results, over only the keys and groups that occur.

    For "blocked", each block of neighbouring keys has matrices of its own, over only its groups.
    """
    tables = [collecting.packed(operators.shared(side), ()) for side in plan.children(join)]
    (own, own_valid), (theirs, their_valid) = comparable(
        [tables[0].evaluator.value(key.left) for key in join.keys],
        [tables[1].evaluator.value(key.right) for key in join.keys],
        join.keys,
    )
    right, packing = tables[1].where(their_valid), Packing(theirs)
    left = tables[0].where(all_of(packing.covers(own), own_valid))
    leader = keys.find(keys.leaders(right, theirs, "hash")[1], "hash", left, packing.words(own))
    ranks, _, key_count = _ranks(right, theirs)
    tables, key_numbers = [left.where(leader >= 0), right], [ranks.take(leader), ranks]

    layouts: dict[str, list[tuple[Term, Term, Term, Term]]] = {"matmul": [], "blocked": []}
    most_blocks = ceil_divide(right.size, 1 << _BLOCK_BITS)
    for table, key, child in zip(tables, key_numbers, plan.children(join), strict=True):
        groups = [keys.group_key(table.evaluator.value(one)) for one in _own_groups(node, child).values()]
        for name, block in (("matmul", key * 0), ("blocked", key >> _BLOCK_BITS)):
            rank, firsts, _ = _ranks(table, [Integers((block,), 0, most_blocks), *groups])
            starts = keys.scattered(most_blocks, table.size, where(table.mask, block, -1), rank, "min")
            layouts[name].append((block, rank - starts.take(block), starts, firsts))
    extents = [
        terms.apply(core.max, where(t.mask, one[1], 0)) + 1
        for pair in layouts.values()
        for t, one in zip(tables, pair, strict=True)
    ]
    guess = [
        operators.estimates.groups(side, _own_groups(node, side).values()) for side in plan.children(join)
    ]
    depth, *sizes = (
        rounded(max(n, 1))
        for n in operators.query.sizes([key_count, *extents], [right.estimate / guess[1], *guess * 2])
    )
    shapes = {
        "matmul": (1, sizes[0], depth, sizes[1]),
        "blocked": (ceil_divide(depth, 1 << _BLOCK_BITS), sizes[2], min(depth, 1 << _BLOCK_BITS), sizes[3]),
    }

    def side(name: str, place: int) -> _Side:
        (block, local, starts, firsts), table = layouts[name][place], tables[place]
        height, width = shapes[name][1 + 2 * place], shapes[name][2]
        named = {
            ref: table.entries[key] for ref, key in _own_groups(node, plan.children(join)[place]).items()
        }
        key = key_numbers[place] % width
        cells = block * (height * width) + local * width + key

        def decoded(slots: Term) -> Entries:
            return selected(named, Selection(firsts.take(starts.take(slots // height) + slots % height)))

        return _Side(table, cells, {name: Measure("sum", name) for name in table.entries}, decoded)

    def sides(name: str) -> list[_Side]:
        return [side(name, 0), side(name, 1)]

    return {name: (shape, functools.partial(sides, name)) for name, shape in shapes.items()}


def _exactness(
    lengths: list[np.ndarray], *, is_exact: Sequence[bool], depth: int, has_floats: bool
) -> list[matrices.Exactness | None] | None:
    """That of each product of integers, given the lengths of each product's two sides in turn.

    None if a float is not finite, since zero times it would spoil other groups.
    """
    lengths = [own.astype(float) for own in lengths]
    if not all(np.all(own < (math.inf if has_floats else 2.0**60)) for own in lengths):
        return None
    return [
        matrices.exactness(left, right, depth, has_floats=has_floats) if exact else None
        for exact, left, right in zip(is_exact, lengths[::2], lengths[1::2], strict=True)
    ]


def _summed(side: _Side, names: Sequence[Expression], cells: int) -> tuple[Totals, dict[Expression, Result]]:
    measures = {name: side.measures[name] for name in names}
    arguments = [one.argument for one in measures.values() if one.argument is not None]
    rows, columns = side.rows.evaluate(arguments)
    values: dict[Expression | None, Column] = dict(zip(arguments, columns, strict=True))
    sums = Totals(rows, side.cells, cells)
    return sums, {name: sums.measure(one, values.get(one.argument)) for name, one in measures.items()}


def _subject() -> str:
    return "the matrices of a product"


def _multiplied(
    node: Aggregate, sides: Sequence[_Side], shape: Shape, estimate: float, pairs: float
) -> Rows | None:
    """None if the values rule a product out."""
    query, (blocks, height, depth, width) = sides[0].rows.query, shape
    factors = {
        ref: one.argument.arguments for ref, one in node.measures.items() if isinstance(one.argument, Call)
    }
    summed = [
        _summed(side, [own[place] for own in factors.values()], blocks * (height, width)[place] * depth)
        for place, side in enumerate(sides)
    ]
    # If no possible group's sum is zero, nobody needs to know which cells of the two sides have rows.
    possible = sides[0].group_count * sides[1].group_count
    may_be_full = 0 < possible <= min(estimate / _FULL_SHARE, pairs / _PAIRS_PER_FULL_CELL) and all(
        side.rows.is_scan or not side.rows.loops for side in sides
    )
    filled: list[dict[Expression, Column]] = []
    for sums, later in summed:
        if not may_be_full:
            sums.present()
        sums.run(_subject)
        filled.append({name: total() for name, total in later.items()})
    lengths = [
        {name: matrices.longest_rows(column, shape) for name, column in side.items()} for side in filled
    ]
    if query.threads > 1:
        query.compute(*(list(side.values()) for side in lengths))
    has_floats = query.target.has_native_64_bit
    exactness = query.decide(
        [side[name] for names in factors.values() for side, name in zip(lengths, names, strict=True)],
        functools.partial(
            _exactness, is_exact=[ref.type != DOUBLE for ref in factors], depth=depth, has_floats=has_floats
        ),
    )
    if exactness is None:
        query.note("db.join_aggregate", "gather", "a product cannot take values that are not finite")
        return None

    @functools.cache
    def everywhere(place: int) -> Term:
        sums = summed[place][0]
        return sums.now(sums.present(), _subject)

    size = terms.padded_size(blocks * height * width)
    any_pair = functools.partial(matrices.any_pair, shape=shape, has_floats=has_floats)
    results, has_pairs = {}, terms.FALSE
    for (ref, names), exact in zip(factors.items(), exactness, strict=True):
        left, right = (side[name] for side, name in zip(filled, names, strict=True))
        if exact is None:
            result = Column.of_floats(matrices.float_product(left, right, shape))
        else:
            data = matrices.exact_product(left.data, right.data, exact, shape, has_floats=has_floats)
            result = Column(ref.type, data)
        is_nonzero = ~result.key().equals(0)
        has_pairs = has_pairs | is_nonzero
        if left.valid is not None or right.valid is not None:
            valid = [everywhere(n) if one.valid is None else one.valid for n, one in enumerate((left, right))]
            result = result.only_where(any_pair(valid, is_nonzero))
        results[ref] = result
    is_full = may_be_full and query.sizes([total_of(has_pairs)], [possible]) == [possible]
    mask = has_pairs if is_full else any_pair([everywhere(0), everywhere(1)], has_pairs)
    groups, cells = slot_rows(sides[0].rows, size, mask, estimate), positions(size)
    if is_full and possible == size:
        groups = Rows.table(query, {}, size)
    right_slots = cells % width + (cells // (height * width) * width if blocks > 1 else 0)
    return with_results(
        replace(groups, entries={**sides[0].groups(cells // width), **sides[1].groups(right_slots)}), results
    )
