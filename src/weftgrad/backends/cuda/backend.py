"""One NVIDIA GPU: what the compiler may know of it, and how kernels get onto it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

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
from weftgrad.runtime.self_test import KernelFamily, SelfTest
from weftgrad.support import settings, system


def _plain_target(attribute: Callable[[str], int]) -> Target:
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
    )


def _families(capability: int) -> list[KernelFamily]:
    families = [KernelFamily.GRAPHS, KernelFamily.MATRIX]
    if capability >= AMPERE:
        families.append(KernelFamily.ASYNC_COPIES)
    if capability == HOPPER:  # Later cards have no wgmma.
        families += [KernelFamily.WARPGROUP_PRODUCTS, KernelFamily.WARPGROUP_ATTENTION]
    return families


class CudaBackend:
    """The `Backend` of one NVIDIA GPU. It is also an `Accelerator`, and `Networked` by NCCL."""

    queues = CudaQueues()
    compilers = os.cpu_count() or 1

    def __init__(self, index: int) -> None:
        self.context = context = Context(index, lambda: self.self_test.allows(KernelFamily.GRAPHS))
        self._name = call(cu.cuDeviceGetName, 256, context.device).split(b"\0")[0].decode()
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        if (capability := 10 * major + minor) < TURING:
            raise DeviceError(f"{self._name} is sm_{capability}, and weftgrad needs sm_{TURING}")
        self._capability, self.compiler = capability, Compiler(capability, capability == HOPPER)
        self.driver_version = divmod(call(cu.cuDriverGetVersion) // 10, 100)
        if self.driver_version[0] < self.compiler.version[0]:
            have, need = "{}.{}".format(*self.driver_version), self.compiler.version[0]
            cure = "Update the driver" + ", or use the extra `cuda12`" * (have.startswith("12."))
            raise DeviceError(
                f"{self._name} has a driver for CUDA {have}, and NVRTC needs CUDA {need}. {cure}"
            )
        self._plain = _plain_target(context.attribute)
        self._total_bytes: int = call(cu.cuDeviceTotalMem, context.device)
        serial = call(cu.cuDeviceGetUuid, context.device).bytes.hex()
        self.self_test = SelfTest(context.name, self._card(), _families(capability), serial)

        memory = DeviceMemory(context, self._total_bytes)
        # Allocating and freeing wait for the GPU, so much more is kept than on a CPU.
        self.allocator = Allocator(context.name, memory, kept_bytes=self._total_bytes // 2)
        self.queues.contexts[context.name] = context

    @property
    def target(self) -> Target:
        allows, target = self.self_test.allows, self._plain
        if not allows(KernelFamily.MATRIX):
            return target
        instructions = matrix_instructions(self._capability, bool(settings.ALLOW_TF32))
        target = replace(target, matrix=instructions)
        if not allows(KernelFamily.ASYNC_COPIES):
            return target
        products, attention = KernelFamily.WARPGROUP_PRODUCTS, KernelFamily.WARPGROUP_ATTENTION
        return target.asynchronous(allows(products), allows(attention))

    @property
    def identity(self) -> str:
        return self.compiler.describe()

    def describe(self) -> str:
        return self._card() + f" (one of {self.context.gpus} GPUs)" * (self.context.gpus > 1)

    def _card(self) -> str:
        card = f"{self._name}, {self._plain.cores} multiprocessors, {self._total_bytes >> 20} MiB"
        driver = " ".join(filter(None, ["driver", system.nvidia_driver_release()]))
        major, minor = self.driver_version
        return f"{card}, {driver} for CUDA {major}.{minor}, {self.compiler.describe()}"

    # ---- Compiling ----

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        limits, threads, shared = self._plain.threads, block_size(kernel), shared_layout(kernel)[1]
        assert limits is not None
        if threads > limits.most_per_task or shared > limits.shared_bytes:
            raise CompilerError(
                f"{kernel.name} takes {threads} threads and {shared} bytes of shared memory, but "
                f"{self._name} has {limits.most_per_task} and {limits.shared_bytes}"
            )
        source, entry, maps = render(kernel, CUDA), entry_of(kernel), tensor_maps.describe(kernel)
        return lambda: Code(
            source, self.compiler.image(source, entry), shared, entry, threads, maps=maps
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
