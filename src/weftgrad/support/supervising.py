"""Runs Python in a child process that may crash or hang, and gives the messages that it sent."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Message = dict[str, Any]
MARK = "weftgrad's message: "  # Starts the line of each. Libraries print things too.
POLL_SECONDS = 0.2


class Ending(NamedTuple):
    status: int | None  # As `subprocess` gives it. None if it hung, and was killed.
    messages: list[Message]
    last_words: str  # What it printed after its last message, on one line.


def send(**message: Any) -> None:
    """For the child."""
    print(f"\n{MARK}{json.dumps(message)}", flush=True)  # A library may have left a line open.


def supervise(
    source: str,
    argument: str,
    environment: Mapping[str, str],
    most_quiet: float,
    watch: Callable[[list[Message]], None],
) -> Ending:
    """The child imports what this process would, and may go `most_quiet` seconds with no message.

    `watch` is shown the messages so far, again and again. Raises OSError if it cannot start.
    """
    if not sys.executable or getattr(sys, "frozen", False):  # That would start the program again.
        raise OSError("there is no Python to run it in")
    path = os.pathsep.join(x for x in sys.path if isinstance(x, str))
    with tempfile.TemporaryDirectory(prefix="weftgrad-", ignore_cleanup_errors=True) as folder:
        with (log := Path(folder, "log")).open("ab") as file:  # A pipe could fill, and block.
            child = subprocess.Popen(
                [sys.executable, "-P", "-Wignore", "-c", source, argument],
                env={**environment, "PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        try:
            # It counts polls and reads no clock, so time spent suspended is not taken for a hang.
            count, quiet = 0, 0.0
            while (status := _wait(child, POLL_SECONDS)) is None and quiet < most_quiet:
                watch(messages := _read(log)[0])
                count, quiet = len(messages), quiet * (len(messages) == count) + POLL_SECONDS
        finally:
            child.kill()
            _wait(child, 5)  # One that is stuck in a driver may never end.
        return Ending(status, *_read(log))


def _wait(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return child.wait(seconds)
    return None


def _read(log: Path) -> tuple[list[Message], str]:
    *lines, unfinished = log.read_text("utf-8", errors="replace").split("\n")
    last = max((i for i, line in enumerate(lines) if line.startswith(MARK)), default=-1)
    messages = [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
    return messages, " ".join(" ".join([*lines[last + 1 :], unfinished]).split())
