"""Kernels that users write give the same values on every device."""

import numpy as np
import pytest
import torch
from support import check, close, normal, stored

from weftgrad import Tensor, TinyJit, Variable, dtypes


def add(b, out, x, y):
    with b.parallel(*out.shape) as at:
        out[at] = x[at] + y[at]


def test_arguments_may_be_views_expressions_and_the_same_twice():
    a, c = normal(37, 5), normal(5, 37, seed=1)
    x, y = stored(a), stored(c)
    check(Tensor.empty(37, 5).custom_kernel(x * 2, y.T, fxn=add)[0] + 1, a * 2 + c.T + 1)
    check(Tensor.empty(37, 5).custom_kernel(x, x, fxn=add)[0], a + a)


def test_what_is_not_written_stays_and_the_argument_does_not_change():
    def reverse_half(b, out, x):
        with b.parallel(150) as i:
            out[i] = out[i] + x[299 - i]

    a = np.arange(300, dtype=np.float32)
    x = stored(a)
    want = np.concatenate([a[:150] + a[:149:-1], a[150:]])
    check(x.custom_kernel(x, fxn=reverse_half)[0], want)
    check(x, a)
    x.assign(x.custom_kernel(x, fxn=reverse_half)[0]).realize()
    check(x, want)


def softmax_rows(b, out, x):
    rows, width = x.shape
    threads = min(128, b.most_threads)
    row, thread = b.task(rows), b.thread(threads)
    trips = (width + threads - 1) // threads
    top, total = b.local(float("-inf")), b.local(0.0)
    with b.loop(trips) as trip:
        j = trip * threads + thread
        top.set(top.maximum(x.load((row, j), j < width, float("-inf"))))
    top = b.across_threads("max", top)
    with b.loop(trips) as trip:
        j = trip * threads + thread
        with b.if_(j < width):
            total += (x[row, j] - top).exp()
    total = b.across_threads("sum", total)
    with b.loop(trips) as trip:
        j = trip * threads + thread
        with b.if_(j < width):
            out[row, j] = (x[row, j] - top).exp() / total


def softmax(x):
    def gradient(upstream, call):
        y = call.output[0]
        return None, y * (upstream - (upstream * y).sum(1, keepdim=True))

    return Tensor.empty(x.shape).custom_kernel(x, fxn=softmax_rows, grad_fxn=gradient)[0]


@pytest.mark.slow(keep=3)
def test_a_kernel_with_a_gradient_under_the_jit():
    @TinyJit
    def step(x, w):
        (gradient,) = (softmax(x * w) * x).sum().gradient(w)
        return gradient.realize()

    weights = normal(3, 200, seed=9)
    for seed in range(4):
        a, w = normal(3, 200, seed=seed), torch.tensor(weights, requires_grad=True)
        ((torch.tensor(a) * w).softmax(1) * torch.tensor(a)).sum().backward()
        close(step(stored(a), stored(weights)), w.grad)


@pytest.mark.slow(keep=3)
def test_sizes_that_depend_on_a_variable():
    a = normal(2, 300)
    x, length = stored(a), Variable("length", 1, 300)
    step = TinyJit(lambda n: (softmax(x[:, :n]) * x[:, :n]).sum(1).realize())
    for n in (5, 300, 129, 1):
        part = torch.tensor(a[:, :n])
        close(step(length.bind(n)), (part.softmax(1) * part).sum(1))


def test_atomics_and_indices_from_memory():
    def histogram(b, counts, sums, bins, x):
        with b.parallel(*x.shape) as i:
            counts.atomic("sum", bins[i], 1)
            sums.atomic("sum", bins[i], x[i])

    bins, a = np.arange(500, dtype=np.int32) ** 2 % 7, normal(500)
    zeros = Tensor.zeros(7, dtype=dtypes.int32), Tensor.zeros(7)
    counts, sums, *_ = Tensor.custom_kernel(*zeros, Tensor(bins), Tensor(a), fxn=histogram)
    Tensor.realize(counts, sums)
    check(counts, np.bincount(bins, minlength=7))
    close(sums, np.bincount(bins, a, minlength=7))


def test_loops_that_depend_on_data():
    def collatz(b, steps, triangles, starts):
        with b.parallel(*starts.shape) as i:
            n, count, total = b.local(starts[i]), b.local(0), b.local(0)
            with b.while_(lambda: n != 1):
                with b.if_(n % 2 == 0):
                    n //= 2
                with b.else_():
                    n.set(3 * n + 1)
                count += 1
            with b.loop(starts[i]) as j:
                with b.if_(j == 8):
                    b.break_()
                total += j
            steps[i], triangles[i] = count, total

    blank = [Tensor.empty(4, dtype=dtypes.int32) for _ in range(2)]
    steps, triangles, _ = Tensor.custom_kernel(*blank, Tensor([1, 6, 7, 27]), fxn=collatz)
    check(steps, [0, 8, 16, 111])
    check(triangles, [0, 15, 21, 28])


def test_shared_memory_private_memory_and_lanes():
    def reverse_blocks(b, out, x):
        threads = min(16, b.most_threads)
        block, thread, each = b.task(x.shape[0]), b.thread(threads), 64 // threads
        tile, mine = b.shared(64, x.dtype), b.private(each, x.dtype)
        with b.loop(each // 4) as part:
            at = thread * each + part * 4 + b.lanes(4)
            tile[at] = x[block, at]
        b.barrier()
        with b.loop(each) as j:
            mine[j] = tile[63 - (thread * each + j)]
        with b.loop(each) as j:
            out[block, thread * each + j] = mine[j] + tile[b.lanes(4)].reduce("max")

    a = normal(3, 64)
    got = Tensor.empty(3, 64).custom_kernel(stored(a), fxn=reverse_blocks)[0]
    check(got, a[:, ::-1] + a[:, :4].max(1, keepdims=True))


def test_a_barrier_orders_the_arguments_and_memory_that_is_made_after_it():
    def mirror_and_add(b, x):
        threads = min(128, b.most_threads)
        row, thread = b.task(x.shape[0]), b.thread(threads)

        def my_columns():
            with b.loop(128 // threads) as trip:
                yield trip * threads + thread

        with b.loop(3):
            b.barrier()
            tile = b.shared(128, x.dtype)
            for j in my_columns():
                tile[j] = x[row, 127 - j]
            b.barrier()
            for j in my_columns():
                x[row, j] += tile[(j + 1) % 128]

    want = a = np.arange(3 * 128, dtype=np.int32).reshape(3, 128) ** 2
    for _ in range(3):
        want = want + np.roll(want[:, ::-1], -1, 1)
    check(Tensor(a).custom_kernel(fxn=mirror_and_add)[0], want)


def test_vectors_as_wide_as_the_device_likes():
    def double(b, out, x):
        lanes = b.natural_lanes(x.dtype)
        with b.parallel(x.shape[0] // lanes) as i:
            at = i * lanes + b.lanes(lanes)
            out[at] = 2 * x[at]

    a = normal(64)
    check(Tensor.empty(64).custom_kernel(stored(a), fxn=double)[0], 2 * a)


def test_a_vector_keeps_its_lanes_where_they_all_agree():
    def totals(b, out, x):
        counted, repeated = b.local(0.0, lanes=8), b.local(0.0)
        with b.loop(2) as trip:
            at = trip * 8 + b.lanes(8)
            counted += (at < x.shape[0]).where(1.0, 0.0)
            repeated += (-x[at // 8] * 2).reduce("sum") + (at < 99).where(1.0, 0.0).reduce("sum")
        out[0], out[1] = counted.reduce("sum"), repeated
        out[2] = x.load(b.lanes(4) + 99, mask=False, other=1.0).reduce("sum")
        out[3] = b.local(x[b.lanes(4) // 4]).reduce("sum")
        out[4] = b.lanes(4).where(x[1], 0.0).reduce("sum")

    for size in (15, 16):
        x = stored(np.arange(1, size + 1, dtype=np.float32))
        check(Tensor.empty(5).custom_kernel(x, fxn=totals)[0], np.float32([size, -32, 4, 4, 6]))


def test_each_atomic_of_floats_and_integers():
    def fold(b, floats, integers, x):
        with b.parallel(x.shape[0]) as i:
            for place, how in enumerate(("sum", "prod", "max", "min")):
                floats.atomic(how, place, x[i].cast(dtypes.float32))
                integers.atomic(how, place, x[i])

    x = np.int32([2, -3, 5, *[1] * 297])
    ones = Tensor.ones(4), Tensor.ones(4, dtype=dtypes.int32)
    floats, integers, _ = ones[0].custom_kernel(ones[1], stored(x), fxn=fold)
    check(floats, np.float32([302, -30, 5, -3]))
    check(integers, np.int32([302, -30, 5, -3]))


@pytest.mark.parametrize("most", [4, 32])
def test_threads_combine_in_a_loop_whose_length_is_read_from_memory(most):
    def count(b, out, trips):
        threads = min(most, b.most_threads)
        thread, total = b.thread(threads), b.local(0)
        with b.loop(trips[0]) as trip:
            total += b.across_threads("max", trip + thread - (threads - 1))
        out.store(0, total, thread < 1)

    out = Tensor.empty(1, dtype=dtypes.int32)
    assert out.custom_kernel(stored(np.int32([5])), fxn=count)[0].item() == 10
