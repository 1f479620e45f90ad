"""What compiled loops cost: compile time against their length, and the time of one iteration.

Each first call is timed in a process of its own, with an empty cache.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from timing import seconds

from weftgrad import Tensor, TinyJit, cond, nn, scan, while_loop
from weftgrad.lazy import plans
from weftgrad.runtime.loading import load_or_build

RNG = np.random.default_rng(0)
BATCH, WIDTH = 8, 64
TURNS = 20


def normal(*shape: int) -> Tensor:
    return Tensor(RNG.standard_normal(shape, np.float32))


def time_the_gradient(steps: int) -> None:
    weight, xs = normal(WIDTH, WIDTH), normal(steps, BATCH, WIDTH)

    def gradient() -> None:
        def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            h = (h @ weight / WIDTH + x).tanh()
            return h, h

        loss = scan(step, Tensor.zeros(BATCH, WIDTH), xs)[1].square().mean()
        loss.realize(*loss.gradient(weight, xs))

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        executable = load_or_build(*arguments, **options)
        compiling.append(time.perf_counter() - start)
        return executable

    compiling: list[float] = []
    with mock.patch.object(plans, "load_or_build", timed):
        first, again = seconds(gradient), seconds(gradient)
    print(f"{steps:12,} steps {first:10.2f} s {sum(compiling):9.2f} s {again:11.3f} s")


def iterations() -> dict[str, tuple[int, Callable[[], object]]]:
    """Each with its number of iterations."""
    count, grid, limit = Tensor(np.int32(0)), normal(1024, 1024), Tensor(np.int32(100_000))
    lstm, sequence = nn.LSTM(128, 256), normal(200, 8, 128)

    def halve_or_triple(n: Tensor, _: None) -> tuple[Tensor, None]:
        return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), None

    def diffuse(x: Tensor, _: None) -> tuple[Tensor, None]:
        around = x.pad((1, 1, 1, 1))
        return (
            around[2:, 1:-1] + around[:-2, 1:-1] + around[1:-1, 2:] + around[1:-1, :-2]
        ) / 4, None

    def lstm_gradient() -> list[Tensor]:
        return lstm(sequence)[0].square().mean().gradient(*nn.state.get_parameters(lstm))

    return {
        "while_loop that counts": (
            100_000,
            partial(while_loop, limit.__gt__, lambda n: n + 1, count),
        ),
        "cond in a scan": (100_000, partial(scan, halve_or_triple, limit, length=100_000)),
        "a stencil over 1024 x 1024": (50, partial(scan, diffuse, grid, length=50)),
        "LSTM, batch 8, 128 -> 256": (200, partial(lstm, sequence)),
        "the same with its gradient": (200, lstm_gradient),
    }


def main() -> None:
    print("gradient of a scan   first call   compiling   second call", flush=True)
    for steps in 300, 3_000, 30_000:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"XDG_CACHE_HOME": cache}
            subprocess.run([sys.executable, __file__, str(steps)], env=environment, check=True)
    print("\none iteration, jitted")
    for name, (count, function) in iterations().items():
        jitted = TinyJit(function)
        best = min(seconds(jitted) for _ in range(TURNS))
        print(f"{name:30} {best / count * 1e6:10.3f} us")


if __name__ == "__main__":
    time_the_gradient(int(sys.argv[1])) if sys.argv[1:] else main()
