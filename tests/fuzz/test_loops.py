"""Random programs with loops and branches against eager torch. `make fuzz` runs many more."""

import os
import random

import numpy as np
import pytest
from random_loops import MOST_BATCH, MOST_TIME, WEFTGRAD, Program
from support import check

from weftgrad import Context, Tensor, TinyJit, Variable
from weftgrad.compiler.passes import bodies
from weftgrad.support import settings

FIRST = int(os.environ.get("FUZZ_FIRST", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_PROGRAMS", 150)) // 5)
GENERAL = [(4, 2), (2, 5), (7, 3)]  # Sizes that one plan serves, once it has seen them vary.


def compare(program, arrays, results):
    Tensor.realize(*results)
    for got, want in zip(results, program.expected(arrays), strict=True):
        check(got, want, rtol=1e-3, atol=3e-4 * float(np.abs(want).max(initial=1)))


def sizes_for(seed):
    """Times and batch sizes, with a 0 and a 1 among both."""
    rng = random.Random(seed)
    times, batches = [0, 1, MOST_TIME, 3, 2], [0, 1, MOST_BATCH, 2, 2]
    return list(zip(rng.sample(times, 5), rng.sample(batches, 5), strict=True))


def run_plain(program, sizes):
    for call, (time, batch) in enumerate(sizes):
        arrays = program.inputs(call, time, batch)
        compare(program, arrays, program.function_for(WEFTGRAD)(*map(Tensor, arrays)))


def run_jitted(program, sizes):
    jitted = TinyJit(program.function_for(WEFTGRAD))
    for call, (time, batch) in enumerate(sizes):
        arrays = program.inputs(call, time, batch)
        compare(program, arrays, jitted(*map(Tensor, arrays)))
    return jitted


def run_with_variables(program, sizes):
    run = program.function_for(WEFTGRAD)

    @TinyJit
    def jitted(time, batch, h, xs, *rest):
        return run(h[:batch], xs[:time, :batch], *rest[:-1], rest[-1][:time])

    for call, (time, batch) in enumerate(sizes):
        h, xs, *rest = arrays = program.inputs(call, MOST_TIME, MOST_BATCH)
        bound = Variable("t", 0, MOST_TIME).bind(time), Variable("b", 0, MOST_BATCH).bind(batch)
        used = [h[:batch], xs[:time, :batch], *rest[:-1], rest[-1][:time]]
        compare(program, used, jitted(*bound, *map(Tensor, arrays)))


@pytest.mark.slow(keep=3, sample=14)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_loops(seed, monkeypatch):
    if seed % 4 < 2:  # Only a large carry would be double buffered.
        monkeypatch.setattr(bodies, "LEAST_SWAPPED_BYTES", 2)
    program, sizes = Program(seed), sizes_for(seed)
    print(program.source)
    device, options = os.environ.get("TEST_DEVICE", "CPU"), {"NOOPT": int(seed % 10 == 9)}
    with Context(DEV=device, NUM_CPU_THREADS=1 + seed % 2, **options):
        if seed % 3 == 0:
            run_with_variables(program, sizes)
        elif seed % 3 == 1:
            assert run_jitted(program, [sizes[0]] * 3 + sizes[1:] + GENERAL).replays
        else:
            run_plain(program, [*sizes[:2], *GENERAL])


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_random_loops_on_the_emulator(seed):
    program, sizes = Program(-seed % 2**31), sizes_for(seed)
    print(program.source)
    with Context(DEV="EMU", EMU_TARGET=random.Random(seed).choice(settings.EMU_TARGET.allowed)):
        (run_plain if seed % 2 else run_with_variables)(program, sizes[:2])
