"""Ctrl-C at any point of a step leaves every tensor with its old values, or all with their new."""

import pytest
from support import run_python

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
