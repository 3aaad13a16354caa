"""Resident values: inputs that go to a device once, and serve many programs there."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpuapps import core
from tpuapps.backends import Device
from tpuapps.core import Array, tree
from tpuapps.runtime.configuration import settings
from tpuapps.runtime.forks import in_forked_child
from tpuapps.runtime.tiling.pieces import Budget, Tile

_STORED_SHARE = 1 / 4


class Residents:
    """Owns values on devices, which are released when it dies. A pickled or copied one starts empty.

    Put it where the values' source is: in a problem, for the rounds of one call, or in a user's object.

    >>> import numpy as np
    >>> rows = Residents().keep("rows", Tile(np.arange(3), (slice(3),), (4,)))
    >>> rows()
    array([0, 1, 2, 0])
    """

    def keep(self, name: Hashable, load: Callable[[], Any]) -> Resident:
        """A piece's input that is loaded only if the device does not have it yet.

        Equal names must mean equal values. A `Tile`'s region, padding and dtype are added to its name.
        """
        if isinstance(load, Tile):
            name = name, repr((load.region, load.shape, load.fill, load.dtype))
        return Resident(self, name, load)


@dataclass(frozen=True)
class Resident:
    """Called like any lazy input, it gives the host's value. That serves native kernels and clusters."""

    owner: Residents
    name: Hashable
    load: Callable[[], Any] = field(compare=False)

    def __call__(self) -> Any:
        return self.load()

    def on(self, device: Device) -> Any:
        """The value with its arrays on `device`."""
        with _lock:
            cache = _caches.setdefault(self.owner, _Cache())
            entry = cache.entries.setdefault((device, self.name), _Entry())
            entry.used = next(_clock)
        with entry.loading:  # threads that want the same value wait for the first one's
            if entry.value is None:
                entry.value = tree.map_leaves(lambda leaf: _placed(leaf, device), self.load())
                nbytes = sum(leaf.nbytes for leaf in tree.flatten(entry.value)[0] if isinstance(leaf, Array))
                with _lock:
                    if cache.entries.get((device, self.name)) is entry:
                        entry.nbytes = nbytes
                        cache.nbytes[device] += nbytes
            return entry.value

    def release(self) -> None:
        """Let go of the value on every device."""
        with _lock:
            cache = _caches.get(self.owner, _Cache())
            for device in list(cache.nbytes):
                cache.drop(device, self.name)


def kept_if_stored(tile: Tile, budget: Budget, name: Hashable = None) -> Tile | Resident:
    """For work that users repeat: a tile of a stored array stays resident, if the whole array has room.

    The array owns the value. `name` stands for whatever else decides the value, as in `Residents.keep`.
    """
    source: Any = tile.source
    if not (tile.is_stored and hasattr(source, "_owner")) or budget.inline or settings().cluster is not None:
        return tile
    itemsize = np.dtype(source.dtype if tile.dtype is None else tile.dtype).itemsize
    owner = source._owner() if source.size * itemsize <= _STORED_SHARE * budget.nbytes else None
    return tile if owner is None else owner.keep((type(tile), name), tile)


def _placed(leaf: Any, device: Device) -> Any:
    """Numbers stay as they are, since a program treats them as weakly typed."""
    return core.to_device(leaf, device) if isinstance(leaf, np.ndarray | Array) else leaf


@dataclass
class _Entry:
    value: Any = None
    nbytes: int = 0
    used: int = 0
    loading: threading.Lock = field(default_factory=threading.Lock)


@dataclass
class _Cache:
    """One owner's values, and their bytes on each device. Nothing here refers to the owner."""

    entries: dict[tuple[Device, Hashable], _Entry] = field(default_factory=dict)
    nbytes: Counter[Device] = field(default_factory=Counter)

    def drop(self, device: Device, name: Hashable) -> int:
        freed = self.entries.pop((device, name), _Entry()).nbytes
        self.nbytes[device] -= freed
        return freed


_caches: weakref.WeakKeyDictionary[Residents, _Cache] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_clock = itertools.count()
_inherited: list[_Cache] = []


def resident_bytes(device: Device | None = None) -> int:
    """The bytes of all resident values on `device`, or on all devices."""
    with _lock:
        return sum(s.nbytes[device] if device else s.nbytes.total() for s in _caches.values())


def make_room(
    device: Device, allowed: float, *, in_use: Collection[Resident] = (), wanted: Collection[Resident] = ()
) -> None:
    """Evict values until those on `device` that are not `in_use` take at most `allowed` bytes.

    The least recently used go first. Of those that the present work `wanted`, the most recently used do:
    work that passes over more values than fit then finds the first ones again in each pass.
    """
    with _lock:
        if not _caches or resident_bytes(device) <= allowed:
            return
        idle = [
            (-entry.used if value in wanted else entry.used, value, entry.nbytes)
            for owner, cache in _caches.items()
            for (place, name), entry in cache.entries.items()
            if place == device and (value := Resident(owner, name, tuple)) not in in_use
        ]
        held = sum(nbytes for _, _, nbytes in idle)
        for _, value, _ in sorted(idle, key=lambda item: (item[1] in wanted, item[0])):
            if held <= allowed:
                break
            held -= _caches[value.owner].drop(device, value.name)


def release_all() -> bool:
    """Let go of every resident value, as when a device is out of memory. Tells whether there were any."""
    with _lock:
        had_any = resident_bytes() > 0
        _caches.clear()
    return had_any


core.dispatch.ambient.release_residents = release_all


@in_forked_child
def _disown() -> None:
    """The parent's values are out of reach, and freeing them would call a framework that cannot run here."""
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_caches.values())
    _caches.clear()
