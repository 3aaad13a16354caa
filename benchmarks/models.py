"""FDTD and lattice-Boltzmann, beside the same schemes in plain JAX."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.bench.harness import Case, Peer
from tpuapps.bench.jobs.grids import agree

STRICT = {"strict": True}
LIGHT, MU = 299_792_458.0, 1.25663706127e-6
EPSILON = 1 / (MU * LIGHT**2)
DX, DT, LAYER, VISCOSITY = 0.01, 1.8e-11, 10, 0.02
PULSE = physics.ricker(1e9)


def _ball(shape: tuple[int, ...]) -> np.ndarray:
    squares = sum(
        (axis - 0.4 * size) ** 2 for axis, size in zip(np.indices(shape, sparse=True), shape, strict=True)
    )
    return squares < (min(shape) / 8) ** 2


def _jax_fdtd(permittivity: np.ndarray, steps: int) -> Callable[[], np.ndarray]:
    """Yee's scheme with Bérenger's split fields, for a current along z in the middle. Gives Ez."""
    import jax
    import jax.numpy as jnp

    ndim, shape = permittivity.ndim, permittivity.shape
    middle = tuple(size // 2 + LAYER for size in shape)
    electric, magnetic = ((0, 1, 2), (0, 1, 2)) if ndim == 3 else ((2,), (0, 1))

    def terms(c: int) -> list[tuple[int, int, int]]:
        both = ((c + 1) % 3, (c + 2) % 3, 1), ((c + 2) % 3, (c + 1) % 3, -1)
        return [term for term in both if term[0] < ndim]

    @jax.jit
    def run(model: Any, current: Any) -> Any:
        speed = LIGHT / jnp.sqrt(model).mean()
        inverse = 1 / jnp.pad(model, LAYER, mode="edge")
        inverses = {
            c: (inverse + jnp.roll(inverse, -1, c)) / 2 / EPSILON if c < ndim else inverse / EPSILON
            for c in electric
        }

        def damping(axis: int, offset: float) -> Any:
            at = jnp.arange(shape[axis] + 2 * LAYER) - LAYER + offset
            depth = jnp.maximum(0, jnp.maximum(-at, at - shape[axis])) / LAYER
            return (1.6 * speed * DT / DX * depth**3).reshape([-1 if n == axis else 1 for n in range(ndim)])

        def advanced(parts: Any, others: Any, is_electric: bool) -> Any:
            totals, new = {c: sum(pair) for c, pair in others.items()}, {}
            for c, pair in parts.items():
                new[c] = []
                for part, (axis, other, sign) in zip(pair, terms(c), strict=True):
                    loss = damping(axis, 0.5 if is_electric else 1.0)
                    end = {"prepend" if is_electric else "append": 0.0}
                    change = sign * DT / DX * jnp.diff(totals[other], axis=axis, **end)
                    change = change * inverses[c] if is_electric else -change / MU
                    new[c].append(((1 - loss) * part + change) / (1 + loss))
            return new

        def step(state: Any, sample: Any) -> Any:
            e, h = state
            h = advanced(h, e, False)
            e = advanced(e, h, True)
            e[2][0] = e[2][0].at[middle].add(-DT / DX**ndim * inverses[2][middle] * sample)
            return (e, h), None

        start = tuple(
            {c: [jnp.zeros_like(inverse) for _ in terms(c)] for c in cs} for cs in (electric, magnetic)
        )
        (e, _), _ = jax.lax.scan(step, start, current)
        return sum(e[2])[(slice(LAYER, -LAYER),) * ndim]

    samples = PULSE(np.arange(steps + 1) * DT).astype(np.float32)
    return lambda: np.asarray(run(permittivity, (samples[1:] + samples[:-1]) / 2))


def _fdtd(shape: tuple[int, ...], steps: int) -> Case:
    permittivity = np.where(_ball(shape), 4, 1).astype(np.float32)
    source = (np.array(shape) // 2 + np.array([0, 0, 0.5])[: len(shape)]) * DX
    options = {"dx": DX, "dt": DT, "duration": steps * DT, "sources": [source], "wavelet": PULSE}
    return Case(
        f"FDTD {' × '.join(map(str, shape))}, {steps:,} steps",
        lambda: physics.maxwell(permittivity, **options).E[2],
        [Peer("plain JAX", functools.partial(_jax_fdtd, permittivity, steps), ("jax",), goal=1.5)],
        agree(1e-3),
        STRICT,
    )


def _jax_boltzmann(velocity: np.ndarray, solid: np.ndarray, steps: int) -> Callable[[], np.ndarray]:
    """BGK with halfway bounce-back, in a periodic box. Gives the velocity."""
    import jax
    import jax.numpy as jnp

    axes = tuple(range(solid.ndim))
    links = np.array([c for c in itertools.product((-1, 0, 1), repeat=solid.ndim) if np.count_nonzero(c) < 3])
    by_length = [4 / 9, 1 / 9, 1 / 36] if solid.ndim == 2 else [1 / 3, 1 / 18, 1 / 36]
    weights = np.float32(by_length)[np.count_nonzero(links, axis=1)].reshape(-1, *[1] * solid.ndim)
    rate, c = 1 / (3 * VISCOSITY + 0.5), links.astype(np.float32)

    def equilibrium(density: Any, u: Any) -> Any:
        cu = jnp.tensordot(c, u, 1)
        return weights * (density + 3 * cu + 4.5 * cu**2 - 1.5 * (u**2).sum(0))

    @jax.jit
    def run(u: Any, solid: Any) -> Any:
        bounces = jnp.stack([jnp.roll(solid, tuple(link), axes) for link in links])

        def step(_: Any, f: Any) -> Any:
            moved = jnp.stack([jnp.roll(f[q], tuple(link), axes) for q, link in enumerate(links)])
            f = jnp.where(bounces, f[::-1], moved)
            return f + rate * (equilibrium(f.sum(0), jnp.tensordot(c.T, f, 1)) - f)

        f = jax.lax.fori_loop(0, steps, step, equilibrium(0, u))
        return jnp.where(solid, 0, jnp.tensordot(c.T, f, 1))

    return lambda: np.asarray(run(velocity, solid))


def _boltzmann(shape: tuple[int, ...], steps: int) -> Case:
    solid, velocity = _ball(shape), np.zeros((len(shape), *shape), np.float32)
    velocity[0] = 0.05
    options = {"viscosity": VISCOSITY, "steps": steps, "boundary": "periodic", "solid": solid}
    return Case(
        f"Lattice-Boltzmann {' × '.join(map(str, shape))}, {steps:,} steps",
        lambda: physics.lattice_boltzmann(velocity, **options).velocity,
        [Peer("plain JAX", functools.partial(_jax_boltzmann, velocity, solid, steps), ("jax",), goal=1.5)],
        agree(1e-3),
        STRICT,
    )


def cases() -> Iterator[Case]:
    yield _fdtd((1000, 1000), 500)
    yield _fdtd((80, 80, 80), 150)
    yield _boltzmann((512, 512), 300)
    yield _boltzmann((64, 64, 64), 100)
