"""Heat in a plate, and a seismic shot, in float32."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import fft, ndimage

from tpuapps import physics
from tpuapps.bench import metrics
from tpuapps.bench.harness import Case, Peer, Reference
from tpuapps.bench.jobs import devito_peer, gpu_peers, portion
from tpuapps.bench.limits import MinimumWork

RATE = 0.2  # the time step of heat, on cells of size 1
HEAT_STENCIL = np.array([[0, RATE, 0], [RATE, 1 - 4 * RATE, RATE], [0, RATE, 0]])
DX, DT, LAYER = 7.5, 0.0008, 40
WAVELET = physics.ricker(12)
_CHECKED_WAVE_STEPS = 600
_CHECKED_CELLS = 64


def _patches(side: int, count: int, seed: int) -> np.ndarray:
    """Values from 0 to 1: about `count` smooth patches along a side, and grain."""
    random = np.random.default_rng(seed)
    smooth = ndimage.zoom(random.random((count, count), np.float32), side / count, order=1)
    return 0.7 * smooth + 0.3 * random.random((side, side), np.float32)


def plate(side: int) -> np.ndarray:
    return _patches(side, 32, seed=0)


def alloy(side: int) -> np.ndarray:
    """A diffusivity from 0.2 to 1.2."""
    return 0.2 + _patches(side, 16, seed=1)


def strata(length: int, depth: int) -> np.ndarray:
    """Speeds in m/s: water over folded and faulted beds, which get faster with depth."""
    x, z = np.linspace(0, 1, length)[:, None], np.linspace(0, 1, depth)
    bed = np.clip(40 * (z + 0.05 * np.sin(9 * x) + 0.08 * (x > 0.55 + 0.2 * z)), 0, 44).astype(int)
    speeds = np.linspace(1900, 4500, 45) + np.random.default_rng(0).uniform(-250, 250, 45)
    return np.where(z < 0.05, 1500, speeds[bed]).astype(np.float32)


def agree(tolerance: float) -> Callable[[Any, Any], None]:
    """A check that two grids differ by at most this share of the largest value."""
    return functools.partial(metrics.check, tolerance=tolerance)


def devito(problem: str, shape: tuple[int, ...], tolerance: float, **inputs: Any) -> Peer:
    def prepare() -> Callable[[], np.ndarray]:
        with contextlib.ExitStack() as stack:
            solve = stack.enter_context(devito_peer.peer(problem, shape, **inputs))
            solve()  # builds and compiles the operator
            call = functools.partial(solve)
            weakref.finalize(call, stack.pop_all().close)  # the child process ends with the call
        return call

    absent = "" if devito_peer.interpreter() else devito_peer.MISSING
    return Peer("Devito", prepare, check=agree(tolerance), absent=absent)


def _gpu_loops(work: gpu_peers.ArrayWork) -> list[Peer]:
    return [gpu_peers.cupy(work, "CuPy loop", True), gpu_peers.pytorch(work, "PyTorch loop", True)]


def ndimage_loop(u: np.ndarray, weights: Any, steps: int, mode: str, source: Any = None) -> np.ndarray:
    for _ in range(steps):
        u = ndimage.correlate(u, weights, mode=mode)
        if source is not None:
            u += source
    return u


def _flux_loop(start: np.ndarray, down: Any, across: Any, steps: int, put: Callable[..., Any]) -> Any:
    """Heat flows through the faces of cells at these rates, and the plate is held at zero outside."""
    u, down, across = put(np.pad(start, 1)), put(down), put(across)
    for _ in range(steps):
        vertical = down * (u[1:, 1:-1] - u[:-1, 1:-1])
        horizontal = across * (u[1:-1, 1:] - u[1:-1, :-1])
        u[1:-1, 1:-1] += vertical[1:] - vertical[:-1] + horizontal[:, 1:] - horizontal[:, :-1]
    return u[1:-1, 1:-1]


def _closed_form(u: np.ndarray, steps: int, boundary: str) -> np.ndarray:
    """Each sine or cosine of a square grid shrinks by a fixed factor in a step."""
    n = len(u)
    forward, back, options, angles = {
        "dirichlet": (fft.dstn, fft.idstn, {"type": 1}, np.arange(1, n + 1) / (n + 1)),
        "neumann": (fft.dctn, fft.idctn, {}, np.arange(n) / n),
        "periodic": (fft.fftn, fft.ifftn, {}, 2 * np.arange(n) / n),
    }[boundary]
    loss = 4 * RATE * np.sin(np.pi / 2 * angles) ** 2
    return back(forward(u.astype(float), **options) * (1 - loss[:, None] - loss) ** steps, **options).real


def heat(u: np.ndarray, all_steps: int, boundary: str = "dirichlet", share: float = 1.0) -> Case:
    steps = portion(all_steps, share)
    mode = {"dirichlet": "constant", "neumann": "reflect", "periodic": "wrap"}[boundary]
    peers = [Peer("ndimage loop", lambda: lambda: ndimage_loop(u, HEAT_STENCIL, steps, mode), is_slow=True)]
    if boundary != "neumann":
        peers.insert(0, devito("heat", u.shape, 2e-4, u=u, rate=RATE, steps=steps, periodic=mode == "wrap"))
    if boundary == "dirichlet":
        rate = np.array(RATE, u.dtype)
        peers += _gpu_loops(functools.partial(_flux_loop, u, rate, rate, steps))
    return Case(
        f"Heat, {len(u):,}², {steps:,} steps, {boundary}",
        lambda: physics.heat(u, diffusivity=1.0, dx=1, dt=RATE, steps=steps, boundary=boundary),
        peers,
        agree(2e-5),
        work=MinimumWork(nbytes=2 * u.nbytes),  # steps in the eigenbasis have no least count of products
        reference=Reference(
            "the closed form", lambda ours: agree(2e-5)(ours, _closed_form(u, steps, boundary))
        ),
        share=steps / all_steps,
    )


def _face_rates(diffusivity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    resistance = 1 / np.pad(RATE * diffusivity, 1, mode="edge")
    down, across = resistance[1:, 1:-1] + resistance[:-1, 1:-1], resistance[1:-1, 1:] + resistance[1:-1, :-1]
    return 2 / down, 2 / across


def varying_heat(u: np.ndarray, diffusivity: np.ndarray, all_steps: int, share: float = 1.0) -> Case:
    """The peers' rates for each face are prepared outside the time that is measured."""
    steps = portion(all_steps, share)
    loop = functools.partial(_flux_loop, u, *_face_rates(diffusivity), steps)

    @functools.cache
    def strip(turns: int) -> np.ndarray:
        """The cells along one edge. Heat from beyond six deviations is lost in rounding."""
        reach = _CHECKED_CELLS + math.ceil(6 * math.sqrt(2 * RATE * diffusivity.max() * steps))
        start, material = (
            np.rot90(grid, turns)[:reach].astype(float, order="C") for grid in (u, diffusivity)
        )
        return _flux_loop(start, *_face_rates(material), steps, np.array)[:_CHECKED_CELLS]

    def verify(ours: np.ndarray) -> None:
        for turns in (0, 1):  # together they cross every row and every column
            agree(1e-5)(np.rot90(ours, turns)[:_CHECKED_CELLS], strip(turns))

    peers = [
        devito("heat", u.shape, 1e-5, u=u, rate=RATE * diffusivity, steps=steps),
        Peer("NumPy loop", lambda: functools.partial(loop, np.array), is_slow=True),
        *_gpu_loops(loop),
    ]
    return Case(
        f"Heat with varying diffusivity, {len(u):,}², {steps:,} steps",
        lambda: physics.heat(u, diffusivity=diffusivity, dx=1, dt=RATE, steps=steps, boundary="dirichlet"),
        peers,
        agree(1e-5),
        # Two arrays in and one out. A step of a point takes two fluxes, of 2 operations, and 4 to add them.
        work=MinimumWork(3 * u.nbytes, 4 * steps * u.size),
        reference=Reference("a NumPy loop on two strips", verify),
        share=steps / all_steps,
    )


def survey(length: int) -> dict[str, Any]:
    """A source in the middle of a line of receivers, three cells deep."""
    receivers = [(cell * DX, 3 * DX) for cell in range(0, length, 2)]
    return {"sources": [(length // 2 * DX, 3 * DX)], "wavelet": WAVELET, "receivers": receivers}


def _wave_loop(velocity: np.ndarray, steps: int, put: Callable[..., Any]) -> Any:
    """The eighth-order scheme and absorbing layers of `physics.wave`, for the positions of `survey`."""
    courant = np.pad(velocity, LAYER, mode="edge") * (DT / DX)
    rows, columns = courant.shape
    depths = [
        (cells - np.clip(cells, LAYER, len(cells) - 1 - LAYER)) / LAYER
        for cells in map(np.arange, courant.shape)
    ]
    down, across = ((7.5 / LAYER * depth * np.abs(depth)).astype(np.float32) for depth in depths)
    keep, travel = put(1 / (1 + courant * (np.abs(down)[:, None] + np.abs(across)))), put(courant**2)
    down, across = put(down), put(across)

    def at(u: Any, i: int = 0, j: int = 0) -> Any:
        return u[4 + i : 4 + i + rows, 4 + j : 4 + j + columns]

    u, older = (put(np.zeros((rows + 8, columns + 8), np.float32)) for _ in range(2))
    traces = put(np.zeros((steps + 1, (len(velocity) + 1) // 2), np.float32))
    for step in range(steps):
        force = (
            -205 / 36 * at(u) - down[:, None] * (at(u, 1) - at(u, -1)) - across * (at(u, 0, 1) - at(u, 0, -1))
        )
        for k, weight in enumerate((8 / 5, -1 / 5, 8 / 315, -1 / 560), 1):
            force += weight * (at(u, k) + at(u, -k) + at(u, 0, k) + at(u, 0, -k))
        force[LAYER + len(velocity) // 2, LAYER + 3] += float(WAVELET(step * DT))
        at(older)[...] += keep * (2 * (at(u) - at(older)) + travel * force)
        u, older = older, u
        traces[step + 1] = at(u)[LAYER:-LAYER:2, LAYER + 3]
    return traces


def shot(velocity: np.ndarray, all_steps: int, share: float = 1.0) -> Case:
    steps, places = portion(all_steps, share), survey(len(velocity))
    loop = functools.partial(_wave_loop, velocity, steps)
    checked = min(steps, _CHECKED_WAVE_STEPS)
    inputs = {"source": places["sources"][0], "samples": WAVELET(np.arange(steps + 1) * DT)}
    inputs |= {"receivers": places["receivers"], "velocity": velocity, "dx": DX, "dt": DT, "width": LAYER}

    start = functools.cache(lambda: _wave_loop(velocity, checked, np.array))

    def verify(ours: np.ndarray) -> None:
        assert len(ours) == steps + 1 and np.isfinite(ours).all(), "the traces are cut short or not finite"
        agree(1e-4)(ours[: checked + 1], start())

    peers = [
        # Devito rounds the positions to float32, which shows at the receivers beside the source.
        devito("shot", (steps + 1, len(places["receivers"])), 5e-3, **inputs),
        Peer("NumPy loop", lambda: functools.partial(loop, np.array), is_slow=True),
        *_gpu_loops(loop),
    ]
    return Case(
        f"Seismic shot, {len(velocity):,} × {velocity.shape[1]:,} cells, {steps:,} steps",
        lambda: physics.wave(velocity, dx=DX, dt=DT, duration=steps * DT, **places).traces,
        peers,
        agree(1e-4),
        # A step of a point adds 16 neighbours in 4 groups, weighs 5 terms and leaps: about 24 operations.
        work=MinimumWork(products=12 * steps * math.prod(size + 2 * LAYER for size in velocity.shape)),
        reference=Reference(f"a NumPy loop over the first {checked} steps", verify),
        share=steps / all_steps,
    )
