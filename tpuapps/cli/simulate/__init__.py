"""`tpuapps simulate`"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tpuapps.cli.simulate.inputs import BOUNDARY_HELP
from tpuapps.cli.simulate.models import MODELS
from tpuapps.cli.simulate.output import FORMATS, MATERIALS, check_outputs, write

_MOST_FRAMES = 10_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Without a grid, each model runs a built-in case. Without -o, the result is printed as text."
    )
    models = parser.add_argument_group("model")
    models.add_argument("model", choices=list(MODELS))
    models.add_argument(
        "grid",
        nargs="?",
        help=".npy or text: temperature (heat, hotspot), f (poisson), velocity (wave), P speed (elastic), "
        "permittivity (maxwell), spins (ising), vorticity (flow), solid cells (lattice-boltzmann)",
    )
    files = parser.add_argument_group("files")
    files.add_argument(
        "-o", "--output", action="append", default=[], help=f"{', '.join(FORMATS)}; repeatable"
    )
    files.add_argument("--shape", type=_listed(int), help="ROWS,COLUMNS of a flat file or a built-in case")
    files.add_argument("--raw", metavar="DTYPE", help="read binary values with no header, such as float32")
    files.add_argument("--frames", type=int, default=40, help="in a GIF (default: 40)")
    files.add_argument("--transpose", action="store_true", help="draw axis 1 down, and take it as depth")
    options = parser.add_argument_group("physics (the models that take each are in brackets)")
    for name, (kind, text) in _OPTIONS.items():
        users = ", ".join(model for model, (_, accepted) in MODELS.items() if name in accepted.split())
        action = "append" if name in ("source", "receiver") else "store"
        options.add_argument(_flag(name), type=kind, action=action, help=f"{text} [{users}]")
    options.add_argument("--strategy", default="auto", help="shift, conv, matmul, spectral, ...")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _listed(kind: type) -> Callable[[str], tuple[Any, ...]]:
    def numbers(text: str) -> tuple[Any, ...]:
        return tuple(kind(part) for part in text.replace("x", ",").split(","))

    return numbers


def run(arguments: argparse.Namespace) -> int:
    simulate, accepted = MODELS[arguments.model]
    for name in _OPTIONS:
        if getattr(arguments, name) is not None and name not in accepted.split():
            raise ValueError(f"{_flag(name)} does not apply to {arguments.model}.")
    outputs = [Path(name) for name in arguments.output]
    check_outputs(arguments)
    is_animated = any(path.suffix.lower() == ".gif" for path in outputs)
    if is_animated and not 1 <= arguments.frames <= _MOST_FRAMES:
        raise ValueError(f"--frames must be from 1 to {_MOST_FRAMES:,}, not {arguments.frames}.")
    outcome = simulate(arguments, arguments.frames if is_animated else 1)
    frames = list(outcome.frames)
    for path in outputs:
        write(path, frames, outcome.style, arguments.transpose)
    if not outputs:
        write(None, frames, outcome.style)
    print(
        f"{arguments.model}: shape {frames[-1].shape}, from {frames[-1].min():.6g} to {frames[-1].max():.6g}",
        file=sys.stderr,
    )
    return 0


_OPTIONS: dict[str, tuple[Any, str]] = {
    "steps": (int, "time steps, or Monte Carlo sweeps"),
    "duration": (float, "simulated time"),
    "dt": (float, "the time step (default: a stable one)"),
    "dx": (_listed(float), "the spacing, or one for each axis between commas"),
    "boundary": (
        str,
        f"{BOUNDARY_HELP}; absorbing for waves, free or rigid (elastic), pec or pmc (maxwell); wall, outflow "
        "or velocity:V0:V1 (lattice-boltzmann); by axis between commas; by side as LOW/HIGH",
    ),
    **dict.fromkeys(MATERIALS, (str, "a number, or a file with a grid of them")),
    "mask": (str, "a file that is not zero where the potential is held, or where there is metal"),
    "direction": (
        _listed(float),
        "of a source's force or current (default: an explosion; a current along z)",
    ),
    "component": (int, "the axis along which a vector is written (default: depth; the current's; the speed)"),
    "force": (_listed(float), "on each cell of fluid, by axis between commas"),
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
