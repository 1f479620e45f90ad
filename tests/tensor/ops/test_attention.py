"""Attention, fused and not, against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import (
    against_torch,
    check,
    close,
    kernels_for,
    normal,
    run_python,
    stored,
    supported_isas,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

from weftgrad import Context, Tensor, TinyJit, Variable, dtypes
from weftgrad.errors import DTypeError, ShapeError

ours, theirs = Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention


def operands(batch, queries, keys, depth, width, heads=None):
    shared = (*batch[:-1], heads) if heads else batch
    q, k = normal(*batch, queries, depth), normal(*shared, keys, depth, seed=1)
    return q, k, normal(*shared, keys, width, seed=2)


def compare(arrays, **options):
    against_torch(lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), *arrays)


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        ((), 8, 1, 1, 1),
        ((2, 3), 1, 50, 16, 16),
        ((1, 2), 48, 48, 32, 32),
        ((3,), 101, 37, 5, 19),
        ((2, 1, 2), 33, 150, 24, 8),
        ((0, 2), 9, 9, 4, 4),
        ((2,), 9, 0, 4, 3),
    ],
)
def test_shapes(sizes, is_causal):
    compare(operands(*sizes), is_causal=is_causal)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_instruction_set(isa, dtype):
    with Context(CPU_ISA=isa):
        compare(
            [x.astype(dtype) for x in operands((2,), 70, 70, 18, 33)], is_causal=True, scale=0.3
        )


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("heads", [1, 2, 6])
def test_grouped_queries(queries, heads):
    compare(operands((2, 6), queries, 30, 8, 8, heads), enable_gqa=True, is_causal=True)


def test_keys_are_broadcast_over_the_batch():
    compare([normal(2, 3, 20, 8), normal(3, 11, 8), normal(1, 1, 11, 4)])


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("queries", [3, 21])
@pytest.mark.parametrize("shape", [(2, 4, None, 70), (None, 70), (2, 1, 1, 70)])
def test_masks_and_their_gradient(queries, shape):
    arrays, bias = operands((2, 4), queries, 70, 8, 8, 2), normal(*(n or queries for n in shape))
    compare([*arrays, bias], enable_gqa=True)
    mask = bias > 0
    mask[..., :64] &= np.arange(mask.shape[-2])[:, None] > 0  # The first query sees late keys only.
    compare([*arrays, mask], enable_gqa=True)


@pytest.mark.parametrize("queries", [3, 21])
def test_a_query_that_sees_no_key_gives_zeros(queries):
    mask = np.ones((queries, 20), bool)
    mask[1] = False
    arrays = operands((2,), queries, 20, 8, 8)
    check(ours(*map(Tensor, (*arrays, mask)))[:, 1], np.zeros((2, 8)))
    compare([*arrays, mask])


def test_a_query_whose_keys_are_all_masked_with_a_huge_number_takes_their_mean():
    q, k, v = map(Tensor, operands((), 16, 20, 8, 8))
    result = ours(q, k, v, Tensor.full((16, 20), -1e30))
    close(result, v.mean(0).expand(16, 8).numpy())
    close(result.sum().gradient(v)[0], np.full((20, 8), 16 / 20))


def test_huge_scores_and_nan():
    q, k, v = operands((1,), 20, 100, 8, 8)
    check(ours(Tensor(q * 1e4), Tensor(k), Tensor(v)), v[:, (q @ k.mT)[0].argmax(-1)], atol=1e-5)
    q[0, 3, 0] = np.nan
    check(ours(*map(Tensor, (q, k, v))).isnan().all(-1)[0], np.arange(20) == 3)
    k[0, 70, 0] = np.nan
    assert ours(*map(Tensor, (q, k, v))).isnan().all().item()


@pytest.mark.parametrize("dtype", [dtypes.half, dtypes.bfloat16])
def test_narrow_floats_are_rounded_once(dtype):
    narrow = [Tensor(x).cast(dtype).realize() for x in operands((2,), 30, 500, 16, 16)]
    result = ours(*narrow)
    assert result.dtype == dtype
    check(result, ours(*(x.float() for x in narrow)).cast(dtype).numpy())
    assert {g.dtype for g in result.float().sum().gradient(*narrow)} == {dtype}


def test_self_attention_on_views_of_one_tensor():
    def split(x):
        return x.reshape(2, 20, 3, 4, 8).permute(2, 0, 3, 1, 4)

    against_torch(lambda x: ours(*split(x)), lambda x: theirs(*split(x)), normal(2, 20, 96))
    against_torch(lambda x: ours(x, x, x), lambda x: theirs(x, x, x), normal(2, 20, 8))


def test_second_derivatives():
    arrays = operands((2,), 12, 15, 4, 5)
    tensors, leaves = (
        list(map(Tensor, arrays)),
        [torch.tensor(a, requires_grad=True) for a in arrays],
    )
    first = ours(*tensors, is_causal=True).square().sum().gradient(*tensors)
    with sdpa_kernel(SDPBackend.MATH):
        loss = theirs(*leaves, is_causal=True).square().sum()
    wanted = torch.autograd.grad(loss, leaves, create_graph=True)
    second = sum(g.square().sum() for g in first).gradient(*tensors)
    wanted = torch.autograd.grad(sum(g.square().sum() for g in wanted), leaves)
    for got, want in zip(second, wanted, strict=True):
        close(got, want)


def test_forward_is_one_kernel_and_backward_two_more():
    q, k, v, upstream = (stored(normal(2, 64, 16, seed=i)) for i in range(4))
    assert kernels_for(ours(q, k, v, is_causal=True)) == 1
    result = ours(q, k, v, is_causal=True)
    assert kernels_for(result, *result.gradient(q, k, v, gradient=upstream)) == 3


def test_memory_is_linear_in_the_length():
    source = """
        import tracemalloc
        from weftgrad import Tensor
        q, k, v = (Tensor.randn(1, 8192, 8).realize() for _ in range(3))
        tracemalloc.start()
        result = q.scaled_dot_product_attention(k, v, is_causal=True)
        result.realize(*result.sum().gradient(q, k, v))
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(source, NUM_CPU_THREADS=2)) < 8192 * 8192 * 4 // 8


def test_symbolic_lengths_compile_once():
    arrays = operands((2,), 100, 100, 8, 8)
    q, k, v = map(stored, arrays)

    @TinyJit
    def prefix(n, m):
        result = ours(q[:, :n], k[:, :m], v[:, :m], is_causal=True)
        return result, *result.square().sum().gradient(q, k, v)

    for n, m in (5, 9), (50, 49), (100, 100), (1, 1), (17, 80):
        leaves = [torch.tensor(a, requires_grad=True) for a in arrays]
        want = theirs(leaves[0][:, :n], leaves[1][:, :m], leaves[2][:, :m], is_causal=True)
        got = prefix(Variable("n", 1, 100).bind(n), Variable("m", 1, 100).bind(m))
        for mine, right in zip(
            got, (want, *torch.autograd.grad(want.square().sum(), leaves)), strict=True
        ):
            close(mine, right)
    assert prefix.cnt - prefix.replays == 2


def test_dropout_acts_on_the_weights_in_training_only():
    q, k, v = Tensor.zeros(200, 4), Tensor.zeros(50, 4), Tensor.eye(50)
    close(ours(q, k, v, dropout_p=0.5), np.full((200, 50), 0.02))
    with Tensor.train():
        weights = ours(q, k, v, dropout_p=0.5).numpy()
    close(np.unique(weights), [0, 0.04])
    assert 0.47 < (weights == 0).mean() < 0.53


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 8), (5, 7), (5, 3)], {}, r"\(4, 8\).*\(5, 7\)"),
        ([(4, 8), (5, 8), (6, 3)], {}, r"\(5, 8\).*\(6, 3\)"),
        ([(4, 8), (5, 8), (5, 3), (5, 4)], {}, r"\(5, 4\).*\(4, 5\)"),
        ([(6, 4, 8), (2, 5, 8), (2, 5, 3)], {}, r"\(6,\).*\(2,\)"),
        ([(6, 4, 8), (4, 5, 8), (4, 5, 3)], {"enable_gqa": True}, "do not divide"),
        ([(4, 8), (5, 8), (5, 3), (4, 5)], {"is_causal": True}, "not both"),
    ],
)
def test_wrong_shapes(shapes, options, message):
    with pytest.raises(ShapeError, match=message):
        ours(*map(Tensor.ones, shapes), **options)


def test_an_integer_mask_is_refused_as_ambiguous():
    x = Tensor.ones(4, 4)
    with pytest.raises(DTypeError, match="int32"):
        ours(x, x, x, x.int())
