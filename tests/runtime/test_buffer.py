from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from weftgrad import GlobalCounters, Tensor
from weftgrad.backends.cpu.memory import HostMemory
from weftgrad.runtime import buffer
from weftgrad.runtime.buffer import Allocator, Arena, donate_or_copy


class CountedMemory(HostMemory):
    """Counts fresh blocks, and refuses as many requests as it is told to."""

    fresh = refusals = 0

    def allocate(self, nbytes):
        if self.refusals:
            self.refusals -= 1
            raise MemoryError
        self.fresh += 1
        return super().allocate(nbytes)


@pytest.fixture
def allocator():
    yield Allocator("TEST", CountedMemory())
    GlobalCounters.mem_used_per_device.pop("TEST", None)


def contents(held):
    held.read_into(memoryview(data := bytearray(held.nbytes)))
    return bytes(data)


def test_live_buffers_are_aligned_apart_and_counted(allocator):
    held = [allocator.allocate(nbytes) for nbytes in (0, 0, 1, 64, 65, 4097)]
    assert all(b.address % 64 == 0 for b in held)
    assert len({b.address for b in held}) == len(held)
    assert GlobalCounters.mem_used_per_device["TEST"] == 4227
    held.clear()
    assert GlobalCounters.mem_used_per_device["TEST"] == 0


def test_freed_blocks_are_reused_up_to_a_limit(allocator):
    allocator.kept_bytes = 2048
    for nbytes, fresh in [(1000, 1), (1024, 1), (512, 2), (1000, 2), (4096, 3), (4096, 4)]:
        allocator.allocate(nbytes)
        assert allocator.raw.fresh == fresh
    allocator.allocate(2048)  # Keeping this one pushes out the others.
    allocator.allocate(512)
    assert allocator.raw.fresh == 6


def test_kept_blocks_are_given_up_before_memory_is_said_to_be_full(allocator):
    allocator.allocate(64)
    allocator.raw.refusals = 1
    held = [allocator.allocate(128), allocator.allocate(64)]
    assert allocator.raw.fresh == len(held) + 1
    allocator.raw.refusals = 2
    with pytest.raises(MemoryError, match="1,024 bytes on TEST"):
        allocator.allocate(1024)


def test_others_allocate_while_a_device_waits_for_memory(allocator):
    def allocate(nbytes):
        pool.submit(Tensor, np.ones(3)).result(timeout=20)
        return HostMemory().allocate(nbytes)

    allocator.raw.allocate = allocate
    with ThreadPoolExecutor(1) as pool:
        assert allocator.allocate(64).nbytes == 64


def test_claim_copies_only_what_someone_else_holds(allocator):
    regions = [allocator.from_host(memoryview(b"bytes"))]
    address = regions[0].address
    donate_or_copy(regions, 0)
    assert regions[0].address == address
    other = regions[0]
    donate_or_copy(regions, 0)
    assert regions[0].address != other.address and contents(regions[0]) == b"bytes"


def test_a_tensor_too_large_to_hold_raises_and_the_process_goes_on():
    with pytest.raises(MemoryError, match="cannot allocate"):
        Tensor.ones(1 << 30, 1 << 28).contiguous().realize()
    assert (Tensor([1, 2]) * 2).tolist() == [2, 4]


def test_the_arena_grows_at_once_and_shrinks_with_patience(allocator):
    arena = Arena(allocator)
    arena.reserve(large := 2 * buffer.KEPT_BYTES)
    for _ in range(Arena.PATIENCE):
        arena.reserve(64)
    assert arena.nbytes == large
    arena.reserve(64)
    assert arena.nbytes == 64
