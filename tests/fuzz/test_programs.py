"""Random programs against eager torch. `make fuzz` runs many more."""

import dataclasses
import os
import random

import numpy as np
import pytest
from random_programs import Program
from support import check

from weftgrad import Context, Tensor, TinyJit, checkpoint, vmap
from weftgrad.compiler.sharding import collectives
from weftgrad.support import settings

FIRST = int(os.environ.get("FUZZ_FIRST", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("FUZZ_PROGRAMS", 150)))


def compare(program, arrays, results, inputs):
    results = [*results, *inputs] if program.writes_inputs else results
    expected = [x.detach().numpy() for x in program.expected(arrays)]
    scale = max(float(np.abs(x).max(initial=1)) for x in expected)
    for got, want in zip(results, expected, strict=True):
        check(got, want, rtol=1e-4, atol=2e-4 * scale)


@pytest.mark.slow(keep=25, sample=70)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    with Context(DEV=os.environ.get("TEST_DEVICE", "CPU")):
        run(seed)


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_program_on_the_emulator(seed):
    with Context(DEV="EMU", EMU_TARGET=random.Random(seed).choice(settings.EMU_TARGET.allowed)):
        run(seed)


def run(seed):
    program, rng = Program(seed), random.Random(-seed)
    print(program)

    def interrupt(tensor):
        if rng.random() < 0.15:
            tensor.realize() if program.writes_inputs else tensor.numpy()

    with Context(NOOPT=int(seed % 10 == 9), NUM_CPU_THREADS=rng.choice([1, 2, 3])):
        if seed % 3 == 0:
            function, calls = TinyJit(program.run), []
            for arrays in program.inputs:
                inputs = [Tensor(array) for array in arrays]
                calls.append((arrays, function(*inputs), inputs))
            assert function.captured
            for call in calls:
                compare(program, *call)
        elif seed % 6 == 1 and not program.writes_inputs:
            batches = [Tensor(np.stack(arrays)) for arrays in zip(*program.inputs, strict=True)]
            results = vmap(program.run)(*batches)
            Tensor.realize(*results)
            for n, arrays in enumerate(program.inputs):
                compare(program, arrays, [result.numpy()[n] for result in results], None)
        else:
            inputs = [Tensor(array) for array in program.inputs[0]]
            options = {"wrap": checkpoint} if seed % 5 == 0 else {}
            results = program.run(*inputs, interrupt=interrupt, **options)
            if seed % 3 == 1:
                Tensor.realize(*results, *inputs)
            compare(program, program.inputs[0], results, inputs)


GROUPS = [("CPU", "CPU:1"), ("CPU:1", "CPU:2", "CPU:3"), ("CPU:3", "CPU", "CPU:2", "CPU:1")]
GROUPS += [*GROUPS, ("EMU", "CPU:1"), ("EMU", "EMU:1")]


@pytest.mark.slow(keep=6, sample=35)
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_random_program_on_several_devices(seed, monkeypatch):
    """With inputs split at random, and values split anew along the way."""
    program, rng = Program(seed), random.Random(-seed)
    devices = rng.choice(GROUPS)
    monkeypatch.setattr(collectives, "SMALLEST_RING", rng.choice([0, 1 << 16]))
    print(program, devices)

    def split(tensor, choice):
        axes = [axis for axis, size in enumerate(tensor.shape) if size % len(devices) == 0]
        return tensor.shard(devices, [*axes, *axes, None][int(choice * (2 * len(axes) + 1))])

    def with_new_splits(step, number):
        same = random.Random(seed * 100 + number)
        is_split, choice = same.random() < 0.3, same.random()  # A draw inside would stop replays.

        def ours(*operands):
            return split(step.ours(*operands), choice) if is_split else step.ours(*operands)

        return dataclasses.replace(step, ours=ours, theirs=step.theirs or step.ours)

    program.steps = [
        with_new_splits(step, i) if step.kind == "value" else step
        for i, step in enumerate(program.steps)
    ]
    function = TinyJit(program.run) if seed % 3 == 0 else program.run
    with Context(DEV=devices[0]):
        for arrays in program.inputs if seed % 3 == 0 else program.inputs[:1]:
            same = random.Random(seed)
            inputs = [split(Tensor(array), same.random()) for array in arrays]
            if seed % 2:
                Tensor.realize(*inputs)
            results = function(*inputs)
            if seed % 4 < 2:
                Tensor.realize(*results, *inputs)
            compare(program, arrays, results, inputs)
