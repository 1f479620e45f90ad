"""Notes the Python state that a function can reach, so that the JIT sees when any of it changes.

From the function it follows closure cells, defaults, the globals that its code loads, the items of
containers, and those attributes of objects that any code reached so far mentions by name. Objects
of the standard library, NumPy and torch are compared by identity, and not entered.
"""

from __future__ import annotations

import array
import dis
import operator
import pickle
import random
import sys
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from weftgrad.tensor.core import Core

MAX_DEPTH = 24
MAX_OBJECTS = 100_000

SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_OPAQUE = sys.stdlib_module_names - {"types", "argparse"} | {"numpy", "torch", "tqdm", "weftgrad"}
# Code that uses these may read any attribute.
_REFLECTION = {
    "getattr",
    "vars",
    "__dict__",
    "asdict",
    "astuple",
    "get_parameters",
    "get_state_dict",
}
_ABSENT = object()
_cell_contents = operator.attrgetter("cell_contents")


def same_value(a: Any, b: Any) -> bool:
    """1 is not 1.0, and 0.0 is not -0.0, but NaN is NaN."""
    if a is b:
        return True
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same_value, a, b))
    return type(a) is type(b) and isinstance(a, SCALARS) and repr(a) == repr(b)


class Guard:
    """It is checked on every call, so all that it watches is read by two loops that run in C."""

    def __init__(self, *roots: Any) -> None:
        walker = _Walker(roots)
        self.tensors: dict[int, Core] = walker.tensors
        self._lookups, self._containers = walker.lookups, walker.containers
        self._getters = [get for _, get, _ in self._lookups]
        self._keys = [key for _, _, key in self._lookups]
        # With a mark after each, lest an item that moves to the next one go unnoticed.
        self._parts = [part for _, items in self._containers for part in (items, (_ABSENT,))]
        self._seen = self._read()
        self._generators = [random, np.random, *walker.generators]
        self._draws = list(map(_state_of, self._generators))

    def saw_a_draw(self) -> bool:
        """Whether Python or NumPy has given out random numbers since this guard was made."""
        return self._draws != list(map(_state_of, self._generators))

    def _read(self) -> list[Any]:
        try:
            return [*map(operator.call, self._getters, self._keys), *chain(*self._parts)]
        except ValueError:  # A variable of a closure has been deleted.
            return []

    def holds(self) -> bool:
        now, seen = self._read(), self._seen
        if len(now) != len(seen):
            return False
        return all(map(operator.is_, now, seen)) or all(map(same_value, now, seen))

    def what_changed(self) -> str:
        seen = iter(self._seen)
        for label, get, key in self._lookups:
            value = _contents(key) if get is _cell_contents else get(key)
            if not same_value(value, next(seen)):
                return label
        for label, items in self._containers:
            if not all(same_value(item, next(seen, _ABSENT)) for item in (*items, _ABSENT)):
                return label
        return "nothing"


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):
        return generator.randbytes(16)  # It has no state to compare, so every call counts.
    return pickle.dumps(
        generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
    )


def _checksum(memory: Any) -> tuple[Any, ...]:
    """Reads all of it on every call. A function that should be fast takes a Tensor instead."""
    if isinstance(memory, np.ndarray):
        is_dense = memory.flags.c_contiguous and memory.dtype.kind in "biufc"
        return memory.shape, memory.dtype, zlib.crc32(memory.data if is_dense else memory.tobytes())
    return (zlib.crc32(memory),)


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals and modules that the code loads, and every name or string that it mentions."""
    instructions = list(dis.get_instructions(code))
    loaded = [i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    loaded += [f"import {i.argval}" for i in instructions if i.opname == "IMPORT_NAME"]
    mentioned = set(code.co_names)
    constants = list(code.co_consts)
    while constants:
        constant = constants.pop()
        if isinstance(constant, str):
            mentioned.add(constant)
        elif isinstance(constant, tuple | frozenset):
            constants += constant
        elif isinstance(constant, CodeType):
            inner = _names_in(constant)
            loaded += inner[0]
            mentioned |= inner[1]
    return tuple(dict.fromkeys(loaded)), frozenset(mentioned)


def _is_opaque(module: str | None) -> bool:
    module = module or ""
    return module.partition(".")[0] in _OPAQUE and not module.startswith("weftgrad.nn")


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value.
        return _ABSENT


class _Walker:
    def __init__(self, roots: Iterable[Any]) -> None:
        # Each has a label first. A container here may be a live view of a mapping.
        self.lookups: list[tuple[str, Callable[[Any], Any], Any]] = []
        self.containers: list[tuple[str, Iterable[Any]]] = []
        self.tensors: dict[int, Core] = {}
        self.generators: list[Any] = []
        self.mentioned: set[str] = set()
        self.visited: dict[int, Any] = {}
        self.queue = deque(
            (root, getattr(root, "__name__", type(root).__name__), 0) for root in roots
        )
        self.namespaces: list[tuple[Callable[[str], Any], Iterable[str], str, int, set[str]]] = []
        while self.queue:
            while self.queue:
                self.visit(*self.queue.popleft())
            self.follow_mentioned()
        for get, _, label, _, followed in self.namespaces:
            self.lookups += [(f"{label}.{name}", get, name) for name in sorted(followed)]
        for get in map(operator.attrgetter, ("_cell", "_cell.requires_grad")):
            self.lookups += [("a replaced or frozen tensor", get, t) for t in self.tensors.values()]

    def follow_mentioned(self) -> None:
        reflects = not self.mentioned.isdisjoint(_REFLECTION)
        for get, present, label, depth, followed in self.namespaces:
            for name in present:
                # Operators call special methods without mentioning them.
                special = name.startswith("__") and name != "__init__" and callable(get(name))
                wanted = (
                    name in self.mentioned or special or (reflects and not name.startswith("__"))
                )
                if wanted and name not in followed:
                    followed.add(name)
                    self.queue.append((get(name), f"{label}.{name}", depth + 1))

    def visit(self, thing: Any, label: str, depth: int) -> None:
        if isinstance(thing, SCALARS) or id(thing) in self.visited:
            return
        if depth > MAX_DEPTH or len(self.visited) > MAX_OBJECTS:
            message = f"the JIT will not notice changes within {label}: it is too deep or too large"
            warnings.warn(message, stacklevel=2)
            self.queue.clear()
            return
        self.visited[id(thing)] = thing

        def follow(*things: Any) -> None:
            self.queue.extend((other, label, depth + 1) for other in things)

        if isinstance(thing, Core):
            self.tensors[id(thing)] = thing
        elif isinstance(thing, FunctionType):
            self.visit_function(thing, depth)
        elif isinstance(thing, MethodType):
            follow(thing.__self__, thing.__func__)
        elif isinstance(thing, partial):
            follow(thing.func, thing.args, thing.keywords)
        elif isinstance(thing, property):
            follow(thing.fget)
        elif isinstance(thing, np.ndarray | bytearray | array.array):
            self.lookups.append((label, _checksum, thing))
        elif isinstance(thing, random.Random | np.random.Generator | np.random.RandomState):
            self.generators.append(thing)
        elif isinstance(thing, Mapping | list | tuple | set | deque):
            self.visit_container(thing, label, depth)
        elif hasattr(type(thing), "__get__") and hasattr(thing, "__wrapped__"):
            follow(thing.__wrapped__)  # A static method, a cached function or another jitted one.
        if not isinstance(thing, Core | FunctionType):
            self.visit_attributes(thing, label, depth)

    def visit_container(self, container: Any, label: str, depth: int) -> None:
        is_mapping = isinstance(container, Mapping)
        if is_mapping:
            self.containers += [(label, container.keys()), (label, container.values())]
        elif not isinstance(container, tuple):
            self.containers.append((label, container))
        for key, item in container.items() if is_mapping else enumerate(container):
            if not isinstance(item, SCALARS):
                self.queue.append((item, f"{label}[{key!r}]", depth + 1))

    def visit_function(self, function: FunctionType, depth: int) -> None:
        # A library's decorator is not entered, but its closure leads to the user's function.
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            value = _contents(cell)
            self.lookups.append((name, _contents if value is _ABSENT else _cell_contents, cell))
            self.queue.append((value, name, depth + 1))
        if _is_opaque(function.__globals__.get("__name__")):
            return
        loaded, mentioned = _names_in(function.__code__)
        self.mentioned |= mentioned
        if names := tuple(name for name in loaded if name in function.__globals__):
            self.lookups += [(name, function.__globals__.get, name) for name in names]
            self.queue.extend((function.__globals__[name], name, depth + 1) for name in names)
        imported = [name.removeprefix("import ") for name in loaded if " " in name]
        self.queue.extend((sys.modules.get(name), name, depth + 1) for name in imported)
        if attributes := vars(function):
            self.namespaces.append(
                (attributes.get, list(attributes), function.__name__, depth, set())
            )
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self.queue.append((defaults, f"the defaults of {function.__name__}", depth + 1))

    def visit_attributes(self, thing: Any, label: str, depth: int) -> None:
        if isinstance(thing, ModuleType | type):
            if not _is_opaque(
                thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
            ):
                self.namespaces.append((vars(thing).get, list(vars(thing)), label, depth, set()))
                self.queue.extend((base, label, depth) for base in getattr(thing, "__bases__", ()))
            return
        kind = type(thing)
        if _is_opaque(kind.__module__):
            return
        self.queue.append((kind, kind.__name__, depth))
        if attributes := getattr(thing, "__dict__", None):
            self.namespaces.append((attributes.get, list(attributes), label, depth, set()))
        if attributes is not None:
            self.containers.append((f"the attributes of {label}", attributes.keys()))
        if slots := [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]:
            self.namespaces.append(
                (lambda name: getattr(thing, name, _ABSENT), slots, label, depth, set())
            )
