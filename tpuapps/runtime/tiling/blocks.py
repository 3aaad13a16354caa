"""Running a pointwise function of large host arrays in blocks that stay in a CPU's cache.

As one program, such a function spends half of its time on memory: XLA copies each input, keeps whole
intermediate arrays, and takes fresh small pages for every one of them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuapps.backends import Device, hardware
from tpuapps.core import Array, activity, tree
from tpuapps.core.dispatch import NotPointwiseError
from tpuapps.core.recording import Formula, Node, recording
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.executors.pool import TaskGroup
from tpuapps.runtime.programs import CACHE_SIZE, BoundedCache, Call
from tpuapps.runtime.tiling.pieces import aligned_spans

REASON = "a pointwise function of large host arrays, in blocks that stay in the cache"
BLOCK_BYTES = 2 << 20
# Below this size the whole arrays stay in the cache, so one program is as fast.
LEAST_BYTES = 4 << 20

_known = BoundedCache(CACHE_SIZE)


def keep_freed_pages() -> None:
    """Once glibc has freed this much at once, it reuses the pages of blocks in place of mapping new ones."""
    np.empty(16 << 20, np.uint8)


@dataclass(frozen=True, eq=False)
class Blocks:
    """A function's formula, the nesting, shape and dtypes of its results, and the elements in a block.

    What the function took from a shape, as in `x / len(x)`, is among `numbers`, so it holds for any block.
    """

    formula: Formula
    numbers: list[np.ndarray]
    structure: Hashable
    shape: tuple[int, ...]
    dtypes: tuple[np.dtype, ...]
    size: int

    @property
    def count(self) -> int:
        return -(-math.prod(self.shape) // self.size)

    def _kernel(self, *arguments: Array) -> list[Array]:
        inputs: dict[str, Sequence[Any]] = {"argument": arguments, "number": self.numbers}
        values = self.formula.evaluate(lambda name, index: inputs[name][index], (self.size,))
        return [values[place] for place in self.formula.results]

    def run(self, leaves: Sequence[Any], device: Device) -> tuple[Any, bool]:
        """The results as NumPy arrays, and whether a program had to be compiled."""
        total = math.prod(self.shape)
        inputs = [x.reshape(-1) if x.ndim else x for x in leaves]
        outputs = [np.empty(total, dtype) for dtype in self.dtypes]
        keep_freed_pages()

        def run_block(span: slice) -> bool:
            # A short span is computed with its neighbours, so that one program serves all.
            start = min(span.start, total - self.size)
            blocks = [x[start : start + self.size] if x.ndim else x for x in inputs]
            results, compiled = Call(self._kernel, blocks, {}).run(device)
            for output, result in zip(outputs, results, strict=True):
                output[span] = np.asarray(result)[span.start - start : span.stop - start]
            return compiled

        spans = aligned_spans(total, self.size, [x for x in inputs if x.ndim])
        with TaskGroup(hardware.cores()) as group:
            compilations = sum(map(activity.result_of, [group.submit(run_block, span) for span in spans]))
        return tree.unflatten(self.structure, (x.reshape(self.shape) for x in outputs)), compilations > 0


def _record(call: Call, device: Device, shape: tuple[int, ...]) -> Blocks | None:
    """None unless the function is pointwise, and each of its arrays is one number or has this shape."""
    structures: list[Hashable] = []
    numbers: list[np.ndarray] = []

    def capture(array: Any) -> Node:
        if not isinstance(array, np.ndarray) or array.ndim:
            raise NotPointwiseError("an array that is not an argument")
        numbers.append(array)
        return Node.input("number", array, index=len(numbers) - 1)

    arguments = [Node.input("argument", spec, index=index) for index, spec in enumerate(call.specs)]
    try:
        with recording(device) as trace:
            results = call.flat_function(trace, structures)(*arguments)
        formula = Formula.of(results, capture)
    except NotPointwiseError:
        return None
    broadcasts = {dict(step.parameters).get("shape", shape) for step in formula.instructions}
    if not {result.shape for result in results} == broadcasts == {shape}:
        return None
    dtypes = tuple(result.dtype for result in results)
    size = BLOCK_BYTES // max(x.dtype.itemsize for x in (*results, *arguments))
    return Blocks(formula, numbers, structures[0], shape, dtypes, size)


def blocks_for(call: Call, device: Device) -> Blocks | None:
    """How to run this call in blocks, or None if it should be one program."""
    if any(isinstance(leaf, Array) for leaf in call.leaves):
        return None
    if not any(leaf.nbytes >= LEAST_BYTES for leaf in call.leaves) or settings().plan_for is not None:
        return None
    if device.kind != "cpu" or device.count > 1 or device.backend == "numpy":
        return None
    if len(shapes := {spec.shape for spec in call.specs} - {()}) != 1:
        return None
    key = call.signature, device, settings().precision
    if (entry := _known.get(key)) is None:
        entry = (_record(call, device, shapes.pop()),)
        _known.add(key, entry)
    return entry[0]
