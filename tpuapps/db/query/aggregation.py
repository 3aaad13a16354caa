"""Run an Aggregate node. Over joins it takes the first of these ways that applies:

1. Tables with unique keys are looked up, and if one table remains, it is summarised.
2. Sums, counts, means and extremes move below the joins and become matrix products (`fusion`).
3. The join is built and summarised a batch at a time, and the partial results are merged.
4. The whole join is built.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tpuapps.db import _columns
from tpuapps.db.grouping import groupby
from tpuapps.db.keys import PairCodes
from tpuapps.db.query import plan, streaming
from tpuapps.db.query.context import Context
from tpuapps.db.query.dense_totals import DenseTotals, has_plain_sums
from tpuapps.db.query.evaluation import evaluate
from tpuapps.db.query.expressions import Expression, Ref, call
from tpuapps.db.query.factoring import NotFactorable
from tpuapps.db.query.fusion import fused_aggregate
from tpuapps.db.query.grouped import merge_partials, summarise
from tpuapps.db.query.limits import CELL_BYTES, pairs_per_batch, refuse_rows
from tpuapps.db.query.network import Network, is_flattened
from tpuapps.db.query.ordering import sorted_table
from tpuapps.db.query.steps import summarised
from tpuapps.db.query.table import Column, Table, Values, as_series, concatenated, unwrapped
from tpuapps.db.query.totals import EXTREMES, SUMS, Partial, Sums
from tpuapps.db.query.values import Value, all_of, presence

# TCUDB's bound: with fewer keys than this, even a join of many to one is a small dense product.
_FEW_KEYS = 4096
_EXACT_IN_ANY_FLOAT64 = 2**48
_FIRST_PLACE = Ref("first place")
_OBSERVED_BY_DEFAULT = int(pd.__version__.partition(".")[0]) >= 3


def is_mergeable(node: plan.Aggregate) -> bool:
    """Whether the aggregates of parts of the rows can be combined."""
    functions = (*SUMS, *EXTREMES) if node.pandas is not None else (*SUMS, *EXTREMES, "any", "all")
    return all(
        one.function in functions and not one.distinct and not one.options for one in node.measures.values()
    )


class _NeedsPandas(Exception):
    """A dtype turned up that only `db.groupby` can aggregate."""


@dataclass(frozen=True)
class _Summary:
    """The groups of some rows, by the positions of the aggregate's keys and measures, so that it pickles.

    `likes` are empty arrays of the measures' dtypes, and `places` is how many numbers the rows were given.
    """

    size: int
    columns: Mapping[int, Values]
    sums: Mapping[int, Sums]
    likes: Mapping[int, Values]
    places: int


def aggregate(node: plan.Aggregate, context: Context) -> Table:
    keeps_order = _keeps_order(node)
    is_streamed = streaming.is_streamed(node.child, ordered=keeps_order)
    likes: dict[Ref, Values] = {}
    merging = _with_first_place(node, _FIRST_PLACE)
    with contextlib.suppress(_NeedsPandas):
        if is_streamed and is_mergeable(node):
            return _aggregate_stream(node, context)
        if is_streamed and node.pandas is None:
            return finish(summarise(context.execute(node.child), node, context), node, likes, context)
        if node.pandas is None or (is_flattened(node.child, outer=not keeps_order) and is_mergeable(node)):
            return finish(_aggregate_plan(node.child, node, likes, 0, context)[0], merging, likes, context)
    return in_pandas(context.execute(node.child), node, context)


def _keeps_order(node: plan.Aggregate) -> bool:
    return node.pandas is not None and not node.pandas["sort"]


def _aggregate_plan(
    source: plan.Node, node: plan.Aggregate, likes: dict[Ref, Values], places: int, context: Context
) -> tuple[Partial, int]:
    """The groups of a plan's rows, and the end of the numbers, from `places` on, that order those rows."""
    network = Network(context)
    network.add(source, outer=not _keeps_order(node))
    _widen(likes, _argument_types(network.no_rows(), node, context))
    if not _keeps_order(node):
        return _aggregate_network(network, node), 0
    place, places = _number_the_pairs(network, places)
    return _aggregate_network(network, _with_first_place(node, place)), places


def _widen(likes: dict[Ref, Values], others: Mapping[Ref, Values]) -> None:
    for ref, like in others.items():
        likes[ref] = concatenated([likes.get(ref, like), like])


def _summarise_partition(node: plan.Aggregate, sources: Iterator[plan.Node], context: Context) -> _Summary:
    merging = _with_first_place(node, _FIRST_PLACE)
    likes: dict[Ref, Values] = {}
    places = 0
    running: DenseTotals | None = None
    is_plain = has_plain_sums(node) and not _keeps_order(node)

    def summarise_part(source: plan.Node) -> Partial | None:
        """What is finished once this part has been taken in."""
        nonlocal places, running, is_plain
        if is_plain and not is_flattened(source, outer=True):
            table = context.execute(source)
            has_gaps = running is not None and not running.sizes.all()
            part = DenseTotals.of(table, node, context, counts=has_gaps)
            if part is not None and running is not None and running.absorb(part):
                return None
            _widen(likes, _argument_types(table.take(np.empty(0, np.intp)), node, context))
            if part is None:
                # Later parts would most likely fail too, unless this one merely has no rows.
                is_plain = table.size == 0
                return summarise(table, node, context).detached()
            finished, running = running, part
            return None if finished is None else finished.partial(node)
        partial, places = _aggregate_plan(source, node, likes, places, context)
        return partial.detached()

    def partials() -> Iterator[Partial]:
        yield from filter(None, map(summarise_part, sources))
        if running is not None:
            yield running.partial(node)

    total = merged(partials(), merging, context)
    positions = {ref: position for position, ref in enumerate([*merging.keys, *merging.measures])}
    return _Summary(
        total.table.size,
        {positions[ref]: column.values for ref, column in total.table.columns.items()},
        {positions[ref]: sums for ref, sums in total.sums.items()},
        {positions[ref]: like for ref, like in likes.items()},
        places,
    )


def _aggregate_stream(node: plan.Aggregate, context: Context) -> Table:
    stream = streaming.Stream.of(node.child, context, ordered=_keeps_order(node))
    bare = streaming.with_subqueries_run(replace(node, child=plan.Scan("a part", 0, {})), context)
    merging = _with_first_place(node, _FIRST_PLACE)
    refs = [*merging.keys, *merging.measures]
    likes: dict[Ref, Values] = {}

    def partials(summaries: Iterator[_Summary]) -> Iterator[Partial]:
        places = 0
        for summary in summaries:
            _widen(likes, {refs[position]: like for position, like in summary.likes.items()})
            arrays = {refs[position]: values for position, values in summary.columns.items()}
            if _FIRST_PLACE in arrays:
                arrays[_FIRST_PLACE] = arrays[_FIRST_PLACE] + places
                places += summary.places
            table = Table({ref: Column.of(values) for ref, values in arrays.items()}, summary.size)
            yield Partial(table, {refs[position]: sums for position, sums in summary.sums.items()})

    def combine(summaries: Iterator[_Summary]) -> Table:
        return finish(merged(partials(summaries), merging, context), merging, likes, context)

    return stream.run(functools.partial(_summarise_partition, bare), combine, context)


def _aggregate_network(network: Network, node: plan.Aggregate) -> Partial:
    context = network.context

    def is_small_product(codes: PairCodes) -> bool:
        is_wanted = context.strategy in ("matmul", "blocked") or codes.count <= _FEW_KEYS
        return is_wanted and is_mergeable(node) and not network.predicates

    network.filter(node.reads)
    network.look_up(leave_last=is_small_product)
    if len(network.tables) == 1 or not is_mergeable(node):
        return summarise(network.joined(), node, context)
    try:
        return fused_aggregate(network, node)
    except NotFactorable as obstacle:
        strategy = "gather" if context.strategy == "auto" else context.strategy
        batches = (summarise(batch, node, context) for batch in network.batches())
        reason = f"the row pairs are built in batches, because {obstacle}"
        return summarised("db.join_aggregate", strategy, reason, lambda: merged(batches, node, context))


def merged(parts: Iterable[Partial], node: plan.Aggregate, context: Context) -> Partial:
    """Merge partial results whenever they have doubled, so that memory follows the size of the result."""
    held: list[Partial] = []
    for part in parts:
        held.append(part)
        if sum(one.table.size + 64 for one in held[1:]) > max(held[0].table.size, pairs_per_batch() // 16):
            held = [merge_partials(held, node, context)]
            row_bytes = 4 * CELL_BYTES * (len(node.keys) + 2 * len(node.measures))
            refuse_rows(held[0].table.size, row_bytes, "the result has at least")
    return merge_partials(held, node, context)


def _with_first_place(node: plan.Aggregate, place: Expression) -> plan.Aggregate:
    """Without sorting, pandas lists groups in the order of their first rows."""
    if not _keeps_order(node):
        return node
    return replace(node, measures={**node.measures, _FIRST_PLACE: plan.Measure("min", place)})


def _number_the_pairs(network: Network, start: int) -> tuple[Expression, int]:
    """Numbers from `start` that ascend with pandas' order of joined rows, and where they end."""
    stop = start + math.prod(table.size for table in network.tables)
    if stop > _EXACT_IN_ANY_FLOAT64:
        raise _NeedsPandas
    refs = [Ref("place") for _ in network.tables]
    for position, (ref, table) in enumerate(zip(refs, network.tables, strict=True)):
        stride = math.prod(later.size for later in network.tables[position + 1 :])
        places = np.arange(table.size) * stride + (0 if position else start)
        network.tables[position] = table.beside({ref: Column.of(places)})
    return call("place", *refs), stop


def _argument_types(no_rows: Table, node: plan.Aggregate, context: Context) -> dict[Ref, Values]:
    """An empty array of each measure's dtype, from which pandas' dtype for its result follows."""
    likes = {}
    for ref, measure in node.measures.items() if node.pandas is not None else []:
        like = np.empty(0, np.int64)
        if measure.argument is not None:
            like = unwrapped(evaluate(no_rows, [measure.argument], context)[0].values)
        if measure.function in ("sum", "mean") and _columns.family(like) not in ("plain", "nullable"):
            raise _NeedsPandas
        if measure.function in EXTREMES and _columns.why_unsupported(measure.function, like):
            raise _NeedsPandas
        likes[ref] = like
    return likes


def finish(partial: Partial, node: plan.Aggregate, likes: dict[Ref, Values], context: Context) -> Table:
    if node.pandas is not None:
        return _finish_as_pandas(partial, node, node.pandas, likes, context)
    if not node.keys and partial.table.size == 0:
        partial = _one_empty_group(partial)
    finished = {
        ref: Column.own(sums.for_sql(node.measures[ref].function)) for ref, sums in partial.sums.items()
    }
    return partial.table.beside(finished)


def _finish_as_pandas(
    partial: Partial,
    node: plan.Aggregate,
    options: Mapping[str, bool],
    likes: dict[Ref, Values],
    context: Context,
) -> Table:
    table = partial.table
    is_dropped = np.zeros(table.size, bool)
    if options["dropna"]:
        present = all_of(presence(Value(table.columns[ref])) for ref in node.keys)
        is_dropped = is_dropped if present is None else ~context.compute([present], table.size)[0]
    for ref, sums in partial.sums.items():
        if sums.total is not None and is_dropped.any():
            # pandas narrows a sum's dtype if all its values fit, and the dropped ones have no say in that.
            sums = replace(sums, total=np.where(is_dropped, 0, sums.total))
        table = table.beside({ref: Column.own(sums.for_pandas(node.measures[ref].function, likes[ref]))})

    dtypes = [table.columns[ref].dtype for ref in node.keys]
    observed = options.get("observed", _OBSERVED_BY_DEFAULT)
    regroups = any(
        dtype == object or (isinstance(dtype, pd.CategoricalDtype) and not observed) for dtype in dtypes
    )
    if is_dropped.any() and not regroups:
        table = table.take(np.flatnonzero(~is_dropped))
    table = sorted_table(
        table, [plan.SortKey(ref) for ref in (node.keys if options["sort"] else [_FIRST_PLACE])], context
    )
    if not regroups:
        return table
    # Grouping the one row of each group again lets pandas add unused categories and type keys of objects.
    again = {
        ref: plan.Measure("sum" if one.function in ("count", "size") else one.function, ref)
        for ref, one in node.measures.items()
        if ref is not _FIRST_PLACE
    }
    return in_pandas(table, replace(node, keys={ref: ref for ref in node.keys}, measures=again), context)


def _one_empty_group(partial: Partial) -> Partial:
    def zero(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else np.zeros(1, values.dtype)

    sums = {ref: Sums(np.zeros(1, np.int64), zero(one.total)) for ref, one in partial.sums.items()}
    return Partial(partial.table.take_or_null(np.array([-1]), pandas=False), sums)


def in_pandas(table: Table, node: plan.Aggregate, context: Context) -> Table:
    """Aggregate with `db.groupby`, which has all of pandas' functions and dtypes."""
    assert node.pandas is not None
    arguments = list(
        dict.fromkeys(one.argument for one in node.measures.values() if one.argument is not None)
    )
    columns = evaluate(table, [*node.keys.values(), *arguments], context)
    frame = pd.DataFrame(
        {position: as_series(column.values) for position, column in enumerate(columns)}, copy=False
    )
    names = list(range(len(node.keys)))
    groups = groupby(
        frame, names, **node.pandas, strategy=context.groupby(one.function for one in node.measures.values())
    )
    results = {}
    for ref, measure in node.measures.items():
        source = (
            groups if measure.argument is None else groups[len(names) + arguments.index(measure.argument)]
        )
        results[ref] = getattr(source, measure.function)(**dict(measure.options))
    index = (next(iter(results.values())) if results else groups.size()).index
    levels = {ref: Column.of(index.get_level_values(position)) for position, ref in enumerate(node.keys)}
    return Table(
        {**levels, **{ref: Column.of(unwrapped(values)) for ref, values in results.items()}}, len(index)
    )
