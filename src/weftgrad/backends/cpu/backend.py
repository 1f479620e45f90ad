"""Compiles kernels for this processor, and links plans into lists that the pool replays."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from weftgrad import settings
from weftgrad.backends.cpu.codegen import Library, Loader, compile_object
from weftgrad.backends.cpu.pool import pool_of
from weftgrad.backends.cpu.processor import Processor, host, thread_count
from weftgrad.ir.index import Index
from weftgrad.ir.kernel import Kernel
from weftgrad.ir.plan import Memory, Step
from weftgrad.ir.target import Target
from weftgrad.render.llvm import ENTRY, render, scratch_layout
from weftgrad.runtime.buffer import Allocator, Arena
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.device import Code, Program

_target_of = cache(Processor.target)


class HostMemory:
    def allocate(self, nbytes: int) -> tuple[int, Any]:
        # NumPy only allocates here. Unlike malloc, it asks for huge pages where they pay.
        try:
            block = np.empty(nbytes + 64, np.uint8)
        except ValueError:
            raise MemoryError from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
        return address + -address % 64, block

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def upload(self, *, source: memoryview, to: int) -> None:
        _bytes_at(to, source.nbytes)[:] = source

    def download(self, *, source: int, to: memoryview) -> None:
        to[:] = _bytes_at(source, to.nbytes)


_FROM_MEMORY = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
_memory_view = _FROM_MEMORY(("PyMemoryView_FromMemory", ctypes.pythonapi))


def _bytes_at(address: int, nbytes: int) -> memoryview:
    view: memoryview = _memory_view(address, nbytes, 0x200)  # PyBUF_WRITE
    return view


class CpuBackend:
    def __init__(self) -> None:
        self.allocator = Allocator("CPU", HostMemory())
        self._arena = Arena(self.allocator)
        self._loader = Loader(host("native"))
        self._libraries: Recent[str, Library] = Recent(1024)

    @property
    def processor(self) -> Processor:
        return host(settings.CPU_ISA.value)

    @property
    def target(self) -> Target:
        return _target_of(self.processor, thread_count())

    @property
    def identity(self) -> str:
        p = self.processor
        return f"LLVM {llvm.llvm_version_info} {p.triple} {p.name} {p.feature_string}"

    def describe(self) -> str:
        p, version = self.processor, ".".join(map(str, llvm.llvm_version_info))
        threads = f"{thread_count()} thread{'s' * (thread_count() > 1)}"
        return f"{p.name} with {p.isa}, {threads}, LLVM {version}"

    def compile(self, kernel: Kernel) -> Code:
        source = render(kernel)
        return Code(source, compile_object(source, self.processor), scratch_layout(kernel)[1])

    def link(
        self, programs: Sequence[Program], steps: Sequence[Step], memory: Memory, variables: int
    ) -> CommandList:
        libraries = [
            self._libraries.get(p.key)
            or self._libraries.put(p.key, self._loader.load(p.code.image, ENTRY))
            for p in programs
        ]
        return CommandList(programs, libraries, steps, memory, variables, self._arena)

    def synchronize(self) -> None:
        """A replay returns when its work is done, so there is nothing to wait for."""


class CommandList:
    """A plan in the format that `replay` in `pool.ll` reads. It holds no buffer's address."""

    FIRST_REGION = 3  # In the table, after 0 and the two entries for scratch.

    def __init__(
        self,
        programs: Sequence[Program],
        libraries: Sequence[Library],
        steps: Sequence[Step],
        memory: Memory,
        variables: int,
        arena: Arena,
    ) -> None:
        self._libraries, self._arena, self._threads = libraries, arena, thread_count()
        self._temporaries = memory.arena_bytes
        self._scratch = max((program.code.scratch_bytes for program in programs), default=0)
        self._needed = self._temporaries + self._scratch * self._threads

        first_variable = self.FIRST_REGION + memory.arena + 1
        entries = first_variable + variables
        tasks = []
        for program in programs:
            tasks.append((entries, 0) if isinstance(program.tasks, Index) else (0, program.tasks))
            entries += isinstance(program.tasks, Index)
        self._pack = struct.Struct(f"{entries}q").pack

        self._words = array("q")
        for step in steps:
            pairs = [tasks[step.kernel]]
            pairs += [(self.FIRST_REGION + a.region, a.offset) for a in step.accesses]
            pairs += [(first_variable + variable, 0) for variable in step.variables]
            self._words.extend((libraries[step.kernel].addresses[ENTRY], len(pairs)))
            self._words.extend([word for pair in pairs for word in pair] + [0] * len(pairs))
        self._words.append(0)
        self._start = self._words.buffer_info()[0]

    def reserve(self) -> None:
        self._arena.reserve(self._needed)

    def __call__(self, addresses: list[int], numbers: Sequence[int]) -> None:
        pool, arena = pool_of(self._threads), self._arena.address
        table = self._pack(0, arena + self._temporaries, self._scratch, *addresses, arena, *numbers)
        pool.replay(pool.state, self._start, table)
