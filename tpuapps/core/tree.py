"""Nested tuples, lists and dicts of arrays, taken apart into a flat list and put together again."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

_LEAF = "leaf"


def flatten(tree: Any) -> tuple[list[Any], Hashable]:
    """Give the leaves, and a hashable description of the nesting. None is structure, not a leaf."""
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves)


def _collect(node: Any, leaves: list[Any]) -> Hashable:
    if node is None:
        return None
    if isinstance(node, tuple | list):
        return type(node), (), tuple([_collect(child, leaves) for child in node])
    if isinstance(node, dict):
        keys = tuple(sorted(node, key=repr))
        return dict, keys, tuple([_collect(node[key], leaves) for key in keys])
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
    if kind is dict:
        return dict(zip(keys, built, strict=True))
    return kind(*built) if hasattr(kind, "_fields") else kind(built)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))
