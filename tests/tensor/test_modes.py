"""Training mode, `no_grad` and `autocast`."""

import asyncio
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import check, normal

from weftgrad import Context, Tensor, TinyJit, autocast, dtypes, nn, no_grad
from weftgrad.errors import DTypeError
from weftgrad.support.settings import NO_GRAD

A = np.array([1, -2, 3], np.float32)


def test_every_way_to_switch_training_on():
    for mode in (Context(TRAINING=1), Tensor.train()):
        with mode:
            assert Tensor.training
        assert not Tensor.training
        assert mode(lambda: Tensor.training)()
    with Context():
        Tensor.training = True
        assert Tensor.ones(100).dropout().min().item() == 0


@pytest.mark.parametrize(
    "op", [Tensor.exp, Tensor.clone, Tensor, lambda x: x[::-1], lambda x: x.flip(0)[:]]
)
def test_no_grad_detaches_every_kind_of_result(op):
    x = Tensor(A)
    with no_grad():
        y = op(x)
    check((y + x).sum().gradient(x)[0], [1, 1, 1])


def test_no_grad_as_a_decorator_and_as_a_setting():
    x = Tensor(A)
    results = [no_grad(Tensor.exp)(x), no_grad()(Tensor.exp)(x)]
    with Context(NO_GRAD=1):
        results.append(x.exp())
    assert not NO_GRAD
    check(sum(results).sum().gradient(x)[0], [0, 0, 0])


def test_the_no_grad_flag_of_tinygrad_is_refused_with_its_replacement():
    with pytest.raises(AttributeError, match=r"with weftgrad\.no_grad\(\)"):
        Tensor.no_grad = True
    with pytest.raises(AttributeError, match=r"with weftgrad\.no_grad\(\)"):
        Tensor.no_grad()
    x = Tensor(A)
    check((x * 2).sum().gradient(x)[0], [2, 2, 2])


def test_a_training_loop_written_as_in_torch():
    weight = Tensor(A, requires_grad=True)
    for _ in range(3):
        (weight * weight).sum().backward()
        with no_grad():
            weight -= 0.25 * weight.grad
            weight[0] = 8
        weight.grad = None
    check(weight, [8, -0.25, 0.375])


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (Tensor.matmul, torch.matmul, [(5, 64), (64, 7)]),
        (lambda x, w, b: x.linear(w.T, b), F.linear, [(5, 64), (7, 64), (7,)]),
        (Tensor.conv2d, F.conv2d, [(2, 3, 6, 6), (4, 3, 3, 3), (4,)]),
        (Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention, [(2, 9, 8)] * 3),
    ],
)
def test_autocast_narrows_products_as_torch_does(ours, theirs, shapes):
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    tensors = list(map(Tensor, arrays))
    with autocast(), torch.autocast("cpu", torch.bfloat16):
        got, want = ours(*tensors), theirs(*map(torch.tensor, arrays))
        assert ours(*(x.double() for x in tensors)).dtype == dtypes.float64
        with autocast(enabled=False):
            assert ours(*tensors).dtype == dtypes.float32
    assert (got.dtype, want.dtype) == (dtypes.bfloat16, torch.bfloat16)
    check(got, want.float(), rtol=0.02, atol=0.03)
    assert {g.dtype for g in got.sum().gradient(*tensors)} == {dtypes.float32}


def test_a_model_trains_under_autocast_with_float32_weights_and_loss():
    layer, x = nn.Linear(8, 3), Tensor(normal(32, 8)).realize()
    optimizer, labels = nn.optim.Adam(nn.state.get_parameters(layer), 0.1), x[:, :3].argmax(1)

    @TinyJit
    @Tensor.train()
    def step():
        optimizer.zero_grad()
        with autocast():
            loss = layer(x).cross_entropy(labels)
        loss.backward()
        optimizer.step()
        return loss

    losses = [step() for _ in range(40)]
    assert losses[-1].dtype == layer.weight.dtype == dtypes.float32
    assert losses[-1].item() < losses[0].item() / 5


def test_autocast_takes_only_16_bit_floats():
    with pytest.raises(DTypeError, match="int8"):
        autocast("int8")


MODES = [
    (no_grad(), lambda: bool(NO_GRAD)),
    (Tensor.train(), lambda: Tensor.training),
    (autocast(), lambda: (Tensor.ones(2) @ Tensor.ones(2)).dtype is dtypes.bfloat16),
    (Context(DEFAULT_FLOAT="half"), lambda: Tensor.ones(2).dtype is dtypes.float16),
]


def test_no_grad_decorates_a_generator():
    weight = Tensor([2.0], requires_grad=True)

    @no_grad()
    def targets():
        yield weight * 3

    (next(targets()) * weight).sum().backward()
    check(weight.grad, [6])


@pytest.mark.parametrize(("mode", "is_on"), MODES)
def test_a_generator_is_in_the_mode_whenever_it_runs_and_its_caller_never(mode, is_on):
    seen = []

    @mode
    def generator():
        try:
            seen.append((yield is_on()))
            yield is_on()
        except KeyError:
            yield is_on()
        finally:
            seen.append(is_on())
        return "done"

    assert inspect.isgeneratorfunction(generator)
    first, second = generator(), generator()
    assert next(first) and not is_on() and first.send("sent") and first.throw(KeyError())
    with pytest.raises(StopIteration, match="done"):
        next(first)
    next(second), second.close()
    assert seen == ["sent", True, True] and not is_on()
    assert list(mode(lambda: (is_on() for _ in range(2)))()) == [True, True]


@pytest.mark.parametrize(("mode", "is_on"), MODES)
def test_a_coroutine_is_in_the_mode_and_other_tasks_are_not(mode, is_on):
    async def look():
        await asyncio.sleep(0)
        return is_on()

    async def in_a_block():
        with mode:
            return await look()

    @mode
    async def stream():
        for _ in range(2):
            yield await look()

    async def read():
        return [(inside, is_on()) async for inside in stream()]

    async def main():
        indirect = mode(lambda: look())
        return await asyncio.gather(mode(look)(), look(), in_a_block(), indirect(), read())

    assert inspect.iscoroutinefunction(mode(look)) and inspect.isasyncgenfunction(stream)
    assert asyncio.run(main()) == [True, False, True, True, [(True, False)] * 2]


def test_blocks_that_are_open_at_a_yield():
    def generator():
        with no_grad():
            yield
            yield bool(NO_GRAD)

    decorated = autocast()(generator)()
    assert (next(decorated), bool(NO_GRAD), next(decorated)) == (None, False, True)
    with Tensor.train():
        next(plain := generator())
    assert not Tensor.training
    with Tensor.train():
        plain.close()
        assert Tensor.training and not NO_GRAD
