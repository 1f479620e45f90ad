"""What is fused into one kernel, and what is not."""

import numpy as np
import pytest
from graph_support import assert_pass, inputs, module_of
from support import close, kernels_for, normal, stored

from weftgrad import Context, GlobalCounters, Tensor, nn

# Functions of two 64 x 64 matrices, and the kernels that each takes.
KERNELS = {
    "chain": (lambda x, y: ((x + y).gelu() * x.T[::-1]).pad((1, 1)).half(), 1),
    "reduction between maps": (lambda x, y: (x * y).exp().sum(1).log(), 1),
    "column reduction": (lambda x, y: (x * y).max(0) + 1, 1),
    "two column reductions": (lambda x, y: x.sum(0) * (x * y).max(0), 1),
    "one after the other": (lambda x, y: (x - x.max(0)).sum(0), 2),
    "softmax": (lambda x, y: (x + y).softmax(), 1),
    "norm then softmax": (lambda x, y: ((x + y).layernorm() * y[0]).log_softmax(), 1),
    "gradient of softmax": (lambda x, y: x.softmax().gradient(x, gradient=y)[0], 1),
    "gradient of a norm": (lambda x, y: x.layernorm().gradient(x, gradient=y)[0], 1),
    "epilogue": (lambda x, y: (x @ y + y[0]).relu() + x, 1),
    "two products": (lambda x, y: (x @ y).gelu() @ y, 2),
    "product written out": (lambda x, y: (x[:, :, None] * y[None]).sum(1), 1),
    "positions, their check, then rows": (lambda x, y: x[Tensor.arange(9) * 2].relu(), 3),
    "a copy that was asked for": (lambda x, y: (x + y).contiguous().T * 2, 2),
    "a reshape": (lambda x, y: x.reshape(-1), 0),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_count(name):
    (function, count), x, y = KERNELS[name], stored(normal(64, 64)), stored(normal(64, 64, seed=1))
    fused = function(x, y)
    assert kernels_for(fused) == count
    with Context(NOOPT=1):
        close(fused, function(x, y).numpy())


def test_an_optimiser_updates_a_weight_and_its_moments_in_one_pass():
    weight = stored(normal(5000))
    optimizer, weight.grad = nn.optim.Adam([weight]), stored(normal(5000, seed=1))
    GlobalCounters.reset()
    with Tensor.train():
        optimizer.step()
    assert GlobalCounters.global_mem < 7.1 * weight.nbytes()  # Reads four tensors and writes three.


@pytest.mark.parametrize("device", ["CPU", "EMU"])
@pytest.mark.parametrize(("shape", "axis"), [((3000, 200), 0), ((20_000, 5), 0), ((2, 70_000), 1)])
def test_long_reductions_of_one_tensor_share_a_pass(shape, axis, device):
    array = normal(*shape)
    with Context(DEV=device):
        x = stored(array)
        GlobalCounters.reset()
        results = x.sum(axis), (x * x).sum(axis), x.max(axis), (x > 0).sum(axis)
        Tensor.realize(*results)
    assert GlobalCounters.global_mem < 1.5 * array.nbytes
    wide = array.astype(float)
    wanted = wide.sum(axis), (wide * wide).sum(axis), wide.max(axis), (wide > 0).sum(axis)
    for got, want in zip(results, wanted, strict=True):
        close(got, want)


def test_dear_work_is_not_repeated_for_each_element_of_a_broadcast():
    x, y = stored(normal(100, 1)), stored(normal(100, 1000))
    GlobalCounters.reset()
    (x.exp().sin().tanh() + y).realize()
    assert GlobalCounters.global_ops < 1.1 * y.numel()


def test_a_long_chain_is_cut_into_kernels_of_bounded_size():
    x = y = stored(normal(8))
    for _ in range(500):
        y = (y + x).tanh()
    assert 10 < kernels_for(y) < 200


def test_writing_a_few_elements_touches_only_those():
    x, i = stored(normal(300, 300)), stored([3, 7])
    GlobalCounters.reset()
    x[i, i] = 1
    x[5, 5] = 2
    x.realize()
    assert GlobalCounters.global_mem < 1000
    assert x.diagonal()[[3, 5, 7]].tolist() == [1, 2, 1]


@pytest.mark.parametrize(("rows", "is_one_kernel"), [(256, True), (4, False)])
def test_long_rows_are_split_only_if_they_are_few(rows, is_one_kernel):
    array = normal(rows, 33_000)
    y = stored(array).softmax()
    assert (kernels_for(y) == 1) == is_one_kernel
    close(y * 1e4, 1e4 * np.exp(array) / np.exp(array).sum(1, keepdims=True))


def test_row_reductions_share_a_nest_and_store_only_what_is_needed():
    (x,) = inputs((8, 64))
    module = module_of((x - x.max(1, keepdim=True)).exp().sum(1))
    before = """
        %0: float32[8, 64] = input(0)  # in n0: it is an input
        %1: float32[8, 1] = reduce(%0, combiner=max, axes=[1])  # in n1: it needs loops of its own
        %2: float32[8, 64] = expand(%1)
        %3: float32[8, 64] = sub(%0, %2)
        %4: float32[8, 64] = exp(%3)
        %5: float32[8, 1] = reduce(%4, combiner=add, axes=[1])  # in n2: it is a result, or a tensor of the program still holds it
        return %5"""
    after = """
        row(i0 < 8, k0 < 64):
            t0 = fold(max, n0[64*i0 + k0] for k0 < 64)
            n2[i0] = fold(add, exp(sub(n0[64*i0 + k0], t0)) for k0 < 64)"""
    assert_pass("fuse_kernels", module, before, after)


def test_a_product_takes_an_epilogue_but_no_second_product():
    x, w = inputs((4, 8), (8, 8))
    module = module_of((x @ w).relu() @ w)
    before = """
        %0: float32[4, 8] = input(0)  # in n0: it is an input
        %1: float32[8, 8] = input(1)  # in n1: it is an input
        %2: float32[4, 8] = contract(%0, %1, "ab,bc->ac")  # in n2: it needs loops of its own
        %3: float32[4, 8] = relu(%2)  # in n3: a product reads it, and it is best computed once, by the kernel before
        %4: float32[4, 8] = contract(%3, %1, "ab,bc->ac")  # in n4: it is a result, or a tensor of the program still holds it
        return %4"""
    after = """
        contract(i0 < 4, i1 < 8):
            t0 = fold(add, mul(n0[8*i0 + k0], n1[8*k0 + i1]) for k0 < 8)
            n3[8*i0 + i1] = relu(t0)
        contract(i0 < 4, i1 < 8):
            n4[8*i0 + i1] = fold(add, mul(n3[8*i0 + k0], n1[8*k0 + i1]) for k0 < 8)"""
    assert_pass("fuse_kernels", module, before, after)
