"""Runs the cases of some families on one device, and tells its parent how each family fares."""

from __future__ import annotations

import json
import os
import sys
import time
from typing import NoReturn

import numpy as np

from weftgrad.lazy import realize
from weftgrad.runtime.backend import SelfTesting
from weftgrad.runtime.device import Device
from weftgrad.runtime.self_test import KernelFamily, Outcome, SelfTest
from weftgrad.self_test.cases import CASES, Case
from weftgrad.support.settings import Context
from weftgrad.support.supervising import send
from weftgrad.tensor import Tensor

MOST_SHOWN = 600  # Characters of an error, which may hold a compiler's whole log.


def main() -> NoReturn:
    task = json.loads(sys.argv[1])
    passed, families = ([*map(KernelFamily, task[name])] for name in ("passed", "try"))
    cases = [case for family in families for case in CASES[family]]
    for family in families:
        start, stage, is_lasting = time.perf_counter(), "opening it", False
        try:
            _open(task["device"], task["key"]).assume(passed := [*passed, family])
            for case in CASES[family]:
                send(case=case.name, progress=(cases.index(case), len(cases)))
                stage, is_lasting = f"in the case '{case.name}'", True
                with Context(DEV=task["device"]):
                    check(case)
        except Exception as error:
            problem = f"{stage}, {' '.join(str(error).split())[:MOST_SHOWN] or repr(error)}"
            is_lasting &= not isinstance(error, MemoryError)
            seconds = time.perf_counter() - start
            send(outcome=Outcome(problem.rstrip("."), seconds, is_lasting))
            break
        send(outcome=Outcome("", time.perf_counter() - start))
    os._exit(0)  # A driver's own clean-up would wait for a kernel that hangs.


def _open(device: str, key: str) -> SelfTest:
    backend = Device[device]
    if not isinstance(backend, SelfTesting) or backend.self_test.key != key:
        raise RuntimeError(f"a new process finds {backend.describe()} in its place")
    return backend.self_test


def check(case: Case) -> None:
    """On the default device. Raises unless each result is NumPy's, within the case's tolerance."""
    realize.families.clear()  # Or it might get an earlier case's kernels, made general.
    pairs = case.make(np.random.default_rng(0))
    Tensor.realize(*(ours for ours, _ in pairs))  # Together, so that they compile side by side.
    for number, (ours, wanted) in enumerate(pairs, 1):
        got, largest = ours.numpy(), float(np.abs(wanted).max())
        allowed = case.tolerance * largest if wanted.dtype.kind in "fc" else 0
        if got.shape != wanted.shape:
            raise AssertionError(f"result {number} has the shape {got.shape}, not {wanted.shape}")
        if (wrong := np.argwhere(~(np.abs(got - wanted) <= allowed))).size:  # So is a NaN.
            first = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong)} of the {got.size} values of result {number} are wrong: "
                f"at {first} it has {got[first]:g}, and the CPU {wanted[first]:g}"
            )
