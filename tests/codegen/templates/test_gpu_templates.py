"""The shape of the kernels that GPU templates write. Their values are checked in tests/devices."""

from dataclasses import replace

import pytest
from device_programs import PROGRAMS
from kernel_support import generated_kernels
from support import close

from weftgrad import Context, Device, Tensor, dtypes
from weftgrad.backends.emulator import targets
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.index import Lane, high, known_factor, prod
from weftgrad.ir.kernel.statements import (
    Atomic,
    Barrier,
    Load,
    MatrixMultiply,
    Space,
    Store,
    WarpShuffle,
)
from weftgrad.ir.node import find
from weftgrad.lazy.record import stored

SM_80 = TARGETS["sm_80"]
LARGE = replace(SM_80, cores=108)


def data(*shape, dtype=dtypes.float32):
    """A tensor that is an input of the plan. Its memory is never touched."""
    buffer = Device["CPU"].allocator.adopt(64, prod(shape) * dtype.itemsize, None)
    return Tensor._of(stored(buffer, Placeholder(dtype, shape)), "CPU")


def instructions_in(tensor, target):
    found = find(MatrixMultiply, *generated_kernels(tensor, target))
    return {(x.m, x.n, x.k, x.a.dtype) for x in found}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", [name for name in TARGETS if name != "sm_90"])  # It has wgmma.
def test_products_use_the_targets_matrix_instruction(name):
    target = TARGETS[name]
    for dtype in {instruction.dtype for instruction in target.matrix}:
        best = target.instruction_for(dtype)
        x, image = data(70, 70, dtype=dtype), data(2, 32, 20, 20, dtype=dtype)
        weight = data(32, 32, 3, 3, dtype=dtype)
        products = [x @ x, x.T @ x.relu(), convolved := image.conv2d(weight, padding=1)]
        products += convolved.gradient(image, weight, gradient=image)
        if target.threads:
            products.append(x.scaled_dot_product_attention(x, x))
        for product in products:
            assert instructions_in(product, target) == {(best.m, best.n, best.k, dtype)}


@pytest.mark.parametrize("allowed", [0, 1])
def test_float32_is_rounded_to_tf32_only_where_allowed(allowed):
    with Context(DEV="EMU", EMU_TARGET="sm_80", ALLOW_TF32=allowed):
        product = Tensor.full((32, 32), 1 + 2**-15).contiguous() @ Tensor.eye(32).contiguous()
        assert product.max().item() == (1 if allowed else 1 + 2**-15)


@pytest.mark.parametrize(
    ("dtype", "lanes"), [(dtypes.float32, 4), (dtypes.bfloat16, 8), (dtypes.int64, 2)]
)
def test_a_map_moves_aligned_runs_of_16_bytes(dtype, lanes):
    (kernel,) = generated_kernels(data(100, 64, dtype=dtype) + data(64, dtype=dtype), SM_80)
    for access in (*find(Load, kernel), *find(Store, kernel)):
        assert known_factor(access.offset - Lane(lanes)) % lanes == 0


def test_short_rows_stay_within_a_warp_and_long_ones_use_shared_memory():
    (short,), (long,) = (generated_kernels(data(4096, n).softmax(), LARGE) for n in (100, 4096))
    assert find(WarpShuffle, short) and not find(Barrier, short)
    assert find(WarpShuffle, long) and any(buffer.space is Space.SHARED for buffer in long.buffers)


@pytest.mark.parametrize(
    "few_results",
    [
        lambda: data(1 << 24).sum(),
        lambda: data(1 << 18, 64).sum(0),
        lambda: data(1 << 22).cumsum(),
        lambda: data(64, 1 << 17) @ data(1 << 17, 64),
    ],
)
def test_long_work_with_few_results_is_split_to_fill_the_device(few_results):
    first, *rest = generated_kernels(few_results(), LARGE)
    assert rest and prod(extent for _, extent in first.grid) >= LARGE.cores


def test_an_embeddings_gradient_is_atomic():
    table, ids = data(100, 8), data(50, dtype=dtypes.int32)
    assert find(Atomic, *generated_kernels(table[ids].square().sum().gradient(table)[0], SM_80))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.threads])
def test_large_kernels_fit_the_targets_limits(name):
    target = replace(TARGETS[name], cores=108)
    for dtype in (dtypes.half, dtypes.float64):
        x = data(4096, 512, dtype=dtype)
        attended = x.scaled_dot_product_attention(x, x)
        for result in (x @ x.T, x.T.softmax(), x.T.argsort(), attended.sum().gradient(x)[0]):
            for kernel in generated_kernels(result, target):
                shared = sum(b.nbytes for b in kernel.buffers if b.space is Space.SHARED)
                assert shared <= target.threads.shared_bytes
                assert high(prod(n for _, n in kernel.block)) <= target.threads.most_per_task


@pytest.mark.parametrize(
    "name", ["softmax", "transpose", "large tiles", "long scan", "symbolic sort"]
)
def test_a_grid_that_is_too_large_is_folded(name, monkeypatch):
    """The emulator refuses a launch beyond the limit."""
    narrow = replace(TARGETS["rdna4"], threads=replace(TARGETS["rdna4"].threads, most_tasks=1))
    monkeypatch.setitem(targets.TARGETS, "rdna4", narrow)
    program = PROGRAMS[name]
    with Context(DEV="EMU", EMU_TARGET="rdna4", NUM_CPU_THREADS=7):  # Not an earlier test's plan.
        close(program.results()[0], program.expected()[0].astype(program.dtype))


@pytest.mark.parametrize("turned", [False, True])
def test_a_vector_times_a_matrix_reads_16_bytes_at_a_time(turned):
    x, w = (data(rows, 4096, dtype=dtypes.bfloat16) for rows in (1, 4096))
    kernel = generated_kernels(x @ (w.T if turned else w), LARGE)[0]
    assert {x.shape for x in find(Load, kernel) if x.buffer.size == 4096**2} == {(8,)}


def test_heads_join_again_without_a_copy():
    q = data(2, 512, 8, 64, dtype=dtypes.bfloat16).transpose(1, 2)
    joined = q.scaled_dot_product_attention(q, q).transpose(1, 2).reshape(1024, 512)
    product = joined @ data(512, 512, dtype=dtypes.bfloat16)
    assert len(generated_kernels(product, TARGETS["sm_90"])) == 2
