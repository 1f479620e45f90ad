"""What all optimisers share: weights that are unfrozen or narrow, and steps that fail."""

import numpy as np
import pytest
import torch
from support import check, close, normal

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, dtypes, nn
from weftgrad.nn import optim
from weftgrad.nn.state import get_parameters, get_state_dict, load_state_dict
from weftgrad.runtime.executable import Executable

WRAPS = pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["eager", "jit"])


@pytest.fixture(autouse=True)
def training():
    with Tensor.train():
        yield


def stepper(optimizer, loss):
    def step():
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def repeat(step, count):
    for _ in range(count):
        step()


def values(thing):
    return {name: tensor.tolist() for name, tensor in get_state_dict(thing).items()}


# ---- Freezing ----


def test_a_weight_that_is_unfrozen_later_trains():
    body, head = Tensor([1.0], requires_grad=False), Tensor([1.0])
    optimizer = optim.SGD([body, head], lr=0.25)
    body.requires_grad = True
    (head * body).sum().backward()
    optimizer.step()
    assert (body.item(), optimizer.buffers) == (0.75, []) and optimizer.params[0] is body


@pytest.mark.slow(keep=2)
@WRAPS
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_weights_that_come_and_go_train_as_in_torch(name, options, grouped, wrap):
    starts = [normal(3, seed=i) for i in range(4)]
    ours = [Tensor(x, requires_grad=i > 1) for i, x in enumerate(starts)]
    theirs = [torch.tensor(x) for x in starts]
    parts = (ours[:1], ours[1:]) if grouped else (ours,)
    members = [getattr(optim, name)(part, 0.05, **options) for part in parts]
    optimizer = optim.OptimizerGroup(*members) if grouped else members[0]
    reference = getattr(torch.optim, name)(theirs, 0.05, **options)
    step = wrap(stepper(optimizer, lambda: sum(ours).square().sum()))
    for active in [(2, 3), (0, 1, 2, 3), (0, 3), (0, 1, 2, 3)]:
        for i in range(4):
            ours[i].requires_grad = theirs[i].requires_grad = i in active
        repeat(step, 4)
        repeat(stepper(reference, lambda: sum(theirs).square().sum()), 4)
    for got, want in zip(ours, theirs, strict=True):
        close(got, want)
    assert getattr(step, "captured", True)


def test_counting_for_each_parameter_takes_no_kernel_for_each():
    def kernels(is_late):
        params = [Tensor(normal(3), requires_grad=not is_late or i < 2) for i in range(20)]
        step = stepper(optim.Adam(params), lambda: sum(params).sum())
        step()
        for param in params:
            param.requires_grad = True
        step()
        GlobalCounters.reset()
        step()
        return GlobalCounters.kernel_count

    assert kernels(True) <= kernels(False) + 5


def test_a_tied_weight_is_frozen_and_unfrozen_as_one():
    weight = Tensor.zeros(2, 2).contiguous()
    optimizer = optim.SGD([weight, tied := weight.T, other := Tensor([0.0])], lr=1.0)
    for is_trained, want in ((False, 0), (True, -2)):
        weight.requires_grad = is_trained
        stepper(optimizer, lambda: weight.sum() + tied.sum() + other.sum())()
        check(weight, np.full((2, 2), want))


def test_a_parameter_may_be_appended_or_stop_being_one():
    first, second = Tensor([1.0]), Tensor([1.0])
    step = stepper(optimizer := optim.Adam([first], lr=0.25), lambda: (first + second).sum())
    step()
    optimizer.params.append(second)
    first.is_param_(False)
    step()
    close(first.cat(second), [0.75, 0.75])


# ---- Narrow weights and state ----


@WRAPS
@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16, dtypes.fp8e4m3])
def test_updates_too_small_for_a_weight_add_up(dtype, wrap):
    weight = Tensor([8.0, -8.0]).cast(dtype)
    step = wrap(stepper(optim.SGD([weight], lr=2**-10), lambda: weight.float().sum()))
    repeat(step, 1024 if wrap is TinyJit else 64)
    want = Tensor([8.0, -8.0]) - (1 if wrap is TinyJit else 1 / 16)
    check(weight, want.cast(dtype).numpy())
    assert weight.dtype is dtype and getattr(step, "captured", True)


@WRAPS
def test_master_weights_follow_writes_loads_and_changes_of_dtype(wrap):
    weight = Tensor([1.0, 1.0]).bfloat16()
    optimizer = optim.SGD([weight], lr=2**-10)
    step = wrap(stepper(optimizer, lambda: weight.sum()))
    repeat(step, 6)
    weight[0] = 0.5
    repeat(step, 10)
    check(optimizer.master_weights[0], [0.5 - 10 / 1024, 1 - 16 / 1024])
    for dtype in ("bfloat16", "float32", "float16", "float64"):
        load_state_dict([weight], {"0": Tensor([4.0, 4.0], dtype=dtype)}, verbose=False)
        repeat(step, 16)
        check(weight, [4 - 1 / 64] * 2)
        assert (optimizer.master_weights[0] is None) == (weight.element_size() > 2)


@pytest.mark.parametrize("loads_first", [False, True])
def test_fine_tuning_from_a_bfloat16_checkpoint_moves_the_weights(loads_first):
    layer, saved = nn.Linear(4, 1, bias=False), {"weight": Tensor.ones(1, 4, dtype="bfloat16")}
    if loads_first:
        load_state_dict(layer, saved, verbose=False)
    optimizer = optim.Adam(get_parameters(layer), 0.001)
    load_state_dict(layer, saved, verbose=False)
    repeat(stepper(optimizer, lambda: layer(Tensor.ones(1, 4)).sum()), 50)
    check(layer.weight, np.full((1, 4), 0.95), atol=0.002)


def test_a_sharded_weight_has_a_sharded_master():
    weight = Tensor.ones(4).bfloat16().shard(("CPU", "CPU:1"), 0)
    with Context(OPTIM_DTYPE="bfloat16"):
        optimizer = optim.Adam([weight], lr=2**-10)
    repeat(TinyJit(stepper(optimizer, weight.sum)), 16)
    check(weight, [1 - 1 / 64] * 4)
    assert optimizer.master_weights[0].shard_axis == optimizer.m[0].shard_axis == 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_adam_with_16_bit_state_takes_the_steps_of_float32(dtype):
    """Squares of these slopes leave float16's range, and their decay is below bfloat16's step."""
    slopes, scale = Tensor([1e-7, 1e-3, 1.0, 1e4]), Tensor([1.0])

    def path(dtype):
        with Context(OPTIM_DTYPE=dtype):
            optimizer = optim.Adam([weight := Tensor.zeros(4)], 0.001)
        step = TinyJit(stepper(optimizer, lambda: (weight * slopes * scale).sum()))
        for factor in (1.0, 0.1):
            scale.assign(factor)
            repeat(step, 1500)
            yield weight.numpy()
            weight.assign(0.0)
        assert optimizer.v[0].element_size() == (4 if dtype == "float32" else 2)

    check(list(path(dtype)), list(path("float32")), rtol=0.03)


def test_16_bit_state_keeps_nan_and_infinity():
    with Context(OPTIM_DTYPE="bfloat16"):
        optimizer = optim.SGD([weight := Tensor.zeros(3)], momentum=0.9)
    weight.grad = Tensor(np.uint32([0x7FFFFFFF, 0x7F800000, 0xFF800000]).view(np.float32))
    optimizer.step()
    check(optimizer.b[0], [np.nan, np.inf, -np.inf])


def test_a_state_dict_loads_with_or_without_what_is_made_on_first_need():
    def make():
        params = [Tensor([1.0]).bfloat16(), Tensor([1.0])]
        return optim.Adam(params, 0.001)

    first, second = make(), make()
    early = {key: t.clone() for key, t in get_state_dict(first).items() if "master" not in key}
    first.params[1].requires_grad = False
    stepper(first, first.params[0].sum)()
    load_state_dict(second, get_state_dict(first), verbose=False)
    assert values(second) == values(first)
    with pytest.raises(KeyError, match="lacks"):
        load_state_dict(second, {"lr": first.lr})
    assert values(second) == values(first)
    load_state_dict(second, early, verbose=False)
    assert values(second) == values(early)


# ---- Steps that fail ----


class Failing(optim.Adam):
    fails, steps = True, 0

    def next_value(self, i, value, grad, rate):
        self.steps += 1
        new = super().next_value(i, value, grad, rate).realize()
        if self.fails and value.shape == (2,):
            raise ZeroDivisionError
        return new


class FailingByHand(optim.Optimizer):
    fails = True

    def schedule_step(self):
        for param in self.params:
            if self.fails and param.shape == (2,):
                raise ZeroDivisionError
            param.assign(param - param.grad).realize()
        return []


@pytest.mark.parametrize("kind", [Failing, FailingByHand])
@pytest.mark.parametrize("grouped", [False, True])
@WRAPS
def test_an_exception_leaves_no_half_step(kind, grouped, wrap):
    a, b, c = Tensor([1.0]).half(), Tensor([1.0]), Tensor([1.0, 1.0])
    failing = kind([b, c] if grouped else [a, b, c], lr=1.0)
    optimizer = optim.OptimizerGroup(optim.Adam([a], lr=1.0), failing) if grouped else failing
    before, step = values(optimizer), wrap(stepper(optimizer, lambda: (a + b + c.sum()).sum()))
    with pytest.raises(ZeroDivisionError):
        step()
    assert values(optimizer) == before and not getattr(failing, "steps", 0)
    failing.fails = False
    step()
    check(Tensor.cat(a.float(), b, c), [0] * 4, atol=1e-4)


def test_a_step_for_which_there_is_no_memory_is_not_taken(monkeypatch):
    def refuse(*_):
        raise MemoryError

    optimizer = optim.Adam([weight := Tensor([1.0])])
    before = values(optimizer)
    weight.square().sum().backward()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Executable, "allocate", refuse)
        optimizer.step()
    assert values(optimizer) == before


def test_an_eager_step_still_writes_in_place():
    step = stepper(optim.Adam([weight := Tensor(normal(64))]), lambda: weight.square().sum())
    step()
    address = weight._value.buffer.address
    step()
    assert weight._value.buffer.address == address
