"""A table of operations, each with torch's and with inputs of odd shapes, and how to compare them.

A row's function takes the library `m` and the tensors. With `m.f`, one spelling serves both.
"""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as functional
from support import normal

import weftgrad
from weftgrad import Tensor


class _Functions:
    """torch's function of this name, wherever it keeps it."""

    def __getattr__(self, name):
        return getattr(functional, name, None) or getattr(torch, name)


class _Transforms:
    def __getattr__(self, name):
        return getattr(torch.fft, name, None) or getattr(torch, name)


OURS = SimpleNamespace(f=Tensor, fft=weftgrad.fft, linalg=weftgrad.linalg, is_ours=True)
TORCH = SimpleNamespace(f=_Functions(), fft=_Transforms(), linalg=torch.linalg, is_ours=False)


def x(*shape, seed=0):
    return normal(*shape, seed=seed)


def z(*shape, seed=0):
    return (normal(*shape, seed=seed + 100) + 1j * normal(*shape, seed=seed + 200)).astype("F")


def whole(high, *shape, low=0):
    return np.random.default_rng([high, *shape]).integers(low, high, shape)


def regular(a):
    """Well conditioned, and with its rows out of order, so that it needs pivoting."""
    n = a.shape[-1]
    return np.roll(a / n**0.5 + 2.5 * np.eye(n), n // 3 + 1, -2).astype(a.dtype)


def positive(a):
    n = a.shape[-1]
    return (a @ a.conj().swapaxes(-1, -2) / n + np.eye(n)).astype(a.dtype)


def triangular(a):
    return (a / a.shape[-1] + 2 * np.eye(a.shape[-1])).astype(a.dtype)


def grouped(m, a, b, ends, bias=None):
    """torch's own takes only aligned sizes, and leaves the rest uninitialised."""
    if m.is_ours:
        return a.grouped_mm(b, offs=ends, bias=bias)
    spans = [(g, slice(ends[g - 1] if g else 0, end)) for g, end in enumerate(ends)]
    if b.ndim == 3:
        parts = [a[span] @ b[g] + (0 if bias is None else bias[g]) for g, span in spans]
        return torch.cat([*parts, a[ends[-1] :] @ b[0] * 0])
    if a.ndim == 3:
        return torch.cat(
            [*(a[g] @ b[:, span] for g, span in spans), a[0] @ b[:, ends[-1] :] * 0], 1
        )
    return torch.stack([a[:, span] @ b[span] for _, span in spans])


def spectral(values, vectors):
    """It does not depend on each vector's sign, which is a matter of convention."""
    return values, vectors * values.sin().unsqueeze(-2) @ vectors.mH


def singular(u, s, vh):
    return s, u * s.sqrt().unsqueeze(-2) @ vh, u.abs().square() @ vh.abs().square()


def ctc(m, logits, targets, frames, lengths, **options):
    return m.f.ctc_loss(logits.log_softmax(-1), targets, frames, lengths, **options)


def call(name, *args, **options):
    """A row's function, for `module.function(*tensors, *args, **options)`."""
    module, function = name.split(".")
    return lambda m, *tensors: getattr(getattr(m, module), function)(*tensors, *args, **options)


TABLE = {}


def add(name, function, *inputs):
    shapes = ",".join("x".join(map(str, a.shape)) + "c" * (a.dtype.kind == "c") for a in inputs)
    assert f"{name}({shapes})" not in TABLE
    TABLE[f"{name}({shapes})"] = function, inputs


def add_call(name, inputs, *args, **options):
    shown = "".join(f",{x}" for x in (*args, *(f"{k}={v}" for k, v in options.items())))
    add(name + shown.replace(" ", ""), call(name, *args, **options), *inputs)


# ---- Complex numbers ----

for (
    name
) in "exp log sqrt sin cos tan sinh cosh tanh sigmoid reciprocal rsqrt abs angle sgn".split():  # noqa: SIM905
    add_call(f"f.{name}", [z(3, 37)])
add("arithmetic", lambda m, a, b: (a * b + a / b - 2j) * (1 + 0.5j), z(3, 19), z(19))
add("with_reals", lambda m, a, b: (a * b, a / b, b / a, b - a, b * 1j), z(5, 7), x(5, 1) + 3)
add("powers", lambda m, a, b: (a**b, a**2, a**-1, a**2.5, 2**a), z(3, 7), z(3, 7, seed=1) / 2)
add("parts", lambda m, a: (a.real * a.imag, a.conj() * a.imag, a.mH), z(3, 5))
add("complex", lambda m, a, b: (m.f.complex(a, b), m.f.polar(a.abs(), b)), x(3, 5), x(3, 5, seed=1))
add("as_real", lambda m, a: m.f.view_as_complex(m.f.view_as_real(a) ** 2), z(3, 5))
add("reductions", lambda m, a: (a.sum(1), a.mean(), a.prod(0), a.cumsum(1), a.norm()), z(3, 7))
add("spread", lambda m, a: (a.var(dim=1), a.std()), z(3, 7))
add("matmul", lambda m, a, b: (a @ b, a @ a.mH), z(2, 5, 19), z(19, 7))
add("conv2d", lambda m, a, w: m.f.conv2d(a, w), z(2, 3, 7, 6), z(5, 3, 3, 2))
add("views", lambda m, a: (a.permute(2, 0, 1)[1::2], a.flip(1).unfold(2, 3, 2)), z(2, 3, 7))
add("moves", lambda m, a, i: (a[i], m.f.cat([a, a * 2], dim=1), a.triu()), z(5, 3), whole(5, 7))
add("where", lambda m, a, b: m.f.where(a.real > 0, a, b).masked_fill(a == b, 1j), z(3, 5), z(5))

# ---- Fourier transforms ----

for n in (1, 2, 3, 12, 31, 37, 64, 210, 400, 1009):
    add_call("fft.fft", [z(3, n)])
    add_call("fft.rfft", [x(19, n)])
add_call("fft.fft", [z(4099)])
add_call("fft.ifft", [z(2, 6000)])
add_call("fft.fft", [x(21, 3, 17)], 16, 0, "ortho")
add_call("fft.ifft", [z(3, 7, 2)], 11, 1, "forward")
for name in ("fft.irfft", "fft.hfft"):
    for n in (None, 9, 4, 41):
        add_call(name, [z(3, 5)], n)
add_call("fft.ihfft", [x(3, 9)], norm="ortho")
for name, inputs in (("fft", z), ("ifft", z), ("rfft", x), ("irfft", z)):
    add_call(f"fft.{name}2", [inputs(3, 10, 21)])
    add_call(f"fft.{name}n", [inputs(3, 5, 7)])
    add_call(f"fft.{name}n", [inputs(5, 2, 7)], (6, 4), (2, 0), "ortho")
add_call("fft.fftshift", [x(4, 7)])
add_call("fft.ifftshift", [z(4, 7)], 1)
for options in (
    {},
    {"hop_length": 5, "center": False, "normalized": True},
    {"onesided": False, "pad_mode": "constant"},
):
    add(
        f"stft,{','.join(options)}",
        lambda m, a, w, o=options: m.fft.stft(
            a, 18, **o, win_length=13, window=w, return_complex=True
        ),
        x(3, 61),
        x(13),
    )
for length in (None, 23, 40):
    add(
        f"istft,{length}",
        lambda m, a, n=length: m.fft.istft(a, 12, 4, window=m.fft.hamming_window(12), length=n),
        z(2, 7, 10),
    )

# ---- Linear algebra ----

for make, shape in ((x, (1, 1)), (x, (2, 3, 7, 7)), (x, (45, 45)), (z, (2, 5, 5)), (z, (35, 35))):
    a, b = make(*shape), make(*shape[:-1], 3, seed=1)
    add_call("linalg.solve", [regular(a), b])
    add_call("linalg.inv", [regular(a)])
    add_call("linalg.det", [regular(a) / 2.5])
    add_call("linalg.slogdet", [regular(a)])
    add_call("linalg.cholesky", [positive(a)])
    add_call("linalg.solve_triangular", [triangular(a), b], upper=True)
    add("eigh", lambda m, a: spectral(*m.linalg.eigh(a)), positive(a))
add_call("linalg.solve", [regular(x(3, 5, 5)), x(3, 5)])
add_call("linalg.solve", [regular(x(5, 5)), x(2, 3, 5, 4)])
add_call("linalg.solve", [regular(x(2, 1, 5, 5)), x(3, 4, 5)], left=False)
add_call(
    "linalg.solve_triangular",
    [x(2, 37, 37) / 9, x(3, 37)],
    upper=False,
    left=False,
    unitriangular=True,
)
add_call("linalg.cholesky", [positive(z(2, 4, 4))], upper=True)
add_call("linalg.eigvalsh", [x(3, 6, 6)], "U")
for a in (x(2, 7, 7), x(41, 35), x(3, 5, 9), z(7, 4), z(2, 3, 5)):
    add_call("linalg.qr", [a])
    add("svd", lambda m, a: singular(*m.linalg.svd(a, full_matrices=False)), a)
    add_call("linalg.pinv", [a])
    for driver in (None, "gels", "gelsd"):
        add(
            f"lstsq,{driver}",
            lambda m, a, b, d=driver: m.linalg.lstsq(a, b, driver=d).solution,
            a,
            (z if a.dtype.kind == "c" else x)(*a.shape[:-1], 2, seed=1),
        )

# ---- Grouped products ----

add("grouped", grouped, x(37, 19), x(4, 19, 23), np.array([5, 5, 30, 35]))
add("grouped", grouped, x(301, 130), x(3, 130, 70), np.array([290, 291, 301]))
add("grouped", grouped, x(1, 5), x(3, 5, 1), np.array([0, 1, 1]))
add("grouped", grouped, x(9, 5), x(1, 5, 3), np.array([7]))
add("grouped", grouped, x(19, 37), x(37, 70), np.array([0, 20, 21, 36]))
add("grouped", grouped, x(3, 7, 5), x(5, 29), np.array([11, 11, 28]))
add("grouped", grouped, x(21, 5), x(3, 5, 7), np.array([4, 4, 20]), x(3, 7))
add(
    "experts",
    lambda m, a, up, down, ends: grouped(m, grouped(m, a, up.mT, ends).tanh(), down.mT, ends),
    *(x(45, 9), x(5, 21, 9), x(5, 9, 21), np.array([9, 10, 10, 33, 45])),
)

# ---- Resampling and pooling ----

for mode in ("bilinear", "nearest", "bicubic"):
    for padding, corners in (("zeros", False), ("border", True), ("reflection", False)):
        add_call("f.grid_sample", [x(2, 3, 5, 7), x(2, 4, 9, 2)], mode, padding, corners)
add_call("f.grid_sample", [x(2, 3, 4, 1, 7), x(2, 3, 2, 5, 3)], "bilinear", "reflection", True)
add_call("f.affine_grid", [x(2, 2, 3)], (2, 3, 5, 7), False)
add_call("f.affine_grid", [x(2, 3, 4)], (2, 1, 3, 2, 7), True)
for mode in ("bilinear", "bicubic"):
    for antialias in (False, True):
        for corners, size in ((False, (5, 29)), (True, (7, 4))):
            options = {"mode": mode, "align_corners": corners, "antialias": antialias}
            add_call("f.interpolate", [x(2, 3, 17, 11)], size, **options)
        add_call(
            "f.interpolate", [x(1, 2, 13, 9)], scale_factor=0.6, mode=mode, antialias=antialias
        )
add_call("f.interpolate", [x(1, 2, 5, 3, 4)], scale_factor=(2, 1.5, 0.5), mode="trilinear")
add_call("f.interpolate", [x(1, 2, 5, 7)], scale_factor=2.3, mode="nearest")
add_call("f.interpolate", [x(1, 2, 13, 7)], (5, 3), mode="area")
for kind, options in (("avg", {}), ("max", {"return_indices": True})):
    add_call(f"f.adaptive_{kind}_pool1d", [x(2, 3, 5)], 7, **options)
    add_call(f"f.adaptive_{kind}_pool2d", [x(2, 3, 13, 12)], (5, 4), **options)
    add_call(f"f.adaptive_{kind}_pool2d", [x(3, 7, 9)], (None, 1), **options)
    add_call(f"f.adaptive_{kind}_pool3d", [x(1, 2, 5, 7, 9)], 3, **options)

# ---- Indices, statistics and special functions ----

add(
    "index_add",
    lambda m, a, i, b: a.index_add(1, i, b, alpha=2),
    x(3, 5, 7),
    whole(5, 9),
    x(3, 9, 7),
)
add("index_select", lambda m, a, i: a.index_select(-1, i), x(3, 5), whole(5, 9))
add("bincount", lambda m, i: i.bincount(minlength=11), whole(9, 37))
add("median", lambda m, a: (a.median(), *a.median(1), *a.median(0, True)), x(5, 8, 3))
add("max", lambda m, a: (*a.max(dim=1), a.min(dim=0, keepdim=True).values), x(5, 8, 3))
for how in ("linear", "lower", "higher", "midpoint", "nearest"):
    add_call("f.quantile", [x(3, 12, 5)], 0.37, 1, interpolation=how)
add(
    "quantiles",
    lambda m, a, q: a.quantile(q, keepdim=True),
    x(3, 7),
    np.float32([0.13, 0.52, 0.99]),
)
for name in ("lgamma", "digamma"):
    add_call(f"f.{name}", [(x(3, 37) * 6).round() + np.tanh(x(3, 37, seed=1)) * 0.4 + 0.5])
add_call("f.erfinv", [np.tanh(x(3, 37))])
add_call("f.hypot", [x(3, 37), x(37)])

# ---- Losses ----

for reduction in ("mean", "sum", "none"):
    pair = [x(5, 7) * 2, x(5, 7, seed=1)]
    add_call("f.mse_loss", pair, reduction=reduction)
    add_call("f.l1_loss", pair, reduction=reduction)
    add_call("f.huber_loss", pair, reduction=reduction, delta=0.7)
    add_call("f.smooth_l1_loss", pair, reduction=reduction, beta=1.5)
    add(
        f"ctc_loss,{reduction}",
        lambda m, *given, r=reduction: ctc(m, *given, reduction=r, zero_infinity=True),
        *(x(11, 4, 5), whole(5, 4, 6, low=1), np.array([11, 7, 3, 9]), np.array([6, 0, 5, 2])),
    )
    add(
        f"class_weights,{reduction}",
        lambda m, a, y, w, r=reduction: m.f.cross_entropy(
            a, y, weight=w.detach(), reduction=r, label_smoothing=0.2, ignore_index=2
        ),
        *(x(3, 5, 7), whole(5, 3, 7), abs(x(5))),
    )
add(
    "ctc_loss",
    lambda m, *given: ctc(m, *given, blank=4),
    x(9, 2, 5),
    whole(4, 7),
    np.array([9, 8]),
    np.array([3, 4]),
)
add(
    "class_weights",
    lambda m, a, p, w: m.f.cross_entropy(a, p.softmax(1), weight=w.detach()),
    x(3, 5),
    x(3, 5, seed=1),
    abs(x(5)),
)
add_call("f.kl_div", [x(5, 7), abs(x(5, 7, seed=1))], reduction="batchmean")
add_call("f.kl_div", [x(5, 7), x(5, 7, seed=1)], reduction="none", log_target=True)


# ---- Comparing ----


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _loss(results, convert):
    """A real number that depends on every element, and on both parts of a complex one."""
    total = 0
    for i, y in enumerate(results):
        weights = np.exp(1j * (np.arange(i, i + y.numel()) ** 2 % 101)).reshape(y.shape)
        if y.is_complex():
            total = total + (y * convert(weights.astype("F"))).real.sum()
        elif y.is_floating_point():
            total = total + (y * convert(weights.real.astype("f"))).sum()
    return total


def with_gradients(function, *tensors):
    """Ours: the results, and then a gradient for each input that can have one."""
    results = listed(function(OURS, *tensors))
    loss = _loss(results, lambda a: Tensor(a, tensors[0].device))
    wanted = [t for t in tensors if t.dtype.is_inexact]
    return results + (loss.gradient(*wanted) if wanted else [])


def expected(function, *arrays):
    """The same from torch, as arrays."""
    tensors = [torch.tensor(a, requires_grad=a.dtype.kind in "fc") for a in arrays]
    results = listed(function(TORCH, *tensors))
    if wanted := [t for t in tensors if t.requires_grad]:
        results += torch.autograd.grad(_loss(results, torch.tensor), wanted, materialize_grads=True)
    return [y.detach().resolve_conj().numpy() for y in results]


def assert_all_close(got, want, tolerance=3e-5):
    """Relative to each result's largest element."""
    Tensor.realize(*got)
    for i, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        ours = ours.numpy()
        assert ours.shape == theirs.shape, i
        assert ours.dtype == theirs.dtype or ours.dtype.kind == theirs.dtype.kind == "i", i
        scale = max(1, abs(theirs).max(initial=0))
        np.testing.assert_allclose(ours, theirs, 0, tolerance * scale, err_msg=f"result {i}")
