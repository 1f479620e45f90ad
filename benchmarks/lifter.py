"""Lifted AMD machine code against the same OpenCL source on PoCL, and the time that lifting takes.

It needs clang-19, PoCL and pyopencl. Run it on an idle machine.
"""

import os
import statistics
import sys
from pathlib import Path

os.environ["CACHELEVEL"] = "0"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))

import numpy as np
import pyopencl as cl
from amd_support.corpus import ARCHITECTURES, KERNELS, SOURCES, built
from timing import seconds

from weftgrad import amd

SIDE, COUNT, RUNS = 256, 1 << 22, 15


def workloads():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, SIDE, SIDE), np.float32)
    values = rng.standard_normal(COUNT, np.float32)
    for name in ("matmul_naive", "matmul_tiled"):
        yield name, [a, b], a @ b, SIDE, (SIDE // 16, SIDE // 16), (16, 16)
    yield "reduce_sum", [values], values.reshape(-1, 256).sum(1), COUNT, (COUNT // 256,), (256,)


def on_pocl(name, inputs, expected, size, grid, block):
    platform = next(p for p in cl.get_platforms() if "Portable" in p.name)
    queue = cl.CommandQueue(context := cl.Context(platform.get_devices()))
    program = cl.Program(context, (KERNELS / "dense.cl").read_text()).build([f"-I{KERNELS}"])
    flags, result = cl.mem_flags.COPY_HOST_PTR, np.zeros_like(expected)
    buffers = [cl.Buffer(context, flags, hostbuf=array) for array in (*inputs, result)]
    kernel, threads = cl.Kernel(program, name), tuple(np.multiply(grid, block).tolist())

    def run():
        kernel(queue, threads, block, *buffers, np.int32(size)).wait()

    run()
    cl.enqueue_copy(queue, result, buffers[-1])
    np.testing.assert_allclose(result, expected, atol=1e-3)
    return run


def lifted(architecture, name, inputs, expected, size, grid, block):
    kernel = amd.load(built(KERNELS / "dense.cl", architecture, 3))[name]
    result = np.zeros_like(expected)

    def run():
        kernel(*inputs, result, size, grid=grid, block=block)

    run()
    np.testing.assert_allclose(result, expected, atol=1e-3)
    return run


def main():
    path = built(KERNELS / "dense.cl", "gfx1100", 2)
    first = seconds(lambda: amd.load(path)["matmul_tiled"].compile())
    print(f"first kernel of a process, with no cache, loaded and lifted: {first:.2f} s\n")
    print(f"{'median ms':14}{'PoCL':>8}" + "".join(f"{name:>18}" for name in ARCHITECTURES))
    for work in workloads():
        runs = [on_pocl(*work), *(lifted(architecture, *work) for architecture in ARCHITECTURES)]
        peer, *ours = (statistics.median(seconds(run) for _ in range(RUNS)) for run in runs)
        cells = (f"{1e3 * t:.1f} ({t / peer:.1f}x)" for t in ours)
        print(f"{work[0]:14}{1e3 * peer:8.1f}" + "".join(f"{cell:>18}" for cell in cells))
    print("\nlifting and compiling each kernel of the corpus at -O2:")
    for architecture in ARCHITECTURES:
        kernels = [
            k for source in SOURCES for k in amd.load(built(source, architecture, 2)).values()
        ]
        times = sorted((seconds(kernel.compile), kernel.name) for kernel in kernels)
        median, (most, name) = times[len(times) // 2][0], times[-1]
        print(f"{architecture:8} of {len(times)}, median {median:.2f} s, most {most:.2f} ({name})")


if __name__ == "__main__":
    main()
