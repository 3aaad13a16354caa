"""Sorting, and the set functions that rest on it. NaN sorts last, and each NaN is a value of its own."""

from typing import Any, NamedTuple

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.numpy.manipulation import along_axis, ravel
from tpuapps.numpy.searching import complex_keys, searchsorted, true_positions
from tpuapps.numpy.support import placed, require_values


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def _check_kind(caller: str, kind: str | None) -> None:
    try:
        np.sort([], kind=kind)  # type: ignore[arg-type]
    except ValueError as error:
        raise ValueError(f"{caller}: {error}") from None


def _sorted(x: Array, axis: int, *companions: Array) -> tuple[Array, ...]:
    """`x` in order, and its companions moved with it."""
    if x.dtype.kind != "c":
        return core.sort_together(x, *companions, axis=axis)
    keys = complex_keys(x)
    _, real, imag, *moved = core.sort_together(*keys, *companions, keys=len(keys), axis=axis)
    return core.complex(real, imag), *moved


@placed
def sort(
    x: Any,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool | None = True,
    kind: str | None = None,
) -> Array:
    """The elements in order along `axis`. `stable` and NumPy's `kind` change nothing.

    >>> print(sort([3, 1, 2], descending=True))
    [3 2 1]
    """
    _check_kind("sort", kind)
    x, axis = along_axis(x, axis)
    (ordered,) = _sorted(x, axis)
    return core.flip(ordered, axis) if descending else ordered


@placed
def argsort(
    x: Any,
    /,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool | None = True,
    kind: str | None = None,
) -> Array:
    """The indices that sort `x` along `axis`. Equal elements keep their order, whatever `stable` or `kind`.

    >>> print(argsort([3, 1, 3], descending=True))
    [0 2 1]
    """
    _check_kind("argsort", kind)
    x, axis = along_axis(x, axis if np.ndim(x) else None)
    index = core.iota(x.shape[axis])
    index = core.broadcast_to(core.expand_dims(index, tuple(range(1, x.ndim - axis))), x.shape)
    # Reversing before and after the sort keeps equal elements in their order.
    turned = (axis,) if descending else ()
    _, order = _sorted(core.flip(x, turned), axis, core.flip(index, turned))
    return core.astype(core.flip(order, turned), np.int64)


class _Runs:
    """The runs of equal values in a flattened, sorted array."""

    def __init__(self, x: Any, caller: str, equal_nan: bool = False) -> None:
        x = core.asarray(x)
        require_values(x, caller, "Call it outside the compiled function.")
        self._shape = x.shape
        self._ordered, self._order = _sorted(ravel(x), 0, core.iota(x.size))
        earlier, later = self._ordered[:-1], self._ordered[1:]
        differs = earlier != later
        if equal_nan:
            differs = differs & ~core.isnan(earlier)
        self._is_first = core.pad_constant(differs, [(min(x.size, 1), 0)], True)
        self._starts = true_positions(self._is_first, int(core.sum(self._is_first)))

    def values(self) -> Array:
        return core.gather(self._ordered, self._starts)

    def indices(self) -> Array:
        return core.astype(core.gather(self._order, self._starts), np.int64)

    def inverse(self) -> Array:
        numbers = core.accumulate(core.astype(self._is_first, np.int64), "add") - 1
        return core.reshape(core.scatter(numbers, self._order, numbers), self._shape)

    def counts(self) -> Array:
        ends = core.pad_constant(self._starts, [(0, 1)], len(self._order))[1:]
        return core.astype(ends - self._starts, np.int64)


@placed
def unique_values(x: Any, /) -> Array:
    """The distinct values, in order.

    >>> print(unique_values([3, 1, 3]))
    [1 3]
    """
    return _Runs(x, "unique_values").values()


@placed
def unique_counts(x: Any, /) -> UniqueCounts:
    """The distinct values, and how often each occurs.

    >>> print(*unique_counts([3, 1, 3]))
    [1 3] [1 2]
    """
    runs = _Runs(x, "unique_counts")
    return UniqueCounts(runs.values(), runs.counts())


@placed
def unique_inverse(x: Any, /) -> UniqueInverse:
    """The distinct values, and for each element its place among them.

    >>> print(*unique_inverse([3, 1, 3]))
    [1 3] [1 0 1]
    """
    runs = _Runs(x, "unique_inverse")
    return UniqueInverse(runs.values(), runs.inverse())


@placed
def unique_all(x: Any, /) -> UniqueAll:
    """The distinct values, where each first occurs, each element's place among them, and their counts.

    >>> print(*unique_all([3, 1, 3]))
    [1 3] [1 0] [1 0 1] [1 2]
    """
    runs = _Runs(x, "unique_all")
    return UniqueAll(runs.values(), runs.indices(), runs.inverse(), runs.counts())


@placed
def unique(
    x: Any,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """`numpy.unique` of all elements. Unlike the other set functions, it counts every NaN as one value.

    >>> print(*unique([3, 1, 3], return_counts=True))
    [1 3] [1 2]
    """
    runs = _Runs(x, "unique", equal_nan)
    extras = (runs.indices, return_index), (runs.inverse, return_inverse), (runs.counts, return_counts)
    wanted = [compute() for compute, is_wanted in extras if is_wanted]
    return (runs.values(), *wanted) if wanted else runs.values()


@placed
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    """Whether each element of `x1` occurs in `x2`.

    >>> print(isin([1, 2, 3], [3, 1]))
    [ True False  True]
    """
    x1, x2 = core.asarray(x1), ravel(x2)
    if {x1.dtype.kind, x2.dtype.kind} == {"i", "u"} and core.result_type(x1, x2).kind == "f":
        # A search among floats would confuse neighbouring integers. The last comparison checks the signs.
        keys, candidates = core.astype(x1, np.uint64), core.astype(x2, np.uint64)
    else:
        keys, candidates = x1, x2
    ordered, originals = _sorted(candidates, 0, x2)
    found = (core.gather(originals, searchsorted(ordered, keys)) == x1) & (x2.size > 0)
    return ~found if invert else found
