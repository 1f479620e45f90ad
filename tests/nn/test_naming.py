"""Wherever a model keeps a layer, its weights are found, saved and trained."""

import copy
import functools
import logging
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from support import check

from weftgrad import Tensor, TinyJit, checkpoint, custom_gradient, grad, nn, no_grad, vmap
from weftgrad.nn.state import get_parameters, get_state_dict, load_state_dict


def decorated(layer):
    @functools.wraps(layer)
    def wrapper(x):
        return layer(x)

    return wrapper


def holding(base, *items, **namespace):
    def hold(layer):
        holder = type("Holder", (base,), namespace)(*items)
        holder.last = layer
        return holder

    return hold


WRAPPERS = {
    "checkpoint": checkpoint,
    "jit": TinyJit,
    "vmap": vmap,
    "grad": grad,
    "custom": custom_gradient,
    "mode": no_grad,
    "partial": functools.partial,
    "method": lambda layer: layer.__call__,
    "decorator": decorated,
    "nested": lambda layer: TinyJit(vmap(checkpoint(functools.partial(layer.__call__)))),
}
HOLDERS = [
    (lambda layer: functools.partial(print, layer), "args.0."),
    (lambda layer: functools.partial(print, end=layer), "keywords.end."),
    (lambda layer: checkpoint(lambda x: layer(x)), "layer."),
    (lambda layer: lambda x, y=1, inner=layer: inner(x), "inner."),
    (holding(list), "last."),
    (holding(list, __slots__=("last",)), "last."),
    (holding(OrderedDict), "last."),
    (holding(namedtuple("Pair", "a b"), 1, 2), "last."),
    (lambda layer: deque([layer]), "0."),
    (lambda layer: {"a": layer}.values(), "0."),
    (lambda layer: np.array([[None, layer]]), "0.1."),
    (lambda layer: type("Block", (), {"shared": [layer]})(), "shared.0."),
]


@pytest.mark.parametrize(("hold", "path"), [*((w, "") for w in WRAPPERS.values()), *HOLDERS])
def test_a_layer_is_found_and_a_wrapper_adds_nothing_to_its_name(hold, path):
    layer = nn.Linear(3, 3)
    found = get_state_dict(SimpleNamespace(block=hold(layer)))
    assert list(found) == [f"block.{path}weight", f"block.{path}bias"]
    assert found[f"block.{path}weight"] is layer.weight


@pytest.mark.parametrize("name", ["checkpoint", "jit", "vmap", "partial", "method"])
def test_a_wrapped_layer_trains_loads_and_is_copied(name):
    model, plain = [WRAPPERS[name](nn.Linear(2, 1, bias=False))], [nn.Linear(2, 1, bias=False)]
    load_state_dict(model, get_state_dict(plain), verbose=False)
    target, x = copy.deepcopy(model), Tensor.ones(1, 2)
    optimizer = nn.optim.SGD(get_parameters(model), lr=1.0)

    @TinyJit
    @Tensor.train()
    def step():
        model[0](x).sum().backward()
        optimizer.step()

    step()
    check(get_parameters(model)[0], plain[0].weight.numpy() - 1, atol=1e-6)
    check(target[0](x), plain[0](x).numpy())


def test_wrapping_what_has_a_name_adds_none():
    class Model:
        def __init__(self):
            self.fast = TinyJit(block := nn.Linear(1, 1, bias=False))
            self.block, self.step = block, TinyJit(self.forward)
            self.again, self.no_decay = lambda x: self.block(x), {block.weight}
            self.log = logging.getLogger(__name__).info

        def forward(self, x):
            return self.block(x)

    assert list(get_state_dict(Model())) == ["block.weight"]


def test_constants_and_other_instances_are_not_taken_for_weights():
    mean, gain = Tensor([1.0]), Tensor([1.0], requires_grad=True)

    class Model:
        SCALE, every = Tensor([2.0]), []

        def __init__(self):
            self.weight, self.normalize = Tensor([1.0]), lambda x: (x - mean) * gain
            self.every.append(self)

    assert list(get_state_dict([Model(), Model()][0])) == ["weight", "normalize.gain"]


def test_a_set_of_layers_is_refused():
    with pytest.raises(TypeError, match=r"a set has no order.*'heads\..*in a list"):
        get_parameters(SimpleNamespace(heads={nn.Linear(1, 1)}))
