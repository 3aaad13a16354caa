"""Complex numbers in polar form."""

import math
from typing import Any

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy.support import placed


@placed
def angle(z: Any, deg: bool = False) -> Array:
    """The angle from the positive real axis, in radians or degrees.

    >>> print(angle([1j, -1], deg=True))
    [ 90. 180.]
    """
    z = core.asarray(z)
    radians = core.atan2(core.imag(z) if z.dtype.kind == "c" else 0, core.real(z))
    return radians * (180 / math.pi) if deg else radians
