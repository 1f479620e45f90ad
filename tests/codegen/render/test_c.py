"""What rendered CUDA computes. Without a card it runs on the host, under g++'s sanitizers."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from cuda_support import REFERENCE, run_on
from cuda_support import gpu as gpu
from edge_values import NUMPY, assert_same, edges, pairs
from kernel_support import check_atomics, parsed, tangled_control_flow
from support import check

from weftgrad import Context, Device
from weftgrad.codegen.builder import Builder
from weftgrad.codegen.render.c.dialects import CUDA
from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import BY_NAME, float32, float64, uint64, widened
from weftgrad.ir.expr import TRANSCENDENTAL, UNARY, Op, const
from weftgrad.ir.index import Lane
from weftgrad.ir.kernel.statements import Buffer, Load, MatrixMultiply

every_dtype = pytest.mark.parametrize("dtype", BY_NAME.values(), ids=BY_NAME)
INEXACT = TRANSCENDENTAL | {Op.POW, Op.ATAN2, Op.LOGADDEXP}


def on_both(gpu, dtype, formulas):
    """Applies formulas(a, b) to all pairs of edge values: (label, ours, the reference's)."""
    a, b = pairs(edges(dtype), edges(dtype))
    builder = Builder("formulas", gpu.target)
    at = builder.task(len(a))
    results = formulas(*(Load(Buffer(name, dtype, len(a)), at) for name in "ab"))
    arrays = {"a": a, "b": b}
    for i, value in enumerate(results.values()):
        builder.store(Buffer(f"out{i}", value.dtype, len(a)), at, value)
        arrays[f"out{i}"] = np.zeros(len(a), NUMPY[value.dtype])
    got, want = (run_on(device, builder.finish(), **arrays) for device in (gpu, Device[REFERENCE]))
    return [(label, got[f"out{i}"], want[f"out{i}"]) for i, label in enumerate(results)]


@pytest.mark.slow(keep=5)
@every_dtype
def test_every_operation_cast_and_literal_is_as_on_the_cpu(gpu, dtype):
    def formulas(a, b):
        results = {"where": a.ne(b).where(a, b)}
        for op in Op:
            # Narrow floats go through the same float32 code as the rest, at great length.
            is_repeat = op in INEXACT and widened(dtype) is not dtype
            if not is_repeat and (op is not Op.THREEFRY or dtype is uint64):
                try:
                    results[op] = a.apply(op, None if op in UNARY else b)
                except DTypeError:
                    continue
        if dtype.is_int:  # A GPU's registers are wider than some types, and results must wrap.
            wrapped = {"neg": -a, "abs": abs(a), "sum": a + b, "product": a * b, "quotient": a / b}
            results |= {f"{name} as a float": x.cast(float32) for name, x in wrapped.items()}
            results |= {f"{name} compared": x < b for name, x in wrapped.items()}
        results |= {other: a.cast(other) for other in BY_NAME.values()}
        twins = [other for other in BY_NAME.values() if other.bitsize == dtype.bitsize]
        results |= {f"bits as {other}": a.bitcast(other) for other in twins}
        results |= {f"literal {x!r}": const(x, dtype) for x in edges(dtype).tolist()}
        return results

    for label, got, want in on_both(gpu, dtype, formulas):
        if label in INEXACT and dtype.is_float:  # Maths libraries differ, and a CPU may lack fma.
            tolerance = 8 * np.finfo(want.dtype).eps
            np.testing.assert_allclose(
                got, want, tolerance, np.finfo(want.dtype).tiny, err_msg=label
            )
        else:
            assert_same(got, want, str(label))


@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_only_an_fma_is_fused(gpu, dtype):
    body = "out[0] = add(mul(x[0], x[0]), x[1])\nout[1] = fma(x[0], x[0], x[1])"
    step = 2.0 ** -(dtype.mantissa // 2 + 2)
    x = np.array([1 + step, -1 - 2 * step], dtype.name)
    kernel = parsed(f"out: {dtype.name}[2], x: {dtype.name}[2]", body)
    assert run_on(gpu, kernel, out=x, x=x)["out"].tolist() == [0, step * step]


IDS = np.array([5, -3, 15, 5, 99, 0, 2, 5] * 2, np.int32)
LANES = np.arange(16)
# An access, with the offsets that it stands for and the lanes that are on, at n = 3.
ACCESSES = [
    ("lane(16)", LANES, LANES >= 0),
    ("lane(16) + 2", LANES + 2, LANES >= 0),
    ("n + lane(16)", LANES + 3, LANES >= 0),
    ("4*n + lane(16)", LANES + 12, LANES >= 0),
    ("lane(16) + 32, lane(16) - n < 0", LANES + 32, LANES < 3),
    ("lane(16) + 16*n - 16, lane(16) - 4*n < 0", LANES + 32, LANES < 12),
    ("lane(16) - n, n - lane(16) - 1 < 0", LANES - 3, LANES >= 3),
    ("lane(16), n - 9 < 0", LANES, LANES >= 0),
    ("lane(16) + 1000000000000*n, n - 2 < 0", LANES, LANES < 0),
    ("19 - lane(16)", 19 - LANES, LANES >= 0),
    ("lane(16)//2*4 + lane(16)%2 + 2*n", LANES // 2 * 4 + LANES % 2 + 6, LANES >= 0),
    ("(lane(16) + n)//2", (LANES + 3) // 2, LANES >= 0),
    ("lookup(ids[lane(16)], 15)", IDS.clip(0, 15), LANES >= 0),
    ("lookup(ids[lane(16)], 15), lt(ids[lane(16)], int32(16))", IDS.clip(0, 15), IDS < 16),
]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("dtype", ["bool", "int8", "int16", "float16", "float32", "float64"])
def test_wide_masked_and_gathered_accesses(gpu, dtype):
    count = len(ACCESSES)
    heading = f"x: {dtype}[48], read: {dtype}[{16 * count}], written: {dtype}[{48 * count}]"
    lines = [f"held: {dtype}[16] = x[lane(16)]"]
    for k, (access, _, _) in enumerate(ACCESSES):
        lines.append(f"read[{16 * k} + lane(16)] = x[{access}]")
        lines.append(f"written[{48 * k} + {access}] = held")
    kernel = parsed(f"{heading}, ids: int32[16], n: int[0, 20]", "\n".join(lines))
    x = (np.arange(1, 49) % 11 - 4).astype(dtype)
    read, written = np.ones((count, 16), dtype), np.zeros((count, 48), dtype)
    got = run_on(gpu, kernel, x=x, read=read, written=written, ids=IDS, n=3)
    for k, (_, offsets, on) in enumerate(ACCESSES):
        check(got["read"][k], np.where(on, x[offsets * on], 0))
        for lane in LANES[on]:  # In order, since the last of equal offsets wins.
            written[k, offsets[lane]] = x[lane]
    check(got["written"], written)


def random_index(rng, depth):
    """Text that is both kernel IR and, given a number for `lane`, Python."""
    if depth == 0:
        return rng.choice(["i", "i", "n", "big", "half", "lane(4)", "lane(4)", "7"])
    a, b = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    c, by = rng.choice([2, 3, -5, 1000]), rng.choice(["n", "2*n + 1", "-n", 3, 8, -3, 2**33])
    forms = [f"{a} + {b}", f"{c}*{a} - {b}", f"{a}*n", f"{a}//({by})", f"{a}%({by})"]
    return f"({rng.choice([*forms, f'min({a}, {b})'])})"


@pytest.mark.parametrize("seed", range(3))
def test_indices_round_down_and_do_not_overflow(gpu, seed):
    rng = random.Random(seed)
    texts = [random_index(rng, 3) for _ in range(40)]
    texts.append("2*half - 2147483000 + lane(4)")  # Its result fits 32 bits, and its parts do not.
    body = [f"out[lane(4) + {4 * k}] = value({text}, int64)" for k, text in enumerate(texts)]
    variables = f"big: int[{-(2**31)}, {2**31 - 1}], half: int[{2**30}, {2**30 + 99}]"
    kernel = parsed(f"out: int64[164], i: int[-50, 50], n: int[1, 9], {variables}", "\n".join(body))
    for i, n, big in [(-50, 1, -(2**31)), (50, 9, 2**31 - 1), (-7, 4, 12345), (0, 9, -(2**31))]:
        names = {"i": i, "n": n, "big": big, "half": 2**30 + n}
        out = run_on(gpu, kernel, out=np.zeros((41, 4), np.int64), **names)["out"]
        for text, got in zip(texts, out.tolist(), strict=True):
            assert got == [eval(text.replace("lane(4)", str(k)), dict(names)) for k in range(4)]


def test_control_flow_shuffles_and_rare_branches(gpu):
    kernel, arrays = tangled_control_flow()
    for n in (0, 2):
        got, want = (run_on(device, kernel, n=n, **arrays) for device in (gpu, Device[REFERENCE]))
        check(got["out"], want["out"])


def test_grids_blocks_and_shared_memory_beyond_48_kib(gpu):
    body = """
        a: grid[n]
        b: grid[3]
        y: block[5]
        z: block[20]
        odd: shared[int8, 3]
        tile: shared[float32, 14000]
        odd[z%3] = int8(1)
        tile[13600 + 80*y + 4*z + lane(4)] = x[1200*a + 400*b + 80*y + 4*z + lane(4)]
        barrier(tile, odd)
        x[1200*a + 400*b + 80*y + 4*z + lane(4)] = tile[13996 - 80*y - 4*z + lane(4)]"""
    kernel, x = parsed("x: float32[3600], n: int[0, 3]", body), np.arange(3600, dtype=np.float32)
    for n in (0, 2, 3):
        want = x.reshape(3, 3, 100, 4).copy()
        want[:n] = want[:n, :, ::-1]
        check(run_on(gpu, kernel, x=x, n=n)["x"], want.ravel())


def test_warp_shuffles_of_every_dtype(gpu):
    heading = ", ".join(f"{name}s: {name}[64]" for name in BY_NAME)
    body = ["t: block[64]", "_lane = value((5*t + 3)%32, int32)"]
    # Only some threads need the result, and all must take part.
    for name in BY_NAME:
        body += [
            f"_x = {name}s[t]",
            f"{name}s[t] = rarely(t - 50 < 0, warp_shuffle(_x, _lane), _x)",
        ]
    arrays = {f"{name}s": np.resize(edges(dtype), 64) for name, dtype in BY_NAME.items()}
    t = np.arange(64)
    source = np.where(t < 50, t // 32 * 32 + (5 * t + 3) % 32, t)
    for name, got in run_on(gpu, parsed(heading, "\n".join(body)), **arrays).items():
        assert got.tobytes() == arrays[name][source].tobytes(), name


@pytest.mark.parametrize("name", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_atomics_in_global_and_shared_memory(gpu, name):
    check_atomics(name, gpu.target, partial(run_on, gpu))


@pytest.mark.parametrize("instruction", CUDA.matrix, ids=repr)
def test_matrix_instructions(gpu, instruction):
    with Context(ALLOW_TF32=1):
        if instruction not in gpu.target.matrix:
            pytest.skip("this card lacks it")
    builder, rng = Builder("tile", gpu.target), np.random.default_rng(0)
    m, n, k, lane = instruction.m, instruction.n, instruction.k, builder.thread(32)
    a, b, c = (rng.integers(-4, 5, shape).astype("f") for shape in ((m, k), (k, n), (m, n)))

    def fragment(name, dtype, part, columns):
        row, column = part.layout(lane, Lane(part.elements))
        size = {"a": a, "b": b, "c": c}[name].size
        return Load(Buffer(name, dtype, size), row * columns + column)

    left = fragment("a", instruction.dtype, instruction.a, k)
    right = fragment("b", instruction.dtype, instruction.b, n)
    sums = fragment("c", float32, instruction.c, n)
    builder.store(sums.buffer, sums.offset, MatrixMultiply(left, right, sums, m, n, k, 32))
    narrow = NUMPY[instruction.dtype]
    got = run_on(gpu, builder.finish(), a=a.astype(narrow), b=b.astype(narrow), c=c)
    check(got["c"], a @ b + c)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("m16n8k16_f16_f32", "float16"),
        ("m16n8k16_bf16_f32", "bfloat16"),
        ("m16n8k8_f16_f32", "float16"),
        ("m16n8k8_tf32_f32_lowbits", "float32"),
    ],
)
def test_registers_recorded_on_an_h100(gpu, case, dtype):
    if gpu.compiler.capability < 80 and case != "m16n8k8_f16_f32":
        pytest.skip("this card lacks it")
    with np.load(Path(__file__).parents[2] / "backends/emulator/data/mma_golden.npz") as recorded:
        a, b, c, d = (recorded[f"mma_{case}.{field}"] for field in "abcd")
    narrow = NUMPY[BY_NAME[dtype]]
    arrays = {"a": a.view(narrow), "b": b.view(narrow), "c": c.view(np.float32)}
    heading = (
        f"a: {dtype}[{arrays['a'].size}], b: {dtype}[{arrays['b'].size}], c: float32[{c.size}]"
    )
    held = [f"{name}[{x.shape[2]}*t + lane({x.shape[2]})]" for name, x in arrays.items()]
    product = f"mma({', '.join(held)}, 16, 8, {16 if 'k16' in case else 8}, 32)"
    kernel = parsed(heading, f"t: block[{32 * len(c)}]\n{held[2]} = {product}")
    check(run_on(gpu, kernel, **arrays)["c"].view(np.uint32), d)
