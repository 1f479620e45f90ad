"""Canonicalisation, before and after."""

from graph_support import assert_pass, assert_unchanged, inputs, module_of


def test_markers_identities_and_stacked_views_go():
    (x,) = inputs((2, 3, 4))
    module = module_of((x * 1).detach().reshape(6, 4).reshape(24).exp())
    before = """
        %0: float32[2, 3, 4] = input(0)
        %1: float32[2, 3, 4] = mul(%0, 1.0)
        %2: float32[2, 3, 4] = detach(%1)
        %3: float32[6, 4] = reshape(%2)
        %4: float32[24] = reshape(%3)
        %5: float32[24] = exp(%4)
        return %5"""
    after = """
        %0: float32[2, 3, 4] = input(0)
        %1: float32[24] = reshape(%0)
        %2: float32[24] = exp(%1)
        return %2"""
    assert_pass("canonicalize", module, before, after)


def test_arithmetic_that_could_change_a_bit_stays():
    (x,) = inputs((4,))
    module = module_of(x * 0 + (x - x) + 0.0)
    assert_unchanged("canonicalize", module)


def test_a_sum_of_broadcast_products_is_a_contraction():
    a, b = inputs((2, 3, 1), (1, 3, 4))
    module = module_of((a * b).sum(1, keepdim=True))
    before = """
        %0: float32[2, 3, 1] = input(0)
        %1: float32[2, 3, 4] = expand(%0)
        %2: float32[1, 3, 4] = input(1)
        %3: float32[2, 3, 4] = expand(%2)
        %4: float32[2, 3, 4] = mul(%1, %3)
        %5: float32[2, 1, 4] = reduce(%4, combiner=add, axes=[1])
        return %5"""
    after = """
        %0: float32[2, 3, 1] = input(0)
        %1: float32[2, 3] = reshape(%0)
        %2: float32[1, 3, 4] = input(1)
        %3: float32[3, 4] = reshape(%2)
        %4: float32[2, 4] = contract(%1, %3, "ab,bc->ac")
        %5: float32[2, 1, 4] = reshape(%4)
        return %5"""
    assert_pass("canonicalize", module, before, after)


def test_the_parts_of_a_concatenation_are_written_in_place():
    a, b = inputs((2,), (3,))
    module = module_of(a.cat(b.exp()))
    before = """
        %0: float32[2] = input(0)
        %1: float32[3] = input(1)
        %2: float32[3] = exp(%1)
        %3: float32[5] = concat(%0, %2, axis=0)
        return %3"""
    after = """
        %0: float32[5] = empty()
        %1: float32[5] = placeholder()
        %2: float32[2] = slice(%1, 0, axis=0, count=2, step=1)
        %3: float32[2] = input(0)
        %4: float32[5] = update(%0, %2, %3)
        %5: float32[3] = slice(%1, 2, axis=0, count=3, step=1)
        %6: float32[3] = input(1)
        %7: float32[3] = exp(%6)
        %8: float32[5] = update(%4, %5, %7)
        return %8"""
    assert_pass("canonicalize", module, before, after)


def test_a_reduction_of_nothing_is_its_identity():
    (x,) = inputs((3, 0))
    module = module_of(x.prod(1, keepdim=True))
    before = """
        %0: float32[3, 0] = input(0)
        %1: float32[3, 1] = reduce(%0, combiner=mul, axes=[1])
        return %1"""
    after = """
        %0: float32[1, 1] = reshape(1.0)
        %1: float32[3, 1] = expand(%0)
        return %1"""
    assert_pass("canonicalize", module, before, after)


def test_contiguous_stays_only_where_it_makes_a_buffer():
    (x,) = inputs((4,))
    module = module_of(x.contiguous().exp().contiguous() + 1)
    before = """
        %0: float32[4] = input(0)
        %1: float32[4] = contiguous(%0)
        %2: float32[4] = exp(%1)
        %3: float32[4] = contiguous(%2)
        %4: float32[4] = add(%3, 1.0)
        return %4"""
    after = """
        %0: float32[4] = input(0)
        %1: float32[4] = exp(%0)
        %2: float32[4] = contiguous(%1)
        %3: float32[4] = add(%2, 1.0)
        return %3"""
    assert_pass("canonicalize", module, before, after)
