"""Numbers among the arguments of a compiled function, which keep Python's meaning.

Arithmetic between them is noted, and done again by Python at each call. Only where a number meets an array
does it enter the program, as an argument in that array's dtype, so that another value compiles nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

import numpy as np

from tpuapps.core.array import OPERATORS, Array
from tpuapps.core.dispatch import current_trace, device_for, wrap
from tpuapps.core.errors import TracedValueError

_PLAIN = (int, float, complex, np.number, np.bool_)
# More than so many of one dtype travel as one vector.
_MOST_SINGLE = 32


class ValueNeeded(BaseException):
    """Python needs the values of the arguments at these positions, as for a `range`, a shape or an `if`."""

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


class Numbers:
    """The calculations on the numbers of one trace, and which of their results the program takes."""

    def __init__(self) -> None:
        # A function, its operands, and the type of its result. An operand is a constant or an earlier place.
        self._steps: list[tuple[Any, tuple[tuple[bool, Any], ...], type]] = []
        self._places: dict[Hashable, int] = {}
        self._taken: dict[np.dtype, dict[int, int]] = {}

    @property
    def key(self) -> Hashable:
        return tuple(self._places)

    def argument(self, position: int, value: Any) -> Number:
        self._steps.append((None, ((False, position),), type(value)))
        return Number(self, len(self._steps) - 1, value, frozenset([position]))

    def apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Number:
        value = function(*(x.value if isinstance(x, Number) else x for x in operands))
        sources = tuple((True, x.place) if isinstance(x, Number) else (False, x) for x in operands)
        place = self._places.setdefault((function, repr(sources)), len(self._steps))
        if place == len(self._steps):
            self._steps.append((function, sources, type(value)))
        positions = frozenset().union(*(x.positions for x in operands if isinstance(x, Number)))
        return Number(self, place, value, positions)

    def take(self, place: int, dtype: np.dtype) -> int:
        """Where the program finds this number among those of its dtype."""
        taken = self._taken.setdefault(dtype, {})
        return taken.setdefault(place, len(taken))

    def values(self, arguments: Mapping[int, Any]) -> list[Any]:
        """The number at each place."""
        values: list[Any] = []
        for function, sources, kind in self._steps:
            operands = [values[x] if is_place else x for is_place, x in sources]
            values.append(function(*operands) if function else arguments[operands[0]])
            if type(values[-1]) is not kind:
                raise ValueError("A number has changed its type.")
        return values

    def evaluate(self, arguments: Mapping[int, Any]) -> dict[str, Any] | None:
        """What the program takes. None if a result now has another type, as `10**-n` may, or is an error."""
        packed: dict[str, Any] = {}
        try:
            values = self.values(arguments)
            for dtype, places in self._taken.items():
                singles = [_converted(values[place], dtype) for place in places]
                packed[dtype.str] = singles if len(singles) <= _MOST_SINGLE else np.array(singles)
        except (ArithmeticError, ValueError):
            return None
        return packed


def _converted(value: Any, dtype: np.dtype) -> np.ndarray:
    if isinstance(value, float | complex) and dtype.char not in "dD":
        with np.errstate(over="ignore"):
            return np.asarray(value, dtype)
    return np.asarray(value, dtype)


class Number(Array):
    """A traced array without axes that also knows its value in this call, and how that came about."""

    __slots__ = ("numbers", "place", "positions", "value")

    def __init__(self, numbers: Numbers, place: int, value: Any, positions: frozenset[int]) -> None:
        dtype = np.dtype(np.int64) if type(value) is int else np.asarray(value).dtype
        super().__init__(
            None, device_for(), (), dtype, traced=True, weak=type(value) in (int, float, complex)
        )
        self.numbers, self.place, self.value, self.positions = numbers, place, value, positions

    @property
    def raw(self) -> Any:
        return self.converted(self.dtype).raw

    def converted(self, dtype: np.dtype) -> Array:
        trace = current_trace()
        if trace is not None and trace.recorder is not None:
            self.require_concrete()
        if trace is None or trace.builder is None:
            raise TracedValueError("An argument of a compiled function was used after that had returned.")
        _converted(self.value, dtype)  # an integer that does not fit is an error, as in NumPy
        return wrap(trace.builder.number(self.numbers.take(self.place, dtype), dtype), self.device)

    def require_concrete(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueNeeded(self.positions)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        self.require_concrete()

    __str__ = __repr__ = __format__ = __round__ = __floor__ = __ceil__ = __trunc__ = require_concrete
    __hash__ = require_concrete  # type: ignore[assignment]


def are_numbers(values: tuple[Any, ...]) -> bool:
    return all(isinstance(x, (*_PLAIN, Number)) for x in values)


def calculate(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of numbers, computed by Python."""
    traced = [x for x in operands if isinstance(x, Number)]
    return traced[0].numbers.apply(function, operands) if traced else function(*operands)


def _add_operator(symbol: str, reflected: bool) -> None:
    name = f"__{'r' * reflected}{symbol}__"
    function, on_arrays = getattr(operator, f"__{symbol}__"), getattr(Array, name)

    def method(self: Number, *others: Any) -> Any:
        if are_numbers(others):
            return calculate(function, *((*others, self) if reflected else (self, *others)))
        # A whole exponent decides how a power is computed, and whether it is allowed. `[0] * n` is a length.
        if (name == "__rpow__" and self.dtype.kind in "iu") or isinstance(others[0], list | tuple | str):
            self.require_concrete()
        return on_arrays(self, *others)

    setattr(Number, name, method)


for _symbol in (*OPERATORS, "pos"):
    _add_operator(_symbol, reflected=False)
    if hasattr(Array, f"__i{_symbol}__"):
        _add_operator(_symbol, reflected=True)
