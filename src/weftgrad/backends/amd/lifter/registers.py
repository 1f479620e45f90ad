"""Follows a wave's registers through one block of instructions, and writes its kernel IR.

A register holds an expression, so an instruction only builds nodes. Instructions whose lanes do
not interact gather into a run, which becomes one loop over the wave, a SIMD vector at a time. A run
ends (`settle`) when something needs all lanes at once. Between runs, vectors are in memory.

A comparison's mask goes to a scalar register, but is not known until its run has ended. Until then
a local stands for it. Most masks are only combined bit by bit and then used as masks again, and
that can be done lane by lane within the run.
"""

from __future__ import annotations

from dataclasses import dataclass

from weftgrad.backends.amd.isa.instruction import EXEC
from weftgrad.backends.amd.lifter.bits import halves, joined, unsigned, viewed, word
from weftgrad.backends.amd.lifter.state import SCALARS, SCC, VECTORS
from weftgrad.codegen.builder import Builder
from weftgrad.ir.dtype import UNSIGNED, bool_, uint32
from weftgrad.ir.expr import FALSE, TRUE, Binary, Const, Expr, IndexValue, Op, Unary, const
from weftgrad.ir.index import Lane, Size, counter
from weftgrad.ir.kernel.raw import LaneBits
from weftgrad.ir.kernel.statements import Assign, Load, Local, Loop, Statement, Store

_LONGEST_RUN = 24  # In registers written. More would only be spilled, and slow LLVM down.


class UnsettledError(Exception):
    """An instruction needs the bits of a mask from the current run. It is tried again after it."""


@dataclass(frozen=True)
class _Written:
    """A vector register that the current run has changed, in the lanes where `guard` holds."""

    value: Expr
    guard: Expr
    before: Expr

    def merged(self) -> Expr:
        if self.guard is TRUE:
            return self.value
        return self.guard.where(self.value, viewed(self.before, self.value.dtype))


class Registers:
    """Symbolic execution of one basic block: the expression that each register holds."""

    def __init__(self, builder: Builder, wave: int) -> None:
        self.b, self.wave, self.mask_dtype = builder, wave, UNSIGNED[wave]
        self._width = builder.target.lanes(uint32)
        self._part = counter("part", 0, wave // self._width)
        self._first_lane = IndexValue.make(self._part * self._width, self.mask_dtype)
        self._lane = self._part * self._width + Lane(self._width)
        self.lane = IndexValue(self._lane, uint32)  # Each lane's own number.
        self._places: dict[int, Size] = {}

        self._scalars: dict[int, Expr] = {}  # Those that differ from memory.
        self._names: dict[Expr, Local] = {}
        self._vectors: dict[int, _Written] = {}
        self._masks: dict[Local, Expr] = {}  # Of this run, and their lanes.
        self._lanes_of: dict[Expr, Expr] = {}
        self._mask_count = 0

    # ---- Scalars ----

    def _held(self, number: int) -> Expr:
        return self._scalars[number] if number in self._scalars else Load(SCALARS, number)

    def _is_unsettled(self, x: Expr) -> bool:
        return bool(self._masks) and not x.symbols.isdisjoint(self._masks)

    def _named(self, x: Expr) -> Expr:
        """Computed once, ahead of the run. A value that is never read is never computed."""
        if isinstance(x, Const | Local) or self._is_unsettled(x):
            return x
        if x not in self._names:
            self._names[x] = self.b.local(x, hint="t")
        return self._names[x]

    def scalar(self, number: int, count: int = 1) -> Expr:
        """Only for computing other scalars, unless it has passed `settled`."""
        low = self._held(number)
        return self._named(low if count == 1 else joined(low, self._held(number + 1)))

    def settled(self, x: Expr) -> Expr:
        if self._is_unsettled(x):
            raise UnsettledError
        return x

    def set_scalar(self, number: int, value: Expr) -> None:
        parts = halves(value) if value.dtype.bitsize == 64 else (unsigned(value),)
        self._scalars.update(enumerate(parts, number))

    @property
    def scc(self) -> Expr:
        return self.scalar(SCC).ne(0)

    def mask(self, number: int) -> Expr:
        return self.scalar(number, self.wave // 32)

    # ---- Masks ----

    def lanes_of(self, mask: Expr) -> Expr:
        """Each lane's bit of a scalar."""
        if mask not in self._lanes_of:
            self._lanes_of[mask] = self._find_lanes(mask)
        return self._lanes_of[mask]

    def _find_lanes(self, mask: Expr) -> Expr:
        if isinstance(mask, Const) and mask.value in (0, mask.dtype.max):
            return TRUE if mask.value else FALSE
        if not self._is_unsettled(mask):
            own = word(1) << IndexValue(Lane(self._width), uint32)
            return ((self._named(mask) >> self._first_lane).cast(uint32) & own).eq(own)
        match mask:
            case Local():
                return self._masks[mask]
            case Unary(Op.NOT, x):
                return ~self.lanes_of(x)
            case Binary(Op.AND | Op.OR | Op.XOR as op, a, b):
                return self.lanes_of(a).apply(op, self.lanes_of(b))
        raise UnsettledError

    @property
    def active(self) -> Expr:
        return self.lanes_of(self.mask(EXEC))

    def new_mask(self, lanes: Expr) -> Expr:
        """A scalar with a bit for each lane."""
        self._mask_count += 1
        mask = Local(f"mask{self._mask_count}", self.mask_dtype)
        self._masks[mask] = lanes
        return mask

    # ---- Vectors ----

    def _place(self, number: int) -> Size:
        if number not in self._places:
            self._places[number] = number * self.wave + self._lane
        return self._places[number]

    def vector(self, number: int, guard: Expr) -> Expr:
        """In any type of 32 bits. It is right at least in the lanes where `guard` holds."""
        if (written := self._vectors.get(number)) is None:
            return Load(VECTORS, self._place(number))
        return written.value if written.guard is guard else written.merged()

    def set_vector(self, number: int, value: Expr, guard: Expr) -> None:
        last = self._vectors.get(number)
        before = last.before if last and last.guard is guard else self.vector(number, TRUE)
        self._vectors[number] = _Written(value, guard, before)

    # ---- Writing out ----

    @property
    def is_full(self) -> bool:
        return len(self._vectors) + len(self._masks) >= _LONGEST_RUN

    def settle(self) -> None:
        """Ends the run. Vectors that were read before this must not be used after it."""
        masks = [m for m in self._masks if any(m in x.symbols for x in self._scalars.values())]
        body: list[Statement] = []
        stores = []
        for mask in masks:
            self.b.assign(mask, const(0, self.mask_dtype))
            lanes = Local(f"{mask.name}_lanes", bool_, (self._width,))
            bits = LaneBits(lanes).cast(self.mask_dtype) << self._first_lane
            body += Assign(lanes, self._masks[mask]), Assign(mask, mask | bits)
        for number, written in self._vectors.items():
            new = Local(f"v{number}", uint32, (self._width,))
            body.append(Assign(new, unsigned(written.merged())))
            stores.append(Store(VECTORS, self._place(number), new))
        if body:
            self.b.add(Loop(self._part, 0, self.wave // self._width, (*body, *stores)))
        for table in (self._vectors, self._masks, self._lanes_of):
            table.clear()

    def write_back(self) -> None:
        """Leaves all registers in memory, as they are between blocks."""
        self.settle()
        for number, value in [(n, self._named(x)) for n, x in self._scalars.items()]:
            self.b.store(SCALARS, number, value)
        self._scalars.clear()
        self._names.clear()
