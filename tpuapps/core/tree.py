"""Nested tuples, lists and dicts of arrays, taken apart into a flat list and put together again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

_LEAF = "leaf"
DICTS = (dict, OrderedDict)
_CONTAINERS = (tuple, list, dict)


def flatten(tree: Any, *, as_is: bool = False) -> tuple[list[Any], Hashable]:
    """Give the leaves, and a hashable description of the nesting. None is structure, not a leaf.

    Dicts count as equal in any order, unless they are to be rebuilt `as_is`. A kind of dict that has
    behaviour of its own is then a leaf.
    """
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves, as_is)


def _collect(node: Any, leaves: list[Any], as_is: bool) -> Hashable:
    if node is None:
        return None
    if isinstance(node, _CONTAINERS):
        if not isinstance(node, dict):
            return type(node), (), tuple([_collect(child, leaves, as_is) for child in node])
        if not as_is or type(node) in DICTS:
            kind, keys = (type(node), tuple(node)) if as_is else (dict, tuple(sorted(node, key=repr)))
            return kind, keys, tuple([_collect(node[key], leaves, as_is) for key in keys])
    leaves.append(node)
    return _LEAF


def unflatten(structure: Hashable, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return None
    if structure == _LEAF:
        return next(leaves)
    kind, keys, children = structure
    built = [_build(child, leaves) for child in children]
    if kind in DICTS:
        return kind(zip(keys, built, strict=True))
    return kind(*built) if hasattr(kind, "_fields") else kind(built)


def ordered_like(example: Any, tree: Any) -> Any:
    """`tree`, which is nested like `example`, with the kinds of dict and the orders of keys of that."""
    if type(example) in DICTS:
        return type(example)((key, ordered_like(x, tree[key])) for key, x in example.items())
    if isinstance(example, tuple | list):
        items, kind = list(map(ordered_like, example, tree)), type(tree)
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    return tree


def broadcast_prefix(prefix: Any, structure: Any, name: str) -> list[Any]:
    """An item of `prefix` for each leaf of `structure`. One that is no container serves a whole branch."""
    if not isinstance(prefix, tuple | list | dict):
        return [prefix] * _count(structure)
    kind, keys, children = structure if isinstance(structure, tuple) else (None, (), ())
    fits = kind is not None and len(prefix) == len(children) and isinstance(prefix, dict) == (kind in DICTS)
    if not fits or not all(key in prefix for key in keys):
        raise ValueError(f"{name} does not match the nesting of the values: {prefix!r} has no such part.")
    items = [prefix[key] for key in keys] if isinstance(prefix, dict) else prefix
    return [
        x for item, child in zip(items, children, strict=True) for x in broadcast_prefix(item, child, name)
    ]


def _count(structure: Any) -> int:
    return sum(map(_count, structure[2])) if isinstance(structure, tuple) else int(structure is not None)


def map_leaves(function: Callable[[Any], Any], tree: Any, *, as_is: bool = False) -> Any:
    leaves, structure = flatten(tree, as_is=as_is)
    return unflatten(structure, map(function, leaves))
