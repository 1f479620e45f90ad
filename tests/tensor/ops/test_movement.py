"""Each method that moves elements against torch, and which of them share their Storage."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import against_torch, check, normal, stored

from weftgrad import Context, Tensor, dtypes

NAN, INF = float("nan"), float("inf")


def joined(parts):
    """Several results as one, with their shapes checked through the different weights."""
    flat = [part.flatten() * (i + part.ndim + part.shape[0]) for i, part in enumerate(parts)]
    return Tensor.cat(*flat) if isinstance(flat[0], Tensor) else torch.cat(flat)


SAME_IN_TORCH = [
    ((2, 3, 4), lambda x: x.reshape(-1, 6).view((3, 2, -1))),
    ((), lambda x: x.reshape(1, 1).reshape([]).permute(()).flip(()).squeeze(-1).flatten()),
    ((0, 6), lambda x: x.unflatten(1, (2, -1)).flatten(1).T),
    ((3, 1, 4, 1), lambda x: x.squeeze(1).squeeze(0).unsqueeze(-2).squeeze()),
    ((2, 12, 3), lambda x: x.unflatten(-2, (3, -1, 2)).transpose(0, -1).flatten(1, 3)),
    ((3, 1), lambda x: x.expand(2, -1, 5)),
    ((3, 1), lambda x: x.expand(3, 0)),
    ((2, 3), lambda x: x.repeat(2, 1, 3)),
    ((2, 3), lambda x: x.repeat((2, 0, 1))),
    ((), lambda x: x.repeat(3, 2).repeat_interleave(2)),
    ((2, 3), lambda x: x.repeat_interleave(3, dim=-2)),
    ((3, 5), lambda x: x.roll(7)),
    ((3, 5), lambda x: x.roll((-1, 2, 1), (0, -1, 1))),
    ((2, 0, 3), lambda x: x.roll(1).roll(2, 1)),
    ((), lambda x: x.roll(1)),
    ((3, 8), lambda x: x.unfold(-1, 3, 2)),
    ((3, 3), lambda x: x.unfold(1, 0, 2)),
    ((), lambda x: x.unfold(0, 1, 1)),
    ((7, 2), lambda x: joined(x.split(3))),
    ((2, 7), lambda x: joined(x.split([2, 0, 5], dim=-1))),
    ((13,), lambda x: joined(x.chunk(6))),
    ((0, 2), lambda x: joined([*x.chunk(3), *x.split(2), *x.split(0)])),
    ((4,), lambda x: x.diag()),
    ((3,), lambda x: x.diag(2) + x.diag(-2)),
    ((0,), lambda x: x.diag(1)),
    ((3, 5), lambda x: x.diag(1)),
    ((3, 4, 5), lambda x: x.diagonal(-1, 2, 0)),
    ((3, 4), lambda x: x.diagonal(4)),
    ((2, 3, 5), lambda x: x.triu(1) - x.tril(-1) * 2),
    ((5, 3), lambda x: x.triu(-(2**40)) + x.tril() + x.triu(9)),
    ((5, 0, 3), lambda x: x.tril()),
]


@pytest.mark.parametrize(("shape", "move"), SAME_IN_TORCH)
def test_like_torch(shape, move):
    against_torch(move, None, normal(*shape))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: x.reshape(shape=(None, -1)), lambda x: x.flatten(1)),
        (lambda x: x.permute(order=(2, 0, 1)).transpose(), lambda x: x.permute(0, 2, 1)),
        (lambda x: x.flip(axis=1).flip(0, -1), lambda x: x.flip(0, 1, 2)),
        (lambda x: x.shrink((None, (1, 3), (2, 2))), lambda x: x[:, 1:3, 2:2]),
        (lambda x: x.shrink_to(1, None, 3).pad_to(1, 4, None), lambda x: x[:1, :, :3]),
        (lambda x: x.pad_to((3, None, 7)), lambda x: F.pad(x, (0, 1, 0, 0, 0, 1))),
        (lambda x: x.pad((None, (1, -2), (0, 3))), lambda x: F.pad(x, (0, 3, 1, -2))),
        (lambda x: x.rearrange("a b c -> c (b a)"), lambda x: x.permute(2, 1, 0).flatten(1)),
        (lambda x: x.rearrange("... (p q) -> q 1 (...) p", q=2),
         lambda x: x.reshape(1, 8, 3, 2).permute(3, 0, 1, 2)),
        (lambda x: x[:1].rearrange("() b ... -> ... b ()", b=4), lambda x: x[:1].permute(2, 1, 0)),
        (lambda x: x.rearrange("a b c ... -> (a ... b c)"), lambda x: x.flatten()),
    ],
)  # fmt: skip
def test_forms_that_torch_spells_otherwise(ours, theirs):
    against_torch(ours, theirs, normal(2, 4, 6))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 4, 3, 0), (-1, 2, 2, -1), (3, -2, -1, -2)])
def test_pad(mode, padding):
    options = {"mode": mode} | ({"value": 2.5} if mode == "constant" else {})
    ours, theirs = (lambda x: x.pad(padding, **options)), (lambda x: F.pad(x, padding, **options))
    against_torch(ours, theirs, normal(2, 4, 5))


def test_pad_widens_integers_only_for_a_fraction():
    x = Tensor([1, 2], dtype="int8")
    assert (x.pad((1, 0)).dtype, x.pad((1, 0), value=-3).tolist()) == (dtypes.int8, [-3, 1, 2])
    check(x.pad((0, 1), value=0.5), [1, 2, 0.5])
    check(x.pad((0, 1), value=-INF), [1, 2, -INF])


@pytest.mark.parametrize("dim", [0, -1])
def test_joining(dim):
    arrays = normal(3, 3), normal(3, 3, seed=1), normal(3, 3).astype(np.float64)
    against_torch(lambda *x: Tensor.cat(*x, dim=dim), lambda *x: torch.cat(x, dim), *arrays)
    against_torch(lambda *x: Tensor.stack(x, dim=dim), lambda *x: torch.stack(x, dim), *arrays)


def test_joining_scalars_and_empty_tensors():
    check(Tensor(1).stack(Tensor(2.5)), [1, 2.5])
    check(Tensor.ones(0, 2).cat(Tensor([[1, 2]]), Tensor.ones(0, 2)), [[1, 2]])
    check(Tensor.ones(0, 2).cat(Tensor.ones(0, 3), dim=1), np.ones((0, 5)))


@pytest.mark.parametrize("indexing", ["ij", "xy"])
@pytest.mark.parametrize("shapes", [[(3,)], [(2,), (), (4,)], [(2,), (3,)]])
def test_meshgrid(shapes, indexing):
    against_torch(
        lambda *x: Tensor.stack(Tensor.meshgrid(*x, indexing=indexing)),
        lambda *x: torch.stack(torch.meshgrid(*x, indexing=indexing)),
        *(normal(*shape) for shape in shapes),
    )


FILLING = [
    lambda x: x.pad(((1, 0), (2, 1))),
    lambda x: x.pad_to(4, 5).T.flatten()[::2],
    lambda x: x.triu(),
    lambda x: x[0].diag(),
    lambda x: x[Tensor([1, 7])],
    lambda x: x.masked_select(x > 1, size=8),
    lambda x: x[None].avg_pool2d(2, padding=1),
    lambda x: x[None, None].conv2d(Tensor.ones(1, 1, 2, 2), padding=1),
]


@pytest.mark.parametrize("fill", FILLING)
@Context(CHECK=0)
def test_filled_places_do_not_pass_through_earlier_operations(fill):
    def dangerous_at_zero(x):
        return x.reciprocal() + x.log() + x.exp()

    a = np.array([[0.5, 2, 4], [3, 0.25, 1]], np.float32)
    want = fill(dangerous_at_zero(stored(a)).realize()).numpy()
    assert np.isfinite(want).all()
    check(fill(dangerous_at_zero(stored(a))), want, rtol=1e-6)


def test_triangles_and_diagonals_do_not_multiply_by_zero():
    x = stored(np.array([[1, NAN], [INF, 2]], np.float32))
    check(x.triu(), [[1, NAN], [0, 2]])
    check(x.tril(), [[1, 0], [INF, 2]])
    check(x[1].diag(), [[INF, 0], [0, 2]])
    check((x > 1).tril(), [[False, False], [True, True]])


ZEROS = Tensor([[0, 0], [0, 0]])

VIEWS = """
x.reshape(4); x.reshape(2, 2); x.view(-1); x.T; x.permute(0, 1); x.transpose(0, 0); x.flip(0)
x.flip(()); x.squeeze(); x.unsqueeze(0); x.flatten(); x.flatten(1); x.unflatten(0, (1, 2))
x.expand(2, 2); x.expand(1, 2, 2); x.shrink((None, None)); x.shrink_to(1, 2); x.split(2)[0]
x.chunk(2)[1]; x.unfold(0, 1, 1); x.diagonal(); x.rearrange("a b -> b a"); x[0]; x[:]; x[...]
x[()]; x[None]; x[::-1, 1]; x.detach(); next(iter(x))
"""

# Most of these leave every value as it is, which is when a shortcut would be tempting.
COPIES = """
x.pad((0, 0)); x.pad((-1, 0)); x.pad((0, 0), "reflect"); x.pad((0, -1), "circular"); x.pad_to(2, 2)
x.repeat(1, 1); x.repeat_interleave(1, 0); x.roll(0); x.roll(2, 0); x.cat(); x.stack(); x.diag()
x[0].meshgrid()[0]; x.triu(-5); x.tril(5); x[[0, 1]]; x[Tensor(0)]; x[True]; x[x > 0]
x.gather(0, ZEROS); x.scatter(0, ZEROS[:0], 0); x.masked_select(x > 0); x.sum(()); x.prod(())
x.max(()); x.mean(()); x[None].min(0); Tensor.einsum("ij", x); Tensor.einsum("ii->i", x)
x.max_pool2d(1); x.avg_pool2d(1); x.interpolate((2, 2)); x.interpolate((2,), "nearest")
x.dropout(0); x.dropout(); x.zeros_like(); x.const_like(1); x.norm(1, ())
"""


def expressions(text):
    return [part.strip() for part in text.strip().replace("\n", ";").split(";")]


@pytest.mark.parametrize("expression", expressions(VIEWS) + expressions(COPIES))
def test_only_views_share_their_storage(expression):
    is_view, a = expression in expressions(VIEWS), np.array([[1, 2], [3, 4]], np.float32)

    def made():
        x = stored(a)
        return x, eval(expression, {"x": x, "Tensor": Tensor, "ZEROS": ZEROS})

    x, y = made()
    assert y is not x
    before = y.numpy()
    x.assign(Tensor(-a))
    check(y, -before if is_view else before)

    x, y = made()
    y.assign(Tensor(np.zeros_like(before))).realize()
    assert np.array_equal(x.numpy(), a) != is_view
