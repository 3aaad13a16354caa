"""Formulae that several suites use."""

import math
from typing import Any

import numpy as np
import scipy.special

import tpuapps.numpy as tnp


def black_scholes(xp: Any, spot: Any, strike: Any, years: Any, rate: Any, volatility: Any) -> tuple[Any, Any]:
    """The prices of European calls and puts."""
    erf = scipy.special.erf if xp is np else tnp.erf

    def normal_cdf(x: Any) -> Any:
        return 0.5 + 0.5 * erf(x * math.sqrt(0.5))

    spread = volatility * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * xp.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d1 - spread)
    return call, call - spot + discounted


def rodinia_step(temp: np.ndarray, power: np.ndarray, *, side: float, dt: float) -> np.ndarray:
    """One step of HotSpot or HotSpot3D on a square chip, in NumPy, with Rodinia's constants."""
    cell, thickness, conductivity = side / len(temp), 0.0005, 100
    capacitance = 0.5 * 1.75e6 * thickness * cell**2
    sideways = 2 * conductivity * thickness
    vertical = conductivity * cell**2 / thickness * (temp.shape[2] if temp.ndim == 3 else 1)
    flow = power + (80 - temp) * vertical
    for axis in range(temp.ndim):
        ends = {"prepend": temp.take([0], axis), "append": temp.take([-1], axis)}
        flow += np.diff(temp, 2, axis, **ends) * (vertical if axis == 2 else sideways)
    return temp + dt / capacitance * flow


RODINIA_DT = 0.001 * 0.5 * 0.0005 * 1.75e6 / 3e6
