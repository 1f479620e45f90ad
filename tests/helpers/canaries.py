"""Finds accesses beyond a buffer in CPU memory."""

from contextlib import contextmanager

import numpy as np
import pytest

from weftgrad.runtime.buffer import Allocator

CANARY, MARGIN = 0xFF, 1024  # As any float the bytes are NaN, so a stray read shows in a result.


@contextmanager
def canaries():
    """Each buffer allocated meanwhile gets a margin on both sides, which must not change."""
    blocks = []

    def allocate(allocator, nbytes):
        blocks.append(block := np.full(nbytes + 2 * MARGIN, CANARY, np.uint8))
        return allocator.adopt(block.ctypes.data + MARGIN, nbytes, block)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Allocator, "allocate", allocate)
        yield
    for block in blocks:
        margins = np.stack([block[:MARGIN], block[-MARGIN:]])
        assert (margins == CANARY).all(), f"a store missed its {len(block) - 2 * MARGIN} bytes"
