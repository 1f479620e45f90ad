"""From fused nests to the steps of a plan."""

from graph_support import assert_pass, inputs, module_of


def test_a_temporary_lies_in_the_arena():
    (x,) = inputs((8, 64))
    module = module_of((x - x.max(0)).sum(1))
    before = """
        map(i0 < 64):
            n1[i0] = fold(max, n0[64*k0 + i0] for k0 < 8)
        row(i0 < 8, k0 < 64):
            n2[i0] = fold(add, sub(n0[64*i0 + k0], n1[k0]) for k0 < 64)"""
    after = """
        CPU: column_64_8(input0[0:2048], writes arena0[0:256])
        CPU: row_8_64(input0[0:2048], arena0[0:256], writes output0[0:32])"""
    assert_pass("generate_plan", module, before, after)


def test_work_on_a_constant_input_alone_is_done_ahead():
    w, x = inputs((8, 1), (8, 64))
    module = module_of(w.exp() * x, constant_inputs=(0,))
    before = """
        map(i0 < 8):
            n2[i0] = exp(n0[i0])
        map(i0 < 8, i1 < 64):
            n3[64*i0 + i1] = mul(n2[i0], n1[64*i0 + i1])"""
    after = """
        CPU: map_8_64(input2[0:32], input1[0:2048], writes output0[0:2048])
        when input0 changes:
            CPU: map_8(input0[0:32], writes output0[0:32])"""
    assert_pass("generate_plan", module, before, after)
