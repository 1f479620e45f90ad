"""DLPack on a GPU. Without a card, the other library is weftgrad in disguise."""

import gc
import math

import numpy as np
import pytest
import torch
from cuda_support import driver as driver
from cuda_support import gpu as gpu
from cuda_support import on_card_only
from support import check, stored

from weftgrad import Tensor, dtypes

A = np.arange(24, dtype=np.float32).reshape(4, 6)
from_dlpack = Tensor.from_dlpack
COPIED = [lambda x: x[1:], lambda x: x[:, ::2], lambda x: x[1:3, 1:4], lambda x: x.T[1:]]


class Foreign:
    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options):
        self.streams.append(options["stream"])
        return self.tensor.__dlpack__(**options)


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16, dtypes.int8], ids=str)
def test_memory_is_shared_both_ways(gpu, dtype):
    theirs = Foreign(stored(A).cast(dtype).realize())
    ours, turned = from_dlpack(theirs, copy=False), from_dlpack(Foreign(theirs.tensor.T))
    assert (ours.device, ours.dtype, theirs.streams) == ("CUDA", dtype, [1])
    theirs.tensor.assign(theirs.tensor + 1).realize()
    check(turned, A.T + 1)
    ours.assign(ours * 2).realize()
    check(theirs.tensor, 2 * A + 2)


@pytest.mark.parametrize("view", COPIED)
def test_misaligned_memory_and_gaps_are_copied_unless_that_is_forbidden(gpu, view):
    whole = stored(A)
    ours = from_dlpack(Foreign(view(whole)))
    whole.assign(whole * 0).realize()
    assert ours.device == "CUDA"
    check(ours + 1, view(A) + 1)
    with pytest.raises(BufferError, match="aligned to 16"):
        from_dlpack(Foreign(view(whole)), copy=False)


def test_empty_tensors_scalars_and_asked_for_copies(gpu):
    check(from_dlpack(Foreign(stored(A[:0]))) + 1, A[:0])
    check(from_dlpack(Foreign(stored(A)[1, 1])) + 1, np.float32(8))
    copied = from_dlpack(Foreign(whole := stored(A)), copy=True)
    whole.assign(whole * 0).realize()
    check(copied, A)


def test_numpy_gets_a_copy_if_it_asks_and_never_an_address_on_the_card(gpu):
    with pytest.raises((RuntimeError, BufferError), match="Unsupported device"):  # NumPy's own.
        np.from_dlpack(stored(A))
    check(np.from_dlpack(stored(A) + 1, device="cpu"), A + 1)
    with pytest.raises(BufferError, match=r"\(2, 0\).* \(1, 0\)"):
        stored(A).__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="multiple of 16"):
        Tensor.from_blob(0x1004, (2,))


def test_an_emulated_device_is_shared_by_copying():
    check(torch.from_dlpack(Tensor(A, "EMU") + 1), A + 1)
    with pytest.raises(BufferError, match="on EMU cannot be shared without a copy"):
        Tensor(A, "EMU").__dlpack__(copy=False)


def test_the_consumers_stream_waits_for_all_that_is_queued(driver):
    x = Tensor(A, "CUDA:1") + 1
    assert x.__dlpack_device__() == (2, 1)
    for stream in (None, -1, 1):
        x.__dlpack__(stream=stream)
    queued = len(driver.cards[1].legacy.queue)
    x.__dlpack__(stream=0x7000)
    assert driver.waits == [(0x7000, queued)] and queued >= 2
    assert from_dlpack(Foreign(x)).device == "CUDA:1"
    with pytest.raises(TypeError, match="not 'mine'"):
        x.__dlpack__(stream="mine")


@on_card_only
@pytest.mark.parametrize("name", ["float32", "bfloat16", "int64"])
def test_torch_both_ways(gpu, name):
    theirs = torch.tensor(A, device="cuda").to(getattr(torch, name))
    ours = from_dlpack(theirs, copy=False)
    theirs += 1
    ours.assign(ours * 2).realize()
    check(theirs.float().cpu(), 2 * A + 2)
    for view in COPIED:
        check(from_dlpack(view(theirs)), view(2 * A + 2))
    back = torch.from_dlpack((ours - 2).realize().T)
    del ours, theirs
    gc.collect()
    assert back.is_cuda and back.dtype == getattr(torch, name)
    check(back.float().cpu(), 2 * A.T)


@on_card_only
def test_torch_on_a_stream_of_its_own(gpu):
    n = 2048
    ones = Tensor.ones(n, n).contiguous().realize()
    for scale in (1, 2, 3):  # The first pass compiles, which hides any race.
        with torch.cuda.stream(torch.cuda.Stream()):
            theirs = torch.from_dlpack((ones * scale) @ ones @ ones)
            ours = from_dlpack(theirs @ theirs / n**5)
            assert math.isclose(ours.min().item(), scale**2, rel_tol=1e-3)
