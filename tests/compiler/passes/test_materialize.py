"""Which nodes get a buffer, and why."""

from graph_support import assert_pass, inputs, module_of


def test_anchors_and_expensive_broadcasts_are_stored_and_the_rest_is_inlined():
    v, x = inputs((8, 1), (8, 64))
    module = module_of((v.exp() * x + 1).max(1, keepdim=True).relu())
    before = """
        %0: float32[8, 1] = input(0)
        %1: float32[8, 1] = exp(%0)
        %2: float32[8, 64] = expand(%1)
        %3: float32[8, 64] = input(1)
        %4: float32[8, 64] = mul(%2, %3)
        %5: float32[8, 64] = add(%4, 1.0)
        %6: float32[8, 1] = reduce(%5, combiner=max, axes=[1])
        %7: float32[8, 1] = relu(%6)
        return %7"""
    after = """
        %0: float32[8, 1] = input(0)  # in n0: it is an input
        %1: float32[8, 1] = exp(%0)  # in n2: a reader takes each element many times
        %2: float32[8, 64] = expand(%1)
        %3: float32[8, 64] = input(1)  # in n1: it is an input
        %4: float32[8, 64] = mul(%2, %3)
        %5: float32[8, 64] = add(%4, 1.0)
        %6: float32[8, 1] = reduce(%5, combiner=max, axes=[1])  # in n3: it needs loops of its own
        %7: float32[8, 1] = relu(%6)  # in n4: it is a result, or a tensor of the program still holds it
        return %7"""
    assert_pass("materialize", module, before, after)


def test_a_value_with_two_readers_is_stored_only_if_it_is_expensive():
    (x,) = inputs((64,))
    cheap, expensive = x + 1, x.exp()
    module = module_of(cheap * expensive, cheap - expensive)
    before = """
        %0: float32[64] = input(0)
        %1: float32[64] = add(%0, 1.0)
        %2: float32[64] = exp(%0)
        %3: float32[64] = mul(%1, %2)
        %4: float32[64] = sub(%1, %2)
        return %3, %4"""
    after = """
        %0: float32[64] = input(0)  # in n0: it is an input
        %1: float32[64] = add(%0, 1.0)
        %2: float32[64] = exp(%0)  # in n1: it has several readers, and is too expensive to compute for each
        %3: float32[64] = mul(%1, %2)  # in n2: it is a result, or a tensor of the program still holds it
        %4: float32[64] = sub(%1, %2)  # in n3: it is a result, or a tensor of the program still holds it
        return %3, %4"""
    assert_pass("materialize", module, before, after)


def test_without_optimisation_everything_is_stored():
    (x,) = inputs((64,))
    module = module_of((x + 1).relu(), optimize=False)
    before = """
        %0: float32[64] = input(0)
        %1: float32[64] = add(%0, 1.0)
        %2: float32[64] = relu(%1)
        return %2"""
    after = """
        %0: float32[64] = input(0)  # in n0: it is an input
        %1: float32[64] = add(%0, 1.0)  # in n1: fusion is off
        %2: float32[64] = relu(%1)  # in n2: it is a result, or a tensor of the program still holds it
        return %2"""
    assert_pass("materialize", module, before, after)
