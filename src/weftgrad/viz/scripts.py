"""Runs a user's script under a recording, and has the report written however the script ends."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import ModuleType
from typing import TextIO

from weftgrad.errors import WeftgradError
from weftgrad.ir import watching
from weftgrad.support.extras import require
from weftgrad.viz.page import write_page
from weftgrad.viz.recording import Recording

DEFAULT_PAGE = "weftgrad-viz.html"


def start() -> Recording:
    if not isinstance(watching.watcher, Recording):  # VIZ=1 may have started one.
        Recording().listen()
    assert isinstance(watching.watcher, Recording)
    return watching.watcher


def check_script(script: str) -> None:
    if not os.path.isfile(script):
        raise WeftgradError(f"cannot run {script}: there is no such file")


def destination(path: str, sources: Mapping[str, str] | None = None) -> Path:
    """Checked before the work, which may take long or change the folder.

    `sources` are the files that the work reads, each with what it is.
    """
    whole = Path(path).absolute()
    if whole.is_dir() or not os.access(whole.parent, os.W_OK | os.X_OK):
        raise WeftgradError(
            f"cannot write {path}: it is a folder, or not in one that can be written"
        )
    for source, what in (sources or {}).items():
        if whole.exists() and os.path.exists(source) and whole.samefile(source):
            raise WeftgradError(f"cannot write {path}: it is {what} itself")
    return whole


def run(script: str, arguments: Sequence[str], report: Callable[[], None]) -> int:
    """As `python script.py` would, and then `report`. Gives the script's exit status."""
    process = os.getpid()
    with _own_copy(sys.stdout) as out, _own_copy(sys.stderr) as errors:
        status = _run_main_thread(script, arguments)
        try:  # What Python does next. Merely joining would wait for ever for a pool's idle threads.
            threading._shutdown()  # type: ignore[attr-defined]
        except KeyboardInterrupt:
            status = 130
        if os.getpid() == process:  # A forked child that exits comes back here too.
            with suppress(AttributeError, ValueError, OSError):
                sys.stdout.flush()
            with redirect_stdout(out), redirect_stderr(errors):
                report()
    return status


def _own_copy(stream: TextIO | None) -> TextIO:
    """A script may replace, detach or close the standard streams."""
    if stream is None:
        return open(os.devnull, "w", encoding="utf-8")
    return open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors=stream.errors)


def _run_main_thread(script: str, arguments: Sequence[str]) -> int:
    whole = os.path.abspath(script)
    sys.argv, sys.path[0] = [script, *arguments], os.path.dirname(os.path.realpath(script))
    # `runpy` would put the old module back at the end, while the script's threads still need this.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = whole
    try:
        exec(compile(Path(whole).read_bytes(), whole, "exec", dont_inherit=True), vars(main))
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        with suppress(ValueError):  # The script has closed it.
            print(exit.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != whole:
            trace = trace.tb_next
        with suppress(ValueError):
            traceback.print_exception(type(error), error, trace)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def finish_page(recording: Recording, title: str, path: Path) -> None:
    write_page(recording, title, path)
    print(f"wrote {path}", file=sys.stderr)


def watch_this_process() -> None:
    """For VIZ=1."""
    require("pygraphviz", "viz")
    recording, path, process = start(), destination(DEFAULT_PAGE), os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() == process and recording.compilations:  # Not in a worker that loads data.
            finish_page(recording, os.path.basename(sys.argv[0]), path)
