"""Polls for a device or a process, with a time-out that says what was awaited."""

from __future__ import annotations

import time
from collections.abc import Callable

from weftgrad.errors import WaitError
from weftgrad.runtime.interrupts import give_way_to_a_second_ctrl_c
from weftgrad.support import settings

SPIN_SECONDS = 0.05  # A sleep would add too much to a wait this short.
HUNG_SECONDS = 3  # Before this, a second Ctrl-C is ignored, since it would lose the run's writes.


def wait_until(is_done: Callable[[], object], describe: Callable[[], str]) -> None:
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if 0 < settings.WAIT_TIMEOUT.value < waited:
            raise WaitError(
                f"gave up after {waited:.1f} s: {describe()}. If the work really takes this long, "
                "raise the setting WAIT_TIMEOUT."
            )
        if waited > HUNG_SECONDS:
            give_way_to_a_second_ctrl_c()
        if waited > SPIN_SECONDS:
            time.sleep(min(waited / 200, 0.01))
