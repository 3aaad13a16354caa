"""The acoustic, elastic and electromagnetic models of `tpuapps simulate`, which share a survey."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from tpuapps import physics
from tpuapps.cli.simulate import cases
from tpuapps.cli.simulate.inputs import (
    Outcome,
    component,
    given,
    number_or_grid,
    own_or_built_in,
    parse_boundary,
    read,
)
from tpuapps.cli.simulate.output import write
from tpuapps.physics.grid.checks import positive_number, spacing_of
from tpuapps.physics.models.materials import require_material
from tpuapps.physics.models.staggered.maxwell import LIGHT_SPEED


def _depth_axis(arguments: argparse.Namespace, model: np.ndarray) -> int:
    return int(bool(arguments.transpose and arguments.grid) and model.ndim == 2)


def _survey(
    arguments: argparse.Namespace,
    frames: int,
    model: np.ndarray,
    usual_dx: float,
    speeds: tuple[float, float],
    *,
    depths: float = 0.8,
    boundary: str = "absorbing",
) -> dict[str, Any]:
    """The options of a shot. By default it lasts until the slowest wave has gone so many ``depths``."""
    dx = given(arguments, "dx", usual_dx, needed_with_grid=True)
    spacing = np.array(spacing_of(dx, model.ndim, arguments.model))
    extent = (np.array(model.shape) - 1) * spacing
    # The usual source is just under the middle of the top, which is the side drawn at the top.
    depth_axis = _depth_axis(arguments, model)
    source = np.where(np.arange(model.ndim) == depth_axis, np.minimum(2 * spacing, extent), extent / 2)
    for name in ("source", "receiver"):
        if any(len(position) != model.ndim for position in getattr(arguments, name) or ()):
            raise ValueError(f"--{name} needs one coordinate for each of the grid's {model.ndim} axes.")
    receivers = arguments.receiver
    if arguments.traces:
        across = min(1 - depth_axis, model.ndim - 1)
        line = np.tile((arguments.source or [source])[0], (model.shape[across], 1))
        line[:, across] = np.arange(len(line)) * spacing[across]
        receivers = receivers or line
    elif receivers:
        raise ValueError("--receiver needs --traces, to say where the record goes.")
    slowest, fastest = speeds
    duration = given(arguments, "duration", depths * extent[depth_axis] / slowest)
    duration = positive_number(duration, "duration", arguments.model, or_zero=True)
    # No model chooses a step that is much shorter than this.
    likely = given(arguments, "dt", 0.62 / fastest / np.linalg.norm(1 / spacing))
    steps = duration / positive_number(likely, "dt", arguments.model)
    return {
        "dx": dx,
        "duration": duration,
        "dt": arguments.dt,
        "sources": arguments.source or [source],
        "wavelet": physics.ricker(given(arguments, "frequency", slowest / 12 / spacing.max())),
        "receivers": receivers,
        "boundary": parse_boundary(given(arguments, "boundary", boundary), model.ndim),
        "snapshot_every": max(math.ceil(min(steps, 2**62) / frames), 1) if frames > 1 else None,
        "strategy": arguments.strategy,
    }


def _outcome(
    arguments: argparse.Namespace, shot: Any, last: np.ndarray, index: int | None, **style: Any
) -> Outcome:
    """Write the traces, and give the frames. Of a vector, both have only the component ``index``."""
    traces, frames = shot.traces, [*shot.snapshots, last]
    if index is not None:
        traces, frames = traces[..., index], [frame[index] for frame in frames]
    if arguments.traces:
        record = {
            "title": "Shot record",
            "dx": (shot.dt, 1),
            "axis_labels": ("time", "receiver"),
            "cmap": "gray",
        }
        write(Path(arguments.traces), [traces], record)
    return Outcome(iter(frames), style)


def wave(arguments: argparse.Namespace, frames: int) -> Outcome:
    velocity = own_or_built_in(arguments, cases.layers, (160, 320))
    options = _survey(arguments, frames, velocity, 10.0, require_material(velocity, "velocity", "wave"))
    shot = physics.wave(velocity, density=number_or_grid(arguments, "density", None), **options)
    return _outcome(arguments, shot, shot.u, None, title="Acoustic wave", label="pressure", dx=options["dx"])


def elastic(arguments: argparse.Namespace, frames: int) -> Outcome:
    vp = own_or_built_in(arguments, cases.layers, (160, 320))
    if vp.ndim != 2:
        raise ValueError(f"elastic needs a grid of 2 dimensions, not one of shape {vp.shape}.")
    vs = number_or_grid(arguments, "vs", vp / np.float32(3**0.5), needed_with_grid=True)
    density = number_or_grid(arguments, "density", 2000.0, needed_with_grid=True)
    slowest, fastest = require_material(vp, "speed vp", "elastic")
    slowest = float(np.min(vs, where=np.greater(vs, 0), initial=slowest))
    depth_axis = _depth_axis(arguments, vp)
    sides = ",".join("free/absorbing" if axis == depth_axis else "absorbing" for axis in (0, 1))
    options = _survey(arguments, frames, vp, 10.0, (slowest, fastest), depths=0.5, boundary=sides)
    index = component(arguments, depth_axis, 2)
    shot = physics.elastic(vp, vs, density, direction=arguments.direction, **options)
    style = {"title": "Elastic waves", "label": f"velocity along axis {index}", "dx": options["dx"]}
    return _outcome(arguments, shot, shot.velocity, index, **style)


def maxwell(arguments: argparse.Namespace, frames: int) -> Outcome:
    permittivity = own_or_built_in(arguments, cases.glass_rod, (200, 300))
    least, most = require_material(permittivity, "permittivity", "maxwell")
    speeds = LIGHT_SPEED / most**0.5, LIGHT_SPEED / min(least, 1) ** 0.5
    options = _survey(arguments, frames, permittivity, 1e-3, speeds, depths=0.52)
    direction = given(arguments, "direction", (0, 0, 1))
    index = component(arguments, int(np.argmax(np.abs(direction[:3]))), 3)
    shot = physics.maxwell(
        permittivity,
        conductivity=number_or_grid(arguments, "conductivity", 0.0),
        metal=read(arguments.mask, arguments, is_plane=False) != 0 if arguments.mask else None,
        direction=direction,
        **options,
    )
    style = {"title": "Electric field", "label": f"E{'xyz'[index]} (V/m)", "axis_labels": ("x (m)", "y (m)")}
    return _outcome(arguments, shot, shot.E, index, **style, dx=options["dx"])
