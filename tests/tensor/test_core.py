"""Making, reading, copying and writing tensors."""

import copy
import pickle

import numpy as np
import pytest
from support import check, kernels_for, normal, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, dtypes
from weftgrad.errors import DTypeError, ShapeError

A = np.arange(12, dtype=np.float32).reshape(3, 4)


def test_data_is_copied_in_and_out():
    array = A.copy()
    tensor = Tensor(array[:, ::-1])
    array[:] = 0
    tensor.numpy()[:] = 0
    np.asarray(tensor)[:] = 0
    check(tensor, A[:, ::-1])


def test_bytes_and_files(tmp_path):
    (path := tmp_path / "data").write_bytes(A.tobytes())
    check(Tensor(path), np.frombuffer(A.tobytes(), np.uint8))
    check(Tensor(path, dtype="float32"), A.ravel())
    check(Tensor(b""), np.zeros(0))
    check(Tensor(b"\x80\x3f", dtype="bfloat16"), [1])
    with pytest.raises(DTypeError, match=r"3 bytes .*float32"):
        Tensor(b"abc", dtype="float32")


def test_attributes_and_reads():
    x = Tensor(A)
    assert (x.shape, x.ndim, x.numel(), x.size(-1), x.nbytes(), len(x)) == ((3, 4), 2, 12, 4, 48, 3)
    assert (float(x[1, 1]), int(x[2, 3]), x.tolist(), x.data().tolist()) == (
        5.0,
        11,
        A.tolist(),
        A.tolist(),
    )
    assert [row.tolist() for row in x] == A.tolist()
    assert len({x, x, x.clone()}) == 2
    with pytest.raises(TypeError, match="item"):
        bool(x[0, 0])
    with pytest.raises(ShapeError, match=r"\(3, 4\)"):
        x.item()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_python_copies_are_independent(duplicate):
    x = Tensor(A, dtype="bfloat16", requires_grad=True).is_param_(False)
    y = duplicate(x)
    x += 1
    check(y, A)
    assert (y.dtype, y.requires_grad, y.is_param) == (dtypes.bfloat16, True, False)


def test_nothing_runs_before_it_is_needed_and_nothing_twice():
    before = GlobalCounters.kernel_count
    y = (Tensor(A) @ Tensor(A).T).relu()
    assert GlobalCounters.kernel_count == before
    assert (kernels_for(y), kernels_for(y)) == (1, 0)


@pytest.mark.parametrize("realized", [False, True])
def test_views_see_writes_and_earlier_expressions_do_not(realized):
    x, want = stored(A), A.copy()
    row, turned, detached, before, clone = x[1], x.T, x.detach(), x * 2, x.clone()
    row += 10
    turned[0] = -1
    want[1] += 10
    want[:, 0] = -1
    if realized:
        x.realize()
    for got, right in (x, want), (row, want[1]), (detached, want), (before, A * 2), (clone, A):
        check(got, right)


def test_swapping_and_overlapping_writes():
    a = normal(2, 500)
    x, y = stored(a[0]), stored(a[1])
    old = x.clone()
    Tensor.realize(x.assign(y), y.assign(old))
    check(x.stack(y), a[::-1])
    x[1:] = x[:-1]
    check(x.realize()[1:], a[1, :-1])


def test_a_write_reuses_memory_unless_someone_needs_the_old_values():
    x = stored(normal(1000))
    address = x._value.buffer.address
    x[3:7] = 1
    assert x.assign(x * 2).realize()._value.buffer.address == address
    reader, values = x + 0, x.numpy()
    assert x.assign(x * 2).realize()._value.buffer.address != address
    check(reader, values)


def test_replace_leaves_views_with_the_old_value():
    x = Tensor(A)
    row = x[0]
    assert x.replace(Tensor(A + 1).half()).dtype == dtypes.half
    check(x, A + 1)
    check(row, A[0])


def test_writes_that_are_refused_change_nothing():
    x = Tensor(A)
    with pytest.raises(ShapeError, match="repeats elements"):
        x[:1].expand(3, 4).assign(x)
    with pytest.raises(DTypeError, match=r"int32.*float32"):
        x.assign(x.int())
    with pytest.raises(ShapeError, match=r"\(3, 4\).*\(4,\)"):
        x[0].assign(x)
    check(x, A)


def test_keywords_that_tinygrad_programs_use():
    x = Tensor([1.0, 2.0])
    check(x.assign(x=x + 1), [2, 3])
    check(x.replace(x=x * 2), [4, 6])
    check(TinyJit(fn=Tensor.neg, prune=True)(x), [-4, -6])


def test_a_deep_copy_keeps_views_tied_to_each_other_and_not_to_the_original():
    w = Tensor(A, requires_grad=True)
    turned, row, copied = copy.deepcopy([w.T, w.T[1], w])
    (turned.sum() + row.sum()).backward()
    check(copied.grad, np.tile([1, 2, 1, 1], (3, 1)))
    copied += 1
    check(turned, A.T + 1)
    row *= 0
    check(copied, (A + 1) * [1, 0, 1, 1])
    check(w, A)
    assert w.grad is None
