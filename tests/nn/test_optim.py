"""Optimisers against torch's, or against their papers' formulas where torch has none."""

import copy
import signal
from functools import partial

import numpy as np
import pytest
import torch
from support import check, close, normal

from weftgrad import Context, Tensor, TinyJit, dtypes, nn
from weftgrad.errors import GradientError
from weftgrad.nn import optim
from weftgrad.nn.state import get_parameters, get_state_dict, load_state_dict

START = [normal(6, 4), np.zeros(4, np.float32)]
BATCHES = [normal(8, 6, seed=seed) for seed in range(5)]


def loss_of(x, weight, bias):
    return ((x @ weight + bias).tanh() - 0.5).square().sum()


def stepper(optimizer, params, between=lambda params: None):
    def step(x):
        optimizer.zero_grad()
        loss_of(x, *params).backward()
        between(params)
        optimizer.step()

    return step


def train(make, wrap=lambda step: step, dtype="float32", **options):
    params = [Tensor(array, dtype=dtype) for array in START]
    step = wrap(stepper(make(params), params, **options))
    with Context(TRAINING=1):
        for batch in BATCHES:
            step(Tensor(batch, dtype=dtype))
    assert getattr(step, "captured", True)
    return params


def train_torch(make, dtype=torch.float32, **options):
    params = [torch.tensor(array, dtype=dtype, requires_grad=True) for array in START]
    step = stepper(make(params), params, **options)
    for batch in BATCHES:
        step(torch.tensor(batch, dtype=dtype))
    return params


def all_close(ours, theirs):
    for got, want in zip(ours, theirs, strict=True):
        close(got, want)


def formula(update):
    """A torch optimiser from update(weight, gradient, state, step), which gives the new weight."""

    class Formula(torch.optim.Optimizer):
        count = 0

        @torch.no_grad()
        def step(self):
            self.count += 1
            for p in self.param_groups[0]["params"]:
                p.copy_(update(p, p.grad, self.state[p], self.count))

    return lambda params: Formula(params, {})


def lars(w, g, state, _):
    trust = 0.5 * w.norm() / (g.norm() + 0.1 * w.norm()) if w.norm() else 1
    state["v"] = 0.9 * state.get("v", 0) + 0.05 * trust * (g + 0.1 * w)
    return w - state["v"]


def lamb(w, g, state, step):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    r = state["m"] / (1 - 0.9**step) / ((state["v"] / (1 - 0.999**step)).sqrt() + 1e-6) + 0.1 * w
    return w - 0.05 * (w.norm() / r.norm() if w.norm() else 1) * r


def muon(w, g, state, _):
    state["b"] = 0.95 * state.get("b", 0) + g
    x = torch.atleast_2d(g + 0.95 * state["b"])
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        x = 3.4445 * x - 4.775 * (x @ x.T @ x) + 2.0315 * (x @ x.T @ x @ x.T @ x)
    return w * (1 - 0.05 * 0.1) - 0.05 * max(1, x.shape[0] / x.shape[1]) ** 0.5 * x.view_as(w)


def both(name, **options):
    return [partial(getattr(library, name), lr=0.05, **options) for library in (optim, torch.optim)]


CASES = {
    "sgd": both("SGD"),
    "momentum": both("SGD", momentum=0.9, weight_decay=0.1),
    "nesterov": both("SGD", momentum=0.8, nesterov=True),
    "classic": [
        partial(optim.SGD, lr=0.05, momentum=0.9, classic=True),
        partial(torch.optim.SGD, lr=0.05, momentum=0.9),  # The same while the rate is constant.
    ],
    "adam": both("Adam"),
    "adamw": both("AdamW"),
    "betas": [
        lambda params: optim.AdamW(params, 0.05, 0.5, 0.8, 1e-3, 0.3),
        lambda params: torch.optim.AdamW(params, 0.05, (0.5, 0.8), 1e-3, 0.3),
    ],
    "lars": [partial(optim.LARS, lr=0.05, weight_decay=0.1, tcoef=0.5), formula(lars)],
    "lamb": [partial(optim.LAMB, lr=0.05, weight_decay=0.1), formula(lamb)],
    "muon": [partial(optim.Muon, lr=0.05), formula(muon)],
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["eager", "jit"])
def test_five_steps(name, wrap):
    ours, theirs = CASES[name]
    all_close(train(ours, wrap), train_torch(theirs))


@pytest.mark.parametrize("shape", [(12, 4), (4, 12)])
def test_muon_is_torchs_but_for_its_bfloat16(shape):
    ours, theirs = Tensor.zeros(shape), torch.zeros(shape, requires_grad=True)
    optimizers = optim.Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1)
    for seed in range(3):
        grad = normal(*shape, seed=seed)
        ours.grad, theirs.grad = Tensor(grad), torch.tensor(grad)
        with Context(TRAINING=1):
            for optimizer in optimizers:
                optimizer.step()
    check(ours, theirs, atol=0.01)


def test_float64_is_trained_in_float64():
    ours, theirs = CASES["adamw"]
    found, wanted = train(ours, dtype="float64"), train_torch(theirs, torch.float64)
    for got, want in zip(found, wanted, strict=True):
        check(got, want, rtol=1e-11)


@pytest.mark.parametrize("name", ["momentum", "lamb", "muon"])
@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16])
@Context(TRAINING=1)
def test_narrow_parameters_keep_their_dtype_and_have_wide_state(name, dtype):
    params = [Tensor(normal(2, 3, 2), dtype=dtype), Tensor(1.5, dtype=dtype), Tensor.ones(0, 2)]
    wide = [Tensor(p.numpy()) for p in params]
    for group in (params, wide):
        optimizer = CASES[name][0](group)
        for p in group:
            p.grad = p.full_like(512)
        optimizer.step()
        assert {t.dtype for t in optimizer.state_tensors()} == {dtypes.float32}
    assert params[0].dtype is params[1].dtype is dtype
    for got, want in zip(params, wide, strict=True):
        check(got, want.cast(got.dtype).numpy())


def test_optim_dtype_narrows_the_state():
    made = []
    with Context(OPTIM_DTYPE="bfloat16"):
        got = train(lambda params: made.append(CASES["adam"][0](params)) or made[0])
    assert made[0].m[0].dtype is made[0].v[1].dtype is dtypes.bfloat16
    check(got[0], train(CASES["adam"][0])[0].numpy(), atol=0.005)


def test_the_older_idiom_trains_the_same():
    params = [Tensor(array, requires_grad=True) for array in START]
    step = TinyJit(stepper(CASES["adam"][0](params), params))
    with Tensor.train():
        step(Tensor(BATCHES[0])), step(Tensor(BATCHES[1]))
    with Context():  # Undoes the assignment at its end.
        Tensor.training = True
        for batch in BATCHES[2:]:
            step(Tensor(batch))
    with pytest.raises(RuntimeError, match="only steps in training mode"):
        step(Tensor(BATCHES[0]))
    all_close(params, train_torch(CASES["adam"][1]))


@Context(TRAINING=1)
def test_schedule_step_is_realized_with_the_loss():
    w = Tensor([1.0, 2.0])
    optimizer = optim.SGD([w], lr=0.25)
    loss = (w * w).sum().backward().realize(*optimizer.schedule_step())
    assert (loss.item(), w.tolist()) == (5, [0.5, 1])


@Context(TRAINING=1)
def test_a_jitted_step_follows_the_rate_without_being_traced_again(capsys):
    w = Tensor([0.0])
    optimizer = optim.SGD([w], lr=1.0)

    @TinyJit
    def step():
        print("traced")
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    step(), step(), step()
    optimizer.lr.assign(Tensor([10.0]))
    step()
    optimizer.lr = 100
    step()
    assert (w.item(), optimizer.lr.shape) == (-113, (1,))
    assert capsys.readouterr().out.count("traced") == 2


@Context(TRAINING=1)
def test_buffers_and_frozen_tensors_are_left_alone():
    w, frozen, count = Tensor([1.0]), Tensor([1.0]), Tensor([1])
    buffers = [Tensor([1.0], requires_grad=False), Tensor([1.0]).is_param_(False), count]
    optimizer = optim.AdamW([w, frozen, *buffers], lr=0.5, weight_decay=0)
    assert list(map(id, optimizer.buffers)) == list(map(id, buffers))
    frozen.requires_grad = False
    (w * frozen * buffers[0] * buffers[1]).sum().backward()
    optimizer.step()
    check(Tensor.cat(w, frozen, *buffers[:2]), [0.5, 1, 1, 1], atol=1e-5)


@pytest.mark.parametrize("tie", [lambda w: w, lambda w: w.T, lambda w: w.reshape(-1)[:]])
@Context(TRAINING=1)
def test_a_tied_weight_is_updated_once(tie):
    w = Tensor.zeros(2, 3)
    tied = tie(w)
    optimizer = optim.SGD([tied, w], lr=1.0)
    (w.sum() + 2 * tied.sum()).backward()
    optimizer.step()
    check(w, np.full((2, 3), -3))
    check(tied, np.full(tied.shape, -3))


@Context(TRAINING=1)
def test_state_may_be_on_another_device():
    near, far = Tensor([1.0]), Tensor([1.0], "CPU:1")
    optimizer = optim.Adam([near, far], lr=0.5, device="CPU:2")
    near.grad, far.grad = near.ones_like(), far.ones_like()
    optimizer.step()
    assert [t.device for t in (near, far, *optimizer.m)] == ["CPU", "CPU:1", "CPU:2", "CPU:2"]
    check(far, [0.5], atol=1e-5)


def test_a_group_steps_each_of_its_optimisers():
    def ours(params):
        group = optim.OptimizerGroup(optim.Adam(params[:1], 0.05), optim.SGD(params[1:], 0.01))
        assert [type(o) for o in group] == [optim.Adam, type(group[1])] and len(group.params) == 2
        return group

    class Theirs:
        def __init__(self, params):
            both = torch.optim.Adam(params[:1], 0.05), torch.optim.SGD(params[1:], 0.01)
            self.zero_grad = lambda: [o.zero_grad() for o in both]
            self.step = lambda: [o.step() for o in both]

    all_close(train(ours, TinyJit), train_torch(Theirs))


@Context(TRAINING=1)
def test_a_missing_gradient_stops_the_whole_step():
    used, unused = Tensor([1.0]), Tensor([1.0, 2.0])
    group = optim.OptimizerGroup(optim.Adam([used]), optim.Adam([unused]))
    used.sum().backward()
    with pytest.raises(GradientError, match=r"parameter 1, of shape \(2,\), has no gradient"):
        group.step()
    assert used.item() == group[0].b1_t.item() == 1


class RMSprop(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.squares = self.new_state()

    def next_value(self, i, value, grad, rate):
        mean = self.accumulate(self.squares[i], 0.99, 0.01 * grad * grad)
        return value - rate * grad / (mean.sqrt() + 1e-8)


class PlainDescent(optim.Optimizer):
    def schedule_step(self):
        return [p.assign(p.detach() - self.lr * p.grad) for p in self.params]


@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["eager", "jit"])
@pytest.mark.parametrize(("ours", "theirs"), [(RMSprop, "RMSprop"), (PlainDescent, "SGD")])
def test_a_subclass(ours, theirs, wrap):
    want = train_torch(partial(getattr(torch.optim, theirs), lr=0.01))
    all_close(train(partial(ours, lr=0.01), wrap), want)


@pytest.mark.parametrize(("name", "names"), [("adam", "m v b1_t b2_t"), ("momentum", "b")])
@Context(TRAINING=1)
def test_training_resumes_from_the_optimisers_state(name, names):
    first, second = (CASES[name][0]([Tensor(array) for array in START]) for _ in range(2))
    assert {key.split(".")[0] for key in get_state_dict(first)} == {"params", "lr", *names.split()}
    for batch in BATCHES[:2]:
        stepper(first, first.params)(Tensor(batch))
    load_state_dict(second, get_state_dict(first), verbose=False)
    for optimizer in (second, copy.deepcopy(first)):
        for batch in BATCHES[2:]:
            stepper(optimizer, optimizer.params)(Tensor(batch))
        all_close(optimizer.params, train_torch(CASES[name][1]))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda w: optim.SGD(w), TypeError, "a list of tensors"),
        (lambda w: optim.SGD({"w": w}), TypeError, "a list of tensors"),
        (lambda w: optim.SGD([]), ValueError, "at least one"),
        (lambda w: optim.SGD([w], lr=float("nan")), ValueError, "lr must be 0 or more, not nan"),
        (lambda w: optim.SGD([w], momentum=-1), ValueError, "momentum must"),
        (lambda w: optim.LAMB([w], b2=1), ValueError, "b1 and b2"),
        (lambda w: optim.LARS([w], ns_coefficients=(1.5, -0.5)), ValueError, "classic=False"),
        (lambda w: optim.OptimizerGroup([optim.SGD([w])]), TypeError, "as its arguments"),
        (lambda w: optim.OptimizerGroup(*[optim.SGD([w])] * 2), ValueError, "more than one"),
        (lambda w: setattr(optim.OptimizerGroup(optim.SGD([w])), "lr", 1), AttributeError, "own"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make(Tensor([1.0]))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("clip_grad_norm_", (2.0,)),
        ("clip_grad_norm_", (1e6,)),
        ("clip_grad_norm_", (2.0, 1)),
        ("clip_grad_norm_", (0.5, float("inf"))),
        ("clip_grad_value_", (0.5,)),
    ],
)
def test_clipping_inside_a_jitted_step(name, arguments):
    ours, theirs = getattr(nn, name), getattr(torch.nn.utils, name)
    got = train(CASES["sgd"][0], TinyJit, between=lambda params: ours(params, *arguments))
    all_close(got, train_torch(CASES["sgd"][1], between=lambda params: theirs(params, *arguments)))


def test_the_norm_is_of_trained_gradients_each_once_and_does_not_overflow():
    w, unused, statistic = Tensor.ones(2).half(), Tensor.ones(2), Tensor.ones(2).is_param_(False)
    w.grad, statistic.grad = Tensor([3000.0, 4000.0]).half(), Tensor.ones(2)
    assert nn.clip_grad_norm_([w, w, unused, statistic], 5).item() == 5000
    assert (w.grad.tolist(), w.grad.dtype, statistic.grad.tolist()) == ([3, 4], w.dtype, [1, 1])
    assert nn.clip_grad_norm_(get_parameters(nn.Linear(2, 2)), 1).item() == 0
    w.grad = Tensor([1.0, float("nan")]).half()
    assert np.isnan(nn.clip_grad_norm_(w, 1).item()) and np.isnan(w.grad.numpy()).all()
    with pytest.raises(ValueError, match="max_norm must be 0 or more, not -1"):
        nn.clip_grad_norm_(w, -1)


@pytest.mark.parametrize("grouped", [False, True])
def test_ctrl_c_leaves_a_whole_step(grouped):
    class Interrupted(optim.SGD):
        def next_value(self, i, value, grad, rate):
            if value.item() == 1:  # A read, since that too must work while Ctrl-C is held.
                signal.raise_signal(signal.SIGINT)
            return super().next_value(i, value, grad, rate)

    a, b = Tensor([1.0]), Tensor([2.0])
    members = [Interrupted(params, lr=1.0) for params in ([[a], [b]] if grouped else [[a, b]])]
    (a * b).sum().backward()
    with Context(TRAINING=1), pytest.raises(KeyboardInterrupt):
        (optim.OptimizerGroup(*members) if grouped else members[0]).step()
    assert (a.item(), b.item()) == (-1, 1)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.5, "centered": True, "weight_decay": 0.1}])
def test_rmsprop(options):
    ours = train(partial(optim.RMSprop, **options), TinyJit)
    all_close(ours, train_torch(partial(torch.optim.RMSprop, **options)))


def in_groups(kind):
    def make(params):
        own = {"params": iter(params[1:]), "lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0}
        return kind([{"params": params[0], "name": "weights"}, own], 0.01, weight_decay=0.3)

    return make


def test_parameter_groups():
    all_close(train(in_groups(optim.AdamW), TinyJit), train_torch(in_groups(torch.optim.AdamW)))


def test_a_groups_settings_can_be_read_and_changed_under_the_jit():
    results = []
    for convert, kind, wrap in (
        (Tensor, optim.AdamW, TinyJit),
        (partial(torch.tensor, requires_grad=True), torch.optim.AdamW, lambda step: step),
    ):
        results.append(params := [convert(array) for array in START])
        step = wrap(stepper(optimizer := in_groups(kind)(params), params))
        with Tensor.train():
            for batch in BATCHES:
                step(convert(batch))
                optimizer.param_groups[1]["lr"] *= 0.5
            optimizer.param_groups[0]["weight_decay"] = 5.0
            step(convert(batch))
    all_close(*results)
    with pytest.raises(KeyError, match="'rate' is not a setting"):
        optim.SGD(results[0]).param_groups[0]["rate"] = 1
    with pytest.raises(TypeError, match="weigth_decay"):
        optim.AdamW([{"params": results[0], "weigth_decay": 0}])


def test_a_step_that_is_given_a_new_group_each_time_is_replayed():
    params = [Tensor(array) for array in START]
    members = [optim.SGD([param], 0.1) for param in params]
    step = TinyJit(lambda group, x: stepper(group, params)(x))
    with Tensor.train():
        for batch in BATCHES:
            step(optim.OptimizerGroup(*members), Tensor(batch))
    assert step.replays == 3
    all_close(params, train_torch(partial(torch.optim.SGD, lr=0.1)))


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    ("make", "dtype"),
    [(optim.Adam, "float32"), (in_groups(optim.AdamW), "bfloat16"), (optim.Muon, "float32")],
)
def test_a_step_with_a_gradient_that_is_not_finite_can_be_skipped(make, dtype, wrap):
    params = [Tensor(array, dtype=dtype) for array in START]
    optimizer = make(params)

    @wrap
    def step(x, poison):
        optimizer.zero_grad()
        (loss_of(x, *params) + params[1][0] * poison).backward()
        return optimizer.step(skip_nonfinite=True)

    with Tensor.train():
        for batch in BATCHES:
            for poison in (np.inf, 0, np.nan):
                stepped = step(Tensor(batch, dtype=dtype), Tensor([poison], dtype=dtype))
                assert stepped.item() is (poison == 0)
    assert getattr(step, "replays", 13) == 13
    all_close(params, [x.numpy() for x in train(make, dtype=dtype)])


def test_an_unused_parameter_is_named_by_its_key():
    model = {"used": nn.Linear(2, 2), "heads": [nn.Linear(2, 2)]}
    optimizer = optim.SGD(get_parameters(model))
    get_parameters(model["heads"])
    model["used"](Tensor.ones(2)).sum().backward()
    with Tensor.train(), pytest.raises(GradientError, match=r"parameter 'heads\.0\.weight'"):
        optimizer.step()
