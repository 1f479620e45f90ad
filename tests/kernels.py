"""Helpers for tests that work on kernel IR, below the Tensor."""

import textwrap

from weftgrad import Device
from weftgrad.compiler.pipeline import compile_graph
from weftgrad.ir.expr import Const
from weftgrad.ir.parser import parse_kernel
from weftgrad.ir.plan import Access, Memory, Step
from weftgrad.kernel.passes import Options
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.programs import compile_program
from weftgrad.tensor.plans import _graph
from weftgrad.tensor.realize import pending_graph


def parsed(heading, body):
    return parse_kernel(f"def k({heading}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def generated_kernels(tensor, target):
    """The kernels that would compute `tensor` on `target`, before lowering."""
    order, leaves = pending_graph([tensor._value])
    constants = [record.op for record in order if isinstance(record.op, Const)]
    return compile_graph(_graph(order, leaves, [tensor._value], (), constants, {}), target).kernels


def run_kernel(kernel, **arguments):
    """Verifies a kernel and runs it on the CPU. Arrays, given by name, are changed in place."""
    backend = Device["CPU"]
    program = compile_program(kernel, backend, Options(verify=True))
    arrays = [arguments[buffer.name] for buffer in kernel.arguments]
    assert [a.nbytes for a in arrays] == [buffer.nbytes for buffer in kernel.arguments]
    accesses = tuple(Access(i, 0, array.nbytes, True) for i, array in enumerate(arrays))
    step = Step(0, accesses, tuple(range(len(kernel.variables))))
    memory = Memory(len(arrays), (), (), 0)
    executable = Executable(backend, [program], [step], memory, kernel.variables)
    views = [array.reshape(-1).view("uint8").data for array in arrays]
    buffers = [backend.allocator.from_host(view) for view in views]
    executable.allocate()
    executable.run(buffers, tuple(arguments[var.name] for var in kernel.variables))
    for buffer, view in zip(buffers, views, strict=True):
        buffer.read_into(view)
