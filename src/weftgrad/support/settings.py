"""Every setting, and the only place where the environment is read.

A setting starts from the environment variable of its name. `Context` overrides it for a while.
A value that a setting does not take raises, unless it was plainly meant for another program.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from weftgrad.errors import SettingError
from weftgrad.support.overrides import OverrideBlock, assign, assigned, innermost
from weftgrad.support.system import CACHE_VARIABLES

T = TypeVar("T", int, float, str)

# How other tools use DEBUG and DEV: as a switch, as a build type, or with patterns of modules.
_FOR_OTHER_TOOLS = re.compile(r"true|false|yes|no|on|off|debug|release|.*[*,].*", re.IGNORECASE)
_SWITCH = {"1": True, "true": True, "0": False, "false": False}
SETTINGS: dict[str, Setting[Any]] = {}


class Setting(Generic[T]):
    """A named value that can be tested and compared directly: `if DEBUG >= 2`.

    Its value is part of the plan cache's key, unless `affects_code` is False. So forgetting that
    flag can cost a compile, but can never reuse stale machine code.
    """

    def __init__(
        self, name: str, default: T, allowed: Collection[T] | None = None, affects_code: bool = True
    ) -> None:
        self.name, self.affects_code = name, affects_code
        self.allowed: Collection[T] | None = allowed
        self.convert: Callable[[Any], T] = type(default)
        self.default: T = default
        if (text := os.environ.get(name)) and not self.ignores(text):
            self.default = self.parse(text, "weftgrad reads the environment variable ")
        SETTINGS[name] = self

    def ignores(self, text: str) -> bool:
        """Whether this value of the environment variable is meant for another program."""
        return False

    def parse(self, given: Any, origin: str = "") -> T:
        plain = given.value if isinstance(given, Setting) else given
        plain = getattr(plain, "name", plain)  # A dtype is given by its name.
        with suppress(TypeError, ValueError, OverflowError):
            value = self.convert(plain)
            is_exact = isinstance(plain, str) or value == plain
            if is_exact and (self.allowed is None or value in self.allowed):
                return value
        if isinstance(self.allowed, range):
            expected = f"a whole number from {self.allowed[0]} to {self.allowed[-1]}"
        elif self.allowed is None:
            expected = f"a value of type {type(self.default).__name__}"
        else:
            expected = "one of " + ", ".join(map(str, self.allowed))
        raise SettingError(f"{origin}{self.name}={given!r}, but it must be {expected}")

    @property
    def value(self) -> T:
        value: T = (innermost.get() or assigned).values.get(self.name, self.default)
        return value

    @value.setter
    def value(self, value: T) -> None:
        """Holds for this thread, until the enclosing Context, if any, ends."""
        assign(self.name, self.parse(value))

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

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


class Contested(Setting[T]):
    """A setting whose name is so common that a shell may well have it set for something else."""

    def ignores(self, text: str) -> bool:
        is_namespace = self.convert is int and ":" in text  # DEBUG=app:server, but not DEV=CPU:1.
        return is_namespace or _FOR_OTHER_TOOLS.fullmatch(text) is not None


class Numeric(Setting[int]):
    """A setting that ignores an environment variable that is not an integer."""

    def ignores(self, text: str) -> bool:
        return re.fullmatch(r"-?[0-9]{1,9}", text) is None  # IMAGE=ubuntu, PARALLEL=-j4


class Hint(Numeric):
    """One of tinygrad's tuning switches. Programs may set and read it, and it has no effect."""

    def __init__(self, name: str, default: int = 0) -> None:
        super().__init__(name, default, affects_code=False)


class Profile(Setting[int]):
    def ignores(self, text: str) -> bool:
        return not text.isdigit()  # Shells and build tools name a file or a build type with it.


class ContextVar(Setting[Any]):
    """A setting of the program's own, from the environment, which `Context` can then override."""

    def __init__(self, key: str, default_value: Any) -> None:
        if key in SETTINGS and not isinstance(SETTINGS[key], ContextVar):
            raise SettingError(f"{key} is one of weftgrad's own settings: import it from helpers")
        super().__init__(key, default_value, affects_code=False)
        self.key, self.default = key, getenv(key, default_value)

    def ignores(self, text: str) -> bool:
        return True  # `getenv` reads it instead, which also knows a bool's spellings.


class Context(OverrideBlock):
    """Overrides settings for this thread or asyncio task, as a `with` block or a decorator."""

    def __init__(self, **values: Any) -> None:
        for name in values.keys() - SETTINGS.keys():
            raise SettingError(f"unknown setting {name}: the settings are {', '.join(SETTINGS)}")
        super().__init__({name: SETTINGS[name].parse(value) for name, value in values.items()})


def reader(*settings: Setting[Any]) -> Callable[[], tuple[Any, ...]]:
    """Gives the current values of several settings, quickly enough for every operation."""
    last: tuple[Any, Any, tuple[Any, ...]] = None, None, ()

    def read() -> tuple[Any, ...]:
        nonlocal last
        # Overrides are replaced, never changed, and DEV has the only default that can be set.
        overrides, device, values = last
        now = (innermost.get() or assigned).values
        if overrides is not now or device is not DEV.default:
            values = tuple([setting.value for setting in settings])
            last = now, DEV.default, values
        return values

    return read


def getenv(key: str, default: Any = 0) -> Any:
    """An environment variable of the user's own, converted to the type of `default`."""
    text, kind = os.environ.get(key), str if default is None else type(default)
    if text is None or (not text and kind is not str):
        return default
    try:
        return _SWITCH[text.lower()] if kind is bool else kind(text)  # bool("0") would be True.
    except (KeyError, ValueError):
        problem = f"the environment variable {key}={text!r} is not a valid {kind.__name__}"
        raise SettingError(f"{problem}, which its default {default!r} asks for") from None


def environment_without_settings() -> dict[str, str]:
    """For a child process that is to have weftgrad's defaults."""
    ours = {name for name, setting in SETTINGS.items() if not isinstance(setting, ContextVar)}
    return {name: text for name, text in os.environ.items() if name not in ours}


def processes_here() -> int:
    """How many processes MPI's launcher has started on this machine: MPICH's, or Open MPI's."""
    text = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "")
    return max(1, int(text)) if text.isdigit() else 1


_RANK_VARIABLES = {
    "WORLD_SIZE": "RANK",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def launched_processes() -> tuple[str, int] | None:
    """The variable in which a launcher says how many processes it started, and that number.

    Launchers nest, so the innermost comes first: torchrun, Open MPI, MPICH, then Slurm's srun.
    SLURM_NTASKS is no sign, as a batch script has it too, and runs only once.
    """
    for name, rank in _RANK_VARIABLES.items():
        is_too_common = name == "WORLD_SIZE" and not {rank, "LOCAL_RANK"} & os.environ.keys()
        if (text := os.environ.get(name, "")).isdecimal() and not is_too_common:
            return name, int(text)
    return None


def launched_rank() -> int | None:
    """This process's number, if a launcher has started several. Asking MPI would start it up."""
    if (launched := launched_processes()) is None or launched[1] < 2:
        return None
    text = os.environ.get(_RANK_VARIABLES[launched[0]], "")
    return int(text) if text.isdecimal() else None


def cache_folder() -> Path:
    # The XDG specification says to ignore a relative path.
    bases = (os.environ.get(name, "") for name in CACHE_VARIABLES)
    base = next(filter(os.path.isabs, bases), None)
    return Path(base or os.path.expanduser("~/.cache"), "weftgrad")


_FLOATS = ("float16", "bfloat16", "float32", "float64", "half", "float", "double")
_EMULATED_CPUS = ("amx", "sapphire_rapids", "zen4", "haswell", "neoverse")
_INTS = ("int8", "int16", "int32", "int64", "int", "long")

# These decide what is recorded, or how it is run and reported.
DEV = Contested("DEV", "", affects_code=False)
TRAINING = Setting("TRAINING", 0, range(2), affects_code=False)
DEBUG = Contested("DEBUG", 0, range(8), affects_code=False)
JIT = Setting("JIT", 1, range(3), affects_code=False)
JIT_CHECK = Setting("JIT_CHECK", 0, range(2), affects_code=False)
CHECK = Setting("CHECK", 1, range(2), affects_code=False)
NO_GRAD = Setting("NO_GRAD", 0, range(2), affects_code=False)
AUTOCAST = Setting("AUTOCAST", "off", ("off", "bfloat16", "float16"), affects_code=False)
CACHELEVEL = Setting("CACHELEVEL", 2, range(3), affects_code=False)
DEFAULT_FLOAT = Setting("DEFAULT_FLOAT", "float32", _FLOATS, affects_code=False)
DEFAULT_INT = Setting("DEFAULT_INT", "int32", _INTS, affects_code=False)
OPTIM_DTYPE = Setting("OPTIM_DTYPE", "float32", _FLOATS, affects_code=False)
PROFILE = Profile("PROFILE", 0, range(3), affects_code=False)
VIZ = Numeric("VIZ", 0, affects_code=False)  # It counts only when weftgrad is imported.
IGNORE_BEAM_CACHE = Setting("IGNORE_BEAM_CACHE", 0, range(2), affects_code=False)
SELF_TEST = Setting("SELF_TEST", 1, range(2), affects_code=False)
WAIT_TIMEOUT = Setting("WAIT_TIMEOUT", 600.0, affects_code=False)

# These decide how a graph is compiled.
NOOPT = Setting("NOOPT", 0, range(2))
VERIFY = Setting("VERIFY", 0, range(2))
NUM_CPU_THREADS = Setting("NUM_CPU_THREADS", 0, range(1025))
CPU_ISA = Setting("CPU_ISA", "native", ("native", "avx512", "avx2", "sse2", "neon"))
EMU_TARGET = Setting(
    "EMU_TARGET",
    "sm_80",
    (*("sm_75", "sm_80", "sm_90", "rdna3", "rdna4", "cdna3", "metal", "intel"), *_EMULATED_CPUS),
)
AMD_LIFT = Setting("AMD_LIFT", "off", ("off", "gfx1100", "gfx1201", "gfx942"))
CL_THREADS = Setting("CL_THREADS", 0, range(2))
HOPPER = Setting("HOPPER", -1, range(-1, 2))  # -1 leaves it to the self-test.
IMAGE = Numeric("IMAGE", 0, range(3))
ALLOW_TF32 = Setting("ALLOW_TF32", 0, range(2))
WINO = Setting("WINO", 1, range(3))
BEAM = Setting("BEAM", 0, range(1025))

# None of these changes anything.
PARALLEL = Hint("PARALLEL")
TC = Hint("TC", 1)
FLOAT16 = Hint("FLOAT16")
FUSE_OPTIM = Hint("FUSE_OPTIM")
CHECK_OOB = Hint("CHECK_OOB")  # tinygrad's check of its own kernels. `CHECK` is for indices.
TRACK_MATCH_STATS = Hint("TRACK_MATCH_STATS")
# `helpers.colored` obeys this one. By convention (no-color.org) any text in it counts.
NO_COLOR = Hint("NO_COLOR", int(bool(os.environ.get("NO_COLOR"))))
