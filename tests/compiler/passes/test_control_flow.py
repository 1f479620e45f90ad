"""Dead results and carries go, and views move into the body."""

import numpy as np
from graph_support import around, assert_pass, inputs, module_of

from weftgrad import Tensor, scan


def test_only_what_the_results_need_is_carried():
    h, w = inputs((8,), (8, 8))

    def step(carry, _):
        h, unused, same = carry
        return (h * same + w.T[0], unused + h, same), -h

    before = """
        %0: float32[8] = input(0)
        %1: float32[8, 8] = input(1)
        %2: float32[8, 8] = permute(%1, order=[1, 0])
        %3: float32[1, 8] = slice(%2, 0, axis=0, count=1, step=1)
        %4: float32[8] = reshape(%3)
        %5: ({}) = for_loop(%0, %0, %0, %4, carried=3, length=5)
            body:
                %0: float32[8] = parameter(number=0)
                %1: float32[8] = parameter(number=2)
                %2: float32[8] = mul(%0, %1)
                %3: float32[8] = parameter(number=3)
                %4: float32[8] = add(%2, %3)
                %5: float32[8] = parameter(number=1)
                %6: float32[8] = add(%5, %0)
                %7: float32[8] = neg(%0)
                return %4, %6, %1, %7, %0, %5, %1
        %6: float32[8] = result(%5, number=0)
        return %6""".format(", ".join(["float32[8]"] * 3 + ["float32[5, 8]"] * 4))
    after = """
        %0: float32[8] = input(0)
        %1: float32[8, 8] = input(1)
        %2: (float32[8]) = for_loop(%0, %0, %1, carried=1, length=5)
            body:
                %0: float32[8] = parameter(number=0)
                %1: float32[8] = parameter(number=1)
                %2: float32[8] = mul(%0, %1)
                %3: float32[8, 8] = parameter(number=2)
                %4: float32[8, 8] = permute(%3, order=[1, 0])
                %5: float32[1, 8] = slice(%4, 0, axis=0, count=1, step=1)
                %6: float32[8] = reshape(%5)
                %7: float32[8] = add(%2, %6)
                return %7
        %3: float32[8] = result(%2, number=0)
        return %3"""
    last = scan(step, (h, h, h), length=5)[0][0]
    assert_pass("simplify_control_flow", module_of(last), before, after)


def test_invariant_work_stays_outside_unless_it_unpacks_bytes():
    (h,), packed = inputs((64,)), Tensor(np.zeros(64, np.uint8))
    last = scan(lambda c, _: (c * (packed & 15).float() + h.exp(), None), h, length=5)[0]
    outside, inside = around("simplify_control_flow", module_of(last))[1].split("body:")
    assert "exp(" in outside and "exp(" not in inside
    assert "and(" in inside and "cast(" not in outside


def test_a_scan_and_its_gradient_are_two_loops():
    h, xs, w = inputs((2, 32), (5, 2, 32), (32, 32))
    loss = scan(lambda h, x: ((h @ w + x).tanh(), None), h, xs)[0].sum()
    text = around("simplify_control_flow", module_of(loss, *loss.gradient(w)))[1]
    products = [line for line in text.splitlines() if "contract(" in line]
    assert text.count("for_loop(") == 2
    # One in each loop, and the weight's gradient after them.
    assert [line.startswith(" ") for line in products] == [True, True, False]


def test_a_lookup_in_a_loop_does_not_pass_over_its_table():
    (h, table), ids = inputs((2, 8), (100, 8)), Tensor(np.zeros((5, 2), np.int32))
    loss = scan(lambda h, i: ((h + table[i]).tanh(), None), h, ids)[0].sum()
    text = around("compile_bodies", module_of(*loss.gradient(table)))[1]
    backward = text.split("for loop0")[-1]
    assert "scatter(" in backward and "< 800" not in backward and "< 100" not in backward
