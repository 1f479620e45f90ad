"""Finds the tensors in a model, and gives each a dotted name.

First come those that the model holds directly, in attributes and containers, under every name that
they have. Then come any others that it holds within wrappers and the like, each once. So wrapping
a layer that is also an attribute, as in `self.fast = TinyJit(self.block)`, adds no names.
"""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set, ValuesView
from contextlib import suppress
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from weftgrad.tensor import Tensor
from weftgrad.transforms.jit import TinyJit
from weftgrad.transforms.wrapping import Transformed

Parts = Iterable[tuple[Any, Any]]  # Each with its key. A key of None adds nothing to the name.
_SEQUENCES = list, tuple, deque
_WRAPPERS = FunctionType, MethodType, TinyJit, Transformed
_ATOMS = str | bytes | int | float | type | ModuleType | None
_IN_A_SET = "<a member of a set>"


def named_tensors(model: Any, prefix: str = "", wrapped: bool = True) -> dict[str, Tensor]:
    """Without `wrapped`, only those that it holds directly."""
    found: dict[str, Tensor] = {}

    def add(path: str, tensor: Tensor) -> None:
        if found.setdefault(name := path.removesuffix("."), tensor) is not tensor:
            raise ValueError(f"two different tensors would both be named {name!r}")

    direct = list(held_directly(model, prefix))
    for path, thing in direct:
        if isinstance(thing, Tensor):
            add(path, thing)
    for path, tensor in _held_indirectly(direct) if wrapped else ():
        if _IN_A_SET in path:
            raise TypeError(
                f"a set has no order, so the tensor at {path[:-1]!r} could have another name in "
                "each run: keep layers in a list or a dict"
            )
        add(path, tensor)
    return found


def held_directly(
    thing: Any, path: str = "", enclosing: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """It, and all that is in its attributes and containers. Each path ends in a dot."""
    # A layer may refer back to its model.
    if not isinstance(thing, _ATOMS) and id(thing) not in enclosing:
        yield path, thing
        for key, part in _direct_parts(thing):
            yield from held_directly(part, f"{path}{key}.", (*enclosing, id(thing)))


def _held_indirectly(direct: list[tuple[str, Any]]) -> Iterator[tuple[str, Tensor]]:
    seen = {id(thing): thing for _, thing in direct}
    stack: list[tuple[str, Any]] = []

    def visit_next(path: str, parts: Parts) -> None:
        paths = [(path if key is None else f"{path}{key}.", part) for key, part in parts]
        stack.extend(reversed(paths))

    for start, holder in direct:
        visit_next(start, _indirect_parts(holder))
        while stack:
            path, thing = stack.pop()
            if isinstance(thing, _ATOMS) or id(thing) in seen:
                continue
            seen[id(thing)] = thing
            if isinstance(thing, Tensor):
                yield path, thing
            visit_next(path, [*_direct_parts(thing), *_indirect_parts(thing)])


def _direct_parts(thing: Any) -> Parts:
    if isinstance(thing, Mapping):
        return thing.items()
    if isinstance(thing, _SEQUENCES):
        return zip(getattr(thing, "_fields", range(len(thing))), thing, strict=True)
    return () if isinstance(thing, (Tensor, *_WRAPPERS)) else _attributes(thing).items()


def _indirect_parts(thing: Any) -> Parts:
    if isinstance(thing, Tensor) or type(thing) in (list, tuple, dict):
        return
    if isinstance(thing, MethodType):
        yield from ((None, thing.__self__), (None, thing.__func__))
    elif isinstance(thing, _WRAPPERS) and "__wrapped__" in vars(thing):
        yield None, vars(thing)["__wrapped__"]
    elif isinstance(thing, (FunctionType, Mapping, *_SEQUENCES)):
        yield from _attributes(thing).items()
    elif isinstance(thing, partial):
        yield from ((None, thing.func), ("args", thing.args), ("keywords", thing.keywords))
    elif isinstance(thing, ValuesView):
        yield from enumerate(thing)
    elif isinstance(thing, np.ndarray) and thing.dtype == object:
        yield None, thing.tolist()
    elif isinstance(thing, Set):
        yield from ((_IN_A_SET, member) for member in thing)
    if isinstance(thing, FunctionType):
        yield from _layers_among(_captured(thing))
    elif not isinstance(thing, _WRAPPERS):
        yield from _layers_among(_class_attributes(thing))


def _attributes(thing: Any) -> dict[str, Any]:
    attributes = dict(getattr(thing, "__dict__", {}))
    for base in type(thing).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(member, MemberDescriptorType):
                attributes[name] = getattr(thing, name, None)
    return attributes


def _captured(function: FunctionType) -> Parts:
    """The variables of its closure, and its arguments' defaults."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            yield name, cell.cell_contents
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[: code.co_argcount][-len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _class_attributes(thing: Any) -> Parts:
    """Its class attributes, except methods, those it shadows, and any registry of instances."""
    members = {k: v for base in type(thing).__mro__[-2::-1] for k, v in vars(base).items()}
    for name in members.keys() & _attributes(thing).keys():
        del members[name]
    for name, member in members.items():
        is_code = name.startswith("__") or inspect.isfunction(member)
        if not is_code and not _is_or_holds(member, lambda item: isinstance(item, type(thing))):
            yield name, member


def _layers_among(parts: Parts) -> Parts:
    """Keeps the layers. A closure or a class also holds constants and data, which are not trained.

    So a bare tensor there counts only if it requires a gradient.
    """

    def is_layer(item: Any) -> bool:
        if isinstance(item, Tensor):
            return bool(item.requires_grad)
        return callable(item) or hasattr(type(item), "forward")

    return ((key, part) for key, part in parts if _is_or_holds(part, is_layer))


def _is_or_holds(thing: Any, test: Callable[[Any], bool]) -> bool:
    """Looks two containers deep, as into a list of stages that are lists of layers."""

    def items(holder: Any) -> Iterable[Any]:
        if isinstance(holder, dict):
            return holder.values()
        return holder if isinstance(holder, (*_SEQUENCES, Set)) else ()

    return test(thing) or any(test(item) or any(map(test, items(item))) for item in items(thing))
