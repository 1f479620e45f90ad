import numpy as np
import pytest
import torch
from support import check, close, kernels_for, normal

from weftgrad import Tensor, nn
from weftgrad.errors import DTypeError, ShapeError
from weftgrad.nn.state import get_state_dict, load_state_dict

HIDDEN = normal(9, 11) > 0.5
PADDING = np.arange(11) >= np.array([[11], [4], [7]])


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("options", "shape", "arguments"),
    [
        ({}, lambda n: (n, 3), {}),
        ({"bias": False}, lambda n: (n,), {"key_padding_mask": PADDING[1]}),
        (
            {"batch_first": True},
            lambda n: (3, n),
            {"attn_mask": HIDDEN, "key_padding_mask": PADDING},
        ),
        ({"kdim": 5, "vdim": 7}, lambda n: (n, 3), {"attn_mask": normal(6, 9, 11)}),
        ({"add_bias_kv": True, "add_zero_attn": True}, lambda n: (n, 3), {"attn_mask": HIDDEN}),
        ({"dropout": 0.5}, lambda n: (n, 3), {"average_attn_weights": False}),
    ],
)
def test_against_torch(options, shape, arguments):
    ours, theirs = (
        nn.MultiheadAttention(6, 2, **options),
        torch.nn.MultiheadAttention(6, 2, **options).eval(),
    )
    saved = {k: normal(*v.shape, seed=len(k)) / 2 for k, v in theirs.state_dict().items()}
    assert get_state_dict(ours).keys() == saved.keys()
    load_state_dict(ours, {k: Tensor(v) for k, v in saved.items()}, verbose=False)
    theirs.load_state_dict({k: torch.tensor(v) for k, v in saved.items()})
    arrays = [
        normal(*shape(n), width, seed=i)
        for i, (n, width) in enumerate(zip((9, 11, 11), ours.widths, strict=True))
    ]
    results = []
    for layer, convert in ((ours, Tensor), (theirs, torch.tensor)):
        given = {k: convert(v) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
        y, weights = layer(*map(convert, arrays), **given)
        (y.sin().sum() + weights.square().sum()).backward()
        results.append((y, weights))
    for got, want in zip(*results, strict=True):
        close(got, want)
    for name, weight in theirs.named_parameters():
        close(get_state_dict(ours)[name].grad, weight.grad)


def test_causal_needs_no_mask_and_unused_weights_cost_nothing():
    layer, x = nn.MultiheadAttention(8, 2), Tensor(normal(20, 2, 8))
    masked = layer(x, x, x, attn_mask=Tensor.ones(20, 20).triu(1).bool())
    for got, want in zip(layer(x, x, x, is_causal=True), masked, strict=True):
        close(got, want.numpy())
    assert kernels_for(layer(x, x, x)[0]) == kernels_for(layer(x, x, x, need_weights=False)[0])


def test_the_weights_are_those_that_dropout_left():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5, bias=False), Tensor(normal(30, 4))
    with Tensor.train():
        y, weights = layer(x, x, x)
    close(y, (weights @ x @ layer.in_proj_weight[8:].T @ layer.out_proj.weight.T).numpy())
    check(weights.eq(0).float().mean(), 0.5, atol=0.1)


def test_bad_calls():
    layer, x = nn.MultiheadAttention(4, 2), Tensor.ones(5, 3, 4)
    for call, error, message in [
        (lambda: nn.MultiheadAttention(5, 2), ShapeError, "do not divide"),
        (lambda: layer(x, x[..., :3], x), ShapeError, "features"),
        (lambda: layer(x, x, x[:4]), ShapeError, "differ"),
        (lambda: layer(x, x, x, Tensor.ones(5, 3).bool()), ShapeError, "key_padding_mask"),
        (lambda: layer(x, x, x, attn_mask=Tensor.ones(3, 5, 5)), ShapeError, "attn_mask"),
        (lambda: layer(x, x, x, attn_mask=Tensor.ones(5, 5).int()), DTypeError, "bool"),
    ]:
        with pytest.raises(error, match=message):
            call()
