"""Every setting, and the only place where the environment is read.

A setting starts from the environment variable of its name. `Context` overrides it for one thread.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection
from contextlib import ContextDecorator
from pathlib import Path
from typing import Any, Generic, TypeVar

from weftgrad.errors import SettingError

T = TypeVar("T", int, float, str)


class _Overrides(threading.local):
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.outer: list[dict[str, Any]] = []


_overrides = _Overrides()
SETTINGS: dict[str, Setting[Any]] = {}


class Setting(Generic[T]):
    """A named value that can be tested and compared directly: `if DEBUG >= 2`."""

    def __init__(self, name: str, default: T, allowed: Collection[T] | None = None) -> None:
        self.name = name
        self.allowed: Collection[T] | None = allowed
        self.convert: Callable[[Any], T] = type(default)
        self.default: T = self.parse(os.environ.get(name) or default)
        SETTINGS[name] = self

    def parse(self, given: Any) -> T:
        try:
            value = self.convert(getattr(given, "name", given))  # A dtype is given by its name.
        except (TypeError, ValueError):
            pass
        else:
            if self.allowed is None or value in self.allowed:
                return value
        if isinstance(self.allowed, range):
            expected = f"a whole number from {self.allowed[0]} to {self.allowed[-1]}"
        else:
            expected = "one of " + ", ".join(map(str, self.allowed or ()))
        raise SettingError(f"{self.name}={given!r} is not valid: expected {expected}")

    @property
    def value(self) -> T:
        value: T = _overrides.values.get(self.name, self.default)
        return value

    @value.setter
    def value(self, value: T) -> None:
        """Holds for this thread, until the enclosing Context, if any, ends."""
        _overrides.values = _overrides.values | {self.name: self.parse(value)}

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return self.value == other

    def __hash__(self) -> int:
        return hash(self.name)

    def __ge__(self, other: T) -> bool:
        return self.value >= other

    def __gt__(self, other: T) -> bool:
        return self.value > other

    def __le__(self, other: T) -> bool:
        return self.value <= other

    def __lt__(self, other: T) -> bool:
        return self.value < other

    def __repr__(self) -> str:
        return f"{self.name}={self.value!r}"


class Context(ContextDecorator):
    """Overrides settings for this thread, as a `with` block or a decorator."""

    def __init__(self, **values: Any) -> None:
        for name in values.keys() - SETTINGS.keys():
            raise SettingError(f"unknown setting {name}: the settings are {', '.join(SETTINGS)}")
        self._values = {name: SETTINGS[name].parse(value) for name, value in values.items()}

    def __enter__(self) -> None:
        _overrides.outer.append(_overrides.values)
        _overrides.values = _overrides.values | self._values

    def __exit__(self, *_: object) -> None:
        _overrides.values = _overrides.outer.pop()


class Snapshot:
    """Gives the current values of several settings, quickly enough for every call of a plan."""

    def __init__(self, *settings: Setting[Any]) -> None:
        self._settings = settings
        self._last: tuple[Any, Any, tuple[Any, ...]] = None, None, ()

    def __call__(self) -> tuple[Any, ...]:
        # Overrides are replaced, never changed, and DEV has the only default that can be set.
        overrides, device, values = self._last
        if overrides is not _overrides.values or device is not DEV.default:
            values = tuple([setting.value for setting in self._settings])
            self._last = _overrides.values, DEV.default, values
        return values


def getenv(key: str, default: Any = 0) -> Any:
    """An environment variable of the user's own, converted to the type of `default`."""
    given = os.environ.get(key)
    return default if given is None else type(default)(given)


def cache_folder() -> Path:
    # The XDG specification says to ignore a relative path.
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "weftgrad")


_FLOATS = ("float16", "bfloat16", "float32", "float64", "half", "float", "double")

DEV = Setting("DEV", "")
TRAINING = Setting("TRAINING", 0, range(2))
DEBUG = Setting("DEBUG", 0, range(8))
JIT = Setting("JIT", 1, range(3))
JIT_CHECK = Setting("JIT_CHECK", 0, range(2))
CHECK = Setting("CHECK", 0, range(2))
NOOPT = Setting("NOOPT", 0, range(2))
VERIFY = Setting("VERIFY", 0, range(2))
CACHELEVEL = Setting("CACHELEVEL", 2, range(3))
DEFAULT_FLOAT = Setting("DEFAULT_FLOAT", "float32", _FLOATS)
DEFAULT_INT = Setting("DEFAULT_INT", "int32", ("int8", "int16", "int32", "int64", "int", "long"))
NUM_CPU_THREADS = Setting("NUM_CPU_THREADS", 0, range(1025))
CPU_ISA = Setting("CPU_ISA", "native", ("native", "avx512", "avx2", "sse2", "neon"))
