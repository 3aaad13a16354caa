"""Giving a block to the framework that differentiates or vectorises it, with a rule wherever it needs one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tpuapps import backends, core
from tpuapps.backends import Backend
from tpuapps.core import Array
from tpuapps.core.dispatch import NotPointwiseError, current_trace, device_for, wrap
from tpuapps.core.errors import UnsupportedError
from tpuapps.runtime.tracing import replay
from tpuapps.runtime.tracing.graphs import ELEMENTWISE, Block, Instruction, Value
from tpuapps.runtime.transforms import dependence, rules
from tpuapps.runtime.transforms.closures import chosen, close, is_inexact, spread

_REFUSALS = {
    "while": "A gradient cannot pass through a loop whose number of trips is known only when it runs, as in "
    "ta.while_loop. Use ta.scan with a fixed length, or ta.stop_gradient on the loop's result.",
    "bitcast": "A gradient cannot pass through the bits of a float, which this function computes with. "
    "Use ta.stop_gradient on its argument to treat that as a constant.",
}


def _backend() -> Backend:
    return backends.load(device_for().backend)


def _raws(arrays: Sequence[Any]) -> list[Any]:
    return [None if x is None else core.to_device(x).raw for x in arrays]


def _arrays(raws: Sequence[Any]) -> list[Any]:
    return [None if raw is None else wrap(raw, device_for()) for raw in raws]


def evaluate(
    block: Block,
    inputs: Sequence[Any],
    flags: Sequence[bool],
    order: int,
    seeded: Sequence[int] | None = None,
) -> list[Array]:
    """A block's outputs inside `order` differentiations, to which the inputs with `flags` matter.

    If only some outputs will get a cotangent, `seeded` has their positions.
    """
    if not order or not any(flags):
        return replay.run(block, inputs)
    varied, maskable = dependence.varied_values(block, flags), dependence.maskable_results(block)
    useful = dependence.useful_values(
        block, block.outputs if seeded is None else [block.outputs[n] for n in seeded]
    )
    arrays: dict[Value, Any] = dict(zip(block.inputs, inputs, strict=True))

    def read(operands: Sequence[Any]) -> list[Any]:
        return [arrays[x] if isinstance(x, Value) else x for x in operands]

    def read_to_differentiate(operands: Sequence[Any]) -> list[Any]:
        """TensorFlow would take a constant's cotangent as far back as the `stop_gradient` that made it."""
        is_constant = (isinstance(x, Value) and is_inexact(x) and x not in varied for x in operands)
        pairs = zip(read(operands), is_constant, strict=True)
        return [core.bind("stop_gradient", x) if flag else x for x, flag in pairs]

    for step in block.instructions:
        operands, marked = read(step.operands), dependence.flags_of(step.operands, varied)
        reached = [x for x in step.results if x in useful and (x in varied or step.name == "bitcast")]
        if not any(marked):
            results = replay.apply(step, operands)
        elif reached:
            operands = read_to_differentiate(step.operands)
            results = _differentiable(step, operands, marked, order, step.results[0] in maskable)
        else:
            stopped = [core.bind("stop_gradient", x) for x in chosen(operands, marked)]
            results = replay.apply(step, spread(stopped, marked, operands))
        arrays.update(zip(step.results, results, strict=True))
    return [core.to_device(x) for x in read_to_differentiate(block.outputs)]


def _differentiable(
    step: Instruction, operands: list[Any], flags: list[bool], order: int, is_maskable: bool = False
) -> list[Array]:
    if step.name in _REFUSALS:
        raise UnsupportedError(_REFUSALS[step.name])
    if step.name in _NESTED and not rules.has_own(step):
        return _NESTED[step.name](step, operands, flags, order)
    underived = _backend().underived
    rule = rules.rule_for(step, operands, flags, underived, is_maskable)
    if step.name in ELEMENTWISE and (rule is not None or "broadcast_to" in underived):
        shape = step.results[0].shape
        operands = [
            _broadcast(x, shape, order) if flag else x for x, flag in zip(operands, flags, strict=True)
        ]
    if rule is None:
        return replay.apply(step, operands)
    seeded = dependence.varied_results(step, flags)
    return _with_rule(rule, step, [*map(core.to_device, operands)], flags, seeded, order)


def _broadcast(x: Array, shape: tuple[int, ...], order: int) -> Array:
    """A broadcast as a step of its own, so that its cotangent is summed apart."""
    if x.shape == shape:
        return x
    step = Instruction("broadcast_to", (x,), (("shape", shape),), (Value(shape, x.dtype),))
    return _differentiable(step, [x], [True], order)[0]


def _with_rule(
    rule: rules.Rule,
    step: Instruction,
    operands: list[Array],
    flags: list[bool],
    seeded: list[bool],
    order: int,
) -> list[Array]:
    count = len(step.results)

    def forward(*raws: Any) -> tuple[list[Any], list[Any]]:
        outputs = _raws(_in_outer_orders(rule.forward, [_arrays(raws)], flags, order - 1))
        return outputs[:count], outputs[count:]

    def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        seeds = [
            core.zeros(x.shape, x.dtype) if given is None else given
            for given, x in chosen(list(zip(_arrays(cotangents), step.results, strict=True)), seeded)
        ]

        def pull_back(kept: list[Array], seeds: list[Array]) -> list[Array]:
            found = zip(rule.backward(kept, spread(seeds, seeded)), operands, strict=True)
            return [rules.like(given, x) for given, x in chosen(list(found), flags)]

        kept = _arrays(residuals)
        marked = [*map(is_inexact, kept + seeds)]
        return _raws(spread(_in_outer_orders(pull_back, [kept, seeds], marked, order - 1), flags))

    results = _arrays(_backend().with_rule(forward, backward, _raws(operands)))
    # The framework takes every result of a rule to vary, and would differentiate what follows from any.
    pairs = zip(results, seeded, strict=True)
    return [x if flag or not is_inexact(x) else core.bind("stop_gradient", x) for x, flag in pairs]


def _in_outer_orders(
    function: Callable[..., list[Array]], args: list[list[Array]], flags: Sequence[bool], order: int
) -> list[Array]:
    """A part of a rule is itself differentiated by the transforms further out."""
    if not order:
        return function(*args)
    closure = close(function, args, differentiated=True)
    if closure.captured:
        raise TypeError("A derivative rule reads a traced array from outside. Pass it as an argument.")
    return evaluate(closure.block, [x for arrays in args for x in arrays], flags, order)


def _call(step: Instruction, operands: list[Any], flags: Sequence[bool], order: int) -> list[Array]:
    return evaluate(step.blocks[0], operands, flags, order)


def _vjp(step: Instruction, operands: list[Any], flags: Sequence[bool], order: int) -> list[Array]:
    (block,), parameters = step.blocks, dict(step.parameters)
    wanted, seeded, count = parameters["wanted"], parameters["seeded"], len(block.inputs)
    marked = [a or b for a, b in zip(wanted, flags[:count], strict=True)]

    def function(*raws: Any) -> list[Any]:
        inputs = spread(_arrays(raws), wanted, operands)
        outputs = _raws(evaluate(block, inputs, marked, order + 1, None if order else seeded))
        return [*(outputs[n] for n in seeded), *outputs]

    outputs, cotangents = _backend().vjp(
        function, _raws(chosen(operands[:count], wanted)), _raws(operands[count:])
    )
    return _arrays([*outputs[len(seeded) :], *cotangents])


def _vmap(step: Instruction, operands: list[Any], flags: Sequence[bool], order: int) -> list[Array]:
    count = dict(step.parameters)["mapped"]

    def function(*rows: Any) -> list[Any]:
        return _raws(evaluate(step.blocks[0], _arrays(rows) + operands[count:], flags, order))

    return _arrays(_backend().vmap(function, _raws(operands[:count])))


def _outermost(run: Callable[..., list[Array]], step: Instruction, operands: list[Array]) -> list[Array]:
    if getattr(current_trace(), "recorder", None):
        raise NotPointwiseError("a transform")
    return run(step, operands, [False] * len(operands), 0)


_NESTED = {"call": _call, "custom": _call, "vjp": _vjp, "vmap": _vmap}
replay.TRANSFORMS.update({name: functools.partial(_outermost, run) for name, run in _NESTED.items()})
