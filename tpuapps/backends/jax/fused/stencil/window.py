"""The steps that one window takes, on either device. A neighbour is a load at a fixed offset."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from tpuapps.backends.as_written import AsWritten
from tpuapps.backends.base import Raw
from tpuapps.backends.jax.primitives import PRIMITIVES

Shape = tuple[int, ...]
Load = Callable[[str, int, Shape], Raw]
"""The cells of a chunk's neighbours at an offset, in a "field" or a "grid"."""
Compute = Callable[[Load, Shape], list[Raw]]


def _extreme(choose: Callable[..., Raw], of_masks: Callable[..., Raw], a: Raw, b: Raw) -> Raw:
    if a.dtype.kind == "f":
        return jnp.where((a == a) & (b == b), choose(a, b), a + b)
    return (of_masks if a.dtype == bool else choose)(a, b)


# Pallas treats NaN otherwise than XLA in some of these, and negates a zero by subtracting it from zero.
_FUNCTIONS: dict[str, Callable[..., Raw]] = PRIMITIVES | {
    "negative": lambda x: x * -1,
    "maximum": functools.partial(_extreme, jnp.maximum, jnp.logical_or),
    "minimum": functools.partial(_extreme, jnp.minimum, jnp.logical_and),
    "not_equal": lambda a, b: ~(a == b),
    "isnan": lambda x: ~(x == x),
    "isfinite": lambda x: jnp.abs(x) < np.inf,
    "sign": lambda x: jnp.where(x > 0, jnp.ones_like(x), jnp.where(x < 0, -jnp.ones_like(x), x)),
    "astype": lambda x, dtype: ~(x == 0) if dtype == bool else lax.convert_element_type(x, dtype),
    "stop_gradient": lambda x: x,
}
_as_written = AsWritten(lambda raw: isinstance(raw, jax.core.Tracer), lambda raw: raw.dtype)


def _run(name: str, /, *operands: Raw, **parameters: Any) -> Raw:
    return _FUNCTIONS[name](*operands, **parameters)


class Arrays(NamedTuple):
    """The operands, or their references. `control` has the side of the states to read, and the steps."""

    control: Any
    states: Sequence[Any]
    grids: Sequence[Any]
    tables: Sequence[Any]
    amounts: Sequence[Any]
    patches: Sequence[Any]  # the bounds and the corners of each source, and then of each probe
    readings: Sequence[Any]

    @classmethod
    def of(cls, items: Sequence[Any], code: Any) -> "Arrays":
        rest, probes = iter(items), len(code.probes)
        counts = (
            code.fields,
            len(code.grids),
            len(code.tables),
            code.sources,
            2 * (code.sources + probes),
            probes,
        )
        return cls(next(rest), *(list(itertools.islice(rest, count)) for count in counts))

    def flat(self) -> list[Any]:
        return [self.control, *itertools.chain(*self[1:])]


class Launch(NamedTuple):
    """A device's `pallas_call`. Its body gets the arrays, the scratch buffers and its place in the grid."""

    body: Callable[[Arrays, Sequence[Any], Raw], None]
    operands: list[Raw]
    results: list[Shape]
    options: dict[str, Any]


def loop(start: Any, stop: Any, body: Callable[[Raw], None]) -> None:
    bounds = (np.int32(one) if isinstance(one, int) else one for one in (start, stop))
    lax.fori_loop(*bounds, lambda index, _: body(jnp.int32(index)), None)


def unravel(index: Raw, shape: Sequence[int]) -> list[Raw]:
    parts = [lax.div(index, np.int32(stride)) for stride in strides_of(shape)]
    return [
        parts[0],
        *(lax.rem(part, np.int32(size)) for part, size in zip(parts[1:], shape[1:], strict=True)),
    ]


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ghost(read: Callable[[], Raw], scale: float, offset: float, shape: Sequence[int], dtype: np.dtype) -> Raw:
    """A constant ghost must not inherit the NaN of the cell beside it."""
    if not scale:
        return jnp.full(shape, offset, dtype)
    return read() if (scale, offset) == (1, 0) else read() * scale + offset


class Window(ABC):
    """The steps of window `number`. A subclass moves the data."""

    def __init__(self, refs: Arrays, code: Any, layout: Any, interpret: Any, number: Raw) -> None:
        self.interpret = interpret
        self.refs, self.code, self.layout, self.number = refs, code, layout, number
        self.place = unravel(number, layout.each("windows"))
        self.origin = [at * axis.stride for at, axis in zip(self.place, layout.axes, strict=True)]

    @abstractmethod
    def fetch(self, side: Raw) -> None:
        """Copy the window from that side of the states to the first buffers."""

    @abstractmethod
    def put(self, side: Raw, buffers: Sequence[Raw]) -> None:
        """Copy the window's own cells back."""

    @abstractmethod
    def fill(self, wall: Any, buffers: Sequence[Raw]) -> None:
        """Write a wall's ghosts."""

    @abstractmethod
    def sweep(self, compute: Compute, buffers: Sequence[Raw], targets: Sequence[Raw]) -> None:
        """Write a stage's results for every chunk."""

    @abstractmethod
    def inject(self, buffer: Raw, amounts: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        """Add a step's amounts to the patches from `start` to `stop`."""

    @abstractmethod
    def probe(self, buffer: Raw, readings: Any, row: Raw, start: Raw, stop: Raw, corners: Any) -> None:
        """Copy those patches to a step's readings."""

    def apply(self, name: str, operands: Sequence[Raw], options: dict[str, Any]) -> Raw:
        """One instruction of the rule. Only an interpreted kernel meets XLA, which would rewrite it."""
        if self.interpret:
            return _as_written.apply(_run, name, operands, "cpu", **options)
        return _run(name, *operands, **options)

    def run(self, walls: Any) -> None:
        refs, code = self.refs, self.code

        def patches(index: int) -> tuple[Raw, Raw, Any]:
            bounds, corners = refs.patches[2 * index : 2 * index + 2]
            return bounds[self.number], bounds[self.number + 1], corners

        def step(row: Raw, buffers: list[Raw]) -> list[Raw]:
            for stage, own_walls in zip(code.stages, walls, strict=True):
                for wall in own_walls:
                    pl.when(self.place[wall.axis] == wall.window)(functools.partial(self.fill, wall, buffers))
                if stage.writes:
                    self.sweep(self._formula(stage, row), buffers, [buffers[at] for at, _ in stage.writes])
                buffers = [buffers[at] for at in stage.order]
                for source, field in stage.sources:
                    self.inject(buffers[field], refs.amounts[source], row, *patches(source))
            for index, (field, readings) in enumerate(
                zip(code.probes, refs.readings, strict=True), code.sources
            ):
                self.probe(buffers[field], readings, row, *patches(index))
            return buffers

        self.fetch(refs.control[0])
        steps = jnp.minimum(refs.control[1], self.layout.depth)
        buffers = lax.fori_loop(np.int32(0), steps, step, list(map(jnp.int32, range(code.buffers))))
        self.put(1 - refs.control[0], buffers[: code.fields])

    def _formula(self, stage: Any, row: Raw) -> Compute:
        inputs = [dict(step.parameters) for step in stage.instructions if step.name == "scalar"]
        scalars = {
            (index, at): self.refs.tables[index][row * len(self.code.tables[index][1]) + at]
            for index, at in ((one["index"], one["at"]) for one in inputs)
        }

        def compute(load: Load, shape: Shape) -> list[Raw]:
            values: list[Raw] = []
            for name, operands, parameters in stage.instructions:
                options = dict(parameters)
                if operands:
                    values.append(self.apply(name, [values[one] for one in operands], options))
                else:
                    key = options["index"], options["at"]
                    values.append(
                        jnp.broadcast_to(scalars[key] if name == "scalar" else load(name, *key), shape)
                    )
            return [values[at] for _, at in stage.writes]

        return compute

    def each_chunk(self, body: Callable[[list[Raw]], None]) -> None:
        """Call `body` with the first cell of each chunk, not counting the margins."""
        chunk = self.layout.chunk
        counts = [extent // size for extent, size in zip(self.layout.each("extent"), chunk, strict=True)]
        loop(
            0,
            math.prod(counts),
            lambda n: body([at * size for at, size in zip(unravel(n, counts), chunk, strict=True)]),
        )
