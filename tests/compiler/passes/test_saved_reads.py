"""A small write costs what it touches, even if it reads the tensor that it writes to."""

import numpy as np
import pytest
import torch
from graph_support import assert_pass, assert_unchanged, inputs, module_of
from support import check, normal, stored

from weftgrad import Context, GlobalCounters, TinyJit, Variable

ROWS = np.array([3, 1, 8])
STATEMENTS = [
    "x[5] += x[7]",
    "x[5] = x[7]",
    "x[rows] += 1",
    "x[rows] *= x[rows + 1]",
    "x[rows, rows] -= 2",
    "x[2, rows] += x[rows, 2]",
    "x[rows, 3:9] += 1",
    "x[2:][rows] += 1",
    "x.reshape(2, -1, x.shape[1])[1][rows] = x[:3] + 0",
    "x[:, 1:][rows, 2] += 1",
    "x.T[:, rows] += 1",
    "x[1:5] = x[0:4] + 0",
    "x[:4, :4] = x[:4, :4].T + 0",
    "x[5] = x[:4].sum(0)",
    "x[rows] = x[rows].flip(0)",
    "x[x[0, :2].abs().int()] = 7",
    "a = x[5] + 0; x[5] = x[7]; x[7] = a",
    "a = x[rows]; x[rows] = 0; x[0] = (a * x[:3]).sum(0)",
    "for i in range(1, 6): x[i] += x[i - 1]",
]


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_small_update_does_not_cost_the_whole_tensor(statement, jit):
    x, want, rows = stored(normal(4096, 64)), torch.tensor(normal(4096, 64)), stored(ROWS)
    source, names = f"def update(x, rows):\n    {statement}", {}
    exec(source, names)
    update = TinyJit(names["update"]) if jit else names["update"]
    for _ in range(3):
        address = x._value.buffer.address
        GlobalCounters.reset()
        update(x, rows)
        x.realize()
        assert GlobalCounters.global_mem < x.nbytes() // 50 and x._value.buffer.address == address
        names["update"](want, torch.tensor(ROWS))
    check(x, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("target", ["amx", "sm_80"])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_no_thread_reads_what_another_writes(statement, target):
    want = torch.tensor(normal(60, 12))
    with Context(DEV="EMU", EMU_TARGET=target):
        x = stored(want.numpy())
        exec(statement, {"x": x, "rows": stored(ROWS)})
        x.realize()
    exec(statement, {"x": want, "rows": torch.tensor(ROWS)})
    check(x, want, rtol=1e-5, atol=1e-5)


def test_at_a_symbolic_position():
    x, want = stored(normal(4096, 64)), normal(4096, 64)
    for n in (1, 9, 4):
        i = Variable("i", 1, 9).bind(n)
        GlobalCounters.reset()
        x[i : 2 * i] += x[:i]
        x.realize()
        assert GlobalCounters.global_mem < x.nbytes() // 50
        want[n : 2 * n] += want[:n]
    check(x, want)


def test_an_earlier_expression_keeps_the_old_values():
    x = stored(before := normal(64, 8))
    doubled, row = x * 2, x[5] + 1
    x[5] += x[7]
    x.realize(row)
    check(doubled, before * 2)
    check(row, before[5] + 1)
    check(x[5], before[5] + before[7])


def test_the_row_that_a_write_still_needs_is_saved_first():
    (x,) = inputs((10, 4))
    x[5] += x[7]
    module = module_of(x, overwrites=((0, 0),))
    before = """
        map(i0 < 4):
            n1 starts as n0
            n1[i0 + 20] = add(n0[i0 + 20], n0[i0 + 28])
        map(i0 < 4):
            n2 starts as n1
            n2[i0 + 20] = n1[i0 + 20]"""
    after = """
        map(i0 < 4):
            saved0[i0] = n0[i0 + 28]
        map(i0 < 4):
            n1 starts as n0
            n1[i0 + 20] = add(n0[i0 + 20], saved0[i0])
        map(i0 < 4):
            n2 starts as n1
            n2[i0 + 20] = n1[i0 + 20]"""
    assert_pass("save_overwritten_reads", module, before, after)


def test_nothing_is_saved_for_an_input_that_keeps_its_values():
    (x,) = inputs((10, 4))
    x[5] += x[7]
    module = module_of(x)
    assert_unchanged("save_overwritten_reads", module)
