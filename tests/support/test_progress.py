"""A slow compile shows a bar on a terminal, and nowhere else."""

import io
import sys
import threading

import pytest
from support import normal, stored

from weftgrad import Context
from weftgrad.lazy import plans, realize
from weftgrad.lazy.families import Families
from weftgrad.runtime import programs
from weftgrad.runtime.cache import Recent
from weftgrad.support import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written_by_a_compile(stream, patience, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr(plans, "_plans", Recent(8))
    monkeypatch.setattr(programs, "_programs", Recent(8))
    monkeypatch.setattr(realize, "families", Families())
    with Context(CACHELEVEL=0):
        stored(normal(4, 5)).exp().sum(0).realize()
    return stream and stream.getvalue()


def last_line(text):
    """As a terminal shows it."""
    line = ""
    for part in text.split("\r"):
        line = part + line[len(part) :]
    return line.strip()


def test_each_stage_is_shown_and_nothing_is_left(monkeypatch):
    threads = {thread.name for thread in threading.enumerate()}
    text = written_by_a_compile(Terminal(), 0, monkeypatch)
    for stage in ("optimising the graph", "writing kernels", "compiling kernels"):
        assert f"weftgrad: {stage}" in text
    assert "\n" not in text
    assert last_line(text) == ""
    started = {thread.name for thread in threading.enumerate()} - threads
    assert all(name.startswith("weftgrad-worker") for name in started)


def test_an_interrupt_clears_the_line_too(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(programs, "lower", interrupt)
    with pytest.raises(KeyboardInterrupt):
        written_by_a_compile(terminal := Terminal(), 0, monkeypatch)
    assert terminal.getvalue()
    assert last_line(terminal.getvalue()) == ""


@pytest.mark.parametrize(("stream", "patience"), [(Terminal(), 1e9), (io.StringIO(), 0), (None, 0)])
def test_nothing_is_shown_if_it_is_quick_or_there_is_no_terminal(stream, patience, monkeypatch):
    assert not written_by_a_compile(stream, patience, monkeypatch)
