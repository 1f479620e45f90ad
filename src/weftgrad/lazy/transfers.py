"""Placement of records on devices, and Transfer records, which the compiler turns into copies.

A Place is a device's name or a tuple of them. A Placement also has the axis, if any, along which a
value is sharded over them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from weftgrad.errors import DeviceError, ShapeError
from weftgrad.ir.graph.primitives import Detach, Identity, Transfer
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.plan import Placement
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.sizes import pin
from weftgrad.runtime.device import Device

Devices = tuple[str, ...]
Place = str | Devices  # What `Tensor.device` gives. A tuple has at least two.
PlaceLike = str | Sequence[str] | Placement | None


def to_placement(device: Any) -> Placement:
    """From what a user may give as a device. A sequence means replicated on each."""
    if isinstance(device, Placement):
        return device
    if not isinstance(device, tuple | list):
        return Placement((Device.canonicalize(device),))
    names = tuple(map(Device.canonicalize, device))
    if not names or len(set(names)) < len(names):
        raise DeviceError(f"a tensor needs one or more devices, each named once, not {device!r}")
    return Placement(names)


def place_of(placement: Placement) -> Place:
    return placement.devices if len(placement.devices) > 1 else placement.devices[0]


def devices_of(place: Place) -> Devices:
    return (place,) if isinstance(place, str) else place


def known_placement(value: Record) -> Placement | None:
    """Its placement, if it is computed or was placed explicitly. Otherwise the compiler chooses."""
    while value.buffer is None and isinstance(value.op, Identity | Detach):
        value = value.inputs[0]
    if value.buffer is not None:
        return value.buffer.placement
    return value.op.placement if isinstance(value.op, Transfer) else None


def known_axis(value: Record, place: Place | None) -> int | None:
    placement = known_placement(value)
    return placement.axis if placement and placement.devices == place else None


def moved(value: Record, origin: Place | None, to: Placement) -> Record:
    """Records a transfer, as a new variable. A constant with no device is computed at `to`."""
    devices, axis = to
    if axis is not None and value.shape[axis] % len(devices) != 0:  # Perhaps only by its value.
        value = value.fitted(with_axis(value.shape, axis, pin(value.shape[axis])))
    if axis is not None and value.shape[axis] % len(devices) != 0:
        raise ShapeError(
            f"cannot split axis {axis} of shape {value.shape} evenly over {len(devices)} devices"
        )
    if origin is None:
        origin = value.buffer.placement.devices if value.buffer else devices
    origin = devices_of(origin)
    Device.open((*origin, *devices))  # An unusable one raises here, at the user's call.
    if origin == devices and len(devices) == 1:
        return value.new_variable()
    return apply(Transfer, [value], origin, devices, axis)


def split_like(value: Record, model: Record, place: Place | None) -> Record:
    """Shards `value` as `model` is, on the same devices: for a weight's next value or gradient."""
    if not isinstance(place, tuple) or (placement := known_placement(model)) is None:
        return value
    return apply(
        Transfer, [value], place, place, placement.axis if placement.devices == place else None
    )


def wanted_devices(
    order: Sequence[Record], outputs: Mapping[Record, Place]
) -> dict[Record, Devices]:
    """For each record of a graph, leaves included: the devices of its first consumer."""
    wanted = {record: devices_of(place) for record, place in outputs.items()}
    for record in filter(wanted.__contains__, reversed(order)):  # Others need no kernel.
        if isinstance(op := record.op, Transfer) and record not in outputs:
            wanted[record] = op.destination
        for x in record.inputs:
            wanted.setdefault(x, op.origin if isinstance(op, Transfer) else wanted[record])
    return wanted
