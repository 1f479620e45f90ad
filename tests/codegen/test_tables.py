"""Functions from one byte to another become lookup tables, and keep every bit."""

import numpy as np
import pytest
from kernel_support import generated_kernels
from support import check, stored

from weftgrad import Context, dtypes
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen.tables import tabulate_byte_functions

TARGET = BASELINES["avx2"].target(cores=2)


def activation(x, dtype, scale=0.05):
    return (((x.float() - 3) * scale).swish() * 17).round().clip(dtype.min, dtype.max).cast(dtype)


def tables_in(tensor):
    kernels = (tabulate_byte_functions(x, TARGET) for x in generated_kernels(tensor, TARGET))
    return sum(buffer.name.startswith("table") for x in kernels for buffer in x.buffers)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("count", [256, 1003, 5])
@pytest.mark.parametrize("result", [dtypes.int8, dtypes.uint8])
@pytest.mark.parametrize("argument", ["int8", "uint8"])
def test_every_byte_gives_what_the_function_does(argument, result, count):
    x = stored((np.arange(count) * 77).astype(argument))
    assert tables_in(activation(x, result)) == 1
    with Context(NOOPT=1):
        wanted = activation(x, result).numpy()
    check(activation(x, result), wanted)


def test_what_is_cheap_or_has_another_argument_is_computed():
    x, y = stored(np.zeros(256, np.uint8)), stored(np.ones(256, np.uint8))
    assert not tables_in(x + 1)
    assert not tables_in(activation(x, dtypes.uint8, y.float()))
