"""How strategies cut work up: pieces, their sizes, the tiles that feed them, and their reassembly."""

import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.backends.base import ALIGNMENT
from tpuapps.core import Array
from tpuapps.core.errors import MemoryLimitError
from tpuapps.core.tapes import adopted
from tpuapps.core.tiles import Region, Sink, Source
from tpuapps.runtime.planning.targets import Target

# Ctrl-C is noticed, and progress shown, between pieces.
SECONDS_PER_PIECE = 0.5
_FINE_BUCKETS_FROM = 4096
_USUAL_OFFSET = 16  # where a large NumPy array starts within a cache line


@dataclass(frozen=True, eq=False)
class Piece:
    """One call of a strategy's kernel: `kernel(*inputs, **options)`.

    - `inputs`: arrays, numbers, or nested tuples of them. A callable, such as a `Tile`, is called when the
      piece's turn comes, so that only the running pieces take memory. An object that the previous piece
      also had stays on the device. One from `Residents.keep` stays for later rounds and calls too.
    - `options`: hashable values that are built into the program.
    - `nbytes`: an estimate of the most device memory that the kernel holds.
    - `where`: anything that `combine` needs to place the output.
    - `iterations`: the trips of any loop whose bound is not built in. Used for cycle estimates only.
    - `exact_options`: for a kernel that quantises, the options with which it does not. Among unlike devices
      the CPU uses them, and takes every piece whose first input has a wide range of values.
    - `fetched`: picks from the kernel's output the arrays that `combine` will bring to the host. They then
      start on their way as soon as they are computed.
    """

    inputs: Sequence[Any]
    options: Mapping[str, Hashable] = field(default_factory=dict)
    nbytes: int = 0
    where: Any = None
    iterations: int = 1
    exact_options: Mapping[str, Hashable] | None = None
    fetched: Callable[[Any], Any] | None = None

    def load(self) -> list[Any]:
        """The inputs, with each callable replaced by what it gives."""
        return [item() if callable(item) else item for item in self.inputs]


def bucket(size: int, minimum: int = 8) -> int:
    """Round up to one of a few sizes: powers of two, and from 4,096 on also their quarter steps."""
    size = max(int(size), minimum, 1)
    power = 1 << (size - 1).bit_length()
    step = power if power <= _FINE_BUCKETS_FROM else power // 8
    return -(-size // step) * step


@dataclass(frozen=True)
class Budget:
    """What a strategy may use when it splits its work.

    `nbytes` is the memory for one piece, and `seconds` the planner's estimate for the whole work on the
    device that will run it. `inline` means that the work is part of a program being traced, where it is
    neither split nor padded. `workers` is how many devices or cluster threads are waiting for pieces.
    """

    nbytes: int
    target: Target
    device: Device
    seconds: float = 0.0
    inline: bool = False
    workers: int = 1

    def bucket(self, size: int, minimum: int = 8) -> int:
        """The padded length for `size` items, so that similar lengths share a program."""
        return size if self.inline else bucket(size, minimum)

    def batch(
        self, items: int, item_bytes: float, *, fixed_bytes: float = 0, at_most: int | None = None
    ) -> int:
        """How many of `items` go in one piece; pad the last piece to the same number.

        The answer is a bucket size that fits the memory, and that takes about half a second at most.
        """
        if self.inline:
            return max(items, 1)
        fitting = (self.nbytes - fixed_bytes) // max(item_bytes, 1)
        if fitting < 1:
            self.require(fixed_bytes + max(item_bytes, 1))
        cap = int(min(fitting, at_most or math.inf, self.timely(items) if self.is_long else math.inf))
        whole = bucket(items)
        return whole if whole <= cap else 1 << (cap.bit_length() - 1)

    def by_memory_alone(self) -> "Budget":
        """For one round of many: the estimate of the whole work's time says nothing of how to cut it."""
        return replace(self, seconds=0, workers=1)

    @property
    def is_long(self) -> bool:
        return not self.inline and (self.seconds > SECONDS_PER_PIECE or self.workers > 1)

    def timely(self, items: int) -> int:
        """How many of `items`, which make up the whole work, take half a second and leave no worker idle."""
        pieces = max(self.seconds / SECONDS_PER_PIECE, self.workers) if self.is_long else 1
        return max(1, int(items / pieces))

    def require(self, nbytes: float) -> None:
        """Raise `MemoryLimitError` unless a piece of this size fits."""
        if nbytes > self.nbytes and not self.inline:
            raise MemoryLimitError(
                f"one piece needs {format_bytes(nbytes)}, over the limit of {format_bytes(self.nbytes)}"
            )


def is_rehearsal(budget: Budget) -> bool:
    """Whether a CPU runs the plan of an accelerator."""
    return budget.device.kind == "cpu" and budget.target.kind != "cpu"


def format_bytes(nbytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes:.0f} B"


def spans(total: int, size: int) -> list[slice]:
    """Cut range(total) into slices of `size`. There is always at least one.

    >>> spans(5, 3)
    [slice(0, 3, None), slice(3, 5, None)]
    """
    return [slice(start, min(start + size, total)) for start in range(0, max(total, 1), size)]


def aligned_spans(total: int, size: int, arrays: Iterable[Any], *, repeatable: bool = False) -> list[slice]:
    """`spans` of the rows of `arrays`, after a first one of under 64 rows if that saves copying the others.

    XLA on a CPU reads a batch in place only if it starts on a cache line. With `repeatable` the cuts do not
    depend on where the arrays lie in memory, for results such as float sums that depend on the cuts.
    """
    layouts = [
        (_USUAL_OFFSET if repeatable else x.ctypes.data, x[:1].nbytes)
        for x in arrays
        if isinstance(x, np.ndarray) and (repeatable or x.flags.c_contiguous)
    ]

    def aligned_bytes(lead: int) -> int:
        return sum(step for start, step in layouts if (start + lead * step) % ALIGNMENT == 0)

    is_worthwhile = total > 2 * size and size % ALIGNMENT == 0
    lead = max(range(ALIGNMENT), key=aligned_bytes) if is_worthwhile else 0
    later = [slice(lead + rows.start, lead + rows.stop) for rows in spans(total - lead, size)]
    return [slice(0, lead), *later] if lead else later


@dataclass(frozen=True, eq=False)
class Tile:
    """A piece's input that is read when needed: `source[region]`, padded at the end up to `shape`.

    `region` and `shape` may leave out trailing axes. `fill` is a value, or "edge" to repeat the last one.
    """

    source: Source
    region: Region
    shape: tuple[int, ...] = ()
    fill: Any = 0
    dtype: Any = None

    @property
    def is_stored(self) -> bool:
        """Whether a cluster's worker can read this itself, because the source pickles as a reference."""
        return getattr(self.source, "is_stored", False)

    def _read(self) -> Any:
        return self.source[self.region]

    def __call__(self) -> Any:
        part = self._read()
        shape = self.shape + tuple(part.shape[len(self.shape) :])
        dtype = part.dtype if self.dtype is None else np.dtype(self.dtype)
        if shape == part.shape and dtype == part.dtype:
            return part
        widths = [(0, new - old) for new, old in zip(shape, part.shape, strict=True)]
        if isinstance(self.fill, str):
            for axis, (old, new) in enumerate(zip(part.shape, shape, strict=True)):
                if new > old:
                    take = core.gather if isinstance(part, Array) else np.take
                    part = take(part, np.minimum(np.arange(new), old - 1), axis)
            return part.astype(dtype)
        if isinstance(part, Array):
            return core.pad_constant(part.astype(dtype), widths, self.fill)
        padded = core.aligned_empty(shape, dtype)
        padded[tuple(map(slice, part.shape))] = part
        for axis, size in enumerate(part.shape):
            padded[(slice(None),) * axis + (slice(size, None),)] = self.fill
        return padded


def assemble(
    shape: tuple[int, ...],
    parts: Iterable[tuple[Region, Any]],
    *,
    out: Sink | None = None,
    on_device: bool = False,
) -> Any:
    """Put kernels' outputs at their regions of one array, cutting off their padding.

    The result is `out` if given, else an Array if `on_device`, else a NumPy array.
    """
    result: Any = out
    for region, part in parts:
        extents = [len(range(size)[span]) for span, size in zip(region, shape, strict=False)]
        keeps_device = on_device and out is None
        corner: Any = (*map(slice, extents), ...)
        block = (part if keeps_device else core.to_host(part))[corner]
        if result is None and block.shape == shape:
            result = block
        elif keeps_device:
            whole = (
                core.full(shape, core.zeros_like(block[(slice(0, 1),) * block.ndim]))
                if result is None
                else result
            )
            result = whole.at[region].set(block)
        else:
            result = np.empty(shape, block.dtype) if result is None else result
            result[region] = block
    return result


def like_inputs(result: Any, *inputs: Any) -> Any:
    """`result` on the device if any of the caller's `inputs` was, else as a NumPy array."""
    for value in inputs:
        if isinstance(value, Array):
            return core.to_device(result, None if isinstance(result, Array) else value.device)
    return result if core.dispatch.current_trace() is not None else core.to_host(result)


def as_source(value: Any) -> Any:
    """An Array or an array on disk as it is, and anything else as a NumPy array."""
    value = adopted(value)
    if type(value) is np.ndarray:  # the check of a protocol below would be much of a small call's time
        return core.as_host(value)
    if isinstance(value, Array):
        return value
    if hasattr(value, "nnz") and hasattr(value, "toarray"):
        raise TypeError(f"This needs a dense array, not {type(value).__name__}. Convert it with toarray().")
    if isinstance(value, str | os.PathLike):
        raise TypeError(f"This needs an array, not the path {str(value)!r}. Open it with storage.open.")
    is_lazy = isinstance(value, Source) and isinstance(value.dtype, np.dtype) and not hasattr(value, "iloc")
    return value if is_lazy and not isinstance(value, np.ndarray | np.generic) else core.as_host(value)
