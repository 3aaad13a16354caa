"""A user's function as a list of primitives, which can be rewritten before a framework sees it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tpuapps import backends
from tpuapps.backends import Device, Spec
from tpuapps.backends.base import UFUNCS

# Tracing so many primitives takes several seconds.
MOST_TRACED = 200_000
# The compiler makes code for each shape, in about a tenth of a second.
MOST_WINDOWS = 300
SAME_SHAPES = "Work on whole arrays, or give every trip of a loop slices of the same length."
ELEMENTWISE = frozenset((*UFUNCS, "erf", "erfc", "real", "imag", "complex", "where", "astype"))


class Untraceable(BaseException):
    """The function cannot be one program. No `except` of its own may hide that."""


@dataclass(eq=False, slots=True)
class Value:
    """An array that the program takes or computes. Any other operand is a constant."""

    shape: tuple[int, ...]
    dtype: np.dtype


class Instruction(NamedTuple):
    """A primitive, or control flow with its `blocks`. `place` counts within a kernel of the library's."""

    name: str
    operands: tuple[Any, ...]
    parameters: tuple[tuple[str, Any], ...]
    results: tuple[Value, ...]
    blocks: tuple[Block, ...] = ()
    place: int = 0


@dataclass(frozen=True, eq=False)
class Block:
    inputs: tuple[Value, ...]
    instructions: Sequence[Instruction]
    outputs: tuple[Any, ...]

    def free_values(self) -> list[Value]:
        """What it reads from the block around it."""
        own = {*self.inputs, *(value for step in self.instructions for value in step.results)}
        used = (*(x for step in self.instructions for x in step.operands), *self.outputs)
        return [x for x in used if isinstance(x, Value) and x not in own]

    @functools.cached_property
    def key(self) -> Hashable:
        """Equal for blocks that compute the same from their inputs."""
        numbers = {value: number for number, value in enumerate(self.inputs)}

        def name(x: Any) -> Hashable:
            is_value = isinstance(x, Value)
            return x.shape, x.dtype, numbers.setdefault(x, len(numbers)) if is_value else x.tobytes()

        steps = tuple(
            (
                step.name,
                step.parameters,
                *map(name, step.operands + step.results),
                *(b.key for b in step.blocks),
            )
            for step in self.instructions
        )
        return steps, tuple(map(name, self.outputs))


def with_free_inputs(*blocks: Block) -> tuple[tuple[Value, ...], list[Block]]:
    """What the blocks read from around them, and the blocks with that as further inputs of each."""
    free = tuple(dict.fromkeys(value for block in blocks for value in block.free_values()))
    return free, [Block(block.inputs + free, block.instructions, block.outputs) for block in blocks]


class Scan(NamedTuple):
    """The first operands of a "scan" are `carried`, the next are `mapped`, and all trips share the rest."""

    carried: int
    mapped: int
    trips: int
    reverse: bool = False

    @property
    def parameters(self) -> tuple[tuple[str, Any], ...]:
        return tuple(self._asdict().items())

    def split(self, items: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        shared = self.carried + self.mapped
        return list(items[: self.carried]), list(items[self.carried : shared]), list(items[shared:])

    def specs(self, body: Block) -> list[Spec]:
        stacked = (
            x.shape if n < self.carried else (self.trips, *x.shape) for n, x in enumerate(body.outputs)
        )
        return [Spec(shape, x.dtype) for shape, x in zip(stacked, body.outputs, strict=True)]


class Builder:
    """Stands for a backend while a function is traced, and notes the primitives without running them."""

    def __init__(self, device: Device, *, adopts: bool = False) -> None:
        self.device = device
        self.adopts = adopts  # whether it takes foreign values
        self.instructions: list[Instruction] = []
        self.place: int | None = None  # counts while a kernel of the library's is traced
        self.refusal = ""
        # The framework's own placeholders that the function has used, with the value that stands for each.
        self.captured: dict[int, tuple[Any, Value]] = {}
        self._outside: tuple[list[Instruction], dict[Hashable, Value]] | None = None
        self._sources: dict[Value, Instruction] = {}
        self._windows: set[tuple[int, ...]] = set()
        self._fetched: dict[int, tuple[Any, np.ndarray]] = {}

    def operand(self, raw: Any) -> Value | np.ndarray:
        if isinstance(raw, Value | np.ndarray):
            return raw
        if isinstance(raw, np.generic):
            return np.asarray(raw)
        backend = backends.load(self.device.backend)
        if backend.is_placeholder(raw):
            return self.captured.setdefault(id(raw), (raw, Value(*backend.describe(raw))))[1]
        if id(raw) not in self._fetched:  # a device array from outside the function
            self._fetched[id(raw)] = raw, backend.get(raw)
        return self._fetched[id(raw)][1]

    def adopt(self, foreign: Any) -> tuple[Value, Device, bool]:
        """What stands for a foreign value, on which device, and whether that is like a Python number."""
        spec, is_weak = backends.load(self.device.backend).describe_foreign(foreign)
        return self.captured.setdefault(id(foreign), (foreign, Value(*spec)))[1], self.device, is_weak

    def number(self, index: int, dtype: np.dtype) -> Value:
        """One of the numbers that the program takes."""
        if self._outside is None:
            return self.add("number", [np.array(index, np.int32)], (), [Spec((), dtype)])[0]
        instructions, known = self._outside
        if (index, dtype) not in known:
            known[index, dtype] = Value((), dtype)
            instructions.append(Instruction("number", (index_constant(index),), (), (known[index, dtype],)))
        return known[index, dtype]

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """The blocks made here are evaluated from their inputs alone, so numbers are read before them."""
        earlier, self._outside = self._outside, self._outside or (self.instructions, {})
        try:
            yield
        finally:
            self._outside = earlier

    def add(
        self, name: str, operands: Sequence[Any], parameters: Any, specs: Sequence[Any], *blocks: Block
    ) -> tuple[Value, ...]:
        if len(self._sources) > MOST_TRACED:
            raise Untraceable(
                f"its trace is longer than {MOST_TRACED:,} operations. "
                "Work on whole arrays, or write the outer loop with ta.scan or ta.while_loop."
            )
        if self.place is not None:
            self.place += 1
        results = tuple([Value(spec.shape, spec.dtype) for spec in specs])
        step = Instruction(name, tuple(operands), parameters, results, blocks, self.place or 0)
        self.instructions.append(step)
        for result in results:
            self._sources[result] = step
        return results

    def apply(self, name: str, raws: Sequence[Any], parameters: Mapping[str, Any], device: Device) -> Any:
        operands = [self.operand(raw) for raw in raws]
        if name == "constant":
            return operands[0]
        if name == "slice" and max(operands[0].shape) < 2**31:
            return self._window(operands[0], **parameters)
        options = tuple(parameters.items())
        specs = _result_specs(name, tuple([(x.shape, x.dtype) for x in operands]), options, device)
        is_single = isinstance(specs, Spec)
        results = self.add(name, operands, options, [specs] if is_single else specs)
        return results[0] if is_single else results

    def _window(self, x: Any, starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> Value:
        """A slice with its starts as operands, so that a loop can move it."""
        sizes = tuple([stop - start for start, stop in zip(starts, stops, strict=True)])
        if self.place is None:
            self._windows.add(sizes)
        if len(self._windows) > MOST_WINDOWS:
            raise Untraceable(f"it takes slices of over {MOST_WINDOWS} shapes. {SAME_SHAPES}")
        operands = x, *map(index_constant, starts)
        (x,) = self.add("dynamic_slice", operands, (("sizes", sizes),), [Spec(sizes, x.dtype)])
        if max(steps) > 1:
            shape = tuple(-(-size // step) for size, step in zip(sizes, steps, strict=True))
            options = ("starts", (0,) * len(sizes)), ("stops", sizes), ("steps", steps)
            (x,) = self.add("slice", [x], options, [Spec(shape, x.dtype)])
        return x

    def block(self, function: Callable[..., Sequence[Any]], likes: Sequence[Any]) -> Block:
        inputs = tuple(Value(x.shape, x.dtype) for x in likes)
        outer, self.instructions = self.instructions, []
        try:
            return Block(inputs, self.instructions, tuple(map(self.operand, function(*inputs))))
        finally:
            self.instructions = outer

    def _control(self, name: str, operands: Sequence[Any], *blocks: Block) -> tuple[Value, ...]:
        free, closed = with_free_inputs(*blocks)
        return self.add(name, (*operands, *free), (), blocks[-1].outputs, *closed)

    def scan(
        self, body: Any, state: Sequence[Any], stacks: Sequence[Any], trips: int, reverse: bool
    ) -> Sequence[Value]:
        """`body` takes the state and a row of each stack. It gives the state, and rows to be stacked."""
        state, stacks = ([self.operand(raw) for raw in raws] for raws in (state, stacks))
        block = self.block(body, [*state, *(Spec(x.shape[1:], x.dtype) for x in stacks)])
        free, (block,) = with_free_inputs(block)
        layout = Scan(len(state), len(stacks), trips, reverse)
        return self.add("scan", (*state, *stacks, *free), layout.parameters, layout.specs(block), block)

    def while_loop(self, test: Any, body: Any, state: Sequence[Any], device: Device) -> Sequence[Value]:
        state = [self.operand(raw) for raw in state]
        return self._control(
            "while", state, self.block(lambda *now: [test(*now)], state), self.block(body, state)
        )

    def cond(self, predicate: Any, if_true: Any, if_false: Any, device: Device) -> Sequence[Value]:
        return self._control(
            "cond", [self.operand(predicate)], self.block(if_true, ()), self.block(if_false, ())
        )

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two values come from the same formula, as the masks in `x[x > 0] = -x[x > 0]` do."""
        pairs: list[tuple[Any, Any]] = [(self.operand(first), self.operand(second))]
        seen = set()
        while pairs:
            a, b = pairs.pop()
            if a is b or (id(a), id(b)) in seen:
                continue
            seen.add((id(a), id(b)))
            if type(a) is not type(b) or (a.shape, a.dtype) != (b.shape, b.dtype):
                return False
            if isinstance(a, np.ndarray):
                if a.tobytes() != b.tobytes():
                    return False
                continue
            one, other = self._sources.get(a), self._sources.get(b)
            if one is None or other is None or _form(one, a) != _form(other, b):
                return False
            pairs += zip(one.operands, other.operands, strict=True)
        return True


def _form(step: Instruction, result: Value) -> Hashable:
    return step.name, step.parameters, len(step.operands), step.results.index(result), step.blocks


@functools.lru_cache(maxsize=4096)
def index_constant(index: int) -> np.ndarray:
    return np.array(index, np.int32)


@functools.lru_cache(maxsize=4096)
def _result_specs(name: str, operands: tuple[Any, ...], options: tuple[Any, ...], device: Device) -> Any:
    """A Spec, or a list of them. The commonest primitives have a rule, and the backend traces the others."""
    specs, parameters = [Spec(*operand) for operand in operands], dict(options)
    if name in ELEMENTWISE:
        host = backends.load("numpy")
        sample = host.apply(name, [np.ones((), x.dtype) for x in specs], parameters, host.devices()[0])
        return Spec(np.broadcast_shapes(*(x.shape for x in specs)), sample.dtype)
    match name:
        case "barrier":
            return specs
        case "stop_gradient" | "flip" | "dynamic_update_slice" | "scatter" | "accumulate":
            return specs[0]
        case "reshape" | "broadcast_to":
            return Spec(parameters["shape"], specs[0].dtype)
        case "dynamic_slice":
            return Spec(parameters["sizes"], specs[0].dtype)
        case "transpose":
            return Spec(tuple(specs[0].shape[axis] for axis in parameters["axes"]), specs[0].dtype)
        case "reduce":
            return Spec(_without(specs[0], parameters["axes"]), specs[0].dtype)
        case "dot":
            summed, paired = parameters["contract"], parameters["batch"]
            left, right = (_without(specs[side], summed[side] + paired[side]) for side in (0, 1))
            return Spec((*(specs[0].shape[axis] for axis in paired[0]), *left, *right), parameters["dtype"])
    backend, found = backends.load(device.backend), []

    def probe(*raws: Any) -> Sequence[Any]:
        result = backend.apply(name, raws, parameters, device)
        is_several = isinstance(result, tuple | list)
        described = [Spec(*backend.describe(raw)) for raw in (result if is_several else [result])]
        found.append(described if is_several else described[0])
        return []

    backend.trace(probe, specs)
    return found[0]


def _without(spec: Spec, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(spec.shape) if axis not in axes)
