"""The emulated device's memory. Beside each byte, it records whether that was ever written."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass

import numpy as np

from weftgrad.backends.emulator.values import Array
from weftgrad.errors import EmulationError

POISON = 0xFF  # In undefined bytes: a NaN as a float, so that a result which was missed shows.
LARGEST_BLOCK = 512 << 20  # With the records of a launch, a byte may take ten of the host's.

# Each block has a range of addresses to itself, far above any that a processor maps, and never
# used again. So an address from another device, or of a freed block, is always noticed.
_RANGE = 1 << 36
_ranges = itertools.count((1 << 60) // _RANGE)


@dataclass(frozen=True, eq=False)
class Region:
    """A run of bytes, seen through arrays that share them."""

    address: int
    data: Array  # Of uint8.
    undefined: Array  # Of uint8: 1 or 0.

    @classmethod
    def of(cls, array: Array) -> Region:
        """The memory of a host array, all of it defined."""
        if not array.flags.c_contiguous:
            raise EmulationError(f"an argument must be contiguous, not of strides {array.strides}")
        return cls(0, array.reshape(-1).view(np.uint8), np.zeros(array.nbytes, np.uint8))

    def part(self, offset: int, nbytes: int) -> Region:
        if offset + nbytes > self.data.size:
            where = f"{nbytes} bytes at offset {offset}"
            raise EmulationError(f"{where} do not fit in a block of {self.data.size} bytes")
        span = slice(offset, offset + nbytes)
        return Region(self.address + offset, self.data[span], self.undefined[span])

    def forget(self) -> None:
        self.data.fill(POISON)
        self.undefined.fill(1)


class DeviceMemory:
    """The `RawMemory` of an emulated device."""

    def __init__(self) -> None:
        self._blocks: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()

    def allocate(self, nbytes: int) -> tuple[int, Region]:
        if nbytes > LARGEST_BLOCK:
            raise MemoryError(f"cannot allocate {nbytes:,} bytes in the emulator")
        number = next(_ranges)
        block = Region(number * _RANGE, np.empty(nbytes, np.uint8), np.empty(nbytes, np.uint8))
        block.forget()
        self._blocks[number] = block
        return block.address, block

    def region(self, address: int, nbytes: int) -> Region:
        number, offset = divmod(address, _RANGE)
        if (block := self._blocks.get(number)) is None:
            raise EmulationError(f"{address:#x} is not an address in this emulated device's memory")
        return block.part(offset, nbytes)

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        old, new = self.region(source, nbytes), self.region(to, nbytes)
        new.data[:], new.undefined[:] = old.data, old.undefined

    def upload(self, *, source: memoryview, to: int) -> None:
        region = self.region(to, source.nbytes)
        region.data[:], region.undefined[:] = np.frombuffer(source, np.uint8), 0

    def download(self, *, source: int, to: memoryview) -> None:
        np.frombuffer(to, np.uint8)[:] = self.region(source, to.nbytes).data
