"""Refuses a GPU in a forked child.

A fork copies a driver's locks and queues, but not its threads or its mappings of the device.
"""

from __future__ import annotations

import os

from weftgrad.errors import DeviceError


def refuse_forked_child(name: str, opened_in: int) -> None:
    """`opened_in` is the id of the process that opened the device or library called `name`."""
    if opened_in != os.getpid():
        raise DeviceError(
            f"{name} was opened before this process was forked, and cannot be used in it. "
            "Start processes with multiprocessing's 'spawn', or use the CPU in them."
        )
