"""Finds HIP's library, and makes checked calls of it. This file holds all that is known of its ABI.

Only calls and numbers are used that are the same in HIP 5, 6 and 7, except for a card's properties.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from weftgrad.errors import DeviceError
from weftgrad.runtime.backend import AbsentError
from weftgrad.runtime.forks import refuse_forked_child

# The newest first, on the loader's path or where ROCm installs itself.
NAMES = [
    f"{folder}libamdhip64.so{version}"
    for version in (".7", ".6", ".5", "")
    for folder in ("", "/opt/rocm/lib/")
]
OUT_OF_MEMORY, NO_DEVICE, NOT_READY = 2, 100, 600
STREAM = None  # The current card's default one, which runs all work in order. It is torch's too.

SIGNATURES: dict[str, list[Any]] = {
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipGetErrorName": [c_int],  # All others give a status.
    "hipGetLastError": [],
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDevice": [POINTER(c_int)],
    "hipSetDevice": [c_int],
    "hipMalloc": [POINTER(c_void_p), c_size_t],
    "hipFree": [c_void_p],
    "hipMemcpyHtoD": [c_void_p, c_void_p, c_size_t],
    "hipMemcpyDtoH": [c_void_p, c_void_p, c_size_t],
    "hipMemcpyDtoDAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "hipModuleLoadData": [POINTER(c_void_p), c_void_p],
    "hipModuleUnload": [c_void_p],
    "hipModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, *[POINTER(c_void_p)] * 2],
    "hipStreamQuery": [c_void_p],
    "hipEventCreate": [POINTER(c_void_p)],
    "hipEventDestroy": [c_void_p],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
}


@dataclass(frozen=True)
class Layout:
    """The size of `hipDeviceProp_t`, and where its fields are. The card's name comes first."""

    size: int
    total_bytes: int
    cores: int
    architecture: int


# HIP 6 changed the struct, and gave the call a new name. Nothing else tells the architecture.
LAYOUTS = {
    "hipGetDevicePropertiesR0600": Layout(1472, total_bytes=288, cores=388, architecture=1160),
    "hipGetDeviceProperties": Layout(792, total_bytes=256, cores=336, architecture=396),
}


@dataclass(frozen=True)
class Properties:
    name: str
    architecture: str
    cores: int
    total_bytes: int


class HipError(DeviceError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Hip:
    """The loaded HIP library. A call that fails raises a HipError."""

    def __init__(self, library: Any) -> None:
        self._process = os.getpid()
        newer, older = LAYOUTS
        self._describing = newer if hasattr(library, newer) else older
        signatures = SIGNATURES | {self._describing: [c_void_p, c_int]}
        if missing := [name for name in signatures if not hasattr(library, name)]:
            raise AbsentError(f"this HIP library lacks {', '.join(missing)}")
        self._functions = {name: getattr(library, name) for name in signatures}
        for name, function in self._functions.items():
            function.argtypes = signatures[name]
            function.restype = c_char_p if name == "hipGetErrorName" else c_int

    def check_process(self) -> None:
        refuse_forked_child("HIP", self._process)

    def call(self, name: str, *arguments: Any, about: str = "", allow: int = 0) -> int:
        """Gives the status, which is 0 or `allow`. `about` names the kernel for an error."""
        self.check_process()
        status: int = self._functions[name](*arguments)
        if status not in (0, allow):
            self._functions["hipGetLastError"]()  # Or torch would find it, and take it for its own.
            reason = self._functions["hipGetErrorName"](status).decode()
            subject = f"{name} for {about}" if about else name
            raise HipError(f"{subject} failed with {reason} ({status})", status)
        return status

    def get(self, name: str, *arguments: Any, about: str = "") -> Any:
        """The result of a call whose first parameter points to it."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, ctypes.byref(result), *arguments, about=about)
        return result.value

    def version(self) -> str:
        return "{}.{}".format(*divmod(self.get("hipRuntimeGetVersion") // 100_000, 100))

    def count_cards(self) -> int:
        count = c_int()
        status = self.call("hipGetDeviceCount", ctypes.byref(count), allow=NO_DEVICE)
        return 0 if status else count.value

    def properties(self, index: int) -> Properties:
        layout = LAYOUTS[self._describing]
        self.call(self._describing, room := ctypes.create_string_buffer(layout.size), index)
        # Features follow the architecture, as in gfx942:sramecc+:xnack-. Our code runs with any.
        architecture = room.raw[layout.architecture :].partition(b"\0")[0].partition(b":")[0]
        return Properties(
            name=room.value.decode(errors="replace"),
            architecture=architecture.decode(errors="replace"),
            cores=c_int.from_buffer(room, layout.cores).value,
            total_bytes=c_size_t.from_buffer(room, layout.total_bytes).value,
        )


def find_library() -> ctypes.CDLL:
    """One that is loaded already, such as torch's own, is preferred to a second copy."""
    for mode in (getattr(os, "RTLD_NOLOAD", 0), ctypes.DEFAULT_MODE):
        for name in NAMES:
            with suppress(OSError):
                return ctypes.CDLL(name, mode)
    raise AbsentError(
        "cannot load ROCm's libamdhip64 from the loader's path or from /opt/rocm/lib. "
        "Without a card, AMD_LIFT=gfx1100 runs the same code on the CPU."
    )


@cache
def load() -> Hip:
    return Hip(find_library())
