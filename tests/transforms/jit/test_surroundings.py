"""A jitted function's dealings with what is outside it: tensors, Variables, history and memory."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from support import check, normal, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, Variable, nn
from weftgrad.errors import GradientError, JitError

KEEPERS = {
    "attribute": (lambda s, y: setattr(s, "last", y), lambda s: s.last),
    "dict": (lambda s, y: s.log.update(y=y.realize()), lambda s: s.log["y"]),
    "list": (lambda s, y: s.all.append(y), lambda s: s.all[-1]),
    "replace": (lambda s, y: s.last.replace(y), lambda s: s.last),
}


@pytest.mark.parametrize("way", KEEPERS)
def test_a_tensor_that_it_keeps_is_never_stale(way):
    keep, find = KEEPERS[way]
    state = SimpleNamespace(last=Tensor([0.0]), log={}, all=[])

    @TinyJit
    def step(x):
        keep(state, x * 2)
        return x + 1, state.last.shape

    with pytest.warns(UserWarning, match="keeps a new tensor"):
        for i in range(12):
            step(Tensor([float(i)]))
            check(find(state), [2 * i])


@pytest.mark.parametrize("where", ["closure", "inside", "shape"])
def test_an_argument_is_not_confused_with_an_equal_variable(where):
    variable, x = Variable("i", min_val=1, max_val=9), Tensor.arange(10).realize()
    two = variable.bind(2)
    head = x[1:][:two]
    others = {
        "closure": lambda: x[two],
        "inside": lambda: x[variable.bind(2)],
        "shape": lambda: head.max(),
    }
    jitted = TinyJit(lambda i: x[i] * 10 + others[where]())
    for i in (2, 2, 2, 3, 4, 5, 2):
        assert jitted(variable.bind(i)).item() == i * 10 + 2


def test_variables_that_change_in_turn_end_up_replayed():
    x = Tensor.arange(10).realize()

    @TinyJit
    def pair(i, j):
        return x[i] * 10 + x[j]

    for i in range(5):
        for j in range(5):
            assert (
                pair(Variable("i", 0, 9).bind(i), Variable("j", 0, 9).bind(j)).item() == 10 * i + j
            )
    assert pair.cnt - pair.replays == 3


def test_a_gradient_through_another_jitted_result_raises_unless_detached():
    w = Tensor([3.0], requires_grad=True)
    square = TinyJit(lambda: w * w)
    slope = TinyJit(lambda y: (y * w).sum().gradient(w)[0])
    held = TinyJit(lambda y: (y.detach() * w).sum().gradient(w)[0])
    for _ in range(4):
        check(slope(square().detach()), [9])
        check(held(square()), [9])
    with pytest.raises(GradientError, match="history is gone"):
        slope(square())


def test_a_gradient_follows_history_that_a_closed_over_tensor_gains():
    w, factor = Tensor([3.0], requires_grad=True), stored([1.0]).float().realize()
    slope = TinyJit(lambda: (factor * w).sum().gradient(w)[0])
    for _ in range(3):
        check(slope(), [1])
    factor.assign(w * w)
    check(slope(), [27])


def test_tracing_a_step_leaves_the_history_of_its_argument():
    w = Tensor([3.0])
    optimizer = nn.optim.SGD([w], lr=0.25)

    @TinyJit
    @Tensor.train()
    def step(y):
        optimizer.zero_grad()
        (y + w).sum().backward()
        optimizer.step()

    for expected in (1.25, 0.375, -0.0625):
        step((w * w).realize())
        check(w, [expected])


def test_replays_free_old_values_without_the_collector():
    w = stored(normal(1000))
    jitted, held = TinyJit(lambda: {"old": w * 2, "new": w.assign(w + 1)}), []
    gc.collect()
    gc.disable()
    try:
        for _ in range(12):
            jitted()
            nn.state.get_state_dict([stored(normal(1000))])
            held.append(GlobalCounters.mem_used)
    finally:
        gc.enable()
    assert held[-1] == held[4]


def _draws_for_nothing(x, _):
    Tensor.rand(3)
    return x + 1


@pytest.mark.parametrize(
    "function", [_draws_for_nothing, lambda a, b: a.assign(b + Tensor.rand(1)).realize()]
)
def test_the_jit_draws_as_many_numbers_as_python(function):
    def outcome(f):
        Tensor.manual_seed(1)
        x, y = Tensor([1.0]).realize(), Tensor([2.0]).realize()
        return [(f(x, other).item(), Tensor.rand(1).item()) for other in (x, x, x, y, x, y)]

    assert outcome(TinyJit(function)) == outcome(function)


@pytest.mark.parametrize("detach", [False, True])
def test_a_moving_average_in_the_loss_is_never_taken_for_a_leaf(detach):
    def train(wrap):
        w, average = Tensor([1.0]), Tensor([0.0])
        optimizer = nn.optim.SGD([w], 0.125)

        @wrap
        @Tensor.train()
        def step():
            optimizer.zero_grad()
            (average * w + w).sum().backward()
            optimizer.step()
            average.assign(average * 0.5 + (w.detach() if detach else w) * 0.5)

        for _ in range(6):
            step()
        return w.item()

    if detach:
        assert train(TinyJit) == train(lambda f: f)
    else:
        with pytest.raises(GradientError, match="detach"):
            train(TinyJit)


@pytest.mark.parametrize("is_argument", [False, True])
def test_shared_memory_may_be_refilled_before_its_use_and_not_after(is_argument):
    array = np.zeros(2, np.float32)
    shared = Tensor.from_dlpack(array)

    @TinyJit
    def f(x, afterwards):
        array[:] += 1
        y = (x if is_argument else shared)[1:] * 2
        array[:] += afterwards
        return y

    x = shared if is_argument else Tensor([0.0])
    assert [f(x, 0).item() for _ in range(2)] == [2, 4]
    with pytest.raises(JitError, match="shared by DLPack changed"):
        f(x, 1)
