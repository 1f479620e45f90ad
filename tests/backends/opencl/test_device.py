"""PoCL takes most of a second for each kernel, so this is a sample of `make test-opencl`."""

import os
import re
import signal
import threading
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from device_programs import PROGRAMS
from kernel_support import parsed, run_in_place
from operations import TABLE, assert_all_close, expected, with_gradients
from runtimes import needs
from support import (
    check,
    check_a_jitted_step_with_a_variable,
    check_that_a_fork_is_refused,
    close,
    normal,
    stored,
)

from weftgrad import Context, Device, Tensor, TinyJit, dtypes
from weftgrad.codegen.passes import Options
from weftgrad.errors import CompilerError, DeviceError, WaitError
from weftgrad.lazy import realize
from weftgrad.runtime import profile, programs
from weftgrad.runtime.cache import Recent

try:
    import pyopencl as cl

    from weftgrad.backends.opencl import compiler, queue
    from weftgrad.backends.opencl.device import all_devices
except ImportError:
    all_devices = list

pytestmark = needs(all_devices(), "needs pyopencl and an OpenCL device, such as PoCL")


def check_forward(name):
    replace(PROGRAMS[name], gradients=False).check()


def doubled(x):
    """One kernel, which many tests share."""
    return (x + x).realize()


# ---- Kernels ----


@pytest.mark.slow(keep=1, sample=4)
@pytest.mark.parametrize(
    "name", ["half softmax", "ragged bfloat16 matmul", "integer map", "convolution", "while loop"]
)
@pytest.mark.parametrize("threads", [0, 1])
def test_program(name, threads):
    with Context(CL_THREADS=threads):
        check_forward(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "half strided convolution"])
def test_program_with_images(name, capsys):
    with Context(IMAGE=1, DEBUG=4):
        check_forward(name)
    source = capsys.readouterr().out
    assert "read_imagef" in source and "write_imagef" in source


def test_a_product_whose_result_is_prefetched():
    a, b = normal(200, 40), normal(40, 300)
    with Context(CL_THREADS=0):
        close(stored(a) @ stored(b), a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grouped(1x5,3x5x1,3)", "fft.rfftn(3x5x7)"])
def test_an_operation_and_its_gradients(name):
    function, arrays = TABLE[name]
    assert_all_close(with_gradients(function, *map(Tensor, arrays)), expected(function, *arrays))


def test_a_multiply_and_an_add_round_twice_and_a_division_once():
    a, b = normal(2, 999)
    x, y = stored(a), stored(b)
    check((x * y + x) / y, (a * b + a) / b)


def test_scratch_that_local_memory_cannot_hold(capsys, monkeypatch):
    backend, rows = Device["CL"], normal(5, 50_000)
    if not backend.target.threads:  # PoCL's is as large as a core's cache.
        monkeypatch.setattr(backend, "facts", replace(backend.facts, local_bytes=32 << 10))
    with Context(DEBUG=4):
        check(stored(rows).argsort(1), rows.argsort(1, kind="stable"))
    assert backend.target.threads or "__global u8* scratch" in capsys.readouterr().out


def test_no_room_for_scratch_harms_no_tensor(monkeypatch):
    backend, x = Device["CL"], stored(rows := normal(5, 50_000))
    if backend.target.threads:
        pytest.skip("only the templates for cores spill")
    monkeypatch.setattr(backend, "facts", replace(backend.facts, local_bytes=32 << 10))
    order = x.argsort(1)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match="scratch"):
        patch.setattr(backend.allocator, "_scratch_of", lambda nbytes: nbytes and no_room())
        order.realize()
    check(order, rows.argsort(1, kind="stable"))


def test_a_jitted_step_with_views_and_a_variable():
    check_a_jitted_step_with_a_variable()


# ---- What a device may lack ----


def test_a_cpu_gets_the_templates_for_cores_unless_asked(monkeypatch):
    backend = Device["CL"]
    cpu = replace(backend.facts, is_cpu=True, has_float64=True, image_side=64)
    monkeypatch.setattr(backend, "facts", cpu)
    assert backend.target.threads is None
    with Context(CL_THREADS=1):
        assert backend.target.threads and not backend.target.images
    with Context(IMAGE=1):
        assert backend.target.threads and backend.target.images.most_side == 64
        backend.facts = replace(cpu, is_cpu=False, image_side=0)
        assert backend.target.threads and not backend.target.images


def counts(dtype):
    index = stored(np.arange(40, dtype=np.int32) % 3)
    return Tensor.zeros(3, dtype=dtype).scatter(0, index, 1, reduce="add")


@pytest.mark.parametrize(
    ("lack", "compute", "words"),
    [
        ({"has_float64": False}, lambda: stored([1.0]).double() * 3, "map.* needs float64"),
        ({"has_long_atomics": False}, lambda: counts(dtypes.int64), "needs 64-bit atomics"),
        ({"most_threads": 64}, lambda: stored(normal(5000)) * 3, "needs 256 threads, but .* 64"),
        ({"parameter_bytes": 16}, lambda: stored(normal(3)) * 3, "32 bytes of arguments, .* 16"),
    ],
)
def test_what_is_missing_is_refused_by_name(lack, compute, words, monkeypatch):
    monkeypatch.setattr(Device["CL"], "facts", replace(Device["CL"].facts, **lack))
    with Context(CL_THREADS=1), pytest.raises(DeviceError, match=words):
        compute().realize()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("threads", [0, 1])
def test_fusion_keeps_to_the_size_of_the_arguments(threads, monkeypatch):
    """256 bytes is the least that OpenCL allows. PoCL itself would take more."""
    monkeypatch.setattr(Device["CL"], "facts", replace(Device["CL"].facts, parameter_bytes=256))
    terms = [stored(normal(5, seed=i)) for i in range(17)]
    with Context(CL_THREADS=threads), mock.patch.object(queue, "load", wraps=queue.load) as load:
        close(sum(terms), sum(x.numpy() for x in terms))
    headings = [re.search(r"void kernel_\w+\((.*)\)", x.args[1].source) for x in load.mock_calls]
    assert 128 <= max(8 * len(heading[1].split(",")) for heading in headings) <= 256


def test_a_device_without_subnormals_says_so_and_still_reads_narrow_ones(monkeypatch):
    flags = [*compiler.options_of(Device["CL"].facts), "-cl-denorms-are-zero"]
    assert "flushes" not in Device["CL"].describe()
    monkeypatch.setattr(compiler, "options_of", lambda facts: flags)
    monkeypatch.setattr(Device["CL"], "facts", replace(Device["CL"].facts, has_subnormals=False))
    assert Device["CL"].describe().endswith("flushes subnormals to zero")
    with Context(CL_THREADS=1):
        codes = stored(np.arange(9, dtype=np.uint8)).bitcast(dtypes.fp8e4m3)
        check(codes.float(), np.arange(9) / 512)


def test_a_failed_build_names_the_kernel(monkeypatch):
    monkeypatch.setattr("weftgrad.codegen.render.c.opencl._PRELUDE", "#error no good\n")
    with pytest.raises(CompilerError, match=r"(?s)cannot compile map_37.*no good"):
        (stored(normal(37)) * 3).realize()


def test_gpus_come_first_and_an_empty_platform_is_passed_over(monkeypatch):
    def platform(*kinds):
        devices = [SimpleNamespace(type=x, available=1, compiler_available=1) for x in kinds]
        return SimpleNamespace(get_devices=lambda: devices)

    cpu, gpu = cl.device_type.CPU, cl.device_type.GPU
    monkeypatch.setattr(cl, "get_platforms", lambda: [platform(cpu), platform(), platform(gpu)])
    assert [device.type for device in all_devices()] == [gpu, cpu]
    with pytest.raises(DeviceError, match="there is no CL:7: the number of devices is 2"):
        Device["CL:7"]


# ---- Memory ----


def test_copies_at_any_offset():
    memory = Device["CL"].memory
    address, _owner = memory.allocate(16)
    memory.upload(source=memoryview(b"abcde"), to=address + 1)
    memory.copy(source=address + 3, to=address + 6, nbytes=2)
    memory.download(source=address + 2, to=memoryview(got := bytearray(6)))
    assert got == b"bcdecd"
    with pytest.raises(MemoryError, match="on CL"):
        Device["CL"].allocator.allocate(1 << 45)


def whole(*shape):
    """Small whole numbers, whose products are exact."""
    return np.rint(3 * normal(*shape))


@pytest.mark.slow
def test_textures_are_bounded_and_freed_with_the_cache(monkeypatch):
    workspace = Device["CL"].allocator
    monkeypatch.setattr(workspace, "kept_bytes", 600)
    with Context(IMAGE=1):
        for a in (whole(16, 16), whole(12, 12), whole(8, 8)):
            realize.families.clear()  # A kernel of symbolic size reads buffers, not textures.
            check(stored(a) @ stored(a), a @ a)
    assert sorted(slot.nbytes for slot in workspace.textures) == [256, 256, 576]
    workspace.free_cache()
    assert not workspace.textures


def test_an_image_outlives_its_texture_between_batches(monkeypatch):
    def submit_and_free(self, entries, submit=queue.Calls.submit):
        submit(self, entries)
        Device["CL"].allocator.free_cache()

    monkeypatch.setattr(queue.Calls, "submit", submit_and_free)
    monkeypatch.setattr(queue.Calls, "reserve", lambda self: None)  # So none is held in between.
    a = whole(12, 12)
    with Context(IMAGE=1, DEBUG=2):  # Each kernel is a batch.
        check(stored(a) @ stored(a.T.copy()), a @ a.T)


def test_jitted_functions_that_share_textures_keep_their_weights():
    a, weights = whole(8, 8), [stored(whole(8, 8) + i) for i in range(2)]
    steps = [TinyJit(lambda x, w=w: x @ w) for w in weights]
    with Context(IMAGE=1):
        for turn in (0, 0, 0, 1, 1, 0, 1, 1):
            check(steps[turn](stored(a)), a @ weights[turn].numpy())
        weights[1].assign(weights[0]).realize()
        check(steps[1](stored(a)), a @ weights[0].numpy())


def no_room(*_):
    raise cl.MemoryError(cl._cl._ErrorRecord(msg="no room", code=-4, routine="a call"))


def test_no_room_for_a_texture_harms_no_tensor(monkeypatch):
    w = stored(a := whole(8, 8))
    Device["CL"].allocator.free_cache()
    with Context(IMAGE=1):
        with monkeypatch.context() as patch, pytest.raises(MemoryError, match="textures"):
            patch.setattr(cl, "create_image", no_room)
            w.assign(w @ w).realize()
        check(w, a @ a)


# ---- Running ----


def test_a_cached_binary_is_not_compiled_again(monkeypatch):
    kernel, array = parsed("a: int32[1]", "a[0] = a[0] + 2"), np.zeros(1, np.int32)
    run_in_place(Device["CL"], kernel, Options(), {"a": array})
    monkeypatch.setattr(programs, "_programs", Recent(8))
    monkeypatch.setattr(Device["CL"].queues, "_kernels", Recent(8))
    monkeypatch.setattr(Device["CL"], "compile", None)
    run_in_place(Device["CL"], kernel, Options(), {"a": array})
    assert array[0] == 4


def test_profiling_puts_the_devices_times_on_the_hosts_clock(monkeypatch):
    monkeypatch.setattr(profile, "events", [])
    x, start = stored(normal(4)), time.perf_counter()
    with Context(PROFILE=1):
        doubled(x)
    (event,) = profile.events
    assert start < event.start < event.end < time.perf_counter()


@pytest.fixture
def held_up():
    """The device's queue stands still until the test ends."""
    connection, x = Device["CL"].connection, stored(normal(4))
    doubled(x).numpy()
    gate = cl.UserEvent(connection.context)
    cl.enqueue_barrier(connection.queue, wait_for=[gate])
    result = doubled(x)
    yield result
    gate.set_status(cl.command_execution_status.COMPLETE)
    check(result, 2 * normal(4))


def test_a_time_out_names_the_kernel(held_up):
    with Context(WAIT_TIMEOUT=0.05), pytest.raises(WaitError, match=r"CL \(last kernel: map_4"):
        held_up.numpy()


def test_ctrl_c_ends_a_wait(held_up):
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        held_up.numpy()


def test_a_forked_child_is_refused_and_leaves_its_parent_alone():
    check_that_a_fork_is_refused("CL")
