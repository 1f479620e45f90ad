"""Operations with several results: one node and one kernel, and no work for a dead result."""

from graph_support import around, inputs, module_of
from support import check, kernels_for, normal, stored

from weftgrad import Context, Tensor, checkpoint, custom_gradient


def fused(*outputs):
    return around("fuse_kernels", module_of(*outputs))[1]


def test_attention_stores_only_the_results_that_are_read():
    q, k, v = inputs(*[(8, 4)] * 3)
    y = q.scaled_dot_product_attention(k, v)
    assert "part=output" in fused(y) and "part=row_max" not in fused(y)
    text = fused(y, *y.sum().gradient(q, v))
    assert text.count("attention(") == 2
    parts = "output", "row_max", "row_sum", "q_gradient", "k_gradient", "v_gradient"
    assert [text.count(f"part={part}") for part in parts] == [1, 1, 1, 1, 0, 1]


def sum_and_difference(b, plus, minus, x, y):
    with b.loop(0, 4) as i:
        plus[i], minus[i] = x[i] + y[i], x[i] - y[i]


def test_a_custom_kernel_runs_once_for_any_of_its_results():
    x, y = normal(4), normal(4, seed=1)
    for noopt in (0, 1):
        for wanted in ([0], [1], [0, 1]):
            empty = Tensor.empty(4), Tensor.empty(4)
            results = Tensor.custom_kernel(*empty, stored(x), stored(y), fxn=sum_and_difference)
            results = [results[i] for i in wanted]
            with Context(NOOPT=noopt):
                assert kernels_for(*results) == 1
            for i, result in zip(wanted, results, strict=True):
                check(result, (x + y, x - y)[i])


def test_a_custom_gradient_is_called_once_with_the_gradient_of_every_result():
    calls = []

    @custom_gradient
    def split(x):
        def backward(*gradients):
            calls.append([g.tolist() for g in gradients])
            return gradients[0] + gradients[2]

        return (x + 1, x + 2, x + 3), backward

    x = stored([1.0])
    a, _, c = split(x)
    assert (a * 10 + c * 100).sum().gradient(x)[0].tolist() == [110]
    assert calls == [[[10], [0], [100]]]


def test_the_compiler_sees_neither_a_custom_gradient_nor_its_unused_results():
    (x,) = inputs((4,))
    first, _ = checkpoint(lambda x: (x.exp(), x.sin()), x)
    assert around("canonicalize", module_of(first))[1].splitlines() == [
        "%0: float32[4] = input(0)",
        "%1: float32[4] = exp(%0)",
        "return %1",
    ]
