"""Recording a pointwise function of arrays as a graph of primitives, to be analysed and replayed."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps import backends
from tpuapps.core.array import Array
from tpuapps.core.dispatch import Trace, tracing

_POINTWISE = ("where", "astype", "bitcast", "erf", "erfc", "real", "imag", "complex")
_UNCHANGED = ("constant", "broadcast_to", "barrier")


class NotPointwiseError(TypeError):
    """A recorded function did something that mixes the elements of an array."""


@dataclass(frozen=True, eq=False)
class Node:
    """One primitive. An operand is a Node, or an array that the function took from outside."""

    name: str
    operands: tuple[Any, ...] = ()
    parameters: tuple[tuple[str, Any], ...] = ()

    def __bool__(self) -> bool:
        raise NotPointwiseError("a loop or a branch")


def placeholder(node: Node, shape: tuple[int, ...], dtype: Any) -> Array:
    """An Array that stands for `node` while recording."""
    device = backends.load("numpy").devices()[0]
    return Array(node, device, shape, np.dtype(dtype), traced=True, weak=False)


def node_of(value: Any) -> Any:
    """The Node behind a recorded Array; any other value as it is."""
    return value.raw if isinstance(value, Array) and isinstance(value.raw, Node) else value


def _record(name: str, operands: Sequence[Any], parameters: Mapping[str, Any]) -> Any:
    if name in _UNCHANGED:
        copies = [
            placeholder(Node("identity", (node_of(x),)), parameters.get("shape", x.shape), x.dtype)
            for x in operands
        ]
        return tuple(copies) if name == "barrier" else copies[0]
    if name not in _POINTWISE and not isinstance(getattr(np, name, None), np.ufunc):
        raise NotPointwiseError(f"the primitive {name!r}")
    backend = backends.load("numpy")
    sample = backend.apply(name, [np.ones((), x.dtype) for x in operands], parameters, backend.devices()[0])
    node = Node(name, tuple(map(node_of, operands)), tuple(parameters.items()))
    return placeholder(node, np.broadcast_shapes(*(x.shape for x in operands)), sample.dtype)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Within this scope primitives compute nothing and load no framework; each gives a placeholder."""
    with tracing(Trace(backends.load("numpy").devices()[0], recorder=_record)):
        yield
