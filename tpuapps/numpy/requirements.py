"""Checks of an argument's values."""

from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, checks


def _fail(kind: type[Exception], message: str, _: float) -> None:
    raise kind(message)


def require(holds: Any, error: Exception) -> None:
    """Raise `error` unless every element of `holds` is true. Under `ta.jit`, once the program has run."""
    if isinstance(holds, Array) and holds.traced:
        checks.require(core.all(holds), 0.0, _fail, type(error), str(error))
    elif not np.asarray(holds).all():
        raise error
