"""Losses against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, normal

from weftgrad import Context, Tensor
from weftgrad.errors import ShapeError

NAN, INF = float("nan"), float("inf")


def labels_for(shape):
    classes = shape[min(1, len(shape) - 1)]
    batch = shape[:1] + shape[2:] if len(shape) > 1 else ()
    return np.asarray(np.random.default_rng(0).integers(0, classes, batch))


def chances(*shape, seed=0):
    return np.asarray(1 / (1 + np.exp(normal(*shape, seed=seed))))


def compare(name, theirs, *arrays, gradients=True, **options):
    against_torch(
        lambda *x: getattr(Tensor, name)(*x, **options),
        lambda *x: theirs(*x, **options),
        *arrays,
        gradients=gradients,
    )


CASES = [((9, 5), "mean"), ((3, 4, 2, 5), "none"), ((7,), "sum"), ((0, 3), "mean")]


@pytest.mark.parametrize(("shape", "reduction"), CASES)
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_cross_entropy(shape, reduction, smoothing):
    options = {"reduction": reduction, "label_smoothing": smoothing}
    for target in (labels_for(shape), chances(*shape, seed=1)):
        compare("cross_entropy", F.cross_entropy, normal(*shape), target, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_sparse_categorical_crossentropy(reduction):
    options = {"ignore_index": 2, "label_smoothing": 0.1, "reduction": reduction}
    compare(
        "sparse_categorical_crossentropy",
        lambda x, y, **rest: F.cross_entropy(x.transpose(1, 2), y, **rest),
        *(normal(3, 6, 4), labels_for((3, 4, 6))),
        **options,
    )


@pytest.mark.parametrize(("shape", "reduction"), CASES)
def test_nll_loss(shape, reduction):
    x, labels = normal(*shape), labels_for(shape)
    weight = chances(shape[min(1, len(shape) - 1)])
    compare("nll_loss", F.nll_loss, x, labels, reduction=reduction)
    against_torch(
        lambda x, y: x.nll_loss(y, Tensor(weight), 1, reduction),
        lambda x, y: F.nll_loss(x, y, torch.tensor(weight), ignore_index=1, reduction=reduction),
        *(x, labels),
    )


@pytest.mark.parametrize(("shape", "reduction"), [*CASES, ((), "mean")])
def test_binary_losses(shape, reduction):
    target, weight = chances(*shape, seed=1), chances(*shape[-1:]) * 3
    compare(
        "binary_crossentropy", F.binary_cross_entropy, chances(*shape), target, reduction=reduction
    )
    against_torch(
        lambda x, y: x.binary_crossentropy_logits(y, reduction, Tensor(weight)),
        lambda x, y: F.binary_cross_entropy_with_logits(
            x, y, reduction=reduction, pos_weight=torch.tensor(weight)
        ),
        *(np.asarray(normal(*shape) * 3), target),
    )


def test_binary_losses_at_the_extremes():
    target = np.repeat(np.array([0, 0.5, 1], np.float32), 5)
    logits = np.tile(np.array([-1e4, -30, 0, 30, NAN], np.float32), 3)
    theirs = F.binary_cross_entropy_with_logits
    compare("binary_crossentropy_logits", theirs, logits, target, reduction="none")

    p = np.tile(np.array([0, 1e-30, 1e-9, 0.5, 1], np.float32), 3)
    x = Tensor(p)
    losses = x.binary_crossentropy(Tensor(target), "none")
    want = F.binary_cross_entropy(torch.tensor(p), torch.tensor(target), reduction="none")
    check(losses, want, rtol=1e-6)
    assert np.isfinite(losses.sum().gradient(x)[0].numpy()).all()
    assert np.isnan(Tensor([NAN]).binary_crossentropy(Tensor([1])).item())


@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_special_values_at_every_position(name):
    """They count at the label, and for a softmax elsewhere too, but never in an ignored row."""
    rows = np.concatenate([np.where(np.eye(19), v, normal(19)) for v in (NAN, INF, -INF)])
    labels = np.repeat([0, 18, 5], len(rows))
    arrays = np.tile(rows, (3, 1)).astype(np.float32), labels
    compare(name, getattr(F, name), *arrays, gradients=False, reduction="none", ignore_index=5)


@Context(CHECK=0)
def test_unchecked_ignored_and_out_of_range_labels():
    x = Tensor(normal(2, 3))
    assert np.isnan(x.sparse_categorical_crossentropy(Tensor([-1, -1])).item())
    for loss in (x.cross_entropy, x.nll_loss):
        check(loss(Tensor([3, -2]), reduction="none"), [0, 0])
    wide = Tensor(normal(1, 300))  # 255 is not -1, though they have the same eight bits.
    got = wide.sparse_categorical_crossentropy(Tensor([255], dtype="uint8"))
    check(got, -wide.log_softmax().numpy()[0, 255], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_accumulate_in_float32(dtype):
    x = Tensor.full((70_000, 2), -2.0, dtype).contiguous()
    labels, halves = Tensor.zeros(70_000, dtype="int32"), x.full_like(0.5)
    losses = [
        (x.cross_entropy(labels), np.log(2)),
        (x.cross_entropy(halves), np.log(2)),
        (x.nll_loss(labels, halves[0]), 2),
        (halves.binary_crossentropy(halves), np.log(2)),
        (x.binary_crossentropy_logits(halves), np.logaddexp(-1, 1)),
    ]
    for got, want in losses:
        assert got.dtype is x.dtype
        check(got, want, rtol=2.0**-x.dtype.mantissa)


@Context(CHECK=0)
def test_unchecked_label_out_of_range_adds_nothing_with_smoothing_either():
    x, options = normal(3, 4), {"label_smoothing": 0.1, "reduction": "none"}
    want = F.cross_entropy(torch.tensor(x), torch.tensor([-100, 3, -100]), **options)
    check(Tensor(x).cross_entropy(Tensor([4, 3, -2]), **options), want, rtol=1e-6)


def test_ctc_of_a_target_that_cannot_fit_and_of_bad_ones():
    log_p, targets = Tensor(normal(3, 2, 4)).log_softmax(), Tensor([[1, 1, 1], [2, 9, 9]])
    losses = log_p.ctc_loss(targets, (3, 3), (3, 1), reduction="none").tolist()
    assert losses[0] == np.inf and np.isfinite(losses[1])
    assert log_p[:, 1].ctc_loss(targets[1, :1], 3, 1).item() == pytest.approx(losses[1])
    for frames, lengths, message in [
        ((3, 4), (1, 1), "input length of 4"),
        ((3, 3), (1, 4), "length of target 1"),
        ((3, 3), (1, 2), "class index 9"),
        ((3,), (1, 1), "do not fit"),
    ]:
        with pytest.raises(ShapeError, match=message):
            log_p.ctc_loss(targets, frames, lengths).item()


def test_a_regression_target_is_never_broadcast_against_the_input():
    for name in ("mse_loss", "l1_loss", "huber_loss", "kl_div"):
        with pytest.raises(ShapeError, match="do not fit"):
            getattr(Tensor.ones(3, 1), name)(Tensor.ones(3))


def test_a_target_of_zero_adds_nothing_to_a_divergence():
    assert Tensor([-1.0, -np.inf]).kl_div(Tensor([1.0, 0.0]), "sum").item() == 1
