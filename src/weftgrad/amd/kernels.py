"""Code objects and their kernels, as the user sees them."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from weftgrad.amd.arguments import Memory, extents_of, pack
from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.backends.amd.isa.disassembler import text_of
from weftgrad.backends.amd.isa.instruction import Instruction
from weftgrad.backends.amd.lifter.code_object import KernelInfo, read_kernels
from weftgrad.backends.amd.lifter.dispatch import dispatch
from weftgrad.backends.amd.lifter.flow import Program, find_graph, is_branch, target_of
from weftgrad.backends.amd.lifter.launch import Start, launch
from weftgrad.backends.amd.lifter.lift import check_known, lift
from weftgrad.backends.amd.lifter.native import compile_program, processor
from weftgrad.errors import DeviceError, DTypeError, FormatError, MissingKernelError, ShapeError
from weftgrad.formats.input import InputFile
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.support.reading import fault

_KEEPS_SUBNORMALS = 0xF0


class Kernel:
    """Call it to run it. It is lifted and compiled when it is first called."""

    def __init__(self, info: KernelInfo) -> None:
        self._info, self._program = info, info.program
        self._graph = find_graph(info.program)
        self.name: str = info.program.name
        self.wave: int = info.program.wave

    def __call__(self, *arguments: Any, grid: Any, block: Any, shared: int = 0) -> None:
        """Runs `grid` workgroups of `block` threads, with `shared` bytes of dynamic LDS.

        Arrays and Tensors are written in place. A Python float is passed as a float and an int as
        an integer, unless the kernel is OpenCL's and so declares its types.
        """
        if not isinstance(shared, int | np.integer) or shared < 0:
            raise ShapeError(f"shared is a number of bytes, and not {shared!r}")
        extents, memory = (extents_of("grid", grid), extents_of("block", block)), Memory()
        packed, lds_bytes = pack(self._info, arguments, memory)
        dispatch(self._info, *extents, packed, memory.ranges, lds_bytes + int(shared))
        memory.write_back()

    def compile(self) -> None:
        """Does now what the first call would."""
        compile_program(self._program)

    def assembly(self) -> str:
        """Each instruction that can be reached, with its offset and its words."""
        lines = []
        for i in sorted(self._graph.instructions, key=lambda instruction: instruction.offset):
            words = " ".join(i.data[at : at + 4][::-1].hex() for at in range(0, len(i.data), 4))
            lines.append(f"{i.offset:6x}:  {words:26}  {text_of(i, self._program.architecture)}")
        return "\n".join(lines)

    def blocks(self) -> dict[int, tuple[list[str], tuple[int, ...]]]:
        """The control-flow graph. For each block's offset: its lines, and where it may go next.

        A branch shows its target's offset, which is also the first of its block's exits.
        """
        architecture, graph = self._program.architecture, self._graph

        def text(instruction: Instruction) -> str:
            line = text_of(instruction, architecture)
            if not is_branch(instruction):
                return line
            return f"{line.rpartition(' ')[0]} {target_of(instruction):#x}"

        return {
            offset: (list(map(text, block.instructions)), graph.exits(block))
            for offset, block in graph.blocks.items()
        }

    def ir(self) -> str:
        """The kernel IR that runs one wave."""
        return print_kernel(lift(self._program, self._graph, processor().target(1)).kernel)

    def __repr__(self) -> str:
        return f"<kernel {self.name} for {self._program.architecture}>"


class Module(Mapping[str, Kernel]):
    """The kernels of a code object, by name. A C++ kernel can also be had by its plain name."""

    def __init__(self, kernels: dict[str, Kernel], architecture: str) -> None:
        self._kernels, self.architecture = kernels, architecture

    def __getitem__(self, name: str) -> Kernel:
        return self._kernels[_full_name(name, list(self._kernels))]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return f"<module for {self.architecture} with {', '.join(self)}>"


def _plain_names(mangled: str) -> list[str]:
    """`_ZN2v23addEPf` gives `v2::add` and `add`. Each part of a C++ name follows its length."""
    rest, parts = mangled.encode(), list[str]()
    if not rest.startswith(b"_Z"):
        return []
    is_nested = rest.startswith(b"_ZN")  # Otherwise a second name is the type of a parameter.
    rest = rest[2 + is_nested :]
    while (is_nested or not parts) and (length := re.match(rb"L?(\d+)", rest)):  # L is `static`.
        end = length.end() + int(length[1])
        parts.append(rest[length.end() : end].decode(errors="replace"))
        rest = rest[end:]
    return ["::".join(parts[first:]) for first in range(len(parts))]


def _full_name(name: str, names: list[str]) -> str:
    found = [name] if name in names else [full for full in names if name in _plain_names(full)]
    if len(found) != 1:
        how_many = "more than one" if found else "no"
        listed = ", ".join(found or names)
        raise MissingKernelError(f"{how_many} kernel is called {name!r}: choose from {listed}")
    return found[0]


def load(
    source: str | os.PathLike[str] | bytes | bytearray | memoryview,
    only: Sequence[str] | None = None,
    check: bool = True,
) -> Module:
    """Reads a relocatable object or a linked `.hsaco`, from a path or from its bytes.

    It raises FormatError if a kernel has an instruction that cannot be lifted. `only` names the
    kernels to take. Without `check` such a kernel can still be looked at, and raises when called.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        name, data = "the code object", bytes(source)
    else:
        with InputFile.open(source) as file:
            name, data = file.name, file.read(0, file.size)
    try:
        found = read_kernels(data)
        names = [only] if isinstance(only, str) else found if only is None else only
        kernels = {full: Kernel(found[full]) for full in (_full_name(n, [*found]) for n in names)}
        for kernel in kernels.values() if check else ():
            check_known(kernel._program, kernel._graph)
    except FormatError as error:
        raise fault(name, error) from None
    return Module(kernels, next(iter(found.values())).program.architecture)


def run(
    code: bytes,
    architecture: str,
    *,
    grid: Any,
    block: Any,
    rsrc2: int,
    user_registers: Sequence[Any] = (),
    buffers: Sequence[Any] = (),
    scratch_bytes: int = 0,
    lds_bytes: int | None = None,
    wave: int | None = None,
) -> None:
    """Runs bare machine code from its first byte.

    A user register is an int, or an array or Tensor, whose address fills two. `buffers` are any
    other arrays that the code may use, whose addresses it finds in memory. `scratch_bytes` is for
    each lane. Without `lds_bytes`, the size of LDS is the one in `rsrc2`.
    """
    if architecture not in ARCHITECTURES:
        raise DeviceError(f"the lifter has {', '.join(ARCHITECTURES)}, and not {architecture!r}")
    waves = ARCHITECTURES[architecture].waves
    if (wave := wave or waves[0]) not in waves:
        raise DeviceError(f"{architecture} has no waves of {wave}")
    memory, registers = Memory(), list[int]()
    for number, value in enumerate(user_registers):
        if getattr(value, "ndim", 0):
            address = memory.array_of(value, f"user register {number}").ctypes.data
            registers += address & 0xFFFF_FFFF, address >> 32
        elif hasattr(value, "__index__") and -(2**31) <= (word := operator.index(value)) < 2**32:
            registers.append(word % 2**32)
        else:
            raise DTypeError(f"a user register is an array or 32 bits, and not {value!r:.60}")
    if len(registers) > (count := rsrc2 >> 1 & 31):
        raise DTypeError(f"rsrc2 declares {count} user registers, and {len(registers)} are given")
    for number, value in enumerate(buffers):
        memory.array_of(value, f"buffer {number}")
    code = bytes(code)
    program = Program(
        "the code", architecture, wave, code, 0, _KEEPS_SUBNORMALS, (range(len(code)),)
    )
    image = memory.array_of(np.frombuffer(code, np.uint8), "the code").ctypes.data
    lds_bytes = 512 * (rsrc2 >> 15 & 511) if lds_bytes is None else lds_bytes
    start = Start(rsrc2, registers, lds_bytes, scratch_bytes, image)
    launch(program, start, extents_of("grid", grid), extents_of("block", block), memory.ranges)
    memory.write_back()
