"""Finds the Python state that a call may have read, given the code that it ran.

From the function and the globals of that code, it follows the items of containers, the closures of
functions that ran, and the attributes that the code may have looked up. Other functions are not
entered, so the result does not grow with the libraries in reach. Objects are read through the slots
of their native base classes, so no property, `__getattr__` or `__iter__` of theirs runs.
"""

from __future__ import annotations

import decimal
import enum
import gc
import inspect
import operator
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from threading import get_ident
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from weftgrad.support.settings import Setting, getenv
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit import natives
from weftgrad.transforms.jit.activity import EVERY, Activity
from weftgrad.transforms.jit.bytecode import names_in
from weftgrad.transforms.jit.natives import full_name, module_of, mro_of, name_of, namespace_of
from weftgrad.transforms.jit.origins import (
    is_library,
    is_own,
    is_standard,
    is_tensor_code,
    is_the_users,
    module_name,
)

# Checking more than this on every call would take longer than running the Python.
MOST_READINGS = 5_000
MORE_FOR_EACH_TENSOR = 30  # That the call makes, since a long trace is worth a long guard.
ITEMS_PER_READING = 20
MOST_BYTES = 16 << 20

_CALL_FROM_C = "map", "starmap", "filter", "iter"  # Python does not report what these call.

ABSENT = object()
PLAIN_TYPES = {id(kind) for kind in (bool, int, float, complex, str, bytes, type(None))}
_contents = operator.attrgetter("cell_contents")
_FUNCTION_PARTS = [operator.attrgetter(x) for x in ("__code__", "__defaults__", "__kwdefaults__")]
_TENSOR_PARTS = [operator.attrgetter(x) for x in ("_cell", "_cell.requires_grad")]
_setting_value = operator.attrgetter("value")


class Kind(enum.Enum):
    """How a reading is compared with its earlier value."""

    OBJECT = enum.auto()  # It must stay the same object, or an equal number or string.
    ITEMS = enum.auto()  # An iterable of those.
    EQUAL = enum.auto()  # Made anew by each reading, and compared with ==.
    RANDOM = enum.auto()  # A generator's state. Only the call itself must leave it alone.


class Reading(NamedTuple):
    """`read(argument)` gave `value`."""

    label: str  # The way to it, as in "self.layers[0].scale".
    kind: Kind
    read: Callable[[Any], Any]
    argument: Any
    value: Any


def _or_absent(read: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return read(argument)
    except (AttributeError, LookupError, ValueError):  # An empty slot, variable or cell.
        return ABSENT


def _base_array(array: Any) -> np.ndarray[Any, Any]:
    return np.ndarray.view(array, np.ndarray)


def _array_contents(array: Any) -> tuple[Any, ...]:
    array = _base_array(array)
    return array.shape, array.dtype, array.tobytes()


def _buffer_contents(memory: Any) -> bytes:
    with memoryview(memory) as view:
        return view.tobytes()


def _cached_objects(cache: Any) -> list[Any]:
    held = gc.get_referents(cache)
    return [x for part in held for x in (part.values() if type(part) is dict else [part])]


def _still_has(held: list[Any], cache: Any) -> bool:
    return {*map(id, held)} <= {*map(id, _cached_objects(cache))}


def _rounding() -> tuple[int, str]:
    context = decimal.getcontext()
    return context.prec, context.rounding


def _length(namespace: dict[str, Any]) -> Callable[[Any], int]:
    return len if type(namespace) is dict else dict.__len__


def _is_special(name: Any) -> bool:
    return type(name) is str and name[:2] == name[-2:] == "__"


class Walk:
    """One breadth-first search of the reachable state. `readings` is what a guard must check."""

    def __init__(
        self, roots: Iterable[tuple[str, Any]], activity: Activity, tensors_made: int
    ) -> None:
        self.readings: dict[tuple[int, Any], Reading] = {}  # By the owner's id, and the part of it.
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.opaque: tuple[str, str] | None = None  # A label, and why that cannot be guarded.
        self.is_cut_short = False
        self.visited: dict[int, Any] = {}  # It holds them, so that no id is used again.

        self._activity, self._bytes_left = activity, MOST_BYTES
        self._readings_left = float(MOST_READINGS + MORE_FOR_EACH_TENSOR * tensors_made)
        self._ran = {id(code) for code, _ in activity.code.values()}
        self._names = activity.names_for_any_object()
        if activity.asks_for_its_thread:
            self._note("the thread", (0, get_ident), Kind.EQUAL, operator.call, get_ident)
        self._bases: dict[int, type] = {}
        self._queue = deque(roots)
        self._drain()  # First, so that objects are named as the function itself knows them.
        for code, namespace in activity.code.values():
            self._visit_code(code, namespace)
            self._drain()
        self._visit_patches()
        self._drain()
        self._visit_stray_closures()
        self._drain()

    def _drain(self) -> None:
        while self._queue and not self.is_cut_short:
            label, thing = self._queue.popleft()
            if id(thing) not in self.visited:
                self.visited[id(thing)] = thing
                self._visit(label, thing)

    def _follow(self, label: str, thing: Any) -> None:
        if id(type(thing)) not in PLAIN_TYPES and thing is not ABSENT:
            self._queue.append((label, thing))

    def _note(self, label: str, key: tuple[int, Any], kind: Kind, read: Any, argument: Any) -> Any:
        try:
            value = read(argument)
        except (AttributeError, LookupError, ValueError):
            read, value = partial(_or_absent, read), ABSENT
        value = list(value) if kind is Kind.ITEMS else value
        self.readings[key] = Reading(label, kind, read, argument, value)
        self._spend(label, 1)
        return value

    def _note_object(self, label: str, owner: Any, part: Any, read: Any, argument: Any) -> None:
        self._follow(label, self._note(label, (id(owner), part), Kind.OBJECT, read, argument))

    def _spend(self, label: str, readings: float, nbytes: int = 0) -> bool:
        self._readings_left -= readings
        self._bytes_left -= nbytes
        if not self.is_cut_short and min(self._readings_left, self._bytes_left) < 0:
            self.is_cut_short, self.opaque = True, (label, "is too large to check on every call")
        return not self.is_cut_short

    def _mentions(self, *names: str) -> bool:
        ran = [code for code, where in self._activity.code.values() if is_the_users(code, where)]
        return any(name in (*code.co_names, *code.co_consts) for code in ran for name in names)

    def _refuse(self, label: str, why: str) -> None:
        self.opaque = self.opaque or (label, why)

    # ---- Code ----

    def _visit_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if is_own(module_name(namespace)) and code is not getenv.__code__:
            return
        names, get = names_in(code), partial(dict.get, namespace)
        get = namespace.get if type(namespace) is dict else get  # type: ignore[assignment]
        for name in names.globals:
            self._note_object(name, namespace, name, get, name)
        package = str(get("__package__") or "").split(".")
        for name in names.imports:
            # The statement's level is not known here, so all that it may mean are followed.
            relative = (".".join([*package[:i], name]).rstrip(".") for i in range(len(package) + 1))
            for meaning in (name.partition(".")[0], *relative):
                if meaning in sys.modules:
                    self._note_object(meaning, sys.modules, meaning, sys.modules.get, meaning)

    def _visit_patches(self) -> None:
        """Programs monkey-patch Tensor's methods. An operator's name is in no code."""
        namespace, self.visited[id(Tensor)] = namespace_of(Tensor), Tensor
        self._note("the methods of Tensor", (id(Tensor), len), Kind.EQUAL, len, namespace)
        wanted = self._wanted(Tensor, namespace)
        for name, value in namespace.items():
            has_run = type(value) is FunctionType and id(value.__code__) in self._ran
            if has_run or name in wanted:
                self._note_object(f"Tensor.{name}", Tensor, name, namespace.get, name)

    def _visit_stray_closures(self) -> None:
        """Closures that ran and that only weftgrad holds, such as an older custom gradient."""
        ran = self._activity.code.values()
        known = {id(x.__code__) for x in self.visited.values() if type(x) is FunctionType}
        known |= {id(inner) for code, _ in ran for inner in code.co_consts}  # Made by the call.
        strays = [
            code
            for code, namespace in ran
            if id(code) not in known and {*code.co_freevars} - {"__class__"}
            if is_the_users(code, namespace)
        ]
        for holder in gc.get_referrers(*strays) if strays else ():
            if type(holder) is FunctionType:
                self._follow(holder.__name__, holder)

    def _visit_function(self, label: str, function: FunctionType) -> None:
        code, is_ours = function.__code__, is_own(module_name(function.__globals__))
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        if id(code) in self._ran and not is_ours:
            for read in (read for read in _FUNCTION_PARTS if read(function)):
                label = f"the definition of {code.co_name}"
                self._note_object(label, function, read, read, function)
            for name, cell in cells:
                self._note_object(name, cell, _contents, _contents, cell)
        elif is_ours or is_standard(code):  # A decorator's closure leads to the user's function.
            for _, cell in cells:
                if callable(value := _or_absent(_contents, cell)):
                    self._follow(label, value)
        if not is_ours and (id(function) in self._activity.attributes or function.__dict__):
            self._visit_dict(code.co_name, function, function.__dict__)

    # ---- Objects ----

    def _visit(self, label: str, thing: Any) -> None:
        cls = type(thing)
        if cls is decimal.Decimal or thing is decimal.Decimal:  # Its operators read that in C.
            self._note("the decimal context", (0, _rounding), Kind.EQUAL, operator.call, _rounding)
        if cls is FunctionType:
            self._visit_function(label, thing)
        elif issubclass(cls, type):
            self._visit_class(thing)
        elif issubclass(cls, Setting):
            self._note(label, (id(thing), "value"), Kind.OBJECT, _setting_value, thing)
        elif issubclass(cls, Tensor):
            self.tensors[id(thing)] = label, thing
            for read in _TENSOR_PARTS:
                self._note(label, (id(thing), read), Kind.OBJECT, read, thing)
            self._visit_dict(label, thing, thing.__dict__)
            self._follow(name_of(cls), cls)
        elif is_tensor_code(module_of(cls)):
            for name in ("__wrapped__", "_options"):  # What a transform was given.
                self._follow(label, getattr(thing, "__dict__", {}).get(name))
        elif thing is sys.modules:  # Libraries only ask it which others are there.
            ran = self._activity.code.values()
            if any("modules" in code.co_names for code, where in ran if is_the_users(code, where)):
                self._refuse(label, "leads to every module")
        else:
            if (base := self._bases.get(id(cls))) is None:
                base = self._bases[id(cls)] = natives.native_base(cls)
            if natives.is_inert(thing, base):
                self._follow(label, natives.generator_behind(thing))
                if cls is base or thing is sys.stdout or thing is sys.stderr:
                    return
            else:
                self._visit_native_part(label, thing, base)
            self._visit_attributes(label, thing)

    def _visit_class(self, cls: type) -> None:
        module, label = module_of(cls), name_of(cls)
        if cls is np.datetime64 and self._mentions("now", "today"):  # Its call is not reported.
            self._refuse(label, "may read the clock")
        if is_tensor_code(module) or (natives.is_pure_package(module) and natives.is_native(cls)):
            return
        namespace = namespace_of(cls)
        # Operators call special methods without naming them.
        special = [x for x in namespace if _is_special(x) and self._may_have_run(namespace[x])]
        self._visit_namespace(label, cls, namespace, special)
        for other in (*mro_of(cls)[1:], type(cls)):
            self._follow(label, other)

    def _may_have_run(self, method: Any) -> bool:
        if type(method) is not FunctionType:
            return callable(method)
        return id(method.__code__) in self._ran or method.__closure__ is not None

    def _visit_attributes(self, label: str, thing: Any) -> None:
        cls = type(thing)
        if not natives.is_native(cls):
            self._note_object(f"the class of {label}", thing, type, type, thing)
        for base in mro_of(cls)[:-1]:
            namespace = namespace_of(base)
            if "__slots__" in namespace:
                for name in self._wanted(thing, namespace):
                    if type(slot := namespace[name]) is MemberDescriptorType:
                        self._note_object(f"{label}.{name}", thing, slot, slot.__get__, thing)
        if issubclass(cls, ModuleType):
            namespace = _namespace_of_module(thing)
            if not is_tensor_code(name := module_name(namespace)):
                self._visit_namespace(name or label, thing, namespace, ["__getattr__"])
        elif read := _dict_reader(cls):
            key = id(thing), "__dict__"
            namespace = self._note(f"the attributes of {label}", key, Kind.OBJECT, read, thing)
            if namespace is thing:  # As after `self.__dict__ = self`. Its items are noted already.
                return
            self._visit_dict(label, thing, namespace)

    def _visit_dict(self, label: str, owner: Any, namespace: dict[str, Any]) -> None:
        """Code may ask for an attribute that is not there yet, or that only the class has."""
        asked, what = self._activity.attributes.get(id(owner), set()), f"the attributes of {label}"
        self._note(what, (id(owner), len), Kind.EQUAL, _length(namespace), namespace)
        if EVERY in asked or EVERY in self._names:
            self._note(what, (id(owner), "keys"), Kind.ITEMS, dict.keys, namespace)
        get = namespace.get if type(namespace) is dict else partial(dict.get, namespace)
        for name in self._wanted(owner, dict.keys(namespace)):
            if name != "_cell" or not issubclass(type(owner), Tensor):
                self._note_object(f"{label}.{name}", owner, name, get, name)

    def _visit_namespace(self, label: str, owner: Any, namespace: Any, also: list[str]) -> None:
        """Of a class or module. It may be large, so new names are noticed only by its length."""
        self._note(f"the attributes of {label}", (id(owner), len), Kind.EQUAL, len, namespace)
        for name in dict.fromkeys([*self._wanted(owner, namespace), *also]):
            if name in namespace:
                self._note_object(f"{label}.{name}", owner, name, namespace.get, name)

    def _wanted(self, owner: Any, names: Iterable[Any]) -> list[str]:
        own = set(self._activity.attributes.get(id(owner), ()))
        if "__match_args__" in self._names:
            own.update(inspect.getattr_static(type(owner), "__match_args__", ()))
        names = [name for name in list(names) if type(name) is str]
        takes_all = EVERY in own or (EVERY in self._names and not _is_a_librarys(owner))
        wanted = [
            name
            for name in names
            if name in own or name in self._names or (takes_all and not _is_special(name))
        ]
        # If no code names a part of it, it is there to be compared or printed, which C does.
        return names if not wanted and type(owner) is SimpleNamespace else wanted

    def _visit_native_part(self, label: str, thing: Any, base: Any) -> None:
        name, number = full_name(base), id(thing)
        if natives.is_transparent(base):
            self._visit_referents(label, thing, base)
        elif name in natives.RANDOM_GENERATORS:
            if hasattr(base, "set_state") and self._mentions("seed", "set_state"):
                self._refuse(label, "it may seed")  # Twice in a row, that leaves the same state.
            state = base.getstate if name == "_random.Random" else base.__reduce__
            self._note(label, (number, name), Kind.RANDOM, lambda x: pickle.dumps(state(x)), thing)
        elif not natives.is_readable(base):
            self._refuse(label, f"is a {full_name(type(thing))}, whose state the JIT cannot see")
        elif base in (list, set, deque, dict, defaultdict, OrderedDict):
            self._visit_container(label, thing, base)
        elif base is np.ndarray:
            if (array := _base_array(thing)).dtype.hasobject:
                self._refuse(label, "is an array of objects")
            elif self._spend(label, 0, array.nbytes):
                self._note(label, (number, name), Kind.EQUAL, _array_contents, thing)
        elif name in ("bytearray", "memoryview", "array.array"):
            if self._spend(label, 0, memoryview(thing).nbytes):
                self._note(label, (number, name), Kind.EQUAL, _buffer_contents, thing)
        elif name == "functools._lru_cache_wrapper":
            self._visit_cache(label, thing)
        elif name == "weakref.ReferenceType":
            self._note_object(label, thing, name, base.__call__, thing)
        elif name == "_contextvars.ContextVar":
            self._note_object(label, thing, name, base.get, thing)

    def _visit_cache(self, label: str, cache: Any) -> None:
        """An `lru_cache` may grow but lose nothing. The standard library's hold only constants."""
        function = vars(cache).get("__wrapped__")
        if type(function) is not FunctionType or not is_standard(function.__code__):
            held = _cached_objects(cache)
            if self._spend(label, len(held) / ITEMS_PER_READING):
                self._note(
                    label, (id(cache), "cache"), Kind.EQUAL, partial(_still_has, held), cache
                )
                for thing in held:
                    self._follow(f"the cache of {label}", thing)

    def _visit_referents(self, label: str, thing: Any, base: Any) -> None:
        if base is BuiltinFunctionType:  # A call of it is seen, so its module does not matter.
            if not issubclass(type(thing.__self__), ModuleType):
                self._follow(label, thing.__self__)
            is_impure = not natives.is_pure_call(thing)
            if is_impure and self._mentions(*_CALL_FROM_C) and self._mentions(thing.__name__):
                self._refuse(label, "`map` or the like may call where the JIT cannot see it")
            return
        if base in (operator.attrgetter, operator.methodcaller):
            self._refuse(label, "looks up attributes where the JIT cannot see it")
        is_collection = base in (tuple, frozenset)
        held = list(base.__iter__(thing)) if is_collection else gc.get_referents(thing)
        for x in held:
            is_native = base is partial and type(x) is BuiltinFunctionType
            if is_native and (x in (getattr, hasattr, vars) or not natives.is_pure_call(x)):
                self._refuse(label, natives.describe_call(x))  # Calls from C are not reported.
            self._follow(label, x)

    def _visit_container(self, label: str, container: Any, base: Any) -> None:
        if not self._spend(label, base.__len__(container) / ITEMS_PER_READING):
            return
        keys = self._note(label, (id(container), "items"), Kind.ITEMS, base.__iter__, container)
        if issubclass(base, dict):
            values = self._note(
                label, (id(container), "values"), Kind.ITEMS, base.values, container
            )
            for key in keys:
                self._follow(f"a key of {label}", key)
        else:
            keys, values = range(len(keys)), keys
        for key, value in zip(keys, values, strict=False):
            if id(type(value)) not in PLAIN_TYPES:
                shown = repr(key) if id(type(key)) in PLAIN_TYPES else "..."
                self._follow(f"{label}[{shown}]", value)
        if base is defaultdict:
            self._follow(label, vars(defaultdict)["default_factory"].__get__(container))


def _dict_reader(cls: type) -> Callable[[Any], Any] | None:
    for base in mro_of(cls):
        if full_name(base) == "_thread._local":  # It has a dict for each thread.
            return lambda x: base.__getattribute__(x, "__dict__")
    for base in mro_of(cls):
        descriptor = namespace_of(base).get("__dict__")
        if type(descriptor) in (GetSetDescriptorType, MemberDescriptorType):
            return descriptor.__get__  # type: ignore[no-any-return]
    return None


def _namespace_of_module(module: Any) -> dict[str, Any]:
    return vars(ModuleType)["__dict__"].__get__(module)  # type: ignore[no-any-return]


def _is_a_librarys(owner: Any) -> bool:
    """Whether it is an installed module or class, whose every attribute would lead far away."""
    if issubclass(type(owner), type):
        owner = sys.modules.get(module_of(owner))
    return issubclass(type(owner), ModuleType) and is_library(_namespace_of_module(owner))
