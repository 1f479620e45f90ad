"""Products store their parts of a concatenation themselves, and it keeps its channels last."""

import pytest
import torch
from support import close, normal, stored
from torch.nn import functional

from weftgrad import Tensor, TinyJit, Variable


def cat(*parts, dim=1):
    return torch.cat(parts, dim) if torch.is_tensor(parts[0]) else Tensor.cat(*parts, dim=dim)


def conv(x, w):
    return (functional if torch.is_tensor(x) else Tensor).conv2d(x, w, padding=w.shape[-1] // 2)


def part_from_part(x, a, b, c):
    first = conv(x, a).relu()
    second = conv(first, b)
    return conv(cat(second, first), c) + second


def shared_beginning(x, a, b, c):
    first = conv(x, a)
    return conv(cat(first, conv(x, b)), c) * conv(cat(first, conv(x, b).tanh()), c)


NETWORKS = {
    "branches": lambda x, a, b, c: conv(cat(conv(x, a).relu(), conv(x, b).relu()), c),
    "as the result": lambda x, a, b, c: cat(conv(x, a).relu(), conv(x, b)),
    "one part twice": lambda x, a, b, c: conv(cat(y := conv(x, a), y), c),
    "the input first": lambda x, a, b, c: conv(cat(x, conv(x, b)), c),
    "the input last": lambda x, a, b, c: conv(cat(conv(x, b), x), c),
    "along the rows": lambda x, a, b, c: conv(cat(conv(x, a), conv(x, b)[:, :, 1:], dim=2), b),
    "one channel first": lambda x, a, b, c: conv(cat(conv(x, a[:1]), conv(x, b), x[:, 1:]), c),
    "a part from a part": part_from_part,
    "a shared beginning": shared_beginning,
}


def operands():
    return [normal(2, 16, 7, 6), normal(16, 16, 1, 1), normal(16, 16, 3, 3), normal(16, 32, 1, 1)]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", NETWORKS)
def test_values_and_gradients(name):
    theirs = [torch.tensor(x / 8, requires_grad=True) for x in operands()]
    ours = [Tensor(x / 8, requires_grad=True) for x in operands()]
    wanted = NETWORKS[name](*theirs)
    close(NETWORKS[name](*ours), wanted)
    gradients = torch.autograd.grad(wanted.square().sum(), theirs[0])
    close(NETWORKS[name](*ours).square().sum().gradient(ours[0])[0], gradients[0])


def test_branches_take_no_more_kernels_joined_than_added(kernels):
    x, a, b, c = map(stored, operands())
    conv(conv(x, a).relu() + conv(x, b).relu(), a).realize()
    added = len(kernels)
    NETWORKS["branches"](x, a, b, c).realize()
    assert len(kernels) - added <= added


@pytest.mark.slow
def test_the_length_that_is_joined_may_be_symbolic():
    x, w = normal(12, 16), normal(16, 16)
    step = TinyJit(lambda x, n: cat(x[:n] @ stored(w), (x @ stored(w).T).relu(), dim=0).tanh())
    for n in 12, 11, 1, 7:
        rows, weight = torch.tensor(x), torch.tensor(w)
        wanted = cat(rows[:n] @ weight, (rows @ weight.T).relu(), dim=0).tanh()
        close(step(stored(x), Variable("n", 1, 12).bind(n)), wanted)
