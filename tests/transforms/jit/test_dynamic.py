"""An axis that has had two sizes is traced as a symbol, and replayed for all others."""

import json

import numpy as np
import pytest
import torch
from support import check, close, normal, stored

from weftgrad import Context, Tensor, TinyJit, nn, vmap
from weftgrad.errors import JitWarning, ShapeError
from weftgrad.runtime import prepacked

SIZES = 4, 6, 9, 1, 33, 2, 70


def test_new_sizes_are_replayed(compiled):
    w = stored(normal(5, 3))
    function = TinyJit(lambda x: ((x @ w).softmax(0) / x.shape[0], x.shape))
    for n in SIZES:
        y, shape = function(stored(x := normal(n, 5)))
        close(y, torch.tensor(x @ w.numpy()).softmax(0) / n)
        assert json.dumps([shape, y.shape]) == f"[[{n}, 5], [{n}, 3]]"  # They are plain ints.
    assert len(compiled) == 2 and function.replays == len(SIZES) - 3


def test_each_branch_on_a_size_has_its_trace():
    function = TinyJit(lambda x: x.sum() if x.shape[0] < 5 else -x[:5].sum())
    for n in (*SIZES, 0, *(n + 1 for n in SIZES)):
        check(function(stored(np.ones(n))), float(n if n < 5 else -5))
    assert function.replays >= len(SIZES)


def test_sizes_that_do_not_fit_raise_with_their_numbers():
    function = TinyJit(lambda x, y: x + y)
    for n in SIZES:
        function(stored(np.ones(n)), stored(np.ones(n)))
    with pytest.raises(ShapeError, match=r"\(3,\) and \(5,\)"):
        function(stored(np.ones(3)), stored(np.ones(5)))
    for a, b in (1, 5), (5, 1), (7, 7), (1, 1), (1, 9), (8, 8):
        check(function(stored(np.ones(a)), stored(np.ones(b))), np.full(max(a, b), 2.0))


def test_sizes_that_follow_from_each_other_are_unified(compiled):
    function = TinyJit(lambda past, new, mask: (past.cat(new) * mask).sum())
    for past, new in (3, 2), (4, 1), (9, 5), (1, 1), (30, 2):
        inputs = (stored(np.ones(n)) for n in (past, new, past + new))
        check(function(*inputs), float(past + new))
    assert len(compiled[-1].variables) == 2 and len(compiled) <= 3


def test_an_argument_is_written_to_and_gets_its_gradient():
    @TinyJit
    def function(x, y):
        y[1:] += x[:-1]
        return x.square().sum().gradient(x)[0]

    for n in SIZES:
        gradient = function(stored(x := normal(n, 2)), y := stored(np.zeros((n, 2), "f")))
        close(gradient, 2 * x)
        close(y, np.pad(x[:-1], ((1, 0), (0, 0))))
    assert function.replays


def test_shared_memory_and_views_as_arguments():
    function = TinyJit(lambda x: x.sum(0))
    for n in SIZES:
        close(function(Tensor.from_dlpack(x := normal(n, 3))), x.sum(0))
        close(function(stored(normal(99, 3))[:n]), normal(99, 3)[:n].sum(0))


def test_random_numbers_are_those_of_the_plain_function():
    def function(x):
        return x.rand_like() + Tensor.randn(3).sum()

    def draws(f):
        Tensor.manual_seed(1)
        return np.concatenate([f(stored(np.ones(n, "f"))).numpy() for n in SIZES])

    close(draws(TinyJit(function)), draws(function))


def test_a_function_that_needs_the_number_runs_its_python_but_does_not_compile(compiled):
    function = TinyJit(lambda x: x * Tensor(np.arange(len(x))) * (1 / len(x)))
    with pytest.warns(JitWarning, match="plain number"):
        for n in range(2, 16):
            close(function(stored(np.ones(n))), np.arange(n) / n)
    assert len(compiled) <= 3
    for n in [4, 5, 6, 7, 8] * 4:
        close(function(stored(np.ones(n))), np.arange(n) / n)
    assert function.replays >= 5


@pytest.mark.filterwarnings("ignore::weftgrad.errors.JitWarning")
def test_a_function_that_stores_a_size_stores_an_int():
    lengths, total = [], {"tokens": 0}

    def count(x):
        total["tokens"] += x.shape[0]

    for function in TinyJit(lambda x: lengths.append(x.shape[0])), TinyJit(count):
        for n in SIZES:
            function(stored(np.ones(n)))
    assert json.loads(json.dumps([lengths, total])) == [list(SIZES), {"tokens": sum(SIZES)}]


def test_the_self_check_and_vmap_take_symbols():
    function = TinyJit(vmap(lambda x, y: (x * y).sum()))
    with Context(JIT_CHECK=1):
        for n in SIZES:
            close(function(stored(x := normal(n, n + 1)), stored(x)), (x * x).sum(1))


def test_all_sizes_share_the_packed_weights():
    w = stored(normal(64, 64))
    function = TinyJit(lambda x: x @ w.T)
    for n in (20, 20, 20, *SIZES):
        close(function(stored(x := normal(n, 64))), x @ w.numpy().T)
    assert sum(id(w._value.buffer) in weights for _, weights in prepacked._copies) == 1


def _trained(model, call, shapes, jit):
    Tensor.manual_seed(0)
    layers = model()
    Tensor.realize(*(weights := nn.state.get_parameters(layers)))
    optimizer = nn.optim.SGD(weights, 0.05, momentum=0.9)

    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        (loss := call(x, *layers).tanh().square().mean()).backward()
        optimizer.step()
        return loss

    function = TinyJit(step) if jit else step
    return np.array([function(stored(normal(*shape))).item() for shape in shapes])


def _attending(x, qkv, norm):
    batch, length, _ = x.shape
    q, k, v = (z.reshape(batch, length, 2, -1).transpose(1, 2) for z in qkv(x).chunk(3, -1))
    return norm(q.scaled_dot_product_attention(k, v, is_causal=True))[:, :, 1:]


MODELS = {
    "attention": (lambda: [nn.Linear(6, 24), nn.LayerNorm(4)], _attending, lambda b, n: (b, n, 6)),
    "convolution": (
        lambda: [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm(4), nn.Conv2d(4, 3, 2, stride=2)],
        lambda x, first, norm, second: second(norm(first(x)).avg_pool2d()),
        lambda b, n: (b, 2, n, 6),
    ),
    "lstm": (lambda: [nn.LSTM(3, 5)], lambda x, lstm: lstm(x)[0], lambda b, n: (n, b, 3)),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", MODELS)
def test_training_compiles_at_most_three_times(name, compiled):
    model, call, shape = MODELS[name]
    shapes = [shape(*x) for x in ((2, 9), (2, 12), (3, 17), (1, 8), (5, 4), (4, 31), (2, 10))]
    got = _trained(model, call, shapes, jit=True)
    steps = [graph for graph in compiled if graph.overwrites]
    assert len(steps) == 3
    with Context(JIT=0):
        close(got, _trained(model, call, shapes, jit=False))
