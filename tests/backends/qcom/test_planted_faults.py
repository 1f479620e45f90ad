"""Each test breaks the driver in one way, which the model must catch."""

import gc
from contextlib import contextmanager

import pytest
from adreno_model import NUMBERS, adreno, doubled

from weftgrad import Device, Tensor
from weftgrad.backends.qcom import launch, packets, queues, ring
from weftgrad.backends.qcom.packets import Stream
from weftgrad.errors import DeviceError


@contextmanager
def caught(fault):
    with adreno(fault) as model, pytest.raises(DeviceError, match="the GPU faulted"):
        yield model


@pytest.mark.parametrize(
    ("left_out", "fault"),
    [
        ("write_back", "missing flush"),
        ("invalidate", "missing invalidation"),
        ("barrier", "missing invalidation"),
        ("wait_for_idle", "a running kernel's state is changed"),
        ("signal", "hang: it waits for 1"),
        ("load", "not loaded: the code"),
    ],
)
def test_a_missing_packet(monkeypatch, left_out, fault):
    monkeypatch.setattr(Stream, left_out, lambda *_: None)
    with caught(fault):
        doubled(2, doubled(2)).numpy()


def test_no_invalidation_after_the_host_has_written(monkeypatch):
    monkeypatch.setattr(Stream, "invalidate", lambda *_: None)
    with caught("missing invalidation"):
        doubled(1).numpy()  # Its input's block is kept, and filled again with other numbers.
        doubled(1, Tensor(NUMBERS + 1).realize()).numpy()


@pytest.mark.parametrize(
    ("header", "bit"),
    [("write_header", 27), ("write_header", 7), ("command_header", 23), ("command_header", 15)],
)
def test_a_bad_parity_bit(monkeypatch, header, bit):
    right = getattr(packets, header)
    monkeypatch.setattr(packets, header, lambda *fields: right(*fields) ^ 1 << bit)
    with caught(f"bad parity in bit {bit}"):
        doubled(2).numpy()


def test_a_buffer_that_is_freed_while_it_is_in_use(monkeypatch):
    with caught("page fault: nothing is mapped"):
        result = doubled()
        gc.collect()
        Device["QCOM"].allocator.free_cache()
        with monkeypatch.context() as patch:
            patch.setattr(ring.Ring, "drain", lambda _: None)
            Device["QCOM"].allocator.raw.wait()
        result.numpy()


def test_a_ring_that_overwrites_work_in_flight(monkeypatch):
    monkeypatch.setattr(ring, "RING_BYTES", 16 << 10)
    with caught("overwritten while they were in flight"):
        with monkeypatch.context() as patch:
            patch.setattr(ring.Ring, "_finish", lambda *_: None)
            result = doubled(20)
        result.numpy()


def test_a_stack_that_does_not_grow(monkeypatch):
    grow = queues.AdrenoQueues.grow_stack
    monkeypatch.setattr(queues.AdrenoQueues, "grow_stack", lambda self, _: grow(self, 1 << 20))
    with caught("overrun an object") as model:
        model.compiler.overrides = {"private": 512}
        doubled(2).numpy()


def test_a_wrong_count_of_groups(monkeypatch):
    monkeypatch.setattr(queues, "grid_of", lambda tasks, size: launch.grid_of(tasks + 1, size))
    with caught("[2, 1, 1] groups, for 1 tasks"):
        doubled().numpy()
