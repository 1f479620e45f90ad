"""Every dtype, cast and width up to 130, on each instruction set, with canaries around the data.

LLVM's instruction selection has miscompiled the ragged end of a row several times, and each time
for only a few combinations. `make fuzz` runs them all. A plain run takes a seeded sample, which
always has the widths that leave a single lane.
"""

import os
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from canaries import canaries
from edge_values import NUMPY, TORCH, assert_same, cast_by_torch, from_torch
from kernel_support import assembly_of, run_kernel
from support import check, supported_isas

from weftgrad import Context, Device, Tensor, dtypes
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Strip, lanes_for, strips
from weftgrad.codegen.passes import Options, lower
from weftgrad.codegen.render.llvm.cpu import render
from weftgrad.ir.index import Axis, Lane
from weftgrad.ir.kernel.statements import Buffer, Load, Store

IS_WHOLE = os.environ.get("FUZZ_WIDTHS") == "all"
WIDTHS = range(1, 131)
ONE_LANE = [1, 3, 5, 9, 17, 33, 65, 129]  # For vectors of any length, whole or split in halves.
PITCH = 320  # From one case's elements to the next one's.
NATIVE = supported_isas()[-1]


def sample(seed, population, count, always=()):
    if IS_WHOLE:
        return list(population)
    return list(dict.fromkeys([*always, *random.Random(str(seed)).sample(population, count)]))


def widths_for(*seed):
    return sample(seed, WIDTHS, 3, always=ONE_LANE)


def casts(isas):
    """Each dtype is a result on each instruction set, and comes from a wider one if it can."""
    for isa in isas:
        for result in dtypes.all:
            wider = [x for x in dtypes.all if x.itemsize > result.itemsize] or dtypes.all
            always = [random.Random(isa + result.name).choice(wider)]
            for source in sample((isa, result), dtypes.all, int(isa == NATIVE), always):
                yield pytest.param(isa, source, result, id=f"{isa}-{source.name}-{result.name}")


def random_values(dtype, shape, seed=0):
    """Each has a defined cast to every dtype."""
    rng = np.random.default_rng(seed)
    if dtype.is_int:
        return rng.integers(dtype.min, dtype.max, shape, NUMPY[dtype], endpoint=True)
    return cast_by_torch(rng.uniform(0, 100, shape) * (rng.random(shape) < 0.8), dtype)


def canary_filled(dtype, count):
    return np.full((count, PITCH * dtype.itemsize), 0xA5, np.uint8).view(NUMPY[dtype])


def cast_of_a_row(source, result, width, start=0, size=PITCH):
    along = Axis("i", width)
    x, out = Buffer("x", source, size), Buffer("out", result, size)
    return along, Store(out, start + along, Load(x, start + along).cast(result))


@pytest.mark.slow(keep=20)
@pytest.mark.parametrize(("isa", "source", "result"), list(casts(supported_isas())))
def test_a_cast_writes_its_row_and_nothing_else(isa, source, result):
    widths = widths_for(isa, source, result)
    x, out = random_values(source, (len(widths), PITCH)), canary_filled(result, len(widths))
    with Context(CPU_ISA=isa), canaries():
        b = Builder("casts", Device["CPU"].target)
        for row, width in enumerate(widths):  # All in one kernel, which is far quicker to compile.
            along, store = cast_of_a_row(source, result, width, row * PITCH, x.size)
            for strip in strips(b, along, lanes_for(b.target, store, width, registers=2)):
                b.add(strip.vectorize(store))
        run_kernel(b.finish(), x=x, out=out)
    want = cast_by_torch(x, result)
    for row, width in enumerate(widths):
        assert (out[row, width:].view(np.uint8) == 0xA5).all(), f"a store overran width {width}"
        assert_same(out[row, :width], want[row, :width], f"width {width}")


@pytest.mark.slow(keep=15)
@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
@pytest.mark.parametrize("isa", supported_isas())
def test_a_masked_load_gives_zeros_in_its_other_lanes(isa, dtype):
    """Forwards and backwards, and widened as an accumulator would take it."""
    widths, wide = widths_for(isa, dtype), dtypes.float32 if dtype.is_float else dtypes.int64
    x = cast_by_torch(np.random.default_rng(0).integers(1, 9, PITCH), dtype)
    got, want = np.zeros((2, len(widths), 2, PITCH), NUMPY[wide])
    source, out = Buffer("x", dtype, PITCH), Buffer("out", wide, got.size)
    with Context(CPU_ISA=isa), canaries():
        b = Builder("loads", Device["CPU"].target)
        for row, width in enumerate(widths):
            along = Axis("i", width)
            lanes = lanes_for(b.target, Load(source, along), width, registers=2)
            tail = Strip.ragged(along, (width - 1) // lanes * lanes, lanes)
            for way, offset in enumerate((along, PITCH - 1 - along)):
                value = tail.vectorize(Load(source, offset)).cast(wide)
                b.store(out, (2 * row + way) * PITCH + Lane(lanes), value)
                want[row, way, : width - tail.start] = x[:: 1 - 2 * way][tail.start : width]
        run_kernel(b.finish(), x=x, out=got)
    check(got, want)


# ---- Instruction sets that this processor may lack ----

X86_STORE = re.compile(r"^\t(\w+)\t(?:\$\w+, )?[%$]([\w-]+), [^,]*\((?!%rsp|%rbp)[^)]*\)$", re.M)
X86_SIZES = {  # In bytes. Any other move stores its whole register.
    r"(mov|pextr)b|kmovb|set\w+": 1,
    r"(mov|pextr)w": 2,
    r"mov[ld]|movss|pextrd|extractps": 4,
    r"(mov|pextr)q|movsd|mov[lh]p[sd]": 8,
    r"extract[if](128|32x4|64x2)": 16,
    r"extract[if](32x8|64x4)": 32,
}
NEON_STORE = re.compile(r"^\t(st\w+)\t(.*), \[(?!sp|x29)", re.M)
SIZES = {"b": 1, "h": 2, "s": 4, "w": 4, "d": 8, "x": 8, "q": 16}


def x86_store_size(name, register):
    name, whole = name.removeprefix("v"), {"xmm": 16, "ymm": 32, "zmm": 64}.get(register[:3])
    for pattern, size in X86_SIZES.items():
        if re.fullmatch(pattern, name):
            return size
    if narrowing := re.fullmatch(r"pmov(?:s|us)?([wdq])([bwd])", name):
        return whole >> "bwdq".index(narrowing[1]) - "bwdq".index(narrowing[2])
    assert re.fullmatch(r"mov(dq[au]\d*|[au]p[sd])|cvtps2ph", name), f"what does {name} store?"
    return whole // 2 if name == "cvtps2ph" else whole


def neon_store_size(name, registers):
    if lane := re.fullmatch(r"\{ v\d+\.(\w) \}\[\d+\]", registers):
        return SIZES[lane[1]]
    assert re.fullmatch(r"stu?r[bh]?|stp", name), f"what does {name} store?"
    return SIZES.get(name[-1]) or sum(SIZES[x[0]] for x in registers.split(", "))


def sizes_of_unmasked_stores(code, isa):
    """Of those outside the stack."""
    if isa == "neon":
        return [neon_store_size(*store) for store in NEON_STORE.findall(code)]
    return [x86_store_size(*store) for store in X86_STORE.findall(code)]


@pytest.mark.slow(keep=16)
@pytest.mark.parametrize(("isa", "source", "result"), list(casts(["avx512", "neon"])))
def test_the_stores_of_a_ragged_end_are_no_wider_than_it(isa, source, result):
    processor = BASELINES[isa]
    target, ends = processor.target(cores=1), {}
    for width in widths_for(isa, source, result):
        lanes = lanes_for(target, cast_of_a_row(source, result, width)[1], width, registers=2)
        ends[width % lanes or lanes, lanes] = width
    for (left, lanes), width in ends.items():
        b, (along, store) = Builder("end", target), cast_of_a_row(source, result, left)
        b.add(Strip.ragged(along, 0, lanes).vectorize(store))
        code = assembly_of(render(lower(b.finish(), target, Options()), target), processor)
        sizes, note = sizes_of_unmasked_stores(code, isa), f"width {width}:\n{code}"
        if re.search(r"\) \{%k\d\}$", code, re.M):
            assert sum(sizes) < left * result.itemsize, note
        elif isa == "neon" and left < lanes:  # It has no masks, so each lane is behind a branch.
            assert set(sizes) == {result.itemsize} and left <= len(sizes) <= lanes, note
        else:
            assert sum(sizes) == left * result.itemsize, note


# ---- What ends the other templates' kernels ----

# Given a width: a function of tensors or of torch's, and the shapes that it takes.
ENDINGS = {
    "product": lambda n: (lambda a, b: a @ b, [(7, 5), (5, n)]),
    "product_by_rows": lambda n: (lambda a, b: a @ b.T, [(13, n), (n, n)]),
    "matrix_vector": lambda n: (lambda a, b: a @ b, [(1, 9), (9, n)]),
    "column_sums": lambda n: (lambda x: x.sum(0), [(33, n)]),
    "rows": lambda n: (lambda x: x - x.sum(1)[:, None], [(3, n)]),
    "running_sums": lambda n: (lambda x: x.cumsum(1), [(3, n)]),
    "transpose": lambda n: (lambda x: x.T, [(n, 17)]),
    "attention": lambda n: (attention_to_equal_keys, [(1, 9, 4), (1, 4, n)]),
}
NARROWINGS = [
    (dtypes.float32, dtypes.bfloat16),
    (dtypes.bfloat16, dtypes.bfloat16),
    (dtypes.float16, dtypes.float16),
    (dtypes.float32, dtypes.fp8e4m3),
    (dtypes.float32, dtypes.bool),
    (dtypes.float64, dtypes.float32),
    (dtypes.float64, dtypes.int32),
    (dtypes.int8, dtypes.int8),
    (dtypes.int32, dtypes.int16),
]


def attention_to_equal_keys(queries, values):
    """Four weights of a quarter each, so that the result is exact."""
    attend = (Tensor if isinstance(queries, Tensor) else F).scaled_dot_product_attention
    return attend(queries, queries[:, :4] * 0, values)


def endings():
    for isa in supported_isas():
        for name in ENDINGS:
            narrowings = [x for x in NARROWINGS if x[0].is_float or name != "attention"]
            always = [(dtypes.bfloat16, dtypes.bfloat16)] * (isa == NATIVE)
            for source, result in sample((isa, name), narrowings, 1, always):
                label = f"{isa}-{name}-{source.name}-{result.name}"
                yield pytest.param(isa, name, source, result, id=label)


@pytest.mark.slow(keep=9)
@pytest.mark.parametrize(("isa", "name", "source", "result"), list(endings()))
def test_an_epilogue_writes_its_result_and_nothing_else(isa, name, source, result):
    """The operands are -1, 0 and 1, so every sum is exact in any dtype and order."""
    rng, cases = np.random.default_rng(0), {}
    drawn = random.Random(f"{isa} {name} {source} {result}").sample(WIDTHS, 8 if IS_WHOLE else 1)
    with Context(CPU_ISA=isa), canaries():
        for width in {*(ONE_LANE if IS_WHOLE else (17, 65)), *drawn}:
            function, shapes = ENDINGS[name](width)
            arrays = [rng.integers(-1, 2, shape).astype(float) for shape in shapes]
            got = function(*(Tensor(cast_by_torch(x, source)) for x in arrays)).cast(result)
            want = function(*map(torch.tensor, arrays)).to(TORCH[source]).to(TORCH[result])
            cases[width] = got.contiguous().realize(), from_torch(want.contiguous())
    for width, (got, want) in cases.items():
        np.testing.assert_array_equal(got.numpy(), want.astype(np.float32), f"width {width}")
