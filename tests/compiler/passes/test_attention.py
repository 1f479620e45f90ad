"""Attention that is spelled out: what is fused, and that it gives the same values."""

from graph_support import assert_pass, inputs, module_of


def test_the_scale_and_the_mask_move_into_the_kernel():
    q, k, v, mask = inputs((9, 4), (4, 8), (8, 2), (9, 8))
    module = module_of(((q @ k) * 0.5 + mask).softmax() @ v)
    before = """
        %0: float32[9, 4] = input(0)
        %1: float32[4, 8] = input(1)
        %2: float32[9, 8] = contract(%0, %1, "ab,bc->ac")
        %3: float32[9, 8] = mul(%2, 0.5)
        %4: float32[9, 8] = input(2)
        %5: float32[9, 8] = add(%3, %4)
        %6: float32[9, 1] = reduce(%5, combiner=max, axes=[1])
        %7: float32[9, 8] = expand(%6)
        %8: float32[9, 8] = sub(%5, %7)
        %9: float32[9, 8] = exp(%8)
        %10: float32[9, 1] = reduce(%9, combiner=add, axes=[1])
        %11: float32[9, 1] = div(1.0, %10)
        %12: float32[9, 8] = expand(%11)
        %13: float32[9, 8] = mul(%9, %12)
        %14: float32[8, 2] = input(3)
        %15: float32[9, 2] = contract(%13, %14, "ab,bc->ac")
        return %15"""
    after = """
        %0: float32[9, 4] = input(0)
        %1: float32[1, 9, 4] = reshape(%0)
        %2: float32[4, 8] = input(1)
        %3: float32[8, 4] = permute(%2, order=[1, 0])
        %4: float32[8, 2] = input(3)
        %5: float32[9, 8] = input(2)
        %6: float32[1, 9, 8] = reshape(%5)
        %7: (float32[1, 9, 2], float32[1, 9], float32[1, 9]) = attention_forward(%1, %3, %4, %6, scale=1.0, causal=False, modifier=add(mul(score, 0.5), extra1), zero_if_masked=False)
        %8: float32[1, 9, 2] = result(%7, number=0)
        %9: float32[9, 2] = reshape(%8)
        return %9"""
    assert_pass("fuse_attention", module, before, after)
