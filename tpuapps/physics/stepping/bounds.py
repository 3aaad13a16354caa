"""The range that single steps of a linear rule keep, which the strategies that fuse steps must keep too."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tpuapps.physics.grid.checks import Range, as_limits, hull
from tpuapps.physics.stepping.evolution import Evolution
from tpuapps.physics.stepping.linear import Linear
from tpuapps.physics.stepping.rules import Rule

# A step at the limit of stability may leave the cell itself a weight that is negative by rounding.
_WEIGHT_SLACK = 1e-6
_ARITHMETIC: dict[str, Callable[..., float]] = {
    **{"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": np.divide},
    **{"negative": operator.neg, "astype": float},
}


def _source_range(rule: Rule, arrays: Sequence[Range]) -> Range:
    """The range of a linear rule's result, by interval arithmetic, from that of each array."""
    values: list[Range] = []
    for step in rule.program.instructions:
        at, operands = dict(step.parameters), [values[index] for index in step.operands]
        if step.name == "tap":
            ends = list(arrays[at["array"]])
        elif step.name == "number":
            ends = [float(rule.numbers[at["dtype"]][at["index"]])]
        else:
            ends = list(itertools.starmap(_ARITHMETIC[step.name], itertools.product(*operands)))
        values.append(hull(ends))
    return values[rule.program.results[0]]


def _reach(problem: Evolution, linear: Linear) -> Range:
    """Bounds on the field throughout the run, if no weight is negative."""
    field, *coefficients = problem.max_norm.ranges()[: 1 + len(problem.coefficients)]
    levels = [edge.value.real for pair in linear.edges for edge in pair if edge.mode == "constant"]
    if problem.walls is not None:
        levels = list(problem.walls.levels)
        coefficients[-1:] = [problem.walls.flux] if problem.walls.flux else coefficients[-1:]
    start, steps = np.array(hull([*field, *levels])), float(problem.steps + problem.past.done)
    gain = linear.weights.sum()
    with np.errstate(all="ignore"):
        arrays = [(0.0, 0.0), *coefficients]
        source = np.array(_source_range(problem.rule, arrays) if linear.has_source else (0.0, 0.0))
        if abs(gain - 1) < 1e-14:
            end = start + steps * source
        else:
            end = start * gain**steps + source * (1 - gain**steps) / (1 - gain)
    return float(np.minimum(start, end)[0]), float(np.maximum(start, end)[1])


def kept_range(problem: Evolution, linear: Linear) -> tuple[Any, Any]:
    """The least and the greatest value that stepping can give. They are infinite where nothing is known."""
    centre = linear.weights[tuple(size // 2 for size in linear.weights.shape)]
    # A ghost cell beyond a very lossy wall has the opposite sign, which takes from the cell's own weight.
    has_mild_walls = centre >= 0.5 or all(edge.loss <= 2 for pair in linear.edges for edge in pair)
    is_monotone = has_mild_walls and linear.weights.min() >= -_WEIGHT_SLACK
    return as_limits(_reach(problem, linear) if is_monotone else (-math.inf, math.inf), problem.dtype)


def require_no_faint_background(problem: Evolution, linear: Linear) -> None:
    """Later parts of a run are judged by its start, so that their own rounding is taken for no background."""
    start = problem.start or problem
    scale = np.fmax.reduce(np.abs([*_reach(start, linear), *start.max_norm.ranges()[0]]))
    start.max_norm.require_above_noise(0, problem.dtype, scale)
    for index in range(1, 1 + len(problem.coefficients)):
        start.max_norm.require_above_noise(index, problem.dtype)
