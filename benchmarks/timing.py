"""The stopwatch that the benchmarks share."""

import time
from collections.abc import Callable


def seconds(function: Callable[[], object], calls: int = 1) -> float:
    """The mean for one call. Unlike `timeit`, it leaves the garbage collector on, as users do."""
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls
