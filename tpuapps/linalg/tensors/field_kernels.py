"""Closed forms for 2 × 2 and 3 × 3 tensors, elementwise over a field.

A tensor is a nested list of fields, one for each component, so every step is a plain vector operation.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from tpuapps import core
from tpuapps.core import Array
from tpuapps.ops.factor.derivatives import quotient
from tpuapps.ops.factor.stacks import nonzero_or_one
from tpuapps.runtime.transforms.custom import custom_jvp

Vector = Sequence[Array]
Tensor = Sequence[Vector]


def _total(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def _dot(left: Vector, right: Vector) -> Array:
    return _total(x * y for x, y in zip(left, right, strict=True))


def _cross(left: Vector, right: Vector) -> list[Array]:
    return [left[i - 2] * right[i - 1] - left[i - 1] * right[i - 2] for i in range(3)]


def _choose(condition: Array, chosen: Vector, otherwise: Vector) -> list[Array]:
    return [core.where(condition, x, y) for x, y in zip(chosen, otherwise, strict=True)]


def _determinant(tensor: Tensor) -> Array:
    if len(tensor) == 2:
        return tensor[0][0] * tensor[1][1] - tensor[0][1] * tensor[1][0]
    return _dot(tensor[0], _cross(tensor[1], tensor[2]))


def primary_invariants(tensor: Tensor) -> list[Array]:
    """The traces of the tensor's powers."""
    axes = range(len(tensor))
    columns = list(zip(*tensor, strict=True))
    square = [[_dot(row, column) for column in columns] for row in tensor]
    traces = [_total(tensor[i][i] for i in axes), _total(square[i][i] for i in axes)]
    if len(tensor) == 3:
        traces.append(_total(_dot(square[i], columns[i]) for i in axes))
    return traces


def principal_invariants(tensor: Tensor) -> list[Array]:
    """The coefficients of the characteristic polynomial, from minors: differences of traces would cancel."""
    trace = _total(tensor[i][i] for i in range(len(tensor)))
    if len(tensor) == 2:
        return [trace, _determinant(tensor)]
    minors = (tensor[i][i] * tensor[i - 1][i - 1] - tensor[i][i - 1] * tensor[i - 1][i] for i in range(3))
    return [trace, _total(minors), _determinant(tensor)]


def _scaled(tensor: Tensor) -> tuple[Array, list[list[Array]]]:
    """A symmetric tensor's largest magnitude, and the tensor over it: its squares stay in range."""
    axes = range(len(tensor))
    largest = functools.reduce(core.maximum, (core.abs(tensor[i][j]) for i in axes for j in range(i + 1)))
    divisor = nonzero_or_one(largest)
    return largest, [[tensor[max(i, j)][min(i, j)] / divisor for j in axes] for i in axes]


def _plane_directions(half_gap: Array, shear: Array) -> tuple[list[Array], list[Array]]:
    """Unit eigenvectors of `[[half_gap, shear], [shear, -half_gap]]`: of the lower value, then the higher."""
    _, ((half_gap, shear), _) = _scaled([[half_gap, shear], [shear, half_gap]])
    radius = core.sqrt(half_gap * half_gap + shear * shear)
    major = core.where(radius == 0, 1, radius + core.abs(half_gap))
    inverse_length = 1 / core.sqrt(major * major + shear * shear)
    x, y = (part * inverse_length for part in _choose(half_gap > 0, [major, shear], [shear, major]))
    return [y, -x], [x, y]


def _principal_in_plane(tensor: Tensor, directions: bool) -> tuple[list[Array], list[list[Array]]]:
    """Mohr's circle."""
    mean = 0.5 * tensor[0][0] + 0.5 * tensor[1][1]
    half_gap = 0.5 * tensor[0][0] - 0.5 * tensor[1][1]
    radius = core.hypot(half_gap, tensor[1][0])
    vectors = list(_plane_directions(half_gap, tensor[1][0])) if directions else []
    return [mean - radius, mean + radius], vectors


def _isolated_root(determinant: Array) -> Array:
    """The root of `x³ - 3x = determinant` that lies at least √3 from the other two, by Newton's method."""
    target = core.abs(determinant)
    # This parabola is within 5e-4 of the root, and each step squares the error.
    root = 1.7320508 + target * (0.1607 - 0.01337 * target)
    for _ in range(3):
        root = (2 * root * root * root + target) / (3 * root * root - 3)
    return core.where(determinant < 0, -root, root)


def _principal_in_space(tensor: Tensor, directions: bool) -> tuple[list[Array], list[list[Array]]]:
    """Find the most isolated eigenvalue, then solve the plane that is left.

    The usual trigonometric formula loses half the digits of two close eigenvalues. Here their gap is the norm
    of what remains of the tensor, a sum of squares, so it keeps them all.
    """
    axes = range(3)
    diagonal = [tensor[i][i] * (1 / 3) for i in axes]
    deviator = [list(row) for row in tensor]
    for i in axes:
        deviator[i][i] = (diagonal[i] - diagonal[i - 1]) + (diagonal[i] - diagonal[i - 2])
    largest, deviator = _scaled(deviator)
    spread = core.sqrt(_total(_dot(row, row) for row in deviator) * (1 / 6))
    inverse_spread = 1 / nonzero_or_one(spread)
    # `unit` has trace 0 and squared norm 6, so its eigenvalues solve x³ - 3x = det.
    unit = [[x * inverse_spread for x in row] for row in deviator]
    root = _isolated_root(_determinant(unit))

    # The adjugate of `unit - root` is a multiple of the projector on the root's direction.
    shifted = [[unit[i][j] - root if i == j else unit[i][j] for j in axes] for i in axes]
    adjugate = [_cross(shifted[i - 2], shifted[i - 1]) for i in axes]
    weight = 0.5 * root / (root * root - 1)
    remainder = [
        [(unit[i][j] + 0.5 * root if i == j else unit[i][j]) - weight * adjugate[i][j] for j in axes]
        for i in axes
    ]
    half_gap = core.sqrt(0.5 * _total(_dot(row, row) for row in remainder))
    lower, higher = -0.5 * root - half_gap, -0.5 * root + half_gap
    ordered = _choose(root < 0, [root, lower, higher], [lower, higher, root])
    mean = _total(diagonal)
    values = [mean + (value * spread) * largest for value in ordered]
    if not directions:
        return values, []

    isolated = _choose(adjugate[1][1] > adjugate[2][2], adjugate[1], adjugate[2])
    isolated = _choose(adjugate[0][0] > core.maximum(adjugate[1][1], adjugate[2][2]), adjugate[0], isolated)
    inverse_length = 1 / core.sqrt(_dot(isolated, isolated))
    isolated = [x * inverse_length for x in isolated]
    first, second = _complete_basis(isolated)
    image = [_dot(row, first) for row in unit]
    in_plane = _plane_directions(_dot(first, image) + 0.5 * root, _dot(second, image))
    low, high = ([x * u + y * v for u, v in zip(first, second, strict=True)] for x, y in in_plane)
    choices = zip([isolated, low, high], [low, high, isolated], strict=True)
    return values, [_choose(root < 0, negative, positive) for negative, positive in choices]


def _complete_basis(normal: Vector) -> tuple[list[Array], list[Array]]:
    """Two unit vectors that follow a unit vector in a right-handed frame."""
    x, y, z = normal
    sign = core.where(z < 0, -1, core.ones_like(z))
    factor = -1 / (sign + z)
    mixed = x * y * factor
    return [1 + sign * x * x * factor, sign * mixed, -sign * x], [mixed, sign + y * y * factor, -y]


def principal(tensor: Tensor, directions: bool) -> tuple[list[Array], list[list[Array]]]:
    """The symmetric part's ascending eigenvalues and, if asked, a right-handed frame of eigenvectors."""
    axes = range(len(tensor))
    symmetric = [
        [tensor[i][j] if i == j else 0.5 * tensor[i][j] + 0.5 * tensor[j][i] for j in axes] for i in axes
    ]
    solver = _principal_in_plane if len(tensor) == 2 else _principal_in_space
    if not core.is_differentiating():
        return solver(symmetric, directions)
    values, vectors = custom_jvp(functools.partial(solver, directions=True), _tangents)(symmetric)
    return values, vectors if directions else []


def _tangents(_: Any, result: tuple[Vector, Tensor], change: Tensor) -> tuple[list[Array], list[list[Array]]]:
    """First-order perturbation. The closed form's own derivative takes XLA a minute to compile."""
    values, axes = core.barrier(*result[0]), range(len(change))
    vectors = [core.barrier(*vector) for vector in result[1]]
    inner = [[_dot(u, [_dot(row, v) for row in change]) for v in vectors] for u in vectors]
    turns = [{j: quotient(inner[j][i], values[i] - values[j]) for j in axes if j != i} for i in axes]
    moved = [[_total(x * vectors[j][k] for j, x in turn.items()) for k in axes] for turn in turns]
    return [inner[i][i] for i in axes], moved
