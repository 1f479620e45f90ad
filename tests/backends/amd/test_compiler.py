"""What LLVM and our linker make of kernels for AMD GPUs. Running them is the lifter's part."""

import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from device_programs import PROGRAMS
from elftools.elf.elffile import ELFFile
from kernel_support import generated_kernels, parsed
from runtimes import needs

from weftgrad import Tensor
from weftgrad.backends.amd import compiler
from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.backends.amd.compiler import compile_kernel, target_of
from weftgrad.backends.amd.linker import link
from weftgrad.codegen.passes import Options, lower
from weftgrad.codegen.render.llvm.amdgpu import render
from weftgrad.errors import CompilerError, DeviceError

everywhere = pytest.mark.parametrize("architecture", ARCHITECTURES)


def source_of(kernel, architecture):
    target = target_of(architecture, 48)
    return render(lower(kernel, target, Options(verify=True)), target)


def assembly_of(kernel, architecture="gfx1100"):
    return compiler.assembly(source_of(kernel, architecture), architecture)


def first_kernel(tensor, architecture):
    return assembly_of(generated_kernels(tensor, target_of(architecture, 48))[0], architecture)


def loads(assembly):
    return set(re.findall(r"global_load_(\w+)", assembly))


def uses_scratch(assembly):
    return ".amdhsa_private_segment_fixed_size 0\n" not in assembly


@everywhere
@pytest.mark.parametrize("name", ["double map", "bytes", "scatter maximum", "symbolic rows"])
def test_a_sample_of_the_device_suite_becomes_code_objects(name, architecture):
    target = target_of(architecture, 4)
    for kernel in generated_kernels(PROGRAMS[name].results()[0], target):
        code = compile_kernel(lower(kernel, target, Options(verify=True)), architecture)()
        symbols = ELFFile(io.BytesIO(code.image)).get_section_by_name(".dynsym").iter_symbols()
        assert [symbol.name for symbol in symbols] == ["", code.entry, f"{code.entry}.kd"]
        assert f"{code.threads},{code.threads}" in code.source


@everywhere
def test_a_product_and_a_sum_load_widely_and_stay_in_registers(architecture):
    x = Tensor(np.zeros((1024, 1024), np.float16)).realize()
    product, total = first_kernel(x @ x, architecture), first_kernel(x.sum(1), architecture)
    for assembly in (product, total):
        assert loads(assembly) in ({"b128"}, {"dwordx4"}) and not uses_scratch(assembly)
        assert assembly.count("s_cbranch") <= 8
    assert re.search(r"v_(wmma|mfma)_f32_16x16x16_f16", product) and "ds_bpermute" in total


@pytest.mark.parametrize(
    ("architecture", "instruction"),
    [(name, x) for name, facts in ARCHITECTURES.items() for x in facts.matrix],
    ids=str,
)
def test_every_matrix_instruction(architecture, instruction):
    x, dtype = instruction, instruction.dtype.name
    a = f"a[16*t + lane({x.a.elements})]" if x.a.elements > 1 else "a[t]"
    c = f"c[16*t + lane({x.c.elements})]"
    body = f"t: block[{x.lanes}]\n{c} = mma({a}, {a}, {c}, {x.m}, {x.n}, {x.k}, {x.lanes})"
    assembly = assembly_of(parsed(f"a: {dtype}[1024], c: float32[1024]", body), architecture)
    assert f"v_{x.name}_f32_{x.m}x{x.n}x{x.k}_{dtype.replace('loat', '')}" in assembly


@pytest.mark.parametrize(
    ("access", "widths"),
    [
        ("8*t + lane(8)", {"b128"}),
        ("8*t + lane(8), 8*t + lane(8) - 8*n < 0", {"b128"}),
        ("8*t + lane(8), 8*t + lane(8) - 2*n < 0", {"b32"}),
    ],
)
def test_a_masked_load_is_wide_and_takes_no_branch(access, widths):
    heading = "x: bfloat16[999], out: bfloat16[256], n: int[0, 99]"
    assembly = assembly_of(parsed(heading, f"t: block[32]\nout[8*t + lane(8)] = x[{access}]"))
    assert loads(assembly) == widths and "s_cbranch" not in assembly


@everywhere
def test_arithmetic_rounds_as_written(architecture):
    def assembly(value):
        return assembly_of(parsed("x: float32[99]", f"t: block[32]\nx[t] = {value}"), architecture)

    assert not re.search("v_(fma|mad|mac)", plain := assembly("add(mul(x[t], x[t]), x[t + 1])"))
    assert ".amdhsa_float_denorm_mode_32 3" in plain and "denorm_mode_16_64 3" in plain
    assert "v_div_fixup_f32" in assembly("div(x[t], x[t + 1])")
    assert "v_fma_f32" in assembly("sqrt(x[t])")  # The instruction alone is 1 ulp off.


@pytest.mark.parametrize(("buffer", "waits_for_global"), [("tile", False), ("tile, x", True)])
def test_a_barrier_waits_for_the_memory_that_it_names(buffer, waits_for_global):
    body = f"""
        t: block[64]
        tile: shared[int32, 64]
        tile[t] = x[t]
        x[t] = int32(0)
        barrier({buffer})
        x[t + 64] = tile[63 - t]"""
    assembly = assembly_of(parsed("x: int32[128]", body))
    before = assembly[assembly.index("ds_store") : assembly.index("s_barrier")]
    assert "lgkmcnt(0)" in before and ("s_waitcnt_vscnt" in before) == waits_for_global


def test_private_arrays_special_functions_and_atomics():
    body = """
        t: block[32]
        r: register[float32, 64]
        for i in range(0, 64):
            r[i] = x[32*i + t]
        for j in range(0, 64):
            x[32*j + t] = r[63 - j]
        atomic(add, x[t], rough_exp2(x[t]))
        atomic(max, x[t], larger(x[t], x[t + 1]))
        atomic(max, n[t], popcount(ballot(lt(n[t], n[t + 1]))))"""
    assembly = assembly_of(parsed("x: float32[6400], n: uint32[33]", body))
    for name in ("atomic_add_f32", "atomic_cmpswap_b32", "atomic_max_u32", "v_exp_f32", "bcnt"):
        assert name in assembly
    assert not uses_scratch(assembly)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[0] = sin(x[0])", "sin of dtypes.float64 should have been expanded"),
        ("atomic(add, h[0], h[0])", "no atomic add of dtypes.float16"),
        ("x[0] = mma(x[0], x[0], x[0], 1, 1, 1, 1)", "no 1x1x1 instruction"),
        ("n[0] = ballot(lt(x[0], x[1]))", "a wave 64 threads"),
        ("t: block[2048]\nx[0] = x[1]", "2048 threads"),
        ("s: shared[float64, 8193]\ns[0] = x[0]", "65544 bytes of shared memory"),
        ("r: register[float64, 99999]\nr[0] = x[0]", "bytes of private arrays"),
    ],
)
def test_what_would_end_the_process_in_llvm_is_refused(body, message):
    with pytest.raises(CompilerError, match=message):
        compile_kernel(parsed("x: float64[2], h: float16[2], n: uint32[1]", body), "gfx942")


def test_other_architectures_are_refused():
    with pytest.raises(DeviceError, match="gfx942, not gfx90a"):
        target_of("gfx90a", 1)


# ---- The linker ----

WITH_A_TABLE = """
@table = private addrspace(4) constant [3 x i32] [i32 5, i32 7, i32 9]
define protected amdgpu_kernel void @k(ptr addrspace(1) %out, i32 %i) {
  %place = getelementptr i32, ptr addrspace(4) @table, i32 %i
  %x = load i32, ptr addrspace(4) %place
  store i32 %x, ptr addrspace(1) %out
  ret void
}
"""


def loaded(path):
    """What a loader would see, with each distance replaced by the bytes that it leads to."""
    elf, memory = ELFFile(io.BytesIO(path.read_bytes())), bytearray(1 << 16)
    for segment in elf.iter_segments("PT_LOAD"):
        assert (segment["p_vaddr"] - segment["p_offset"]) % segment["p_align"] == 0
        memory[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
    dynamic = next(elf.iter_segments("PT_DYNAMIC"))
    start, descriptor = (dynamic.get_symbol_by_name(n)[0]["st_value"] for n in ("k", "k.kd"))
    assert start % 256 == descriptor % 64 == 0
    assert descriptor + int.from_bytes(memory[descriptor + 16 : descriptor + 24], "little") == start
    code = subprocess.check_output(["llvm-objdump-19", "-d", path], text=True)
    after = re.search(r"s_getpc_b64.*// (\w+):", code)[1]
    halves = re.findall(r"s_add\w*_u32 .*// \w+: \w{8} (\w{8})", code)
    table = (int(after, 16) + 4 + int(halves[1] + halves[0], 16)) % 2**64
    report = subprocess.run(
        ["llvm-readelf-19", "--all", "--hash-symbols", path], capture_output=True, text=True
    )
    assert not report.stderr and "There are no relocations" in report.stdout
    return {
        "header": re.findall(r"(?m)^  (?:OS/ABI|ABI Version|Type|Machine|Flags):.*", report.stdout),
        "segments": [segment["p_flags"] for segment in elf.iter_segments("PT_LOAD")],
        "symbols": set(re.findall(r"\d+ \w+ +GLOBAL \w+", report.stdout)),
        "hashed": elf.get_section_by_name(".hash").get_symbol("k.kd")["st_value"] == descriptor,
        "note": next(elf.iter_segments("PT_NOTE")).data(),
        "descriptor": memory[descriptor : descriptor + 16] + memory[descriptor + 24 :][:40],
        "instructions": re.findall(r"(?m)^\t(\w+)", code),
        "table": memory[table : table + 12],
    }


@needs(
    all(map(shutil.which, ("ld.lld-19", "llvm-readelf-19", "llvm-objdump-19"))),
    "needs lld-19 and llvm-19",
)
@everywhere
def test_linking_gives_what_lld_gives(architecture, tmp_path):
    relocatable, ours, theirs = (tmp_path / name for name in ("k.o", "ours", "theirs"))
    relocatable.write_bytes(compiler.compile_object(WITH_A_TABLE, architecture))
    ours.write_bytes(link(relocatable.read_bytes()))
    subprocess.run(["ld.lld-19", "-shared", relocatable, "-o", theirs], check=True)
    assert (seen := loaded(ours)) == loaded(theirs)
    assert np.frombuffer(seen["table"], np.int32).tolist() == [5, 7, 9]


def test_a_symbol_from_outside_cannot_be_linked():
    source = re.sub("private (.*) \\[i32 5.*", r"external hidden \1", WITH_A_TABLE)
    with pytest.raises(CompilerError, match="cannot link: table"):
        link(compiler.compile_object(source, "gfx1100"))
