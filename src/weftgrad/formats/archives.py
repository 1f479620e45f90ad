"""Takes a zip, tar or gzip file, and gives what is in it. Nothing is written to disk."""

from __future__ import annotations

import struct
import zlib
from typing import TYPE_CHECKING, NamedTuple

from weftgrad.formats.input import InputFile, Source
from weftgrad.ir.dtype import uint8
from weftgrad.support.reading import Stream
from weftgrad.tensor import Tensor

if TYPE_CHECKING:
    import zipfile

# A small file can unpack to more than memory holds. The larger of these two limits applies.
MOST_UNPACKED_BYTES = 256 << 20
MOST_GROWTH = 100


class Member(NamedTuple):
    """Where a member's bytes lie: in the archive itself, unless they were compressed."""

    file: InputFile
    offset: int
    nbytes: int
    crc: int | None = None  # The checksum that they should have, if that is yet to be checked.

    def read(self) -> bytes:
        return self.file.read_exactly(self.offset, self.nbytes, "a member")

    def stream(self) -> Stream:
        return Stream(self.file, self.offset, self.offset + self.nbytes)

    def verify(self, name: str) -> None:
        if self.crc is None:
            return
        self.file.check_range(self.offset, self.nbytes, "a member")
        crc = 0
        for chunk in self.file.chunks(self.offset, self.nbytes):
            crc = zlib.crc32(chunk, crc)
        if crc != self.crc:
            raise self.file.fault(f"it is damaged: the checksum of {name!r} is wrong")

    def tensor(self) -> Tensor:
        return self.file.tensor(self.offset, uint8, [self.nbytes])


def zip_extract(fn: Source, *, mmap: bool = False) -> dict[str, Tensor]:
    """The bytes of each file in a zip archive, by name. `mmap` is as in `safe_load`."""
    with InputFile.open(fn, mmap) as file:
        members = zip_members(file)
        for name, member in members.items():
            member.verify(name)
        return {name: member.tensor() for name, member in members.items()}


def tar_extract(fn: Source, *, mmap: bool = False) -> dict[str, Tensor]:
    """Like `zip_extract`, for a tar archive, which may be gzipped."""
    with InputFile.open(fn, mmap) as file:
        return {name: member.tensor() for name, member in tar_members(file).items()}


def is_zip(file: InputFile) -> bool:
    return file.has(b"PK\3\4") or file.has(b"PK\5\6")  # The second starts an empty archive.


def is_tar(file: InputFile) -> bool:
    return file.has(b"ustar", at=257)


def zip_members(file: InputFile) -> dict[str, Member]:
    import zipfile

    if not is_zip(file):
        raise file.mislabelled("a zip archive")
    errors = zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, ValueError
    with file.blamed_for(*errors, NotImplementedError):
        if not zipfile.is_zipfile(Stream(file)):
            raise file.fault("it is truncated: the directory that ends a zip archive is missing")
        with zipfile.ZipFile(Stream(file)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
            _check_growth(file, sum(entry.file_size for entry in entries))
            return {entry.filename: _zip_member(file, archive, entry) for entry in entries}


def _zip_member(file: InputFile, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Member:
    stored, deflated, encrypted = 0, 8, 1
    if entry.flag_bits & encrypted:
        raise file.fault(f"{entry.filename!r} is encrypted")
    if entry.compress_type not in (stored, deflated):
        raise file.fault(f"{entry.filename!r} is compressed by a method other than deflate")
    with archive.open(entry) as stream:  # This checks the member's own header.
        if entry.compress_type == deflated:
            data = bytearray()
            while chunk := stream.read(1 << 20):
                data += chunk
            return Member(InputFile(memoryview(data), file.name), 0, len(data))
    # That header has 30 bytes, and then a name and an extra field, whose lengths it ends with.
    lengths = struct.unpack("<2H", file.read(entry.header_offset + 26, 4))
    return Member(file, entry.header_offset + 30 + sum(lengths), entry.file_size, entry.CRC)


def tar_members(file: InputFile) -> dict[str, Member]:
    """Folders, symbolic links and devices hold no bytes, and are left out."""
    import tarfile

    file, members = gunzipped(file), dict[str, Member]()
    if not is_tar(file) and any(file.read(0, tarfile.BLOCKSIZE)):
        raise file.mislabelled("a tar archive")
    errors = tarfile.TarError, OSError, ValueError, KeyError, RecursionError
    with file.blamed_for(*errors), tarfile.TarFile(fileobj=Stream(file)) as archive:
        for entry in archive:
            if entry.issparse():
                raise file.fault(f"{entry.name!r} is stored as a sparse file")
            file.check_range(entry.offset_data, entry.size, repr(entry.name))
            if entry.islnk():
                members[entry.name] = members[entry.linkname]
            elif entry.isfile():
                members[entry.name] = Member(file, entry.offset_data, entry.size)
        # tarfile takes a header that is missing or damaged for the end, which is a block of zeros.
        if any(file.read_exactly(archive.offset, tarfile.BLOCKSIZE, "the next header")):
            raise file.fault(f"it is damaged: there is no valid header at {archive.offset:,}")
    return members


def gunzipped(file: InputFile) -> InputFile:
    """The file itself if it is not gzipped. Its name is no guide: browsers unpack downloads."""
    import gzip

    if not file.has(b"\x1f\x8b"):
        return file
    data = bytearray()
    with file.blamed_for(OSError, EOFError, zlib.error), gzip.open(Stream(file)) as stream:
        while chunk := stream.read(1 << 20):
            data += chunk
            _check_growth(file, len(data))
    return InputFile(memoryview(data), file.name)


def _check_growth(file: InputFile, unpacked: int) -> None:
    if unpacked > (limit := max(MOST_UNPACKED_BYTES, MOST_GROWTH * file.size)):
        raise file.fault(f"it unpacks to more than {limit:,} bytes, the limit for its size")
