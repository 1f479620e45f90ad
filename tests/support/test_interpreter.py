"""Python's settings are changed only for as long as some thread does long work."""

import gc
import sys

import pytest

from weftgrad.support.interpreter import tuned_for_long_work


def tuning():
    return round(sys.getswitchinterval(), 6), gc.get_threshold()


@pytest.fixture(autouse=True)
def restored():
    interval, thresholds = tuning()
    yield
    sys.setswitchinterval(interval)
    gc.set_threshold(*thresholds)


def test_the_last_block_to_end_restores_them():
    before, first, second = tuning(), tuned_for_long_work(), tuned_for_long_work()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert tuning()[0] < before[0]
    assert tuning()[1] > before[1]
    second.__exit__(None, None, None)
    assert tuning() == before


def test_what_the_program_sets_meanwhile_is_kept():
    with tuned_for_long_work():
        sys.setswitchinterval(0.25)
        gc.set_threshold(11, 12, 13)
    assert tuning() == (0.25, (11, 12, 13))


def test_a_collector_that_is_off_stays_off():
    gc.set_threshold(0)
    with tuned_for_long_work():
        assert gc.get_threshold()[0] == 0
