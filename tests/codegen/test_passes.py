"""Each kernel pass, as IR before and after. Other tests here check the values that come out."""

from dataclasses import replace

import pytest
from kernel_support import parsed

from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.codegen import passes
from weftgrad.ir.dtype import float16, float32
from weftgrad.ir.expr import Binary, Op, Unary
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.node import walk

CPU = BASELINES["avx2"].target(1)
GPU = replace(TARGETS["sm_80"], threads=replace(TARGETS["sm_80"].threads, most_tasks=4))


def assert_lowers(step, target, heading, before, after):
    got = step(parsed(heading, before), target)
    assert print_kernel(got) == print_kernel(parsed(heading, after))


def operations(kernel):
    return {node.op for node in walk(kernel) if isinstance(node, Unary | Binary)}


def test_a_grid_that_is_too_large_becomes_a_loop():
    before = """
        t: grid[10]
        y[t] = x[t]"""
    after = """
        folded_task: grid[4]
        for trip in range(0, (13 - folded_task)//4):
            y[min(4*trip + folded_task, 9)] = x[min(4*trip + folded_task, 9)]"""
    heading = "x: float32[10], y: float32[10]"
    assert_lowers(passes.fold_grid, GPU, heading, before, after)
    assert_lowers(passes.fold_grid, CPU, heading, before, before)
    fitting = before.replace("10", "4")
    assert_lowers(passes.fold_grid, GPU, heading, fitting, fitting)


def test_a_folded_task_waits_before_it_reuses_shared_memory():
    before = """
        s: shared[float32, 1]
        t: grid[8]
        s[0] = x[t]"""
    after = """
        s: shared[float32, 1]
        folded_task: grid[4]
        for trip in range(0, 2):
            s[0] = x[4*trip + folded_task]
            barrier(s)"""
    assert_lowers(passes.fold_grid, GPU, "x: float32[8]", before, after)


def test_simplification_keeps_every_bit():
    before = """
        y[0] = where(bool(True), x[0], x[1])
        y[1] = mul(x[1], float32(1.0))
        y[2] = mul(x[2], float32(0.0))"""
    after = """
        y[0] = x[0]
        y[1] = x[1]
        y[2] = mul(x[2], float32(0.0))"""
    assert_lowers(passes.simplify, CPU, "x: float32[3], y: float32[3]", before, after)


def test_each_narrow_operation_is_done_in_float32_and_rounded():
    before = "y[0] = neg(add(x[0], x[1]))"
    after = """
        _sum = cast(add(cast(x[0], float32), cast(x[1], float32)), float16)
        y[0] = cast(neg(cast(_sum, float32)), float16)"""
    assert_lowers(passes.widen_narrow_floats, CPU, "x: float16[2], y: float16[1]", before, after)
    assert_lowers(passes.widen_narrow_floats, CPU, "x: float32[2], y: float32[1]", before, before)


def test_a_conversion_that_the_target_lacks_is_done_on_the_bits():
    before = "y[0] = cast(x[0], float32)"
    after = "y[0] = bitcast(shl(cast(bitcast(x[0], uint16), uint32), uint32(16)), float32)"
    assert_lowers(passes.widen_narrow_floats, CPU, "x: bfloat16[1], y: float32[1]", before, after)
    assert_lowers(passes.widen_narrow_floats, CPU, "x: float16[1], y: float32[1]", before, before)


def test_exp_becomes_a_range_reduction_and_a_polynomial():
    before = "y[0] = exp(x[0])"
    after = """
        _low = where(lt(x[0], float32(-104.0)), float32(-104.0), x[0])
        _x = where(lt(float32(89.0), _low), float32(89.0), _low)
        _shifted = fma(_x, float32(1.442695), float32(12582912.0))
        _n = sub(_shifted, float32(12582912.0))
        _r = fma(_n, float32(0.00021219444), fma(_n, float32(-0.693359375), _x))
        _p = fma(fma(float32(0.0013814191), _r, float32(0.008368914)), _r, float32(0.041668408))
        _p = fma(fma(_p, _r, float32(0.1666652)), _r, float32(0.49999994))
        _p = fma(fma(_p, _r, float32(1.0)), _r, float32(1.0))
        _e = sub(bitcast(_shifted, int32), bitcast(float32(12582912.0), int32))
        _half = shr(_e, int32(1))
        _first = bitcast(shl(add(_half, int32(127)), int32(23)), float32)
        _second = bitcast(shl(add(sub(_e, _half), int32(127)), int32(23)), float32)
        y[0] = mul(mul(_p, _first), _second)"""
    assert_lowers(passes.expand_math, CPU, "x: float32[1], y: float32[1]", before, after)


def test_a_float64_function_is_expanded_only_where_there_is_no_maths_library():
    kernel = parsed("x: float64[1], y: float64[1]", "y[0] = sin(x[0])")
    assert passes.expand_math(kernel, CPU) is kernel
    expanded = passes.expand_math(kernel, replace(CPU, has_math_library=False))
    assert Op.SIN not in operations(expanded)


@pytest.mark.parametrize("optimize", [False, True])
def test_functions_of_narrow_floats_are_widened_and_then_expanded(optimize):
    kernel = parsed("x: float16[1], y: float16[1]", "y[0] = exp(x[0])")
    lowered = passes.lower(kernel, CPU, passes.Options(optimize, verify=True))
    dtypes = {node.dtype for node in walk(lowered) if isinstance(node, Unary | Binary)}
    assert Op.EXP not in operations(lowered)
    assert float32 in dtypes
    assert float16 not in dtypes
