"""Buffer aliasing, before and after."""

from graph_support import assert_pass, inputs, module_of


def test_a_write_to_a_donated_input_is_done_in_its_memory():
    (x,) = inputs((10, 4))
    x[2] = 0
    module = module_of(x, overwrites=((0, 0),))
    before = """
        map(i0 < 4):
            n1 starts as n0
            n1[i0 + 8] = 0.0"""
    after = """
        map(i0 < 4):
            n1 starts as n0
            n1[i0 + 8] = 0.0
        n1 reuses n0"""
    assert_pass("write_in_place", module, before, after)


def test_a_write_to_a_live_value_copies_it_first():
    (x,) = inputs((10, 4))
    x[2] = 0
    module = module_of(x)
    before = """
        map(i0 < 4):
            n1 starts as n0
            n1[i0 + 8] = 0.0"""
    after = """
        map(i0 < 40):
            n1[i0] = n0[i0]
        map(i0 < 4):
            n1 starts as n0
            n1[i0 + 8] = 0.0"""
    assert_pass("write_in_place", module, before, after)


def test_an_update_that_reads_other_elements_is_copied_back_at_the_end():
    (x,) = inputs((4, 4))
    module = module_of(x + x.T, overwrites=((0, 0),))
    before = """
        map(i0 < 4, i1 < 4):
            n1[4*i0 + i1] = add(n0[4*i0 + i1], n0[4*i1 + i0])"""
    after = """
        map(i0 < 4, i1 < 4):
            n1[4*i0 + i1] = add(n0[4*i0 + i1], n0[4*i1 + i0])
        map(i0 < 16):
            n0[i0] = n1[i0]"""
    assert_pass("write_in_place", module, before, after)
