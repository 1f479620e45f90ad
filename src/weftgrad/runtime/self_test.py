"""Decides which families of kernels a card may run, by trying each in a child process.

A kernel that hangs, or a driver that crashes, then costs that process and not the user's. The child
is `weftgrad/self_test/`. It stops at its first failure, which may have ruined its context, and a
new one takes the families that do not build on that one. The outcomes are kept in the disk cache.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from weftgrad.errors import DeviceError, DeviceWarning
from weftgrad.runtime import cache
from weftgrad.support import progress, settings, system
from weftgrad.support.supervising import Ending, Message, supervise

CHILD = "from weftgrad.self_test.child import main; main()"
CASE_SECONDS = 60.0  # For the child's start, and for each case with its compiles.
WAIT_SECONDS = 20.0  # For the device alone. A barrier's trap comes sooner.
MOST_SHOWN = 400  # Characters of what a child printed before it died.


class KernelFamily(StrEnum):
    """Each comes after the one that it builds on."""

    PLAIN = "plain kernels"
    GRAPHS = "CUDA graphs"
    IMAGES = "images"
    MATRIX = "matrix instructions"
    ASYNC_COPIES = "asynchronous copies"
    WARPGROUP_PRODUCTS = "warpgroup products"
    WARPGROUP_ATTENTION = "warpgroup attention"


# A family is tried only if this one has passed.
BUILDS_ON = {
    KernelFamily.GRAPHS: KernelFamily.PLAIN,
    KernelFamily.IMAGES: KernelFamily.PLAIN,
    KernelFamily.MATRIX: KernelFamily.PLAIN,
    KernelFamily.ASYNC_COPIES: KernelFamily.MATRIX,
    KernelFamily.WARPGROUP_PRODUCTS: KernelFamily.ASYNC_COPIES,
    KernelFamily.WARPGROUP_ATTENTION: KernelFamily.WARPGROUP_PRODUCTS,
}
# Those that the setting HOPPER overrides.
OF_HOPPER = (
    KernelFamily.ASYNC_COPIES,
    KernelFamily.WARPGROUP_PRODUCTS,
    KernelFamily.WARPGROUP_ATTENTION,
)


class Outcome(NamedTuple):
    """Of one family."""

    problem: str  # Empty if it passed.
    seconds: float
    is_lasting: bool = True  # False if the card is not to blame, as when it was full.


class SelfTest:
    """That of one card. A back end asks it, before it offers a family to the compiler."""

    def __init__(
        self, device: str, card: str, families: Iterable[KernelFamily], serial: str = ""
    ) -> None:
        """`card` names the model, driver and compiler. A `serial` tells it from its twins."""
        self.device, self.card = device, card
        self.key = cache.make_key("self-test", card, serial or device)
        self.families = sorted({KernelFamily.PLAIN, *families}, key=list(KernelFamily).index)
        self.outcomes: dict[KernelFamily, Outcome] = {}
        self._assumed: set[KernelFamily] | None = None
        self._named: set[KernelFamily] = set()

    def assume(self, families: Iterable[KernelFamily]) -> None:
        """From now on these are allowed, and no others, without a test."""
        self._assumed = set(families)

    def admit(self) -> None:
        """Tests what the settings call for, unless that is done. Raises to refuse the card."""
        if not settings.SELF_TEST:
            self.assume(x for x in self.families if x not in OF_HOPPER)
            return
        stored = cache.load(self.key) or {}
        self.outcomes = {KernelFamily(name): Outcome(*rest) for name, rest in stored.items()}
        self._run(self._wanted())
        if self.outcomes[KernelFamily.PLAIN].problem:
            raise DeviceError(self._failure(KernelFamily.PLAIN, "SELF_TEST=0 would use it anyway"))

    def repeat(self) -> None:
        """Tests again, whatever was found before."""
        self.outcomes = {}
        self._run([x for x in self.families if not is_left_out(x)])

    def allows(self, family: KernelFamily) -> bool:
        """The first refusal of a family that has failed comes with a warning."""
        if family not in (wanted := self._wanted()):
            return False
        is_forced = family in OF_HOPPER and settings.HOPPER == 1
        if self._assumed is not None:
            return is_forced or family in self._assumed
        self._run(wanted)  # A setting may have changed.
        outcome = self.outcomes.get(family)  # None if a simpler one has failed.
        if outcome and outcome.problem and family not in self._named:
            self._named.add(family)
            sequel = "HOPPER=1 uses them anyway" if is_forced else "Slower ones take their place"
            warnings.warn(self._failure(family, sequel), DeviceWarning, stacklevel=1)
        return is_forced or (outcome is not None and not outcome.problem)

    def _wanted(self) -> list[KernelFamily]:
        unused = [KernelFamily.IMAGES] * (not settings.IMAGE)
        return [x for x in self.families if not is_left_out(x) and x not in unused]

    def _run(self, families: Sequence[KernelFamily]) -> None:
        """Gives an outcome to each of these that lacks one, unless a simpler one fails."""
        while waiting := [x for x in families if x not in self.outcomes and self._may_pass(x)]:
            passed = [x for x, outcome in self.outcomes.items() if not outcome.problem]
            task = {"device": self.device, "key": self.key, "passed": passed, "try": waiting}
            self.outcomes |= _run_child(task)
            cache.save(self.key, {k: x for k, x in self.outcomes.items() if x.is_lasting})

    def _may_pass(self, family: KernelFamily | None) -> bool:
        if family is None:
            return True
        outcome = self.outcomes.get(family)
        return not outcome.problem if outcome else self._may_pass(BUILDS_ON.get(family))

    def _failure(self, family: KernelFamily, sequel: str) -> str:
        return (
            f"{self.device} ({self.card}) did not pass its self-test of {family}: "
            f"{self.outcomes[family].problem}. {sequel}. `weftgrad devices --check` tests it again"
        )


def is_left_out(family: KernelFamily) -> bool:
    """With HOPPER=0 not even the test runs those kernels."""
    return family in OF_HOPPER and settings.HOPPER == 0


def _run_child(task: dict[str, Any]) -> dict[KernelFamily, Outcome]:
    """Gives the outcomes of the task's families, up to the first that fails."""

    def show_progress(messages: list[Message]) -> None:
        if cases := [x["progress"] for x in messages if "progress" in x]:
            progress.report(f"testing {task['device']}, once", *cases[-1])

    own = {"SELF_TEST": "0", "CACHELEVEL": "0", "WAIT_TIMEOUT": str(WAIT_SECONDS)}
    environment, families = settings.environment_without_settings() | own, task["try"]
    try:
        with progress.shown_if_slow():
            ending = supervise(CHILD, json.dumps(task), environment, CASE_SECONDS, show_progress)
    except OSError as error:
        return {families[0]: Outcome(f"its process cannot start: {error}", 0, is_lasting=False)}
    outcomes = [Outcome(*x["outcome"]) for x in ending.messages if "outcome" in x]
    if not any(x.problem for x in outcomes):  # Then if a family is left, the child died in it.
        outcomes.append(_death(ending))
    return dict(zip(families, outcomes, strict=False))


def _death(ending: Ending) -> Outcome:
    status, messages, words = ending
    if status is None:
        problem = f"it hung, and was stopped after {CASE_SECONDS:g} s"
    else:
        problem = f"its process {system.ending_of(status)}{': ' * bool(words)}{words[-MOST_SHOWN:]}"
    if not messages or "case" not in messages[-1]:  # The cause may be this process's Python.
        return Outcome(problem, 0, is_lasting=False)
    is_lasting = status is None or not system.was_stopped(status)
    return Outcome(f"in the case '{messages[-1]['case']}', {problem}", 0, is_lasting)
