"""Checks that long graphs and many shapes cost time and memory in proportion.

    python benchmarks/scaling.py

Each case runs in a process of its own, with an empty compile cache.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from weftgrad import Tensor

RNG = np.random.default_rng(0)


def _steps(x, w):
    """Each takes a Tensor or an array. They keep values near 1, so that errors do not grow."""
    return [
        lambda y: y + x,
        lambda y: y * 0.9,
        lambda y: y / (y * y + 1),
        lambda y: y.T,
        lambda y: y @ w,
        lambda y: y - y.mean(1).reshape(8, 1),
        lambda y: abs(y),
        lambda y: y[::-1],
        lambda y: y.tanh() if isinstance(y, Tensor) else np.tanh(y),
        lambda y: y.reshape(4, 16).T.reshape(8, 8),
    ]


def _chain(picks):
    x, w = RNG.standard_normal((2, 8, 8), np.float32) / 4
    results = []
    for y, steps in (Tensor(x), _steps(Tensor(x), Tensor(w))), (x, _steps(x, w)):
        for pick in picks:
            y = steps[pick](y)
        results.append(np.asarray(y))
    np.testing.assert_allclose(*results, atol=1e-4)


def random_chain(length):
    rng = random.Random(0)
    _chain([rng.randrange(10) for _ in range(length)])


def periodic_chain(length):
    _chain([i % 10 for i in range(length)])


def stack(count):
    rows = RNG.standard_normal((count, 16), np.float32)
    stacked = Tensor.stack(*(Tensor(row) * 2 + i for i, row in enumerate(rows)))
    np.testing.assert_allclose(stacked.numpy(), rows * 2 + np.arange(count)[:, None], rtol=1e-6)


def shapes(count):
    for n in range(1, count + 1):
        assert (Tensor(np.ones(n * 16, np.float32)) * 2).sum().item() == n * 32


CASES = {
    random_chain: (10_000, 100_000),
    periodic_chain: (10_000, 100_000),
    stack: (2_000, 20_000),
    shapes: (2_000, 4_000),
}


def main():
    if len(sys.argv) == 3:
        start = time.perf_counter()
        globals()[sys.argv[1]](int(sys.argv[2]))
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        print(f"{sys.argv[1]:16}{sys.argv[2]:>8}{time.perf_counter() - start:8.1f} s{peak:8.0f} MB")
        return
    for case, sizes in CASES.items():
        for size in sizes:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, case.__name__, str(size)]
                subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": cache}, check=True)


if __name__ == "__main__":
    main()
