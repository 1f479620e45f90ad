"""Random training steps with Python state, in-place writes and bad indices, against eager torch.

Each is Python source that both libraries run, since the JIT's guard reads real bytecode.
"""

import contextvars
import itertools
import os
import random
import types
import warnings

import numpy as np
import pytest
import torch

from weftgrad import Context, Tensor, TinyJit, nn, no_grad
from weftgrad.errors import JitWarning

FIRST = int(os.environ.get("FUZZ_FIRST", 0))
SEEDS = range(FIRST, FIRST + max(30, int(os.environ.get("FUZZ_PROGRAMS", 0)) // 5))
CALLS = 14

# How each piece of state is read, and how it is changed. The last few change by being read.
STATE = {
    "box.gain": "box.gain += 1",
    "box.inner.gain": "box.inner = Box(gain=box.inner.gain + 1)",
    "getattr(box, 'late', 0)": "box.late = getattr(box, 'late', 0) + 1",
    "getattr(box, f'layer{1}')": "box.layer1 += 1",
    "settings['gain']": "settings['gain'] += 1",
    "len(log)": "log.append(0)",
    "COUNT": "COUNT += 1",
    "int(array[0])": "array[0] += 1",
    "len(os.environ['FUZZ_GAIN'])": "os.environ['FUZZ_GAIN'] += '1'",
    "variable.get()": "variable.set(variable.get() + 1)",
    "w.gain": "w.gain += 1",
    "helper()": "helper.__defaults__ = (helper() + 1,)",
    "int(foreign)": "foreign.add_(1)",
    "next(steps) // 4": "pass",
    "int(python_random.random() < 0.2)": "pass",
    "int(numpy_random.random() < 0.2)": "pass",
}
TENSOR_STATEMENTS = [
    "y = y + x.clone() * w * ({state} % 3)",
    "y = y + w * total.clone()",
    "y = y + w.flip(0) * ({state} % 3 - 1)",
    "y = y + pick(table, index)",
    "y = y * 0.5 + x",
    "with no_grad(): w *= 0.5",
    "with no_grad(): w[:2] += 0.25",
    "with no_grad(): y += 1",
    "x += 0.5",
    "total += x.flip(0) * 0.25",
    "total[1:] = {state} % 3",
    "box.last = y.detach() * 2",
]
BETWEEN_CALLS = ["with no_grad(): w += 1", "total *= 0.5", "w.grad = None"]
ARGUMENTS = ["fresh"] * 5 + ["total", "total[:]", "total * 2"]


def draw_source(rng):
    reads = rng.sample(list(STATE), 3)

    def condition():
        return f"if ({rng.choice(reads)}) % 2:\n        " if rng.random() < 0.3 else ""

    lines = [rng.choice(TENSOR_STATEMENTS) for _ in range(rng.randint(2, 7))]
    lines = [condition() + line.format(state=f"({rng.choice(reads)})") for line in lines]
    if rng.random() < 0.3:
        lines.insert(rng.randrange(len(lines)), STATE[rng.choice(reads)])
    body = [
        "global COUNT, w, total",
        condition() + "optimizer.zero_grad()",
        "y = w + table[0]",
        *lines,
        "y.sum().backward()",
        condition() + "optimizer.step()",
        "return y.detach()",
    ]
    calls = []
    for _ in range(CALLS):
        change = rng.choice([*BETWEEN_CALLS, *(STATE[x] for x in reads)])
        index = [rng.randrange(-4, 4) if rng.random() < 0.97 else 4 for _ in range(3)]
        calls.append((change if rng.random() < 0.2 else "pass", rng.choice(ARGUMENTS), index))
    return "def step(x, index):\n    " + "\n    ".join(body), calls


def surroundings(tensor, optimizer, **more):
    os.environ["FUZZ_GAIN"] = "1"
    w, table = tensor([1.0, -2.0, 0.5], requires_grad=True), tensor([1.0, 2.0, 3.0, 4.0])
    w.gain, table.requires_grad, box = 1, True, types.SimpleNamespace
    return more | {
        "w": w,
        "table": table,
        "total": tensor([0.0, 1.0, 2.0], requires_grad=False),
        "optimizer": optimizer([w, table], lr=0.125),
        "Box": box,
        "box": box(gain=1, layer1=2, inner=box(gain=0), last=tensor([0.0] * 3)),
        "settings": {"gain": 2},
        "log": [],
        "COUNT": 0,
        "array": np.ones(2),
        "os": os,
        "variable": contextvars.ContextVar("gain", default=1),
        "helper": lambda gain=1: gain,
        "foreign": torch.ones(()),
        "steps": itertools.count(),
        "python_random": random.Random(0),
        "numpy_random": np.random.default_rng(0),
    }


def outcomes(source, calls, tensor, names, wrap):
    """For each call: its result, or None if it raised, and then every tensor that it may write."""
    exec(source, names)
    step = wrap(names["step"])
    for i, (change, argument, index) in enumerate(calls):
        exec(change, names)
        x = eval(argument, names | {"fresh": tensor([i / 4, 1.0, -1.0], requires_grad=False)})
        try:
            result = step(x, tensor(index))
            if isinstance(result, Tensor):
                result.realize(*(names[name].grad for name in ("w", "table")), names["box"].last)
            result = result.tolist()
        except IndexError:
            result = None
        result = None if names.pop("missed", False) else result
        kept = names["w"], names["table"], names["total"], names["box"].last, x
        kept += names["w"].grad, names["table"].grad
        yield [result, *(_read(t) if result is None else t.tolist() for t in kept)]


def _read(tensor):
    """After an error, what is still lazy may raise once more. It must then be whole."""
    try:
        return tensor.tolist()
    except IndexError:
        return tensor.tolist()


def expected(source, calls):
    """A bad index reads 0, and the step goes on to its end."""

    def pick(table, index):
        names["missed"] = bool((index == 4).any())
        return torch.where(index == 4, 0, table[index.clamp(max=3)])

    names = surroundings(torch.tensor, torch.optim.SGD, no_grad=torch.no_grad, pick=pick)
    return list(outcomes(source, calls, torch.tensor, names, lambda f: f))


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_step(seed, monkeypatch):
    monkeypatch.setenv("FUZZ_GAIN", "1")
    source, calls = draw_source(random.Random(seed))
    print(source, *calls, sep="\n")
    wanted = expected(source, calls)
    for wrap in lambda f: f, TinyJit:
        names = surroundings(Tensor, nn.optim.SGD, no_grad=no_grad, pick=Tensor.__getitem__)
        with Context(TRAINING=1), warnings.catch_warnings(action="ignore", category=JitWarning):
            got = list(outcomes(source, calls, Tensor, names, wrap))
        for call, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            for a, b in zip(ours, theirs, strict=True):
                assert a == (b and pytest.approx(b, rel=1e-5, abs=1e-5)), (wrap, call)
