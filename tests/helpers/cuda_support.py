"""A GPU for tests: the real one with TEST_DEVICE=CUDA, and otherwise the fake driver's."""

import glob
import os
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from kernel_support import run_in_place

from weftgrad import Device
from weftgrad.codegen.passes import Options
from weftgrad.lazy import plans
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.device import DRIVER_FILES
from weftgrad.support import settings

ON_CARD = os.environ.get("TEST_DEVICE") == "CUDA"
REFERENCE = "CPU" if find_spec("llvmlite") else "EMU"
on_card_only = pytest.mark.skipif(not ON_CARD, reason="needs a GPU, and TEST_DEVICE=CUDA")


@contextmanager
def fake_driver(*cards, **options):
    """Makes CUDA the default device, on a driver that must find nothing wrong."""
    if any(map(glob.glob, DRIVER_FILES["CUDA"])):
        pytest.skip("the bindings load one driver for good, and here there is a real one")
    import fake_cuda

    from weftgrad.backends.cuda.backend import CudaBackend
    from weftgrad.backends.cuda.compiler import Compiler
    from weftgrad.backends.cuda.queues import CudaQueues

    def noting_the_source(self, source, name, compile=Compiler.image):
        fake_cuda.SOURCES[image := compile(self, source, name)] = source
        return image

    fake_cuda.install()
    driver = fake_cuda.FakeDriver(*cards, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Compiler, "image", noting_the_source)
        patch.setattr(fake_cuda.FakeDriver, "current", driver)
        patch.setattr(Device, "_open", {"CPU": Device["CPU"]})
        patch.setattr(plans, "_plans", Recent(512))  # They are linked to the devices of their time.
        patch.setattr(CudaBackend, "queues", CudaQueues())
        patch.setattr(settings.DEV, "default", "CUDA")
        patch.setattr(settings.CACHELEVEL, "default", 0)  # Another process's has no source here.
        try:
            yield driver
            driver.finish()
        finally:
            assert not driver.violations + driver.faults, driver.violations + driver.faults
    assert not driver.thread.contexts, "a context was left current"


@pytest.fixture
def driver():
    with fake_driver() as fake:
        yield fake


@pytest.fixture
def gpu(monkeypatch):
    """The back end, which is also the default device."""
    if ON_CARD:
        monkeypatch.setattr(settings.DEV, "default", "CUDA")
        yield Device["CUDA"]
        Device["CUDA"].synchronize()
    else:
        with fake_driver():
            yield Device["CUDA"]


def run_on(backend, kernel, **arguments):
    """Runs a kernel on copies of the arrays, and gives them by name."""
    arrays = {buffer.name: arguments[buffer.name].copy() for buffer in kernel.arguments}
    run_in_place(backend, kernel, Options(optimize=False, verify=True), arguments | arrays)
    return arrays
