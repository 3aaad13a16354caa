"""NumPy's functions on device arrays."""

from tpuapps.core import *  # noqa: F403
