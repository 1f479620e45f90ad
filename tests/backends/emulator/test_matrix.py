"""Matrix instructions: their layouts against outside sources, and the emulator's model of them.

A matmul cannot show a mistake that the compiler and the emulator share, and they share their
tables. So each layout is stated again here, from its maker's own description.
"""

from pathlib import Path

import numpy as np
import pytest
from edge_values import NUMPY
from emulation import emulate
from support import check

from weftgrad.backends.emulator.targets import TARGETS, VARIANTS
from weftgrad.errors import EmulationError
from weftgrad.ir.dtype import bfloat16, float16, float32
from weftgrad.ir.kernel.matrix import CUDA_TF32

DATA = Path(__file__).parent / "data"
WITH_TF32 = VARIANTS["sm_80+tf32"]
ALL_TARGETS = TARGETS | {"sm_80": WITH_TF32}
UNITS = [(name, unit) for name, target in ALL_TARGETS.items() for unit in target.matrix]
SHORT = {float16: "f16", bfloat16: "bf16", float32: "f32"}

# The thread that holds each element of a simdgroup_matrix, as drawn in metal-flash-attention.
METAL_LANES = """
     0  0  1  1  8  8  9  9
     2  2  3  3 10 10 11 11
     4  4  5  5 12 12 13 13
     6  6  7  7 14 14 15 15
    16 16 17 17 24 24 25 25
    18 18 19 19 26 26 27 27
    20 20 21 21 28 28 29 29
    22 22 23 23 30 30 31 31"""


def cells(rows, columns):
    """A matrix whose every element is its own (row, column)."""
    return np.indices((rows, columns)).transpose(1, 2, 0)


def stated_layouts(target, unit):
    """For A, B and D, the (row, column) at [lane, element]."""
    a, b, d = cells(unit.m, unit.k), cells(unit.k, unit.n), cells(unit.m, unit.n)
    match target:
        case "rdna3" | "rdna4" | "cdna3":
            name = f"v_{unit.name}_f32_{unit.m}x{unit.n}x{unit.k}_{SHORT[unit.dtype]}"
            with np.load(DATA / "amd_layouts.npz") as tables:
                return [tables[f"{target}.{name}.{matrix}"] for matrix in "ABD"]
        case "metal":
            lanes = np.array(METAL_LANES.split(), int).reshape(8, 8)
            return [np.stack([d[lanes == lane] for lane in range(32)])] * 3
        case "intel":
            # cl_intel_subgroup_matrix_multiply_accumulate: each work item has 32 bits of every
            # row of A, and one column of B and of the result.
            return [np.stack(np.hsplit(x, 8)).reshape(8, -1, 2) for x in (a, b, d)]
        case "amx":  # corsix/amx, fma32: z[j][i] += x[i] * y[j], with A in y and B in x.
            return [x.reshape(1, -1, 2) for x in (a, b, d)]
    # PTX: a register is a tile of 8 rows by 128 bits, dealt to the lanes in reading order. Tiles go
    # down A and then across. B is the same when transposed, and D is as a 16-bit A would be.
    per_word = 4 // unit.dtype.itemsize

    def dealt(x, run):
        panels = np.hsplit(x, x.shape[1] // (4 * run))
        tiles = [tile for panel in panels for tile in np.vsplit(panel, len(x) // 8)]
        return np.concatenate([tile.reshape(32, run, 2) for tile in tiles], axis=1)

    return [dealt(a, per_word), dealt(b.transpose(1, 0, 2), per_word), dealt(d, 2)]


@pytest.mark.parametrize(("target", "unit"), UNITS, ids=str)
def test_layouts_are_those_of_the_maker(target, unit):
    for fragment, want in zip((unit.a, unit.b, unit.c), stated_layouts(target, unit), strict=True):
        lanes, elements = range(unit.lanes), range(fragment.elements)
        check([[fragment.layout(lane, e) for e in elements] for lane in lanes], want)
    threads = TARGETS[target].threads
    assert unit.lanes == (threads.warp if threads else 1)


def multiplied(target, unit, a, b, c, *, guard="bool(True)"):
    """D for operands of shape [task, thread, element]."""
    tasks, threads, _ = c.shape

    def own(name, x):
        count = x.shape[2]
        return f"{name}[{count}*_t{f' + lane({count})' * (count > 1)}]"

    shape = f"{unit.m}, {unit.n}, {unit.k}, {unit.lanes}"
    lines = [
        f"g: grid[{tasks}]",
        f"t: block[{threads}]\n_t = {threads}*g + t" if threads > 1 else "_t = g",
        f"if {guard}:",
        f"    {own('d', c)} = mma({own('a', a)}, {own('b', b)}, {own('c', c)}, {shape})",
    ]
    d = np.zeros_like(c)
    emulate("\n".join(lines), ALL_TARGETS[target], a=a, b=b, c=c, d=d)
    return d


def operands(target, unit, tasks=1, warps=1):
    """What the lanes hold of random A, B and C, and of the right D."""
    rng, count = np.random.default_rng(0), tasks * warps
    shapes = (unit.m, unit.k), (unit.k, unit.n), (unit.m, unit.n)
    a, b, c = (rng.integers(-9, 10, (count, *shape)) for shape in shapes)
    layouts = stated_layouts(target, unit)
    held = [
        x[:, layout[..., 0], layout[..., 1]].reshape(tasks, warps * unit.lanes, -1)
        for x, layout in zip((a, b, c, a @ b + c), (*layouts, layouts[2]), strict=True)
    ]
    dtypes = [NUMPY[unit.dtype]] * 2 + [np.float32] * 2
    return [x.astype(dtype, order="C") for x, dtype in zip(held, dtypes, strict=True)]


@pytest.mark.parametrize(("target", "unit"), UNITS, ids=str)
def test_every_instruction_multiplies(target, unit):
    a, b, c, want = operands(target, unit, tasks=3, warps=1 if target == "amx" else 2)
    check(multiplied(target, unit, a, b, c), want)


GOLDEN = {
    "mma_m16n8k16_f16_f32": (16, float16),
    "mma_m16n8k16_bf16_f32": (16, bfloat16),
    "mma_m16n8k8_f16_f32": (8, float16),
    "mma_m16n8k8_tf32_f32": (8, float32),
    "mma_m16n8k8_tf32_f32_lowbits": (8, float32),
}
NOT_MODELLED = {"mma_m16n8k16_f16_f16", "mma_m16n8k32_e4m3_f32", "mma_m16n8k32_s8_s32"}


@pytest.mark.parametrize("case", GOLDEN)
def test_cuda_models_reproduce_an_h100(case):
    (unit,) = [unit for unit in WITH_TF32.matrix if (unit.k, unit.dtype) == GOLDEN[case]]
    with np.load(DATA / "mma_golden.npz") as recorded:
        cases = {key.split(".")[0] for key in recorded.files if key.startswith("mma_")}
        a, b, c, d = (recorded[f"{case}.{field}"] for field in "abcd")
    assert cases == GOLDEN.keys() | NOT_MODELLED
    a, b = (x.view(NUMPY[unit.dtype]) for x in (a, b))
    check(multiplied("sm_80", unit, a, b, c.view(np.float32)).view(np.uint32), d)


@pytest.mark.parametrize(("target", "unit"), [u for u in UNITS if u[0] != "amx"], ids=str)
def test_a_swapped_lane_is_caught(target, unit):
    a, b, c, want = operands(target, unit)
    a[0, [1, 2]] = a[0, [2, 1]]
    if target == "rdna3":
        message = r"thread 17: its copy of A\[1, \d+\] is not that of task 0, thread 1"
        with pytest.raises(EmulationError, match=message):
            multiplied(target, unit, a, b, c)
    else:
        assert not np.array_equal(multiplied(target, unit, a, b, c), want)


@pytest.mark.parametrize("target", ["sm_80", "rdna3"])
def test_whole_warps_may_stay_out_but_not_single_lanes(target):
    unit = TARGETS[target].matrix[0]
    a, b, c, want = (x[:, :72].copy() for x in operands(target, unit, tasks=2, warps=3))
    a[:, 33] += 1
    got = multiplied(target, unit, a, b, c, guard="t - 32 < 0")
    check(got, want * (np.arange(72) < 32)[:, None])
    for limit in (31, 72):
        with pytest.raises(EmulationError, match=r"only some .* this matrix instruction"):
            multiplied(target, unit, a, b, c, guard=f"t - {limit} < 0")


def test_an_undefined_element_spoils_only_its_row_or_column():
    body = """
        s: shared[float32, 64]
        t: block[32]
        _own = 2*t + lane(2)
        s[_own, 4 - _own < 0] = x[_own]
        s[_own, _own - 4 < 0] = x[_own]
        zeros: float32[2] = float32(0)
        d[_own, keep[_own]] = mma({}, zeros, 8, 8, 8, 32)"""
    rows, columns = stated_layouts("metal", TARGETS["metal"].matrix[0])[0].reshape(64, 2).T
    x, d = np.ones(64, np.float32), np.zeros(64, np.float32)
    for pair, spoilt in (("s[_own], x[_own]", rows == 1), ("x[_own], s[_own]", columns == 0)):
        emulate(body.format(pair), "metal", x=x, d=d, keep=~spoilt)
        check(d[~spoilt], np.full(56, 8))
        for place in np.flatnonzero(spoilt):
            with pytest.raises(EmulationError, match="uninitialised"):
                emulate(body.format(pair), "metal", x=x, d=d, keep=np.arange(64) == place)


@pytest.mark.parametrize(("target", "unit"), [("sm_75", WITH_TF32.matrix[0]), ("sm_80", CUDA_TF32)])
def test_an_instruction_that_the_target_lacks_is_refused(target, unit):
    a, b, c, _ = operands("sm_80", unit)
    fragments = f"a[lane({a.shape[2]})], b[lane({b.shape[2]})], c[lane(4)]"
    body = f"t: block[32]\nc[lane(4)] = mma({fragments}, 16, 8, {unit.k}, 32)"
    with pytest.raises(EmulationError, match=f"no matrix instruction 16x8x{unit.k}"):
        emulate(body, target, a=a, b=b, c=c)


def test_operands_must_have_the_right_number_of_elements():
    body = "t: block[32]\nx[lane(2)] = mma(x[lane(4)], x[lane(2)], x[lane(2)], 8, 8, 8, 32)"
    with pytest.raises(EmulationError, match=r"takes \[2, 2, 2\] .* not \[4, 2, 2\]"):
        emulate(body, "metal", x=np.ones(4, np.float32))
