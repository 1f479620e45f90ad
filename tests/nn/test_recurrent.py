"""RNN, GRU and LSTM against torch's, with its state_dict."""

import numpy as np
import pytest
import torch
from support import close, normal

from weftgrad import Tensor, TinyJit, Variable, autocast, dtypes, nn
from weftgrad.errors import ShapeError
from weftgrad.transforms.trees import leaves_of, map_leaves

CASES = {
    "lstm": ("LSTM", {"num_layers": 2, "batch_first": True}, (3, 6, 5), None),
    "projected": (
        "LSTM",
        {"bidirectional": True, "proj_size": 3},
        (6, 2, 5),
        ((2, 2, 3), (2, 2, 7)),
    ),
    "gru": ("GRU", {"num_layers": 2, "bidirectional": True}, (4, 2, 5), (4, 2, 7)),
    "unbatched": ("GRU", {"bias": False, "batch_first": True}, (4, 5), (1, 7)),
    "rnn": ("RNN", {"num_layers": 2}, (1, 2, 5), None),
    "relu": ("RNN", {"nonlinearity": "relu", "bidirectional": True}, (4, 5), (2, 7)),
}


def pair_of(kind, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(library, kind)(5, 7, **options) for library in (nn, torch.nn))
    assert list(nn.state.get_state_dict(ours)) == list(theirs.state_dict())
    nn.state.load_state_dict(ours, {k: Tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    return ours, theirs


@pytest.mark.slow(keep=3)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case):
    kind, options, shape, state = CASES[case]
    ours, theirs = pair_of(kind, **options)
    hx = state and (tuple(normal(*s) for s in state) if kind == "LSTM" else normal(*state))

    def run(layer, tensor):
        inputs = map_leaves(lambda x: None if x is None else tensor(x), (normal(*shape), hx))
        results = leaves_of(layer(*inputs))
        loss = sum((y * tensor(normal(*y.shape, seed=1))).sum() for y in results)
        return results, loss, leaves_of(inputs)

    got, loss, inputs = run(ours, Tensor)
    got += loss.gradient(*inputs, *nn.state.get_parameters(ours))
    want, loss, inputs = run(theirs, lambda x: torch.tensor(x, requires_grad=True))
    want += torch.autograd.grad(loss, [*inputs, *theirs.parameters()])
    Tensor.realize(*got)
    for mine, right in zip(got, want, strict=True):
        close(mine, right)


def test_one_capture_serves_every_length():
    ours, theirs = pair_of("LSTM")
    last, x = TinyJit(lambda x, n: ours(x[:n])[1][0]), normal(9, 2, 5)
    for n in 3, 9, 1, 5:
        close(last(Tensor(x), Variable("n", 1, 9).bind(n)), theirs(torch.tensor(x[:n]))[1][0])
    assert last.replays


def test_dropout_comes_between_layers_and_only_in_training():
    x = Tensor(normal(4, 2, 5))
    layer, theirs = pair_of("GRU", num_layers=2, dropout=0.5)
    output, h = layer(x)
    close(output, theirs.eval()(torch.tensor(x.numpy()))[0])
    with Tensor.train():
        noisy, noisy_h = layer(x)
    close(noisy_h[0], h[0].numpy())
    assert not np.allclose(noisy.numpy(), output.numpy(), atol=1e-3) and noisy.numpy().all()


def test_autocast_keeps_the_dtype_of_a_given_state():
    (layer, _), x = pair_of("LSTM"), Tensor(normal(4, 2, 5))
    with autocast():
        narrow, wide = layer(x)[0], layer(x, [Tensor.zeros(1, 2, 7)] * 2)[0]
    assert (narrow.dtype, wide.dtype) == (dtypes.bfloat16, dtypes.float32)
    np.testing.assert_allclose(wide.numpy(), layer(x)[0].numpy(), atol=0.02)


def test_mistakes_are_named():
    layer = nn.LSTM(5, 7)
    with pytest.raises(ShapeError, match=r"takes \[time, batch, 5\].*\(4, 2, 6\)"):
        layer(Tensor.ones(4, 2, 6))
    with pytest.raises(ShapeError, match=r"state is \[\(1, 2, 7\), \(1, 2, 7\)\]"):
        layer(Tensor.ones(4, 2, 5), (Tensor.ones(2, 7), Tensor.ones(2, 7)))
    with pytest.raises(ShapeError, match="pair of tensors"):
        layer(Tensor.ones(4, 2, 5), Tensor.ones(1, 2, 7))
    for bad in {"num_layers": 0}, {"proj_size": 7}, {"dropout": 2}:
        with pytest.raises(ShapeError, match=next(iter(bad))):
            nn.LSTM(5, 7, **bad)
    with pytest.raises(ShapeError, match="nonlinearity"):
        nn.RNN(5, 7, nonlinearity="gelu")
