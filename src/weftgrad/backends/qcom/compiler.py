"""Takes OpenCL source and gives Qualcomm's binary, by way of the phone's own OpenCL library."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, Protocol

from weftgrad.errors import CompilerError, DeviceError
from weftgrad.support.locks import lock_that_forks_reset

_lock = lock_that_forks_reset()
# The vendor's folders come first, since the loader's path may lead to a library for other GPUs.
NAMES = ("/vendor/lib64/libOpenCL.so", "/system/vendor/lib64/libOpenCL.so", "libOpenCL.so")
_ANY_DEVICE, _DEVICE_NAME, _DRIVER_VERSION, _EXTENSIONS = 0xFFFFFFFF, 0x102B, 0x102D, 0x1030
_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183

_QUERY = [c_uint, c_size_t, c_void_p, c_void_p]  # What, the room's size, the room, the size used.
_SIGNATURES: dict[str, list[Any]] = {
    "clGetPlatformIDs": [c_uint, c_void_p, c_void_p],
    "clGetDeviceIDs": [c_void_p, c_uint64, c_uint, c_void_p, c_void_p],
    "clGetDeviceInfo": [c_void_p, *_QUERY],
    "clCreateContext": [c_void_p, c_uint, *[c_void_p] * 4],
    "clCreateProgramWithSource": [c_void_p, c_uint, *[c_void_p] * 3],
    "clBuildProgram": [c_void_p, c_uint, c_void_p, c_char_p, c_void_p, c_void_p],
    "clGetProgramBuildInfo": [c_void_p, c_void_p, *_QUERY],
    "clGetProgramInfo": [c_void_p, *_QUERY],
    "clReleaseProgram": [c_void_p],
}


class Compiler(Protocol):
    version: str
    extensions: Sequence[str]

    def compile(self, source: str) -> bytes: ...


class VendorCompiler:
    """It makes an OpenCL context only to compile in. Nothing runs there."""

    def __init__(self, names: Sequence[str] = NAMES, wanted: str = "Adreno") -> None:
        self._library = _find_library(names)
        for name, parameters in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.argtypes = parameters
            function.restype = c_void_p if name.startswith("clCreate") else c_int
        platform, self._device = c_void_p(), c_void_p()
        self._call("clGetPlatformIDs", 1, byref(platform), None)
        self._call("clGetDeviceIDs", platform, _ANY_DEVICE, 1, byref(self._device), None)
        if wanted not in (device := self._text("clGetDeviceInfo", self._device, _DEVICE_NAME)):
            raise DeviceError(f"the OpenCL library compiles for {device}, and not for {wanted}")
        self.version = f"{device}, {self._text('clGetDeviceInfo', self._device, _DRIVER_VERSION)}"
        listed = self._text("clGetDeviceInfo", self._device, _EXTENSIONS)
        self.extensions: Sequence[str] = listed.split()
        self._context = self._create("clCreateContext", None, 1, byref(self._device), None, None)

    def compile(self, source: str) -> bytes:
        with _lock:  # Nothing says that the phone's compiler is safe in several threads.
            return self._build(source)

    def _build(self, source: str) -> bytes:
        text, device = c_char_p(source.encode()), self._device
        program = self._create("clCreateProgramWithSource", self._context, 1, byref(text), None)
        try:
            if status := self._library.clBuildProgram(program, 1, byref(device), b"", None, None):
                log = self._text("clGetProgramBuildInfo", program, device, _BUILD_LOG)
                raise CompilerError(f"OpenCL cannot compile a kernel (status {status}):\n{log}")
            size = c_size_t()
            self._call("clGetProgramInfo", program, _BINARY_SIZES, 8, byref(size), None)
            binary = ctypes.create_string_buffer(size.value)
            pointer = c_void_p(ctypes.addressof(binary))
            self._call("clGetProgramInfo", program, _BINARIES, 8, byref(pointer), None)
            return binary.raw
        finally:
            self._library.clReleaseProgram(program)

    def _call(self, name: str, *arguments: Any) -> None:
        _check(name, getattr(self._library, name)(*arguments))

    def _create(self, name: str, *arguments: Any) -> int:
        handle: int = getattr(self._library, name)(*arguments, byref(status := c_int()))
        _check(name, status.value)
        return handle

    def _text(self, name: str, *arguments: Any) -> str:
        self._call(name, *arguments, 0, None, byref(size := c_size_t()))
        self._call(name, *arguments, size, room := ctypes.create_string_buffer(size.value), None)
        return room.value.decode(errors="replace").strip()


def _check(name: str, status: int) -> None:
    if status:
        raise DeviceError(f"{name} failed with status {status}, so QCOM has no compiler")


def _find_library(names: Sequence[str]) -> ctypes.CDLL:
    for name in names:
        with suppress(OSError):
            return ctypes.CDLL(name)
    raise DeviceError(
        f"QCOM compiles with the phone's OpenCL library, and cannot load {' or '.join(names)}. "
        "Under Termux, it may need LD_LIBRARY_PATH=/vendor/lib64."
    )
