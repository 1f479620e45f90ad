"""Takes a pickle and gives its data, without running it.

A pickle is a program for a stack machine, which may import and call anything. Here `parse` only
notes what it would call. `build` then looks each name up in a table of our own constructors.
"""

from __future__ import annotations

import pickletools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import numpy as np

from weftgrad.formats.mapping import MappedFile
from weftgrad.formats.streams import MemoryIO

MOST_INSTRUCTIONS = 10_000_000
MOST_DEPTH = 100
# What a damaged pickle leads to. Give these to `MappedFile.blamed_for`.
ERRORS = ValueError, TypeError, LookupError, AttributeError, OverflowError, OSError


@dataclass(eq=False)
class Name:
    """A class or function, as `module.name`."""

    text: str


@dataclass(eq=False)
class Call:
    """An object that is made by a call, and may then be given a state and items."""

    function: Any = field(repr=False)
    arguments: Any = field(default=(), repr=False)
    state: Any = field(default=None, repr=False)
    items: list[Any] = field(default_factory=list, repr=False)  # In a dict, keys and values.


@dataclass(eq=False)
class Reference:
    """Something that is stored outside the pickle: a "persistent id"."""

    key: Any = field(repr=False)


@dataclass(frozen=True)
class Refusal:
    """In a table of names, stands for one that is harmless, but cannot be loaded."""

    cause: str


_LITERALS = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_NAMES = {op.name for op in pickletools.opcodes if _LITERALS.fullmatch(op.name)}


def parse(file: MappedFile, stream: MemoryIO, references: list[Reference] | None = None) -> Any:
    """Reads one pickle into a tree, and adds the tree's references to the list."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """So many values, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        if not 0 <= start <= len(stack):
            raise ValueError("the pickle takes more from its stack than is there")
        values, stack[start:] = stack[start:], []
        return values

    instructions: Any = pickletools.genops(cast(BinaryIO, stream))
    for count, (opcode, argument, _) in enumerate(instructions):
        if count == MOST_INSTRUCTIONS:
            raise file.fault(f"its pickle has more than the limit of {count:,} instructions")
        match name := opcode.name:
            case _ if name in _LITERAL_NAMES:
                stack.append(argument)
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(None if name == "TUPLE" else int(name[-1]))))
            case "EMPTY_LIST" | "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Call(Name(f"builtins.{name.removeprefix('EMPTY_').lower()}")))
            case "LIST" | "DICT":
                stack.append(Call(Name(f"builtins.{name.lower()}"), items=pop()))
            case "FROZENSET":
                stack.append(Call(Name("builtins.frozenset"), (tuple(pop()),)))
            case "APPEND" | "SETITEM" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                items = pop({"APPEND": 1, "SETITEM": 2}.get(name))
                stack[-1].items.extend(items)
            case "GLOBAL":
                stack.append(Name(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Name(".".join(pop(2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(Call(*pop(2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID" | "PERSID":
                stack.append(Reference(argument if name == "PERSID" else stack.pop()))
                if references is not None:
                    references.append(stack[-1])
            case "POP" | "POP_MARK":
                pop(1 if name == "POP" else None)
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"plain data needs no instruction {name}")
    return stack.pop()


def build(
    file: MappedFile,
    tree: Any,
    known: Mapping[str, Any],
    resolve: Callable[[Any], Any] | None = None,
) -> Any:
    """`known` gives the meaning of each allowed name, and `resolve` that of a reference's key."""
    built: dict[int, Any] = {}  # What occurs twice is made once.

    def value_of(node: Any, depth: int) -> Any:
        if not isinstance(node, tuple | Name | Call | Reference):
            return node
        if depth > MOST_DEPTH:
            raise file.fault(f"its data contains itself, or is nested over {MOST_DEPTH} deep")
        if id(node) not in built:
            built[id(node)] = make(node, lambda part: value_of(part, depth + 1))
        return built[id(node)]

    def make(node: Any, inner: Callable[[Any], Any]) -> Any:
        match node:
            case tuple():
                return tuple(map(inner, node))
            case Name(text):
                if (name := _modern(text)) not in known:
                    raise file.fault(
                        f"it needs {name:.100}, but only tensors and plain data are loaded, since "
                        "anything else could run code. Save a state_dict(), and not a whole object"
                    )
                if isinstance(known[name], Refusal):
                    raise file.fault(known[name].cause)
                return known[name]
            case Reference(key) if resolve:
                return resolve(inner(key))
            case Call(function, arguments, state, items):
                constructor = inner(function)
                options = {} if state is None else {"state": inner(state)}
                return _filled(constructor(*inner(arguments), **options), list(map(inner, items)))
        raise ValueError("the pickle refers to something outside it")

    return value_of(tree, 0)


def _modern(name: str) -> str:
    return name.replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")


def _filled(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        container.update(zip(map(_key, items[::2]), items[1::2], strict=True))
    elif isinstance(container, set):
        container.update(map(_key, items))
    elif items:
        list.extend(container, items)
    return container


def _key(key: Any) -> Any:
    """Python hashes nested tuples with no limit on time or depth."""
    if isinstance(key, tuple) and any(isinstance(part, tuple) for part in key):
        raise ValueError("a key is a tuple of tuples")
    return key


# ---- Constructors ----


def _dict(items: Any = (), state: Any = None) -> dict[Any, Any]:
    """The state of a state_dict holds its layers' versions, which mean nothing here."""
    pairs = items.items() if isinstance(items, dict) else items
    return {_key(key): value for key, value in pairs}


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    """Python 2's strings, and bytes before protocol 3, come as text with one byte to a letter."""
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def _array_dtype(code: str, *_: Any, state: tuple[Any, ...]) -> np.dtype[Any]:
    full: str = state[1] + code  # The byte order, and then such as "f4".
    if not re.fullmatch(r"[<>|=][biufc]\d+", full):
        raise ValueError(f"only NumPy arrays of numbers are loaded, and not of {code!r:.20}")
    return np.dtype(full)


def _array_over(data: Any, dtype: np.dtype[Any], shape: Any, order: Any) -> np.ndarray[Any, Any]:
    return np.frombuffer(_bytes(data), dtype).reshape(shape, order=order).copy()


def _array(*_: Any, state: tuple[Any, ...]) -> np.ndarray[Any, Any]:
    shape, dtype, is_fortran, data = state[-4:]
    return _array_over(data, dtype, shape, "F" if is_fortran else "C")


PLAIN_DATA: dict[str, Any] = {
    "builtins.list": lambda: [],
    "builtins.dict": _dict,
    "builtins.set": lambda items=(): set(map(_key, items)),
    "builtins.frozenset": lambda items=(): frozenset(map(_key, items)),
    "builtins.complex": complex,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *data: bytearray(_bytes(*data)),
    "_codecs.encode": _bytes,
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "collections.defaultdict": lambda factory=None: {},
    "argparse.Namespace": lambda state=(): SimpleNamespace(**_dict(state)),
    "numpy.dtype": _array_dtype,
    "numpy.ndarray": None,  # It is only ever an argument to `_reconstruct`.
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.numeric._frombuffer": _array_over,
    "numpy._core.multiarray.scalar": lambda dtype, data: _array_over(data, dtype, (), "C").item(),
}
