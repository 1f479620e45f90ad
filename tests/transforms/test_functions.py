"""grad, jvp, vmap, custom_gradient and checkpoint, alone and composed, against torch.func."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import check, close, kernels_for, normal, stored

from weftgrad import (
    GlobalCounters,
    Tensor,
    TinyJit,
    Variable,
    checkpoint,
    custom_gradient,
    function,
    grad,
    jvp,
    nn,
    no_grad,
    value_and_grad,
    vmap,
)
from weftgrad.errors import DTypeError, GradientError, ShapeError, TransformError
from weftgrad.runtime.executable import Executable

A = np.array([0.5, -1, 2], np.float32)


def written(x, y):
    z = x * 1
    z[1:, ::2] = y[1:, ::2].sin()
    z[0] += z[2]
    return z


def attention(x, y):
    q = x.repeat(3, 1)
    return (q.scaled_dot_product_attention if isinstance(q, Tensor) else _attention(q))(y, x * y)


def _attention(q):
    return lambda k, v: (q @ k.T / q.shape[-1] ** 0.5).softmax(-1) @ v


def _images(x, y):
    return x.reshape(1, 1, 4, 6), y[:2, :4].reshape(2, 1, 2, 2)


# One function of two 4 x 6 matrices for each primitive, and torch's if it is spelled otherwise.
FUNCTIONS = {
    "elementwise": (lambda x, y: (x * y).tanh() + x.sum() / (y * y + 1), None),
    "where": (lambda x, y: (x > 0).where(x[0, 0], y), lambda x, y: torch.where(x > 0, x[0, 0], y)),
    "views": (lambda x, y: x.T.reshape(3, 8)[1:, ::3].flip(0) * y[:2, :1].expand(2, 3), None),
    "pad": (
        lambda x, y: x.pad((1, 2)).exp() * y.sum(),
        lambda x, y: F.pad(x, (1, 2)).exp() * y.sum(),
    ),
    "unfold": (lambda x, y: (x * y).unfold(1, 3, 2).square(), None),
    "reduce": (lambda x, y: (x + y).softmax(0).prod(1) + y.max(), None),
    "matmul": (lambda x, y: (x @ y.T).sin() @ x[:, 0], None),
    "conv": (
        lambda *xs: Tensor.conv2d(*_images(*xs), stride=2),
        lambda *xs: F.conv2d(*_images(*xs), stride=2),
    ),
    "gather": (lambda x, y: x.gather(1, y.argsort(1)[:, :4]).square() * y[:, :4], None),
    "lookup": (lambda x, y: x[y.argmax(0)].square() + y[0], None),
    "scatter": (
        lambda x, y: x.scatter(0, (y > 0).long(), y * x, reduce="add"),
        lambda x, y: x.scatter_add(0, (y > 0).long(), y * x),
    ),
    "concat": (lambda x, y: x.cat(y * x, dim=1), lambda x, y: torch.cat([x, y * x], 1)),
    "write": (written, None),
    "scans": (
        lambda x, y: x.cumprod(1) + (x * y).cumsum(0) + y.logcumsumexp(1),
        lambda x, y: x.cumprod(1) + (x * y).cumsum(0) + y.exp().cumsum(1).log(),
    ),
    "sort": (lambda x, y: (x * y).sort(0)[0], None),
    "attention": (attention, None),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def both(name):
    ours, theirs = FUNCTIONS[name]
    return ours, theirs or ours


def loss_of(f):
    return lambda x, y: f(x, y).sin().sum()


def inputs(*batch, seed=0):
    arrays = normal(*batch, 4, 6, seed=seed), normal(*batch, 4, 6, seed=seed + 1)
    return tuple(map(Tensor, arrays)), tuple(map(torch.tensor, arrays))


def all_close(got, want):
    Tensor.realize(*got)
    for mine, right in zip(got, want, strict=True):
        close(mine, right)


@every_function
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_jvp(name):
    (ours, theirs), (xs, leaves), (ts, tangents) = both(name), inputs(), inputs(seed=5)
    all_close(jvp(ours, xs, ts), torch.func.jvp(theirs, leaves, tangents))


@pytest.mark.slow(keep=16)
@every_function
@pytest.mark.parametrize("axes", [(0, 0), (2, None), (None, 1)])
def test_vmap_and_its_gradient(name, axes):
    (ours, theirs), (_, batches) = both(name), inputs(3)
    leaves = [
        x[0] if axis is None else x.movedim(0, axis) for x, axis in zip(batches, axes, strict=True)
    ]
    xs = [Tensor(x.numpy()) for x in leaves]

    def looped(*args):
        pairs = list(zip(args, axes, strict=True))
        examples = (
            [x if axis is None else x.select(axis, i) for x, axis in pairs] for i in range(3)
        )
        return torch.stack([theirs(*example) for example in examples], -1)

    mapped = vmap(ours, axes, -1)
    want = looped(*leaves), *torch.func.grad(loss_of(looped), (0, 1))(*leaves)
    all_close((mapped(*xs), *grad(loss_of(mapped), (0, 1))(*xs)), want)


@pytest.mark.slow(keep=5)
@every_function
def test_gradients_per_example_through_a_checkpoint_under_the_jit(name):
    ours, theirs = both(name)
    f = TinyJit(vmap(grad(loss_of(checkpoint(ours)), (0, 1))))
    for seed in range(3):
        xs, leaves = inputs(2, seed=seed)
        want = [
            torch.func.grad(loss_of(theirs), (0, 1))(*pair) for pair in zip(*leaves, strict=True)
        ]
        all_close(f(*xs), map(torch.stack, zip(*want, strict=True)))
    assert f.captured


@pytest.mark.slow(keep=5)
@every_function
def test_hessian_vector_product(name):
    (ours, theirs), (xs, leaves), (ts, tangents) = both(name), inputs(), inputs(seed=5)
    got = jvp(grad(loss_of(checkpoint(ours)), (0, 1)), xs, ts)[1]
    all_close(got, torch.autograd.functional.hvp(loss_of(theirs), leaves, tangents)[1])


# ---- grad ----


def test_grad_takes_trees_and_leaves_no_trace():
    params = {"w": Tensor(A), "rest": [Tensor(2.0), None]}

    def loss(params, power, *, shift):
        return (params["w"] ** power).sum() * params["rest"][0] + shift, "aux"

    (value, aux), gradient = value_and_grad(loss, has_aux=True)(params, 2, shift=1)
    assert (value.item(), aux, gradient["rest"][1]) == (11.5, "aux", None)
    check(gradient["w"], 4 * A)
    check(gradient["rest"][0], 5.25)
    assert (params["w"].grad, params["w"].requires_grad) == (None, None)


def test_a_tensor_in_the_closure_is_a_constant_even_if_it_is_the_argument():
    x = Tensor(A)
    check(grad(lambda y: (x * y).sum())(x), A)
    check(grad(lambda x: x * grad(lambda y: x + y)(x))(3.0), 1)
    check(grad(grad(grad(lambda x: x**4)))(2.0), 48)


def test_grad_sees_through_reads_realize_the_jit_and_no_grad():
    square = TinyJit(lambda x: (x * x).realize())

    def f(x):
        y = square(x).sum()
        return y * 3 if y.item() > 1 else y

    for _ in range(3):
        square(Tensor(A))
        with no_grad():
            check(grad(f)(Tensor(A)), 6 * A)


def test_what_grad_and_jvp_refuse():
    x = Tensor(A)
    with pytest.raises(GradientError, match=r"scalar.*\(3,\)"):
        grad(lambda x: x)(x)
    with pytest.raises(DTypeError, match="int32"):
        grad(Tensor.sum)(x.int())
    with pytest.raises(TypeError, match=r"argnums is 1.* 1 positional"):
        grad(Tensor.sum, 1)(x)
    with pytest.raises(TransformError, match="cannot write"):
        grad(lambda x: x.assign(x * 2).sum())(x)
    with pytest.raises(ShapeError, match=r"\(2,\).*\(3,\)"):
        jvp(Tensor.sum, (x,), (x[:2],))
    check(x, A)


def test_jvp_of_results_that_are_constant_repeated_or_whole_numbers():
    x, t = Tensor(A), Tensor(A + 1)
    _, changes = jvp(lambda x: (x, x, x.detach(), x.argmax()), (x,), (t,))
    for got, want in zip(changes, (A + 1, A + 1, A * 0, 0), strict=True):
        check(got, want)


# ---- vmap ----


def test_nested_vmaps_and_trees():
    a, b = normal(3, 5), normal(4, 5, seed=1)
    inner = vmap(
        lambda pair: {"dot": pair["x"] @ pair["y"], "one": Tensor(1.0)}, ({"x": None, "y": 0},)
    )
    result = vmap(lambda x: inner({"x": x, "y": Tensor(b)}))(Tensor(a))
    close(result["dot"], a @ b.T)
    check(result["one"], np.ones((3, 4)))


def test_mapped_vector_products_become_one_matrix_product():
    weight, rows = stored(normal(32, 32)), stored(normal(50, 32))
    assert kernels_for(vmap(lambda x: (weight @ x).relu())(rows)) == 1


def test_a_batch_may_be_empty_or_symbolic():
    f, a = vmap(lambda x: x.softmax() @ x), normal(5, 3)
    want = (torch.tensor(a).softmax(1).numpy() * a).sum(1)
    for n in (0, 4, Variable("n", 1, 5).bind(2)):
        close(f(Tensor(a)[:n]), want[: getattr(n, "value", n)])


def test_each_example_draws_its_own_numbers():
    f = TinyJit(vmap(vmap(lambda x: x + Tensor.rand(5))))
    draws = np.stack([f(Tensor.zeros(3, 4)).numpy() for _ in range(4)])
    assert draws.shape == (4, 3, 4, 5)
    assert np.unique(draws).size == draws.size


def test_what_vmap_refuses():
    x, total = Tensor(A), Tensor(1.0)
    with pytest.raises(ShapeError, match=r"\[3, 2\]"):
        vmap(Tensor.add)(x, x[:2])
    with pytest.raises(ShapeError, match="structure"):
        vmap(Tensor.add, (0,))(x, x)
    with pytest.raises(ShapeError, match="differs"):
        vmap(Tensor.neg, 0, None)(x)
    with pytest.raises(TransformError, match="no values"):
        vmap(lambda x: x * x.item())(x)
    for write in (total.assign, lambda x: x.assign(0.0)):
        with pytest.raises(TransformError, match="cannot write"):
            vmap(write)(x)
    check(total, 1)
    check(x, A)


# ---- custom_gradient ----


@custom_gradient
def rounded(x):
    return x.detach().round(), lambda g: g


@custom_gradient
def cube_with_double_slope(x, name="unused"):
    return x**3, lambda g: g * 6 * x * x


def test_a_custom_gradient_composes_with_everything():
    x, f = Tensor(A), cube_with_double_slope
    check(f(x, "name"), A**3)
    check(grad(lambda x: f(x, "name").sum())(x), 6 * A * A)
    check(vmap(grad(grad(f)))(x), 12 * A)
    check(grad(lambda x: vmap(f)(x).sum())(x), 6 * A * A)
    check(jvp(f, (x,), (x,))[1], 6 * A**3)
    jitted = TinyJit(grad(lambda x: checkpoint(f, x).sum()))
    for i in range(3):
        check(jitted(x + i), 6 * (A + i) ** 2)


def test_a_custom_gradient_survives_reading_and_realizing():
    x = Tensor(A, requires_grad=True)
    y = rounded(x * 3).realize()
    loss = (y * y).sum()
    assert loss.item() == 49
    loss.backward()
    check(x.grad, [12, -18, 36])


def test_several_results_share_one_backward_call_and_closures_get_ordinary_gradients():
    x, y, scale, calls = Tensor(A), Tensor(A + 1), Tensor(3.0), []

    @custom_gradient
    def f(x, count, y):
        def backward(first, second, unused):
            calls.append(unused.tolist())
            return first + second, None, None

        return (x * scale, {"b": x * y, "c": y}), backward

    first, rest = f(x, 7, y)
    by_x, by_y, by_scale = (first + rest["b"] * 2).sum().gradient(x, y, scale)
    check(by_x, [3, 3, 3])
    check(by_y, [0, 0, 0])
    check(by_scale, A.sum())
    assert calls == [[0, 0, 0]]


def test_a_shared_argument_of_a_mapped_custom_gradient_sums_over_examples():
    f = custom_gradient(lambda w, x: (w * x, lambda g: (g * x * 10, None)))
    check(grad(lambda w: vmap(f, (None, 0))(w, Tensor(A)).sum())(2.0), 15)


def test_a_wrong_backward_function_is_named():
    x = Tensor(A)
    with pytest.raises(GradientError, match="backward function"):
        custom_gradient(lambda x: x)(x)
    with pytest.raises(ShapeError, match=r"\(2,\).*\(3,\)"):
        custom_gradient(lambda x: (x, lambda g: g[:2]))(x).sum().backward()
    with pytest.raises(GradientError, match="1 gradients, not 2"):
        custom_gradient(lambda x, y: (x, lambda g: g))(x, x).sum().backward()


def test_function_decorator():
    class Layer:
        @function
        def plain(self, x):
            return x * x

        @function(grad_fxn=lambda g, call: (g * call.inputs[1] + call.output, None))
        def custom(self, x, y):
            return x * y

    x, y = Tensor(A), Tensor(A + 1)
    by_x, by_y = (Layer().plain(x) + Layer().custom(x, y)).sum().gradient(x, y)
    check(by_x, 2 * A + A + 1 + A * (A + 1))
    check(by_y, A * 0)


# ---- checkpoint ----


def test_a_checkpoint_repeats_random_numbers_but_not_writes():
    def gradients(wrap):
        Tensor.manual_seed(0)
        layers, x = [nn.Linear(4, 4), nn.BatchNorm(4), Tensor.dropout], Tensor(normal(8, 4))
        with Tensor.train():
            wrap(lambda x: x.sequential(layers))(x).sin().sum().backward()
        assert layers[1].num_batches_tracked.item() == 1
        return x.grad, layers[0].weight.grad, layers[1].weight.grad, layers[1].running_mean

    all_close(gradients(checkpoint), [x.numpy() for x in gradients(lambda f: f)])


def test_a_checkpoint_trades_work_for_memory(monkeypatch):
    arenas, run = [], Executable.begin
    monkeypatch.setattr(
        Executable, "begin", lambda *a: arenas.append(*a[0].memory.arenas) or run(*a)
    )
    weights, x = [stored(normal(32, 32, seed=i) / 6) for i in range(36)], stored(normal(512, 32))

    def block(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    def cost(block):
        y = x
        for i in range(0, 36, 6):
            y = block(y, weights[i : i + 6])
        loss = y.sum()
        GlobalCounters.reset()
        loss.realize(*(gradients := loss.gradient(*weights)))
        return arenas[-1], GlobalCounters.global_ops, gradients

    plain, saved = cost(block), cost(checkpoint(block))
    assert saved[0] < 0.5 * plain[0]
    assert 1.2 * plain[1] < saved[1] < 1.4 * plain[1]
    all_close(saved[2], [g.numpy() for g in plain[2]])


def test_vmap_maps_numpy_arrays_unless_their_axis_is_none():
    check(vmap(lambda a, b: a * b)(Tensor(A), A), A * A)
    check(vmap(lambda a, b: a * b, in_axes=(0, None))(Tensor(A), A), np.outer(A, A))
    check(vmap(lambda a: A)(Tensor(A)), np.stack([A] * 3))


def test_a_jitted_backward_pass_may_read_a_result_that_the_mapped_forward_pass_left_unused():
    @custom_gradient
    def sine(x):
        y, slope = checkpoint(lambda x: (x.sin(), x.cos()))(x)
        return y, lambda upstream: upstream * slope

    y = vmap(sine)(x := stored(normal(3, 4)))
    backward = TinyJit(lambda upstream: (y * upstream).sum().gradient(x)[0])
    for upstream in (normal(3, 4, seed=seed) for seed in range(1, 4)):
        close(backward(stored(upstream)), upstream * np.cos(normal(3, 4)))
