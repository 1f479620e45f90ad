"""DLPack and raw addresses: both sides see one memory, and nothing else changes with it."""

import copy
import gc

import numpy as np
import pytest
import torch
from support import check, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, dtypes, from_dlpack, grad, nn, vmap
from weftgrad.errors import DeviceError, DTypeError

A = np.arange(12, dtype=np.float32).reshape(3, 4)
TORCH_NAMES = {"fp8e4m3": "float8_e4m3fn", "fp8e5m2": "float8_e5m2"}


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_every_dtype_goes_both_ways_at_one_address(dtype):
    name = TORCH_NAMES.get(dtype.name, dtype.name.replace("fp8", "float8_"))
    theirs = torch.tensor([0.0, 1, 1]).to(getattr(torch, name))
    ours = from_dlpack(theirs)
    assert ours.dtype == dtype
    check(ours.float(), [0, 1, 1])
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.data_ptr()) == (theirs.dtype, theirs.data_ptr())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1, 1)])
def test_scalars_and_empty_tensors(shape):
    check(np.from_dlpack(Tensor.ones(shape)), np.ones(shape))
    check(from_dlpack(np.ones(shape)) + 1, np.full(shape, 2))


def imported():
    array = A.copy()
    return from_dlpack(array), array


def exported():
    tensor = Tensor(A)
    return tensor, torch.from_dlpack(tensor).numpy()


def from_blob():
    array = A.copy()
    return Tensor.from_blob(array.ctypes.data, (3, 4)), array


@pytest.mark.parametrize("make", [imported, exported, from_blob])
def test_writes_show_on_both_sides_and_copies_stay_apart(make):
    tensor, array = make()
    copies = [tensor.clone().realize(), tensor.contiguous().realize()]
    array += 1
    check(tensor * 1, A + 1)
    pending = tensor * 2
    tensor[0] = 0
    tensor.realize()
    check(array[0], np.zeros(4))
    tensor.assign(source := stored(A * 3)).realize()
    check(array, A * 3)
    array[:] = 7
    check(pending, (A + 1) * 2)
    check(source, A * 3)
    for kept in copies:
        check(kept, A)


@pytest.mark.parametrize("make", [imported, exported])
def test_a_jitted_function_reads_and_writes_shared_memory(make):
    tensor, array = make()
    double = TinyJit(lambda: tensor.assign(tensor * 2))
    results = []
    for i in range(5):
        array[:] = i
        results.append(double())
        check(array, np.full((3, 4), 2 * i))
    assert [result.max().item() for result in results] == [0, 2, 4, 6, 8]


def read_only():
    view = (array := A.copy()).view()
    view.flags.writeable = False
    return from_dlpack(view), array


USES = [
    lambda x: x * 2,
    lambda x: 2 - x.T[1:],
    lambda x: Tensor(A) + x,
    lambda x: x @ x.T,
    lambda x: x.softmax(1),
    lambda x: x[Tensor([2, 0])],
    lambda x: x[0].expand(5, 4).pad(((1, 0), (0, 0))),
    lambda x: Tensor(A)[x[0, :3].int()],
    lambda x: (x > 5).where(x, 0).cat(x),
    lambda x: x.to("CPU:1"),
    lambda x: Tensor.zeros(3, 4).assign(x),
    lambda x: Tensor.zeros(3, 4).replace(x),
    lambda x: Tensor(x),
    lambda x: (x * x[0]).sum().gradient(x)[0],
    vmap(lambda row: row * row),
    Tensor.contiguous,
    copy.deepcopy,
]


@pytest.mark.parametrize("make", [imported, exported, from_blob, read_only])
def test_an_expression_sees_the_values_of_its_moment(make):
    tensor, array = make()
    results = [use(tensor) for use in USES * 2]  # A repeated call takes a shortcut.
    array[:] = -1
    for result, use in zip(results, USES * 2, strict=True):
        check(result, use(Tensor(A)).numpy())
    check(tensor, array)


def test_an_expression_from_before_the_export_keeps_its_values_and_gradient():
    x = Tensor(A, requires_grad=True)
    hidden = (x * 2).realize()
    earlier = hidden * 3
    np.from_dlpack(hidden)[:] = 1
    later = hidden * hidden
    check(earlier, A * 6)
    check((earlier + later).sum().gradient(x)[0], np.full((3, 4), 6 + 4))


@pytest.mark.parametrize("make", [imported, exported, read_only])
def test_a_view_stays_live_after_it_is_read(make):
    tensor, array = make()
    row, double = tensor[1], TinyJit(lambda x: x * 2)
    for i in range(4):
        array[:] = i
        check(row, [i] * 4)
        check(double(row), [2 * i] * 4)
        check(row[1:] + 0, [i] * 3)


def test_writes_from_both_sides_take_effect_in_order():
    tensor, array = imported()
    tensor[0] += 1
    array[0] *= 2
    array[1] = 0
    check(tensor, [(A[0] + 1) * 2, [0] * 4, A[2]])


def test_only_the_part_that_is_used_is_copied():
    data, before = from_dlpack(np.zeros((1000, 100), np.float32)), GlobalCounters.mem_used
    batches = data[5:7] * 2, data[Tensor([1, 9])] * 2, data.T[:, 3].sum()
    assert GlobalCounters.mem_used - before < data.nbytes() / 100 and len(batches) == 3


@Tensor.train()
def test_a_shared_weight_trains_on_a_refilled_batch():
    (w, weights), (x, batch) = imported(), imported()
    optimizer = nn.optim.SGD([w], lr=1.0)
    ((w * x).sum() + (w * x).sum()).backward()
    batch[:] = 0
    optimizer.step()
    check(weights, -A)


def test_a_clone_from_before_the_export_is_not_shared():
    tensor = stored(A)
    clone = tensor.clone().realize()
    torch.from_dlpack(tensor).zero_()
    check(tensor, A * 0)
    check(clone, A)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2], lambda x: x.reshape(2, 6)]
)
def test_strided_views_are_exported_in_place(view):
    tensor, want = Tensor(A) + 0, A.copy()
    theirs = torch.from_dlpack(view(tensor))
    check(theirs, view(A))
    theirs.fill_(-1)
    view(want)[...] = -1
    check(tensor, want)


@pytest.mark.parametrize("view", [lambda x: x.T.reshape(12), lambda x: x[::-1]])
def test_other_layouts_are_copied_unless_that_is_forbidden(view):
    check(torch.from_dlpack(view(Tensor(A))), view(A))
    with pytest.raises(BufferError, match="without a copy"):
        view(Tensor(A)).__dlpack__(copy=False)


def test_imported_layouts():
    array = A.copy()
    turned, gaps, copied = (
        from_dlpack(array.T),
        from_dlpack(array[:, ::2]),
        from_dlpack(array, copy=True),
    )
    array += 1
    check(turned, A.T + 1)
    check(gaps, A[:, ::2])
    check(copied, A)
    with pytest.raises(BufferError, match="strides"):
        from_dlpack(array[:, ::2], copy=False)


def test_read_only_memory_is_never_written():
    array = A.copy()
    array.flags.writeable = False
    tensor = from_dlpack(array)
    tensor += 1
    check(tensor.realize(), A + 1)
    check(array, A)


def test_two_imports_of_one_memory():
    array = np.arange(1000, dtype=np.float32)
    first, second = from_dlpack(array), from_dlpack(array)
    first.assign(first + second.flip(0)).realize()
    check(array, np.full(1000, 999))


def test_memory_lives_as_long_as_either_side():
    theirs, ours = np.from_dlpack(Tensor(A) + 1), from_dlpack(torch.tensor(A) + 2)
    gc.collect()
    others = [(stored(A * 0), torch.zeros(3, 4)) for _ in range(20)]
    check(theirs, A + 1)
    check(ours + others[0][0], A + 2)


def test_pinned_memory_is_the_cpus(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)  # Pinning needs a GPU.
    theirs = torch.ones(2)
    assert theirs.__dlpack_device__()[0] == 3
    ours = from_dlpack(theirs, copy=False)
    theirs += 1
    assert (ours.device, ours.tolist()) == ("CPU", [2, 2])


def test_what_cannot_be_shared():
    class OnGpu:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(DeviceError, match=r"\(8, 0\)"):
        from_dlpack(OnGpu())
    with pytest.raises(DTypeError, match="list"):
        from_dlpack([1.0])
    with pytest.raises(ValueError, match="0x0"):
        Tensor.from_blob(0, (2,))


def test_an_argument_of_grad_may_be_exported():
    check(grad(lambda x: x.sum() * float(np.from_dlpack(x).max()))(Tensor([3.0])), [3])


def test_a_mask_from_a_one_bit_picture_is_copied():
    mask = np.array([0, 255], np.uint8).view(bool)
    assert Tensor.from_dlpack(mask).int().tolist() == [0, 1]
    with pytest.raises(BufferError, match="0 or 1"):
        Tensor.from_dlpack(mask, copy=False)
