"""Cuts the weights out of a model's bytes before protobuf parses the rest.

Protobuf copies all that it parses, so the model would be in memory twice more. A message is a run
of fields. Each starts with a number and a kind, and that is enough to skip it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from weftgrad.formats import signatures
from weftgrad.formats.input import InputFile

PLACE_KEY = "place in the model's file"  # Of a cut tensor's `external_data`: "offset length".

# The paths from a model to its tensors: for each kind of message, the kinds in its numbered fields.
_GRAPH = 7
_PARTS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_DATA_TYPE, _RAW_DATA, _EXTERNAL_DATA = 2, 9, 13  # Fields of a tensor.
# Packed lists of floats and doubles have the bytes of raw data. Their fields, by data type.
_PACKED_DATA = {b"\x10\x01": 4, b"\x10\x0b": 10}
_USUAL_START = b"\x08"  # The field with the version of the format.
_VARINT, _SIZED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MOST_FIELDS = {"model": 100_000, "tensor": 128}
_MOST_OTHER_FIELDS, _MOST_DEPTH = 3_000_000, 100
_SMALL = 1024  # Bytes. A message of this size is not worth looking into.


def without_weights(file: InputFile) -> bytes:
    """The model, in which each large tensor says where its data lies instead of holding it."""

    def copied(part: range) -> bytes:
        return file.read(part.start, len(part))

    def tensor(whole: range) -> bytes:
        fields = list(itertools.islice(_fields(file, whole), _MOST_FIELDS["tensor"]))
        types = [copied(field[:3]) for number, field, _ in fields if number == _DATA_TYPE]
        holders = _RAW_DATA, _PACKED_DATA.get(b"".join(types))
        data = [(field, payload) for number, field, payload in fields if number in holders]
        if len(data) != 1 or data[0][1] is None or fields[-1][1].stop != whole.stop:
            return copied(whole)  # Its elements are encoded one by one: leave them to protobuf.
        field, payload = data[0][0], data[0][1]
        entry = _sized(1, PLACE_KEY.encode()) + _sized(2, b"%d %d" % (payload.start, len(payload)))
        before, after = range(whole.start, field.start), range(field.stop, whole.stop)
        return copied(before) + copied(after) + _sized(_EXTERNAL_DATA, entry)

    def message(whole: range, kind: str, depth: int) -> bytes:
        if kind == "tensor":
            return tensor(whole)
        kept: list[bytes] = []
        for number, field, payload in _fields(file, whole):
            if len(kept) == _MOST_FIELDS.get(kind, _MOST_OTHER_FIELDS):
                raise file.fault(f"it is not an ONNX model: its {kind} has too many fields")
            inner = _PARTS[kind].get(number)
            if inner and payload and len(payload) > _SMALL and depth < _MOST_DEPTH:
                kept.append(_sized(number, message(payload, inner, depth + 1)))
            else:
                kept.append(copied(field))
        return b"".join(kept)

    whole = range(file.size)
    if not file.has(_USUAL_START) and signatures.kind_of(file.head):
        raise file.mislabelled("an ONNX model")
    # Before anything is copied, since another format can look like one huge field.
    numbers = itertools.islice(_fields(file, whole), _MOST_FIELDS["model"])
    if not any(number == _GRAPH for number, _, _ in numbers):
        raise file.fault("it is truncated, or is not an ONNX model: it has no graph")
    return message(whole, "model", 0)


def _fields(file: InputFile, whole: range) -> Iterator[tuple[int, range, range | None]]:
    """Each field's number, its bytes, and those after its length if it has one."""
    at = whole.start

    def varint() -> int:
        nonlocal at
        value = 0
        for i, byte in enumerate(file.read(at, min(10, whole.stop - at))):
            value |= (byte & 0x7F) << 7 * i
            if byte < 0x80:
                at += i + 1
                return value
        raise file.fault(f"it is truncated, or is not an ONNX model: no number at byte {at:,}")

    while (start := at) < whole.stop:
        number, kind = divmod(varint(), 8)
        if not number or kind not in (_VARINT, _SIZED, *_FIXED_WIDTHS):
            raise file.fault(f"it is damaged, or is not an ONNX model: no field at byte {start:,}")
        value = _FIXED_WIDTHS.get(kind) or varint()
        payload = range(at, at + (0 if kind == _VARINT else value))
        if (at := payload.stop) > whole.stop:
            sizes = f"a field ends at byte {at:,}, but there are only {whole.stop:,}"
            raise file.fault(f"it is truncated, or is not an ONNX model: {sizes}")
        yield number, range(start, at), payload if kind == _SIZED else None


def _sized(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | _SIZED) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7) if value >= 0x80 else bytes([value])
