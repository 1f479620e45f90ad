"""Times a 128 x 128 x 128 matmul on each emulated target's matrix instruction.

    python benchmarks/emulator.py

Each target runs in a process of its own, with an empty compile cache.
"""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from weftgrad import Context, Tensor
from weftgrad.backends.emulator.targets import TARGETS

SIZE = 128


def measure(name):
    dtype = TARGETS[name].matrix[0].dtype.name
    a, b = np.random.default_rng(0).integers(-3, 4, (2, SIZE, SIZE)).astype(dtype)
    seconds = []
    with Context(EMU_TARGET=name):
        for _ in range(2):
            start = time.perf_counter()
            product = (Tensor(a, device="EMU") @ Tensor(b, device="EMU")).numpy()
            seconds.append(time.perf_counter() - start)
    np.testing.assert_array_equal(product, a @ b)
    print(f"{name:8} {dtype:8} {seconds[0]:12.2f} s {seconds[1]:8.2f} s")


def main():
    print(f"{'target':8} {'dtype':8} {'with compiling':>14} {'again':>10}", flush=True)
    for name in TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"XDG_CACHE_HOME": folder}
            subprocess.run([sys.executable, __file__, name], env=environment, check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if len(sys.argv) > 1 else main()
