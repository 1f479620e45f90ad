"""Finds the tensors of a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from weftgrad.tensor import Tensor
from weftgrad.transforms.jit import TinyJit


def get_state_dict(obj: Any, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor in attributes, lists, tuples and dicts, under dotted names."""
    found: dict[str, Tensor] = {}
    enclosing: set[int] = set()  # A layer may refer back to its model.

    def visit(thing: Any, name: str) -> None:
        if isinstance(thing, Tensor):
            found[name.rstrip(".")] = thing
        elif id(thing) not in enclosing:
            enclosing.add(id(thing))
            for key, part in _parts(thing):
                visit(part, f"{name}{key}.")
            enclosing.remove(id(thing))

    visit(obj, prefix)
    return found


def _parts(thing: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, list | tuple):
        return zip(getattr(thing, "_fields", range(len(thing))), thing, strict=True)
    if isinstance(thing, type | ModuleType | FunctionType | MethodType | TinyJit):
        return ()
    return getattr(thing, "__dict__", {}).items()


def get_parameters(obj: Any) -> list[Tensor]:
    """The values of `get_state_dict`, statistics included. An optimiser tells them apart."""
    return list(get_state_dict(obj).values())
