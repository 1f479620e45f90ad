"""The device AMD under AMD_LIFT: the machine code that a card would get, run by the lifter."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

from weftgrad.backends.amd.compiler import VERSION, compile_kernel, target_of
from weftgrad.backends.amd.lifter.code_object import KernelInfo, read_kernels
from weftgrad.backends.amd.lifter.dispatch import dispatch
from weftgrad.backends.amd.lifter.launch import Range, prepare
from weftgrad.backends.cpu.memory import HostMemory
from weftgrad.codegen.render.lanes import ALIGNMENT
from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.program import Code, Program
from weftgrad.support import settings

CORES = 4  # Few, so that small tests already take the paths that large problems take on a card.
_kernels: Recent[str, KernelInfo] = Recent(1024)


def _kernel_of(program: Program) -> KernelInfo:
    code, key = program.code, program.key
    return _kernels.get(key) or _kernels.put(key, read_kernels(code.image)[code.entry])


class LiftedBackend:
    """The `Backend` of AMD without a card. It is `Immediate`: each launch runs on the CPU."""

    queues, compilers = None, 0

    def __init__(self, index: int) -> None:
        self.allocator = Allocator(f"AMD:{index}" if index else "AMD", HostMemory())

    @property
    def _architecture(self) -> str:
        if settings.AMD_LIFT == "off":
            raise DeviceError("AMD was opened with AMD_LIFT, so this process cannot use a card")
        return settings.AMD_LIFT.value

    @property
    def identity(self) -> str:
        return f"{VERSION} for {self._architecture}, lifted"  # A card's `Code` has no sizes.

    @property
    def target(self) -> Target:
        return target_of(self._architecture, CORES)

    def describe(self) -> str:
        return f"machine code for {self._architecture}, lifted to this processor"

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        finish = compile_kernel(kernel, self._architecture)
        sizes = [buffer.max_nbytes for buffer in kernel.arguments]
        return lambda: replace(finish(), sizes=sizes)

    def prepare(self, program: Program) -> None:
        prepare(_kernel_of(program).program)

    def launch(self, program: Program, tasks: int, arguments: Sequence[int]) -> None:
        code, kernel, ranges = program.code, _kernel_of(program), []
        for number, (address, size) in enumerate(zip(arguments, code.sizes, strict=False)):
            ranges.append(Range(address, size, True, name := f"argument {number}"))
            if padding := -size % ALIGNMENT:  # LLVM widens a load as far as its alignment allows.
                ranges.append(Range(address, size + padding, False, name))
        packed = struct.pack(f"<{len(arguments)}q", *arguments)
        dispatch(kernel, (max(tasks, 0), 1, 1), (code.threads, 1, 1), packed, ranges)

    def recycle(self, address: int, nbytes: int) -> None:
        """It does not track what has been written."""

    def synchronize(self) -> None:
        """A launch returns when its work is done, so there is nothing to wait for."""
