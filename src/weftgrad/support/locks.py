"""Locks that a forked child can use, whatever other threads were doing at the fork."""

from __future__ import annotations

import os
import threading


def lock_that_delays_forks() -> threading.RLock:
    """So that a child never inherits what is half done. With two such, a fork could deadlock."""
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def lock_that_forks_reset() -> threading.RLock:
    """For bookkeeping that stays usable if it is cut short. `logging` resets its locks this way."""
    lock = threading.RLock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
