"""The device EMU. Its compiled code is printed kernel IR, and a replay emulates each step."""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad import settings
from weftgrad.backends.emulator.faults import EmulationError
from weftgrad.backends.emulator.launch import run_kernel
from weftgrad.backends.emulator.memory import DeviceMemory
from weftgrad.backends.emulator.targets import TF32_SUFFIX, VARIANTS
from weftgrad.ir.kernel import Kernel
from weftgrad.ir.parser import parse_kernel
from weftgrad.ir.plan import Memory, Step
from weftgrad.ir.printer import print_kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator, Arena
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.device import Code, Program

_kernels: Recent[str, Kernel] = Recent(1024)  # By their text, to spare parsing it.


def open_backend(index: int = 0) -> EmulatorBackend:
    return EmulatorBackend(f"EMU:{index}" if index else "EMU")


class EmulatorBackend:
    def __init__(self, device: str) -> None:
        self.memory = DeviceMemory()
        self.allocator = Allocator(device, self.memory)
        self.arena = Arena(self.allocator)
        self.run_is_starting = False

    @property
    def identity(self) -> str:
        name: str = settings.EMU_TARGET.value
        has_tf32 = settings.ALLOW_TF32 and name + TF32_SUFFIX in VARIANTS
        return name + TF32_SUFFIX if has_tf32 else name

    @property
    def target(self) -> Target:
        return VARIANTS[self.identity]

    def describe(self) -> str:
        return f"an emulator of {self.identity}"

    def compile(self, kernel: Kernel) -> Code:
        """The image is the name of the target, which may have changed when the code runs."""
        source = print_kernel(kernel)
        _kernels.put(source, kernel)
        return Code(source, self.identity.encode(), 0)

    def link(
        self, programs: Sequence[Program], steps: Sequence[Step], memory: Memory, variables: int
    ) -> EmulatedPlan:
        return EmulatedPlan(self, programs, steps, memory)

    def synchronize(self) -> None:
        """A replay returns when its work is done, so there is nothing to wait for."""


class EmulatedPlan:
    def __init__(
        self,
        backend: EmulatorBackend,
        programs: Sequence[Program],
        steps: Sequence[Step],
        memory: Memory,
    ) -> None:
        self._backend, self._steps, self._memory = backend, steps, memory
        self._kernels = [_kernel_of(program.code) for program in programs]
        self._targets = [VARIANTS[program.code.image.decode()] for program in programs]

    def reserve(self) -> None:
        self._backend.arena.reserve(max(self._memory.arena_bytes, 1))  # So that it has an address.
        self._backend.run_is_starting = True

    def __call__(self, addresses: list[int], numbers: Sequence[int]) -> None:
        backend, memory = self._backend, self._memory
        starts = [*addresses, backend.arena.address]
        if backend.run_is_starting:  # Not on every call: DEBUG=2 replays a plan step by step.
            backend.run_is_starting = False
            sizes = (*memory.fresh, memory.arena_bytes)
            for start, nbytes in zip(starts[memory.inputs :], sizes, strict=True):
                backend.memory.region(start, nbytes).forget()  # It may be recycled.
        for step in self._steps:
            kernel = self._kernels[step.kernel]
            spans = [(starts[a.region] + a.offset, a.nbytes) for a in step.accesses]
            try:
                regions = [backend.memory.region(*span) for span in spans]
            except EmulationError as error:
                raise EmulationError(f"cannot launch {kernel.name}: {error}") from None
            values = [numbers[position] for position in step.variables]
            run_kernel(kernel, self._targets[step.kernel], regions, values)


def _kernel_of(code: Code) -> Kernel:
    return _kernels.get(code.source) or _kernels.put(code.source, parse_kernel(code.source))
