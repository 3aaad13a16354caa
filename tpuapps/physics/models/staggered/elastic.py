"""Elastic waves in a plane, as velocities and stresses on Virieux's staggered grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.physics.grid import checks
from tpuapps.physics.models.diffusion.conduction import in_series
from tpuapps.physics.models.materials import as_directions, as_vector, require_material, stacked
from tpuapps.physics.models.staggered.scheme import Equation, StaggeredGrid, Term
from tpuapps.runtime import explainable
from tpuapps.runtime.labels import require_aligned

_NAME = "physics.elastic"


class ElasticResult(NamedTuple):
    """The ``velocity`` along each axis at the end, and the ``stress`` (00, 11 and 01) half a step before it.

    ``traces[k]`` is the velocity by receiver and axis at ``times[k] = k * dt``, from time zero.
    ``snapshots[k]`` is the velocity at ``snapshot_times[k]``.

    >>> shot = elastic(np.full((8, 6), 2.0), 1, 1, dx=1, duration=1, dt=0.25, receivers=[(0, 0)])
    >>> shot.velocity.shape, shot.stress.shape, shot.traces.shape
    ((2, 8, 6), (3, 8, 6), (5, 1, 2))
    """

    velocity: Any
    stress: Any
    traces: Any
    times: np.ndarray
    dt: float
    snapshots: Any
    snapshot_times: np.ndarray


@explainable
def elastic(
    vp: Any,
    vs: Any,
    density: Any,
    *,
    dx: float | Sequence[float],
    duration: float,
    sources: Any = None,
    wavelet: Any = None,
    direction: Any = None,
    receivers: Any = None,
    dt: float | None = None,
    order: int = 4,
    boundary: Any = "absorbing",
    absorb_width: int = 40,
    cross_damping: float = 0.1,
    snapshot_every: int | None = None,
    initial: Any = None,
    strategy: str = "auto",
) -> ElasticResult:
    """Solve for P and S waves in an isotropic solid under plane strain. Where ``vs`` is zero it is a fluid.

    A source is an explosion whose moment grows at the rate ``wavelet(t)``, or with a ``direction`` the force
    ``wavelet(t) * direction``. ``boundary`` is ``"absorbing"``, ``"free"``, ``"rigid"`` or ``"periodic"``, or
    a dict of these by axis and side. ``initial`` gives both components of the velocity at the start.
    ``order`` is 2, 4 or 6. The other arguments are those of :func:`wave`.

    Absorbing layers also damp along their side, ``cross_damping`` times as much. With 0 they are perfectly
    matched and reflect far less, but waves that a layered solid guides into them can grow without bound.

    >>> bump = np.exp(-((np.arange(100) - 20.0) ** 2) / 50)[:, None]
    >>> options = dict(dx=1, duration=30, dt=0.125, initial=(bump, bump), receivers=[(45, 0)])
    >>> shot = elastic(np.full((100, 2), 2.0), 1, 1, boundary="periodic", **options)
    >>> shot.times[shot.traces[:, 0].argmax(axis=0)].round()  # P at a speed of 2, then S at 1
    array([12., 25.])
    """
    materials = {"vp": vp, "vs": vs, "density": density}
    require_aligned(_NAME, **materials, initial=initial)
    model = checks.as_grid(vp, "vp", _NAME)
    if len(model.shape) != 2:
        raise ValueError(f"{_NAME}: vp must have 2 dimensions, but its shape is {model.shape}.")
    grid = StaggeredGrid(_NAME, model, dx, boundary, ("free", "rigid"), absorb_width, order)
    vp, vs, density = (grid.material(values, name) for name, values in materials.items())
    require_material(vp, "speed vp", _NAME)
    require_material(vs, "speed vs", _NAME, or_zero=True)
    lightest = require_material(density, "density", _NAME)[0]
    _require_solid((vs / vp).max())
    # A wide difference lets a stiff cell pull on a light one beyond its neighbour, as rock does on air.
    leak = sum((weight / grid.differences[0]) ** 2 for weight in grid.differences[1:])
    fastest = require_material(vp * (1 + leak * (density / lightest - 1)) ** 0.5, "speed vp", _NAME)[1]
    steps, step = grid.time_steps(duration, dt, fastest, fastest)
    cells = grid.cells(sources, "sources")
    if direction is None:
        strengths = dict.fromkeys(("s0", "s1"), np.ones(len(cells)))
    else:
        strengths = dict(zip(("v0", "v1"), as_directions(direction, len(cells), 2, _NAME).T, strict=True))
    start = [] if initial is None else as_vector(initial, "initial", 2, grid.model_shape, _NAME)

    stiffness, lame = grid.spread(density * vp**2), grid.spread(density * (vp**2 - 2 * vs**2))
    # The harmonic mean leaves no shear stress beside a fluid.
    shear = grid.spread(density * vs**2, (0, 1), in_series)
    velocities, stresses = {}, {}
    for a, b in ((0, 1), (1, 0)):
        buoyancy = 1 / grid.spread(density, [a])
        terms = Term(buoyancy, f"s{a}", a), Term(buoyancy, "shear", b)
        velocities[f"v{a}"] = Equation((a,), terms, lambda _: "rigid", buoyancy)
        terms = Term(stiffness, f"v{a}", a), Term(lame, f"v{b}", b)
        stresses[f"s{a}"] = Equation((), terms, lambda _: "free", -1.0)
    stresses["shear"] = Equation((0, 1), (Term(shear, "v1", 0), Term(shear, "v0", 1)), lambda _: "free")
    record = grid.solve(
        velocities,
        stresses,
        steps=steps,
        dt=step,
        speed=vp.mean(dtype=np.float64),
        cross_damping=checks.positive_number(cross_damping, "cross_damping", _NAME, or_zero=True),
        initial=dict(zip(velocities, start, strict=False)),
        sources=cells,
        strengths=strengths,
        wavelet=wavelet,
        has_own_step=dt is not None,
        receivers=receivers,
        snapshot_every=snapshot_every,
        strategy=strategy,
    )
    return ElasticResult(
        velocity=stacked([record.fields[name] for name in velocities]),
        stress=stacked([record.fields[name] for name in stresses]),
        traces=stacked(list(record.traces.values()), 2),
        times=record.times,
        dt=step,
        snapshots=stacked(list(record.snapshots.values()), 1),
        snapshot_times=record.snapshot_times,
    )


def _require_solid(ratio: Any) -> None:
    if checks.is_traced(ratio):
        core.checks.require(ratio**2 <= 0.75, core.astype(ratio, np.float64), _require_solid)
    elif ratio**2 > 0.75:
        raise ValueError(
            f"{_NAME}: vs reaches {float(ratio):.3g} times vp, but above 0.866 the bulk modulus is negative. "
            "Check the order and the units of vp and vs."
        )
