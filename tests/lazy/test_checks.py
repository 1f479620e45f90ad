"""An index out of range raises IndexError, names itself and the size, and costs no tensor."""

import numpy as np
import pytest
import torch
from support import check, close, normal

from weftgrad import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, nn, vmap
from weftgrad.errors import ShapeError


def table():
    return Tensor(np.ones((3, 4), np.float32))


def written(key):
    (x := table())[key] = 0
    return x


USES = {
    "getitem": lambda i: table()[:, i],
    "getitem on two axes": lambda i: table()[Tensor([0, 1, 2]), i],
    "setitem": lambda i: written((..., i)),
    "setitem in a slice": lambda i: written((1, i)),
    "gather": lambda i: table().gather(1, i[:, None]),
    "scatter": lambda i: table().scatter(1, i[:, None], 0),
    "scatter_reduce": lambda i: table().scatter_reduce(1, i[:, None], table(), "amax"),
    "embedding": lambda i: nn.Embedding(4, 2)(i),
    "one_hot": lambda i: i.one_hot(4),
    "sparse": lambda i: table().sparse_categorical_crossentropy(i),
    "cross_entropy": lambda i: table().cross_entropy(i),
    "nll_loss": lambda i: table().nll_loss(i),
    "only the gradient": lambda i: (x := table()).cross_entropy(i).gradient(x)[0],
    "vmap": lambda i: vmap(lambda row, j: row[j])(table(), i),
}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("name", USES)
def test_the_error_names_the_index_and_the_size(name, jit):
    use = TinyJit(USES[name]) if jit else USES[name]
    for _ in range(3):
        use(Tensor([0, 3, 1], dtype="int64")).realize()
    for index in (4, -5 if "item" in name or name == "vmap" else -2, 2**32, -(2**63)):
        with pytest.raises(IndexError, match=rf"index {index} is out of bounds for \D*4\b"):
            use(Tensor([0, index, 1], dtype="int64")).realize()
    use(Tensor([0, 3, 1], dtype="int64")).realize()
    assert not jit or use.replays >= 4


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_the_extremes_of_each_dtype(dtype):
    limits = np.iinfo(dtype)
    assert table()[Tensor([2, 0], dtype=dtype)].shape == (2, 4)
    for index in {limits.min, limits.max} - {0}:
        with pytest.raises(IndexError, match=f"index {index} is .* size 3, at .*test_checks.py"):
            table()[Tensor(np.array([1, index], dtype))].tolist()


@pytest.mark.parametrize("key", [[0, 5], [-4], np.array([[1], [3]]), range(4)])
def test_a_list_raises_at_the_call(key):
    with pytest.raises(IndexError, match="out of bounds for an axis of size 3"):
        table()[key]
    with pytest.raises(IndexError):
        written(key)


def test_what_has_a_meaning_passes():
    x = table()
    assert x[[-3], [-4]].tolist() == x[Tensor([-3]), Tensor([-4])].tolist() == [1]
    assert x[Tensor([], dtype="int32")].tolist() == []
    assert x.nll_loss(Tensor([0, -7, 1]), ignore_index=-7).item() == -1
    assert x.cross_entropy(Tensor([0, -100, 1])).item() == pytest.approx(np.log(4))
    assert x.masked_select(x < 0, size=1, fill_value=5).tolist() == [5]


def test_padding_labels_are_ignored_by_nll_loss_and_refused_by_crossentropy():
    scores, labels = normal(4, 5), np.array([1, -100, 3, -100])
    want = torch.nn.functional.nll_loss(torch.tensor(scores), torch.tensor(labels))
    close(Tensor(scores).nll_loss(Tensor(labels)), want.numpy())
    with pytest.raises(IndexError, match=r"index -100 .*ignore_index is -1\)"):
        Tensor(scores).sparse_categorical_crossentropy(Tensor(labels)).item()


@pytest.mark.parametrize("jit", [False, True])
def test_a_step_that_raises_is_whole_and_training_goes_on(jit):
    def train(checks):
        Tensor.manual_seed(0)
        layer = nn.Embedding(5, 3)
        optimizer, errors = nn.optim.Adam([layer.weight], 0.1), 0

        @Context(TRAINING=1, CHECK=checks)
        def step(tokens):
            optimizer.zero_grad()
            layer(tokens).square().sum().backward()
            optimizer.step()

        step = TinyJit(step) if jit else step
        for token in 0, 1, 2, 9, 3, 4:
            try:
                step(Tensor([token, 0]))
            except IndexError:
                errors += 1
        return layer.weight.tolist(), errors

    assert train(checks=1) == (train(checks=0)[0], 1)


def test_a_symbolic_size_is_checked_at_its_value():
    x, n = Tensor.arange(10).realize(), Variable("n", 1, 10)
    pick = TinyJit(lambda size, i: x[:size][i])
    assert [pick(n.bind(size), Tensor([-1])).item() for size in (9, 8, 7)] == [8, 7, 6]
    with pytest.raises(IndexError, match="index -6 is out of bounds for an axis of size 5"):
        pick(n.bind(5), Tensor([-6]))
    assert pick.replays == 2


def test_an_index_on_the_last_of_several_devices():
    devices = "CPU", "CPU:1"
    with pytest.raises(IndexError, match="index 7"):
        table().to(devices)[Tensor([0, 1, 2, 7]).shard(devices, 0)].realize()


def test_a_device_that_runs_ahead_raises_at_the_next_read(monkeypatch):
    monkeypatch.setattr(Device["CPU"].queues, "holds_the_host", False)
    rows, other = table()[Tensor([1, 3])].realize(), Tensor([1.0])
    with pytest.raises(IndexError, match="index 3"):
        other.item()
    check(rows, [[1] * 4, [0] * 4])


def test_an_embedding_checks_each_token_once():
    def bytes_touched(checks):
        layer, tokens = nn.Embedding(50, 256), Tensor(np.zeros(512, np.int32))
        layer.weight.realize()
        GlobalCounters.reset()
        with Context(CHECK=checks):
            layer(tokens).realize()
        return GlobalCounters.global_ops, GlobalCounters.global_mem

    extra = np.subtract(bytes_touched(1), bytes_touched(0))
    assert (extra > 0).all() and (extra < 512 * 8).all()


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    "row, rule",
    [
        ([-3.0, 1.0, 2.0], "not negative"),
        ([np.nan, 1.0, 2.0], "finite"),
        ([np.inf, 1.0, 2.0], "finite"),
        ([0.0, 0.0, 0.0], "above 0 in each row"),
    ],
)
def test_multinomial_refuses_bad_weights(row, rule, replacement):
    weights = Tensor([[0.2, 0.3, 0.5], row])
    with pytest.raises(ShapeError, match=rule):
        weights.multinomial(2, replacement).tolist()
    with Context(CHECK=0):
        assert set(weights.multinomial(2, replacement).numpy().flat) <= {0, 1, 2}


def test_multinomial_needs_as_many_weights_as_it_draws_without_replacement():
    with pytest.raises(ShapeError, match="at least 2 above 0"):
        Tensor([1.0, 0.0]).multinomial(2).tolist()
