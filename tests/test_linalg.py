"""Hard matrices, bad ones and large ones. `tensor/test_table.py` has the comparison with torch."""

import numpy as np
import pytest
import torch
from operations import positive, regular, x, z
from support import check, close, stored

from weftgrad import Context, Tensor, TinyJit, autocast, dtypes, grad, linalg, scan, vmap
from weftgrad.errors import ShapeError
from weftgrad.linalg import LinAlgError
from weftgrad.runtime.executable import Executable

RAISING = {
    "solve": lambda a, **options: linalg.solve(a, a.ones_like(), **options),
    "inv": linalg.inv,
    "cholesky": linalg.cholesky,
    "solve_triangular": lambda a, **options: linalg.solve_triangular(a, a, upper=True, **options),
}


def with_a_bad_one(n=5):
    a = positive(x(2, 3, n, n))
    a[1, 1, -2] = a[1, 1, :, -2] = 0
    return a


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("transform", [lambda f: f, TinyJit], ids=["plain", "jit"])
@pytest.mark.parametrize("n", [5, 70])
@pytest.mark.parametrize("name", RAISING)
def test_a_bad_matrix_raises_and_is_named(name, n, transform):
    function = transform(RAISING[name])
    for _ in range(3):
        assert np.isfinite(function(Tensor(positive(x(2, 3, n, n)))).numpy()).all()
    with pytest.raises(LinAlgError, match=rf"{name}: batch element 4 is .*, at .*test_linalg"):
        function(Tensor(with_a_bad_one(n))).numpy()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", RAISING)
def test_nan_can_be_asked_for_and_stays_in_its_matrix(name):
    is_nan = RAISING[name](Tensor(with_a_bad_one()), check_errors=False).isnan().numpy()
    check(is_nan.all((2, 3)), [[0, 0, 0], [0, 1, 0]])
    check(is_nan.any((2, 3)), [[0, 0, 0], [0, 1, 0]])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "transformed",
    [
        lambda a: vmap(linalg.inv)(a),
        lambda a: scan(lambda _, one: (None, linalg.inv(one)), None, a)[1],
        lambda a: grad(lambda a: linalg.inv(a).sum())(a),
    ],
)
def test_the_error_passes_through_transforms(transformed):
    with pytest.raises(LinAlgError, match="singular"):
        transformed(Tensor(with_a_bad_one()[1])).numpy()


def test_equal_rows_are_singular_and_have_a_determinants_gradient():
    a = x(6, 6)
    a[4] = a[1]
    with pytest.raises(LinAlgError, match="the matrix is singular"):
        linalg.inv(Tensor(a)).numpy()
    assert [y.item() for y in linalg.slogdet(Tensor(a))] == [0, -np.inf]
    minors = [
        [np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for j in range(6)] for i in range(6)
    ]
    close(grad(linalg.det)(Tensor(a)), minors * (-1.0) ** np.add.outer(range(6), range(6)))


def test_nan_in_gives_nan_out():
    a = positive(x(2, 4, 4))
    a[0, 2, 1] = np.nan
    for function in (linalg.det, linalg.eigvalsh, linalg.pinv):
        result = function(Tensor(a)).numpy()
        assert np.isnan(result[0]).all() and np.isfinite(result[1]).all()
    with pytest.raises(LinAlgError, match="element 0 is not positive definite"):
        linalg.cholesky(Tensor(a)).numpy()


@pytest.mark.slow
@pytest.mark.parametrize("n", [32, 33, 64, 257, 1030])
def test_residuals_are_as_small_as_rounding_allows(n):
    """For matrices that are far from well conditioned."""
    left, right = (np.linalg.qr(x(n, n, seed=i))[0] for i in (0, 1))
    a, b, limit = left * np.logspace(0, -5, n, dtype="f") @ right, x(n, 3), 2e-6
    solution = linalg.solve(Tensor(a), Tensor(b)).numpy()
    assert np.linalg.norm(a.astype("d") @ solution - b) < limit * np.linalg.norm(solution)
    square = left * np.logspace(0, -5, n, dtype="f") @ left.T
    lower = linalg.cholesky(Tensor(square)).numpy().astype("d")
    check(lower @ lower.T, square, atol=limit)
    check(linalg.slogdet(Tensor(a))[1], np.linalg.slogdet(a.astype("d"))[1], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [x, z])
def test_a_batch_that_is_factored_in_stages(kind):
    n = 390
    a = kind(2, n, n).astype(np.result_type(kind(1), "d"))
    square, b = a @ a.conj().mT + np.eye(n), kind(2, n, 2).astype(a.dtype)
    close(linalg.cholesky(Tensor(square)), np.linalg.cholesky(square))
    close(linalg.slogdet(Tensor(a))[0], np.linalg.slogdet(a)[0])
    by_b = grad(lambda b: linalg.solve(Tensor(a), b).real.sum())(Tensor(b))
    close(by_b, np.linalg.solve(a.conj().mT, np.ones_like(b)))
    a[1, :, -3] = 0
    with pytest.raises(LinAlgError, match="element 1 is singular"):
        linalg.solve(Tensor(a), Tensor(b)).numpy()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("dtype", ["f", "d", "D"])
@pytest.mark.parametrize("n", [2, 17, 50])
def test_eigenvectors_of_hard_matrices(n, dtype):
    basis = np.linalg.qr(z(n, n).astype("D") if dtype == "D" else x(n, n).astype("d"))[0]
    spectra = [np.zeros(n), np.ones(n), (-1.0) ** np.arange(n), np.logspace(0, -15, n), x(n) * 1e30]
    a = np.stack([basis * values @ basis.conj().T for values in spectra]).astype(dtype)
    values, vectors = (y.numpy() for y in linalg.eigh(Tensor(a)))
    scale, limit = np.abs(spectra).max(1, keepdims=True).clip(1), 500 * np.finfo(dtype).eps
    check(values / scale, np.sort(spectra) / scale, atol=limit)
    check(vectors.conj().mT @ vectors, np.broadcast_to(np.eye(n), a.shape), atol=limit)
    check((a @ vectors - vectors * values[:, None]) / scale[:, None], 0 * a, atol=limit)


@pytest.mark.slow
def test_a_device_without_float64():
    a = positive(x(2, 9, 9))
    with Context(DEV="EMU", EMU_TARGET="metal"):
        close(linalg.eigvalsh(Tensor(a)), np.linalg.eigvalsh(a))
        close(linalg.pinv(Tensor(a[:, :5])), np.linalg.pinv(a[:, :5]))


@pytest.mark.slow
def test_least_squares_without_full_rank():
    a, b = x(7, 2) @ x(2, 4), x(7)
    want = torch.linalg.lstsq(torch.tensor(a), torch.tensor(b), driver="gelsd")
    got = linalg.lstsq(Tensor(a), Tensor(b), driver="gelsd")
    assert got.rank.item() == linalg.matrix_rank(Tensor(a)).item() == 2
    close(got.solution, want.solution)
    close(got.singular_values, want.singular_values)
    close(got.residuals, [np.square(a @ want.solution.numpy() - b).sum()])
    close(linalg.pinv(Tensor(np.diag(np.float32([2, 1, 0.1]))), atol=0.5), np.diag([0.5, 1, 0]))


def test_a_pseudoinverse_has_a_gradient_where_singular_values_repeat():
    close(grad(lambda a: linalg.pinv(a).sum())(Tensor.eye(3)), -np.ones((3, 3)))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "function",
    [
        lambda m, a: m.inv(a),
        lambda m, a: m.det(a),
        lambda m, a: m.slogdet(a)[1],
        lambda m, a: m.cholesky(a @ a.mT),
        lambda m, a: m.eigvalsh(a + a.mT),
        lambda m, a: m.qr(a)[1],
        lambda m, a: m.pinv(a[:3]),
    ],
)
def test_second_derivatives(function):
    a, weights = regular(x(4, 4)).astype("d"), x(4, 4, seed=1).astype("d")

    def twice(take, m, a, weights):
        slope = take(lambda a: function(m, a).sin().sum())
        return take(lambda a: (slope(a) * weights).sum())(a)

    want = twice(torch.func.grad, torch.linalg, torch.tensor(a), torch.tensor(weights))
    check(twice(grad, linalg, Tensor(a), Tensor(weights)), want, rtol=1e-8, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("cholesky", 512), ("det", 512), ("svdvals", 80)])
def test_the_kernels_do_not_grow_with_the_matrix(name, size, monkeypatch):
    counts = []
    monkeypatch.setattr(
        Executable,
        "begin",
        lambda self, *_, begin=Executable.begin: counts.append(len(self.steps)) or begin(self, *_),
    )
    for n in (size, 3 * size):
        getattr(linalg, name)(stored(positive(x(n, n)))).realize()
    assert counts[1] < 1.3 * counts[0]  # A size may still decide whether a sum is split.


@pytest.mark.slow(sample=2)
@pytest.mark.parametrize("name", ["cholesky", "inv", "det", "qr"])
def test_the_size_may_be_symbolic(name):
    function = getattr(linalg, name)
    jitted = TinyJit(function)
    for n in (40, 50, 70, 45, 130, 64, 97):
        a = positive(x(n, n))
        want = getattr(torch.linalg, name)(torch.tensor(a))
        for got in (jitted(Tensor(a)), function(Tensor(a))):
            close(*((got[1], want[1]) if name == "qr" else (got, want)))
    assert jitted.replays >= 2


def test_empty_and_narrow_matrices():
    assert linalg.det(Tensor.zeros(2, 0, 0)).tolist() == [1, 1]
    assert linalg.inv(Tensor.zeros(0, 3, 3)).numpy().shape == (0, 3, 3)
    assert linalg.cholesky(Tensor.zeros(0, 0)).numpy().shape == (0, 0)
    assert linalg.solve(Tensor.eye(3), Tensor.zeros(3, 0)).numpy().shape == (3, 0)
    half = linalg.inv(Tensor([[0, 2], [4, 0]]).half())
    assert (half.dtype, half.tolist()) == (dtypes.float16, [[0, 0.25], [0.5, 0]])


def test_autocast_does_not_reach_inside():
    a = regular(x(40, 40))
    with autocast():
        close(grad(lambda a: linalg.slogdet(a)[1])(Tensor(a)), np.linalg.inv(a).T)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: linalg.inv(a), "square matrices"),
        (lambda a: linalg.det(a[0]), "at least two axes"),
        (lambda a: linalg.solve(a[:, :3], a.T), "sizes differ"),
        (lambda a: linalg.lstsq(a, a.T), "rows differ"),
        (lambda a: linalg.lstsq(a, a, driver="qr"), "gelsd"),
        (lambda a: linalg.eigh(a[:, :3], "X"), "UPLO"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(ShapeError, match=message):
        call(Tensor(x(3, 4)))
