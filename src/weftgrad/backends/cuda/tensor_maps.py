"""A launch's tensor maps. Each holds an address and sizes, and is made again when they change."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weftgrad.backends.cuda.driver import call
from weftgrad.errors import DeviceError
from weftgrad.ir.index import Size, evaluator
from weftgrad.ir.kernel.asynchronous import LONGEST_SIDE, maps_of
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.tabulate import from_table, tabulated

NBYTES, ALIGNMENT = 128, 64


def describe(kernel: Kernel) -> list[Any]:
    """The kernel's variables, and then for each map its argument, start, shape, strides and box.

    They are as the driver counts them, and in the form that the cache can store.
    """
    maps: list[Sequence[Size]] = [
        [
            kernel.arguments.index(tensor.buffer),
            2 * tensor.start,
            *reversed(tensor.shape),
            *(2 * stride for stride in reversed(tensor.strides)),
            *reversed(tensor.box),
        ]
        for tensor in maps_of(kernel)
    ]
    return [tabulated(sizes) for sizes in (kernel.variables, *maps)] if maps else []


class TensorMaps:
    """The encoded TMA descriptors of one launch, which are passed to it by value."""

    def __init__(self, described: Sequence[Any], words: np.ndarray[Any, Any]) -> None:
        """Each run has the launch's count of tasks, its addresses and its variables in `words`."""
        self._variables, *self._maps = map(from_table, described)
        self._words, self._last_words = words, list[int]()
        self._memory = np.zeros(NBYTES * len(self._maps) + ALIGNMENT, np.uint8)
        first = self._memory.ctypes.data + -self._memory.ctypes.data % ALIGNMENT
        self.places = [first + NBYTES * i for i in range(len(self._maps))]
        self._encoded = [list[int]() for _ in self._maps]

    def update(self) -> None:
        tasks, *words = self._words.tolist()
        if words == self._last_words or tasks <= 0:  # The driver refuses an empty map.
            return
        self._last_words = []  # In case this is interrupted, as below.
        value_of = evaluator(dict(zip(self._variables[::-1], words[::-1], strict=False)))
        for i, described in enumerate(self._maps):
            argument, start, *sizes = map(value_of, described)
            if (wanted := [words[argument] + start, *sizes]) != self._encoded[i]:
                self._encoded[i], encoded = [], _encode(*wanted)
                ctypes.memmove(self.places[i], encoded.getPtr(), NBYTES)
                self._encoded[i] = wanted
        self._last_words = words


def _encode(address: int, *sizes: int) -> Any:
    if (longest := max(sizes[: (rank := len(sizes) // 3)])) > LONGEST_SIDE:
        raise DeviceError(f"Hopper's kernels cannot address an axis of {longest}: set HOPPER=0")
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
