"""Device memory: an allocator that keeps freed blocks for reuse, and the buffers that hold them."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from weftgrad.ir.plan import Placement
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.support.locks import lock_that_forks_reset

Block = tuple[int, Any]  # An address and its owner.

KEPT_BYTES = 256 << 20  # Freed memory beyond this goes back to the system, oldest sizes first.
_lock = lock_that_forks_reset()  # Reentrant: a signal's handler may allocate in it.


class RawMemory(Protocol):
    """What a back end provides. A block is freed when its owner object is dropped."""

    def allocate(self, nbytes: int) -> Block:
        """The address of a new block, aligned to 64 bytes, and its owner."""

    def copy(self, *, source: int, to: int, nbytes: int) -> None: ...

    def upload(self, *, source: memoryview, to: int) -> None: ...

    def download(self, *, source: int, to: memoryview) -> None: ...


@runtime_checkable
class Mapped(Protocol):
    """What memory adds if the host can address it."""

    def view(self, address: int, nbytes: int) -> memoryview: ...


class Allocator:
    """Fresh pages cost a fault each, which takes longer than most kernels take to fill them.

    A device runs its work in order, so a block may be reused while its last use is still queued.

    Freeing runs no Python code, since Python discards what a signal's handler raises in a
    finalizer. So the most recent blocks are held from the start, and taken back at the next
    allocation. An older one goes to the system as soon as its buffer dies.
    """

    def __init__(self, device: str, raw: RawMemory, kept_bytes: int = KEPT_BYTES) -> None:
        self.device, self.raw, self.kept_bytes = device, raw, kept_bytes
        self._free: dict[int, list[Block]] = {}  # By size.
        self._lent: OrderedDict[weakref.ref[_Allocation], tuple[int, Block]] = OrderedDict()
        self._returned: list[weakref.ref[_Allocation]] = []
        self._free_bytes = self._lent_bytes = 0
        self.arena = Arena(self)
        self.placement = Placement((device,))

    def allocate(self, nbytes: int) -> DeviceBuffer:
        # Eight sizes to an octave, so that blocks are reused even if no shape comes twice.
        size = (nbytes + -nbytes % (64 if nbytes < 1024 else 1 << nbytes.bit_length() - 4)) or 64
        with _lock:
            if self._returned:
                self._take_back()
            if blocks := self._free.get(size):
                block = blocks[-1]
                del blocks[-1]  # No call comes between these lines, so no signal's handler does.
                self._free_bytes -= size
                if not blocks:
                    del self._free[size]
                return self._lend(block, size, nbytes)
        block = self.allocate_fresh(size)
        with _lock:
            return self._lend(block, size, nbytes)

    def _lend(self, block: Block, size: int, nbytes: int) -> DeviceBuffer:
        allocation = _Allocation(self, block, nbytes)
        GlobalCounters._count_memory(allocation, self.device, nbytes)
        if size <= self.kept_bytes:
            while self._lent_bytes > self.kept_bytes and self._lent:
                oldest, _ = self._lent.popitem(last=False)[1]
                self._lent_bytes -= oldest
            self._lent[weakref.ref(allocation, self._returned.append)] = size, block
            self._lent_bytes += size
        return DeviceBuffer(allocation)

    def allocate_fresh(self, size: int, what: str = "bytes") -> Block:
        """A block that is neither counted nor kept. If memory is full, those kept make room.

        The lock must not be held: a device may wait here for a run, which allocates too.
        """
        for _ in range(2):
            try:
                return self.raw.allocate(size)
            except MemoryError:
                self.free_cache()
        raise MemoryError(f"cannot allocate {size:,} {what} on {self.device}")

    def _take_back(self) -> None:
        while self._returned:
            reference = self._returned[-1]
            del self._returned[-1]
            if lent := self._lent.pop(reference, None):
                size, block = lent
                self._lent_bytes -= size
                self._free_bytes += size
                self._free.setdefault(size, []).append(block)
                if self._free_bytes > self.kept_bytes:
                    self._trim(self.kept_bytes)

    def free_cache(self) -> None:
        """Lets go of the blocks that are kept. A GPU frees them when it is next waited for."""
        with _lock:
            self._take_back()
            self._trim(0)

    def _trim(self, most: int) -> None:
        for size in list(self._free):
            if self._free_bytes > most:
                self._free_bytes -= size * len(self._free.pop(size, ()))

    def borrow(self, address: int, nbytes: int, owner: Any) -> DeviceBuffer:
        """Another library's memory, which stays valid for as long as `owner` lives."""
        allocation = _Allocation(self, (address, owner), nbytes)
        allocation.is_shared = True
        return DeviceBuffer(allocation)

    def adopt(self, address: int, nbytes: int, owner: Any) -> DeviceBuffer:
        """Memory from elsewhere that nobody else uses, such as a private mapping of a file."""
        return DeviceBuffer(_Allocation(self, (address, owner), nbytes))

    def from_host(self, data: memoryview) -> DeviceBuffer:
        buffer = self.allocate(data.nbytes)
        self.raw.upload(source=data, to=buffer.address)
        return buffer


class Arena:
    """A device's temporaries. Plans run one at a time, so they all share it."""

    PATIENCE = 100  # Runs in a row that leave most of a large arena idle, before it shrinks.

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self.nbytes, self.address, self._block, self._idle = 0, 0, None, 0

    def reserve(self, nbytes: int) -> None:
        if nbytes <= self.nbytes <= self._allocator.kept_bytes:
            return
        self._idle = self._idle + 1 if self.nbytes > self._allocator.kept_bytes + 2 * nbytes else 0
        if nbytes > self.nbytes or self._idle > self.PATIENCE:
            self.nbytes, self._block = 0, None
            block = self._allocator.allocate_fresh(nbytes, "bytes of temporaries")
            (self.address, self._block), self.nbytes = block, nbytes

    def give_up(self) -> Any:
        """The owner of its memory, for a run that stopped halfway. The next run gets new memory."""
        block, self._block, self.nbytes = self._block, None, 0
        return block


class _Allocation:
    __slots__ = ("__weakref__", "allocator", "block", "is_shared", "nbytes")

    def __init__(self, allocator: Allocator, block: Block, nbytes: int) -> None:
        self.allocator, self.block, self.nbytes, self.is_shared = allocator, block, nbytes, False

    def copy(self) -> DeviceBuffer:
        copy = self.allocator.allocate(self.nbytes)
        self.allocator.raw.copy(source=self.block[0], to=copy.address, nbytes=self.nbytes)
        return copy


class DeviceBuffer:
    """Bytes on a device. Unless shared, they do not change while anyone holds this object."""

    __slots__ = ("__weakref__", "_allocation", "address", "allocator", "nbytes", "pending")

    def __init__(self, allocation: _Allocation) -> None:
        self._allocation, self.address = allocation, allocation.block[0]
        self.allocator, self.nbytes = allocation.allocator, allocation.nbytes
        # Set if the run that computes it has stopped. Call it, by `wait`, before using the bytes.
        self.pending: Callable[[], None] | None = None

    def wait(self) -> None:
        if pending := self.pending:
            pending()

    def become(self, other: DeviceBuffer) -> None:
        """Takes on the memory of another buffer of the same size and device."""
        self._allocation, self.address, self.pending = other._allocation, other.address, None

    @property
    def parts(self) -> tuple[DeviceBuffer, ...]:
        return (self,)

    @property
    def placement(self) -> Placement:
        return self.allocator.placement

    @property
    def is_shared(self) -> bool:
        """Whether another library sees this memory, and may write to it."""
        return self._allocation.is_shared

    def read_into(self, host: memoryview) -> None:
        self.wait()
        self.allocator.raw.download(source=self.address, to=host)


class Sharded:
    """A tensor's buffers on several devices."""

    __slots__ = ("parts", "placement")

    def __init__(self, parts: tuple[DeviceBuffer, ...], placement: Placement) -> None:
        self.parts, self.placement = parts, placement

    @property
    def pending(self) -> Callable[[], None] | None:
        return self.parts[0].pending  # One run computes them all.


Stored = DeviceBuffer | Sharded


def donate_or_copy(buffers: list[Any], position: int) -> None:
    """Swaps `buffers[position]` for a buffer with the same bytes that may be overwritten.

    If the list held the last reference, that is the same memory. Otherwise it is a copy, and
    whoever else holds the old buffer, such as an expression not yet computed, keeps its values.
    """
    allocation, others = buffers[position]._allocation, weakref.ref(buffers[position])
    buffers[position] = None
    held = others()
    buffers[position] = held or DeviceBuffer(allocation)  # What stays, should the copy fail.
    if held or allocation.is_shared:  # Two shared inputs may overlap.
        buffers[position] = allocation.copy()


class ExportedMemory:
    """Memory at a fixed address that another library sees, and that each new value is moved to."""

    def __init__(self, buffer: DeviceBuffer) -> None:
        self._allocation, self._resident = buffer._allocation, weakref.ref(buffer)
        self._allocation.is_shared = True

    def copy_in(self, new: DeviceBuffer) -> DeviceBuffer:
        """Gives the same bytes at home. Whoever still holds the old ones gets a copy of them."""
        home, old = self._allocation, self._resident()
        if old is new:
            return new
        if old is not None:
            old.become(home.copy())
        home.allocator.raw.copy(source=new.address, to=home.block[0], nbytes=home.nbytes)
        self._resident = weakref.ref(resident := DeviceBuffer(home))
        return resident
