"""Derivative rules for whole functions, for the library's own use."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from tpuapps import core
from tpuapps.core import Array, checks, tree
from tpuapps.core.dispatch import ambient, current_trace
from tpuapps.core.errors import UnsupportedError
from tpuapps.runtime.programs import as_traced
from tpuapps.runtime.tracing.graphs import Instruction, Value
from tpuapps.runtime.transforms.closures import call, close, emit, emit_again, is_inexact, pruned, pull_back
from tpuapps.runtime.transforms.rules import Rule, like

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class CustomRule:
    """Two calls whose blocks are equal have one derivative, so the functions are not compared."""

    arguments: Hashable
    results: Hashable
    backward: Function | None = dataclasses.field(compare=False)
    forward: Function | None = dataclasses.field(compare=False)
    host: tuple[Function, Function] | None = dataclasses.field(compare=False)

    def per_leaf(self, cotangents: Any) -> list[Any]:
        """What a backward function gave, with a None for each leaf of a tree that it left out."""
        leaves = tree.broadcast_prefix(tuple(cotangents), self.arguments, "A derivative rule's result")
        return leaves if self.host is None else [*leaves, None, None]  # for the status

    def flat(self, step: Instruction, wanted: list[bool]) -> Rule:
        structures: list[Hashable] = []

        def forward(operands: list[Array]) -> list[Array]:
            args = tree.unflatten(self.arguments, operands)
            if self.forward is None:
                result = tree.unflatten(self.results, emit_again(step, operands))
                residuals = args, result
            else:
                result, residuals = self.forward(*args)
            kept, structure = tree.flatten(residuals)
            structures.append(structure)
            return [*tree.flatten(result)[0], *kept]

        def backward(kept: list[Array], seeds: list[Any]) -> list[Any]:
            assert self.backward is not None
            residuals = tree.unflatten(structures[0], kept)
            cotangent = tree.unflatten(self.results, map(like, seeds, step.results))
            return self.per_leaf(self.backward(residuals, cotangent, tree.unflatten(self.arguments, wanted)))

        return Rule(forward, backward)


def custom_vjp(
    function: Function,
    backward: Function | None,
    forward: Function | None = None,
    host: tuple[Function, Function] | None = None,
) -> Function:
    """`function` of nested arrays, with a derivative of its own. None of these may close over traced arrays.

    `backward(residuals, cotangent, wanted)` gives a tuple with each argument's cotangent, or None for zero.
    `wanted` has the arguments' nesting, and tells which matter. `forward(*args)` gives the result and the
    residuals, which are `(args, result)` without it. `host` is such a pair for NumPy arrays, which runs
    between programs on a CPU where it can. With that, `backward` may be None, for the plain derivative.
    """

    @functools.wraps(function)
    def with_rule(*args: Any) -> Any:
        if not core.is_differentiating():
            return function(*args)
        trace: Any = current_trace()
        if host is not None and trace.is_checked and trace.status is None:
            raise checks.FirstCheck
        args = as_traced(args)
        (leaves, structure), closure = (
            tree.flatten(args),
            close(function, args, differentiated=backward is None),
        )
        block = pruned(closure.block, closure.block.outputs[: closure.count])
        block = dataclasses.replace(block, inputs=block.inputs[: len(leaves)])
        if block.free_values():
            raise TypeError(
                "A function with a derivative rule reads a traced array from outside. Pass it in."
            )
        if closure.has_checks:
            checked = pruned(closure.block, closure.block.outputs[closure.count :])
            trace.status = tuple(call(checked, core.stop_gradient([*leaves, *closure.captured])))
        if host is not None:  # it must not run on values that have failed a check
            status = core.stop_gradient(as_traced(trace.status or checks.PASSED))
            inputs = (*block.inputs, *(Value(x.shape, x.dtype) for x in status))
            leaves, block = [*leaves, *status], dataclasses.replace(block, inputs=inputs)
        rule = CustomRule(structure, closure.structure, backward, forward, host)
        return tree.unflatten(closure.structure, emit("custom", leaves, block.outputs, block, rule=rule))

    return with_rule


def custom_jvp(function: Function, tangents: Function) -> Function:
    """`function`, whose derivative is the transpose of the linear map `tangents(args, result, *of_args)`.

    That gives the result's nesting. What it gives for integers is ignored.
    """

    def backward(residuals: Any, cotangent: Any, _: Any) -> Any:
        args, result = residuals
        linear = close(functools.partial(tangents, args, result), args, differentiated=True)
        leaves, structure = tree.flatten(args)
        seeds = [x if is_inexact(x) else None for x in tree.flatten(cotangent)[0]]
        wanted = [*map(is_inexact, leaves), *[False] * len(linear.captured)]
        inputs = [*map(core.zeros_like, leaves), *linear.captured]
        return tree.unflatten(structure, pull_back(linear.block, inputs, wanted, seeds)[1])

    return custom_vjp(function, backward)


def without_derivative(x: Array, message: str) -> Array:
    """`x`. A gradient that reaches it raises."""

    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError(message)

    return custom_vjp(core.asarray, refuse)(x)


def closure_convert(function: Function, *examples: Any) -> tuple[Function, list[Array]]:
    """`closed` and `captured`: `closed(captured, *args)` is `function(*args)`, and reads nothing else.

    The arguments must look like the examples. Checks inside `function` are made on the examples alone.
    """
    if not core.is_differentiating():
        return lambda _, *args: function(*args), []
    examples = as_traced(examples)
    closure = close(function, examples)
    if closure.has_checks:
        closure.result(call(closure.block, [*tree.flatten(examples)[0], *closure.captured]))
    block, structure = pruned(closure.block, closure.block.outputs[: closure.count]), closure.structure

    def closed(captured: list[Array], *args: Any) -> Any:
        return tree.unflatten(structure, call(block, [*tree.flatten(args)[0], *captured]))

    return closed, closure.captured


def checkpoint(function: Function) -> Function:
    """`function`, whose gradient keeps only its arguments and computes the rest again on the way back.

    >>> import tpuapps as ta, tpuapps.numpy as tnp
    >>> float(ta.grad(ta.checkpoint(lambda x: tnp.sin(tnp.sin(x))))(0.0))
    1.0
    """

    @functools.wraps(function)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if not core.is_differentiating():
            return function(*args, **kwargs)
        closure = close(lambda: function(*args, **kwargs), ())

        def backward(residuals: Any, seeds: list[Array], wanted: Any) -> tuple[Any]:
            (inputs,), count = residuals[0], len(closure.captured)
            # Tied to the cotangents, the second computation cannot be merged with the first.
            tied = core.barrier(*inputs, *seeds)
            cotangents = [x if is_inexact(x) else None for x in tied[count:]]
            return (pull_back(closure.block, tied[:count], wanted[0], cotangents)[1],)

        return closure.result(custom_vjp(functools.partial(call, closure.block), backward)(closure.captured))

    return recomputed


ambient.custom_vjp = custom_vjp
