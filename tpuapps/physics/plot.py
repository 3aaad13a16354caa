"""Pictures and animations of fields."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tpuapps.core.optional import require
from tpuapps.outputs import check_output, format_suffix, open_output, replacing
from tpuapps.physics.grid.checks import positive_number, spacing_of

MAX_FRAME_SIDE = 1024  # an animation keeps every n-th cell of a longer axis: a screen shows no more


def plot(
    field: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    dx: float | Sequence[float] | None = None,
    title: str | None = None,
    label: str | None = None,
    axis_labels: Sequence[str] | None = None,
    cmap: str | None = None,
    limits: tuple[float, float] | None = None,
    ax: Any = None,
) -> Any:
    """Draw a field, save it to ``path`` if one is given, and return the matplotlib figure.

    One dimension gives a curve. Two give an image with axis 0 running down, as the array prints; three give
    the middle slice across the last axis. A field of both signs is coloured symmetrically about zero.
    ``label`` names the values, ``axis_labels`` the array's axes, and ``limits`` fixes the range of values.

    >>> figure = plot(np.eye(8), dx=0.5, title="A diagonal", label="K")
    >>> figure.axes[0].get_title()
    'A diagonal'
    """
    values = _visible_part(field, "physics.plot")
    spacing = None if dx is None else spacing_of(dx, np.ndim(field), "physics.plot")
    axes = ax if ax is not None else _new_axes(values.shape, spacing)
    _draw(axes, values, spacing, label, axis_labels, cmap, limits or _limits([values]))
    axes.set_title(title or "")
    if isinstance(path, str | os.PathLike):
        if not format_suffix(path):  # as matplotlib does
            path = f"{os.fspath(path)}.{require('matplotlib').rcParams['savefig.format']}"
        with open_output(path, "wb") as stream:
            axes.figure.savefig(stream, format=format_suffix(path)[1:])
    elif path is not None:  # an open file
        axes.figure.savefig(path)
    return axes.figure


def animate(
    frames: Iterable[Any],
    path: str | os.PathLike[str] | None = None,
    *,
    fps: float = 12,
    dx: float | Sequence[float] | None = None,
    title: str | None = None,
    label: str | None = None,
    axis_labels: Sequence[str] | None = None,
    cmap: str | None = None,
    limits: tuple[float, float] | None = None,
) -> Any:
    """Animate fields on one colour scale, save them to ``path`` (a GIF), and return matplotlib's animation.

    ``frames`` holds fields, or the ``(step, field)`` pairs of :func:`trajectory`. The other arguments are
    those of :func:`plot`. In a notebook, ``IPython.display.HTML(movie.to_jshtml())`` plays the result.

    >>> movie = animate([np.eye(4), np.eye(4)[::-1]], fps=2)
    >>> "<script" in movie.to_jshtml()
    True
    """
    fps = positive_number(fps, "fps", "physics.animate")
    captions = []
    pictures = []
    for frame in frames:
        paired = isinstance(frame, tuple) and len(frame) == 2 and np.isscalar(frame[0])
        field = frame[1] if paired else frame
        values = _visible_part(field, "physics.animate")
        strides = [-(-size // MAX_FRAME_SIDE) if values.ndim == 2 else 1 for size in values.shape]
        pictures.append(values[tuple(slice(None, None, stride) for stride in strides)].copy())
        captions.append(", ".join(filter(None, [title, f"step {frame[0]}" if paired else None])))
        if pictures[-1].shape != pictures[0].shape:
            raise ValueError(f"physics.animate: frame {len(pictures) - 1} differs in shape from the first.")
    if not pictures:
        raise ValueError("physics.animate: there are no frames. Pass a list of fields or a trajectory.")
    spacing = spacing_of(1.0 if dx is None else dx, np.ndim(field), "physics.animate")
    spacing = tuple(length * stride for length, stride in zip(spacing, strides, strict=False))
    axes = _new_axes(pictures[0].shape, spacing)
    artist = _draw(axes, pictures[0], spacing, label, axis_labels, cmap, limits or _limits(pictures))

    def show(index: int) -> None:
        (artist.set_data if pictures[index].ndim == 2 else artist.set_ydata)(pictures[index])
        axes.set_title(captions[index])

    # Laying the figure out once keeps the axes from moving between frames.
    show(len(pictures) - 1)
    axes.figure.draw_without_rendering()
    axes.figure.set_layout_engine("none")
    movie = require("matplotlib.animation").FuncAnimation(
        axes.figure, show, len(pictures), interval=1000 / fps
    )
    if path is not None:
        check_output(path)
        with replacing(path) as draft:
            movie.save(draft, writer="pillow" if draft.suffix.lower() == ".gif" else None, fps=fps)
    return movie


def _visible_part(field: Any, operation: str) -> np.ndarray:
    if isinstance(field, tuple):
        raise TypeError(f"{operation}: a tuple of fields was given. Pass the one field to draw.")
    values = np.asarray(field)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{operation}: cannot draw {values.dtype} values. Pass an array of real numbers.")
    if not 1 <= values.ndim <= 3 or values.size == 0:
        raise ValueError(f"{operation}: cannot draw shape {values.shape}. Pass a grid of 1 to 3 dimensions.")
    return values[:, :, values.shape[2] // 2] if values.ndim == 3 else values


def _limits(pictures: Sequence[np.ndarray]) -> tuple[float, float]:
    finite = [values[np.isfinite(values)].astype(float) for values in pictures]
    finite = [values for values in finite if values.size] or [np.zeros(1)]
    low = min(values.min() for values in finite)
    high = max(values.max() for values in finite)
    if min(-low, high) > 0.05 * max(-low, high):
        largest = max(-low, high)
        if pictures[0].ndim == 2:
            # A point source would otherwise leave the waves around it invisible.
            largest = np.median([np.percentile(np.abs(values), 99.5) for values in finite]) or largest
        return -largest, largest
    return (low, high) if low < high else (low - 0.5, high + 0.5)


def _proportion(shape: tuple[int, ...], spacing: Sequence[float] | None) -> float | None:
    """Height over width of an image drawn to scale; ``None`` where that would give a sliver."""
    if len(shape) == 1:
        return None
    ratio = shape[0] / shape[1] * (spacing[0] / spacing[1] if spacing else 1)
    return ratio if 0.2 <= ratio <= 2 else None


def _new_axes(shape: tuple[int, ...], spacing: Sequence[float] | None) -> Any:
    # A bare Figure needs no display and leaves pyplot's state alone.
    proportion = _proportion(shape, spacing) or 0.75
    width = 4.2 / max(proportion, 0.5) ** 0.7
    figure = require("matplotlib.figure").Figure((width + 1.6, width * proportion + 0.8), layout="compressed")
    return figure.add_subplot()


def _draw(
    axes: Any,
    values: np.ndarray,
    spacing: Sequence[float] | None,
    label: str | None,
    axis_labels: Sequence[str] | None,
    cmap: str | None,
    limits: tuple[float, float],
) -> Any:
    names = axis_labels or ("axis 0", "axis 1")
    steps = spacing or (1.0, 1.0)
    low, high = limits
    if values.ndim == 1:
        margin = 0.05 * (high - low)
        axes.set(xlabel=names[0], ylabel=label or "", ylim=(low - margin, high + margin))
        return axes.plot(np.arange(values.size) * steps[0], values)[0]
    height, width = (size * step for size, step in zip(values.shape, steps, strict=False))
    image = axes.imshow(
        values,
        cmap=cmap or ("RdBu_r" if low == -high else "inferno"),
        vmin=low,
        vmax=high,
        extent=(-steps[1] / 2, width - steps[1] / 2, height - steps[0] / 2, -steps[0] / 2),
        aspect="equal" if _proportion(values.shape, spacing) else "auto",
    )
    axes.set(ylabel=names[0], xlabel=names[1])
    axes.figure.colorbar(image, ax=axes, label=label or "")
    return image
