"""Where a body's carries and stacks lie in memory, and what is packed before the loop."""

import textwrap

from graph_support import around, assert_pass, inputs, module_of

from weftgrad import cond, scan, while_loop


def assert_plan(module, text):
    assert around("generate_plan", module)[1] == textwrap.dedent(text).strip()


def test_a_carry_is_updated_in_place_and_a_stack_is_stored_to_directly():
    h, xs = inputs((8,), (5, 8))
    before = """
        map(i0 < 8):
            n2[i0] = n0[i0]
        n2, n3 = for_loop(n1, n0)"""
    after = """
            for loop0 < 5:
                map(i0 < 8):
                    t0 = mul(n2[i0], n1[8*loop0 + i0])
                    body0_n2[i0] = t0
                    n3[8*loop0 + i0] = t0
        body0_n2 reuses n2"""
    module = module_of(*scan(lambda h, x: (h * x,) * 2, h, xs))
    assert_pass("compile_bodies", module, before, before + after)


def test_a_carry_that_is_read_elsewhere_is_copied_or_if_large_swapped():
    def flipped(size):
        return module_of(scan(lambda h, _: (h.flip(0) + h, None), *inputs((size,)), length=9)[0])

    copied = """
        CPU: map_8(input0[0:32], writes output0[0:32])
        for loop0 < 9:
            CPU: map_8(output0[0:32], writes arena0[0:32])
            CPU: map_8(arena0[0:32], writes output0[0:32])"""
    swapped = """
        CPU: map_1024(input0[0:4096], writes output0[0:4096])
        CPU: map_1024(output0[0:4096], writes arena0[0:4096])
        for loop0 < 9:
            CPU: map_1024(arena0[0:4096], writes arena1[0:4096])
            CPU: Swap(writes arena0[0:4096], writes arena1[0:4096])
        CPU: map_1024(arena0[0:4096], writes output0[0:4096])"""
    assert_plan(flipped(8), copied)
    assert_plan(flipped(1024), swapped)


def test_a_weight_is_packed_before_the_loop_or_once_for_all_runs():
    h, w = inputs((4, 64), (64, 64))
    y = scan(lambda h, _: ((h @ w.T).relu(), None), h, length=9)[0]
    each_run = around("generate_plan", module_of(y))[1]
    assert each_run.index("pack_b") < each_run.index("for loop0") and each_run.count("pack_b") == 1
    once = around("generate_plan", module_of(y, constant_inputs=(1,)))[1]
    assert once.index("pack_b") > once.index("when input1 changes") and once.count("pack_b") == 1


def test_a_weight_that_the_loop_changes_is_packed_in_it():
    h, w = inputs((4, 64), (64, 64))
    y = scan(lambda w, _: (w * 2, h @ w.T), w, length=9)[1]
    text = around("generate_plan", module_of(y, constant_inputs=(0,)))[1]
    assert "when" not in text and "\nCPU: pack_b" not in text


def test_a_branch_in_a_while_loop():
    def step(x):
        return cond(x[1] > 0, lambda: x * 2, lambda: x + 1)

    text = """
        CPU: map(input0[0:4], writes arena0[0:1])
        CPU: map_8(input0[0:32], writes output0[0:32])
        while arena0[0:1]:
            CPU: map(output0[4:8], writes arena0[64:65])
            if arena0[64:65]:
                CPU: map_8(output0[0:32], writes arena0[128:160])
            if not arena0[64:65]:
                CPU: map_8(output0[0:32], writes arena0[128:160])
            CPU: map(arena0[128:132], writes arena0[0:1])
            CPU: map_8(arena0[128:160], writes output0[0:32])"""
    assert_plan(module_of(while_loop(lambda x: x[0] < 9, step, *inputs((8,)))), text)
