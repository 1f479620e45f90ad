"""Notes which code a traced call runs, and which functions in C that code calls.

It listens through `sys.setprofile`. weftgrad's own tensor code is left out, with what that calls
in the standard library and NumPy: all that it does is in the trace already.
"""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from weftgrad.settings import getenv
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit import natives
from weftgrad.transforms.jit.bytecode import (
    ATTRIBUTE_HOOKS,
    Constant,
    Path,
    arguments_at,
    lines_using,
    names_in,
)
from weftgrad.transforms.jit.stand_ins import StandIn

# These parts of weftgrad keep Python state or reach outside, and so are watched like a user's code.
_WATCHED = tuple(
    f"weftgrad.{name}."
    for name in ("nn", "helpers", "timing", "files", "formats", "runtime.counters")
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_TAKE_A_NAME = {id(function) for function in (getattr, hasattr, setattr, delattr)}
_UNKNOWN = object()

Line = tuple[str, int]


class Obstacle(NamedTuple):
    """Why a call cannot be replayed."""

    deed: str  # What the function does, as in "changes self.steps".
    line: Line | None = None
    is_lasting: bool = (
        True  # Otherwise the next call, with other arguments, may well be free of it.
    )


def is_own(module: str) -> bool:
    return module.partition(".")[0] == "weftgrad"


def is_tensor_code(module: str) -> bool:
    return is_own(module) and not f"{module}.".startswith(_WATCHED)


def is_standard(code: CodeType) -> bool:
    path = code.co_filename
    return path.startswith((_STANDARD_LIBRARY, "<frozen ")) and "-packages" not in path


def module_name(namespace: dict[str, Any]) -> str:
    name = dict.get(namespace, "__name__")
    return name if type(name) is str else ""


def is_the_users(code: CodeType, namespace: dict[str, Any]) -> bool:
    return not (
        is_own(module_name(namespace)) or is_standard(code) or "-packages" in code.co_filename
    )


@dataclass
class Activity:
    """What one or more calls ran, from which follows what they may have read."""

    # Each code object with its globals, by the ids of both.
    code: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # Attributes looked up by a computed name.
    opened: set[int] = field(default_factory=set)  # Ids of objects whose every attribute counts.
    reads_any_attribute: bool = False
    obstacle: Obstacle | None = None

    def __or__(self, other: Activity) -> Activity:
        reads_any = self.reads_any_attribute or other.reads_any_attribute
        return Activity(
            self.code | other.code, self.names | other.names, self.opened | other.opened, reads_any
        )

    def line_using(self, names: list[str]) -> Line | None:
        """Where the first of these names that is used at all is written, or else read."""
        ran = sorted(self.code.values(), key=lambda pair: not is_the_users(*pair))
        for code, _ in ran:
            for name in names:
                if uses := lines_using(code, name):
                    return code.co_filename, max(uses, key=lambda use: use[0])[1]
        return None


class Watch:
    """A `with` block that fills `activity`. Another profiler goes on afterwards."""

    def __init__(self) -> None:
        self.activity = Activity()
        self._frames: set[int] = set()  # Ids of the running frames that are watched.
        self._muted: int | None = None  # Nothing counts until the frame with this id returns.
        self._unwatched: set[str] = set()  # Modules, so that most events cost one look-up.

    def __enter__(self) -> None:
        self._previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)

    def __exit__(self, *_: object) -> None:
        if sys.getprofile() != self._on_event:
            self.activity.obstacle = Obstacle("switches off the profile hook that the JIT needs")
        # cProfile's hook is not a Python function, and only cProfile can set it.
        sys.setprofile(self._previous if callable(self._previous) else None)
        if self._previous is not None and not callable(self._previous):
            self._previous.enable()

    @contextmanager
    def paused(self) -> Iterator[None]:
        hook = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(hook)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            if self._muted is None and frame.f_globals.get("__name__") not in self._unwatched:
                self._on_call(frame)
        elif event == "return":
            self._frames.discard(number := id(frame))
            if number == self._muted:
                self._muted = None
        elif event == "c_call" and id(frame) in self._frames:
            self._on_native_call(frame, argument)

    def _on_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, module_name(frame.f_globals)
        if module.startswith("weftgrad.backends."):  # They call their drivers, and no user's code.
            self._muted = id(frame)
            return
        if is_tensor_code(module) and code is not getenv.__code__:
            if module != getenv.__module__:
                self._unwatched.add(module)
            return
        if _is_no_part_of_the_call(frame):
            self._muted = id(frame)
            return
        is_helper = is_standard(code) or module.partition(".")[0] == "numpy"
        is_helper &= not module.startswith("pathlib")  # `Tensor(path)` reads a file.
        if is_helper and id(frame.f_back) not in self._frames:
            return
        self._frames.add(id(frame))
        activity = self.activity
        activity.code[id(code), id(frame.f_globals)] = code, frame.f_globals
        caller = frame.f_back if code is importlib.import_module.__code__ else None
        if caller and is_the_users(caller.f_code, caller.f_globals):
            activity.obstacle = Obstacle("imports a module by name", _users_line(caller))
        for parameter in names_in(code).opened:
            activity.opened.add(id(frame.f_locals.get(parameter)))
        if code.co_name in ATTRIBUTE_HOOKS:
            activity.names.update(x for x in frame.f_locals.values() if type(x) is str)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        if id(function) in _TAKE_A_NAME or function is vars:
            self._on_reflection(frame, takes_name=function is not vars)
        elif function is id and is_the_users(frame.f_code, frame.f_globals):
            for thing in (_evaluate(x, frame) for x in arguments_at(frame.f_code, frame.f_lasti)):
                if issubclass(type(thing), Tensor) and type(thing._cell) is StandIn:
                    self.activity.obstacle = Obstacle("takes an argument's id", _users_line(frame))
        elif self.activity.obstacle is None and not natives.is_pure_call(function):
            self.activity.obstacle = Obstacle(natives.describe_call(function), _users_line(frame))

    def _on_reflection(self, frame: FrameType, takes_name: bool) -> None:
        """The event does not tell the arguments, but they are usually plain variables."""
        arguments = arguments_at(frame.f_code, frame.f_lasti)
        owner, name, *_ = *(_evaluate(x, frame) for x in arguments[:2]), _UNKNOWN, _UNKNOWN
        if takes_name and type(name) is str and name != "__dict__":
            self.activity.names.add(name)
        elif owner is not _UNKNOWN:
            self.activity.opened.add(id(owner))
        else:
            self.activity.reads_any_attribute = True


def _is_no_part_of_the_call(frame: FrameType) -> bool:
    """Imports happen once, finalizers run at any time, and printing may be skipped."""
    code = frame.f_code
    if code.co_name in ("write", "flush") and code.co_argcount:
        stream = frame.f_locals.get(code.co_varnames[0])
        return stream is sys.stdout or stream is sys.stderr
    return code.co_name == "__del__" or code.co_filename.startswith("<frozen importlib")


def _evaluate(expression: Constant | Path | None, frame: FrameType) -> Any:
    """Its value, if that can be had without running any code."""
    if not isinstance(expression, Path):
        return _UNKNOWN if expression is None else expression.value
    variables = frame.f_globals if expression.is_global else frame.f_locals
    value = variables.get(expression.variable, _UNKNOWN)
    for name in expression.attributes:
        owner, value = value, inspect.getattr_static(value, name, _UNKNOWN)
        if type(value) is MemberDescriptorType and not issubclass(type(owner), type):
            try:
                value = value.__get__(owner)
            except AttributeError:
                return _UNKNOWN
        elif any("__get__" in natives.namespace_of(cls) for cls in natives.mro_of(type(value))):
            return _UNKNOWN
    return value


def _users_line(innermost: FrameType) -> Line:
    frame: FrameType | None = innermost
    while frame is not None and not is_the_users(frame.f_code, frame.f_globals):
        frame = None if frame.f_globals.get("__package__") == __package__ else frame.f_back
    frame = frame or innermost
    return frame.f_code.co_filename, frame.f_lineno
