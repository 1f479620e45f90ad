"""Random programs that work out their sizes in Python, and so run on inputs of any size.

A step is one function for weftgrad and torch alike. `lib` has what the two spell differently.
"""

import math
import random
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812

from weftgrad import Tensor

SIZES = [0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 40, 70]
LARGEST = 400_000

OURS = SimpleNamespace(
    cat=lambda parts, dim: Tensor.cat(*parts, dim=dim),
    stack=lambda parts: Tensor.stack(*parts),
    arange=Tensor.arange,
    ones=Tensor.ones,
    array=Tensor,
    pad=lambda x, widths, mode="constant": x.pad(widths, mode),
    amax=lambda x, axis: x.max(axis),
    conv=lambda x, w, stride: x.conv2d(w, stride=stride, padding=1),
    deconv=lambda x, w: x.conv_transpose2d(w, stride=2),
    pool=lambda x, ceil: x.avg_pool2d(2, ceil_mode=ceil),
    attention=lambda q, k, causal: q.scaled_dot_product_attention(k, k, is_causal=causal),
    resize=lambda x, n: x.interpolate((n,)),
    einsum=Tensor.einsum,
    layernorm=lambda x: x.layernorm(),
    cross_entropy=lambda x, labels: x.cross_entropy(labels),
    index=lambda x: x,
)
THEIRS = SimpleNamespace(
    cat=torch.cat,
    stack=torch.stack,
    arange=torch.arange,
    ones=lambda *shape: torch.ones(*shape, dtype=torch.float64),
    array=torch.tensor,
    pad=lambda x, widths, mode="constant": F.pad(x, widths, mode),
    amax=torch.amax,
    conv=lambda x, w, stride: (F.conv1d if x.ndim == 3 else F.conv2d)(x, w, None, stride, 1),
    deconv=lambda x, w: F.conv_transpose1d(x, w, stride=2),
    pool=lambda x, ceil: F.avg_pool2d(x, 2, ceil_mode=ceil),
    attention=lambda q, k, causal: F.scaled_dot_product_attention(q, k, k, is_causal=causal),
    resize=lambda x, n: F.interpolate(x, n, mode="linear"),
    einsum=torch.einsum,
    layernorm=lambda x: F.layer_norm(x, x.shape[-1:]),
    cross_entropy=lambda x, labels: F.cross_entropy(x, labels),
    index=lambda x: x.long(),
)


def _weights(lib, *shape):
    """Exact in float32, and all different within a row."""
    numbers = lib.arange(math.prod(shape)) * 389 % 1009 - 504
    return (numbers * lib.ones(1) / 1024).reshape(*shape)


def _rows(x):
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _image(x):
    return _rows(x)[None, None].expand(2, 3, -1, -1)


def _written(lib, x, y):
    z = x.clone()
    z[x.shape[0] // 2 :] = x[x.shape[0] // 2 :] * 2 + y.sum().tanh()
    return z


def _picked(lib, x, y):
    places = lib.arange(y.shape[0] + 1) * 3 % max(x.shape[0], 1)
    return x[lib.index(places)]


def _scattered(lib, x, y):
    places = lib.index(lib.arange(x.shape[0]) // 2).reshape(-1, *[1] * (x.ndim - 1))
    return x.scatter_reduce(0, places.expand(x.shape), x.tanh(), "sum")


def _loss(lib, x, y):
    rows = _rows(x)
    return lib.cross_entropy(rows, lib.index(lib.arange(rows.shape[0]) % max(rows.shape[1], 1)))


def _halved(lib, x, y):
    return x.reshape(2, -1) if x.numel() % 2 == 0 and x.numel() else x.flatten()


def _attended(lib, x, y, causal=False):
    q, k = (_rows(z) @ _weights(lib, z.shape[-1], 8) for z in (x, y))
    return lib.attention(q.tanh()[None], k.tanh()[None], causal)


STEPS = {
    # Python that asks about sizes.
    "if one": lambda lib, x, y: x * 2 if x.shape[0] == 1 else x + 1,
    "if few": lambda lib, x, y: x.tanh() if x.shape[-1] < 5 else x[..., :5],
    "if empty": lambda lib, x, y: x.sum(0) if x.shape[0] else x.sum(0) + 3,
    "if longer": lambda lib, x, y: x if x.shape[0] >= y.shape[-1] else y,
    "if alike": lambda lib, x, y: x * y if x.shape == y.shape else x - y.sum().tanh(),
    "if even": _halved,
    "min": lambda lib, x, y: x[: min(x.shape[0], y.shape[0], 6)],
    "in": lambda lib, x, y: -x if x.shape[-1] in (2, 3, 8) else x,
    "len": lambda lib, x, y: x + len(y),
    "range": lambda lib, x, y: sum((x[i] for i in range(min(x.shape[0], 3))), x.sum(0)),
    "1 / n": lambda lib, x, y: x * (1 / (x.shape[0] + 1)),
    "sqrt": lambda lib, x, y: x / math.sqrt(x.shape[-1] + 1),
    "numpy": lambda lib, x, y: x + lib.array(np.arange(x.shape[-1], dtype=np.float32) / 64),
    "as a value": lambda lib, x, y: (x + x.shape[0] // 3 - y.shape[-1] % 4) / (x.numel() + 1),
    # Shapes.
    "squeeze": lambda lib, x, y: x.squeeze(),
    "unsqueeze": lambda lib, x, y: x.unsqueeze(-1) if x.ndim < 3 else x.flatten(1),
    "transpose": lambda lib, x, y: x.transpose(0, -1),
    "rows": lambda lib, x, y: _rows(x),
    "-1": lambda lib, x, y: x.reshape(-1, x.shape[0]),
    "like": lambda lib, x, y: x.reshape(y.shape) if x.numel() == y.numel() else x,
    "chunk": lambda lib, x, y: x.chunk(3)[-1],
    "split": lambda lib, x, y: x.split(12, -1)[-1],
    "roll": lambda lib, x, y: x.roll(3, 0) + x.roll(-1, -1),
    "flip": lambda lib, x, y: x.flip(0),
    "tail": lambda lib, x, y: x[1:],
    "differences": lambda lib, x, y: x[..., 1:] - x[..., :-1],
    "strided": lambda lib, x, y: x[::2],
    "last": lambda lib, x, y: x[-1],
    "cat": lambda lib, x, y: lib.cat([x, y], 0),
    "twice": lambda lib, x, y: lib.cat([x, x.tanh()], -1),
    "stack": lambda lib, x, y: lib.stack([x, y]),
    "pad": lambda lib, x, y: lib.pad(x, (1, y.shape[0])),
    "reflect": lambda lib, x, y: lib.pad(_rows(x), (1, 2), "reflect"),
    "repeat": lambda lib, x, y: x.repeat_interleave(2, 0),
    "unfold": lambda lib, x, y: x.unfold(0, 3, 2).sum(-1),
    "triu": lambda lib, x, y: _rows(x).triu(1),
    "write": _written,
    # Arithmetic.
    "+": lambda lib, x, y: x + y,
    "*": lambda lib, x, y: x.tanh() * y,
    "outer": lambda lib, x, y: x.sum(-1)[..., None].tanh() * _rows(y).sum(0).tanh(),
    "positions": lambda lib, x, y: x + lib.arange(x.shape[-1]) / 8,
    "sum": lambda lib, x, y: x.sum(0),
    "sum of all": lambda lib, x, y: x + x.sum().tanh(),
    "mean": lambda lib, x, y: x - x.mean(-1, True),
    "max": lambda lib, x, y: lib.amax(x.tanh() / 256 + _weights(lib, *x.shape) * 8, 0),
    "softmax": lambda lib, x, y: x.softmax(-1) + x.softmax(0),
    "layernorm": lambda lib, x, y: lib.layernorm(x + lib.arange(x.shape[-1]) * 4),
    "cumsum": lambda lib, x, y: x.cumsum(0).tanh() + x.cumsum(-1).tanh(),
    "sort": lambda lib, x, y: (x.tanh() / 256 + _weights(lib, *x.shape) * 8).sort()[0],
    "gather": _picked,
    "scatter": _scattered,
    "loss": _loss,
    "linear": lambda lib, x, y: (x @ _weights(lib, x.shape[-1], 24)).tanh(),
    "@": lambda lib, x, y: (x @ y).tanh(),
    "@ T": lambda lib, x, y: (_rows(x) @ _rows(y).T).tanh(),
    "T @": lambda lib, x, y: (_rows(x).T @ _rows(y)).tanh(),
    "einsum": lambda lib, x, y: lib.einsum("ij,kj->ki", _rows(x), _rows(y)).tanh(),
    "attention": _attended,
    "causal": lambda lib, x, y: _attended(lib, x, x, causal=True),
    "conv": lambda lib, x, y: lib.conv(_image(x), _weights(lib, 5, 3, 3, 3), 1).sum(0).tanh(),
    "strided conv": lambda lib, x, y: lib.conv(_image(x), _weights(lib, 2, 3, 3, 3), 2)[1].tanh(),
    "conv1d": lambda lib, x, y: lib.conv(_rows(x)[:, None], _weights(lib, 4, 1, 4), 3).tanh(),
    "deconv": lambda lib, x, y: lib.deconv(_rows(x)[:, None], _weights(lib, 1, 2, 3)),
    "pool": lambda lib, x, y: lib.pool(_rows(x)[None], False),
    "pool up": lambda lib, x, y: lib.pool(_rows(x)[None], True),
    "resize": lambda lib, x, y: lib.resize(_rows(x)[None], y.shape[0] + 2),
}
AXES = ["a", "a", "a", "b", "b", "a + 1", "a + b", "2 * b", "1", "3", "20"]
REFUSALS = RuntimeError, IndexError, ValueError, ZeroDivisionError, TypeError


class ResizedProgram:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        first = [rng.choice(AXES[:5]), *(rng.choice(AXES) for _ in range(rng.randint(0, 2)))]
        rng.shuffle(first)
        other = [rng.choice(AXES) for _ in range(rng.randint(1, 2))]
        self.axes = [first, rng.choice([first, first[-1:], first[::-1], other])]
        self.steps, length = [], rng.randint(1, 6)
        trials = [self.inputs(6, 10), self.inputs(11, 7)]
        for _ in range(60):
            count = len(self.axes) + len(self.steps)
            latest = count - 1 if self.steps and rng.random() < 0.7 else rng.randrange(count)
            self.steps.append((rng.choice(list(STEPS)), latest, rng.randrange(count)))
            if any(self.expected(arrays) is None for arrays in trials):
                self.steps.pop()
            if len(self.steps) == length:
                break

    def inputs(self, a, b):
        shapes = [[eval(axis, {"a": a, "b": b}) for axis in axes] for axes in self.axes]
        draw = np.random.default_rng([a, b]).standard_normal
        return [draw(shape).astype(np.float32) for shape in shapes]

    def calls(self, count):
        """Sizes come again, and come equal to each other, as well as new."""
        sizes = [(self.rng.choice(SIZES), self.rng.choice(SIZES)) for _ in range(count)]
        sizes += [sizes[1], (sizes[2][0],) * 2, (0, 3), (1, 1)]
        self.rng.shuffle(sizes)
        return [self.inputs(*pair) for pair in sizes]

    def forward(self, lib, inputs):
        pool = list(inputs)
        for name, i, j in self.steps:
            pool.append(STEPS[name](lib, pool[i], pool[j]))
            if lib is THEIRS and (pool[-1].numel() > LARGEST or not 0 < pool[-1].ndim <= 4):
                pool[-1] = pool[-1].reshape(1)  # It raises, unless that is a scalar.
            elif not pool[-1].ndim:
                pool[-1] = pool[-1].reshape(1)
        return pool[-1], (pool[-1] * _weights(lib, *pool[-1].shape)).sum()

    def expected(self, arrays):
        """The result and the inputs' gradients, or None where torch refuses or gives NaN."""
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
        try:
            result, loss = self.forward(THEIRS, leaves)
            gradients = torch.autograd.grad(loss + sum(x.sum() * 0 for x in leaves), leaves)
        except REFUSALS:
            return None
        results = [x.detach().numpy() for x in (result, *gradients)]
        return results if all(np.isfinite(x).all() for x in results) else None

    def run(self, *inputs):
        result, loss = self.forward(OURS, inputs)
        return [result, *loss.gradient(*inputs)]

    def __str__(self):
        lines = [f"%{i} = input {axes}" for i, axes in enumerate(self.axes)]
        steps = enumerate(self.steps, len(lines))
        return "\n".join(lines + [f"%{n} = {name} of %{i}, %{j}" for n, (name, i, j) in steps])
