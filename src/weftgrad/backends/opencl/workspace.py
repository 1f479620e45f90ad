"""What a batch needs besides its buffers: textures, and scratch that local memory cannot hold.

OpenCL 1.2 cannot lay an image over a buffer, so a texture has memory of its own, and stands in for
the image's bytes during a batch. Those bytes are used only to carry an image to a later batch. So
between batches, all that is here may be dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import pyopencl as cl

from weftgrad.backends.opencl.device import Connection
from weftgrad.backends.opencl.memory import Memory
from weftgrad.ir.kernel.images import CHANNELS
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.linking import Word

_CHANNEL_TYPES = {2: cl.channel_type.HALF_FLOAT, 4: cl.channel_type.FLOAT}


class Slot(NamedTuple):
    """An image as a batch knows it, before it has an address."""

    place: Word
    width: int
    height: int
    itemsize: int

    @property
    def nbytes(self) -> int:
        return CHANNELS * self.width * self.height * self.itemsize


@dataclass
class Texture:
    image: cl.Image
    shape: tuple[int, int]
    copy_of: int | None = None  # An address. It spares a jitted call from loading its weights.


class Workspace(Allocator):
    """It is the device's allocator too, so that `free_cache` reaches all that is kept."""

    def __init__(self, connection: Connection, memory: Memory) -> None:
        super().__init__(connection.name, memory)
        self._connection, self._memory = connection, memory
        self.textures = WeakValueDictionary[Slot, Texture]()  # Those kept, and those reserved.
        self._kept: dict[Slot, Texture] = {}  # The oldest first.
        self._scratch: cl.Buffer | None = None

    def free_cache(self) -> None:
        super().free_cache()
        with LOCK:
            self._kept, self._scratch = {}, None

    def reserve(self, slots: Sequence[Slot], scratch_bytes: int) -> Reserved:
        with self._connection.calls("making textures and scratch"):
            for _ in range(2):
                try:
                    return Reserved(self._textures_for(slots), self._scratch_of(scratch_bytes))
                except cl.MemoryError:
                    self.free_cache()
                    self._memory.free_dropped()
        nbytes = scratch_bytes + sum(slot.nbytes for slot in slots)
        raise MemoryError(
            f"cannot allocate {nbytes:,} bytes of textures or scratch on {self.device}"
        )

    def _textures_for(self, slots: Sequence[Slot]) -> dict[Slot, Texture]:
        """Besides these, at most `kept_bytes` of others stay."""
        if not slots:
            return {}
        wanted = {slot: self.textures.get(slot) or self._make(slot) for slot in slots}
        others = {slot: texture for slot, texture in self._kept.items() if slot not in wanted}
        excess = sum(slot.nbytes for slot in others) - self.kept_bytes
        while excess > 0:
            del others[oldest := next(iter(others))]
            excess -= oldest.nbytes
        self._kept = others | wanted
        return wanted

    def _make(self, slot: Slot) -> Texture:
        form = cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[slot.itemsize])
        context, flags = self._connection.context, cl.mem_flags.READ_WRITE
        shape = slot.width, slot.height
        self.textures[slot] = texture = Texture(cl.create_image(context, flags, form, shape), shape)
        return texture

    def _scratch_of(self, nbytes: int) -> cl.Buffer | None:
        if nbytes > (self._scratch.size if self._scratch else 0):
            self._scratch = cl.Buffer(self._connection.context, cl.mem_flags.READ_WRITE, nbytes)
        return self._scratch

    def load(self, texture: Texture, address: int) -> None:
        if texture.copy_of != address:
            buffer, offset = self._memory.find(address)
            self._copy(texture.image, buffer, offset, texture.shape)
            texture.copy_of = address

    def store(self, texture: Texture, address: int) -> None:
        for other in self.textures.values():
            if other.copy_of == address:
                other.copy_of = None
        buffer, offset = self._memory.find(address)
        self._copy(buffer, texture.image, offset, texture.shape)
        texture.copy_of = address

    def _copy(self, to: Any, source: Any, offset: int, shape: tuple[int, ...]) -> None:
        where: dict[str, Any] = {"offset": offset, "origin": (0, 0), "region": shape}
        self._connection.last_event = cl.enqueue_copy(self._connection.queue, to, source, **where)


class Reserved(NamedTuple):
    textures: dict[Slot, Texture]
    scratch: cl.Buffer | None
