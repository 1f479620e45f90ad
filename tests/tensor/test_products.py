"""Matrix products, convolutions and pooling, with their gradients, against torch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, close, normal, supported_isas

from weftgrad import Context, Tensor, dtypes


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((7,), (7,)),
        ((5, 7), (7,)),
        ((7,), (7, 5)),
        ((3, 1), (1, 4)),
        ((2, 5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((1, 9, 8), (4, 8, 33)),
        ((4, 6, 8), (8, 20)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul_of_every_rank(left, right):
    against_torch(lambda a, b: a @ b, None, normal(*left), normal(*right, seed=1))


@pytest.mark.parametrize("seed", range(24))
def test_matmul_of_random_sizes_and_layouts(seed):
    rng = random.Random(seed)
    m, k, n = (rng.choice([1, 2, 5, 16, 31, 64, 97, 130, 257]) for _ in range(3))
    k = rng.choice([k, k, 1700, 3100])  # Deep enough to be summed in blocks.
    a, b, bias = normal(m, k), normal(k, n, seed=1), normal(n)

    def laid_out(array):
        match rng.choice(["rows", "columns", "strided", "computed"]):
            case "columns":
                return Tensor(array.T.copy()).T
            case "strided":
                return Tensor(np.repeat(array, 2, axis=1))[:, ::2]
            case "computed":
                return Tensor(array / 2) * 2
        return Tensor(array)

    with Context(CPU_ISA=rng.choice(supported_isas()), NUM_CPU_THREADS=rng.choice([1, 2, 5])):
        got = (laid_out(a) @ laid_out(b) + Tensor(bias)).relu()
        close(got, np.maximum(a.astype(np.float64) @ b + bias, 0))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("k", "n"), [(700, 1031), (2500, 300), (33, 5000)])
def test_matrix_times_vector(k, n, transposed):
    x, w = normal(1, k) / k**0.5, normal(k, n)
    weight = Tensor(w.T.copy()).T if transposed else Tensor(w)
    close((Tensor(x) @ weight).tanh(), np.tanh(x.astype(np.float64) @ w))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "float64"])
def test_matmul_is_exact_on_whole_numbers(dtype):
    a, b = ((normal(*shape) * 3).astype(np.int64).astype(dtype) for shape in [(19, 40), (40, 37)])
    got = (Tensor(a) @ Tensor(b)).numpy()
    assert got.dtype == dtype
    check(got, a @ b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_matmul_accumulates_in_float32(dtype):
    ones = Tensor(np.ones((9, 4096), np.float32)).cast(dtype).realize()
    product = ones @ ones.T
    assert product.dtype is getattr(dtypes, dtype)
    check(product, np.full((9, 9), 4096))


def test_nan_stays_in_its_row_and_column():
    a, b = normal(13, 21), normal(21, 35)
    a[12, 20], b[0, 34] = np.nan, np.inf
    check(np.isfinite((Tensor(a) @ Tensor(b)).numpy()), np.isfinite(a @ b))


def random_convolution(seed):
    rng = random.Random(seed)
    rank, groups = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 6])
    inputs, outputs = (rng.choice([1, 2, 3, 8, 17]) for _ in range(2))
    taps = [rng.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    options = {
        "stride": [rng.choice([1, 1, 2, 3]) for _ in range(rank)],
        "dilation": [rng.choice([1, 1, 2]) for _ in range(rank)],
        "padding": [rng.choice([0, 0, 1, 2, 4]) for _ in range(rank)],
        "groups": groups,
    }
    image = [2 * k - 1 + rng.randrange(20 // rank) for k in taps]
    return rank, rng.choice([1, 3]), inputs, outputs, taps, image, options


@pytest.mark.parametrize("seed", range(30))
def test_convolution(seed):
    rank, batch, inputs, outputs, taps, image, options = random_convolution(seed)
    groups = options["groups"]
    against_torch(
        lambda x, w, b: x.conv2d(w, b, **options),
        lambda x, w, b: getattr(F, f"conv{rank}d")(x, w, b, **options),
        normal(batch, groups * inputs, *image),
        normal(groups * outputs, inputs, *taps),
        normal(groups * outputs),
    )


@pytest.mark.parametrize("seed", range(100, 110))
def test_transposed_convolution(seed):
    rank, batch, inputs, outputs, taps, image, options = random_convolution(seed)
    options["output_padding"] = [step - 1 for step in options["stride"]]
    against_torch(
        lambda x, w: x.conv_transpose2d(w, **options),
        lambda x, w: getattr(F, f"conv_transpose{rank}d")(x, w, **options),
        normal(batch, options["groups"] * inputs, *(n + 8 for n in image)),
        normal(options["groups"] * inputs, outputs, *taps),
    )


@pytest.mark.parametrize("padding", [(0, 1, 2, 0), (-1, 2, 1, -2)])
def test_convolution_with_uneven_padding(padding):
    against_torch(
        lambda x, w: x.conv2d(w, stride=2, padding=padding),
        lambda x, w: F.conv2d(F.pad(x, padding), w, stride=2),
        normal(2, 3, 9, 10),
        normal(5, 3, 3, 3),
    )


@pytest.mark.parametrize("isa", supported_isas())
def test_layers_of_convolutions_pass_channels_last_data(isa):
    def network(conv, pool):
        def run(x, w1, w2, w3):
            y = conv(x, w1, padding=1).tanh()
            y = pool(conv(y, w2, padding=1) + y, 2)
            return conv(y - y.mean((0, 2, 3), True), w3, stride=2).flatten(1)

        return run

    shapes = [(3, 2, 13, 12), (20, 2, 3, 3), (20, 20, 3, 3), (33, 20, 2, 2)]
    with Context(CPU_ISA=isa):
        ours, theirs = network(Tensor.conv2d, Tensor.max_pool2d), network(F.conv2d, F.max_pool2d)
        against_torch(ours, theirs, *(normal(*shape) / 4 for shape in shapes))


@pytest.mark.parametrize("seed", range(16))
def test_pooling(seed):
    rng = random.Random(seed)
    size = (rng.choice([1, 2, 3, 5]), rng.choice([2, 3, 4]))
    options = {
        "stride": rng.choice([None, 1, 2, (3, 2)]),
        "padding": tuple(rng.randint(0, n // 2) for n in size),
        "ceil_mode": rng.random() < 0.5,
    }
    name = "max_pool2d" if seed % 2 else "avg_pool2d"
    options |= (
        {"dilation": rng.choice([1, 2])} if seed % 2 else {"count_include_pad": seed % 4 == 0}
    )
    against_torch(
        lambda x: getattr(x, name)(size, **options),
        lambda x: getattr(F, name)(x, size, **options),
        normal(2, 3, rng.randint(9, 14), rng.randint(9, 40)),
    )


def test_second_derivative_of_a_convolution():
    arrays = normal(2, 3, 7, 7), normal(4, 3, 3, 3)
    x, w = map(Tensor, arrays)
    (dx,) = x.conv2d(w, stride=2, padding=1).tanh().sum().gradient(x)
    tx, tw = (torch.tensor(array, requires_grad=True) for array in arrays)
    loss = F.conv2d(tx, tw, stride=2, padding=1).tanh().sum()
    (tdx,) = torch.autograd.grad(loss, tx, create_graph=True)
    expected = torch.autograd.grad((tdx * tdx).sum(), (tx, tw))
    for got, want in zip((dx * dx).sum().gradient(x, w), expected, strict=True):
        close(got, want)
