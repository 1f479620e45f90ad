"""Attention that is spelled out: what is fused, and that it gives the same values."""

import math

import numpy as np
import pytest
import torch
from graph_support import around, assert_pass, assert_unchanged, inputs, module_of
from support import check, close, normal

from weftgrad import Context, Tensor, TinyJit, Variable, autocast
from weftgrad.backends.emulator.targets import TARGETS


def test_the_scale_and_the_mask_move_into_the_kernel():
    q, k, v, mask = inputs((9, 4), (4, 8), (8, 2), (9, 8))
    module = module_of(((q @ k) * 0.5 + mask).softmax() @ v)
    before = """
        %0: float32[9, 4] = input(0)
        %1: float32[4, 8] = input(1)
        %2: float32[9, 8] = contract(%0, %1, "ab,bc->ac")
        %3: float32[9, 8] = mul(%2, 0.5)
        %4: float32[9, 8] = input(2)
        %5: float32[9, 8] = add(%3, %4)
        %6: float32[9, 1] = reduce(%5, combiner=max, axes=[1])
        %7: float32[9, 8] = expand(%6)
        %8: float32[9, 8] = sub(%5, %7)
        %9: float32[9, 8] = exp(%8)
        %10: float32[9, 1] = reduce(%9, combiner=add, axes=[1])
        %11: float32[9, 1] = div(1.0, %10)
        %12: float32[9, 8] = expand(%11)
        %13: float32[9, 8] = mul(%9, %12)
        %14: float32[8, 2] = input(3)
        %15: float32[9, 2] = contract(%13, %14, "ab,bc->ac")
        return %15"""
    after = """
        %0: float32[9, 4] = input(0)
        %1: float32[1, 9, 4] = reshape(%0)
        %2: float32[4, 8] = input(1)
        %3: float32[8, 4] = permute(%2, order=[1, 0])
        %4: float32[8, 2] = input(3)
        %5: float32[9, 8] = input(2)
        %6: float32[1, 9, 8] = reshape(%5)
        %7: (float32[1, 9, 2], float32[1, 9], float32[1, 9]) = attention_forward(%1, %3, %4, %6, scale=1.0, causal=False, modifier=add(mul(score, 0.5), extra1), zero_if_masked=False)
        %8: float32[1, 9, 2] = result(%7, number=0)
        %9: float32[9, 2] = reshape(%8)
        return %9"""
    assert_pass("fuse_attention", module, before, after)


def softmax(x):
    return x.softmax(-1)


def scores(q, k):
    return q @ k.transpose(-1, -2)


def softmax_by_hand(x):
    weights = (x - x.amax(-1, True) if torch.is_tensor(x) else x - x.max(-1, True)).exp()
    return weights / weights.sum(-1, True)


def einsum(formula, *xs):
    return (torch if torch.is_tensor(xs[0]) else Tensor).einsum(formula, *xs)


# Each runs on both libraries. q is (2, 3, 21, 8), k (2, 3, 37, 8), v (2, 3, 37, 5) and m (21, 37).
SPELLINGS = {
    "plain": lambda q, k, v, m: softmax(scores(q, k)) @ v,
    "divided, added": lambda q, k, v, m: softmax(scores(q, k) / math.sqrt(8) + m) @ v,
    "a mask of keys": lambda q, k, v, m: softmax(m[0] + scores(q * 0.3, k)) @ v,
    "filled": lambda q, k, v, m: softmax(scores(q, k).masked_fill(m > 1, -math.inf)) @ v,
    "soft cap": lambda q, k, v, m: softmax((scores(q, k) / 3).tanh() * 3 + m) @ v,
    "a scale that is a tensor": lambda q, k, v, m: softmax(scores(q, k) * m[0, 0]) @ v,
    "shared keys": lambda q, k, v, m: softmax(scores(q, k[:, :1])) @ v[0, 0],
    "softmax by hand": lambda q, k, v, m: softmax_by_hand(scores(q, k) + m) @ v,
    "heads joined, as for bmm": lambda q, k, v, m: (
        softmax((scores(q.flatten(0, 1), k.flatten(0, 1)).reshape(2, 3, 21, 37) + m).flatten(0, 1))
        @ v.flatten(0, 1)
    ),
    "einsum": lambda q, k, v, m: einsum(
        "bjhe,bhij->bihe", v.transpose(1, 2), softmax(einsum("bhjd,bhid->bhij", k, q))
    ),
    "one after another": lambda q, k, v, m: softmax(scores(softmax(scores(q, k)) @ k, k)) @ v,
}


def operands():
    return [normal(2, 3, 21, 8), normal(2, 3, 37, 8), normal(2, 3, 37, 5), normal(21, 37)]


def is_fused(y, **options):
    after = around("fuse_attention", module_of(y, **options))[1]
    return "attention_forward" in after and "contract" not in after


def fused_and_torchs(spelling, arrays, device="CPU"):
    y = spelling(*(Tensor(x, device) for x in arrays))
    assert is_fused(y)
    return y, spelling(*map(torch.tensor, arrays))


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_fused_and_gives_what_torch_does(name):
    close(*fused_and_torchs(SPELLINGS[name], operands()))


@pytest.mark.parametrize("device", ["CPU", "EMU"])
def test_nan_comes_out_exactly_where_the_plain_operations_give_it(device):
    q, k, v, m = operands()
    m[:, 4], k[:, :, 4] = 9, math.nan  # Junk behind a mask that replaces does no harm.
    m[3] = 9  # A query that sees no key is NaN, where scaled_dot_product_attention gives zeros.
    q[0, 0, 7, 0] = math.inf
    got, want = fused_and_torchs(SPELLINGS["filled"], [q, k, v, m], device)
    assert want.isnan().any(-1).sum() == 7
    close(got, want)


@pytest.mark.parametrize("device", ["CPU", "EMU"])
def test_narrow_scores_are_still_rounded_and_still_overflow(device):
    q, k, v, m = (x.astype(np.float16) for x in operands())
    q[0, 0, 0], k[0, 0, 0], m = 100, 100, m + 1024  # From 1024 on, float16 has no fractions.
    y = SPELLINGS["divided, added"](*(Tensor(x, device) for x in (q, k, v, m)))
    assert is_fused(y)
    with Context(NOOPT=1):
        plain = SPELLINGS["divided, added"](*map(Tensor, (q, k, v, m))).numpy()
    assert np.isnan(plain[0, 0, 0]).all()
    check(y, plain, atol=4e-3)


def test_it_is_fused_under_autocast():
    with autocast("bfloat16"):
        y = SPELLINGS["divided, added"](*map(Tensor, operands()))
    assert is_fused(y)
    check(y, SPELLINGS["divided, added"](*map(torch.tensor, operands())), atol=0.05)


def test_weights_whose_nans_become_zeros_as_in_torchs_onnx_export():
    def exported(q, k, v, m):
        weights = softmax(scores(q, k) + m)
        return weights.masked_fill(weights != weights, 0) @ v

    q, k, v, m = operands()
    m[3], q[0, 0, 7, 0], v[1, 1, 2, 0] = -math.inf, math.nan, math.inf
    got, want = fused_and_torchs(exported, [q, k, v, m])
    assert not want[0, :, 3].any() and want[1, 1, 3, 0].isnan()
    close(got, want)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", ["plain", "filled", "soft cap", "shared keys"])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(1, 33, 8), (1, 700, 64), (3, 257, 21)])
def test_a_decoders_step_is_fused_on_a_cpu(name, queries, keys, depth, kernels):
    q, k, v = normal(2, 3, queries, depth), normal(2, 3, keys, depth), normal(2, 3, keys, 19)
    mask = normal(queries, keys)
    mask[0, :256], mask[0, -1] = 9, 0  # A whole chunk may be masked.
    close(*fused_and_torchs(SPELLINGS[name], [q, k, v, mask]))
    assert any("decoding" in name for name in kernels)


def test_the_number_of_keys_may_be_a_variable():
    def attend(q, k, v, n):
        return softmax(scores(q, k[:, :, :n])) @ v[:, :, :n]

    arrays, jitted = operands()[:3], TinyJit(attend)
    assert is_fused(attend(*map(Tensor, arrays), Variable("n", 1, 37).bind(5)))
    assert not is_fused(attend(*map(Tensor, arrays), Variable("n", 0, 37).bind(5)))
    for n in (37, 1, 16, 20):
        got = jitted(*map(Tensor, arrays), Variable("n", 1, 37).bind(n))
        close(got, attend(*map(torch.tensor, arrays), n))


def test_sharded_heads_are_fused_on_each_device():
    *qkv, m = operands()
    devices, spelling = ("CPU", "CPU:1"), SPELLINGS["divided, added"]
    y = spelling(*(Tensor(x).shard(devices, 0) for x in qkv), Tensor(m).shard(devices))
    assert is_fused(y)
    close(y, spelling(*map(torch.tensor, operands())))


def test_it_stays_if_anything_else_reads_the_scores_or_the_weights():
    q, k, v = inputs((16, 4), (16, 4), (16, 4))
    s = scores(q, k)
    p = softmax(s)
    y = p @ v
    for others in ([s], [p], [s.sum()], y.sum().gradient(q)):
        assert_unchanged("fuse_attention", module_of(y, *others))


@pytest.mark.parametrize(
    "spelling",
    [
        lambda q, k, v: scores(q, k).softmax(0) @ v,
        lambda q, k, v: softmax(scores(q, k)).T @ v,
        lambda q, k, v: (softmax(scores(q, k)) * 2) @ v,
        lambda q, k, v: softmax(scores(q, k)).half().float() @ v,
        lambda q, k, v: softmax(scores(q, k).contiguous()) @ v,
        lambda q, k, v: softmax(scores(q[:1], k)) @ v,
        lambda q, k, v: softmax(scores(q, k)) @ v.repeat(1, 100),
    ],
    ids=["axis", "transposed", "scaled", "rounded", "contiguous", "one query", "wide"],
)
def test_what_is_not_attention_or_would_not_gain_stays(spelling):
    assert_unchanged("fuse_attention", module_of(spelling(*inputs(*[(16, 4)] * 3))))


def test_a_cpu_leaves_many_short_sequences_that_it_would_have_to_pad():
    q, k, v = inputs(*[(96, 17, 64)] * 3)
    y = softmax(scores(q, k)) @ v
    assert not is_fused(y) and is_fused(y, target=TARGETS["sm_80"])


def test_wide_heads_are_fused_once_their_scores_would_take_much_memory():
    for length, expected in (256, False), (2048, True):
        q, k, v = inputs(*[(length, 512)] * 3)
        assert is_fused(softmax(scores(q, k)) @ v) == expected
