"""`weftgrad devices`: which back ends are usable, and with `--check`, how each GPU fares."""

from __future__ import annotations

import argparse
import itertools
import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

from weftgrad.errors import DeviceError
from weftgrad.runtime.backend import AbsentError, Backend, SelfTesting
from weftgrad.runtime.cache import source_digest
from weftgrad.runtime.device import Device
from weftgrad.runtime.self_test import BUILDS_ON, KernelFamily, SelfTest, is_left_out

TESTED_KINDS = "CUDA", "AMD", "CL"


def installed_version() -> str:
    try:
        return version("weftgrad")
    except PackageNotFoundError:
        return "not installed: run from its source"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = "run the self-test on these GPUs, or on all, and print a report"
    parser.add_argument("--check", nargs="*", metavar="DEVICE", help=summary)


def main(options: argparse.Namespace) -> int:
    """With `--check`, the status is 1 if a card fails, or one that is named cannot be opened."""
    if options.check is None:
        for name, usable, detail in Device.survey():
            print(f"{name:8}{'usable' if usable else 'not usable':12}{detail}")
        return 0
    named = [Device.canonicalize(name) for name in options.check]
    print(f"weftgrad {installed_version()} (source {source_digest().hex()[:12]})")
    print(f"Python {platform.python_version()}, {platform.platform()}")
    has_failed = False
    for name, found in zip(named, map(_probe, named), strict=True) if named else _every_card():
        if isinstance(found, DeviceError):
            print(f"\n{name}: not usable: {found}")
            has_failed |= bool(named)
        elif isinstance(found, SelfTesting):
            print(f"\n{name}: {found.self_test.card}", flush=True)
            has_failed |= not _report(found.self_test)
        else:
            print(f"\n{name}: has no self-test")
    return int(has_failed)


def _probe(name: str) -> Backend | DeviceError:
    try:
        return Device.probe(name)
    except DeviceError as error:
        return error
    except (ImportError, OSError) as error:  # A library that is installed, but cannot be loaded.
        return AbsentError(error)


def _every_card() -> Iterator[tuple[str, Backend | DeviceError]]:
    for kind in TESTED_KINDS:
        yield kind, (last := _probe(kind))
        for index in itertools.count(1):
            if isinstance(last, AbsentError) or not isinstance(last, SelfTesting | DeviceError):
                break
            found = _probe(name := f"{kind}:{index}")
            if isinstance(found, AbsentError) or str(found) == str(last):  # The driver's own error.
                break
            yield name, (last := found)


def _report(test: SelfTest) -> bool:
    """Whether all that was tried has passed."""
    test.repeat()
    for family in test.families:
        if outcome := test.outcomes.get(family):
            verdict = f"FAILED: {outcome.problem}" if outcome.problem else "passed"
            print(f"  {family:22}{outcome.seconds:5.1f} s  {verdict}")
        else:
            why = "HOPPER is 0" if is_left_out(family) else f"it needs {BUILDS_ON[family]}"
            print(f"  {family:31}not tried: {why}")
    if test.outcomes[KernelFamily.PLAIN].problem:
        print(f"  {test.device} is refused.")
    return not any(outcome.problem for outcome in test.outcomes.values())
