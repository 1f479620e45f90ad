"""Bounds on integer expressions hold for every value, and are tight where a kernel needs that."""

import operator
import random

import numpy as np
import pytest

from weftgrad.ir.dtype import int8, int32, uint8
from weftgrad.ir.expr import Op, const
from weftgrad.ir.kernel.statements import Buffer, Load
from weftgrad.ir.ranges import range_of, reads_as

BYTE = Load(Buffer("x", uint8, 1), 0)
OPERATIONS = {
    **{Op.ADD: operator.add, Op.SUB: operator.sub, Op.MAX: np.maximum, Op.MIN: np.minimum},
    **{Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor},
    **{Op.SHL: np.left_shift, Op.SHR: np.right_shift},
}


def random_function(rng, dtype, depth):
    """An expression of `BYTE`, and its value for each of the 256."""
    if not depth:
        if rng.random() < 0.5:
            return BYTE.cast(dtype), np.arange(256).astype(dtype.name)
        number = rng.choice([n for n in (-100, -1, 0, 1, 3, 4, 15, 127, 200) if n >= dtype.min])
        number = min(number, dtype.max)
        return const(number, dtype), np.full(256, number, dtype.name)
    inner, op = rng.choice([int8, uint8, int32]), rng.choice(list(OPERATIONS))
    (a, x), (b, y) = (random_function(rng, inner, rng.randrange(depth)) for _ in "ab")
    return a.apply(op, b).cast(dtype), OPERATIONS[op](x, y).astype(dtype.name)


@pytest.mark.parametrize("dtype", [int8, uint8, int32])
def test_no_value_is_outside_its_bounds(dtype):
    rng = random.Random(0)
    for _ in range(400):
        expression, values = random_function(rng, dtype, 3)
        low, high = range_of(expression)
        assert low <= values.min() and values.max() <= high, expression


def test_fields_of_a_byte():
    assert range_of(BYTE & 15 | (BYTE >> 7 & 1) << 4) == (0, 31)
    assert reads_as(BYTE & 127, int8) and not reads_as(BYTE, int8)
