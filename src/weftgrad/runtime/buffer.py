"""Device memory: a caching allocator, the buffers that it gives, and their donation."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, runtime_checkable

from weftgrad.ir import watching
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
    """One device's caching allocator, with a free list for each size class.

    Fresh pages cost a fault each, which takes longer than most kernels take to fill them. A device
    runs its work in order, so a block may be reused while its last use is still queued.

    Freeing runs no Python code, since Python discards what a signal handler raises in a finalizer.
    So the allocator keeps a reference to the blocks that it lent most recently, and the next
    allocation takes back those whose buffers have died. An older block goes to the system as soon
    as its buffer dies.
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
        # Eight size classes to a power of two, so that blocks are reused even if no shape recurs.
        size = (nbytes + -nbytes % (64 if nbytes < 1024 else 1 << nbytes.bit_length() - 4)) or 64
        with _lock:
            if self._returned:
                self._take_back()
            if blocks := self._free.get(size):
                block = blocks[-1]
                del blocks[-1]  # No call between these lines, so no signal handler can run there.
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
        if watching.watcher.is_on:
            watching.watcher.allocated(allocation, self.device, block[0], nbytes)
        if size <= self.kept_bytes:
            while self._lent_bytes > self.kept_bytes and self._lent:
                oldest, _ = self._lent.popitem(last=False)[1]
                self._lent_bytes -= oldest
            self._lent[weakref.ref(allocation, self._returned.append)] = size, block
            self._lent_bytes += size
        return DeviceBuffer(allocation)

    def allocate_fresh(self, size: int, what: str = "bytes") -> Block:
        """A block that is neither counted nor cached. If memory is full, the cache is freed.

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
        """Releases the cached blocks. A GPU frees them when it is next synchronised."""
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
    """One block for a device's temporaries. Plans run one at a time, so they all share it."""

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
    """A block in use. Donation passes it from one DeviceBuffer to the next."""

    __slots__ = ("__weakref__", "allocator", "block", "is_shared", "nbytes")

    def __init__(self, allocator: Allocator, block: Block, nbytes: int) -> None:
        self.allocator, self.block, self.nbytes, self.is_shared = allocator, block, nbytes, False

    def copy(self) -> DeviceBuffer:
        copy = self.allocator.allocate(self.nbytes)
        self.allocator.raw.copy(source=self.block[0], to=copy.address, nbytes=self.nbytes)
        return copy


class DeviceBuffer:
    """An immutable value's bytes on a device. Only shared memory changes while this is held."""

    __slots__ = (
        "__weakref__",
        "_allocation",
        "address",
        "allocator",
        "is_private",
        "nbytes",
        "pending",
        "was_replaced",
    )

    moves: ClassVar[int] = 0  # While it stays the same, so does every buffer's address.

    def __init__(self, allocation: _Allocation) -> None:
        self._allocation, self.address = allocation, allocation.block[0]
        self.allocator, self.nbytes = allocation.allocator, allocation.nbytes
        # Set if the run that computes it was interrupted, or if only a packed copy of it is left.
        self.pending: Callable[[], None] | None = None  # `wait` calls it, to get the bytes.
        # A weight that no user sees. Nothing writes to it, and a packed copy may replace it, once.
        self.is_private = self.was_replaced = False

    def wait(self) -> None:
        if pending := self.pending:
            pending()

    def become(self, other: DeviceBuffer) -> None:
        """Takes on the memory of another buffer of the same size and device."""
        self._allocation, self.address, self.pending = other._allocation, other.address, None
        DeviceBuffer.moves += 1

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
    """Copy-on-write: swaps `buffers[position]` for an equal buffer that may be overwritten.

    If the list held the last reference, the memory is donated. Otherwise it is copied, and whoever
    else holds the old buffer, such as an expression not yet computed, keeps its values.
    """
    allocation, others = buffers[position]._allocation, weakref.ref(buffers[position])
    buffers[position] = None
    held = others()
    buffers[position] = held or DeviceBuffer(allocation)  # What stays, should the copy fail.
    if held or allocation.is_shared:  # Two shared inputs may overlap.
        buffers[position] = allocation.copy()


class ExportedMemory:
    """An allocation that DLPack has exported. Its address is fixed, so new values move into it."""

    def __init__(self, buffer: DeviceBuffer) -> None:
        self._allocation, self._resident = buffer._allocation, weakref.ref(buffer)
        self._allocation.is_shared = True

    def copy_in(self, new: DeviceBuffer) -> DeviceBuffer:
        """Copies a new value into the exported allocation, and gives the buffer that is there now.

        Whoever still holds the old value is moved to a copy of it.
        """
        exported, old = self._allocation, self._resident()
        if old is new:
            return new
        if old is not None:
            old.become(exported.copy())
        exported.allocator.raw.copy(
            source=new.address, to=exported.block[0], nbytes=exported.nbytes
        )
        self._resident = weakref.ref(resident := DeviceBuffer(exported))
        return resident
