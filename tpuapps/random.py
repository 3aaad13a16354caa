"""Random numbers that depend only on a key, and so are the same on every backend and device.

A key is an array of two uint32. Use each key once: `split` or `fold_in` make new ones. The generator is
Threefry-2x32 with 20 rounds, counted by position, and gives the same keys and bits as `jax.random`.
It is not fit for cryptography.
"""

import math
import operator
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array, dtypes
from tpuapps.core.primitives.conversion import Shape, as_shape
from tpuapps.core.tapes import accepting_foreign
from tpuapps.numpy.support import placed, run_fused

__all__ = ["bits", "fold_in", "key", "normal", "split", "uniform"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def threefry(key: Array, high: Any, low: Any) -> tuple[Array, Array]:
    """Two random words for each counter of two words."""
    words = key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY
    left, right = words[0] + high, words[1] + low
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << distance) | (right >> (32 - distance))) ^ left
        left, right = left + words[group % 3], right + (words[(group + 1) % 3] + group)
    return left, right


def _words(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Two random words for each element, counted in row-major order."""
    # A count for each axis, where one flat count would do, spares a TPU a change of layout.
    dtype = np.uint32 if math.prod(shape) < 2**32 else np.uint64
    position = core.zeros((), dtype)
    for length in shape:
        position = position[..., None] * length + core.iota(length, dtype)
    high = np.uint32(0) if dtype is np.uint32 else core.astype(position >> 32, np.uint32)
    return threefry(key, high, core.astype(position, np.uint32))


def _as_key(key: Any, caller: str) -> Array:
    is_array = isinstance(key, Array | np.ndarray)
    if not is_array or key.shape != (2,) or key.dtype != np.uint32:
        given = f"a {key.dtype} array of shape {key.shape}" if is_array else repr(key)
        raise TypeError(
            f"random.{caller} needs one key, but got {given}. Make one with ta.random.key(seed), or take one "
            "row of ta.random.split(key)."
        )
    return core.asarray(key)


def _as_sizes(shape: Shape) -> tuple[int, ...]:
    sizes = as_shape(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"negative dimensions are not allowed: got shape {sizes}")
    return sizes


def _as_integer(value: Any, bits: int, what: str) -> Any:
    """`value` as an unsigned integer of so many bits. Negative values wrap."""
    if isinstance(value, Array):
        if value.shape or value.dtype.kind not in "iu":
            raise TypeError(f"{what} must be one integer, not a {value.dtype} array of shape {value.shape}.")
        return core.astype(value, f"uint{bits}")
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    if not -(2 ** (bits - 1)) <= operator.index(value) < 2**bits:
        raise ValueError(f"{what} must fit in {bits} bits, but is {value}.")
    return np.array(operator.index(value) % 2**bits, f"uint{bits}")


def _one_of(dtype: Any, allowed: tuple[type, ...], caller: str) -> np.dtype:
    if dtypes.as_dtype(dtype) not in allowed:
        names = " or ".join(kind.__name__ for kind in allowed)
        raise TypeError(
            f"random.{caller} gives {names}, not {np.dtype(dtype)}. Convert the result with astype."
        )
    return np.dtype(dtype)


@accepting_foreign
@placed
def key(seed: Any) -> Array:
    """The key for an integer seed of up to 64 bits.

    >>> print(key(42))
    [ 0 42]
    """
    number = _as_integer(seed, 64, "A seed")
    return core.asarray((number >> np.array([32, 0], np.uint64)).astype(np.uint32))


def _split(key: Array, *, shape: tuple[int, ...]) -> Array:
    return core.stack(_words(key, shape), -1)


@accepting_foreign
@placed
def split(key: Any, num: Shape = 2) -> Array:
    """`num` independent keys, as rows.

    >>> first, second = split(key(0))
    >>> print(first)
    [1797259609 2579123966]
    """
    return run_fused(_split, _as_key(key, "split"), shape=_as_sizes(num))


def _fold_in(key: Array, data: Any) -> Array:
    return core.stack(threefry(key, np.uint32(0), data))


@accepting_foreign
@placed
def fold_in(key: Any, data: Any) -> Array:
    """Row `data` of `split(key, ...)`. With a loop's counter as `data`, it gives a key for each step.

    >>> print(fold_in(key(0), 0))
    [1797259609 2579123966]
    """
    return run_fused(_fold_in, _as_key(key, "fold_in"), _as_integer(data, 32, "random.fold_in's data"))


def _bits(key: Array, *, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    high, low = _words(key, shape)
    if dtype == np.uint64:
        return (core.astype(high, dtype) << 32) | core.astype(low, dtype)
    return core.astype(high ^ low, dtype)


@accepting_foreign
@placed
def bits(key: Any, shape: Shape = (), dtype: Any = np.uint32) -> Array:
    """Unsigned integers in which every bit is random.

    >>> print(bits(key(0), 2))
    [4070199207 4202968722]
    """
    dtype = _one_of(dtype, (np.uint8, np.uint16, np.uint32, np.uint64), "bits")
    return run_fused(_bits, _as_key(key, "bits"), shape=_as_sizes(shape), dtype=dtype)


def _fraction(word: Array, bits: int, dtype: np.dtype) -> Array:
    """The top bits of a word as a number in [0, 1). Every step is exact, so every device agrees."""
    return core.astype(core.astype(word >> (32 - bits), np.int32), dtype) * 2.0**-bits


def _unit(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    high, low = _words(key, shape)
    if dtype == np.float32:
        return _fraction(high ^ low, 23, dtype)
    # 48 bits are as many as a TPU's float64 holds exactly.
    return _fraction(high, 24, dtype) + _fraction((high << 24) | (low >> 8), 24, dtype) * 2.0**-24


def _uniform(key: Array, *bounds: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    unit = _unit(key, shape, dtype)
    if not bounds:
        return unit
    low, high = bounds
    scaled = unit * (high - low) + low
    return core.where((scaled >= high) & (low < high), low, scaled)  # rounding must not reach the open end


@accepting_foreign
@placed
def uniform(
    key: Any, shape: Shape = (), dtype: Any = np.float64, minval: Any = 0.0, maxval: Any = 1.0
) -> Array:
    """Numbers in [minval, maxval). Devices agree to the last bit for [0, 1), else up to rounding.

    >>> print(uniform(key(0), 2, "float32"))
    [0.947667  0.9785799]
    """
    dtype, sizes = _one_of(dtype, (np.float32, np.float64), "uniform"), _as_sizes(shape)
    is_unit = np.isscalar(minval) and np.isscalar(maxval) and (minval, maxval) == (0, 1)
    bounds = [] if is_unit else [core.asarray(bound, dtype) for bound in (minval, maxval)]
    if np.broadcast_shapes(sizes, *(bound.shape for bound in bounds)) != sizes:
        shapes = " and ".join(str(bound.shape) for bound in bounds)
        raise ValueError(f"random.uniform: bounds of shapes {shapes} do not broadcast to shape {sizes}.")
    return run_fused(_uniform, _as_key(key, "uniform"), *bounds, shape=sizes, dtype=dtype)


def _normal(key: Array, *, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    # The Box–Muller transform. 1 − u is never 0, so the radius is finite.
    if dtype == np.float32:
        height, turn = (_fraction(word, 24, dtype) for word in _words(key, shape))
    else:
        height, turn = (_unit(part, shape, dtype) for part in _split(key, shape=(2,)))
    return core.sqrt(-2 * core.log(1 - height)) * core.cos(2 * math.pi * turn)


@accepting_foreign
@placed
def normal(key: Any, shape: Shape = (), dtype: Any = np.float64) -> Array:
    """Numbers from the standard normal distribution. Devices agree up to the rounding of `log` and `cos`.

    >>> round(float(normal(key(0), 10_000).std()), 1)
    1.0
    """
    dtype = _one_of(dtype, (np.float32, np.float64), "normal")
    return run_fused(_normal, _as_key(key, "normal"), shape=_as_sizes(shape), dtype=dtype)
