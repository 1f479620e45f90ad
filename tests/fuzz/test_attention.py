"""Random spellings of attention, against torch and NOOPT=1. `make fuzz` runs more."""

import math
import os
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from canaries import canaries
from support import check, supported_isas

from weftgrad import Context, Tensor, Variable
from weftgrad.backends.emulator.targets import TARGETS

SEEDS = range(int(os.environ.get("FUZZ_PROGRAMS", 150)) // 20)
GPUS = [name for name, target in TARGETS.items() if target.threads]
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
MASK_DTYPES = [*TOLERANCES, "bool", "bool", "int8", "uint8", "int32", "int64"]


class Spelling:
    """One random program. It makes the same choices, and the same data, for either library."""

    def __init__(self, seed, library, size, is_finite=False):
        self.rng, self.data = random.Random(seed), np.random.default_rng(seed)
        self.library, self.size, self.is_finite = library, size, is_finite
        choice = self.rng.choice
        self.dtype = choice(["float32", *TOLERANCES])
        self.batch = [choice([1, 2, 3]) for _ in range(choice([0, 1, 2, 2, 3]))]
        self.i, self.j = (choice([8, 9, 16, 21, 48, 70]) for _ in range(2))
        self.d, self.e = (choice([1, 3, 8, 16, 20, 64]) for _ in range(2))

    def cast(self, x, dtype):
        return x.to(getattr(torch, dtype)) if self.library is torch else x.cast(dtype)

    def tensor(self, array, dtype):
        if self.library is torch:
            return self.cast(torch.tensor(array), dtype)
        return Tensor(array).cast(dtype).realize()

    def normal(self, shape, dtype):
        """Small multiples of 1/4, so that the first product is exact in any order."""
        array = self.data.integers(-3, 4, shape).astype(np.float32)
        if "float" not in dtype:
            return self.tensor(array.clip(0) if dtype == "uint8" else array, dtype)
        if self.rng.random() < 0.08 and not self.is_finite:
            array.flat[self.rng.randrange(array.size)] = self.rng.choice([math.nan, math.inf])
        return self.tensor(array / 4, dtype)

    def matrices(self, rows, columns, dtype):
        """Some view, with batch axes that broadcast."""
        rng = self.rng
        batch = [n if rng.random() < 0.8 else 1 for n in self.batch[rng.choice([0, 0, 0, 1]) :]]
        match rng.randrange(10):
            case 0:
                return self.normal((*batch, columns, rows), dtype).transpose(-1, -2)
            case 1:
                return self.normal((*batch, rows + 2, columns + 3), dtype)[..., 2:, 1:-2]
            case 2:
                return self.normal((*batch, rows, 2 * columns), dtype)[..., ::2]
            case 3 if min(rows, columns) > 5:
                x, widths = self.normal((*batch, rows - 3, columns - 5), dtype), (4, 1, 2, 1)
                return F.pad(x, widths) if self.library is torch else x.pad(widths)
            case 4:
                picks = self.tensor(self.data.integers(0, 5, rows), "int64")
                return self.normal((*batch, 5, columns), dtype)[..., picks, :]
            case 5:
                picks = self.tensor(self.data.integers(0, 5, columns), "int64")
                return self.normal((*batch, rows, 5), dtype)[..., picks]
            case 6 if columns > 3:
                parts = [self.normal((*batch, rows, n), dtype) for n in (3, columns - 3)]
                return torch.cat(parts, -1) if self.library is torch else Tensor.cat(*parts, dim=-1)
            case 7:
                return self.normal((*batch, rows, columns), dtype).flip(rng.choice([-1, -2]))
            case 8 if batch:
                return self.normal((*batch[:-1], rows, batch[-1], columns), dtype).transpose(-2, -3)
        return self.normal((*batch, rows, columns), dtype)

    def mask(self):
        rows, columns = (n if self.rng.random() < 0.8 else 1 for n in (self.i, self.j))
        if self.rng.random() < 0.15:
            x = self.library.arange(columns) - self.library.arange(rows)[:, None]
        else:
            x = self.matrices(rows, columns, self.rng.choice(MASK_DTYPES))
        return x[..., : self.size(rows), : self.size(columns)]

    def modified(self, scores):
        match self.rng.randrange(9):
            case 0:
                return scores * 0.5
            case 1:
                return (scores / 4).tanh() * 4
            case 2:
                return scores.masked_fill(self.mask() == 0, self.rng.choice([-math.inf, -1e4]))
            case 3:
                return scores.masked_fill(self.mask() > 0, -math.inf)
            case 4:
                return scores * self.normal((), self.dtype)
            case 5:
                return scores.reshape(-1, *scores.shape[-2:]).relu().reshape(scores.shape)
            case 6:  # The mask is also an index, as for a relative position bias.
                mask = self.mask()
                bias = self.normal((2,), self.dtype)[self.cast(mask > 0, "int64")]
                return scores + bias.masked_fill(mask == 0, 1)
        return scores + self.cast(self.mask(), self.dtype)

    def operands(self):
        shapes = (self.i, self.d), (self.j, self.d), (self.j, self.e)
        return [self.matrices(n, m, self.dtype)[..., : self.size(n), :] for n, m in shapes]

    def spelled_out(self):
        rng, (q, k, v), einsum = self.rng, self.operands(), self.library.einsum
        x = q @ k.transpose(-1, -2) if rng.random() < 0.7 else einsum("...jd,...id->...ij", k, q)
        for _ in range(rng.randrange(4)):
            x = self.modified(x)
        match rng.randrange(4):
            case 0 if self.dtype != "float64":
                weights = self.cast(self.cast(x, "float32").softmax(-1), self.dtype)
            case 1:
                weights = x.reshape(-1, *x.shape[-2:]).softmax(-1).reshape(x.shape)
            case _:
                weights = x.softmax(-1)
        return [weights @ v if rng.random() < 0.7 else einsum("...je,...ij->...ei", v, weights)]

    def fused_result_and_gradients(self):
        """Of scaled_dot_product_attention, with a mask of either kind."""
        operands, mask = self.operands(), self.mask()
        mask = mask != 0 if self.rng.random() < 0.5 else self.cast(mask, self.dtype)
        if self.library is torch:
            operands = [x.clone().requires_grad_() for x in operands]
        q, k, v = (x.expand(*self.batch, *x.shape[-2:]) for x in operands)
        y = (F if self.library is torch else Tensor).scaled_dot_product_attention(q, k, v, mask)
        loss = (y * y).sum() / 16
        if self.library is torch:
            return [y.detach(), *torch.autograd.grad(loss, operands)]
        return [y, *loss.gradient(*operands)]


def run(seed, program, **options):
    """Gives the results of a random target, those of torch, and the tolerance."""
    rng = random.Random(f"target {seed}")
    settings = {"CPU_ISA": rng.choice(supported_isas())}
    if rng.random() < 0.3:
        settings = {"DEV": "EMU", "EMU_TARGET": rng.choice(GPUS), "HOPPER": rng.randrange(2)}
    cut = rng.choice([0, 0, 3])  # If not 0, the sequences have symbolic lengths.

    def length(n):
        return n - cut if n > 1 else n

    def symbolic(n):
        return Variable(f"n{n}", 1, n).bind(n - cut) if cut and n > 1 else n

    ours = Spelling(seed, Tensor, symbolic, **options)
    print(settings, cut, ours.dtype, ours.batch, ours.i, ours.j, ours.d, ours.e)
    with Context(**settings), nullcontext() if "DEV" in settings else canaries():
        Tensor.realize(*(results := program(ours)))
        got = [x.cast("float64").numpy() for x in results]
    want = [x.double() for x in program(Spelling(seed, torch, length, **options))]
    return got, want, TOLERANCES[ours.dtype]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_spellings(seed):
    (fused,), (want,), tolerance = run(seed, Spelling.spelled_out)
    check(fused, want, atol=tolerance)
    with Context(NOOPT=1):
        (plain,), _, _ = run(seed, Spelling.spelled_out)
    check(fused, plain, atol=tolerance)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_random_masks_forward_and_backward(seed):
    got, want, tolerance = run(seed, Spelling.fused_result_and_gradients, is_finite=True)
    for ours, theirs in zip(got, want, strict=True):
        check(ours, theirs, atol=tolerance)
