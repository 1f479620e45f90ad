"""Gradients across writes that autograd does not see, and across `data`."""

import gc

import numpy as np
import pytest
import torch
from support import check, close, normal, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, checkpoint, dtypes, nn, no_grad, vmap
from weftgrad.errors import DTypeError, GradientError, ShapeError

W, MASK = np.float32([1, 2]), np.float32([1, 0])
A, B = np.float32([1, 3]), np.float32([10, 30])
WRAPS = pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["eager", "jit"])


def _through_data(x, new):
    x.data -= x.data - new


def _load(x, new):
    nn.state.load_state_dict([x], {"0": new}, verbose=False)


UNSEEN = {
    "assign": no_grad(lambda x, new: x.assign(new)),
    "parts": no_grad(lambda x, new: [x.__setitem__(i, new[i]) for i in range(2)]),
    "replace": no_grad(lambda x, new: x.replace(new.clone())),
    "detach": lambda x, new: x.detach().assign(new),
    "data": lambda x, new: setattr(x, "data", new),
    "data in place": _through_data,
}
SEEN = {"plain": Tensor.assign, "plain replace": Tensor.replace, "load": _load}


def weight(kind):
    w = Tensor(W, requires_grad=kind == "tracked" or None)
    if kind == "trained":
        nn.optim.SGD([w])
    return w


@pytest.mark.parametrize("kind", ["trained", "tracked", "plain"])
@pytest.mark.parametrize("name", UNSEEN | SEEN)
def test_a_weight_that_is_masked_before_each_use_gets_the_gradient_of_all(name, kind):
    w, mask, loss = weight(kind), Tensor(MASK), 0
    for x in (A, B, W, A):
        (UNSEEN | SEEN)[name](w, w * mask)
        loss = loss + (w * Tensor(x)).sum()
    check(loss.gradient(w)[0], 2 * A + B + W)
    loss.backward()
    check(w.grad, 2 * A + B + W)


@pytest.mark.parametrize("name", UNSEEN)
@pytest.mark.parametrize("compute", [Tensor.item, Tensor.realize])
@pytest.mark.parametrize("at_once", [False, True])
def test_the_losses_may_be_computed_in_between(name, compute, at_once):
    w, losses = weight("trained"), []
    for x in (A, B):
        UNSEEN[name](w, w + 1)
        losses.append((w * w * Tensor(x)).sum())
        if at_once:
            compute(losses[-1])
    for loss in losses:
        compute(loss)
    sum(losses).backward()
    check(w.grad, 2 * (W + 1) * A + 2 * (W + 2) * B)


@WRAPS
@Tensor.train()
def test_a_layer_that_clips_its_weight_trains_as_in_torch(wrap):
    ours, theirs = Tensor(W), torch.tensor(W, requires_grad=True)

    def stepper(w, optimizer, convert, mode):
        def step():
            optimizer.zero_grad()
            loss = 0
            for x in (A, B):
                with mode():
                    w[:] = w.clamp(-1.5, 1.5)
                loss = loss + (w * convert(x)).sum().square()
            loss.backward()
            optimizer.step()

        return step

    step = wrap(stepper(ours, nn.optim.SGD([ours], 1e-4), Tensor, no_grad))
    reference = stepper(theirs, torch.optim.SGD([theirs], 1e-4), torch.tensor, torch.no_grad)
    for _ in range(5):
        step(), reference()
    close(ours, theirs)
    assert getattr(step, "captured", True)


@pytest.mark.parametrize("name", UNSEEN)
@pytest.mark.parametrize("compute", [lambda x: x, Tensor.realize, Tensor.T.fget])
def test_an_unseen_write_leaves_an_activation_its_gradient(name, compute):
    """Rounding in place is a common straight-through estimator."""
    x = Tensor([0.3, 1.4], requires_grad=True)
    hidden = compute(x * 2)
    before = hidden * 10
    UNSEEN[name](hidden, hidden.round())
    (before + compute(hidden * hidden) + x).sum().backward()
    check(x.grad, [20 + 4 + 1, 20 + 12 + 1])


@pytest.mark.parametrize("transform", [checkpoint, vmap])
def test_an_unseen_write_within_a_transform(transform):
    def rounded(x):
        hidden = x * 2
        UNSEEN["assign"](hidden, hidden.round())
        return hidden * hidden

    x = Tensor([0.3, 1.4])
    check(transform(rounded)(x).sum().gradient(x)[0], [4, 12])


@WRAPS
def test_a_detached_tensor_that_is_added_to_gets_a_history_and_its_base_does_not(wrap):
    w = Tensor(W, requires_grad=True)

    def gradients(x):
        base = x * w
        total = base.detach()
        total += w * 100
        return total.sum().gradient(w)[0], base.sum().gradient(w)[0], base

    for got, want in zip(wrap(gradients)(Tensor(A)), ([100, 100], A, A * W + 100 * W), strict=True):
        check(got, want)


def test_an_ordinary_write_makes_an_activation_a_new_variable():
    x = Tensor(A)
    hidden = x * 2
    before = hidden * 10
    hidden *= 3
    for got, want in zip((before + hidden).sum().gradient(hidden, x), (1, 26), strict=True):
        check(got, [want] * 2)


@pytest.mark.parametrize("is_computed", [False, True])
@Tensor.train()
def test_a_use_from_before_a_step_counts_if_lazy_and_raises_if_computed(is_computed):
    optimizer = nn.optim.SGD([w := Tensor(W)])
    first = (w * Tensor(A)).sum()
    if is_computed:
        first.realize()
    w.sum().backward()
    optimizer.step()
    loss = first + (w * Tensor(B)).sum()
    for _ in range(2):
        if is_computed:
            with pytest.raises(GradientError, match="before writing"):
                loss.gradient(w)
            loss = loss.realize() * 1
        else:
            check(loss.gradient(w)[0], A + B)


@WRAPS
@Tensor.train()
def test_a_hidden_state_that_is_carried_over_a_step_is_a_constant(wrap):
    def train(carry):
        optimizer, hidden = nn.optim.SGD([w := Tensor(normal(4, 4))], 0.1), Tensor(normal(4))

        @wrap
        def step(hidden):
            optimizer.zero_grad()
            (hidden := (w @ hidden).tanh()).sum().backward()
            optimizer.step()
            return hidden

        for _ in range(6):
            hidden = carry(step(hidden))
        return w.numpy()

    for carry in (lambda h: h, Tensor.realize, lambda h: (h * 1).realize()):
        close(train(carry), train(Tensor.detach))


@pytest.mark.parametrize("tracked", [None, True])
@pytest.mark.parametrize("finish", [lambda *_: None, Tensor.realize])
def test_hand_written_steps_from_gradient_do_not_reach_back(tracked, finish):
    a, b = Tensor([1.0], requires_grad=tracked), Tensor([2.0], requires_grad=tracked)
    for want in ([2, 1], [1.5, 0], [1.5, -0.75]):
        slopes = (a * b).sum().gradient(a, b)
        assert [slope.item() for slope in slopes] == want
        for w, slope in zip((a, b), slopes, strict=True):
            w.assign(w - 0.5 * slope)
        finish(a, b)


def test_unseen_writes_hold_no_more_memory_as_they_go():
    w, held = Tensor(normal(1000), requires_grad=True), []
    state, cache = stored(normal(1000)), Tensor.zeros(4, 1000)
    gc.collect()
    for i in range(140):
        with no_grad():
            w *= 0.5
            cache[i % 4] = w
        state = (state * w).realize(cache)
        held.append(GlobalCounters.mem_used)
    assert max(held[70:]) <= max(held[:70])


@Tensor.train()
def test_data_is_set_as_in_torch_and_called_as_in_tinygrad():
    optimizer = nn.optim.SGD([w := Tensor(W)], lr=1.0)
    backup, w.data = w.data, Tensor(A)
    assert isinstance(w.data(), memoryview) and Tensor.data(w).tolist() == A.tolist()
    w.data = backup
    w.data[0] = 5
    w.data *= 2
    w.sum().backward()
    optimizer.step()
    check(w, [9, 3])
    w.data = w.data.half()
    assert w.dtype is w.grad.dtype is dtypes.float16 and w.requires_grad
    with pytest.raises(AttributeError, match=r"'copy_'.*assign"):
        w.data.copy_(Tensor(A))
    for bad, error in ((A, TypeError), (Tensor([1, 2]), DTypeError), (Tensor([1.0]), ShapeError)):
        with pytest.raises(error):
            w.data = bad
    check(w, [9, 3])


def test_an_activation_that_a_jitted_function_writes_to_does_not_pass_for_a_leaf():
    double = TinyJit(lambda hidden: hidden.assign(hidden * 2) + 1)
    for _ in range(4):
        x = Tensor(A, requires_grad=True)
        result = double(hidden := x * 2)
        for y in (hidden, result):
            with pytest.raises(GradientError, match="history is gone"):
                (y + x).sum().gradient(x)
    assert double.captured
