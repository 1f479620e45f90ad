"""The device CL: what the compiler may know of it, its memory and its queue."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from weftgrad.backends.opencl.compiler import compile_kernel
from weftgrad.backends.opencl.device import Connection
from weftgrad.backends.opencl.facts import facts_of, target_of
from weftgrad.backends.opencl.memory import Memory
from weftgrad.backends.opencl.queue import Queue
from weftgrad.backends.opencl.workspace import Workspace
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.program import Code
from weftgrad.runtime.self_test import KernelFamily, SelfTest
from weftgrad.support import settings


class OpenClBackend:
    """The `Backend` of one OpenCL device."""

    compilers = 1  # Most runtimes have one lock for their compiler.

    def __init__(self, index: int) -> None:
        self.connection = connection = Connection(index)
        self.facts, self.memory = facts_of(connection.device), Memory(connection)
        workspace = Workspace(connection, self.memory)
        self.allocator: Allocator = workspace
        self.queues = Queue(connection, self.memory, workspace)
        card = f"{self.facts.name}, {self.facts.cores} compute units, {self.facts.driver}"
        families = [KernelFamily.IMAGES] * bool(self.facts.image_side)
        self.self_test = SelfTest(connection.name, card, families)

    @property
    def target(self) -> Target:
        has_images = self.self_test.allows(KernelFamily.IMAGES)
        return target_of(self.facts, bool(settings.CL_THREADS), has_images, 2 * settings.WINO.value)

    @property
    def identity(self) -> str:
        return repr(replace(self.facts, total_bytes=0))  # Some report what is free at the moment.

    def describe(self) -> str:
        facts = self.facts
        size = f"{facts.cores} compute units, {facts.total_bytes >> 20} MiB"
        flushes = ", flushes subnormals to zero" * (not facts.has_subnormals)
        return f"{facts.name}, {size}, {facts.driver}{flushes}"

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        return compile_kernel(self.connection, self.facts, self.target, kernel)

    def synchronize(self) -> None:
        self.connection.wait()
        self.memory.free_dropped()
