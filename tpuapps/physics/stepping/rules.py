"""Update rules: ``@stencil``, and recording a rule as a program."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dispatch import NotPointwiseError
from tpuapps.core.errors import TracedValueError
from tpuapps.core.recording import IDENTITIES, Formula, Node, recording
from tpuapps.physics.grid.checks import is_traced
from tpuapps.runtime.tracing.watching import Watch

Offset = tuple[int, ...]


class Stencil:
    """An update rule made by :func:`stencil`. Calling it calls the function, so one rule can use another."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<stencil {getattr(self.function, '__name__', self.function)}>"


def stencil(function: Callable[..., Any]) -> Stencil:
    """Mark a function as the update rule of one cell, for :func:`evolve` and :func:`trajectory`.

    The function gets the fields and then ``args``. ``u[0, 0]`` is the cell itself and ``u[1, 0]`` its
    neighbour along axis 0. It returns the cell's next value, or a tuple of them for coupled fields. It may
    use arithmetic and the elementwise functions of ``tpuapps.numpy``, and it is called once for a whole run.

    >>> from tpuapps import physics
    >>> @physics.stencil
    ... def drift(u):
    ...     return u[-1]
    >>> physics.evolve([1.0, 0.0, 0.0, 0.0], drift, steps=2, mode="wrap")
    array([0., 0., 1., 0.])
    """
    if not callable(function):
        raise TypeError(
            f"physics.stencil needs a function, not {function!r}. Write @physics.stencil above one."
        )
    return Stencil(function)


class Neighbours:
    """What a rule gets for an array: indexing gives the value at an offset from the cell."""

    def __init__(self, position: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._position = position
        self.shape = shape
        self.ndim = len(shape)
        self.dtype = dtype

    def __getitem__(self, offset: Any) -> Array:
        steps = offset if isinstance(offset, tuple) else (offset,)
        if len(steps) != self.ndim or not all(isinstance(step, numbers.Integral) for step in steps):
            raise ValueError(
                f"A stencil on a grid of shape {self.shape} needs {self.ndim} whole-number offsets, "
                f"as in {self._example}, but got {offset!r}."
            )
        return Node.input("tap", self, array=self._position, offset=tuple(map(int, steps))).placeholder()

    @property
    def _example(self) -> str:
        return f"u[{', '.join('0' * self.ndim)}]"

    def _needs_offset(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"In a stencil, an array is read at an offset from the cell: write {self._example}, not u."
        )

    __array__ = __iter__ = __neg__ = __pow__ = __lt__ = __gt__ = __le__ = __ge__ = _needs_offset
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _needs_offset
    # Python's defaults for these would give one answer for the whole grid, and no error.
    __eq__ = __ne__ = __bool__ = _needs_offset


class Program(Formula):
    """A rule without its numbers, so that changing one compiles nothing.

    An input is a ``"number"``, or a ``"tap"`` of an array at an offset. The first arrays are the fields.
    """

    @functools.cached_property
    def taps(self) -> list[tuple[int, Offset]]:
        taps = [dict(step.parameters) for step in self.instructions if step.name == "tap"]
        return [(tap["array"], tap["offset"]) for tap in taps]

    def radius(self, array: int, ndim: int) -> tuple[int, ...]:
        offsets = [offset for position, offset in self.taps if position == array]
        return tuple(max((abs(offset[axis]) for offset in offsets), default=0) for axis in range(ndim))

    def reads_corners(self, array: int) -> bool:
        return any(position == array and np.count_nonzero(offset) > 1 for position, offset in self.taps)

    @functools.cached_property
    def varies(self) -> list[bool]:
        """For each instruction, whether its value changes from step to step."""
        flags: list[bool] = []
        for step in self.instructions:
            reads_field = step.name == "tap" and dict(step.parameters)["array"] < len(self.results)
            flags.append(reads_field or any(flags[operand] for operand in step.operands))
        return flags


@dataclass(frozen=True, eq=False)
class Rule:
    """A recorded rule: its program, its numbers by dtype, and the arrays that it reads beside the fields."""

    program: Program
    numbers: dict[str, np.ndarray]
    coefficients: tuple[Any, ...]


def record(
    function: Callable[..., Any], fields: int, args: Sequence[Any], shape: tuple[int, ...], dtype: np.dtype
) -> Rule:
    """Call a rule once. It reads the arrays in ``args`` by offset, and gets other values as they are."""
    coefficients: list[Any] = []
    arguments: list[Any] = [Neighbours(position, shape, dtype) for position in range(fields)]
    for value in args:
        if len(getattr(value, "shape", ())) == len(shape):
            arguments.append(Neighbours(fields + len(coefficients), shape, coefficient_dtype(value, dtype)))
            coefficients.append(value)
        else:
            arguments.append(value)
    name = getattr(function, "__name__", "the rule")
    watch = Watch(function, args, minds_elements=False)
    with recording():
        try:
            returned = function(*arguments)
            results = [_as_field(value, name, shape, dtype) for value in _unpack(returned, fields, name)]
        except NotPointwiseError as error:
            raise TypeError(
                f"The stencil {name} uses {error}, which is not elementwise. "
                "Read neighbours by their offsets."
            ) from None
        except TracedValueError as error:
            raise TypeError(
                f"The stencil {name} asks for a cell's value, but it is recorded once for all cells. "
                "Use tnp.where in place of `if`, and tpuapps.numpy's functions in place of math's or NumPy's."
            ) from error
    watch.require_no_draws(f"The stencil {name}", "Pass an array of noise in args.")
    numbers: dict[str, list[Any]] = {}

    def capture(array: Any) -> Node:
        if array.size == 1 and not is_traced(array):
            values = numbers.setdefault(array.dtype.name, [])
            values.append(np.asarray(array).reshape(()))
            return Node.input("number", array, dtype=array.dtype.name, index=len(values) - 1)
        # An array that the rule took from its surroundings is a coefficient, read at the cell itself.
        coefficients.append(array.reshape((1,) * (len(shape) - array.ndim) + array.shape))
        tap = Node.input("tap", array, array=fields + len(coefficients) - 1, offset=(0,) * len(shape))
        if coefficient_dtype(array, dtype) == array.dtype:
            return tap
        return Node("astype", (tap,), (("dtype", array.dtype),), tap.shape, array.dtype)

    nodes = [result.raw if isinstance(result.raw, Node) else result for result in results]
    program = Program.of(nodes, capture, skip=IDENTITIES)
    return Rule(
        program, {name: np.array(values, name) for name, values in numbers.items()}, tuple(coefficients)
    )


def coefficient_dtype(array: Any, field_dtype: np.dtype) -> np.dtype:
    """Masks stay masks. Other arrays take the field's precision, so that they do not widen it."""
    if array.dtype.kind in "bc":
        return np.dtype(bool) if array.dtype.kind == "b" else np.promote_types(field_dtype, np.complex64)
    return np.finfo(field_dtype).dtype


def _unpack(returned: Any, fields: int, name: str) -> Sequence[Any]:
    results = returned if isinstance(returned, (tuple, list)) else (returned,)
    if returned is None or len(results) != fields:
        count = 0 if returned is None else len(results)
        raise ValueError(
            f"The stencil {name} must return one value for each of {fields} fields, not {count}."
        )
    return results


def _as_field(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if core.result_type(value).kind == "c" and dtype.kind != "c":
        raise TypeError(
            f"The stencil {name} returns complex values for a {dtype} field. Make the field complex."
        )
    return core.broadcast_to(core.astype(value, dtype), shape)
