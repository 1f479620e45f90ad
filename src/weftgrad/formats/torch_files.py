"""Takes a file that `torch.save` wrote, and gives what was saved.

Each of PyTorch's three formats has a pickle that describes the objects, and refers to storages
whose bytes lie elsewhere in the file. They differ in how those are found.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from weftgrad.formats import archives, pickles, torch_tensors
from weftgrad.formats.input import InputFile
from weftgrad.formats.torch_tensors import TorchStorage
from weftgrad.ir.dtype import DType
from weftgrad.support.reading import Stream

_KNOWN = pickles.PLAIN_DATA | torch_tensors.NAMES
_MAGIC = 0x1950A86A20F9469CFC6C  # The first pickle of a legacy file.


def read(file: InputFile) -> Any:
    with file.blamed_for(*pickles.ERRORS, struct.error):
        if archives.is_zip(file):
            return _read_zip(file)
        if archives.is_tar(file):
            return _read_tar(file)
        head = file.read(0, 32)
        if _MAGIC.to_bytes(10, "little") in head or str(_MAGIC).encode() in head:
            return _read_legacy(file)
    if head.startswith(b"\x80") and head[4:9] != b"\0\0\0\0{":
        raise file.fault("it is a plain pickle, and torch.save did not write it")
    raise file.mislabelled("a PyTorch file")


def _build(file: InputFile, tree: Any, resolve: Callable[[Any], Any] | None = None) -> Any:
    return pickles.build(file, tree, _KNOWN, resolve)


def _read_zip(file: InputFile) -> Any:
    """Since torch 1.6. One folder holds data.pkl, and data/KEY for each storage."""
    members = {name.partition("/")[2]: m for name, m in archives.zip_members(file).items()}
    if "data.pkl" not in members:
        raise file.fault("it is a zip archive, but torch.save did not write it: it has no data.pkl")
    if "constants.pkl" in members:
        raise file.fault("it is a TorchScript program: save its state_dict() with torch.save")
    if "byteorder" in members and members["byteorder"].read() != b"little":
        raise file.fault("it was saved on a big-endian machine")
    storages: dict[tuple[str, DType], TorchStorage] = {}

    def verified(name: str) -> archives.Member:
        if members[name].crc:  # PyTorch can be told to skip checksums, and then writes 0.
            members[name].verify(name)
        return members[name]

    def resolve(reference: tuple[Any, ...]) -> TorchStorage:
        _, dtype, key, _, count = reference
        if (member := members.get("data/" + key)) is None:
            raise file.fault(f"it is inconsistent: storage {key!r} is missing")
        if member.nbytes != (nbytes := _size(count, dtype)):
            sizes = f"has {member.nbytes:,} bytes, and not {nbytes:,}"
            raise file.fault(f"it is inconsistent: storage {key!r} {sizes}")
        if (key, dtype) not in storages and not file.is_mapped:  # A mapping is not read yet.
            verified("data/" + key)
        return storages.setdefault(
            (key, dtype), TorchStorage(member.file, member.offset, nbytes, dtype)
        )

    return _build(file, pickles.parse(file, verified("data.pkl").stream()), resolve)


def _read_legacy(file: InputFile) -> Any:
    """Five pickles: magic, version, machine, objects, and the keys of the storages that follow."""
    stream, references = Stream(file), list[pickles.Reference]()
    *_, tree, keys = (pickles.parse(file, stream, references) for _ in range(5))
    dtypes = {}
    for reference in references:
        _, dtype, key, *_ = _build(file, reference.key)
        dtypes[key] = dtype
    storages = {key: _next_storage(file, stream, dtypes[key]) for key in _build(file, keys)}

    def resolve(reference: tuple[Any, ...]) -> TorchStorage:
        _, dtype, key, _, count, view = reference
        if storages[key].nbytes != _size(count, dtype):
            raise file.fault(f"it is inconsistent: storage {key!r} is given two sizes")
        if not count:  # Empty storages of different dtypes may have one key.
            return TorchStorage(file, 0, 0, dtype)
        return storages[key] if view is None else _part_of(storages[key], *view[1:])

    return _build(file, tree, resolve)


def _read_tar(file: InputFile) -> Any:
    """The oldest. The members list the storages, then the tensors, then the objects."""
    members = archives.tar_members(file)
    if not {"storages", "tensors", "pickle"} <= members.keys():
        raise file.fault("it is a tar archive, but torch.save did not write it")
    objects: dict[int, Any] = {}

    def next_pickle(stream: Stream) -> Any:
        return _build(file, pickles.parse(file, stream), lambda key: objects[int(key)])

    stream = members["storages"].stream()
    for _ in range(next_pickle(stream)):
        key, _, dtype = next_pickle(stream)
        objects[key] = _next_storage(file, stream, dtype)
    for key, whole, start, count in next_pickle(stream):
        objects[key] = _part_of(objects[whole], start, count)

    stream = members["tensors"].stream()
    for _ in range(next_pickle(stream)):
        key, storage, _ = next_pickle(stream)
        (rank,) = struct.unpack("<I4x", stream.read(8))
        *sizes, start = struct.unpack(f"<{2 * rank + 1}q", stream.read(16 * rank + 8))
        objects[key] = objects[storage].tensor(
            objects[storage].dtype, start, sizes[:rank], sizes[rank:]
        )
    return next_pickle(members["pickle"].stream())


def _size(count: int, dtype: DType) -> int:
    if type(count) is not int or count < 0:
        raise ValueError("a storage has no valid size")
    return count * dtype.itemsize


def _next_storage(file: InputFile, stream: Stream, dtype: DType) -> TorchStorage:
    """A count of elements in 8 bytes, and then the elements."""
    nbytes = _size(struct.unpack("<Q", stream.read(8))[0], dtype)
    file.check_range(offset := stream.tell(), nbytes, "a storage")
    stream.seek(offset + nbytes)
    return TorchStorage(file, offset, nbytes, dtype)


def _part_of(whole: TorchStorage, start: int, count: int) -> TorchStorage:
    """In old files, a storage can be a part of another."""
    skipped, nbytes = _size(start, whole.dtype), _size(count, whole.dtype)
    if skipped + nbytes > whole.nbytes:
        raise ValueError("a part of a storage ends after the whole")
    return TorchStorage(whole.file, whole.offset + skipped, nbytes, whole.dtype)
