"""Walks the nested tuples, lists, dicts and dataclasses that functions take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from weftgrad.tensor import Tensor


@dataclasses.dataclass
class _Extremes:
    """The result of `max(dim=...)` is one tensor that holds another. A transform must see both."""

    values: Any
    indices: Any

    def closed(self) -> Any:
        if not isinstance(self.values, Tensor):
            return self
        tensor = self.values.reshape(self.values._shape)
        tensor._indices = self.indices
        return tensor


def _opened(item: Any) -> Any:
    is_pair = isinstance(item, Tensor) and item._indices is not None
    return _Extremes(item.values, item.indices) if is_pair else item


def map_leaves(change: Callable[[Any], Any], tree: Any, fresh: bool = False) -> Any:
    """The same structure with each leaf changed.

    A part in which nothing changes is not copied, unless it is mutable and `fresh` is set.
    """
    if isinstance(tree, tuple | list):
        items = [map_leaves(change, item, fresh) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return copy.copy(tree) if fresh and isinstance(tree, list) else tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        changed = {
            key: new
            for key, old in tree.items()
            if (new := map_leaves(change, old, fresh)) is not old
        }
        if changed or fresh:
            tree = copy.copy(tree)
            tree.update(changed)
        return tree
    return change(tree)


def map_results(change: Callable[[Any], Any], tree: Any, fresh: bool = False) -> Any:
    """Like `map_leaves`, and also enters dataclasses. As arguments, those are models, not data."""

    def leaf(item: Any) -> Any:
        item = _opened(item)
        if not dataclasses.is_dataclass(item) or isinstance(item, type):
            return change(item)
        duplicate = copy.copy(item)
        for field in dataclasses.fields(item):
            # Calling `leaf` here would make a cycle, which keeps what `change` holds until a GC.
            value = map_results(change, getattr(item, field.name), fresh)
            object.__setattr__(duplicate, field.name, value)
        return duplicate.closed() if type(duplicate) is _Extremes else duplicate

    return map_leaves(leaf, tree, fresh)


def leaves_of(tree: Any) -> list[Any]:
    """In the order that `with_leaves` takes. None counts as an empty tree."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_results(note, tree)
    return [leaf for leaf in found if leaf is not None]


def with_leaves(tree: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return map_results(lambda leaf: None if leaf is None else next(remaining), tree)


def leaves_by_path(tree: Any, path: str = "") -> dict[str, Any]:
    """As `leaves_of`, each under the text that would reach it, such as `[0]['h']`."""
    if isinstance(tree := _opened(tree), tuple | list | dict):
        items = tree.items() if isinstance(tree, dict) else enumerate(tree)
        parts = [(f"[{key!r}]", item) for key, item in items]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        parts = [
            (f".{field.name}", getattr(tree, field.name)) for field in dataclasses.fields(tree)
        ]
    else:
        return {} if tree is None else {path: tree}
    return {k: v for step, item in parts for k, v in leaves_by_path(item, path + step).items()}
