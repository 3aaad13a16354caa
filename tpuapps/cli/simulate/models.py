"""The models of `tpuapps simulate`: from the options to a run."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.cli.simulate import cases
from tpuapps.cli.simulate.output import write
from tpuapps.physics.grid.checks import spacing_of
from tpuapps.physics.models.heat import heat_steps
from tpuapps.physics.models.wave import speed_range, wave_steps

BOUNDARY_HELP = "periodic, neumann[:FLUX], dirichlet[:VALUE] or robin:H:AMBIENT"
_MOST_CASE_CELLS = 1 << 28


@dataclass
class Outcome:
    """The field as the run goes on, of which the last is the result, and how to draw it."""

    frames: Iterator[np.ndarray]
    style: dict[str, Any] = field(default_factory=dict)


def _read(path: str, arguments: argparse.Namespace, *, is_plane: bool = True) -> np.ndarray:
    grid = physics.read_grid(path, shape=arguments.shape, raw=arguments.raw)
    if not 1 <= grid.ndim <= 3 or not grid.size or grid.dtype.kind == "c":
        raise ValueError(
            f"{path} holds {grid.dtype} values of shape {grid.shape}. "
            "Give a grid of real numbers in 1 to 3 dimensions."
        )
    if grid.ndim == 1 and is_plane and arguments.shape is None:
        # Rodinia's files have one value a line, for a square chip.
        side = math.isqrt(grid.size)
        if side * side != grid.size:
            raise ValueError(
                f"{path} holds {grid.size} values in a line, which make no square. Give --shape."
            )
        return grid.reshape(side, side)
    return grid


def _case_shape(arguments: argparse.Namespace, usual: tuple[int, int]) -> tuple[int, int]:
    shape = arguments.shape or usual
    if len(shape) != 2 or min(shape) < 8:
        raise ValueError(f"a built-in case needs --shape ROWS,COLUMNS of at least 8 each, not {shape}.")
    if math.prod(shape) > _MOST_CASE_CELLS:
        raise ValueError(
            f"--shape {shape} is over the limit of {_MOST_CASE_CELLS:,} cells for a built-in case."
        )
    return shape


def _given(arguments: argparse.Namespace, name: str, usual: Any, *, needed_with_grid: bool = False) -> Any:
    value = getattr(arguments, name)
    if value is None and needed_with_grid and arguments.grid:
        raise ValueError(f"{arguments.model} on your own grid needs --{name}.")
    if name == "dx" and value is not None and len(value) == 1:
        return value[0]
    return usual if value is None else value


def _boundary(text: str, ndim: int) -> Any:
    """One condition, or one for each axis between commas, where LOW/HIGH gives the sides apart."""

    def condition(word: str) -> Any:
        name, *numbers = word.strip().lower().split(":")
        kinds: dict[str, Any] = {
            "dirichlet": physics.Dirichlet,
            "neumann": physics.Neumann,
            "robin": physics.Robin,
        }
        try:
            return kinds[name](*map(float, numbers)) if numbers or name == "robin" else name
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"cannot read the boundary {word!r}. Use {BOUNDARY_HELP}.") from None

    axes = [[condition(word) for word in part.split("/")] for part in text.split(",")]
    axes = axes * ndim if len(axes) == 1 else axes
    return {axis: sides[0] if len(sides) == 1 else sides for axis, sides in enumerate(axes)}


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
    start = (
        _read(arguments.grid, arguments, is_plane=False)
        if arguments.grid
        else cases.hot_spots(_case_shape(arguments, (200, 200)))
    )
    diffusivity: Any = _given(arguments, "diffusivity", "1")
    try:
        diffusivity = float(diffusivity)
    except ValueError:
        diffusivity = _read(diffusivity, arguments, is_plane=False)
    dx, boundary = (
        _given(arguments, "dx", 1.0),
        _boundary(_given(arguments, "boundary", "neumann"), start.ndim),
    )
    options = {"diffusivity": diffusivity, "dx": dx, "boundary": boundary}
    steps = _given(arguments, "steps", 400 if arguments.duration is None else None)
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
        start, power = _read(arguments.grid, arguments), _read(arguments.power, arguments)
    else:
        power = cases.four_cores(_case_shape(arguments, (128, 128)))
        start = np.full(power.shape, 318.0)
    options = {"dt": arguments.dt, "ambient": _given(arguments, "ambient", 318.15)}

    def advance(field: np.ndarray, steps: int) -> np.ndarray:
        return physics.hotspot(field, power, steps=steps, **options, strategy=arguments.strategy)

    steps = _given(arguments, "steps", 30_000, needed_with_grid=True)
    return Outcome(
        _stages(start, advance, _shares(steps, frames)), {"title": "Chip temperature", "label": "K"}
    )


def _wave(arguments: argparse.Namespace, frames: int) -> Outcome:
    velocity = (
        _read(arguments.grid, arguments, is_plane=False)
        if arguments.grid
        else cases.layers(_case_shape(arguments, (160, 320)))
    )
    dx = _given(arguments, "dx", 10.0, needed_with_grid=True)
    spacing = np.array(spacing_of(dx, velocity.ndim, "physics.wave"))
    extent = (np.array(velocity.shape) - 1) * spacing
    # The usual source is just under the middle of the top, which is the side drawn at the top.
    depth_axis = int(bool(arguments.transpose and arguments.grid) and velocity.ndim == 2)
    is_depth = np.arange(velocity.ndim) == depth_axis
    source = np.where(is_depth, np.minimum(2 * spacing, extent), extent / 2)
    for name in ("source", "receiver"):
        if any(len(position) != velocity.ndim for position in getattr(arguments, name) or ()):
            raise ValueError(f"--{name} needs one coordinate for each of the grid's {velocity.ndim} axes.")
    receivers = arguments.receiver
    if arguments.traces:
        across = min(1 - depth_axis, velocity.ndim - 1)
        line = np.tile((arguments.source or [source])[0], (velocity.shape[across], 1))
        line[:, across] = np.arange(len(line)) * spacing[across]
        receivers = receivers or line
    elif receivers:
        raise ValueError("--receiver needs --traces, to say where the record goes.")
    slowest, fastest = speed_range(velocity)
    duration = _given(arguments, "duration", 0.8 * extent[depth_axis] / slowest)
    _, dt = wave_steps(duration, arguments.dt, 8, fastest, spacing.tolist())
    shot = physics.wave(
        velocity,
        dx=dx,
        duration=duration,
        dt=arguments.dt,
        sources=arguments.source or [source],
        wavelet=physics.ricker(_given(arguments, "frequency", slowest / 12 / spacing.max())),
        receivers=receivers,
        boundary=_boundary(_given(arguments, "boundary", "absorbing"), velocity.ndim),
        snapshot_every=max(math.ceil(duration / dt / frames), 1) if frames > 1 else None,
        strategy=arguments.strategy,
    )
    if arguments.traces:
        style = {
            "title": "Shot record",
            "dx": (shot.dt, 1),
            "axis_labels": ("time", "receiver"),
            "cmap": "gray",
        }
        write(Path(arguments.traces), [shot.traces], style)
    return Outcome(iter([*shot.snapshots, shot.u]), {"title": "Acoustic wave", "label": "pressure", "dx": dx})


def _ising(arguments: argparse.Namespace, frames: int) -> Outcome:
    spins: Any = _read(arguments.grid, arguments) if arguments.grid else "random"
    shape = spins.shape if arguments.grid else arguments.shape or (192, 192)
    options = {"temperature": _given(arguments, "temperature", 2.2), "seed": _given(arguments, "seed", 0)}
    sweeps = _given(arguments, "steps", 200)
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
        _read(arguments.grid, arguments)
        if arguments.grid
        else cases.shear_layers(_case_shape(arguments, (128, 128)))
    )
    dx = _given(arguments, "dx", 1 / max(start.shape), needed_with_grid=True)
    options = {
        "viscosity": _given(arguments, "viscosity", 4e-4, needed_with_grid=True),
        "dx": dx,
        "dt": arguments.dt,
    }

    def advance(field: np.ndarray, duration: float) -> np.ndarray:
        return physics.flow(field, duration=duration, **options, strategy=arguments.strategy).vorticity

    parts = [_given(arguments, "duration", 1.2, needed_with_grid=True) / frames] * frames
    return Outcome(
        _stages(start, advance, parts),
        {"title": "Flow", "label": "vorticity", "dx": dx, "axis_labels": ("x", "y")},
    )


MODELS: dict[str, tuple[Callable[[argparse.Namespace, int], Outcome], str]] = {
    "heat": (_heat, "steps duration dt dx boundary diffusivity"),
    "wave": (_wave, "duration dt dx boundary frequency source receiver traces"),
    "hotspot": (_hotspot, "steps dt power ambient"),
    "ising": (_ising, "steps temperature seed"),
    "flow": (_flow, "duration dt dx viscosity"),
}
