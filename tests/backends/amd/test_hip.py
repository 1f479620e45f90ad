"""The HIP back end, against a fake library. None of this has run on a card."""

import gc
import os
import struct
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from fake_hip import KERNEL_MILLISECONDS, Card, FakeHip, fake_hip, lifted
from kernel_support import parsed, run_in_place
from runtimes import needs_fork
from support import check

from weftgrad import Context, Device, Tensor
from weftgrad.backends.amd.hip import library
from weftgrad.backends.amd.hip.backend import HipBackend
from weftgrad.codegen.passes import Options
from weftgrad.errors import DeviceError, WaitError
from weftgrad.lazy import plans
from weftgrad.runtime import profile

NUMBERS = np.arange(100, dtype=np.float32)


def doubled(device="AMD"):
    return (Tensor(NUMBERS, device=device) * 2).realize()


@pytest.mark.parametrize("major", [5, 6, 7])
def test_the_card_is_read_from_either_layout(major):
    with fake_hip(Card("gfx942:sramecc+:xnack-", 5 << 32), major=major):
        text, target = Device["AMD"].describe(), Device["AMD"].target
    assert text.startswith(f"Fake Radeon, 4 multiprocessors, 20480 MiB, HIP {major}.3, LLVM")
    assert text.endswith("gfx942") and (target.cores, target.threads.warp) == (4, 64)


@pytest.mark.parametrize(
    ("cards", "index", "message"),
    [
        ([], 0, "no AMD: the number of cards is 0"),
        ([Card()], 1, "no AMD:1: the number of cards is 1"),
        ([Card(), Card("gfx90a:xnack-")], 1, r"AMD:1 \(Fake Radeon\) is gfx90a, .* for gfx1100"),
    ],
)
def test_a_card_that_cannot_be_used_is_refused(cards, index, message):
    with fake_hip(*cards), pytest.raises(DeviceError, match=message):
        HipBackend(index)


def test_a_missing_library_or_symbol_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "NAMES", [str(tmp_path / "libamdhip64.so")])
    with pytest.raises(DeviceError, match="cannot load ROCm's libamdhip64"):
        library.find_library()
    fake = FakeHip()
    del fake.library.hipStreamQuery
    with pytest.raises(DeviceError, match="lacks hipStreamQuery"):
        library.Hip(fake.library)


def test_copies_keep_their_order_and_their_cards():
    with fake_hip(Card(), Card("gfx942"), Card("gfx1201")) as fake:
        fake.current = 2  # As another library may have left it.
        allocator, read = Device["AMD"].allocator, bytearray(5)
        first, second = allocator.from_host(memoryview(b"hello")), allocator.allocate(5)
        allocator.raw.copy(source=first.address, to=second.address, nbytes=5)
        allocator.raw.upload(source=memoryview(b"later"), to=first.address)
        second.read_into(memoryview(read))
        assert read == b"hello"
        check(Tensor(NUMBERS).realize().to("AMD:1").realize().to("AMD:2"), NUMBERS)
        check(Tensor(NUMBERS[:0]).realize(), NUMBERS[:0])
        doubled("AMD:1"), doubled()
        assert [card for card, _, _ in fake.launches] == [1, 0] and fake.current == 2


def test_a_launch_passes_addresses_and_then_variables_and_skips_an_empty_grid():
    kernel = parsed(
        "x: int64[9], n: int[0, 9], k: int[-9, 9]", "t: grid[n]\nx[t] = value(k, int64)"
    )
    with fake_hip(Card()) as fake:
        for n in (0, 7, 3):
            arguments = {"x": np.zeros(9, np.int64), "n": n, "k": -5}
            run_in_place(Device["AMD"], kernel, Options(), arguments)
        seen = [(grid, struct.unpack("<8xqq", words)) for _, grid, words in fake.launches]
        assert seen == [((7, 1, 1), (7, -5)), ((3, 1, 1), (3, -5))]
        assert fake.calls["hipModuleLoadData"] == 1


def test_what_the_library_is_given_computes_the_right_values():
    with fake_hip(Card(), Card("gfx942"), run=lifted):
        rows = doubled().to("AMD:1").reshape(4, 25)
        check(rows.sum(1), (NUMBERS * 2).reshape(4, 25).sum(1))


def test_kept_memory_makes_room_and_a_full_card_raises_memory_error():
    with fake_hip(Card(total_bytes=1 << 20)) as fake:
        allocator = Device["AMD"].allocator
        allocator.allocate(400 << 10)
        held = allocator.allocate(800 << 10)
        assert list(fake.card.blocks) == [held.address]
        for nbytes in (400 << 10, 2**64 + 64):
            with pytest.raises(MemoryError, match="on AMD"):
                allocator.allocate(nbytes)
        assert fake.last_error == 0


def test_what_is_dropped_is_freed_after_the_work_that_uses_it():
    with fake_hip(Card()) as fake:
        with Context(PROFILE=1):
            doubled()
        doubled()
        plans._plans.clear()
        Device["AMD"].queues._functions.clear()
        gc.collect()
        Device["AMD"].allocator.free_cache()
        assert fake.card.queued and fake.held("module") and fake.card.blocks
        Device["AMD"].synchronize()
        assert not (fake.held("module") or fake.held("event") or fake.card.blocks)


def test_an_image_is_held_until_its_module_is_unloaded():
    with fake_hip(Card()):
        doubled()
        stream = Device["AMD"].queues
        program = next(iter(stream._functions._entries.values())).program
        image = bytes(bytearray(program.code.image))
        references = sys.getrefcount(image)
        stream.function(replace(program, key="another", code=replace(program.code, image=image)))
        stream._functions.clear()
        assert sys.getrefcount(image) == references + 1
        Device["AMD"].synchronize()
        assert sys.getrefcount(image) == references


def test_kernels_are_timed_by_the_card(monkeypatch):
    monkeypatch.setattr(profile, "events", [])
    with fake_hip(Card()), Context(PROFILE=1):
        doubled()
    (event,) = (event for event in profile.events if event.queue == "compute")
    assert event.end - event.start == pytest.approx(KERNEL_MILLISECONDS / 1000, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("hipModuleLoadData", 200, r"for map_100 failed with hipErrorInvalidImage \(200\)"),
        ("hipModuleLaunchKernel", 1, "for map_100 failed with hipErrorInvalidValue"),
        ("hipStreamQuery", 700, r"for AMD \(last kernel: map_100\) failed with hipErrorIllegal"),
    ],
)
def test_an_error_names_the_call_and_the_kernel(name, status, message):
    with fake_hip(Card()) as fake:
        x = Tensor(NUMBERS).realize()
        fake.failing[name] = status
        with pytest.raises(DeviceError, match=f"{name} {message}"):
            (x * 2).numpy()


def test_a_wait_gives_up():
    with fake_hip(Card()) as fake:
        x, fake.is_stuck = doubled(), True
        with Context(WAIT_TIMEOUT=0.01), pytest.raises(WaitError, match=r"map_100\) is still busy"):
            x.numpy()


@needs_fork
def test_a_forked_child_gets_an_error_and_makes_no_call():
    with fake_hip(Card(), Card()) as fake:
        x = doubled()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
            child = os.fork()
        if not child:
            try:
                fake.calls.clear()
                for use in (x.numpy, doubled, (x * 2).realize, lambda: HipBackend(1)):
                    with pytest.raises(DeviceError, match="forked"):
                        use()
                os._exit(len(fake.calls))
            finally:
                os._exit(99)
        assert os.waitpid(child, 0)[1] == 0
