import gc
import os
import tarfile
import tracemalloc
import zipfile
from contextlib import nullcontext

import gguf
import numpy as np
import onnx
import pytest
import to_gguf
import torch
from onnx_support import model_of
from runtimes import WINDOWS, needs_posix
from support import check, run_python

from weftgrad import Device, GlobalCounters, Tensor, TinyJit, dtypes, nn
from weftgrad.errors import FormatError
from weftgrad.formats.input import InputFile
from weftgrad.llm.gguf import gguf_load
from weftgrad.nn import state
from weftgrad.nn.onnx import OnnxRunner
from weftgrad.support import reading
from weftgrad.tensor import host

NUMBERS = np.arange(4096, dtype=np.int32)


def open_files():
    """Windows does not list them, but refuses to delete one."""
    return 0 if WINDOWS else len(os.listdir("/proc/self/fd"))


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "numbers").write_bytes(NUMBERS.tobytes())
    return path


@pytest.fixture
def file(path):
    with InputFile.open(path, mmap=True) as file:
        yield file


def test_only_what_cannot_lie_in_the_mapping_takes_memory(file):
    gc.collect()
    before = GlobalCounters.mem_used
    aligned = file.tensor(8, dtypes.int32, (2, 3))
    assert GlobalCounters.mem_used == before
    odd = file.tensor(101, dtypes.int32, (5,))
    assert GlobalCounters.mem_used == before + 20
    check(aligned + 1, NUMBERS[2:8].reshape(2, 3) + 1)
    check(odd + 1, np.frombuffer(NUMBERS.tobytes(), np.int32, 5, 101) + 1)


@pytest.mark.parametrize("first", [0, 4000, 8000])
def test_a_write_reaches_neither_the_file_nor_a_tensor_of_the_same_bytes(path, file, first):
    written = file.tensor(4000, dtypes.int32, (2000,))
    earlier = file.tensor(first, dtypes.int32, (2000,))
    step = TinyJit(lambda: written.assign(written + 1).realize())
    for _ in range(3):
        step()
    later = file.tensor(first, dtypes.int32, (2000,))
    check(written, NUMBERS[1000:3000] + 3)
    for tensor in (earlier, later):
        check(tensor, NUMBERS[first // 4 :][:2000])
    assert path.read_bytes() == file.read(0, file.size) == NUMBERS.tobytes()


@pytest.mark.parametrize("device", ["CPU", "CPU:1", "EMU"])
def test_each_device_and_source(path, device):
    for source in (path, Tensor(path)):
        with InputFile.open(source) as file:
            tensor = file.tensor(4096 * 4 - 12, dtypes.int32, (3,), device)
        assert tensor.device == device
        check(tensor * 2, NUMBERS[-3:] * 2)


@pytest.mark.slow
def test_a_mapped_file_is_held_for_as_long_as_its_tensors(path):
    gc.collect()
    before = open_files()
    with InputFile.open(path, mmap=True) as file:
        tensor = file.tensor(0, dtypes.int32, (4096,))
    del file
    with pytest.raises(PermissionError) if WINDOWS else nullcontext():
        path.unlink()
    gc.collect()
    check(tensor, NUMBERS)
    del tensor
    gc.collect()
    assert open_files() <= before
    path.unlink(missing_ok=True)


@pytest.mark.parametrize(("offset", "shape"), [(-4, (1,)), (4, (4096,)), (0, (2**50,))])
def test_a_tensor_must_lie_within_the_file(file, offset, shape):
    with pytest.raises(FormatError, match=r"numbers: it is truncated or inconsistent"):
        file.tensor(offset, dtypes.int32, shape)


@pytest.mark.parametrize("device", ["CPU", "EMU"])
def test_a_tensor_is_read_in_chunks(path, device, monkeypatch):
    for module in (reading, host):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1000)
    check(Tensor(path, device, dtypes.int32), NUMBERS)
    check(Tensor(path, device, dtypes.bool).cast(dtypes.uint8), NUMBERS.view(np.uint8) != 0)


# ---- Every loader. Each writes `x` to `path`, and gives a function that loads it ----


def safetensors_file(path, x):
    state.safe_save({"x": Tensor(x)}, path)
    return lambda: state.safe_load(path)["x"]


def safetensors_bytes(path, x):
    safetensors_file(path, x)
    return lambda: state.safe_load_metadata(path)[0][-x.nbytes :].bitcast(dtypes.float32)


def torch_file(path, x, **options):
    torch.save(torch.tensor(x), path, **options)
    return lambda: state.torch_load(path)


def legacy_torch_file(path, x):
    return torch_file(path, x, _use_new_zipfile_serialization=False)


def gguf_file(path, x):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("x", x)
    to_gguf.finish(writer)
    return lambda: gguf_load(path)[1]["x"]


def zip_file(path, x):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x", x.tobytes())
    return lambda: state.zip_extract(path)["x"].bitcast(dtypes.float32)


def tar_file(path, x):
    x.tofile(member := path.with_name("x"))
    with tarfile.open(path, "w") as archive:
        archive.add(member, "x")
    return lambda: state.tar_extract(path)["x"].bitcast(dtypes.float32)


def plain_file(path, x):
    x.tofile(path)
    return lambda: Tensor(path, dtype=dtypes.float32)


def onnx_file(path, x):
    onnx.save(model_of("() => (y) { y = Identity(x) }", x=x), path)
    return lambda: OnnxRunner(path)


def onnx_constant_in_a_list(path, x):
    model = model_of("() => (y) { y = Constant <value = float {0}> () }")
    value = onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=x.shape, float_data=x.tolist())
    model.graph.node[0].attribute[0].t.CopyFrom(value)
    onnx.save(model, path)
    return lambda: OnnxRunner(path)


def onnx_external_data(path, x):
    model, main = model_of("() => (y) { y = Identity(x) }", x=x), path.with_name("main.onnx")
    onnx.save(model, main, save_as_external_data=True, location=path.name)
    return lambda: OnnxRunner(main)


each_loader = pytest.mark.parametrize(
    "save",
    [
        *(safetensors_file, safetensors_bytes, torch_file, legacy_torch_file, gguf_file, zip_file),
        *(tar_file, plain_file, onnx_file, onnx_constant_in_a_list, onnx_external_data),
    ],
)


@pytest.mark.slow(keep=2, sample=4)
@each_loader
def test_what_was_loaded_does_not_depend_on_its_file(save, tmp_path):
    load = save(path := tmp_path / "file", want := NUMBERS.astype(np.float32))
    gc.collect()
    descriptors, loaded = open_files(), load()
    assert open_files() <= descriptors
    path.write_bytes(bytes(path.stat().st_size))
    path.unlink()
    check(loaded({})["y"] if isinstance(loaded, OnnxRunner) else loaded, want)


@each_loader
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_file_that_changes_while_it_is_read_is_refused(save, is_cut, tmp_path, monkeypatch):
    load = save(path := tmp_path / "file", NUMBERS.astype(np.float32))
    os.utime(path, (0, 0))  # The clock of a file system may not tick during this test.
    read_into = reading.Reader.read_into

    def overwrite_and_read(*arguments):
        path.write_bytes(bytes(0 if is_cut else path.stat().st_size))
        read_into(*arguments)

    monkeypatch.setattr(reading.Reader, "read_into", overwrite_and_read)
    with pytest.raises(FormatError, match="file: it changed while it was being read"):
        load()


@needs_posix("way to replace a file that is open")
def test_a_file_may_be_replaced_while_it_is_read(path):
    with InputFile.open(path) as file:
        state.safe_save({}, path)
        tensor = file.tensor(0, dtypes.int32, NUMBERS.shape)
    check(tensor, NUMBERS)


@each_loader
def test_weights_are_never_in_memory_twice(save, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 1 << 16)
    load = save(tmp_path / "file", x := np.ones(1 << 20, np.float32))
    load()  # For its imports.
    Device["CPU"].allocator.free_cache()
    tracemalloc.start()
    try:
        load()
        assert tracemalloc.get_traced_memory()[1] < 1.3 * x.nbytes
    finally:
        tracemalloc.stop()


def test_training_is_not_undone_by_a_copy_over_the_file(path):
    layer = nn.Linear(64, 64, bias=False)
    state.safe_save({"weight": Tensor.ones(64, 64)}, path)
    backup = path.read_bytes()
    state.load_state_dict(layer, state.safe_load(path), verbose=False)
    optimizer = nn.optim.SGD([layer.weight], lr=0.25)
    with Tensor.train():
        layer(Tensor.ones(1, 64)).sum().backward()
        optimizer.step()
    path.write_bytes(backup)
    check(layer.weight, np.full((64, 64), 0.75))


def test_torch_can_save_loaded_tensors_over_their_file(path):
    torch.save({"w": torch.ones(64, 64)}, path)
    torch.save({k: torch.from_dlpack(x) for k, x in state.torch_load(path).items()}, path)
    assert torch.load(path)["w"].all()


@pytest.mark.parametrize("mmap", [False, True])
def test_any_byte_but_zero_is_true(path, mmap):
    mask = np.array([0, 255, 2], np.uint8).view(bool)  # Pillow's one-bit pictures have 255.
    tensors = [Tensor(mask), Tensor(mask.tobytes(), dtype=dtypes.bool)]
    torch.save(torch.from_numpy(mask), other := path.with_name("other"))
    state.safe_save({"mask": tensors[0]}, path)
    path.write_bytes(path.read_bytes()[:-3] + mask.tobytes())
    tensors += [state.safe_load(path, mmap=mmap)["mask"], state.torch_load(other, mmap=mmap)]
    for tensor in tensors:
        assert tensor.numpy().tobytes() == b"\0\1\1" and (~tensor).tolist() == [True, False, False]


def test_a_first_tensor_imports_nothing_that_a_fork_could_interrupt(path):
    """A child would inherit the lock of a module that another thread is importing."""
    source = f"""
        import pathlib, sys, numpy as np
        from weftgrad import Tensor
        Tensor.ones(2).realize()
        before = set(sys.modules)
        Tensor(np.ones(2)), Tensor([1.5]), Tensor(pathlib.Path({str(path)!r}))
        print(set(sys.modules) - before)"""
    assert run_python(source) == "set()\n"
