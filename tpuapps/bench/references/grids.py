"""Stencils and solvers, by `scipy.ndimage`, dense systems and plain loops in float64.

A problem holds its rule in compiled form, so the examples' physical parameters are stated again here.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import fft, ndimage

from tpuapps.bench.references.known import Known, noise, widened
from tpuapps.physics.models.diffusion import heat

# A chip of 16 × 16 × 0.5 mm in 8 × 6 cells: W/K to the neighbours along each axis, and to the ambient.
_CONDUCTANCES, _COOLING, _AMBIENT = (0.1 * 8 / 6, 0.1 * 6 / 8), 100 * 0.016**2 / 48 / 0.0005, 80
_DIFFUSIVITY = 0.2 + np.random.default_rng(1).random((12, 10), np.float32)


def _laplacian(u: np.ndarray, couplings: tuple[float, ...], mode: str) -> np.ndarray:
    terms = (ndimage.correlate1d(u, [c, -2 * c, c], axis, mode=mode) for axis, c in enumerate(couplings))
    return sum(terms, np.zeros_like(u))


def _stepped(step: Callable[[np.ndarray, Any], np.ndarray], *variants: Callable[[Any], Any]) -> Known:
    def answer(problem: Any) -> tuple[np.ndarray, int, bool]:
        u = widened(problem.fields[0])
        for _ in range(problem.steps):
            u = step(u, problem)
        return u.astype(problem.dtype), problem.steps, False

    return Known(answer, *variants)


def _signed_field(problem: Any) -> Any:
    """With no mean, the rounding of a product is not hidden by the size of the answer."""
    field = noise("f4", 64, 128)
    return replace(problem, fields=(field,), max_norm=type(problem.max_norm)([field], False))


def _varying(problem: Any) -> Any:
    """A diffusivity that varies, whose rates are worked out before the steps."""
    return heat._encode(problem.fields[0], _DIFFUSIVITY, 1, "neumann", 5, None, 0.2, None, None, "shift")


def _diffused(u: np.ndarray, problem: Any) -> np.ndarray:
    """The example's step is 0.8 of the longest stable one, which is a quarter."""
    resistance = 1 / _DIFFUSIVITY if problem.coefficients else np.ones_like(u)
    change = np.zeros_like(u)
    for axis in (0, 1):
        faces = np.delete(resistance, 0, axis) + np.delete(resistance, -1, axis)
        flux = 0.2 * np.diff(u, axis=axis) * 2 / faces
        change += np.diff(flux, axis=axis, prepend=0, append=0)
    return u + change


def _heat_lost(u: np.ndarray) -> np.ndarray:
    return _COOLING * u - _laplacian(u, _CONDUCTANCES, "nearest")


def _solved(operator: Callable[[np.ndarray], np.ndarray], level: float = 0) -> Known:
    """Builds the operator's whole matrix from what it does to each cell."""

    def answer(problem: Any) -> np.ndarray:
        field = problem.field
        matrix = np.array([operator(unit.reshape(field.shape)).ravel() for unit in np.eye(field.size)]).T
        return (
            (level + np.linalg.solve(matrix, widened(field).ravel())).reshape(field.shape).astype(field.dtype)
        )

    def variant(dtype: str) -> Callable[[Any], Any]:
        return lambda problem: replace(problem, field=1000 * noise(dtype, *problem.field.shape))

    return Known(answer, variant("f4"), variant("f8"))


def _curl(problem: Any) -> np.ndarray:
    (u, v), (dx, dy) = widened(problem.field), problem.spacing
    curl = np.gradient(v, dx, axis=0, edge_order=2) - np.gradient(u, dy, axis=1, edge_order=2)
    return curl[None].astype(problem.field.dtype)


def _filter(problem: Any) -> np.ndarray:
    return ndimage.correlate(problem.field, problem.passes[0].weights, mode="reflect")


def _flow(problem: Any) -> Any:
    """Pseudo-spectral advection with the two-thirds rule, by Runge-Kutta with an integrating factor."""
    n, dt, dtype = len(problem.vorticity), problem.dt, problem.vorticity.dtype
    k = 2 * np.pi * np.array(np.meshgrid(fft.fftfreq(n), fft.fftfreq(n), indexing="ij"))
    squared, kept = (k**2).sum(axis=0), (np.abs(k) < 2 * np.pi / 3).all(axis=0)
    slope = 1j * np.where(np.abs(k) < np.pi, k, 0)

    def velocity(w: np.ndarray) -> np.ndarray:
        stream = w / np.where(squared > 0, squared, np.inf)
        return fft.ifft2(np.array([slope[1] * stream, -slope[0] * stream])).real

    def change(w: np.ndarray) -> np.ndarray:
        return -dt * kept * fft.fft2((velocity(w * kept) * fft.ifft2(slope * w * kept).real).sum(axis=0))

    w, half = fft.fft2(widened(problem.vorticity)), np.exp(-problem.viscosity * squared * dt / 2)
    for _ in range(steps := round(problem.duration / dt)):
        a = change(w)
        b = change(half * (w + a / 2))
        c = change(half * w + b / 2)
        d = change(half**2 * w + half * c)
        w = half**2 * (w + a / 6) + half * (b + c) / 3 + d / 6
    fields = {"vorticity": fft.ifft2(w).real.astype(dtype), "velocity": velocity(w).astype(dtype)}
    return replace(problem, **fields, duration=0.0, expected_steps=0, steps=steps)


def _threefry(seed: int, first: int, second: int) -> int:
    """The first word of Threefry-2x32-20, in Python's integers."""
    keys = [*divmod(seed, 2**32)]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    x, y = first, second
    for turn in range(20):
        if turn % 4 == 0:
            x, y = x + keys[turn // 4 % 3], (y + keys[(turn // 4 + 1) % 3] + turn // 4) % 2**32
        x, bits = (x + y) % 2**32, (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        y = (y << bits | y >> 32 - bits) % 2**32 ^ x
    return (x + keys[5 % 3]) % 2**32


def _ising(problem: Any) -> tuple[Any, ...]:
    """Metropolis' rule, a site at a time, on the white squares and then on the black ones."""
    spins, series = widened(problem.fields[0]), []
    ring = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    sites = sorted(enumerate(np.ndindex(spins.shape)), key=lambda site: sum(site[1]) % 2)
    for sweep in range(problem.steps):
        for number, site in sites:
            cost = 2 * spins[site] * ndimage.correlate(spins, ring, mode="wrap")[site]
            if _threefry(problem.seed, sweep, number) / 2**32 < np.exp(-cost / problem.temperature):
                spins[site] *= -1
        series.append([spins.sum(), -(spins * ndimage.correlate(spins, ring, mode="wrap")).sum() // 2])
    return spins, problem.steps, np.array(series), False


def _wave(problem: Any) -> tuple[Any, ...]:
    """Fourth-order leapfrog steps from rest, on cells of size 1, with one source and one receiver."""
    u, older = map(widened, problem.fields)
    courant, losses = widened(problem.coefficients[0]) * 0.25, np.broadcast_arrays(*problem.coefficients[1:])
    ((_, source, samples),), ((_, receiver),) = problem.sources, problem.probes
    damping, traces = courant * np.abs(losses).sum(axis=0), []
    for (sample,) in samples.values:
        force = np.zeros_like(u)
        np.add.at(force, tuple(source.cells[0].T), sample * source.weights[0])
        force /= courant**2  # which the weights hold already
        for axis, loss in enumerate(losses):
            force += ndimage.correlate1d(u, np.array([-1, 16, -30, 16, -1]) / 12, axis, mode="constant")
            force -= loss * ndimage.correlate1d(u, [-1, 0, 1], axis, mode="constant")
        u, older = (2 * u - (1 - damping) * older + courant**2 * force) / (1 + damping), u
        traces.append([u[*receiver.cells[0].T] @ receiver.weights[0]])
    return u.astype(problem.dtype), problem.steps, np.array(traces), False


def _float64(name: str) -> Callable[[Any], Any]:
    return lambda problem: replace(problem, **{name: noise("f8", *getattr(problem, name).shape)})


REFERENCES = {
    "physics.derivatives": Known(_curl, _float64("field")),
    "physics.evolve": _stepped(
        lambda u, _: ndimage.correlate(u, [[0, 0.2, 0], [0.1, 0.4, 0.1], [0, 0.2, 0]]), _signed_field
    ),
    "physics.filter": Known(_filter),
    "physics.flow": Known(_flow),
    "physics.heat": _stepped(_diffused, _signed_field, _varying),
    "physics.hotspot": _stepped(
        lambda u, problem: u + 0.01 * (problem.coefficients[0] - _heat_lost(u - _AMBIENT))
    ),
    "physics.hotspot_steady": _solved(_heat_lost, _AMBIENT),
    "physics.ising": Known(_ising),
    "physics.poisson": _solved(lambda u: _laplacian(u, (0.5**-2, 0.5**-2), "constant")),
    "physics.wave": Known(_wave),
    "physics.wave_shots": Known(lambda problem: [(place, _wave(shot)) for place, shot in problem.waiting]),
}
