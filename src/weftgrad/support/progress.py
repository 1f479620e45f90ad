"""A progress bar for a compile that has taken over a second. It shows only on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")
PATIENCE = 1.0  # Seconds.
_FORMAT = "weftgrad: {desc} {percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt}"


class _Progress(threading.local):
    """That of this thread's compile."""

    due: float | None = None  # When a bar is to appear.
    bar: Any = None
    stage = ""


_progress = _Progress()


@contextmanager
def shown_if_slow() -> Iterator[None]:
    """Within it, `report` and `counted` may show a bar. Its line is cleared at the end."""
    is_terminal = False
    with suppress(AttributeError, ValueError):  # It may be None, or closed.
        is_terminal = sys.stderr.isatty()
    if not is_terminal or _progress.due is not None:
        yield
        return
    _progress.due = time.monotonic() + PATIENCE
    try:
        yield
    finally:
        bar, _progress.bar, _progress.due = _progress.bar, None, None
        if bar is not None:
            bar.close()


def report(stage: str, done: int, total: int) -> None:
    if (due := _progress.due) is None or time.monotonic() < due:
        return
    if (bar := _progress.bar) is None:
        bar = _progress.bar = _new_bar(stage, done, total)
    elif stage != _progress.stage or done < bar.n:
        bar.desc, bar.total, bar.n, bar.last_print_n = stage, total, done, done
        bar.refresh()
    _progress.stage = stage
    bar.update(done - bar.n)


def counted(stage: str, items: Collection[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item


def _new_bar(stage: str, done: int, total: int) -> Any:
    import shutil  # Both are slow to import, and seldom needed.

    from tqdm import tqdm

    unmonitored = type("Bar", (tqdm,), {"monitor_interval": 0})  # That thread would never end.
    columns, rows = shutil.get_terminal_size()  # tqdm shows nothing on one that reports 0 by 0.
    options = {"leave": False, "miniters": 1, "ncols": columns, "nrows": rows}
    return unmonitored(desc=stage, initial=done, total=total, bar_format=_FORMAT, **options)
