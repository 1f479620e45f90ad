"""One NVIDIA GPU: what the compiler may know of it, and how kernels get onto it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from cuda.bindings import driver as cu

from weftgrad.backends.cuda import tensor_maps
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.backends.cuda.driver import STREAM, Context, call
from weftgrad.backends.cuda.function import Function
from weftgrad.backends.cuda.memory import DeviceMemory
from weftgrad.backends.cuda.nccl import Communicator, unique_id
from weftgrad.backends.cuda.queues import CudaQueues
from weftgrad.backends.nvidia import AMPERE, HOPPER, TURING, matrix_instructions
from weftgrad.codegen.render.c.dialects import CUDA
from weftgrad.codegen.render.c.kernel import render
from weftgrad.codegen.render.entry import block_size, entry_of
from weftgrad.codegen.render.lanes import ALIGNMENT
from weftgrad.errors import CompilerError, DeviceError
from weftgrad.ir.kernel.asynchronous import shared_layout
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target, Threads
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.program import Code
from weftgrad.support import settings


def target_of(attribute: Callable[[str], int], capability: int, allow_tf32: bool) -> Target:
    threads = Threads(
        warp=attribute("WARP_SIZE"),
        most_per_task=attribute("MAX_THREADS_PER_BLOCK"),
        most_tasks=attribute("MAX_GRID_DIM_X"),
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )
    return Target(
        vector_bytes=ALIGNMENT,
        vector_registers=255,
        cores=attribute("MULTIPROCESSOR_COUNT"),
        l1_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        masked_memory=True,
        converts_float16=True,
        threads=threads,
        matrix=matrix_instructions(capability, allow_tf32),
    )


class CudaBackend:
    """The `Backend` of one NVIDIA GPU. It is also an `Accelerator`, and `Networked` by NCCL."""

    queues = CudaQueues()
    compilers = os.cpu_count() or 1

    def __init__(self, index: int) -> None:
        self.context = context = Context(index)
        self._name = call(cu.cuDeviceGetName, 256, context.device).split(b"\0")[0].decode()
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        if (capability := 10 * major + minor) < TURING:
            raise DeviceError(f"{self._name} is sm_{capability}, and weftgrad needs sm_{TURING}")
        self._compilers = Compiler(capability), Compiler(capability, capability == HOPPER)
        self.driver_version = divmod(call(cu.cuDriverGetVersion) // 10, 100)
        if self.driver_version[0] < self.compiler.version[0]:
            have, need = "{}.{}".format(*self.driver_version), self.compiler.version[0]
            raise DeviceError(f"NVIDIA's driver is for CUDA {have}, and NVRTC needs CUDA {need}")
        plain = [target_of(context.attribute, capability, tf32) for tf32 in (False, True)]
        newer = [target.asynchronous(capability == HOPPER) for target in plain]
        self._targets = plain, newer if capability >= AMPERE else plain
        self._total_bytes: int = call(cu.cuDeviceTotalMem, context.device)

        context.retain()
        memory = DeviceMemory(context, self._total_bytes)
        # Allocating and freeing wait for the GPU, so much more is kept than on a CPU.
        self.allocator = Allocator(context.name, memory, kept_bytes=self._total_bytes // 2)
        self.queues.contexts[context.name] = context

    @property
    def target(self) -> Target:
        return self._targets[settings.HOPPER.value][settings.ALLOW_TF32.value]

    @property
    def compiler(self) -> Compiler:
        return self._compilers[settings.HOPPER.value]

    @property
    def identity(self) -> str:
        return self.compiler.describe()

    def describe(self) -> str:
        card = f"{self._name}, {self.target.cores} multiprocessors, {self._total_bytes >> 20} MiB"
        driver = "driver for CUDA {}.{}".format(*self.driver_version)
        others = f" (one of {self.context.gpus} GPUs)" * (self.context.gpus > 1)
        return f"{card}, {driver}, {self.compiler.describe()}{others}"

    # ---- Compiling ----

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        limits, threads, shared = self.target.threads, block_size(kernel), shared_layout(kernel)[1]
        assert limits is not None
        if threads > limits.most_per_task or shared > limits.shared_bytes:
            raise CompilerError(
                f"{kernel.name} takes {threads} threads and {shared} bytes of shared memory, but "
                f"{self._name} has {limits.most_per_task} and {limits.shared_bytes}"
            )
        source, entry = render(kernel, CUDA), entry_of(kernel)
        compiler, maps = self.compiler, tensor_maps.describe(kernel)  # Settings are this thread's.
        return lambda: Code(
            source, compiler.image(source, entry), shared, entry, threads, maps=maps
        )

    def assembly(self, code: Code) -> str:
        return self.compiler.ptx(code.source, code.entry)

    # ---- Running ----

    def load(self, image: bytes | str, name: str, shared_bytes: int = 0) -> Function:
        """The kernel `name` of a cubin or of PTX. Its launches get this much dynamic memory."""
        return Function(self.context, image, name, shared_bytes)

    def synchronize(self) -> None:
        with self.context:
            self.context.wait()

    def hand_over(self, stream: int) -> None:
        if stream != int(STREAM):
            with LOCK:
                self.context.order(first=STREAM, then=cu.CUstream(stream))

    def on_stream(self, stream: int) -> AbstractContextManager[None]:
        is_ours = stream in (0, int(STREAM))
        return nullcontext() if is_ours else self.context.on_stream(cu.CUstream(stream))

    # ---- With other processes ----

    def invitation(self) -> bytes:
        return unique_id()

    def join(self, invitation: bytes, rank: int, size: int) -> Communicator:
        return Communicator(self.context, invitation, rank, size)
