"""Running a graph as several programs, with the native kernels of derivative rules between them.

Only the chain rule across those stages is applied here. All values pass through NumPy, on a CPU.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core import checks, tree
from tpuapps.runtime.programs import Call
from tpuapps.runtime.tracing.graphs import Block, Instruction, Scan, Value
from tpuapps.runtime.tracing.replay import Replay
from tpuapps.runtime.tracing.rolling import with_scans
from tpuapps.runtime.transforms import dependence
from tpuapps.runtime.transforms.closures import chosen, pull_back, spread, values_in

REASON = "native kernels, with programs between them"

# From the cotangents of the results to those of the operands. None stands for zero.
Pullback = Callable[[Sequence[Any]], Sequence[Any]]

_has_kernels: weakref.WeakKeyDictionary[Block, bool] = weakref.WeakKeyDictionary()
_stages: weakref.WeakKeyDictionary[Block, dict[bool, list[Instruction]]] = weakref.WeakKeyDictionary()


def has_kernels(block: Block) -> bool:
    if (known := _has_kernels.get(block)) is None:
        known = _has_kernels[block] = any(_is_native(step, False) for step in block.instructions)
    return known


def _is_native(step: Instruction, is_differentiated: bool) -> bool:
    """A kernel has only a first derivative."""
    if step.name == "custom":
        return dict(step.parameters)["rule"].host is not None
    is_open = step.name in ("call", "vmap", "scan", "repeat") or (
        step.name == "vjp" and not is_differentiated
    )
    return is_open and any(
        _is_native(x, is_differentiated or step.name == "vjp") for x in step.blocks[0].instructions
    )


def _stages_of(block: Block, is_differentiated: bool) -> list[Instruction]:
    """The block's instructions, with each stretch that has no kernel as one "program"."""
    known = _stages.setdefault(block, {})
    if is_differentiated not in known:
        steps = with_scans(block).instructions
        groups = [
            (x, [*group]) for x, group in itertools.groupby(steps, lambda x: _is_native(x, is_differentiated))
        ]
        needed, stages = values_in(block.outputs), list[Instruction]()
        for is_native, group in reversed(groups):
            if not is_native:
                results = tuple(x for step in group for x in step.results if x in needed)
                inputs = tuple(dict.fromkeys(Block((), group, ()).free_values()))
                group = [Instruction("program", inputs, (), results, (Block(inputs, group, results),))]
            stages[:0] = [step for step in group if step.results]
            needed |= values_in([x for step in group for x in step.operands])
        known[is_differentiated] = stages
    return known[is_differentiated]


@dataclass(frozen=True)
class _Program:
    """A stage, or with `wanted`, its way back."""

    block: Block
    wanted: tuple[bool, ...] | None = None

    def __call__(self, inputs: list[Any], others: Any) -> list[Any]:
        if self.wanted is None:
            return Replay(self.block)(inputs, others)
        return pull_back(self.block, inputs, self.wanted, others)[1]


def _plus(total: Any, term: Any) -> Any:
    return term if total is None else total if term is None else np.asarray(total + term)


def _or_zeros(cotangents: Sequence[Any], likes: Sequence[Any]) -> list[np.ndarray]:
    pairs = zip(cotangents, likes, strict=True)
    return [np.zeros(x.shape, x.dtype) if given is None else given for given, x in pairs]


def _conforming(arrays: Sequence[Any], likes: Sequence[Any]) -> list[Any]:
    pairs = list(zip(arrays, likes, strict=True))
    if wrong := [
        (np.shape(given), x.shape) for given, x in pairs if given is not None and np.shape(given) != x.shape
    ]:
        raise TypeError("A native kernel gave shape {} in place of {}.".format(*wrong[0]))
    return [None if given is None else np.asarray(given, x.dtype) for given, x in pairs]


@dataclass
class Staged:
    """One run. `numbers` are those of the call, and `compiled` tells whether any program had to be."""

    device: Device
    numbers: Any = field(default_factory=dict)
    compiled: bool = False

    def run(
        self, block: Block, inputs: Sequence[Any], wanted: Sequence[bool] = ()
    ) -> tuple[list[Any], Pullback]:
        """A block's outputs, and the way back to its `wanted` inputs."""
        varied = dependence.varied_values(block, wanted) if any(wanted) else set()
        arrays, trail = dict(zip(block.inputs, inputs, strict=True)), []

        def read(operands: Sequence[Any]) -> list[Any]:
            return [arrays[x] if isinstance(x, Value) else x for x in operands]

        for step in _stages_of(block, any(wanted)):
            flags = dependence.flags_of(step.operands, varied)
            results, back = getattr(self, f"_{step.name}")(step, read(step.operands), flags)
            arrays.update(zip(step.results, results, strict=True))
            trail += [(step, flags, back)] if any(flags) else []

        def pullback(seeds: Sequence[Any]) -> list[Any]:
            totals: dict[Value, Any] = {}

            def add(values: Sequence[Any], terms: Sequence[Any], flags: Sequence[bool]) -> None:
                for x, term in chosen(list(zip(values, terms, strict=True)), flags):
                    totals[x] = _plus(totals.get(x), term)

            add(block.outputs, seeds, dependence.flags_of(block.outputs, varied))
            while trail:
                step, flags, back = trail.pop()
                incoming = [totals.pop(x, None) for x in step.results]
                if any(x is not None for x in incoming):
                    add(step.operands, back(incoming), flags)
            return [totals.get(x) for x in block.inputs]

        return read(block.outputs), pullback

    def _launch(self, program: _Program, inputs: list[Any], others: Any) -> list[Any]:
        results, compiled = Call(program, (inputs, others), {}).run(self.device)
        self.compiled |= compiled
        return tree.map_leaves(core.to_host, results)

    def _program(
        self, step: Instruction, operands: list[Any], flags: list[bool]
    ) -> tuple[list[Any], Pullback]:
        back = functools.partial(self._launch, _Program(step.blocks[0], tuple(flags)), operands)
        return self._launch(_Program(step.blocks[0]), operands, self.numbers), back

    def _call(self, step: Instruction, operands: list[Any], flags: list[bool]) -> tuple[list[Any], Pullback]:
        return self.run(step.blocks[0], operands, flags)

    def _custom(
        self, step: Instruction, operands: list[Any], flags: list[bool]
    ) -> tuple[list[Any], Pullback]:
        rule = dict(step.parameters)["rule"]
        checks.raise_failure(operands[-2:])
        result, residuals = rule.host[0](*tree.unflatten(rule.arguments, operands))

        def back(seeds: Sequence[Any]) -> list[Any]:
            cotangent = tree.unflatten(rule.results, _or_zeros(seeds, step.results))
            found = rule.host[1](residuals, cotangent, tree.unflatten(rule.arguments, flags))
            return _conforming(rule.per_leaf(found), operands)

        return _conforming(tree.flatten(result)[0], step.results), back

    def _vjp(self, step: Instruction, operands: list[Any], _: Any) -> tuple[list[Any], None]:
        (block,), parameters = step.blocks, dict(step.parameters)
        count, wanted = len(block.inputs), parameters["wanted"]
        outputs, pullback = self.run(block, operands[:count], wanted)
        seeds = spread(operands[count:], [n in parameters["seeded"] for n in range(len(outputs))])
        return [*outputs, *chosen(_or_zeros(pullback(seeds), block.inputs), wanted)], None

    def _vmap(self, step: Instruction, operands: list[Any], flags: list[bool]) -> tuple[list[Any], Pullback]:
        layout = Scan(0, dict(step.parameters)["mapped"], len(operands[0]))
        return self._scan(step._replace(parameters=layout.parameters), operands, flags)

    def _scan(self, step: Instruction, operands: list[Any], flags: list[bool]) -> tuple[list[Any], Pullback]:
        """As in a program, each trip runs again on the way back, so that one has residuals at a time."""
        (body,), layout = step.blocks, Scan(**dict(step.parameters))
        count, (state, stacks, shared) = layout.carried, layout.split(operands)
        results, trips = [np.empty(x.shape, x.dtype) for x in step.results[count:]], []
        for index in range(layout.trips)[:: -1 if layout.reverse else 1]:
            inputs = [*state, *(x[index, ...] for x in stacks), *shared]
            trips += [(index, inputs)] if any(flags) else []
            outputs = self.run(body, inputs)[0]
            state = outputs[:count]
            for result, row in zip(results, outputs[count:], strict=True):
                result[index] = row

        def back(seeds: Sequence[Any]) -> list[Any]:
            wanted = dependence.settled(step, flags)[0]
            later, of_stacks, totals = seeds[:count], [*map(np.zeros_like, stacks)], [None] * len(shared)
            for index, inputs in reversed(trips):
                rows = [None if x is None else x[index, ...] for x in seeds[count:]]
                later, of_rows, terms = layout.split(self.run(body, inputs, wanted)[1]([*later, *rows]))
                totals = list(map(_plus, totals, terms))
                for stack, row in zip(of_stacks, of_rows, strict=True):
                    stack[index] = 0 if row is None else row
            return [*later, *of_stacks, *totals]

        return [*state, *results], back


def run(block: Block, arrays: Sequence[Any], numbers: Any, device: Device) -> tuple[list[Any], bool]:
    """The outputs of a call's graph, and whether a program had to be compiled."""
    staged = Staged(device, numbers)
    outputs = staged.run(block, [*map(np.asarray, arrays)])[0]
    return [core.to_device(np.array(x), device) for x in outputs], staged.compiled
