"""A wrong shape, axis, dtype or device fails at the call, and the message has the values."""

import numpy as np
import pytest

from weftgrad import Tensor, TinyJit, dtypes
from weftgrad.errors import DeviceError, DTypeError, JitError, ShapeError

x, image, scalar = Tensor.ones(3, 4), Tensor.ones(2, 3, 8, 9), Tensor(1.0)
ones = Tensor.ones


def ints(*shape, **options):
    return Tensor.zeros(*shape, dtype="int32", **options)


def raises(kind, call, *parts):
    """No call here reads its result, so an error that waited for evaluation would be missed."""
    with pytest.raises(kind) as caught:
        call()
    assert all(part in str(caught.value) for part in parts), caught.value
    return caught.value


SHAPES = [
    (lambda: x + ones(5), "(3, 4)", "(5,)"),
    (lambda: Tensor([[1, 2], [3]]), "[[1, 2], [3]]"),
    (lambda: ones(2, -3), "(2, -3)"),
    (lambda: Tensor.rand(-1), "(-1,)"),
    (lambda: ones(2.5), "2.5"),
    (lambda: Tensor.eye(-2), "-2"),
    (lambda: Tensor.linspace(0, 1, -1), "-1"),
    (lambda: Tensor.arange(1, 5, 0), "1", "5", "0"),
    (lambda: Tensor.arange(float("inf")), "inf"),
    (lambda: Tensor.randperm(-2), "-2"),
    (lambda: x.reshape(5, 2), "(3, 4)", "(5, 2)"),
    (lambda: x.reshape(5, -1), "(3, 4)", "(5, -1)"),
    (lambda: x.reshape(-1, -1), "(3, 4)", "(-1, -1)"),
    (lambda: x.reshape(-3, -4), "(3, 4)", "(-3, -4)"),
    (lambda: x.reshape(3, 4, None), "None"),
    (lambda: ones(0, 2).reshape(0, -1), "(0, 2)", "(0, -1)"),
    (lambda: x.expand(3, 8), "(3, 4)", "(3, 8)"),
    (lambda: x.expand(4), "(3, 4)", "(4,)"),
    (lambda: x.permute(0, 0), "(3, 4)", "(0, 0)"),
    (lambda: x.permute(0), "(3, 4)", "(0,)"),
    (lambda: x.flip(1, -1), "(3, 4)", "(1, -1)"),
    (lambda: x.flatten(1, 0), "(3, 4)", "1", "0"),
    (lambda: ones(0, 4).unflatten(1, (3, 2)), "(0, 4)", "(3, 2)"),
    (lambda: x.shrink(((0, 4), None)), "(3, 4)", "(0, 4)"),
    (lambda: x.shrink((0, 1)), "(3, 4)", "(0, 1)"),
    (lambda: x.pad((1, 2, 3)), "(3, 4)", "(1, 2, 3)"),
    (lambda: x.pad(((1, 2),)), "(3, 4)", "(1, 2)"),
    (lambda: x.pad(((1, 2, 3), None)), "(3, 4)", "(1, 2, 3)"),
    (lambda: x.pad((-3, -2)), "(3, 4)", "(-3, -2)"),
    (lambda: x.pad((4, 0), "reflect"), "4", "(4, 0)"),
    (lambda: x.pad((0, 5), "circular"), "4", "(0, 5)"),
    (lambda: ones(0).pad((1, 0), "replicate"), "0", "(1, 0)"),
    (lambda: x.pad((1, 1), "edge"), "edge", "replicate"),
    (lambda: x.pad_to(2, 4), "(3, 4)", "(2, 4)"),
    (lambda: x.repeat(2), "(3, 4)", "(2,)"),
    (lambda: x.repeat_interleave(-1), "-1"),
    (lambda: x.roll((1, 2), 0), "(1, 2)", "0"),
    (lambda: x.roll((1, 2)), "(1, 2)", "None"),
    (lambda: x.unfold(1, 5, 1), "(3, 4)", "5"),
    (lambda: x.unfold(1, 2, 0), "(3, 4)", "0"),
    (lambda: x.split([1, 1]), "(3, 4)", "[1, 1]"),
    (lambda: x.split(0), "(3, 4)", "0"),
    (lambda: x.split(-1), "(3, 4)", "-1"),
    (lambda: scalar.split(1), "()"),
    (lambda: x.chunk(0), "(3, 4)", "0"),
    (lambda: x.cat(ones(3, 5)), "(3, 4)", "(3, 5)"),
    (lambda: scalar.cat(scalar), "()"),
    (lambda: x.stack(ones(4, 3)), "(3, 4)", "(4, 3)"),
    (lambda: x.meshgrid(x), "(3, 4)"),
    (lambda: scalar.meshgrid(indexing="ji"), "ji", "xy"),
    (lambda: image.diag(), "(2, 3, 8, 9)"),
    (lambda: x.diagonal(0, 1, -1), "(3, 4)", "1", "-1"),
    (lambda: ones(5).triu(), "(5,)"),
    (lambda: x.rearrange("a b"), "'a b'", "arrow"),
    (lambda: x.rearrange("a b c -> c b a"), "3", "(3, 4)"),
    (lambda: x.rearrange("a b -> a"), "'a b -> a'"),
    (lambda: x.rearrange("a a -> a a"), "'a a -> a a'"),
    (lambda: x.rearrange("a (b c) -> a b c"), "(3, 4)", "['b', 'c']"),
    (lambda: x.rearrange("a (b c) -> a b c", b=3), "(3, 4)", "'b': 3"),
    (lambda: x.rearrange("a b -> b a", a=5), "(3, 4)", "'a': 5"),
    (lambda: x.rearrange("a b -> b a", c=5), "'c'"),
    (lambda: x.rearrange("a (b -> b a"), "'('"),
    (lambda: x.rearrange("a 1 -> a"), "(3, 4)", "4"),
    (lambda: x.rearrange("a (...) -> ... a"), "ellipsis"),
    (lambda: x[0, 0, 0], "too many", "(3, 4)", "3"),
    (lambda: scalar[:], "too many", "()"),
    (lambda: x[3], "out of bounds", "(3, 4)", "3"),
    (lambda: x[:, -5], "out of bounds", "(3, 4)", "-5"),
    (lambda: x[..., 0, ...], "single ellipsis"),
    (lambda: x[::0], "zero"),
    (lambda: x[1.5], "1.5"),
    (lambda: x[ones(2)], "float32"),
    (lambda: x[ints(2), ints(5)], "(2,)", "(5,)"),
    (lambda: x[ones(4) > 0], "(3, 4)", "(4,)"),
    (lambda: x[:, x > 0], "too many", "(3, 4)"),
    (lambda: x.clone().__setitem__(0, ones(3)), "(4,)", "(3,)"),
    (lambda: x.clone().__setitem__([0, 1], ones(3, 4)), "(2, 4)", "(3, 4)"),
    (lambda: x.clone().__setitem__(x > 0, ones(5)), "(12,)", "(5,)"),
    (lambda: ones(1, 4).expand(3, 4).assign(x), "(1, 4)", "(3, 4)"),
    (lambda: x.gather(0, ints(3)), "(3, 4)", "(3,)"),
    (lambda: x.gather(0, ints(3, 5)), "(3, 4)", "(3, 5)"),
    (lambda: x.scatter(0, ints(2, 4), ones(1, 4)), "(2, 4)", "(1, 4)"),
    (lambda: x.scatter_reduce(0, ints(2, 4), x, "max"), "'max'", "amax"),
    (lambda: x.masked_select(ones(5) > 0), "(3, 4)", "(5,)"),
    (lambda: x.nonzero(size=-1), "-1"),
    (lambda: ints(3).one_hot(-1), "-1"),
    (lambda: x.multinomial(5), "(3, 4)", "5"),
    (lambda: image.multinomial(), "(2, 3, 8, 9)"),
    (lambda: ones(0, 2).max(0), "(0, 2)", "0"),
    (lambda: ones(2, 0).argmin(), "0"),
    (lambda: x.sum((0, -2)), "(3, 4)", "(0, -2)"),
    (lambda: x.norm("nuc"), "nuc", "fro"),
    (lambda: x @ x, "(3, 4) @ (3, 4)", "transpose"),
    (lambda: x @ scalar, "(3, 4) @ ()"),
    (lambda: ones(2, 3, 4) @ ones(5, 4, 3), "(2, 3, 4)", "(5, 4, 3)"),
    (lambda: Tensor.einsum("ij,jk->ik", x), "2", "1"),
    (lambda: Tensor.einsum("ij,jk->ik", x, x), "'j'", "4 and 3"),
    (lambda: Tensor.einsum("ii", ones(1, 4)), "'i'", "1 and 4"),
    (lambda: Tensor.einsum("ijk", x), "3", "(3, 4)"),
    (lambda: Tensor.einsum("i", x), "1", "(3, 4)"),
    (lambda: Tensor.einsum("ij->k", x), "'k'"),
    (lambda: Tensor.einsum("ij->ii", x), "'i'"),
    (lambda: Tensor.einsum("...i...", x), "ellipsis"),
    (lambda: Tensor.einsum("i2", x), "'i2'"),
    (lambda: ones(5).qr(), "(5,)"),
    (lambda: ones(5).svd(), "(5,)"),
    (lambda: ones(5).newton_schulz(1, (1.5, -0.5)), "(5,)"),
    (lambda: image.max_pool2d(10), "(2, 3, 8, 9)", "10"),
    (lambda: image.max_pool2d(2, padding=(1, 1, 1)), "2", "(1, 1, 1)"),
    (lambda: image.avg_pool2d(2, padding=5), "2", "5"),
    (lambda: image.avg_pool2d(2, stride=0), "stride", "0"),
    (lambda: ones(5).avg_pool2d(2), "(5,)", "2"),
    (lambda: image.max_unpool2d(ints(2, 3)), "(2, 3, 8, 9)", "(2, 3)"),
    (lambda: x.interpolate((2, 2, 2)), "(3, 4)", "(2, 2, 2)"),
    (lambda: x.interpolate((0,)), "(3, 4)", "(0,)"),
    (lambda: x.interpolate((2,), "cubic"), "cubic", "linear"),
    (lambda: x.interpolate((2,), "nearest", align_corners=True), "nearest", "linear"),
    (lambda: image.batchnorm(None, None, ones(4), ones(3)), "(2, 3, 8, 9)", "(4,)"),
    (lambda: x.sparse_categorical_crossentropy(ints(4)), "(3, 4)", "(4,)"),
    (lambda: image.cross_entropy(ints(2, 8)), "(2, 3, 8, 9)", "(2, 8)"),
    (lambda: x.cross_entropy(ones(3, 1)), "(3, 4)", "(3, 1)"),
    (lambda: x.cross_entropy(x, "avg"), "avg", "mean"),
    (lambda: x.nll_loss(ints(3), ones(3)), "(3,)", "4"),
    (lambda: ones(3, 1).binary_crossentropy(ones(3)), "(3, 1)", "(3,)"),
    (lambda: x.binary_crossentropy_logits(x, pos_weight=ones(3)), "(3, 4)", "(3,)"),
]


@pytest.mark.parametrize("case", SHAPES)
def test_wrong_shape(case):
    error = raises(ShapeError, *case)
    assert all(isinstance(error, kind) for kind in (ValueError, RuntimeError, IndexError))


REDUCTIONS = "sum prod max min mean any all argmax argmin logsumexp var std var_mean std_mean"
OTHERS = "softmax log_softmax softmin layernorm flip squeeze unsqueeze flatten transpose size"
AXES = [getattr(x, name) for name in f"{REDUCTIONS} {OTHERS}".split()] + [
    lambda axis: x.permute(0, axis),
    lambda axis: x.unflatten(axis, (2, 2)),
    lambda axis: x.repeat_interleave(2, axis),
    lambda axis: x.roll(1, axis),
    lambda axis: x.unfold(axis, 1, 1),
    lambda axis: x.split(1, axis),
    lambda axis: x.chunk(2, axis),
    lambda axis: x.cat(x, dim=axis),
    lambda axis: x.stack(x, dim=axis),
    lambda axis: x.diagonal(0, 0, axis),
    lambda axis: x.gather(axis, ints(3, 4)),
    lambda axis: x.scatter(axis, ints(3, 4), x),
    lambda axis: x.norm(axis=axis),
    lambda axis: x.normalize(dim=axis),
]


@pytest.mark.parametrize("call", AXES)
def test_wrong_axis(call):
    for axis in (7, -7):
        raises(ShapeError, lambda axis=axis: call(axis), "out of bounds", str(axis), "(3, 4)")


@pytest.mark.parametrize("name", REDUCTIONS.split())
def test_reductions_take_axis_or_dim_but_not_both(name):
    raises(ShapeError, lambda: getattr(x, name)(axis=0, dim=0), "axis and dim")


@pytest.mark.parametrize(
    "case",
    [
        (lambda: image.conv2d(ones(5, 4, 3, 3)), "(2, 3, 8, 9)", "(5, 4, 3, 3)"),
        (lambda: image.conv2d(ones(5, 3, 3)), "(2, 3, 8, 9)", "(5, 3, 3)"),
        (lambda: image.conv2d(ones(5, 1, 3, 3), groups=3), "(5, 1, 3, 3)", "3 groups"),
        (lambda: image.conv2d(ones(5, 3, 9, 9)), "(2, 3, 8, 9)", "(5, 3, 9, 9)"),
        (lambda: image.conv2d(ones(5, 3, 0, 1)), "(5, 3, 0, 1)", "empty"),
        (lambda: image.conv2d(ones(5, 3, 3, 3), ones(4)), "(4,)", "5"),
        (lambda: image.conv2d(ones(5, 3, 3, 3), stride=(1, 2, 3)), "2", "(1, 2, 3)"),
        (lambda: image.conv2d(ones(5, 3, 3, 3), padding=(1, 2, 3)), "2", "(1, 2, 3)"),
        (lambda: image.conv_transpose2d(ones(5, 3, 3, 3)), "(2, 3, 8, 9)", "(5, 3, 3, 3)"),
        (lambda: image.conv_transpose2d(ones(3, 5, 1, 1), padding=4), "(2, 3, 8, 9)", "4"),
    ],
)
def test_wrong_convolution_is_also_a_failed_assertion(case):
    assert isinstance(raises(AssertionError, *case), ShapeError)


@pytest.mark.parametrize(
    "case",
    [
        (lambda: x.clone().assign(ints(3, 4)), "int32", "float32"),
        (lambda: x.gather(0, x), "integers", "float32"),
        (lambda: x.scatter(0, ints(3, 4), x.half()), "float16", "float32"),
        (lambda: x.scatter(0, ints(3, 4), 1, "sum"), "'sum'", "'add'"),
        (lambda: (x > 0).scatter_reduce(0, ints(3, 4), x > 0, "mean"), "mean", "bool"),
        (lambda: x.masked_select(x), "bool", "float32"),
        (lambda: x.one_hot(3), "integers", "float32"),
        (lambda: x[: Tensor([2])], "integers", "Tensor"),
        (lambda: x[0.5:], "integers", "0.5"),
        (lambda: x.nll_loss(ones(3)), "integers", "float32"),
        (lambda: x.sparse_categorical_crossentropy(ones(3)), "integers", "float32"),
        (lambda: Tensor.rand(2, dtype="int32"), "float", "int32"),
        (lambda: Tensor.randn(2, dtype="bool"), "float", "bool"),
        (lambda: Tensor.randint(2, high=2.5), "integers", "2.5"),
        (lambda: Tensor.linspace(0, 1, 2, dtype=dtypes.bool), "bool"),
        (lambda: Tensor(np.ones(2, "datetime64[s]")), "datetime64", "float32"),
    ],
)
def test_wrong_dtype(case):
    assert isinstance(raises(DTypeError, *case), TypeError)


@pytest.mark.parametrize(
    "case",
    [
        (AttributeError, lambda: x.cast("float33"), "float33", "float32"),
        (AttributeError, lambda: x.sum(dtype="float33"), "float33", "float32"),
        (AttributeError, lambda: ones(2, dtype="float33"), "float33", "float32"),
        (OverflowError, lambda: Tensor.arange(129, dtype="int8"), "129", "int8"),
        (OverflowError, lambda: Tensor.arange(-1, 3, dtype="uint8"), "-1", "uint8"),
        (OverflowError, lambda: Tensor.arange(0.5, 300, dtype="uint8"), "300", "uint8"),
        (OverflowError, lambda: Tensor.arange(2**31 + 1), "2147483649", "int32"),
        (OverflowError, lambda: Tensor.randperm(300, dtype="uint8"), "300", "uint8"),
        (ValueError, lambda: Tensor.randint(2, low=5, high=3), "5", "3"),
        (ValueError, lambda: Tensor.uniform(2, low=5, high=3), "5", "3"),
        (ValueError, lambda: Tensor.normal(2, std=-1), "-1"),
        (ValueError, lambda: x.dropout(1.5), "1.5"),
        (ValueError, lambda: x.cross_entropy(x, label_smoothing=2), "2"),
        (TypeError, lambda: x.cat(x, 1), "dim="),
    ],
)
def test_other_kinds(case):
    raises(*case)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: a + b,
        lambda a, b: a @ b,
        lambda a, b: a.cat(b),
        lambda a, b: a.stack(b),
        lambda a, b: a.assign(b),
        lambda a, b: a[b.int()],
        lambda a, b: a[b > 0],
        lambda a, b: a.__setitem__(b.int(), 0),
        lambda a, b: a.__setitem__((0, b[0].int()), 0),
        lambda a, b: a.__setitem__(b > 0, 0),
        lambda a, b: a.__setitem__([0, 1], b),
        lambda a, b: a.gather(0, b.int()),
        lambda a, b: a.scatter(0, b.int(), a),
        lambda a, b: a.scatter(0, a.int(), b),
        lambda a, b: a.masked_select(b > 0, size=2),
        lambda a, b: Tensor.einsum("ij,jk", a, b),
        lambda a, b: a[None].conv2d(b[None]),
        lambda a, b: a.cross_entropy(b),
        lambda a, b: a.cross_entropy(b[0].int()),
        lambda a, b: a.nll_loss(b[0].int()),
        lambda a, b: a.binary_crossentropy(b),
    ],
)
def test_different_devices(call):
    a, b = (Tensor(np.ones((2, 2), np.float32), device) for device in ("CPU", "CPU:1"))
    raises(DeviceError, lambda: call(a, b), "different devices", "CPU:1")


def test_unknown_device():
    raises(DeviceError, lambda: ones(2, device="ABACUS"), "ABACUS", "CPU")


@pytest.mark.parametrize(
    "call", [lambda t: t[t > 0], lambda t: t.masked_select(t > 0), Tensor.nonzero]
)
def test_jit_refuses_a_size_that_depends_on_data(call):
    jitted = TinyJit(call)
    raises(JitError, lambda: [jitted(Tensor([1.0, -1.0])) for _ in range(3)], "depends on the data")
