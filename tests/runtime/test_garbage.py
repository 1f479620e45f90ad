"""Deferred freeing, which all back ends with a driver share."""

import sys

import pytest

from weftgrad.runtime.garbage import Garbage


class Owner:
    pass


def test_dropping_an_owner_runs_no_python_code():
    """Python would discard a KeyboardInterrupt raised in it."""
    garbage, events = Garbage(), []
    garbage.release_with(owner := Owner(), lambda: None)
    sys.setprofile(lambda frame, event, _: events.append(event))
    del owner
    sys.setprofile(None)
    assert garbage and "call" not in events


def test_what_dies_during_the_wait_is_left_for_the_next():
    garbage, owners, freed = Garbage(), [Owner(), Owner()], []
    for owner, name in ((0, "early"), (1, "late"), (1, "late too")):
        garbage.release_with(owners[owner], lambda name=name: freed.append(name))
    del owners[0]
    garbage.collect(owners.clear)
    assert freed == ["early"]
    garbage.collect()
    assert sorted(freed) == ["early", "late", "late too"] and not garbage


def test_each_is_released_once_if_one_fails_or_two_collect():
    garbage, freed = Garbage(), []
    garbage.release_with(Owner(), lambda: 1 / 0)
    garbage.release_with(Owner(), lambda: freed.append(1))
    with pytest.raises(ZeroDivisionError):
        garbage.collect()
    garbage.collect(garbage.collect)
    assert freed == [1] and not garbage
