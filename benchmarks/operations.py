"""Transforms, linear algebra and a mixture of experts, jitted, against torch.

    python benchmarks/operations.py [WORD ...]    # Only the cases that have one of these words.

The cache starts empty, and every result is checked against torch's. Where torch has several ways
to write a case, the fastest counts.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import seconds
from torch.nn import functional

from weftgrad import Tensor, TinyJit, fft, linalg, nn

RNG = np.random.default_rng(0)
TURNS, TURN_SECONDS = 9, 0.1
PAUSE = 0.05  # Lets one library's threads stop spinning before the other's start.


class Case(NamedTuple):
    ours: Callable[[], Tensor]
    theirs: list[Callable[[], torch.Tensor]]


def normal(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def call(ours: Callable[..., Any], theirs: Callable[..., Any], *arrays: np.ndarray) -> Case:
    tensors = [Tensor(x).realize() for x in arrays]
    return Case(partial(TinyJit(ours), *tensors), [partial(theirs, *map(torch.tensor, arrays))])


def transform(name: str, batch: int, n: int) -> Case:
    x = normal(batch, n) if name == "rfft" else normal(batch, 2 * n).view(np.complex64)
    return call(getattr(fft, name), getattr(torch.fft, name), x)


def factor(name: str, n: int) -> Case:
    a = normal(n, n)
    arrays = [a @ a.T / n + np.eye(n, dtype=np.float32)]
    if name == "solve":
        arrays = [np.linalg.qr(a)[0] @ arrays[0], normal(n, 1)]  # This one needs its pivots.
    if name == "qr":
        return call(lambda a: linalg.qr(a)[1].abs(), lambda a: torch.linalg.qr(a)[1].abs(), *arrays)
    return call(getattr(linalg, name), getattr(torch.linalg, name), *arrays)


def experts(count: int, tokens: int, width: int, hidden: int, chosen: int = 2) -> Case:
    """A step of SGD on a layer that sends each token to `chosen` of `count` MLPs."""
    x, rate = normal(tokens, width), 1e-3
    shapes = (width, count), (count, width, hidden), (count, hidden, width)
    weights = [normal(*shape) / np.float32(shape[-2] ** 0.5) for shape in shapes]
    router, up, down = (Tensor(w, requires_grad=True) for w in weights)
    optimizer = nn.optim.SGD([router, up, down], rate)

    @TinyJit
    @Tensor.train()
    def ours(x: Tensor) -> Tensor:
        gates, picks = (x @ router).softmax().topk(chosen)
        picks, order = picks.flatten().sort()
        ends, rows = picks.bincount(minlength=count).cumsum(), order // chosen
        y = x[rows].grouped_mm(up, offs=ends).gelu().grouped_mm(down, offs=ends)
        loss = x.index_add(0, rows, y * gates.flatten()[order].unsqueeze(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    def theirs(is_grouped: bool) -> Callable[[], torch.Tensor]:
        parts = weights if is_grouped else [weights[0], *weights[1], *weights[2]]
        router, *rest = (torch.tensor(w, requires_grad=True) for w in parts)
        optimizer, inputs = torch.optim.SGD([router, *rest], rate, fused=True), torch.tensor(x)
        gelu = partial(functional.gelu, approximate="tanh")

        def step() -> torch.Tensor:
            gates, picks = (inputs @ router).softmax(-1).topk(chosen)
            picks, order = picks.flatten().sort(stable=True)
            sizes, rows = picks.bincount(minlength=count), order // chosen
            if is_grouped:
                product = partial(functional.grouped_mm, offs=sizes.cumsum(0).int())
                y = product(gelu(product(inputs[rows], rest[0])), rest[1])
            else:
                each = zip(inputs[rows].split(sizes.tolist()), rest, rest[count:], strict=False)
                y = torch.cat([gelu(part @ up) @ down for part, up, down in each])
            y = y * gates.flatten()[order].unsqueeze(1)
            loss = inputs.index_add(0, rows, y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    return Case(partial(ours, Tensor(x).realize()), [theirs(True), theirs(False)])


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    for name in "fft", "rfft":
        for n in 400, 1024, 4099:
            for batch in 64, 512:
                yield f"{name}, {batch} of {n}", partial(transform, name, batch, n)
    for name in "solve", "cholesky", "inv", "qr", "eigvalsh", "svdvals":
        yield f"{name}, 512", partial(factor, name, 512)
    for sizes in (64, 2048, 256, 512), (64, 512, 512, 256), (8, 2048, 256, 512):
        yield "experts, {} for {} tokens, {} to {}".format(*sizes), partial(experts, *sizes)


def turn(function: Callable[[], object]) -> float:
    time.sleep(PAUSE)
    times = [seconds(function) for _ in range(2)]
    while sum(times) < TURN_SECONDS:
        times.append(seconds(function))
    return statistics.median(times[1:])


def measure(name: str, case: Case) -> None:
    first = seconds(case.ours)
    for function in case.theirs:
        function()
    for _ in range(3):
        got = case.ours().numpy()
        for function in case.theirs:
            want = function().numpy()
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())
    turns = [(turn(case.ours), min(map(turn, case.theirs))) for _ in range(TURNS)]
    ms = statistics.median(ours for ours, _ in turns) * 1e3
    gain = statistics.median(theirs / ours for ours, theirs in turns)
    print(f"{name:42} {ms:9.3f} ms {gain:9.2f} {first:10.2f} s", flush=True)


def main() -> None:
    print(f"{'':42} {'time':>12} {'speed-up':>9} {'first call':>12}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        for name, make in cases():
            if not sys.argv[1:] or {*sys.argv[1:]} & {*name.replace(",", "").split()}:
                measure(name, make())


if __name__ == "__main__":
    main()
