"""The heat equation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.ops.operands import loaded, namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import Condition, Dirichlet, Neumann, Robin, Sides, parse_boundary
from tpuapps.physics.grid.correlation import check_precision
from tpuapps.physics.grid.edges import Edge, Edges, boundary_data, map_sides, unforced_edges
from tpuapps.physics.grid.ghosts import along, neighbour_offsets
from tpuapps.physics.models.diffusion.conduction import (
    CellWidths,
    boundary_drain,
    boundary_source,
    cell_widths,
    face_conductance,
    has_traced_film,
    in_series,
    is_stretched,
)
from tpuapps.physics.models.materials import require_material
from tpuapps.physics.stepping.evolution import Evolution, Walls, encode
from tpuapps.physics.stepping.evolve import advance, stepping_operation
from tpuapps.physics.stepping.shifts import Host
from tpuapps.runtime import explainable
from tpuapps.runtime.labels import require_aligned

_NAME = "physics.heat"
# At the limit itself a checkerboard never decays.
_SAFETY_FACTOR = 0.8


def _example() -> Evolution:
    field = np.random.default_rng(0).random((12, 10), np.float32)
    return _encode(field, 0.8, 0.5, "neumann", 5, None, None, None, None, "shift")


HEAT = stepping_operation(_NAME, _example)
HEAT.register(Host)


@explainable
def heat(
    u: Any,
    *,
    diffusivity: Any,
    dx: Any,
    boundary: Any,
    steps: int | None = None,
    duration: float | None = None,
    dt: float | None = None,
    source: Any = None,
    out: Any = None,
    checkpoint: Any = None,
    checkpoint_every: int | None = None,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """Solve ``du/dt = div(diffusivity * grad(u)) + source`` by explicit Euler steps; give the final field.

    ``diffusivity`` and ``source`` are numbers or arrays of the grid's shape. Give ``steps`` or ``duration``;
    with ``duration`` the step is shortened as needed to end there. ``dt=None`` takes 0.8 of the largest
    stable step. ``dx`` is a number or has an entry for each axis, which may hold the width of each cell.

    ``boundary`` is ``"periodic"``, ``"dirichlet"``, ``"neumann"``, a :class:`Dirichlet`, :class:`Neumann`
    or :class:`Robin`, or a dict of these by axis, each for both sides or as a pair. ``out``, ``checkpoint``
    and ``checkpoint_every`` are those of :func:`evolve`.

    >>> heat([0, 0, 16, 0, 0], diffusivity=1, dx=1, dt=0.25, steps=2, boundary="periodic")
    array([1., 4., 6., 4., 1.])
    """
    require_aligned(_NAME, u=u, diffusivity=diffusivity, source=source, out=out)
    problem = _encode(
        u, diffusivity, dx, boundary, steps, duration, dt, source, precision, strategy, checkpoint is not None
    )
    sinks = None if out is None else (out,)
    (result,) = advance(HEAT, problem, strategy, sinks, checkpoint, checkpoint_every)
    return checks.with_labels(result, u) if out is None else result


def heat_steps(steps: Any, duration: Any, dt: Any, diffusivity: Any, widths: CellWidths) -> tuple[int, float]:
    """How many steps to take, and their length."""
    most = require_material(diffusivity, "diffusivity", _NAME, or_zero=True)[1]
    is_traced = checks.is_traced(most)
    if is_traced and dt is None and steps is None:
        raise ValueError(f"{_NAME}: the diffusivity is being traced, so it sets no time step. Give dt.")
    stiffness = 2 * sum(float(np.min(width)) ** -2 for width in widths)
    limit: Any = 1 / (abs(most) * stiffness) if is_traced or most > 0 else math.inf
    if steps is None and duration is None:
        raise ValueError(f"{_NAME}: give steps or duration, to say how long to run.")
    if None not in (steps, duration, dt):
        raise ValueError(f"{_NAME}: steps, duration and dt were all given. Give at most two of them.")
    if steps is not None:
        steps = checks.whole_number(steps, "steps", _NAME, least=0 if duration is None else 1)
    if duration is not None:
        duration = checks.positive_number(duration, "duration", _NAME, or_zero=True)
    if dt is not None:
        dt = checks.positive_number(dt, "dt", _NAME)
    elif steps is not None and duration is not None:
        dt = duration / steps
    elif not is_traced and math.isfinite(limit):
        dt = _SAFETY_FACTOR * limit
    elif duration is not None:
        dt = duration or 1.0
    else:
        raise ValueError(
            f"{_NAME}: the diffusivity is zero or being traced, so it sets no time step. Give dt."
        )
    checks.require_stable(dt, limit, _NAME)
    return checks.steps_to_cover(duration, dt, _NAME) if steps is None else (steps, dt)


def _encode(
    u: Any,
    diffusivity: Any,
    dx: Any,
    boundary: Any,
    steps: Any,
    duration: Any,
    dt: Any,
    source: Any,
    precision: str | None,
    strategy: str,
    has_checkpoint: bool = False,
) -> Evolution:
    field = checks.as_grid(u, "u", _NAME)
    shape, dtype = tuple(field.shape), checks.solver_dtype(field.dtype)
    spacing = cell_widths(dx, shape, _NAME)
    sides = parse_boundary(boundary, len(shape), _NAME)
    check_precision(precision, _NAME)
    diffusivity = checks.as_coefficient(diffusivity, "diffusivity", shape, _NAME)
    source = checks.as_coefficient(0.0 if source is None else source, "source", shape, _NAME)
    steps, dt = heat_steps(steps, duration, dt, diffusivity, spacing)

    varies = not isinstance(diffusivity, float)
    if varies and diffusivity.dtype.kind == "b":
        # A rule keeps a mask as booleans, which cannot hold the conductance beyond a Robin edge.
        mask = diffusivity if isinstance(diffusivity, core.Array) else np.asarray(diffusivity)
        diffusivity = mask.astype(np.int8)
    in_memory = type(field) is np.ndarray or isinstance(field, core.Array)
    inflow = boundary_source(sides, shape, spacing, diffusivity, dtype, _NAME, in_memory=in_memory)
    sources = [array for array in (source, inflow) if array is not None and not isinstance(array, float)]
    run: dict[str, Any] = {"dtype": dtype, "steps": steps, "strategy": strategy, "precision": precision}
    shut: Edges = tuple((Edge("wrap" if low == "periodic" else "constant"),) * 2 for low, _ in sides)
    if (is_stretched(spacing) or has_traced_film(sides)) and all(shape):
        rates = _rates(sides, shape, spacing, diffusivity, dtype)
        heating = [*sources, source] if isinstance(source, float) else sources
        return encode([field], _exchange, [dt, *rates, *heating], shut, shut, **run)
    if varies:
        # The face at an edge carries the whole condition, so the field beyond is zero.
        edges, outside = shut, map_sides(_ghost_diffusivity, sides, spacing)
    else:
        edges = outside = unforced_edges(sides, spacing, diffusivity)

    def conduct(u: Any, diffusivity: Any, *sources: Any) -> Any:
        here = (0,) * u.ndim

        def face(offset: tuple[int, ...]) -> Any:
            # Written alike from both sides, the faces of an axis are one array. Checkpoints of format 1
            # hold a digest of the other order.
            cells = (here, offset) if has_checkpoint else sorted((here, offset))
            return in_series(*(diffusivity[cell] for cell in cells)) if varies else diffusivity

        # Differences, unlike rounded weights, conserve heat over many steps.
        terms = [
            dt / length**2 * face(offset) * (u[offset] - u[here])
            for axis, length in enumerate(spacing)
            for offset in neighbour_offsets(axis, u.ndim)
        ]
        terms += [dt * array[here] for array in sources]
        terms += [dt * source] if isinstance(source, float) and source else []
        return u[here] + sum(terms[1:], terms[0])

    return encode(
        [field],
        conduct,
        [diffusivity, *sources],
        edges,
        outside,
        walls=_walls(sides, spacing, inflow is not None) if all(shape) else None,
        **run,
    )


def _rates(
    sides: Sides, shape: tuple[int, ...], widths: CellWidths, diffusivity: Any, dtype: np.dtype
) -> list[Any]:
    """How fast a cell drains through the sides, and then how fast it follows each of its neighbours."""
    drain = boundary_drain(sides, shape, widths, diffusivity, dtype)
    rates = [0.0 if drain is None else drain]
    values = (
        np.full((1,) * len(shape), diffusivity) if isinstance(diffusivity, float) else loaded(diffusivity)
    )
    for axis, (size, (low, _)) in enumerate(zip(shape, sides, strict=True)):
        width = np.broadcast_to(widths[axis], size)
        after = face_conductance(values, width, axis, low == "periodic")
        rates += [
            face / along(width, axis, len(shape)) for face in (namespace(after).roll(after, 1, axis), after)
        ]
    return rates


def _exchange(u: Any, dt: float, *arrays: Any) -> Any:
    """A step with the :func:`_rates` and then the sources."""
    here = (0,) * u.ndim
    drain, *values = (array if isinstance(array, float) else array[here] for array in arrays)
    offsets = [offset for axis in range(u.ndim) for offset in neighbour_offsets(axis, u.ndim)]
    terms = [dt * rate * (u[offset] - u[here]) for rate, offset in zip(values, offsets, strict=False)]
    terms += [dt * source for source in values[len(offsets) :]]
    return u[here] + sum(terms, -dt * drain * u[here])


def _walls(sides: Sides, spacing: Sequence[float], has_inflow: bool) -> Walls:
    levels: list[float] = []
    flux = np.zeros(2)
    for pair, dx in zip(sides, spacing, strict=True):
        for condition in pair:
            low, high = checks.value_range(boundary_data(condition))
            if isinstance(condition, Neumann):
                flux += min(low, 0) / dx, max(high, 0) / dx
            elif isinstance(condition, Dirichlet | Robin):
                levels += low, high
    return Walls(tuple(levels), (flux[0], flux[1]) if has_inflow else None)


def _ghost_diffusivity(condition: Condition, dx: float) -> Edge:
    """The diffusivity outside an edge that gives its face the conductance of the condition."""
    if isinstance(condition, Dirichlet):
        return Edge("nearest")
    if isinstance(condition, Robin):
        return Edge("constant", condition.h * dx / 2)
    return Edge("wrap" if condition == "periodic" else "constant")
