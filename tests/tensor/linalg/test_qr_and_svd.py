"""QR, SVD and Newton-Schulz: their defining properties, and values and gradients against torch."""

import numpy as np
import pytest
import torch
from support import against_torch, check, close, normal

from weftgrad import Tensor, TinyJit, dtypes, jvp, vmap


def mirrored(x):
    return x.swapaxes(-1, -2)


def assert_orthonormal_columns(x, tolerance):
    identity = np.broadcast_to(np.eye(x.shape[-1]), (*x.shape[:-2], x.shape[-1], x.shape[-1]))
    check(mirrored(x) @ x, identity, atol=tolerance)


def difficult(rows, columns):
    """A batch: plain, low rank, all ones, zero, identity, graded, repeated columns, huge, tiny."""
    a, count = normal(rows, columns), min(rows, columns)
    low_rank = normal(rows, 2) @ normal(2, columns)
    graded = a * np.logspace(0, -12, columns)
    simple = np.ones_like(a), np.zeros_like(a), np.eye(rows, columns)
    repeated = a[:, np.arange(columns) % max(count // 2, 1)]
    return np.stack([a, low_rank, *simple, graded, repeated, a * 1e30, a * 1e-30]).astype("f")


MATRICES = [
    difficult(7, 7),
    difficult(9, 4),
    difficult(3, 6),
    normal(2, 1, 3, 1),
    normal(1, 1),
    normal(0, 3),
    normal(0, 2, 2),
    normal(6, 5, dtype=np.float64) * 1e200,
]


def scale_and_tolerance(a):
    largest = abs(a).max((-2, -1), keepdims=True, initial=0)
    return np.where(largest > 0, largest, 1), 50 * np.finfo(a.dtype).eps


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("a", MATRICES, ids=lambda a: str(a.shape))
def test_qr(a):
    q, r = Tensor(a).qr()
    q, r = q.realize(r).numpy(), r.numpy()
    scale, tolerance = scale_and_tolerance(a)
    assert (q.dtype, q.shape[-1], r.shape) == (a.dtype, a.shape[-2], a.shape)
    assert_orthonormal_columns(q, tolerance)
    check(r, np.triu(r))
    check(q @ (r / scale), a / scale, atol=tolerance)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("a", MATRICES, ids=lambda a: str(a.shape))
def test_svd(a):
    factors = Tensor(a).svd()
    Tensor.realize(*factors)
    u, s, vh = (factor.numpy() for factor in factors)
    (scale, tolerance), count = scale_and_tolerance(a), min(a.shape[-2:])
    for got, want in zip((u, s, vh), np.linalg.svd(a), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert_orthonormal_columns(u, tolerance)
    assert_orthonormal_columns(vh, tolerance)
    assert (np.diff(s) <= 0).all()
    s = s / scale[..., 0]
    check(s, np.linalg.svd(a / scale)[1], atol=tolerance)
    check((u[..., :count] * s[..., None, :]) @ vh[..., :count, :], a / scale, atol=tolerance)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("a", [normal(2, 5, 3), normal(3, 4), np.triu(normal(3, 3))])
def test_gradient_of_qr(a):
    def both(q, r):
        return (q * q) @ (r * r)  # A column's sign is a matter of convention.

    against_torch(lambda x: both(*x.qr("reduced")), lambda x: both(*torch.linalg.qr(x)), a)


def test_gradient_of_svd():
    def mixed(u, s, vh):
        return (u * s[..., None, :].sqrt()) @ vh + (u * u) @ (vh * vh)

    against_torch(
        lambda x: mixed(*x.svd(full_matrices=False)),
        lambda x: mixed(*torch.linalg.svd(x, full_matrices=False)),
        normal(2, 3, 4),
    )


def test_gradient_of_singular_values_that_repeat_or_vanish():
    x = Tensor(np.diag(np.array([2, 2, 0], np.float32)))
    close(x.svd()[1].sum().gradient(x)[0], np.diag([1, 1, 0]))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("transform", [lambda f: f, TinyJit, vmap], ids=["plain", "jit", "vmap"])
def test_a_gradient_through_the_vectors_of_a_repeated_value_is_nan(transform):
    def projection(x, column):
        u, _, vh = x.svd()
        return (u[..., column, None] * vh[..., None, column, :]).sum()

    def slopes(x):
        return [projection(x, column).gradient(x)[0] for column in (0, 1)]

    alone, repeated = transform(slopes)(Tensor(np.diag(np.float32([3, 1, 1]))[None]))
    close(alone[0], [[0, 0.5, 0.5], [0.5, 0, 0], [0.5, 0, 0]])
    assert np.isnan(repeated.numpy()).any()


@pytest.mark.slow
def test_clustered_singular_values_converge():
    values = np.stack([1 + np.logspace(0, -14, 30), 2 - np.arange(30) // 15] * 4)
    left, right = (np.linalg.qr(normal(8, 30, 30, seed=i, dtype=np.float64))[0] for i in (0, 1))
    found = vmap(lambda x: x.svd()[1])(Tensor(left * values[:, None] @ right))
    check(found, values, atol=1e-11)


@pytest.mark.slow
def test_second_derivative_of_singular_values():
    a = normal(3, 2)
    x, t = Tensor(a), torch.tensor(a, requires_grad=True)
    (slope,) = x.svd()[1][0].gradient(x)
    (theirs,) = torch.autograd.grad(torch.linalg.svdvals(t)[0], t, create_graph=True)
    close(slope[0, 1].gradient(x)[0], torch.autograd.grad(theirs[0, 1], t)[0])


def test_svd_in_a_jitted_function():
    values = TinyJit(lambda x: x.svd()[1])
    for seed in range(4):
        a = normal(4, 3, seed=seed)
        close(values(Tensor(a)), np.linalg.svd(a)[1])


def test_svd_under_vmap():
    a = normal(2, 3, 3)
    close(vmap(lambda x: x.svd()[1])(Tensor(a)), np.linalg.svd(a)[1])


def test_too_few_sweeps_give_nan_and_not_a_rough_answer(monkeypatch):
    monkeypatch.setattr("weftgrad.tensor.linalg.jacobi.MOST_SWEEPS", 1)
    assert all(np.isnan(x.numpy()).all() for x in Tensor(normal(7, 7)).svd()[1:])


def test_other_dtypes():
    x = Tensor([[3, 0], [4, 0]])
    assert {factor.dtype for factor in x.qr()} == {dtypes.float32}
    assert {factor.dtype for factor in x.half().svd()} == {dtypes.float16}
    check(x.svd()[1], [5, 0])


@pytest.mark.slow
def test_nan_stays_in_its_own_matrix():
    a = normal(2, 3, 3)
    a[0, 1, 1] = np.nan
    values = Tensor(a).svd()[1].numpy()
    assert np.isnan(values[0]).all()
    close(values[1], np.linalg.svd(a[1])[1])


@pytest.mark.parametrize(
    ("shape", "params"),
    [((4, 7), (3.4445, -4.775, 2.0315)), ((2, 6, 3), (1.5, -0.5)), ((3, 3), (0.9,))],
)
def test_newton_schulz_applies_its_polynomial_to_the_singular_values(shape, params):
    def reference(x):
        u, s, vh = torch.linalg.svd(x, full_matrices=False)
        s = s / (s.norm(dim=-1, keepdim=True) + 1e-7)
        for _ in range(3):
            s = sum(factor * s ** (2 * i + 1) for i, factor in enumerate(params))
        return (u * s[..., None, :]) @ vh

    against_torch(lambda x: x.newton_schulz(3, params), reference, normal(*shape))
    check(Tensor.zeros(shape).newton_schulz(1, params), np.zeros(shape))


@pytest.mark.slow
@pytest.mark.parametrize("factor", [lambda x: x.qr()[0], lambda x: x.svd()[0]], ids=["qr", "svd"])
@pytest.mark.parametrize("dtype", ["d", "D"])
def test_the_extra_columns_of_a_complete_factor_have_their_true_derivative(factor, dtype):
    """torch has none, so this takes differences. The phases of U's first columns are arbitrary."""
    a, step = (normal(5, 2, seed=i) + 1j * normal(5, 2, seed=i + 2) for i in (0, 1))
    a, step = (x.astype("D") if dtype == "D" else x.real.astype("d") for x in (a, step))

    def rest(x):
        columns = factor(x)[:, 2:]
        return columns if dtype == "d" else columns @ columns.mH

    change = (rest(Tensor(a + 1e-6 * step)) - rest(Tensor(a - 1e-6 * step))) / 2e-6
    check(jvp(rest, (Tensor(a),), (Tensor(step),))[1], change.numpy(), atol=1e-7)
