"""Which instructions need a derivative rule, and the rules of those that hold blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tpuapps import core
from tpuapps.core import Array, tree
from tpuapps.runtime.tracing.graphs import Block, Instruction, Scan, Value
from tpuapps.runtime.tracing.replay import known_starts
from tpuapps.runtime.transforms import dependence, primitive_rules
from tpuapps.runtime.transforms.closures import chosen, close, emit, emit_again, pull_back, spread


class Rule(NamedTuple):
    """`forward(operands)` gives the results and then the residuals.

    `backward(residuals, cotangents)` gives a cotangent for each operand. None stands for zero.
    """

    forward: Callable[[list[Array]], list[Array]]
    backward: Callable[[list[Array], list[Any]], Sequence[Any]]


def like(cotangent: Any, x: Any) -> Array:
    """A rule's answer as the cotangent of `x`."""
    if cotangent is None:
        return core.zeros(x.shape, x.dtype)
    if cotangent.shape != x.shape:
        raise TypeError(f"A derivative rule gave shape {cotangent.shape} for an argument of shape {x.shape}.")
    return core.astype(cotangent, x.dtype)


def has_own(step: Instruction) -> bool:
    return step.name == "custom" and dict(step.parameters)["rule"].backward is not None


def rule_for(
    step: Instruction, operands: list[Any], flags: list[bool], underived: Collection[str], is_maskable: bool
) -> Rule | None:
    """None if the framework's own derivative serves."""
    parameters = dict(step.parameters)
    match step.name:
        case "custom":
            return parameters["rule"].flat(step, flags)
        case "scan":
            return _scan(step, flags)
        case "cond":
            return _keeping_all(step, functools.partial(_cond, step, flags))
        case "dynamic_slice" if known_starts(operands, parameters["sizes"]) is not None:
            return None
    if is_maskable:
        return _keeping_all(step, functools.partial(_masked, step, flags))
    if step.name == "divide" and not flags[1]:
        return None
    backward = primitive_rules.backward_of(step.name, operands[0].dtype, parameters, underived)
    return backward and _keeping_all(step, functools.partial(backward, **parameters))


def _keeping_all(step: Instruction, backward: Callable[..., Sequence[Any]]) -> Rule:
    """For `backward(cotangents, results, *operands)`. The compiler drops the unread residuals."""
    count = len(step.results)

    def forward(operands: list[Array]) -> list[Array]:
        results = _again(step, operands)
        return [*results, *results, *operands]

    return Rule(forward, lambda kept, cotangents: backward(cotangents, kept[:count], *kept[count:]))


def _again(step: Instruction, operands: list[Array]) -> list[Array]:
    if step.blocks:
        return emit_again(step, operands)
    results = core.bind(step.name, *operands, **dict(step.parameters))
    return [results] if isinstance(results, Array) else list(results)


def _masked(step: Instruction, flags: list[bool], seeds: list[Array], _: Any, *operands: Array) -> list[Any]:
    """Where a `where` has discarded the result, its cotangent is zero, and a slope of inf or NaN is too."""
    inputs = tuple(Value(x.shape, x.dtype) for x in operands)
    block = Block(inputs, [step._replace(operands=inputs)], step.results)
    found = pull_back(block, operands, flags, seeds)[1]
    return [x if x is None else core.where((seeds[0] == 0) & core.isnan(x), 0, x) for x in found]


def _cond(
    step: Instruction, flags: list[bool], seeds: list[Any], _: Any, predicate: Array, *operands: Array
) -> list[Any]:
    def branch(block: Block) -> Callable[[], list[Any]]:
        return lambda: pull_back(block, operands, flags[1:], seeds)[1]

    return [None, *core.cond(predicate, *map(branch, step.blocks))]


def _scan(step: Instruction, flags: list[bool]) -> Rule:
    """Only the state of each trip is kept. The way back computes the body again from there."""
    (body,), layout = step.blocks, Scan(**dict(step.parameters))
    wanted = dependence.settled(step, flags)[0]
    carried, _, shared = layout.split(wanted)

    def forward(operands: list[Array]) -> list[Array]:
        keeping = Block(body.inputs, body.instructions, body.outputs + body.inputs[: layout.carried])
        outputs = emit("scan", operands, layout.specs(keeping), keeping, **layout._asdict())
        return [*outputs, *operands[layout.carried :]]

    def backward(kept: list[Array], seeds: list[Any]) -> list[Any]:
        states, stacks, constants = layout.split(kept)

        def trip(state: Any, rows: Any, constants: list[Array]) -> tuple[Any, ...]:
            (later, totals), (inputs, of_rows) = state, rows
            found = pull_back(body, [*inputs, *constants], wanted, [*later, *of_rows])[1]
            earlier, of_stacks, terms = layout.split(found)
            return earlier, [a + b for a, b in zip(totals, chosen(terms, shared), strict=True)], of_stacks

        last = [
            like(x, value) if flag else None
            for x, value, flag in zip(seeds, body.inputs, carried, strict=False)
        ]
        state = last, [core.zeros_like(x) for x in chosen(constants, shared)]
        rows = [*states, *stacks], seeds[layout.carried :]
        first, totals, of_stacks = _run_scan(trip, state, rows, constants, layout)
        return [*first, *of_stacks, *spread(totals, shared)]

    return Rule(forward, backward)


def _run_scan(trip: Callable[..., Any], state: Any, stacks: Any, constants: list[Array], of: Scan) -> Any:
    """A scan in the other direction, whose body is traced only once."""
    rows = tree.map_leaves(lambda x: Value(x.shape[1:], x.dtype), stacks)
    closure = close(trip, (state, rows, constants))
    firsts, mapped = tree.flatten(state)[0], tree.flatten(stacks)[0]
    layout = Scan(len(firsts), len(mapped), of.trips, not of.reverse)
    operands = [*firsts, *mapped, *constants]
    return closure.result(
        emit("scan", operands, layout.specs(closure.block), closure.block, **layout._asdict())
    )
