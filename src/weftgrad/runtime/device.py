"""The registry that finds a device's back end by its name."""

from __future__ import annotations

import glob
import importlib
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from weftgrad.errors import DeviceError, DeviceWarning
from weftgrad.ir.dtype import DType
from weftgrad.runtime.backend import Backend, SelfTesting
from weftgrad.support import settings, system
from weftgrad.support.locks import lock_that_delays_forks

LOCK = lock_that_delays_forks()  # The devices' lock, held while a plan is looked up or run.

# Each module has a function `open_backend`, which takes the device's index.
BACKENDS = {
    "CPU": "weftgrad.backends.cpu",
    "CUDA": "weftgrad.backends.cuda",
    "AMD": "weftgrad.backends.amd",
    "CL": "weftgrad.backends.opencl",
    "WEBGPU": "weftgrad.backends.webgpu",
    "QCOM": "weftgrad.backends.qcom",
    "EMU": "weftgrad.backends.emulator",
    "NULL": "weftgrad.backends.null",
}
ALIASES = {"NV": "CUDA", "HIP": "AMD", "GPU": "CL", "PYTHON": "EMU"}
# CUDA is preferred to the CPU. Without one of these it is not even tried, which takes a while.
DRIVER_FILES = {"CUDA": system.nvidia_driver_files()}
# Names that tinygrad programs use, for a better answer than "unknown".
NOT_IMPLEMENTED = {"METAL": "Metal, but WEBGPU and CL reach Apple GPUs"}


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


class Renderer(NamedTuple):
    """What tinygrad programs ask of `Device[name].renderer`."""

    backend: Backend

    def supported_dtypes(self) -> set[DType]:
        return self.backend.target.dtypes


class _Registry:
    """`Device["CPU"]` is a back end, opened on first use. "CPU:1" is another."""

    def __init__(self) -> None:
        self._open: dict[str, Backend] = {}
        self.several_are_open = False  # Until then, there is no need to ask where anything is.
        self._preferred: str | None = None

    def _find_preferred(self) -> str:
        is_hidden = settings.getenv("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
        if is_hidden or not any(map(glob.glob, DRIVER_FILES["CUDA"])):
            return "CPU"
        try:
            return self["CUDA"].allocator.device
        except DeviceError as error:
            cards = ", ".join(dict.fromkeys(system.nvidia_cards())) or "NVIDIA's GPU"
            message = (
                f"weftgrad uses the CPU, and not {cards}: {error}. With DEV=CPU it is not tried"
            )
            self._preferred = "CPU"  # First, since a warning may be set to raise.
            warnings.warn(message, DeviceWarning, stacklevel=1)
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
        with LOCK:
            if name not in self._open:
                backend: Any = self.probe(name)
                if isinstance(backend, SelfTesting):
                    backend.self_test.admit()
                    backend.synchronize()  # Its first use, which fails if the card is taken.
                backend.renderer, self._open[name] = Renderer(backend), backend
                self.several_are_open = len(self._open) > 1
                if settings.DEBUG >= 1:
                    print(f"opened {name}: {self._open[name].describe()}")
        return self._open[name]

    def probe(self, name: str) -> Backend:
        """A back end that may not have had its self-test, and so is not for running anything."""
        kind, _, index = name.partition(":")
        module = importlib.import_module(BACKENDS[kind])
        backend: Backend = self._open.get(name) or module.open_backend(int(index or 0))
        return backend

    def is_open(self, name: str) -> bool:
        return name in self._open

    def open(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._open:
                self[name]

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
