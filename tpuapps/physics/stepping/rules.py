"""Update rules: ``@stencil``, and recording a rule as a program."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.dispatch import NotPointwiseError
from tpuapps.core.errors import TracedValueError
from tpuapps.core.recording import IDENTITIES, Formula, Node, recording
from tpuapps.physics.grid.checks import is_traced
from tpuapps.physics.stepping.signals import Series, Time
from tpuapps.runtime.tracing.watching import Watch

Offset = tuple[int, ...]

TESTS = frozenset(
    ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan", "isinf", "isfinite")
)
# The instructions that cost no more than reading a value from memory.
CHEAP = TESTS | {
    *("tap", "number", "series", "add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum"),
    *("where", "astype", "invert", "bitwise_and", "bitwise_or", "bitwise_xor"),
}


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


class Components(tuple[Any, ...]):
    """The grids of a field or coefficient that has a component axis."""


class Program(Formula):
    """One stage of a rule, without its numbers, so that changing one compiles nothing.

    An input is a ``"number"``, this step's value of a ``"series"``, or a ``"tap"`` of an array at an offset.
    The first arrays are the fields, and each has a result.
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
    def field_taps(self) -> dict[int, tuple[int, Offset]]:
        """The field and the offset of each instruction that reads a field."""
        places = [index for index, step in enumerate(self.instructions) if step.name == "tap"]
        return {
            index: tap for index, tap in zip(places, self.taps, strict=True) if tap[0] < len(self.results)
        }

    @functools.cached_property
    def copied(self) -> list[int | None]:
        """For each field, the field whose cells its result merely copies, if there is one."""
        taps = map(self.field_taps.get, self.results)
        return [tap[0] if tap and not any(tap[1]) else None for tap in taps]

    def run(
        self, read: Callable[..., Any], known: Sequence[Any], keep: Callable[[int, Array], Array]
    ) -> None:
        """Compute what is not ``known``. Later instructions see each value as ``keep(index, value)``."""
        values: list[Array] = []
        for index, (name, operands, parameters) in enumerate(self.instructions):
            value, options = known[index], dict(parameters)
            if value is None:
                arguments = [values[operand] for operand in operands]
                value = core.bind(name, *arguments, **options) if operands else read(name, **options)
            values.append(keep(index, value))

    def dtypes(self, arrays: Sequence[np.dtype], series: Sequence[np.dtype]) -> tuple[np.dtype, ...]:
        """That of each instruction, given those of the inputs."""
        found: list[np.dtype] = []
        for name, operands, parameters in self.instructions:
            at = dict(parameters)
            if name in ("tap", "series"):
                found.append(arrays[at["array"]] if name == "tap" else series[at["index"]])
            elif name in ("complex", "real", "imag") or (
                name == "absolute" and found[operands[0]].kind == "c"
            ):
                part = np.finfo(found[operands[0]]).dtype
                found.append(np.promote_types(part, np.complex64) if name == "complex" else part)
            else:
                found.append(
                    np.dtype(bool if name in TESTS else at["dtype"] if "dtype" in at else found[operands[-1]])
                )
        return tuple(found)

    def updates(self, field: int) -> bool:
        return self.copied[field] != field

    @functools.cached_property
    def varies(self) -> list[bool]:
        """For each instruction, whether its value changes from step to step."""
        flags: list[bool] = []
        for index, step in enumerate(self.instructions):
            is_read_anew = index in self.field_taps or step.name == "series"
            flags.append(is_read_anew or any(flags[operand] for operand in step.operands))
        return flags


@dataclass(frozen=True, eq=False)
class Rule:
    """A recorded rule: its stages, its numbers by dtype, and what it reads beside the fields."""

    stages: tuple[Program, ...]
    numbers: dict[str, np.ndarray]
    coefficients: tuple[Any, ...]
    series: tuple[Series | Time, ...] = ()

    @property
    def program(self) -> Program:
        """The only stage, as of a linear rule."""
        (program,) = self.stages
        return program


def record(
    functions: Sequence[Callable[..., Any]],
    components: Sequence[int | None],
    args: Sequence[Any],
    shape: tuple[int, ...],
    dtype: np.dtype,
    masks: Sequence[Any] = (),
) -> Rule:
    """Call each stage once. It reads the arrays in ``args`` by offset, and gets other values as they are.

    ``components`` has each field's number of them, or None. ``masks`` has each grid's walls, or None.
    """
    count = sum(size or 1 for size in components)
    grids = [Neighbours(position, shape, dtype) for position in range(count)]
    coefficients: list[Any] = []
    series: list[Series | Time] = []
    numbers: dict[str, list[Any]] = {}
    here = (0,) * len(shape)

    def argument(value: Any) -> Any:
        if isinstance(value, Components):
            return tuple(map(argument, value))
        if isinstance(value, Series | Time):
            series.append(value)
            like = np.zeros((), coefficient_dtype(value, dtype))
            return Node.input("series", like, index=len(series) - 1).placeholder()
        if len(getattr(value, "shape", ())) != len(shape):
            return value
        coefficients.append(value)
        return Neighbours(count + len(coefficients) - 1, shape, coefficient_dtype(value, dtype))

    def capture(array: Any) -> Node:
        if array.size == 1 and not is_traced(array):
            values = numbers.setdefault(array.dtype.name, [])
            values.append(np.asarray(array).reshape(()))
            return Node.input("number", array, dtype=array.dtype.name, index=len(values) - 1)
        # An array that the rule took from its surroundings is a coefficient, read at the cell itself.
        coefficients.append(array.reshape((1,) * (len(shape) - array.ndim) + array.shape))
        tap = Node.input("tap", array, array=count + len(coefficients) - 1, offset=here)
        if coefficient_dtype(array, dtype) == array.dtype:
            return tap
        return Node("astype", (tap,), (("dtype", array.dtype),), tap.shape, array.dtype)

    with recording():
        arguments = [*grouped(grids, components, tuple), *map(argument, args)]
        walls = {key: argument(mask) for key, mask in {id(mask): mask for mask in masks}.items()}
    stages = []
    for function in functions:
        name = getattr(function, "__name__", "the rule")
        watch = Watch(function, args, minds_elements=False)
        with recording(), _in_a_stencils_terms(name):
            values = _unpack(function(*arguments), components, name)
            results = []
            for grid, value, mask in itertools.zip_longest(grids, values, masks):
                is_kept = value is None or value is grid
                result = _as_field(grid[here] if is_kept else value, name, shape, dtype)
                is_walled = mask is not None and not is_kept
                results.append(core.where(walls[id(mask)][here], grid[here], result) if is_walled else result)
        watch.require_no_draws(f"The stencil {name}", "Pass an array of noise in args.")
        nodes = [result.raw if isinstance(result.raw, Node) else result for result in results]
        stages.append(Program.of(nodes, capture, skip=IDENTITIES))
    tables = {name: np.array(values, name) for name, values in numbers.items()}
    return Rule(tuple(stages), tables, tuple(coefficients), tuple(series))


def grouped(grids: Sequence[Any], components: Sequence[int | None], join: Callable[[Any], Any]) -> list[Any]:
    """An item for each field: its one grid, or ``join`` of its components' grids."""
    rest = iter(grids)
    return [join(list(itertools.islice(rest, size))) if size else next(rest) for size in components]


@contextlib.contextmanager
def _in_a_stencils_terms(name: str) -> Iterator[None]:
    try:
        yield
    except NotPointwiseError as error:
        raise TypeError(
            f"The stencil {name} uses {error}, which is not elementwise. Read neighbours by their offsets."
        ) from None
    except TracedValueError as error:
        raise TypeError(
            f"The stencil {name} asks for a cell's value, but it is recorded once for all cells. "
            "Use tnp.where in place of `if`, and tpuapps.numpy's functions in place of math's or NumPy's."
        ) from error


def coefficient_dtype(array: Any, field_dtype: np.dtype) -> np.dtype:
    """Masks stay masks. Other arrays take the field's precision, so that they do not widen it."""
    if array.dtype.kind in "bc":
        return np.dtype(bool) if array.dtype.kind == "b" else np.promote_types(field_dtype, np.complex64)
    return np.finfo(field_dtype).dtype


def _unpack(returned: Any, components: Sequence[int | None], name: str) -> list[Any]:
    """What a stage returned, with an item for each grid."""
    results = returned if isinstance(returned, (tuple, list)) else (returned,)
    if len(components) == 1 and components[0] and not isinstance(next(iter(results), None), (tuple, list)):
        results = (returned,)
    if returned is None or len(results) != len(components):
        count = 0 if returned is None else len(results)
        raise ValueError(
            f"The stencil {name} must return one value for each of {len(components)} fields, not {count}."
        )
    values: list[Any] = []
    for field, (result, size) in enumerate(zip(results, components, strict=True)):
        given = len(result) if isinstance(result, (tuple, list)) else None
        if result is not None and given != size:
            wanted = f"a list of {size} components" if size else "one value"
            found = "one value" if given is None else f"a list of {given}"
            raise ValueError(f"The stencil {name} must return {wanted} for field {field}, not {found}.")
        values += result if given else [result] * (size or 1)
    return values


def _as_field(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if isinstance(value, Neighbours):
        value._needs_offset()
    if core.result_type(value).kind == "c" and dtype.kind != "c":
        raise TypeError(
            f"The stencil {name} returns complex values for a {dtype} field. Make the field complex."
        )
    return core.broadcast_to(core.astype(value, dtype), shape)
