"""The grids of the command's built-in cases. Each fills any shape."""

from __future__ import annotations

import numpy as np


def _unit_square(shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    down, across = ((np.arange(size, dtype=np.float32) + 0.5) / size for size in shape)
    return down[:, None], across[None, :]


def hot_spots(shape: tuple[int, int]) -> np.ndarray:
    """A plate at 20 degrees, with a hot ring and a hot bar."""
    down, across = _unit_square(shape)
    ring = np.abs(np.hypot(down - 0.4, across - 0.4) - 0.22) < 0.07
    bar = (np.abs(down - 0.8) < 0.07) & (np.abs(across - 0.7) < 0.2)
    return np.where(ring | bar, 100, 20).astype(np.float32)


def four_cores(shape: tuple[int, int]) -> np.ndarray:
    """The watts in each cell of a chip whose four cores are unequally busy."""
    down, across = _unit_square(shape)
    density = np.full(shape, 30.0)
    for row, column, load in ((0.28, 0.28, 700), (0.28, 0.72, 250), (0.72, 0.28, 400), (0.72, 0.72, 550)):
        density += load * ((np.abs(down - row) < 0.13) & (np.abs(across - column) < 0.13))
    return density / density.size


def layers(shape: tuple[int, int]) -> np.ndarray:
    """Sound speeds in m/s, by depth and distance: water, a dipping layer, and a dome of salt."""
    down, across = _unit_square(shape)
    velocity = np.where(down > 0.2 + 0.15 * across, 2200, 1500)
    return np.where(down > 0.85 - 0.35 * np.exp(-(((across - 0.6) / 0.15) ** 2)), 4000, velocity).astype(
        np.float32
    )


def shear_layers(shape: tuple[int, int]) -> np.ndarray:
    """The vorticity of a jet along axis 1 with a slight wobble, whose two edges roll up."""
    down, across = _unit_square(shape)
    edges = 30 / np.cosh(30 * (down - 0.25)) ** 2 - 30 / np.cosh(30 * (down - 0.75)) ** 2
    return (edges - 0.1 * np.pi * np.cos(2 * np.pi * across)).astype(np.float32)


def _distance(shape: tuple[int, ...], down: float, across: float) -> np.ndarray:
    """From a point of the unit square, in units of the grid's height."""
    rows, columns = _unit_square((shape[0], shape[1]))
    return np.hypot(rows - down, (columns - across) * (shape[1] / shape[0]))


def glass_rod(shape: tuple[int, ...]) -> np.ndarray:
    """The relative permittivity of a rod seen end on."""
    return np.where(_distance(shape, 0.5, 0.5) < 0.22, 4, 1).astype(np.float32)


def two_charges(shape: tuple[int, int]) -> np.ndarray:
    """Opposite charges, left and right of the middle."""
    left, right = (np.exp(-((_distance(shape, 0.5, across) / 0.06) ** 2)) for across in (0.25, 0.75))
    return 1000 * (right - left)


def cylinder(shape: tuple[int, int]) -> np.ndarray:
    """An obstacle near the left. It is a little off centre, so that it soon sheds vortices."""
    return _distance(shape, 0.503, 0.2) < 0.08
