"""What needs no peer: the distance from the processor's limits, and the costs of starting.

python benchmarks/limits.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import seconds

from weftgrad import Device, Tensor, TinyJit, dtypes, nn
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.passes import Options
from weftgrad.ir.expr import IndexValue
from weftgrad.ir.index import Lane
from weftgrad.ir.kernel.statements import Buffer, Load
from weftgrad.ir.plan import Access, Execute, Memory
from weftgrad.lazy.graphs import Request
from weftgrad.lazy.plans import find_plan
from weftgrad.lazy.realize import pending_graph
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.programs import compile_program
from weftgrad.runtime.run import run

RNG = np.random.default_rng(0)


def normal(*shape):
    return Tensor(RNG.standard_normal(shape, np.float32))


def warm(function, *arguments):
    jitted = TinyJit(function)
    for _ in range(3):
        jitted(*arguments)
    return lambda: jitted(*arguments)


def multiply_adds():
    """A kernel that keeps every core's multiply-add units full from registers, and its FLOPs."""
    cpu, sums, trips = Device["CPU"], 12, 100_000
    b, lanes, tasks = (
        Builder("peak", cpu.target),
        cpu.target.lanes(dtypes.float32),
        16 * cpu.target.cores,
    )
    data = Buffer("data", dtypes.float32, tasks * sums * lanes)
    first = b.task(tasks) * sums * lanes + Lane(lanes)
    factor = b.local(IndexValue.make(Lane(lanes), dtypes.float32))
    totals = [b.local(Load(data, first + i * lanes)) for i in range(sums)]
    with b.loop(0, trips):
        for total in totals:
            b.assign(total, factor.fma(factor, total))
    for i, total in enumerate(totals):
        b.store(data, first + i * lanes, total)
    steps = [Execute("CPU", (Access(0, 0, data.nbytes, True),), 0)]
    executable = Executable([compile_program(b.finish(), cpu, Options())], steps, Memory(("CPU",)))
    regions = [cpu.allocator.from_host(memoryview(bytes(data.nbytes))), *executable.allocate()]
    return lambda: run(executable, regions), 2 * data.size * trips


def share_of_peak():
    peak, operations = multiply_adds()
    for n in (256, 1024, 2048):
        product, calls = warm(Tensor.matmul, normal(n, n), normal(n, n)), max(1, (1024 // n) ** 3)
        turns = [
            (2 * n**3 / seconds(product, calls), operations / seconds(peak)) for _ in range(21)
        ]
        rates = [statistics.median(rate) / 1e9 for rate in zip(*turns, strict=True)]
        share = statistics.median(ours / most for ours, most in turns)
        print(f"matmul {n:4}: {rates[0]:.0f} GFLOP/s, {share:.0%} of a peak of {rates[1]:.0f}")


def decoding():
    """One row times 512 MB of float32 weights, or as many narrower ones, beside a plain sum."""
    x, weights = normal(1, 4096), Tensor.randn(32768, 4096).realize()
    scales, reading = normal(32768), warm(lambda w: w.sum(), weights)
    for dtype in (dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.int8):
        w = (weights * 30).cast(dtype).realize()
        layer = warm(lambda x, w=w: x @ w.float().T * scales, x)
        turns = [
            (w.nbytes() / seconds(layer), weights.nbytes() / seconds(reading)) for _ in range(9)
        ]
        ours, plain = (statistics.median(rate) / 1e9 for rate in zip(*turns, strict=True))
        print(f"decoding {dtype.name:8}: {ours:.1f} GB/s of weights, where a sum reads {plain:.1f}")


def print_overhead(what, call):
    times = [seconds(call, 500) * 1e6 for _ in range(101)]
    print(f"{what}: {statistics.median(times):.1f} us, at best {min(times):.1f}")


def compiled_call():
    x = normal(8)._value
    order, leaves = pending_graph([y := x + 1])
    function, inputs = find_plan(Request(order, leaves, [y], ["CPU"], None)).function, [x.buffer]
    print_overhead("a CompiledFunction of one tiny kernel", lambda: function(inputs))


def jitted_call():
    print_overhead("a jitted call of one tiny kernel", warm(lambda x: x + 1, normal(8)))


def jitted_step():
    layers = [nn.Linear(4, 4) for _ in range(4)]
    optimizer = nn.optim.Adam(nn.state.get_parameters(layers))

    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        loss = x.sequential(layers).square().mean().backward()
        optimizer.step()
        return loss

    print_overhead("a jitted Adam step of four tiny layers", warm(step, normal(4, 4)))


FIRST_RESULT = """
import time, libraries, workloads
make, sizes, _ = workloads.WORKLOADS["gpt_train"]
step, draw = make(workloads.Bench(libraries.load("weftgrad", "cpu"), "float32", 0), *sizes)
inputs, start = draw(), time.perf_counter()
step(*inputs)
print(time.perf_counter() - start)"""
IMPORT = "from time import time; start = time(); import weftgrad; print(time() - start)"


def starting():
    def printed(source, cache):
        env = os.environ | {"XDG_CACHE_HOME": cache}
        folder = Path(__file__).with_name("peers")
        return float(subprocess.check_output([sys.executable, "-c", source], env=env, cwd=folder))

    with tempfile.TemporaryDirectory() as cache:
        print(f"import: {statistics.median(printed(IMPORT, cache) for _ in range(5)):.2f} s")
        cold, cached = (printed(FIRST_RESULT, cache) for _ in range(2))
    print(f"first result of gpt_train: {cold:.2f} s, and in a second process {cached:.2f} s")


if __name__ == "__main__":
    print(Device["CPU"].describe())
    for measure in (share_of_peak, decoding, compiled_call, jitted_call, jitted_step, starting):
        measure()
