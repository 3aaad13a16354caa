"""Keeping float64 work off a device that would give its values the range of float32.

Every launch of a kernel passes a `RangeCheck`, which raises `OutOfRangeError`. `in_range` then does the work
again on the CPU. A CPU that runs such a device's plan makes the same checks, and so takes the same way.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from tpuapps import backends, core
from tpuapps.backends import Device
from tpuapps.core import Array, checks, donation, tree
from tpuapps.core.dispatch import STEEP, ambient, current_trace
from tpuapps.core.errors import UnsupportedError
from tpuapps.runtime import devices
from tpuapps.runtime.configuration import config, planned_for, settings
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.programs import Call
from tpuapps.runtime.report import profiling
from tpuapps.runtime.tiling.pieces import Piece, Tile
from tpuapps.runtime.tiling.resident import Resident
from tpuapps.runtime.tracing.graphs import Block
from tpuapps.runtime.tracing.rolling import Table

Value = TypeVar("Value")

# The magnitudes that a pair of float32 holds. Below these, the second of the pair is subnormal.
_LEAST, _MOST = 2.0**-102, float(np.finfo(np.float32).max)
# An array's largest magnitude must leave room for sums of products.
_LEAST_SCALE, _MOST_SCALE = 2.0**-50, 2.0**50
_WIDE = (np.float64, np.complex128)
_SCAN_VALUES = 1 << 16
_SAMPLE_VALUES = 1 << 12
_BAND_BITS = 4
_LEAST_EXPONENT = -746.0  # below it, exp is zero in float64 too


class OutOfRangeError(UnsupportedError):
    """The planned device cannot hold these values. The message becomes the reason in a plan."""


class _Magnitudes(NamedTuple):
    """Of the finite values that are not zero. Without any, `least` is infinite and `most` is zero."""

    least: float
    most: float
    is_finite: bool


def _extremes(x: Any) -> tuple[Any, Any, Any]:
    xp: Any = core if isinstance(x, Array) else np
    sizes = xp.maximum(abs(x.real), abs(x.imag)) if x.dtype.kind == "c" else abs(x)
    is_finite = sizes < math.inf
    return (
        xp.min(xp.where(sizes > 0, sizes, math.inf)),
        xp.max(xp.where(is_finite, sizes, 0)),
        xp.all(is_finite),
    )


def _readable(x: Any) -> Any:
    """A CPU's array is read in place, which costs less than a program for each shape."""
    is_on_cpu = isinstance(x, Array) and x.device.kind == "cpu"
    return backends.load(x.device.backend).get(x.raw) if is_on_cpu else x


def _scan(x: Any) -> _Magnitudes:
    if isinstance(x, Array):
        found = [Call(_extremes, [x], {}).run(x.device)[0]]
    else:
        blocks = np.nditer(x, ["external_loop", "buffered"], buffersize=_SCAN_VALUES)
        found = list(map(_extremes, blocks))
    least, most, is_finite = zip(*found, strict=True)
    return _Magnitudes(min(map(float, least)), max(map(float, most)), all(is_finite))


_known: dict[int, _Magnitudes] = {}
_passed: weakref.WeakSet[Block] = weakref.WeakSet()


def _magnitudes(x: Any) -> _Magnitudes:
    """A framework's arrays never change, so each is scanned once, however many programs read it."""
    if not isinstance(x, Array) or x.device.backend == "numpy":
        return _scan(_readable(x))
    raw = x.raw
    if id(raw) not in _known:
        _known[id(raw)] = _scan(_readable(x))
        weakref.finalize(raw, _known.pop, id(raw), None)
    return _known[id(raw)]


def _wide_floats(values: Any) -> list[Any]:
    leaves = (np.asarray(x) if isinstance(x, float | complex) else x for x in tree.flatten(values)[0])
    arrays = (x for x in leaves if isinstance(x, np.ndarray | Array))
    return [x for x in arrays if x.dtype in _WIDE and x.size]


def sample_of(x: Any) -> np.ndarray:
    """Some thousands of an array's values, from all over it."""
    x, budget, steps = _readable(x), float(_SAMPLE_VALUES), [1] * x.ndim
    for done, axis in enumerate(np.argsort(x.shape)):
        steps[axis] = int(x.shape[axis] / max(budget, 1) ** (1 / (x.ndim - done))) | 1
        budget /= max(x.shape[axis] / steps[axis], 1)
    return np.asarray(x[tuple(slice(None, None, step) for step in steps)]).ravel()


def has_background(sample: np.ndarray, below: float) -> bool:
    """Whether values pile up at some level under `below` other than zero.

    A tail that fades, such as a Gaussian's, spreads evenly over the exponents, and is no background.
    """
    sizes, chance = np.abs(sample[np.isfinite(sample) & (sample != 0)]).astype(np.float64), len(sample) / 1000
    if np.count_nonzero(sizes < below) <= chance:
        return False
    bands = (np.frexp(sizes.max())[1] - np.frexp(sizes)[1]) // _BAND_BITS
    above = np.bincount(bands + 1)[:-1]
    faint = np.bincount(bands[sizes < below], minlength=len(above))
    return bool((faint > 2 * above + chance).any())


@dataclass(frozen=True)
class RangeCheck:
    """The checks for programs on `target`. The flags are those of `Strategy`."""

    target: Target
    has_tails: bool = False
    may_overflow: bool = False

    def _refuse(self, found: str) -> OutOfRangeError:
        return OutOfRangeError(f"float64 on {self.target.name} has no room for {found}")

    def inputs(self, values: Any) -> bool:
        """Check nested arrays and numbers that will go to the device as float64. Tells if all are finite."""
        if self.target.has_native_64_bit:
            return True
        are_finite = True
        for x in _wide_floats(values):
            least, most, is_finite = _magnitudes(x)
            low, high = (_LEAST, _MOST) if x.size == 1 else (_LEAST_SCALE, _MOST_SCALE)
            if most and not low <= most <= high:
                raise self._refuse(f"work on values of {most:.3g}")
            if least < _LEAST and (not self.has_tails or has_background(sample_of(x), _LEAST)):
                raise self._refuse(f"work on values of {least:.3g}")
            are_finite &= is_finite
        return are_finite

    def run(self, call: Call, device: Device) -> tuple[Any, bool]:
        """`call.run(device)`, between the checks."""
        if self.target.has_native_64_bit:
            return call.run(device)
        are_finite = self.inputs([call.leaves, list(call.options.values())])
        results, compiled = call.run(device)
        self.outputs(results, are_finite)
        return results, compiled

    def outputs(self, results: Any, from_finite: bool) -> None:
        """On the device itself, an overflow shows only as an infinity or NaN that no input explains."""
        if self.may_overflow and not self.target.has_native_64_bit:
            for found in map(_magnitudes, _wide_floats(results)):
                if found.most > _MOST or (from_finite and not found.is_finite):
                    raise self._refuse("the results")

    def may_refuse(self, results: Sequence[Any]) -> bool:
        """Whether a program with results of these dtypes may have to run again, on the same inputs."""
        return not self.target.has_native_64_bit and any(x.dtype in _WIDE for x in results)

    def constants(self, block: Block) -> None:
        """Check the numbers that a user's function builds into its program."""
        if not self.target.has_native_64_bit and block not in _passed:
            for step in block.instructions:
                if not step.place:  # the library's kernels know the device's range
                    self.inputs([x.values if isinstance(x, Table) else x for x in step.operands])
                    for inner in step.blocks:
                        self.constants(inner)
            _passed.add(block)

    def foresee(self, pieces: Sequence[Piece]) -> None:
        """The check of inputs for a plan. It leaves out those that must be computed or read from disk."""
        if self.target.has_native_64_bit:
            return
        items = {id(item): item for piece in pieces for item in (*piece.inputs, *piece.options.values())}
        for item in items.values():
            value = item.load if isinstance(item, Resident) else item
            if isinstance(value, Tile) and isinstance(value.source, np.ndarray | Array):
                value = value() if _wide_floats(value.source) else None
            self.inputs(value)


def in_range(attempt: Callable[[str], Value]) -> Value:
    """`attempt("")`, or if that is out of the planned device's range, `attempt(reason)` on the CPU."""
    try:
        return attempt("")
    except OutOfRangeError as error:
        if current_trace() is not None:  # only a whole program can move
            raise
        reason = f"on the CPU, since {error}"
    with config(device="cpu", plan_for="cpu"):
        return attempt(reason)


def _stays_in_range(x: Any, result: Array, name: str) -> Array:
    """For a steep function, whose result the device would flush to zero or make infinite."""
    size, is_positive = abs(result), x > _LEAST_EXPONENT if name == "exp" else x != 0
    return ~core.any(core.isfinite(x) & ((size > _MOST) | ((size < _LEAST) & is_positive)))


def _refuse_steep(target: str, name: str, _: float = 0) -> NoReturn:
    raise OutOfRangeError(f"float64 on {target} has no room for a value of {name}")


def _check_steep(name: str, x: Any, result: Array, device: Device) -> None:
    target = devices.target_for(device, settings())
    if result.dtype == np.float64 and not target.has_native_64_bit:
        checks.require(_stays_in_range(x, result, name), 0, _refuse_steep, target.name, name)


def _single_call(name: str, operands: Any, device: Device, work: Callable[[Device], Value]) -> Value:
    """The same for a primitive outside any program. Its result stays where it was computed."""
    if device.kind != "tpu" and planned_for() is None:
        return work(device)
    # An update may overwrite its operand, so it cannot run twice. Within range, it cannot overflow either.
    check = RangeCheck(devices.target_for(device, settings()), may_overflow=name not in donation.UPDATES)

    def attempt(reason: str) -> Value:
        if not reason:
            are_finite = check.inputs(operands)
            check.outputs(result := work(device), are_finite)
            is_steep = name in STEEP and not check.target.has_native_64_bit and operands[0].dtype == "f8"
            if is_steep and not Call(_stays_in_range, [operands[0], result], {"name": name}).run(device)[0]:
                _refuse_steep(check.target.name, name)
            return result
        host = device if device.kind == "cpu" else devices.current_device()
        with profiling.step() as step:
            if step:
                step.describe(name, "eager", reason, host.label, host.backend)
            return work(host)

    return in_range(attempt)


ambient.in_range, ambient.check_steep = _single_call, _check_steep
