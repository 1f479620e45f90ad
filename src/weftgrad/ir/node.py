"""Hash-consed, immutable nodes, and the walks over them.

Equal structure is one object, so `is` compares whole graphs, a node is its own cache key, and
common subexpressions are eliminated as they are built. Every walk is iterative, and visits a shared
node once.
"""

from __future__ import annotations

import hashlib
import inspect
import itertools
import re
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform, overload

N = TypeVar("N", bound="Node")
T = TypeVar("T")


class _Interned(weakref.ref["Node"]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_table: dict[tuple[Any, ...], _Interned] = {}
_dead: list[_Interned] = []
_note_death = _dead.append
_class_numbers = itertools.count(1)
_NO_SYMBOLS: frozenset[Node] = frozenset()


def _drop_dead_entries() -> None:
    """Not done as they die: Python discards a Ctrl-C that lands in a weak reference's callback."""
    try:
        while _dead:  # Atomic, so an equal node that another thread has just made keeps its entry.
            _remove_dead_weakref(_table, _dead.pop().key)
    except IndexError:  # Another thread took the last.
        pass


class lazy(Generic[T]):  # noqa: N801
    """A fact about a node, derived at its first use: `cached_property` without the lock."""

    def __init__(self, derive: Callable[[Any], T]) -> None:
        self._derive, self._name = derive, derive.__name__

    @overload
    def __get__(self, node: None, _: type) -> Self: ...
    @overload
    def __get__(self, node: Node, _: type) -> T: ...
    def __get__(self, node: Node | None, _: type) -> T | Self:
        if node is None:
            return self
        value = node.__dict__[self._name] = self._derive(node)
        return value


class Node:
    """Subclasses declare typed fields under `@ir_node`, and derive the rest in `infer`."""

    field_names: ClassVar[tuple[str, ...]] = ()
    size_fields: ClassVar[frozenset[str]] = frozenset()  # Those that hold sizes or shapes.
    defaults: ClassVar[dict[str, Any]] = {}

    bit: ClassVar[int] = 1  # Each class has its own.
    own_kinds: ClassVar[int] = 1  # The bits of this class and its bases.

    fields: tuple[Any, ...]
    children: tuple[Node, ...]  # The nodes in the fields, at any depth of tuples.
    free: frozenset[Node]  # The symbols that occur below this node and are not bound by it.
    symbols: frozenset[Node]  # The variables and buffers that its value depends on.
    kinds: int  # The bits of all classes here and below, so that a search can skip the rest.

    def __init_subclass__(cls) -> None:
        cls.bit = 1 << next(_class_numbers)
        cls.own_kinds = sum(vars(base).get("bit", 0) for base in cls.__mro__)

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        if named or len(fields) != len(cls.field_names):
            fields = cls._complete(fields, named)
        return cls.intern((cls, fields), fields)

    @classmethod
    def _complete(cls, fields: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        missing = cls.field_names[len(fields) :]
        if not named and len(missing) == 1 and missing[0] in cls.defaults:  # Such as a load's mask.
            return (*fields, cls.defaults[missing[0]])
        given = cls.defaults | named
        if len(fields) > len(cls.field_names) or not named.keys() <= set(missing) <= given.keys():
            raise TypeError(f"{cls.__name__} has the fields {', '.join(cls.field_names)}")
        return (*fields, *[given[name] for name in missing])

    @classmethod
    def intern(cls, key: tuple[Any, ...], fields: tuple[Any, ...]) -> Self:
        if (entry := _table.get(key)) is not None and (known := entry()) is not None:
            return known  # type: ignore[return-value]
        node = object.__new__(cls)
        children: list[Node] = []
        _collect(fields, children)
        free, kinds = _NO_SYMBOLS, cls.own_kinds
        for child in children:
            kinds |= child.kinds
            if not (more := child.symbols) <= free:
                free = free | more if free else more
        facts = node.__dict__
        facts.update(zip(cls.field_names, fields))  # noqa: B905  A keyword would slow it.
        facts["fields"], facts["children"] = fields, tuple(children)
        facts["free"], facts["kinds"] = free, kinds
        node.infer()
        facts["symbols"] = facts["free"]
        entry = _Interned(node, _note_death)
        entry.key = key
        while (first := _table.setdefault(key, entry)) is not entry:  # Atomic, so it needs no lock.
            if (known := first()) is not None:
                return known  # type: ignore[return-value]
            _remove_dead_weakref(_table, key)
        if _dead:
            _drop_dead_entries()
        return node

    def infer(self) -> None:
        """Checks the fields and derives the node's type. Runs once per distinct node."""

    def derive(self, **facts: Any) -> None:
        self.__dict__.update(facts)

    @classmethod
    def make(cls, *fields: Any) -> Any:
        """Builds the node again from changed fields. Overridden to restore a normal form."""
        return cls(*fields)

    def map_children(self, change: Callable[[Node], Any]) -> Any:
        fields = map_nested(self.fields, change)
        return self if fields == self.fields else self.make(*fields)

    def with_children(self, new: Mapping[Node, Any]) -> Any:
        """Built again from what `new` has for its children, if that changes any."""
        fields = replaced(self.fields, new.get)
        return self if fields == self.fields else self.make(*fields)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**dict(zip(self.field_names, self.fields, strict=True)) | changes)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __repr__(self) -> str:
        shown = (f"<{type(f).__name__}>" if _is_deep(f) else repr(f) for f in self.fields)
        return f"{type(self).__name__}({', '.join(shown)})"


class Symbol(Node):
    """A node that stands for something outside the expression: a variable or a buffer."""

    name: str

    @property
    def symbols(self) -> frozenset[Node]:  # type: ignore[override]
        return self.free | {self}  # Not stored: a node that held itself would wait for the GC.


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def ir_node(cls: type[N]) -> type[N]:
    """Makes the annotated names of a Node subclass its fields, in order."""
    annotations = inspect.get_annotations(cls)
    cls.field_names = names = tuple(annotations)
    cls.size_fields = frozenset(
        n for n in names if re.search(r"\b(Size|Shape)\b", str(annotations[n]))
    )
    cls.defaults = {name: cls.__dict__[name] for name in names if name in cls.__dict__}
    cls.__match_args__ = names  # type: ignore[attr-defined, misc]
    return cls


def _is_deep(value: Any) -> bool:
    return isinstance(value, Node) and bool(value.children)


def _collect(values: tuple[Any, ...], found: list[Node]) -> None:
    for value in values:
        if type(value) is tuple:
            _collect(value, found)
        elif type(value) is not int and isinstance(value, Node):
            found.append(value)


def map_nested(values: tuple[Any, ...], change: Callable[[Node], Any]) -> tuple[Any, ...]:
    """Applies `change` to each node in nested tuples."""
    return tuple(
        [
            change(v) if isinstance(v, Node) else map_nested(v, change) if type(v) is tuple else v
            for v in values
        ]
    )


def replaced(values: tuple[Any, ...], get: Callable[[Any, Any], Any]) -> tuple[Any, ...]:
    """`map_nested` for a dict's `get`, which calls no Python for each value."""
    return tuple([replaced(v, get) if type(v) is tuple else get(v, v) for v in values])


def postorder(roots: Iterable[T], below: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots` through `below`, each item after those below it."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(below(root)))]
        while stack:
            for item in stack[-1][1]:
                if item not in seen:
                    seen.add(item)
                    stack.append((item, iter(below(item))))
                    break
            else:
                order.append(stack.pop()[0])
    return order


def walk(*roots: Node, kinds: int = Node.bit) -> list[Node]:
    """All nodes under `roots`, children first. It leaves out subtrees that have none of `kinds`.

    This is `postorder`, without a call for each node, since most passes spend their time here.
    """
    order: dict[Node, None] = {}
    stack: list[Any] = [*roots[::-1]]
    pop = stack.pop
    while stack:
        if (node := pop()) is None:  # A mark: the children of the node below it are done.
            order[pop()] = None
        elif node not in order and node.kinds & kinds:
            if children := node.children:
                stack += (node, None)
                stack += children[::-1]
            else:
                order[node] = None
    return list(order)


def find(kind: type[N], *roots: Node) -> list[N]:
    """The nodes of a class, in the order of `walk`."""
    return [node for node in walk(*roots, kinds=kind.bit) if isinstance(node, kind)]


def substitute(root: T, mapping: Mapping[Any, Any], after: Callable[[Any], Any] | None = None) -> T:
    """Replaces nodes, all at once, in a node or in nested tuples of nodes.

    `after` may change each node that was rebuilt because something below it was replaced.
    """
    done: dict[Node, Any] = dict(mapping)
    # A subtree is passed over if it has none of their classes, or none of them if all are symbols.
    kinds = sum({type(key).bit for key in done})
    symbols = frozenset(done) if all(isinstance(key, Symbol) for key in done) else None
    waiting: list[Node] = []
    _collect((root,), waiting)
    waiting.reverse()
    stack: list[Any] = waiting
    while stack:
        if (node := stack.pop()) is None:  # A mark: the children of the node below it are done.
            node = stack.pop()
            new = node.with_children(done)
            done[node] = after(new) if after and new is not node else new
        elif node not in done and (
            node.kinds & kinds if symbols is None else not symbols.isdisjoint(node.free)
        ):
            stack += (node, None, *node.children[::-1])
    result: T = replaced((root,), done.get)[0]
    return result


def digest(*roots: Node) -> str:
    """A name for this structure that is the same in every process."""
    numbers: dict[Any, str] = {}
    lines = []
    for node in walk(*roots):
        lines.append(f"{type(node).__name__}{replaced(node.fields, numbers.get)!r}")
        numbers[node] = f"%{len(numbers)}"
    lines.append(repr([numbers[root] for root in roots]))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
