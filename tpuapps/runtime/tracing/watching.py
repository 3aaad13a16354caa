"""What a function reads from outside itself, noted so that a change can be seen, or taken back.

The names in the function's code say where to look. No bytecode is interpreted.
"""

from __future__ import annotations

import array
import collections
import contextlib
import dis
import functools
import gc
import operator
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, MappingView
from typing import Any, NamedTuple

import numpy as np

from tpuapps.core import Array, tapes, tree

_MISSING = object()
_PLAIN = (int, float, complex, str, bytes, np.generic, type(None))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_READS_ANY_ATTRIBUTE = frozenset(("getattr", "vars", "__dict__", "asdict", "astuple"))
_READS_ANY_GLOBAL = frozenset(("globals", "eval", "exec"))
# Sources of values that leave no trace in any object that can be watched.
_FRESH_NAMES = frozenset(("default_rng", "RandomState", "Generator", "Random", "SystemRandom", "urandom"))
_DRAWING_NAMES = frozenset(("random", "rvs", "sample"))  # these may reach the global generators
_FRESH_MODULES = ("time", "datetime", "secrets", "uuid")


class _Note(NamedTuple):
    """`is_same(read(), then)` holds until something changes, and `put(then)` takes that back."""

    read: Callable[[], Any]
    then: Any
    is_same: Callable[[Any, Any], bool]
    put: Callable[[Any], Any]

    def holds(self) -> bool:
        return self.is_same(self.read(), self.then)


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and repr(now) == repr(then))


def _same_items(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_is_same, now, then)))


def _same_elements(now: np.ndarray, then: np.ndarray) -> bool:
    if (now.shape, now.dtype) != (then.shape, then.dtype):
        return False
    if now.dtype == object:
        return _same_items(list(now.flat), list(then.flat))
    if now.dtype.kind in "biuf" and now.itemsize <= 8 and now.nbytes > 1 << 16:
        return np.array_equal(now.view(f"u{now.itemsize}"), then.view(f"u{now.itemsize}"))
    return now.tobytes() == then.tobytes()


def _unwatched_elements(tensor: Any) -> bytes | None:
    """A variable may have been assigned to, and a tape may have begun to watch a tensor."""
    return None if tapes.framework_of([tensor]) else np.asarray(tensor).tobytes()


def _version(x: Array) -> Any:
    return x.shape, x.viewing.storage.version if x.viewing else 0


def _same_state(now: Any, then: Any) -> bool:
    return (
        all(map(np.array_equal, tree.flatten(now)[0], tree.flatten(then)[0]))
        if isinstance(now, dict)
        else now == then
    )


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.__delitem__(slice(None)) if isinstance(container, array.array) else container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _put_entry(mapping: dict[str, Any], name: str, value: Any) -> None:
    mapping.pop(name, None) if value is _MISSING else mapping.update({name: value})


def _put_attribute(holder: Any, name: str, value: Any) -> None:
    delattr(holder, name) if value is _MISSING else setattr(holder, name, value)


def _contents(cell: types.CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _MISSING


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _stream_note(source: Any) -> _Note:
    """A generator of random numbers."""
    read: Any
    put: Any
    if isinstance(source, random.Random):
        read, put = source.getstate, source.setstate
    elif isinstance(source, np.random.RandomState):
        read, put = functools.partial(source.get_state, legacy=False), source.set_state
    else:
        read, put = (
            functools.partial(access, source.bit_generator, "state") for access in (getattr, setattr)
        )
    return _Note(read, read(), _same_state, put)


class Watch:
    """A snapshot of all that can be reached from `function` and `others` by the names in their code."""

    def __init__(self, function: Any, *others: Any, minds_elements: bool = True) -> None:
        self.names: set[str] = set()
        self.arrays: list[Any] = []
        self.labelled: list[Any] = []
        self._caches: list[Any] = []
        self.has_iterator = self.has_handler = self._has_fresh_source = False
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._notes: list[_Note] = []
        self._streams: list[_Note] = []
        self._minds_elements = minds_elements
        self._waiting, self._holders = [function, *others], list[tuple[Any, set[str]]]()
        seen: dict[int, Any] = {}
        while self._waiting:
            while self._waiting:
                value = self._waiting.pop()
                if not isinstance(value, _PLAIN) and id(value) not in seen:
                    seen[id(value)] = value
                    self._visit(value)
            for holder, noted in self._holders:  # code that was found since may name more attributes
                self._visit_attributes(holder, noted)
        if not _DRAWING_NAMES.isdisjoint(self.names):
            self._streams += (_stream_note(module.random.__self__) for module in (np.random, random))

    def is_current(self) -> bool:
        return all(map(_Note.holds, self._notes))

    def require_no_draws(self, name: str, remedy: str) -> None:
        """For a function that is called once, to stand for many calls."""
        if self.has_drawn():
            raise TypeError(
                f"{name} draws random numbers, but is traced once, and would repeat them. {remedy}"
            )

    def has_drawn(self) -> bool:
        """Whether a generator of random numbers has moved on."""
        return not all(map(_Note.holds, self._streams))

    @property
    def may_read_fresh_values(self) -> bool:
        """Whether the code names a clock, or makes a generator, which may have no seed."""
        return self._has_fresh_source or not _FRESH_NAMES.isdisjoint(self.names)

    def changes(self) -> list[Any]:
        """The present values of what has changed."""
        return [note.read() for note in self._notes if not note.holds()]

    def stale_caches(self) -> list[Any]:
        """The functions under `functools.lru_cache` that have kept a traced array."""
        kept = ((cache, tree.flatten(gc.get_referents(cache))[0]) for cache in self._caches)
        return [cache for cache, leaves in kept if any(isinstance(x, Array) and x.traced for x in leaves)]

    def undo(self) -> None:
        """Take back what a trace did, before the function is called again."""
        for cache in self.stale_caches():
            cache.cache_clear()
        for note in (*self._notes, *self._streams):
            if not note.holds():
                note.put(note.then)

    def _is_library(self, module: Any) -> bool:
        package = str(module).partition(".")[0]
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = file.startswith(_INSTALLED) or package in sys.builtin_module_names
        return package == "tpuapps" or (is_installed and package not in (self._package, "__main__"))

    def _note(self, read: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self._notes.append(_Note(read, read(), _is_same, put))
        self._waiting.append(read())

    def _visit(self, value: Any) -> None:
        if isinstance(value, Array):
            self.arrays.append(value)
            if not value.traced:  # no trace can write to it, so there is nothing to take back
                read = functools.partial(_version, value)
                self._notes.append(_Note(read, read(), operator.eq, id))
        elif tapes.home_of(type(value)) == "tensorflow":  # type: ignore[arg-type]
            read = functools.partial(_unwatched_elements, value)
            self._notes.append(_Note(read, read(), operator.eq, id))
        elif isinstance(value, np.ndarray) or hasattr(type(value), "to_numpy"):
            if not self._minds_elements:
                return
            read = functools.partial(np.asarray, value)
            self.arrays.append(read())
            self._notes.append(
                _Note(read, read().copy(), _same_elements, lambda then: np.copyto(read(), then))
            )
            if not isinstance(value, np.ndarray):
                self.labelled.append(value)
            elif isinstance(value, np.ma.MaskedArray):
                mask = functools.partial(np.ma.getmaskarray, value)
                put = functools.partial(setattr, value, "mask")
                self._notes.append(_Note(mask, mask().copy(), _same_elements, put))
            elif value.dtype == object:
                self._waiting += value.flat
            if hasattr(type(value), "iloc"):
                self._notes.append(_Note(lambda: value.axes, value.axes, _same_items, id))
        elif isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random:
            self._streams.append(_stream_note(value))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.ModuleType | type):
            module = value.__module__ if isinstance(value, type) else value.__name__
            self.names |= {"random"} if module in ("random", "numpy.random") else set()
            self._has_fresh_source |= module in _FRESH_MODULES
            if not self._is_library(module):
                self._holders.append((value, set()))
                self._waiting += getattr(value, "__bases__", ())
        else:
            self._visit_object(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        scope = function.__globals__
        self._waiting.append(getattr(function, "__wrapped__", None))
        if self._is_library(scope.get("__name__")):
            return
        codes = list(_codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if not _READS_ANY_GLOBAL.isdisjoint(names):
            names |= {name for name in scope if not name.startswith("__")}
        if any(dis.opmap["IMPORT_NAME"] in code.co_code[::2] for code in codes):
            for name in names:  # an import cannot be taken back
                self._note(functools.partial(sys.modules.get, name), id)
        self.has_handler |= any(code.co_exceptiontable for code in codes)
        self.names |= names
        # A name that is missing may be one that the function is about to set.
        for name in names:
            self._note(
                functools.partial(scope.get, name, _MISSING), functools.partial(_put_entry, scope, name)
            )
        for cell in function.__closure__ or ():
            self._note(
                functools.partial(_contents, cell), functools.partial(_put_attribute, cell, "cell_contents")
            )
        self._waiting += (function.__defaults__, function.__kwdefaults__)
        self._holders.append((function, set()))

    def _visit_object(self, value: Any) -> None:
        if isinstance(value, list | dict | set | collections.deque | bytearray | array.array):
            read = functools.partial(_items, value)
            self._notes.append(_Note(read, read(), _same_items, functools.partial(_refill, value)))
            self._waiting += read()
        elif isinstance(value, types.MappingProxyType | MappingView):
            self._waiting += gc.get_referents(value)  # the dict behind it
        elif isinstance(value, collections.UserDict | collections.UserList | collections.ChainMap):
            self.names |= {"data", "maps"}
        elif hasattr(type(value), "cache_clear"):
            self._caches.append(value)
        elif isinstance(value, tuple | frozenset):
            self._waiting += value
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod):
            self._waiting += (getattr(value, "__self__", None), getattr(value, "__func__", None))
        elif isinstance(value, functools.partial):
            self._waiting += (value.func, value.args, value.keywords)
        elif isinstance(value, property | functools.cached_property):
            self._waiting += (getattr(value, name, None) for name in ("fget", "fset", "func"))
        self.has_iterator |= isinstance(value, Iterator) and not hasattr(value, "write")
        self._waiting += (type(value), getattr(value, "__dict__", {}).get("__wrapped__"))
        if hasattr(value, "__dict__") or hasattr(type(value), "__slots__"):
            self._holders.append((value, set()))

    def _visit_attributes(self, holder: Any, noted: set[str]) -> None:
        own, kind = getattr(holder, "__dict__", {}), type(holder)
        slots = {
            name
            for base in kind.__mro__
            for name, x in vars(base).items()
            if isinstance(x, types.MemberDescriptorType) and "__slots__" in vars(base)
        }
        names = set(self.names)
        if isinstance(holder, type):  # operators call these without naming them
            names |= {
                name for name, x in own.items() if name[:2] == "__" and isinstance(x, types.FunctionType)
            }
        elif not isinstance(holder, types.ModuleType) and not _READS_ANY_ATTRIBUTE.isdisjoint(names):
            names |= {*own, *slots}
        elif not isinstance(holder, types.ModuleType) and self._is_library(kind.__module__):
            # Its methods are not searched for names, as those of a sparse matrix or an interpolator.
            names |= {name for name, x in own.items() if isinstance(x, np.ndarray)}
        for name in names - noted:
            if name in slots:
                self._note(
                    functools.partial(getattr, holder, name, _MISSING),
                    functools.partial(_put_attribute, holder, name),
                )
            elif name in own or not isinstance(holder, type | types.FunctionType):
                put = functools.partial(_put_entry, own, name)
                if isinstance(holder, type):
                    put = functools.partial(_put_attribute, holder, name)
                self._note(functools.partial(own.get, name, _MISSING), put)
        noted |= names
