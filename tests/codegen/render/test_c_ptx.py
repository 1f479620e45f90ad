"""What NVRTC makes of rendered kernels. It needs no GPU."""

import re

import cuda_on_host
import numpy as np
import pytest
from kernel_support import parsed

from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.codegen.render.c.dialects import CUDA
from weftgrad.codegen.render.c.kernel import render
from weftgrad.errors import CompilerError
from weftgrad.ir.kernel.asynchronous import shared_layout


def ptx_of(heading, body, capability=80):
    return Compiler(capability).ptx(render(parsed(heading, body), CUDA), "k")


def loads(ptx):
    """The bytes that each load from global memory takes."""
    found = re.findall(r"ld\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    return sorted(int(count or 1) * int(bits) // 8 for count, bits in found)


@pytest.mark.parametrize(
    ("dtype", "access", "widths"),
    [
        ("float32", "8*t + lane(8)", [16, 16]),
        ("float32", "8*t + lane(8) + 2", [8, 8, 16]),
        ("float32", "6*t + lane(8)", [8] * 4),
        ("float32", "n*t + lane(8)", [4] * 8),
        ("bfloat16", "8*t + lane(8)", [16]),
        ("bfloat16", "8*t + lane(8), 8*t + lane(8) - 8*n < 0", [16]),
        ("bfloat16", "8*t + lane(8), 8*t + lane(8) - 2*n < 0", [4] * 4),
        ("bfloat16", "8*t + lane(8), 8*t + lane(8) - n < 0", [2] * 8),
        ("float16", "64*(t//4) + 2*(t%4) + lane(8)%2 + 512*(lane(8)//2)", [4] * 4),
        ("int8", "8*t + lane(8)", [8]),
    ],
)
def test_an_access_is_as_wide_as_can_be_proved_safe(dtype, access, widths):
    heading = f"x: {dtype}[9999], out: {dtype}[256], n: int[0, 99]"
    assert loads(ptx_of(heading, f"t: block[32]\nout[8*t + lane(8)] = x[{access}]")) == widths


def test_arithmetic_rounds_as_written_even_if_the_driver_compiles_it():
    body = "x[0] = add(mul(div(sqrt(x[1]), x[2]), float32(1e-45)), fma(x[3], x[4], x[5]))"
    ptx = ptx_of("x: float32[6]", body)
    operations = re.findall(r"\t((?:add|mul|div|sqrt|fma)\S*f32)", ptx)
    assert sorted(operations) == [f"{op}.rn.f32" for op in ("add", "div", "fma", "mul", "sqrt")]
    assert "0f00000001" in ptx


def test_nvrtc_does_not_take_accesses_of_different_types_to_be_apart():
    """Wide accesses rely on it, since they move words whatever the buffer holds."""
    body = "x[n] = float32(1)\nx[lane(4)] = y[lane(4)]\ny[9] = x[n]"
    assert loads(ptx_of("x: float32[10], y: float32[10], n: int[0, 9]", body)) == [4, 16]


@pytest.mark.parametrize(("size", "kind"), [(2**31 - 1, "i32"), (2**33, "i64")])
def test_indices_are_32_bits_where_they_fit(size, kind):
    body = f"a: grid[{size // 1024}]\nt: block[1024]\nx[1024*a + t] = int8(1)"
    source = render(parsed(f"x: int8[{size}]", body), CUDA)
    assert re.search(rf"{kind} \w+ = .*1024", source) and ("i64" in source) == (kind == "i64")


def test_launch_bounds_shared_memory_and_register_arrays():
    body = """
        t: block[96]
        odd: shared[int8, 3]
        tile: shared[float32, 384]
        r: register[float32, 64]
        for i in range(0, 64):
            r[i] = x[64*t + i]
        for j in range(0, 64):
            tile[4*t + lane(4)] = r[63 - j]
            barrier(tile)
            x[4*t + lane(4)] = tile[380 - 4*t + lane(4)]
            barrier(tile)"""
    offsets, size = shared_layout(parsed("x: float32[6144]", body))
    assert (list(offsets.values()), size) == ([0, 16], 16 + 1536)
    ptx = ptx_of("x: float32[6144]", body)
    assert re.search(r"\.maxntid 96\b", ptx) and ".extern .shared .align 16" in ptx
    assert "ld.shared.v4" in ptx and "st.shared.v4" in ptx and ".local" not in ptx


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[0] = exp(x[0])", "exp of dtypes.float32 should have been expanded"),
        ("atomic(add, h[0], h[0])", "no atomic add of dtypes.float16"),
        ("x[0] = mma(x[0], x[0], x[0], 1, 1, 1, 1)", "no 1x1x1 instruction"),
    ],
)
def test_what_cuda_lacks_is_refused(body, message):
    with pytest.raises(CompilerError, match=message):
        render(parsed("x: float32[2], h: float16[2]", body), CUDA)


def test_a_compile_error_has_the_kernel_and_the_log():
    with pytest.raises(CompilerError, match=r"(?s)nvrtcCompileProgram for k failed.*\(1\).*what"):
        Compiler(90).image("what?", "k")


@pytest.mark.parametrize(
    ("statement", "fault"),
    [
        ("x[0] = x[1] + 2147483647;", "signed overflow"),
        ("x[0] = x[1] << x[3];", "a bad shift"),
        ("x[0] = x[1] / x[0];", "an undefined division"),
        ("x[0] = (i32)(x[1] * 1e30f);", "does not fit"),
        ("uint2 y = *(uint2*)&x[1];", "misaligned"),
        ("x[x[3]] = 1;", "out of bounds"),
        ("shared_memory()[16] = 1;", "out of bounds"),
        ("if (thread_index()) barrier();", "only part of a warp"),
        ("if (thread_index() < 32) barrier();", "only some warps"),
    ],
)
def test_running_on_the_host_catches_planted_faults(statement, fault):
    source = CUDA.heading.format(threads=64, name="k", parameters="i32* x") + f" {{ {statement} }}"
    x = np.array([0, 1, 2, 40], np.int32)
    with pytest.raises(cuda_on_host.KernelFaultError, match=fault):
        cuda_on_host.run(source, 1, 64, 16, [x.ctypes.data], [(x.ctypes.data, x.nbytes)])
