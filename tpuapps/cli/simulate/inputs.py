"""What the models of `tpuapps simulate` share: reading grids and options, and the outcome of a run."""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpuapps import physics

BOUNDARY_HELP = "periodic, neumann[:FLUX], dirichlet[:VALUE] or robin:H:AMBIENT"
_MOST_CASE_CELLS = 1 << 28


@dataclass
class Outcome:
    """The field as the run goes on, of which the last is the result, and how to draw it."""

    frames: Iterator[np.ndarray]
    style: dict[str, Any] = field(default_factory=dict)


def read(path: str, arguments: argparse.Namespace, *, is_plane: bool = True) -> np.ndarray:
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


def case_shape(arguments: argparse.Namespace, usual: tuple[int, int]) -> tuple[int, int]:
    shape = arguments.shape or usual
    if len(shape) != 2 or min(shape) < 8:
        raise ValueError(f"a built-in case needs --shape ROWS,COLUMNS of at least 8 each, not {shape}.")
    if math.prod(shape) > _MOST_CASE_CELLS:
        raise ValueError(
            f"--shape {shape} is over the limit of {_MOST_CASE_CELLS:,} cells for a built-in case."
        )
    return shape


def given(arguments: argparse.Namespace, name: str, usual: Any, *, needed_with_grid: bool = False) -> Any:
    value = getattr(arguments, name)
    if value is None and needed_with_grid and arguments.grid:
        raise ValueError(f"{arguments.model} on your own grid needs --{name}.")
    if name == "dx" and value is not None and len(value) == 1:
        return value[0]
    return usual if value is None else value


def parse_boundary(text: str, ndim: int) -> Any:
    """One condition, or one for each axis between commas, where LOW/HIGH gives the sides apart."""

    def condition(word: str) -> Any:
        name, *numbers = word.strip().lower().split(":")
        kinds: dict[str, Any] = {
            "dirichlet": physics.Dirichlet,
            "neumann": physics.Neumann,
            "robin": physics.Robin,
            "velocity": lambda *parts: physics.Dirichlet(parts),
        }
        try:
            return kinds[name](*map(float, numbers)) if numbers or name == "robin" else name
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"cannot read the boundary {word!r}. Use {BOUNDARY_HELP}.") from None

    axes = [[condition(word) for word in part.split("/")] for part in text.split(",")]
    axes = axes * ndim if len(axes) == 1 else axes
    return {axis: sides[0] if len(sides) == 1 else sides for axis, sides in enumerate(axes)}


def own_or_built_in(
    arguments: argparse.Namespace, case: Callable[[tuple[int, int]], np.ndarray], usual: tuple[int, int]
) -> np.ndarray:
    return (
        read(arguments.grid, arguments, is_plane=False)
        if arguments.grid
        else case(case_shape(arguments, usual))
    )


def number_or_grid(
    arguments: argparse.Namespace, name: str, usual: Any, *, needed_with_grid: bool = False
) -> Any:
    value = given(arguments, name, usual, needed_with_grid=needed_with_grid)
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return read(value, arguments, is_plane=False)


def component(arguments: argparse.Namespace, usual: int, count: int) -> int:
    index = given(arguments, "component", usual)
    if not 0 <= index < count:
        raise ValueError(f"--component must be from 0 to {count - 1}, not {index}.")
    return int(index)
