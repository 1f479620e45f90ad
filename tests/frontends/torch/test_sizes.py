"""Dynamic shapes become our symbols, and compile once."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch_support import QUIET_TORCH, check_function, check_module, same, variable
from torch_support import compiled as under_weftgrad
from torch_support import fresh_torch as fresh_torch

from weftgrad.frontends.torch import region

pytestmark = QUIET_TORCH


@pytest.fixture
def traces(monkeypatch):
    made, make = [], region._Variant
    monkeypatch.setattr(region, "_Variant", lambda *x: made.append(x) or make(*x))
    return made


FUNCTIONS = {
    "reshape": lambda x: x.reshape(-1, 2).softmax(0).view(x.shape),
    "size as a number": lambda x: x / len(x) + x.shape[0] ** 0.5 * x - 1 / len(x),
    "slices": lambda x: x[1:] * x[:-1] + x[-1] + x[::2].sum(0) + x[-3:].sum(0),
    "halves": lambda x: x[: len(x) // 2].sum(0) * x[len(x) // 2 :].mean(0),
    "join": lambda x: torch.cat([x, x * 2, x[:1]]).cumsum(0),
    "mask": lambda x: (x @ x.t()).masked_fill(torch.ones(len(x), len(x)).triu(1) > 0, 0) @ x,
    "positions": lambda x: x * torch.arange(len(x))[:, None],
    "padding": lambda x: F.pad(x, (0, 0, 1, -len(x) % 4)).tanh(),
    "convolution": lambda x: F.conv1d(x.t()[None], torch.ones(5, 6, 3), stride=2, padding=1),
    "pooling": lambda x: F.max_pool2d(x[None], 3, 2) + F.avg_pool2d(x[None], 3, 2),
    "resizing": lambda x: F.interpolate(x.t()[None], scale_factor=1.5, mode="linear"),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
    "loss": lambda x: F.cross_entropy(x, torch.arange(len(x)) % 6, ignore_index=2),
    "sort": lambda x: x.sort(0).values + x.flip(0).roll(2, 0),
}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_length_shares_one_forward_and_one_backward_plan(name, compiled, traces):
    calls = [[variable(n, 6)] for n in (21, 8, 13, 70, 130, 22)]
    for (x,) in calls:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    check_function(FUNCTIONS[name], *calls)
    assert len(compiled) <= len(traces) <= (4 if name == "padding" else 2)


@pytest.mark.slow
def test_every_axis_may_be_dynamic(compiled):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 4, 2, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )
    shapes = (2, 3, 20, 24), (5, 3, 17, 31), (4, 3, 40, 18), (2, 3, 22, 23)
    check_module(model, *([torch.randn(shape)] for shape in shapes), dynamic=True)
    assert len(compiled) == 2


@pytest.mark.slow
def test_numbers_that_change(compiled):
    def function(x, n, scale):
        return (x + n) * scale

    numbers = [(n, n / 7) for n in (2, 3, 4, 5, -3, -9, 0, 2**40, 6, 2**41, 7)]
    check_function(function, *([torch.randn(3), *own] for own in numbers))
    assert len(compiled) <= 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::weftgrad.errors.FallbackWarning")
def test_sizes_that_depend_on_data():
    def function(x):
        rows = x[x[:, 0] > 0]
        return rows.exp() * 2, rows.sum(0), rows @ x.t(), x.sum().item() * x

    fast = under_weftgrad(function, fallback=True)
    for count in (3, 0, 1, 5, 2):
        x = torch.rand(5, 4) * (torch.arange(5) < count)[:, None] - 1e-3
        same(fast(x), function(x))


DATA_DEPENDENT = {
    "mask": lambda x, n: x[x > 0].sin() * x[x > 0].mean(),
    "rows": lambda x, n: x.index_add(0, i := (n > 1).nonzero()[:, 0], x[i].tanh() @ x[:3]),
    "repeat": lambda x, n: x.repeat_interleave(n, 0).reshape(-1).softmax(0),
    "unique": lambda x, n: x[n.unique()] * 2,
    "split": lambda x, n: [y.exp().sum(0) for y in torch.cat([x, x]).split(n.tolist())],
    "item": lambda x, n: x.narrow(0, 0, n[0].item()).cos() * n[1].item(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::weftgrad.errors.FallbackWarning")
@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_gradients_through_sizes_that_depend_on_data(name):
    counts = [2, 2, 1, 3], [0, 3, 3, 2], [1, 3, 1, 3], [3, 0, 2, 3]
    calls = [[variable(4, 3), torch.tensor(own)] for own in counts]
    check_function(DATA_DEPENDENT[name], *calls, fallback=True)
