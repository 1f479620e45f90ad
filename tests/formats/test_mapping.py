import gc
import os

import numpy as np
import pytest
from support import check

from weftgrad import GlobalCounters, Tensor, TinyJit, dtypes
from weftgrad.errors import FormatError
from weftgrad.formats.mapping import MappedFile

NUMBERS = np.arange(4096, dtype=np.int32)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "numbers").write_bytes(NUMBERS.tobytes())
    return path


def test_only_what_cannot_lie_in_the_mapping_takes_memory(path):
    gc.collect()
    file, before = MappedFile(path), GlobalCounters.mem_used
    aligned = file.tensor(8, dtypes.int32, (2, 3))
    assert GlobalCounters.mem_used == before
    odd = file.tensor(101, dtypes.int32, (5,))
    assert GlobalCounters.mem_used == before + 20
    check(aligned + 1, NUMBERS[2:8].reshape(2, 3) + 1)
    check(odd + 1, np.frombuffer(NUMBERS.tobytes(), np.int32, 5, 101) + 1)


@pytest.mark.parametrize("first", [0, 4000, 8000])
def test_a_write_reaches_neither_the_file_nor_a_tensor_of_the_same_bytes(path, first):
    file = MappedFile(path)
    written = file.tensor(4000, dtypes.int32, (2000,))
    earlier = file.tensor(first, dtypes.int32, (2000,))
    step = TinyJit(lambda: written.assign(written + 1).realize())
    for _ in range(3):
        step()
    later = file.tensor(first, dtypes.int32, (2000,))
    check(written, NUMBERS[1000:3000] + 3)
    for tensor in (earlier, later):
        check(tensor, NUMBERS[first // 4 :][:2000])
    assert path.read_bytes() == file.data == NUMBERS.tobytes()


@pytest.mark.parametrize("device", ["CPU", "CPU:1", "EMU"])
def test_each_device_and_source(path, device):
    for source in (path, Tensor(path)):
        tensor = MappedFile(source).tensor(4096 * 4 - 12, dtypes.int32, (3,), device)
        assert tensor.device == device
        check(tensor * 2, NUMBERS[-3:] * 2)


def test_the_file_is_held_for_as_long_as_its_tensors(path):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    tensor = MappedFile(path).tensor(0, dtypes.int32, (4096,))
    path.unlink()
    gc.collect()
    check(tensor, NUMBERS)
    del tensor
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize(("offset", "shape"), [(-4, (1,)), (4, (4096,)), (0, (2**50,))])
def test_a_tensor_must_lie_within_the_file(path, offset, shape):
    with pytest.raises(FormatError, match=r"numbers: it is truncated or inconsistent"):
        MappedFile(path).tensor(offset, dtypes.int32, shape)
