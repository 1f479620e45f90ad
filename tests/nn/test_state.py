from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from support import Interrupting, check, close, normal

from weftgrad import Context, Tensor, TinyJit, dtypes, nn
from weftgrad.nn.state import get_parameters, get_state_dict, load_state_dict


def load(model, state, **options):
    return load_state_dict(model, state, verbose=False, **options)


def values(model):
    return {name: tensor.tolist() for name, tensor in get_state_dict(model).items()}


def filled(layer, value, dtype=None):
    return {k: t.full_like(value, dtype=dtype) for k, t in get_state_dict(layer).items()}


@dataclass(slots=True)
class Slotted:
    scale: Tensor


def test_names_follow_attributes_and_containers():
    model = SimpleNamespace(
        blocks=[nn.Linear(1, 1, bias=False), Tensor.relu, (Tensor([1.0]),)],
        heads={"a": Slotted(Tensor([2.0])), 3: namedtuple("Pair", "x y")(None, Tensor([3.0]))},
        library=np,
        kind=nn.Linear,
    )
    model.blocks[0].parent = model
    names = ["blocks.0.weight", "blocks.2.0", "heads.a.scale", "heads.3.y"]
    assert list(get_state_dict(model)) == names
    assert list(get_state_dict(model, "net.")) == [f"net.{name}" for name in names]
    assert get_parameters(model)[2] is model.heads["a"].scale
    with pytest.raises(ValueError, match=r"both be named 'a\.b'"):
        get_state_dict({"a.b": Tensor([1]), "a": {"b": Tensor([2])}})


@pytest.mark.parametrize("realize", [True, False])
def test_loading_keeps_objects_and_devices_and_takes_dtypes(realize):
    model = {"w": Tensor.zeros(2, device="CPU:1"), "n": Tensor(0.0), "one": Tensor([0])}
    before = list(model.values())
    state = {"w": Tensor([1.0, 2.0]).half(), "n": Tensor([3.0]), "one": Tensor(4), "extra": None}
    loaded = load(model, state, realize=realize)
    assert list(map(id, loaded)) == list(map(id, before))
    assert values(model) == {"w": [1, 2], "n": 3, "one": [4]}
    assert (model["w"].dtype, model["w"].device) == (dtypes.float16, "CPU:1")


def test_the_model_is_a_copy_through_which_no_gradient_flows():
    model, source = {"w": Tensor.zeros(2)}, Tensor([1.0, 2.0], requires_grad=True)
    load(model, {"w": source}, realize=False)
    model["w"].sum().backward()
    source.assign(source + 10).realize()
    model["w"].assign(model["w"] * 2).realize()
    assert (source.grad, source.tolist(), model["w"].tolist()) == (None, [11, 12], [2, 4])


def test_a_models_own_tensors_can_be_swapped():
    model = {"a": Tensor([1.0]), "b": Tensor([2.0])}
    load(model, {"a": model["b"], "b": model["a"]})
    assert values(model) == {"a": [2], "b": [1]}


def test_tied_weights_stay_tied_and_need_only_one_name():
    w = Tensor.zeros(2, 3)
    model, view = {"embed": w, "head": w, "bias": Tensor([0.0]).expand(2)}, w.T
    assert len(load(model, {"embed": normal(2, 3), "bias": [1.0, 2.0]})) == 2
    check(view, normal(2, 3).T)
    check(model["bias"], [1, 2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda s: s.pop("bias"), KeyError, "lacks 'bias'; it has 'weight'"),
        (lambda s: s.update(bias=Tensor([1.0])), ValueError, r"'bias' has shape \(3,\).*\(1,\)"),
        (lambda s: s.update(bias=Tensor([1, 2, 3])), TypeError, "'bias' is trained as"),
        (lambda s: s.update(bias="zeros"), TypeError, "cannot make a tensor"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, message):
    layer = nn.Linear(2, 3)
    nn.optim.SGD(get_parameters(layer))
    before, state = values(layer), filled(layer, 7)
    change(state)
    with pytest.raises(error, match=message):
        load(layer, state, consume=True)
    assert values(layer) == before and "weight" in state


def test_strict_consume_and_verbose(capsys):
    layer = nn.Linear(1, 1)
    bias, state = layer.bias.item(), {"weight": Tensor([[5.0]]), "extra": Tensor([0])}
    load_state_dict(layer, state, strict=False, consume=True)
    assert (layer.weight.item(), layer.bias.item(), list(state)) == (5, bias, ["extra"])
    assert capsys.readouterr().err == "loaded 1 tensors, and found no values for 'bias'\n"


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float16])
@pytest.mark.parametrize("realize", [True, False])
def test_a_captured_function_sees_loaded_weights(dtype, realize):
    layer, x = nn.Linear(2, 1), Tensor.ones(2).realize()
    jitted = TinyJit(lambda x: layer(x))
    for value in (1, 2, 3):
        jitted(x), jitted(x), jitted(x)
        load(layer, filled(layer, value, dtype), realize=realize)
        assert jitted(x).item() == 3 * value


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16, dtypes.float64])
@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["eager", "jit"])
@Context(TRAINING=1)
def test_an_earlier_optimiser_trains_loaded_weights(dtype, wrap):
    layer = nn.Linear(2, 1)
    optimizer = nn.optim.SGD(get_parameters(layer), lr=0.5)

    @wrap
    def step():
        optimizer.zero_grad()
        layer(Tensor.ones(2)).sum().backward()
        optimizer.step()

    step(), step(), step()
    load(layer, filled(layer, 8, dtype))
    for _ in range(4):
        step()
    close(layer.weight, [[6, 6]])
    assert layer.weight.dtype is dtype


def test_ctrl_c_does_not_leave_half_a_model():
    model = {"a": Interrupting([0.0]), "b": Tensor([0.0])}
    with pytest.raises(KeyboardInterrupt):
        load(model, filled(model, 1.0))
    assert values(model) == {"a": [1], "b": [1]}


def test_ctrl_c_does_not_part_a_rate_from_its_count():
    optimizer = nn.optim.SGD([Tensor([0.0])], lr=1.0)
    schedule = nn.schedules.StepLR(optimizer, 1, gamma=0.5)
    optimizer.lr = Interrupting([1.0])
    with pytest.raises(KeyboardInterrupt):
        schedule.step()
    assert (optimizer.lr.item(), schedule.steps.item()) == (0.5, 1)


def test_a_view_stays_tied_when_another_dtype_is_loaded():
    w = Tensor.zeros(2, 3)
    model, start = {"head": w.T, "embed": w, "row": w[1]}, Tensor(normal(2, 3)).half()
    load(model, {"head": start.T, "embed": start}, strict=False)
    w += 1
    check(model["head"], (start + 1).T.numpy())
    check(model["row"], (start + 1)[1].numpy())
