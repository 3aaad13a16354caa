"""Tracing a function as a block that takes all that it reads, and instructions that hold such blocks.

A framework would lose the gradient of whatever a derivative rule closes over.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tpuapps import core
from tpuapps.core import Array, dtypes, tree
from tpuapps.core.dispatch import Trace, current_trace, is_differentiating, raw_on, tracing, wrap
from tpuapps.core.errors import UntraceableError
from tpuapps.runtime.tracing import replay
from tpuapps.runtime.tracing.graphs import Block, Builder, Instruction, Untraceable, Value, with_free_inputs
from tpuapps.runtime.tracing.rolling import rolled, with_scans


def is_inexact(x: Any) -> bool:
    return dtypes.kind(x.dtype) in "fc"


@dataclasses.dataclass(frozen=True)
class Closure:
    """The block takes the arguments' leaves, then `captured`. With checks, a status follows its results."""

    block: Block
    captured: list[Array]
    structure: Hashable
    has_checks: bool
    order: Any  # the function's result without its arrays

    @property
    def count(self) -> int:
        """How many leaves the function's result has."""
        return len(self.block.outputs) - 2 * self.has_checks

    def result(self, outputs: Sequence[Array]) -> Any:
        """The function's result. The status goes to the program being traced."""
        if self.has_checks:
            code, value = outputs[self.count : self.count + 2]
            if code.ndim:  # one for each member of a batch, which may have none
                code, value = (core.concat([x, core.zeros(1, x.dtype)]) for x in (code, value))
                first = core.argmax(code != 0)
                code, value = core.gather(code, first), core.gather(value, first)
            trace: Any = current_trace()
            trace.status = code, value
        return tree.ordered_like(self.order, tree.unflatten(self.structure, outputs[: self.count]))


def close(
    function: Callable[..., Any],
    args: Sequence[Any],
    *,
    differentiated: bool | None = None,
    adopts: bool = False,
) -> Closure:
    """Trace `function(*args)` inside the program being traced. Only the leaves' shapes and dtypes count."""
    outer: Any = current_trace()
    device, (likes, structure) = outer.device, tree.flatten(tuple(args))
    builder = outer.builder or Builder(device, adopts=adopts)
    inner = Trace(
        device,
        None,
        None,
        builder,
        outer.is_checked,
        outer.status,
        is_differentiating() if differentiated is None else differentiated,
    )
    structures: list[Any] = []

    def flat(*values: Value) -> list[Any]:
        arrays = (
            wrap(value, device, getattr(x, "weak", False)) for value, x in zip(values, likes, strict=True)
        )
        leaves, nesting = tree.flatten(result := function(*tree.unflatten(structure, arrays)))
        structures.extend((nesting, tree.map_leaves(lambda _: 0, result, as_is=True)))
        leaves += () if inner.status is outer.status else inner.status
        return [raw_on(core.to_device(leaf, device), device) for leaf in leaves]

    try:
        with tracing(inner), builder.closing():
            free, (block,) = with_free_inputs(with_scans(rolled(pruned(builder.block(flat, likes)))))
    except Untraceable as obstacle:
        if outer.builder:
            raise
        raise UntraceableError(f"The function cannot be one program: {obstacle}") from None
    raws = {} if outer.builder else {value: raw for raw, value in builder.captured.values()}
    captured = [Array(raws.get(x, x), device, x.shape, x.dtype, traced=True, weak=False) for x in free]
    return Closure(block, captured, structures[0], inner.status is not outer.status, structures[1])


def pruned(block: Block, outputs: Sequence[Any] | None = None) -> Block:
    """The block with only the instructions that its outputs, or these, need."""
    outputs = block.outputs if outputs is None else tuple(outputs)
    needed, steps = values_in(outputs), []
    for step in reversed(block.instructions):
        if not needed.isdisjoint(step.results):
            needed |= values_in(step.operands)
            steps.append(step)
    return Block(block.inputs, steps[::-1], outputs)


def values_in(operands: Sequence[Any]) -> set[Value]:
    return {x for x in operands if isinstance(x, Value)}


def emit(
    name: str, operands: Sequence[Any], specs: Sequence[Any], *blocks: Block, **parameters: Any
) -> list[Array]:
    """Add an instruction to the graph, or else to the framework's program."""
    trace: Any = current_trace()
    device, options = trace.device, tuple(parameters.items())
    arrays = [core.to_device(x, device) for x in operands]
    if trace.builder is None:
        results = tuple(Value(x.shape, x.dtype) for x in specs)
        return replay.apply(Instruction(name, tuple(arrays), options, results, blocks), arrays)
    raws = [trace.builder.operand(x.raw) for x in arrays]
    return [wrap(value, device) for value in trace.builder.add(name, raws, options, specs, *blocks)]


def emit_again(step: Instruction, operands: Sequence[Any]) -> list[Array]:
    return emit(step.name, operands, step.results, *step.blocks, **dict(step.parameters))


def call(block: Block, inputs: Sequence[Any]) -> list[Array]:
    return emit("call", inputs, block.outputs, block)


def pull_back(
    block: Block, inputs: Sequence[Any], wanted: Sequence[bool], cotangents: Sequence[Any]
) -> tuple[list[Array], list[Any]]:
    """A block's outputs, and the cotangents of its `wanted` inputs. None stands for zero on either side."""
    count = len(block.outputs)
    seeded = tuple(n for n, x in enumerate(cotangents) if x is not None)
    specs = [*block.outputs, *(x for x, flag in zip(block.inputs, wanted, strict=True) if flag)]
    operands = [*inputs, *(cotangents[n] for n in seeded)]
    results = emit("vjp", operands, specs, block, wanted=tuple(wanted), seeded=seeded)
    return results[:count], spread(results[count:], wanted)


def chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def spread(items: Sequence[Any], flags: Sequence[bool], others: Sequence[Any] | None = None) -> list[Any]:
    """Undo `chosen`. The other places are filled from `others`, or with None."""
    remaining = iter(items)
    return [next(remaining) if flag else others and others[n] for n, flag in enumerate(flags)]
