"""CUDA tensors, on the fake driver. This torch has no CUDA, so ATen graphs are traced on fake
tensors, and what stands in for a real one has only the methods that a call uses.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from cuda_support import driver as driver
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch_support import QUIET_TORCH, same, variable, with_gradients
from torch_support import fresh_torch as fresh_torch

pytest.importorskip("cuda.bindings._internal.driver", reason="the fake needs later bindings")
from cuda.bindings import driver as cu

from weftgrad import Device, Tensor
from weftgrad.backends.cuda.driver import call
from weftgrad.frontends.torch import backend, memory, region
from weftgrad.frontends.torch.nodes import aten

pytestmark = [QUIET_TORCH, pytest.mark.slow]
CUDA = torch.device("cuda", 0)


class OnCard:
    """Memory of the fake card, with the layout of a tensor on the host."""

    def __init__(self, host):
        self.host, self.shape, self.dtype, self.nbytes = host, host.shape, host.dtype, host.nbytes
        self.stride, self.is_conj, self.is_neg = host.stride, host.is_conj, host.is_neg
        self.buffer = Device["CUDA"].allocator.allocate(host.nbytes)
        self.untyped_storage = host.untyped_storage

    def data_ptr(self):
        return self.buffer.address

    def _bytes(self):
        return torch.empty(0, dtype=torch.uint8).set_(self.host.untyped_storage()).numpy()

    def write(self, driver, stream):
        """Queued on torch's stream, so a kernel that does not wait for that finds no values."""
        card, values = driver.cards[0], self._bytes().copy()
        target = card.bytes_at(self.data_ptr(), self.nbytes)
        target[:] = 0xFF
        with Device["CUDA"].context:
            driver.enqueue(stream, lambda: np.copyto(target, values))
        return self

    def read(self, driver, stream):
        """As torch would: after its own stream, and no other."""
        with Device["CUDA"].context:
            driver.drain(driver.stream(stream))
        self._bytes()[:] = driver.cards[0].bytes_at(self.data_ptr(), self.nbytes)
        return self.host


@pytest.fixture(params=["default", "side"])
def run(request, driver, monkeypatch):
    """Compiles a function of ATen operators for the card, and gives a function of host tensors."""
    with Device["CUDA"].context:
        stream = int(call(cu.cuStreamCreate, 1)) if request.param == "side" else 0
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=stream))
    allocated = memory.Layout.allocated
    monkeypatch.setattr(memory.Layout, "allocated", lambda x, _: OnCard(allocated(x, "cpu")))
    facts = [lambda x, f=fact: f(x.host) for fact in memory._FACTS]
    monkeypatch.setattr(memory, "_FACTS", facts)
    for module in (memory, region):
        monkeypatch.setattr(module, "address_of", OnCard.data_ptr)

    def compile_for_card(function, examples):
        with FakeTensorMode():
            fakes = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
                for x in examples
            ]
            module = make_fx(function)(*fakes)
        program = backend._compile(backend.Options(fallback=False), module, fakes)

        def on_card(*inputs):
            given = [OnCard(x.detach().clone()).write(driver, stream or 1) for x in inputs]
            results = program(given[:])
            return [x.read(driver, stream or 1) for x in (*results, *given)]

        return on_card

    compile_for_card.stream = stream
    return compile_for_card


def test_kernels_run_on_torchs_current_stream(run, driver):
    def function(x, w, total):
        y = aten.relu(aten.mm(aten.mm(x, w), w))
        aten.copy_(total, aten.add(total, aten.sum(y, [0])))
        return [y]

    def examples():
        return torch.randn(8, 16), torch.randn(16, 16).t(), torch.randn(16)

    program = run(function, examples())
    for _ in range(5):  # From the third on, it is a CUDA graph.
        x, w, total = inputs = examples()
        y, *_, new_total = program(*inputs)
        same([y, new_total], [(x @ w @ w).relu(), total + (x @ w @ w).relu().sum(0)])
    assert driver.calls["cuGraphLaunch"] == 3
    assert bool(driver.calls["cuStreamWaitEvent"]) == bool(run.stream)
    assert (Tensor([1.0]) + 1).item() == 2  # weftgrad's own work is back on its own stream.


def test_a_bad_index_raises_in_its_own_call(run):
    table = torch.randn(4, 8)
    program = run(lambda x, i: [aten.add(aten.embedding(x, i), 1)], [table, torch.tensor([0, 1])])
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        program(table, torch.tensor([1, 4]))
    same(program(table, torch.tensor([3, 1]))[0], table[[3, 1]] + 1)


def flash(q, k, v, bias, g):
    y, sums, *state, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    backward = aten._scaled_dot_product_flash_attention_backward
    return [y, *backward(g, q, k, v, y, sums, *state, 0.0, True, seed, offset)]


def efficient(q, k, v, bias, g):
    y, sums, *random = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    backward = aten._scaled_dot_product_efficient_attention_backward
    return [y, *backward(g, q, k, v, bias, y, sums, *random, 0.0, [True, True, True, False])[:3]]


def cudnn(q, k, v, bias, g):
    y, sums, *state, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return [y, *backward(g, q, k, v, y, sums, seed, offset, bias, *state, 0.0, False)]


@pytest.mark.parametrize("run", ["side"], indirect=True)
@pytest.mark.parametrize("operator", [flash, efficient, cudnn])
def test_the_gpus_attention_operators(operator, run):
    qkv, bias = [variable(1, 2, 20, 16) for _ in range(3)], torch.randn(1, 2, 20, 20)
    options = {"is_causal": True} if operator is flash else {"attn_mask": bias}
    y, gradients = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, **options), qkv)
    inputs = *qkv, bias, torch.arange(y.numel()).reshape(y.shape).cos()
    same(run(operator, inputs)(*inputs)[:4], [y.detach(), *gradients])
