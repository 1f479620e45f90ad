"""scan, while_loop and cond, against the same programs written as Python loops in torch."""

import dataclasses

import numpy as np
import pytest
import torch
from support import against_torch, check, close, kernels_for, normal, stored

import weftgrad
from weftgrad import Tensor, TinyJit, Variable, cond, dtypes, grad, jvp, scan, vmap, while_loop
from weftgrad.errors import DeviceError, DTypeError, GradientError, ShapeError, TransformError
from weftgrad.lazy import plans


def torch_scan(f, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def torch_cond(pred, if_true, if_false, *operands):
    return (if_true if pred else if_false)(*operands)


def rnn(scan, reverse=False):
    def run(h, xs, w):
        def step(h, x):
            h = (h @ w.T + x).tanh()
            return h, h * x

        last, ys = scan(step, h, xs, reverse=reverse)
        return ys + last

    return run


RNN_INPUTS = normal(3, 20), normal(5, 3, 20), normal(20, 20) / 4


@pytest.fixture
def compilations(monkeypatch):
    counted, load = [], plans.load_or_build
    monkeypatch.setattr(plans, "load_or_build", lambda *a, **k: counted.append(1) or load(*a, **k))
    return counted


# ---- Values ----


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_gradients(reverse):
    against_torch(rnn(scan, reverse), rnn(torch_scan, reverse), *RNN_INPUTS)


def test_containers_numbers_and_arrays():
    @dataclasses.dataclass
    class State:
        total: object
        rest: object

    def step(state, x):
        rest = {"low": state.rest["low"].minimum(x["a"]), "count": state.rest["count"] + 1}
        return State(state.total + x["a"] * x["b"][0], rest), [state.total, None]

    xs = {"a": np.float64([3, 1, 2]), "b": (Tensor([1, 2, 3]),)}
    state, (before, nothing) = scan(step, State(0.1, {"count": 0, "low": 9}), xs)
    assert state.total.dtype is dtypes.float64 and nothing is None
    check(before, [0.1, 0.1 + 3, 0.1 + 3 + 2])
    assert (state.rest["count"].item(), state.rest["low"].item()) == (3, 1)


def test_carries_that_swap_stay_or_come_from_outside():
    other = stored([7.0])

    def step(carry, _):
        a, b, same, _ = carry
        return (b, a + b, same, other), (a, same)

    one = stored([1.0])
    (a, b, same, last), (firsts, sames) = scan(step, (one, one, one, one), length=6)
    check(firsts[:, 0], [1, 1, 2, 3, 5, 8])
    check(Tensor.cat(a, b, same, last, one), [13, 21, 1, 7, 1])
    check(sames, np.ones((6, 1)))


def test_a_write_to_a_carry_that_the_loop_left_alone():
    ones, total = scan(lambda c, x: ((c[0], c[1] + x), None), (Tensor.ones(3), 0), stored([1, 2]))[
        0
    ]
    ones[1] = total.float()
    check(ones, [1, 3, 1])


def test_a_length_of_zero():
    h, xs = stored(normal(3)), stored(normal(0, 3))
    last, ys = scan(lambda h, x: (h * x, h + x), h, xs)
    check(last, normal(3))
    assert ys.numpy().shape == (0, 3)
    dh, dxs = (last.sum() * 2 + ys.sum()).gradient(h, xs)
    check(dh, [2, 2, 2])
    assert dxs.numpy().shape == (0, 3)


def test_while_loop():
    def collatz(state):
        n, steps = state
        return cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    for n, steps in ((27, 111), (1, 0), (2, 1)):
        assert while_loop(lambda s: s[0] != 1, collatz, (stored(n), 0))[1].item() == steps


def test_a_body_may_write_to_its_own_arguments():
    def fill(state):
        i, squares = state
        squares[i] = i * i
        i += 1
        return i, squares

    zeros = stored(np.zeros(5, np.int32))
    check(while_loop(lambda s: s[0] < 4, fill, (0, zeros))[1], [0, 1, 4, 9, 0])
    check(cond(True, lambda x: x.assign(x + 1), lambda x: x, zeros), np.ones(5))
    check(zeros, np.zeros(5))


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_and_its_gradients(sign):
    def program(cond):
        return lambda x, w: cond(x[0, 0] > 0, lambda x: (x @ w).log(), lambda x: x * 2, x)

    x = sign * np.abs(normal(3, 4))
    against_torch(program(cond), program(torch_cond), x, np.abs(normal(4, 4)))


def test_only_the_branch_that_is_taken_runs():
    x = stored(normal(8, 8))

    def either(pred):
        return cond(stored(pred), lambda: x + 1, lambda: x @ x @ x @ x)

    assert (kernels_for(either(True)), kernels_for(either(False))) == (1, 3)


def test_nested_loops_and_branches():
    def program(scan, cond):
        def run(h, grid, w):
            def row(h, xs):
                def cell(c, x):
                    c = cond(x.sum() > 0, lambda: (c @ w + h).sin(), lambda: c * x)
                    return c, c.sum()

                return scan(cell, h, xs)

            last, sums = scan(row, h, grid)
            return sums + last.sum()

        return run

    arrays = normal(4), normal(3, 5, 4), normal(4, 4)
    against_torch(program(scan, cond), program(torch_scan, torch_cond), *arrays)


def test_reading_one_result_computes_the_others():
    last, ys = scan(lambda h, x: (h + x, h), stored(normal(3)), stored(normal(9, 3)))
    ys.numpy()
    assert kernels_for(last) == 0


# ---- Transforms ----


def test_higher_derivatives_and_jvp():
    def second(scan, gradient):
        def run(h, xs, w):
            return gradient(rnn(scan)(h, xs, w).square().sum(), w)

        return run

    ours = second(scan, lambda y, x: y.gradient(x)[0])
    theirs = second(torch_scan, lambda y, x: torch.autograd.grad(y, x, create_graph=True)[0])
    against_torch(ours, theirs, *RNN_INPUTS)
    tangents = [normal(*x.shape, seed=1) for x in RNN_INPUTS]
    pairs = [tuple(map(torch.tensor, x)) for x in (RNN_INPUTS, tangents)]
    got = jvp(rnn(scan), [*map(Tensor, RNN_INPUTS)], tangents)[1]
    close(got, torch.autograd.functional.jvp(rnn(torch_scan), *pairs)[1])

    def f(x):
        return cond(x > 0, lambda: x**3, lambda: x.sin())

    close(grad(grad(f))(2.0), 12)
    close(grad(grad(f))(-2.0), np.sin(2))


def test_custom_gradients_and_checkpoints_in_and_around_a_body():
    @weftgrad.custom_gradient
    def scaled(x, by):
        y = x * by
        return y, lambda g: (g * y, None)

    def program(scan, wrap):
        def run(h, xs):
            return scan(wrap(lambda h, x: (scaled(h, x).tanh() + x, h)), h, xs)[0]

        return wrap(run)

    def unrolled(f, h, xs):
        for x in xs:
            h, _ = f(h, x)
        return h, None

    h, xs = stored(normal(4)), stored(normal(3, 4))
    wanted = program(unrolled, lambda f: f)(h, xs).sum().gradient(h, xs)
    for wrap in (lambda f: f, weftgrad.checkpoint):
        for got, want in zip(program(scan, wrap)(h, xs).sum().gradient(h, xs), wanted, strict=True):
            close(got, want.numpy())


def test_a_carry_that_the_loss_ignores_brings_no_nan():
    x = stored([0.0, 1.0])
    (total, _), _ = scan(lambda c, _: ((c[0] + x, c[1] + x.sqrt() * c[0]), None), (x, x), length=2)
    check(total.sum().gradient(x)[0], [3, 3])


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_scan_under_vmap(axes):
    pairs = zip(RNN_INPUTS, axes, strict=True)
    arrays = [x if axis is None else np.stack([x, x / 2]) for x, axis in pairs]
    against_torch(vmap(rnn(scan), axes), torch.vmap(rnn(torch_scan), axes), *arrays)


def test_per_example_gradients_of_a_scan():
    h, xs, w = RNN_INPUTS
    both = np.stack([xs, -xs / 2])
    ours = vmap(grad(lambda w, xs: rnn(scan)(Tensor(h), xs, w).sum()), (None, 0))
    loss = torch.func.grad(lambda w, xs: rnn(torch_scan)(torch.tensor(h), xs, w).sum())
    close(ours(Tensor(w), Tensor(both)), torch.vmap(loss, (None, 0))(*map(torch.tensor, (w, both))))


def test_cond_under_vmap():
    def f(x, w, pred):
        return cond(pred, lambda: (x * w).sqrt(), lambda: w)

    x, w = stored([4.0, -1.0, 9.0]), stored(1.0)
    y = vmap(f, (0, None, 0))(x, w, x > 0)
    check(y, [2, 1, 3])
    dx, dw = y.sum().gradient(x, w)  # The branch that is not taken has NaNs.
    close(dx, [1 / 4, 0, 1 / 6])
    close(dw, 1 + 1 + 1.5)
    check(vmap(f, (0, None, None))(x, w, stored(False)), [1, 1, 1])
    check(vmap(f, (0, None, None))(x, w, stored(True)), [2, np.nan, 3])


def test_while_loop_under_vmap():
    def halvings(x):
        return while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    rest, count = vmap(halvings)(stored([8.0, 0.5, 3.0]))
    check(rest, [1, 0.5, 0.75])
    check(count, [3, 0, 2])
    cubed = vmap(lambda x: while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * x), (0, 1.0)))
    check(cubed(stored([2.0, 3.0]))[1], [8, 27])


def test_while_loop_has_no_gradient():
    def f(x):
        return while_loop(lambda y: y < 10, lambda y: y * 2, x.exp()).sin()

    with pytest.raises(GradientError, match="while_loop has no gradient"):
        grad(f)(1.0)
    with pytest.raises(GradientError, match="while_loop has no gradient"):
        grad(lambda x: scan(lambda c, _: (f(c), None), x, length=2)[0])(1.0)
    x, w = Tensor(0.0), Tensor(2.0, requires_grad=True)
    (f(x) * w).backward()  # Only what lies behind the loop is refused.
    close(w.grad, np.sin(16))


# ---- The JIT, and sizes ----


def test_a_jitted_training_step_is_replayed():
    def train(wrap):
        h, xs, w = map(Tensor, RNN_INPUTS)
        optimizer = weftgrad.nn.optim.SGD([w], lr=0.01)

        @wrap
        def step(xs):
            optimizer.zero_grad()
            loss = rnn(scan)(h, xs, w).square().mean().backward()
            optimizer.step()
            return loss

        with Tensor.train():
            return [step(xs).item() for _ in range(5)], step

    (got, step), (want, _) = train(TinyJit), train(lambda f: f)
    close(got, want)
    assert step.replays >= 2 and got[-1] < got[0]


def test_a_jitted_while_loop_that_writes():
    count = stored(0)

    @TinyJit
    def step(limit):
        count.assign(while_loop(lambda n: n < limit, lambda n: n + 3, count))

    for limit, want in ((4, 6), (2, 6), (10, 12), (13, 15), (0, 15)):
        step(stored(limit))
        assert count.item() == want
    assert step.replays


def test_a_symbolic_length_and_width_compile_once(compilations):
    h, xs, w = RNN_INPUTS

    @TinyJit
    def run(h, xs, w, n, rows):
        y = rnn(scan, reverse=True)(h[:rows], xs[:n, :rows], w)
        return y.sum((0, 1)), *y.square().sum().gradient(w, xs)

    tensors = list(map(stored, RNN_INPUTS))
    for n, rows in ((3, 2), (5, 3), (0, 1), (1, 3), (4, 0)):
        got = run(*tensors, Variable("n", 0, 5).bind(n), Variable("rows", 0, 3).bind(rows))
        leaves = [torch.tensor(x, requires_grad=True) for x in (w, xs)]
        y = (leaves[1] * leaves[0].sum())[:0]
        if n:
            y = rnn(torch_scan, True)(torch.tensor(h[:rows]), leaves[1][:n, :rows], leaves[0])
        want = y.sum((0, 1)), *torch.autograd.grad(y.square().sum(), leaves)
        for ours, theirs in zip(got, want, strict=True):
            close(ours, theirs)
    assert len(compilations) == 1


def test_a_changing_python_number_does_not_compile_each_time(compilations):
    for rate in (0.5, 0.25, 0.3, 0.7):
        close(scan(lambda x, _, k=rate: (x * k, None), stored(1.0), length=3)[0], rate**3)
    assert len(compilations) <= 2


# ---- Random numbers ----


def test_each_iteration_and_example_draws_its_own_numbers():
    def draws(_):
        def row(carry, _):
            return scan(lambda c, _: (c, Tensor.rand(50)), carry, length=4)

        return scan(row, None, length=3)[1]

    jitted = TinyJit(lambda x: vmap(draws)(x))
    numbers = np.stack([jitted(stored([0, 0])).numpy() for _ in range(4)])
    assert len({row.tobytes() for row in numbers.reshape(-1, 50)}) == 4 * 2 * 3 * 4
    assert abs(numbers.mean() - 0.5) < 0.02 and jitted.replays
    Tensor.manual_seed(0)
    check(vmap(draws)(stored([0, 0])), numbers[0])
    tries = while_loop(lambda s: s[0] < 0.99, lambda s: (Tensor.rand(()), s[1] + 1), (0.0, 0))
    assert tries[0].item() >= 0.99


def test_the_backward_loop_sees_the_same_numbers():
    x = stored(np.ones(30, np.float32))
    y = scan(lambda h, _: (h * Tensor.rand(30), None), x, length=3)[0]
    close(y.sum().gradient(x)[0], y.numpy())


# ---- Index checks ----


def test_a_bad_index_raises_only_where_it_runs():
    table, index = stored([10, 20, 30]), stored(7)
    assert cond(index < 3, lambda: table[index], lambda: -1).item() == -1
    assert while_loop(lambda x: x > 0, lambda x: table[index], stored(0)).item() == 0
    assert scan(lambda c, i: (c + table[i], None), 0, stored([0, -1, 1]))[0].item() == 60
    message = "index {} is out of bounds for an axis of size 3, at .*test_control.py"
    with pytest.raises(IndexError, match=message.format(7)):
        cond(index > 3, lambda: table[index], lambda: -1).item()
    with pytest.raises(IndexError, match=message.format(-4)):
        scan(lambda c, i: (c, cond(i < 9, lambda: table[i], lambda: 0)), 0, stored([0, -4, 9]))[
            1
        ].numpy()
    with pytest.raises(IndexError, match=message.format(7)):
        grad(lambda t: scan(lambda c, _: (c + t[index], None), 0.0, length=2)[0])(
            table * 1.0
        ).numpy()
    safe = vmap(lambda i: cond(i < 3, lambda: table[i], lambda: -1))
    check(safe(stored([1, 7, 2])), [20, -1, 30])


def test_an_index_into_an_axis_that_may_be_empty():
    def first(n, is_wanted):
        table = stored([10, 20])[: Variable("n", 0, 2).bind(n)]
        return cond(stored(is_wanted), lambda: table[stored(0)], lambda: -1).item()

    assert (first(0, False), first(1, True)) == (-1, 10)
    with pytest.raises(IndexError, match="an axis of size 0"):
        first(0, True)


# ---- Mistakes ----


def test_a_carry_that_changes_is_named():
    init, xs = {"n": 0, "state": [Tensor.zeros(2), Tensor.zeros(3)]}, Tensor.ones(4, 3)

    def changing(change):
        return lambda c, x: (c | {"state": [c["state"][0], change(c["state"][1])]}, None)

    with pytest.raises(ShapeError, match=r"carry\['state'\]\[1\].*float32\[3\] going.*32\[6\]"):
        scan(changing(lambda x: x.cat(x)), init, xs)
    with pytest.raises(DTypeError, match=r"carry\['state'\]\[1\].*float16\[3\] coming out"):
        while_loop(lambda c: c["n"] < 3, lambda c: changing(Tensor.half)(c, None)[0], init)
    with pytest.raises(TransformError, match=r"structure.*carry\['n'\].*going in"):
        scan(lambda c, x: (c["state"], None), init, xs)
    with pytest.raises(
        ShapeError, match=r"result\[1\].*\[4, 3\] from if_true.*\[3\] from if_false"
    ):
        cond(True, lambda: (1, xs), lambda: (2, xs[0]))


def test_bad_arguments():
    def step(c, x):
        return c, x

    xs = Tensor.ones(4, 3)
    with pytest.raises(ShapeError, match=r"xs\[0\] has 4, xs\[1\] has 3"):
        scan(step, 0, (xs, xs.T))
    with pytest.raises(ShapeError, match="length has 2, xs has 4"):
        scan(step, 0, xs, length=2)
    with pytest.raises(ShapeError, match="either xs or a length"):
        scan(step, 0)
    with pytest.raises(ShapeError, match="which is a scalar"):
        scan(step, 0, 3)
    with pytest.raises(TransformError, match=r"must give \(carry, y\)"):
        scan(lambda c, x: c, 0, xs)
    with pytest.raises(DTypeError, match=r"init\['a'\] must be a tensor"):
        scan(step, {"a": "text"}, xs)
    with pytest.raises(ShapeError, match="must have one element"):
        cond(xs > 0, lambda: 1, lambda: 2)
    with pytest.raises(DeviceError, match="different devices"):
        scan(step, Tensor([1], "CPU:1"), Tensor([1]))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda outer, x: outer.assign(x), "write to a tensor from outside"),
        (lambda outer, x: outer[:1].assign(1), "write to a tensor from outside"),
        (lambda outer, x: outer.replace(x), "replace a tensor from outside"),
        (lambda outer, x: x.sum().item(), "read a tensor's values"),
        (lambda outer, x: (outer * x).sum().backward(), "set the `grad`"),
        (lambda outer, x: x.assign((x + 1).to("CPU:1").to(x.device)), "cannot move"),
    ],
)
def test_what_a_body_may_not_do(action, message):
    outer = stored([1.0, 2.0])

    def body(x):
        action(outer, x)
        return x

    with pytest.raises(TransformError, match=message):
        scan(lambda c, _: (body(c), None), outer, length=2)
    check(outer, [1, 2])
    assert outer.grad is None


def test_a_tensor_that_escapes_has_no_values():
    kept = []
    scan(lambda c, x: (kept.append(c + x) or c, None), 0.0, Tensor.ones(3))
    with pytest.raises(TransformError, match="has no values to read"):
        kept[-1].item()


def test_sharded_tensors_are_gathered():
    h, xs, w = RNN_INPUTS
    devices = "CPU", "CPU:1"
    parts = Tensor(h).shard(devices), Tensor(xs).shard(devices, 2), Tensor(w).shard(devices, 0)
    y = rnn(scan)(*parts)
    assert y.device == devices
    plain = [*map(Tensor, RNN_INPUTS)]
    want = rnn(scan)(*plain)
    close(y, want.numpy())
    close(y.sum().gradient(parts[2])[0], want.sum().gradient(plain[2])[0].numpy())
    doubled = while_loop(lambda x: x.sum() < 99, lambda x: x * 2, Tensor.ones(4).shard(devices, 0))
    check(doubled, [32] * 4)
