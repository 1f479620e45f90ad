"""Takes a folder with CIFAR-10, packed or not, and gives images and labels.

It is published as six batches, in two versions. In the Python one, each is a pickled dict. In the
binary one, each is a row of records: a byte for the label, and then the pixels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from weftgrad.formats import pickles
from weftgrad.formats.archives import tar_members
from weftgrad.formats.input import InputFile
from weftgrad.ir.dtype import uint8
from weftgrad.support.reading import Stream
from weftgrad.tensor import Tensor

SHAPE, CLASSES = (3, 32, 32), 10
_PIXELS = math.prod(SHAPE)
_BATCHES = *(f"data_batch_{i}" for i in range(1, 6)), "test_batch"
# For each version: its archive, the folder in that, and how its batches' names end.
_VERSIONS = (
    ("cifar-10-python", "cifar-10-batches-py", ""),
    ("cifar-10-binary", "cifar-10-batches-bin", ".bin"),
)


def read_cifar(folder: Path, device: str | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    with ExitStack() as opened:
        *training, test = _batches(folder, lambda path: opened.enter_context(InputFile.open(path)))
        return *_joined(training, device), *_joined([test], device)


def _batches(folder: Path, open_file: Callable[[Path], InputFile]) -> list[InputFile]:
    for _, inner, end in _VERSIONS:
        for place in (folder / inner, folder):
            if (place / f"{_BATCHES[0]}{end}").is_file():
                return [open_file(place / f"{name}{end}") for name in _BATCHES]
    for stem, inner, end in _VERSIONS:
        for path in (folder / f"{stem}.tar.gz", folder / f"{stem}.tar"):
            if path.is_file():
                return _unpacked(open_file(path), [f"{inner}/{name}{end}" for name in _BATCHES])
    raise FileNotFoundError(f"cannot find cifar-10-python.tar.gz, or its batches, in {folder}")


def _unpacked(archive: InputFile, names: list[str]) -> list[InputFile]:
    members = {name.removeprefix("./"): member for name, member in tar_members(archive).items()}
    if missing := [name for name in names if name not in members]:
        raise archive.fault(f"it lacks {missing[0]}")
    return [InputFile(memoryview(members[name].read()), f"{archive.name}/{name}") for name in names]


def _joined(batches: Iterable[InputFile], device: str | None) -> tuple[Tensor, Tensor]:
    pixels, labels = bytearray(), bytearray()
    for file in batches:
        more_pixels, more_labels = _records(file) if file.name.endswith(".bin") else _pickled(file)
        if (highest := max(more_labels, default=0)) >= CLASSES:
            raise file.fault(f"it has the label {highest}, but there are {CLASSES} classes")
        pixels += more_pixels
        labels += more_labels
    images = InputFile(memoryview(pixels), "CIFAR-10").tensor(
        0, uint8, (len(labels), *SHAPE), device
    )
    return images, Tensor(labels, device)


def _records(file: InputFile) -> tuple[bytes, bytes]:
    data, size = file.read(0, file.size), 1 + _PIXELS
    if len(data) % size:
        raise file.fault(f"it is truncated: {len(data):,} bytes are not whole records of {size:,}")
    return b"".join(data[i + 1 : i + size] for i in range(0, len(data), size)), data[::size]


def _pickled(file: InputFile) -> tuple[bytes, bytes]:
    if not file.has(b"\x80"):
        raise file.mislabelled("a batch of CIFAR-10")
    with file.blamed_for(*pickles.ERRORS):
        match pickles.build(file, pickles.parse(file, Stream(file)), pickles.PLAIN_DATA):
            case {"data": np.ndarray() as images, "labels": list(labels)} if (
                images.dtype == np.uint8 and images.shape == (len(labels), _PIXELS)
            ):
                return images.tobytes(), bytes(labels)
    raise file.fault(f"it is not a batch of CIFAR-10, with a label for each {_PIXELS:,} bytes")
