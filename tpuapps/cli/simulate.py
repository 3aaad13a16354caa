"""`tpuapps simulate`"""

import argparse
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.core.optional import require
from tpuapps.physics import _cases as cases
from tpuapps.physics._checks import spacing_of, whole_number
from tpuapps.physics.diffusion import heat_steps
from tpuapps.physics.waves import speed_range, wave_steps

_FORMATS = (".npy", ".png", ".gif", ".txt", ".csv")
_BOUNDARY_HELP = "periodic, neumann[:FLUX], dirichlet[:VALUE] or robin:H:AMBIENT"


@dataclass
class Outcome:
    """The field as the run goes on, of which the last is the result, and how to draw it."""

    frames: Iterator[np.ndarray]
    style: dict[str, Any] = field(default_factory=dict)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without a grid, each model runs a built-in case. Without -o, the result is printed as text."
    )
    models = parser.add_argument_group("model")
    models.add_argument("model", choices=list(_MODELS))
    models.add_argument(
        "grid",
        nargs="?",
        help=".npy or text: temperature (heat, hotspot), velocity (wave), spins (ising), vorticity (flow)",
    )
    files = parser.add_argument_group("files")
    files.add_argument(
        "-o", "--output", action="append", default=[], help=f"{', '.join(_FORMATS)}; repeatable"
    )
    files.add_argument("--shape", type=_listed(int), help="ROWS,COLUMNS of a flat file or a built-in case")
    files.add_argument("--raw", metavar="DTYPE", help="read binary values with no header, such as float32")
    files.add_argument("--frames", type=int, default=40, help="in a GIF (default: 40)")
    files.add_argument("--transpose", action="store_true", help="draw axis 1 down, and take it as depth")
    options = parser.add_argument_group("physics (the models that take each are in brackets)")
    for name, (kind, text) in _OPTIONS.items():
        users = ", ".join(model for model, (_, accepted) in _MODELS.items() if name in accepted.split())
        action = "append" if name in ("source", "receiver") else "store"
        options.add_argument(f"--{name}", type=kind, action=action, help=f"{text} [{users}]")
    options.add_argument("--strategy", default="auto", help="shift, conv, matmul, spectral, ...")


def _listed(kind: type) -> Callable[[str], tuple[Any, ...]]:
    def numbers(text: str) -> tuple[Any, ...]:
        return tuple(kind(part) for part in text.replace("x", ",").split(","))

    return numbers


def run(arguments: argparse.Namespace) -> int:
    simulate, accepted = _MODELS[arguments.model]
    for name in _OPTIONS:
        if getattr(arguments, name) is not None and name not in accepted.split():
            raise ValueError(f"--{name} does not apply to {arguments.model}.")
    outputs = [Path(name) for name in arguments.output]
    for path in outputs:
        _check_output(path, _FORMATS, arguments)
    is_animated = any(path.suffix.lower() == ".gif" for path in outputs)
    outcome = simulate(
        arguments, whole_number(arguments.frames, "--frames", "simulate", least=1) if is_animated else 1
    )
    frames = list(outcome.frames)
    for path in outputs:
        _write(path, frames, outcome.style, arguments.transpose)
    if not outputs:
        _write_text(sys.stdout, frames[-1], " ")
    print(
        f"{arguments.model}: shape {frames[-1].shape}, from {frames[-1].min():.6g} to {frames[-1].max():.6g}",
        file=sys.stderr,
    )
    return 0


def _check_output(path: Path, formats: tuple[str, ...], arguments: argparse.Namespace) -> None:
    """Fail before a long run, not after it."""
    if path.suffix.lower() not in formats:
        raise ValueError(f"cannot write {path}: the name must end in one of {', '.join(formats)}.")
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"cannot write {path}: it must name a file in a folder that exists.")
    inputs = [Path(name) for name in (arguments.grid, arguments.power, arguments.diffusivity) if name]
    if path.exists() and any(name.exists() and path.samefile(name) for name in inputs):
        raise ValueError(f"cannot write {path}: it is an input. Choose another name.")
    if path.suffix.lower() in (".png", ".gif"):
        require("matplotlib", "Drawing")


def _write(path: Path, frames: list[np.ndarray], style: dict[str, Any], transpose: bool = False) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, frames[-1])
    elif suffix in (".txt", ".csv"):
        _write_text(path, frames[-1], "," if suffix == ".csv" else " ")
    else:
        if transpose and frames[-1].ndim == 2:
            frames = [frame.T for frame in frames]
            names = style.get("axis_labels", ("axis 0", "axis 1"))
            style = {**style, "axis_labels": names[::-1], "dx": np.broadcast_to(style.get("dx", 1), 2)[::-1]}
        physics.animate(frames, path, **style) if suffix == ".gif" else physics.plot(
            frames[-1], path, **style
        )


def _write_text(target: Any, values: np.ndarray, delimiter: str) -> None:
    digits = "%.9g" if values.dtype.itemsize <= 4 else "%.17g"
    np.savetxt(target, values.ravel() if values.ndim == 3 else values, digits, delimiter)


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
            raise ValueError(f"cannot read the boundary {word!r}. Use {_BOUNDARY_HELP}.") from None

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
    options = {"dt": arguments.dt, "ambient": _given(arguments, "ambient", 80.0 if arguments.grid else 318.0)}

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
        _check_output(Path(arguments.traces), tuple(kind for kind in _FORMATS if kind != ".gif"), arguments)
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
        _write(Path(arguments.traces), [shot.traces], style)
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


_MODELS: dict[str, tuple[Callable[[argparse.Namespace, int], Outcome], str]] = {
    "heat": (_heat, "steps duration dt dx boundary diffusivity"),
    "wave": (_wave, "duration dt dx boundary frequency source receiver traces"),
    "hotspot": (_hotspot, "steps dt power ambient"),
    "ising": (_ising, "steps temperature seed"),
    "flow": (_flow, "duration dt dx viscosity"),
}
_OPTIONS: dict[str, tuple[Any, str]] = {
    "steps": (int, "time steps, or Monte Carlo sweeps"),
    "duration": (float, "simulated time"),
    "dt": (float, "the time step (default: a stable one)"),
    "dx": (_listed(float), "the spacing, or one for each axis between commas"),
    "boundary": (
        str,
        f"{_BOUNDARY_HELP}, or for waves absorbing; by axis between commas; by side as LOW/HIGH",
    ),
    "diffusivity": (str, "a number, or a file with a grid of them"),
    "frequency": (float, "of the Ricker source (default: 12 cells to the shortest peak wavelength)"),
    "source": (_listed(float), "a position, by axis between commas; repeatable"),
    "receiver": (_listed(float), "a position; repeatable (default: a line at the source's depth)"),
    "traces": (str, "the file for the receivers' record"),
    "power": (str, "the file with each cell's power, in watts"),
    "ambient": (float, "the temperature that the chip cools towards"),
    "temperature": (float, "in units of the coupling"),
    "seed": (int, "of the random numbers"),
    "viscosity": (float, "kinematic"),
}
