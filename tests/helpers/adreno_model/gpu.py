"""The model's command processor and caches. It takes the bytes of a submission, and runs them.

A launch is recovered from registers and memory alone, checked against what the code expects, and
run on the emulator. The caches are as unkind as they may be: a result reaches memory only by a
write-back, and whatever has been read stays cached until it is invalidated.
"""

import math
import struct
from dataclasses import dataclass

import numpy as np

from adreno_model.compiler import BUILDS
from weftgrad.backends.emulator.launch import run_kernel
from weftgrad.backends.emulator.memory import Region
from weftgrad.errors import EmulationError
from weftgrad.ir.index import evaluate

KERNEL_TICKS = 1920  # 100 microseconds.
# By the middle bytes of the chip's id: cores, threads of each, registers, and lines of code cache.
CHIPS = {0x0300: (2, 2048, 96, 64), 0x0400: (2, 8192, 96, 64), 0x0600: (3, 4096, 64, 127)}
FIXED = {0xA9BA: 0x80, 0xAA00: 0x40, 0xAB00: 2, 0xAE0F: 0x20, 0xB309: 9, 0xB600: 0, 0xA9B2: 0}
FIXED |= {0xB983: 0xFCFCFCFC, 0xB984: 0xFCFCFCFC, 0xB985: 0xFCFCFCFC, 0xB986: 0xFC}
FIXED |= {0xB997: 0xCCC0CF, 0xB998: 0xFC, 0xB992: 0, 0xB994: 0, 0xB996: 0}
KNOWN = {*FIXED, *range(0xA9B0, 0xA9BE), *range(0xB990, 0xB99C), 0xB987, 0xBB08, 0xB9D0}
KNOWN |= {first + i for first in (0xA9C2, 0xA9E2, 0xA9E6, 0xA9F2, 0xB180) for i in (0, 1)}
# By block and type: a name, and the bytes of a unit.
STATES = {
    (5, 0): ("samplers", 16),
    (5, 1): ("textures", 64),
    (13, 0): ("code", 128),
    (13, 1): ("constants", 16),
    (13, 3): ("images", 64),
}


class Fault(Exception):  # noqa: N818
    pass


def require(holds, otherwise):
    if not holds:
        raise Fault(otherwise)


def bits(word, low, high):
    return word % 2 ** (high + 1) // 2**low


def packets(data):
    """Each one's type, its register or opcode, and its words."""
    words, at = struct.unpack(f"<{len(data) // 4}I", data), 0
    while at < len(words):
        header = words[at]
        require((kind := bits(header, 28, 31)) in (4, 7), f"{header:#x} is no packet's header")
        # Each field has its parity bit just above it.
        fields = ((8, 27), (0, 7)) if kind == 4 else ((16, 23), (0, 15))
        for low, parity in fields:
            is_odd = f"{bits(header, low, parity):b}".count("1") % 2
            require(is_odd, f"bad parity in bit {parity} of {header:#x}")
        require(kind == 4 or not header & 0x0F004000, f"{header:#x} sets reserved bits")
        subject, count = (bits(header, low, parity - 1) for low, parity in fields)
        require(at + count < len(words), "a packet runs past the end of its buffer")
        yield kind, subject, words[at + 1 : at + 1 + count]
        at += 1 + count


@dataclass
class Line:
    address: int
    data: np.ndarray

    def overlaps(self, address, nbytes):
        return self.address < address + nbytes and address < self.address + self.data.size


class Cache:
    def __init__(self, memory):
        self.memory, self.clean, self.dirty = memory, [], []

    def read(self, address, nbytes):
        view = self.memory.view(address, nbytes)
        is_held = any(line.overlaps(address, nbytes) for line in self.dirty)
        require(not is_held, f"missing flush: {address:#x} is read before it is written back")
        for line in (line for line in self.clean if line.overlaps(address, nbytes)):
            start = max(address, line.address)
            cached, now = line.data[start - line.address :], view[start - address :]
            size = min(cached.size, now.size)
            is_fresh = np.array_equal(cached[:size], now[:size])
            require(is_fresh, f"missing invalidation: the cache has old bytes of {address:#x}")
        self.clean.append(Line(address, view.copy()))
        return view

    def write_back(self):
        for line in self.dirty:
            self.memory.view(line.address, line.data.size)[:] = line.data
        self.dirty = []


class Processor:
    def __init__(self, memory, chip_id):
        self.memory, self.cache, self.chip = memory, Cache(memory), bits(chip_id, 8, 23)
        self.ticks, self.is_busy = 2**32 - KERNEL_TICKS // 2, False  # The low word soon carries.
        self.launches = []

    def inputs(self, address, nbytes):
        """The ranges that must not change until a submission has run."""
        yield address, nbytes
        for kind, opcode, words in packets(self.memory.view(address, nbytes).tobytes()):
            if (kind, opcode) == (7, 0x34):
                yield self._source_of_load(*words)[1:]

    def run(self, address, nbytes):
        # Another process may have run since the last submission.
        self.registers, self.loaded, self.is_computing = {}, {"stale": b""}, False
        commands = {
            (0x10, 1): lambda _: None,
            (0x12, 0): lambda: None,
            (0x26, 0): self._wait_for_idle,
            (0x31, 1): self._launch,
            (0x34, 3): self._load,
            (0x3C, 6): self._wait_for_value,
            (0x3E, 3): self._store_register,
            (0x46, 1): self._invalidate,
            (0x46, 4): self._write_back,
            (0x65, 1): self._set_marker,
        }
        for kind, subject, words in packets(self.memory.view(address, nbytes).tobytes()):
            if kind == 4:
                for register, word in enumerate(words, subject):
                    self._write_register(register, word)
            else:
                command = commands.get((subject, len(words)))
                require(command, f"there is no command {subject:#x} of {len(words)} words")
                command(*words)
        require(not self.cache.dirty, "missing flush: results are still in the cache at the end")

    def _write_register(self, register, word):
        require(register in KNOWN, f"a launch has no use for register {register:#x}")
        if register == 0xBB08 and word & 0x60 == 0x60:
            self.loaded = {}
        is_harmless = register == 0xBB08 or register in FIXED
        require(is_harmless or not self.is_busy, "a running kernel's state is changed")
        self.registers[register] = word

    def _set_marker(self, mode):
        self.is_computing = mode == 8

    def _wait_for_idle(self):
        self.ticks += KERNEL_TICKS * self.is_busy
        self.is_busy = False

    def _invalidate(self, event):
        require(event == 49, f"event {event} is unknown")
        self.cache.clean = []

    def _write_back(self, event, low, high, value):
        require(event == 4, f"event {event} is unknown")
        self.cache.write_back()
        self._counter(low, high, "<u4")[0] = value

    def _counter(self, low, high, dtype):
        address, nbytes = low + high * 2**32, np.dtype(dtype).itemsize
        require(address % nbytes == 0, "a counter is misaligned")
        require(bits(self.memory.find(address, nbytes).flags, 26, 27) == 1, "a counter is cached")
        return self.memory.view(address, nbytes).view(dtype)

    def _wait_for_value(self, how, low, high, value, mask, _):
        require((how, mask) == (0x15, 2**32 - 1), "a wait is not for at least a value in memory")
        # Nothing else runs, so a value that is not there yet would never come.
        found = self._counter(low, high, "<u4")[0]
        require(found >= value, f"hang: it waits for {value}, and the counter is at {found}")

    def _store_register(self, what, low, high):
        require(what == 0x40080980, "something other than the clock's two words is stored")
        self._counter(low, high, "<u8")[0] = self.ticks

    def _source_of_load(self, what, low, high):
        state = STATES.get((bits(what, 18, 21), bits(what, 14, 15)))
        require(state and bits(what, 16, 17) == 2 and not bits(what, 0, 13), "an unknown load")
        require(bits(what, 22, 31) and low % state[1] == 0, "a load is empty or misaligned")
        return state[0], low + high * 2**32, bits(what, 22, 31) * state[1]

    def _load(self, *words):
        require(not self.is_busy, "a running kernel's state is changed")
        name, address, nbytes = self._source_of_load(*words)
        self.loaded[name] = self.cache.read(address, nbytes).tobytes()

    def _launch(self, zero):
        require(self.is_computing and zero == 0, "a launch outside compute mode")
        is_dropped = "stale" not in self.loaded and self.registers[0xBB08] == 0
        require(is_dropped, "the state of an earlier launch has not been dropped")
        self.launches.append(launch := Launch(self))
        launch.run()
        self.registers, self.loaded, self.is_busy = {}, {"stale": b""}, True


class Launch:
    def __init__(self, gpu):
        self.registers, self.loaded, self.cache = gpu.registers, gpu.loaded, gpu.cache
        self.cores, self.resident, self.register_file, self.code_cache = CHIPS[gpu.chip]
        for register, value in FIXED.items():
            require(self.get(register) == value, f"register {register:#x} is not {value:#x}")
        if gpu.chip == 0x0600:
            for copy, original in ((0xA9C2, 0xB997), (0xA9C3, 0xB998), (0xB9D0, 0xA9B1)):
                require(self.get(copy) == self.get(original), f"{copy:#x} is not {original:#x}")
        self._find_code()
        self._check_resources()
        self._find_arguments()
        self._check_range()

    def get(self, register, low=0, high=31):
        require(register in self.registers, f"register {register:#x} is not set")
        return bits(self.registers[register], low, high)

    def address(self, register, alignment):
        require(self.get(register) % alignment == 0, f"register {register:#x} is misaligned")
        return self.get(register) + self.get(register + 1) * 2**32

    def table(self, name, register, nbytes, most_loaded):
        """The bytes at a register's address, of which the first must have been loaded."""
        data = self.cache.read(self.address(register, 64), nbytes).tobytes() if nbytes else b""
        require(self.loaded.get(name, b"") == data[:most_loaded], f"not loaded: the {name}")
        return data

    def _find_code(self):
        code = self.table("code", 0xA9B4, 128 * self.get(0xA9BC), 128 * self.code_cache)
        self.build = build = BUILDS.get(code[:16])
        require(build and code.startswith(build.code), "the shader's code is damaged or cut short")
        require(self.get(0xA9B3) == build.entry_offset, "the shader starts at the wrong place")
        self.kernel = build.kernel

    def _check_resources(self):
        build = self.build
        control = [self.get(0xA9B0, *field) for field in ((1, 6), (7, 12), (14, 31))]
        require(control == [build.half, build.full, build.branches], "wrong counts of registers")
        shared = 1024 * (self.get(0xA9B1, 0, 4) + 1) if self.get(0xA9B1, 0, 4) else 32768
        require(self.get(0xA9B1, 5, 31) == 2 and shared >= build.shared, "too little shared memory")
        per_thread, per_core = 512 * self.get(0xA9B6, 0, 7), 4096 * self.get(0xA9B9, 0, 17)
        offset, self.stack = 2048 * self.get(0xA9BD, 0, 18), self.address(0xA9B7, 32)
        is_enough = per_thread >= build.private and offset >= per_core >= per_thread * self.resident
        require(is_enough, "too little private memory")
        self.cache.memory.find(self.stack, self.cores * offset)

    def _find_arguments(self):
        build, constants = self.build, self.loaded.get("constants", b"")
        is_enabled = self.get(0xB987, 8, 31) == 1 and self.get(0xA9BB, 0, 8) == 0x100
        require(is_enabled, "the shader is not enabled")
        require(2048 <= len(constants) <= 64 * self.get(0xB987, 0, 7) <= 4096, "bad constants")
        for value, index, width in build.literals:
            found = int.from_bytes(constants[index * width :][:width], "little")
            require(found == value, "a literal is missing from the constants")

        kinds = [kind for kind, _ in build.slots]
        counts = [self.get(0xA9BB, *field) for field in ((9, 16), (22, 31), (17, 21))]
        require(counts == [kinds.count(1), kinds.count(2), 2 * build.samplers], "wrong counts")
        tables = {
            1: struct.iter_unpack("<16I", self.table("textures", 0xA9E6, 64 * counts[0], 1024)),
            2: struct.iter_unpack("<16I", self.table("images", 0xA9F2, 64 * counts[1], None)),
        }
        if samplers := self.table("samplers", 0xA9E2, 16 * counts[2], None):
            require(samplers == struct.pack("<II24x", 0x1B60, 0x30), "the sampler does not clamp")
            border = self.cache.read(self.address(0xB180, 128), 128)
            require(not border.any(), "the border is not zero")
        self.values = [
            self._image(next(tables[kind]), self.kernel.arguments[i], kind)
            if kind
            else struct.unpack_from("<q", constants, 4 * place)[0]
            for i, (kind, place) in enumerate(build.slots)
        ]

    def _image(self, words, image, kind):
        itemsize = {0x82: 4, 0x62: 2}.get(bits(words[0], 22, 31))
        width, height, pitch = bits(words[1], 0, 14), bits(words[1], 15, 31), bits(words[2], 7, 28)
        found = itemsize, width, height, pitch
        wanted = image.dtype.itemsize, image.width, image.height, image.pitch
        require(found == wanted, f"{image.name} is described as {found}, and is {wanted}")
        order = [bits(words[0], low, low + 2) for low in (4, 7, 10, 13)]
        require(order == ([0, 1, 2, 3] if kind == 1 else [0] * 4), "channels are out of order")
        require(bits(words[0], 0, 2) == 0 and bits(words[2], 29, 31) == 1, "not linear and 2-D")
        is_aligned = words[4] % 64 == 0 and pitch % (64 << bits(words[2], 0, 6)) == 0
        require(is_aligned, f"{image.name} is misaligned")
        return words[4] + words[5] * 2**32

    def _check_range(self):
        sizes = [self.get(0xB990, low, low + 9) + 1 for low in (2, 12, 22)]
        groups = [self.get(0xB999 + axis) for axis in range(3)]
        totals = [self.get(0xB991 + 2 * axis) for axis in range(3)]
        is_whole = totals == [size * count for size, count in zip(sizes, groups, strict=True)]
        require(is_whole and self.get(0xB990, 0, 1) == 3, "threads and groups do not agree")
        threads = math.prod(extent for _, extent in self.kernel.block)
        require(sizes == [threads, 1, 1], f"a group is {sizes}, and the kernel needs {threads}")
        used = self.build.full + math.ceil(self.build.half / 2)
        require(math.ceil(threads / 128) * used <= self.register_file, "too few registers")
        self.variables = self.values[len(self.kernel.arguments) :]
        bound = dict(zip(self.kernel.variables, self.variables, strict=True))
        self.groups = math.prod(evaluate(extent, bound) for _, extent in self.kernel.grid)
        require(groups == [self.groups, 1, 1], f"{groups} groups, for {self.groups} tasks")
        require(0 < self.groups < 2**16, f"{self.groups} groups cannot be launched")

    def run(self):
        """In memory itself, since arguments may overlap. Then the results move to the cache."""
        pairs = list(zip(self.kernel.arguments, self.values, strict=False))
        regions, written = [], []
        bound = dict(zip(self.kernel.variables, self.variables, strict=True))
        for buffer, address in pairs:
            view = self.cache.read(address, nbytes := evaluate(buffer.nbytes, bound))
            regions.append(Region(address, view, np.zeros(nbytes, np.uint8)))
            if buffer in self.kernel.writes:
                written.append((address, view, view.copy()))
        try:
            run_kernel(self.kernel, self.build.target, regions, self.variables, self.groups)
        except EmulationError as error:
            raise Fault(str(error)) from None
        self.cache.dirty += [Line(address, view.copy()) for address, view, _ in written]
        for _, view, before in written:
            view[:] = before
