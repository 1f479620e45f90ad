"""What a training loop does: autocast, dropout, checkpoints and compiled optimisers."""

import copy

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import QUIET_TORCH, check_function, check_module, compiled, same, variable
from torch_support import fresh_torch as fresh_torch

pytestmark = QUIET_TORCH


def small_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16)),
    )


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_network_and_its_running_statistics(layout):
    batches = [[torch.randn(3, 3, 12, 12).contiguous(memory_format=layout)] for _ in range(2)]
    check_module(small_network().to(memory_format=layout), *batches)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["image", "transformer"])
def test_autocast(kind, dtype):
    is_image = kind == "image"
    model = small_network() if is_image else nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu")
    with torch.autocast("cpu", dtype):
        x = torch.randn((4, 3, 12, 12) if is_image else (40, 2, 32))
        check_module(model, [x], tolerance=12 * torch.finfo(dtype).eps)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias", "grouped"])
def test_attention_reaches_the_fused_kernels(kind, queries, kernels):
    queries += kind == "causal"  # One query would see one key, and have no gradient.
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    if kind in ("mask", "bias"):
        values = torch.randn(2, 1, queries, 50)
        options["attn_mask"] = values if kind == "bias" else (values > 0) & (values[..., :1] > -1)
    heads = 2 if kind == "grouped" else 4
    inputs = [variable(2, 4, queries, 16), variable(2, heads, 50, 16), variable(2, heads, 50, 16)]
    check_function(lambda *qkv: F.scaled_dot_product_attention(*qkv, **options), inputs)
    assert queries <= 2 or len([name for name in kernels if name.startswith("attention")]) >= 2


def test_dropout_follows_the_seed():
    fast = compiled(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    x = torch.ones(200, 100, requires_grad=True)

    def masks(seed):
        torch.manual_seed(seed)
        return [*fast(x), *fast(x)]

    drawn = masks(1)
    same(masks(1), drawn, 0)
    drawn += masks(2)
    for i, y in enumerate(drawn):
        same(y.unique(), torch.tensor([0, 4 / 3]))
        assert abs((y == 0).float().mean() - 0.25) < 0.015
        for other in drawn[:i]:  # Independent masks agree in 10 of 16 places.
            assert abs((y == other).float().mean() - 10 / 16) < 0.015
    same(torch.autograd.grad(drawn[0].sum(), x)[0], drawn[0].detach())


DRAWS = {
    "rand": (lambda x: torch.rand_like(x), 0.5, 12**-0.5),
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "uniform": (lambda x: x.clone().uniform_(-1, 3), 1, 4 * 12**-0.5),
    "normal": (lambda x: x.clone().normal_(2, 3), 2, 3),
    "normal of tensors": (lambda x: torch.normal(x, x * 4), 0.25, 1),
    "exponential": (lambda x: x.clone().exponential_(2), 0.5, 0.5),
    "geometric": (lambda x: x.clone().geometric_(0.5), 2, 2**0.5),
    "log-normal": (lambda x: x.clone().log_normal_(1, 0.5).log(), 1, 0.5),
    "cauchy": (lambda x: x.clone().cauchy_().atan(), 0, torch.pi * 12**-0.5),
    "bernoulli": (torch.bernoulli, 0.25, 3**0.5 / 4),
    "drop path": (lambda x: x.new_empty(x.shape).bernoulli_(0.9), 0.9, 0.3),
    "randint": (lambda x: torch.randint(3, 7, x.shape), 4.5, 1.25**0.5),
    "randint like": (lambda x: torch.randint_like(x, 2), 0.5, 0.5),
    "randperm": (lambda x: torch.randperm(len(x))[: len(x) // 2] / len(x), 0.5, 12**-0.5),
    "multinomial": (lambda x: torch.multinomial(x[:4], 50_000, True), 1.5, 1.25**0.5),
    "rrelu": (lambda x: F.rrelu(-4 * x, 0.2, 0.6, training=True), -0.4, 0.4 * 12**-0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_distributions(name):
    function, mean, deviation = DRAWS[name]
    fast, x = compiled(function), torch.full((50_000,), 0.25)
    first, second = fast(x), fast(x)
    assert first.dtype == function(x).dtype and not torch.equal(first, second)
    assert abs(first.float().mean() - mean) < 0.025 * deviation
    assert abs(first.float().std() / deviation - 1) < 0.025
    torch.manual_seed(0)
    assert torch.equal(fast(x), first)


@pytest.mark.slow
@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_saves_less_and_draws_the_same_mask_again(inside):
    def block(x):
        return F.dropout((x @ torch.eye(32)).relu() @ torch.eye(32), 0.5) @ torch.eye(32)

    x = torch.ones(64, 32, requires_grad=True)
    if inside:
        y = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
        assert [t.data_ptr() for t in y.grad_fn.saved_tensors if len(t) == 64] == [x.data_ptr()]
    else:
        y = checkpoint(compiled(block), x, use_reentrant=False)
    same(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert 0.4 < (y == 0).float().mean() < 0.6


OPTIMISERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "RMSprop": {"centered": True},
    "Adagrad": {},
    "Adamax": {},
    "RAdam": {},
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_a_compiled_optimiser_step(name, foreach, kernels):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3, bias=False))
    x, models = torch.randn(16, 8), [model, copy.deepcopy(model)]
    for own in models:
        arguments = {"lr": 0.01 if foreach else torch.tensor(0.01), **OPTIMISERS[name]}
        optimizer = getattr(torch.optim, name)(own.parameters(), foreach=foreach, **arguments)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        step = compiled(optimizer.step, fullgraph=False) if own is model else optimizer.step
        for _ in range(5):
            optimizer.zero_grad()
            own(x).square().sum().backward()
            step()
            schedule.step()
    same(*([*own.parameters()] for own in models))
    assert kernels


@pytest.mark.slow
def test_clipping_gradients():
    weights = [variable(4, 5), variable(7)]
    gradients = [torch.randn_like(x) for x in weights]
    results = []
    for clip in (compiled(nn.utils.clip_grad_norm_, fullgraph=False), nn.utils.clip_grad_norm_):
        for x, g in zip(weights, gradients, strict=True):
            x.grad = g.clone()
        results.append([clip(weights, 0.5, foreach=True), *(x.grad for x in weights)])
    same(*results)


def test_a_graph_that_is_kept_gives_its_gradient_twice():
    x = variable(5)
    y = compiled(lambda x: (x * 3).sin())(x).sum()
    for _ in range(2):
        same(torch.autograd.grad(y, x, retain_graph=True)[0], 3 * (x.detach() * 3).cos())
