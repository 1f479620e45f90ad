"""The architectures that weftgrad compiles for, decodes and lifts."""

from __future__ import annotations

from dataclasses import dataclass

from weftgrad.ir.kernel import matrix
from weftgrad.ir.kernel.matrix import MatrixInstruction


@dataclass(frozen=True)
class Architecture:
    elf_number: int
    waves: tuple[int, ...]  # The usual size first, which is the one that we compile for.
    matrix: tuple[MatrixInstruction, ...]
    features: str = ""  # For LLVM.


# Halves of registers as operands are new in LLVM, and older disassemblers misread them.
ARCHITECTURES = {
    "gfx1100": Architecture(0x41, (32, 64), matrix.RDNA3, "+wavefrontsize32,-real-true16"),
    "gfx1201": Architecture(0x4E, (32, 64), matrix.RDNA4, "+wavefrontsize32,-real-true16"),
    "gfx942": Architecture(0x4C, (64,), matrix.CDNA3),
}
