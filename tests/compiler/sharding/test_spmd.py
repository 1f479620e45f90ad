"""SPMD partitioning, before and after."""

from graph_support import assert_pass, assert_unchanged, inputs, module_of


def test_a_map_runs_on_each_shard():
    x = inputs((8, 4))[0].shard(("CPU", "CPU:1"), 0).realize()
    module = module_of(x.exp())
    before = """
        %0: float32[8, 4] = input(0)
        %1: float32[8, 4] = exp(%0)
        return %1"""
    after = """
        %0: float32[4, 4] = input(0)
        %1: float32[4, 4] = exp(%0)
        return %1"""
    assert_pass("shard", module, before, after)


def test_a_small_sum_over_the_split_axis_is_gathered_and_finished_on_each_device():
    x = inputs((8, 4))[0].shard(("CPU", "CPU:1"), 0).realize()
    module = module_of(x.sum(0, keepdim=True))
    before = """
        %0: float32[8, 4] = input(0)
        %1: float32[1, 4] = reduce(%0, combiner=add, axes=[0])
        return %1"""
    after = """
        %0: float32[4, 4] = input(0)
        %1: float32[1, 4] = reduce(%0, combiner=add, axes=[0])
        %2: float32[4] = reshape(%1)
        %3: float32[4] = pad(%2, 0.0, widths=[[0, 0]])
        %4: float32[2, 4] = exchange(%3, pattern=gather, origin=[CPU, CPU:1], destination=[CPU, CPU:1])
        %5: float32[2, 4] = slice(%4, 0, axis=1, count=4, step=1)
        %6: float32[2, 1, 4] = reshape(%5)
        %7: float32[1, 1, 4] = reduce(%6, combiner=add, axes=[0])
        %8: float32[1, 4] = reshape(%7)
        return %8"""
    assert_pass("shard", module, before, after)


def test_one_device_needs_none():
    module = module_of(inputs((8, 4))[0].sum(0))
    assert_unchanged("shard", module)
