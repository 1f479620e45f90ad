"""Random kernels give the same bits when built for a GPU and lifted as when built for the host.

FUZZ_PROGRAMS=n runs more of them. A seed fixes the program, the architecture and the level.
"""

import os
import shutil

import numpy as np
import pytest
from amd_support.corpus import ARCHITECTURES, built, needs_clang
from amd_support.random_kernels import BLOCK, FLAGS, GROUPS, random_program, run_on_host
from amd_support.values import differs

from weftgrad import amd

LEVELS = (2, 1, 3, 0, 2)  # Five, so that each level meets each of the three architectures.


def runs():
    for seed in range(int(os.environ.get("FUZZ_PROGRAMS", 3))):
        architecture, level = ARCHITECTURES[seed % 3], LEVELS[seed % 5]
        yield pytest.param(seed, architecture, level, id=f"{seed}-{architecture}-O{level}")


@pytest.mark.slow(keep=1)
@needs_clang
@pytest.mark.parametrize(("seed", "architecture", "level"), list(runs()))
def test_random_kernel(seed, architecture, level, tmp_path):
    program = random_program(seed)
    # The cache goes when the run ends, and pytest keeps its own folders.
    source = tmp_path / "kernel.cl"
    source.write_text(program.source())
    code = shutil.copy(built(source, architecture, level, FLAGS), tmp_path / "kernel.o")
    print(f"source: {source}\nobject: {code}")  # Shown if lifting raises.

    inputs, got, want = program.input_table(), program.output_table(), program.output_table()
    run_on_host(source, inputs, want)
    amd.load(code)["run"](inputs, got, grid=(GROUPS, 1, 1), block=(BLOCK, 1, 1))

    for row, statement in enumerate(program.statements):
        lifted, host = statement.type.values(got[row]), statement.type.values(want[row])
        wrong = np.flatnonzero(differs(lifted, host).any(axis=1))
        if len(wrong):
            item = wrong[0]
            pytest.fail(
                f"statement {row} differs for {len(wrong)} items. Item {item} gave "
                f"{lifted[item].tolist()}, and {host[item].tolist()} on the host.\n"
                f"{statement.text}\ninputs: {program.operands(statement, inputs, item)}\n"
                f"source: {source}\nobject: {code}"
            )
