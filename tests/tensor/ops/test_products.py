"""Matrix products, einsum and convolutions, with their gradients, against torch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, close, normal, supported_isas

from weftgrad import Context, GlobalCounters, Tensor, dtypes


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


@pytest.mark.slow(keep=8)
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


def test_other_ways_to_multiply():
    a, b, bias = normal(3, 4), normal(4, 5), normal(5)
    x, w = Tensor(a), Tensor(b)
    for got in (x.dot(w), w.matmul(x, reverse=True), a @ w, x.linear(w)):
        close(got, a @ b)
    close(x.linear(w, Tensor(bias)), a @ b + bias)
    close(w.linear(Tensor(bias)), b * bias)
    check((x > 0) @ (w > 0), (a > 0) @ (b > 0))
    small = Tensor.full((4,), 100, "int8")
    assert small.dot(small, dtype="int32").item() == 40000
    assert (x.half() @ w).dtype is x.half().matmul(w.half(), dtype="float").dtype is dtypes.float


EINSUMS = [
    ("->", [()]),
    ("Ba", [(2, 3)]),
    ("ijk -> ki", [(2, 3, 4)]),
    ("ii", [(4, 4)]),
    ("iji...i->...ij", [(3, 2, 3, 4, 3)]),
    ("...->", [(2, 3)]),
    (",i", [(), (3,)]),
    ("i,j", [(3,), (19,)]),
    ("ij,ij->ij", [(3, 4), (1, 4)]),
    ("ij,jk", [(3, 1), (4, 5)]),
    ("ij,kl->li", [(2, 3), (4, 5)]),
    ("ij,jk->ki", [(2, 0), (0, 3)]),
    ("...qd,...kd->...qk", [(2, 1, 5, 7), (3, 6, 7)]),
    ("i...j,ji...", [(2, 3, 4), (4, 2, 3)]),
    ("pqrs,tuqvr->pstuv", [(3, 4, 5, 2), (2, 3, 4, 3, 5)]),
    ("bn,anm,bm->ba", [(2, 5), (3, 5, 4), (2, 4)]),
    ("i,i,i", [(7,), (7,), (7,)]),
    ("ab,cd,bc,dd,e->ea", [(2, 3), (4, 5), (3, 4), (5, 5), (2,)]),
]


@pytest.mark.parametrize(("formula", "shapes"), EINSUMS)
def test_einsum(formula, shapes):
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    against_torch(
        lambda *x: Tensor.einsum(formula, x), lambda *x: torch.einsum(formula, x), *arrays
    )


def test_einsum_multiplies_by_the_vector_first():
    n = 200
    a, v = Tensor(normal(n, n)), Tensor(normal(n))
    before = GlobalCounters.global_ops
    Tensor.einsum("ij,jk,kl,l->i", a, a, a, v).realize()
    assert GlobalCounters.global_ops - before < 20 * n * n


def test_einsum_of_integers():
    x = Tensor.full((2, 3), 100, "int8")
    assert Tensor.einsum("ij->", x).item() == 600
    assert Tensor.einsum("ij,ik->", x, x, dtype="int64").item() == 180_000
    check(Tensor.einsum("ij,kj,k->i", x > 0, x > 0, Tensor([False, True])), [True, True])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_einsum_and_convolution_accumulate_in_float32(dtype):
    x, small = Tensor.full((4096,), 64, dtype).contiguous(), Tensor(2**-10, dtype=dtype)
    image = x.reshape(1, 256, 4, 4)
    results = [
        Tensor.einsum("i,->", x, small),
        Tensor.einsum("i,i,->", x, x, small) / 64,
        image.conv2d(image.full_like(2**-10)),
        x.reshape(1, -1, 1).conv_transpose2d(small.expand(4096, 1, 1)),
    ]
    assert [(result.dtype, result.item()) for result in results] == [(x.dtype, 256)] * 4


@pytest.mark.parametrize(("x", "w"), [((0, 2, 5), (3, 2, 2)), ((1, 2, 1, 1), (3, 2, 3, 3))])
def test_convolution_of_little_or_nothing(x, w):
    convolve = getattr(F, f"conv{len(x) - 2}d")
    arrays = normal(*x), normal(*w), normal(3)
    against_torch(
        lambda *x: Tensor.conv2d(*x, padding=1), lambda *x: convolve(*x, padding=1), *arrays
    )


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


@pytest.mark.slow(keep=6)
@pytest.mark.parametrize("seed", range(20))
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


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("seed", range(100, 107))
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


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"),
    [(3, 2, 1), (5, 3, 1), (1, 2, 1), (3, 2, 2), (4, 2, 3), (5, 6, 4)],
)
def test_an_infinity_reaches_only_its_own_taps_in_a_transposed_convolution(taps, stride, dilation):
    x, w = normal(1, 3, 6, 7), normal(3, 2, taps, taps)
    x[0, 1, 1, 1], x[0, 2, 4, 5] = np.inf, np.nan
    options = {"stride": stride, "dilation": dilation, "padding": 1}
    want = F.conv_transpose2d(torch.tensor(x).double(), torch.tensor(w).double(), **options)
    close(Tensor(x).conv_transpose2d(Tensor(w), **options), want)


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
