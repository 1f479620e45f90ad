"""Opens the first WebGPU adapter, which in CI is lavapipe, as it is or as a poorer device."""

import itertools
from functools import cache
from unittest.mock import patch

from kernel_support import run_in_place
from runtimes import needs

from weftgrad import Device
from weftgrad.backends import webgpu
from weftgrad.backends.webgpu.gpu import FEATURES, Gpu, choose_adapter
from weftgrad.codegen.passes import Options
from weftgrad.errors import DeviceError

# What WebGPU promises of every device, where that is less than a desktop has.
LEAST_LIMITS = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16 << 10,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}
_indices = itertools.count(100)


def _find_adapter():
    try:
        return choose_adapter(0)
    except (ImportError, DeviceError):
        return None


ADAPTER = _find_adapter()
needs_webgpu = needs(ADAPTER, "needs wgpu and an adapter, such as lavapipe")


def new_device(features=FEATURES, limits=None):
    """Gives its name."""
    name = f"WEBGPU:{next(_indices)}"
    backend = webgpu.WebGpuBackend(Gpu(name, ADAPTER, features, limits))
    with patch.object(webgpu, "open_backend", lambda index: backend):
        Device[name]
    return name


@cache
def poorest_device():
    """It has no 64-bit types, no timestamps and 8 bindings."""
    return new_device((), LEAST_LIMITS)


def run_on(device, kernel, **arguments):
    """Runs a kernel on copies of the arrays, and gives them by name."""
    arrays = {buffer.name: arguments[buffer.name].copy() for buffer in kernel.arguments}
    run_in_place(Device[device], kernel, Options(optimize=False, verify=True), arguments | arrays)
    return arrays
