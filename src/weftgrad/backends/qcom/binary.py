"""Takes what Qualcomm's OpenCL compiler gives, and finds the code and what a launch must know.

The format has no specification. What is known of it comes from other people's reverse engineering.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from weftgrad.errors import DeviceError

VALUE_BYTES = 2048  # The shader's constants: its pointers, scalars and literals.

_SECTION_COUNT, _SECTIONS, _SECTION_BYTES = 0x18, 0x30, 20
_REGISTERS, _LITERALS, _CODE, _CODE_SIZE, _KERNEL = 0, 6, 7, 10, 11  # Numbers of sections.
_LITERAL_BYTES, _SAMPLER_BYTES, _LEAST_PARAMETER_BYTES = 40, 8, 32
_NAME = 0x158  # In the kernel's section.


class Kind(IntEnum):
    VALUE = 0  # A pointer or a scalar.
    TEXTURE = 1  # An image that is read.
    IMAGE = 2  # One that is written.


class Parameter(NamedTuple):
    kind: Kind
    offset: int  # Of a value among the constants, in bytes.


@dataclass(frozen=True)
class Shader:
    """One compiled kernel: its code, and the resources and constants that a launch must set."""

    code: bytes
    entry_offset: int
    full_registers: int
    half_registers: int
    branch_stack: int
    private_bytes: int  # Of a thread.
    shared_bytes: int
    samplers: int
    literals: bytes  # All the constants, with zeros where the values go.
    parameters: tuple[Parameter, ...]

    def count(self, kind: Kind) -> int:
        return sum(parameter.kind is kind for parameter in self.parameters)


def parse(binary: bytes, name: str) -> Shader:
    reader = _Reader(binary, name)
    reader.require(reader.word(_SECTION_COUNT) > _KERNEL, "it has too few sections")
    kernel, registers = reader.start(_KERNEL), reader.start(_REGISTERS)
    reader.require(reader.part(kernel + _NAME, len(name)) == name.encode(), "it has another name")
    code = reader.part(reader.start(_CODE), reader.size(_CODE_SIZE))
    entry_offset, samplers = reader.word(kernel + 0xC4), reader.word(kernel + 0xDC)
    reader.require(entry_offset < len(code), "its entry lies outside its code")
    after_name = kernel + _NAME + len(name)
    parameters = reader.parameters(after_name + -after_name % 4 + _SAMPLER_BYTES * samplers)
    return Shader(
        code=code,
        entry_offset=entry_offset,
        full_registers=reader.word(registers + 0x14),
        half_registers=reader.word(registers + 0x18),
        branch_stack=reader.word(kernel + 0x108) // 2,
        private_bytes=reader.word(kernel + 0xC8),
        shared_bytes=reader.word(kernel + 0xD8),
        samplers=samplers,
        literals=reader.literals(),
        parameters=tuple(parameters),
    )


class _Reader:
    def __init__(self, binary: bytes, name: str) -> None:
        self._binary, self._name = binary, name

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise DeviceError(
                f"the binary of {self._name} is damaged, or in a format that QCOM does not know: "
                f"{otherwise}. DEV=CL does not need to read it."
            )

    def part(self, offset: int, nbytes: int) -> bytes:
        size = len(self._binary)
        self.require(offset + nbytes <= size, f"it ends at byte {size}, before {offset + nbytes}")
        return self._binary[offset : offset + nbytes]

    def word(self, offset: int) -> int:
        return int.from_bytes(self.part(offset, 4), "little")

    def start(self, section: int) -> int:
        return self.word(_SECTIONS + _SECTION_BYTES * section + 4)

    def size(self, section: int) -> int:
        return self.word(_SECTIONS + _SECTION_BYTES * section + 8)

    def literals(self) -> bytes:
        records = self.part(self.start(_LITERALS), self.size(_LITERALS))
        self.require(len(records) % _LITERAL_BYTES == 0, "a literal is cut short")
        constants = bytearray(VALUE_BYTES)
        for value, index, is_full in struct.iter_unpack("<4s12xI4xI12x", records):
            width = 4 if is_full else 2
            self.require((index + 1) * width <= VALUE_BYTES, "a literal lies outside the constants")
            constants[index * width : (index + 1) * width] = value[:width]
        return bytes(constants)

    def parameters(self, at: int) -> Iterator[Parameter]:
        while length := self.word(at):
            self.require(length >= _LEAST_PARAMETER_BYTES, "a parameter is cut short")
            offset, kind = 4 * self.word(at + 12), self.word(at + 28)
            self.require(kind <= max(Kind), f"a parameter is of the unknown kind {kind}")
            is_inside = kind != Kind.VALUE or offset + 8 <= VALUE_BYTES
            self.require(is_inside, "a parameter lies outside the constants")
            yield Parameter(Kind(kind), offset)
            at += length
