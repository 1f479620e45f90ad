"""The kernels of a code object: their code, how their registers start, and their arguments.

LLVM's "User Guide for AMDGPU Backend" defines the descriptor and the metadata.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.backends.amd.lifter.elf import Image, load_image
from weftgrad.backends.amd.lifter.flow import Program
from weftgrad.errors import FormatError

DYNAMIC_STACK_BYTES = 16 << 10  # For each lane of a kernel whose stack has no known size.
_DESCRIPTOR = struct.Struct("<III4xq24xIIHH")
_WAVE32, _DYNAMIC_STACK = 1 << 10, 1 << 11
_PRELOAD_STUB_BYTES = 256  # Code for firmware that cannot put arguments into registers.


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # "global_buffer", "by_value", "hidden_block_count_x" and so on.
    offset: int
    size: int
    type_name: str  # OpenCL's, or empty.
    alignment: int  # Of the LDS that it points to.


@dataclass(frozen=True)
class KernelInfo:
    """One kernel's descriptor and metadata."""

    program: Program
    image: Image
    lds_bytes: int
    scratch_bytes: int  # For each lane.
    argument_bytes: int
    rsrc2: int
    properties: int  # Its low bits say what the first scalar registers hold.
    preloaded: range  # The words of the arguments that follow those.
    parameters: tuple[Parameter, ...]
    most_threads: int
    required_block: tuple[int, ...] | None


def _parameter(facts: dict[str, Any]) -> Parameter:
    name, kind = str(facts.get(".name", "")), str(facts[".value_kind"])
    offset, size = int(facts[".offset"]), int(facts[".size"])
    if not 0 <= offset <= offset + size <= 1 << 20:
        raise ValueError(f"an argument has {size} bytes at {offset}")
    alignment = max(int(facts.get(".pointee_align", 16)), 1)
    return Parameter(name, kind, offset, size, str(facts.get(".type_name", "")), alignment)


def _kernel(image: Image, code: bytes, facts: dict[str, Any]) -> KernelInfo:
    place = image.symbols[facts[".symbol"]].start
    fields = _DESCRIPTOR.unpack_from(image.memory.data, place)
    lds, scratch, argument_bytes, entry, rsrc1, rsrc2, properties, preload = fields
    preloaded = range(preload >> 7, (preload >> 7) + (preload & 127))
    entry += place + _PRELOAD_STUB_BYTES * bool(preloaded)
    wave = 32 if properties & _WAVE32 and 32 in ARCHITECTURES[image.architecture].waves else 64
    name, mode = str(facts[".name"]), rsrc1 >> 12 & 0xFF
    program = Program(
        name, image.architecture, wave, code, entry, mode, image.text, image.pointed_to
    )
    parameters = tuple(map(_parameter, facts.get(".args", ())))
    required = facts.get(".reqd_workgroup_size")
    return KernelInfo(
        program,
        image,
        lds,
        scratch + DYNAMIC_STACK_BYTES * bool(properties & _DYNAMIC_STACK),
        max([min(argument_bytes, 1 << 20), *(p.offset + p.size for p in parameters)]),
        rsrc2,
        properties,
        preloaded,
        parameters,
        int(facts.get(".max_flat_workgroup_size", 1024)),
        tuple(map(int, required)) if required else None,
    )


def read_kernels(data: bytes) -> dict[str, KernelInfo]:
    image = load_image(data)
    # Data may hold the image's address, which differs from run to run, so it is left out.
    code = bytearray(max((part.stop for part in image.text), default=0))
    for part in image.text:
        code[part.start : part.stop] = image.memory.data[part.start : part.stop]
    frozen = bytes(code)
    try:
        kernels = [
            _kernel(image, frozen, facts) for facts in image.metadata.get("amdhsa.kernels", ())
        ]
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise FormatError(f"its description of a kernel is damaged ({error!r})") from None
    if not kernels:
        raise FormatError("it has no kernel, or no metadata note that describes one")
    return {kernel.program.name: kernel for kernel in kernels}
