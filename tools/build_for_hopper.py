"""Builds every kernel of the benchmark's workloads for an H100, at full size. It needs no GPU.

python tools/build_for_hopper.py [workload ...]

It fails if ptxas spills registers in a product or in attention, or has a (C75xx) note on any.
"""

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from weftgrad import Context, Device
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.codegen.render.c.dialects import CUDA
from weftgrad.codegen.render.c.kernel import render

sys.path.append(str(Path(__file__).resolve().parent.parent / "benchmarks/peers"))
import libraries
from workloads import WORKLOADS, Bench


def kernels_of(workload):
    """Lowered. The NULL device plans as a large card would, and needs no memory."""
    make, _, sizes = WORKLOADS[workload]
    with Context(DEV="NULL", EMU_TARGET="sm_90", CACHELEVEL=0):
        step, draw = make(Bench(libraries.load("weftgrad", "cuda"), "bfloat16", 0), *sizes)
        inputs, null = draw(), Device["NULL"]
        with mock.patch.object(null, "compile", wraps=null.compile) as compile:
            step(*inputs)
    return [call.args[0] for call in compile.call_args_list]


def build(kernel):
    """A line for the table, and whether all is well."""
    source, start = render(kernel, CUDA), time.perf_counter()
    log = Compiler(90, is_specific=True).report(source, kernel.name)
    registers = re.search(r"Used (\d+) registers", log)[1]
    spilled, notes = (
        int(re.search(r"(\d+) bytes spill stores", log)[1]),
        re.findall(r"C75\d\d", log),
    )
    uses = [word for word in ("wgmma", "async_copy", "mma_16") if word in source][:1]
    is_well = not notes and not (spilled and re.search("contract|attention", kernel.name))
    facts = (
        f"{registers:>3} registers, {spilled} bytes spilled, {time.perf_counter() - start:.1f} s"
    )
    return f"  {kernel.name:48}{facts} {' '.join(uses + notes)}{' FAILED' * (not is_well)}", is_well


def main(workloads):
    results = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for workload in workloads or WORKLOADS:
            print(workload)
            for line, is_well in pool.map(build, kernels_of(workload)):
                print(line, flush=True)
                results.append(is_well)
    print(f"{sum(results)} of {len(results)} kernels are well")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
