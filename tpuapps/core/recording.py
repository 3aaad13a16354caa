"""Recording an elementwise function of arrays as a `Formula`, to be analysed, or evaluated on other arrays.

Call the function on placeholders inside `recording`, and give the nodes of its results to `Formula.of`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tpuapps import backends
from tpuapps.backends import Device
from tpuapps.backends.base import UFUNCS
from tpuapps.core.array import Array
from tpuapps.core.dispatch import NotPointwiseError, Trace, bind, current_trace, device_for, tracing

Parameters = tuple[tuple[str, Any], ...]

# The primitives that change no value. They only say where it lies, or what the compiler may do with it.
IDENTITIES = frozenset(("constant", "broadcast_to", "barrier"))
_ARITHMETIC = frozenset(
    (*UFUNCS, "erf", "erfc", "real", "imag", "complex", "where", "astype", "bitcast", "stop_gradient")
)


@dataclass(frozen=True, eq=False)
class Node:
    """A primitive, or without operands an input. An operand is a Node, or an array taken from outside."""

    name: str
    operands: tuple[Any, ...]
    parameters: Parameters
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def input(cls, name: str, like: Any, /, **parameters: Any) -> Self:
        """An input with the shape and dtype of `like`. `Formula.evaluate` asks for it by the other two."""
        return cls(name, (), tuple(parameters.items()), tuple(like.shape), like.dtype)

    def placeholder(self) -> Array:
        return Array(self, device_for(), self.shape, self.dtype, traced=True, weak=False)


@contextlib.contextmanager
def recording(device: Device | None = None) -> Iterator[Trace]:
    """Within this scope primitives compute nothing and load no framework; each gives a placeholder.

    A primitive that mixes elements, a loop or a branch raises `NotPointwiseError`. Functions that have a form
    for each kind of backend take that of `device`.
    """
    numpy = backends.load("numpy")
    host = numpy.devices()[0]
    numbers: dict[tuple[int, bytes], tuple[np.ndarray, np.ndarray]] = {}

    def source(x: Array | np.ndarray) -> Any:
        if isinstance(x, Array):
            return x.raw if isinstance(x.raw, Node) else x
        # The function may write to a number after using it. Keeping the original keeps its id from reuse.
        return numbers.setdefault((id(x), x.tobytes()), (x, x.copy()))[1] if x.size == 1 else x

    def record(name: str, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
        if name == "barrier":
            return tuple(Node(name, (source(x),), (), x.shape, x.dtype).placeholder() for x in operands)
        if name in IDENTITIES:
            dtype = operands[0].dtype
        # A bitcast to another width adds an axis or takes one away.
        elif name not in _ARITHMETIC or (
            name == "bitcast" and parameters["dtype"].itemsize != operands[0].itemsize
        ):
            raise NotPointwiseError(f"the primitive {name!r}")
        else:
            dtype = numpy.apply(name, [np.ones((), x.dtype) for x in operands], parameters, host).dtype
        shape = parameters.get("shape", np.broadcast_shapes(*(x.shape for x in operands)))
        return Node(name, tuple(map(source, operands)), tuple(parameters.items()), shape, dtype).placeholder()

    with tracing(trace := Trace(device or host, recorder=record, outer=current_trace())):
        yield trace


class Instruction(NamedTuple):
    """A primitive on the values of earlier instructions, or without operands an input."""

    name: str
    operands: tuple[int, ...]
    parameters: Parameters


@dataclass(frozen=True)
class Formula:
    """Instructions that compute each element of the results from the same element of the inputs.

    A stencil's checkpoints hold a digest of its instructions, so their order must not change.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, results: Sequence[Any], capture: Callable[[Any], Node], skip: Collection[str] = ()) -> Self:
        """The nodes that `results` need, depth first, with equal ones written once.

        `capture` makes an input of each array that was taken from outside. `skip` names identities to drop.
        """
        instructions: dict[Instruction, int] = {}
        places: dict[Any, int] = {}

        def key(node: Any) -> Any:
            return node if isinstance(node, Node) else id(node)

        def write(node: Any, operands: tuple[int, ...]) -> int:
            if not isinstance(node, Node):
                return place(capture(node))
            if node.name in skip:
                return operands[0]
            return instructions.setdefault(
                Instruction(node.name, operands, node.parameters), len(instructions)
            )

        def place(root: Any) -> int:
            stack = [root]  # a sum of many terms is too deep for recursion
            while stack:
                node = stack[-1]
                operands = node.operands if isinstance(node, Node) else ()
                if waiting := [x for x in operands if key(x) not in places]:
                    stack.extend(reversed(waiting))
                elif key(stack.pop()) not in places:
                    places[key(node)] = write(node, tuple(places[key(x)] for x in operands))
            return places[key(root)]

        result_places = tuple(map(place, results))
        return cls(tuple(instructions), result_places)

    def evaluate(
        self, read: Callable[..., Any], shape: tuple[int, ...], known: Sequence[Any] = ()
    ) -> list[Any]:
        """Every instruction's value on arrays of `shape`, where `read(name, **parameters)` gives an input.

        What needs an input that is None is None too. Pass such a list as `known` to compute only the rest.
        """
        values: list[Any] = list(known) or [None] * len(self.instructions)
        for index, (name, operands, parameters) in enumerate(self.instructions):
            arguments = [values[operand] for operand in operands]
            if values[index] is not None or any(x is None for x in arguments):
                continue
            options = {"shape": shape} if name == "broadcast_to" else dict(parameters)
            value = bind(name, *arguments, **options) if arguments else read(name, **options)
            values[index] = value[0] if name == "barrier" else value
        return values
