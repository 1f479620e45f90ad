"""The device EMU. Its compiled code is printed kernel IR, and it has no queues."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from weftgrad.backends.emulator.launch import run_kernel
from weftgrad.backends.emulator.memory import DeviceMemory
from weftgrad.backends.emulator.targets import ASYNC_SUFFIX, IMAGE_SUFFIX, TF32_SUFFIX, VARIANTS
from weftgrad.errors import EmulationError
from weftgrad.ir.index import evaluate
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.program import Code, Program
from weftgrad.support import settings

_kernels: Recent[str, Kernel] = Recent(1024)  # By their text, to spare parsing it.


def open_backend(index: int) -> EmulatorBackend:
    return EmulatorBackend(f"EMU:{index}" if index else "EMU")


class EmulatorBackend:
    """The `Backend` of EMU. It is `Immediate`: the host interprets each launch at once."""

    queues, compilers = None, 0

    def __init__(self, device: str) -> None:
        self.memory = DeviceMemory()
        self.allocator = Allocator(device, self.memory)

    @property
    def identity(self) -> str:
        name: str = settings.EMU_TARGET.value
        for wanted, suffix in (
            (settings.HOPPER == 1, ASYNC_SUFFIX),
            (settings.ALLOW_TF32, TF32_SUFFIX),
            (settings.IMAGE, IMAGE_SUFFIX),
        ):
            if wanted and name + suffix in VARIANTS:
                name += suffix
        return name

    @property
    def target(self) -> Target:
        return VARIANTS[self.identity]

    def describe(self) -> str:
        return f"an emulator of {self.identity}"

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        """The image is the name of the target, which may have changed when the code runs."""
        source = print_kernel(kernel)
        _kernels.put(source, kernel)
        return partial(Code, source, self.identity.encode(), 0)

    def prepare(self, program: Program) -> None:
        _kernel_of(program.code)

    def launch(self, program: Program, tasks: int, arguments: Sequence[int]) -> None:
        kernel, target = _kernel_of(program.code), VARIANTS[program.code.image.decode()]
        try:
            pairs = zip(arguments, kernel.arguments, strict=False)
            values = dict(zip(kernel.variables, arguments[len(kernel.arguments) :], strict=False))
            regions = [self.memory.region(at, evaluate(b.nbytes, values)) for at, b in pairs]
        except EmulationError as error:
            raise EmulationError(f"cannot launch {kernel.name}: {error}") from None
        run_kernel(kernel, target, regions, arguments[len(regions) :])

    def recycle(self, address: int, nbytes: int) -> None:
        self.memory.region(address, nbytes).forget()

    def synchronize(self) -> None:
        """A launch returns when its work is done, so there is nothing to wait for."""


def _kernel_of(code: Code) -> Kernel:
    return _kernels.get(code.source) or _kernels.put(code.source, parse_kernel(code.source))
