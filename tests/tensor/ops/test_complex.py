"""What is particular to complex tensors. `test_table.py` has their values and gradients."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from operations import z
from support import check, close, kernels_for, stored

from weftgrad import Tensor, TinyJit, cond, dtypes, from_dlpack, grad, jvp, nn, scan
from weftgrad.errors import DTypeError, GradientError, WeftgradError

METHODS = [
    name
    for name, method in inspect.getmembers(Tensor, inspect.isfunction)
    if name[0] != "_" and name[-1] != "_" and "self" in inspect.signature(method).parameters
]
# These give no numbers, or arbitrary ones, or differ from torch's on purpose.
UNCOMPARED = """numel size nbytes element_size empty_like rand_like randn_like qr svd view dropout
    rearrange"""


@pytest.mark.slow(keep=15)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [x for x in METHODS if x not in UNCOMPARED.split()])
def test_no_method_ignores_the_imaginary_part(name):
    """With up to two operands, each refuses them, or gives what torch gives if that takes them."""
    arrays = z(4, 4), z(4, 4, seed=1)
    for count in (1, 2):
        try:
            got = getattr(Tensor, name)(*map(Tensor, arrays[:count]))
        except (WeftgradError, TypeError, ValueError):
            continue
        if not isinstance(got, Tensor):
            continue
        real = getattr(Tensor, name)(*(Tensor(x.real.astype("F")) for x in arrays[:count]))
        got, real = got.numpy(), real.numpy()
        assert (
            got.dtype == bool
            or got.std() == 0
            or not np.array_equal(got, real)
            or name == "nonzero"
        )
        try:
            want = getattr(torch.Tensor, name)(*map(torch.tensor, arrays[:count]))
        except (AttributeError, RuntimeError, TypeError):
            continue
        close(got, torch.as_tensor(want).resolve_conj())


def test_promotion():
    single, double = Tensor([1j]), Tensor([1j], dtype="complex128")
    narrow = [single * Tensor.ones(1, dtype=x) for x in ("bool", "int64", "half", "float")]
    assert {x.dtype for x in (*narrow, Tensor([2]) * 1j, Tensor(0.5) * 1j)} == {dtypes.complex64}
    wide = single + double, single * Tensor.ones(1).double(), Tensor.ones(1).double() + 0.1j
    assert [x.item() for x in wide] == [2j, 1j, 1 + 0.1j]
    assert {x.dtype for x in wide} == {dtypes.complex128}
    assert (double.abs().dtype, single.var(correction=0).dtype) == (dtypes.float64, dtypes.float32)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.float(),
        lambda x: x < 1,
        lambda x: x.max(),
        lambda x: x.sort(),
        lambda x: x.floor(),
        lambda x: x.bitcast("uint64"),
        lambda x: x.real.assign(x),
        lambda x: x.real.__iadd__(x),
        lambda x: Tensor(1j, dtype="float32"),
        lambda x: Tensor([1j], dtype="int32"),
        lambda x: Tensor(x.numpy(), dtype="float32"),
    ],
)
def test_nothing_drops_the_imaginary_part_in_silence(call):
    with pytest.raises(DTypeError, match="complex"):
        call(Tensor([1 + 2j]))


def test_a_loss_must_be_real():
    with pytest.raises(GradientError, match="must be real"):
        Tensor([1j]).sum().backward()


def test_extreme_values():
    big, small = stored(np.complex64([3e30 + 4e30j])), stored(np.complex64([3e-30 + 4e-30j]))
    check(big.abs().cat(small.abs()), np.float32([5e30, 5e-30]), rtol=1e-6)
    check((big / big).cat(small / small), np.complex64([1, 1]), atol=1e-6)
    cut = stored(np.complex64([complex(-4, 0.0), complex(-4, -0.0), 0]))
    check(cut.sqrt(), np.complex64([2j, -2j, 0]))
    check(grad(lambda x: x.abs().sum())(cut), np.complex64([-1, -1, 0]))
    check(cut ** Tensor([0j, 0, 2]), np.complex64([1, 1, 0]))
    odd = Tensor([complex(1, np.inf), complex(np.nan, 1), 1j])
    flags = [x.tolist() for x in (odd.isinf(), odd.isnan(), odd.isfinite())]
    assert flags == np.eye(3, dtype=bool).tolist()


def test_parts_are_views():
    x = Tensor([1 + 2j, 3 + 4j])
    pairs, before = x.view_as_real(), x + 0
    x.real += 1
    x.imag[0] = 7
    pairs[1, 1] = 9
    x[:1].real = 5
    assert (x.tolist(), pairs.tolist()) == ([5 + 7j, 4 + 9j], [[5, 7], [4, 9]])
    assert before.tolist() == [1 + 2j, 3 + 4j]
    weight = Tensor([[1.0, 2.0]])
    view = weight.view_as_complex()
    weight *= 2
    view *= 1j
    assert (view.tolist(), weight.tolist()) == ([-4 + 2j], [[-4, 2]])


def test_arithmetic_is_one_kernel_and_a_small_write_stays_small():
    a, b = stored(z(5, 99)), stored(z(5, 99, seed=1))
    assert kernels_for(a * b.conj() + 1) == 1
    a[2, 3] = 1j
    assert kernels_for(a) == 1


def test_a_number_that_changes_between_calls():
    x = stored(z(7))
    for factor in (1j, 2 - 1j, 0.5j, 3):
        close(x * factor, z(7) * factor)


def test_loops_branches_and_forward_derivatives():
    def power(w):
        last, _ = scan(lambda carry, _: (carry * w, None), w.ones_like(), length=5)
        return cond(w.abs().sum() > 0, lambda: last, lambda: -last)

    w, step = z(3), z(3, seed=1)
    value, change = jvp(power, (Tensor(w),), (Tensor(step),))
    close(value, w**5)
    close(change, 5 * w**4 * step)


def test_sharing_saving_and_pickling(tmp_path):
    array = z(3)
    x = from_dlpack(array)
    real = x.real
    doubled = real * 2
    x *= 1j
    check(array, z(3) * 1j)
    array[:] = 2j + 1
    assert (real.tolist(), torch.from_dlpack(x).tolist()) == ([1] * 3, [1 + 2j] * 3)
    check(np.from_dlpack(x.imag), [2] * 3)
    check(doubled, z(3).real * 2)
    nn.state.safe_save({"x": x}, path := tmp_path / "x.safetensors")
    check(nn.state.safe_load(path)["x"], array)
    check(pickle.loads(pickle.dumps(x.cdouble())), array)
    with pytest.raises(DTypeError, match="view_as_real"):
        nn.state.safe_save({"x": x.cdouble()}, path)


def test_normal_numbers_have_a_variance_of_one():
    x = Tensor.randn(20_000, dtype="complex64")
    check(x.view_as_real().var(0), [0.5, 0.5], atol=0.02)
    assert abs((x.real * x.imag).mean().item()) < 0.02


def test_adam_trains_a_complex_weight_as_torch_does():
    ours, theirs = Tensor(z(3, 2)), torch.tensor(z(3, 2), requires_grad=True)

    def stepper(weight, optimizer):
        def step():
            optimizer.zero_grad()
            (weight * weight - 1j).abs().sum().backward()
            optimizer.step()

        return step

    steps = (
        TinyJit(stepper(ours, nn.optim.Adam([ours], 0.1))),
        stepper(theirs, torch.optim.Adam([theirs], 0.1)),
    )
    with Tensor.train():
        for step in steps * 4:
            step()
    close(ours, theirs)
