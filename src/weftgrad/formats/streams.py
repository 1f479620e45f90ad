"""Bytes in memory as a binary file, for the readers that want one."""

from __future__ import annotations

import io
import re
from typing import Any

from weftgrad.formats.mapping import bytes_of
from weftgrad.tensor import Tensor


class MemoryIO(io.RawIOBase):
    """Unlike BytesIO it makes no copy, and unlike a real file it allocates only what it gives."""

    def __init__(self, data: memoryview, position: int = 0) -> None:
        self._data, self._position = data, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}
        if whence not in origins or origins[whence] + offset < 0:
            raise OSError(f"cannot seek to {offset} with whence={whence}")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = None if size is None or size < 0 else self._position + size
        chunk = bytes(self._data[self._position : stop])
        self._position += len(chunk)
        return chunk

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        chunk = self.read(len(target))
        target[: len(chunk)] = chunk
        return len(chunk)

    def readline(self, size: int | None = -1) -> bytes:
        rest = self._data[self._position :][: None if size is None or size < 0 else size]
        newline = re.search(b"\n", rest)
        return self.read(newline.end() if newline else len(rest))


class TensorIO(MemoryIO):
    """A vector of uint8 as a seekable, read-only file. It holds the values that it has now."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(bytes_of(tensor))
