"""From the arguments that all filters share to their passes, and from these to a result."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tpuapps import core
from tpuapps.core import tree
from tpuapps.core.tapes import adopted
from tpuapps.core.tiles import Sink
from tpuapps.physics.filters.problem import Filter, Pass
from tpuapps.physics.filters.strategies import FILTER
from tpuapps.physics.grid.checks import MaxNorm, is_traced
from tpuapps.physics.grid.correlation import check_precision
from tpuapps.physics.grid.edges import MODES, parse_mode
from tpuapps.runtime import as_source, like_inputs
from tpuapps.runtime.labels import require_aligned
from tpuapps.runtime.tiling.sinks import open_sink

Mode = str | Sequence[str]
Axes = int | Sequence[int] | None


def in_scipy(name: str, field: np.ndarray, **arguments: Any) -> np.ndarray:
    from scipy import ndimage

    return getattr(ndimage, name)(field, **arguments)


class FilterCall:
    """The arguments that all filters have, checked, and the way from their passes to a result."""

    def __init__(
        self, name: str, input: Any, output: Any, cval: Any, precision: str | None, strategy: str
    ) -> None:
        self.name = name
        self.operation = f"physics.{name}"
        require_aligned(self.operation, input=input, output=output)
        self._input = input
        self.field = as_source(input)
        if self.field.dtype.kind not in "biufc" or self.field.dtype == np.float16:
            raise TypeError(
                f"{self.operation} does not filter {self.field.dtype} values. Convert them to float32."
            )
        check_precision(precision, self.operation)
        self.ndim = len(self.field.shape)
        self.output = output
        self.cval = cval
        self.precision = precision
        self.strategy = strategy

    def axes(self, axes: Axes) -> tuple[int, ...]:
        return tuple(range(self.ndim)) if axes is None else normalize_axis_tuple(axes, self.ndim, "axes")

    def per_axis(self, value: Any, name: str, count: int) -> list[Any]:
        values = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * count
        if len(values) != count:
            raise ValueError(f"{self.operation}: {name} has {len(values)} entries for {count} axes.")
        return values

    def weights(self, weights: Any, ndim: int) -> np.ndarray:
        if ndim == self.ndim > 1:
            require_aligned(self.operation, input=self._input, weights=weights)
        leaves = tree.flatten(weights := adopted(weights))[0]
        array: Any = core.asarray(weights) if any(map(is_traced, leaves)) else np.asarray(weights)
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"{self.operation}: the weights must be numbers, but their dtype is {array.dtype}."
            )
        if array.ndim != ndim or array.size == 0:
            raise ValueError(
                f"{self.operation}: weights of shape {array.shape} need {ndim} axes, none empty."
            )
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)

    def correlation(
        self, weights: np.ndarray, axes: Sequence[int], origins: Sequence[int], mode: Mode, **kind: Any
    ) -> Pass:
        """A pass whose weights have an axis for each of ``axes``, which ascend."""
        shape, centre = [1] * self.ndim, [0] * self.ndim
        for axis, size, origin in zip(axes, weights.shape, origins, strict=True):
            if not isinstance(origin, numbers.Integral) or not -(size // 2) <= int(origin) <= (size - 1) // 2:
                raise ValueError(
                    f"{self.operation}: invalid origin {origin!r}. "
                    f"For {size} weights it must be a whole number from {-(size // 2)} to {(size - 1) // 2}."
                )
            shape[axis], centre[axis] = size, size // 2 + int(origin)
        if not isinstance(mode, str):
            raise ValueError(f"{self.operation}: mode must be one name, such as 'reflect', not {mode!r}.")
        edges = parse_mode(mode, self.cval, self.ndim, self.operation)
        if is_traced(weights):  # the stand-ins are not zero, whole, positive or symmetric, which are special
            kind["traced"] = weights.reshape(shape)
            weights = -np.pi * np.arange(1, weights.size + 1, dtype=weights.dtype)
        return Pass(weights.reshape(shape), tuple(centre), edges, **kind)

    def line(self, weights: Any, axis: int, mode: Mode, origin: int = 0, divisor: int = 1) -> Pass:
        return self.correlation(
            self.weights(weights, 1), [axis], [origin], mode, is_line=True, divisor=divisor
        )

    def _dtype(self, passes: Sequence[Pass]) -> np.dtype:
        is_complex = self.field.dtype.kind == "c" or any(one.weights.dtype.kind == "c" for one in passes)
        if np.iscomplexobj(self.cval) and self.field.dtype.kind != "c":
            raise ValueError(f"{self.operation}: cval={self.cval} is complex, but the input is real.")
        if isinstance(self.output, str) and self.output in MODES:
            raise TypeError(
                f"{self.operation}: output takes a dtype or an array. Write mode={self.output!r}."
            )
        if self.output is None:
            return np.promote_types(self.field.dtype, np.complex64) if is_complex else self.field.dtype
        dtype = np.dtype(self.output.dtype if self._is_sink else self.output).newbyteorder("=")
        if dtype.kind not in ("c" if is_complex else "biufc") or dtype == np.float16:
            raise TypeError(f"{self.operation}: output cannot be {dtype} for this input and these weights.")
        return dtype

    @property
    def _is_sink(self) -> bool:
        return isinstance(self.output, Sink) and not isinstance(self.output, type | np.dtype)

    def run(self, passes: Sequence[Pass], /, **arguments: Any) -> Any:
        """Filter by ``passes``. ``arguments`` are what SciPy's function of the same name would need."""
        field, shape = self.field, tuple(self.field.shape)
        dtype = self._dtype(passes)
        passes = passes or [
            self.correlation(np.ones([1] * self.ndim), range(self.ndim), [0] * self.ndim, "wrap")
        ]
        values = [
            field,
            *(one.weights if one.traced is None else one.traced for one in passes),
            *(pair[0].value for one in passes for pair in one.edges),
        ]
        reference: Callable[..., np.ndarray] = functools.partial(
            in_scipy, self.name, cval=self.cval, **arguments
        )
        adds = self.name.endswith("laplace")
        is_forced = self.strategy != "auto"
        with open_sink(
            self.operation, self.output if self._is_sink else None, shape, dtype, inputs=[field]
        ) as sink:
            max_norm = MaxNorm(values, trusts_traced=is_forced)
            problem = Filter(
                field, tuple(passes), adds, dtype, max_norm, reference, self.precision, is_forced, sink
            )
            if 0 in shape or not shape:
                result = reference(np.asarray(field), output=dtype if sink is None else sink)
            else:
                result = FILTER.run(problem, self.strategy)
        return like_inputs(result, field) if sink is None else self.output
