"""Programs that every device must get right, chosen to reach each path of each template.

Sizes are small enough for the emulator, whose few cores make them take the paths of large ones.
"""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F  # noqa: N812
from random_loops import TORCH
from support import check, normal

import weftgrad
from weftgrad import Tensor, Variable
from weftgrad.lazy.attention import attend_paged


@dataclass
class Program:
    ours: object
    theirs: object  # The same as `ours` if None.
    shapes: list
    gradients: bool = True
    dtype: str = "float32"  # Of the inputs.
    arrays: list = field(init=False)

    def __post_init__(self):
        arrays = [normal(*shape, seed=i) for i, shape in enumerate(self.shapes)]
        if self.dtype in ("float16", "bfloat16"):  # Exact in both, and so in torch's float64.
            arrays = [(a * 8).round() / 16 for a in arrays]
        self.arrays = [np.asarray(a * 20 if "int" in self.dtype else a) for a in arrays]

    @property
    def tolerance(self):
        """Relative to a result's largest element."""
        return {"float16": 3e-3, "bfloat16": 2e-2, "float64": 1e-12}.get(self.dtype, 2e-5)

    def inputs(self):
        """On the default device."""
        is_narrow = self.dtype == "bfloat16"
        return [
            Tensor(a).bfloat16() if is_narrow else Tensor(a.astype(self.dtype)) for a in self.arrays
        ]

    def results(self, *inputs):
        """The value and the gradients, still lazy."""
        inputs = inputs or self.inputs()
        value = self.ours(*inputs)
        if not self.gradients:
            return [value]
        return [value, *value.gradient(*inputs, gradient=Tensor(_upstream(value.shape)))]

    def expected(self):
        if "int" in self.dtype:
            leaves = [torch.tensor(a.astype(self.dtype)) for a in self.arrays]
        else:
            leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in self.arrays]
        results = [(self.theirs or self.ours)(*leaves)]
        if self.gradients:
            upstream = torch.tensor(_upstream(results[0].shape))
            results += torch.autograd.grad(results[0], leaves, upstream, materialize_grads=True)
        return [result.detach().numpy() for result in results]

    def check(self):
        """On the default device."""
        results = self.results(*(x.realize() for x in self.inputs()))
        Tensor.realize(*results)
        for got, want in zip(results, self.expected(), strict=True):
            scale = float(np.abs(want).max()) if want.dtype.kind == "f" else 0
            check(got, want, atol=self.tolerance * scale)


def _upstream(shape):
    return np.asarray((normal(*shape, seed=9) * 8).round() / 8)


def _forward(ours, theirs, *shapes, dtype="float32"):
    return Program(ours, theirs, shapes, False, dtype)


def _both(ours, theirs, *shapes, dtype="float32"):
    return Program(ours, theirs, shapes, True, dtype)


def _ids(like, high, *shape):
    ids = np.random.default_rng(0).integers(0, high, shape)
    return Tensor(ids.astype(np.int32)) if isinstance(like, Tensor) else torch.tensor(ids)


def _last_write_stays(x, y):
    x = x.clone()
    if isinstance(x, Tensor):
        x[_ids(x, len(x), len(y))] = y
    else:
        for i, row in zip(_ids(x, len(x), len(y)), y, strict=True):
            x[i] = row
    return x


def _slices(x, y):
    x = x * 2
    x[1::2, 3:] = y[:, :-3]
    x[0] += x[1]
    return x


def _convolution(*shapes, dtype="float32", **options):
    return _both(
        lambda *x: Tensor.conv2d(*x, **options),
        lambda *x: F.conv2d(*x, **options),
        *shapes,
        dtype=dtype,
    )


def _attention(*shapes, dtype="float32", **options):
    ours, theirs = Tensor.scaled_dot_product_attention, F.scaled_dot_product_attention
    return _both(
        lambda *x: ours(*x, **options), lambda *x: theirs(*x, **options), *shapes, dtype=dtype
    )


def _sorted(axis, descending=False, count=None):
    def theirs(x):
        order = x.sort(dim=axis, descending=descending, stable=True)[1]
        return order.narrow(axis, 0, count or x.shape[axis])

    return (lambda x: x.topk(count, axis)[1] if count else x.argsort(axis, descending)), theirs


def _symbolic(function, most, value, *shapes, make=_forward, dtype="float32"):
    size = Variable("n", 1, most).bind(value)
    return make(lambda *x: function(size, *x), lambda *x: function(value, *x), *shapes, dtype=dtype)


def attend(q, k, v, *mask, **options):
    own = getattr(type(q), "scaled_dot_product_attention", F.scaled_dot_product_attention)
    return own(q, k, v, *mask, **options)


def _packed_heads(x):
    """As a transformer has them: three slices of one tensor, and the heads joined again."""
    q, k, v = x.reshape(*x.shape[:2], 3, 2, -1).permute(2, 0, 3, 1, 4)
    return attend(q, k, v, is_causal=True).permute(0, 2, 1, 3).reshape(*x.shape[:2], -1) * 2


def _causal_prefix(n, x):
    return attend(x[:, :n], x[:, :n], x[:, :n], is_causal=True)


def _padded_keys(n, q, k, v):
    """Each sequence of the batch has a length of its own."""
    seen = np.arange(k.shape[-2]) < np.array([20, 131]).reshape(2, 1, 1, 1)
    mask = (Tensor if isinstance(q, Tensor) else torch.tensor)(seen)
    return attend(q, k[:, :, :n], v[:, :, :n], mask[..., :n])


def _recurrence(x, w, scan=weftgrad.scan):
    """Each product is stored straight into the stack, at an offset from the loop's counter."""

    def step(h, item):
        return ((h := (h @ w * 0.125 + item[0]).tanh()), h)

    last, ys = scan(step, x[0], (x,), reverse=True)
    return ys + last


def _branches(x, scan=weftgrad.scan, cond=weftgrad.cond):
    def step(total, item):
        total = cond(
            item[0].sum() > 0, lambda y: y.softmax(0) + total, lambda y: y * total, item[0]
        )
        return total, total.cumsum(0)

    return scan(step, x[0], (x,), reverse=False)[1]


def _doubling(x, while_loop=weftgrad.while_loop):
    return while_loop(lambda y: y.abs().max() < 20, lambda y: y * 2 + y.flip((0,)), x)


def _dequantized(x, zero, scale):
    return (x.float() - zero) * scale


def _quantized_convolution(x, w):
    conv2d = getattr(type(x), "conv2d", F.conv2d)
    return conv2d(_dequantized(x, 3, 0.5), _dequantized(w, 0, 0.25), padding=1)


def _grouped(a, b, ends=(5, 5, 70, 75)):
    if isinstance(a, Tensor):
        return a.grouped_mm(b, offs=Tensor(list(ends)))
    return torch.cat([rows @ w for rows, w in zip(a.tensor_split(ends[:-1]), b, strict=True)])


def _fft(name):
    def transformed(x):
        y = getattr(weftgrad.fft if isinstance(x, Tensor) else torch.fft, name)(x)
        return y.real + 2 * y.imag

    return transformed


_PAGES, _LENGTHS = [[2, 0], [1, 2]], [30, 7]


def _paged(q, keys, values):
    operands = q, keys.mT, values, Tensor(_PAGES), Tensor(_LENGTHS)
    return q._result(attend_paged([x._value for x in operands], 0.5, 20, 0))


def _paged_in_torch(q, keys, values):
    def attended(token, pages, length):
        k, v = (x[:, pages].flatten(1, 2)[:, max(length - 20, 0) : length] for x in (keys, values))
        return F.scaled_dot_product_attention(token, k, v, scale=0.5)

    return torch.stack([*map(attended, q, _PAGES, _LENGTHS)])


PROGRAMS = {
    "paged attention": _forward(_paged, _paged_in_torch, (2, 2, 3, 12), *[(2, 3, 16, 12)] * 2),
    # ---- Loops and branches ----
    "scan": _both(_recurrence, partial(_recurrence, scan=TORCH["scan"]), (3, 5, 19), (19, 19)),
    "branches in a scan": _both(
        _branches, partial(_branches, scan=TORCH["scan"], cond=TORCH["cond"]), (5, 7)
    ),
    "while loop": _forward(_doubling, partial(_doubling, while_loop=TORCH["while_loop"]), (9,)),
    # ---- Maps ----
    "scalar": _both(lambda x, y: (x * y).exp(), None, (), ()),
    "map with a tail": _both(lambda x, y: x.tanh() * y + x.sin(), None, (1031,), (1031,)),
    "broadcast": _both(lambda x, y: x.sigmoid() / (y * y + 1), None, (5, 7, 12), (7, 1)),
    "half map": _forward(lambda x, y: (x * y).relu() + 1, None, (9, 64), (64,), dtype="float16"),
    "double map": _both(
        lambda x: (x * x + 1).log() * x.cos().erf(), None, (3, 50), dtype="float64"
    ),
    "integer map": _forward(
        lambda x, y: x // (y | 1) + (x << 2) % 7, None, (99,), (99,), dtype="int32"
    ),
    "bytes": _forward(lambda x: (x > 3) ^ (x * x < 9), None, (4, 48), dtype="int8"),
    "transpose": _both(lambda x, y: x.permute(0, 2, 1) + y, None, (2, 45, 70), (2, 70, 45)),
    "pad and flip": _both(
        lambda x: x.flip(1).pad((3, 1, 0, 2)), lambda x: F.pad(x.flip(1), (3, 1, 0, 2)), (6, 20)
    ),
    "concat": _both(
        lambda x, y: x.cat(y * 2, dim=1), lambda x, y: torch.cat([x, y * 2], 1), (5, 3), (5, 14)
    ),
    "slice writes": _both(_slices, None, (6, 11), (3, 11)),
    # ---- Reductions ----
    "short rows": _both(lambda x: x.max(1), lambda x: x.amax(1), (70, 5)),
    "softmax": _both(lambda x: x.softmax(1), None, (11, 100)),
    "wide norm": _both(
        lambda x, w: x.layernorm() * w, lambda x, w: F.layer_norm(x, w.shape, w), (3, 1536), (1536,)
    ),
    "odd long rows": _forward(lambda x: x.log_softmax(1), None, (2, 9001)),
    "half softmax": _forward(lambda x: x.softmax(1), None, (6, 256), dtype="bfloat16"),
    "sum of everything": _forward(lambda x: (x * x).sum(), None, (40_003,)),
    "columns": _both(lambda x: x.var(0), None, (300, 24)),
    "channels": _both(lambda x: x.mean((0, 2, 3)), None, (6, 5, 4, 8)),
    "argmax": _forward(lambda x: x.argmax(1), None, (7, 333)),
    "any": _forward(lambda x: (x > 2.5).any(1), None, (9, 300)),
    "pooling": _both(
        lambda x: x.max_pool2d(3, 2, padding=1), lambda x: F.max_pool2d(x, 3, 2, 1), (2, 3, 9, 9)
    ),
    "cross-entropy": _both(
        lambda x: x.cross_entropy(_ids(x, 50, 12)),
        lambda x: F.cross_entropy(x, _ids(x, 50, 12)),
        (12, 50),
    ),
    # ---- Contractions ----
    "matmul": _both(lambda a, b: a @ b, None, (40, 50), (50, 70)),
    "half matmul": _both(lambda a, b: a @ b, None, (64, 48), (48, 96), dtype="float16"),
    "ragged bfloat16 matmul": _both(lambda a, b: a @ b, None, (33, 45), (45, 19), dtype="bfloat16"),
    "large tiles": _forward(lambda a, b: a @ b.T, None, (256, 40), (256, 40), dtype="float16"),
    "epilogue": _forward(
        lambda a, b, c: (a.relu() @ b + c).tanh(), None, (35, 20), (20, 36), (36,)
    ),
    "tiny matmul": _forward(lambda a, b: a @ b, None, (8, 32), (32, 32)),
    "batches": _forward(lambda a, b: a @ b, None, (2, 3, 17, 8), (3, 8, 21), dtype="float16"),
    "split sum": _forward(
        lambda a, b: (a.T @ b).relu(), None, (1100, 20), (1100, 24), dtype="float16"
    ),
    "matrix and vector": _both(lambda a, v: a @ v, None, (50, 200), (200,)),
    "double matmul": _forward(lambda a, b: a @ b, None, (30, 18), (18, 33), dtype="float64"),
    "integer matmul": _forward(lambda a, b: a @ b, None, (30, 18), (18, 33), dtype="int32"),
    "convolution": _convolution((2, 3, 9, 9), (20, 3, 3, 3), (20,), padding=1),
    "half strided convolution": _convolution(
        (2, 8, 10, 9), (16, 8, 3, 3), stride=2, padding=1, dtype="float16"
    ),
    "groups": _convolution((1, 8, 7, 7), (8, 4, 2, 2), groups=2, dilation=2),
    "depthwise": _convolution((2, 6, 7, 7), (6, 1, 3, 3), groups=6),
    "quantised matmul": _forward(
        lambda a, b: _dequantized(a, 3, 0.5) @ _dequantized(b, -2, 0.25),
        *(None, (33, 70), (70, 40)),
        dtype="int8",
    ),
    "quantised convolution": _forward(
        _quantized_convolution, None, (2, 8, 7, 9), (12, 8, 3, 3), dtype="int8"
    ),
    "grouped matmul": _both(_grouped, None, (75, 19), (4, 19, 23)),
    "half grouped matmul": _both(_grouped, None, (75, 40), (4, 40, 48), dtype="float16"),
    # ---- Fourier transforms ----
    "real FFT": _both(_fft("rfft"), None, (3, 400)),
    "FFT of a prime length": _forward(_fft("fft"), None, (2, 101)),
    "symbolic batch of FFTs": _symbolic(lambda n, x: _fft("ifft")(x[:n]), 20, 7, (20, 64)),
    # ---- Gather and scatter ----
    "embedding": _both(lambda x: x[_ids(x, 20, 3, 30)], None, (20, 24)),
    "gather": _both(lambda x: x.gather(1, _ids(x, 9, 5, 40)), None, (5, 9), dtype="float64"),
    "last write stays": _both(_last_write_stays, None, (10, 12), (60, 12)),
    "few writes": _forward(_last_write_stays, None, (3, 5), (6, 5), dtype="int8"),
    "scatter maximum": _forward(
        lambda x, y: x.scatter_reduce(0, _ids(x, 7, 90), y, "amax"), None, (7,), (90,)
    ),
    # ---- Scans and sorts ----
    "short scans": _both(lambda x: x.cumsum(0), None, (9, 40)),
    "row scans": _both(lambda x: (x / 30 + 1).cumprod(1), None, (3, 300)),
    "long scan": _forward(lambda x: (x * x).cumsum(0) / 2, None, (7000,)),
    "long recurrence": _forward(lambda x: x.logcumsumexp(1), None, (2, 4500)),
    "running maximum": _forward(lambda x: x.cummax(0)[1], None, (100, 3), dtype="int32"),
    "short sorts": _forward(*_sorted(1), (50, 7), dtype="int8"),
    "sorted values": _both(lambda x: x.sort(0)[0], None, (100, 3)),
    "long sort": _forward(*_sorted(1, descending=True), (2, 2500), dtype="int64"),
    "radix sort": _forward(*_sorted(1), (2, 4500), dtype="float16"),
    "radix sort of words": _forward(*_sorted(0, descending=True), (17_000,)),
    "top few": _forward(*_sorted(0, True, 5), (1500,), dtype="float16"),
    # ---- Attention ----
    "causal attention": _attention(
        (2, 70, 16), (2, 70, 16), (2, 70, 16), is_causal=True, dtype="float16"
    ),
    "masked grouped attention": _attention(
        (4, 9, 5), (2, 67, 5), (2, 67, 7), (9, 67), enable_gqa=True
    ),
    "heads cut from rows": _both(_packed_heads, None, (2, 19, 48)),
    "wide attention": _attention((10, 20), (12, 20), (12, 140), dtype="float64"),
    # ---- Symbolic sizes ----
    "symbolic rows": _symbolic(
        lambda n, x: x[:, :n].softmax(1) + x[:, :n].cumsum(1), 300, 77, (4, 300)
    ),
    "symbolic product": _symbolic(lambda n, x: (x[:n] @ x[:n].T) @ x[:n], 80, 37, (80, 24)),
    "symbolic sort": _symbolic(lambda n, x: x[:n].sort(0)[0], 3000, 1100, (3000,)),
    "symbolic long sort": _symbolic(lambda n, x: x[:n].sort(0)[0], 17_000, 2100, (17_000,)),
    "symbolic attention": _symbolic(_causal_prefix, 150, 66, (1, 150, 8)),
}


def _bfloat16(function, *shapes):
    return _both(function, None, *shapes, dtype="bfloat16")


# On Hopper each of these must multiply with warpgroups. Elsewhere they would add little but time.
FOR_WARPGROUPS = {
    "products in a loop": _forward(
        _recurrence,
        partial(_recurrence, scan=TORCH["scan"]),
        (3, 72, 64),
        (64, 64),
        dtype="float16",
    ),
    "all four layouts": _bfloat16(lambda a, b, c: a @ b + c.T @ b, (136, 72), (72, 200), (72, 136)),
    "wide tiles": _forward(lambda a, b: a @ b.T, None, (256, 136), (1024, 136), dtype="bfloat16"),
    "bands of tiles": _forward(lambda a, b: a @ b, None, (1300, 16), (16, 392), dtype="float16"),
    "long ring": _forward(lambda a, b: a @ b, None, (200, 720), (720, 136), dtype="bfloat16"),
    "odd width": _forward(lambda a, b: a @ b.T, None, (70, 64), (77, 64), dtype="bfloat16"),
    "bias, activation and residual": _bfloat16(
        lambda x, w, b, r: (x @ w.T + b).tanh() + r, (140, 64), (200, 64), (200,), (140, 200)
    ),
    "float result": _forward(
        lambda a, b: (a @ b).float(), None, (40, 64), (64, 72), dtype="float16"
    ),
    "shared batches": _bfloat16(lambda a, b: a @ b, (2, 3, 40, 24), (3, 24, 48)),
    "slices": _forward(
        lambda a: a[1, 8:, 16:80] @ a[0, :64, 8:48], None, (2, 90, 96), dtype="float16"
    ),
    "split": _forward(lambda a, b: (a.T @ b).relu(), None, (7000, 24), (7000, 40), dtype="float16"),
    "packed operands": _forward(
        lambda a, b: a.relu() @ b, None, (390, 21), (21, 387), dtype="bfloat16"
    ),
    "heads of 64": _bfloat16(_packed_heads, (2, 136, 384)),
    "grouped heads of 128": _attention(
        (4, 300, 128),
        (2, 300, 128),
        (2, 300, 128),
        is_causal=True,
        enable_gqa=True,
        dtype="bfloat16",
    ),
    "cross attention": _attention((2, 70, 64), (2, 333, 64), (2, 333, 96), dtype="float16"),
    "more keys than queries": _attention(
        (9, 64), (270, 64), (270, 64), is_causal=True, dtype="float16"
    ),
    "more queries than keys": _attention(
        (5, 260, 20), (5, 9, 20), (5, 9, 12), is_causal=True, dtype="float16"
    ),
    "added mask": _both(
        lambda *x: attend(*x[:3], x[3].detach()),
        None,
        *((2, 70, 64), (2, 140, 64), (2, 140, 64), (70, 140)),
        dtype="bfloat16",
    ),
    "padding mask and symbolic keys": _symbolic(
        _padded_keys, 300, 150, (2, 2, 40, 32), *[(2, 2, 300, 32)] * 2, make=_both, dtype="float16"
    ),
    "symbolic causal attention": _symbolic(
        lambda n, x: _causal_prefix(n, x).sum(1),
        400,
        270,
        (2, 400, 64),
        make=_both,
        dtype="float16",
    ),
    "symbolic rows and sums": _symbolic(
        lambda n, x, w: (x[:n] @ w).sum(0),
        500,
        333,
        (500, 72),
        (72, 136),
        make=_both,
        dtype="float16",
    ),
    "symbolic strides": _symbolic(
        lambda n, x, w: (y := (x[:, :n] @ w).contiguous()) @ y.mT,
        *(200, 75, (3, 200, 64), (64, 40)),
        dtype="float16",
    ),
    "symbolic split": _symbolic(
        lambda n, a, b: a[:n].T @ b[:n], 9000, 7000, (9000, 24), (9000, 40), dtype="float16"
    ),
}
# These take cp.async and ldmatrix.
FOR_ASYNC_COPIES = {
    "convolutions in a row": _both(
        lambda x, v, w: x.conv2d(v).relu().conv2d(w, padding=1),
        lambda x, v, w: F.conv2d(F.conv2d(x, v).relu(), w, padding=1),
        *((2, 3, 15, 15), (16, 3, 1, 1), (24, 16, 3, 3)),
        dtype="float16",
    ),
    "one odd operand": _forward(lambda a, b: a @ b, None, (40, 163), (163, 48), dtype="bfloat16"),
}
