"""Settings and small tools, under the module path that tinygrad programs import."""

import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

from tqdm import tqdm, trange

from weftgrad.ir.index import prod
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.profile import ProfileEvent, profile_events
from weftgrad.support.download import DownloadError, fetch
from weftgrad.support.settings import (
    ALLOW_TF32,
    BEAM,
    CACHELEVEL,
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
    TRAINING,
    VIZ,
    WINO,
    Context,
    getenv,
)
from weftgrad.support.timing import Profiling, Timing, profile_marker

__all__ = [
    "ALLOW_TF32", "BEAM", "CACHELEVEL", "DEBUG", "DEFAULT_FLOAT", "DEFAULT_INT", "DEV", "FLOAT16",
    "FUSE_OPTIM", "IGNORE_BEAM_CACHE", "IMAGE", "JIT", "NOOPT", "NO_COLOR", "NUM_CPU_THREADS",
    "OSX", "PARALLEL", "PROFILE", "TC", "TRAINING", "VIZ", "WINO", "Context", "DownloadError",
    "GlobalCounters", "ProfileEvent", "Profiling", "Timing", "colored", "fetch", "flatten",
    "getenv", "partition", "prod", "profile_events", "profile_marker", "round_up", "tqdm", "trange",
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
