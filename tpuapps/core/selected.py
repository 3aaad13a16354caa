"""`x[mask]` for a traced mask. Its length is unknown, so it keeps all of `x`, and the mask beside it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import checks
from tpuapps.core.array import OPERATORS, Array
from tpuapps.core.dispatch import ambient, current_trace, refusal

_REDUCTIONS = ("sum", "prod", "any", "all", "min", "max", "mean", "var", "std", "count_nonzero")
_LONG, _SLICES = 4096, 8


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise refusal(
        "The length of x[mask] depends on the mask's values. A compiled function can only reduce it, "
        "compute on its elements, or assign it through the same mask. Use tnp.where."
    )


def _empty(name: str, _: float) -> NoReturn:
    raise ValueError(f"zero-size array to reduction operation {name}imum which has no identity")


def _total(x: Array, axes: int) -> Array:
    """The sum over so many first axes. XLA fuses a choice into a sum of slices, but not into a reduction."""
    x = core.reshape(x, (math.prod(x.shape[:axes]), *x.shape[axes:]))
    if len(x) < _LONG:
        return core.sum(x, 0, x.dtype)
    size = len(x) // _SLICES
    folded = functools.reduce(core.add, (x[index * size : (index + 1) * size] for index in range(_SLICES)))
    return core.sum(folded, 0, x.dtype) + core.sum(x[_SLICES * size :], 0, x.dtype)


class Selected:
    """The elements of `values` where `mask`, which covers its first axes, is true."""

    __array_priority__ = 200

    def __init__(self, values: Array, mask: Array) -> None:
        self.values, self.mask, self.dtype = values, mask, values.dtype
        self.ndim = values.ndim - mask.ndim + 1

    @classmethod
    def of(cls, x: Array, mask: Array) -> Selected:
        if x.shape[: mask.ndim] != mask.shape:
            raise IndexError(f"boolean index of shape {mask.shape} did not match an array of shape {x.shape}")
        return cls(x.copy(), mask.copy())

    @property
    def size(self) -> Array:
        return self._count() * math.prod(self.values.shape[self.mask.ndim :])

    def _count(self) -> Array:
        narrowest = np.int32 if self.mask.size < 2**31 else np.int64
        return core.astype(_total(core.astype(self.mask, narrowest), self.mask.ndim), np.int64)

    def through(self, mask: Any, ndim: int) -> Array:
        """All the values, for use beside another selection, which has this mask and so many axes."""
        trace = current_trace()
        if not isinstance(mask, Array):
            _refuse()
        is_same = mask.raw is self.mask.raw or (
            trace is not None
            and trace.builder is not None
            and trace.builder.are_equal(mask.raw, self.mask.raw)
        )
        return self.values if is_same and ndim == self.ndim else _refuse()

    def map(self, function: Callable[..., Array], *operands: Any) -> Selected:
        """An elementwise function of selections, numbers, and arrays that are the same for every row."""

        def spread(x: Any) -> Any:
            if isinstance(x, Selected):
                return x.through(self.mask, self.ndim)
            return x if np.ndim(x) < self.ndim else _refuse()

        values = [*map(spread, operands)]
        if function.__name__ in ("pow", "power") and isinstance(operands[1], Selected):
            # An exponent that is not selected must not be refused for being negative.
            mask = core.reshape(self.mask, self.mask.shape + (1,) * (self.ndim - 1))
            values[1] = core.where(mask, values[1], np.ones((), values[1].dtype))
        return Selected(function(*values), self.mask)

    def reduce(self, name: str, axis: int | None = None, *, ddof: float = 0, **options: Any) -> Array:
        if options or axis not in (None, 0, -self.ndim) or not self.values.size:
            _refuse()
        x, tnp = self.values, ambient.namespace
        axes = tuple(range(x.ndim if axis is None else self.mask.ndim))
        mask = core.reshape(self.mask, self.mask.shape + (1,) * (self.ndim - 1))
        count = self.size if axis is None else self._count()
        if name in ("mean", "var", "std"):
            dtype = core.result_type(x.dtype, 1.0)
            x = core.astype(x, np.result_type(dtype, np.float32))
            result = _total(core.where(mask, x, 0), len(axes)) / core.astype(count, x.real.dtype)
            if name != "mean":
                squares = _total(core.where(mask, core.abs(x - result) ** 2, 0), len(axes))
                result = squares / core.astype(core.maximum(count - ddof, 0), squares.dtype)
                dtype = np.empty(0, dtype).real.dtype
            return core.astype(core.sqrt(result) if name == "std" else result, dtype)
        neutral: Any = np.array(name in ("prod", "all", "min"), x.dtype)
        if name in ("min", "max"):
            checks.require(count > 0, 0, _empty, name)
            if x.dtype.kind in "iu":
                neutral = getattr(np.iinfo(x.dtype), "max" if name == "min" else "min")
            elif x.dtype != bool:
                neutral = math.inf if name == "min" else -math.inf
        return getattr(tnp, name)(core.where(mask, x, neutral), axes)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The function of `tpuapps.numpy` with this name."""
        name = {"amin": "min", "amax": "max"}.get(name, name)
        if name in _REDUCTIONS and args[0] is self and len(args) < 3:
            return self.reduce(name, *args[1:], **kwargs)
        function = getattr(ambient.namespace, name, None)
        arity = 3 if name in ("where", "clip") else getattr(function, "nin", None)
        if kwargs or function is None or len(args) != arity:
            _refuse()
        return self.map(function, *args)

    def astype(self, dtype: Any) -> Selected:
        return Selected(core.astype(self.values, dtype), self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.call(ufunc.__name__, args, kwargs) if method == "__call__" else _refuse()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.call(function.__name__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS:
            return lambda *args, **kwargs: self.call(name, (self, *args), kwargs)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        _refuse()

    __array__ = __len__ = __iter__ = __bool__ = __getitem__ = __setitem__ = __float__ = __int__ = _refuse
    __matmul__ = __rmatmul__ = _refuse


def _add_operators(symbol: str, name: str) -> None:
    def forward(self: Selected, *others: Any) -> Selected:
        return self.map(getattr(core, name), self, *others)

    def in_place(self: Selected, other: Any) -> Selected:
        result = forward(self, other)
        if not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise TypeError(f"Cannot cast the {result.dtype} result of {name} to {self.dtype}. Use astype.")
        self.values = core.astype(result.values, self.dtype)
        return self

    setattr(Selected, f"__{symbol}__", forward)
    if hasattr(Array, f"__i{symbol}__"):
        setattr(Selected, f"__r{symbol}__", lambda self, other: self.map(getattr(core, name), other, self))
        setattr(Selected, f"__i{symbol}__", in_place)


for _symbol, _name in OPERATORS.items():
    _add_operators(_symbol, _name)
