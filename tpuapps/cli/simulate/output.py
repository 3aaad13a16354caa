"""The files that `tpuapps simulate` writes."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.core.optional import require

FORMATS = (".npy", ".png", ".gif", ".txt", ".csv")


def check_output(path: Path, formats: tuple[str, ...], arguments: argparse.Namespace) -> None:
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


def write(path: Path, frames: list[np.ndarray], style: dict[str, Any], transpose: bool = False) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, frames[-1])
    elif suffix in (".txt", ".csv"):
        write_text(path, frames[-1], "," if suffix == ".csv" else " ")
    else:
        if transpose and frames[-1].ndim == 2:
            frames = [frame.T for frame in frames]
            names = style.get("axis_labels", ("axis 0", "axis 1"))
            style = {**style, "axis_labels": names[::-1], "dx": np.broadcast_to(style.get("dx", 1), 2)[::-1]}
        if suffix == ".gif":
            physics.animate(frames, path, **style)
        else:
            physics.plot(frames[-1], path, **style)


def write_text(target: Any, values: np.ndarray, delimiter: str) -> None:
    digits = "%.9g" if values.dtype.itemsize <= 4 else "%.17g"
    np.savetxt(target, values.ravel() if values.ndim == 3 else values, digits, delimiter)
