"""Checks of an argument's values."""

from typing import Any

import numpy as np

from tpuapps.core import Array


def require(holds: Any, error: Exception) -> None:
    """Raise `error` unless every element of `holds` is true."""
    if not (isinstance(holds, Array) and holds.traced) and not np.asarray(holds).all():
        raise error
