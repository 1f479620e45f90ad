"""Settings and small tools, under the module path that tinygrad programs import."""

import ctypes
import getpass
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from tqdm import tqdm, trange

from weftgrad.ir.index import prod
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.profile import ProfileEvent, profile_events
from weftgrad.support.diskcache import diskcache, diskcache_clear
from weftgrad.support.download import DownloadError, fetch
from weftgrad.support.settings import (
    ALLOW_TF32,
    BEAM,
    CACHELEVEL,
    CHECK_OOB,
    DEBUG,
    DEFAULT_FLOAT,
    DEFAULT_INT,
    DEV,
    FLOAT16,
    FUSE_OPTIM,
    IGNORE_BEAM_CACHE,
    IMAGE,
    JIT,
    NO_COLOR,
    NOOPT,
    NUM_CPU_THREADS,
    PARALLEL,
    PROFILE,
    TC,
    TRACK_MATCH_STATS,
    TRAINING,
    VIZ,
    WINO,
    Context,
    ContextVar,
    getenv,
)
from weftgrad.support.timing import Profiling, Timing, profile_marker
from weftgrad.tensor.arguments import unpacked

__all__ = [
    "ALLOW_TF32", "BEAM", "CACHELEVEL", "CHECK_OOB", "DEBUG", "DEFAULT_FLOAT", "DEFAULT_INT", "DEV",
    "FLOAT16", "FUSE_OPTIM", "IGNORE_BEAM_CACHE", "IMAGE", "JIT", "NOOPT", "NO_COLOR",
    "NUM_CPU_THREADS", "OSX", "PARALLEL", "PROFILE", "TC", "TRACK_MATCH_STATS", "TRAINING", "VIZ",
    "WINO", "Context", "ContextVar", "DownloadError", "GlobalCounters", "ProfileEvent", "Profiling",
    "Timing", "argfix", "colored", "dedup", "diskcache", "diskcache_clear", "fetch", "flatten",
    "get_child", "getenv", "partition", "prod", "profile_events", "profile_marker", "round_up",
    "temp", "to_mv", "tqdm", "trange",
]  # fmt: skip

T = TypeVar("T")
OSX = sys.platform == "darwin"
_COLORS = ("black", "red", "green", "yellow", "blue", "magenta", "cyan", "white")


def colored(text: object, color: str | None, background: bool = False) -> str:
    """Text in a terminal's colour, which is bright if its name is in capitals."""
    if color is not None and color.lower() not in _COLORS:
        raise ValueError(f"{color!r} is not a colour. They are: {', '.join(_COLORS)}")
    if color is None or NO_COLOR:
        return str(text)
    code = (90 if color.isupper() else 30) + 10 * background + _COLORS.index(color.lower())
    return f"\x1b[{code}m{text}\x1b[0m"


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def partition(items: Iterable[T], test: Callable[[T], object]) -> tuple[list[T], list[T]]:
    """The items that pass the test, and those that do not."""
    passed: list[T] = []
    failed: list[T] = []
    for item in items:
        (passed if test(item) else failed).append(item)
    return passed, failed


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    """Removes one level of nesting."""
    return [item for group in groups for item in group]


def dedup(items: Iterable[T]) -> list[T]:
    """The first of each that are equal, in order."""
    return list(dict.fromkeys(items))


def argfix(*given: Any) -> tuple[Any, ...]:
    """The same tuple for `f(2, 3)` and `f((2, 3))`."""
    if len(given) > 1 and isinstance(given[0], list | tuple):
        raise ValueError(f"expected one sequence, or several values, not {given!r:.80}")
    return unpacked(given)


def get_child(thing: Any, key: str) -> Any:
    """What a dotted name such as "layers.0.weight" leads to, through attributes and containers."""
    for part in key.split("."):
        if isinstance(thing, Mapping):
            thing = thing[int(part) if part not in thing and part.isdecimal() else part]
        else:
            thing = thing[int(part)] if part.isdecimal() else getattr(thing, part)
    return thing


def to_mv(ptr: int, sz: int) -> memoryview:
    """The `sz` bytes at an address, which must stay valid while they are used."""
    if ptr <= 0 or sz < 0:
        raise ValueError(f"{sz} bytes at {ptr:#x} are not memory")
    return memoryview((ctypes.c_uint8 * sz).from_address(ptr)).cast("B")


def temp(name: str, append_user: bool = False) -> str:
    """A path in the system's folder for temporary files."""
    return os.path.join(
        tempfile.gettempdir(), f"{name}.{getpass.getuser()}" if append_user else name
    )
