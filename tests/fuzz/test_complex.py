"""Random views, arithmetic and transforms of small complex tensors, against NumPy.

Pairs are loaded two registers at a time, so a short or padded row turns whole registers off.
"""

import os
import random

import numpy as np
import pytest
from support import stored, supported_isas

from weftgrad import Context, fft

FIRST = int(os.environ.get("FUZZ_FIRST", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_PROGRAMS", 150)))
SIZES = (1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 19, 24)


def random_step(rng, ours, theirs):
    axis = rng.choice([-1, rng.randrange(theirs.ndim)]) % theirs.ndim
    size, n = theirs.shape[axis], rng.choice(SIZES) + rng.randrange(2)
    match rng.choice(["fft", "ifft", "rfft", "irfft", "pad", "cut", "flip", "swap", "multiply"]):
        case "rfft":
            return fft.rfft(ours.imag, n, axis), np.fft.rfft(theirs.imag, n, axis)
        case "irfft":
            return fft.irfft(ours, n, axis) * 1j, np.fft.irfft(theirs, n, axis) * 1j
        case "fft" | "ifft" as name:
            return getattr(fft, name)(ours, n, axis), getattr(np.fft, name)(theirs, n, axis)
        case "pad":
            ends = [(0, 0)] * theirs.ndim
            ends[axis] = rng.choice([(0, n), (n, 0), (2, n)])
            return ours.pad(tuple(ends)), np.pad(theirs, ends)
        case "cut":
            index = (*[slice(None)] * axis, slice(rng.randrange(size), None, rng.choice([1, 1, 2])))
            return ours[index], theirs[index]
        case "flip":
            return ours.flip(axis), np.flip(theirs, axis)
        case "swap":
            return ours.transpose(0, axis), theirs.swapaxes(0, axis)
    other = random_values(rng, theirs.shape[axis:], theirs.dtype)
    return ours * stored(other).conj(), theirs * other.conj()


def random_values(rng, shape, dtype):
    parts = np.random.default_rng(rng.randrange(1 << 30)).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1]).astype(dtype)


def assert_near(ours, theirs):
    tolerance = 100 * np.finfo(theirs.dtype).eps * max(1, abs(theirs).max())
    np.testing.assert_allclose(ours.numpy(), theirs, 0, tolerance, equal_nan=False, strict=True)


@pytest.mark.slow(keep=4, sample=75)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    rng = random.Random(seed)
    theirs = random_values(rng, rng.choices(SIZES, k=rng.randint(1, 3)), rng.choice("FD"))
    with Context(CPU_ISA=rng.choice(supported_isas())):
        ours = stored(theirs)
        for _ in range(rng.randint(1, 4)):
            ours, theirs = random_step(rng, ours, theirs)
        assert_near(ours, theirs)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("dtype", "FD")
@pytest.mark.parametrize("given", [1, 2, 4, 8])
def test_a_row_that_fills_half_of_a_load_is_padded_with_zeros(given, dtype, isa):
    values = random_values(random.Random(0), (33, given), dtype)
    with Context(CPU_ISA=isa):
        assert_near(fft.fft(stored(values), 2 * given + 1), np.fft.fft(values, 2 * given + 1))
