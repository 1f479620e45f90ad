"""Helpers for tests that work on kernel IR, below the Tensor."""

import textwrap
from functools import reduce

import llvmlite.binding as llvm
import numpy as np
from edge_values import edges
from support import check

from weftgrad import Device
from weftgrad.backends.cpu.codegen import target_machine
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.passes import Options
from weftgrad.compiler.pipeline import compile_graph
from weftgrad.ir.dtype import BY_NAME
from weftgrad.ir.expr import Op
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.statements import Buffer, Load
from weftgrad.ir.plan import Access, Execute, Memory
from weftgrad.lazy.graphs import Request, graph_of
from weftgrad.lazy.realize import pending_graph
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.programs import compile_program
from weftgrad.runtime.run import run


def parsed(heading, body):
    return parse_kernel(f"def k({heading}):\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def generated_kernels(tensor, target):
    """The kernels that would compute `tensor` on `target`, before lowering."""
    order, leaves = pending_graph([tensor._value])
    graph = graph_of(Request(order, leaves, [tensor._value], ["any"], None))
    return compile_graph(graph, {"any": target}, Options(verify=True)).kernels


def assembly_of(source, processor):
    machine, module = target_machine(processor), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return machine.emit_assembly(module)


def run_kernel(kernel, **arguments):
    """Verifies a kernel and runs it on the CPU. Arrays, given by name, are changed in place."""
    run_in_place(Device["CPU"], kernel, Options(verify=True), arguments)


def run_in_place(backend, kernel, options, arguments):
    program, device = compile_program(kernel, backend, options), backend.allocator.device
    arrays = [arguments[buffer.name] for buffer in kernel.arguments]
    assert [a.nbytes for a in arrays] == [buffer.nbytes for buffer in kernel.arguments]
    accesses = tuple(Access(i, 0, array.nbytes, True) for i, array in enumerate(arrays))
    step = Execute(device, accesses, 0, tuple(range(len(kernel.variables))))
    executable = Executable([program], [step], Memory((device,) * len(arrays)), kernel.variables)
    views = [array.reshape(-1).view("uint8").data for array in arrays]
    buffers = [backend.allocator.from_host(view) for view in views]
    sizes = tuple(arguments[var.name] for var in kernel.variables)
    executable.allocate(executable.footprint(sizes))
    run(executable, buffers, sizes)
    for buffer, view in zip(buffers, views, strict=True):
        buffer.read_into(view)


def tangled_control_flow():
    """A kernel for renderers to get wrong, and its arrays. It also takes `n`, from 0 to 3."""
    body = """
        t: grid[6]
        r: register[int32, 4]
        v: int32[4] = x[lane(4)]
        total: int32 = int32(0)
        for i in range(0, 4):
            r[i] = mul(x[i], value(t + 7//n + 7%n, int32))
        for j in range(0, lookup(x[t], 9)):
            v = shuffle(v, v, 1, 2, 3, 0)
            match value(j - t, int32):
                case -1:
                    total = add(total, r[j%4])
                case 1:
                    break
                case _:
                    total = sub(total, int32(1))
        while lt(total, int32(30)):
            total = add(total, int32(7))
            if eq(total, int32(13)):
                break
            else:
                v = add(v, total)
        out[8*t + lane(4)] = rarely(lt(v, int32(70)), neg(v), v)
        out[8*t + 4] = total
        out[8*t + 5] = shuffle(v, neg(v), 6)
        out[8*t + 6] = rarely(t - 3 < 0, x[t + 1], total)"""
    kernel = parsed("out: int32[48], x: int32[8], n: int[0, 3]", body)
    arrays = {"out": np.zeros(48, np.int32), "x": np.array([3, 9, 1, 4, 0, 6, 2, 5], np.int32)}
    return kernel, arrays


def check_atomics(name, target, run_kernel):
    """Every atomic of this dtype, in global and in shared memory."""
    dtype, folds = BY_NAME[name], {"add": np.add, "mul": np.multiply}
    folds |= {"max": np.maximum, "min": np.minimum}
    if dtype.is_int:
        folds |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
        x = np.resize(edges(dtype), (32, 2)) | 1
    else:  # Powers of two, whose sums and products do not depend on order.
        x = np.resize(np.array([2, -0.5, 4, 1, -0.25], name), (32, 2))
        x[7, 1] = np.nan
    b = Builder("atomics", target)
    t, far, near = b.thread(64), Buffer("out", dtype, 128), b.scratch(dtype, 64, "near")
    b.store(near, t, Load(far, t))
    b.barrier(near, far)
    for k, op in enumerate(folds):
        for buffer in (far, near):
            b.atomic(Op(op), buffer, 2 * k + t % 2, Load(Buffer("x", dtype, 64), t))
    b.barrier(near)
    b.store(far, t + 64, Load(near, t))
    out = run_kernel(b.finish(), out=np.full(128, 3, name), x=x)["out"].reshape(2, 32, 2)
    for k, fold in enumerate(folds.values()):
        check(out[:, k], np.stack([reduce(fold, x, np.full(2, 3, name))] * 2))
