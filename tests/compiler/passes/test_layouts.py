"""Layout assignment, before and after."""

from graph_support import assert_pass, inputs, module_of


def test_a_map_follows_the_order_of_its_operand_but_an_output_is_row_major():
    (x,) = inputs((2, 3))
    module = module_of(x.T.exp().contiguous().sin())
    before = """
        %0: float32[2, 3] = input(0)
        %1: float32[3, 2] = permute(%0, order=[1, 0])
        %2: float32[3, 2] = exp(%1)
        %3: float32[3, 2] = contiguous(%2)
        %4: float32[3, 2] = sin(%3)
        return %4"""
    after = """
        %0: float32[2, 3] = input(0)
        %1: float32[3, 2] = permute(%0, order=[1, 0])  # order [1, 0]
        %2: float32[3, 2] = exp(%1)  # order [1, 0]
        %3: float32[3, 2] = contiguous(%2)  # order [1, 0]
        %4: float32[3, 2] = sin(%3)
        return %4"""
    assert_pass("assign_layouts", module, before, after)


def test_a_convolution_puts_channels_last_and_is_copied_to_be_returned():
    x, w = inputs((1, 2, 9), (4, 2, 3))
    module = module_of(x.conv2d(w))
    before = """
        %0: float32[1, 2, 9] = input(0)
        %1: float32[1, 1, 2, 9] = reshape(%0)
        %2: float32[1, 1, 2, 7, 3] = unfold(%1, axis=3, size=3, step=1, dilation=1)
        %3: float32[4, 2, 3] = input(1)
        %4: float32[1, 4, 2, 3] = reshape(%3)
        %5: float32[1, 1, 4, 7] = contract(%2, %4, "abdfg,bcdg->abcf")
        %6: float32[1, 4, 7] = reshape(%5)
        return %6"""
    after = """
        %0: float32[1, 2, 9] = input(0)
        %1: float32[1, 1, 2, 9] = reshape(%0)
        %2: float32[1, 1, 2, 7, 3] = unfold(%1, axis=3, size=3, step=1, dilation=1)
        %3: float32[4, 2, 3] = input(1)
        %4: float32[1, 4, 2, 3] = reshape(%3)
        %5: float32[1, 1, 4, 7] = contract(%2, %4, "abdfg,bcdg->abcf")  # order [3, 2]
        %6: float32[1, 1, 4, 7] = contiguous(%5)
        return %6"""
    assert_pass("assign_layouts", module, before, after)


def test_an_input_or_a_repeated_output_gets_a_copy():
    (x,) = inputs((4,))
    module = module_of(x.clone(), x.exp(), x.exp())
    before = """
        %0: float32[4] = input(0)
        %1: float32[4] = exp(%0)
        return %0, %1, %1"""
    after = """
        %0: float32[4] = input(0)
        %1: float32[4] = contiguous(%0)
        %2: float32[4] = exp(%0)
        %3: float32[4] = contiguous(%2)
        return %1, %2, %3"""
    assert_pass("assign_layouts", module, before, after)
