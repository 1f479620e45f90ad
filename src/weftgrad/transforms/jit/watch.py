"""Records which code a traced call runs, what that looks up, and which C functions it calls.

It listens through `sys.setprofile`. weftgrad's own tensor code is left out, with what that calls
in the standard library and NumPy: all that it does is in the trace already.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from types import FrameType, MemberDescriptorType, MethodType, WrapperDescriptorType
from typing import Any

from weftgrad.support.settings import getenv
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit import natives
from weftgrad.transforms.jit.activity import EVERY, Activity, Line, Obstacle
from weftgrad.transforms.jit.bytecode import ATTRIBUTE_HOOKS, Constant, Path, arguments_at, names_in
from weftgrad.transforms.jit.natives import mro_of, namespace_of
from weftgrad.transforms.jit.origins import is_standard, is_tensor_code, is_the_users, module_name
from weftgrad.transforms.jit.stand_ins import StandIn

_TAKE_A_NAME = {id(function) for function in (getattr, hasattr, setattr, delattr)}
_READ_EVERY_ATTRIBUTE = "__reduce__", "__reduce_ex__", "__getstate__"
_ADD_TO_A_CONTAINER = "append", "appendleft", "extend", "insert", "setdefault", "update", "add"
# They call libraries, and no user's code.
_SELF_CONTAINED = "weftgrad.backends.", "weftgrad.frontends.onnx.", "weftgrad.runtime.compiling"
_UNKNOWN = object()


class Watch:
    """A `with` block whose profile hook fills `activity`. It restores any earlier profiler."""

    before_waiting: Callable[[], None]  # For another thread or process. Set it before each use.

    def __init__(self) -> None:
        self.activity = Activity()
        self._frames: set[int] = set()  # Ids of the running frames that are watched.
        self._muted: int | None = None  # Nothing counts until the frame with this id returns.
        self._unwatched: set[str] = set()  # Modules, so that most events cost one look-up.

    def __enter__(self) -> None:
        self._previous: Any = sys.getprofile()
        sys.setprofile(self._on_event)

    def __exit__(self, *_: object) -> None:
        del self.before_waiting  # Its owner holds this too, and a cycle would keep old tensors.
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
        if module.startswith(_SELF_CONTAINED) or _is_no_part_of_the_call(frame):
            self._muted = id(frame)
            return
        if is_tensor_code(module) and code is not getenv.__code__:
            if module != getenv.__module__:
                self._unwatched.add(module)
            return
        is_helper = is_standard(code) or module.partition(".")[0] == "numpy"
        is_helper &= not module.startswith("pathlib")  # `Tensor(path)` reads a file.
        if is_helper and id(frame.f_back) not in self._frames:
            return
        self._frames.add(id(frame))
        self.activity.code[id(code), id(frame.f_globals)] = code, frame.f_globals
        variables = frame.f_locals
        for path in names_in(code).paths:
            owner = (frame.f_globals if path.is_global else variables).get(path.variable, _UNKNOWN)
            for name in path.attributes[:-1]:
                self._note(owner, name)
                owner = _plain_attribute(owner, name)
            self._note(owner, path.attributes[-1])
        if code.co_name in ATTRIBUTE_HOOKS:
            self.activity.loose.update(x for x in variables.values() if type(x) is str)

        caller = frame.f_back if code is importlib.import_module.__code__ else None
        if caller and is_the_users(caller.f_code, caller.f_globals):
            self._stop("imports a module by name", caller)
        elif is_helper and _may_wait(module, code.co_name):
            self._wait(frame)

    def _note(self, owner: Any, name: str) -> None:
        name = EVERY if name == "__dict__" else name
        if owner is _UNKNOWN or type(owner) is MethodType:  # That passes look-ups to its function.
            self.activity.loose.add(name)
            return
        attributes, cls = self.activity.attributes, type(owner)
        attributes[id(owner)].add(name)
        for holder in (*mro_of(cls), *(mro_of(owner) if issubclass(cls, type) else ())):
            attributes[id(holder)].add(name)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        if id(function) in _TAKE_A_NAME or function is vars:
            owner, name, *_ = *_arguments_of_call(frame), _UNKNOWN, _UNKNOWN
            self._note(owner, name := name if type(name) is str else EVERY)
            if function is setattr:
                self.activity.computed.add(name)
        elif function.__name__ in _READ_EVERY_ATTRIBUTE:
            self._note(function.__self__, EVERY)
        elif function.__name__ in _ADD_TO_A_CONTAINER and natives.is_pure_call(function):
            self.activity.grown.add(id(function.__self__))
        elif function is get_ident:
            self.activity.asks_for_its_thread = True
        elif function is id and is_the_users(frame.f_code, frame.f_globals):
            for thing in _arguments_of_call(frame):
                if issubclass(type(thing), Tensor) and type(thing._cell) is StandIn:
                    self._stop("takes an argument's id", frame)
        elif natives.full_name(type(function.__self__)) == "_queue.SimpleQueue":
            self._wait(frame)
        elif self.activity.obstacle is None and not natives.is_pure_call(function):
            self._stop(natives.describe_call(function), frame)

    def _wait(self, frame: FrameType) -> None:
        self._stop("works with another thread or process", frame)
        self.before_waiting()

    def _stop(self, action: str, frame: FrameType) -> None:
        self.activity.obstacle = self.activity.obstacle or Obstacle(action, _users_line(frame))


def _is_no_part_of_the_call(frame: FrameType) -> bool:
    """Imports happen once, libraries' finalizers at any time, and printing may be skipped."""
    code = frame.f_code
    if code.co_name in ("write", "flush") and code.co_argcount:
        stream = frame.f_locals.get(code.co_varnames[0])
        return stream is sys.stdout or stream is sys.stderr
    if code.co_name == "__del__":
        return not is_the_users(code, frame.f_globals)
    return code.co_filename.startswith("<frozen importlib")


def _may_wait(module: str, function: str) -> bool:
    if module == "threading":
        return function in ("wait", "join", "acquire")
    return module in ("queue", "concurrent.futures._base", "multiprocessing.queues")


def _arguments_of_call(frame: FrameType) -> list[Any]:
    """The event does not tell them, but they are usually plain variables."""

    def evaluate(expression: Constant | Path | None) -> Any:
        if not isinstance(expression, Path):
            return _UNKNOWN if expression is None else expression.value
        variables = frame.f_globals if expression.is_global else frame.f_locals
        value = variables.get(expression.variable, _UNKNOWN)
        for name in expression.attributes:
            value = _plain_attribute(value, name)
        return value

    return list(map(evaluate, arguments_at(frame.f_code, frame.f_lasti)))


def _plain_attribute(owner: Any, name: str) -> Any:
    """Its value, if that can be had without running any code."""
    if owner is _UNKNOWN or type(_special(owner, "__getattribute__")) is not WrapperDescriptorType:
        return _UNKNOWN
    value = inspect.getattr_static(owner, name, _UNKNOWN)
    if type(value) is MemberDescriptorType and not issubclass(type(owner), type):
        try:
            return value.__get__(owner)
        except AttributeError:
            return _UNKNOWN
    return value if _special(value, "__get__") is None else _UNKNOWN


def _special(thing: Any, name: str) -> Any:
    for cls in mro_of(type(thing)):
        if name in (namespace := namespace_of(cls)):
            return namespace[name]
    return None


def _users_line(innermost: FrameType) -> Line:
    frame: FrameType | None = innermost
    while frame is not None and not is_the_users(frame.f_code, frame.f_globals):
        frame = None if frame.f_globals.get("__package__") == __package__ else frame.f_back
    frame = frame or innermost
    return frame.f_code.co_filename, frame.f_lineno
