import textwrap
from dataclasses import replace

import pytest
from kernel_support import generated_kernels, parsed
from support import normal

from weftgrad import Tensor
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.ir.kernel.cost import Cost, estimate

HEADING = "out: float32[64], x: float32[16], ids: int32[1], n: int[1, 8]"
DOUBLE = "out[0] = add(x[0], x[0])"  # One operation, one load and one store.


def inside(heading, body):
    return f"{heading}\n{textwrap.indent(body, '  ')}"


@pytest.mark.parametrize(
    ("body", "cost"),
    [
        (DOUBLE, Cost(1, 8, 8)),
        ("out[0] = fma(x[0], x[1], x[2])", Cost(2, 16, 16)),
        ("out[lane(8)] = fma(x[lane(8)], x[0], x[0])", Cost(16, 68, 68)),
        ("out[0] = mul(exp(x[0]), exp(x[0]))", Cost(2, 8, 8)),
        ("out[lane(8), lane(8) - 3 < 0] = neg(x[lane(8), lane(8) - 3 < 0])", Cost(3, 24, 24)),
        ("atomic(add, out[0], x[0])", Cost(1, 12, 12)),
        ("s: shared[float32, 4]\ns[0] = x[0]\nout[0] = s[0]", Cost(0, 8, 8)),
        ("out[0] = rarely(lt(x[0], x[1]), exp(sin(x[0])), x[0])", Cost(2, 12, 12)),
        (inside("for i in range(2, 7):", DOUBLE), Cost(5, 40, 40)),
        ("t: grid[3]\nu: block[2]\n" + inside("for i in range(0, 2):", DOUBLE), Cost(12, 96, 96)),
        # All 100 loads are moved, but x has only 64 bytes to touch, and out 256.
        (inside("for i in range(0, 100):", DOUBLE), Cost(100, 800, 320)),
        # A ragged last task, and a guard on the last trip.
        (inside("t: grid[3]\nfor i in range(4*t, min(4*t + 4, 10)):", DOUBLE), Cost(10, 80, 80)),
        (inside("for i in range(0, 4):", inside("if i - 3 < 0:", DOUBLE)), Cost(3, 24, 24)),
        # What depends on data counts at its most, but for a while, which has no most.
        (inside("for i in range(0, lookup(ids[0], 5)):", DOUBLE), Cost(5, 44, 44)),
        (inside("if eq(x[1], x[1]):", "pass") + inside("\nelse:", DOUBLE), Cost(2, 12, 12)),
        (inside("if rarely(eq(x[1], x[1])):", DOUBLE), Cost(1, 4, 4)),
        (inside("while eq(x[1], x[1]):", DOUBLE), Cost(2, 12, 12)),
    ],
)
def test_estimate(body, cost):
    assert estimate(parsed(HEADING, body)) == cost


def test_a_matrix_instruction_is_2mnk_per_warp():
    body = "t: block[64]\nv: float32[4] = float32(0)\nv = mma(v, v, v, 16, 8, 8, 32)"
    assert estimate(parsed(HEADING, body)).ops == 2 * (2 * 16 * 8 * 8)


def test_a_value_is_counted_again_once_its_input_has_changed():
    twice = "out[0] = exp(x[0])\n{}[1] = float32(0)\nout[2] = exp(x[0])"
    assert [estimate(parsed(HEADING, twice.format(b))).ops for b in ("out", "x")] == [1, 2]


def test_index_arithmetic_counts_only_on_request():
    kernel = parsed(HEADING, "for i in range(0, 10):\n  out[3*i + 1] = neg(x[i//3])")
    assert estimate(kernel).ops == 10
    assert estimate(kernel, count_indexing=True).ops == 10 * (1 + 2 + 1)


def test_symbolic_estimates_add_up_and_take_values():
    kernel = parsed(HEADING, "t: grid[n]\n" + inside("for i in range(0, n):", DOUBLE))
    (n,), cost = kernel.variables, estimate(kernel)
    assert cost.ops is n * n
    assert cost.at({n: 3}) == Cost(9, 72, 72)
    assert (cost + cost + Cost(1, 2, 3)).at({n: 8}) == Cost(129, 1026, 2 * (256 + 64) + 3)


@pytest.mark.parametrize("isa", BASELINES)
def test_generated_kernels_cost_what_the_mathematics_does(isa):
    def total(tensor):
        return sum(map(estimate, generated_kernels(tensor, BASELINES[isa].target(4))), Cost())

    a, b, c = Tensor(normal(192, 100)), Tensor(normal(100, 192)), Tensor(normal(1003))
    assert total(a @ b).ops == pytest.approx(2 * 192 * 100 * 192, rel=0.05)
    assert total(c * c + 1) == Cost(2 * 1003, 8 * 1003, 8 * 1003)


@pytest.mark.slow
def test_winograd_counts_less_than_the_direct_convolution_that_it_keeps_for_infinities():
    x, w = Tensor(normal(64, 32, 8, 8)), Tensor(normal(64, 32, 3, 3))
    target = replace(BASELINES["avx2"].target(1), winograd=2)
    kernels = generated_kernels(x.conv2d(w, padding=1), target)
    (product,) = (kernel for kernel in kernels if kernel.name.startswith("winograd"))
    assert 16 / 36 < estimate(product).ops / (2 * 64 * 8 * 8 * 64 * 32 * 9) < 0.6


def test_a_triangle_counts_as_half_a_square():
    body = """
        for i in range(0, 8):
            for j in range(0, i + 1):
                y[j] = neg(y[j])
    """
    assert estimate(parsed("y: float32[8]", body)).ops == 36
