"""Eager code compiles a graph for its first size, and once more for all the others."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import check, close, normal, stored

from weftgrad import dtypes, scan
from weftgrad.ir.graph.exchanges import ProcessCollective
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.lazy import families
from weftgrad.lazy.patterns import SizePattern


def _recurrent(x, w):
    return scan(lambda h, row: ((h @ w + row).tanh(), h), x[0], x)[1].sum(0)


def _unrolled(x, w):
    states = [x[0]]
    for row in x[:-1]:
        states.append((states[-1] @ w + row).tanh())
    return torch.stack(states).sum(0)


# Of x: (n, 8) and w: (8, 8).
PROGRAMS = {
    "mean": (lambda x, w: (x @ w).softmax(0).mean(0), None),
    "shifted": (lambda x, w: (x[1:] - x[:-1]).flip(0).reshape(-1, 4), None),
    "square": (lambda x, w: (x @ x.T).tril().flatten().cumsum(0), None),
    "joined": (lambda x, w: x.cat(w, x * 2), lambda x, w: torch.cat([x, w, x * 2])),
    "convolution": (
        lambda x, w: x.T[None].conv2d(w.reshape(2, 8, 4), stride=2, padding=1).avg_pool2d((2,)),
        lambda x, w: F.avg_pool1d(F.conv1d(x.T[None], w.reshape(2, 8, 4), None, 2, 1), 2),
    ),
    "attention": (
        lambda x, w: x[None].scaled_dot_product_attention(x[None], x[None] @ w, is_causal=True),
        lambda x, w: F.scaled_dot_product_attention(x[None], x[None], x[None] @ w, is_causal=True),
    ),
    "scan": (_recurrent, _unrolled),
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_compile_twice_for_all_sizes(name, compiled):
    ours, theirs = PROGRAMS[name]
    for n in (9, 12, 30, 11, 75):
        arrays = normal(n, 8), normal(8, 8) / 4
        inputs = [stored(array) for array in arrays]
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        got, want = ours(*inputs).contiguous(), (theirs or ours)(*leaves)
        gradients = got.square().sum().gradient(*inputs)
        got.realize(*gradients)
        expected = torch.autograd.grad(want.square().sum(), leaves, materialize_grads=True)
        for mine, right in zip([got, *gradients], [want, *expected], strict=True):
            close(mine, right)
    assert [bool(graph.variables) for graph in compiled] == [False, True]


def test_a_size_that_depends_on_data_is_one_like_any_other(compiled):
    array = normal(40, 3)
    x = stored(array)
    for i, least in enumerate(np.linspace(-1, 1, 9).tolist()):
        before = len(compiled)
        close(x[x[:, 0] > least].exp().mean(0), np.exp(array[array[:, 0] > least]).mean(0))
        check((x > least).nonzero(), np.argwhere(array > least))
        assert i < 2 or len(compiled) == before


def test_indices_are_checked_against_the_size_of_the_call(compiled):
    def pick(n, index):
        return stored(np.arange(n))[stored([index, 0])].tolist()[0]

    assert [pick(9, 8), pick(7, -7), pick(20, 19), pick(5, -1)] == [8, 0, 19, 4]
    for index in (6, -7):
        with pytest.raises(IndexError, match=f"index {index} is out of bounds .* size 6"):
            pick(6, index)
    assert len(compiled) == 2


def test_a_shape_that_keeps_coming_gets_a_plan_of_its_own(compiled):
    for n in (3, 4, *[5] * (families.HOT_USES + 5)):
        check(stored(np.ones(n)).sum(), float(n))
    assert [bool(graph.variables) for graph in compiled] == [False, True, False]


def test_many_shapes_in_turn_do_not(compiled):
    inputs = [stored(np.ones(n)) for n in range(2, 14)]
    for x in inputs * (families.HOT_USES + 5):
        check(x.sum(), float(len(x)))
    assert len(compiled) == 2


def test_layers_with_other_filters_are_not_one_family(compiled):
    for taps in (2, 3, 4):
        stored(normal(1, 2, 9)).conv2d(stored(normal(2, 2, taps))).realize()
    assert not any(graph.variables for graph in compiled)


def test_a_long_sum_stays_accurate_in_a_plan_made_for_short_ones():
    for shape in ((3, 2), (5, 3), (4000, 5000)):
        x = stored(np.full(shape, 0.1, np.float32))
        check(x.sum(), np.float32(x.numel() * 0.1), rtol=1e-5)
        check(x.sum(0), np.full(shape[1], shape[0] * 0.1, np.float32), rtol=1e-5)


def test_a_pattern_splits_sizes_only_when_they_differ():
    pattern = SizePattern.of([8, 30, 8, 30]).widened([8, 41, 8, 41])
    assert pattern.filled(["a"]) == [8, "a", 8, "a"] and pattern.values([8, 2, 8, 2]) == (2,)
    assert pattern.widened([8, 8, 8, 8]) is pattern
    assert pattern.widened([5, 17, 5, 16]).filled("abc") == ["a", "b", "a", "c"]
    assert SizePattern.of([1, 1, 1], ["batch", None, "batch"]).filled("a") == ["a", 1, "a"]


def test_what_processes_exchange_keeps_its_size():
    def key(n):
        return (ProcessCollective(Placeholder(dtypes.float32, (n,)), (), None, "CPU"),)

    known = families.Families()
    assert [known.generalize(key(n), []) for n in (3, 4, 5)] == [None] * 3
