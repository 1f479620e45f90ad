"""A CPU device. Each has memory and a timeline of its own, and all share the processor's cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm

from weftgrad.backends.cpu.amx import with_usable_tiles
from weftgrad.backends.cpu.codegen import compile_object
from weftgrad.backends.cpu.memory import HostMemory
from weftgrad.backends.cpu.processor import Processor, host, thread_count
from weftgrad.backends.cpu.queues import CpuQueues
from weftgrad.codegen.render.llvm.cpu import render, scratch_layout
from weftgrad.ir.kernel.dots import TDPBF16PS
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.program import Code, Program
from weftgrad.support import settings

_shared_queues = cache(CpuQueues)


@cache
def _target_of(processor: Processor, threads: int, winograd: int, allow_tf32: int) -> Target:
    splits = bool(allow_tf32) and TDPBF16PS in processor.dots  # Vectors would gain nothing.
    return replace(processor.target(threads), winograd=winograd, splits_float32=splits)


class CpuBackend:
    """The `Backend` of a CPU: renders LLVM IR, compiles it in process, and runs it on the pool."""

    def __init__(self, index: int) -> None:
        self.allocator = Allocator(f"CPU:{index}" if index else "CPU", HostMemory())
        self.queues = _shared_queues()

    @property
    def compilers(self) -> int:
        return thread_count() - 1

    @property
    def processor(self) -> Processor:
        return with_usable_tiles(host(settings.CPU_ISA.value))

    @property
    def target(self) -> Target:
        options = 2 * settings.WINO.value, settings.ALLOW_TF32.value
        return _target_of(self.processor, thread_count(), *options)

    @property
    def identity(self) -> str:
        p = self.processor
        return f"LLVM {llvm.llvm_version_info} {p.triple} {p.name} {p.feature_string}"

    def describe(self) -> str:
        p, version = self.processor, ".".join(map(str, llvm.llvm_version_info))
        threads = f"{thread_count()} thread{'s' * (thread_count() > 1)}"
        units = " and AMX" * any(dot.on_tiles for dot in p.dots)
        return f"{p.name} with {p.isa}{units}, {threads}, LLVM {version}"

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        source, processor = render(kernel, self.target), self.processor
        scratch = scratch_layout(kernel)[1]
        return lambda: Code(source, compile_object(source, processor), scratch)

    def preload(self, program: Program) -> None:
        self.queues.library(program)

    def synchronize(self) -> None:
        """A batch is done when it has been submitted, so there is nothing to wait for."""
