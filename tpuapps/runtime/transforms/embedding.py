"""A call on foreign values, as one operation of the caller's own JAX or TensorFlow.

Its derivatives and batches are such operations too. So all arithmetic is traced here, with 64-bit types and
guarded sums, whatever the caller's settings are.
"""

from __future__ import annotations

import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Backend, Device
from tpuapps.backends.base import Raw
from tpuapps.core import Array, checks, tree
from tpuapps.core.dispatch import Trace, ambient, running_on_numpy, tracing, wrap
from tpuapps.core.errors import ForeignValueError, UnsupportedError
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import config, settings
from tpuapps.runtime.programs import CACHE_SIZE, BoundedCache
from tpuapps.runtime.tracing.graphs import Block, Value
from tpuapps.runtime.transforms.closures import Closure, call, chosen, close, emit, pull_back, spread
from tpuapps.runtime.transforms.functions import Transformed

_closures = BoundedCache(4 * CACHE_SIZE)


def _traced(
    function: Callable[..., Any], args: Sequence[Any], device: Device, adopts: bool = False
) -> Closure:
    with tracing(Trace(device, is_checked=True, status=checks.PASSED)), running_on_numpy(False):
        return close(function, args, differentiated=True, adopts=adopts)


@dataclasses.dataclass(eq=False)
class _Code:
    """What operations share if they differ only in their constants. Its closure gives a list."""

    closure: Closure
    device: Device
    derived: dict[Hashable, _Code] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        closure = self.closure
        self.compiled = Transformed("embedded", lambda _, *xs: closure.result(call(closure.block, xs)), call)


@dataclasses.dataclass(frozen=True, eq=False)
class Embedded:
    """An `Operator`. The block's first inputs are `constants`, which the framework never sees."""

    code: _Code
    constants: tuple[np.ndarray, ...]
    context: contextvars.Context  # the framework may come back for a derivative after a `ta.config` has ended

    @property
    def device(self) -> Device:
        return self.code.device

    @property
    def results(self) -> list[Value]:
        closure = self.code.closure
        return [Value(x.shape, x.dtype) for x in closure.block.outputs[: closure.count]]

    def run(self, *raws: Raw) -> list[Raw]:
        def launch() -> list[Raw]:
            return [x.raw for x in self.code.compiled(*self.constants, *(wrap(x, self.device) for x in raws))]

        return self.context.copy().run(launch)

    def trace(self, *raws: Raw) -> tuple[list[Raw], list[Raw]]:
        def replay() -> list[Raw]:
            with tracing(Trace(self.device)):
                inputs = [*self.constants, *(wrap(x, self.device) for x in raws)]
                return [x.raw for x in call(self.code.closure.block, inputs)]

        outputs, count = self.context.copy().run(replay), self.code.closure.count
        return outputs[:count], outputs[count:]

    raise_failure = staticmethod(checks.raise_failure)

    def _derived(
        self, key: Hashable, function: Callable[..., list[Any]], operands: Sequence[Any]
    ) -> Embedded:
        if key not in self.code.derived:
            closure = self.context.copy().run(
                _traced, function, [list(self.constants), list(operands)], self.device
            )
            self.code.derived[key] = _Code(closure, self.device)
        return dataclasses.replace(self, code=self.code.derived[key])

    @property
    def operands(self) -> Sequence[Value]:
        return self.code.closure.block.inputs[len(self.constants) :]

    def pulled_back(self, wanted: Sequence[bool], seeded: Sequence[bool]) -> Embedded:
        closure, count = self.code.closure, len(self.operands)

        def backward(constants: list[Array], operands: list[Array]) -> list[Any]:
            flags = [*[False] * len(constants), *wanted]
            inputs, seeds = [*constants, *operands[:count]], spread(operands[count:], seeded)
            outputs, cotangents = pull_back(closure.block, inputs, flags, seeds)
            closure.result(outputs)
            return chosen(cotangents, flags)

        key = "pulled back", tuple(wanted), tuple(seeded)
        return self._derived(key, backward, [*self.operands, *chosen(self.results, seeded)])

    def batched(self, mapped: Sequence[bool], size: int) -> Embedded:
        closure = self.code.closure

        def batch(constants: list[Array], operands: list[Array]) -> list[Any]:
            def member(rows: list[Array]) -> list[Array]:
                return closure.result(call(closure.block, [*constants, *spread(rows, mapped, operands)]))

            one = close(member, [chosen(self.operands, mapped)])
            specs = [Value((size, *x.shape), x.dtype) for x in one.block.outputs]
            inputs = [*chosen(operands, mapped), *one.captured]
            return one.result(emit("vmap", inputs, specs, one.block, mapped=sum(mapped)))

        pairs = zip(self.operands, mapped, strict=True)
        stacks = [Value((size, *x.shape), x.dtype) if flag else x for x, flag in pairs]
        return self._derived(("batched", tuple(mapped), size), batch, stacks)


def _lifted(block: Block) -> tuple[Block, tuple[np.ndarray, ...]]:
    """The block with its constant arrays as first inputs, so that one program serves other data too."""
    found: dict[int, tuple[Value, np.ndarray]] = {}

    def lift(x: Any) -> Any:
        is_data = isinstance(x, np.ndarray) and x.size > 1
        return found.setdefault(id(x), (Value(x.shape, x.dtype), x))[0] if is_data else x

    steps = [step._replace(operands=tuple(map(lift, step.operands))) for step in block.instructions]
    inputs = (*(value for value, _ in found.values()), *block.inputs)
    return Block(inputs, steps, block.outputs), tuple(x for _, x in found.values())


def _with_arrays(change: Callable[[Array], Any], result: Any) -> Any:
    """A call's result, with each Array in it changed. Records such as dataclasses are looked into."""

    def changed(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            fields = {x.name: getattr(leaf, x.name) for x in dataclasses.fields(leaf) if x.init}
            if any(isinstance(x, Array) for x in tree.flatten(fields)[0]):
                return dataclasses.replace(leaf, **_with_arrays(change, fields))
        return change(leaf) if isinstance(leaf, Array) else leaf

    return tree.map_leaves(changed, result, as_is=True)


_NARROW = (
    "JAX has only 32 bits here. Turn on jax_enable_x64, or keep the wide steps inside one ta.jit function."
)


def _refuse_wide(value: float) -> None:
    raise OverflowError(f"A result is {value:g}, but {_NARROW}")


def _for_caller(x: Array, backend: Backend, asked: Sequence[Any]) -> Array:
    """Where the caller has no 64-bit types, a float is rounded once, and an integer must fit."""
    dtype = backend.callers_dtype(x.dtype)
    if dtype == x.dtype:
        return x
    if any(
        isinstance(kind, np.dtype | type | str) and kind in (x.dtype.type, x.dtype.name) for kind in asked
    ):
        raise TypeError(f"{x.dtype} was asked for, but {_NARROW}")
    narrow = core.astype(x, dtype)
    if dtype.kind in "iu" and x.size:
        first = core.argmax(core.reshape(narrow != x, -1))
        checks.require(core.all(narrow == x), core.gather(core.reshape(x, -1), first), _refuse_wide)
    return narrow


def embed(framework: str, function: Callable[[], Any], asked: Sequence[Any]) -> Any:
    """`function()`, which adopts foreign values, with that framework's arrays in place of Arrays.

    `asked` are the call's arguments, which may name a dtype.
    """
    backend, returned = backends.load(framework), []

    def flat() -> list[Array]:
        arrays: list[Array] = []
        returned.append(function())
        _with_arrays(lambda x: arrays.append(x) or x, returned[0])  # type: ignore[func-returns-value]
        return [_for_caller(x, backend, asked) for x in arrays]

    with config(backend=framework):
        device, options = devices.chosen_devices(settings())[0], settings()
        try:
            closure = _traced(flat, (), device, adopts=True)
        except ForeignValueError as error:  # the calls around this one could do no better
            raise UnsupportedError(str(error)) from None
        context = contextvars.copy_context()
    if not closure.count:
        return returned[0]
    block, constants = _lifted(closure.block)
    key = (
        block.key,
        tuple((x.shape, x.dtype) for x in block.inputs),
        device,
        options.plan_for,
        options.precision,
    )
    if (code := _closures.get(key)) is None:
        _closures.add(key, code := _Code(dataclasses.replace(closure, block=block, captured=[]), device))
    operator = Embedded(code, constants, context)
    results = iter(backend.embed(operator, [x.raw for x in closure.captured]))
    return _with_arrays(lambda _: next(results), returned[0])


ambient.embed = embed
