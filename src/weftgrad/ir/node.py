"""Hash-consed, immutable nodes, and the walks over them.

Equal structure is one object, so `is` compares whole graphs, a node is its own cache key, and
common subexpressions are eliminated as they are built. Every walk is iterative, and visits a shared
node once.
"""

from __future__ import annotations

import hashlib
import inspect
import operator
import weakref
from _weakref import _remove_dead_weakref  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from dataclasses import field
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from weftgrad.support.locks import lock_that_forks_reset

N = TypeVar("N", bound="Node")
T = TypeVar("T")


class _Interned(weakref.ref["Node"]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_table: dict[tuple[Any, ...], _Interned] = {}
_dead: list[_Interned] = []
_note_death = _dead.append
_table_lock = lock_that_forks_reset()
_NO_SYMBOLS: frozenset[Node] = frozenset()
_children_of = operator.attrgetter("children")


def _drop_dead_entries() -> None:
    """Not done as they die: Python discards a Ctrl-C that lands in a weak reference's callback."""
    with suppress(IndexError):
        while True:  # Atomic, so an equal node that another thread has just made keeps its entry.
            _remove_dead_weakref(_table, _dead.pop().key)


class Node:
    """Subclasses declare typed fields under `@ir_node`, and derive the rest in `infer`."""

    field_names: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[dict[str, Any]] = {}

    fields: tuple[Any, ...]
    children: tuple[Node, ...]  # The nodes in the fields, at any depth of tuples.
    free: frozenset[Node]  # The symbols that occur below this node and are not bound by it.

    def __new__(cls, *fields: Any, **named: Any) -> Self:
        if named or len(fields) != len(cls.field_names):
            fields = cls._complete(fields, named)
        return cls.intern((cls, fields), fields)

    @classmethod
    def _complete(cls, fields: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        missing, given = cls.field_names[len(fields) :], cls.defaults | named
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
        free = _NO_SYMBOLS
        for child in children:
            if not (more := child.symbols) <= free:
                free = free | more if free else more
        named = zip(cls.field_names, fields, strict=False)
        node.__dict__.update(named, fields=fields, children=tuple(children), free=free)
        node.infer()
        with _table_lock:
            if (entry := _table.get(key)) is not None and (known := entry()) is not None:
                return known  # type: ignore[return-value]
            entry = _Interned(node, _note_death)
            entry.key, _table[key] = key, entry
        if _dead:
            _drop_dead_entries()
        return node

    def infer(self) -> None:
        """Checks the fields and derives the node's type. Runs once per distinct node."""

    def derive(self, **facts: Any) -> None:
        self.__dict__.update(facts)

    @property
    def symbols(self) -> frozenset[Node]:
        """The variables and buffers that this node's value depends on."""
        return self.free

    @classmethod
    def make(cls, *fields: Any) -> Any:
        """Builds the node again from changed fields. Overridden to restore a normal form."""
        return cls(*fields)

    def map_children(self, change: Callable[[Node], Any]) -> Any:
        fields = map_nested(self.fields, change)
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
    def symbols(self) -> frozenset[Node]:
        return self.free | {self}  # Not stored: a node that held itself would wait for the GC.


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def ir_node(cls: type[N]) -> type[N]:
    """Makes the annotated names of a Node subclass its fields, in order."""
    names = tuple(inspect.get_annotations(cls))
    cls.field_names = names
    cls.defaults = {name: cls.__dict__[name] for name in names if name in cls.__dict__}
    cls.__match_args__ = names  # type: ignore[attr-defined, misc]
    return cls


def _is_deep(value: Any) -> bool:
    return isinstance(value, Node) and bool(value.children)


def _collect(values: tuple[Any, ...], found: list[Node]) -> None:
    for value in values:
        if isinstance(value, Node):
            found.append(value)
        elif type(value) is tuple:
            _collect(value, found)


def map_nested(values: tuple[Any, ...], change: Callable[[Node], Any]) -> tuple[Any, ...]:
    """Applies `change` to each node in nested tuples."""
    return tuple(
        [
            change(v) if isinstance(v, Node) else map_nested(v, change) if type(v) is tuple else v
            for v in values
        ]
    )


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


def walk(*roots: Node) -> list[Node]:
    """All nodes under `roots`, children first."""
    return postorder(roots, _children_of)


def find(kind: type[N], *roots: Node) -> list[N]:
    return [node for node in walk(*roots) if isinstance(node, kind)]


def substitute(root: T, mapping: Mapping[Any, Any], after: Callable[[Any], Any] | None = None) -> T:
    """Replaces nodes, all at once, in a node or in nested tuples of nodes.

    `after` may change each node that was rebuilt because something below it was replaced.
    """
    done: dict[Node, Any] = dict(mapping)
    # Where only symbols are replaced, whole subtrees can be passed over.
    wanted: AbstractSet[Node] | None = None
    if all(isinstance(key, Symbol) for key in mapping):
        wanted = frozenset(mapping)

    def affected(nodes: Sequence[Node]) -> list[Node]:
        if wanted is None:
            return [n for n in nodes if n not in mapping]
        return [n for n in nodes if not wanted.isdisjoint(n.free) and n not in mapping]

    def changed(node: Node) -> Any:
        return done.get(node, node)

    roots: list[Node] = []
    _collect((root,), roots)
    for node in postorder(affected(roots), lambda node: affected(node.children)):
        new = node.map_children(changed)
        done[node] = after(new) if after and new is not node else new
    result: T = map_nested((root,), changed)[0]
    return result


def digest(*roots: Node) -> str:
    """A name for this structure that is the same in every process."""
    numbers: dict[Node, str] = {}
    lines = []
    for node in walk(*roots):
        lines.append(f"{type(node).__name__}{map_nested(node.fields, numbers.__getitem__)!r}")
        numbers[node] = f"%{len(numbers)}"
    lines.append(repr([numbers[root] for root in roots]))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()
