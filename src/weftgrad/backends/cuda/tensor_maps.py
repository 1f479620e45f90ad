"""A launch's tensor maps. Each holds an address, so it is made again when its buffer changes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weftgrad.backends.cuda.driver import call
from weftgrad.ir.kernel.asynchronous import maps_of
from weftgrad.ir.kernel.statements import Kernel

NBYTES, ALIGNMENT = 128, 64


def describe(kernel: Kernel) -> list[list[int]]:
    """For each map: its argument, start, shape, strides and box, as the driver counts them."""
    return [
        [
            kernel.arguments.index(tensor.buffer),
            2 * tensor.start,
            *reversed(tensor.shape),
            *(2 * stride for stride in reversed(tensor.strides)),
            *reversed(tensor.box),
        ]
        for tensor in maps_of(kernel)
    ]


class TensorMaps:
    """The encoded TMA descriptors of one launch, which are passed to it by value."""

    def __init__(self, described: Sequence[Sequence[int]], arguments: np.ndarray[Any, Any]) -> None:
        """`arguments` is where the launch's addresses will be, each time it runs."""
        self._described, self._arguments = described, arguments
        self._memory = np.zeros(NBYTES * len(described) + ALIGNMENT, np.uint8)
        first = self._memory.ctypes.data + -self._memory.ctypes.data % ALIGNMENT
        self.places = [first + NBYTES * i for i in range(len(described))]
        self._addresses = [0] * len(described)

    def update(self) -> None:
        for i, (argument, start, *sizes) in enumerate(self._described):
            if (address := int(self._arguments[argument]) + start) != self._addresses[i]:
                self._addresses[i] = 0  # In case this is interrupted.
                encoded = _encode(address, sizes)
                ctypes.memmove(self.places[i], encoded.getPtr(), NBYTES)
                self._addresses[i] = address


def _encode(address: int, sizes: Sequence[int]) -> Any:
    rank = len(sizes) // 3
    return call(
        cu.cuTensorMapEncodeTiled,
        cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        rank,
        address,
        [cu.cuuint64_t(extent) for extent in sizes[:rank]],
        [cu.cuuint64_t(stride) for stride in sizes[rank + 1 : 2 * rank]],  # The first is implied.
        [cu.cuuint32_t(extent) for extent in sizes[2 * rank :]],
        [cu.cuuint32_t(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
