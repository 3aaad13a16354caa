"""Rodinia's HotSpot: the temperature of a chip, from the power of its cells."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.physics.grid import checks
from tpuapps.physics.grid.correlation import check_precision
from tpuapps.physics.grid.edges import parse_mode
from tpuapps.physics.grid.ghosts import neighbour_offsets
from tpuapps.physics.models.potentials.elliptic import Elliptic, elliptic_operation, solve
from tpuapps.physics.stepping.evolution import Evolution, encode
from tpuapps.physics.stepping.evolve import advance, stepping_operation
from tpuapps.runtime import explainable
from tpuapps.runtime.labels import require_aligned

# Rodinia's constants: the share of the heat capacity that it fits, and the warming in one step at peak power.
_FITTING_FACTOR = 0.5
_PEAK_POWER_DENSITY = 3.0e6
_KELVIN_PER_STEP = 0.001


@dataclass(frozen=True)
class Chip:
    """The conductances of a cell, in W/K, to its neighbours along each axis and to the ambient."""

    conductances: tuple[float, ...]
    cooling: float
    cell_volume: float

    @classmethod
    def of(
        cls, shape: tuple[int, ...], chip_size: Any, thickness: Any, conductivity: Any, operation: str
    ) -> Chip:
        if len(shape) < 2 or 0 in shape:
            raise ValueError(
                f"{operation}: a chip is (rows, columns) or (rows, columns, layers), not {shape}."
            )
        if np.shape(chip_size) != (2,):
            raise ValueError(f"{operation}: chip_size must be (height, width) in metres, not {chip_size!r}.")
        lengths = [checks.positive_number(length, "chip_size", operation) for length in chip_size]
        height, width = lengths[0] / shape[0], lengths[1] / shape[1]
        thickness = checks.positive_number(thickness, "thickness", operation)
        conductivity = checks.parameter(conductivity, "conductivity", operation)
        sheet = 2 * conductivity * thickness
        cooling = conductivity * width * height / thickness * (shape[2] if len(shape) == 3 else 1)
        conductances = (sheet * width / height, sheet * height / width, cooling)
        return cls(conductances[: len(shape)], cooling, thickness * width * height)


def _example_power() -> np.ndarray:
    return np.random.default_rng(0).random((8, 6), np.float32)


def _example() -> Evolution:
    power = _example_power()
    chip = Chip.of(power.shape, (0.016, 0.016), 0.0005, 100.0, "physics.hotspot")
    return _encode(320 + power, power, chip, 1e-2, 80.0, steps=5, strategy="shift")


HOTSPOT = stepping_operation("physics.hotspot", _example)
HOTSPOT_STEADY = elliptic_operation(
    "physics.hotspot_steady",
    lambda: _balance(_example_power(), Chip.of((8, 6), (0.016, 0.016), 0.0005, 100.0, ""), 80.0),
)


@explainable
def hotspot(
    temp: Any,
    power: Any,
    *,
    steps: int,
    dt: float | None = None,
    ambient: float = 318.15,
    chip_size: Sequence[float] = (0.016, 0.016),
    thickness: float = 0.0005,
    conductivity: float = 100.0,
    heat_capacity: float = 1.75e6,
    precision: str | None = None,
    strategy: str = "auto",
) -> Any:
    """A chip's temperature after ``steps`` steps, from that at the start and each cell's ``power`` in watts.

    The grids are (rows, columns), or (rows, columns, layers) for HotSpot3D. The defaults, in SI units, are
    Rodinia's, with the time step of its CUDA version. The ambient is 45 °C in kelvin; give ``ambient=80`` for
    Rodinia's own results.

    >>> hotspot(np.full((2, 2), 300.0), np.full((2, 2), 5.0), steps=1000, ambient=300).round(3)
    array([[300.025, 300.025],
           [300.025, 300.025]])
    """
    name = "physics.hotspot"
    require_aligned(name, temp=temp, power=power)
    given, temp = temp, checks.as_grid(temp, "temp", name)
    power = checks.as_coefficient(power, "power", tuple(temp.shape), name)
    chip = Chip.of(tuple(temp.shape), chip_size, thickness, conductivity, name)
    check_precision(precision, name)
    heat_capacity = _FITTING_FACTOR * checks.parameter(heat_capacity, "heat_capacity", name)
    capacitance = heat_capacity * chip.cell_volume
    limit = 2 * capacitance / (4 * sum(chip.conductances) + chip.cooling)
    if dt is None and checks.is_traced(limit):
        raise ValueError(f"{name}: the chip's material is being traced, so it sets no time step. Give dt.")
    if dt is None:
        dt = _KELVIN_PER_STEP * heat_capacity * thickness / _PEAK_POWER_DENSITY
        if dt > limit:
            warnings.warn(
                f"{name}: Rodinia's step of {dt:.5g} s is unstable on a grid of shape {temp.shape}, "
                f"so the step is {0.9 * limit:.5g} s. Give dt to choose it.",
                stacklevel=3,
            )
            dt = 0.9 * limit
    dt = checks.positive_number(dt, "dt", name)
    checks.require_stable(dt, limit, name)
    problem = _encode(
        temp,
        power,
        chip,
        dt / capacitance,
        checks.parameter(ambient, "ambient", name, signed=True),
        steps=checks.whole_number(steps, "steps", name),
        strategy=strategy,
        precision=precision,
    )
    return checks.with_labels(advance(HOTSPOT, problem, strategy)[0], given)


def _encode(
    temp: Any, power: Any, chip: Chip, kelvin_per_watt: float, ambient: float, **options: Any
) -> Evolution:
    def warm(temp: Any, power: Any) -> Any:
        here = (0,) * temp.ndim
        watts = (power if isinstance(power, float) else power[here]) + chip.cooling * (ambient - temp[here])
        for axis, conductance in enumerate(chip.conductances):
            before, after = (temp[offset] - temp[here] for offset in neighbour_offsets(axis, temp.ndim))
            watts = watts + conductance * (before + after)
        return temp[here] + kelvin_per_watt * watts

    edges = parse_mode("nearest", 0.0, len(temp.shape), "physics.hotspot")
    return encode([temp], warm, [power], edges, edges, dtype=checks.solver_dtype(temp.dtype), **options)


@explainable
def hotspot_steady(
    power: Any,
    *,
    ambient: float = 318.15,
    chip_size: Sequence[float] = (0.016, 0.016),
    thickness: float = 0.0005,
    conductivity: float = 100.0,
    strategy: str = "auto",
) -> Any:
    """The temperature at which :func:`hotspot` settles, found directly.

    >>> hotspot_steady(np.full((2, 2), 64.0), ambient=300).round(3)
    array([[305., 305.],
           [305., 305.]])
    """
    name = "physics.hotspot_steady"
    given, power = power, checks.as_grid(power, "power", name)
    conductivity = checks.parameter(conductivity, "conductivity", name)
    ambient = checks.parameter(ambient, "ambient", name, signed=True)
    if checks.is_traced(conductivity) or checks.is_traced(ambient):
        # The solver's eigenvalues must be known, and the rise is inverse to the conductivity.
        unit = Chip.of(tuple(power.shape), chip_size, thickness, 1.0, name)
        rise = solve(HOTSPOT_STEADY, _balance(power, unit, 0.0), strategy)
        return (ambient + rise / conductivity).astype(rise.dtype)
    chip = Chip.of(tuple(power.shape), chip_size, thickness, conductivity, name)
    return checks.with_labels(solve(HOTSPOT_STEADY, _balance(power, chip, ambient), strategy), given)


def _balance(power: Any, chip: Chip, ambient: float) -> Elliptic:
    """Power in equals heat out: ``(cooling - conduction) (temperature - ambient) = power``."""
    edges = parse_mode("reflect", 0.0, len(power.shape), "physics.hotspot_steady")
    return Elliptic(power, None, edges, tuple(-g for g in chip.conductances), chip.cooling, ambient)
