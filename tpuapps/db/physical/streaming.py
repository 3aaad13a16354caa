"""Tables past the memory limit, or that several workers share: the same plan on each partition.

Filters and lookups run partition by partition. An aggregate merges their partial results. Where the other
side of a join, or the groups, do not fit either, the rows are dealt out by key through the host's memory.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pandas as pd

from tpuapps.core import ceil_divide
from tpuapps.db.columns.chunks import Chunk
from tpuapps.db.columns.integers import LIMB_MASK
from tpuapps.db.columns.sources import Batch, Batches, Bound, Source, Table, persisted
from tpuapps.db.columns.types import BIGINT, Type
from tpuapps.db.logical import plan
from tpuapps.db.logical.estimates import Estimates
from tpuapps.db.logical.expressions import Call, Expression, Ref, column_for, refs_of
from tpuapps.db.logical.plan import Aggregate, Node
from tpuapps.db.physical.collecting import most_rows, too_large
from tpuapps.db.physical.recordings import Recordings
from tpuapps.runtime import config, devices, settings
from tpuapps.runtime.executors.partitions import map_partitions, partition_workers

Dealer = Callable[[Sequence[Chunk]], np.ndarray]
_BYTES_PER_VALUE = 8
# A hashed group or a row of an index takes about so many values' memory.
_KEY_VALUES = 4
_FEWEST_ROWS = 64
_MOST_PARTITIONS = 4096
_ROWS_PER_SAMPLE, _SAMPLES_PER_PARTITION = 31, 16
_ODD = np.uint64(0x9E3779B97F4A7C15)
_tags = itertools.count()


class Run(Protocol):
    def __call__(
        self, node: Node, outputs: Sequence[Expression], runs: int, recordings: Recordings | None
    ) -> Batch:
        """Work out a plan that has no partitions, as one of so many `runs` that share the `recordings`."""


@dataclass(frozen=True, eq=False)
class Partitioned(Source):
    """Stands in a plan for whichever of its partitions is being worked on."""

    name: str
    rows: int
    types: Mapping[str, Type]
    parts: Sequence[Source] = field(repr=False)
    tag: int = field(default_factory=lambda: next(_tags))

    def read(self, names: Sequence[str], bounds: Sequence[Bound]) -> list[Batch]:
        return [batch for part in self.parts for batch in part.read(names, bounds)]


def rows_within(memory: int, columns: int) -> int:
    """How many rows leave half of the memory for the work on them."""
    return max(memory // (2 * _BYTES_PER_VALUE * (columns + 1)), _FEWEST_ROWS)


def workers() -> int:
    """The devices or the cluster's threads that wait for partitions, or 0 if there is only this device."""
    options = settings()
    if options.cluster is not None:
        return partition_workers()
    is_spread = options.device == "all" or isinstance(options.device, tuple)
    return len(members) if is_spread and len(members := devices.chosen_devices(options)) > 1 else 0


def partitioned(scan: plan.Scan, memory: int, count: int = 1) -> plan.Scan:
    """A scan in at least `count` partitions, of which each thread can hold one."""
    source, names = scan.source, list(dict.fromkeys(scan.columns.values()))
    rows = min(
        rows_within(memory // (2 * partition_workers()), len(names)), max(ceil_divide(source.rows, count), 1)
    )
    parts = source.split(names, scan.bounds, rows)
    return replace(
        scan,
        source=Partitioned(source.name, source.rows, {name: source.types[name] for name in names}, parts),
    )


def with_large_joins_split(root: Node, estimates: Estimates, memory: int) -> Node:
    """Where tables fit in memory but the pairs of their join do not, the first table goes in partitions."""
    split: dict[Node, Node] = {}
    ends = [(root, False)]  # the last node of each pipeline whose rows are held, and whether as groups
    for node in plan.nodes_in(root):
        if isinstance(node, Aggregate) and all(one.is_mergeable for one in node.measures.values()):
            ends += [(node, True)] if node.keys and not node.is_product else []
        elif not isinstance(node, plan.Filter | plan.Compute | plan.Limit):
            ends += [(child, False) for child in plan.children(node)[isinstance(node, plan.Join) :]]
    for node, is_grouped in ends:
        last = plan.children(node)[0] if is_grouped else node
        first, rows, columns = plan.first_of_pipeline(last), estimates.rows(last), len(plan.outputs(last))
        count = ceil_divide(int(rows), rows_within(memory, columns + _KEY_VALUES))
        if not (isinstance(first, plan.Scan) and isinstance(first.source, Table)):
            continue
        # Rows that the host cannot hold either are better counted and refused.
        if count > 1 and 2 * estimates.rows(first) < rows and estimates.rows(node) <= most_rows(columns):
            split[first] = partitioned(first, memory, min(count, _MOST_PARTITIONS))
    return plan.bottom_up(root, lambda node: split.get(node, node)) if split else root


def streams(node: Node) -> list[Partitioned]:
    scans = (part for part in plan.nodes_in(node) if isinstance(part, plan.Scan))
    return [scan.source for scan in scans if isinstance(scan.source, Partitioned)]


def with_partition(node: Node, parts: Mapping[int, Source], borrows: bool = False) -> Node:
    def loaded(part: Node) -> Node:
        if not (isinstance(part, plan.Scan) and isinstance(part.source, Partitioned)):
            return part
        return replace(
            part, source=parts[part.source.tag].load(list(part.source.types), part.bounds, borrows=borrows)
        )

    return plan.bottom_up(node, loaded)


def _without_parts(node: Node) -> Node:
    if isinstance(node, plan.Scan) and isinstance(node.source, Partitioned):
        return replace(node, source=replace(node.source, parts=()))
    return node


def _run_partition(
    run: Callable[[Node], Batch], node: Node, borrows: bool, task: tuple[str | None, Mapping[int, Source]]
) -> Batch:
    device, parts = task
    with config(cluster=None, **({"device": device} if device else {})):
        batch = run(with_partition(node, parts, borrows))
    return Batch(batch.rows, {name: chunk.narrowed() for name, chunk in batch.columns.items()})


def _hashes(chunk: Chunk) -> np.ndarray:
    """Equal for equal values, however a chunk holds them."""
    word = chunk.words[0]
    if chunk.dictionary is not None:
        table = pd.util.hash_array(chunk.dictionary.to_numpy(zero_copy_only=False), categorize=False)
        hashes = np.append(table, np.uint64(0)).take(word, mode="clip")
    elif chunk.type.kind == "float":
        numbers = word.astype(f"i{chunk.type.bits // 8}").view(chunk.type.float_dtype)
        hashes = np.where(np.isnan(numbers), 0, numbers.astype(np.float64) + 0.0).view(np.uint64)
        hashes = hashes ^ (hashes >> np.uint64(32))
    else:
        hashes = (word.astype(np.int64) & LIMB_MASK).view(np.uint64)
    return hashes if chunk.valid is None else np.where(chunk.valid, hashes, np.uint64(0))


def _key_chunks(scan: plan.Scan, keys: Sequence[Ref]) -> list[list[Chunk]]:
    names = [scan.columns[key] for key in keys]
    return [[batch.columns[name] for name in names] for batch in scan.source.read(names, ())]


def _dealer(keys: Sequence[Sequence[Chunk]], count: int) -> Dealer:
    """It gives each row's partition, for any of these batches of keys.

    One key of integers is cut into ranges with about as many rows each. Unlike hashing, that keeps it dense.
    """

    def by_hash(chunks: Sequence[Chunk]) -> np.ndarray:
        mixed = np.zeros(len(chunks[0]), np.uint64)
        for chunk in chunks:
            mixed = (mixed + _hashes(chunk)) * _ODD
        return (mixed >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)

    def by_range(chunks: Sequence[Chunk]) -> np.ndarray:
        places = np.searchsorted(cuts, chunks[0].words[0])
        return places if chunks[0].valid is None else places * chunks[0].valid

    type_ = keys[0][0].type
    if type_.is_coded or type_.kind == "float" or any(len(own) * len(own[0].words) > 1 for own in keys):
        return by_hash
    present = (one.words[0] if one.valid is None else one.words[0][one.valid] for (one,) in keys)
    random = np.random.default_rng(0)  # a fixed stride could fall into step with a period in the keys
    picked = [x[random.integers(len(x), size=ceil_divide(len(x), _ROWS_PER_SAMPLE))] for x in present]
    sample = np.sort(np.concatenate(picked, dtype=np.int64))
    if len(sample) < count * _SAMPLES_PER_PARTITION:
        return by_hash
    cuts = sample[np.arange(1, count) * len(sample) // count]
    return by_range


class Streaming:
    def __init__(self, run: Run, memory: int, borrows: bool) -> None:
        self._run, self._memory, self._borrows = run, memory, borrows
        self._shared: dict[Node, plan.Scan] = {}

    def batches(self, node: Node, outputs: Sequence[Expression], limit: int | None = None) -> list[Batch]:
        """The rows of a plan that `split` has made. Those after `limit` may be left out."""
        found, rows = [], 0
        with contextlib.closing(self._results(node, outputs)) as results:
            for batch in results:
                found.append(batch)
                rows += batch.rows
                if limit is not None and rows >= limit:
                    break
                if rows > most_rows(len(outputs)):
                    raise too_large(rows, len(outputs), is_all=False)
        return found

    def _results(self, node: Node, outputs: Sequence[Expression]) -> Generator[Batch, None, None]:
        own = streams(node)
        if not own:
            with config(cluster=None):
                batch = self._run(node, outputs, 1, None)
            yield batch
            return
        is_local = settings().cluster is None and workers()
        places = itertools.cycle(
            [device.label for device in devices.chosen_devices(settings())] if is_local else [None]
        )
        tags = [stream.tag for stream in own]
        tasks = [
            (next(places), dict(zip(tags, parts, strict=True)))
            for parts in zip(*(s.parts for s in own), strict=True)
        ]
        is_here = settings().cluster is None and not is_local  # on one device
        recordings = Recordings() if is_here else None
        run = functools.partial(self._run, outputs=outputs, runs=len(tasks), recordings=recordings)
        job = functools.partial(
            _run_partition, run, plan.bottom_up(node, _without_parts), self._borrows and is_here
        )
        yield from map_partitions("db.read", job, tasks)

    def _gathered(self, node: Node, columns: Mapping[Ref, Expression], limit: int | None = None) -> plan.Scan:
        batches = self.batches(node, list(columns.values()), limit)
        types = {str(place): ref.type for place, ref in enumerate(columns)}
        return plan.Scan(Batches("a step's result", types, batches), dict(zip(columns, types, strict=True)))

    def _whole(self, scan: plan.Scan) -> plan.Scan:
        return replace(scan, source=persisted(scan.source))

    def _parts_needed(self, scan: plan.Scan) -> int:
        """1 if the rows can be hashed or indexed at once."""
        if scan.source.rows <= rows_within(self._memory, len(scan.columns) + _KEY_VALUES):
            return 1
        return ceil_divide(
            scan.source.rows,
            rows_within(self._memory // partition_workers(), len(scan.columns) + _KEY_VALUES),
        )

    def _by_key(
        self, scan: plan.Scan, keys: Sequence[Ref], count: int, deal: Dealer | None = None
    ) -> plan.Scan:
        source, deal = scan.source, deal or _dealer(_key_chunks(scan, keys), count)
        parts: list[list[Batch]] = [[] for _ in range(count)]
        for batch in source.read(list(source.types), ()):
            places = deal([batch.columns[scan.columns[key]] for key in keys]).astype(
                np.min_scalar_type(count)
            )
            order = np.argsort(places, kind="stable")
            for part, rows in zip(
                parts, np.split(order, np.cumsum(np.bincount(places, minlength=count))[:-1]), strict=True
            ):
                if len(rows) or not part:
                    part.append(batch.take(rows, len(rows)))
        return replace(
            scan,
            source=Partitioned(
                source.name,
                source.rows,
                source.types,
                [Batches(source.name, source.types, part) for part in parts],
            ),
        )

    def split(self, node: Node, needed: Collection[Ref]) -> Node:
        """A plan whose results for all its partitions, in order, are those of `node`."""
        if not streams(node) or isinstance(node, plan.Scan):
            return node
        below = {*needed, *plan.reads(node)}

        def table(child: Node) -> Node:
            child = self.split(child, below)
            return self._whole(self._gathered(child, _kept(child, below))) if streams(child) else child

        match node:
            case plan.Filter() | plan.Compute():
                return replace(node, child=self.split(node.child, below))
            case plan.Join():
                return self._join(node, self.split(node.left, below), self.split(node.right, below), below)
            case Aggregate():
                return self._aggregate(node, self.split(node.child, below))
            case plan.Window(partition=(_, *_) as keys) | plan.Unique(keys=(_, *_) as keys):
                return self._key_by_key(node, keys, needed)
            case plan.Shared():
                if node.plan not in self._shared:
                    columns = _kept(node.plan, plan.outputs(node.plan))
                    self._shared[node.plan] = self._gathered(self.split(node.plan, columns), columns)
                scan = self._shared[node.plan]
                scan = replace(
                    scan, columns={ref: scan.columns[inner] for ref, inner in node.columns.items()}
                )
                return self._whole(scan) if self._parts_needed(scan) == 1 else partitioned(scan, self._memory)
            case plan.Limit(start=start, stop=int(stop)) if min(start, stop) >= 0:
                sort = node.child if isinstance(node.child, plan.Sort) else None
                below |= plan.reads(sort) if sort else set()
                child = self.split(sort.child if sort else node.child, below)
                best = plan.Limit(replace(sort, child=child) if sort else child, 0, stop)
                rows = self._whole(self._gathered(best, _kept(best, below), None if sort else stop))
                return replace(node, child=replace(sort, child=rows) if sort else rows)
        return plan.with_children(node, map(table, plan.children(node)))

    def _key_by_key(
        self, node: plan.Window | plan.Unique, keys: Sequence[Expression], needed: Collection[Ref]
    ) -> Node:
        """Each key's rows go to one partition. Their numbers then put the results back in order."""
        below, own = {*needed, *plan.reads(node)}, {column_for(key): key for key in keys}
        child = self.split(node.child, below)
        scan = self._gathered(child, _kept(child, below) | own)
        if (count := self._parts_needed(scan)) == 1:
            return replace(node, child=self._whole(scan))
        number, batches, start = Ref("row", BIGINT), [], 0
        for batch in scan.source.read(list(scan.source.types), ()):
            numbers = Chunk(BIGINT, (np.arange(start, start := start + batch.rows),))
            batches.append(Batch(batch.rows, {**batch.columns, "row": numbers}))
        source = Batches(scan.source.name, {**scan.source.types, "row": BIGINT}, batches)
        node = replace(
            node, child=self._by_key(plan.Scan(source, {**scan.columns, number: "row"}), list(own), count)
        )
        scan = self._gathered(node, _kept(node, {*needed, number}))
        names = list(scan.source.types)
        (rows,) = scan.source.load(names).read(names, ())
        rows = rows.take(np.argsort(rows.columns[scan.columns[number]].words[0]), rows.rows)
        return partitioned(
            replace(scan, source=Batches(source.name, scan.source.types, [rows])), self._memory
        )

    def _join(self, node: plan.Join, left: Node, right: Node, needed: Collection[Ref]) -> Node:
        if not streams(left) and not streams(right):
            return replace(node, left=left, right=right)
        if not streams(left) and node.kind == "inner" and not node.is_ordered:
            keys = tuple(plan.JoinKey(key.right, key.left, key.nulls_match) for key in node.keys)
            node, left, right = replace(node, keys=keys), right, left
        if streams(right) and node.keys and node.kind not in ("inner", "left") and not node.conditions:
            # Only the keys matter, so each partition sends each of them once.
            distinct = {Ref("key", key.right.type): key.right for key in node.keys}
            keys = tuple(replace(key, right=ref) for key, ref in zip(node.keys, distinct, strict=True))
            node, right = replace(node, keys=keys), Aggregate(right, distinct, {})
            needed = {*needed, *distinct}
        own = [
            {Ref("key", key.left.type): getattr(key, side) for key in node.keys} for side in ("left", "right")
        ]
        table = self._gathered(right, _kept(right, needed))
        count = self._parts_needed(table)
        if count == 1 or node.is_ordered or not node.keys:
            return replace(node, left=left, right=self._whole(table))
        right = partitioned(table, self._memory)
        sides = [
            self._gathered(side, _kept(side, needed) | keys)
            for side, keys in zip((left, right), own, strict=True)
        ]
        count = max(map(self._parts_needed, sides))
        keyed = [(side, list(keys)) for side, keys in zip(sides, own, strict=True)]
        deal = _dealer([chunks for side in keyed for chunks in _key_chunks(*side)], count)
        left, right = (self._by_key(*side, count, deal) for side in keyed)
        keys = tuple(
            replace(key, left=one, right=other) for key, one, other in zip(node.keys, *own, strict=True)
        )
        return replace(node, left=left, right=right, keys=keys)

    def _aggregate(self, node: Aggregate, child: Node) -> Node:
        if not streams(child):
            return replace(node, child=child)
        keys = {replace(ref): key for ref, key in node.keys.items()}
        if all(measure.is_mergeable for measure in node.measures.values()):
            partial = {replace(ref): measure for ref, measure in node.measures.items()}
            scan = self._gathered(Aggregate(child, keys, partial), {ref: ref for ref in (*keys, *partial)})
            merged = {
                Ref(ref.name, (one := measure.merged(ref)).type): one for ref, measure in partial.items()
            }
            results = {
                ref: Call("total", (new,), ref.type) if merged[new].function == "sum" else new
                for ref, new in zip(node.measures, merged, strict=True)
            }
        else:
            measured = refs_of(part for one in node.measures.values() for part in one.expressions)
            scan = self._gathered(child, keys | _kept(child, measured))
            merged, results = dict(node.measures), {}
        count = self._parts_needed(scan) if keys else 1
        rows = self._whole(scan) if count == 1 else self._by_key(scan, list(keys), count)
        return plan.Compute(Aggregate(rows, dict(zip(node.keys, keys, strict=True)), merged), results)


def _kept(node: Node, needed: Collection[Ref]) -> dict[Ref, Expression]:
    """Some of a node's columns, in an order that is the same in every run, so that its programs are too."""
    given = plan.outputs(node).intersection(needed)
    return {ref: ref for part in plan.nodes_in(node) for ref in plan.made_by(part) if ref in given}
