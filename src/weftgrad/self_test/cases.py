"""A few small programs for each family of kernels, with the results that NumPy gives on the CPU.

No size is a multiple of a tile's, so that edges are tested too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from weftgrad import fft
from weftgrad.ir.attention import PAGE_SIZE
from weftgrad.lazy.attention import attend_paged
from weftgrad.runtime.device import Device
from weftgrad.runtime.self_test import KernelFamily
from weftgrad.support.settings import Context
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import Variable
from weftgrad.transforms.control import scan
from weftgrad.transforms.jit import TinyJit

Array = np.ndarray[Any, Any]
Pairs = list[tuple[Tensor, Array]]  # A result, and what it should be.
Make = Callable[[Generator], Pairs]
FLOAT32, FLOAT16, BFLOAT16 = 1e-4, 4e-3, 2e-2  # Tolerances.


class Case(NamedTuple):
    name: str
    make: Make
    tolerance: float  # Relative to a result's largest element. Integers must be exact.


CASES: defaultdict[KernelFamily, list[Case]] = defaultdict(list)


def case(family: KernelFamily, tolerance: float = FLOAT32) -> Callable[[Make], Make]:
    def add(make: Make) -> Make:
        CASES[family].append(Case(make.__name__.replace("_", " "), make, tolerance))
        return make

    return add


def _draw(rng: Generator, *shape: int) -> Array:
    """Sixteenths from -1 to 1, which every float of 16 bits holds exactly."""
    return np.asarray(rng.integers(-16, 17, shape, np.int8) / np.float32(16))


def _stored(dtype: str, *arrays: Array) -> list[Tensor]:
    """They are converted here, so that no kernel runs but those under test."""
    if dtype == "bfloat16":
        halves = [(x.view(np.uint32) >> 16).astype(np.uint16) for x in arrays]
        return [Tensor(x.tobytes(), dtype=dtype).reshape(x.shape) for x in halves]
    return [Tensor(x.astype(dtype)) for x in arrays]


def _cores() -> int:
    return Device[None].target.cores


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _product(rng: Generator, dtype: str, m: int, k: int, n: int, is_turned: bool = False) -> Pairs:
    """With a bias. If it `is_turned`, both operands are transposed in memory."""
    a, b, bias = _draw(rng, m, k), _draw(rng, k, n), _draw(rng, n)
    x, y = _stored(dtype, a.T.copy(), b.T.copy()) if is_turned else _stored(dtype, a, b)
    product = x.T @ y.T if is_turned else x @ y
    return [(product + _stored(dtype, bias)[0], a @ b + bias)]


def _convolution(rng: Generator, dtype: str) -> Pairs:
    image, taps = _draw(rng, 2, 8, 11, 9), _draw(rng, 24, 8, 3, 3)
    padded = np.pad(image, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    x, w = _stored(dtype, image, taps)
    return [(x.conv2d(w, padding=1), np.einsum("nchwij,ocij->nohw", windows, taps))]


def _causal_attention(rng: Generator, dtype: str, *shape: int, gradients: bool = False) -> Pairs:
    q, k, v, upstream = (_draw(rng, *shape) for _ in range(4))
    q, scale = q * 8, shape[-1] ** -0.5  # So that the weights are far from even.
    weights = _softmax(np.where(np.tri(shape[-2], dtype=bool), q @ k.mT * scale, -np.inf))
    *inputs, pull = _stored(dtype, q, k, v, upstream)
    result = inputs[0].scaled_dot_product_attention(inputs[1], inputs[2], is_causal=True)
    if not gradients:
        return [(result, weights @ v)]
    by_weight = upstream @ v.mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdims=True)) * scale
    wanted = weights @ v, by_score @ k, by_score.mT @ q, weights.mT @ upstream
    return list(zip([result, *result.gradient(*inputs, gradient=pull)], wanted, strict=True))


def _replayed_products(rng: Generator, dtype: str) -> Pairs:
    """Each call has other memory and another size, which a recorded launch must follow."""
    weights, rows, pairs = _draw(rng, 72, 72) / 4, Variable("rows", 1, 200), []
    (w,) = _stored(dtype, weights)
    twice = TinyJit(lambda x, n: (x[:n] @ w).relu() @ w)
    for n in 200, 70, 131, 9, 190, 65:
        (x,) = _stored(dtype, array := _draw(rng, 200, 72))
        wanted = np.maximum(array[:n] @ weights, 0) @ weights
        pairs.append((twice(x.realize(), rows.bind(n)), wanted))
    return pairs


# ---- What every device runs ----


@case(KernelFamily.PLAIN)
def maps(rng: Generator) -> Pairs:
    a, b, whole = _draw(rng, 45, 70), _draw(rng, 70, 45), rng.integers(-(2**40), 2**40, (45, 70))
    (x,), (y,) = _stored("float16", a), _stored("bfloat16", b)
    return [
        (x.float().exp() / (y.T.float() + 2).sqrt(), np.exp(a) / np.sqrt(b.T + 2)),
        (Tensor(whole) // 7 ^ (x > 0).int(), whole // 7 ^ (a > 0)),
    ]


@case(KernelFamily.PLAIN)
def reductions(rng: Generator) -> Pairs:
    rows, long = _draw(rng, 5, 1500), rng.integers(-99, 99, 70_001, np.int32)
    return [(Tensor(rows).softmax(1), _softmax(rows)), (Tensor(long).sum(), np.array(long.sum()))]


@case(KernelFamily.PLAIN)
def products(rng: Generator) -> Pairs:
    a, b = _draw(rng, 37, 19), _draw(rng, 2, 19, 23)
    grouped = Tensor(a).grouped_mm(Tensor(b), offs=Tensor([30, 37]))
    return [*_convolution(rng, "float32"), (grouped, np.vstack([a[:30] @ b[0], a[30:] @ b[1]]))]


@case(KernelFamily.PLAIN)
def indexing(rng: Generator) -> Pairs:
    table, index = _draw(rng, 7), rng.integers(0, 7, 900, np.int32)
    x, at = Tensor(table), Tensor(index)
    sums = table + np.bincount(index, table[index])
    return [(x.scatter_reduce(0, at, x[at], "sum"), sums)]


@case(KernelFamily.PLAIN)
def scans_and_sorts(rng: Generator) -> Pairs:
    x = Tensor(a := rng.integers(-99, 99, (3, 700), np.int32))
    return [(x.cumsum(1), a.cumsum(1)), (x.argsort(1), a.argsort(1, kind="stable"))]


@case(KernelFamily.PLAIN)
def fourier_transform(rng: Generator) -> Pairs:
    a = _draw(rng, 3, 60)
    return [(fft.fft(Tensor(a)), np.fft.fft(a))]


@case(KernelFamily.PLAIN)
def attention(rng: Generator) -> Pairs:
    return _causal_attention(rng, "float32", 2, 70, 16)


@case(KernelFamily.PLAIN)
def paged_attention(rng: Generator) -> Pairs:
    q, (keys, values), pages = _draw(rng, 1, 1, 2, 12), _draw(rng, 2, 1, 3, PAGE_SIZE, 12), [2, 0]
    operands = [*map(Tensor, (q, keys.mT.copy(), values)), Tensor([pages]), Tensor([21])]
    result = operands[0]._result(attend_paged([x._value for x in operands], 0.5, 0, 0))
    k, v = (x[0, pages].reshape(-1, 12)[:21] for x in (keys, values))
    return [(result, _softmax(q @ k.T * 0.5) @ v)]


@case(KernelFamily.PLAIN)
def loop_of_a_symbolic_length(rng: Generator) -> Pairs:
    x, n = Tensor(a := _draw(rng, 9, 40)), Variable("n", 1, 9).bind(5)
    total, _ = scan(lambda total, row: (total + row, None), Tensor(a[0]), x[:n])
    return [(total, a[0] + a[:5].sum(0))]


# ---- What a device can do without ----


@case(KernelFamily.GRAPHS)
def replay(rng: Generator) -> Pairs:
    return _replayed_products(rng, "float32")


@case(KernelFamily.IMAGES, FLOAT16)
def textures(rng: Generator) -> Pairs:
    pairs = _product(rng, "float32", 40, 50, 70) + _convolution(rng, "float16")
    with Context(IMAGE=1):
        return [(result.realize(), wanted) for result, wanted in pairs]


@case(KernelFamily.MATRIX, FLOAT16)
def half_products(rng: Generator) -> Pairs:
    return _product(rng, "float16", 70, 90, 50) + _causal_attention(rng, "float16", 2, 70, 32)


@case(KernelFamily.MATRIX, BFLOAT16)
def bfloat16_product(rng: Generator) -> Pairs:
    return _product(rng, "bfloat16", 70, 90, 50, is_turned=True)


@case(KernelFamily.MATRIX)
def float32_product(rng: Generator) -> Pairs:
    ((result, wanted),) = _product(rng, "float32", 70, 90, 50)
    with Context(ALLOW_TF32=1):
        return [(result.realize(), wanted)]


@case(KernelFamily.ASYNC_COPIES, BFLOAT16)
def pipelined_products(rng: Generator) -> Pairs:
    return _product(rng, "bfloat16", 72, 200, 56) + _product(rng, "float16", 72, 200, 56, True)


@case(KernelFamily.WARPGROUP_PRODUCTS, BFLOAT16)
def persistent_product(rng: Generator) -> Pairs:
    """There are more tiles than cores on any card, so that each ring buffer wraps around."""
    tall = _product(rng, "bfloat16", 128 * _cores() + 40, 328, 264)
    return tall + _product(rng, "float16", 72, 200, 136, is_turned=True)


@case(KernelFamily.WARPGROUP_PRODUCTS, FLOAT16)
def changing_tensor_maps(rng: Generator) -> Pairs:
    return _replayed_products(rng, "float16")


@case(KernelFamily.WARPGROUP_ATTENTION, BFLOAT16)
def flash_attention(rng: Generator) -> Pairs:
    """The keys and the queries come in three blocks, and there are more of those than cores."""
    return _causal_attention(rng, "bfloat16", _cores() // 2 + 1, 264, 128, gradients=True)


@case(KernelFamily.WARPGROUP_ATTENTION, FLOAT16)
def masked_attention(rng: Generator) -> Pairs:
    q, k, v, mask = (_draw(rng, 2, *shape) for shape in ((40, 64), (200, 64), (200, 64), (40, 200)))
    n, (x, keys, values, bias) = Variable("n", 1, 200).bind(150), _stored("float16", q, k, v, mask)
    result = x.scaled_dot_product_attention(keys[:, :n], values[:, :n], bias[..., :n])
    return [(result, _softmax(q @ k[:, :150].mT / 8 + mask[..., :150]) @ v[:, :150])]
