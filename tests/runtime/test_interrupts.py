"""Ctrl-C at any point of a step leaves every tensor with its old values, or all with their new."""

import itertools
import signal
import sys

import numpy as np
import pytest
from support import stored

from weftgrad import Tensor, TinyJit


def interrupted_at(number, function):
    """Sends a real Ctrl-C at the function's call or return with this number. Whether it came."""
    events = itertools.count()

    try:
        sys.setprofile(lambda *event: next(events) == number and signal.raise_signal(signal.SIGINT))
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(events) > number  # A finalizer may have swallowed it.


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # In a finalizer.
@pytest.mark.parametrize("jit", [False, True])
def test_state_stays_whole(jit):
    x, y = stored(np.zeros(5, np.float32)), stored(np.zeros(5, np.float32))

    def assign():
        return x.assign(x + 1), y.assign(y + 2)

    step = TinyJit(assign) if jit else lambda: x.realize(y)
    for _ in range(3):
        step()
    before = signal.getsignal(signal.SIGINT)
    for number in itertools.count():
        jit or assign()
        came = interrupted_at(number, step)
        values = Tensor.stack(x, y).numpy()
        assert (values == values[0, 0] * np.array([[1], [2]])).all() and values[0, 0] >= 1
        assert signal.getsignal(signal.SIGINT) is before
        if not came:
            break
    assert number > 50
