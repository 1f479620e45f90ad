"""Each invariant that `verifier.py` lists, broken once."""

import pytest
from kernel_support import parsed

from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import const
from weftgrad.ir.graph.primitives import Iota
from weftgrad.ir.index import Axis, Bound, Lane, Var
from weftgrad.ir.kernel.statements import Assign, Barrier, Buffer, Kernel, Load, Local, Loop, Store
from weftgrad.ir.kernel.verifier import verify

HEADING = "b: int32[8], f: float32[8], n: int[1, 8]"
BROKEN_TEXT = [
    ("for n in range(0, 2):\n  pass", "n is declared twice"),
    ("v: int32 = b[0]\nv: float32 = f[0]", "v is declared twice"),
    ("v: int32 = v", "v is used but not declared"),
    ("if n - 2 < 0:\n  v: int32 = b[0]\nb[0] = v", "v is used but not declared"),
    ("for i in range(0, 2):\n  pass\nb[i] = b[0]", "i is used but not declared"),
    ("v: int32 = f[0]", "v cannot hold dtypes.float32"),
    ("v: int32[2] = b[lane(4)]", "v has other lanes"),
    ("b[0] = f[0]", "b cannot hold dtypes.float32"),
    ("b[0] = b[lane(4)]", "a vector is stored at a single offset"),
    ("b[lane(2)] = b[lane(4)]", "different shapes"),
    ("atomic(add, b[lane(2)], b[0])", "an atomic takes a scalar"),
    ("atomic(sub, b[0], b[0])", "an atomic cannot sub"),
    ("if b[0]:\n  pass", "a condition must be a scalar bool"),
    ("while lane(4) - n < 0:\n  pass", "a condition must be a scalar bool"),
    ("for i in range(0, lane(4)):\n  pass", "the ends of a loop must be scalars"),
    ("if n - 2 < 0:\n  break", "break is outside a loop"),
    ("match f[0]:\n  case _: pass", "a switch takes a scalar integer"),
    ("match b[0]:\n  case 1: pass\n  case 1: pass\n  case _: pass", "a case occurs twice"),
    ("match b[0]:\n  case 4294967296: pass\n  case _: pass", "a case does not fit"),
    ("b[n + 7] = b[0]", r"n \+ 7 is outside b\[8\]"),
    ("b[0] = b[-1]", "-1 is outside b"),
    ("b[0] = shuffle(b[lane(2)], b[lane(2)], 4)", "a shuffle picks a missing lane"),
    ("f[0] = mma(f[0], f[0], f[0], 16, 8, 8, 32)", "does not fill a tile of 128"),
]

b, i, one = Buffer("b", int32, 8), Var("i", 0, 3), const(1, int32)
other = Buffer("other", int32, 8)


def kernel(*body, grid=()):
    return Kernel("k", (b,), (), grid, (), body)


BROKEN_NODES = [
    (kernel(Store(other, 0, one)), "other is not declared"),
    (kernel(Store(b, 0, Load(other, 0))), "other is used but not declared"),
    (kernel(Barrier((other,))), "a buffer is not declared"),
    (kernel(Store(b, 0, one, one)), "a mask must be bool"),
    (kernel(Store(b, Axis("a", 4), one)), "a is used but not declared"),
    (kernel(Store(b, Bound(i, 2), one)), "i is used but not declared"),
    (kernel(Assign(Local("v", int32, (4,)), Iota(4, int32))), "Iota does not belong"),
    (kernel(Loop(i, 0, 5, ())), "i has bounds that its loop exceeds"),
    (kernel(Loop(i, -1, 4, ())), "i has bounds that its loop exceeds"),
    (kernel(grid=((i, 5),)), "i has wrong bounds"),
    (kernel(grid=((i, Var("n", 1, 4)),)), "the extent of i"),
    (kernel(grid=((i, Lane(4)),)), "the extent of i"),
]


@pytest.mark.parametrize(("body", "message"), BROKEN_TEXT)
def test_broken_text(body, message):
    broken = parsed(HEADING, body)
    with pytest.raises(CompilerError, match=message):
        verify(broken)


@pytest.mark.parametrize(("broken", "message"), BROKEN_NODES)
def test_broken_nodes(broken, message):
    with pytest.raises(CompilerError, match=message):
        verify(broken)


def test_a_mask_allows_what_is_otherwise_outside():
    masked = parsed(HEADING, "b[n + 7, n - 2 < 0] = b[-1, n - 2 < 0]")
    verify(masked)
    with pytest.raises(CompilerError, match="outside"):
        verify(parsed(HEADING, "b[n + 7, n - 2 < 0] = b[-1]"))


def test_the_error_names_the_pass_and_the_statement():
    broken = parsed(HEADING, "b[0] = b[1]\nfor i in range(0, n):\n  b[i] = f[i]")
    place = r"k, after unroll, at statement 2 \(Loop\) > statement 1 \(Store\)"
    with pytest.raises(CompilerError, match=place):
        verify(broken, blame="unroll")
