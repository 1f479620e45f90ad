"""The interface of a back end. It sees kernels, bytes and commands, never tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.commands import Batch
from weftgrad.runtime.linking import Table
from weftgrad.runtime.program import Code, Program

if TYPE_CHECKING:
    from weftgrad.runtime.self_test import SelfTest


class AbsentError(DeviceError):
    """There is no such card, or no driver or library through which to look for it."""


class Link(Protocol):
    """A batch, encoded once for its devices and submitted many times, like a CUDA graph."""

    def reserve(self) -> None:
        """Does what may fail without harm, such as making room for the run that follows."""

    def submit(self, entries: list[int]) -> float | None:
        """Starts a run with these relocations. Gives its seconds, if the host cannot time it."""

    def timestamps(self) -> list[float]:
        """Waits for the last run, and gives its times as `time.perf_counter` would have."""


class Queues(Protocol):
    """The command queues of a family of devices, which reach each other's memory and counters."""

    has_copy_queue: bool  # Without one, a copy is a kernel.
    holds_the_host: bool  # `submit` returns only when the work is done, so batches are kept short.

    def link(self, batch: Batch, table: Table) -> Link: ...


@runtime_checkable
class Looping(Protocol):
    """What Queues add if a batch may hold a Repeat and its End. Otherwise the host drives those."""

    pause_seconds: float  # A loop returns to Python this often, for signals: see `Table.resume`.


class Compiler(Protocol):
    """The half of a back end that needs no device."""

    @property
    def compilers(self) -> int:
        """How many kernels it can compile at once while Python goes on. It may be 0."""

    @property
    def target(self) -> Target: ...

    @property
    def identity(self) -> str:
        """All that compiled code depends on, besides the kernel and weftgrad's own source."""

    def compile(self, kernel: Kernel) -> Callable[[], Code]:
        """Renders the kernel. What it gives runs the native compiler, maybe in another thread."""


class Backend(Compiler, Protocol):
    """One device."""

    allocator: Allocator

    @property
    def queues(self) -> Queues | None:
        """None for a device that is `Immediate`."""

    def describe(self) -> str: ...

    def synchronize(self) -> None: ...


@runtime_checkable
class Immediate(Protocol):
    """What a back end without queues adds. The host runs its kernels one by one."""

    def prepare(self, program: Program) -> None:
        """Does what the first launch would otherwise, so that this is not timed as a part of it."""

    def launch(self, program: Program, tasks: int, arguments: Sequence[int]) -> None:
        """The arguments are the buffers' addresses, then the variables."""

    def recycle(self, address: int, nbytes: int) -> None:
        """Tells it that a plan is about to use these bytes, which are undefined until then."""


@runtime_checkable
class Preloading(Protocol):
    """What a back end adds if it can load code while another thread uses the device."""

    def preload(self, program: Program) -> None:
        """Spares the first run that work, which it would do with the devices' lock held."""


@runtime_checkable
class SelfTesting(Protocol):
    """What a back end adds if it must pass a self-test. Until then, it leaves the card alone."""

    self_test: SelfTest

    def synchronize(self) -> None: ...


@runtime_checkable
class Accelerator(Protocol):
    """What a back end adds if other libraries queue work on it too."""

    def assembly(self, code: Code) -> str: ...

    def hand_over(self, stream: int) -> None:
        """Makes another library's stream wait for all that has been queued."""


@runtime_checkable
class Streamed(Protocol):
    """What a back end adds if it can queue its work on another library's stream."""

    def on_stream(self, stream: int) -> AbstractContextManager[None]:
        """For this thread, which holds the devices' lock throughout."""


class Channel(Protocol):
    """A communicator, which joins one device in each process of a job."""

    def all_reduce(self, source: int, to: int, count: int, dtype: str) -> None: ...

    def broadcast(self, source: int, to: int, nbytes: int, root: int) -> None: ...


@runtime_checkable
class Networked(Protocol):
    """What a back end adds if its memory can reach other processes without passing the host."""

    def invitation(self) -> bytes:
        """A unique id, as in NCCL, that one process makes for all of them to `join`."""

    def join(self, invitation: bytes, rank: int, size: int) -> Channel: ...
