"""Terms: arrays that a program will compute.

Operators build terms and run nothing, so all that lies between two waits for the device fuses into one
program. A Python number in a term is built into that program. What may differ from call to call, such as a
query's literals, must be a `parameter` or an `array`, or each new value would be compiled.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.core import Array
from tpuapps.runtime import Residents, bucket

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
_SHORTEST_PADDED = 32
_ARITHMETIC = (core.add, core.floor_divide, core.remainder, core.astype)


class Term:
    """`function(*operands, *options)`, or without a function the `value` itself.

    A term may have no axis, and then stands for the same value in each row. `depth` is the number of loops
    round it, or −1 if it reads only numbers and so is cheap to compute again.
    The operators are NumPy's, so integers wrap. Terms compare by identity: use `equals`.
    """

    __slots__ = ("__weakref__", "depth", "dtype", "function", "operands", "options", "residents", "value")
    __array_ufunc__ = None
    depth: int

    def __init__(
        self,
        function: Callable[..., Any] | None,
        operands: Sequence[Any],
        dtype: Any,
        options: tuple[Any, ...] = (),
        value: Any = None,
    ) -> None:
        self.function = function
        self.operands = operands
        self.dtype = dtype
        self.options = options
        self.value = value
        self.residents: Residents | None = None
        depth = -1
        for operand in operands:
            if type(operand) is Term and operand.depth > depth:
                depth = operand.depth
        self.depth = depth

    def __bool__(self) -> bool:
        raise TypeError("a term has no value yet. Combine conditions with & and |.")

    @property
    def is_shared(self) -> bool:
        """Whether other threads may be reading its function, so that a copy of it must take the value."""
        return self.function is core.full or self.function is _borrowed

    def astype(self, dtype: Any) -> Term:
        dtype = np.dtype(dtype)
        return self if dtype == self.dtype else Term(core.astype, (self,), dtype, (dtype,))

    def bitcast(self, dtype: Any) -> Term:
        """The same bits as another type of the same size."""
        dtype = np.dtype(dtype)
        if self.function is core.bitcast and self.operands[0].dtype == dtype:
            return self.operands[0]
        return self if dtype == self.dtype else Term(core.bitcast, (self,), dtype, (dtype,))

    def take(self, rows: Term) -> Term:
        """The values at some rows, which are moved into range."""
        if self.function is _borrowed:
            return Term(_take_borrowed, (*self.operands, rows), self.dtype, self.options)
        if self.depth < 0 and (computed := _of_row_numbers(self, rows)) is not None:
            return computed
        return self if self.function is core.full else Term(_take, (self, rows), self.dtype)

    def window(self, start: Term, size: int) -> Term:
        """`size` rows from `start` on, which is a multiple of `size`."""
        if self.function is _borrowed and self.options[0] % size == 0:
            return Term(_window_borrowed, (*self.operands, start), self.dtype, (*self.options, size))
        return Term(_window, (self, start), self.dtype, (size,))

    def equals(self, other: Any) -> Term:
        return Term(core.equal, (self, other), BOOL)

    def __lt__(self, other: Any) -> Term:
        return Term(core.less, (self, other), BOOL)

    def __le__(self, other: Any) -> Term:
        return Term(core.less_equal, (self, other), BOOL)

    def __gt__(self, other: Any) -> Term:
        return Term(core.greater, (self, other), BOOL)

    def __ge__(self, other: Any) -> Term:
        return Term(core.greater_equal, (self, other), BOOL)

    def __invert__(self) -> Term:
        if self is TRUE or self is FALSE:  # so that a test for nulls costs nothing where there are none
            return FALSE if self is TRUE else TRUE
        return Term(core.invert, (self,), self.dtype)

    def __neg__(self) -> Term:
        return Term(core.negative, (self,), self.dtype)

    def __abs__(self) -> Term:
        return Term(core.abs, (self,), self.dtype)

    def __add__(self, other: Any) -> Term:
        return apply(core.add, self, other)

    def __sub__(self, other: Any) -> Term:
        return apply(core.subtract, self, other)

    def __rsub__(self, other: Any) -> Term:
        return apply(core.subtract, other, self)

    def __mul__(self, other: Any) -> Term:
        return apply(core.multiply, self, other)

    def __truediv__(self, other: Any) -> Term:
        return apply(core.divide, self, other)

    def __floordiv__(self, other: Any) -> Term:
        return apply(core.floor_divide, self, other)

    def __mod__(self, other: Any) -> Term:
        return apply(core.remainder, self, other)

    def __and__(self, other: Any) -> Term:
        return apply(core.bitwise_and, self, other)

    def __or__(self, other: Any) -> Term:
        return apply(core.bitwise_or, self, other)

    def __xor__(self, other: Any) -> Term:
        return apply(core.bitwise_xor, self, other)

    def __lshift__(self, other: Any) -> Term:
        return apply(core.left_shift, self, other)

    def __rshift__(self, other: Any) -> Term:
        return apply(core.right_shift, self, other)

    __radd__, __rmul__ = __add__, __mul__


def _take(values: Array, rows: Array) -> Array:
    return core.gather(values, rows) if values.ndim else values


def _of_row_numbers(term: Term, rows: Term, steps: int = 6) -> Term | None:
    """`term.take(rows)`, if that is a few steps of arithmetic on those, as the keys of dense groups are."""
    if term.function is core.iota:
        rows = rows.astype(np.promote_types(rows.dtype, INT32))
        return apply(core.clip, rows, 0, term.options[0] - 1).astype(term.dtype)
    if not steps or term.function not in _ARITHMETIC or type(first := term.operands[0]) is not Term:
        return None
    if any(type(x) is Term and type(x.value) is not int for x in term.operands[1:]):
        return None
    taken = _of_row_numbers(first, rows, steps - 1)
    return (
        None if taken is None else Term(term.function, (taken, *term.operands[1:]), term.dtype, term.options)
    )


def _window(values: Array, start: Array, size: int) -> Array:
    return core.dynamic_slice(values, [start], [size]) if values.ndim else values


def _borrowed(view: Array, offset: Array, tail: Array, head: int) -> Array:
    return core.concat([_window(view, offset, head).astype(tail.dtype), tail])


def _take_borrowed(view: Array, offset: Array, tail: Array, rows: Array, head: int) -> Array:
    first = core.gather(view, core.clip(rows, 0, head - 1) + offset)
    return core.where(rows < head, first.astype(tail.dtype), core.gather(tail, rows - head))


def _window_borrowed(view: Array, offset: Array, tail: Array, start: Array, head: int, size: int) -> Array:
    first = _window(view, core.minimum(start, head - size) + offset, size).astype(tail.dtype)
    return core.where(start < head, first, _window(tail, core.maximum(start - head, 0), size))


def _common_dtype(operands: Sequence[Any]) -> np.dtype:
    dtype = None
    for operand in operands:
        if type(operand) is Term and operand.dtype is not dtype:
            dtype = operand.dtype if dtype is None else np.promote_types(dtype, operand.dtype)
    assert dtype is not None
    return dtype


def apply(function: Callable[..., Array], *operands: Any, dtype: Any = None, options: Any = ()) -> Term:
    """A function of arrays, such as one of `core`. Its `dtype` is by default that of the terms together."""
    return Term(function, operands, _common_dtype(operands) if dtype is None else np.dtype(dtype), options)


def several(
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    dtypes: Sequence[Any],
    *options: Hashable,
) -> list[Term]:
    """The results of a function that gives several arrays. Once computed, they serve later programs too."""
    together = Term(function, operands, None, options)
    together.depth = max(together.depth, 0)
    items = [Term(item, (together,), np.dtype(dtype), (n,)) for n, dtype in enumerate(dtypes)]
    together.value = [weakref.ref(one) for one in items]
    return items


def item(arrays: Sequence[Array], position: int) -> Array:
    return arrays[position]


def kept(term: Term) -> Term:
    """A costly term, which the first program that needs it leaves for the later ones."""
    return several(_alone, (term,), [term.dtype])[0]


def _alone(values: Array) -> tuple[Array]:
    return (values,)


def where(condition: Term, yes: Any, no: Any) -> Term:
    return Term(core.where, (condition, yes, no), _common_dtype((yes, no)))


def all_of(*conditions: Term | None) -> Term | None:
    """The conjunction, in which None stands for true."""
    given = list(dict.fromkeys(one for one in conditions if one is not None and one is not TRUE))
    return functools.reduce(Term.__and__, given) if given else None


def or_true(condition: Term | None) -> Term:
    return TRUE if condition is None else condition


def constant(value: float, dtype: Any) -> Term:
    """A number that is built into the program."""
    return Term(core.full, (), np.dtype(dtype), ((), value, np.dtype(dtype)))


def filled(size: int, value: Term | float, dtype: Any) -> Term:
    """An array with `size` rows, of a number or of a term that may have no axis."""
    term = value.astype(dtype) if isinstance(value, Term) else constant(value, dtype)
    return Term(core.broadcast_to, (term,), term.dtype, ((size,),))


def parameter(value: int, dtype: Any = INT32) -> Term:
    """An integer that the program is given when it runs."""
    return Term(None, (), np.dtype(dtype), value=int(value))


def positions(size: int) -> Term:
    return Term(core.iota, (), INT32, (size,))


def padded_size(rows: int) -> int:
    return bucket(rows, _SHORTEST_PADDED)


def array(values: np.ndarray) -> Term:
    """Values of the host, padded with zeros to a shared size. They go to a device once, and stay there."""
    if len(values) != padded_size(len(values)):
        padded = core.aligned_empty((padded_size(len(values)),), values.dtype)
        padded[: len(values)], padded[len(values) :] = values, 0
        values = padded
    term = _given(values)
    term.residents = Residents()
    return term


def borrowed(values: np.ndarray, view: np.ndarray, offset: int, tail: np.ndarray) -> Term:
    """As `array(values)` in the dtype of `tail`, which has the last rows. `view` has the rest at `offset`."""
    operands = _given(view), parameter(offset), _given(tail)
    return Term(_borrowed, operands, tail.dtype, (padded_size(len(values)) - len(tail),), values)


def _given(values: np.ndarray) -> Term:
    term = Term(None, (), values.dtype, value=values)
    term.depth = 0
    return term


def look_up(table: np.ndarray, codes: Term) -> Term:
    """`table[codes]`. A few flags are the bits of one number, so they need no gather."""
    if table.dtype != bool or len(table) > 63:
        return array(table).take(codes)
    dtype = INT32 if len(table) < 32 else INT64
    flags = parameter(sum(1 << place for place in np.flatnonzero(table).tolist()), dtype)
    return ((flags >> codes.astype(dtype)) & 1).astype(bool)


TRUE, FALSE = constant(True, bool), constant(False, bool)
