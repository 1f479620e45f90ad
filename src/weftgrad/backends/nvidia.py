"""What each generation of NVIDIA's cards has, for the CUDA back end and the emulator alike."""

from __future__ import annotations

from weftgrad.ir.dtype import float16
from weftgrad.ir.kernel import matrix
from weftgrad.ir.kernel.matrix import MatrixInstruction

TURING, AMPERE, HOPPER = 75, 80, 90
INSTALL = "`pip install 'weftgrad[cuda]'`, or `[cuda12]` for CUDA 12"


def matrix_instructions(capability: int, allow_tf32: bool = False) -> tuple[MatrixInstruction, ...]:
    if capability < AMPERE:
        return tuple(i for i in matrix.CUDA_16_8_8 if i.dtype is float16)
    return matrix.CUDA_16_8_16 + matrix.CUDA_16_8_8 + (matrix.CUDA_TF32,) * allow_tf32
