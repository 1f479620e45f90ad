"""Products, convolutions and attention of 8 and 16 bits, on every dot instruction."""

import itertools
import os

import numpy as np
import pytest
import torch
from support import check, supported_isas
from torch.nn import functional

from weftgrad import Context, Device, Tensor, TinyJit, Variable, dtypes

rng = np.random.default_rng(0)
OTHERS = ["EMU/sapphire_rapids", "EMU/zen4", "EMU/haswell", "EMU/neoverse"]
if "sse2" in supported_isas():
    OTHERS += ["soft/sapphire_rapids", "soft/zen4", *supported_isas()[:2]]


def on_machines(names, *choices):
    """Each case runs on this processor, and on two of the others in turn."""
    cases, turns = list(itertools.product(*choices)), itertools.cycle(OTHERS)
    count = len(OTHERS) if os.getenv("FUZZ_WIDTHS") else max(2, -(-len(OTHERS) // len(cases)))
    rows = [
        (machine, *itertools.chain(*(x if type(x) is tuple else [x] for x in case)))
        for case in cases
        for machine in ("native", *itertools.islice(turns, count))
    ]
    return pytest.mark.parametrize(["machine", *names.split()], rows, indirect=["machine"])


def codes(shape, dtype):
    """With the extremes side by side, which is where an instruction would saturate."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = rng.integers(least, most + 1, shape)
    extremes = rng.choice([least, most], shape)
    return np.where(rng.random(shape) < 0.5, values, extremes).astype(dtype)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("machine", ["native", *OTHERS], indirect=True)
@pytest.mark.parametrize("least", [-127, -128])
def test_a_sign_moves_only_to_bytes_that_can_be_negated(least, machine):
    a, b = codes((13, 40), np.int8), codes((40, 35), np.int8)
    clipped = Tensor(a).maximum(least)
    want = np.maximum(a, least).astype(int) @ b
    for left in clipped, (Tensor(a) + 0).maximum(least).contiguous():
        np.testing.assert_array_equal((left.int() @ Tensor(b).int()).numpy(), want)
    np.testing.assert_array_equal((Tensor(b).int().T @ clipped.int().T).numpy(), want.T)


def centred(x, zero):
    return Tensor(x).cast(dtypes.int32) - (
        Tensor(zero).cast(dtypes.int32) if isinstance(zero, np.ndarray) else zero
    )


def halves(*shape):
    return torch.from_numpy(rng.standard_normal(shape, np.float32)).bfloat16()


def ours(x, **options):
    return (
        Tensor(x.detach().float().numpy()).cast(dtypes.bfloat16).realize().requires_grad_(**options)
    )


def assert_near(got, wanted, tolerance=2**-7):
    wanted = wanted.detach().float().numpy()
    scale = np.abs(wanted).max()
    np.testing.assert_allclose(got.float().numpy(), wanted, rtol=0, atol=tolerance * scale)


@pytest.mark.slow(keep=2, sample=28)
@on_machines(
    "left right m k n",
    [("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i1", "u1")],
    [(33, 64, 40), (5, 7, 3), (17, 130, 70), (2, 4200, 17), (40, 21, 33)],
)
def test_a_product_of_bytes_is_exact(machine, left, right, m, k, n):
    a, b = codes((m, k), left), codes((k, n), right)
    a_zero, b_zero = codes((m, 1), left), codes((n,), right)
    wanted = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)
    np.testing.assert_array_equal((centred(a, a_zero) @ centred(b, b_zero)).numpy(), wanted)
    turned = centred(a.T.copy(), 3).T @ centred(b.T.copy(), 0).T
    np.testing.assert_array_equal(turned.numpy(), (a.astype(np.int64) - 3) @ b)


CONVOLUTIONS = {
    "stem": (3, 20, 3, {"stride": 2, "padding": 1}),
    "dense": (16, 24, 3, {"padding": 1}),
    "unpadded": (8, 16, 2, {}),
    "pointwise": (18, 16, 1, {}),
    "dilated": (8, 17, 3, {"dilation": 2, "padding": (2, 1)}),
    "depthwise": (20, 20, 5, {"groups": 20, "padding": 2, "stride": 2}),
    "narrow groups": (24, 24, 3, {"groups": 6, "padding": 1}),
    "wide groups": (12, 36, 3, {"groups": 2, "padding": 1}),
    "one output": (8, 1, 3, {"padding": 1}),
}


@pytest.mark.slow(keep=4, sample=25)
@on_machines("name left right w_zero", CONVOLUTIONS, [("u1", "i1", 0), ("i1", "u1", 100)])
def test_a_convolution_of_bytes_pads_with_the_zero_point(machine, name, left, right, w_zero):
    channels, outputs, taps, options = CONVOLUTIONS[name]
    x = codes((2, channels, 7, 9), left)
    w = codes((outputs, channels // options.get("groups", 1), taps, taps), right)
    scales = rng.random((outputs, 1, 1, 1), np.float32)
    image, weights = centred(x, 11).float() * 0.25, centred(w, w_zero).float() * Tensor(scales)
    exact = (torch.from_numpy(y.astype(float) - zero) for y, zero in ((x, 11), (w, w_zero)))
    wanted = functional.conv2d(*exact, **options).float().numpy() * (
        scales[:, 0] * np.float32(0.25)
    )
    # With no dot instruction, as on the first AArch64 cores, it stays a sum of floats.
    slack = 0 if Device[Device.DEFAULT].target.dots else 1e-5 * np.abs(wanted).max()
    check(image.conv2d(weights, **options), wanted, atol=slack)


def test_a_scale_that_varies_along_the_sum_stays_in_it():
    a, b, scales = codes((8, 32), "u1"), codes((32, 16), "i1"), rng.random(32, np.float32)
    got = (Tensor(a).float() * Tensor(scales)) @ Tensor(b).float()
    np.testing.assert_allclose(got.numpy(), (a * scales.astype(float)) @ b, rtol=1e-4, atol=0.1)


def test_a_float_sum_too_long_for_int32_does_not_wrap():
    a, b = np.full((2, 70_000), 255, np.uint8), np.full((70_000, 2), 127, np.int8)
    got = (Tensor(a).float() @ Tensor(b).float()).numpy()
    np.testing.assert_allclose(got, 70_000 * 255 * 127, rtol=1e-4)


@pytest.mark.slow(keep=1)
@on_machines("")
def test_rows_and_depth_may_be_symbolic(machine):
    a, b = codes((40, 70), "u1"), codes((70, 20), "i1")

    @TinyJit
    def product(x, y, m, k):
        return (x[:m, :k].cast(dtypes.int32) - 5) @ y[:k].cast(dtypes.int32)

    for m, k in (37, 70), (36, 69), (1, 3), (16, 64), (33, 1):
        sizes = Variable("m", 1, 40).bind(m), Variable("k", 1, 70).bind(k)
        got = product(Tensor(a), Tensor(b), *sizes).numpy()
        np.testing.assert_array_equal(got, (a[:m, :k].astype(int) - 5) @ b[:k])


@pytest.mark.slow(keep=2)
@on_machines("m k n", [(34, 64, 40), (19, 45, 7), (6, 3300, 18)])
def test_a_bfloat16_product_and_its_gradients(machine, m, k, n):
    a, w, upstream = halves(m, k).requires_grad_(), halves(n, k).requires_grad_(), halves(m, n)
    (wanted := a.float() @ w.float().T).backward(upstream.float())
    x, weight = ours(a), ours(w)
    (got := x @ weight.T).backward(ours(upstream))
    for pair in (got, wanted), (x.grad, a.grad), (weight.grad, w.grad):
        assert_near(*pair)
    assert_near(x.dot(weight.T, dtype=dtypes.float32), wanted, 1e-5)


@pytest.mark.slow(keep=2)
@on_machines("")
def test_padding_does_not_meet_an_infinity(machine):
    a, b = halves(8, 9), halves(9, 16).abs() + 1
    a[3, 8], a[4, 0] = np.inf, -np.inf
    got = (ours(a) @ ours(b)).float().numpy()
    assert np.isfinite(np.delete(got, [3, 4], 0)).all()
    np.testing.assert_array_equal(got[3:5].T, np.tile([np.inf, -np.inf], (16, 1)))


@pytest.mark.slow(keep=1, sample=10)
@on_machines("name", CONVOLUTIONS)
def test_a_bfloat16_convolution_and_its_gradients(machine, name):
    channels, outputs, taps, options = CONVOLUTIONS[name]
    image = halves(2, channels, 7, 9).requires_grad_()
    w = halves(outputs, channels // options.get("groups", 1), taps, taps).requires_grad_()
    wanted = functional.conv2d(image.float(), w.float(), **options)
    wanted.backward((upstream := halves(*wanted.shape)).float())
    x, weight = ours(image), ours(w)
    (got := x.conv2d(weight, **options)).backward(ours(upstream))
    for pair in (got, wanted), (x.grad, image.grad), (weight.grad, w.grad):
        assert_near(*pair)


@pytest.mark.slow(keep=1, sample=4)
@on_machines("queries keys depth causal", [(48, 48, 32, True), (9, 70, 21, False)])
def test_bfloat16_attention_and_its_gradients(machine, queries, keys, depth, causal):
    operands = [halves(1, 2, n, depth).requires_grad_() for n in (queries, keys, keys)]
    wanted = functional.scaled_dot_product_attention(
        *(x.float() for x in operands), is_causal=causal
    )
    wanted.backward((upstream := halves(*wanted.shape)).float())
    q, k, v = map(ours, operands)
    (got := q.scaled_dot_product_attention(k, v, is_causal=causal)).backward(ours(upstream))
    assert_near(got, wanted)
    for x, theirs in zip((q, k, v), operands, strict=True):
        assert_near(x.grad, theirs.grad, 2**-6)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("machine", [x for x in OTHERS if "sapphire" in x], indirect=True)
def test_allow_tf32_splits_float32_in_two(machine):
    a, b = rng.standard_normal((64, 70), np.float32), rng.standard_normal((70, 64), np.float32)
    a[1, 2], a[2, 0], a[3, 1], b[2], b[1] = np.inf, np.nan, 3.4e38, 1.5, 1e-3
    with Context(ALLOW_TF32=1):
        got = (Tensor(a) @ Tensor(b)).numpy()
    wanted = a.astype(float) @ b
    np.testing.assert_allclose(got[:4], wanted[:4], rtol=1e-4, atol=2e-4)
    assert 1e-6 < np.linalg.norm(got[4:] - wanted[4:]) / np.linalg.norm(wanted[4:]) < 1e-5
