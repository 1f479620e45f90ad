"""Ctrl-C is heeded at once, and leaves all tensors with their old values or all with their new."""

import gc
import signal
from contextlib import suppress

import pytest
from support import close, normal, run_python, stored

from weftgrad import GlobalCounters, TinyJit
from weftgrad.backends.cpu.queues import CommandList
from weftgrad.runtime import executable
from weftgrad.runtime.cache import Recent
from weftgrad.tensor import plans

# Sends a real Ctrl-C at each call and return of a step in turn, and prints how many there were.
PROGRAM = """
    import itertools, os, signal, sys
    from weftgrad import Tensor, TinyJit

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    sys.unraisablehook = lambda _: None  # Some land in finalizers.
    x, y = Tensor([0.0] * 5), Tensor([0.0] * 5)
    jitted = TinyJit(lambda: (x.assign(x + 1), y.assign(y + 2)))

    def step(number):
        events, function = itertools.count(), jitted
        if os.environ["MODE"] == "eager":
            x.assign(x + 1), y.assign(y + 2)
            function = lambda: x.realize(y)
        try:
            sys.setprofile(lambda *_: next(events) == number and signal.raise_signal(signal.SIGINT))
            function()
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
        first, second = Tensor.stack(x, y).tolist()
        assert first == [first[0]] * 5 and second == [2 * first[0]] * 5 and first[0] >= 1, number
        return next(events)

    events = [step(-1) for _ in range(20)][-1]
    for number in range(events):
        step(number)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print(events)
"""


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_state_stays_whole(mode):
    assert int(run_python(PROGRAM, MODE=mode)) > 100


@pytest.fixture
def ctrl_c(monkeypatch):
    """Makes each kernel a batch, and gives a function that has Ctrl-C come during the nth next."""
    submit, submitted, due = CommandList.submit, [], []

    def counting(self, entries):
        submitted.append(self)
        if due == [len(submitted)]:
            signal.raise_signal(signal.SIGINT)
        submit(self, entries)

    def after(count):
        submitted.clear()
        due[:] = [count]
        return submitted

    monkeypatch.setattr(executable, "BATCH_OPS", 1)
    monkeypatch.setattr(plans, "_plans", Recent(512))
    monkeypatch.setattr(CommandList, "submit", counting)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield after
    signal.signal(signal.SIGINT, handler)


def powers(x, w):
    for _ in range(8):
        x = x @ w
    return x


@pytest.mark.parametrize("devices", ["CPU", ("CPU", "CPU:1")])
@pytest.mark.parametrize("jit", [False, True])
def test_a_long_run_stops_at_once_and_goes_on_when_its_result_is_needed(ctrl_c, jit, devices):
    x, w = normal(6, 6), normal(6, 6, seed=1) / 3
    state, weight = stored(x).shard(devices, 0).realize(), stored(w).to(devices).realize()
    step = (TinyJit if jit else lambda f: f)(lambda: state.assign(powers(state, weight)).realize())
    for _ in range(3):
        step()
        x = powers(x, w)
    submitted = ctrl_c(2)
    with pytest.raises(KeyboardInterrupt):
        step()
    assert len(submitted) == 2
    # Other work needs temporaries too, and may write to what the stopped run reads.
    close(powers(stored(w), stored(w)), powers(w, w))
    weight.assign(weight * 0).realize()
    submitted = ctrl_c(3)
    with pytest.raises(KeyboardInterrupt):
        state.realize()
    assert len(submitted) == 3
    close(state, powers(x, w))


def test_a_stopped_run_that_nobody_needs_is_dropped(ctrl_c):
    x = stored(normal(6, 6))
    gc.collect()
    before, submitted = GlobalCounters.mem_used, ctrl_c(1)
    with suppress(KeyboardInterrupt):
        powers(x, x).realize()
    assert (x + 1).numpy().shape == (6, 6) and len(submitted) == 2
    assert GlobalCounters.mem_used == before


def test_a_handler_that_does_not_raise_sees_whole_tensors(ctrl_c):
    x, seen = stored(array := normal(6, 6) / 3), []
    result = powers(x, x)
    signal.signal(signal.SIGINT, lambda *_: seen.append(result.numpy()))
    ctrl_c(2)
    close(result, powers(array, array))
    close(*seen, powers(array, array))


def test_a_retry_after_ctrl_c_anywhere_in_the_compiler_is_right(tmp_path):
    source = """
    import itertools, signal, sys
    import numpy as np
    from weftgrad import Tensor

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.unraisablehook = lambda _: None

    def attempt(size, number):
        x, events = np.ones((size, 3), np.float32), itertools.count()
        result = (Tensor(x).shard(("CPU", "CPU:1"), 0) @ Tensor(x.T).to(("CPU", "CPU:1"))).sum(0)
        try:
            sys.setprofile(lambda *_: next(events) == number and signal.raise_signal(signal.SIGINT))
            result.realize()
            sys.setprofile(None)
        except KeyboardInterrupt:
            sys.setprofile(None)
        assert result.tolist() == [3 * size] * size, number
        return next(events)

    total = [attempt(size, -1) for size in (2, 4)][-1]
    # It stops where it is told to, since a whole compilation would count many more events.
    numbers = range(9, total, total // 40)
    stops = [attempt(6 + 2 * i, number) - number for i, number in enumerate(numbers)]
    print(sum(late <= 1 for late in stops))"""
    assert int(run_python(source, XDG_CACHE_HOME=tmp_path)) >= 30
