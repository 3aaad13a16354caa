"""Kept physical plans: the programs that a query launched, to be launched again without building their terms.

A plan follows from what the engine knows of its tables, and from the sizes that it waits for. A recording
checks both whenever it runs, so it holds no value that a change of a table could make stale.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tpuapps.db.columns.column import Column
from tpuapps.db.columns.dictionaries import Dictionary
from tpuapps.db.columns.sources import Batch, Table
from tpuapps.db.columns.terms import Term
from tpuapps.db.physical.collecting import Layout
from tpuapps.db.physical.programs import Flat, Program
from tpuapps.db.physical.query import Decision, Query
from tpuapps.runtime import Budget, Device
from tpuapps.runtime.report import profiling

# What the host works out of a longer dictionary is work on the data, which every call does anew.
_MOST_KEPT_VALUES = 1024
_BYTES_PER_TEXT = 256
_MOST_RECORDINGS = 4


class _Note(NamedTuple):
    operation: str
    strategy: str
    reason: str


class _Launch(NamedTuple):
    """Each program has the slots of its inputs, and the slots and dtypes of its results."""

    programs: Sequence[tuple[Program, list[int], list[tuple[int, np.dtype]]]]
    device: Device
    reason: str


class _Wait(NamedTuple):
    """The plan holds if none of the `flags` is set, and `decide` gives what it gave before."""

    slots: list[int]
    flags: list[int]
    decide: Callable[[list[np.ndarray]], Any]
    decision: Any


def _nothing(_: Any) -> None:
    return None


def _held(value: Any, size: int) -> Callable[[], Any]:
    """A large value serves only while something else, such as a persisted table, keeps it."""
    return weakref.ref(value) if size > _MOST_KEPT_VALUES else lambda: value


def _size(dictionary: Dictionary) -> int:
    """A long text counts as several values."""
    return max(len(dictionary), dictionary.values.nbytes // _BYTES_PER_TEXT)


def _columns(tables: Sequence[Table]) -> list[Column]:
    return [column for table in tables if not table.is_persisted for column in table.columns.values()]


def _inputs(tables: Sequence[Table]) -> Iterator[Term]:
    """What programs read of the tables that are encoded for each call."""
    for column in _columns(tables):
        for word in (*column.data.words, *([] if column.valid is None else [column.valid])):
            yield from word.operands or (word,)


def _facts(tables: Sequence[Table]) -> Any:
    """All that operators know of these tables, other than their statistics and their dictionaries' values."""
    return [table.rows for table in tables], [
        (
            column.type,
            column.data.low,
            column.data.high,
            [(word.dtype, [x.dtype for x in word.operands]) for word in column.data.words],
            column.valid is None,
            None if (texts := column.dictionary) is None else (texts.is_distinct, texts.is_sorted),
        )
        for column in _columns(tables)
    ]


class Recorder(Query):
    """A query that notes what it launches. Each value has a slot, and the tables' arrays have the first."""

    def __init__(self, strategy: str, budget: Budget, tables: Sequence[Table]) -> None:
        super().__init__(strategy, budget)
        self._tables, self._facts = tables, _facts(tables)
        self._slots: weakref.WeakKeyDictionary[Term, int] = weakref.WeakKeyDictionary()
        self._count = 0
        self._constants: dict[int, Callable[[], Term | None]] = {}
        self._steps: list[_Note | _Launch | _Wait] = []
        self._is_complete = all(
            one.dictionary is None or (one.type.kind == "text" and _size(one.dictionary) <= _MOST_KEPT_VALUES)
            for one in _columns(tables)
        )
        for term in _inputs(tables):
            self._new_slot(term)

    def _new_slot(self, term: Term) -> int:
        self._slots[term] = slot = self._count
        self._count += 1
        return slot

    def _slot(self, term: Term) -> int:
        if (slot := self._slots.get(term)) is None:
            slot = self._new_slot(term)
            self._constants[slot] = _held(term, getattr(term.value, "size", 1))
        return slot

    def record_step(self, operation: str, strategy: str, reason: str) -> None:
        self._steps.append(_Note(operation, strategy, reason))
        super().record_step(operation, strategy, reason)

    def launch(self, flat: Sequence[Flat], device: Device, reason: str) -> None:
        inputs = [list(map(self._slot, own)) for _, own, _ in flat]
        programs = [
            (program, own, [(self._new_slot(term), term.dtype) for term in results])
            for (program, _, results), own in zip(flat, inputs, strict=True)
        ]
        self._steps.append(_Launch(programs, device, reason))
        super().launch(flat, device, reason)

    def wait(self, wanted: Sequence[Term], flags: Sequence[Term]) -> list[np.ndarray]:
        slots = ([self._slot(term) for term in own] for own in (wanted, flags))
        self._steps.append(_Wait(next(slots), next(slots), _nothing, None))
        return super().wait(wanted, flags)

    def fetch(self, wanted: Sequence[Term], *, is_last: bool = False) -> list[np.ndarray]:
        self._is_complete &= is_last  # or the host goes on to work with these values
        return super().fetch(wanted, is_last=is_last)

    def decide(self, wanted: Sequence[Term], decide: Callable[[list[np.ndarray]], Decision]) -> Decision:
        decision, wait = super().decide(wanted, decide), self._steps.pop()
        assert isinstance(wait, _Wait)
        self._steps.append(wait._replace(decide=decide, decision=decision))
        return decision

    def recording(self, layout: Layout) -> Recording | None:
        """Of a query that has ended by fetching a table with this layout."""
        if not self._is_complete:
            return None
        last_uses: dict[int, int] = {}
        for place, step in enumerate(self._steps):
            if isinstance(step, _Launch):
                for _, inputs, results in step.programs:
                    last_uses |= dict.fromkeys([*inputs, *(slot for slot, _ in results)], place)
            elif isinstance(step, _Wait):
                last_uses |= dict.fromkeys(step.slots + step.flags, place)
        ended: list[list[int]] = [[] for _ in self._steps]
        for slot, place in last_uses.items():
            ended[place].append(slot)
        columns = _columns(self._tables)
        return Recording(
            self.strategy,
            self.budget,
            profiling.is_recording(),
            self._facts,
            [{} if one.statistics is None else one.statistics.known() for one in columns],
            [None if one.dictionary is None else one.dictionary.values for one in columns],
            self._constants,
            list(zip(self._steps, ended, strict=True)),
            replace(layout, dictionaries=()),
            [_held(one, _size(one)) for one in layout.dictionaries],
        )


class Diverged(Exception):
    """The rows need another plan, or have a fault."""


@dataclass(frozen=True)
class Recording:
    """Each step comes with the slots that no later one reads."""

    strategy: str
    budget: Budget
    has_notes: bool
    facts: Any
    statistics: Sequence[dict[str, Any]]
    texts: Sequence[Any]
    constants: dict[int, Callable[[], Term | None]]
    steps: Sequence[tuple[_Note | _Launch | _Wait, list[int]]]
    layout: Layout
    dictionaries: Sequence[Callable[[], Any]]

    def _fits(self, tables: Sequence[Table]) -> bool:
        if profiling.is_recording() and not self.has_notes:
            return False
        return all(
            (column.statistics is None or column.statistics.agrees_with(known))
            and (column.dictionary is None or column.dictionary.values.equals(texts))
            for column, known, texts in zip(_columns(tables), self.statistics, self.texts, strict=True)
        )

    def run(self, tables: Sequence[Table]) -> Batch | None:
        """For tables with its `facts`. None if it does not serve, unless that shows only later."""
        slots: dict[int, Any] = {slot: held() for slot, held in self.constants.items()}
        dictionaries = [held() for held in self.dictionaries]
        if any(one is None for one in (*slots.values(), *dictionaries)) or not self._fits(tables):
            return None
        slots |= enumerate(_inputs(tables))
        query, values = Query(self.strategy, self.budget), []
        for step, ended in self.steps:
            if isinstance(step, _Note):
                query.note(*step)
            elif isinstance(step, _Launch):
                query.launch([_flat(slots, *one) for one in step.programs], step.device, step.reason)
            else:
                values = query.wait([slots[x] for x in step.slots], [slots[x] for x in step.flags])
                values, flags = values[: len(step.slots)], values[len(step.slots) :]
                if any(flags) or step.decide(values) != step.decision:
                    raise Diverged
            for slot in ended:
                del slots[slot]
        return replace(self.layout, dictionaries=dictionaries).batch(values)


def _flat(
    slots: dict[int, Term], program: Program, inputs: list[int], results: list[tuple[int, np.dtype]]
) -> Flat:
    slots |= {slot: Term(None, (), dtype) for slot, dtype in results}
    return program, [slots[slot] for slot in inputs], [slots[slot] for slot, _ in results]


class Recordings:
    """The latest ones of a query, whose tables may differ from run to run. Threads may share it."""

    def __init__(self) -> None:
        self._latest: tuple[Recording, ...] = ()
        self._misses = 0

    @property
    def wants_more(self) -> bool:
        """The longer none has served, the more seldom another is worth its cost."""
        return self._misses <= _MOST_RECORDINGS or self._misses.bit_count() == 1

    def add(self, recording: Recording | None) -> None:
        if recording is not None:
            self._latest = (recording, *self._latest[: _MOST_RECORDINGS - 1])

    def run(self, tables: Sequence[Table]) -> Batch | None:
        """The result, if one of them serves."""
        facts = _facts(tables)
        for recording in (one for one in self._latest if one.facts == facts):
            try:
                if (batch := recording.run(tables)) is not None:
                    self._misses = 0
                    return batch
            except Diverged:
                self._latest = ()
                break
        self._misses += 1
        return None
