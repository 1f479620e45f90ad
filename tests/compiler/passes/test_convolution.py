"""Convolution lowering, before and after."""

from graph_support import around, assert_pass, assert_unchanged, inputs, module_of

from weftgrad.backends.emulator.targets import TARGETS


def test_a_convolution_is_a_product_over_a_view_of_windows():
    x, w = inputs((1, 2, 9), (4, 2, 3))
    module = module_of(x.conv2d(w, stride=2, padding=1))
    before = """
        %0: float32[1, 2, 9] = input(0)
        %1: float32[1, 1, 2, 9] = reshape(%0)
        %2: float32[4, 2, 3] = input(1)
        %3: float32[1, 4, 2, 3] = reshape(%2)
        %4: float32[1, 1, 4, 5] = contract(%1, %3, "abde,bcdg->abcf", e=2*f+1*g-1)
        %5: float32[1, 4, 5] = reshape(%4)
        return %5"""
    after = """
        %0: float32[1, 2, 9] = input(0)
        %1: float32[1, 1, 2, 9] = reshape(%0)
        %2: float32[1, 1, 2, 11] = pad(%1, 0.0, widths=[[0, 0], [0, 0], [0, 0], [1, 1]])
        %3: float32[1, 1, 2, 11] = contiguous(%2)
        %4: float32[1, 1, 2, 5, 3] = unfold(%3, axis=3, size=3, step=2, dilation=1)
        %5: float32[4, 2, 3] = input(1)
        %6: float32[1, 4, 2, 3] = reshape(%5)
        %7: float32[1, 1, 4, 5] = contract(%4, %6, "abdfg,bcdg->abcf")
        %8: float32[1, 4, 5] = reshape(%7)
        return %8"""
    assert_pass("lower_convolutions", module, before, after)


def test_a_cpu_widens_a_narrow_image_once_and_a_gpu_does_not():
    x, w = inputs((1, 2, 9), (4, 2, 3), dtype="float16")
    module = module_of(x.conv2d(w))
    on_gpu = module_of(x.conv2d(w), target=TARGETS["sm_80"])
    assert "cast" not in around("lower_convolutions", on_gpu)[1]
    before = """
        %0: float16[1, 2, 9] = input(0)
        %1: float16[1, 1, 2, 9] = reshape(%0)
        %2: float16[4, 2, 3] = input(1)
        %3: float16[1, 4, 2, 3] = reshape(%2)
        %4: float16[1, 1, 4, 7] = contract(%1, %3, "abde,bcdg->abcf", e=1*f+1*g)
        %5: float16[1, 4, 7] = reshape(%4)
        return %5"""
    after = """
        %0: float16[1, 2, 9] = input(0)
        %1: float16[1, 1, 2, 9] = reshape(%0)
        %2: float32[1, 1, 2, 9] = cast(%1)
        %3: float32[1, 1, 2, 7, 3] = unfold(%2, axis=3, size=3, step=1, dilation=1)
        %4: float16[4, 2, 3] = input(1)
        %5: float16[1, 4, 2, 3] = reshape(%4)
        %6: float32[1, 4, 2, 3] = cast(%5)
        %7: float32[1, 1, 4, 7] = contract(%3, %6, "abdfg,bcdg->abcf")
        %8: float16[1, 1, 4, 7] = cast(%7)
        %9: float16[1, 4, 7] = reshape(%8)
        return %9"""
    assert_pass("lower_convolutions", module, before, after)


def test_a_transposed_convolution_has_a_channel_for_each_phase():
    x, w = inputs((1, 2, 5), (2, 3, 2))
    module = module_of(x.conv_transpose2d(w, stride=2))
    before = """
        %0: float32[1, 2, 5] = input(0)
        %1: float32[1, 1, 2, 5] = reshape(%0)
        %2: float32[2, 3, 2] = input(1)
        %3: float32[1, 2, 3, 2] = reshape(%2)
        %4: float32[1, 1, 3, 10] = contract(%1, %3, "abcf,bcdg->abde", e=2*f+1*g)
        %5: float32[1, 3, 10] = reshape(%4)
        return %5"""
    after = """
        %0: float32[1, 2, 5] = input(0)
        %1: float32[1, 1, 2, 5] = reshape(%0)
        %2: float32[1, 1, 2, 5, 1] = unfold(%1, axis=3, size=1, step=1, dilation=1)
        %3: float32[2, 3, 2] = input(1)
        %4: float32[1, 2, 3, 1, 2] = reshape(%3)
        %5: float32[1, 2, 3, 1, 2] = slice(%4, 0, axis=3, count=1, step=-1)
        %6: float32[1, 1, 3, 5, 2] = contract(%2, %5, "abceg,bcdgh->abdeh")
        %7: float32[1, 3, 10] = reshape(%6)
        return %7"""
    assert_pass("lower_convolutions", module, before, after)


def test_a_matmul_stays():
    a, b = inputs((2, 3), (3, 4))
    module = module_of(a @ b)
    assert_unchanged("lower_convolutions", module)
