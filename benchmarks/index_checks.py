"""What checking indices costs: each case is jitted with CHECK=1 and with CHECK=0, in turns."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from weftgrad import Context, Tensor, TinyJit, nn

RNG = np.random.default_rng(0)
TURNS = 200


def indices(size: int, *shape: int) -> Tensor:
    return Tensor(RNG.integers(0, size, shape, np.int32)).realize()


def cases() -> dict[str, Callable[[], object]]:
    table, tokens = nn.Embedding(50_000, 768), indices(50_000, 8, 512)
    logits, labels = Tensor.rand(512, 8192).realize(), indices(8192, 512)
    small, few = nn.Embedding(50_000, 64), indices(50_000, 2048)
    optimizer = nn.optim.Adam([small.weight])
    values, places = Tensor.rand(1024, 1024).realize(), indices(1024, 1024, 1024)
    Tensor.realize(table.weight)

    @Tensor.train()
    def train() -> None:
        optimizer.zero_grad()
        small(few).square().mean().backward()
        optimizer.step()

    return {
        "embedding, 4,096 tokens of 768": lambda: table(tokens),
        "cross-entropy, 512 of 8,192": lambda: logits.cross_entropy(labels),
        "a step of Adam on an embedding": train,
        "gather, an index for each of 1M elements": lambda: values.gather(1, places),
    }


def main() -> None:
    for name, case in cases().items():
        jitted, times = TinyJit(case), {0: [], 1: []}
        for turn in range(TURNS):
            for checks in (turn % 2, 1 - turn % 2):
                with Context(CHECK=checks):
                    start = time.perf_counter()
                    jitted()
                    times[checks].append(time.perf_counter() - start)
        off, on = (statistics.median(times[checks]) for checks in (0, 1))
        print(f"{name:42} {off * 1e3:7.3f} ms {on / off - 1:+7.1%}")


if __name__ == "__main__":
    main()
