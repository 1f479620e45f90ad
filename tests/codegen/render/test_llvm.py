"""Memory accesses and indices, rendered to LLVM and run, on every instruction set at hand."""

import random

import numpy as np
import pytest
from kernel_support import parsed, run_kernel
from support import check, supported_isas

from weftgrad import Context, Device
from weftgrad.codegen.render.llvm.cpu import render
from weftgrad.errors import CompilerError

IDS = np.array([5, -3, 15, 5, 99, 0, 2, 5], np.int32)
CLAMPED, LANES = IDS.clip(0, 15), np.arange(8)
# An access, with the offsets that it stands for and the lanes that are on, at n = 3.
ACCESSES = [
    ("n + lane(8)", LANES + 3, LANES >= 0),
    ("lane(8) + 13, lane(8) - n < 0", LANES + 13, LANES < 3),
    ("lane(8) - n, n - lane(8) - 1 < 0", LANES - 3, LANES >= 3),
    ("lane(8), n - 9 < 0", LANES, LANES >= 0),
    ("lane(8) + 1000000000000*n, n - 2 < 0", LANES, LANES < 0),
    ("9 - lane(8)", 9 - LANES, LANES >= 0),
    ("2 - lane(8), lane(8) - n < 0", 2 - LANES, LANES < 3),
    ("n*lane(8), lane(8) - 6 < 0", 3 * LANES, LANES < 6),
    ("(lane(8) + n)//2", (LANES + 3) // 2, LANES >= 0),
    ("lookup(ids[lane(8)], 15)", CLAMPED, LANES >= 0),
    ("lookup(ids[lane(8)], 15), lt(ids[lane(8)], int32(16))", CLAMPED, IDS < 16),
]


@pytest.fixture(params=supported_isas())
def isa(request):
    with Context(CPU_ISA=request.param):
        yield


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64"])
def test_masked_reversed_and_gathered_accesses(isa, dtype):
    count = len(ACCESSES)
    heading = f"x: {dtype}[16], read: {dtype}[{8 * count}], written: {dtype}[{16 * count}]"
    lines = []
    for k, (access, _, _) in enumerate(ACCESSES):
        lines.append(f"read[{8 * k} + lane(8)] = x[{access}]")
        lines.append(f"written[{16 * k} + {access}] = x[lane(8)]")
    kernel = parsed(f"{heading}, ids: int32[8], n: int[0, 20]", "\n".join(lines))
    x = (np.arange(1, 17) % 11).astype(dtype)
    read, written = np.ones((count, 8), dtype), np.zeros((count, 16), dtype)
    run_kernel(kernel, x=x, read=read, written=written, ids=IDS.copy(), n=3)
    for k, (_, offsets, on) in enumerate(ACCESSES):
        check(read[k], np.where(on, x[offsets * on], 0))
        want = np.zeros(16, dtype)
        for lane in LANES[on]:  # In order, since the last of equal offsets wins.
            want[offsets[lane]] = x[lane]
        check(written[k], want)


def test_shuffles_and_rare_branches(isa):
    body = """
        a: float32[4] = x[lane(4)]
        b: float32[4] = x[lane(4) + 4]
        out[lane(8)] = shuffle(a, b, 7, 0, 6, 1, 5, 2, 2, 2)
        out[8] = shuffle(a, b, 6)
        out[lane(4) + 9] = rarely(lt(a, float32(2)), neg(b), a)
        out[lane(4) + 13] = rarely(lt(b, float32(2)), neg(b), a)
        out[lane(4) + 17] = neg(b)"""
    out = np.zeros(21, np.float32)
    run_kernel(parsed("out: float32[21], x: float32[8]", body), out=out, x=LANES.astype("f"))
    assert out.tolist() == [7, 0, 6, 1, 5, 2, 2, 2, 6, -4, -5, 2, 3, 0, 1, 2, 3, -4, -5, -6, -7]


def random_index(rng, depth):
    """Text that is both kernel IR and, given a number for `lane`, Python."""
    if depth == 0:
        return rng.choice(["i", "i", "n", "big", "lane(4)", "lane(4)", "7"])
    a, b = random_index(rng, depth - 1), random_index(rng, rng.randrange(depth))
    c, by = rng.choice([2, 3, -5, 1000]), rng.choice(["n", "2*n + 1", "-n", 3, 8, -3, 2**33])
    forms = [f"{a} + {b}", f"{c}*{a} - {b}", f"{a}*n", f"{a}//({by})", f"{a}%({by})"]
    return f"({rng.choice([*forms, f'min({a}, {b})'])})"


@pytest.mark.parametrize("seed", range(4))
def test_indices_round_down_and_do_not_overflow(seed):
    rng = random.Random(seed)
    texts = [random_index(rng, 3) for _ in range(60)]
    body = [f"out[lane(4) + {4 * k}] = value({text}, int64)" for k, text in enumerate(texts)]
    heading = f"out: int64[240], i: int[-50, 50], n: int[1, 9], big: int[{-(2**31)}, {2**31 - 1}]"
    kernel, out = parsed(heading, "\n".join(body)), np.zeros((60, 4), np.int64)
    for i, n, big in [(-50, 1, -(2**31)), (50, 9, 2**31 - 1), (-7, 4, 12345), (0, 9, -(2**31))]:
        run_kernel(kernel, out=out, i=i, n=n, big=big)
        for text, got in zip(texts, out.tolist(), strict=True):
            names = {"i": i, "n": n, "big": big}
            assert got == [eval(text.replace("lane(4)", str(k)), names) for k in range(4)], text


def test_a_symbolic_divisor_of_zero_does_not_trap():
    kernel = parsed("out: int64[1], n: int[0, 9]", "out[0] = value(7//n + 7%n, int64)")
    run_kernel(kernel, out=(out := np.zeros(1, np.int64)), n=0)
    assert out[0] == 7


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("t: block[32]\nx[0] = x[0]", "a CPU task is a single thread"),
        ("h: shared[float16, 2]\natomic(max, h[0], h[1])", "no atomic max of dtypes.float16"),
        ("await_stores(0)", "cannot render AwaitStores"),
        ("x[0] = mma(x[0], x[0], x[0], 1, 1, 1, 1)", "cannot evaluate MatrixMultiply"),
    ],
)
def test_what_a_cpu_lacks_is_refused(body, message):
    with pytest.raises(CompilerError, match=message):
        render(parsed("x: float32[2]", body), Device["CPU"].target)
