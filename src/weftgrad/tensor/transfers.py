"""Moves values between devices. A plan runs on one, so a graph is cut wherever it leaves that."""

from __future__ import annotations

from weftgrad.graph.primitives import Transfer
from weftgrad.runtime.buffer import Buffer
from weftgrad.runtime.device import Backend, Device
from weftgrad.tensor.record import Record, apply


def moved(value: Record, origin: str | None, destination: str | None) -> Record:
    """The same value as a new variable. A constant that has no device is computed where needed."""
    if origin is None and value.buffer is not None:
        origin = value.buffer.allocator.device
    if origin is None or destination is None or origin == destination:
        return value.again()
    is_same = Device[origin] is Device[destination]
    return value.again() if is_same else apply(Transfer, [value], origin, destination)


def local(buffer: Buffer, backend: Backend) -> Buffer:
    """The buffer itself, or if it is another device's, a copy by way of the host."""
    if buffer.allocator is backend.allocator:
        return buffer
    buffer.read_into(data := memoryview(bytearray(buffer.nbytes)))
    return backend.allocator.from_host(data)
