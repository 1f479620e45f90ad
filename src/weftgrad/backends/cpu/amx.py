"""Decides whether this process may use Intel's AMX: Linux must allow it, and a test must pass.

The feature flag alone says neither. A tile instruction without permission ends the process.
"""

from __future__ import annotations

import ctypes
import sys
import warnings
from functools import cache

import numpy as np

from weftgrad.backends.cpu.codegen import Loader, compile_object
from weftgrad.backends.cpu.processor import Processor
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.render.llvm.cpu import ENTRY, render
from weftgrad.ir.dtype import uint32
from weftgrad.ir.kernel import dots
from weftgrad.ir.kernel.statements import Buffer

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_SIDE = dots.TILE_SIDE


@cache
def with_usable_tiles(processor: Processor) -> Processor:
    """The same processor, or if its tiles cannot be used, the same without them."""
    if not (instructions := [dot for dot in processor.dots if dot.on_tiles]):
        return processor
    if not request_tiles():  # An older kernel, another system, or too small a stack for signals.
        return processor.without("amx")
    if wrong := _failing(processor, instructions):
        warnings.warn(f"AMX is not used, as {wrong} gave wrong results", stacklevel=2)
        return processor.without("amx")
    return processor


def request_tiles() -> bool:
    """The permission covers all threads and survives `fork`, but not `exec`."""
    numbers = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*numbers)


def _failing(processor: Processor, instructions: list[dots.DotInstruction]) -> list[str]:
    """Multiplies two tiles with each. Small whole numbers make every sum exact."""
    data = Buffer("data", uint32, len(instructions) * 3 * _SIDE**2)
    b = Builder("amx_test", target := processor.target(1))
    b.add(dots.ConfigureTiles(((_SIDE, _SIDE),) * 3))
    for i, instruction in enumerate(instructions):
        b.add(dots.ClearTile(2))
        for tile in 0, 1:
            b.add(dots.LoadTile(tile, data, (3 * i + tile) * _SIDE**2, _SIDE))
        b.add(dots.MultiplyTiles(instruction.name, 2, 0, 1))
        b.add(dots.StoreTile(2, data, (3 * i + 2) * _SIDE**2, _SIDE))
    b.add(dots.ConfigureTiles(()))
    image = compile_object(render(b.finish(), target), processor)
    library = Loader(processor).load(image, ENTRY)

    tiles, wanted = np.zeros((len(instructions), 3, _SIDE, _SIDE), np.uint32), []
    for instruction, own in zip(instructions, tiles, strict=True):
        numbers = (
            np.arange(2 * _SIDE**2 * instruction.group).reshape(2, _SIDE, _SIDE, -1) ** 2 % 251
        )
        operands = []
        for tile, dtype in enumerate((instruction.a, instruction.b)):
            operands.append(x := (numbers[tile] - 125 * (dtype.min < 0)))
            members = x.astype(np.float32).view(np.uint16)[..., 1::2] if dtype.is_float else x
            own[tile] = members.astype(f"u{dtype.itemsize}").view(np.uint32)[..., 0]
        wanted.append(np.einsum("mkg,kng->mn", *operands))
    arguments = ctypes.c_void_p(tiles.ctypes.data)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    kernel(library.addresses[ENTRY])(ctypes.addressof(arguments), 0, None)
    results = zip(instructions, tiles[:, 2], wanted, strict=True)
    return [x.name for x, got, want in results if (got.view(x.accumulator.name) != want).any()]
