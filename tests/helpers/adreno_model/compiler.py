"""Stands for Qualcomm's compiler. Its binaries have that format, as far as it is known.

Their machine code is noise, by which the model looks up the kernel and what the code expects.
"""

import random
import struct
import uuid
from dataclasses import dataclass

from weftgrad.codegen.render.c.opencl import local_bytes
from weftgrad.codegen.render.entry import entry_of
from weftgrad.ir.kernel.images import Image
from weftgrad.ir.kernel.statements import Space

BUILDS = {}  # By the first 16 bytes of their code.
_PROCESS = uuid.uuid4().hex  # In the version, since no other process could look a cached binary up.


@dataclass
class Build:
    kernel: object
    target: object
    code: bytes
    entry_offset: int
    slots: list  # For each parameter, its kind and its place among the constants, in words.
    literals: list  # Each a value, an index and a width.
    full: int
    half: int
    branches: int
    private: int
    shared: int
    samplers: int


class FakeCompiler:
    extensions = ()

    def __init__(self):
        self.overrides, self.rendered = {}, {}  # Fields of a Build, and kernels by their source.

    @property
    def version(self):
        return f"a model {_PROCESS} {hash(repr(self.overrides))}"

    def watching(self, render):
        def watched(kernel, target):
            self.rendered[source := render(kernel, target)] = kernel, target
            return source

        return watched

    def compile(self, source):
        kernel, target = self.rendered[source]
        chance = random.Random(source + repr(self.overrides))
        kinds = [isinstance(x, Image) * (1 + (x in kernel.writes)) for x in kernel.arguments]
        kinds += [0] * len(kernel.variables)
        # Values lie in no order, so that the driver has to read where.
        places = chance.sample(range(8, 500, 2), len(kinds))
        facts = {
            "code": chance.randbytes(8 * chance.choice((5, 16, 700, 1100, 17_000))),
            "entry_offset": 8 * chance.randrange(4),
            "slots": list(zip(kinds, places, strict=True)),
            "literals": [(chance.getrandbits(32), 3, 4), (chance.getrandbits(16), 1021, 2)],
            "full": chance.randint(1, 24),
            "half": chance.randint(0, 15),
            "branches": chance.randint(0, 9),
            "private": sum(x.nbytes for x in kernel.buffers if x.space is Space.REGISTER),
            "shared": local_bytes(kernel),
            "samplers": int(1 in kinds),
        }
        build = Build(kernel, target, **facts | self.overrides)
        BUILDS[build.code[:16]] = build
        return binary_of(build)


def binary_of(build):
    def filled(nbytes, words):
        data = bytearray(b"\xee" * nbytes)
        for offset, value in words.items():
            struct.pack_into("<I", data, offset, value)
        return bytes(data)

    registers = filled(0x20, {0x14: build.full, 0x18: build.half})
    literals = b"".join(
        filled(40, {0: value | 0xEEEE0000 * (width == 2), 16: index, 24: width == 4})
        for value, index, width in build.literals
    )
    facts = {0xC4: build.entry_offset, 0xC8: build.private, 0xD8: build.shared}
    kernel = filled(0x158, facts | {0xDC: build.samplers, 0x108: 2 * build.branches})
    kernel += entry_of(build.kernel).encode() + b"\0"
    kernel += bytes(-len(kernel) % 4) + b"\xee" * 8 * build.samplers
    for i, (kind, place) in enumerate(build.slots):
        kernel += filled(length := 32 + 4 * (i % 3), {0: length, 12: place, 28: kind})
    sections = registers, literals, build.code, kernel + bytes(4)
    starts = [0x120 + sum(map(len, sections[:i])) for i in range(4)]
    header = dict(zip((0x34, 0xAC, 0xC0, 0x110), starts, strict=True))
    header |= {0x18: 12, 0xB0: len(literals), 0x100: len(build.code)}
    return filled(0x120, header) + b"".join(sections)
