"""Which dtypes each elementwise op takes. Tests that sweep all ops skip the pairs that raise."""

import pytest

from weftgrad import dtypes
from weftgrad.errors import DTypeError
from weftgrad.ir.expr import UNARY, Binary, Op, Unary, const

FOR_ALL = {Op.LT, Op.LE, Op.EQ, Op.NE, Op.MAX, Op.MIN}
ARITHMETIC = {Op.NEG, Op.ABS, Op.RELU, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.REM, Op.POW}
LOGICAL = {Op.NOT, Op.AND, Op.OR, Op.XOR}
FOR_INTEGERS = {Op.SHL, Op.SHR, Op.THREEFRY}


def wanted_instead(op, dtype):
    if dtype.is_float:
        return "integers" if op in LOGICAL | FOR_INTEGERS else None
    if op in ARITHMETIC | FOR_INTEGERS:
        return "numbers" if dtype is dtypes.bool else None
    return None if op in FOR_ALL | LOGICAL else "floats"


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_each_op_takes_exactly_its_dtypes(dtype):
    x = const(1, dtype)

    def build(op):
        return Unary(op, x) if op in UNARY else Binary(op, x, x)

    for op in Op:
        if wanted := wanted_instead(op, dtype):
            with pytest.raises(DTypeError, match=f"^{op} takes {wanted}, not {dtype}$"):
                build(op)
        else:
            assert build(op).op is op
