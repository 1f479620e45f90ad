"""The printer and the parser are each other's inverse."""

import re
import textwrap

import pytest
from kernel_support import generated_kernels
from support import normal

from weftgrad import Tensor, Variable
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen.passes import Options, lower
from weftgrad.errors import CompilerError
from weftgrad.ir.kernel.asynchronous import NAMES
from weftgrad.ir.kernel.dots import TileStatement
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.kernel.statements import Statement, statements_in
from weftgrad.ir.kernel.verifier import verify

EVERYTHING = """\
def everything(out: float32[64], x: float32[64], ids: int32[8], \
a: image[float16, 2, 3, 64], b: image[float32, 1, 1, 16], n: int[1, 8]):
    tile: shared[float32, 32]
    few: register[int32, 4]
    task: grid[n]
    thread: block[32]
    total: float32[4] = float32(-0.0)
    for i in range(0, min(n, 4)):
        total = fma(x[4*i + lane(4), lane(4) - 3 < 0], float32('inf'), total)
        if lt(x[i], float32('nan')):
            break
        else:
            tile[thread] = shuffle(total, total, 5)
    if rarely(task - 1 < 0):
        tile[thread] = x[0]
    barrier(tile)
    count: int32 = value(task%3, int32)
    while and_(lt(count, ids[0]), not_(bool(False))):
        count = min_(add(count, int32(1)), int32(9))
    match count:
        case -1:
            few[0] = bitcast(x[0], int32)
        case 2:
            pass
        case _:
            atomic(add, out[lookup(count, 63)], cast(count, float32))
    total = mma(total, total, total, 16, 8, 8, 32)
    out[lane(4), n - 2 < 0] = rarely(eq(total, total), neg(total), total)
    out[(-7)//n + 20] = where(task - 1 < 0, x[1], x[2])
    store_texel(b, 0, 0, texel(a, task, -1, bool(True)))
    seen: uint64 = lane_bits(lt(total, total))
    poke(address_of(few), peek(seen, int16, 2))
    compare_swap(address_of(tile), seen, uint64(1))
    fence()
    prefetch(x, task + 64)
    require(task - 1 < 0, 'a "message"')
    call('other', seen, (x, 3, count))
"""


def test_every_kind_of_statement_reads_and_prints_back():
    verify(kernel := parse_kernel(EVERYTHING))
    # The others are in test_hopper_faults.py and test_dots.py.
    kinds = set(Statement.__subclasses__()) - NAMES.keys() - {TileStatement}
    assert {type(s) for s in statements_in(kernel.body)} == kinds
    assert print_kernel(kernel) == EVERYTHING


def test_an_abbreviation_is_not_used_after_what_it_reads_has_changed():
    kernel = parse_kernel(
        textwrap.dedent("""
        def twice(b: float32[4]):
            b[1] = exp(mul(b[0], float32(3.0)))
            b[0] = sin(mul(b[0], float32(3.0)))
            b[2] = cos(mul(b[0], float32(3.0)))""")
    )
    assert print_kernel(kernel).count("mul(") == 3
    assert parse_kernel(print_kernel(kernel)) is kernel


def test_a_name_may_have_another_type_in_another_block():
    blocks = [f" if b[0]:\n  v: {t} = {t}(1)\n" for t in ("int32", "float32", "int32")]
    kernel = parse_kernel("def reuse(b: bool[1]):\n" + "".join(blocks))
    assert parse_kernel(print_kernel(kernel)) is kernel


def ones(*shape):
    return Tensor(normal(*shape))


PROGRAMS = {
    "matmul": lambda: (ones(37, 50) @ ones(50, 29)).relu(),
    "convolution": lambda: ones(2, 3, 9, 9).conv2d(ones(5, 3, 3, 3), padding=1, stride=2),
    "softmax": lambda: ones(9, 70).softmax(),
    "views": lambda: ones(6, 10).T.reshape(4, 15).flip(1).pad((1, 2)).sin().half(),
    "gather": lambda: ones(9, 20)[Tensor([3, 1, 3])].sum(0),
    "random": lambda: Tensor.randn(33),
    "symbolic": lambda: ones(50, 7)[: Variable("n", 1, 50).bind(3)].exp().sum(0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_generated_kernels_read_back_before_and_after_lowering(name):
    target = BASELINES["avx2"].target(cores=4)
    for kernel in generated_kernels(PROGRAMS[name](), target):
        for version in (kernel, lower(kernel, target, Options())):
            assert parse_kernel(print_kernel(version)) is version


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "a single `def`"),
        ("def k(:", "line 1"),
        ("def k(b):\n pass", "line 1: `b` is not kernel IR"),
        ("def k(b: 3[4]):\n pass", "line 1"),
        ("def k(b: int32[4]):\n b[0] = missing", "line 2: missing is not defined"),
        ("def k(b: int32[4]):\n pass\n import os", "line 3: `import os` is not kernel IR"),
        ("def k(b: int32[4]):\n b[0] = add(b[0], float32(1))", "line 2: operands have different"),
        ("def k(b: int32[4]):\n b[0] = launch(b[0])", "line 2: 'launch'"),
        ("def k(b: int32[4]):\n b[0] = 1", "line 2: `1` is not a typed value"),
        ("def k(b: int32[4]):\n b[b[0]] = b[1]", "line 2: `b[0]` is not an index"),
        ("def k(b: int32[4]):\n b = b[0]", "line 2: `b` is not a local"),
    ],
)
def test_bad_text_is_refused_with_its_line(text, message):
    with pytest.raises(CompilerError, match=re.escape(message)):
        parse_kernel(text)
