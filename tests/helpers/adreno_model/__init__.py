"""A strict model of a phone with an Adreno 6xx, on which the QCOM driver is tested.

`kgsl` is the kernel's driver, `gpu` the command processor, and `compiler` stands for Qualcomm's.
"""

from contextlib import contextmanager

import numpy as np
import pytest

from adreno_model.kgsl import Model
from weftgrad import Device, Tensor
from weftgrad.backends import qcom
from weftgrad.codegen.render.c import opencl
from weftgrad.lazy import plans
from weftgrad.runtime.cache import Recent
from weftgrad.support import settings

NUMBERS = np.arange(100, dtype=np.float32)


@contextmanager
def adreno(fault=None, **options):
    """Makes QCOM the default device, on a model that must find this fault, or else none."""
    model = Model(**options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(qcom, "Linux", lambda: model)
        patch.setattr(qcom, "VendorCompiler", lambda: model.compiler)
        patch.setattr(opencl, "render", model.compiler.watching(opencl.render))
        patch.setattr(Device, "_open", {"CPU": Device["CPU"]})
        patch.setattr(plans, "_plans", Recent(512))  # They are linked to the devices of their time.
        patch.setattr(settings.DEV, "default", "QCOM")
        try:
            yield model
        finally:
            assert len(model.faults) == bool(fault), model.faults
            assert not fault or fault in model.faults[0], model.faults


def doubled(times=1, x=None):
    """One batch, with a kernel for each time. Several are products, since maps would be fused."""
    x = Tensor(NUMBERS).realize() if x is None else x
    if times == 1:
        return (x * 2).realize()
    x, twice = x.reshape(10, 10), Tensor.eye(10) * 2  # Not from the host, which would wait.
    for _ in range(times):
        x = x @ twice
    return x.reshape(100).realize()
