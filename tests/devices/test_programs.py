import numpy as np
import pytest
from device_programs import PROGRAMS
from support import check

from weftgrad import Tensor


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    program = PROGRAMS[name]
    results = program.results()
    Tensor.realize(*results)
    for got, want in zip(results, program.expected(), strict=True):
        scale = float(np.abs(want).max()) if want.dtype.kind == "f" else 0
        check(got, want, atol=program.tolerance * scale)
