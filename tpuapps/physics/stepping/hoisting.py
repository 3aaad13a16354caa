"""Taking costly arithmetic on coefficients out of the time loop, into arrays that are worked out once.

Values that differ only by a shift share an array. So the two faces of a cell along an axis cost one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.recording import Instruction
from tpuapps.physics.grid.ghosts import Widths, even_widths, pad, shifted
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.rules import CHEAP, Offset, Program, coefficient_dtype
from tpuapps.physics.stepping.shifts import reader


class Derived(NamedTuple):
    """The result of ``program`` on the grid, and on so many cells before and after it along each axis."""

    program: Program
    before: Offset
    after: Offset

    @property
    def taps(self) -> list[tuple[int, Offset]]:
        """Those that reach furthest beyond the grid."""
        shifts = self.before, tuple(-cells for cells in self.after)
        return [(array, _minus(offset, shift)) for array, offset in self.program.taps for shift in shifts]


class Hoisted(NamedTuple):
    """Stages that read the ``derived`` arrays by offset. These follow the fields and the coefficients."""

    stages: tuple[Program, ...]
    derived: tuple[Derived, ...]


class _Pattern(NamedTuple):
    """A value that is the same in every step. Those of one ``kind`` differ by a shift of the ``anchor``."""

    kind: int
    anchor: Offset | None  # the offset of its first tap
    is_costly: bool


def series_dtypes(problem: Evolution) -> tuple[np.dtype, ...]:
    return tuple(coefficient_dtype(item, problem.dtype) for item in problem.rule.series)


def hoisted(problem: Evolution, *, only_shifted: bool = False) -> Hoisted:
    """With ``only_shifted``, what reads no coefficient at an offset is left where it is."""
    equals = []
    for name, table in problem.rule.numbers.items():
        first: dict[bytes, int] = {}
        equals.append((name, tuple(first.setdefault(x.tobytes(), place) for place, x in enumerate(table))))
    return _hoisted(problem.rule.stages, problem.dtypes, series_dtypes(problem), tuple(equals), only_shifted)


@functools.lru_cache(32)
def _hoisted(
    stages: tuple[Program, ...],
    dtypes: tuple[np.dtype, ...],
    series: tuple[np.dtype, ...],
    equals: tuple[tuple[str, tuple[int, ...]], ...],
    only_shifted: bool,
) -> Hoisted:
    """``equals`` gives for each of the rule's numbers the first that has its value."""
    kinds: dict[Any, int] = {}
    found: dict[int, tuple[int, Program, Offset, list[Offset]]] = {}
    rewritten = []
    for program in stages:
        patterns, types = _patterns(program, dict(equals), kinds), program.dtypes(dtypes, series)
        instructions, needed = list(program.instructions), set(program.results)
        for index, pattern in reversed(list(enumerate(patterns))):
            if index not in needed:
                continue
            if pattern and pattern.anchor and pattern.is_costly and types[index] == dtypes[0]:
                part = _pruned(program.instructions, [index])
                if only_shifted and not any(any(offset) for _, offset in part.taps):
                    continue
                array, _, anchor, shifts = found.setdefault(
                    pattern.kind, (len(dtypes) + len(found), part, pattern.anchor, [])
                )
                shifts.append(_minus(pattern.anchor, anchor))
                instructions[index] = Instruction("tap", (), (("array", array), ("offset", shifts[-1])))
            needed.update(instructions[index].operands)
        rewritten.append(_pruned(instructions, program.results))
    derived = (
        Derived(program, tuple((-np.min(shifts, 0)).tolist()), tuple(np.max(shifts, 0).tolist()))
        for _, program, _, shifts in found.values()
    )
    return Hoisted(tuple(rewritten), tuple(derived))


def derived_widths(derived: Derived) -> dict[int, Widths]:
    """The ghost cells that it needs of each coefficient."""
    reaches: dict[int, Any] = {}
    for array, offset in derived.taps:
        reaches[array] = np.maximum(reaches.get(array, 0), np.abs(offset))
    return {array: even_widths(reach.tolist()) for array, reach in reaches.items()}


def derived_values(derived: Derived, arrays: Sequence[Array], ghosts: Any, numbers: Any) -> Array:
    """In a kernel: the array. ``ghosts`` has the tables for the `derived_widths`, in their order."""
    shape, widths = arrays[0].shape, derived_widths(derived)
    padded = {
        array: pad(core.broadcast_to(arrays[array], shape), tables, widths[array])
        for array, tables in zip(widths, ghosts, strict=True)
    }

    def tap(array: int, offset: Offset) -> Array:
        ends = zip(widths[array], derived.before, derived.after, strict=True)
        return shifted(
            padded[array], tuple((low - less, high - more) for (low, high), less, more in ends), offset
        )

    return derived.program.evaluate(reader(tap, numbers), shape)[derived.program.results[0]]


def _minus(offset: Offset, other: Offset) -> Offset:
    return tuple(a - b for a, b in zip(offset, other, strict=True))


def _patterns(
    program: Program, equals: dict[str, tuple[int, ...]], kinds: dict[Any, int]
) -> list[_Pattern | None]:
    patterns: list[Any] = []
    for (name, operands, parameters), varies in zip(program.instructions, program.varies, strict=True):
        if varies:
            patterns.append(None)
            continue
        at, parts = dict(parameters), [patterns[operand] for operand in operands]
        anchor: Any = next((part.anchor for part in parts if part.anchor), at.get("offset"))
        if name == "tap":
            key: Any = name, at["array"]
        elif name == "number":
            key = name, at["dtype"], equals[at["dtype"]][at["index"]]
        else:
            key = name, parameters, *((x.kind, x.anchor and _minus(x.anchor, anchor)) for x in parts)
        is_costly = bool(anchor) and (name not in CHEAP or any(part.is_costly for part in parts))
        patterns.append(_Pattern(kinds.setdefault(key, len(kinds)), anchor, is_costly))
    return patterns


def _pruned(instructions: Sequence[Instruction], results: Sequence[int]) -> Program:
    """The program of only those instructions that the results need."""
    needed = set(results)
    for index in reversed(range(len(instructions))):
        if index in needed:
            needed.update(instructions[index].operands)
    places = {index: place for place, index in enumerate(sorted(needed))}
    kept = (instructions[index] for index in places)
    return Program(
        tuple(step._replace(operands=tuple(places[one] for one in step.operands)) for step in kept),
        tuple(places[index] for index in results),
    )
