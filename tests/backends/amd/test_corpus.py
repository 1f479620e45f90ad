"""Kernels that clang built, lifted and compared with NumPy.

Half of them run once, with architectures and optimisation levels dealt round. AMD_CORPUS=all runs
every kernel for every architecture at every level.
"""

import zlib
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from amd_support.cases.case import CASES, Launcher
from amd_support.cases.waves import RDNA
from amd_support.corpus import KERNELS, LEVELS, built, needs_clang
from amd_support.sampling import EVERYTHING, some

from weftgrad import amd

WAVE64 = "lanes_wave64.cl"


def runs():
    wide = [
        replace(case, source=WAVE64, architectures=RDNA)
        for case in CASES
        if case.source in ("control.cl", "lanes.cl")
    ]
    for turn, case in enumerate(some(CASES, 2) + some(wide, 5)):
        name = case.kernel + "_wave64" * (case.source == WAVE64)
        pairs = list(product(LEVELS, case.architectures))
        if not EVERYTHING:  # A step of 5 changes both, and meets every pair.
            pairs = [pairs[turn * 5 % len(pairs)]]
        for level, architecture in pairs:
            yield pytest.param(case, architecture, level, id=f"{name}-{architecture}-O{level}")


@pytest.mark.slow(keep=2, sample=28)
@needs_clang
@pytest.mark.parametrize(("case", "architecture", "level"), list(runs()))
def test_kernel(case, architecture, level):
    kernel = amd.load(built(KERNELS / case.source, architecture, level))[case.kernel]
    lanes = 64 if architecture == "gfx942" or case.source == WAVE64 else 32
    rng = np.random.default_rng(zlib.crc32(case.kernel.encode()))
    with np.errstate(all="ignore"):  # References overflow on purpose.
        case.check(Launcher(kernel, architecture, lanes), rng)
