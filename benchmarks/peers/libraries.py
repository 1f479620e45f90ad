"""One small adapter per library, so that each workload is written once.

torch uses its fused ops and optimiser, JAX `jit` with donated state, and the libraries with
tinygrad's API `TinyJit`. `torch-tuned` is what an expert would make of torch.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Array = Any
Fn = Callable[..., Array]
LEARNING_RATE = 1e-3


class TinyApi:
    """weftgrad or tinygrad. The device comes from the DEV environment variable."""

    def __init__(self, package: str) -> None:
        self.lib = importlib.import_module(package)

    def array(self, x: np.ndarray, dtype: str) -> Array:
        t = self.lib.Tensor(x)
        return (self.cast(t, dtype) if x.dtype.kind == "f" else t).contiguous().realize()

    def cast(self, x: Array, dtype: str) -> Array:
        return x.cast(getattr(self.lib.dtypes, dtype))

    def numpy(self, x: Array) -> np.ndarray:
        return x.float().numpy()

    def sync(self, _: Array) -> None:
        self.lib.Device[self.lib.Device.DEFAULT].synchronize()

    def eager(self, f: Fn) -> Fn:
        return lambda *xs: f(*xs).realize()

    def compile(self, f: Fn) -> Fn:
        return self.lib.TinyJit(self.eager(f))

    def trainer(self, loss_fn: Fn, params: list[Array]) -> Fn:
        opt = self.lib.nn.optim.Adam(params, lr=LEARNING_RATE)

        def step(*xs: Array) -> Array:
            with self.lib.Context(TRAINING=1):
                opt.zero_grad()
                loss = loss_fn(params, *xs).backward()
                return loss.realize(*opt.schedule_step())

        return self.lib.TinyJit(step)

    def gradients(self, loss_fn: Fn, params: list[Array]) -> Fn:
        return lambda *xs: loss_fn(params, *xs).gradient(*params)

    def permute(self, x: Array, order: tuple[int, ...]) -> Array:
        return x.permute(order)

    def relu(self, x: Array) -> Array:
        return x.relu()

    def gelu(self, x: Array) -> Array:
        return x.gelu()

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def layernorm(self, x: Array, gain: Array) -> Array:
        return x.layernorm() * gain

    def linear(self, x: Array, w: Array, b: Array) -> Array:
        return x.linear(w.T, b)

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return q.scaled_dot_product_attention(k, v, is_causal=True)

    def conv(self, x: Array, w: Array, b: Array, stride: int, pad: int) -> Array:
        return x.conv2d(w, b, stride=stride, padding=pad)

    def max_pool(self, x: Array) -> Array:
        return x.max_pool2d(2)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return logits.float().sparse_categorical_crossentropy(labels)

    def sort(self, x: Array) -> Array:
        return x.sort()[0]


class Torch:
    def __init__(self, device: str, compiled: bool) -> None:
        self.torch = importlib.import_module("torch")
        self.fn = self.torch.nn.functional
        self.device = device
        self.wrap = self.torch.compile if compiled else (lambda f: f)
        self.torch.backends.cudnn.benchmark = True

    def array(self, x: np.ndarray, dtype: str) -> Array:
        t = self.torch.from_numpy(x).to(self.device)
        return self.cast(t, dtype) if x.dtype.kind == "f" else t.long()

    def cast(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(self.torch, dtype))

    def numpy(self, x: Array) -> np.ndarray:
        return x.detach().float().cpu().numpy()

    def sync(self, _: Array) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def eager(self, f: Fn) -> Fn:
        return f

    def compile(self, f: Fn) -> Fn:
        return self.wrap(f)

    def trainer(self, loss_fn: Fn, params: list[Array]) -> Fn:
        params = [p.requires_grad_() for p in params]
        on_gpu = self.device == "cuda"
        opt = self.torch.optim.Adam(params, LEARNING_RATE, fused=True, capturable=on_gpu)
        forward = self.wrap(loss_fn)

        def step(*xs: Array) -> Array:
            opt.zero_grad()
            loss = forward(params, *xs)
            loss.backward()
            opt.step()
            return loss

        return step

    def gradients(self, loss_fn: Fn, params: list[Array]) -> Fn:
        params = [p.requires_grad_() for p in params]
        return lambda *xs: self.torch.autograd.grad(loss_fn(params, *xs), params)

    def permute(self, x: Array, order: tuple[int, ...]) -> Array:
        return x.permute(order)

    def relu(self, x: Array) -> Array:
        return x.relu()

    def gelu(self, x: Array) -> Array:
        return self.fn.gelu(x, approximate="tanh")

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def layernorm(self, x: Array, gain: Array) -> Array:
        return self.fn.layer_norm(x, x.shape[-1:], gain)

    def linear(self, x: Array, w: Array, b: Array) -> Array:
        return self.fn.linear(x, w, b)

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        return self.fn.scaled_dot_product_attention(q, k, v, is_causal=True)

    def conv(self, x: Array, w: Array, b: Array, stride: int, pad: int) -> Array:
        return self.fn.conv2d(x, w, b, stride, pad)

    def max_pool(self, x: Array) -> Array:
        return self.fn.max_pool2d(x, 2)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return self.fn.cross_entropy(logits.float(), labels)

    def sort(self, x: Array) -> Array:
        return x.sort()[0]


class TunedTorch(Torch):
    """Channels-last convolutions; frozen weights on the CPU; torch.compile in CUDA graphs."""

    def __init__(self, device: str) -> None:
        super().__init__(device, compiled=device == "cuda")

    def conv(self, x: Array, w: Array, b: Array, stride: int, pad: int) -> Array:
        return super().conv(x.contiguous(memory_format=self.torch.channels_last), w, b, stride, pad)

    def array(self, x: np.ndarray, dtype: str) -> Array:
        t = super().array(x, dtype)
        is_filter = x.ndim == 4 and x.shape[2] == x.shape[3] <= 7
        return t.contiguous(memory_format=self.torch.channels_last) if is_filter else t

    def compile(self, f: Fn) -> Fn:
        return self.graphed(super().compile(f)) if self.device == "cuda" else self.frozen(f)

    def trainer(self, loss_fn: Fn, params: list[Array]) -> Fn:
        step = super().trainer(loss_fn, params)
        return self.graphed(step) if self.device == "cuda" else step

    def frozen(self, f: Fn) -> Fn:
        module = type("Model", (self.torch.nn.Module,), {"forward": lambda _, *xs: f(*xs)})()
        traced = None

        def call(*xs: Array) -> Array:
            nonlocal traced
            if traced is None:
                traced = self.torch.jit.optimize_for_inference(
                    self.torch.jit.trace(module.eval(), xs)
                )
            return traced(*xs)

        return call

    def graphed(self, f: Fn) -> Fn:
        """Run each set of inputs once, then capture it, so that a replay copies nothing."""
        seen, graphs = set(), {}

        def call(*xs: Array) -> Array:
            key = tuple(map(id, xs))
            if key not in seen:
                seen.add(key)
                return f(*xs).detach()
            if key not in graphs:
                with self.torch.cuda.graph(graph := self.torch.cuda.CUDAGraph()):
                    graphs[key] = graph, f(*xs).detach()
            graph, out = graphs[key]
            graph.replay()
            return out

        return call


class Jax:
    def __init__(self) -> None:
        self.jax = importlib.import_module("jax")
        self.np = self.jax.numpy

    def array(self, x: np.ndarray, dtype: str) -> Array:
        return self.np.asarray(x, dtype if x.dtype.kind == "f" else None)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def numpy(self, x: Array) -> np.ndarray:
        return np.asarray(x.astype("float32"))

    def sync(self, x: Array) -> None:
        x.block_until_ready()

    def eager(self, f: Fn) -> Fn:
        return f

    def compile(self, f: Fn) -> Fn:
        """Jit `f` with the weights it closes over as arguments, not baked in as constants."""
        jitted = None

        def call(*xs: Array) -> Array:
            nonlocal jitted
            if jitted is None:
                traced = self.jax.make_jaxpr(f)(*xs)
                run = self.jax.jit(partial(self.jax.core.eval_jaxpr, traced.jaxpr))
                jitted = partial(run, [self.np.asarray(c) for c in traced.consts])
            return jitted(*xs)[0]

        return call

    def trainer(self, loss_fn: Fn, params: list[Array]) -> Fn:
        def update(state: Any, *xs: Array) -> tuple[Any, Array]:
            t, ps, ms, vs = state
            loss, gs = self.jax.value_and_grad(loss_fn)(ps, *xs)
            ms = [0.9 * m + 0.1 * g for m, g in zip(ms, gs, strict=True)]
            vs = [0.999 * v + 0.001 * g * g for v, g in zip(vs, gs, strict=True)]
            ps = [
                p - LEARNING_RATE * m / (1 - 0.9**t) / (self.np.sqrt(v / (1 - 0.999**t)) + 1e-8)
                for p, m, v in zip(ps, ms, vs, strict=True)
            ]
            return (t + 1, ps, ms, vs), loss

        jitted = self.jax.jit(update, donate_argnums=0)
        moments = ([self.np.zeros_like(p) for p in params] for _ in range(2))
        state = (self.np.float32(1), params, *moments)

        def step(*xs: Array) -> Array:
            nonlocal state
            state, loss = jitted(state, *xs)
            return loss

        return step

    def gradients(self, loss_fn: Fn, params: list[Array]) -> Fn:
        return partial(self.jax.jit(self.jax.grad(loss_fn)), params)

    def permute(self, x: Array, order: tuple[int, ...]) -> Array:
        return x.transpose(order)

    def relu(self, x: Array) -> Array:
        return self.jax.nn.relu(x)

    def gelu(self, x: Array) -> Array:
        return self.jax.nn.gelu(x)

    def softmax(self, x: Array) -> Array:
        return self.jax.nn.softmax(x)

    def layernorm(self, x: Array, gain: Array) -> Array:
        return self.jax.nn.standardize(x) * gain

    def linear(self, x: Array, w: Array, b: Array) -> Array:
        return x @ w.T + b

    def attention(self, q: Array, k: Array, v: Array) -> Array:
        heads_last = (t.swapaxes(1, 2) for t in (q, k, v))
        return self.jax.nn.dot_product_attention(*heads_last, is_causal=True).swapaxes(1, 2)

    def conv(self, x: Array, w: Array, b: Array, stride: int, pad: int) -> Array:
        y = self.jax.lax.conv_general_dilated(x, w, (stride, stride), [(pad, pad)] * 2)
        return y + b[:, None, None]

    def max_pool(self, x: Array) -> Array:
        window = (1, 1, 2, 2)
        return self.jax.lax.reduce_window(x, -np.inf, self.jax.lax.max, window, window, "VALID")

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        logp = self.jax.nn.log_softmax(logits.astype("float32"))
        return -self.np.take_along_axis(logp, labels[:, None], 1).mean()

    def sort(self, x: Array) -> Array:
        return self.np.sort(x)


def load(name: str, device: str) -> Any:
    if name == "torch-tuned":
        return TunedTorch(device)
    if name.startswith("torch"):
        return Torch(device, compiled=name == "torch-compile")
    if name == "jax":
        return Jax()
    package = name.removesuffix("-beam")
    importlib.import_module(f"{package}.nn")
    return TinyApi(package)
