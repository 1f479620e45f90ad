"""What must be the same on every device, beyond the values of single programs."""

import gc

import numpy as np
import pytest
import torch
from support import check, close, normal, stored

from weftgrad import Context, Tensor, TinyJit, Variable, dtypes, nn
from weftgrad.errors import DeviceError

NAN, INF = float("nan"), float("inf")


def on_cpu(function):
    with Context(DEV="CPU"):
        return function()


def test_every_dtype_is_stored_and_cast_as_on_the_cpu():
    values = np.array(
        [0, -0.0, 1, -1.5, 0.1, 3e-6, 250, -449, 7e4, 3e9, INF, -INF, NAN], np.float32
    )

    def casts():
        x = stored(values)
        results = [x.cast(dtype) for dtype in dtypes.all]
        Tensor.realize(*results)
        return [result.numpy() for result in results]

    for got, want in zip(casts(), on_cpu(casts), strict=True):
        check(got, want)


def test_integer_edges():
    def results():
        a, b = stored([7, -7, -(2**31), 5, 1]).int(), stored([2, 2, -1, 0, 40]).int()
        return Tensor.stack(a // b, a % b, a << b, a >> b, a * a, a.abs()).numpy()

    check(results(), on_cpu(results))


@pytest.mark.slow(keep=4)
def test_nan_wins_wherever_it_stands():
    a = normal(5, 700)
    a[[0, 1, 2], [0, 333, 699]] = NAN
    x = stored(a)
    check(x.max(1), a.max(1))
    check(x.min(0), a.min(0))
    check(x.sort(1)[0], np.sort(a))
    index = np.arange(700) % 3
    want = torch.zeros(3).scatter_reduce(0, torch.tensor(index), torch.tensor(a[1]), "amax")
    check(Tensor.zeros(3).scatter_reduce(0, Tensor(index), x[1], "amax"), want)


def test_an_index_out_of_range_raises_by_the_next_read():
    picked = stored(np.arange(1, 5, dtype=np.float32))[stored([1, -9, 2] * 400)]
    with pytest.raises(IndexError, match="index -9 is out of bounds for an axis of size 4"):
        picked.realize().numpy()
    check(picked, [2, 0, 3] * 400)


@Context(CHECK=0)
def test_unchecked_indices_out_of_range_read_zero_and_write_nothing():
    x, index = stored(np.arange(1, 5, dtype=np.float32)), stored([1, 9, -9, 2**31 - 1] * 4)
    check(x[index], [2, 0, 0, 0] * 4)
    check(x.scatter(0, index, 1.0, reduce="add"), [1, 6, 3, 4])
    x[index] = 7
    check(x, [1, 7, 3, 4])


def test_empty_tensors_and_sizes_that_turn_out_zero():
    check(Tensor.ones(0, 3).sum(0), np.zeros(3))
    none = stored(normal(300, 40))[: Variable("n", 0, 300).bind(0)]
    check(none.exp().sum(0), np.zeros(40))
    check(none.T @ none, np.zeros((40, 40)))
    check(none.softmax(1), np.zeros((0, 40)))


def test_writes_in_place():
    a = normal(40, 40)
    x, means = stored(a), stored(a[0])
    before = x + 0
    x.assign(x.T + x).realize()
    centered = x - means[:, None] - x.mean(1, keepdim=True)
    Tensor.realize(centered, means.assign(means + x.mean(1)))
    close(centered, a + a.T - a[0][:, None] - (a + a.T).mean(1, keepdims=True))
    close(means, a[0] + (a + a.T).mean(1))
    check(before, a)


UPDATES = {
    "rows": lambda x, y: x.softmax(1),
    "columns": lambda x, y: x.softmax(0),
    "a factor of its own row": lambda x, y: (x[..., None] * y.T[0]).exp().sum(2),
    "scan": lambda x, y: x.cumsum(1),
    "product": lambda x, y: x - y[: x.shape[0]] @ y[: x.shape[1]].T,
}


@pytest.mark.slow(keep=20)
@pytest.mark.parametrize("name", UPDATES)
def test_a_ragged_update_in_place(name):
    """Spare threads and the last tiles are where a read could race with the write."""
    a, b = normal(5, 7), normal(37, 9) / 4
    x = stored(a)
    x.assign(UPDATES[name](x, stored(b))).realize()
    close(x, UPDATES[name](torch.tensor(a), torch.tensor(b)))


@pytest.mark.slow(keep=2, sample=1)
def test_memory_that_the_garbage_collector_gives_back_is_still_there():
    cycle = [stored(normal(777))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    check(stored(normal(777)) + 0, normal(777))


def test_random_numbers_are_those_of_the_cpu():
    def draws():
        Tensor.manual_seed(1)
        return Tensor.rand(70).numpy(), Tensor.randint(9, high=1000).numpy()

    for got, want in zip(draws(), on_cpu(draws), strict=True):
        check(got, want)


@pytest.mark.slow(keep=1, sample=5)
def test_a_jitted_training_step():
    def losses():
        Tensor.manual_seed(0)
        layers = [nn.Linear(6, 16), nn.LayerNorm(16), Tensor.gelu, nn.Linear(16, 3)]
        optimizer = nn.optim.Adam(nn.state.get_parameters(layers), 0.01)

        @TinyJit
        @Tensor.train()
        def step(x):
            optimizer.zero_grad()
            loss = x.dropout(0.1).sequential(layers).cross_entropy(x[:, :3].argmax(1)).backward()
            optimizer.step()
            return loss

        results = [step(Tensor(normal(20, 6, seed=i))) for i in range(6)]
        assert step.captured
        return [loss.item() for loss in results]

    close(losses(), on_cpu(losses))


def test_a_jitted_cache_with_a_symbolic_position():
    cache, rows = Tensor.zeros(600, 4).realize(), normal(8, 4)

    @TinyJit
    def append(row, position):
        cache[position] = row
        return (cache[: position + 1] * 2).sum(0)

    for i, row in enumerate(rows):
        close(append(Tensor(row), Variable("i", 0, 599).bind(i * 80)), rows[: i + 1].sum(0) * 2)


# ---- Between this device and the CPU ----


def test_values_and_gradients_cross_both_ways(device):
    a = normal(3, 4)
    x, scale = Tensor(a, "CPU"), Tensor(a * 2)
    there = (x * 3).T.to(device)
    back = (there.T * scale).to("CPU")
    assert (there.device, back.device) == (scale.device, "CPU")
    (back * x).sum().backward()
    assert (x.grad.device, scale.grad.device) == ("CPU", scale.device)
    Tensor.realize(x.grad, scale.grad)
    close(x.grad, 12 * a * a)
    close(scale.grad, 3 * a * a)


def test_a_copy_does_not_follow_its_source(device):
    x = Tensor([1.0, 2.0], "CPU")
    copies = [x.clone(device), Tensor(x, device)]
    x += 1
    x.realize()
    for copy in copies:
        check(copy, [1, 2])


def test_a_constant_goes_with_any_device(device):
    ones = on_cpu(lambda: Tensor.ones(3).contiguous().realize())
    add = TinyJit(lambda x: x + ones)
    for i in range(4):
        check(add(Tensor([i, 0.0, 0.0])), [i + 1, 1, 1])


def test_the_jit_follows_its_tensors_and_not_the_default_device(device):
    double, across = TinyJit(lambda x: x * 2), TinyJit(lambda x: (x + 1).to("CPU") * 2)
    for i in range(4):
        x = Tensor([float(i)])
        with Context(DEV="CPU"):
            results = double(x), across(x)
        assert [(y.device, y.item()) for y in results] == [(x.device, 2 * i), ("CPU", 2 * i + 2)]


def test_mixing_devices_names_both():
    x = Tensor([1.0])
    with pytest.raises(DeviceError, match=f"{x.device} and CPU:1"):
        x + Tensor([1.0], "CPU:1")


def test_a_jitted_step_spans_this_device_and_the_cpu():
    devices = Tensor([1]).device, "CPU:1"
    weight = Tensor(array := normal(8, 8)).to(devices)
    step = TinyJit(lambda x: (x.shard(devices, 0) @ weight).relu().sum(0))
    for i in range(5):
        close(step(Tensor(x := normal(6, 8, seed=i))), np.maximum(x @ array, 0).sum(0))
