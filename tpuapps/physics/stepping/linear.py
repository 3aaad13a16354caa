"""Recognising a linear rule, and what its weights say about a step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpuapps.core.recording import Instruction
from tpuapps.physics.grid.edges import Edges
from tpuapps.physics.grid.eigenbasis import Axis, axis_of
from tpuapps.physics.stepping.rules import (
    Offset,
    Rule,
)


class Affine(NamedTuple):
    """``sum(weights[offset] * u[offset])`` plus a rest without ``u``: a number, or None for an array."""

    weights: dict[Offset, float]
    rest: float | None

    def times(self, factor: float) -> Affine:
        weights = {offset: weight * factor for offset, weight in self.weights.items()}
        return Affine(weights, None if self.rest is None else self.rest * factor)

    def plus(self, other: Affine) -> Affine:
        weights = dict(self.weights)
        for offset, weight in other.weights.items():
            weights[offset] = weights.get(offset, 0.0) + weight
        return Affine(weights, None if self.rest is None or other.rest is None else self.rest + other.rest)

    @property
    def number(self) -> float | None:
        return None if self.weights else self.rest


def affine_form(rule: Rule) -> Affine | None:
    """The weights of a rule on one real field that is linear with constant coefficients, else ``None``."""
    if len(rule.program.results) != 1 or any(dtype.startswith("complex") for dtype in rule.numbers):
        return None
    forms: list[Affine] = []
    for step in rule.program.instructions:
        form = _affine_step(step, [forms[operand] for operand in step.operands], rule)
        if form is None:
            return None
        forms.append(form)
    return forms[rule.program.results[0]]


def _affine_step(step: Instruction, operands: list[Affine], rule: Rule) -> Affine | None:
    parameters = dict(step.parameters)
    if step.name == "number":
        return Affine({}, float(rule.numbers[parameters["dtype"]][parameters["index"]]))
    if step.name == "tap":
        return Affine({parameters["offset"]: 1.0}, 0.0) if parameters["array"] == 0 else Affine({}, None)
    first, last = operands[0], operands[-1]
    if step.name == "astype" and parameters["dtype"] in (np.float32, np.float64):
        return first
    if step.name == "negative":
        return first.times(-1)
    if step.name in ("add", "subtract"):
        return first.plus(last if step.name == "add" else last.times(-1))
    if step.name == "divide" and last.number:
        return first.times(1 / last.number)
    if step.name == "multiply":
        for form, factor in ((first, last.number), (last, first.number)):
            if factor is not None:
                return form.times(factor)
        if not first.weights and not last.weights:
            return Affine({}, None)
    return None


@dataclass(frozen=True, eq=False)
class Linear:
    """A step ``u ← correlate(u, weights) + b``. The weights are centred; it is forced if b is not zero."""

    weights: np.ndarray
    edges: Edges
    has_source: bool

    @classmethod
    def of(cls, form: Affine, radius: tuple[int, ...], edges: Edges) -> Linear:
        weights = np.zeros([2 * width + 1 for width in radius])
        for offset, weight in form.weights.items():
            weights[tuple(np.add(offset, radius))] = weight
        return cls(weights, edges, form.rest != 0)

    @property
    def has_forcing(self) -> bool:
        return self.has_source or any(edge.value != 0 for pair in self.edges for edge in pair)

    @functools.cached_property
    def symmetric(self) -> list[bool]:
        """For each axis, whether flipping it leaves the weights as they are."""
        slack = 1e-16 * np.abs(self.weights).sum()
        flips = (np.flip(self.weights, axis) for axis in range(self.weights.ndim))
        return [bool(np.abs(self.weights - flipped).max() <= slack) for flipped in flips]

    @functools.cached_property
    def peak_gain(self) -> float:
        """The most that one step multiplies any wave by."""
        bound = float(np.abs(self.weights).sum())
        if bound <= 1 or (self.weights >= 0).all():
            return bound
        samples = [8 * (size - 1) * (4 - self.weights.ndim) or 1 for size in self.weights.shape]
        return float(np.abs(np.fft.rfftn(self.weights, samples, range(self.weights.ndim))).max())

    def amplifies(self, steps: int) -> bool:
        """Whether so many steps would magnify the rounding errors of a fused form."""
        return self.peak_gain > 4 ** (1 / max(steps, 1))

    def axes(self, shape: Sequence[int]) -> list[Axis] | None:
        """The axes in whose modes the step is diagonal; ``None`` where the boundary couples them."""
        axes = []
        for size, pair, taps, symmetric in zip(
            shape, self.edges, self.weights.shape, self.symmetric, strict=True
        ):
            axis = axis_of(size, pair, taps // 2)
            if axis is None or not (symmetric or axis.low.mode == "wrap"):
                return None
            axes.append(axis)
        return axes
