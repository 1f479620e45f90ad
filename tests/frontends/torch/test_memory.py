"""Strides, aliases and writes: a compiled function leaves memory as eager torch would."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch_support import QUIET_TORCH, check_function, check_module, compiled, same, variable
from torch_support import fresh_torch as fresh_torch

from weftgrad.errors import ShapeError
from weftgrad.frontends.torch.memory import Layout
from weftgrad.runtime import prepacked
from weftgrad.runtime.function import CompiledFunction

pytestmark = QUIET_TORCH

VIEWS = {
    "permuted": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x[2:],
    "gaps": lambda x: x[1:, ::2, 3:],
    "last column": lambda x: x[..., -1],
    "broadcast": lambda x: x[:, :1].expand(-1, 5, -1),
    "overlapping": lambda x: x.unfold(2, 3, 1),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:0],
    "conjugate": lambda x: torch.complex(x, x * 2).conj(),
    "negative": lambda x: torch.complex(x, x * 2).conj().imag,
}


@pytest.fixture
def addresses(monkeypatch):
    """Of the inputs and the outputs of each run."""
    runs, run = [], CompiledFunction.on_memory
    monkeypatch.setattr(
        CompiledFunction, "on_memory", lambda self, *x: runs.append(x[:2]) or run(self, *x)
    )
    return runs


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_pass_both_ways_without_a_copy(view, dynamic, addresses):
    fast = compiled(lambda x: x * 2 + x.sum(), dynamic=dynamic)
    for shape in [(4, 6, 7), (5, 8, 10)]:
        x = VIEWS[view](torch.randn(shape))
        got, want = fast(x), x * 2 + x.sum()
        same(got, want)
        if x.numel():
            assert addresses.pop() == ([x.data_ptr()], [got.data_ptr()])
            assert got.stride() == want.stride()


def test_outputs_alias_what_they_would_in_torch():
    def function(x):
        y = x + 1
        return y, y.t(), y[1], x[:, 1:], x.clone(), y.clone(), y.expand(2, 3, 4)

    got, want = compiled(function)(x := torch.randn(3, 4)), function(twin := x.clone())
    for i in (0, 3, 4):
        got[i].mul_(3), want[i].mul_(3)
    same((got, x), (want, twin))
    assert [y.stride() for y in got] == [y.stride() for y in want]


WRITES = {
    "whole": lambda a, b: a.mul_(2).add_(b),
    "slice": lambda a, b: a[1:, ::2].copy_(b[:-1, ::2]),
    "own transpose": lambda a, b: a.copy_(a.t() + b),
    "shifted": lambda a, b: a.copy_(a.roll(1, 0)),
    "swap": lambda a, b: [t := a.clone(), a.copy_(b), b.copy_(t)][0],
    "own strides": lambda a, b: a.copy_(a.as_strided((4, 4), (1, 2)) + b),
    "old value": lambda a, b: [a * b, a.zero_()][0],
    "indexed": lambda a, b: a.index_put_((torch.tensor([0, 2, 0]),), b[:3], accumulate=True),
}
PLACES = {
    "dense": lambda x: x.flatten()[3:19].view(4, 4),
    "transposed": lambda x: x.flatten()[:16].view(4, 4).t(),
    "gaps": lambda x: x[1:5, 2:6],
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("view", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("write", WRITES)
def test_inputs_are_mutated(write, view):
    fast, wholes = compiled(WRITES[write]), torch.randn(2, 6, 6)
    for _ in range(2):
        twins = wholes.clone()
        ours, theirs = [*map(view, wholes)], [*map(view, twins)]
        same((fast(*ours), ours, wholes), (WRITES[write](*theirs), theirs, twins))
        assert (ours[0]._version > 0) and ours[0].stride() == theirs[0].stride()


def test_a_write_is_made_in_place(addresses, kernels):
    cache, at = torch.zeros(1000, 64), torch.tensor([7])

    def store(cache, at, row):
        cache.index_copy_(0, at, row * 2)

    compiled(store)(cache, at, torch.ones(1, 64))
    assert cache.sum() == cache[7].sum() == 128
    assert addresses == [([cache.data_ptr(), *addresses[0][0][1:]], [])]
    assert not [name for name in kernels if "64000" in name or "1000" in name]


@pytest.mark.filterwarnings("ignore::weftgrad.errors.FallbackWarning")
def test_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return b * 2

    x, twin = torch.arange(6.0), torch.arange(6.0)
    same((compiled(function, fallback=True)(x[:4], x[2:]), x), (function(twin[:4], twin[2:]), twin))
    torch._dynamo.reset()
    (fast := compiled(function))(torch.ones(4), torch.ones(4))
    with pytest.raises(ShapeError, match="shares memory with another"):
        fast(x[:4], x[2:])
    same(x, twin)
    fast(torch.ones(2), torch.ones(6)[::3])
    same(fast(x[1:3], x[::3]), function(twin[1:3], twin[::3]))  # One lies in the other's gap.
    with pytest.raises(ShapeError, match="shares memory with another"):
        fast(x[2:4], x[::3])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).as_strided((2, 3), (1, 2), 1) + 1,
        lambda x: (x * 2).t()[1:].as_strided((3,), (2,)).sin(),
        lambda x: x.as_strided((2, 2), (3, 1)) * 2,
        lambda x: torch.as_strided_scatter(x * 2, x[0, :2], (2,), (5,), 3),
    ],
)
def test_as_strided(function):
    check_function(function, [variable(3, 4)])


@pytest.mark.slow
def test_saved_tensors_that_come_back_with_other_strides():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Tanh())
    hooks = lambda x: x.mT.contiguous().mT if x.ndim > 1 else x, lambda x: x
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        check_module(model, [variable(2, 3, 9, 9)])


@pytest.mark.slow
def test_a_convolutional_network_saves_its_images_with_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    y = compiled(model)(torch.randn(2, 3, 9, 9))
    (saved,) = [x for x in y.grad_fn.saved_tensors if x.shape == (2, 8, 7, 7)]
    assert y.is_contiguous() and saved.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
def test_gradients_in_cached_memory_are_ordinary_tensors():
    layer, kept = nn.Linear(256, 256), []
    twin, fast = copy.deepcopy(layer), compiled(layer)
    for x in torch.randn(3, 4, 256):
        for module, call in ((layer, fast), (twin, twin)):
            module.zero_grad()
            for _ in range(2):
                call(x).square().sum().backward()
        kept.append((layer.weight.grad, twin.weight.grad))
    for got, want in kept:
        same(copy.deepcopy(got), want)
        assert got.untyped_storage().nbytes() == got.nbytes


def test_cached_memory_is_reused_only_once_every_view_is_gone():
    layout = Layout((300, 100), (1, 300), torch.bfloat16)
    x = layout.cached(None)
    address, row = x.data_ptr(), x.fill_(1).detach()[3].view(torch.int16).numpy()
    assert (x.shape, x.stride(), x._base) == ((300, 100), (1, 300), None)
    del x
    assert layout.cached(None).data_ptr() != address
    del row
    assert address in [x.data_ptr() for x in [layout.cached(None) for _ in range(3)]]


def test_a_call_keeps_no_tensor_alive():
    fast, x = compiled(lambda x: x * 2, freezing=True), torch.randn(3)
    fast(x)
    x = torch.randn(3)
    references = weakref.ref(x), weakref.ref(fast(x))
    del x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_freed_storage_is_refused():
    fast, x = compiled(lambda x: x * 2), torch.randn(3)
    fast(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ShapeError, match="has been freed"):
        fast(x)


# ---- Weights ----


def _step(model):
    model(torch.randn(5, 64)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def _transpose_in_memory(model):
    model[0].weight.data = (model[0].weight.data * 2).t().contiguous().t()


CHANGES = {
    "step": _step,
    "load": lambda model: model.load_state_dict(_network().state_dict()),
    "assign": lambda model: model.load_state_dict(_network().state_dict(), assign=True),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(96, 64)),
    "new strides": _transpose_in_memory,
    "through data": lambda model: model[0].weight.data.mul_(3),
    "through NumPy": lambda model: model[2].weight.detach().numpy().fill(2),
}


def _network():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 200))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("change", "freezing"),
    [(x, False) for x in CHANGES] + [(x, True) for x in CHANGES if "through" not in x],
)
def test_weights_are_never_stale(change, freezing):
    model, x = _network(), torch.randn(300, 64)
    fast = compiled(model, freezing=freezing)
    for _ in range(3):
        with torch.no_grad():
            same(fast(x), model(x))
        CHANGES[change](model)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["option", "inductor"])
def test_frozen_weights_are_packed_once_for_each_module(how, kernels):
    models, x = [_network(), _network()], torch.randn(300, 64)
    options = {"freezing": True} if how == "option" else None
    with torch._inductor.config.patch(freezing=how == "inductor"), torch.inference_mode():
        calls = [torch.compile(model, backend="weftgrad", options=options) for model in models]
        for _ in range(3):
            same([call(x) for call in calls], [model(x) for model in models])
    assert len([name for name in kernels if name.startswith("pack_b")]) == 4


@pytest.mark.slow
def test_frozen_weights_are_freed_with_their_module():
    model = _network()
    fast = compiled(lambda model, x: model(x), freezing=True)
    with torch.no_grad():
        fast(_network(), torch.randn(300, 64))
        gc.collect()
        before = len(prepacked._copies)
        fast(model, torch.randn(300, 64))
    assert len(prepacked._copies) == before + 2
    del model
    gc.collect()
    assert len(prepacked._copies) == before
