"""Kernel ordering, before and after."""

from graph_support import assert_pass, assert_unchanged, inputs, module_of


def test_an_update_waits_for_the_readers_of_what_it_overwrites():
    w, x = inputs((8, 8), (4, 8))
    module = module_of(w * 0.5, x @ w, overwrites=((0, 0),))
    before = """
        map(i0 < 8, i1 < 8):
            n2[8*i0 + i1] = mul(n0[8*i0 + i1], 0.5)
        contract(i0 < 4, i1 < 8):
            n3[8*i0 + i1] = fold(add, mul(n1[8*i0 + k0], n0[8*k0 + i1]) for k0 < 8)"""
    after = """
        contract(i0 < 4, i1 < 8):
            n3[8*i0 + i1] = fold(add, mul(n1[8*i0 + k0], n0[8*k0 + i1]) for k0 < 8)
        map(i0 < 8, i1 < 8):
            n2[8*i0 + i1] = mul(n0[8*i0 + i1], 0.5)"""
    assert_pass("order_kernels", module, before, after)


def test_a_kernel_that_only_makes_outputs_runs_as_soon_as_it_can():
    x, y = inputs((4, 8), (16, 2))
    module = module_of(x.exp().contiguous().T.sum(1), y + 1)
    before = """
        map(i0 < 4, i1 < 8):
            n2[8*i0 + i1] = exp(n0[8*i0 + i1])
        map(i0 < 8):
            n3[i0] = fold(add, n2[8*k0 + i0] for k0 < 4)
        map(i0 < 16, i1 < 2):
            n4[2*i0 + i1] = add(n1[2*i0 + i1], 1.0)"""
    after = """
        map(i0 < 16, i1 < 2):
            n4[2*i0 + i1] = add(n1[2*i0 + i1], 1.0)
        map(i0 < 4, i1 < 8):
            n2[8*i0 + i1] = exp(n0[8*i0 + i1])
        map(i0 < 8):
            n3[i0] = fold(add, n2[8*k0 + i0] for k0 < 4)"""
    assert_pass("order_kernels", module, before, after)


def test_otherwise_the_order_is_that_of_the_program():
    w, x = inputs((8, 8), (4, 8))
    module = module_of(w * 0.5, x @ w)
    assert_unchanged("order_kernels", module)
