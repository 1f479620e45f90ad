"""Control flow, memory and cooperation between threads, in kernels that are right."""

import random
import textwrap

import numpy as np
import pytest
from emulation import emulate, run_emulated
from kernel_support import parsed, run_kernel
from support import check

from weftgrad.backends.emulator import launch
from weftgrad.ir.expr import Op
from weftgrad.ir.kernel.statements import Atomic
from weftgrad.ir.node import find, substitute


def random_block(rng, depth, counters, in_loop):
    """Statements on the locals a and b, whose course depends on the thread and on data."""

    def index():
        return f"({rng.choice(counters)} + {rng.randrange(4)}*{rng.choice(counters)})"

    def value():
        leaves = ["a", "b", f"value({index()}, int32)", f"x[{index()}%16]", f"r[{index()}%3]"]
        op = rng.choice(["add", "xor", "mul", "sub"])
        return f"{op}({rng.choice(leaves)}, {rng.choice([*leaves, 'int32(3)'])})"

    def condition():
        return rng.choice([f"lt(and_({value()}, int32(3)), int32(2))", f"{index()}%3 - 1 < 0"])

    def inner(more=(), looping=in_loop):
        return textwrap.indent(random_block(rng, depth - 1, [*counters, *more], looping), "    ")

    def statement():
        i = f"i{depth}"
        match rng.randrange(9 if depth else 4):
            case 0 | 1:
                return f"{rng.choice('ab')} = add({value()}, {value()})"
            case 2:
                return f"r[{index()}%3, {condition()}] = {value()}"
            case 3:
                return f"if {condition()}:\n    {'break' if in_loop else 'a = b'}"
            case 4 | 5:
                return f"if {condition()}:\n{inner()}\nelse:\n{inner()}"
            case 6:
                stop = rng.choice(["3", f"{index()}%5", "lookup(and_(a, int32(7)), 3)"])
                start = rng.choice(["0", f"{index()}%2"])
                return f"for {i} in range({start}, {stop}):\n{inner([i], True)}"
            case 7:
                n = f"n{rng.randrange(10**9)}"
                head = f"{n}: int32 = and_({value()}, int32(3))\nwhile lt(int32(0), {n}):"
                return f"{head}\n    {n} = sub({n}, int32(1))\n{inner((), True)}"
        cases = "\n".join(f"case {label}:\n{inner()}" for label in (0, 2, "_"))
        return f"match and_({value()}, int32(3)):\n{textwrap.indent(cases, '    ')}"

    return "\n".join(statement() for _ in range(rng.randint(1, 3)))


@pytest.mark.slow(keep=12)
@pytest.mark.parametrize("seed", range(40))
def test_threads_that_diverge_do_what_each_would_do_alone(seed):
    """On the CPU, the axis of threads is one more axis of the grid."""
    rng = random.Random(seed)
    lines = [
        "r: register[int32, 3]\ng: grid[3]\nt: AXIS[7]",
        "a: int32 = x[t]\nb: int32 = x[g + 7]\nr[lane(3)] = x[t + lane(3)]",
        *(random_block(rng, 3, ["g", "t"], False) for _ in range(2)),
        "y[35*g + 5*t] = a\ny[35*g + 5*t + 1] = b\ny[35*g + 5*t + 2 + lane(3)] = r[lane(3)]",
    ]
    heading, body = "x: int32[16], y: int32[105]", "\n".join(lines)
    x = np.random.default_rng(seed).integers(-99, 99, 16, np.int32)
    got, want = np.zeros((2, 105), np.int32)
    run_emulated(parsed(heading, body.replace("AXIS", "block")), x=x, y=got)
    run_kernel(parsed(heading, body.replace("AXIS", "grid")), x=x, y=want)
    check(got, want)


ACCESSES = [
    "n + lane(8)",
    "lane(8) + 13, lane(8) - n < 0",
    "lane(8) - n, n - lane(8) - 1 < 0",
    "lane(8) + 1000000000000*n, n - 2 < 0",
    "9 - lane(8)",
    "n*lane(8), lane(8) - 6 < 0",
    "(lane(8) + n)//2",
    "(lane(8) - 7)//n + (lane(8) - 5)%n + 7",
    "min(lane(8), n) + 7//(n - 3) + 7%(n - 3)",
    "lookup(ids[lane(8)], 15)",
    "lookup(ids[2], 9) + lane(8)//4, lt(ids[lane(8)], int32(16))",
]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "int64"])
def test_masked_and_gathered_accesses_are_as_on_the_cpu(dtype):
    count = len(ACCESSES)
    heading = f"x: {dtype}[16], read: {dtype}[{8 * count}], written: {dtype}[{16 * count}]"
    lines = []
    for k, access in enumerate(ACCESSES):
        lines.append(f"read[{8 * k} + lane(8)] = x[{access}]")
        lines.append(f"written[{16 * k} + {access}] = x[lane(8)]")
    kernel = parsed(f"{heading}, ids: int32[8], n: int[0, 20]", "\n".join(lines))
    x, ids = (np.arange(1, 17) % 11).astype(dtype), np.int32([5, -3, 15, 5, 99, 0, 2, 5])
    got, want = np.ones((2, 24 * count), dtype)
    for run, out in ((run_emulated, got), (run_kernel, want)):
        run(kernel, x=x, read=out[: 8 * count], written=out[8 * count :], ids=ids, n=3)
    check(got, want)


def test_shuffles_mix_what_threads_share_with_what_they_do_not():
    body = """
        t: block[2]
        own: int32[2] = x[2*t + lane(2)]
        same: int32[2] = int32(9)
        y[6*t + lane(3)] = shuffle(own, same, 3, 1, 0)
        y[6*t + lane(2) + 3] = shuffle(same, own, 1, 0)
        y[6*t + 5] = shuffle(own, own, 1)"""
    emulate(body, x=np.int32([1, 2, 3, 4]), y=(y := np.zeros(12, np.int32)))
    assert y.tolist() == [9, 2, 1, 9, 9, 2, 9, 4, 3, 9, 9, 4]


@pytest.mark.parametrize("n", [0, 1, 5])
@pytest.mark.parametrize("batch", [6, 24, 1 << 14])
def test_grids_and_blocks_are_row_major_however_tasks_are_batched(n, batch, monkeypatch):
    monkeypatch.setattr(launch, "BATCH_THREADS", batch)
    body = f"""
        g: grid[n]
        h: grid[3]
        u: block[2]
        v: block[3]
        atomic(add, y[18*g + 6*h + 3*u + v], value(18*g + 6*h + 3*u + v + {batch}, int32))"""
    emulate(body, y=(y := np.zeros(100, np.int32)), n=n)
    check(y, (np.arange(100) + batch) * (np.arange(100) < 18 * n))


@pytest.mark.parametrize(("target", "warp"), [("intel", 8), ("sm_80", 32), ("cdna3", 64)])
def test_warp_shuffles_stay_inside_a_warp(target, warp):
    body = f"""
        g: grid[3]
        w: block[2]
        t: block[{warp}]
        _i = {2 * warp}*g + {warp}*w + t
        if g + w - 2 < 0:
            y[_i] = warp_shuffle(x[_i], value((t + g + 1)%{warp}, int32))"""
    x = np.arange(6 * warp, dtype=np.float64).reshape(3, 2, warp)
    emulate(body, target, x=x, y=(y := np.zeros_like(x)))
    for g, w in np.ndindex(3, 2):
        check(y[g, w], np.roll(x[g, w], -g - 1) * (g + w < 2))


def test_tasks_may_pass_different_numbers_of_barriers():
    body = """
        s: shared[int32, 8]
        g: grid[4]
        t: block[8]
        v: int32 = value(t, int32)
        for i in range(0, g):
            s[t] = v
            barrier(s)
            v = s[(t + 1)%8]
            barrier(s)
        y[8*g + t] = v"""
    emulate(body, y=(y := np.zeros((4, 8), np.int32)))
    check(y, (np.arange(8) + np.arange(4)[:, None]) % 8)


def test_a_barrier_orders_global_stores_within_a_task():
    body = """
        g: grid[2]
        t: block[4]
        y[4*g + t] = value(t, int32)
        barrier(y)
        v: int32 = y[4*g + 3 - t]
        barrier(y)
        y[4*g + (t + 1)%4] = v"""
    emulate(body, y=(y := np.zeros(8, np.int32)))
    assert y.tolist() == [0, 3, 2, 1] * 2


FOLDS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "float32", "float64"])
def test_atomics_on_global_and_shared_memory(dtype):
    x = np.array([3, 1, -2, 7, 5, 2, 6, -1, 2, 3, 7, 1]).astype(dtype)
    if "float" in dtype:
        x[4] = np.nan
    for op, fold in (FOLDS if "float" in dtype else FOLDS | BITWISE).items():
        body = f"""
            s: shared[{dtype}, 3]
            g: grid[2]
            t: block[6]
            s[t, t - 3 < 0] = x[6*g + t]
            barrier(s)
            if 2 - t < 0:
                atomic(add, s[t - 3], x[6*g + t])
            barrier(s)
            atomic(add, y[t%3], s[t%3])"""
        kernel = parsed(f"x: {dtype}[12], y: {dtype}[3]", body)
        changed = {atomic: atomic.replace(op=Op(op)) for atomic in find(Atomic, kernel)}
        run_emulated(substitute(kernel, changed), x=x, y=(y := np.full(3, 3, dtype)))
        once = fold.reduce(x.reshape(4, 3), dtype=dtype)
        check(y, fold(fold(once, once), 3))


def test_arguments_may_alias():
    x = np.arange(8, dtype=np.float32)
    emulate("t: block[8]\ny[t] = add(x[t], x[t])", x=x, y=x)
    check(x, 2 * np.arange(8))
