"""Update rules: ``@stencil``, recording a rule as a program, and recognising a linear one."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.core.errors import TracedValueError
from tpuapps.core.recording import Node, NotPointwiseError, node_of, placeholder, recording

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
        parameters = (("array", self._position), ("offset", tuple(map(int, steps))))
        return placeholder(Node("tap", (), parameters), self.shape, self.dtype)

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


class Instruction(NamedTuple):
    """A primitive on earlier instructions' values, a ``"tap"`` of an array, or a ``"number"``."""

    name: str
    operands: tuple[int, ...]
    parameters: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Program:
    """A rule without its numbers, so that changing one compiles nothing. The first arrays are the fields."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    @functools.cached_property
    def taps(self) -> list[tuple[int, Offset]]:
        taps = [dict(step.parameters) for step in self.instructions if step.name == "tap"]
        return [(tap["array"], tap["offset"]) for tap in taps]

    def reach(self, array: int, ndim: int) -> tuple[int, ...]:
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

    def evaluate(
        self, read: Callable[..., Array], numbers: Any, steady: Sequence[Any] | None = None
    ) -> list[Any]:
        """The instructions' values: without ``steady`` those that never change, and with it the rest."""
        values: list[Any] = [None] * len(self.instructions) if steady is None else list(steady)
        for index, step in enumerate(self.instructions):
            if self.varies[index] == (steady is None):
                continue
            parameters = dict(step.parameters)
            if step.name == "tap":
                values[index] = read(**parameters)
            elif step.name == "number":
                values[index] = numbers[parameters["dtype"]][parameters["index"]]
            else:
                values[index] = core.bind(step.name, *(values[i] for i in step.operands), **parameters)
        return values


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
    try:
        with recording():
            returned = function(*arguments)
            results = [_as_field(value, name, shape, dtype) for value in _unpack(returned, fields, name)]
    except NotPointwiseError as error:
        raise TypeError(
            f"The stencil {name} uses {error}, which is not elementwise. Read neighbours by their offsets."
        ) from None
    except TracedValueError as error:
        raise TypeError(
            f"The stencil {name} asks for a cell's value, but it is recorded once for all cells. "
            "Use tnp.where in place of `if`, and tpuapps.numpy's functions in place of math's or NumPy's."
        ) from error
    return _Writer(fields, coefficients, shape, dtype).rule(results)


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


class _Writer:
    """Puts a graph's nodes in order, and writes equal ones once."""

    def __init__(self, fields: int, coefficients: list[Any], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._fields = fields
        self._coefficients = coefficients
        self._shape = shape
        self._dtype = dtype
        self._numbers: dict[str, list[Any]] = {}
        self._instructions: dict[Instruction, int] = {}
        self._places: dict[int, int] = {}

    def rule(self, results: Sequence[Array]) -> Rule:
        places = tuple(self._place(node_of(result)) for result in results)
        numbers = {dtype: np.array(values, dtype) for dtype, values in self._numbers.items()}
        return Rule(Program(tuple(self._instructions), places), numbers, tuple(self._coefficients))

    def _place(self, root: Any) -> int:
        # A sum of many taps is a deep graph, so this keeps a stack of its own.
        stack = [root]
        while stack:
            node = stack[-1]
            operands = node.operands if isinstance(node, Node) else ()
            waiting = [operand for operand in operands if id(operand) not in self._places]
            if waiting:
                stack.extend(reversed(waiting))
            elif id(stack.pop()) not in self._places:
                self._places[id(node)] = self._write(node, tuple(self._places[id(x)] for x in operands))
        return self._places[id(root)]

    def _write(self, node: Any, operands: tuple[int, ...]) -> int:
        if isinstance(node, Node):
            return operands[0] if node.name == "identity" else self._add(node.name, operands, node.parameters)
        if node.size == 1 and not (isinstance(node, Array) and node.traced):
            values = self._numbers.setdefault(node.dtype.name, [])
            values.append(np.asarray(node).reshape(()))
            return self._add("number", (), (("dtype", node.dtype.name), ("index", len(values) - 1)))
        # An array that the rule took from its surroundings is a coefficient, read at the cell itself.
        ndim = len(self._shape)
        self._coefficients.append(node.reshape((1,) * (ndim - node.ndim) + node.shape))
        tap = ("array", self._fields + len(self._coefficients) - 1), ("offset", (0,) * ndim)
        place = self._add("tap", (), tap)
        is_stored_as_used = coefficient_dtype(node, self._dtype) == node.dtype
        return place if is_stored_as_used else self._add("astype", (place,), (("dtype", node.dtype),))

    def _add(self, name: str, operands: tuple[int, ...], parameters: tuple[tuple[str, Any], ...]) -> int:
        return self._instructions.setdefault(Instruction(name, operands, parameters), len(self._instructions))


class Affine(NamedTuple):
    """``sum(weights[offset] * u[offset])`` plus a rest without ``u``: a number, or None for an array."""

    weights: dict[Offset, float]
    rest: float | None

    def times(self, factor: float) -> Affine:
        weights = {offset: weight * factor for offset, weight in self.weights.items()}
        return Affine(weights, None if self.rest is None else self.rest * factor)

    def plus(self, other: Affine) -> Affine:
        weights = dict(self.weights)
        for offset, weight in other.weights.items():
            weights[offset] = weights.get(offset, 0.0) + weight
        return Affine(weights, None if self.rest is None or other.rest is None else self.rest + other.rest)

    @property
    def number(self) -> float | None:
        return None if self.weights else self.rest


def affine_form(rule: Rule) -> Affine | None:
    """The weights of a rule on one real field that is linear with constant coefficients, else ``None``."""
    if len(rule.program.results) != 1 or any(dtype.startswith("complex") for dtype in rule.numbers):
        return None
    forms: list[Affine] = []
    for step in rule.program.instructions:
        form = _affine_step(step, [forms[operand] for operand in step.operands], rule)
        if form is None:
            return None
        forms.append(form)
    return forms[rule.program.results[0]]


def _affine_step(step: Instruction, operands: list[Affine], rule: Rule) -> Affine | None:
    parameters = dict(step.parameters)
    if step.name == "number":
        return Affine({}, float(rule.numbers[parameters["dtype"]][parameters["index"]]))
    if step.name == "tap":
        return Affine({parameters["offset"]: 1.0}, 0.0) if parameters["array"] == 0 else Affine({}, None)
    first, last = operands[0], operands[-1]
    if step.name == "astype" and parameters["dtype"] in (np.float32, np.float64):
        return first
    if step.name == "negative":
        return first.times(-1)
    if step.name in ("add", "subtract"):
        return first.plus(last if step.name == "add" else last.times(-1))
    if step.name == "divide" and last.number:
        return first.times(1 / last.number)
    if step.name == "multiply":
        for form, factor in ((first, last.number), (last, first.number)):
            if factor is not None:
                return form.times(factor)
        if not first.weights and not last.weights:
            return Affine({}, None)
    return None
