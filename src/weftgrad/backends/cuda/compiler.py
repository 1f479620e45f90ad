"""CUDA source to machine code, with NVRTC. It needs no GPU."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import nvrtc

from weftgrad.backends.nvidia import INSTALL
from weftgrad.codegen.render.c.dialects import CUDA
from weftgrad.errors import CompilerError, DeviceError

# Every operation rounds as IEEE 754 says, and only an explicit fma is fused.
OPTIONS = (
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--std=c++17",
    "--minimal",
    "--disable-warnings",
)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise CompilerError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _read(size: Callable[..., Any], get: Callable[..., Any], program: Any) -> bytes:
    data = bytearray(_call(size, program))
    _call(get, program, data)
    return bytes(data)


def _log(program: Any) -> str:
    log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
    return log.rstrip(b"\0").decode(errors="replace")


class Compiler:
    """NVRTC for one compute capability, such as 90. Several threads may compile at once.

    With `is_specific`, code may use what only this very generation has, as wgmma on sm_90a.
    """

    def __init__(self, capability: int, is_specific: bool = False) -> None:
        self._suffix = "a" * is_specific
        try:
            self.version: tuple[int, ...] = tuple(_call(nvrtc.nvrtcVersion))
        except RuntimeError as error:  # The bindings load the library on their first call.
            raise DeviceError(f"CUDA needs NVRTC: {INSTALL}") from error
        known = _call(nvrtc.nvrtcGetSupportedArchs)
        # For a card that NVRTC does not know, the driver compiles the PTX of an older one.
        self.is_native = capability in known
        self.capability = max((number for number in known if number <= capability), default=0)
        if not self.capability:
            raise DeviceError(f"NVRTC compiles for sm_{min(known)} and later, not sm_{capability}")

    @property
    def architecture(self) -> str:
        return f"{'sm' if self.is_native else 'compute'}_{self.capability}{self._suffix}"

    def describe(self) -> str:
        return f"NVRTC {'.'.join(map(str, self.version))} for {self.architecture}"

    def image(self, source: str, name: str) -> bytes:
        """What the driver loads. `source` has rendered kernels, and `name` is for errors."""
        if not self.is_native:
            return self.ptx(source, name).encode()
        with self._compiled(source, name, self.architecture) as program:
            # These notes say that warpgroup products were made to run one at a time, or the like.
            for note in re.findall(r"\(C75\d\d\).*", _log(program))[:1]:
                warnings.warn(f"{name} will be slow: {note}", RuntimeWarning, stacklevel=1)
            return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)

    def ptx(self, source: str, name: str) -> str:
        with self._compiled(source, name, f"compute_{self.capability}{self._suffix}") as program:
            return _read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program).rstrip(b"\0").decode()

    def report(self, source: str, name: str) -> str:
        """What ptxas says of each kernel: its registers, its spills, and any notes."""
        flags = ["--ptxas-options=--verbose", *["--no-cache"] * (self.version >= (12, 9))]
        with self._compiled(source, name, self.architecture, *flags) as program:
            return _log(program)

    @contextmanager
    def _compiled(self, source: str, name: str, architecture: str, *flags: str) -> Iterator[Any]:
        text = f"{CUDA.prelude}#line 1\n{source}".encode()
        program = _call(nvrtc.nvrtcCreateProgram, text, b"kernel.cu", 0, [], [])
        try:
            options = [
                flag.encode() for flag in (f"--gpu-architecture={architecture}", *OPTIONS, *flags)
            ]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                problem = f"nvrtcCompileProgram for {name} failed with {status.name}"
                raise CompilerError(f"{problem}\n{_log(program)}")
            yield program
        finally:
            _call(nvrtc.nvrtcDestroyProgram, program)
