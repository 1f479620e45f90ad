"""The device AMD on a real card: what the compiler may know of it, its memory and its stream."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from weftgrad.backends.amd import compiler
from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.backends.amd.hip import library
from weftgrad.backends.amd.hip.card import Card
from weftgrad.backends.amd.hip.stream import Stream
from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.program import Code
from weftgrad.runtime.self_test import KernelFamily, SelfTest


class HipBackend:
    """The `Backend` of one AMD card, through HIP."""

    compilers = 1  # llvmlite has one lock for all of LLVM.

    def __init__(self, index: int) -> None:
        self._card = card = Card(library.load(), index)
        facts, self._architecture = card.properties, card.properties.architecture
        if self._architecture not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            found = f"{card.name} ({facts.name}) is {self._architecture}"
            raise DeviceError(f"{found}, and weftgrad compiles only for {known}")
        self._target = compiler.target_of(self._architecture, facts.cores)
        self.identity = f"{compiler.VERSION} for {self._architecture}"
        # Allocating and freeing wait for the card, so much more is kept than on a CPU.
        self.allocator = Allocator(card.name, card, kept_bytes=facts.total_bytes // 2)
        self.queues = Stream(card)
        self.self_test = SelfTest(card.name, self.describe(), [KernelFamily.MATRIX])

    @property
    def target(self) -> Target:
        has_matrix = self.self_test.allows(KernelFamily.MATRIX)
        return self._target if has_matrix else replace(self._target, matrix=())

    def describe(self) -> str:
        facts = self._card.properties
        card = f"{facts.name}, {facts.cores} multiprocessors, {facts.total_bytes >> 20} MiB"
        return f"{card}, HIP {self._card.hip.version()}, {self.identity}"

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        return compiler.compile_kernel(kernel, self._architecture)

    def assembly(self, code: Code) -> str:
        return compiler.assembly(code.source, self._architecture)

    def synchronize(self) -> None:
        self._card.wait()

    def hand_over(self, stream: int) -> None:
        self._card.wait()
