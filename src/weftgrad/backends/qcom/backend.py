"""The device QCOM: what the compiler may know of it, its memory and its queue."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from weftgrad.backends.qcom.chips import Chip
from weftgrad.backends.qcom.compiler import Compiler
from weftgrad.backends.qcom.kgsl import Kgsl
from weftgrad.backends.qcom.launch import MOST_GROUPS, MOST_SHARED_BYTES
from weftgrad.backends.qcom.memory import SharedMemory
from weftgrad.backends.qcom.queues import AdrenoQueues
from weftgrad.backends.qcom.ring import Ring
from weftgrad.backends.qcom.system import System
from weftgrad.backends.qcom.textures import IMAGES, Layout
from weftgrad.codegen.render.c import opencl
from weftgrad.codegen.render.entry import block_size, entry_of
from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.images import Image
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target, Threads
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.program import Code
from weftgrad.support import settings

# Shuffles go through shared memory, so a warp need not be a wave. A row is reduced by at most a
# warp of warps, and larger groups than that would leave each thread few registers.
WARP, GROUP = 16, 256


@cache
def target_of(chip: Chip, wants_images: bool) -> Target:
    shared_bytes = MOST_SHARED_BYTES - opencl.EXCHANGE_BYTES * GROUP
    return Target(
        vector_bytes=16,
        vector_registers=4 * (chip.registers * 128 // GROUP),
        cores=chip.cores,
        l1_bytes=16 << 10,  # The sizes of the caches are guesses.
        l2_bytes=128 << 10,
        masked_memory=True,
        converts_float16=True,
        threads=Threads(WARP, GROUP, MOST_GROUPS, shared_bytes, has_float64=False),
        images=IMAGES if wants_images else None,
    )


class QcomBackend:
    """The `Backend` of an Adreno GPU, through the KGSL kernel driver."""

    compilers = 1

    def __init__(self, system: System, open_compiler: Callable[[], Compiler]) -> None:
        self._kgsl = kgsl = Kgsl(system)  # First, so that other machines load no OpenCL library.
        try:
            self._compiler = open_compiler()
            memory = SharedMemory(kgsl, ring := Ring(kgsl))
            self.allocator = Allocator("QCOM", memory)
            self.queues = AdrenoQueues(kgsl, ring, memory, self.allocator)
        except BaseException:
            kgsl.close()
            raise
        self.identity = f"Adreno {kgsl.chip.model}, compiler of {self._compiler.version}"

    @property
    def target(self) -> Target:
        return target_of(self._kgsl.chip, bool(settings.IMAGE))

    def describe(self) -> str:
        return f"{self.identity}, through KGSL"

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        self._kgsl.check()
        if opencl.has_float64(kernel):
            raise DeviceError(f"{kernel.name} needs float64, which Adreno lacks. Use float32.")
        if opencl.has_long_atomics(kernel) and opencl.LONG_ATOMICS not in self._compiler.extensions:
            raise DeviceError(f"{kernel.name} needs 64-bit atomics, which this Adreno lacks")
        # In the binary the name is padded to 4 bytes, and we do not know if its closing 0 counts.
        # That matters only if 4 divides its length.
        if len(entry_of(kernel)) % 4 == 0:
            kernel = kernel.replace(name=kernel.name + "x")
        source = opencl.render(kernel, self.target)
        entry, threads = entry_of(kernel), block_size(kernel)
        maps = [(i, *Layout.of(x)) for i, x in enumerate(kernel.arguments) if isinstance(x, Image)]
        return lambda: Code(source, self._compiler.compile(source), 0, entry, threads, maps=maps)

    def synchronize(self) -> None:
        self.queues.synchronize()
