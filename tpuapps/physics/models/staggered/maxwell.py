"""Maxwell's equations by finite differences in time, on Yee's grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tpuapps.ops.operands import loaded, namespace
from tpuapps.physics.grid import checks
from tpuapps.physics.models.materials import as_directions, as_mask, as_vector, require_material, stacked
from tpuapps.physics.models.staggered.scheme import Equation, StaggeredGrid, Term
from tpuapps.runtime import explainable
from tpuapps.runtime.labels import require_aligned

_NAME = "physics.maxwell"
LIGHT_SPEED = 299_792_458.0
_MU_0 = 1.25663706127e-6
_EPSILON_0 = 1 / (_MU_0 * LIGHT_SPEED**2)


class MaxwellResult(NamedTuple):
    """``E`` (V/m) at the end and ``H`` (A/m) half a step before it, each with its three components first.

    ``traces[k]`` is E by receiver and component at ``times[k] = k * dt``, from time zero. ``snapshots[k]`` is
    E at ``snapshot_times[k]``.

    >>> result = maxwell(np.ones((8, 6)), dx=1e-3, duration=4e-12, dt=1e-12, receivers=[(0, 0)])
    >>> result.E.shape, result.traces.shape
    ((3, 8, 6), (5, 1, 3))
    """

    E: Any
    H: Any
    traces: Any
    times: np.ndarray
    dt: float
    snapshots: Any
    snapshot_times: np.ndarray


@explainable
def maxwell(
    permittivity: Any,
    *,
    dx: float | Sequence[float],
    duration: float,
    sources: Any = None,
    wavelet: Any = None,
    direction: Any = "z",
    receivers: Any = None,
    permeability: Any = 1.0,
    conductivity: Any = 0.0,
    metal: Any = None,
    dt: float | None = None,
    boundary: Any = "absorbing",
    absorb_width: int = 10,
    snapshot_every: int | None = None,
    initial: Any = None,
    strategy: str = "auto",
) -> MaxwellResult:
    """Solve Maxwell's equations in SI units, on a grid whose axes are x, y and z, or the first one or two.

    ``permittivity`` and ``permeability`` are relative, ``conductivity`` is in S/m, and the mask ``metal``
    marks perfect conductors. The current density is ``wavelet(t) * direction * δ(x - source)``, where
    ``direction`` is ``"x"``, ``"y"``, ``"z"``, a vector, or a vector for each source. ``boundary`` is
    ``"absorbing"``, ``"pec"``, ``"pmc"`` or ``"periodic"``, or a dict of these by axis and side. ``initial``
    gives the three components of E at the start. The other arguments are those of :func:`wave`.

    >>> from tpuapps import physics
    >>> pulse = physics.ricker(1e9, delay=2e-9)
    >>> result = maxwell(np.ones(150), dx=0.01, duration=7e-9, sources=[0], wavelet=pulse, receivers=[1.2])
    >>> round(float(result.traces[:, 0, 2].min()))  # a sheet of 1 A/m radiates into half of 377 ohms
    -188
    """
    materials = {"permittivity": permittivity, "permeability": permeability, "conductivity": conductivity}
    require_aligned(_NAME, **materials, metal=metal, initial=initial)
    model = checks.as_grid(permittivity, "permittivity", _NAME)
    grid = StaggeredGrid(_NAME, model, dx, boundary, ("pec", "pmc"), absorb_width, 2)
    epsilon, mu, sigma = (grid.material(values, name) for name, values in materials.items())
    least = (
        require_material(epsilon, "permittivity", _NAME)[0] * require_material(mu, "permeability", _NAME)[0]
    )
    require_material(sigma, "conductivity", _NAME, or_zero=True)
    fastest = LIGHT_SPEED / least**0.5
    # The step of a vacuum does not depend on the material, so results vary smoothly with that.
    steps, step = grid.time_steps(
        duration, dt, fastest, LIGHT_SPEED if checks.is_traced(fastest) else max(fastest, LIGHT_SPEED)
    )
    metal = None if metal is None else loaded(as_mask(metal, "metal", grid.model_shape, _NAME))
    cells = grid.cells(sources, "sources")
    if isinstance(direction, str) and direction in ("x", "y", "z"):
        direction = np.eye(3)["xyz".index(direction)]
    strengths = {f"E{c}": along for c, along in enumerate(as_directions(direction, len(cells), 3, _NAME).T)}
    start = (
        {}
        if initial is None
        else dict(zip(strengths, as_vector(initial, "initial", 3, grid.model_shape, _NAME), strict=True))
    )

    def curl(coefficient: Any, of: str, c: int, sign: int) -> list[Term]:
        a, b = (c + 1) % 3, (c + 2) % 3
        terms = Term(coefficient, f"{of}{b}", a, sign), Term(coefficient, f"{of}{a}", b, -sign)
        return [term for term in terms if term.axis < grid.ndim]

    def electric(c: int) -> Equation:
        # The field is normal to the face on which it lies, so the cells on both sides are in series.
        inverse = grid.spread(1 / epsilon, [c]) / _EPSILON_0
        if metal is not None:
            inverse = inverse * ~grid.spread(metal, [c], lambda here, ahead: here & ahead)
        loss = grid.spread(sigma / epsilon, [c]) / _EPSILON_0 if np.ndim(sigma) or sigma else 0.0
        return Equation(
            (c,), curl(inverse, "H", c, 1), lambda axis: "pmc" if axis == c else "pec", -inverse, loss
        )

    def magnetic(c: int) -> Equation:
        halves = (c + 1) % 3, (c + 2) % 3
        inverse = 1 / (grid.spread(mu, halves) * _MU_0)
        return Equation(halves, curl(inverse, "E", c, -1), lambda axis: "pec" if axis == c else "pmc")

    # With fewer than three axes the polarisations are independent, and only those that are excited are run.
    excited = {
        name for name, along in strengths.items() if along.any() or _may_be_nonzero(start.get(name, 0.0))
    }
    families = [(0, 1, 2)] if grid.ndim == 3 else [(0, 1), (2,)]
    active = [
        c for family in families if any(f"E{c}" in excited for c in family) for c in family
    ] or families[-1]
    leading = {f"E{c}": electric(c) for c in active}
    read = {term.field for equation in leading.values() for term in equation.terms}
    slowness = (epsilon * mu) ** 0.5
    record = grid.solve(
        leading,
        {f"H{c}": magnetic(c) for c in range(3) if f"H{c}" in read},
        steps=steps,
        dt=step,
        speed=LIGHT_SPEED / slowness.mean(dtype=np.float64),
        initial=start,
        sources=cells,
        strengths=strengths,
        wavelet=wavelet,
        has_own_step=dt is not None,
        receivers=receivers,
        snapshot_every=snapshot_every,
        strategy=strategy,
    )
    return MaxwellResult(
        E=_vector(record.fields, "E", 0),
        H=_vector(record.fields, "H", 0),
        traces=_vector(record.traces, "E", 2),
        times=record.times,
        dt=step,
        snapshots=_vector(record.snapshots, "E", 1),
        snapshot_times=record.snapshot_times,
    )


def _may_be_nonzero(values: Any) -> bool:
    return checks.value_range(values) != (0, 0)


def _vector(components: dict[str, Any], name: str, axis: int) -> Any:
    """All three components, of which those that were not run are zero."""
    sample = next(iter(components.values()))
    zeros = namespace(sample).zeros_like(sample)
    return stacked([components.get(f"{name}{c}", zeros) for c in range(3)], axis)
