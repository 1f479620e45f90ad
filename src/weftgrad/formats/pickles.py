"""Takes a pickle and gives its data, without running it.

A pickle is a program for a stack machine, which may import and call anything. Here `parse` only
notes what it would call. `build` then looks each name up in a table of our own constructors.
"""

from __future__ import annotations

import datetime
import decimal
import pathlib
import pickletools
import re
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import numpy as np

from weftgrad.formats.input import InputFile
from weftgrad.support.reading import Stream

MOST_INSTRUCTIONS = 10_000_000
MOST_DEPTH = 100
# What a damaged pickle leads to. Give these to `InputFile.blamed_for`.
ERRORS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, OSError


@dataclass(eq=False)
class Name:
    """A class or function, as `module.name`."""

    text: str


@dataclass(eq=False)
class Constructed:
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
_RENAMED = {  # By protocol 2, which has Python 2's names, and by other versions of the libraries.
    "__builtin__.long": "builtins.int",
    "__builtin__.xrange": "builtins.range",
    "__builtin__.": "builtins.",
    "numpy.core.": "numpy._core.",
    "pathlib._local.": "pathlib.",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERAL_NAMES = {op.name for op in pickletools.opcodes if _LITERALS.fullmatch(op.name)}


def parse(file: InputFile, stream: Stream, references: list[Reference] | None = None) -> Any:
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
                stack.append(Constructed(Name(f"builtins.{name.removeprefix('EMPTY_').lower()}")))
            case "LIST" | "DICT":
                stack.append(Constructed(Name(f"builtins.{name.lower()}"), items=pop()))
            case "FROZENSET":
                stack.append(Constructed(Name("builtins.frozenset"), (tuple(pop()),)))
            case "APPEND" | "SETITEM" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                items = pop({"APPEND": 1, "SETITEM": 2}.get(name))
                stack[-1].items.extend(items)
            case "GLOBAL":
                stack.append(Name(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Name(".".join(pop(2))))
            case "REDUCE" | "NEWOBJ":
                stack.append(Constructed(*pop(2)))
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
    file: InputFile,
    tree: Any,
    known: Mapping[str, Any],
    resolve: Callable[[Any], Any] | None = None,
) -> Any:
    """`known` gives the meaning of each allowed name, and `resolve` that of a reference's key."""
    built: dict[int, Any] = {}  # What occurs twice is made once.

    def value_of(node: Any, depth: int) -> Any:
        if not isinstance(node, tuple | Name | Constructed | Reference):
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
            case Constructed(function, arguments, state, items):
                constructor = inner(function)
                options = {} if state is None else {"state": inner(state)}
                return _filled(constructor(*inner(arguments), **options), list(map(inner, items)))
        raise ValueError("the pickle refers to something outside it")

    return value_of(tree, 0)


def _modern(name: str) -> str:
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


def _filled(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        container.update(zip(map(_key, items[::2]), items[1::2], strict=True))
    elif isinstance(container, set):
        container.update(map(_key, items))
    elif isinstance(container, deque):
        container.extend(items)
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


def _path(flavour: type[pathlib.PurePath]) -> Callable[..., pathlib.PurePath]:
    """Another system's path cannot be opened here, and stays a pure one."""
    return pathlib.Path if isinstance(pathlib.Path(), flavour) else flavour


def _moment(kind: Callable[..., Any]) -> Callable[..., Any]:
    """Its fields come packed in bytes, which only `replace` checks."""
    return lambda *fields: kind(*fields).replace()


def _range(*bounds: int) -> range:
    """The pickle may go on to make a set of it."""
    if len(numbers := range(*bounds)) > MOST_INSTRUCTIONS:
        raise ValueError(f"a range has more than {MOST_INSTRUCTIONS:,} numbers")
    return numbers


def _fraction(*parts: Any) -> Fraction:
    """Before Python 3.11 it was text. As such, "1e999999999" would take minutes."""
    return Fraction(*map(int, parts[0].split("/") if isinstance(parts[0], str) else parts))


def _namespace(state: Any = ()) -> SimpleNamespace:
    return SimpleNamespace(**_dict(state))


def _array_dtype(code: str, *_: Any, state: tuple[Any, ...]) -> np.dtype[Any]:
    full: str = state[1] + code  # The byte order, and then such as "f4".
    if not re.fullmatch(r"[<>|=][biufcUS]\d+", full):
        raise ValueError(f"only NumPy arrays of numbers or text are loaded, not of {code!r:.20}")
    return np.dtype(full)


def _array_over(data: Any, dtype: np.dtype[Any], shape: Any, order: Any) -> np.ndarray[Any, Any]:
    return np.frombuffer(_bytes(data), dtype).reshape(shape, order=order).copy()


def _array(*_: Any, state: tuple[Any, ...]) -> np.ndarray[Any, Any]:
    shape, dtype, is_fortran, data = state[-4:]
    return _array_over(data, dtype, shape, "F" if is_fortran else "C")


_NUMPY_TYPES = "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"
PLAIN_DATA: dict[str, Any] = {
    "builtins.list": lambda: [],
    "builtins.dict": _dict,
    "builtins.set": lambda items=(): set(map(_key, items)),
    "builtins.frozenset": lambda items=(): frozenset(map(_key, items)),
    **{f"builtins.{kind.__name__}": kind for kind in (bool, int, float, complex, slice, tuple)},
    "builtins.range": _range,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *data: bytearray(_bytes(*data)),
    "_codecs.encode": _bytes,
    "collections.OrderedDict": _dict,
    "collections.Counter": _dict,
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": deque,
    "easydict.EasyDict": _dict,
    # Lightning's hyperparameters.
    "lightning.fabric.utilities.data.AttributeDict": _dict,
    "lightning_fabric.utilities.data.AttributeDict": _dict,
    "pytorch_lightning.utilities.parsing.AttributeDict": _dict,
    "argparse.Namespace": _namespace,
    "types.SimpleNamespace": _namespace,
    "pathlib.PosixPath": _path(pathlib.PurePosixPath),
    "pathlib.WindowsPath": _path(pathlib.PureWindowsPath),
    "pathlib.PurePosixPath": pathlib.PurePosixPath,
    "pathlib.PureWindowsPath": pathlib.PureWindowsPath,
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.date": _moment(datetime.date),
    "datetime.time": _moment(datetime.time),
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "decimal.Decimal": decimal.Decimal,
    "fractions.Fraction": _fraction,
    "uuid.UUID": lambda state: uuid.UUID(int=state["int"]),
    **{f"numpy.{name}": getattr(np, name) for name in _NUMPY_TYPES},
    "numpy.dtype": _array_dtype,
    "numpy.ndarray": None,  # It is only ever an argument to `_reconstruct`.
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.numeric._frombuffer": _array_over,
    "numpy._core.multiarray.scalar": lambda dtype, data: _array_over(data, dtype, (), "C").item(),
}
