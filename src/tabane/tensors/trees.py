"""Trees: nested tuples, lists and dicts. Anything else is a leaf, and None is an empty tree."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        mapped = {key: tree_map(function, item) for key, item in tree.items()}
        return mapped if type(tree) is dict else _like(tree, mapped)
    if isinstance(tree, tuple | list):
        items = [tree_map(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(tree)


def _like(original: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    copy = original.copy()  # keeps the class, and a defaultdict's factory
    copy.update(items)
    return copy


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def refill(tree: Any, items: Iterable[Any]) -> Any:
    """A tree of the same structure with `items` for leaves."""
    remaining = iter(items)
    return tree_map(lambda _: next(remaining), tree)


def leaves_like(structure: Any, tree: Any, what: str, spread: bool = False) -> list[Any]:
    """The parts of `tree` at the leaves of `structure`. None, or with `spread` any leaf, covers a subtree."""
    if not isinstance(structure, dict | tuple | list):
        return [] if structure is None else [tree]
    if tree is None or (spread and not isinstance(tree, dict | tuple | list)):
        return [tree] * len(leaves(structure))
    if isinstance(structure, dict) and isinstance(tree, dict) and tree.keys() == structure.keys():
        pairs = [(item, tree[key]) for key, item in structure.items()]
    elif not isinstance(structure, dict) and isinstance(tree, tuple | list) and len(tree) == len(structure):
        pairs = list(zip(structure, tree))
    else:
        outline, got = (tree_map(lambda _: ..., each) for each in (structure, tree))
        raise ValueError(f"{what} must have the structure {outline}, got {got}.".replace("Ellipsis", "*"))
    return [leaf for inner, part in pairs for leaf in leaves_like(inner, part, what, spread)]
