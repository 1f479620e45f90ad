"""Dot-product and tile instructions: against a processor's recordings, and as machine code."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import software_dots
from emulation import run_emulated
from kernel_support import assembly_of, generated_kernels, parsed, run_kernel
from support import check, normal, supported_isas

from weftgrad import Device, Tensor, dtypes
from weftgrad.backends.cpu import amx
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen.passes import Options, lower
from weftgrad.codegen.render.llvm.cpu import render
from weftgrad.errors import CompilerError
from weftgrad.ir.kernel.dots import DOTS
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.kernel.verifier import verify

RECORDED = dict(np.load(Path(__file__).parents[1] / "emulator/data/emerald_rapids_dots.npz"))
SETS = [key.removesuffix(".result") for key in RECORDED if key.endswith(".result")]
on_x86 = pytest.mark.skipif("sse2" not in supported_isas(), reason="the stand-ins are for x86")


@pytest.fixture(autouse=True)
def self_test_runs_again():
    amx.with_usable_tiles.cache_clear()
    yield
    amx.with_usable_tiles.cache_clear()


def kernel_for(instruction, a, b, c):
    """Each trial is a task. It adds the product of its `a` and `b` to its `c`."""
    total = instruction.accumulator.name
    heading = f"a: uint32[{a.size}], b: uint32[{b.size}], c: {total}[{c.size}]"
    if not instruction.on_tiles:
        at = "16*t + lane(16)"
        return parsed(
            heading, f"t: grid[{len(c)}]\nc[{at}] = dot('{instruction}', a[{at}], b[{at}], c[{at}])"
        )
    shapes = tuple(x.shape[1:] for x in (a, b, c))
    places = [f"{x}, {m * n}*t, {n}" for x, (m, n) in zip("abc", shapes, strict=True)]
    lines = [f"t: grid[{len(c)}]", f"configure_tiles({shapes})"]
    lines += [f"load_tile({tile}, {place})" for tile, place in enumerate(places)]
    lines += [f"multiply_tiles('{instruction}', 2, 0, 1)", f"store_tile(2, {places[2]})"]
    return parsed(heading, "\n".join([*lines, "configure_tiles(())"]))


@pytest.mark.parametrize("where", ["emulator", pytest.param("stand-in", marks=on_x86), "native"])
@pytest.mark.parametrize("name", {x.split(".")[0]: None for x in SETS})
def test_it_gives_the_recorded_bits(name, where, monkeypatch):
    instruction = DOTS[name]
    processor = "sapphire_rapids" if instruction.on_tiles else "zen4"
    if where == "stand-in":
        software_dots.pretend(monkeypatch, processor)
    elif where == "native":
        target = Device["CPU"].target  # Nobody has recorded what AMD's `vdpbf16ps` does.
        if instruction not in target.dots or target.vector_bytes < 64 or name == "vdpbf16ps":
            pytest.skip(f"this processor does not use Intel's {name}")
    for key in (x for x in SETS if x.startswith(name)):
        a, b, c = (RECORDED[f"{key}.{x}"].view(np.uint32) for x in "abc")
        arrays = {"a": a, "b": b, "c": (c := c.view(instruction.accumulator.name).copy())}
        kernel = kernel_for(instruction, a, b, c)
        if where == "emulator":
            run_emulated(kernel, processor, **arrays)
        else:
            run_kernel(kernel, **arrays)
        np.testing.assert_array_equal(c.view(np.uint32), RECORDED[f"{key}.result"], key)
    assert parse_kernel(print_kernel(kernel)) is kernel


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("clear_tile(0)", "tile 0 is not configured"),
        ("configure_tiles(((17, 16),))", "there are no tiles of"),
        ("configure_tiles(((4, 4),))", "does not release"),
        ("configure_tiles(((4, 4), (4, 4)))\nmultiply_tiles('tdpbssd', 0, 1, 1)", "three diff"),
        ("configure_tiles(((4, 4), (4, 3), (4, 4)))\nmultiply_tiles('tdpbssd', 0, 1, 2)", "fit"),
    ],
)
def test_the_verifier_refuses_what_would_trap(body, message):
    with pytest.raises(CompilerError, match=message):
        verify(parsed("x: uint32[16]", body))


def of_bytes(*shape, dtype="int8"):
    return Tensor(np.ones(shape, dtype)).cast(dtypes.int32)


def of_halves(*shape):
    return Tensor(normal(*shape)).cast(dtypes.bfloat16).realize()


def attention():
    q = of_halves(1, 2, 64, 32)
    return q.scaled_dot_product_attention(q, q)


PROGRAMS = {
    "bytes": lambda: of_bytes(40, 64, dtype="uint8") @ of_bytes(64, 48),
    "7 bits": lambda: (Tensor(np.ones((40, 64), "uint8")) & 127).int() @ of_bytes(64, 48),
    "symmetric": lambda: Tensor(np.ones((40, 64), "int8")).maximum(-127).int() @ of_bytes(64, 48),
    "convolution": lambda: of_bytes(1, 16, 9, 9, dtype="uint8").conv2d(of_bytes(32, 16, 3, 3)),
    "halves": lambda: of_halves(40, 64) @ of_halves(64, 48),
    "attention": attention,
}
PROCESSORS = BASELINES | software_dots.PROCESSORS
PROCESSORS |= {
    name: replace(BASELINES[isa], features=BASELINES[isa].features | {feature})
    for name, isa, feature in [("alder_lake", "avx2", "avxvnni"), ("neoverse", "neon", "dotprod")]
}


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize(
    ("name", "program", "instruction"),
    [
        ("sapphire_rapids", "bytes", "tdpbusd"),
        ("sapphire_rapids", "convolution", "tdpbusd"),
        ("sapphire_rapids", "halves", "tdpbf16ps"),
        ("sapphire_rapids", "attention", "tdpbf16ps"),
        ("zen4", "bytes", "vpdpbusd.*zmm"),
        ("zen4", "halves", "vdpbf16ps"),
        ("zen4", "attention", "vdpbf16ps"),
        ("alder_lake", "convolution", "vpdpbusd.*ymm"),
        ("avx512", "7 bits", "vpmaddubsw.*zmm"),
        ("avx2", "7 bits", "vpmaddubsw"),
        ("avx2", "symmetric", "vpsignb"),
        ("avx512", "symmetric", "vpmaddubsw.*zmm"),
        ("avx2", "bytes", "vpmaddwd"),
        ("sse2", "bytes", "pmaddwd"),
        ("neoverse", "bytes", "sdot"),
        ("neoverse", "convolution", "sdot"),
    ],
)
def test_each_processor_gets_its_own_instruction(name, program, instruction):
    """It is cross-compiled, so any machine checks them all."""
    target = (processor := PROCESSORS[name]).target(cores=2)
    kernels = (lower(x, target, Options()) for x in generated_kernels(PROGRAMS[program](), target))
    text = "".join(assembly_of(render(x, target), processor) for x in kernels)
    assert re.search(instruction, text)
    assert "pmaddubsw" not in text or program in ("7 bits", "symmetric")  # Others could saturate.


@on_x86
def test_amx_is_left_alone_without_permission(monkeypatch):
    sources = software_dots.pretend(monkeypatch, "sapphire_rapids")
    monkeypatch.setattr(amx, "request_tiles", lambda: False)
    assert "AMX" not in Device["CPU"].describe()
    assert not sources
    check(of_bytes(40, 64) @ of_bytes(64, 47), np.full((40, 47), 64))
    assert not any("tdpb" in source for source in sources)


@on_x86
def test_amx_is_used_only_if_its_self_test_passes(monkeypatch):
    software_dots.pretend(monkeypatch, "sapphire_rapids")
    assert "AMX" in Device["CPU"].describe()
    amx.with_usable_tiles.cache_clear()
    right = software_dots.without_amx
    monkeypatch.setattr(software_dots, "without_amx", lambda x: right(x.replace("bsud", "bssd")))
    with pytest.warns(UserWarning, match=r"AMX is not used, as \['tdpbsud'\]"):
        assert "AMX" not in Device["CPU"].describe()
