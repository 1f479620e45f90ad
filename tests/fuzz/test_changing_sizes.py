"""Random programs on a sequence of sizes, against eager torch. `make fuzz` runs many more."""

import os
import random
import warnings

import numpy as np
import pytest
from resized_programs import ResizedProgram
from support import check

from weftgrad import Context, Tensor, TinyJit, Variable
from weftgrad.backends.emulator import targets
from weftgrad.errors import JitWarning

FIRST = int(os.environ.get("FUZZ_FIRST", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_PROGRAMS", 150)) // 5)


def with_variables(function):
    """Each axis gets a Variable of its own, so all that must be equal has to be unified."""

    def call(*inputs):
        sizes = iter(range(100))
        shapes = [[Variable(f"n{next(sizes)}").bind(n) for n in x.shape] for x in inputs]
        return function(*map(Tensor.reshape, inputs, shapes))

    return call


def run(seed, calls):
    program = ResizedProgram(seed)
    print(program)
    function = [TinyJit, TinyJit, lambda f: f, with_variables][seed % 4](program.run)
    for arrays in program.calls(calls):
        if (expected := program.expected(arrays)) is None:
            continue
        print([x.shape for x in arrays])
        with warnings.catch_warnings(action="ignore", category=JitWarning):
            results = function(*map(Tensor, arrays))
        Tensor.realize(*results)
        scale = max(float(np.abs(x).max(initial=1)) for x in expected)
        for got, want in zip(results, expected, strict=True):
            check(got, want, rtol=1e-3, atol=2e-3 * scale)


@pytest.mark.slow(keep=3, sample=14)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    with Context(DEV=os.environ.get("TEST_DEVICE", "CPU")):
        run(seed, 8)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_random_program_on_the_emulator(seed):
    """It checks every access against the buffers' actual sizes."""
    with Context(DEV="EMU", EMU_TARGET=random.Random(seed).choice(list(targets.TARGETS))):
        run(seed + 1000, 3)
