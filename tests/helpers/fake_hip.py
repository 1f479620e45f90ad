# ruff: noqa: N802
"""A strict stand-in for libamdhip64. Its functions are C function pointers, as the real ones are.

Queued work is held back until the host waits for it, so a missing wait shows. Kernels only run if
`run` is given. What a real library would let pass, and is wrong, is noted in `violations`.
"""

import ctypes
import io
import struct
import traceback
from collections import Counter
from contextlib import contextmanager
from ctypes import c_float, c_int, c_size_t, c_uint, c_uint64
from dataclasses import dataclass, field

import msgpack
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from weftgrad import Device
from weftgrad.backends.amd.hip import library
from weftgrad.backends.amd.hip.backend import HipBackend
from weftgrad.backends.amd.lifter.code_object import read_kernels
from weftgrad.backends.amd.lifter.dispatch import dispatch
from weftgrad.backends.amd.lifter.launch import Range
from weftgrad.lazy import plans
from weftgrad.runtime import device
from weftgrad.runtime.cache import Recent
from weftgrad.support import settings

KERNEL_MILLISECONDS = 2
ERRORS = {
    1: b"hipErrorInvalidValue",
    2: b"hipErrorOutOfMemory",
    100: b"hipErrorNoDevice",
    200: b"hipErrorInvalidImage",
    700: b"hipErrorIllegalAddress",
}
_TYPES = {"p": c_uint64, "i": c_int, "u": c_uint, "z": c_size_t}


@dataclass
class Card:
    architecture: str = "gfx1100"
    total_bytes: int = 1 << 26
    queued: list = field(default_factory=list)
    blocks: dict = field(default_factory=dict)  # Arrays, by their addresses.
    milliseconds: int = 0


def takes(letters):
    def mark(method):
        method.argtypes = [_TYPES[letter] for letter in letters]
        return method

    return mark


def put(kind, address, value):
    kind.from_address(address).value = value


class Library:
    """Has only the symbols."""


class FakeHip:
    def __init__(self, *cards, major=6, run=None):
        self.cards, self.major, self.run = cards, major, run
        self.current, self.last_error, self.is_stuck = 0, 0, False
        self.calls, self.failing, self.violations, self.launches = Counter(), {}, [], []
        self.handles, self._callbacks, self.library = {}, [], Library()
        for name in dir(self):
            if name.startswith("hip") and (major > 5 or not name.endswith("R0600")):
                setattr(self.library, name, self._exported(name))

    def _exported(self, name):
        method = getattr(self, name)

        def checked(*arguments):
            self.calls[name] += 1
            try:
                status = self.failing.get(name) or method(*arguments) or 0
            except Exception:
                self.violations.append(traceback.format_exc())
                status = 1
            if name not in ("hipGetErrorName", "hipGetLastError") and status not in (0, 600):
                self.last_error = status
            return status

        result = c_uint64 if name == "hipGetErrorName" else c_int
        self._callbacks.append(ctypes.CFUNCTYPE(result, *method.argtypes)(checked))
        return ctypes.cast(self._callbacks[-1], ctypes.CFUNCTYPE(c_int))  # It forgets its types.

    @property
    def card(self):
        return self.cards[self.current]

    def held(self, kind):
        return sum(record[0] == kind for record in self.handles.values() if record)

    def _create(self, out, kind, value):
        put(c_uint64, out, handle := (1 << 40) + len(self.handles))
        self.handles[handle] = kind, self.card, value

    def _find(self, handle, kind):
        found, card, value = self.handles[handle]
        assert found == kind and card is self.card, f"not a {kind} of the current card"
        return value

    def _destroy(self, handle, kind):
        assert self._find(handle, kind) and not self.card.queued, f"the {kind} may be in use"
        self.handles[handle] = None

    def _check_range(self, address, nbytes):
        blocks = self.card.blocks.items()
        inside = any(start <= address <= start + x.nbytes - nbytes for start, x in blocks)
        assert inside, "not memory of the current card"

    def _drain(self):
        while self.card.queued:
            self.card.queued.pop(0)()

    # ---- Cards ----

    @takes("p")
    def hipRuntimeGetVersion(self, out):
        put(c_int, out, self.major * 10_000_000 + 342_134)

    @takes("i")
    def hipGetErrorName(self, status):
        return ctypes.cast(ERRORS[status], ctypes.c_void_p).value

    @takes("")
    def hipGetLastError(self):
        status, self.last_error = self.last_error, 0
        return status

    @takes("p")
    def hipGetDeviceCount(self, out):
        put(c_int, out, len(self.cards))
        return 0 if self.cards else 100

    @takes("p")
    def hipGetDevice(self, out):
        put(c_int, out, self.current)

    @takes("i")
    def hipSetDevice(self, index):
        assert index in range(len(self.cards))
        self.current = index

    def _describe(self, out, index, layout):
        card = self.cards[index]
        fields = b"Fake Radeon", card.total_bytes, 4, card.architecture.encode()
        ctypes.memmove(out, data := struct.pack(layout, *fields), len(data))

    @takes("pi")
    def hipGetDeviceProperties(self, out, index):
        self._describe(out, index, "<256sQ72xi56x256s140x")

    @takes("pi")
    def hipGetDevicePropertiesR0600(self, out, index):
        self._describe(out, index, "<256s32xQ92xi768x256s56x")

    # ---- Memory ----

    @takes("pz")
    def hipMalloc(self, out, nbytes):
        assert nbytes, "the address would be null"
        if nbytes + sum(x.nbytes for x in self.card.blocks.values()) > self.card.total_bytes:
            return 2
        room = np.full(nbytes + 256, 0xFF, np.uint8)
        block = room[-room.ctypes.data % 256 :][:nbytes]
        self.card.blocks[block.ctypes.data] = block
        return put(c_uint64, out, block.ctypes.data)

    @takes("p")
    def hipFree(self, address):
        assert not self.card.queued, "this would wait, and could not be interrupted"
        del self.card.blocks[address]

    def _transfer(self, on_card, to, source, nbytes):
        assert not self.card.queued, "this would wait, and could not be interrupted"
        self._check_range(on_card, nbytes)
        ctypes.memmove(to, source, nbytes)

    @takes("ppz")
    def hipMemcpyHtoD(self, to, source, nbytes):
        self._transfer(to, to, source, nbytes)

    @takes("ppz")
    def hipMemcpyDtoH(self, to, source, nbytes):
        self._transfer(source, to, source, nbytes)

    @takes("ppzp")
    def hipMemcpyDtoDAsync(self, to, source, nbytes, stream):
        self._check_range(to, nbytes)
        self._check_range(source, nbytes)
        assert not stream and abs(to - source) >= nbytes
        self.card.queued.append(lambda: ctypes.memmove(to, source, nbytes))

    # ---- Kernels ----

    @takes("pp")
    def hipModuleLoadData(self, out, address):
        start, size, count = struct.unpack("<40xQ10xHH2x", ctypes.string_at(address, 64))
        image = ctypes.string_at(address, start + size * count)
        elf = ELFFile(io.BytesIO(image))
        (note,) = next(elf.iter_segments("PT_NOTE")).iter_notes()
        metadata = msgpack.unpackb(note["n_descdata"])
        assert elf["e_type"] == "ET_DYN"
        assert metadata["amdhsa.target"].endswith("--" + self.card.architecture.partition(":")[0])
        self._create(out, "module", (image, {k[".name"]: k for k in metadata["amdhsa.kernels"]}))

    @takes("p")
    def hipModuleUnload(self, module):
        self._destroy(module, "module")

    @takes("ppp")
    def hipModuleGetFunction(self, out, module, name):
        kernel = self._find(module, "module")[1][ctypes.string_at(name).decode()]
        self._create(out, "function", (module, kernel))

    @takes("puuuuuuuppp")
    def hipModuleLaunchKernel(self, function, *rest):
        grid, block, (dynamic_lds, stream, pointers, extra) = rest[:3], rest[3:6], rest[6:]
        module, kernel = self._find(function, "function")
        image, card = self._find(module, "module")[0], self.card
        assert block == (kernel[".max_flat_workgroup_size"], 1, 1)
        assert min(grid) > 0 and grid[0] * block[0] < 2**32 and not (dynamic_lds or stream or extra)
        arguments = bytearray(kernel[".kernarg_segment_size"])
        for number, argument in enumerate(kernel[".args"]):
            place = c_uint64.from_address(pointers + 8 * number).value
            if argument[".value_kind"] == "global_buffer":
                self._check_range(c_uint64.from_address(place).value, 0)
            start, size = argument[".offset"], argument[".size"]
            arguments[start : start + size] = ctypes.string_at(place, size)
        self.launches.append((self.current, grid, bytes(arguments)))

        def run():
            card.milliseconds += KERNEL_MILLISECONDS
            if self.run:
                ranges = [(start, x.nbytes) for start, x in card.blocks.items()]
                self.run(image, kernel[".name"], grid, block, bytes(arguments), ranges)

        card.queued.append(run)

    # ---- Waiting and timing ----

    @takes("p")
    def hipStreamQuery(self, stream):
        assert not stream
        status = 600 if self.card.queued or self.is_stuck else 0
        self._drain()
        return status

    @takes("p")
    def hipEventCreate(self, out):
        self._create(out, "event", {"at": None})

    @takes("p")
    def hipEventDestroy(self, event):
        self._destroy(event, "event")

    @takes("pp")
    def hipEventRecord(self, event, stream):
        record, card = self._find(event, "event"), self.card
        assert not stream
        record["at"] = None
        card.queued.append(lambda: record.update(at=card.milliseconds))

    @takes("ppp")
    def hipEventElapsedTime(self, out, first, last):
        put(c_float, out, self._find(last, "event")["at"] - self._find(first, "event")["at"])


def lifted(image, entry, grid, block, arguments, blocks):
    """A `run`, by way of the lifter."""
    ranges = [Range(address, nbytes, True, "a block") for address, nbytes in blocks]
    dispatch(read_kernels(image)[entry], grid, block, arguments, ranges)


open_backend = HipBackend  # For the registry of devices.


@contextmanager
def fake_hip(*cards, **options):
    """Makes AMD the default device, on a library that must find nothing wrong."""
    fake = FakeHip(*cards, **options)
    with pytest.MonkeyPatch.context() as patch:
        hip = library.Hip(fake.library)
        patch.setattr(library, "load", lambda: hip)
        patch.setattr(Device, "_open", {"CPU": Device["CPU"]})
        patch.setattr(plans, "_plans", Recent(512))  # They are linked to the devices of their time.
        patch.setattr(settings.DEV, "default", "AMD")
        patch.setitem(device.BACKENDS, "AMD", __name__)
        try:
            yield fake
        finally:
            assert not fake.violations, "\n".join(fake.violations)
