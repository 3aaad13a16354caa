"""`ta.grad` beside `jax.grad` of the same loop."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from tpuapps.bench.harness import Case, Peer

STEPS = 200
FIELD = np.random.default_rng(0).random((256, 256), np.float32)


def misfit(xp: Any, scan: Callable[..., Any]) -> Callable[[Any], Any]:
    """Of a nonlinear diffusion whose rate varies from cell to cell."""

    def function(rate: Any) -> Any:
        def step(u: Any, _: None) -> tuple[Any, None]:
            around = xp.pad(u, 1)
            laplacian = around[2:, 1:-1] + around[:-2, 1:-1] + around[1:-1, 2:] + around[1:-1, :-2] - 4 * u
            return u + 0.2 * rate * u * laplacian, None

        return xp.sum(scan(step, xp.asarray(FIELD), length=STEPS)[0] ** 2)

    return function


def in_jax() -> Callable[[], np.ndarray]:
    import jax

    gradient = jax.jit(jax.grad(misfit(jax.numpy, jax.lax.scan)))
    return lambda: np.asarray(gradient(FIELD))


def cases() -> Iterator[Case]:
    gradient = ta.grad(misfit(tnp, ta.scan))
    yield Case(
        f"Gradient of {STEPS} steps on 256 × 256, float32",
        lambda: gradient(FIELD),
        [Peer("jax.grad", in_jax, ("jax",))],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max()),
    )
