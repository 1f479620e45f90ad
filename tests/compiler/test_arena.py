import itertools
import random

import pytest
import torch
from support import against_torch, normal

from weftgrad.compiler.arena import ALIGNMENT, pack, share_regions
from weftgrad.ir.index import Var, evaluate
from weftgrad.runtime.buffer import Arena


@pytest.mark.parametrize(("unit", "slack"), [(1, 1.25), (1 << 20, 1.02)])
def test_temporaries_that_live_together_never_overlap(unit, slack):
    rng, arenas, peaks = random.Random(0), 0, 0
    for _ in range(300):
        sizes = {
            i: unit * rng.choice([0, 1, 64, 100, 640, 4096, 5000])
            for i in range(rng.randint(1, 25))
        }
        uses = [[] for _ in range(20)]
        for item in sizes:
            first = rng.randrange(20)
            for step in (first, min(first + rng.randrange(6), 19)):
                uses[step].append(item)
        offsets, arena = pack(uses, sizes)
        assert all(offsets[i] % ALIGNMENT == 0 and offsets[i] + sizes[i] <= arena for i in sizes)
        peak = 0
        for step in range(20):
            live = set().union(*uses[: step + 1]) & set().union(*uses[step:])
            spans = sorted((offsets[i], offsets[i] + sizes[i]) for i in live)
            assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
            peak = max(peak, sum(sizes[i] for i in live))
        arenas, peaks = arenas + arena, peaks + peak
    assert arenas < slack * peaks  # No packing can do with less than the peak.


def test_a_chain_needs_two_buffers():
    uses = [[i, i + 1] for i in range(100)]
    assert pack(uses, dict.fromkeys(range(101), 1024))[1] == 2048


def test_neighbouring_gaps_merge():
    uses = [["a", "b", "c", "kept"], ["b"], ["large", "kept"]]
    offsets, arena = pack(uses, {"a": 128, "b": 128, "c": 128, "kept": 64, "large": 384})
    assert (offsets["large"], arena) == (0, 448)


def test_a_gap_at_the_end_is_grown():
    assert pack([["small"], ["large"]], {"small": 64, "large": 640})[1] == 640


def test_no_temporaries_need_no_arena():
    assert pack([[], []], {}) == ({}, 0)


def test_the_windows_of_a_convolution_are_not_copied_out(monkeypatch):
    """With two channels in, the gradient of the image reads the windows as vectors."""
    sizes, reserve = [], Arena.reserve
    monkeypatch.setattr(Arena, "reserve", lambda self, n: (sizes.append(n), reserve(self, n)))
    against_torch(
        lambda x, w: x.conv2d(w, padding=1),
        lambda x, w: torch.conv2d(x, w, padding=1),
        normal(64, 2, 17, 7),
        normal(64, 2, 17, 7, seed=1),
    )
    assert 0 < max(sizes) < 32 << 20


def test_symbolic_temporaries_take_turns_in_regions_that_fit_the_largest():
    n = Var("n", 1, 1000, 64)
    sizes = {"a": 4 * n, "b": 8 * n, "c": n * n}
    regions, rooms = share_regions([["a"], ["a", "b"], ["b", "c"]], sizes)
    assert regions["a"] == regions["c"] != regions["b"]
    assert [evaluate(rooms[regions["a"]], {n: value}) for value in (2, 10)] == [8, 100]
