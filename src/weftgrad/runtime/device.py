"""What a back end must provide, and the registry that finds one by its name."""

from __future__ import annotations

import importlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, runtime_checkable

from weftgrad import settings
from weftgrad.errors import DeviceError
from weftgrad.ir.cost import Cost
from weftgrad.ir.index import Size
from weftgrad.ir.kernel import Kernel
from weftgrad.ir.plan import Memory, Step
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator

# Held while a plan is compiled or run. Forking waits for it, so a child never inherits half a run.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@dataclass(frozen=True)
class Code:
    source: str
    image: bytes
    scratch_bytes: int  # Memory that each running task needs.
    entry: str = ""  # The function's name in the image, where that varies.
    threads: int = 1  # Of each task.


@dataclass(frozen=True)
class Program:
    """A compiled kernel, with all that running it needs once the IR is gone."""

    key: str
    name: str
    tasks: Size
    cost: Cost
    code: Code


class Replay(Protocol):
    def reserve(self) -> None:
        """Makes room for the temporaries of the run that follows."""

    def __call__(self, addresses: list[int], numbers: Sequence[int]) -> None:
        """Runs the steps on these regions, but for the arena, which is the back end's own.

        `numbers` has the plan's variables, then the task count of each program whose count is
        symbolic.
        """


class Backend(Protocol):
    """One device. It sees kernels and bytes, never tensors."""

    allocator: Allocator

    @property
    def target(self) -> Target: ...

    @property
    def identity(self) -> str:
        """All that compiled code depends on, besides the kernel and weftgrad's own source."""

    def describe(self) -> str: ...

    def compile(self, kernel: Kernel) -> Code: ...

    def link(
        self, programs: Sequence[Program], steps: Sequence[Step], memory: Memory, variables: int
    ) -> Replay: ...

    def synchronize(self) -> None: ...


@runtime_checkable
class Accelerator(Protocol):
    """What a back end adds if its compiler is slow, and a replay only queues work."""

    def compile_all(self, kernels: Iterable[Kernel]) -> list[Code]:
        """In parallel."""

    def assembly(self, code: Code) -> str: ...

    def measure(self, run: Callable[[], object]) -> float:
        """Waits for the work that `run` queues, and gives the seconds that the device took."""

    def hand_over(self, stream: int) -> None:
        """Makes another library's stream wait for all that has been queued."""


# Each module has a function `open_backend`, which takes the device's index, but for the CPU's.
BACKENDS = {
    "CPU": "weftgrad.backends.cpu",
    "CUDA": "weftgrad.backends.cuda",
    "EMU": "weftgrad.backends.emulator",
}
ALIASES = {"NV": "CUDA", "PYTHON": "EMU"}
# The devices that are preferred to the CPU. Without one of its driver's files (here for Linux and
# for WSL) a device is not even tried, since loading its libraries takes a while.
DRIVER_FILES = {"CUDA": ("/dev/nvidiactl", "/dev/dxg")}
# Names that tinygrad programs use, for a better answer than "unknown".
NOT_IMPLEMENTED = {
    "AMD": "AMD GPUs",
    "METAL": "Apple GPUs",
    "CL": "OpenCL",
    "WEBGPU": "WebGPU",
    "QCOM": "Adreno GPUs",
}


@lru_cache(maxsize=256)
def _canonical(name: str) -> str:
    # tinygrad's DEV may name a renderer too, and this is the one that we have.
    match = re.fullmatch(r"([A-Z]+)(?::([0-9]+)|:LLVM)?", name.upper())
    kind = ALIASES.get(match[1], match[1]) if match else name
    if match is None or kind not in BACKENDS:
        known = NOT_IMPLEMENTED.get(kind)
        why = f"weftgrad has no back end for {known}" if known else "there is no such device"
        raise DeviceError(f"cannot use device {name!r}: {why}. Available: {', '.join(BACKENDS)}")
    return f"{kind}:{int(match[2])}" if int(match[2] or 0) else kind


class _Registry:
    """`Device["CPU"]` is a back end, opened on first use.

    "CPU:1" shares it, by another name. "CUDA:1" is another device than "CUDA".
    """

    def __init__(self) -> None:
        self._open: dict[str, Backend] = {}
        self._preferred: str | None = None

    def _find_preferred(self) -> str:
        for kind, files in DRIVER_FILES.items():
            if any(map(os.path.exists, files)):
                with suppress(DeviceError):  # `survey` gives the reason.
                    return self[kind].allocator.device
        return "CPU"

    @property
    def DEFAULT(self) -> str:
        if not (name := settings.DEV.value or self._preferred):
            name = self._preferred = self._find_preferred()
        try:
            return _canonical(name)
        except DeviceError as error:
            raise DeviceError(f"the setting {settings.DEV} is not valid: {error}") from None

    @DEFAULT.setter
    def DEFAULT(self, name: str) -> None:
        settings.DEV.default = self.canonicalize(name)

    def canonicalize(self, name: str | None) -> str:
        if name is not None and not isinstance(name, str):
            raise DeviceError(f"a device is named by a string such as 'CPU', not by {name!r}")
        return self.DEFAULT if name is None else _canonical(name)

    def __getitem__(self, name: str | None) -> Backend:
        if isinstance(name, str) and name in self._open:
            return self._open[name]
        name = self.canonicalize(name)
        kind, _, index = name.partition(":")
        if kind == "CPU":
            name, index = kind, ""
        with LOCK:
            if name not in self._open:
                open_backend = importlib.import_module(BACKENDS[kind]).open_backend
                self._open[name] = open_backend(int(index)) if index else open_backend()
                if settings.DEBUG >= 1:
                    print(f"opened {name}: {self._open[name].describe()}")
        return self._open[name]

    @property
    def several_are_open(self) -> bool:
        return len(self._open) > 1

    def survey(self) -> Iterator[tuple[str, bool, str]]:
        """Each device's name, whether it is usable, and a description or the reason why not."""
        for name in BACKENDS:
            try:
                yield name, True, self[name].describe()
            except (DeviceError, ImportError, OSError) as error:
                yield name, False, str(error)
        for name, hardware in NOT_IMPLEMENTED.items():
            yield name, False, f"weftgrad has no back end for {hardware}"

    def get_available_devices(self) -> list[str]:
        return [name for name, usable, _ in self.survey() if usable]


Device = _Registry()
