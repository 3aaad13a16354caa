"""The boundary conditions that users name, and the `boundary` argument that assigns them to sides."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import tree
from tpuapps.core.tapes import adopted, framework_of
from tpuapps.physics.grid.checks import is_traced


def _stacked(values: Any) -> Any:
    return (
        core.stack(list(map(_stacked, values))) if isinstance(values, tuple | list) else core.asarray(values)
    )


def _checked_values(values: Any, description: str) -> Any:
    """``values`` as a float, or as a private float64 array. Traced ones stay as they are."""
    if framework_of([values]):
        return values
    if any(map(is_traced, tree.flatten(values)[0])):
        return _stacked(values)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{description} must be a number or an array of numbers, not {values!r}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{description} must be finite, but it is {values!r}.")
    return float(array) if array.ndim == 0 else array.astype(np.float64)


@dataclass(frozen=True)
class Dirichlet:
    """The field equals ``value`` one ``dx`` outside the array.

    For ``heat`` and ``poisson``, ``value`` may be an array with one entry per cell along the side.

    >>> Dirichlet(300)
    Dirichlet(value=300.0)
    """

    value: Any = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", _checked_values(self.value, "Dirichlet's value"))


@dataclass(frozen=True)
class Neumann:
    """``flux`` flows in through a wall half a ``dx`` outside the array: ``D du/dn = flux``.

    ``n`` is the outward normal and ``D`` the diffusivity, which is 1 in solvers that have none. For ``heat``
    and ``poisson``, ``flux`` may be an array with one entry per cell along the side.

    >>> Neumann(2.5)
    Neumann(flux=2.5)
    """

    flux: Any = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "flux", _checked_values(self.flux, "Neumann's flux"))


@dataclass(frozen=True)
class Robin:
    """Newton's cooling through a wall half a ``dx`` outside the array: ``D du/dn = h (ambient - u)``.

    ``n`` and ``D`` are as for :class:`Neumann`. For ``heat`` and ``poisson``, ``ambient`` may be an array.

    >>> Robin(h=10, ambient=293)
    Robin(h=10.0, ambient=293.0)
    """

    h: Any
    ambient: Any = 0.0

    def __post_init__(self) -> None:
        transfer = _checked_values(self.h, "Robin's h")
        if getattr(transfer, "shape", ()) or (isinstance(transfer, float) and transfer < 0):
            raise ValueError(f"Robin's h must be one number, zero or positive, but it is {self.h!r}.")
        object.__setattr__(self, "h", transfer)
        object.__setattr__(self, "ambient", _checked_values(self.ambient, "Robin's ambient"))


Condition = str | Dirichlet | Neumann | Robin
Sides = tuple[tuple[Condition, Condition], ...]
NAMED_CONDITIONS: dict[str, Condition] = {
    "periodic": "periodic",
    "dirichlet": Dirichlet(),
    "neumann": Neumann(),
}


def parse_boundary(boundary: Any, ndim: int, operation: str, extra_names: tuple[str, ...] = ()) -> Sides:
    """A solver's ``boundary`` argument as a (low, high) pair of conditions per axis."""
    if not isinstance(boundary, Mapping):
        if isinstance(boundary, (tuple, list)) and ndim > 1:
            raise TypeError(
                f"{operation}: boundary={boundary!r} could mean axes or sides. "
                'Give a dict by axis, such as {0: "periodic", 1: ("dirichlet", "neumann")}.'
            )
        boundary = dict.fromkeys(range(ndim), boundary)
    by_axis = {}
    for axis, conditions in boundary.items():
        if (
            not isinstance(axis, numbers.Integral)
            or not -ndim <= int(axis) < ndim
            or int(axis) % ndim in by_axis
        ):
            raise ValueError(f"{operation}: boundary names axis {axis!r}; name each of 0 to {ndim - 1} once.")
        by_axis[int(axis) % ndim] = _parse_pair(conditions, int(axis), operation, extra_names)
    missing = [axis for axis in range(ndim) if axis not in by_axis]
    if missing:
        raise ValueError(
            f"{operation}: boundary has no entry for axis {missing[0]}. Give one for every axis."
        )
    return tuple(by_axis[axis] for axis in range(ndim))


def _parse_pair(conditions: Any, axis: int, operation: str, extra_names: tuple[str, ...]) -> tuple[Any, Any]:
    pair = list(conditions) if isinstance(conditions, (tuple, list)) else [conditions, conditions]
    if len(pair) != 2:
        raise ValueError(f"{operation}: axis {axis} has two sides, but boundary gives it {len(pair)}.")
    for side, condition in enumerate(pair):
        if isinstance(condition, (Dirichlet, Neumann, Robin)):
            if framework_of(vars(condition).values()):  # the caller's JAX or TensorFlow is tracing its data
                pair[side] = type(condition)(**adopted(vars(condition)))
            continue
        if not isinstance(condition, str) or condition not in (*NAMED_CONDITIONS, *extra_names):
            names = ", ".join(repr(name) for name in (*NAMED_CONDITIONS, *extra_names))
            raise ValueError(
                f"{operation}: unknown boundary {condition!r}. "
                f"Use {names}, Dirichlet(value), Neumann(flux) or Robin(h, ambient)."
            )
        pair[side] = NAMED_CONDITIONS.get(condition, condition)
    if (pair[0] == "periodic") != (pair[1] == "periodic"):
        raise ValueError(f"{operation}: axis {axis} is periodic on one side only. Make both sides periodic.")
    return pair[0], pair[1]
