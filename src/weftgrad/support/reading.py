"""Reads a file by position, and fails if the file changes before the reading is over.

It uses plain reads. A mapping would show a later writer's bytes, and would kill the process with
SIGBUS if the file were cut short.
"""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Iterator
from typing import Any, Self

from weftgrad.errors import FormatError

CHUNK_BYTES = 8 << 20


def fault(name: object, cause: object) -> FormatError:
    """One line that names a file and what is wrong with it."""
    return FormatError(f"cannot read {name}: {' '.join(str(cause).split()):.300}")


class Reader:
    """A file or bytes, read by offset. Use a `with` block: its end checks that nothing changed."""

    def __init__(self, source: str | os.PathLike[str] | memoryview, name: str = "") -> None:
        """`source` is a path, or bytes in memory that errors call `name`."""
        self._file: io.BufferedReader | memoryview
        if isinstance(source, memoryview):
            self.name, self.size, self._file = name, source.nbytes, source
        else:
            self.name = os.fsdecode(source)
            if not stat.S_ISREG(os.stat(source).st_mode):  # Opening a pipe could wait for ever.
                raise self.fault("it is not a regular file")
            self._file = open(source, "rb")  # noqa: SIM115
            self.size = self._file.seek(0, io.SEEK_END)
        self.version = self._version()

    def _version(self) -> tuple[int, ...]:
        """It stays the same when the open file is renamed, replaced or deleted."""
        if isinstance(self._file, memoryview):
            return ()
        status = os.fstat(self._file.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        has_changed = self._version() != self.version
        if not isinstance(self._file, memoryview):
            self._file.close()
        if has_changed and isinstance(error, Exception | None):  # It explains any other error.
            raise self.changed() from None

    def fault(self, cause: str) -> FormatError:
        return fault(self.name, cause)

    def changed(self) -> FormatError:
        return self.fault("it changed while it was being read: try again when its writer is done")

    def check_range(self, offset: int, nbytes: int, what: str) -> None:
        if min(offset, nbytes) < 0 or offset + nbytes > self.size:
            place = f"{nbytes:,} bytes at {offset:,}, but the file has {self.size:,}"
            raise self.fault(f"it is truncated or inconsistent: {what} takes {place}")

    def read(self, offset: int, nbytes: int) -> bytes:
        """Fewer bytes if the file ends first, so a false size cannot exhaust memory."""
        if (nbytes := min(nbytes, self.size - offset)) <= 0:
            return b""
        if isinstance(self._file, memoryview):
            return bytes(self._file[offset : offset + nbytes])
        self._file.seek(offset)
        if len(data := self._file.read(nbytes)) < nbytes:
            raise self.changed()
        return data

    def read_exactly(self, offset: int, nbytes: int, what: str) -> bytes:
        self.check_range(offset, nbytes, what)
        return self.read(offset, nbytes)

    def read_into(self, offset: int, target: memoryview) -> None:
        """With no copy on the way. The range must have been checked."""
        if isinstance(self._file, memoryview):
            target[:] = self._file[offset : offset + target.nbytes]
            return
        self._file.seek(offset)
        for start in range(0, target.nbytes, CHUNK_BYTES):  # Signals are handled between chunks.
            if self._file.readinto(chunk := target[start : start + CHUNK_BYTES]) < chunk.nbytes:
                raise self.changed()

    def chunks(self, offset: int, nbytes: int) -> Iterator[bytes]:
        for start in range(0, nbytes, CHUNK_BYTES):
            yield self.read(offset + start, min(CHUNK_BYTES, nbytes - start))


class Stream(io.RawIOBase):
    """A reader's bytes up to `end` as a binary file, for the parsers that want one."""

    def __init__(self, reader: Reader, position: int = 0, end: int | None = None) -> None:
        self._reader, self._position = reader, position
        self._end = reader.size if end is None else end

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._end}
        if whence not in origins or origins[whence] + offset < 0:
            raise OSError(f"cannot seek to {offset} with whence={whence}")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self._end - self._position
        chunk = self._reader.read(
            self._position, left if size is None or size < 0 else min(size, left)
        )
        self._position += len(chunk)
        return chunk

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        chunk = self.read(len(target))
        target[: len(chunk)] = chunk
        return len(chunk)

    def peek(self, size: int) -> bytes:
        """Lets the inherited `readline` take more than a byte at a time."""
        return self._reader.read(self._position, min(1024, self._end - self._position))
