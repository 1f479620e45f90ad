"""The devices that the emulator can stand for.

Each has few cores, so that small tests already take the paths that large problems take on a card.
"""

from __future__ import annotations

from dataclasses import replace

from weftgrad.ir import matrix
from weftgrad.ir.dtype import float16
from weftgrad.ir.matrix import MatrixInstruction
from weftgrad.ir.target import Target, Threads

CORES = 4


def _gpu(threads: Threads, instructions: tuple[MatrixInstruction, ...]) -> Target:
    return Target(16, 255, CORES, 64 << 10, 4 << 20, True, True, threads, instructions)


_TURING = tuple(instruction for instruction in matrix.CUDA_16_8_8 if instruction.dtype is float16)
TARGETS = {
    "sm_75": _gpu(Threads(32, 1024, 2**31 - 1, 64 << 10), _TURING),
    "sm_80": _gpu(
        Threads(32, 1024, 2**31 - 1, 163 << 10), matrix.CUDA_16_8_16 + matrix.CUDA_16_8_8
    ),
    "rdna3": _gpu(Threads(32, 1024, 2**22 - 1, 64 << 10), matrix.RDNA3),
    "rdna4": _gpu(Threads(32, 1024, 2**22 - 1, 64 << 10), matrix.RDNA4),
    "cdna3": _gpu(Threads(64, 1024, 2**22 - 1, 64 << 10), matrix.CDNA3),
    "metal": _gpu(Threads(32, 1024, 2**31 - 1, 32 << 10, has_float64=False), matrix.METAL),
    "intel": _gpu(Threads(8, 256, 65535, 64 << 10, has_float64=False), matrix.INTEL),
    "amx": Target(16, 32, CORES, 128 << 10, 4 << 20, False, True, matrix=(matrix.AMX,)),
}

# tf32 drops bits of float32 operands, so a target has it only when the user allows that.
TF32_SUFFIX = "+tf32"
_AMPERE = TARGETS["sm_80"]
VARIANTS = TARGETS | {
    "sm_80" + TF32_SUFFIX: replace(_AMPERE, matrix=(*_AMPERE.matrix, matrix.CUDA_TF32))
}
