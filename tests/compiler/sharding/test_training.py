"""Training on several devices gives the losses of training on one."""

from functools import cache

import numpy as np
import pytest
from cuda_support import fake_driver
from support import check, close, normal, stored
from transformer import WAYS, train

from weftgrad import Context, Tensor, TinyJit, nn
from weftgrad.nn.state import get_parameters, get_state_dict, load_state_dict

THREE = ("CPU", "CPU:1", "CPU:2")


@cache
def on_one_device():
    with Context(DEV="CPU"):
        losses, model, *_ = train()
    assert losses[-1] < 0.8 * losses[0]
    return losses, {name: weight.numpy() for name, weight in get_state_dict(model).items()}


@pytest.mark.slow(keep=1, sample=5)
@pytest.mark.parametrize("wrap", [TinyJit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("way", WAYS)
def test_a_transformer(way, count, wrap):
    losses, model, optimizer, step = train(THREE[:count], way, wrap)
    check(losses, on_one_device()[0], rtol=1e-5)
    assert wrap is not TinyJit or step.captured
    for i, (name, weight) in enumerate(get_state_dict(model).items()):
        check(weight, on_one_device()[1][name], atol=2e-4)
        assert weight.device == THREE[:count]
        assert {x.shard_axis for x in (weight, weight.grad, optimizer.m[i])} == {WAYS[way][0](name)}


def test_copies_of_a_weight_keep_the_same_bits():
    _, model, *_ = train(THREE, "data parallel")
    for weight in get_parameters(model):
        first, *others = (weight.to(device).numpy() for device in THREE)
        assert all(np.array_equal(first, other) for other in others)


def test_a_replay_updates_weights_in_place():
    _, model, _, step = train(THREE, "fully sharded")
    before = [part.address for part in model.up.weight._value.buffer.parts]
    step(Tensor(np.zeros((6, 9), np.int32)))
    assert [part.address for part in model.up.weight._value.buffer.parts] == before


@pytest.mark.slow
@pytest.mark.parametrize("devices", [("EMU", "EMU:1"), ("CPU", "EMU")])
def test_devices_without_queues(devices):
    check(train(devices, "data parallel", steps=2)[0], on_one_device()[0][:2], rtol=1e-4)


@pytest.mark.slow(sample=1)
@pytest.mark.parametrize("way", ["data parallel", "fully sharded"])
def test_two_gpus(way):
    pytest.importorskip("cuda.bindings._internal.driver", reason="the fake needs later bindings")
    expected = on_one_device()[0]
    with fake_driver() as driver:
        check(train(("CUDA", "CUDA:1"), way)[0], expected, rtol=1e-4)
    assert driver.calls["cuMemcpyPeerAsync"] and driver.calls["cuGraphLaunch"]
    assert driver.calls["cuStreamCreate"] == driver.calls["cuCtxEnablePeerAccess"] == 2


@pytest.mark.parametrize("count", [2, 3])
def test_a_convolutional_network_normalises_over_the_whole_batch(count):
    def losses(place):
        Tensor.manual_seed(0)
        layers = [nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm(8), Tensor.relu, Tensor.max_pool2d]
        layers += [lambda x: x.flatten(1), nn.Linear(72, 5)]
        for weight in get_parameters(layers):
            weight.replace(place(weight, None))
        optimizer = nn.optim.SGD(get_parameters(layers), 0.05, momentum=0.9)

        @TinyJit
        @Tensor.train()
        def step(x, y):
            optimizer.zero_grad()
            loss = x.sequential(layers).cross_entropy(y).backward()
            nn.clip_grad_norm_(optimizer.params, 1.0)
            optimizer.step()
            return loss

        x, y = place(Tensor(normal(6, 2, 6, 6)), 0), place(Tensor([0, 1, 2, 3, 4, 0]), 0)
        return [step(x, y).item() for _ in range(6)] + layers[1].running_var.tolist()

    close(losses(lambda x, axis: x.shard(THREE[:count], axis)), losses(lambda x, axis: x))


def test_layers_on_different_devices_are_one_jitted_step():
    def losses(near, far):
        first, second = stored(normal(4, 4)).to(near), stored(normal(4, 4, seed=1)).to(far)
        optimizer, calls = nn.optim.SGD([first, second], 0.01), []

        @TinyJit
        @Tensor.train()
        def step(x):
            optimizer.zero_grad()
            loss = ((x @ first).tanh().to(far) @ second).square().mean().backward()
            optimizer.step()
            return loss

        calls = [step(Tensor(normal(3, 4), near)).item() for _ in range(5)]
        assert step.captured
        return calls

    close(losses("CPU:1", "EMU"), losses("CPU", "CPU"))


def test_a_checkpoint_moves_between_ways_of_sharding(tmp_path):
    _, trained, *_ = train(THREE, "tensor parallel")
    nn.state.safe_save(get_state_dict(trained), path := tmp_path / "model.safetensors")
    _, other, *_ = train(THREE[:2], "fully sharded", steps=0)
    load_state_dict(other, nn.state.safe_load(path), verbose=False)
    for loaded, saved in zip(get_parameters(other), get_parameters(trained), strict=True):
        assert (loaded.device, loaded.shard_axis) == (THREE[:2], 0)
        check(loaded, saved.numpy())
