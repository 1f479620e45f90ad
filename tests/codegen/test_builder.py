"""Kernels written with the builder, with every form of control flow, run on the CPU."""

import numpy as np
import pytest
from kernel_support import run_kernel
from support import check

from weftgrad import Context
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen.builder import Builder
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import FALSE, TRUE, IndexValue, Op, const, less
from weftgrad.ir.index import Lookup, Var
from weftgrad.ir.kernel.statements import Buffer, Load, Loop, Space, statements_in

SIZE = 12
OUT, X = Buffer("out", int32, SIZE), Buffer("x", int32, SIZE)
VALUES = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]


@pytest.fixture
def b():
    return Builder("test", BASELINES["avx2"].target(1))


def number(x):
    return IndexValue.make(x, int32)


def result(builder, **variables):
    out = np.zeros(SIZE, np.int32)
    run_kernel(builder.finish(), out=out, x=np.array(VALUES, np.int32), **variables)
    return out.tolist()


@pytest.mark.parametrize("n", [0, 1, 5, SIZE])
def test_a_local_is_carried_through_a_loop_of_any_length(b, n):
    total = b.local(number(100))
    with b.loop(0, Var("n", 0, SIZE)) as i:
        b.assign(total, total + Load(X, i))
    b.store(OUT, 0, total)
    assert result(b, n=n)[0] == 100 + sum(VALUES[:n])


def test_locals_swap_in_a_loop(b):
    previous, current = b.local(number(0)), b.local(number(1))
    with b.loop(0, SIZE) as i:
        b.store(OUT, i, kept := b.local(current))
        b.assign(current, previous + current)
        b.assign(previous, kept)
    assert result(b) == [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144]


def test_while_if_and_else_count_collatz_steps(b):
    task = b.task(SIZE)
    n, steps = b.local(Load(X, task)), b.local(number(0))
    with b.while_(n.ne(1)):
        with b.if_((n & 1).eq(0)):
            b.assign(n, n >> 1)
        with b.else_():
            b.assign(n, n * 3 + 1)
        b.assign(steps, steps + 1)
    b.store(OUT, task, steps)
    assert result(b) == [7, 0, 2, 0, 5, 19, 1, 8, 5, 7, 5, 3]


def test_break_leaves_only_the_innermost_loop(b):
    with b.loop(0, SIZE) as i:
        found = b.local(number(-1))
        with b.loop(i + 1, SIZE) as j, b.if_(Load(X, j) > Load(X, i)):
            b.assign(found, number(j))
            b.break_()
        b.store(OUT, i, found)
    assert result(b) == [2, 2, 4, 4, 5, -1, 7, 11, 11, 10, 11, -1]


def test_break_in_a_loop_of_one_trip_leaves_that_loop(b):
    with b.loop(0, SIZE) as i, b.loop(0, 1):
        with b.if_(Load(X, i) > 4):
            b.break_()
        b.store(OUT, i, Load(X, i))
    assert result(b) == [0 if x > 4 else x for x in VALUES]


def test_the_ends_of_a_loop_are_read_once(b):
    start = b.local(number(2))
    with b.loop(Lookup(start, 9), Lookup(start, 9) + 1) as i:
        b.assign(start, number(7))
        b.store(OUT, i, start)
    with b.loop(3, Lookup(start, 9)) as i:
        b.assign(start, number(0))
        b.store(OUT, i, number(1))
    assert result(b) == [0, 0, 7, 1, 1, 1, 1, 0, 0, 0, 0, 0]


def test_switch_runs_one_case_and_break_passes_through_it(b):
    with b.loop(0, SIZE) as i:
        picked = b.local(number(0))
        with b.switch(Load(X, i) - 2) as case:
            with case(-1):
                b.assign(picked, number(10))
            with case(3):
                pass
            with case(4):
                b.break_()
            b.assign(picked, -Load(X, i))
        b.store(OUT, i, picked)
    assert result(b) == [-3, 10, -4, 10, 0, -9, -2, 0, 0, 0, 0, 0]


def test_what_is_known_while_building_leaves_no_control_flow(b):
    for place, condition in enumerate((TRUE, FALSE)):
        with b.if_(condition):
            b.store(OUT, place, number(1))
        with b.else_():
            b.store(OUT, place, number(2))
    with b.loop(2, 3) as i:
        b.store(OUT, i + b.task(1), number(3))
    with b.loop(5, 5) as i:
        b.store(OUT, i, number(4))
    assert not any(s.blocks() for s in b.finish().body) and not b.finish().grid
    assert result(b)[:6] == [1, 2, 3, 0, 0, 0]


def test_else_needs_an_if_right_before_it(b):
    with b.if_(Load(X, 0) > 0), b.if_(Load(X, 1) > 0):
        pass
    b.store(OUT, 0, number(1))
    with pytest.raises(CompilerError, match="right after an if_"), b.else_():
        pass


def test_a_load_sees_the_stores_before_it(b):
    b.store(OUT, 0, Load(OUT, 0) + 1)
    with b.loop(0, 3), b.if_(Load(OUT, 0) < 6):
        b.store(OUT, 0, Load(OUT, 0) + 1 + Load(OUT, 0))
    b.store(OUT, 1, Load(OUT, 0) + 1)
    assert result(b)[:2] == [7, 8]


@pytest.mark.parametrize(("rows", "columns"), [(0, 2), (2, 0), (1, 1), (3, 4)])
def test_a_symbolic_grid_runs_each_task_once(b, rows, columns):
    place = b.task(Var("rows", 0, 3)) * 4 + b.task(Var("columns", 0, 4))
    b.store(OUT, place, Load(OUT, place) + 1)
    want = [int(i < rows and j < columns) for i in range(3) for j in range(4)]
    assert result(b, rows=rows, columns=columns) == want


@pytest.mark.parametrize("space", [Space.SHARED, Space.REGISTER])
def test_each_task_has_scratch_of_its_own(b, space):
    task, scratch = b.task(SIZE), b.scratch(int32, 20_000, "scratch", space)
    with b.loop(0, scratch.size) as i:
        b.store(scratch, i, number(task))
    b.barrier(scratch)
    with b.loop(0, scratch.size) as i:
        b.store(OUT, task, Load(OUT, task) + Load(scratch, i))
    with Context(NUM_CPU_THREADS=3):
        assert result(b) == [task * scratch.size for task in range(SIZE)]


def test_atomics_lose_nothing_between_tasks(b):
    task = b.task(200)
    with b.loop(0, 500) as i:
        b.atomic(Op.ADD, OUT, 0, const(1, int32))
        b.atomic(Op.MAX, OUT, 1, number(task * 500 + i))
        b.atomic(Op.MIN, OUT, 2, number(-task))
        with b.if_(less(i, 1)):
            b.atomic(Op.OR, OUT, 3, number(task))
    with Context(NUM_CPU_THREADS=3):
        check(result(b)[:4], [100_000, 99_999, -199, 255])


def test_arguments_are_sorted_by_name_with_scratch_last(b):
    buffers = [Buffer(name, int32, 1) for name in ("b10", "b2")]
    scratch = b.scratch(int32, 1, "a")
    with b.loop(Var("v1", 0, 3), Var("v0", 0, 9)):
        for buffer in (scratch, *buffers):
            b.store(buffer, 0, number(0))
    kernel = b.finish()
    assert kernel.buffers == (*reversed(buffers), scratch)
    assert [var.name for var in kernel.variables] == ["v0", "v1"]
    assert sum(isinstance(s, Loop) for s in statements_in(kernel.body)) == 1
