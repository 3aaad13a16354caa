"""What lies beyond the edges of a grid: the conditions users name, and the ghost cells that they imply."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def _checked_values(values: Any, description: str) -> Any:
    """``values`` as a float, or as a private float64 array."""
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

    h: float
    ambient: Any = 0.0

    def __post_init__(self) -> None:
        transfer = _checked_values(self.h, "Robin's h")
        if not isinstance(transfer, float) or transfer < 0:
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


@dataclass(frozen=True)
class Edge:
    """How the ghost cells beyond one side follow from the cells inside.

    ``mode`` is one of ndimage's, or ``"odd"``: the first ghost is ``value``, and the rest are the inner cells
    reflected through it. With ``"reflect"``, a cell and its image differ so that the outward slope per cell
    is ``value - loss * u`` at the wall, which covers Neumann and Robin conditions.
    """

    mode: str
    value: complex = 0.0
    loss: float = 0.0

    def ghosts(self, size: int, width: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """``(index, scale, offset)`` with ``ghost = scale * u[index] + offset``, in array order."""
        distance = np.arange(1, width + 1)
        scale = np.ones(width)
        offset = np.zeros(width, np.result_type(self.value, float))
        if self.mode == "wrap":
            index = -distance % size
        elif self.mode == "mirror":
            index = _fold(distance, max(2 * size - 2, 1), 0)
        elif self.mode == "reflect":
            index = _fold(distance - 1, 2 * size, 1)
            gap = 2 * distance - 1
            scale = (2 - self.loss * gap) / (2 + self.loss * gap)
            offset = offset + 2 * gap * self.value / (2 + self.loss * gap)
        elif self.mode == "odd":
            index = np.clip(distance - 2, 0, size - 1)
            scale = np.where(distance == 1, 0.0, -1.0)
            offset = offset + (1 - scale) * self.value
        else:
            index = np.zeros(width, int)
            if self.mode == "constant":
                scale = np.zeros(width)
                offset = offset + self.value
        if side == 0:
            return index[::-1], scale[::-1], offset[::-1]
        return size - 1 - index, scale, offset


def _fold(positions: np.ndarray, period: int, shift: int) -> np.ndarray:
    """Positions bounced between both ends of an axis, for ghosts further out than the axis is long."""
    positions = positions % period
    return np.minimum(positions, period - shift - positions)


Edges = tuple[tuple[Edge, Edge], ...]
MODES = {
    **{mode: mode for mode in ("reflect", "constant", "nearest", "mirror", "wrap")},
    **{"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"},
}


def parse_mode(mode: str | Sequence[str], cval: complex, ndim: int, operation: str) -> Edges:
    """ndimage's ``mode``, for all axes or one per axis, as edges."""
    modes = list(mode) if isinstance(mode, (tuple, list)) else [mode] * ndim
    if len(modes) != ndim:
        raise ValueError(
            f"{operation}: {len(modes)} modes were given for {ndim} axes. Give one, or one per axis."
        )
    if not isinstance(cval, (numbers.Number, np.bool_)):
        raise TypeError(f"{operation}: cval must be a number, not {cval!r}.")
    value = complex(cval) if np.iscomplexobj(cval) else float(np.real(cval))
    edges = []
    for name in modes:
        if not isinstance(name, str) or name not in MODES:
            raise ValueError(
                f"{operation}: unknown mode {name!r}. Use reflect, constant, nearest, mirror or wrap."
            )
        edge = Edge(MODES[name], value if MODES[name] == "constant" else 0.0)
        edges.append((edge, edge))
    return tuple(edges)


def boundary_data(condition: Condition) -> Any:
    """The value, flux or ambient level of a condition: the part that does not depend on the field."""
    if isinstance(condition, Dirichlet):
        return condition.value
    if isinstance(condition, Neumann):
        return condition.flux
    return condition.ambient if isinstance(condition, Robin) else 0.0


def edges_of(sides: Sides, spacing: Sequence[float], operation: str) -> Edges:
    """The edges that impose ``sides``, to second order or better, on a stencil of any width."""

    def edge_of(condition: Condition, dx: float) -> Edge:
        data = boundary_data(condition)
        if np.ndim(data):
            raise TypeError(f"{operation}: {type(condition).__name__} takes a number here, not an array.")
        if isinstance(condition, Dirichlet):
            return Edge("odd", data)
        if isinstance(condition, Neumann):
            return Edge("reflect", data * dx)
        if isinstance(condition, Robin):
            return Edge("reflect", condition.h * data * dx, condition.h * dx)
        return Edge("wrap" if condition == "periodic" else "constant")

    return tuple(
        (edge_of(low, dx), edge_of(high, dx)) for (low, high), dx in zip(sides, spacing, strict=True)
    )


def unforced_edges(sides: Sides, spacing: Sequence[float], diffusivity: float) -> Edges:
    """The edges of a second-order Laplacian once :func:`boundary_source` has taken the sides' data."""

    def edge_of(condition: Condition, dx: float) -> Edge:
        if isinstance(condition, Robin) and diffusivity > 0:
            return Edge("reflect", loss=condition.h * dx / diffusivity)
        if isinstance(condition, Dirichlet):
            return Edge("constant")
        return Edge("wrap" if condition == "periodic" else "reflect")

    return tuple(
        (edge_of(low, dx), edge_of(high, dx)) for (low, high), dx in zip(sides, spacing, strict=True)
    )


@dataclass(frozen=True, eq=False)
class _OnFaces:
    """Zeros with values added on some sides, made a region at a time. A face is (axis, end, values)."""

    shape: tuple[int, ...]
    dtype: np.dtype
    faces: list[tuple[int, int, np.ndarray]]

    def __getitem__(self, region: Any) -> np.ndarray:
        spans = (*np.index_exp[region], *[slice(None)] * len(self.shape))[: len(self.shape)]
        cells = [range(size)[span] for size, span in zip(self.shape, spans, strict=True)]
        block = np.zeros(list(map(len, cells)), self.dtype)
        for axis, end, values in self.faces:
            if (edge := end % self.shape[axis]) in cells[axis]:
                layer: Any = (*[slice(None)] * axis, cells[axis].index(edge))
                block[layer] += values[spans[:axis] + spans[axis + 1 :]]
        return block


def boundary_source(
    sides: Sides,
    shape: tuple[int, ...],
    spacing: Sequence[float],
    diffusivity: Any,
    dtype: Any,
    operation: str,
    *,
    in_memory: bool = True,
) -> Any:
    """What the sides' data adds to ``div(D grad u)`` in the edge cells; ``None`` if all the data is zero."""
    source = _OnFaces(shape, np.dtype(dtype), [])
    for axis, (pair, dx) in enumerate(zip(sides, spacing, strict=True)):
        face = shape[:axis] + shape[axis + 1 :]
        for end, condition in zip((0, -1), pair, strict=True):
            data = boundary_data(condition)
            if np.ndim(data) and np.shape(data) != face:
                raise ValueError(
                    f"{operation}: the {type(condition).__name__} data on axis {axis} has shape "
                    f"{np.shape(data)}, but that side of the grid has shape {face}."
                )
            if not np.any(data) or 0 in shape:
                continue
            cells = (slice(None),) * axis + (end,)
            local = diffusivity
            if not isinstance(diffusivity, float) and not isinstance(condition, Neumann):
                layer = (*cells[:-1], slice(0, 1) if end == 0 else slice(-1, None))
                local = np.asarray(diffusivity[layer], np.float64)[cells]
            rate: Any = 1 / dx
            if isinstance(condition, Dirichlet):
                rate = local / dx**2
            elif isinstance(condition, Robin):
                # The wall's film and half a cell of the material conduct in series.
                series = np.maximum(2 * local + condition.h * dx, np.finfo(float).tiny)
                rate = 2 * local * condition.h / series / dx
            source.faces.append((axis, end, np.broadcast_to(rate * data, face)))
    if not source.faces:
        return None
    return source[:] if in_memory else source
