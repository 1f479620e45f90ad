"""The devices that the emulator can stand for.

Each has few cores, so that small tests already take the paths that large problems take on a card.
"""

from __future__ import annotations

from dataclasses import replace

from weftgrad.backends.nvidia import AMPERE, TURING, matrix_instructions
from weftgrad.ir.kernel import dots, matrix
from weftgrad.ir.kernel.images import Images, dense_pitch
from weftgrad.ir.kernel.matrix import MatrixInstruction
from weftgrad.ir.target import Target, Threads

CORES = 4
MOST_IMAGE_SIDE = 256


def _gpu(threads: Threads, instructions: tuple[MatrixInstruction, ...]) -> Target:
    return Target(16, 255, CORES, 64 << 10, 4 << 20, True, True, threads, instructions)


def _cpu(vector_bytes: int, *instructions: dots.DotInstruction) -> Target:
    registers, is_masked = 16 if vector_bytes == 32 else 32, vector_bytes == 64
    sizes = vector_bytes, registers, CORES, 32 << 10, 1 << 20
    return Target(*sizes, is_masked, True, dots=instructions, shuffle_reach=16)


_TURING, _AMPERE = matrix_instructions(TURING), matrix_instructions(AMPERE)
TARGETS = {
    "sm_75": _gpu(Threads(32, 1024, 2**31 - 1, 64 << 10), _TURING),
    "sm_80": _gpu(Threads(32, 1024, 2**31 - 1, 163 << 10), _AMPERE),
    "sm_90": _gpu(Threads(32, 1024, 2**31 - 1, 227 << 10), _AMPERE).asynchronous(True, True),
    "rdna3": _gpu(Threads(32, 1024, 2**22 - 1, 64 << 10), matrix.RDNA3),
    "rdna4": _gpu(Threads(32, 1024, 2**22 - 1, 64 << 10), matrix.RDNA4),
    "cdna3": _gpu(Threads(64, 1024, 2**22 - 1, 64 << 10), matrix.CDNA3),
    "metal": _gpu(Threads(32, 1024, 2**31 - 1, 32 << 10, has_float64=False), matrix.METAL),
    "intel": _gpu(Threads(8, 256, 65535, 64 << 10, has_float64=False), matrix.INTEL),
    "amx": Target(16, 32, CORES, 128 << 10, 4 << 20, False, True, matrix=(matrix.AMX,)),
    "sapphire_rapids": _cpu(64, *dots.TDPB, dots.TDPBF16PS, dots.VPDPBUSD),
    "zen4": _cpu(64, dots.VDPBF16PS, dots.VPDPBUSD),
    "haswell": _cpu(32, dots.PMADDUBSW, dots.PSIGNB, dots.PMADDWD),
    "neoverse": replace(_cpu(16, dots.SDOT), multiplies_by_lane=True, sums_in_flight=16),
}

# What a target has only if the user asks for it, as on a card.
TF32_SUFFIX, ASYNC_SUFFIX, IMAGE_SUFFIX = "+tf32", "+async", "+images"
VARIANTS = TARGETS | {"sm_80" + ASYNC_SUFFIX: TARGETS["sm_80"].asynchronous()}
VARIANTS |= {
    name + TF32_SUFFIX: replace(target, matrix=matrix_instructions(AMPERE, allow_tf32=True))
    for name, target in VARIANTS.items()
    if target.matrix == _AMPERE
}
VARIANTS["sapphire_rapids" + TF32_SUFFIX] = replace(TARGETS["sapphire_rapids"], splits_float32=True)


def _gapped_pitch(width: int, height: int, itemsize: int) -> int:
    """Leaves bytes between rows that are never written, so that a read of them shows."""
    return dense_pitch(width + 1, height, itemsize)


VARIANTS |= {
    name + IMAGE_SUFFIX: replace(target, images=Images(MOST_IMAGE_SIDE, _gapped_pitch))
    for name, target in VARIANTS.items()
    if target.threads
}
