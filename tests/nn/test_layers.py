"""Each layer takes the state dict of torch's, and must then give the same values and gradients."""

import math

import numpy as np
import pytest
import torch
from support import check, close, normal

from weftgrad import Context, Tensor, TinyJit, dtypes, nn
from weftgrad.errors import DTypeError, ShapeError
from weftgrad.nn.state import get_state_dict, load_state_dict


def pair(ours, theirs):
    """Gives both layers the same random state, whose names must agree."""
    with torch.no_grad():
        for seed, (name, value) in enumerate(theirs.state_dict().items()):
            if value.is_floating_point():
                noise = normal(*value.shape, seed=seed)
                value.copy_(torch.tensor(abs(noise) + 0.5 if name == "running_var" else noise))
    state = {name: Tensor(value.numpy()) for name, value in theirs.state_dict().items()}
    assert get_state_dict(ours).keys() - {"num_batches_tracked"} <= state.keys()
    assert len(load_state_dict(ours, state, strict=False, verbose=False)) == len(state)
    return ours, theirs


def same_results(ours, theirs, array, call=lambda layer, x: layer(x)):
    x, leaf = Tensor(array), torch.tensor(array, requires_grad=array.dtype.kind == "f")
    got, want = call(ours, x), call(theirs, leaf)
    weights = normal(*want.shape, seed=3)
    (got * Tensor(weights)).sum().backward()
    (want * torch.tensor(weights)).sum().backward()
    pairs = [(getattr(ours, name).grad, p.grad) for name, p in theirs.named_parameters()]
    pairs += [(x.grad, leaf.grad)] * leaf.requires_grad
    got.realize(*(grad for grad, _ in pairs))
    for mine, right in [(got, want), *pairs]:
        close(mine, right)


SAME_ARGUMENTS = [
    ("Linear", (5, 3), {}, (2, 4, 5)),
    ("Linear", (5, 1, False), {}, (5,)),
    ("Conv1d", (4, 6, 3, 2, 1, 2, 2), {}, (2, 4, 11)),
    ("Conv1d", (2, 3, 3), {"padding": "valid"}, (1, 2, 5)),
    ("Conv2d", (3, 4, (3, 2), (2, 1), (1, 0)), {"bias": False}, (2, 3, 7, 6)),
    ("Conv2d", (2, 4, (3, 5)), {"padding": "same", "dilation": (2, 1)}, (1, 2, 6, 7)),
    ("ConvTranspose1d", (4, 6, 3, 3, 1, 2), {"groups": 2, "dilation": 2}, (2, 4, 5)),
    ("ConvTranspose2d", (3, 2, 4, 2, 1), {}, (2, 3, 4, 5)),
    ("ConvTranspose2d", (2, 3, (2, 3), (2, 3), (0, 1), (1, 2)), {"bias": False}, (1, 2, 3, 4)),
    ("LayerNorm", (7,), {}, (3, 2, 7)),
    ("LayerNorm", ((2, 7), 0.1, False), {}, (3, 2, 7)),
    ("RMSNorm", (9, 1e-6), {}, (2, 3, 9)),
    ("RMSNorm", ((3, 9), 0.1, False), {}, (2, 3, 9)),
    ("GroupNorm", (2, 6), {}, (3, 6, 4, 5)),
    ("GroupNorm", (2, 8), {}, (3, 8)),
    ("GroupNorm", (1, 4, 0.1, False), {}, (2, 4, 5)),
]


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize(("name", "args", "options", "shape"), SAME_ARGUMENTS)
def test_layers_with_torchs_arguments(name, args, options, shape):
    layers = pair(*(getattr(library, name)(*args, **options) for library in (nn, torch.nn)))
    same_results(*layers, normal(*shape))


@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        (lambda: nn.Conv2d(2, 3, (2, 3, 2)), torch.nn.Conv3d(2, 3, (2, 3, 2)), (1, 2, 3, 4, 5)),
        (lambda: nn.InstanceNorm(3), torch.nn.InstanceNorm2d(3, affine=True), (2, 3, 4, 5)),
        (lambda: nn.InstanceNorm(3, affine=False), torch.nn.InstanceNorm1d(3), (2, 3, 6)),
    ],
)
def test_layers_that_torch_names_by_rank(ours, theirs, shape):
    same_results(*pair(ours(), theirs), normal(*shape))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_of_an_even_filter():
    layers = [library.Conv2d(2, 2, (2, 4), padding="same") for library in (nn, torch.nn)]
    same_results(*pair(*layers), normal(1, 2, 5, 6))


def test_layernorm2d_normalises_channels():
    def call(layer, x):
        is_ours = isinstance(x, Tensor)
        return layer(x) if is_ours else layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    same_results(*pair(nn.LayerNorm2d(5), torch.nn.LayerNorm(5)), normal(2, 5, 3, 4), call)


def test_a_norm_whose_bias_is_removed_keeps_its_weight():
    ours = nn.LayerNorm(6)
    ours.bias = None
    same_results(*pair(ours, torch.nn.LayerNorm(6, bias=False)), normal(3, 6))


@pytest.mark.parametrize("ids", [[[1, 4, 1], [0, 1, 6]], 3, []])
def test_embedding(ids):
    same_results(*pair(nn.Embedding(7, 5), torch.nn.Embedding(7, 5)), np.array(ids, np.int64))


@Context(CHECK=0)
def test_unchecked_id_outside_the_embedding_gives_zeros():
    check(nn.Embedding(3, 2)(Tensor([-1, 3])), np.zeros((2, 2)))


@pytest.mark.parametrize(("shape", "bias"), [((3, 2, 5), True), ((1, 5), False)])
def test_lstm_cell_over_time(shape, bias):
    def unrolled(cell, xs):
        state = None
        for x in xs:
            state = cell(x, state)
        return state[0] + 2 * state[1]

    cells = pair(nn.LSTMCell(5, 4, bias), torch.nn.LSTMCell(5, 4, bias))
    same_results(*cells, normal(*shape), unrolled)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 3, 2, 5), {}),
        ((6, 3), {"momentum": 0.3, "affine": False}),
        ((6, 3), {"momentum": None}),
        ((2, 3, 4), {"track_running_stats": False}),
    ],
)
def test_batchnorm_trains_then_evaluates(shape, options):
    kind = torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d
    ours, theirs = pair(nn.BatchNorm(3, **options), kind(3, **options))
    with Context(TRAINING=1):
        same_results(ours, theirs, normal(*shape))
        jitted = TinyJit(ours)
        for seed in range(4):
            batch = normal(*shape, seed=seed) * 3 + 1
            close(jitted(Tensor(batch)), theirs(torch.tensor(batch)))
    close(jitted(Tensor(batch)), theirs.eval()(torch.tensor(batch)))
    for name, value in theirs.state_dict().items():
        close(getattr(ours, name), value)
    assert (ours.num_batches_tracked.dtype, ours.num_batches_tracked.shape) == (dtypes.int64, ())


NORMS = {
    "batch": lambda: nn.BatchNorm(4),
    "layer": lambda: nn.LayerNorm(6),
    "layer2d": lambda: nn.LayerNorm2d(4),
    "rms": lambda: nn.RMSNorm(6),
    "group": lambda: nn.GroupNorm(2, 4),
}


@pytest.mark.parametrize("name", NORMS)
@Context(TRAINING=1)
def test_norms_of_float16_do_not_overflow_inside(name):
    x = Tensor(normal(2, 4, 3, 6) * 200).half()
    with Context(DEFAULT_FLOAT="float16"):
        got = NORMS[name]()(x)
    assert got.dtype is NORMS[name]()(x).dtype is dtypes.float16
    check(got, NORMS[name]()(x.float()).numpy(), rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("name", NORMS)
def test_norms_take_an_empty_batch(name):
    assert NORMS[name]()(Tensor.zeros(0, 4, 3, 6)).numpy().shape == (0, 4, 3, 6)


@pytest.mark.parametrize(
    ("make", "bound"),
    [
        (lambda: nn.Linear(100, 300), 0.1),
        (lambda: nn.Conv2d(8, 300, 5, groups=2), 0.1),
        (lambda: nn.ConvTranspose1d(25, 300, 4), 0.1),
        (lambda: nn.LSTMCell(7, 100), 0.1),
        (lambda: nn.Embedding(500, 100), math.sqrt(6 / 600)),
    ],
)
def test_weights_start_uniform(make, bound):
    for tensor in get_state_dict(make()).values():
        values = tensor.numpy()
        assert 0.9 * bound < values.max() <= bound and 0.9 * bound < -values.min() <= bound


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: nn.Linear(4, 2)(x), r"4 features.*\(2, 3, 5\)"),
        (lambda x: nn.Conv1d(4, 2, 1)(x), "3 channels but the weight expects 4"),
        (lambda x: nn.Conv1d(3, 2, 1, groups=2), "3 and 2 channels do not divide into 2"),
        (lambda x: nn.Conv1d(3, 2, 3, stride=2, padding="same"), "stride 1"),
        (lambda x: nn.ConvTranspose1d(3, 2, 3, padding="same"), "not 'same'"),
        (lambda x: nn.BatchNorm(4)(x), r"4 channels.*\(2, 3, 5\)"),
        (Context(TRAINING=1)(lambda x: nn.BatchNorm(3)(x[:1, :, 0])), "several values"),
        (lambda x: nn.LayerNorm(1)(x), r"ends in \(1,\)"),
        (lambda x: nn.LayerNorm2d(3)(x), "4 axes"),
        (lambda x: nn.RMSNorm(1)(x), r"ends in \(1,\)"),
        (lambda x: nn.GroupNorm(2, 3), "3 channels do not divide into 2"),
        (lambda x: nn.InstanceNorm(1)(x), "InstanceNorm takes 1 channels"),
        (lambda x: nn.LSTMCell(4, 2)(x), "4 features"),
        (lambda x: nn.LSTMCell(5, 2)(x[0], [Tensor.zeros(1, 2)] * 2), r"states of \(3, 2\)"),
    ],
)
def test_wrong_shapes(use, message):
    with pytest.raises(ShapeError, match=message):
        use(Tensor.zeros(2, 3, 5))


def test_an_embedding_refuses_floats():
    with pytest.raises(DTypeError, match="float32"):
        nn.Embedding(3, 2)(Tensor([1.0]))


@pytest.mark.parametrize("name", ["Conv3d", "ConvTranspose3d"])
def test_three_dimensional_convolutions(name):
    layers = (getattr(module, name)(2, 3, 2, stride=2, padding=1) for module in (nn, torch.nn))
    same_results(*pair(*layers), normal(2, 2, 3, 5, 4))


def test_the_padding_row_starts_as_zeros_and_gets_no_gradient():
    ours = nn.Embedding(5, 3, padding_idx=-2)
    assert (ours.weight.numpy() == 0).all(1).tolist() == [False, False, False, True, False]
    same_results(*pair(ours, torch.nn.Embedding(5, 3, padding_idx=-2)), np.array([[3, 1], [1, 3]]))
