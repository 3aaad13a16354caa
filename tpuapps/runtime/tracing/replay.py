"""Giving a graph to the backend, as part of the program that is being built."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime.tracing.graphs import Block, Instruction, Scan, Value
from tpuapps.runtime.tracing.rolling import Table

# How to run the instructions that `runtime.transforms` adds.
TRANSFORMS: dict[str, Callable[[Instruction, list[Array]], list[Array]]] = {}


class Replay:
    """A graph as a function of its arrays, and of its numbers by dtype, in a list or a vector."""

    def __init__(self, block: Block) -> None:
        self.block = block

    def __call__(self, arrays: Sequence[Array], numbers: Mapping[str, Any]) -> list[Array]:
        return _Scope(numbers, {}, ()).run(self.block, arrays)


def run(block: Block, inputs: Sequence[Any]) -> list[Array]:
    """The outputs of a block that reads nothing but its inputs."""
    return _Scope({}, {}, ()).run(block, inputs)


def apply(step: Instruction, operands: list[Any]) -> list[Array]:
    """The results of one instruction of such a block."""
    results = _Scope({}, {}, ())._apply(step, operands)
    return [results] if isinstance(results, Array) else list(results)


class _Scope:
    """The arrays for the values so far, and the counters of the rolled loops that are open."""

    def __init__(
        self, numbers: Mapping[str, Any], arrays: MutableMapping[Value, Array], counters: tuple[Array, ...]
    ) -> None:
        self._numbers, self._arrays, self._counters = numbers, arrays, counters

    def _inner(self, *counters: Array) -> _Scope:
        return _Scope(self._numbers, ChainMap({}, self._arrays), self._counters + counters)

    def run(self, block: Block, inputs: Sequence[Array]) -> list[Array]:
        self._arrays.update(zip(block.inputs, inputs, strict=True))
        for step, unneeded in zip(block.instructions, _last_uses(block), strict=True):
            results = self._apply(step, [self._read(x) for x in step.operands])
            self._arrays.update(
                zip(step.results, [results] if isinstance(results, Array) else results, strict=True)
            )
            for value in unneeded:  # on NumPy, these hold memory
                self._arrays.pop(value, None)
        return [core.to_device(self._read(x)) for x in block.outputs]

    def _read(self, x: Any) -> Any:
        if isinstance(x, Table):
            return _entry(x, self._counters)
        return self._arrays[x] if isinstance(x, Value) else x

    def _apply(self, step: Instruction, operands: list[Any]) -> Any:
        parameters = dict(step.parameters)
        match step.name:
            case "while":
                state, free = (
                    operands[: len(step.results)],
                    [*map(core.to_device, operands[len(step.results) :])],
                )
                test, body = (functools.partial(self._closed, block, free) for block in step.blocks)
                return core.while_loop(lambda now: test(*now)[0], lambda now: body(*now), state)
            case "cond":
                free = [*map(core.to_device, operands[1:])]
                return core.cond(
                    operands[0], *(functools.partial(self._closed, b, free) for b in step.blocks)
                )
            case "repeat":
                return self._repeat(step, operands, parameters["trips"])
            case "scan":
                return self._scan(step, [*map(core.to_device, operands)], Scan(**parameters))
            case name if name in TRANSFORMS:
                return TRANSFORMS[name](step, [*map(core.to_device, operands)])
            case "row":
                return _row(*operands)
            case "number":
                numbers = self._numbers[step.results[0].dtype.str]
                if isinstance(numbers, list) and isinstance(operands[0], np.ndarray):
                    return numbers[operands[0]]
                return _row(core.stack(numbers) if isinstance(numbers, list) else numbers, operands[0])
            case "dynamic_slice" if (starts := known_starts(operands, parameters["sizes"])) is not None:
                stops = tuple(map(sum, zip(starts, parameters["sizes"], strict=True)))
                return core.bind("slice", operands[0], starts=starts, stops=stops, steps=(1,) * len(starts))
        return core.bind(step.name, *operands, **parameters)

    def _closed(self, block: Block, free: list[Array], *state: Array) -> list[Array]:
        return _Scope(self._numbers, {}, ()).run(block, [*state, *free])

    def _scan(self, step: Instruction, operands: list[Array], layout: Scan) -> list[Array]:
        firsts, stacks, shared = layout.split(operands)

        def trip(counter: Array, state: list[Array]) -> list[Array]:
            index = layout.trips - 1 - counter if layout.reverse else counter
            return self._closed(step.blocks[0], shared, *state, *(_row(x, index) for x in stacks))

        return _counted(trip, firsts, step.results, layout.trips, layout.reverse)

    def _repeat(self, step: Instruction, firsts: list[Any], trips: int) -> list[Array]:
        def trip(counter: Array, state: list[Array]) -> list[Array]:
            return self._inner(counter).run(step.blocks[0], state)

        return _counted(trip, firsts, step.results, trips)


def _counted(
    trip: Callable[[Array, list[Array]], list[Array]],
    firsts: list[Any],
    results: Sequence[Value],
    trips: int,
    reverse: bool = False,
) -> list[Array]:
    """A loop whose trips give the next state, and then a row of each of the other results."""
    count = len(firsts)

    def body(counter: Array, state: list[Array]) -> list[Array]:
        counter = core.astype(counter, np.int32)
        outputs, index = trip(counter, state[:count]), trips - 1 - counter if reverse else counter
        rows = zip(state[count:], outputs[count:], strict=True)
        return outputs[:count] + [core.dynamic_update_axis(stack, row[None], index) for stack, row in rows]

    return core.fori_loop(0, trips, body, firsts + [core.zeros(x.shape, x.dtype) for x in results[count:]])


def _last_uses(block: Block) -> list[list[Value]]:
    """For each instruction, the block's own values that no later one reads."""
    last: dict[Value, int] = {}
    for index, step in enumerate(block.instructions):
        last.update({x: index for x in _reads(step) if x in last} | dict.fromkeys(step.results, index))
    kept = {x for x in block.outputs if isinstance(x, Value)}
    uses: list[list[Value]] = [[] for _ in block.instructions]
    for value, index in last.items():
        if value not in kept:
            uses[index].append(value)
    return uses


def _reads(step: Instruction) -> list[Value]:
    inner = step.blocks[0].instructions if step.name == "repeat" else ()
    return [x for x in step.operands if isinstance(x, Value)] + [x for one in inner for x in _reads(one)]


def known_starts(operands: list[Any], sizes: tuple[int, ...]) -> tuple[int, ...] | None:
    x, *starts = operands
    if not starts or any(isinstance(start, Array) for start in starts):
        return None
    return tuple(np.clip(starts, 0, np.subtract(x.shape, sizes)).tolist())


def _row(stack: Array, index: Any) -> Array:
    return core.reshape(core.dynamic_slice_axis(stack, index, 1), stack.shape[1:])


def _entry(table: Table, counters: Sequence[Array]) -> Array:
    """The constant for this trip. Indices mostly go in even steps, and are then computed."""
    values, depth = table.values, table.values.ndim - len(table.shape)
    if table.dtype == np.int32 and not table.shape:
        first = int(values.flat[0])
        steps = [int(values.take(1, axis).flat[0]) - first for axis in range(depth)]
        is_even = np.array_equal(first + np.tensordot(steps, np.indices(values.shape), 1), values)
        if is_even and max(map(abs, steps)) < 2**31:
            return sum(
                (counter * step for counter, step in zip(counters, steps, strict=False) if step), first
            )  # type: ignore[return-value]
    starts = [*counters[:depth], *[0] * len(table.shape)]
    return core.reshape(core.dynamic_slice(values, starts, (1,) * depth + table.shape), table.shape)
