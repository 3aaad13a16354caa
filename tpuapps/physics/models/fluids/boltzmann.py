"""Flow around obstacles by the lattice-Boltzmann method: D2Q9 and D3Q19, with BGK collisions.

The equilibrium is the incompressible one of He and Luo, and the force is Guo's. Populations are kept as their
excess over those of a fluid at rest, which float32 holds far better.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tpuapps.numpy as tnp
from tpuapps import core
from tpuapps.ops.operands import cast, loaded, namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.grid.boundaries import Dirichlet, Sides
from tpuapps.physics.grid.ghosts import along
from tpuapps.physics.models.materials import as_mask, as_vector, named_sides, require_material, stacked
from tpuapps.physics.stepping.evolve import run
from tpuapps.physics.stepping.points import Probe, cells_at
from tpuapps.runtime import as_source, explainable
from tpuapps.runtime.labels import require_aligned

_NAME = "physics.lattice_boltzmann"
_SOUND_SPEED = 3**-0.5
# By the number of axes, and then by how many of them a link moves along.
_WEIGHTS = {2: (4 / 9, 1 / 9, 1 / 36), 3: (1 / 3, 1 / 18, 1 / 36)}
Link = tuple[int, ...]


class LatticeBoltzmannResult(NamedTuple):
    """The last ``velocity``, components first, and ``pressure``. Both are zero in solid cells.

    ``drag`` is the force on the solid cells at the end, and with ``record_drag``, ``drag_history[k]`` is that
    after step ``k + 1``. ``traces[k]`` is the velocity then, by receiver and axis, and ``snapshots[k]`` the
    velocity after ``(k + 1) * snapshot_every`` steps.
    ``converged`` says whether a ``tolerance`` was met, after so many ``steps``.

    >>> result = lattice_boltzmann(np.zeros((2, 8, 6)), viscosity=0.1, steps=4, boundary="wall")
    >>> result.velocity.shape, result.pressure.shape, result.drag
    ((2, 8, 6), (8, 6), array([0., 0.]))
    """

    velocity: Any
    pressure: Any
    drag: Any
    drag_history: Any
    traces: Any
    snapshots: Any
    steps: Any
    converged: Any


@functools.cache
def _lattice(ndim: int) -> dict[Link, float]:
    """Each link with its weight. The reversed order gives the opposite links."""
    links = itertools.product((-1, 0, 1), repeat=ndim)
    return {link: _WEIGHTS[ndim][np.count_nonzero(link)] for link in links if np.count_nonzero(link) < 3}


def _dot(signs: Sequence[int], values: Sequence[Any]) -> Any:
    terms = [value if sign > 0 else -value for sign, value in zip(signs, values, strict=True) if sign]
    return functools.reduce(operator.add, terms) if terms else 0.0


def _equilibrium(link: Link, weight: float, density: Any, velocity: Sequence[Any]) -> Any:
    along_link = _dot(link, velocity)
    return weight * (
        density - 1.5 * sum(part * part for part in velocity) + along_link * (3 + 4.5 * along_link)
    )


def _value(values: Any) -> Any:
    return values if isinstance(values, float) else values[(0,) * values.ndim]


def _step(velocity: Any, density: Any, f: Any, solid: Any, rate: Any, outlet: Any, *force: Any) -> Any:
    """Stream, then collide. ``velocity`` and ``density`` are only written."""
    links, rate, force = _lattice(solid.ndim), _value(rate), tuple(map(_value, force))
    # A wall sends the opposite population back, with the push that its own cell holds.
    arrived = [
        f[q][behind] + tnp.where(solid[behind], _value(f[-1 - q]), 0) if any(behind) else _value(f[q])
        for q, behind in enumerate(reversed(links))
    ]
    u = [_dot(signs, arrived) for signs in zip(*links, strict=True)]
    u = [part + push / 2 for part, push in zip(u, force, strict=True)] if force else u
    # Relaxing towards this density leaves an outlet's cell with none in excess.
    density = sum(arrived[1:], arrived[0]) * (1 - _value(outlet) / rate)
    u, density = [tnp.where(_value(solid), 0, part) for part in u], tnp.where(_value(solid), 0, density)
    populations = []
    for (link, weight), old, kept in zip(links.items(), arrived, f, strict=True):
        new = old + rate * (_equilibrium(link, weight, density, u) - old)
        if force:
            work = sum(map(operator.mul, u, force))
            new = new + (1 - rate / 2) * 3 * weight * (_dot(link, force) * (1 + 3 * _dot(link, u)) - work)
        populations.append(tnp.where(_value(solid), _value(kept), new))
    return u, density, populations


@explainable
def lattice_boltzmann(
    velocity: Any,
    *,
    viscosity: Any,
    steps: int,
    boundary: Any,
    solid: Any = None,
    force: Any = None,
    pressure: Any = 0.0,
    receivers: Any = None,
    record_drag: bool = False,
    snapshot_every: int | None = None,
    tolerance: float | None = None,
    strategy: str = "auto",
) -> LatticeBoltzmannResult:
    """Advance a flow from ``velocity``, of shape (2, nx, ny) or (3, nx, ny, nz), and ``pressure``.

    The units are the lattice's: a cell, a step and the density are 1. Keep speeds below about 0.1. The mask
    ``solid`` marks obstacles, and ``force`` is a vector of numbers or arrays that acts on each cell of fluid.

    A side is ``"wall"``, ``"outflow"`` (at zero pressure), ``"periodic"``, or ``Dirichlet(velocity)`` for an
    inlet or a sliding wall; ``boundary`` may be a dict of these by axis and side. With a ``tolerance``, the
    run stops once no value changes by more in one step.

    >>> sides = {0: "periodic", 1: ("wall", Dirichlet((0.08, 0)))}
    >>> couette = lattice_boltzmann(np.zeros((2, 1, 4)), viscosity=0.5, steps=60, boundary=sides)
    >>> couette.velocity[0].round(4)
    array([[0.01, 0.03, 0.05, 0.07]])
    """
    require_aligned(_NAME, velocity=velocity, viscosity=viscosity, solid=solid, pressure=pressure)
    given = stacked(velocity) if isinstance(velocity, tuple | list) else loaded(as_source(velocity))
    shape, dtype, ndim = tuple(given.shape[1:]), checks.solver_dtype(given.dtype), given.ndim - 1
    if ndim not in (2, 3) or len(given) != ndim or 0 in shape:
        raise ValueError(f"{_NAME}: velocity has shape {given.shape}. Give (2, nx, ny) or (3, nx, ny, nz).")
    sides = named_sides(boundary, ndim, _NAME, ("wall", "outflow"), Dirichlet)
    periodic = [low == "periodic" for low, _ in sides]
    # Each side gets a layer of cells, which is solid unless the fluid leaves there.
    layers = [(0, 0) if ring else (1, 1) for ring in periodic]
    inside = tuple(slice(low, low + size) for (low, _), size in zip(layers, shape, strict=True))

    def padded(values: Any, name: str = "") -> Any:
        values = checks.as_coefficient(values, name, shape, _NAME)
        return values if isinstance(values, float) else _padded(cast(loaded(values), dtype), layers)

    start = [padded(part) for part in as_vector(given, "velocity", ndim, shape, _NAME)]
    forces = [] if force is None else [padded(part) for part in as_vector(force, "force", ndim, shape, _NAME)]
    viscosity, density = padded(viscosity, "viscosity"), 3 * padded(pressure, "pressure")
    require_material(viscosity, "viscosity", _NAME)
    whole = tuple(size + sum(pair) for size, pair in zip(shape, layers, strict=True))
    obstacles = (
        np.zeros((1,) * ndim, bool) if solid is None else loaded(as_mask(solid, "solid", shape, _NAME))
    )
    obstacles = _padded(obstacles, layers)
    is_wall, outlet, wall_velocity = _walls(sides, shape, whole, dtype)
    is_solid = namespace(obstacles).broadcast_to(obstacles | is_wall, whole)
    wall_velocity = [part * ~obstacles for part in wall_velocity]
    _require_subsonic([*start, *wall_velocity], "a velocity of {:.3g} was given")
    _require_balance(sides, wall_velocity, inside)

    def in_fluid(values: Any, otherwise: Any = 0.0) -> Any:
        xp = namespace(is_solid, values, otherwise)
        return cast(xp.where(is_solid, otherwise, values), dtype)

    # The populations are those after a collision, which has added half of the force.
    pushed = [part + push / 2 for part, push in zip(start, forces, strict=True)] if forces else start
    populations = [
        in_fluid(_equilibrium(link, weight, density, pushed), 6 * weight * _dot(link, wall_velocity))
        for link, weight in _lattice(ndim).items()
    ]
    cells = cells_at(receivers, "receivers", shape, (1.0,) * ndim, periodic, _NAME) + np.logical_not(periodic)
    edges = {
        axis: tuple(
            {"periodic": side, "outflow": "nearest"}.get(side, "constant")
            if isinstance(side, str)
            else "constant"
            for side in pair
        )
        for axis, pair in enumerate(sides)
    }
    is_fluid = ~is_solid & (outlet == 0)
    bouncing = [] if solid is None else _about_to_bounce(obstacles & ~is_wall, is_fluid)
    probes = [Probe(cells, component=axis) for axis in range(ndim) if len(cells)]
    if record_drag:
        if solid is None or checks.is_traced(is_solid):
            raise ValueError(f"{_NAME}: record_drag needs the mask solid, and its values must not be traced.")
        probes += [Probe(np.argwhere(mask)[None], field=2, component=q) for q, mask in enumerate(bouncing)]
    result = run(
        _NAME,
        (stacked(list(map(in_fluid, start))), in_fluid(density), stacked(populations)),
        _step,
        steps,
        args=(is_solid, 1 / (3 * viscosity + 0.5), outlet, *forces),
        ndim=ndim,
        boundary=edges,
        probes=probes,
        snapshot_every=snapshot_every,
        tolerance=tolerance,
        strategy=strategy,
    )
    u, density, f = result.u
    _require_subsonic([u], "the flow became unstable, and reached a speed of {:.3g}")
    totals = [namespace(f, mask).where(mask, f[q], 0).sum() for q, mask in enumerate(bouncing)]
    history = [trace[:, 0] for trace in result.traces[-len(f) :]] if record_drag else []
    return LatticeBoltzmannResult(
        velocity=checks.with_labels(u[(slice(None), *inside)], velocity),
        pressure=density[inside] / 3,
        drag=_drag(totals, ndim) if totals else np.zeros(ndim, dtype),
        drag_history=_drag(history, ndim) if history else np.zeros((0, ndim), dtype),
        traces=stacked(result.traces[:ndim], 2) if len(cells) else np.zeros((0, 0, ndim), dtype),
        snapshots=result.snapshots[(..., *inside)] if snapshot_every else np.zeros((0, ndim, *shape), dtype),
        steps=result.steps,
        converged=result.converged,
    )


def _padded(values: Any, layers: Sequence[tuple[int, int]]) -> Any:
    widths = [pair if size > 1 else (0, 0) for pair, size in zip(layers, values.shape, strict=True)]
    return (tnp if isinstance(values, core.Array) else np).pad(values, widths, mode="edge")


def _walls(
    sides: Sides, shape: tuple[int, ...], whole: tuple[int, ...], dtype: np.dtype
) -> tuple[Any, Any, list[Any]]:
    """Which cells of the layers are solid, which let fluid out, and the velocity of the solid ones."""
    ndim = len(shape)
    layers = [((outer - size) // 2,) * 2 for size, outer in zip(shape, whole, strict=True)]
    is_wall: Any = np.zeros((1,) * ndim, bool)
    is_outlet, moving, velocity = is_wall, 0, [np.zeros(is_wall.shape, dtype)] * ndim
    for axis, pair in enumerate(sides):
        for end, side in zip((0, whole[axis] - 1), pair, strict=True):
            layer = along(np.arange(whole[axis]) == end, axis, ndim)
            if isinstance(side, Dirichlet):
                face = shape[:axis] + shape[axis + 1 :]
                parts = as_vector(side.value, f"the velocity on axis {axis}", ndim, face, _NAME)
                for n, part in enumerate(parts):
                    if not isinstance(part, float):
                        part = _padded(namespace(part).expand_dims(cast(part, dtype), axis), layers)
                    velocity[n] = velocity[n] + part * layer.astype(dtype)
                moving = moving + layer
            if side == "outflow":
                is_outlet = is_outlet | layer
            elif side != "periodic":
                is_wall = is_wall | layer
    # A corner moves with the sides that do, which conserves the mass of the cell beside it.
    velocity = [part / np.maximum(moving, 1).astype(dtype) for part in velocity]
    return is_wall, is_outlet.astype(dtype) if is_outlet.any() else 0.0, velocity


def _about_to_bounce(obstacles: Any, is_fluid: Any) -> list[Any]:
    """For each link, the cells of fluid from which it leads into an obstacle."""
    masks = []
    for link in _lattice(is_fluid.ndim):
        ahead = obstacles
        for axis, step in enumerate(link):
            ahead = namespace(ahead).roll(ahead, -step, axis) if step else ahead
        masks.append(ahead & is_fluid)
    return masks


def _drag(bouncing: Sequence[Any], ndim: int) -> Any:
    """The momentum that populations give up as they turn back, from their total on each link."""
    return stacked([2 * _dot(signs, bouncing) for signs in zip(*_lattice(ndim), strict=True)], -1)


def _refuse_speed(what: str, speed: float) -> None:
    raise ValueError(
        f"{_NAME}: {what.format(speed)}, but sound travels at 0.577 cells a step. Keep speeds below 0.1, "
        "and below about 10 times the viscosity. A higher Reynolds number needs more cells."
    )


def _require_subsonic(arrays: Sequence[Any], what: str) -> None:
    for values in arrays:
        if checks.is_traced(values):
            speed = core.astype(core.max(abs(values)), np.float64)
            core.checks.require(speed < _SOUND_SPEED, speed, _refuse_speed, what)
        elif not (speed := np.abs(checks.value_range(values)).max()) < _SOUND_SPEED:
            _refuse_speed(what, speed)


def _refuse_inflow(inflow: float) -> None:
    raise ValueError(
        f'{_NAME}: the sides let in {inflow:.3g} a step in all, but none is "outflow". Make one so.'
    )


def _require_balance(sides: Sides, wall_velocity: Sequence[Any], inside: tuple[slice, ...]) -> None:
    if any(side == "outflow" for pair in sides for side in pair):
        return
    whole = [span.stop + span.start for span in inside]
    flows = [
        inward * namespace(normal).broadcast_to(normal, whole)[(*inside[:axis], end, *inside[axis + 1 :])]
        for axis, normal in enumerate(wall_velocity)
        for end, inward in ((0, 1), (-1, -1))
        if inside[axis].start
    ]
    net, gross = sum(flow.sum() for flow in flows), sum(abs(flow).sum() for flow in flows)
    if checks.is_traced(net):
        core.checks.require(abs(net) <= 1e-2 * gross, core.astype(net, np.float64), _refuse_inflow)
    elif abs(net) > 1e-2 * gross:
        _refuse_inflow(float(net))
