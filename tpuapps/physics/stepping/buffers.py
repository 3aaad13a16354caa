"""A step as passes over padded buffers that the loop carries, so that it allocates and copies nothing.

XLA on a CPU gives each result a loop of its own, and repeats in each the arithmetic that they share. Writing
a shared value to a buffer makes it a pass too, which the others then read.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.physics.grid.edges import Edge, Edges
from tpuapps.physics.grid.ghosts import along, even_widths, shifted
from tpuapps.physics.stepping.evolution import Signals, Step
from tpuapps.physics.stepping.hoisting import Derived, derived_values
from tpuapps.physics.stepping.rules import CHEAP, Offset, Program
from tpuapps.physics.stepping.shifts import invariants, reader, take_steps, whole_step


class Pass(NamedTuple):
    """One loop over the grid. It writes an instruction's value for a field, or for later passes."""

    instruction: int
    field: int | None
    # The field whose buffer it overwrites, and which then gets the old one. None takes a spare buffer.
    over: int | None


def _shared_values(program: Program) -> set[int]:
    """The instructions that are cheaper to store and load than to repeat for each result that needs them."""
    users = Counter(operand for step in program.instructions for operand in set(step.operands))
    needed_by: list[set[int]] = [set() for _ in program.instructions]
    for field, result in enumerate(program.results):
        needed_by[result].add(field)
    for index, step in reversed(list(enumerate(program.instructions))):
        for operand in step.operands:
            needed_by[operand] |= needed_by[index]
    shared, loads, is_dear = set(), [], []  # type: ignore[var-annotated]
    for index, step in enumerate(program.instructions):
        read = set().union(*(loads[operand] for operand in step.operands))
        dear = bool(read) and (step.name not in CHEAP or any(is_dear[i] for i in step.operands))
        repeats = len(needed_by[index])
        pays = dear or (repeats - 1) * len(read) > repeats + 2
        if (
            program.varies[index]
            and users[index] > 1
            and repeats > 1
            and pays
            and index not in program.results
        ):
            shared.add(index)
        is_loaded = step.name == "tap" or (read and not program.varies[index])
        is_stored = bool(is_loaded or index in shared or index in program.results)
        loads.append({index} if is_stored else read)
        is_dear.append(dear and not is_stored)
    return shared


@functools.lru_cache(32)
def passes_of(program: Program, edges: tuple[Edges, ...]) -> tuple[Pass, ...]:
    """The passes of a stage, in order. One overwrites a field if nothing needs its old values any more."""
    updated = [field for field in range(len(program.results)) if program.updates(field)]
    stored = _shared_values(program) | {program.results[field] for field in updated}
    taps: list[set[tuple[int, Offset]]] = []
    for index, step in enumerate(program.instructions):
        inner = (taps[i] for i in step.operands if i not in stored or i in program.field_taps)
        taps.append({program.field_taps[index]} if index in program.field_taps else set().union(*inner))
    targets: list[tuple[int, int | None]] = [(program.results[field], field) for field in updated]
    targets += [(index, None) for index in stored.difference(program.results)]
    targets.sort(key=lambda target: target[0])

    def is_free(buffer: int, place: int) -> bool:
        later = (taps[index] for index, _ in targets[place + 1 :])
        own = {tap for tap in taps[targets[place][0]] if any(tap[1])}
        return all(field != buffer for field, _ in own.union(*later))

    # As in leapfrog steps, a field that only copies another takes that one's buffer, and gives it its own.
    partners: dict[int, int] = {}
    for place, (_, field) in enumerate(targets):
        if field is not None and program.copied[field] is None and field in program.copied:
            copy = program.copied.index(field)
            if edges[copy] == edges[field] and is_free(copy, place):
                partners[field] = copy
    passes = []
    for place, (index, field) in enumerate(targets):
        if field is None:
            passes.append(Pass(index, None, None))
        elif field not in partners.values():
            passes.append(Pass(index, field, partners.get(field, field if is_free(field, place) else None)))
    return tuple(passes)


def split_edges(edges: Sequence[Edges], dtype: np.dtype) -> tuple[tuple[Edges, ...], np.ndarray]:
    """Edges to build into a program, and their values by field, axis and side, which are its data.

    In those edges, a value only tells whether it is zero, and which others it equals.
    """
    values = np.array([[[edge.value for edge in pair] for pair in sides] for sides in edges], dtype)
    ranks = {0: 0}

    def ranked(edge: Edge) -> Edge:
        return dataclasses.replace(edge, value=ranks.setdefault(edge.value, len(ranks)))  # type: ignore[arg-type]

    return tuple(tuple((ranked(low), ranked(high)) for low, high in sides) for sides in edges), values


def _is_fixed(edge: Edge, margin: int) -> bool:
    return edge.mode == "constant" or (edge.mode == "odd" and margin == 1)


def _padded(field: Array, edges: Edges, values: Array, margins: Sequence[int]) -> Array:
    """A field in its buffer. Only the constant ghost cells are right, and no pass overwrites them."""
    padded = core.pad_constant(field, even_widths(margins))
    if not any(
        edge.value and _is_fixed(edge, margins[axis]) for axis, pair in enumerate(edges) for edge in pair
    ):
        return padded
    for axis, (pair, width) in reversed(list(enumerate(zip(edges, margins, strict=True)))):
        cells = along(np.arange(padded.shape[axis]) - width, axis, field.ndim)
        for side, is_ghost in enumerate((cells < 0, cells >= field.shape[axis])):
            if _is_fixed(pair[side], width):
                padded = core.where(is_ghost, values[axis, side], padded)
    return padded


def _with_ghosts(
    padded: Array, offsets: Sequence[Offset], edges: Edges, values: Array, margins: Sequence[int]
) -> Array:
    """A buffer whose ghost cells are up to date, as far as these offsets read them."""
    has_corners = any(np.count_nonzero(offset) > 1 for offset in offsets)
    spoils_corners = False
    # In a corner the first axis decides, as in `pad`.
    for axis, (pair, margin) in reversed(list(enumerate(zip(edges, margins, strict=True)))):
        size = padded.shape[axis] - 2 * margin
        for side, edge in enumerate(pair):
            width = max(0, *((2 * side - 1) * offset[axis] for offset in offsets))
            if not width or (_is_fixed(edge, margin) and not spoils_corners):
                continue
            index, scale, unit = dataclasses.replace(edge, value=1.0).ghosts(size, width, side)
            strip = core.gather(padded, (index + margin).astype(np.int32), axis) if scale.any() else None
            if strip is None or (scale != 1).any() or edge.value:
                factor, offset = (
                    along(part.astype(padded.dtype), axis, padded.ndim) for part in (scale, unit)
                )
                shape = (*padded.shape[:axis], width, *padded.shape[axis + 1 :])
                # A constant ghost must not inherit the NaN of the cell beside it.
                inner = 0 if strip is None else core.where(factor == 0, 0, strip * factor)
                strip = core.broadcast_to(inner + offset * values[axis, side], shape)
                spoils_corners = has_corners
            padded = core.dynamic_update_axis(padded, strip, size + margin if side else margin - width, axis)
    return padded


def buffered_steps(
    count: Array,
    signals: Signals,
    ghosts: Any,
    numbers: Any,
    values: Array,
    *arrays: Array,
    step: Step,
    edges: tuple[Edges, ...],
    derived: tuple[Derived, ...],
) -> Any:
    """What `Shift.kernel` gives. ``edges`` and ``values`` are from `split_edges`.

    ``ghosts`` has the tables of each stage, and then those of each of the ``derived`` arrays.
    """
    pairs = zip(derived, ghosts[len(step.stages) :], strict=True)
    kept = [derived_values(one, arrays, tables, numbers) for one, tables in pairs]
    shape, dtype = arrays[0].shape, arrays[0].dtype
    here = (0,) * len(shape)
    offsets = [offset for program in step.stages for _, offset in program.field_taps.values()]
    margins = np.abs([here, *offsets]).max(axis=0).tolist()
    widths = even_widths(margins)
    schedules = [passes_of(program, edges) for program in step.stages]
    # The state is the fields, then a spare for each field that needs one, then room for shared values.
    spared = sorted(
        {p.field for passes in schedules for p in passes if p.field is not None and p.over is None}
    )
    start = [_padded(arrays[field], edges[field], values[field], margins) for field in range(step.fields)]
    spares = {field: len(start) + place for place, field in enumerate(spared)}
    start += [start[field] for field in spared]
    first_shared = len(start)
    start += [core.zeros_like(start[0])] * max(sum(p.field is None for p in passes) for passes in schedules)

    def corner_after(earlier: Sequence[Pass], passes: Sequence[Pass], state: Any) -> list[Any]:
        """The margins, as if they came from the stage before: XLA copies a buffer that may be read late."""
        fields = sorted({p.field for p in earlier if p.field is not None} - {p.field for p in passes})
        seen = sum(core.astype(state[field][here] != 0, np.int32) for field in fields)
        # With constant starts, a pass that reads its own buffer would test every cell for being a ghost.
        return [margin + (1 + seen) * core.minimum(count, 0) for margin in margins]

    def stage(number: int, known: list[Any], state: Any, series: Any) -> Any:
        program, passes, old = step.stages[number], schedules[number], list(state)
        corner = corner_after(schedules[number - 1], passes, state)
        for field in range(step.fields):
            read = [offset for array, offset in program.field_taps.values() if array == field]
            if any(map(any, read)):
                old[field] = _with_ghosts(old[field], read, edges[field], values[field], margins)
        new, free = list(old), iter(range(first_shared, len(old)))

        def write(index: int, value: Array) -> Array:
            for _, field, over in (p for p in passes if p.instruction == index and value.dtype == dtype):
                other = next(free) if field is None else spares[field] if over is None else over
                written = core.dynamic_update_slice(old[other], core.broadcast_to(value, shape), corner)
                own = other if field is None else field
                new[other], new[own] = old[own], written
                value = value if index in program.field_taps else shifted(written, widths, here)
            return value

        def tap(array: int, offset: Offset) -> Array:
            if array >= len(arrays):
                _, *ends = derived[array - len(arrays)]
                return shifted(kept[array - len(arrays)], tuple(zip(*ends, strict=True)), offset)
            # A pass is in place only if it reads its buffer where it writes, by a slice that no other shares.
            is_own = offset == here and any(p.over == array for p in passes)
            return (
                core.dynamic_slice(old[array], corner, shape)
                if is_own
                else shifted(old[array], widths, offset)
            )

        program.run(reader(tap, numbers, series), known, write)
        return new

    stages = [
        functools.partial(stage, number, invariants(arrays, tables, numbers, program))
        for number, (program, tables) in enumerate(zip(step.stages, ghosts, strict=False))
    ]
    swaps = any(p.over != p.field for passes in schedules for p in passes)
    advance = whole_step(step, stages, signals, start[0].shape, margins)
    state, traces = take_steps(count, advance, tuple(start), signals, swaps=swaps)
    return tuple(shifted(padded, widths, here) for padded in state[: step.fields]), traces
