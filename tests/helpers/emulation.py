"""Helpers for tests that run hand-written kernels on the emulator."""

import numpy as np
from kernel_support import parsed

from weftgrad.backends.emulator import run_kernel
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.codegen.passes import Options, lower
from weftgrad.ir.dtype import BY_NAME
from weftgrad.ir.target import Target


def run_emulated(kernel, target="sm_80", **arguments):
    """Verifies, lowers and runs a kernel. Arrays, given by name, are changed in place."""
    target = target if isinstance(target, Target) else TARGETS[target]
    kernel = lower(kernel, target, Options(optimize=False, verify=True))
    arrays = [arguments[buffer.name] for buffer in kernel.arguments]
    run_kernel(kernel, target, arrays, [arguments[var.name] for var in kernel.variables])


def emulate(body, target="sm_80", **arguments):
    """The same for the text of a body. An array is a buffer, and a number a variable to 100."""
    parameters = [
        f"{name}: {BY_NAME[x.dtype.name].name}[{x.size}]"
        if isinstance(x, np.ndarray)
        else f"{name}: int[0, 100]"
        for name, x in arguments.items()
    ]
    run_emulated(parsed(", ".join(parameters), body), target, **arguments)
