"""Takes a kernel and gives the device's binary of it, which the runtime's cache keeps."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import pyopencl as cl

from weftgrad.backends.opencl.device import Connection, check_process
from weftgrad.backends.opencl.facts import BUFFER_BYTES, VARIABLE_BYTES, Facts, facts_of
from weftgrad.codegen.render.c import opencl, opencl_vectors
from weftgrad.codegen.render.entry import block_size, entry_of
from weftgrad.errors import CompilerError, DeviceError
from weftgrad.ir.kernel.images import Image
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target
from weftgrad.runtime.program import Code
from weftgrad.support.locks import lock_that_forks_reset

# Most runtimes build one program at a time anyway, and Oclgrind crashes if given two at once.
_building = lock_that_forks_reset()


def options_of(facts: Facts) -> list[str]:
    exact = ["-cl-fp32-correctly-rounded-divide-sqrt"] * facts.rounds_division
    return ["-cl-std=CL1.2", "-w", *exact]


def check(kernel: Kernel, facts: Facts, target: Target) -> None:
    """Says what the device lacks, where its own compiler would only fail."""
    threads, shared = block_size(kernel), opencl.local_bytes(kernel)
    buffers = len(kernel.arguments) + (not target.threads)  # There, one may come for its scratch.
    parameters = BUFFER_BYTES * buffers + VARIABLE_BYTES * len(kernel.variables)
    if not facts.has_float64 and opencl.has_float64(kernel):
        needed, has = "float64", "no cl_khr_fp64"
    elif not facts.has_long_atomics and opencl.has_long_atomics(kernel):
        needed, has = "64-bit atomics", f"no {opencl.LONG_ATOMICS}"
    elif threads > facts.most_threads:
        needed, has = f"{threads} threads", str(facts.most_threads)
    elif parameters > facts.parameter_bytes:
        needed, has = f"{parameters} bytes of arguments", str(facts.parameter_bytes)
    elif target.threads and shared > facts.local_bytes:
        needed, has = f"{shared} bytes of local memory", str(facts.local_bytes)
    else:
        return
    raise DeviceError(f"{kernel.name} needs {needed}, but {facts.name} has {has}")


def _spilled_bytes(kernel: Kernel, facts: Facts) -> int:
    """The global memory that a task needs for its scratch, or 0 if local memory holds that."""
    shared = opencl.local_bytes(kernel)
    padding = 128 * len(kernel.buffers)  # A runtime may pad each array in local memory.
    return shared + -shared % 64 if shared + padding > facts.local_bytes else 0


def compile_kernel(
    connection: Connection, facts: Facts, target: Target, kernel: Kernel
) -> Callable[[], Code]:
    """Renders now, and gives the slow rest as a job that another thread may run."""
    check(kernel, facts, target)
    if target.threads:
        spilled, source = 0, opencl.render(kernel, target, offsets=True)
    else:
        spilled = _spilled_bytes(kernel, facts)
        source = opencl_vectors.render(kernel, target, spills=spilled > 0)
    textures = [
        (position, x.width, x.height, x.dtype.itemsize)
        for position, x in enumerate(kernel.arguments)
        if isinstance(x, Image)
    ]
    entry, threads = entry_of(kernel), block_size(kernel)

    def finish() -> Code:
        check_process()
        try:
            with _building:
                program = cl.Program(connection.context, source)
                # We cache binaries ourselves. pyopencl heeds this False, though its types omit it.
                program.build(options_of(facts), cache_dir=False)  # type: ignore[arg-type]
                (binary,) = cast("list[bytes]", program.get_info(cl.program_info.BINARIES))
        except cl.Error as error:
            raise CompilerError(f"{facts.name} cannot compile {kernel.name}: {error}") from None
        return Code(source, bytes(binary), spilled, entry, threads, maps=textures)

    return finish


def load(connection: Connection, code: Code) -> cl.Kernel:
    with connection.calls(f"loading {code.entry}"):
        program = cl.Program(connection.context, [connection.device], [code.image])
        return cl.Kernel(program.build(options_of(facts_of(connection.device))), code.entry)
