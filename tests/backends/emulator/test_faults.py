"""Each check of the emulator, by planting one fault in a kernel that runs clean without it."""

import textwrap
from dataclasses import replace

import numpy as np
import pytest
from emulation import emulate
from kernel_support import parsed

from weftgrad.backends.emulator import launch, run_kernel
from weftgrad.backends.emulator.memory import DeviceMemory
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.errors import EmulationError
from weftgrad.ir.index import Var
from weftgrad.ir.node import substitute

HEAD = """
s: shared[int32, 64]
other: shared[int32, 64]
r: register[int32, 4]
g: grid[2]
t: block[64]
_i = 64*g + t
"""
HALF_WRITTEN = "s[t, t - 32 < 0] = x[_i]\nbarrier(s)\n"


def run(body):
    x, y = np.arange(128, dtype=np.int32), np.zeros(128, np.int32)
    emulate(HEAD + textwrap.dedent(body), x=x, y=y)
    return y


# A body with a gap, what belongs there, the fault, and what the error must say.
PLANTED = {
    "read past the end": ("y[_i] = x[_i + ?]", "0", "1", r"task 1, thread 63: .*reads x\[128\]"),
    "read before the start": ("y[_i] = x[_i - ?]", "0", "1", r"task 0, thread 0: .*x\[-1\]"),
    "write past the end": ("y[_i + 1, _i - ? < 0] = x[_i]", "127", "128", r"writes y\[128\]"),
    "one lane too far": ("r[lane(4)] = x[?*t + lane(4)]", "1", "2", r"thread 63: .*x\[128\]"),
    "into the next task's shared": ("s[t + ?] = x[t]", "0", "1", r"task 0, thread 63: .*s\[64\]"),
    "into the next thread's registers": ("r[t%?] = x[t]", "4", "5", r"thread 4: .*r\[4\]"),
    "atomic past the end": ("atomic(add, y[_i + ?], x[t])", "0", "1", r"updates y\[128\]"),
    "read after write, in one warp": (
        "s[t] = x[_i]\n?\ny[_i] = s[t + 1 - 2*(t%2)]",
        *("barrier(s)", "pass", r"thread 0: a race on s\[1\].* read from the write .* thread 1"),
    ),
    "barrier on another buffer": (
        "s[t] = x[_i]\nbarrier(?)\ny[_i] = s[63 - t]",
        *("other, s", "other", r"a race on s\[63\]"),
    ),
    "barrier in another task": (
        "s[t] = x[_i]\nif g - ? < 0:\n    barrier(s)\ny[_i] = s[63 - t]",
        *("2", "1", r"task 1, thread 0: a race"),
    ),
    "write after read": (
        "for i in range(0, 2):\n    s[t] = x[_i]\n    barrier(s)\n    y[_i] = s[63 - t]\n    ?",
        *("barrier(s)", "pass", r"its write from the read of task 0, thread 63"),
    ),
    "write after reads, its own among them": (
        "s[t] = x[_i]\nbarrier(s)\ny[_i] = s[63]\n?\ns[t, 62 - t < 0] = x[0]",
        *("barrier(s)", "pass", r"thread 63: a race on s\[63\]"),
    ),
    "two writes at once": ("s[t//?] = x[0]", "1", "2", "its write from the write"),
    "two writes in turn": (
        "s[t] = x[t]\n?\ns[63 - t] = x[t]",
        *("barrier(s)", "pass", "its write from the write"),
    ),
    "read beside shared atomics": (
        "s[t] = x[t]\nbarrier(s)\natomic(add, s[0], x[t])\n?\ny[_i] = s[0]",
        *("barrier(s)", "pass", "its read from the atomic"),
    ),
    "threads disagree": ("y[_i//2] = x[_i//?]", "2", "1", r"a race on y\[0\]: its value differs"),
    "tasks disagree": ("y[t] = x[?]", "t", "_i", r"a race on y\[0\].* task \d, thread 0"),
    "threads disagree in turn": ("y[t] = x[t]\ny[63 - t] = x[?]", "63 - t", "t", "a race on y"),
    "a barrier does not order tasks": (
        "y[_i] = x[t]\nbarrier(y)\ny[? - t] = x[t]",
        *("64*g + 63", "127 - 64*g", r"task 0, thread 0: a race on y\[127\].* task 1"),
    ),
    "atomic beside a store": (
        "y[_i] = x[t]\n?\natomic(add, y[64*g], x[t])",
        *("barrier(y)", "pass", "its atomic may come before the store"),
    ),
    "store beside an atomic": (
        "atomic(add, y[64*g], x[t])\n?\ny[_i] = x[t]",
        *("barrier(y)", "pass", "its store may come before the atomic"),
    ),
    "read beside global atomics": (
        "atomic(add, y[g], x[_i])\n?\nx[_i] = y[g]",
        *("barrier(y)", "pass", "its read may come before the atomic"),
    ),
    "global read after a store": (
        "y[_i] = x[_i]\nbarrier(?)\nx[_i] = y[64*g + 63 - t]",
        *("y", "s", r"thread 0: a race on y\[63\]: its read .* store of task 0, thread 63"),
    ),
    "global store after a read": (
        "v: int32 = x[64*g + 63 - t]\n?\nx[_i] = v",
        *(
            "barrier(x)",
            "pass",
            r"thread 0: a race on x\[0\]: its store .* read of task 0, thread 63",
        ),
    ),
    "a barrier does not order another task's read": (
        "v: int32 = x[t + ?]\nbarrier(x)\nx[_i] = v",
        *("64*g", "0", r"task 0, thread 0: a race on x\[0\].* read of task 1, thread 0"),
    ),
    "barrier in a branch": ("if ? - 1 < 0:\n    barrier(s)", "g", "t//32", "reach this barrier"),
    "barrier in a ragged loop": (
        "for i in range(0, (t + ?)//64):\n    barrier(s)",
        *("64", "65", "thread 63: only some of the 64 threads of its task"),
    ),
    "barrier after a break": (
        "for i in range(0, 2):\n    if ? - i < 0:\n        break\n    barrier(s)",
        *("g", "t", "thread 1: only some"),
    ),
    "warp shuffle in a branch": (
        "if t - ? < 0:\n    y[_i] = warp_shuffle(x[_i], int32(0))",
        *("32", "33", "thread 32: only some of the 32 threads of its warp"),
    ),
    "warp shuffle beyond the warp": (
        "y[_i] = warp_shuffle(x[_i], int32(?))",
        "31",
        "32",
        "lane 32",
    ),
    "undefined sum": (
        HALF_WRITTEN + "y[_i] = add(s[t%?], x[_i])",
        *("32", "33", "thread 32: an uninitialised value went into what it stores in y"),
    ),
    "undefined register": ("r[0] = x[t]\ny[_i] = neg(r[?])", "0", "1", "read of r"),
    "undefined address": (HALF_WRITTEN + "y[_i] = x[lookup(s[?], 9)]", "0", "t", "an address"),
    "undefined mask": (HALF_WRITTEN + "y[_i, lt(s[?], x[0])] = x[0]", "0", "t", "decides a mask"),
    "undefined branch": (HALF_WRITTEN + "if lt(s[?], x[0]):\n    pass", "0", "t", "a branch"),
    "undefined while": (HALF_WRITTEN + "while lt(s[?], x[0]):\n    break", "0", "t", "a branch"),
    "undefined switch": (
        HALF_WRITTEN + "match s[?]:\n    case _:\n        pass",
        *("0", "t", "decides a branch"),
    ),
    "undefined loop": (
        HALF_WRITTEN + "for i in range(0, lookup(s[?], 2)):\n    pass",
        *("0", "t", "decides the end of a loop"),
    ),
    "undefined choice": (
        HALF_WRITTEN + "y[_i] = where(lt(s[?], x[0]), x[1], x[2])",
        *("0", "t", "uninitialised"),
    ),
    "not discarded by a where": (
        HALF_WRITTEN + "y[_i] = where(t - ? < 0, neg(s[t]), x[0])",
        *("32", "33", "thread 32: an uninitialised"),
    ),
    "not discarded by a mask": (HALF_WRITTEN + "y[_i, t - ? < 0] = neg(s[t])", "32", "33", "unin"),
    "not discarded by an and": (
        HALF_WRITTEN + "if and_(t - ? < 0, lt(s[t], x[0])):\n    pass",
        *("32", "33", "thread 32: an uninitialised"),
    ),
    "not discarded by a shuffle": (
        "r[0] = x[t]\ny[_i] = neg(shuffle(r[lane(4)], x[lane(4)], ?))",
        *("0", "1", "uninitialised"),
    ),
    "undefined through a warp shuffle": (
        "s[t, t%32 - 5 < 0] = x[t]\ny[_i] = neg(warp_shuffle(s[t], int32(?)))",
        *("4", "5", "thread 0: an uninitialised"),
    ),
    "computed, then copied": (
        HALF_WRITTEN + "other[t] = ?\ny[_i] = other[t]",
        *("s[t]", "neg(s[t])", r"read of s in\n    other\[t\] = neg\(s\[t\]\)"),
    ),
    "copied to global memory, then used": (
        HALF_WRITTEN + "y[_i] = s[t]\nx[_i, t - ? < 0] = neg(y[_i])",
        *("32", "33", "read of y"),
    ),
    "atomic on undefined shared": (
        HALF_WRITTEN + "atomic(add, s[?], x[t])\nbarrier(s)\ny[_i] = s[?]",
        *("0", "40", "uninitialised"),
    ),
    "undefined into an atomic": (HALF_WRITTEN + "atomic(add, y[0], s[?])", "0", "t", "unin"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(name):
    body, right, wrong, message = PLANTED[name]
    run(body.replace("?", right))
    with pytest.raises(EmulationError, match=message):
        run(body.replace("?", wrong))


def test_an_error_names_the_kernel_the_statement_the_thread_and_the_read():
    body = """
        v: int32 = s[t]
        for i in range(0, 3):
            if 64 - _i < 0:
                y[_i] = add(v, x[i])"""
    with pytest.raises(EmulationError) as caught:
        run(body)
    assert str(caught.value).splitlines() == [
        "k, task 1, thread 1: an uninitialised value went into what it stores in y",
        "in the statement",
        "    y[64*g + t] = add(v, x[i])",
        "The value comes from the read of s in",
        "    v: int32 = s[t]",
    ]


def test_tasks_in_different_batches_race_too(monkeypatch):
    monkeypatch.setattr(launch, "BATCH_THREADS", 64)
    with pytest.raises(EmulationError, match=r"task 1, thread 0: a race.* task 0, thread 0"):
        run("y[t] = x[g]")
    with pytest.raises(EmulationError, match=r"task 1, thread 0: .* its read .* store of task 0"):
        run("x[_i] = x[t]")


def test_an_update_in_place_races_under_two_names():
    x = np.arange(128, dtype=np.int32)
    emulate(HEAD + "y[_i] = add(x[_i], x[_i])", x=x, y=x)
    assert x.tolist() == list(range(0, 256, 2))
    with pytest.raises(EmulationError, match=r"a race on y\[0\]: its store .* read of task 1"):
        emulate(HEAD + "y[_i] = x[127 - _i]", x=x, y=x)


def test_a_copy_of_undefined_memory_is_not_zeros():
    assert run(HALF_WRITTEN + "y[_i] = s[t]")[31:33].tolist() == [31, -1]


def test_an_incomplete_warp_cannot_shuffle():
    body = "t: block[40]\nif t - ? < 0:\n    x[t] = warp_shuffle(x[t], int32(1))"
    emulate(body.replace("?", "32"), x=(x := np.arange(40)))
    assert x.tolist() == [1] * 32 + list(range(32, 40))
    with pytest.raises(EmulationError, match="thread 32: only some"):
        emulate(body.replace("?", "40"), x=x)


@pytest.mark.parametrize(
    "declaration", ["i: grid[4]\n", "i: block[4]\n", "for i in range(0, 4):\n "]
)
def test_a_variable_must_keep_within_its_bounds(declaration):
    kernel = parsed("x: int64[4]", declaration + "x[i] = x[i]")
    boastful = substitute(kernel, {Var("i", 0, 3): Var("i", 0, 2)})
    with pytest.raises(EmulationError, match=r"i is 3, outside its bounds \[0, 2\]"):
        run_kernel(boastful, TARGETS["sm_80"], [np.arange(4)])


@pytest.mark.parametrize(
    ("target", "body", "n", "message"),
    [
        ("intel", "t: block[257]", 1, "257 threads in a task, and the target allows 256"),
        ("intel", "g: grid[1000*n]", 66, "66000 tasks, and the target allows 65535"),
        ("metal", "a: shared[int8, 32753]\nb: shared[int8, 1]", 1, "32769 bytes of shared"),
        ("sm_80", "g: grid[2097152]\nt: block[1024]", 1, "too many to emulate"),
        ("amx", "t: block[2]", 1, "it has threads, and the target has none"),
        ("sm_80", "pass", 101, r"n is 101, outside its bounds \[0, 100\]"),
    ],
)
def test_a_launch_must_fit_the_target(target, body, n, message):
    with pytest.raises(EmulationError, match=f"cannot launch k: .*{message}"):
        run_kernel(parsed("n: int[0, 100]", body), TARGETS[target], [], [n])


def test_what_the_target_lacks_is_refused():
    with pytest.raises(EmulationError, match="the target has no warps"):
        emulate("x[0] = warp_shuffle(x[0], int32(0))", "amx", x=np.arange(1))
    with pytest.raises(EmulationError, match=r"no atomic add of dtypes\.int16"):
        emulate("atomic(add, x[0], x[0])", x=np.int16([1]))
    with pytest.raises(EmulationError, match=r"no atomic xor of dtypes\.float32"):
        emulate("atomic(xor, x[0], x[0])", x=np.float32([1]))


def test_arguments_are_checked():
    kernel, target = parsed("x: int32[4]", "g: grid[4]\nx[g] = value(g, int32)"), TARGETS["sm_80"]
    memory = DeviceMemory()
    address, block = memory.allocate(64)
    run_kernel(kernel, target, [memory.region(address + 16, 16)], tasks=3)
    assert block.data.view(np.int32)[3:8].tolist() == [-1, 0, 1, 2, -1]
    run_kernel(kernel, replace(target, threads=None), [memory.region(address + 4, 16)])
    for arguments, tasks, message in [
        ([memory.region(address + 4, 16)], 4, "x is misaligned: .* not a multiple of 16"),
        ([memory.region(address, 12)], 4, "x has 12 bytes, and needs 16"),
        ([block], 5, "5 tasks do not fit its grid of 4"),
        ([block, block], 4, r"takes \(1, 0\) buffers and variables, not \(2, 0\)"),
        ([np.zeros(8, np.int32)[::2]], 4, "must be contiguous"),
    ]:
        with pytest.raises(EmulationError, match=message):
            run_kernel(kernel, target, arguments, tasks=tasks)
