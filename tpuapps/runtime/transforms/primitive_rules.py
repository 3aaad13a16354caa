"""Derivatives of the primitives for which a framework has none, or has another than JAX's.

Each takes the results' cotangents, the results and the operands, and gives the operands' cotangents.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime.transforms.closures import close, pull_back

Axes = tuple[int, ...]
Arrays = list[Array]


def _through(function: Callable[[Array], Array], x: Array, cotangent: Array) -> list[Any]:
    """The derivative of another way to compute the same."""
    return pull_back(close(function, [x], differentiated=True).block, [x], [True], [cotangent])[1]


def _broadcast_to(seeds: Arrays, _: Any, x: Array, shape: Axes) -> Arrays:
    aligned = (1,) * (len(shape) - x.ndim) + x.shape
    return [
        core.reshape(core.sum(seeds[0], [n for n, size in enumerate(shape) if size != aligned[n]]), x.shape)
    ]


def _sum(seeds: Arrays, _: Any, x: Array, how: str, axes: Axes) -> Arrays:
    return [core.broadcast_to(core.expand_dims(seeds[0], axes), x.shape)]


def _extreme(seeds: Arrays, results: Arrays, a: Array, b: Array) -> Arrays:
    """Equal operands get half each."""
    share = core.where(a == b, seeds[0] / 2, seeds[0])
    return [core.where(x == results[0], share, 0) for x in (a, b)]


def _divide(seeds: Arrays, results: Arrays, a: Array, b: Array) -> Arrays:
    """JAX squares the divisor, which leaves the dtype's range long before the slope does."""
    return [seeds[0] / b, -(seeds[0] / b) * results[0]]


def _fmod(seeds: Arrays, results: Arrays, a: Array, b: Array) -> Arrays:
    return [seeds[0], -seeds[0] * core.rint((a - results[0]) / b)]


def _pad(seeds: Arrays, _: Any, x: Array, value: Array, widths: Sequence[tuple[int, int]]) -> Arrays:
    lows = [low for low, _ in widths]
    border = core.dynamic_update_slice(seeds[0], core.zeros_like(x), lows)
    return [core.dynamic_slice(seeds[0], lows, x.shape), core.sum(border)]


def _dynamic_slice(seeds: Arrays, _: Any, x: Array, *starts: Array, sizes: Axes) -> list[Any]:
    return [core.dynamic_update_slice(core.zeros_like(x), seeds[0], starts), *[None] * len(starts)]


def _dynamic_update_slice(seeds: Arrays, _: Any, x: Array, update: Array, *starts: Array) -> list[Any]:
    rest = core.dynamic_update_slice(seeds[0], core.zeros_like(update), starts)
    return [rest, core.dynamic_slice(seeds[0], starts, update.shape), *[None] * len(starts)]


def _scatter(seeds: Arrays, results: Arrays, x: Array, indices: Array, updates: Array, how: str) -> list[Any]:
    def per_row(flags: Array) -> Array:
        return core.reshape(flags, (-1, *[1] * (x.ndim - 1)))

    def at_updates(values: Array) -> Array:
        return core.where(per_row((indices >= 0) & (indices < len(x))), core.gather(values, indices), 0)

    (seed,), (result,) = seeds, results
    if how == "add":
        return [seed, None, at_updates(seed)]
    if how == "set":  # of several updates to one row, the same one wins here
        numbers = core.iota(len(indices))
        winners = core.scatter(core.full(len(x), -1, np.int32), indices, numbers)
        has_won = per_row(core.gather(winners, indices) == numbers)
        return [core.where(per_row(winners < 0), seed, 0), None, core.where(has_won, at_updates(seed), 0)]
    if how == "mul":  # by the product of the other factors, which a zero leaves out of reach of a division
        is_zero, factors = updates == 0, core.where(updates == 0, 1, updates)
        zeros = core.scatter(core.zeros(x.shape, np.int32), indices, is_zero, "add")
        others = at_updates(seed * core.scatter(x, indices, factors, "mul")) / factors
        of_updates = core.where(core.gather(zeros, indices) == is_zero, others, 0)
        return [core.scatter(seed, indices, updates, "mul"), None, of_updates]
    is_best = updates == core.gather(result, indices)
    share = seed / core.maximum(core.scatter(core.astype(x == result, x.dtype), indices, is_best, "add"), 1)
    return [core.where(x == result, share, 0), None, core.where(is_best, at_updates(share), 0)]


def _accumulate(seeds: Arrays, _: Any, x: Array, how: str, axis: int) -> Arrays:
    if how == "add":
        return [core.flip(core.accumulate(core.flip(seeds[0], axis), "add", axis), axis)]
    merge = {"mul": core.multiply, "min": core.minimum, "max": core.maximum}[how]

    def by_doubling(totals: Array) -> Array:
        for reach in (1 << n for n in range((x.shape[axis] - 1).bit_length())):
            merged = merge(
                core.slice_axis(totals, 0, -reach, axis), core.slice_axis(totals, reach, None, axis)
            )
            totals = core.concat([core.slice_axis(totals, 0, reach, axis), merged], axis)
        return totals

    return _through(by_doubling, x, seeds[0])


def _sort(seeds: list[Any], _: Any, *operands: Array, keys: int) -> list[Any]:
    places = core.broadcast_to(core.iota(operands[0].shape[-1]), operands[0].shape)
    ranks = core.argsort(core.sort_together(*core.stop_gradient(operands[:keys]), places, keys=keys)[-1])
    return [x if x is None else core.gather_along_axis(x, ranks) for x in seeds]


def _dot(
    seeds: Arrays, _: Any, a: Array, b: Array, contract: Any, batch: Any, dtype: np.dtype, highest: bool
) -> Arrays:
    free = [[n for n in range(x.ndim) if n not in contract[s] + batch[s]] for s, x in enumerate((a, b))]
    count, precision = len(batch[0]), "highest" if highest else "fast"
    in_result = range(count, count + len(free[0])), range(count + len(free[0]), seeds[0].ndim)

    def of(side: int, other: Array) -> Array:
        axes = (in_result[1 - side], free[1 - side]), (range(count), batch[1 - side])
        summed = [contract[side][n] for n in np.argsort(contract[1 - side])]
        order = np.argsort([*batch[side], *free[side], *summed]).tolist()
        return core.transpose(core.dot(seeds[0], other, *axes, precision=precision), order)

    return [of(0, b), of(1, a)]


def _conv(
    seeds: Arrays,
    _: Any,
    x: Array,
    kernel: Array,
    strides: Axes,
    padding: Any,
    dtype: np.dtype,
    highest: bool,
) -> Arrays:
    (seed,), precision = seeds, "highest" if highest else "fast"
    space = range(1, x.ndim - 1)
    padded = core.pad_constant(x, [(0, 0), *padding, (0, 0)])
    for axis, stride in zip(space, strides, strict=True):  # the cotangent of a convolution without strides
        widths = [(0, (stride - 1) * (n == axis + 1)) for n in range(x.ndim + 1)]
        spaced = core.pad_constant(core.expand_dims(seed, axis + 1), widths)
        seed = core.reshape(spaced, (*seed.shape[:axis], -1, *seed.shape[axis + 1 :]))
        seed = core.slice_axis(seed, 0, padded.shape[axis] - kernel.shape[axis - 1] + 1, axis)
    turned = core.swapaxes(core.flip(kernel, range(len(space))), -1, -2)
    whole = core.conv(seed, turned, padding=[(n - 1, n - 1) for n in kernel.shape[:-2]], precision=precision)
    of_x = core.dynamic_slice(whole, [0, *(low for low, _ in padding), 0], x.shape)
    of_kernel = core.conv(core.swapaxes(padded, 0, -1), core.moveaxis(seed, 0, -2), precision=precision)
    return [of_x, core.moveaxis(of_kernel, 0, -2)]


def _complex_sign(seeds: Arrays, _: Any, x: Array) -> Arrays:
    return _through(lambda z: core.where(z == 0, 0, z / abs(z)), x, seeds[0])


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "astype": lambda seeds, *_, dtype: seeds,
    "barrier": lambda seeds, *_: seeds,
    "nextafter": lambda seeds, *_: [seeds[0], None],
    "absolute": lambda seeds, _, x: [core.where(x >= 0, seeds[0], -seeds[0])],
    "sign": _complex_sign,
    "broadcast_to": _broadcast_to,
    "reduce": _sum,
    "maximum": _extreme,
    "minimum": _extreme,
    "divide": _divide,
    "fmod": _fmod,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": _scatter,
    "accumulate": _accumulate,
    "sort": _sort,
    "dot": _dot,
    "conv": _conv,
}


def backward_of(
    name: str, dtype: np.dtype, parameters: Mapping[str, Any], underived: Collection[str]
) -> Callable[..., Sequence[Any]] | None:
    """The rule for a primitive whose first operand has this dtype, if it needs one."""
    how = parameters.get("how")
    if (name == "reduce" and how != "add") or (name, dtype.kind) == ("absolute", "c"):
        return None
    is_lacked_by_all = name in ("barrier", "nextafter", "divide") or (name, how) == ("scatter", "mul")
    return (
        _RULES[name] if is_lacked_by_all or name in underived or (name, dtype.kind) == ("sign", "c") else None
    )
