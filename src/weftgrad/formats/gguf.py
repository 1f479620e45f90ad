"""GGUF files, versions 2 and 3: typed metadata, a table of tensors, and their aligned bytes.

The header is read here. The `gguf` package makes several arrays for each string, which takes
seconds on a vocabulary, and it believes any count that it is told.
"""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any

from weftgrad.formats.input import InputFile, Source
from weftgrad.formats.quantized import SCHEMES, Quantized
from weftgrad.tensor import Tensor, dtypes

MOST_ENTRIES, MOST_ITEMS, DEEPEST_ARRAY = 1 << 16, 1 << 22, 4  # Items are those of all arrays.
LONGEST_STRING = 64 << 20
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = {0: dtypes.float32, 1: dtypes.float16, 30: dtypes.bfloat16, 28: dtypes.float64}
_PLAIN |= dict(zip(range(24, 28), dtypes.sints, strict=True))
_OTHERS = {16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"}
_OTHERS |= {29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4"}


def gguf_load(source: Source, *, mmap: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata and the tensors. A quantised one is a lazy float32 expression over its bytes.

    `mmap` is as in `safe_load`.
    """
    with InputFile.open(source, mmap) as file:
        metadata, stored = read_gguf(file)
    return metadata, {k: x.float() if isinstance(x, Quantized) else x for k, x in stored.items()}


def read_gguf(file: InputFile) -> tuple[dict[str, Any], dict[str, Tensor | Quantized]]:
    if not file.has(b"GGUF"):
        raise file.mislabelled("GGUF")
    header = _Header(file)
    if (version := header.number("I")) not in (2, 3):
        problem = "big-endian" if version >> 24 in (2, 3) else f"of version {version}"
        raise file.fault(f"it is {problem}, and weftgrad reads little-endian GGUF 2 and 3")
    tensor_count, key_count = (header.count(MOST_ENTRIES, what) for what in ("tensors", "keys"))
    metadata = {header.string(): header.value(header.number("I")) for _ in range(key_count)}
    table = dict(header.entry() for _ in range(tensor_count))
    if (len(table), len(metadata)) != (tensor_count, key_count):
        raise file.fault("a name occurs twice")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise file.fault(f"its alignment, {alignment!r}, is not a power of two")

    start, spans = header.at + -header.at % alignment, []
    for name, (shape, kind, offset) in table.items():
        spans.append((offset, offset + _size(file, name, shape, kind), name))
    for (_, end, first), (begin, _, second) in itertools.pairwise(sorted(spans)):
        if begin < end:
            raise file.fault(f"the tensors {first!r} and {second!r} overlap")
    tensors: dict[str, Tensor | Quantized] = {}
    for name, (shape, kind, offset) in table.items():
        if scheme := SCHEMES.get(kind):
            blocks = math.prod(shape) // scheme.elements, scheme.nbytes
            tensors[name] = Quantized(
                file.tensor(start + offset, dtypes.uint8, blocks), scheme, shape
            )
        else:
            tensors[name] = file.tensor(start + offset, _PLAIN[kind], shape)
    return metadata, tensors


def _size(file: InputFile, name: str, shape: tuple[int, ...], kind: int) -> int:
    if kind in _PLAIN:
        return math.prod(shape) * _PLAIN[kind].itemsize
    if (scheme := SCHEMES.get(kind)) is None:
        known = ", ".join(scheme.name for scheme in SCHEMES.values())
        what = _OTHERS.get(kind, f"of ggml's type {kind}")
        raise file.fault(f"{name!r} is {what}; weftgrad reads plain numbers and {known}")
    if not shape or not math.prod(shape) or shape[-1] % scheme.elements:
        raise file.fault(f"{name!r} of shape {shape} is not in whole {scheme.name} blocks")
    return math.prod(shape) // scheme.elements * scheme.nbytes


class _Header:
    def __init__(self, file: InputFile) -> None:
        self.file, self.at, self.room = file, 4, MOST_ITEMS

    def take(self, nbytes: int) -> bytes:
        if len(part := self.file.read(self.at, nbytes)) < nbytes:
            raise self.file.fault("it is truncated: it ends within its header")
        self.at += nbytes
        return part

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, most: int, what: str) -> int:
        if (count := int.from_bytes(self.take(8), "little")) > most:
            raise self.file.fault(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self) -> str:
        return str(self.take(self.count(LONGEST_STRING, "bytes in a string")), "utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise self.file.fault(f"its metadata has a value of the unknown type {kind}")
        if depth == DEEPEST_ARRAY:
            raise self.file.fault(f"its metadata has arrays more than {DEEPEST_ARRAY} deep")
        kind, count = self.number("I"), self.count(self.room, "more items in an array")
        self.room -= count
        if code := _NUMBERS.get(kind):
            return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))
        return [self.value(kind, depth + 1) for _ in range(count)]

    def entry(self) -> tuple[str, tuple[tuple[int, ...], int, int]]:
        """A tensor's name; and its shape, type and offset. The file lists the last axis first."""
        name, rank = self.string(), self.number("I")
        if rank > 4:
            raise self.file.fault(f"{name!r} claims {rank} axes, and the format allows 4")
        shape = [self.count(1 << 40, "elements on an axis") for _ in range(rank)]
        return name, (tuple(reversed(shape)), self.number("I"), self.number("Q"))
