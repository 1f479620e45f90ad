"""CompiledFunction by itself: buffers and sizes in, buffers out."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import close, normal, stored

from weftgrad import Device, GlobalCounters, Tensor, Variable
from weftgrad.errors import DeviceError, ShapeError
from weftgrad.lazy.graphs import Request
from weftgrad.lazy.plans import find_plan
from weftgrad.lazy.realize import pending_graph
from weftgrad.runtime import prepacked

X, W = normal(40, 96), normal(80, 96)


def compiled(inputs, *outputs, overwrites=(), weights=()):
    """The function from these computed tensors to these lazy ones."""
    records, leaves = [y._value for y in outputs], [x._value for x in inputs]
    order, places = pending_graph(records)[0], [y.device for y in outputs]
    placements = [leaf.buffer.placement for leaf in leaves]
    return find_plan(Request(order, leaves, records, places, placements, overwrites, weights))[0]


def zeros(count):
    return stored(np.zeros(count, np.float32))


def buffer(array, device="CPU"):
    return Device[device].allocator.from_host(memoryview(array.tobytes()))


def values(result):
    result.read_into(memoryview(data := bytearray(result.nbytes)))
    return np.frombuffer(data, np.float32)


def floats(*numbers, device="CPU"):
    return buffer(np.float32(numbers), device)


@pytest.fixture
def sum_and_difference():
    a, b = zeros(2), zeros(2)
    return compiled([a, b], a + b, a - b)


def test_each_call_gives_new_buffers(sum_and_difference):
    calls = [sum_and_difference([floats(i, 5), floats(1, 2)]) for i in range(3)]
    got = [[values(y).tolist() for y in outputs] for outputs in calls]
    assert got == [[[i + 1, 7], [i - 1, 3]] for i in range(3)]


def test_threads_may_call_one_function(sum_and_difference):
    def total(i):
        return values(sum_and_difference([floats(i, 0), floats(i, 0)])[0])[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(400))) == [2 * i for i in range(400)]


def test_wrong_buffers_are_refused(sum_and_difference):
    good = floats(1, 2)
    for inputs, error, message in [
        ([good], ShapeError, "takes 2 buffers, not 1"),
        ([good] * 3, ShapeError, "takes 2 buffers, not 3"),
        ([good, floats(1)], ShapeError, "buffer 1 must have 8 bytes, not 4"),
        ([floats(1, 2, device="EMU"), good], DeviceError, "buffer 0 must be on CPU, not on EMU"),
    ]:
        with pytest.raises(error, match=message):
            sum_and_difference(inputs)
    with pytest.raises(ShapeError, match="takes 0 sizes, not 1"):
        sum_and_difference([good, good], (2,))


def test_sizes_are_arguments_and_stay_within_their_bounds():
    x = zeros(4)
    prefix_sum, numbers = compiled([x], x[: Variable("n", 1, 4).bind(2)].sum()), floats(1, 2, 4, 8)
    assert [values(*prefix_sum([numbers], (n,)))[0] for n in range(1, 5)] == [1, 3, 7, 15]
    for sizes, message in [((), "takes 1 sizes"), ((0,), "from 1 to 4, not 0"), ((5,), "not 5")]:
        with pytest.raises(ShapeError, match=message):
            prefix_sum([numbers], sizes)


def test_it_keeps_a_scalar_that_has_become_an_input_of_the_plan():
    x = zeros(3)
    functions = [compiled([x], x * factor) for factor in (2.0, 3.0, 4.0)]
    assert functions[1].executable is functions[2].executable
    assert [values(*f([floats(1, 1, 1)]))[0] for f in functions] == [2, 3, 4]
    with pytest.raises(ShapeError, match="takes 1 buffers, not 0"):
        functions[2]([])


def test_an_input_is_overwritten_only_if_it_is_donated():
    x = zeros(2)
    double, held = compiled([x], x * 2, overwrites=((0, 0),)), floats(1, 2)
    (result,) = double([held])
    assert (values(held).tolist(), values(result).tolist()) == ([1, 2], [2, 4])
    address, run = held.address, double.bind([held])
    del held
    run.advance()
    (result,) = run.results()
    assert (result.address, values(result).tolist()) == (address, [2, 4])


def test_an_index_out_of_range_raises_and_is_no_output():
    table, index = zeros(3), Tensor([0, 0]).realize()
    lookup, numbers = compiled([table, index], table[index]), floats(5, 6, 7)
    with pytest.raises(IndexError, match="index 3 is out of bounds for an axis of size 3"):
        lookup([numbers, buffer(np.int32([0, 3]))])
    (result,) = lookup([numbers, buffer(np.int32([2, -3]))])
    assert values(result).tolist() == [7, 5]


def test_a_sharded_input_gives_a_sharded_output():
    x = stored(np.float32([1, 2])).shard(("CPU", "CPU:1"), 0).realize()
    (result,) = compiled([x], x * x)([x._value.buffer])
    assert [values(part).tolist() for part in result.parts] == [[1], [4]]


# ---- Prepacked weights ----


def product(rows=40, then=lambda y: y):
    x, w = stored(X[:rows]), stored(W)
    return compiled([x, w], then(x @ w.T), weights=(1,))


@pytest.fixture
def packs(monkeypatch):
    """Has an item for each time that a weight is packed."""
    done, run = [], prepacked.run
    monkeypatch.setattr(prepacked, "run", lambda *given: done.append(run(*given)))
    return done


def test_plans_share_a_packed_weight(packs):
    plain, other, x, w = product(), product(then=Tensor.relu), buffer(X), buffer(W)
    for _ in range(2):
        close(values(*plain([x, w])).reshape(40, 80), X @ W.T)
        close(values(*other([x, w])).reshape(40, 80), np.maximum(X @ W.T, 0))
    assert len(packs) == 1
    close(values(*other([x, buffer(-W)])).reshape(40, 80), np.maximum(-X @ W.T, 0))
    assert len(packs) == 2


def test_only_the_weight_that_changed_is_packed_again(packs):
    x, a, b = stored(X), stored(W), stored(normal(64, 80))
    function = compiled([x, a, b], x @ a.T @ b.T, weights=(1, 2))
    inputs = [buffer(X), buffer(W)]
    for seed in range(3):
        second = normal(64, 80, seed=seed)
        got = values(*function([*inputs, buffer(second)])).reshape(40, 64)
        np.testing.assert_allclose(got, X @ W.T @ second.T, atol=1e-3)
    assert len(packs) == 1 + 3


def test_a_new_weight_at_a_dead_ones_address_is_packed_again():
    function, x = product(), buffer(X)
    for factor in range(1, 9):
        close(values(*function([x, buffer(W * factor)])).reshape(40, 80), X @ W.T * factor)


def test_a_weight_that_only_packing_reads_is_checked_too():
    with pytest.raises(ShapeError, match="buffer 1 must have 30,720 bytes"):
        product()([buffer(X), buffer(W[:-1])])


@pytest.mark.parametrize("dropped", ["functions", "weights"])
def test_a_copy_is_freed_with_its_weight_or_its_last_function(dropped):
    held = {"functions": [product(), product(then=Tensor.relu)], "weights": [buffer(W)]}
    x = buffer(X)
    gc.collect()
    before = GlobalCounters.mem_used
    assert all(function([x, *held["weights"]]) for function in held["functions"])
    del held["functions"][0]
    assert GlobalCounters.mem_used >= before + W.nbytes
    held[dropped].clear()
    assert GlobalCounters.mem_used == before - W.nbytes * (dropped == "weights")


def test_the_layout_used_longest_ago_is_evicted(packs, monkeypatch):
    monkeypatch.setattr(prepacked, "MOST_LAYOUTS", 2)
    x, w, widths = stored(X), stored(normal(128, 96)), (128, 127, 126)
    functions = [compiled([x, w], x @ w[:n].T, weights=(1,)) for n in widths]
    inputs, counts = [buffer(X), buffer(w.numpy())], []
    for i in 0, 1, 0, 2, 0, 1:
        packs.clear()
        close(values(*functions[i](inputs)).reshape(40, -1), X @ w.numpy()[: widths[i]].T)
        counts.append(len(packs))
    assert counts == [1, 1, 0, 1, 0, 1]


def test_one_plan_may_pack_any_number_of_parts_of_a_weight(packs):
    x, w = stored(X), stored(stack := normal(8, 80, 96))
    function = compiled([x, w], *(x @ w[i].T for i in range(8)), weights=(1,))
    inputs = [buffer(X), buffer(stack)]
    for _ in range(2):
        for result, part in zip(function(inputs), stack, strict=True):
            close(values(result).reshape(40, 80), X @ part.T)
    assert len(packs) == 8
