"""The CUDA back end as a program sees it. These run on the fake driver, and on a card."""

import ctypes
import re
import threading

import numpy as np
import pytest
from cuda_support import gpu as gpu
from cuda_support import on_card_only
from support import check, close, normal, stored

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes, nn
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.backends.cuda.memory import SLOT_BYTES, SLOTS
from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.matrix import CUDA_TF32

pytestmark = pytest.mark.usefixtures("gpu")


def contents(buffer, dtype=np.uint8):
    buffer.read_into(memoryview(data := bytearray(buffer.nbytes)))
    return np.frombuffer(data, dtype)


@pytest.mark.parametrize("nbytes", [0, 1, SLOT_BYTES, (SLOTS + 2) * SLOT_BYTES + 3])
def test_copies_of_any_size(gpu, nbytes):
    data = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    want = data.copy()
    buffer = gpu.allocator.from_host(data.data)
    data[:] = 0  # The copy may still be under way.
    assert np.array_equal(contents(buffer), want)


def test_many_uploads_in_flight(gpu):
    sizes = [4, SLOT_BYTES // 3, 12, SLOT_BYTES // 2 + 4] * 2 * SLOTS
    buffers = [gpu.allocator.from_host(memoryview(bytes([i]) * n)) for i, n in enumerate(sizes)]
    assert all((contents(buffer) == i).all() for i, buffer in enumerate(buffers))


def test_storage_of_every_float():
    values = np.array([0.5, -1.5, 3, 0], np.float32)
    tensors = [stored(values).cast(dtype) for dtype in dtypes.all if dtype.is_float]
    Tensor.realize(*tensors)
    for tensor in tensors:
        assert tensor.device == "CUDA"
        check(tensor, values)


def test_memory_is_reused_while_its_reader_is_queued():
    results = [(stored(np.full(1000, i, np.float32)) + 1).realize() for i in range(6)]
    for i, result in enumerate(results):
        check(result, np.full(1000, i + 1))


def test_a_replay_follows_new_inputs_and_keeps_old_results():
    w = stored(weights := normal(24, 24) / 5)
    step = TinyJit(lambda x: ((x @ w).relu() @ w).sum(0))
    arrays = [normal(8, 24, seed=i) for i in range(7)]
    results = [step(stored(array)) for array in arrays]  # All are queued before any is read.
    for array, result in zip(arrays, results, strict=True):
        close(result, (np.maximum(array @ weights, 0) @ weights).sum(0))


def test_a_replay_follows_symbolic_sizes_down_to_zero():
    w = stored(weights := normal(8, 8))
    step = TinyJit(lambda x, n: (x[:n] @ w).contiguous().relu().sum(0))
    sizes = [5, 900, 17, 700, 0, 200, 1, 0, 899]
    arrays = [normal(900, 8, seed=i) for i in range(len(sizes))]
    n = Variable("n", 0, 900)
    results = [step(stored(x), n.bind(size)) for x, size in zip(arrays, sizes, strict=True)]
    for x, size, result in zip(arrays, sizes, results, strict=True):
        close(result, np.maximum(x[:size] @ weights, 0).sum(0))


def test_a_replay_follows_the_arena_when_it_moves():
    w = stored(weights := normal(8, 8))
    step = TinyJit(lambda x: x @ w @ w @ w)
    for i in range(8):
        close(step(stored(x := normal(8, 8, seed=i))), x @ weights @ weights @ weights)
        if i == 4:
            large = normal(4000, 8)
            close(stored(large) @ w @ w, large @ weights @ weights)


def test_training_gives_the_losses_of_eager_steps():
    def losses(wrap):
        Tensor.manual_seed(1)
        layer, x, y = nn.Linear(8, 4), stored(normal(16, 8)), stored(normal(16, 4))
        optimizer = nn.optim.SGD(nn.state.get_parameters(layer), lr=0.1, momentum=0.5)

        @wrap
        @Context(TRAINING=1)
        def step():
            optimizer.zero_grad()
            loss = (layer(x) - y).square().mean().backward()
            optimizer.step()
            return loss

        return np.array([step().item() for _ in range(6)])

    jitted = losses(TinyJit)
    close(jitted, losses(lambda step: step))
    assert (np.diff(jitted) < 0).all()


def test_any_thread_may_use_it():
    results = {}

    def work(i):
        with Context(DEV="CUDA"):
            results[i] = [(Tensor([i, k]) * 2).tolist() for k in range(5)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {i: [[2 * i, 2 * k] for k in range(5)] for i in range(4)}


def test_too_much_memory_raises_and_the_process_goes_on(gpu):
    with pytest.raises(MemoryError, match="bytes on CUDA"):
        gpu.allocator.allocate(1 << 70)
    assert (Tensor([1, 2]) * 2).tolist() == [2, 4]


def test_tf32_is_used_only_if_allowed(gpu):
    assert CUDA_TF32 not in gpu.target.matrix
    with Context(ALLOW_TF32=1):
        assert (CUDA_TF32 in gpu.target.matrix) == (gpu.compiler.capability >= 80)


def test_debug_5_prints_the_source_the_ptx_and_the_time(capsys):
    x = stored(normal(1237))
    GlobalCounters.reset()
    with Context(DEBUG=5):
        (x * x).realize()
    printed = capsys.readouterr().out
    assert "__global__" in printed and ".visible .entry kernel_" in printed
    assert re.search(r"CUDA +1 \w+ +[\d.]+ us", printed) and GlobalCounters.time_sum_s > 1e-7


READY_MADE = """extern "C" __global__ void turn(float* x, float scale, int count) {
  float* tile = (float*)shared_memory() + 15000;
  tile[threadIdx.x] = x[threadIdx.x] * scale;
  __syncthreads();
  x[threadIdx.x] = tile[count - 1 - threadIdx.x];
}"""


@on_card_only
@pytest.mark.parametrize("form", [Compiler.image, Compiler.ptx])
def test_ready_made_code_runs(gpu, form):
    if form is Compiler.ptx and gpu.driver_version < gpu.compiler.version:
        pytest.skip("this NVRTC's PTX is too new for the driver")
    function = gpu.load(form(gpu.compiler, READY_MADE, "turn"), "turn", shared_bytes=61_000)
    x = Tensor(values := normal(64))
    function.launch(1, (64, 1), x, np.float32(2), ctypes.c_int(64))
    check(x, 2 * values[::-1])


def test_ready_made_code_that_is_wrong_is_named(gpu):
    with pytest.raises(DeviceError, match="cuModuleLoadData for turn failed with CUDA_ERROR_"):
        gpu.load("not PTX", "turn")
    image = gpu.compiler.image(READY_MADE, "turn")
    with pytest.raises(DeviceError, match=r"cuModuleGetFunction for spin .* CUDA_ERROR_NOT_FOUND"):
        gpu.load(image, "spin")
