"""Which gradients exist after reads, realizes and writes, and that loops stay flat."""

import gc

import numpy as np
import pytest
from support import check, kernels_for, normal, stored

from weftgrad import GlobalCounters, Tensor, nn, no_grad
from weftgrad.errors import DTypeError, GradientError, ShapeError

A = np.array([1, -2, 3], np.float32)


def test_backward_fills_inputs_and_intermediates_and_accumulates():
    x, frozen = Tensor(A), Tensor(A, requires_grad=False)
    for i in (1, 2, 3):
        y = x * frozen
        (y * y).sum().backward()
        check(x.grad, 2 * A**3 * i)
        check(y.grad, 2 * A**2)
    assert frozen.grad is None


def test_equal_tensors_are_different_variables():
    x, y, unrelated = Tensor.ones(3), Tensor.ones(3), Tensor.ones(3)
    gradients = (x * 2 + y * 3 + x.detach()).gradient(x, y, unrelated, gradient=Tensor(A))
    for got, factor in zip(gradients, (2, 3, 0), strict=True):
        check(got, A * factor)


@pytest.mark.parametrize("read", [Tensor.numpy, Tensor.tolist])
def test_a_read_keeps_the_gradient(read):
    x = Tensor(A)
    read(y := x * x)
    (loss := y.sum()).item()
    check(loss.gradient(x)[0], 2 * A)


def test_realize_keeps_history_for_a_tracked_tensor_until_backward():
    x = Tensor(A, requires_grad=True)
    y = (x * x).realize()
    (y + x).sum().backward()
    check(x.grad, 2 * A + 1)
    with pytest.raises(GradientError, match="history is gone"):
        y.sum().gradient(x)


def test_a_gradient_across_a_cut_raises_and_names_the_line():
    x = Tensor(A)
    y = (x * x).realize()
    loss = ((y * 2).realize() + x).sum()
    with pytest.raises(GradientError, match=r"test_history\.py:\d+"):
        loss.gradient(x)
    loss.backward()
    with pytest.raises(GradientError, match="requires_grad=True"):
        _ = x.grad
    check((y * 2).sum().gradient(y)[0], [2, 2, 2])


def test_a_gradient_built_before_a_write_uses_the_old_values():
    x = stored(A)
    (x * x).sum().backward()
    x.assign(x * 0).realize()
    check(x.grad, 2 * A)


def test_contiguous_backward_stores_the_gradient():
    x = stored(normal(4, 4))
    (gradient,) = ((x * 2).contiguous_backward().T * x.detach()).sum().gradient(x)
    assert kernels_for(gradient) >= 1
    check(gradient, 2 * x.numpy().T)


def test_what_has_no_gradient():
    x = Tensor(A)
    with pytest.raises(GradientError, match=r"\(3,\) is not a scalar"):
        x.backward()
    with pytest.raises(DTypeError, match="int32"):
        x.sum().gradient(x.int())
    with pytest.raises(ShapeError, match=r"\(2,\).*\(3,\)"):
        x.backward(Tensor.ones(2))


def _inference(x, weight, optimizer):
    return (x * weight).tanh().realize()


def _reading(x, weight, optimizer):
    (x := (x * weight).tanh()).numpy()
    return x


def _untracked_evaluation(x, weight, optimizer):
    with no_grad():
        return (x * optimizer.params[0]).tanh().realize()


def _training(x, weight, optimizer):
    with Tensor.train():
        optimizer.zero_grad()
        (x * optimizer.params[0] * Tensor.rand(1000)).sum().backward().item()
        optimizer.step()
    return x


def _writing(x, weight, optimizer):
    x[3] = x[4] + 1
    x.sum().item()
    return x


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("step", [_inference, _reading, _untracked_evaluation, _training, _writing])
def test_loops_hold_no_more_memory_as_they_go(step):
    x, weight, optimizer = (
        stored(normal(1000)),
        stored(normal(1000)),
        nn.optim.SGD([stored(normal(1000))]),
    )
    gc.collect()
    held = []
    for _ in range(140):
        x = step(x, weight, optimizer)
        held.append(GlobalCounters.mem_used)
    assert max(held[70:]) <= max(held[:70])


def _by_assign(w):
    w.assign(w - 0.1 * w.grad).realize()


def _in_place_and_lazy(w):
    w -= 0.1 * w.grad


def _by_replace(w):
    w.replace(w - 0.1 * w.grad).realize()


def _through_a_view(w):
    w[:] = w - 0.1 * w.grad
    w.realize()


def _through_a_velocity(w):
    velocity = (0.1 * w.grad).realize()
    w.assign(w - velocity).realize()


@pytest.mark.parametrize("tracked", [None, True])
@pytest.mark.parametrize(
    "step", [_by_assign, _in_place_and_lazy, _by_replace, _through_a_view, _through_a_velocity]
)
def test_a_hand_written_step_is_not_differentiated_later(step, tracked):
    generator, critic = Tensor(A, requires_grad=tracked), Tensor(A + 1, requires_grad=tracked)
    (generator * critic).square().sum().backward()
    step(critic)
    (gradient,) = (generator * critic).sum().gradient(generator)
    check(gradient, (A + 1) * (1 - 0.2 * A * A), rtol=1e-6)


def test_a_penalty_on_a_grad_may_be_added_in_place():
    w, x = Tensor([2.0]), Tensor([3.0])
    loss = (w * x * x).sum().backward()
    loss += x.grad.square().sum()
    check(loss.gradient(w)[0], [9 + 8 * 2 * 9])


@pytest.mark.parametrize("tracked", [None, True])
def test_a_weight_that_began_as_a_copy_is_a_leaf(tracked):
    first = Tensor(A, requires_grad=tracked)
    second = (first * 2).realize()
    nn.optim.SGD([first, second])
    (first + 10 * second).sum().backward()
    check(first.grad, [1, 1, 1])


@pytest.mark.parametrize("write", [Tensor.assign, Tensor.replace])
def test_a_write_to_a_trained_weight_leaves_it_a_leaf(write):
    first, second = Tensor(A), Tensor(A)
    nn.optim.SGD([first, second])
    for _ in range(2):
        write(second, first * 2).realize()
        check((first + 10 * second).sum().gradient(first)[0], [1, 1, 1])


@pytest.mark.parametrize("tracked", [None, True])
def test_a_gradient_lost_to_a_write_is_not_zero(tracked):
    x, unrelated = Tensor(A, requires_grad=tracked), Tensor(A)
    loss = (x * x).sum().realize()
    x.assign(1).realize()
    with pytest.raises(GradientError, match="before writing"):
        loss.gradient(x)
    check(loss.gradient(unrelated)[0], [0, 0, 0])


def test_what_a_step_does_not_need_holds_no_old_weights_or_batches():
    """Here that is a sum of losses, and the statistics of a layer that no optimiser holds."""
    norm, weight, total = nn.BatchNorm(1000), stored(normal(1000)), Tensor(0.0)
    optimizer, held = nn.optim.SGD([weight]), []
    with Tensor.train():
        for i in range(20):
            optimizer.zero_grad()
            loss = (norm(Tensor(normal(4, 1000, seed=i))) * weight).square().mean().backward()
            optimizer.step()
            total += loss
            held.append(GlobalCounters.mem_used)
    assert held[-1] - held[9] < weight.nbytes()
    assert kernels_for(loss, norm.running_mean, norm.num_batches_tracked) == 0
    assert norm.num_batches_tracked.item() == 20
