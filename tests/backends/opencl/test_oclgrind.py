"""Oclgrind interprets kernels, and reports races, stray accesses and barriers that some skip."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from runtimes import needs
from support import run_python

PROGRAM = shutil.which("oclgrind")
LIBRARY = PROGRAM and Path(PROGRAM).resolve().parents[1] / "lib/oclgrind/liboclgrind-rt-icd.so"
pytestmark = needs(
    LIBRARY and LIBRARY.exists() and find_spec("pyopencl"), "needs pyopencl and oclgrind"
)


@pytest.fixture
def findings(tmp_path):
    """Runs a program on a device with the least that GPUs have, and gives what was reported."""
    (tmp_path / "oclgrind.icd").write_text(str(LIBRARY))
    log = tmp_path / "log"

    def run(source):
        preamble = "from weftgrad import *\nassert 'Oclgrind' in Device['CL'].describe()\n"
        run_python(
            preamble + source,
            DEV="CL",
            CACHELEVEL=0,
            PYTHONPATH=Path(__file__).parents[2] / "helpers",
            OCL_ICD_VENDORS=tmp_path,
            OCLGRIND_DATA_RACES=1,
            OCLGRIND_MAX_WGSIZE=256,
            OCLGRIND_LOCAL_MEM_SIZE=32 << 10,
            OCLGRIND_LOG=log,
        )
        return log.read_text()

    return run


SAMPLE = """
from dataclasses import replace
from device_programs import PROGRAMS
def check(*names):
    for name in names:
        replace(PROGRAMS[name], gradients=False).check()
check("softmax", "transpose", "tiny matmul", "half matmul", "row scans", "short sorts")
check("scatter maximum", "last write stays")
with Context(IMAGE=1):
    check("convolution")
"""
ROW_SUM = """
from weftgrad.codegen.builder import Builder
if {forgets}:
    Builder.barrier = lambda *_: None
Tensor([1.0] * 2000).sum().item()
"""


@pytest.mark.slow
def test_a_sample_of_kernels_is_right_and_clean(findings):
    assert findings(SAMPLE) == ""


def test_a_missing_barrier_is_noticed(findings):
    assert findings(ROW_SUM.format(forgets=False)) == ""
    assert "data race at local memory" in findings(ROW_SUM.format(forgets=True))
