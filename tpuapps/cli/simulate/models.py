"""The models of `tpuapps simulate`: from the options to a run."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.cli.simulate import cases, waves
from tpuapps.cli.simulate.inputs import (
    Outcome,
    case_shape,
    component,
    given,
    number_or_grid,
    own_or_built_in,
    parse_boundary,
    read,
)
from tpuapps.physics.grid.checks import spacing_of
from tpuapps.physics.models.diffusion.heat import heat_steps


def _shares(steps: int, frames: int) -> list[int]:
    """``steps`` cut into at most ``frames`` nearly equal parts."""
    frames = max(min(frames, steps), 1)
    return [steps * (part + 1) // frames - steps * part // frames for part in range(frames)]


def _stages(
    start: np.ndarray, advance: Callable[[np.ndarray, Any], Any], parts: list[Any]
) -> Iterator[np.ndarray]:
    yield start
    for part in parts:
        start = advance(start, part)
        yield start


def _heat(arguments: argparse.Namespace, frames: int) -> Outcome:
    start = own_or_built_in(arguments, cases.hot_spots, (200, 200))
    diffusivity = number_or_grid(arguments, "diffusivity", 1.0)
    dx, boundary = (
        given(arguments, "dx", 1.0),
        parse_boundary(given(arguments, "boundary", "neumann"), start.ndim),
    )
    options = {"diffusivity": diffusivity, "dx": dx, "boundary": boundary}
    steps = given(arguments, "steps", 400 if arguments.duration is None else None)
    steps, dt = heat_steps(
        steps, arguments.duration, arguments.dt, diffusivity, spacing_of(dx, start.ndim, "physics.heat")
    )

    def advance(field: np.ndarray, steps: int) -> np.ndarray:
        return physics.heat(field, **options, steps=steps, dt=dt, strategy=arguments.strategy)

    return Outcome(
        _stages(start, advance, _shares(steps, frames)), {"title": "Heat", "label": "temperature", "dx": dx}
    )


def _hotspot(arguments: argparse.Namespace, frames: int) -> Outcome:
    if bool(arguments.grid) != bool(arguments.power):
        raise ValueError("hotspot needs both a grid of temperatures and --power, or neither.")
    if arguments.grid:
        start, power = read(arguments.grid, arguments), read(arguments.power, arguments)
    else:
        power = cases.four_cores(case_shape(arguments, (128, 128)))
        start = np.full(power.shape, 318.0)
    options = {"dt": arguments.dt, "ambient": given(arguments, "ambient", 318.15)}

    def advance(field: np.ndarray, steps: int) -> np.ndarray:
        return physics.hotspot(field, power, steps=steps, **options, strategy=arguments.strategy)

    steps = given(arguments, "steps", 30_000, needed_with_grid=True)
    return Outcome(
        _stages(start, advance, _shares(steps, frames)), {"title": "Chip temperature", "label": "K"}
    )


def _ising(arguments: argparse.Namespace, frames: int) -> Outcome:
    spins: Any = read(arguments.grid, arguments) if arguments.grid else "random"
    shape = spins.shape if arguments.grid else arguments.shape or (192, 192)
    options = {"temperature": given(arguments, "temperature", 2.2), "seed": given(arguments, "seed", 0)}
    sweeps = given(arguments, "steps", 200)
    every = max(math.ceil(sweeps / frames), 1) if frames > 1 else None
    result = physics.ising(
        shape, sweeps=sweeps, spins=spins, snapshot_every=every, **options, strategy=arguments.strategy
    )
    if sweeps:
        print(
            f"magnetization {result.magnetization[-1]:.4f}, energy {result.energy[-1]:.4f}", file=sys.stderr
        )
    style = {"title": f"Ising model at T = {options['temperature']:g}", "label": "spin", "limits": (-1, 1)}
    return Outcome(iter([*result.snapshots, result.spins]), style)


def _flow(arguments: argparse.Namespace, frames: int) -> Outcome:
    start = (
        read(arguments.grid, arguments)
        if arguments.grid
        else cases.shear_layers(case_shape(arguments, (128, 128)))
    )
    dx = given(arguments, "dx", 1 / max(start.shape), needed_with_grid=True)
    options = {
        "viscosity": given(arguments, "viscosity", 4e-4, needed_with_grid=True),
        "dx": dx,
        "dt": arguments.dt,
    }

    def advance(field: np.ndarray, duration: float) -> np.ndarray:
        return physics.flow(field, duration=duration, **options, strategy=arguments.strategy).vorticity

    parts = [given(arguments, "duration", 1.2, needed_with_grid=True) / frames] * frames
    return Outcome(
        _stages(start, advance, parts),
        {"title": "Flow", "label": "vorticity", "dx": dx, "axis_labels": ("x", "y")},
    )


def _poisson(arguments: argparse.Namespace, frames: int) -> Outcome:
    f = own_or_built_in(arguments, cases.two_charges, (160, 240))
    dx = given(arguments, "dx", 1 / len(f), needed_with_grid=True)
    usual = 1.0 if arguments.grid else cases.glass_rod(f.shape)
    u = physics.poisson(
        f,
        dx=dx,
        boundary=parse_boundary(given(arguments, "boundary", "dirichlet"), f.ndim),
        coefficient=number_or_grid(arguments, "coefficient", usual),
        mask=read(arguments.mask, arguments, is_plane=False) != 0 if arguments.mask else None,
        mask_value=number_or_grid(arguments, "mask_value", 0.0),
        strategy=arguments.strategy,
    )
    return Outcome(iter([u]), {"title": "Poisson's equation", "label": "potential", "dx": dx})


def _lattice_boltzmann(arguments: argparse.Namespace, frames: int) -> Outcome:
    solid = own_or_built_in(arguments, cases.cylinder, (100, 300)) != 0
    if solid.ndim == 1:
        raise ValueError("lattice-boltzmann needs a grid of 2 or 3 dimensions. Give --shape.")
    index = component(arguments, 0, solid.ndim)
    start = np.zeros((solid.ndim, *solid.shape), np.float32)
    start[1] = 0 if arguments.grid or arguments.boundary else 0.08
    boundary = given(arguments, "boundary", "periodic,velocity:0:0.08/outflow", needed_with_grid=True)
    steps = given(arguments, "steps", 80 * len(solid), needed_with_grid=True)
    result = physics.lattice_boltzmann(
        start,
        viscosity=given(arguments, "viscosity", max(len(solid) / 8000, 0.012), needed_with_grid=True),
        steps=steps,
        boundary=parse_boundary(boundary, solid.ndim),
        solid=solid,
        force=arguments.force,
        snapshot_every=max(math.ceil(steps / frames), 1) if frames > 1 else None,
        strategy=arguments.strategy,
    )
    print(f"force on the solid cells: {', '.join(f'{part:.6g}' for part in result.drag)}", file=sys.stderr)
    is_speed = arguments.component is None
    return Outcome(
        (np.linalg.norm(u, axis=0) if is_speed else u[index] for u in [*result.snapshots, result.velocity]),
        {"title": "Lattice-Boltzmann flow", "label": "speed" if is_speed else f"velocity along axis {index}"},
    )


_SHOT = "duration dt dx boundary frequency source receiver traces"
MODELS: dict[str, tuple[Callable[[argparse.Namespace, int], Outcome], str]] = {
    "heat": (_heat, "steps duration dt dx boundary diffusivity"),
    "poisson": (_poisson, "dx boundary coefficient mask mask_value"),
    "wave": (waves.wave, f"{_SHOT} density"),
    "elastic": (waves.elastic, f"{_SHOT} vs density direction component"),
    "maxwell": (waves.maxwell, f"{_SHOT} conductivity mask direction component"),
    "hotspot": (_hotspot, "steps dt power ambient"),
    "ising": (_ising, "steps temperature seed"),
    "flow": (_flow, "duration dt dx viscosity"),
    "lattice-boltzmann": (_lattice_boltzmann, "steps boundary viscosity force component"),
}
