"""Running a function on NumPy, as it was written: if it cannot be compiled, or would only lose by that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, tree, views
from tpuapps.core.dispatch import placing, running_on_numpy
from tpuapps.runtime import devices
from tpuapps.runtime.tracing.arguments import Arguments
from tpuapps.runtime.tracing.graphs import ELEMENTWISE, Block
from tpuapps.runtime.tracing.watching import Watch

_VIEWS = frozenset(("reshape", "transpose", "broadcast_to", "slice", "dynamic_slice", "flip", "barrier"))
_PASSES = ELEMENTWISE | {"dot", "reduce", "argmax", "argmin", "dynamic_update_slice", "concat", "number"}
_POINTWISE = ELEMENTWISE | {"number", "broadcast_to", "barrier"}
_LEAST_COPIED = 8 << 20
# A call of NumPy's takes about as long as copying so many bytes, and an element's copy as so many products.
_BYTES_PER_CALL, _PRODUCTS_PER_COPY = 8192, 64


def _nbytes(*values: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in values)


def is_bound_by_copies(block: Block) -> bool:
    """Whether copying NumPy arguments for a CPU's program would take longer than NumPy's whole work.

    That is so for thin matrix products, and for a single pass of plain arithmetic: NumPy reads the arrays in
    place, and there is little to fuse. Pointwise functions run in blocks, which spares them the copies.
    """
    copied = _nbytes(*block.inputs)
    if copied < _LEAST_COPIED:
        return False
    temporaries, products, large = 0, 0, []
    for step in block.instructions:
        if step.name in _VIEWS:
            continue
        made = step.operands[1] if step.name == "dynamic_update_slice" else step.results[0]
        if step.name not in _PASSES or (step.name == "dot" and made.dtype.char not in "fdFD"):
            return False
        temporaries += _BYTES_PER_CALL + _nbytes(made)
        large += [step.name] if _nbytes(*step.operands) > _BYTES_PER_CALL else []
        if step.name == "dot":
            summed = (step.operands[0].shape[axis] for axis in dict(step.parameters)["contract"][0])
            products += math.prod(made.shape) * math.prod(summed)
    if products:
        elements = sum(math.prod(x.shape) for x in block.inputs)
        return products <= _PRODUCTS_PER_COPY * elements and temporaries <= 1.25 * copied
    is_pointwise = all(step.name in _POINTWISE for step in block.instructions)
    is_one_pass = large in (["add"], ["subtract"], ["multiply"], ["divide"])
    return is_one_pass and not is_pointwise and temporaries <= 1.25 * (copied + _nbytes(*block.outputs))


def run_on_host(function: Callable[..., Any], inputs: Any, arguments: Arguments, watch: Watch) -> Any:
    """`function(*inputs)`, with results where its arguments are."""
    needs_arrays = "at" in watch.names  # NumPy's arrays lack it, so ours on the NumPy backend stand in
    given, host = arguments.arrays, devices.host_device()
    stand_ins: dict[int, Any] = {}
    with placing(host), running_on_numpy(not needs_arrays):
        for position, x in given.items():
            if arguments.overlaps(position, watch.arrays):
                if isinstance(x, Array) or not needs_arrays:
                    continue  # copies would not overlap
                raise ValueError(
                    "A function that uses .at cannot write to NumPy arguments that overlap. Copy one."
                )
            if needs_arrays:
                stand_ins[position] = core.dispatch.ambient.namespace.array(np.asarray(x))
            elif isinstance(x, Array):
                stand_ins[position] = np.array(x)[()] if x.is_scalar else np.array(x)
            elif not isinstance(arguments.leaves[position], np.ndarray):
                stand_ins[position] = x
        leaves = [stand_ins.get(position, leaf) for position, leaf in enumerate(arguments.leaves)]
        passed = tree.unflatten(arguments.structure, leaves) if stand_ins else inputs
        copies = list(zip(_containers(inputs), _containers(passed), strict=True)) if stand_ins else []
        result = function(*passed)
    originals = {id(leaf): original for leaf, original in zip(leaves, arguments.leaves, strict=True)}
    originals |= {id(copy): original for original, copy in copies}
    for position, stand_in in stand_ins.items():
        if stand_in is not given[position]:
            _write_back(given[position], np.asarray(stand_in))

    def placed(leaf: Any) -> Any:
        if id(leaf) in originals and isinstance(leaf, Array | np.ndarray):
            return originals[id(leaf)]
        if arguments.device is None:
            if isinstance(leaf, Array):
                return np.array(leaf)[()] if leaf.is_scalar else np.array(leaf)
            return leaf
        base = originals.get(id(leaf.base)) if isinstance(leaf, np.ndarray) and leaf.size else None
        if isinstance(base, Array) and leaf.dtype == base.dtype:
            return views.strided(base, leaf.base, leaf)
        is_numeric = isinstance(leaf, Array | np.number | np.bool_) or type(leaf) in (np.ndarray, np.memmap)
        return core.to_device(np.array(leaf), arguments.device) if is_numeric else leaf

    def restored(item: Any) -> Any:
        return originals[id(item)] if id(item) in originals else tree.map_leaves(placed, item, as_is=True)

    for original, copy in copies:  # the function may have changed them
        if isinstance(original, list):
            original[:] = map(restored, copy)
        elif isinstance(original, dict):
            items = {key: restored(copy[key]) for key in copy}
            original.clear()
            original.update(items)
    returned = tree.flatten(result)[0]
    stays = arguments.device is None and not stand_ins and Array not in map(type, returned)
    return result if stays else tree.map_leaves(placed, result, as_is=True)


def _write_back(original: Any, values: np.ndarray) -> None:
    if original.shape != values.shape:
        original.shape = values.shape
    if np.asarray(original).tobytes() != values.tobytes():
        original[...] = values


def _containers(node: Any) -> Iterator[Any]:
    if isinstance(node, tuple | list) or type(node) in tree.DICTS:
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from _containers(child)
