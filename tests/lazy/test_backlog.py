"""What a loop adds to and never reads does not hold on to every step."""

import gc

import numpy as np
import pytest
from support import close, normal, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, nn, no_grad
from weftgrad.lazy import backlog

SIZE, STEPS = 1 << 12, 120
AVERAGES = {
    "assign": lambda average, w: average.assign(average * 0.9 + w.detach() * 0.1),
    "attached": lambda average, w: average.assign(average * 0.9 + w * 0.1),
    "new tensor": lambda average, w: 0.1 * w.detach() + 0.9 * average.detach(),
    "lerp": no_grad(lambda average, w: average.lerp(w, 0.1)),
    "by slices": lambda average, w: (average[:].assign(average[:] * 0.9 + w * 0.1), average)[1],
}


@pytest.fixture(autouse=True)
def small_epochs(monkeypatch):
    gc.collect()
    monkeypatch.setattr(backlog, "GROWTH_BYTES", 4 * SIZE * 4)
    backlog.backlog.poll()


def growth_of(step):
    """In tensors of SIZE."""
    before = GlobalCounters.mem_used
    return max((step(i), GlobalCounters.mem_used - before)[1] for i in range(STEPS)) / (4 * SIZE)


@pytest.mark.slow(keep=1, sample=4)
@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("wrap", [lambda step: step, TinyJit], ids=["eager", "jit"])
def test_a_moving_average(name, wrap):
    weight, averages = stored(np.zeros(SIZE, "f")), [stored(np.zeros(SIZE, "f"))]
    train = wrap(lambda: weight.assign(weight + 1).realize())

    def step(_):
        train()
        averages[0] = AVERAGES[name](averages[0], weight)

    assert growth_of(step) < 30
    close(averages[0], np.full(SIZE, STEPS - 9 * (1 - 0.9**STEPS)))


@pytest.mark.slow
def test_totals_over_batches():
    totals = {"sum": Tensor(0.0), "count": 0, "largest": Tensor(0.0)}

    def step(i):
        batch = Tensor(np.full(SIZE, i, "f"))
        totals["sum"] += batch.detach().mean()
        totals["count"] = totals["count"] + (batch > 9).sum()
        totals["largest"] = totals["largest"].maximum(batch.detach().max())

    assert growth_of(step) < 30
    assert [t.item() for t in totals.values()] == [sum(range(STEPS)), (STEPS - 10) * SIZE, 119]


@pytest.mark.slow
@pytest.mark.parametrize("is_list", [False, True])
@Tensor.train()
def test_a_running_metric_of_the_weights(is_list):
    optimizer, metrics = nn.optim.SGD([w := Tensor(np.zeros(SIZE, "f"))], lr=1.0), [0]

    def step(_):
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
        if is_list:
            metrics.append(w.abs().mean() * 2)
        else:
            metrics[0] += w.abs().mean() * 2

    assert growth_of(step) < 30
    assert sum(map(float, metrics)) == STEPS * (STEPS + 1)


@pytest.mark.slow
@pytest.mark.parametrize("tracked", [None, True])
def test_a_sum_of_losses_keeps_its_gradient(tracked):
    w, total = Tensor(normal(SIZE), requires_grad=tracked), 0
    for i in range(40):
        total += (w * Tensor(np.full(SIZE, i, "f"))).sum()
    close(total.gradient(w)[0], np.full(SIZE, sum(range(40))))
