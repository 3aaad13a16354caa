"""Keys as few integer words, and three ways to tell which rows share one: by value, hash or order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.db.columns import terms
from tpuapps.db.columns.column import Column
from tpuapps.db.columns.integers import Integers, bits_for, choose, dtype_for, limbs_for
from tpuapps.db.columns.terms import BOOL, INT32, Term, all_of, positions, where
from tpuapps.db.columns.types import BIGINT
from tpuapps.db.kernels import hashing, sorting
from tpuapps.db.logical.expressions import Ref
from tpuapps.db.physical import collecting
from tpuapps.db.physical.query import Query
from tpuapps.db.physical.rows import Rows
from tpuapps.runtime import Work, settings

_WORD_SPAN = 1 << 62
_ALWAYS_DENSE = 1 << 12
_SLOTS_PER_ROW = 8
_MOST_SLOTS = 1 << 28
MOST_ONE_HOT_SLOTS = 1 << 14
_HASH_ROUNDS = 5
_CACHED_HASH_BLOCK = 1024
_FEWEST_PROBED_ONCE = 1 << 16
_MOST_PROBES = 4
_FEWEST_SORTED_ON_HOST = 1 << 15


def rounded(span: int) -> int:
    """Up to a quarter more, so that similar ranges share a program."""
    shift = max(span.bit_length() - 3, 0)
    return -(-span >> shift) << shift


class Packing:
    """Mixed-radix numbers for keys with these bounds. The words ascend as the keys do, the first most of all.

    If one word has them all, it is below `slots`.
    """

    def __init__(self, keys: Sequence[Integers]) -> None:
        self._bounds = [(key.low, key.high) for key in keys]
        self._spans = [rounded(key.high - key.low + 1) for key in keys]
        self.slots = math.prod(self._spans)

    @property
    def span(self) -> int | None:
        return self.slots if self.slots <= _WORD_SPAN else None

    def is_dense(self, query: Query, rows: float, slot_bytes: int) -> bool:
        """Whether a slot for every key is worth its memory, for so many rows."""
        return self.slots <= max(
            min(_SLOTS_PER_ROW * rows, query.memory // (2 * slot_bytes), _MOST_SLOTS), _ALWAYS_DENSE
        )

    def covers(self, keys: Sequence[Integers]) -> Term | None:
        """Which of some other keys are within the bounds. The words of the rest mean nothing."""
        outside = [key.is_outside(*bounds) for key, bounds in zip(keys, self._bounds, strict=True)]
        return all_of(*(~flags for flags in outside if flags is not None))

    def words(self, keys: Sequence[Integers]) -> list[Term]:
        words: list[Term] = []
        used = _WORD_SPAN + 1
        for key, (low, high), span in zip(keys, self._bounds, self._spans, strict=True):
            if span > _WORD_SPAN:
                words, used = [*words, *reversed(key.words_for(low, high))], span
                continue
            offset = key.within(low, high) - low if low else key.within(low, high)
            digit = offset.words_for(0, span - 1)[0]
            if used * span <= _WORD_SPAN:
                used *= span
                words[-1] = words[-1].astype(dtype_for(0, used)) * span + digit
            else:
                words, used = [*words, digit], span
        return words or [terms.constant(0, INT32)]

    @property
    def word_spans(self) -> tuple[int | None, ...]:
        """What each of `words` is below, or None if it may be any integer."""
        spans: list[int | None] = []
        for (low, high), span in zip(self._bounds, self._spans, strict=True):
            if span > _WORD_SPAN:
                limbs = 1 if bits_for(low, high) <= 64 else limbs_for(low, high)
                spans += [None] * limbs
            elif spans and spans[-1] and spans[-1] * span <= _WORD_SPAN:
                spans[-1] *= span
            else:
                spans.append(span)
        return tuple(spans)

    def keys(self, slots: Term) -> list[Integers]:
        """The keys behind some words, if there is only one for each."""
        keys = []
        for place, (low, high) in enumerate(self._bounds):
            stride = math.prod(self._spans[place + 1 :])
            digit = slots // stride if stride > 1 else slots
            keys.append(Integers((digit % self._spans[place] if place else digit,), 0, high - low) + low)
        return keys


def with_nulls(key: Integers, valid: Term | None, code: int | None = None) -> Integers:
    """Null as a value: the one after the greatest, unless it has another `code`."""
    return key if valid is None else choose(valid, key, key.high + 1 if code is None else code)


def group_key(column: Column) -> Integers:
    return with_nulls(column.key(), column.valid)


def from_group_key(key: Integers, like: Column) -> Column:
    """The column, without floats, whose `group_key` this is."""
    like = like.recoded(is_sorted=False)
    return like.from_key(
        key.within(like.data.low, like.data.high), None if like.valid is None else key <= like.data.high
    )


def sort_key(column: Column, *, descending: bool = False, nulls_first: bool = False) -> Integers:
    key = column.key(is_sorted=True)
    key = Integers.of(-1) - key if descending else key
    return with_nulls(key, column.valid, key.low - 1 if nulls_first else None)


def _sorted_rows(*words: Any) -> Array:
    return sorting.sorted_rows(words[:-1], words[-1])


def _starts_run(*words: Array) -> Array:
    return sorting.starts_run(words)


def sorted_rows(rows: Rows, keys: Sequence[Integers]) -> Term:
    """The rows of a table in the stable order of the keys. Those outside the mask come last."""
    query, keys = rows.query, [Integers((~rows.mask,), 0, 1), *keys]
    packing = Packing(keys)
    words = packing.words(keys)
    # A row outside the mask may be beyond the bounds, and so disturb the digit that says so.
    spans = packing.word_spans
    words = [rows.broadcast(word) for word in (where(rows.mask, words[0], (spans[0] or 0) - 1), *words[1:])]
    order = terms.kept(Term(_sorted_rows, words, INT32, (spans,)))
    may_use_host = query.target.shares_host_memory and query.strategy == "auto" and not settings().strict
    if may_use_host and rows.size >= _FEWEST_SORTED_ON_HOST and query.device.backend != "numpy":
        query.note("db.sort", "host", "NumPy sorts faster than XLA on a CPU")
        query.on_host([order], words)
    return order


def may_lead(rows: Rows, key: Integers, count: int) -> Term:
    """Which rows of a table may be among the first `count` in an order that starts with this key."""
    word = key.words[-1] if key.is_wide else key.term
    word = where(rows.mask, word, np.iinfo(word.dtype).max)
    return word <= terms.apply(sorting.bound_of_least, word, options=(1 << (count - 1).bit_length(),))


def starts_run(rows: Rows, keys: Sequence[Integers], order: Term) -> Term:
    """Which rows, in this order of a table, have other keys than the one before."""
    words = [rows.mask, *Packing(keys).words(keys)]
    return Term(_starts_run, [rows.broadcast(word.take(order)) for word in words], BOOL)


def running(values: Term, how: str = "add") -> Term:
    return terms.apply(core.accumulate, values, options=(how,))


def scattered(size: int, fill: int, places: Term, values: Term | int, how: str = "set") -> Term:
    """An array of `fill`, with the values merged in at their places. A negative place drops its value."""
    return terms.kept(Term(core.scatter, (terms.filled(size, fill, INT32), places, values), INT32, (how,)))


def _insert(mask: Array, *rest: Any) -> tuple[Array, Array]:
    return hashing.insert(mask, rest[:-2], *rest[-2:])


def _probe_once(mask: Array, *rest: Any) -> Array:
    return hashing.probe_once(mask, rest[:-2], *rest[-2:])


def _find(table: Array, mask: Array, *words: Array) -> Array:
    return hashing.find(table, words[: len(words) // 2], mask, words[len(words) // 2 :])


def _bisect(order: Array, count: Array, *words: Array) -> Array:
    place = sorting.bisect(words[: len(words) // 2], count, words[len(words) // 2 :])
    return core.where(place < 0, -1, core.gather(order, place))


def one_hot_work(slots: int, rows: float) -> Work:
    """That of adding rows into slots, or of looking them up there, by a one-hot product."""
    return Work(products=4 * max(slots, 4096), dtype="bfloat16", elementwise=16 * slots**0.5 + 256) * rows


def numbering_work(rows: float, probes: float = 0) -> dict[str, Work]:
    """That of `leaders` by each strategy, and of finding so many other keys afterwards."""
    return {
        "hash": Work(gathered=3 * rows + 2 * probes, scattered=rows) * _HASH_ROUNDS,
        "sort": Work(
            sorted=rows, scattered=rows, gathered=2 * rows + probes * math.log2(rows + 2), scanned=rows
        ),
    }


def leaders(rows: Rows, keys: Sequence[Integers], strategy: str) -> tuple[Term, list[Term]]:
    """For each row of a table, the first row with its key, or −1 outside the mask. Then what `find` needs."""
    words = [rows.broadcast(word) for word in Packing(keys).words(keys)]
    if strategy == "hash":
        by_blocks = rows.query.runs_on.has_serial_kernels and rows.query.device.backend != "numpy"
        block = min(_CACHED_HASH_BLOCK, rows.size & -rows.size) if by_blocks else rows.size
        slots = 1 << (3 * rows.size - 1).bit_length()
        table, first = terms.several(_insert, (rows.mask, *words), [INT32] * 2, slots, block)
        return first, [table, *words]
    order = sorted_rows(rows, keys)
    start = running(where(starts_run(rows, keys, order), positions(rows.size), 0), "max")
    first = where(rows.mask, scattered(rows.size, 0, order, order.take(start)), -1)
    return first, [where(rows.mask.take(order), order, -1), *(word.take(order) for word in words)]


def first_rows(rows: Rows, keys: Sequence[Integers], strategy: str, seed: int = 1) -> Term:
    """The first result of `leaders`. In a long table most rows find theirs at the first probe, so only the
    others go on, as a shorter table.
    """
    if strategy != "hash" or rows.size < _FEWEST_PROBED_ONCE or seed > _MOST_PROBES:
        return leaders(rows, keys, strategy)[0]
    words = [rows.broadcast(word) for word in Packing(keys).words(keys)]
    slots = 1 << (3 * rows.size // 2).bit_length()
    first = terms.kept(Term(_probe_once, (rows.mask, *words), INT32, (slots, seed)))
    own = [Integers((positions(rows.size),), 0, rows.size), *keys]
    columns = {Ref("key", BIGINT): Column(BIGINT, key) for key in own}
    rest = collecting.packed(rows.where(first < 0, rows.estimate / 4).only(()).beside(columns), columns)
    numbers, *keys = (rest.evaluator.value(ref).data for ref in columns)
    found = numbers.term.take(first_rows(rest, keys, strategy, seed + 1))
    return terms.kept(Term(core.scatter, (first, where(rest.mask, numbers.term, -1), found), INT32, ("set",)))


def find(index: Sequence[Term], strategy: str, probes: Rows, words: Sequence[Term]) -> Term:
    """The leader of each key in the mask, or −1."""
    table, *stored = index
    words = [probes.broadcast(word) for word in words]
    if strategy == "hash":
        return Term(_find, (table, probes.mask, *stored, *words), INT32)
    count = Term(core.sum, (table >= 0,), INT32, (None, INT32))
    return where(probes.mask, Term(_bisect, (table, count, *stored, *words), INT32), -1)


def group_slots(rows: Rows, keys: Sequence[Integers], subject: Any) -> tuple[Term, int]:
    """For each row of a table a slot that only rows with its key have, or −1. Then the number of slots."""
    packing = Packing(keys)
    if packing.is_dense(rows.query, min(rows.estimate, rows.size), 16):
        return where(rows.mask, packing.words(keys)[0], -1), packing.slots
    return first_rows(
        rows, keys, rows.query.choose("db.group", subject, numbering_work(rows.size))
    ), rows.size
