"""Products and attention of random sizes and layouts, on the emulated Hopper."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from device_programs import Program, attend

from weftgrad import Context, Tensor
from weftgrad.backends.emulator import targets

CASES = int(os.environ.get("FUZZ_PROGRAMS", 200)) // 10


@pytest.fixture(autouse=True)
def hopper():
    with Context(DEV="EMU", EMU_TARGET="sm_90"):
        yield


def size(rng, most):
    n = rng.choice([rng.randint(1, 20), rng.randint(1, most), 64 * rng.randint(1, most // 64)])
    return n + -n % 8 if rng.random() < 0.8 else n


def operand(rng, batch, rows, columns):
    """The shape of a tensor, and a view of it that is the matrix."""
    batch, is_transposed = [rng.choice([n, n, 1]) for n in batch], rng.random() < 0.5
    lines, width = (columns, rows) if is_transposed else (rows, columns)
    top, left, spare = (rng.choice([0, 0, 0, 8, 3]) for _ in range(3))

    def view(x):
        x = x[..., top:, left : left + width]
        return x.transpose(-1, -2) if is_transposed else x

    return (*batch, top + lines, left + width + spare), view


ENDINGS = [
    lambda y, c: y + c,
    lambda y, c: (y * c).relu().transpose(-1, -2) * 2,
    lambda y, c: (y / 8).tanh() * y + c,
    lambda y, c: y.reshape(-1)[1:] * c.sum(),
]


@pytest.mark.slow(keep=6)
@pytest.mark.parametrize("seed", range(CASES))
def test_product(seed):
    rng = random.Random(seed)
    batch = [rng.randint(1, 3) for _ in range(rng.choice([0, 0, 1, 2]))]
    m, k, n = (size(rng, 130 if batch else 450) for _ in range(3))
    (a, left), (b, right) = operand(rng, batch, m, k), operand(rng, batch, k, n)
    end, shapes = rng.choice(ENDINGS), [a, b, rng.choice([(n,), (m, n), (m, 1)])]
    Program(lambda a, b, c: end(left(a) @ right(b), c), None, shapes, False, "float16").check()


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("seed", range(CASES // 2))
def test_attention(seed):
    rng = random.Random(seed)
    heads, group, i, j = rng.randint(1, 2), rng.randint(1, 2), size(rng, 300), size(rng, 300)
    d, e = (rng.choice([64, 128, size(rng, 128)]) for _ in range(2))
    options = {"is_causal": rng.random() < 0.6, "enable_gqa": True}

    def by_head(*operands):
        return attend(*(x.transpose(0, 1) for x in operands), **options)

    shapes = [(i, heads * group, d), (j + 1, heads, d), (j + 1, heads, e)]
    Program(by_head, None, shapes, True, "float16").check()


RESIZED = [  # A function, and its inputs' shapes.
    (lambda x, w: (x @ w).tanh(), lambda b, m, n: [(b, m, 72), (72, 136)]),
    (lambda x, y: (x @ y.mT).tanh(), lambda b, m, n: [(b, m, 40), (b, n, 40)]),
    (lambda x, y: x.T @ y, lambda b, m, n: [(30 * m, 24), (30 * m, 40)]),
    (lambda *x: attend(*x, is_causal=True), lambda b, m, n: [(b, 2, m, 32)] * 3),
    (
        lambda q, k, v, mask: attend(q, k, v, mask > -0.6),
        lambda b, m, n: [(b, 2, m, 64), (b, 2, n, 64), (b, 2, n, 64), (b, 1, m, n)],
    ),
]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(CASES // 4))
@pytest.mark.usefixtures("compiled")
def test_sizes_that_change(seed, capsys):
    """From the second call on, the kernels are general, and they still use warpgroups."""
    rng, (function, shapes) = random.Random(seed), RESIZED[seed % len(RESIZED)]
    for call in range(4):
        sizes = 2 + call % 2, 9 + call + 4 * rng.randrange(70), 10 + call + 4 * rng.randrange(70)
        with Context(DEBUG=4):
            Program(function, None, shapes(*sizes), True, "float16").check()
    kernels = capsys.readouterr().out.split("\ndef ")
    assert any("wgmma" in text and "_n_" in text.partition("(")[0] + "_" for text in kernels)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("cores", [1, 3, 132])
def test_other_numbers_of_cores(cores, monkeypatch):
    monkeypatch.setitem(
        targets.VARIANTS, name := "sm_90", replace(targets.TARGETS[name], cores=cores)
    )
    with Context(NUM_CPU_THREADS=cores):  # Any setting that keeps the plans apart.
        Program(lambda a, b: a @ b, None, [(200, 1400), (1400, 264)], False, "float16").check()


@pytest.mark.parametrize("poison", [3e4, -3e4, np.nan])
def test_huge_and_missing_scores(poison):
    """One key's scores are far beyond what exp takes. Only the queries that see it may notice."""
    q, k, v = (np.random.default_rng(i).uniform(0.5, 1, (140, 64)) for i in range(3))
    k[130], q = poison, q * 1e4
    ours = [Tensor(x.astype(np.float32)).bfloat16().realize() for x in (q, k, v)]
    theirs = [torch.tensor(x.float().numpy()).double() for x in ours]
    got = Tensor.scaled_dot_product_attention(*ours, is_causal=True)
    scores = (theirs[0] @ theirs[1].T / 8).masked_fill(torch.ones(140, 140).triu(1) > 0, -np.inf)
    np.testing.assert_allclose(got.float().numpy(), scores.softmax(1) @ theirs[2], atol=0.01)
    if not np.isnan(poison):
        (pulled,) = got.sum().gradient(ours[2])
        want = scores.softmax(1).sum(0)[:, None].expand(140, 64)
        np.testing.assert_allclose(pulled.float().numpy(), want, rtol=0.02, atol=0.02)
