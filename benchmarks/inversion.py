"""Gradients of seismic shots, beside the shot itself and Devito's adjoint, and the notebook's inversion."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tpuapps as ta
import tpuapps.numpy as tnp
from benchmarks._shared import DATA
from tpuapps import physics
from tpuapps.bench.harness import Case, Figure, Peer
from tpuapps.bench.jobs.grids import DT, DX, LAYER, WAVELET, agree, devito, strata, survey

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "inversion.ipynb"


def _energy(length: int, steps: int) -> tuple[Callable[[Any], Any], np.ndarray]:
    """Half the squared norm of a shot's record, as a function of the model, and the wavelet's samples."""
    samples = np.append(0, WAVELET(np.arange(1, steps + 1) * DT))
    options = {**survey(length), "wavelet": samples, "dx": DX, "dt": DT, "duration": steps * DT}

    def energy(velocity: Any) -> Any:
        traces = physics.wave(velocity, **options).traces
        return (tnp if isinstance(traces, ta.Array) else np).sum(traces * traces) / 2

    return energy, samples


def _beside_the_shot() -> Case:
    velocity, (energy, _) = strata(200, 400), _energy(200, 1000)
    gradient = ta.value_and_grad(energy)
    return Case(
        "Gradient of a 200 × 400 shot, 1,000 steps, in 128 MB",
        lambda: gradient(velocity)[0],
        [Peer("the shot alone", lambda: lambda: energy(velocity), goal=1 / 6)],
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-4),
        {"memory_limit": "128MB"},
    )


def _beside_devito(steps: int) -> Case:
    """Devito keeps the whole wavefield, which takes 3.4 MB a step."""
    velocity = 1000 * physics.read_grid(DATA / "grids/marmousi/vp_marmousi_bi", shape=(1601, 401), raw="<f4")
    (energy, samples), places = _energy(len(velocity), steps), survey(len(velocity))
    inputs = {"source": places["sources"][0], "receivers": places["receivers"], "samples": samples}
    inputs |= {"velocity": velocity, "dx": DX, "dt": DT, "width": LAYER}
    gradient = ta.grad(energy)
    peer = devito("gradient", velocity[1:-1, 1:-1].shape, 5e-3, **inputs)
    name = f"Gradient of a Marmousi shot, {steps:,} steps"
    return Case(name, lambda: gradient(velocity)[1:-1, 1:-1], [peer], agree(5e-3)).against({"Devito": 1})


def _inversion() -> str:
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    names: dict[str, Any] = {"os": os, "__name__": "__main__"}
    start = time.perf_counter()
    with mock.patch.dict(os.environ, TPUAPPS_DATA=str(DATA)), contextlib.redirect_stdout(sys.stderr):
        for cell in cells[1:-1]:  # the first installs, and the last draws
            exec("".join(cell["source"]), names)  # noqa: S102 (the repository's own notebook)
    (before, after), errors = names["misfits"], names["errors"]
    return (
        f"{time.perf_counter() - start:.0f} s on {names['true'].shape} cells (goal: 600 s); misfit down "
        f"{before / after:.0f}-fold (goal: 10); RMS error from {errors[0]:.0f} to {errors[1]:.0f} m/s"
    )


def cases() -> Iterator[Case | Figure]:
    yield _beside_the_shot()
    if DATA.is_dir():
        yield _beside_devito(2500)
    yield Figure("Inversion of the notebook's model", _inversion)
