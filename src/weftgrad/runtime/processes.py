"""The processes of an MPI job, and their collectives: all-reduce and broadcast.

Before each collective, every process tells the others what it is about to do, and before it exits,
that it is leaving. So one that has ended or gone another way is an error that names it. Otherwise
it would be a hang, or a sum of unrelated tensors.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from weftgrad.errors import DistributedError
from weftgrad.ir.dtype import BY_NAME
from weftgrad.ir.plan import Collective
from weftgrad.runtime.backend import Backend, Channel, Networked
from weftgrad.runtime.buffer import Mapped, RawMemory
from weftgrad.runtime.waiting import wait_until
from weftgrad.support.settings import launched_processes

_LEAVING = "has ended"
_INTENT_BYTES = 96
PIECE_BYTES = 1 << 30  # Before version 4, MPI counts in 32 bits.
FLUSH_SECONDS = 0.2  # An abort makes the launcher drop what it has not yet printed.
_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}


def _check_launcher(joined: int) -> None:
    """Under a launcher that MPI does not know, each process would be a job of its own."""
    variable, started = launched_processes() or ("", joined)
    if started > joined:
        raise DistributedError(
            f"{variable}={started} says that {started} processes were started, but MPI has joined "
            f"only {joined}, so they would train apart. Start them with the mpiexec of the MPI "
            f"that mpi4py uses (`mpiexec -n {started} python ...`), or with `srun --mpi=pmi2` or "
            f"`--mpi=pmix`. If they are meant to be separate jobs, unset {variable}."
        )


class World:
    """This process's part in the job: its rank, and its communicators."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # The second, if it finds no MPI library.
            raise DistributedError(
                f"several processes need `pip install 'weftgrad[distributed]'`: {error}"
            ) from None
        _check_launcher(MPI.COMM_WORLD.size)
        self._mpi, self._all = MPI, MPI.COMM_WORLD.Dup()  # Apart from the program's own messages.
        self.rank: int = self._all.rank
        self.size: int = self._all.size
        self.local_rank: int = self._all.Split_type(MPI.COMM_TYPE_SHARED).rank
        self._process, self._broken = os.getpid(), ""
        self._channels: dict[Backend, Channel] = {}
        if self.size > 1:
            self._earlier_hook, sys.excepthook = sys.excepthook, self._on_exception
            atexit.register(self._leave)

    def check(self) -> None:
        if self._process != os.getpid():
            raise DistributedError("a forked process is not part of the job that its parent is")
        if self._broken:
            raise DistributedError(f"this job cannot go on: {self._broken}")

    def run(self, step: Collective, backend: Backend, source: int, to: int) -> None:
        self.check()
        nbytes, is_networked = step.accesses[0].fixed_nbytes, isinstance(backend, Networked)
        count = nbytes // BY_NAME[step.dtype].itemsize
        verb = "sums" if step.root is None else f"broadcasts, from rank {step.root},"
        with self._or_break():
            self._agree(f"{verb} {count} values of {step.dtype}{' on a GPU' * is_networked}")
            if step.root is None:
                self._channel(backend).all_reduce(source, to, count, step.dtype)
            else:
                self._channel(backend).broadcast(source, to, nbytes, step.root)

    @contextmanager
    def _or_break(self) -> Iterator[None]:
        """After a collective that failed, the processes no longer know where the others are."""
        try:
            yield
        except BaseException as error:
            self._broken = str(error) or type(error).__name__
            raise

    def _channel(self, backend: Backend) -> Channel:
        if backend not in self._channels:
            if isinstance(backend, Networked):
                invitation = self._all.bcast(backend.invitation() if self.rank == 0 else None)
                self._channels[backend] = backend.join(invitation, self.rank, self.size)
            else:
                self._channels[backend] = _OnHost(self._mpi, self._all, backend.allocator.raw)
        return self._channels[backend]

    def _announce(self, intent: str) -> tuple[Any, array[int]]:
        """The request, and where everyone's intent will be. The request keeps both buffers."""
        everyone = array("B", bytes(_INTENT_BYTES * self.size))
        return self._all.Iallgather(intent.encode().ljust(_INTENT_BYTES), everyone), everyone

    def _agree(self, intent: str) -> None:
        self._last_request, everyone = self._announce(intent)
        late = f"rank {self.rank} {intent}, and waits on the host for the other ranks to do so too"
        wait_until(self._last_request.Test, lambda: late)
        for rank in range(self.size):
            theirs = everyone[rank * _INTENT_BYTES : (rank + 1) * _INTENT_BYTES].tobytes()
            if (other := theirs.decode().rstrip()) != intent:
                raise DistributedError(f"rank {self.rank} {intent}, but rank {rank} {other}")

    # ---- Ending ----

    def _on_exception(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._earlier_hook(kind, error, traceback)
        self._abort(f"{kind.__name__}: {error}")

    def _abort(self, reason: str) -> None:
        if self._process == os.getpid():
            print(f"weftgrad: rank {self.rank} ends the job, after {reason}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(FLUSH_SECONDS)
            self._all.Abort(1)

    def _leave(self) -> None:
        if self._process != os.getpid() or self._mpi.Is_finalized():
            return
        if self._broken:
            self._abort(self._broken)
        # With no time-out: another rank may have long work of its own left, such as saving.
        request, _ = self._announce(_LEAVING)
        while not request.Test():
            time.sleep(0.005)


class _OnHost:
    """MPI reads and writes the host's memory in place, and any other through a copy."""

    def __init__(self, mpi: Any, everyone: Any, raw: RawMemory) -> None:
        self._mpi, self._all, self._raw = mpi, everyone, raw

    def _pieces(self, source: int, to: int, nbytes: int) -> Iterator[memoryview]:
        """Each holds this process's values, and is to be overwritten with the result."""
        for start in range(0, nbytes, PIECE_BYTES):
            size = min(PIECE_BYTES, nbytes - start)
            if isinstance(self._raw, Mapped):
                self._raw.copy(source=source + start, to=to + start, nbytes=size)
                yield self._raw.view(to + start, size)
            else:
                self._raw.download(source=source + start, to=(piece := memoryview(bytearray(size))))
                yield piece
                self._raw.upload(source=piece, to=to + start)

    def all_reduce(self, source: int, to: int, count: int, dtype: str) -> None:
        kind = getattr(self._mpi, _TYPES.get(dtype) or f"{dtype.upper()}_T")
        for piece in self._pieces(source, to, count * kind.size):
            self._all.Allreduce(self._mpi.IN_PLACE, [piece, kind], self._mpi.SUM)

    def broadcast(self, source: int, to: int, nbytes: int, root: int) -> None:
        for piece in self._pieces(source, to, nbytes):
            self._all.Bcast([piece, self._mpi.BYTE], root)


world = cache(World)
