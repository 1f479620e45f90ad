"""Takes a folder with the four files of MNIST or Fashion-MNIST, and gives images and labels.

The files are in the IDX format: two zero bytes, the type, the number of axes, each axis's size as
four big-endian bytes, and the data.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from weftgrad.formats.archives import gunzipped
from weftgrad.formats.input import InputFile
from weftgrad.ir.dtype import uint8
from weftgrad.tensor import Tensor

SIDE, CLASSES = 28, 10
_UNSIGNED_BYTES = 8


def read_mnist(
    folders: Sequence[Path], device: str | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From the first of the folders that has the training images."""
    folder = next((f for f in folders if _find(f, "train-images", 3)), folders[-1])
    return *_split(folder, "train", device), *_split(folder, "t10k", device)


def _split(folder: Path, split: str, device: str | None) -> tuple[Tensor, Tensor]:
    with _opened(folder, f"{split}-images", 3) as (images, (count, *size)):
        if size != [SIDE, SIDE]:
            raise images.fault(f"its images have {size[0]} x {size[1]} pixels, not {SIDE} x {SIDE}")
        pixels = images.tensor(16, uint8, (count, 1, SIDE, SIDE), device)
    with _opened(folder, f"{split}-labels", 1) as (labels, (label_count,)):
        if label_count != count:
            raise labels.fault(f"it has {label_count:,} labels, but there are {count:,} images")
        if (highest := max(labels.read(8, count), default=0)) >= CLASSES:
            raise labels.fault(f"it has the label {highest}, but there are {CLASSES} classes")
        return pixels, labels.tensor(8, uint8, (count,), device)


def _find(folder: Path, stem: str, axes: int) -> Path | None:
    """Some tools unpack a-idx3-ubyte.gz to a.idx3-ubyte, the name that it was packed with."""
    names = [f"{stem}{mark}idx{axes}-ubyte{end}" for end in ("", ".gz") for mark in "-."]
    return next((folder / name for name in names if (folder / name).is_file()), None)


@contextmanager
def _opened(folder: Path, stem: str, axes: int) -> Iterator[tuple[InputFile, tuple[int, ...]]]:
    """A file whose size fits its header, and the shape that it gives."""
    if (path := _find(folder, stem, axes)) is None:
        raise FileNotFoundError(f"cannot find {stem}-idx{axes}-ubyte, gzipped or not, in {folder}")
    with InputFile.open(path) as packed:
        file = gunzipped(packed)
        if not file.has(bytes([0, 0, _UNSIGNED_BYTES, axes])):
            raise file.mislabelled(f"an IDX file of {stem.partition('-')[2]}")
        shape = struct.unpack(f">{axes}I", file.read_exactly(4, 4 * axes, "the header"))
        file.check_size(4 + 4 * axes + math.prod(shape))
        yield file, shape
