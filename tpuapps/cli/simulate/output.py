"""The files that `tpuapps simulate` writes."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.core.optional import require
from tpuapps.outputs import check_output, format_suffix, open_output

FORMATS: tuple[str, ...] = (".npy", ".png", ".gif", ".txt", ".csv")
MATERIALS = ("diffusivity", "coefficient", "mask_value", "density", "vs", "conductivity")
_PICTURES = (".png", ".gif")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Fail before a long run, not after it."""
    outputs = [(name, FORMATS) for name in arguments.output]
    if arguments.traces:
        if os.path.realpath(arguments.traces) in map(os.path.realpath, arguments.output):
            raise ValueError(f"cannot write {arguments.traces}: -o names it too. Choose another name.")
        outputs.append((arguments.traces, tuple(kind for kind in FORMATS if kind != ".gif")))
    for name, formats in outputs:
        suffix = format_suffix(name)
        if suffix not in formats or (suffix == ".gif" and not name.lower().endswith(suffix)):
            raise ValueError(f"cannot write {name}: the name must end in one of {', '.join(formats)}.")
        if suffix in _PICTURES:
            require("matplotlib", "Drawing")
    for target in [name for name, _ in outputs] + [None] * (not arguments.output):
        check_output(target, [getattr(arguments, name) for name in ("grid", "power", "mask", *MATERIALS)])


def write(
    path: Path | None, frames: list[np.ndarray], style: dict[str, Any], transpose: bool = False
) -> None:
    """Without a path, the last frame is printed as text."""
    suffix, values = format_suffix(path or "grid.txt"), frames[-1]
    if suffix == ".npy":
        with open_output(path, "wb") as stream:
            np.save(stream, values)
    elif suffix not in _PICTURES:
        digits = "%.9g" if values.dtype.itemsize <= 4 else "%.17g"
        with open_output(path) as stream:
            np.savetxt(
                stream,
                values.ravel() if values.ndim == 3 else values,
                digits,
                "," if suffix == ".csv" else " ",
            )
    else:
        if transpose and frames[-1].ndim == 2:
            frames = [frame.T for frame in frames]
            names = style.get("axis_labels", ("axis 0", "axis 1"))
            style = {**style, "axis_labels": names[::-1], "dx": np.broadcast_to(style.get("dx", 1), 2)[::-1]}
        if suffix == ".gif":
            physics.animate(frames, path, **style)
        else:
            physics.plot(frames[-1], path, **style)
