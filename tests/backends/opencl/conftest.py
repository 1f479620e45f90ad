"""The tests here run on the first OpenCL device, which in CI is PoCL."""

import pytest

from weftgrad import Context


@pytest.fixture(autouse=True)
def on_opencl():
    with Context(DEV="CL"):
        yield
