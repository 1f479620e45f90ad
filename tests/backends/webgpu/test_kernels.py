"""Memory, control flow and cooperation between threads, in kernels written by hand."""

from functools import partial

import numpy as np
import pytest
from edge_values import edges
from kernel_support import check_atomics, parsed, tangled_control_flow
from support import check
from webgpu_support import needs_webgpu, new_device, run_on

from weftgrad import Device
from weftgrad.errors import CompilerError, DeviceError
from weftgrad.ir.dtype import BY_NAME

pytestmark = needs_webgpu


def assert_as_on_cpu(kernel, **arguments):
    got, want = (run_on(device, kernel, **arguments) for device in ("WEBGPU", "CPU"))
    for name in want:
        check(got[name], want[name])


# ---- Narrow elements, packed into words ----


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16"])
def test_threads_and_tasks_store_to_parts_of_one_word(dtype):
    """Every fifth element belongs to nobody, and must stay."""
    size = 4 * 256 * 300
    body = f"""
        g: grid[4]
        h: grid[300]
        t: block[256]
        _own = 1024*h + 4*t + g
        _next = {size // 4}*g + 256*h + t
        by_tasks[_own, -(_own%5) < 0] = x[_own]
        by_threads[_next, -(_next%5) < 0] = x[_next]"""
    heading = ", ".join(f"{name}: {dtype}[{size}]" for name in ("x", "by_tasks", "by_threads"))
    x, old = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (2, size))
    x, old = x.astype(dtype), old.astype(dtype)
    got = run_on("WEBGPU", parsed(heading, body), x=x, by_tasks=old, by_threads=old)
    for name in ("by_tasks", "by_threads"):
        check(got[name], np.where(np.arange(size) % 5, x, old))


def test_narrow_elements_in_shared_memory_and_registers():
    body = """
        s: shared[int8, 37]
        r: register[int8, 3]
        t: block[37]
        s[t] = x[t]
        barrier(s)
        r[t%3] = s[36 - t]
        r[(t + 1)%3] = int8(-1)
        x[t] = r[t%3]"""
    x = np.arange(-20, 17, dtype=np.int8)
    check(run_on("WEBGPU", parsed("x: int8[37]", body), x=x)["x"], x[::-1])


ACCESSES = [
    "lane(8) + 8",
    "n + lane(8)",
    "lane(8) + 13, lane(8) - n < 0",
    "lane(8) - n, n - lane(8) - 1 < 0",
    "lane(8) + 1000000000000*n, n - 2 < 0",
    "(lane(8) + n)//2",
    "lookup(ids[lane(8)], 15), lt(ids[lane(8)], int32(16))",
]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "int64"])
def test_wide_masked_and_gathered_accesses(dtype):
    count = len(ACCESSES)
    heading = f"x: {dtype}[16], read: {dtype}[{8 * count}], written: {dtype}[{16 * count}]"
    lines = [f"held: {dtype}[8] = x[lane(8)]"]
    for k, access in enumerate(ACCESSES):
        lines += [f"read[{8 * k} + lane(8)] = x[{access}]", f"written[{16 * k} + {access}] = held"]
    assert_as_on_cpu(
        parsed(f"{heading}, ids: int32[8], n: int[0, 20]", "\n".join(lines)),
        x=(np.arange(1, 17) % 11 - 4).astype(dtype),
        read=np.ones(8 * count, dtype),
        written=np.ones(16 * count, dtype),
        ids=np.int32([5, -3, 15, 5, 99, 0, 2, 5]),
        n=3,
    )


# ---- Control flow ----


def test_loops_switches_shuffles_and_rare_branches():
    kernel, arrays = tangled_control_flow()
    for n in (0, 2):
        assert_as_on_cpu(kernel, n=n, **arrays)


@pytest.mark.parametrize("n", [0, 1, 65_535, 65_536, 200_001])
def test_more_tasks_than_one_launch_may_have(n):
    body = "g: grid[n]\ny[g] = add(y[g], value(g + 1, int32))"
    kernel, y = parsed("y: int32[200001], n: int[0, 200001]", body), np.zeros(200_001, np.int32)
    check(run_on("WEBGPU", kernel, y=y, n=n)["y"], np.arange(1, 200_002) * (np.arange(200_001) < n))


@pytest.mark.parametrize("barrier", ["", "barrier(y)"])
def test_loops_that_the_driver_cuts_short_are_reported(barrier):
    device = new_device()
    body = f"""
        t: block[16]
        total: uint32 = uint32(0)
        for i in range(0, n):
            for j in range(0, m):
                total = add(mul(total, uint32(3)), uint32(1))
            {barrier}
        y[t] = total"""
    kernel = parsed("y: uint32[16], n: int[0, 999], m: int[0, 999]", body)

    def check_turns(n, m):
        y = run_on(device, kernel, y=np.zeros(16, np.uint32), n=n, m=m)["y"]
        check(y, np.full(16, (3 ** (n * m) - 1) // 2 % 2**32))

    check_turns(200, 300)
    adapter = Device[device].describe()
    try:
        check_turns(300, 300)  # Only lavapipe has a cap, and not in every version.
        assert "llvmpipe (LLVM 15." not in adapter  # Debian 12's has it.
    except DeviceError as error:
        assert "llvmpipe" in adapter
        assert "after 65,535 turns in all, and k needs more" in str(error)
        with pytest.raises(DeviceError, match=f"No result on {device} can be trusted"):
            check_turns(1, 1)


def test_a_loop_that_zero_would_never_leave_in_a_block_of_few_threads():
    body = """
        t: block[3]
        n: uint32 = y[t]
        while lt(n, uint32(100)):
            n = add(n, n)
        y[t] = n"""
    got = run_on(new_device(), parsed("y: uint32[3]", body), y=np.array([1, 3, 25], np.uint32))
    check(got["y"], [128, 192, 100])


# ---- Between threads ----


def test_warp_shuffles_of_every_width():
    names = ["bool", "int8", "float16", "float32", "int64"]
    body = ["t: block[64]", "_lane = value((5*t + 3)%16, int32)"]
    for name in names:  # Only some threads need the result, and all must take part.
        body += [
            f"_x = {name}s[t]",
            f"{name}s[t] = rarely(t - 50 < 0, warp_shuffle(_x, _lane), _x)",
        ]
    kernel = parsed(", ".join(f"{name}s: {name}[64]" for name in names), "\n".join(body))
    arrays, t = {f"{name}s": np.resize(edges(BY_NAME[name]), 64) for name in names}, np.arange(64)
    source = np.where(t < 50, t // 16 * 16 + (5 * t + 3) % 16, t)
    for name, got in run_on("WEBGPU", kernel, **arrays).items():
        assert got.tobytes() == arrays[name][source].tobytes(), name


@pytest.mark.parametrize(
    "opening",
    [
        "if t - 16 < 0:",
        "for i in range(0, t//16):",
        "n: int32 = int32(0)\nif t - 16 < 0:\n    n = int32(1)\nif lt(n, int32(1)):",
        "n: int32 = int32(0)\nwhile lt(n, int32(9)):\n    n = add(n, x[t])",
        "for i in range(0, 2):\n    if t - 16 < 0:\n        break",
    ],
)
def test_a_warp_shuffle_that_only_some_warps_reach_is_refused(opening):
    kernel = parsed(
        "x: int32[32]", f"t: block[32]\n{opening}\n    x[t] = warp_shuffle(x[t], int32(0))"
    )
    with pytest.raises(CompilerError, match="only some threads of k may come to a warp shuffle"):
        Device["WEBGPU"].compile(kernel)


@pytest.mark.parametrize("name", ["int32", "uint32", "float32"])
def test_atomics_in_global_and_shared_memory(name):
    check_atomics(name, Device["WEBGPU"].target, partial(run_on, "WEBGPU"))


def test_no_addition_of_a_float_is_lost_between_tasks():
    kernel = parsed("y: float32[2]", "g: grid[500]\nt: block[256]\natomic(add, y[t%2], float32(1))")
    check(run_on("WEBGPU", kernel, y=np.float32([0, np.inf]))["y"], [64_000, np.inf])
