"""TinyJit: traces a function into one plan, and replays it for as long as that is safe.

A replay skips the function's Python, so it is right only if that would have done nothing else:

1. `watch.py` sees which code a traced call runs, and `walk.py` finds the state that this can read.
2. The state is read before and after a trace. If nothing has changed, and no opaque native code
   was used, the call is pure, and its capture is kept with a guard on that state.
3. Any other call is traced anew. That runs its Python, and finds the same compiled plan.

An argument's axis that has had two sizes is traced as a symbol, so one capture serves all sizes.
"""

from __future__ import annotations

import copy
import functools
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, Generic, TypeVar

from weftgrad.errors import JitError, JitWarning
from weftgrad.ir import watching
from weftgrad.ir.graph.analysis import elements
from weftgrad.ir.index import Size, hint
from weftgrad.lazy.families import Families
from weftgrad.lazy.storage import Cell
from weftgrad.lazy.tracing import current
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.compiling import without_lock
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.function import CompiledFunction
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support import settings
from weftgrad.support.interpreter import tuned_for_long_work
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit.activity import Activity, Obstacle
from weftgrad.transforms.jit.arguments import Arguments
from weftgrad.transforms.jit.capture import Capture
from weftgrad.transforms.jit.dynamic import DynamicSizes, SizeHistory
from weftgrad.transforms.jit.guard import Guard
from weftgrad.transforms.jit.natives import name_of
from weftgrad.transforms.jit.signatures import Cause, Signature, Variant, aliases_of
from weftgrad.transforms.jit.traced_call import TracedCall
from weftgrad.transforms.jit.watch import Watch

R = TypeVar("R")
MOST_SIGNATURES = 64
MOST_VARIANTS = 4  # Captures for one signature, which differ in the Python state they read.
MOST_BRANCHES = 16  # The same with symbolic sizes, on which they may also have branched.
PATIENCE = 10  # Retraces in a row before a warning, and before most of them go unwatched.
WATCH_EVERY = 32  # Watching makes a trace several times as slow.
LARGEST_SETTING = 16  # Elements.
MOST_OBSTACLES = 3  # The first calls may well fill a cache, so they get no warning.

_own_settings = settings.reader(settings.JIT, settings.JIT_CHECK)


def _sizes_of(call: Arguments, dynamic: DynamicSizes | None) -> Sequence[Size]:
    return (*call.bounds, *dynamic.values) if dynamic else call.bounds


class TinyJit(Generic[R]):
    """Wraps a function of tensors so that later calls skip Python and run as one native call.

    Every call gives what the plain function would. The first two run it. If they do the same thing
    and change no Python state, later ones replay it, until an argument's shape or dtype, a Python
    argument, a setting, or any Python value that it read changes. Then it is traced again. A
    function that changes Python state, or uses an iterator, a file or a clock, runs on every call.
    Once an axis of an argument has had two sizes, it is symbolic, and new sizes are replayed too.

    Results are realized, and later calls never overwrite them.
    """

    def __init__(
        self, fn: Callable[..., R], prune: bool = False, *, pack_weights: bool = True
    ) -> None:
        """`prune` is accepted for tinygrad's sake: work that nothing needs is always left out.

        Without `pack_weights`, it keeps no rearranged copies of the tensors that it only reads.
        """
        functools.update_wrapper(self, fn, updated=())
        self._function, self._packs_weights = fn, pack_weights
        self.reset()

    def reset(self) -> None:
        """Forgets all captures."""
        self.cnt = 0  # Calls so far,
        self.replays = 0  # and those of them that skipped Python.
        self._signatures: Recent[Any, Signature] = Recent(MOST_SIGNATURES)
        self._history, self._families = SizeHistory(), Families()
        self._activity = Activity()  # Of all watched traces: what the next is expected to run.
        # Those of the last traces, which keep the prepacked weights alive for the next trace.
        self._functions = deque[CompiledFunction](maxlen=MOST_VARIANTS)
        self._first_values: dict[weakref.ref[Cell], int] = {}
        self._is_repeatable = self._has_warned = self._waits_for_others = False
        # A function that changes Python state gets plain ints, as it might store a symbolic one.
        self._takes_symbols = self._was_pinned = False
        self._tensors_made = 0  # The most in one trace.
        self._traces_in_a_row = 0
        self._last_traced: Any = None  # That call's key.

    @property
    def captured(self) -> bool | None:
        """None until some call can be replayed."""
        return self._is_repeatable or None

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> TinyJit[R]:
        return TinyJit(copy.deepcopy(self._function, memo), pack_weights=self._packs_weights)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        is_on, checks_itself = _own_settings()
        if current.trace or current.scopes:  # It is part of another transform's graph.
            return self._function(*args, **kwargs)
        if not is_on:
            with self._not_replayed("JIT is 0"):
                return self._function(*args, **kwargs)
        if self._waits_for_others:  # A trace would keep them from computing.
            self.cnt += 1
            with self._not_replayed("it works with another thread"):
                return self._function(*args, **kwargs)
        result: R
        with deferred_if_needed(), LOCK:
            self.cnt += 1
            call = Arguments(args, kwargs)
            signature, dynamic = self._signatures.get(call.key), None
            if not (signature and (variant := signature.variant_for(call, call.bounds))):
                signature, dynamic, variant = self._look_further(call)
            if not variant:
                cause = functools.partial(self._why_traced, call, signature, dynamic)
                with watching.watcher.not_replayed(self, cause), tuned_for_long_work():
                    result, complaint = self._trace(call, signature, dynamic)
                if complaint and not self._has_warned:
                    self._has_warned = True
                    warnings.warn(f"{self._name} {complaint}", JitWarning, stacklevel=2)
                return result
            self._traces_in_a_row = signature.misses = signature.obstacles = 0
            if checks_itself:
                with self._not_replayed("JIT_CHECK is 1"):
                    return self._check(call, variant, dynamic)
            cells = variant.capture.cells(call.tensors)
            if variant.capture.fits(call.tensors, cells):
                self.replays += 1
                if watching.watcher.is_on:
                    watching.watcher.replayed(self)
                sizes = _sizes_of(call, dynamic) if dynamic else call.bounds
                result = variant.capture.replay(call.tensors, sizes, cells)
                return result
        with self._not_replayed("an argument shares memory or history with another tensor"):
            return self._function(*args, **kwargs)

    def _not_replayed(self, cause: str) -> AbstractContextManager[object]:
        return watching.watcher.not_replayed(self, lambda: (cause, None))

    def _why_traced(
        self, call: Arguments, signature: Signature, dynamic: DynamicSizes | None
    ) -> Cause:
        if cause := signature.why_not(call, _sizes_of(call, dynamic)):
            return cause
        if self._last_traced is None:
            return "it is the first call", None
        pinned = ", and it needs a size as a plain number, as `len` and `range` do"
        return call.difference(self._last_traced) + pinned * self._was_pinned, None

    def _look_further(
        self, call: Arguments
    ) -> tuple[Signature, DynamicSizes | None, Variant | None]:
        """For a call with no capture of its own shapes: a symbolic one, or else how to trace it."""
        if (dynamic := self._history.note(call)) and self._takes_symbols:
            signature = self._signature(dynamic.key)
            variant = signature.variant_for(call, _sizes_of(call, dynamic))
            if variant or not signature.is_pinned:
                return signature, dynamic, variant
        return self._signature(call.key), None, None

    def _signature(self, key: Any) -> Signature:
        return self._signatures.get(key) or self._signatures.put(key, Signature())

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", "a jitted function")

    def _is_constant(self, cell: Cell) -> bool:
        """Whether a tensor that the function reads has kept its value ever since it first did.

        A setting such as a learning rate always counts, or its first change would compile again.
        """
        if elements(cell.value.placeholder) <= LARGEST_SETTING:
            return self._packs_weights
        first, serial = self._first_values, cell.value.serial
        if (reference := weakref.ref(cell)) not in first:
            first[weakref.ref(cell, first.pop)] = serial
        return first[reference] == serial and self._packs_weights

    def _check(self, call: Arguments, variant: Variant, dynamic: DynamicSizes | None) -> R:
        """For JIT_CHECK: traces a call that would be replayed, and raises if the two differ."""
        traced = TracedCall(self._function, call, None, dynamic)
        traced.look_at_result()
        if traced.why_uncapturable:
            return traced.finish()  # type: ignore[no-any-return]
        capture = self._capture(traced, variant.capture.weights.__contains__)
        if capture.fingerprint() != variant.fingerprint:
            raise JitError(
                f"{self._name} now does something else than when it was captured, though nothing "
                "that the JIT watches has changed. Pass what differs as an argument."
            )
        return self._first_replay(capture, call, Signature(), [])  # type: ignore[no-any-return]

    # ---- Tracing ----

    def _trace(
        self, call: Arguments, signature: Signature, dynamic: DynamicSizes | None
    ) -> tuple[Any, str | None]:
        """Runs the function's Python. Gives its result, and what to warn of, if anything."""
        self._traces_in_a_row += 1
        complaint = None
        if self._traces_in_a_row == PATIENCE:
            cause, _ = self._why_traced(call, signature, dynamic)
            complaint = (
                f"has been traced {PATIENCE} times in a row: {cause}. Pass what changes as a "
                "Tensor or a bound Variable."
            )
        signature.misses += 1
        self._last_traced = call.key
        if signature.misses > PATIENCE or signature.obstacles >= MOST_OBSTACLES:
            is_watched = signature.misses % WATCH_EVERY < 2  # It may take two to agree.
        else:
            is_watched = signature.misses > 1 or self._traces_in_a_row <= PATIENCE
        if not is_watched:
            return self._trace_unwatched(call, signature, dynamic), complaint

        result, obstacle = self._trace_watched(call, signature, dynamic)
        signature.obstacles = signature.obstacles + 1 if obstacle and obstacle.is_lasting else 0
        is_sure = signature.obstacles == MOST_OBSTACLES or self._waits_for_others
        if obstacle and (complaint or is_sure):
            where = " ({}:{})".format(*obstacle.line) if obstacle.line else ""
            complaint = (
                f"runs its Python on every call, because it {obstacle.action}{where}. Its results "
                "are right. To have it replayed, do that outside the function and pass in what it "
                "gives, or keep the state in a tensor and assign to it."
            )
        return result, complaint

    def _trace_unwatched(
        self, call: Arguments, signature: Signature, dynamic: DynamicSizes | None
    ) -> Any:
        traced = TracedCall(self._function, call, None, dynamic)
        traced.look_at_result()
        if traced.why_uncapturable or signature.is_uncapturable:
            return traced.finish()
        capture = self._capture(traced, self._is_constant)
        kept = traced.kept()
        del traced  # It holds the old values, whose memory the replay may want.
        return self._first_replay(capture, call, signature, kept)

    def _trace_watched(
        self, call: Arguments, signature: Signature, dynamic: DynamicSizes | None
    ) -> tuple[Any, Obstacle | None]:
        roots = [(_label(x), x) for x in (self._function, *call.objects)]
        before = Guard(roots, self._activity, self._tensors_made)
        traced = TracedCall(self._function, call, watch := Watch(), dynamic)
        self._tensors_made = max(self._tensors_made, traced.tensors_made)
        self._waits_for_others = traced.waits_for_others
        after = Guard(roots, watch.activity, self._tensors_made)
        earlier_activity = Activity() if before.is_cut_short else self._activity
        self._activity = earlier_activity.merged(watch.activity, after.objects)
        traced.look_at_result(after.objects)

        obstacle = after.obstacle(before)
        kept = [label for label, tensor in after.tensors.values() if traced.has_made(tensor)]
        if kept:
            obstacle = after.blame(f"keeps a new tensor in {kept[0]}", kept[0])
        elif traced.changes_settings:
            obstacle = Obstacle("changes a setting")
        elif traced.why_uncapturable and not obstacle:
            obstacle = Obstacle(traced.why_uncapturable, is_lasting=False)
        is_pure = obstacle is None and after.is_covered_by(before)
        # A first trace has nothing to compare with, but it can be seen adding to an older list.
        has_grown = not is_pure and not watch.activity.grown.isdisjoint(after.objects)
        self._takes_symbols = not (has_grown or (obstacle and obstacle.is_lasting))
        signature.is_pinned = traced.guards.is_pinned and not signature.variants
        self._was_pinned |= signature.is_pinned
        del before  # It holds tensors that the call may have dropped, and so their old values.
        signature.guard, signature.obstacle = None if obstacle else after, obstacle
        signature.is_uncapturable = bool(kept or traced.why_uncapturable)
        if signature.is_uncapturable:
            return traced.finish(), obstacle

        capture = self._capture(traced, self._is_constant)
        escaped = traced.kept() if obstacle else []
        del traced
        # The guard should leave nothing out. To be sure, a second trace must come out the same.
        fingerprint = capture.fingerprint()
        earlier = next((bounds for other, bounds in signature.seen if other == fingerprint), None)
        pairs = zip(call.bounds, earlier or call.bounds, strict=True)
        unchanged = [a if a is b else None for a, b in pairs]
        signature.seen = [(fingerprint, unchanged), *signature.seen[: MOST_VARIANTS - 1]]
        if is_pure and (earlier is not None or self._is_repeatable):
            # Until it has changed, an argument cannot be told from an equal Variable in a closure.
            for bound in unchanged:
                if bound is not None:
                    capture.assume_value(bound)
            variant = Variant(capture, fingerprint, after, aliases_of(call, after))
            most = MOST_BRANCHES if dynamic else MOST_VARIANTS
            signature.variants = [variant, *signature.variants[: most - 1]]
            self._is_repeatable = True
        return self._first_replay(capture, call, signature, escaped), obstacle

    def _capture(self, traced: TracedCall, is_constant: Callable[[Cell], bool]) -> Capture:
        capture = traced.capture(is_constant, self._families)
        if (plan := capture.compiled.plan) and plan.function.executable.packers:
            self._functions.append(plan.function)
        return capture

    def _first_replay(
        self, capture: Capture, call: Arguments, signature: Signature, kept: list[Tensor]
    ) -> Any:
        sizes: list[Size] = [*call.bounds, *map(hint, capture.symbols[len(call.bounds) :])]
        with capture.keeping_gradients():
            capture.compiled.compute_inputs(capture.cells(call.tensors))
        result = capture.replay(call.tensors, sizes, capture.cells(call.tensors))
        if kept:  # Left lazy, they would hold on to this call's weights.
            signature.is_uncapturable = True
            without_lock(lambda: Tensor.realize(*kept))
        return result


def _label(root: Any) -> str:
    return name_of(type(root))  # type: ignore[no-any-return]
