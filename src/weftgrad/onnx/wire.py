"""Cuts the weights out of a model's bytes before protobuf parses the rest.

Protobuf copies all that it parses, so the model would be in memory twice more. A message is a run
of fields. Each starts with a number and a kind, and that is enough to skip it.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.formats import signatures
from weftgrad.formats.mapping import MappedFile

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # Fields of ModelProto, GraphProto and TensorProto.
_USUAL_START = b"\x08"  # The field with the version of the format.
_VARINT, _SIZED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MOST_FIELDS = {"model": 100_000, "graph": 3_000_000, "tensor": 64}


def without_weights(file: MappedFile) -> tuple[bytes, list[range | None]]:
    """The model, and for each initializer of its main graph, where in the file its data lay."""
    places: list[range | None] = []

    def tensor(whole: range) -> bytes:
        kept = []
        places.append(None)
        for count, (number, field, payload) in enumerate(_fields(file, whole)):
            if count == _MOST_FIELDS["tensor"]:  # Its elements are fields: leave it to protobuf.
                kept.append(file.data[field.start : whole.stop])
                break
            if number == _RAW_DATA and payload is not None:
                places[-1] = payload
            else:
                kept.append(file.data[field.start : field.stop])
        return b"".join(kept)

    def message(whole: range, kind: str) -> bytes:
        kept: list[bytes | memoryview] = []
        for number, field, payload in _fields(file, whole):
            if len(kept) == _MOST_FIELDS[kind]:
                raise file.fault(f"it is not an ONNX model: its {kind} has too many fields")
            if payload is not None and (kind, number) == ("model", _GRAPH):
                kept.append(_sized(number, message(payload, "graph")))
            elif payload is not None and (kind, number) == ("graph", _INITIALIZER):
                kept.append(_sized(number, tensor(payload)))
            else:
                kept.append(file.data[field.start : field.stop])
        return b"".join(kept)

    whole = range(file.data.nbytes)
    if not file.has(_USUAL_START) and signatures.kind_of(file.data):
        raise file.mislabelled("an ONNX model")
    # Before anything is copied, since another format can look like one huge field.
    numbers = zip(_fields(file, whole), range(_MOST_FIELDS["model"]), strict=False)
    if not any(number == _GRAPH for (number, _, _), _ in numbers):
        raise file.fault("it is truncated, or is not an ONNX model: it has no graph")
    return message(whole, "model"), places


def _fields(file: MappedFile, whole: range) -> Iterator[tuple[int, range, range | None]]:
    """Each field's number, its bytes, and those after its length if it has one."""
    at = whole.start

    def varint() -> int:
        nonlocal at
        value = 0
        for i, byte in enumerate(file.data[at : min(at + 10, whole.stop)]):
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
    header, length = bytearray([number << 3 | _SIZED]), len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
