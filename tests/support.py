"""Helpers that many test files share."""

import os
import subprocess
import sys
import textwrap

import numpy as np

from weftgrad import GlobalCounters, Tensor


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def stored(array):
    """A tensor whose values sit in a buffer, so that nothing can be folded away."""
    return Tensor(np.array(array)).realize()


def check(got, want, rtol=0.0, atol=0.0):
    """Same shape and values. NaN equals NaN. Exact unless a tolerance is given."""
    got = got.numpy() if isinstance(got, Tensor) else np.asarray(got)
    want = want.detach().numpy() if hasattr(want, "detach") else np.asarray(want)
    assert got.shape == want.shape
    if rtol or atol:
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(got, want)


def close(got, want):
    """Equal but for float32 rounding in a different order."""
    array = want.detach().numpy() if hasattr(want, "detach") else np.asarray(want)
    finite = np.abs(array[np.isfinite(array)])
    check(got, array, rtol=1e-4, atol=1e-5 * max(1.0, float(finite.max(initial=0))))


def kernels_for(*tensors):
    """How many kernels it takes to realize these."""
    before = GlobalCounters.kernel_count
    Tensor.realize(*tensors)
    return GlobalCounters.kernel_count - before


def run_python(source, **environment):
    """Runs a program in a fresh interpreter, and gives what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-3000:]}"
    return done.stdout
