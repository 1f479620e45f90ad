"""Takes a call's arguments, and gives the JIT's cache key and the inputs of a capture."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from types import MethodType
from typing import Any

from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.index import Bound, Index, Shape, Var
from weftgrad.ir.node import Node
from weftgrad.lazy.compiled_trace import TRACE_SETTINGS, trace_settings
from weftgrad.lazy.graphs import unbind
from weftgrad.lazy.record import Unavailable
from weftgrad.lazy.sizes import SymInt, unwrapped, value_of
from weftgrad.lazy.storage import Cell
from weftgrad.lazy.transfers import known_axis
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit.guard import is_scalar

_PRIVATE = {"_cell", *(name for name in dir(Tensor) if name.startswith("_"))}


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes that the user's program has set on it."""
    return {name: x for name, x in tensor.__dict__.items() if name not in _PRIVATE}


def _is_resizable(cell: Cell) -> bool:
    """A gradient that it has keeps its size, as do its shards, and a Variable is the user's own."""
    has_grad = cell.grad is not None and type(cell.grad._value.op) is not Unavailable
    is_fixed = cell.requires_grad or has_grad or type(cell.device) is tuple
    return not (is_fixed or cell.value.placeholder.free)


class _Same:
    """Compares an object by identity in a key."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


def _how_it_differs(new: Any, old: Any) -> str:
    """Takes two descriptions of an argument, and quotes no value, which may be private."""
    while type(new) is type(old) is tuple and len(new) == len(old):
        new, old = next((a, b) for a, b in zip(new, old, strict=True) if a != b)
    if type(new) is type(old) is Placeholder:
        return "has another shape" if new.dtype is old.dtype else "has another dtype"
    return "is another object" if type(new) is _Same else "changed"


class Arguments:
    """One call's arguments, flattened.

    Calls with equal keys differ only in the values of their tensors and Variables.
    """

    __slots__ = ("_variables", "args", "bounds", "key", "kwargs", "numbers", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []  # Each once.
        self.objects: list[Any] = []  # The guard looks into these.
        self.numbers: dict[int, int] = {}  # Of each tensor, by its id.
        self._variables: dict[Node, Var] = {}
        key = [trace_settings(), len(args)]
        for item in (*args, kwargs) if kwargs else args:
            key.append(self._describe(item))
        self.key: Any = tuple(key)
        self.bounds: list[Bound] = [*self._variables]  # type: ignore[list-item]

    def difference(self, key: Any) -> str:
        """The first thing in which this call differs from the one that had this key."""
        (values, count, *items), (old_values, old_count, *old_items) = self.key, key
        for setting, new, old in zip(TRACE_SETTINGS, values, old_values, strict=True):
            if new != old:
                return f"the setting {setting.name} changed"
        if (count, len(items)) != (old_count, len(old_items)):
            return "it has other arguments"
        for number, (new, old) in enumerate(zip(items, old_items, strict=True), 1):
            if new != old:
                name = f"argument {number}" if number <= count else "a keyword argument"
                return f"{name} {_how_it_differs(new, old)}"
        return "its sizes have varied"

    def resizable(self) -> dict[int, Shape]:
        """The shapes of those tensors, by number, whose sizes a trace may make symbolic."""
        return {i: x._shape for i, x in enumerate(self.tensors) if _is_resizable(x._cell)}

    def key_without(self, shapes: Mapping[int, Shape]) -> Any:
        """Equal for calls that differ only in those shapes' sizes, other than sizes of zero."""
        types = {self.tensors[i]._value.placeholder for i in shapes}
        others = [x._value.placeholder for i, x in enumerate(self.tensors) if i not in shapes]

        def erased(item: Any) -> Any:
            if type(item) is tuple:
                return tuple(map(erased, item))
            is_type = type(item) is Placeholder and item in types
            return (item.dtype, *map(bool, item.shape)) if is_type else item

        return erased(self.key), tuple(shapes), tuple([x for x in others if not x.free])

    def _describe(self, item: Any) -> Any:
        cls = type(item)  # `isinstance` would ask the object itself for its class.
        if issubclass(cls, Tensor):
            return self._describe_tensor(item)
        if issubclass(cls, tuple | list):
            items = tuple.__iter__(item) if issubclass(cls, tuple) else list.__iter__(item)
            return self._kind_of(item), *map(self._describe, items)
        if issubclass(cls, dict):
            base = OrderedDict if issubclass(cls, OrderedDict) else dict
            keys, values = base.keys(item), base.values(item)
            return self._kind_of(item), *map(self._describe, (*keys, *values))
        if cls is SymInt:
            cls = type(item := unwrapped(item))
        if issubclass(cls, Index):
            value_of(item)  # Raises for a variable that is not bound.
            return unbind(item, self._variables)
        if is_scalar(item):
            return cls, repr(item)
        if cls is slice or cls is range:
            return cls, *map(self._describe, (item.start, item.stop, item.step))
        parts = (item.__self__, item.__func__) if cls is MethodType else (item,)
        self.objects += parts
        return tuple(map(_Same, parts))

    def _describe_tensor(self, tensor: Tensor) -> Any:
        if (number := self.numbers.get(id(tensor))) is not None:
            return number
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        cell, more = tensor._cell, None
        if len(tensor.__dict__) > 1 or type(tensor) is not Tensor:
            own = own_attributes(tensor)
            if own or type(tensor) is not Tensor or tensor._indices is not None:
                more = self._describe((type(tensor), own, tensor._indices))
        if cell.requires_grad:  # Its gradient has to land on this very tensor.
            return _Same(cell), more
        placeholder = cell.value.placeholder
        placeholder = unbind(placeholder, self._variables) if placeholder.free else placeholder
        axis = known_axis(cell.value, cell.device) if type(cell.device) is tuple else None
        return placeholder, cell.device, axis, cell.requires_grad, tensor._weak, more

    def _kind_of(self, container: Any) -> Any:
        """A subclass is watched, and an instance with attributes is an object like any other."""
        if (kind := type(container)) is tuple or kind is list or kind is dict:
            return kind
        watched = container if object.__getstate__(container) else kind
        self.objects.append(watched)
        return _Same(watched)
