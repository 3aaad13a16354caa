"""Which values of a block a gradient passes through."""

from collections.abc import Sequence

import numpy as np

from tpuapps.runtime.tracing.graphs import ELEMENTWISE, Block, Instruction, Scan, Value
from tpuapps.runtime.transforms.closures import chosen, is_inexact, values_in

_FLAT = frozenset(("stop_gradient", "floor", "ceil", "rint", "argmax", "argmin"))
_MOVES = frozenset(("reshape", "transpose", "broadcast_to", "slice", "dynamic_slice", "flip", "concat"))
_LINEAR = frozenset(
    (
        *("add", "subtract", "negative", "conjugate", "real", "imag", "complex", "where", "astype"),
        *("maximum", "minimum"),
    )
)


def flags_of(operands: Sequence[object], varied: set[Value]) -> list[bool]:
    return [isinstance(x, Value) and x in varied for x in operands]


def varied_values(block: Block, inputs: Sequence[bool]) -> set[Value]:
    """The values that change smoothly with the marked inputs."""
    varied = set(chosen(block.inputs, inputs))
    for step in block.instructions:
        if any(flags := flags_of(step.operands, varied)):
            varied.update(chosen(step.results, varied_results(step, flags)))
    return varied


def _varied_outputs(block: Block, inputs: Sequence[bool]) -> list[bool]:
    return flags_of(block.outputs, varied_values(block, inputs))


def varied_results(step: Instruction, operands: Sequence[bool]) -> list[bool]:
    match step.name:
        case "call" | "vmap":
            return _varied_outputs(step.blocks[0], operands)
        case "cond":
            return list(map(any, zip(*(_varied_outputs(b, operands[1:]) for b in step.blocks), strict=True)))
        case "scan":
            return settled(step, operands)[1]
        case "sort":
            return list(operands)
    return [is_inexact(x) and step.name not in _FLAT for x in step.results]


def settled(scan: Instruction, operands: Sequence[bool]) -> tuple[list[bool], list[bool]]:
    """Which inputs and outputs of a scan's body are varied in some trip."""
    inputs, count = list(operands), Scan(**dict(scan.parameters)).carried
    while True:
        outputs = _varied_outputs(scan.blocks[0], inputs)
        carried = [a or b for a, b in zip(inputs[:count], outputs[:count], strict=True)]
        if carried == inputs[:count]:
            return inputs, carried + outputs[count:]
        inputs[:count] = carried


def useful_values(block: Block, outputs: Sequence[object]) -> set[Value]:
    """The values that these outputs take a cotangent or their bits from."""
    useful = values_in(outputs)
    for step in reversed(block.instructions):
        reached = (x for x in step.results if x in useful and x.dtype != bool)
        is_rounded = (
            step.name == "astype" and is_inexact(step.operands[0]) and not is_inexact(step.results[0])
        )
        if any(reached) and step.name not in _FLAT and not is_rounded:
            useful |= values_in(step.operands)
    return useful


def maskable_results(block: Block) -> set[Value]:
    """The results of nonlinear steps that a `where` may discard, element by element."""
    discarded: set[Value] = set()
    nonlinear: set[Value] = set()
    for step in reversed(block.instructions):
        if step.name == "where":
            discarded |= values_in(step.operands[1:])
        elif step.results and step.results[0] in discarded and step.name in ELEMENTWISE | _MOVES:
            discarded |= values_in(step.operands)
            factors = {"multiply": step.operands, "divide": step.operands[1:]}.get(step.name, ())
            is_scaling = any(isinstance(x, np.ndarray) and np.isfinite(x).all() and x.all() for x in factors)
            if step.name not in _LINEAR | _MOVES and not is_scaling:
                nonlinear.add(step.results[0])
    return nonlinear
