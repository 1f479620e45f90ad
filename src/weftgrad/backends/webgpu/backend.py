"""One adapter: what the compiler may know of it, its memory and its queue."""

from __future__ import annotations

from collections.abc import Callable

from weftgrad.backends.webgpu.gpu import Gpu
from weftgrad.backends.webgpu.memory import Memory
from weftgrad.backends.webgpu.queue import Queue
from weftgrad.backends.webgpu.shaders import compile_kernel, target_of
from weftgrad.backends.webgpu.submission import Supplies
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.program import Code


class WebGpuBackend:
    """The `Backend` of one WebGPU adapter."""

    compilers = 0  # The driver compiles a kernel only when a batch is linked.

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.target = gpu, target_of(gpu)
        largest = gpu.limits["max-storage-buffer-binding-size"]
        self.identity = (
            f"WGSL with {gpu.features} and bindings of {largest} on {gpu.info['device']}"
        )
        self._memory = Memory(supplies := Supplies(gpu))
        self.allocator = Allocator(gpu.name, self._memory)
        self.queues = Queue(supplies, self._memory)

    def describe(self) -> str:
        info, limits = self.gpu.info, self.gpu.limits
        largest = limits["max-storage-buffer-binding-size"] >> 20
        bindings = f"{self.target.most_buffers} bindings of {largest} MiB"
        return ", ".join([info["device"], info["backend_type"], bindings, *self.gpu.features])

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        code = compile_kernel(kernel, self.gpu)
        return lambda: code

    def synchronize(self) -> None:
        self._memory.free_dropped()
        self.gpu.wait()
