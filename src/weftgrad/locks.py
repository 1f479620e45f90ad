"""Locks that a forked child can use."""

from __future__ import annotations

import os
import threading


def fork_safe_lock() -> threading.RLock:
    """Forking waits for it, so that a child never inherits what another thread had half done.

    Locks are taken in the reverse order of their making. So make one at import, and while it is
    held, take only those of the modules that this one imports.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
