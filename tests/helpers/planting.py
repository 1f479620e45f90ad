"""Runs in the self-test's child process, first: gives it a fake card, and plants faults."""

import ctypes
import os
import re
import time
from pathlib import Path

from weftgrad.runtime.self_test import KernelFamily
from weftgrad.self_test.cases import CASES

_entered = []  # Or the fakes would be collected, and closed.


def few_cases():
    """One quick case of each family."""
    quick = {KernelFamily.PLAIN: "indexing", KernelFamily.MATRIX: "bfloat16 product"}
    for family, cases in CASES.items():
        cases[:] = [x for x in cases if x.name == quick.get(family, cases[-1].name)]


def cuda():
    from cuda_support import fake_driver
    from fake_cuda import Card

    _entered.append(fake_driver(Card(90, most_shared_bytes=227 << 10)))
    return _entered[-1].__enter__()


def hip():
    from fake_hip import Card, fake_hip, lifted

    _entered.append(fake_hip(Card(), run=lifted))
    return _entered[-1].__enter__()


def rewrite(module, old, new):
    """Changes the source of every kernel that the module's `render` gives."""
    render = module.render
    module.render = lambda *x, **options: render(*x, **options).replace(old, new)


def on_launch(driver, word, action):
    """Calls `action` with the card, in place of a kernel whose source has the word."""
    execute = driver.execute

    def planted(launch):
        source = driver.find(launch.function, "function").source
        return action(driver.card) if word in source else execute(launch)

    driver.execute = planted


def note_instructions(driver):
    """Writes a line for each launch: its kernel's first word, and the best instruction in it."""
    execute = driver.execute

    def noting(launch):
        source = driver.find(launch.function, "function").source
        best = next((x for x in ("wgmma", "async_copy", "mma_16") if x in source), "none")
        with Path(os.environ["XDG_CACHE_HOME"], "launches").open("a") as file:
            print(re.search(r" kernel_([a-z]+)", source)[1], best, file=file)
        execute(launch)

    driver.execute = noting


def crash(_):
    ctypes.string_at(8)


def hang_the_card(card):
    card.is_stuck = True


def hang_the_driver(_):
    Path(os.environ["XDG_CACHE_HOME"], "hanging").touch()
    time.sleep(600)
