"""The viewer's history of memory."""

import time

import numpy as np
import pytest
from support import normal
from viewing import Page, needs_graphviz, recorded

from weftgrad import GlobalCounters, Tensor
from weftgrad.viz import memory, timing

MB = 1 << 20


def held_at(usage, moment):
    return [nbytes for at, nbytes in usage.samples if at <= moment][-1]


def test_a_tensor_counts_from_its_allocation_until_it_is_dropped():
    with recorded() as recording:
        x = Tensor(np.zeros(MB, np.uint8)).realize()
        before = time.perf_counter()
        del x
        after = time.perf_counter()
    usage = recording.memory.devices["CPU"]
    assert (held_at(usage, before), held_at(usage, after)) == (MB, 0)


@needs_graphviz
@pytest.mark.slow
def test_the_peak_is_that_of_the_counters_and_has_its_time_and_its_makers(tmp_path):
    GlobalCounters.reset()
    older = GlobalCounters.mem_used_per_device["CPU:3"]
    with recorded() as recording:
        x = Tensor(normal(512, 512), "CPU:3").realize()
        kept = x.exp().cat(x).contiguous()
        kept.realize()
        start = time.perf_counter()
        wide = x.repeat(4, 1).sin().contiguous()
        wide.sum(0).sum().item()
        end = time.perf_counter()
        (x + 1).realize()
    page = Page.of(recording, tmp_path)
    (usage,) = (x for x in page.memory["devices"] if x["device"] == "CPU:3")
    moment, peak = usage["peak"]
    assert peak == GlobalCounters.mem_peak_per_device["CPU:3"] - older
    assert start < recording.start + moment < end
    assert sum(row["bytes"] for row in usage["held"]) == peak
    first, *others = usage["held"]
    largest = first["parts"][0] if first["parts"] else first
    assert [(page.line(x).split()[0], x["bytes"] // MB) for x in (largest, *others[:2])] == [
        ("wide", 4),
        ("kept", 2),
        ("x", 1),
    ]


@needs_graphviz
@pytest.mark.slow
def test_what_runs_after_the_timeline_is_full_still_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "MOST_EVENTS", 10)
    with recorded() as recording:
        x = Tensor(normal(8))
        for _ in range(50):
            x = x.abs().realize()
        Tensor(np.zeros(MB, np.uint8)).realize()
    page = Page.of(recording, tmp_path)
    (site,), (plan,), (track,) = page.sites, page.plans, page.timeline["tracks"]
    assert (site["runs"], len(track["events"]), page.timeline["leftOut"]) == (50, 10, 40)
    assert plan["typicalRun"] in [event[1:] for event in track["events"]]
    assert page.memory["devices"][0]["peak"][1] == MB + 32


def test_a_long_history_is_thinned_but_keeps_its_extremes(monkeypatch):
    monkeypatch.setattr(memory, "MOST_SAMPLES", 80)
    usage = memory.Usage()
    usage.change(0, 5, None)
    for step in range(1, 1000):
        usage.change(step, size := 99 if step == 300 else 1, None)
        usage.change(step + 0.5, -size, None)
    assert len(usage.samples) <= 80 and usage.samples == sorted(usage.samples)
    assert usage.peak == (300, 104) and {(0, 5), (300, 104), (999.5, 5)} <= {*usage.samples}
