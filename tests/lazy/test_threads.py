"""Tensors and models are used from several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import check, close, normal, stored

from weftgrad import Tensor, TinyJit, grad, nn, no_grad

THREADS = 4


@pytest.fixture(autouse=True)
def switch_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def together(work):
    start = threading.Barrier(THREADS)
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(lambda i: (start.wait(), work(i))[1], range(THREADS)))


@pytest.mark.parametrize("wrap", [lambda f: f, TinyJit], ids=["eager", "jit"])
def test_one_model_with_lazy_weights_serves_every_thread(wrap):
    layer = nn.Linear(16, 16)
    forward = wrap(lambda x: layer(x).relu())
    results = together(
        lambda i: [forward(Tensor(normal(i + 1, 16, seed=n))).numpy() for n in range(20)]
    )
    weight, bias = layer.weight.numpy(), layer.bias.numpy()
    for i, outputs in enumerate(results):
        for n, got in enumerate(outputs):
            close(got, np.maximum(normal(i + 1, 16, seed=n) @ weight.T + bias, 0))


def test_gradients_from_every_thread_add_up():
    weight = Tensor.ones(8, requires_grad=True).realize()
    together(lambda i: [(weight * (i + 1)).sum().backward() for _ in range(25)])
    check(weight.grad, np.full(8, 25 * (1 + 2 + 3 + 4)))


def test_writes_to_different_parts_are_all_kept():
    table = stored(np.zeros((THREADS, 30), np.float32))

    def work(i):
        row = table[i]
        for n in range(30):
            row[n] = i + n
            assert row[n].item() == i + n

    together(work)
    check(table, np.arange(THREADS)[:, None] + np.arange(30))


def test_modes_and_transforms_belong_to_one_thread():
    x = stored(np.ones(4, np.float32))

    def work(i):
        for _ in range(20):
            if i % 2:
                with no_grad(), Tensor.train():
                    check((x * x).sum().gradient(x)[0], np.zeros(4))
            else:
                check(grad(lambda x: (x * x).dropout().sum())(x), np.full(4, 2))

    together(work)


def test_no_two_threads_draw_the_same_numbers():
    draws = np.array(
        together(lambda _: [Tensor.rand(4, dtype="double").numpy() for _ in range(30)])
    )
    assert np.unique(draws).size == draws.size


def test_each_thread_trains_its_own_model():
    def train(i):
        weight = Tensor.zeros(4)
        optimizer = nn.optim.SGD([weight], 0.25)

        @TinyJit
        @Tensor.train()
        def step():
            optimizer.zero_grad()
            (weight - i).square().sum().backward()
            optimizer.step()

        for _ in range(30):
            step()
        return weight.numpy()

    close(together(train), np.arange(THREADS)[:, None] * np.ones(4))
