"""Protocols for arrays that are read or written a region at a time, such as arrays on disk."""

from typing import Any, Protocol, runtime_checkable

import numpy as np

Region = tuple[slice, ...]


@runtime_checkable
class Source(Protocol):
    """Gives any rectangular region of itself. NumPy arrays, memory maps and `Array` qualify."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, region: Any, /) -> Any: ...


@runtime_checkable
class Sink(Protocol):
    """Takes any rectangular region of itself."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __setitem__(self, region: Any, values: Any, /) -> None: ...
