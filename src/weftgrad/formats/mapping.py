"""A file's bytes in memory, read only as they are used, and tensors over parts of them."""

from __future__ import annotations

import math
import mmap
import os
import stat
from collections.abc import Sequence

import numpy as np

from weftgrad.errors import DTypeError, FormatError
from weftgrad.graph.primitives import Hole
from weftgrad.ir.dtype import DType, uint8
from weftgrad.runtime.buffer import Mapped
from weftgrad.runtime.device import Device
from weftgrad.tensor import Tensor
from weftgrad.tensor.record import stored

Source = str | os.PathLike[str] | Tensor
_LFS_POINTER = b"version https://git-lfs"


class MappedFile:
    """The mapping is private: a write to one of its tensors never reaches the file."""

    def __init__(self, source: Source) -> None:
        """`source` is a path, or a vector of uint8 with a file's bytes."""
        self._mapping: mmap.mmap | None = None
        if isinstance(source, Tensor):
            if source.dtype is not uint8 or source.ndim != 1:
                raise DTypeError(f"a file's bytes are a vector of uint8, not {source}")
            self.name, self.data = "the tensor's bytes", memoryview(source.numpy().data)
        else:
            self.name = os.fspath(source)
            if not stat.S_ISREG(os.stat(source).st_mode):  # Opening a pipe could wait for ever.
                raise self.fault("it is not a regular file")
            with open(source, "rb") as file:
                if os.fstat(file.fileno()).st_size:
                    self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self.data = memoryview(self._mapping or b"")
        if not self.data.nbytes:
            raise self.fault("it is empty")
        if self.data[: len(_LFS_POINTER)] == _LFS_POINTER:
            raise self.fault("it is a Git LFS pointer, and not the file itself: run `git lfs pull`")

    def fault(self, cause: str) -> FormatError:
        return FormatError(f"cannot read {self.name}: {' '.join(cause.split()):.300}")

    def tensor(
        self, offset: int, dtype: DType, shape: Sequence[int], device: str | None = None
    ) -> Tensor:
        """On a CPU it lies in the mapping itself, so no two may be made of the same bytes."""
        nbytes, device = math.prod(shape) * dtype.itemsize, Device.canonicalize(device)
        if min([offset, *shape]) < 0 or offset + nbytes > self.data.nbytes:
            place = f"{nbytes:,} bytes at {offset:,}, but the file has {self.data.nbytes:,}"
            raise self.fault(f"it is truncated or inconsistent: a tensor takes {place}")
        part, allocator = self.data[offset : offset + nbytes], Device[device].allocator
        address = np.frombuffer(part, np.uint8).ctypes.data
        if nbytes and isinstance(allocator.raw, Mapped) and address % dtype.itemsize == 0:
            buffer = allocator.adopt(address, nbytes, part)
        else:
            buffer = allocator.from_host(part)
            self._forget(offset, offset + nbytes)
        return Tensor._of(stored(buffer, Hole(dtype, tuple(shape))), device)

    def _forget(self, start: int, stop: int) -> None:
        """Lets go of the pages that were copied, so that a model is not in memory twice."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if self._mapping is not None and start < stop:
            self._mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)
