"""Loops and branches on every device. `device_programs.py` has more, for their kernels."""

import numpy as np
import pytest
from support import check, close, normal, stored

from weftgrad import Tensor, TinyJit, Variable, cond, scan, while_loop


def test_a_replay_takes_other_branches_and_other_numbers_of_iterations():
    xs = normal(6, 5)

    @TinyJit
    def run(xs, n, limit):
        total, sums = scan(lambda c, x: (c + x, c), Tensor.zeros(5), xs[:n])
        power = while_loop(lambda x: x < limit, lambda x: x * 3, 1)
        return cond(power > 10, lambda: total, lambda: -total), sums.sum(0), power

    for n, limit, power in (3, 5, 9), (6, 1, 1), (0, 20, 27), (1, 80, 81), (4, 2, 3):
        got = run(stored(xs), Variable("n", 0, 6).bind(n), stored(limit))
        close(got[0], xs[:n].sum(0) * (1 if power > 10 else -1))
        close(got[1], xs[:n].cumsum(0)[:-1].sum(0))
        assert got[2].item() == power
    assert run.replays


def test_draws_and_checks_belong_to_their_iterations():
    table = stored(np.float32([1, 2, 3]))

    def run(indices):
        def step(_, i):
            return None, cond(i < 9, lambda: table[i], lambda: 0.0) + Tensor.rand(4) / 2

        return scan(step, None, stored(np.int32(indices)))[1].numpy()

    numbers = run([2, 9, 0])
    check(np.floor(numbers), np.repeat([[3], [0], [1]], 4, 1))
    assert len(np.unique(numbers % 1)) == 12
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        run([2, 5, 0])


@pytest.mark.slow(keep=8)
@pytest.mark.parametrize("steps", [4, 5])
def test_a_large_carry_is_double_buffered(steps):
    def diffuse(x):
        return (x.roll(1, 0) + x.roll(-1, 0)) / 2

    def twice(x, _):
        return while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, diffuse(s[1])), (0, x))[1], x[7]

    want, trail = normal(1100), []
    last, sevens = scan(twice, stored(want), length=steps)
    for _ in range(2 * steps):
        trail.append(want[7])
        want = (np.roll(want, 1) + np.roll(want, -1)) / 2
    close(last, want)
    close(sevens, trail[::2])
