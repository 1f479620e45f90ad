"""A sharded tensor means what the whole one does, and moves no more than it must."""

import itertools
import pickle

import numpy as np
import pytest
from support import check, close, normal, stored

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, dtypes, grad, vmap
from weftgrad.compiler.sharding import collectives
from weftgrad.errors import DeviceError, ShapeError
from weftgrad.helpers import profile_events

TWO, THREE = ("CPU", "CPU:1"), ("CPU:1", "CPU:2", "CPU:3")
PICKS = np.arange(72, dtype=np.int32).reshape(6, 6, 2) * 5 % 8 - 1  # Some are out of range.


def picks(x, axis):
    return Tensor(np.moveaxis(PICKS, 2, axis), x.device)


def written(x, y):
    x = x.clone()
    x[1:5:2, :, None].transpose(0, 3)[:3] = y[:3, :, None, :2]
    return x


def attended(x, y):
    q, k = (z.reshape(6, 6, 6, 1).expand(6, 6, 6, 2).reshape(6, 6, 12, 1) for z in (x, y))
    return q.scaled_dot_product_attention(k, k * 2, is_causal=True)


PROGRAMS = {
    "elementwise": lambda x, y: (x > 0).where(x * y.exp(), y[0]) + Tensor.arange(6),
    "reshape": lambda x, y: x.reshape(36, 6).reshape(3, 2, 36) + y.reshape(3, 2, 36),
    "permute and flip": lambda x, y: x.permute(2, 0, 1).flip(1) * y,
    "slice and pad": lambda x, y: x[1:4].pad((1, 0, 0, 0, 2, 1), value=2)[..., :6] * y,
    "expand": lambda x, y: x[:, None] * y[None],
    "windows": lambda x, y: (x * y).unfold(1, 3, 2),
    "sum": lambda x, y: (x * y).sum((0, 2)) + x.sum() + y.sum(),
    "extremes and products": lambda x, y: x.max(0) + y.min(1) + (y / 2).prod(2),
    "softmax": lambda x, y: x.softmax(0) * y.layernorm(),
    "matmul": lambda x, y: x @ y + x @ y[0],
    "convolution": lambda x, y: x[..., None].conv2d(y[:, :, :3, None], padding=(1, 0)),
    "scans": lambda x, y: x.cumsum(0) + y.cumprod(1) + x.logcumsumexp(2),
    "sort": lambda x, y: x.sort(0)[0] * y.topk(6, 1)[0],
    "concat": lambda x, y: x.cat(y, dim=1),
    "gather": lambda x, y: x.gather(0, picks(x, 0)) * y[:2],
    "lookup": lambda x, y: x[(y > 0).int() * 4],
    "scatter": lambda x, y: x.scatter(1, picks(x, 1), y[:, :2]),
    "scatter-add": lambda x, y: x.scatter_reduce(0, (y > 0).int() * 4, y, "sum"),
    "write": written,
    "attention": attended,
}


def results(program, x, y):
    out = program(x, y)
    found = [out, *(out * out).sum().gradient(x, y)]
    Tensor.realize(*found)
    return found


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", PROGRAMS)
@Context(CHECK=0)
def test_every_primitive_and_its_gradient_along_every_axis(name, monkeypatch):
    a, b = normal(6, 6, 6), normal(6, 6, 6, seed=1)
    expected = [x.numpy() for x in results(PROGRAMS[name], stored(a), stored(b))]
    for i, axes in enumerate([(0, 0), (1, None), (2, 0), (None, 2), (1, 2), (0, None)]):
        devices = THREE if i % 2 else TWO
        monkeypatch.setattr(collectives, "SMALLEST_RING", 0 if i < 4 else 1 << 16)
        x, y = (
            stored(z).shard(devices, axis).realize() for z, axis in zip((a, b), axes, strict=True)
        )
        for got, want in zip(results(PROGRAMS[name], x, y), expected, strict=True):
            assert got.device == devices
            close(got, want)


PLACES = [("CPU", None), ("EMU", None), (TWO, None), (TWO, 0), (TWO, 1), (THREE, 1), (TWO[::-1], 0)]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(PLACES, PLACES)))
def test_from_any_placement_to_any_other(first, second):
    x = stored(array := normal(4, 6)).shard(*first).realize()
    moved = x.shard(*second)
    assert (moved.device, moved.shard_axis) == second == (moved.realize().device, moved.shard_axis)
    check(moved, array)
    (slope,) = (x.shard(*second) ** 2).sum().gradient(x)
    assert (slope.device, slope.realize().shard_axis) == first
    close(slope, 2 * array)


def bytes_copied(*tensors):
    profile_events()
    with Context(PROFILE=1):
        Tensor.realize(*tensors)
    copies = [event.name for event in profile_events() if event.name.startswith("copy")]
    return sum(int(name.partition("_")[2]) for name in copies)


def test_a_batch_needs_no_copies_and_each_device_holds_and_does_its_share():
    w, x = stored(normal(64, 64)).to(THREE).realize(), stored(normal(96, 64))
    before = dict(GlobalCounters.mem_used_per_device)
    x = x.shard(THREE, 0).realize()
    assert [GlobalCounters.mem_used_per_device[d] - before[d] for d in THREE] == [32 * 64 * 4] * 3
    GlobalCounters.reset()
    with Tensor.train():
        y = (x @ w).relu().softmax()
    assert y.shard_axis == 0 and bytes_copied(y) == 0
    assert GlobalCounters.global_ops < 1.3 * 2 * 96 * 64 * 64


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_ring_moves_each_byte_about_twice_however_long_it_is(count):
    devices = [f"CPU:{i}" for i in range(count)]
    x = stored(array := normal(count, 20_001)).shard(devices, 0).realize()
    total = x.sum(0)
    assert bytes_copied(total) == 2 * (count - 1) * 20_001 * 4
    close(total, array.sum(0))


def test_a_column_layer_and_a_row_layer_need_one_all_reduce():
    x = stored(normal(256, 64)).to(TWO)
    up, down = stored(normal(64, 128)).shard(TWO, 1), stored(normal(128, 64)).shard(TWO, 0)
    Tensor.realize(x, up, down)
    assert bytes_copied((x @ up).gelu() @ down + x) == 2 * x.nbytes()


def test_copies_run_beside_the_kernels_that_do_not_need_them():
    devices, rng = ("NULL", "NULL:1"), range(8)
    weights = [Tensor.ones(256, 256).contiguous().to(devices).realize() for _ in rng]
    x = Tensor.ones(64, 256).shard(devices, 0).realize()
    for w in weights:
        x = (x @ w).tanh()
    profile_events()
    with Context(PROFILE=1):
        Tensor.realize(*x.sum().gradient(*weights))
    events = [event for event in profile_events() if event.device == "NULL"]
    products = [event for event in events if event.name.startswith("contract")]
    copies = [event for event in events if event.queue == "copy"]
    hidden = [c for c in copies if any(abs(c.start - p.start) < 5e-7 for p in products)]
    assert len(hidden) >= len(copies) * 0.6 and len(copies) == 16


def test_random_numbers_do_not_depend_on_the_sharding():
    expected = Tensor.rand(6, 4).numpy()
    for axis in (None, 0, 1):
        Tensor.manual_seed(0)
        drawn = Tensor.zeros(6, 4).shard(TWO, axis).rand_like()
        assert (drawn.device, drawn.shard_axis) == (TWO, axis)
        check(drawn, expected)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "bfloat16", "float64"])
def test_any_dtype(dtype, monkeypatch):
    monkeypatch.setattr(collectives, "SMALLEST_RING", 0)
    whole = Tensor(np.arange(18).reshape(6, 3) % 4).cast(dtype).realize()
    x = whole.shard(THREE, 0)
    for f in (lambda x: x.sum(0), lambda x: x.max(0), lambda x: x.T @ x, lambda x: x.flip(0)):
        check(f(x), f(whole).numpy())


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_empty_tensors(shape):
    x = Tensor(np.zeros(shape, np.float32)).shard(TWO, 0)
    check(x + 1, np.zeros(shape)), check(x.sum(0), np.zeros(shape[1]))
    check(x.to("CPU:2"), np.zeros(shape))


@pytest.mark.parametrize("devices", [TWO, ("EMU", "EMU:1")])
def test_a_cache_of_symbolic_length_split_by_head(devices, monkeypatch):
    monkeypatch.setattr(collectives, "SMALLEST_RING", 0)
    cache, keys = Tensor.zeros(2, 9, 4).shard(devices, 0).realize(), normal(2, 9, 4)

    @TinyJit
    def step(key, n):
        cache[:, n : n + 1] = key.shard(devices, 0)
        seen = cache[:, : n + 1]
        return seen.sum(0), seen.shard(devices, 2), seen.to("CPU")

    for n in range(9):
        total, *whole = step(Tensor(keys[:, n : n + 1]), Variable("n", 0, 8).bind(n))
        close(total, keys[:, : n + 1].sum(0))
        assert all(np.array_equal(x.numpy(), keys[:, : n + 1]) for x in whole)
    assert step.captured and cache.shard_axis == 0


def test_writes_keep_the_axis_and_leave_earlier_readers_alone():
    x = stored(array := normal(4, 4)).shard(TWO, 0).realize()
    before, copy = x * 2, x.clone().realize()
    x.assign(stored(array).shard(TWO, 1) + 1).realize()
    x[1:3] = 0
    assert x.realize().shard_axis == 0
    check(before, array * 2), check(copy, array)
    check(x, (array + 1) * np.array([[1], [0], [0], [1]]))


def test_the_jit_takes_arguments_split_in_any_way():
    double = TinyJit(lambda x: x * 2 + Tensor.arange(4))
    for axis in (0, 0, 0, 1, 1, None, 0):
        x = stored(array := normal(4, 4)).shard(TWO, axis)
        close(double(x), array * 2 + np.arange(4))
        close(double(x.T * 1), array.T * 2 + np.arange(4))  # Its axis is not known beforehand.


def test_a_constant_is_computed_wherever_it_is_used():
    table = Tensor.arange(6).float().cumsum(0).exp()
    users = [table * Tensor.ones(6).contiguous().to(place) for place in ("EMU", TWO, THREE)]
    Tensor.realize(*users)
    for user in users:
        close(user, np.exp(np.arange(6).cumsum()))


def test_a_scalar_that_keeps_changing():
    x = stored(array := normal(4, 4)).shard(TWO, 0).realize()
    for i in range(4):
        close((x * i)[:, i].to("EMU") + i, array[:, i] * i + i)


def test_transforms():
    slopes = vmap(grad(lambda row: row.shard(TWO, 0).sin().sum()))
    close(slopes(stored(array := normal(3, 4))), np.cos(array))


def test_the_ways_to_name_devices():
    x = Tensor([[1, 2], [3, 4]], ["cpu:0", "CPU:1"])
    assert (x.device, x.shard_axis, x.to(TWO) is x) == (TWO, None, True)
    assert x.shard(["CPU:1"], 0).device == "CPU:1" and x.shard(TWO, -1).shard_axis == 1
    assert Tensor.ones(2, 2).shard_like(x.shard(TWO, 1).T + 1).shard_axis == 0
    assert Tensor.ones(2).shard_like(Tensor([1], "CPU:2")).device == "CPU:2"
    assert x.shard_(TWO, 0) is x and x.zeros_like().shard_axis == 0
    again = pickle.loads(pickle.dumps(x))
    assert (again.device, again.shard_axis, again.dtype) == (TWO, 0, dtypes.int32)
    assert again.tolist() == Tensor(x).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ShapeError, r"axis 1 of shape \(4, 3\) evenly over 2", lambda x: x.shard(TWO, 1)),
        (ShapeError, "axis 2", lambda x: x.shard(TWO, 2)),
        (ShapeError, "evenly", lambda x: x[: Variable("n", 1, 4).bind(3)].shard(TWO, 0)),
        (DeviceError, "each named once", lambda x: x.shard(("CPU", "CPU:0"))),
        (DeviceError, "one or more", lambda x: x.shard(())),
        (DeviceError, "no such device", lambda x: x.shard(("CPU", "TPU"))),
        (DeviceError, "different devices", lambda x: x.shard(TWO) + x),
        (DeviceError, "different devices", lambda x: x.shard(TWO) + x.shard(TWO[::-1])),
        (BufferError, "no one address", lambda x: np.from_dlpack(x.shard(TWO))),
    ],
)
def test_what_is_refused(error, message, call):
    with pytest.raises(error, match=message):
        call(stored(normal(4, 3)))
