"""Rolling the repeated stretches of a trace into loops, since compiling takes time for each instruction.

A stretch is a loop if every trip has the same primitives and shapes, and takes each operand from the same
place: its own trip, the trip before, or outside. Constants may differ, and become tables.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.runtime.tracing.graphs import (
    SAME_SHAPES,
    Block,
    Instruction,
    Scan,
    Untraceable,
    Value,
    index_constant,
    with_free_inputs,
)

# A shorter block compiles quickly as it is, and a loop would keep the compiler from fusing across trips.
LEAST_ROLLED = 256
# The compiler takes up to a minute for so many.
MOST_COMPILED = 4000
_LEAST_TRIPS, _LEAST_SAVED = 4, 32
# Trips that swap arrays, as a leapfrog scheme does, repeat their data flow only every few times.
_MULTIPLES = (1, 2, 3, 4, 6)
_FREE = frozenset(("reshape", "broadcast_to", "row", "number"))
_CONTROL = ("while", "cond", "scan")
_CONSTANT = ("constant", 0)

Place = tuple[int, int]  # of a value in a trip: the instruction, and which of its results


@dataclass(frozen=True, eq=False)
class Table:
    """A constant that differs from trip to trip. `values` has a first axis for each loop around it."""

    values: np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Loop:
    """`sources` says where a trip finds each operand. Values at `stacked` are needed from every trip."""

    start: int
    period: int
    trips: int
    sources: list[tuple[str, Any]]
    stacked: frozenset[Place]


def rolled(block: Block, trips: tuple[int, ...] = ()) -> Block:
    """The same computation with loops. `trips` are those of the rolled loops around this block."""
    steps = _Roller(block, trips).run() if len(block.instructions) > LEAST_ROLLED else block.instructions
    steps = [
        step._replace(blocks=tuple(map(rolled, step.blocks))) if step.name in _CONTROL else step
        for step in steps
    ]
    result = Block(block.inputs, steps, block.outputs)
    _require_short(_length(steps))
    return result


def with_scans(block: Block, depth: int = 0) -> Block:
    """A rolled block with a scan for each loop, which takes all that it reads as operands."""
    steps = []
    for step in block.instructions:
        if step.name == "repeat":
            step = _as_scan(step, depth)
        elif step.name == "row":
            step = step._replace(name="take", parameters=(("axis", 0),))
        elif step.name in _CONTROL:
            step = step._replace(blocks=tuple(map(with_scans, step.blocks)))
        steps.append(step)
    return Block(block.inputs, steps, block.outputs)


def _as_scan(loop: Instruction, depth: int) -> Instruction:
    body, trips = with_scans(loop.blocks[0], depth + 1), dict(loop.parameters)["trips"]
    rows = {
        x: Value(x.shape, x.dtype) for step in body.instructions for x in step.operands if type(x) is Table
    }
    steps = [
        step._replace(operands=tuple(rows[x] if type(x) is Table else x for x in step.operands))
        for step in body.instructions
    ]
    own = [x for x in rows if x.values.ndim - len(x.shape) > depth]
    outer = [x for x in rows if x not in own]
    stacks = [Table(x.values, (trips, *x.shape), x.dtype) if depth else x.values for x in own]
    inputs = (*body.inputs, *(rows[x] for x in own + outer))
    free, blocks = with_free_inputs(Block(inputs, steps, body.outputs))
    layout = Scan(len(loop.operands), len(own), trips)
    operands = (*loop.operands, *stacks, *outer, *free)
    return Instruction("scan", operands, layout.parameters, loop.results, tuple(blocks))


def _length(steps: Sequence[Instruction]) -> int:
    own = (step for step in steps if not step.place and step.name not in _FREE)
    return sum(1 + sum(_length(block.instructions) for block in step.blocks) for step in own)


def _require_short(length: int) -> None:
    if length > MOST_COMPILED:
        raise Untraceable(
            f"its trace has over {MOST_COMPILED:,} operations that do not repeat with the same shapes. "
            + SAME_SHAPES
        )


class _Roller:
    def __init__(self, block: Block, trips: tuple[int, ...]) -> None:
        self._steps, self._trips = block.instructions, trips
        self._made: dict[Value, Place] = {}
        self._last_use: dict[Value, int] = {}
        kinds: dict[Any, int] = {}
        tokens = []
        for index, step in enumerate(self._steps):
            self._made.update({value: (index, which) for which, value in enumerate(step.results)})
            self._last_use.update({x: index for x in step.operands if type(x) is Value})
            specs = [(x.shape, x.dtype) for x in step.operands]
            kind = step.name, step.parameters, step.place, *specs, *[block.key for block in step.blocks]
            tokens.append(kinds.setdefault(kind, len(kinds)))
        self._last_use.update({x: 3 * len(tokens) for x in block.outputs if type(x) is Value})
        self._tokens = np.array(tokens)
        # Sums of random weights tell in one step whether two stretches hold the same tokens.
        weights = np.random.default_rng(0).integers(2**63, size=len(kinds), dtype=np.uint64)
        self._sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(weights[self._tokens])])
        order = np.argsort(self._tokens, kind="stable")
        self._occurrences = np.split(order, np.cumsum(np.bincount(self._tokens))[:-1])
        self._failed_until: dict[int, int] = {}

    def run(self) -> list[Instruction]:
        steps: list[Instruction] = []
        start = length = 0
        while start < len(self._steps):
            loop = max(self._loops_at(start), key=lambda one: one.period * (one.trips - 1), default=None)
            new = [self._steps[start]] if loop is None else self._instructions(loop)
            start += 1 if loop is None else loop.period * loop.trips
            steps += new
            length += _length(new)
            _require_short(length)
        return steps

    def _repeats(self, start: int) -> Iterator[tuple[int, int]]:
        """The periods with which the tokens from `start` repeat, shortest first, and how often."""
        tokens, sums, later = self._tokens, self._sums, self._occurrences[self._tokens[start]]
        farthest = start + (len(tokens) - start) // _LEAST_TRIPS
        periods = later[slice(*np.searchsorted(later, [start, farthest], "right"))] - start
        for trip in range(1, _LEAST_TRIPS):
            ends = start + (trip + 1) * periods
            periods = periods[sums[ends] - sums[ends - periods] == sums[start + periods] - sums[start]]
        while len(periods):
            period = int(periods[0])
            differs = np.append(tokens[start + period :] != tokens[start:-period], True)
            length = period + int(differs.argmax())
            yield period, length // period
            periods = periods[periods > max(length // _LEAST_TRIPS, period)]

    def _loops_at(self, start: int) -> Iterator[Loop]:
        for period, count in self._repeats(start):
            if start < self._failed_until.get(period, 0) or period * (count - 1) < _LEAST_SAVED:
                continue
            tries = (
                self._loop(start, period * m, count // m) for m in _MULTIPLES if count // m >= _LEAST_TRIPS
            )
            if loop := next(filter(None, tries), None):
                yield loop
            else:  # often only the first trip is different
                self._failed_until[period] = start + period

    def _sources(self, start: int, period: int) -> list[tuple[str, Any]]:
        sources: list[tuple[str, Any]] = []
        for step in self._steps[start : start + period]:
            for x in step.operands:
                if type(x) is not Value:
                    sources.append(_CONSTANT)
                    continue
                index, which = self._made.get(x, (-period - 1, 0))
                if index >= start:
                    sources.append(("own", (index - start, which)))
                elif index >= start - period:
                    sources.append(("carried", (index - start + period, which)))
                else:
                    sources.append(("outside", x))
        return sources

    def _used_from(self, start: int, period: int, first_user: int) -> frozenset[Place]:
        return frozenset(
            (offset, which)
            for offset, step in enumerate(self._steps[start : start + period])
            for which, value in enumerate(step.results)
            if self._last_use.get(value, 0) >= first_user
        )

    def _loop(self, start: int, period: int, most: int) -> Loop | None:
        """As many of these trips as have one data flow."""
        sources = self._sources(start + period, period)
        pairs = zip(sources, self._sources(start, period), self._operands(start, period), strict=True)
        for (kind, where), first, operand in pairs:
            if not (operand is where if kind == "outside" else kind == "carried" or first == (kind, where)):
                return None
            if kind == "carried" and first[0] == "own":
                return None
        stacked, trips = self._used_from(start, period, start + 2 * period), 1
        while trips < most and self._sources(begin := start + trips * period, period) == sources:
            trips += 1
            if self._used_from(begin, period, begin + 2 * period) != stacked:
                break
        end = start + trips * period
        kept = stacked | {where for kind, where in sources if kind == "carried"}
        trips -= not self._used_from(end - period, period, end) <= kept  # the last trip then stays outside
        is_worthwhile = trips >= _LEAST_TRIPS and period * (trips - 1) >= _LEAST_SAVED
        return Loop(start, period, trips, sources, stacked) if is_worthwhile else None

    def _operands(self, start: int, period: int) -> list[Any]:
        return [x for step in self._steps[start : start + period] for x in step.operands]

    def _instructions(self, loop: Loop) -> list[Instruction]:
        """The loop, whose body is its first trip, and the rows that are read from what it stacks."""
        start, period, trips = loop.start, loop.period, loop.trips

        def value(trip: int, place: Place) -> Value:
            return self._steps[start + trip * period + place[0]].results[place[1]]

        carried: dict[tuple[Place, int], tuple[Value, Any]] = {}
        operands = []
        columns = zip(*(self._operands(start + trip * period, period) for trip in range(trips)), strict=True)
        for (kind, where), column in zip(loop.sources, columns, strict=True):
            first = column[0]
            if kind == "carried":
                first = carried.setdefault((where, id(first)), (Value(first.shape, first.dtype), first))[0]
            operands.append(self._table(column) if kind == "constant" else first)
        remaining, stacked = iter(operands), sorted(loop.stacked)
        steps = [
            step._replace(operands=tuple(itertools.islice(remaining, len(step.operands))))
            for step in self._steps[start : start + period]
        ]
        places = [place for place, _ in carried]
        inputs, firsts = (tuple(pair[side] for pair in carried.values()) for side in (0, 1))
        body = Block(inputs, steps, tuple(value(0, place) for place in places + stacked))
        stacks = [Value((trips, *x.shape), x.dtype) for x in body.outputs[len(places) :]]
        results = (*(value(trips - 1, place) for place in places), *stacks)
        rows = [
            Instruction("row", (stack, index_constant(trip)), (), (value(trip, place),))
            for place, stack in zip(stacked, stacks, strict=True)
            for trip in range(trips)
        ]
        blocks = (rolled(body, (*self._trips, trips)),)
        return [Instruction("repeat", firsts, (("trips", trips),), results, blocks), *rows]

    def _table(self, column: Sequence[Any]) -> Any:
        first = column[0]
        if all(x is first for x in column):
            return first
        arrays = [x.values if isinstance(x, Table) else x for x in column]
        if len({(x.shape, x.tobytes()) for x in arrays}) == 1:
            return first
        depth = len(self._trips)
        if depth:
            arrays = [
                np.broadcast_to(
                    np.expand_dims(x, tuple(range(x.ndim - len(first.shape), depth))),
                    self._trips + first.shape,
                )
                for x in arrays
            ]
        return Table(np.moveaxis(np.array(arrays), 0, depth), first.shape, first.dtype)
