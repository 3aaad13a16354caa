"""Leapfrog steps of the acoustic wave equation.

With ``s`` the loss per unit length along each axis, which is zero outside the absorbing layers, and ``n`` the
outward direction there::

    u_tt / v² + 2 sum(s * (u_t / v + du/dn)) = ρ div(grad(u) / ρ) + sources

A wave that leaves along ``n`` makes the loss term vanish, so it enters a layer without an echo at any
frequency; it is damped on its way back from the wall behind.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.physics.grid.edges import Edge, Edges
from tpuapps.physics.grid.ghosts import along, neighbour_offsets
from tpuapps.physics.stepping.evolution import Evolution, encode
from tpuapps.physics.stepping.points import Points
from tpuapps.physics.stepping.signals import Series, Time

# The weights of u[+k] + u[-k] - 2 u[0] in the second derivative, by order of accuracy.
SECOND_DERIVATIVES = {
    2: (1.0,),
    4: (4 / 3, -1 / 12),
    6: (3 / 2, -3 / 20, 1 / 90),
    8: (8 / 5, -1 / 5, 8 / 315, -1 / 560),
}


@dataclass(frozen=True, eq=False)
class Scheme:
    """What a run has beside its `Survey`. ``losses`` are by axis, and have the outward sign."""

    steps: int
    dt: float
    order: int
    spacing: tuple[float, ...]
    edges: Edges
    losses: tuple[np.ndarray, ...]
    model: tuple[slice, ...]  # where the model lies within the layers
    snapshot_every: int | None


class Survey(NamedTuple):
    """The arrays that a gradient may be taken of. Grids include the layers, and points are by shot."""

    field: Any
    older: Any  # the field a step ago
    velocity: Any
    density: Any
    samples: Any
    sources: Points
    receivers: Points

    def shot(self, index: int) -> tuple[Points, Points]:
        sources, receivers = (
            Points(x.cells[index], x.weights[index]) for x in (self.sources, self.receivers)
        )
        return sources, receivers


def damped_travel(velocity: Any, losses: Sequence[Any], dt: float) -> tuple[Any, Any]:
    """Each cell's ``(v dt)²``, and its damping factor."""
    distance = velocity * dt
    return distance * distance, 1 / (1 + distance * sum(abs(loss) for loss in losses))


def density_ratio(density: Callable[[int], Any], distance: int) -> Any:
    """A cell's density over the mean from it to the cell at ``distance``, where ``density(0)`` is its own.

    With the mean along the whole way, the negative weights of high orders cannot make a wave grow.
    """
    between = range(np.sign(distance), distance, np.sign(distance))
    total = sum(map(density, between), (density(0) + density(distance)) / 2)
    return abs(distance) * density(0) / total


def density_edges(edges: Edges) -> Edges:
    """The mirror images that keep the operator symmetric."""
    modes = {"odd": "even", "constant": "nearest"}
    return tuple(
        (Edge(modes.get(low.mode, low.mode)), Edge(modes.get(high.mode, high.mode))) for low, high in edges
    )


def leapfrog(scheme: Scheme, survey: Survey, strategy: str) -> Evolution:
    """The run of the survey's medium, as yet without sources or receivers."""
    ndim = len(scheme.spacing)
    here = (0,) * ndim

    def leap(u: Any, older: Any, step: Any, velocity: Any, density: Any, *losses: Any) -> Any:
        def ratio(axis: int, distance: int) -> Any:
            return density_ratio(lambda k: density[neighbour_offsets(axis, ndim, k)[1]], distance)

        twice, terms = u[here] + u[here], []
        for axis, (dx, loss) in enumerate(zip(scheme.spacing, losses, strict=True)):
            for k, weight in enumerate(SECOND_DERIVATIVES[scheme.order], 1):
                before, after = (u[offset] for offset in neighbour_offsets(axis, ndim, k))
                if density is None:
                    terms.append(weight / dx**2 * (before + after - twice))
                else:
                    pulls = ratio(axis, -k) * (before - u[here]) + ratio(axis, k) * (after - u[here])
                    terms.append(weight / dx**2 * pulls)
                terms += [loss[here] / dx * (before - after)] if k == 1 else []
        vdt2, damping = damped_travel(velocity[here], [loss[here] for loss in losses], scheme.dt)
        # From given initial values, the first step takes half of the acceleration.
        share = core.where(step == 0, 0.5, core.ones_like(step))
        force = share * vdt2 * sum(terms[1:], terms[0])
        return older[here] + damping * (2 * (u[here] - older[here]) + force), u[here]

    losses = [along(loss, axis, ndim) for axis, loss in enumerate(scheme.losses)]
    return encode(
        [survey.field, survey.older],
        leap,
        [Time(), survey.velocity, survey.density, *losses],
        scheme.edges,
        density_edges(scheme.edges),
        dtype=survey.field.dtype,
        steps=scheme.steps,
        strategy=strategy,
        snapshot_every=scheme.snapshot_every,
        snapshot_region=scheme.model,
        final_fields=1,
    )


def shot_of(medium: Evolution, samples: Any, sources: Points, receivers: Points) -> Evolution:
    return dataclasses.replace(medium, sources=((0, sources, Series(samples)),), probes=((0, receivers),))
