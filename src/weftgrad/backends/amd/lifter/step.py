"""One instruction's view of the wave: its operands as values, with all their modifiers applied.

Results are only noted, and reach the registers in `commit`. So an instruction, or both halves of a
dual issue, read before they write, and one that had to wait for a mask can be tried again.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from weftgrad.backends.amd.isa.instruction import EXEC, VCC, Instruction, Kind, Operand
from weftgrad.backends.amd.lifter import bits
from weftgrad.backends.amd.lifter.bits import halves, joined, resized, unsigned, viewed, word
from weftgrad.backends.amd.lifter.flow import Graph, Program
from weftgrad.backends.amd.lifter.formats import (
    FORMATS,
    Format,
    clamped,
    flushed,
    inline_bits,
    output_scaled,
    sign_bit,
)
from weftgrad.backends.amd.lifter.registers import Registers
from weftgrad.backends.amd.lifter.routines.table import Routine
from weftgrad.backends.amd.lifter.state import (
    HEADER,
    LDS_APERTURE,
    ROUTINES,
    SCC,
    SCRATCH_APERTURE,
    VECTORS,
)
from weftgrad.ir.dtype import UNSIGNED, DType, float32, uint32, uint64
from weftgrad.ir.expr import Expr, const
from weftgrad.ir.index import Lookup, Size
from weftgrad.ir.kernel.raw import CallKernel
from weftgrad.ir.kernel.statements import Load

_APERTURES = {
    "src_shared_base": LDS_APERTURE << 32,
    "src_shared_limit": LDS_APERTURE << 32 | 0xFFFF_FFFF,
    "src_private_base": SCRATCH_APERTURE << 32,
    "src_private_limit": SCRATCH_APERTURE << 32 | 0xFFFF_FFFF,
}
_SDWA_PARTS = [(0, 8), (8, 8), (16, 8), (24, 8), (0, 16), (16, 16), (0, 32)]  # Start and width.
_WHOLE, _EXTEND, _PRESERVE = 6, 1, 2
INPUTS, RESULTS = 1, 2  # The bits of a mode that keep their subnormals.
# On CDNA, any other result for the lower half of a register clears the upper.
_KEEPS_OTHER_HALF = re.compile(r"v_((ma[cd]|fma|div_fixup|m..3)(?!_legacy)|(add|sub)_i16|cvt_pk)")


class UnsupportedError(Exception):
    """Says what about an instruction cannot be lifted."""


@dataclass
class Lifting:
    """What the instructions of a kernel share."""

    program: Program
    graph: Graph
    registers: Registers
    accumulators: int  # Where they start among the vector registers in memory, as do the spares.
    spares: int
    mode: int = 0  # This and the next must be as they were by the end of each block.
    indexed: int = 0  # Bits for the sources, and then the destination, to which m0 is added.
    routines: dict[Routine, Expr] = field(default_factory=dict)  # And the address of each.


class Step:
    """One instruction being lifted. Its meaning reads operands and writes results through this."""

    def __init__(self, instruction: Instruction, lifting: Lifting) -> None:
        self.instruction, self.lifting = instruction, lifting
        self.registers, self.b = lifting.registers, lifting.registers.b
        self.name, self.operands = instruction.name, instruction.operands
        self.wave, self.architecture = lifting.program.wave, lifting.program.architecture
        self.is_cdna = self.architecture == "gfx942"
        self.is_scalar = self.name.startswith(("s_", "v_s_"))
        self.first_source = 1  # The number of operands that are results.
        self.moved: Expr | None = None  # What DPP gives in place of the first source,
        self.enabled: Expr | None = None  # and the lanes that it lets write.
        self._scalars: list[tuple[int, Expr]] = []
        self._vectors: list[tuple[int, Expr, Expr]] = []

    def modifier(self, name: str, default: int = 0) -> int:
        return self.instruction.modifiers.get(name, default)

    def number_of(self, operand: Operand) -> int:
        """A vector or accumulator register's place in memory."""
        if operand.kind not in (Kind.VECTOR, Kind.ACCUMULATOR):
            raise UnsupportedError("it has a scalar where a vector register belongs")
        return operand.number + self.lifting.accumulators * (operand.kind is Kind.ACCUMULATOR)

    # ---- Reading ----

    def vector(self, number: int, count: int = 1) -> Expr:
        low = self.registers.vector(number, self.registers.active)
        return unsigned(low) if count == 1 else joined(low, self.vector(number + 1))

    def raw(self, operand: Operand, dtype: DType = uint32) -> Expr:
        """All of its 32 or 64 bits. `dtype` decides what a constant stands for."""
        count = 1 + (dtype.bitsize == 64)
        whole, value = UNSIGNED[32 * count], operand.value
        match operand.kind:
            case Kind.VECTOR | Kind.ACCUMULATOR:
                return self.vector(self.number_of(operand), count)
            case Kind.FLOAT:
                kind = dtype if dtype.is_float else FORMATS[f"f{32 * count}"].stored
                return const(inline_bits(float(value), kind), whole)
            case Kind.LITERAL if count == 2 and dtype.kind != "uint":
                number = operand.number
                return const(
                    number << 32 if dtype.is_float else number - (number >> 31 << 32), whole
                )
            case Kind.SCALAR:
                x = self.registers.scalar(operand.number, count)
            case Kind.NAMED:
                x = resized(self._supplied(str(value)), whole)
            case _:
                return const(operand.number, whole)
        return x if self.is_scalar else self.registers.settled(x)

    def _supplied(self, name: str) -> Expr:
        if name in _APERTURES:
            return const(_APERTURES[name], uint64)
        if name == "src_scc":
            return self.registers.scalar(SCC)
        if name in ("src_vccz", "src_execz"):
            return self.registers.mask(VCC if name == "src_vccz" else EXEC).eq(0)
        raise UnsupportedError(f"it reads {name}")

    def _is_high(self, position: int) -> bool:
        if self.is_scalar and self.modifier("op_sel"):
            raise UnsupportedError("a scalar instruction cannot select halves")
        selector = position - self.first_source if position >= self.first_source else 3
        return self.operands[position].high or bool(self.modifier("op_sel") >> selector & 1)

    def whole(self, position: int, dtype: DType) -> Expr:
        """A source after DPP and SDWA."""
        operand, source = self.operands[position], position - self.first_source
        if source == 0 and self.moved is not None:
            return self.moved
        x = self.raw(operand, dtype)
        if (part := self.modifier(f"src{source}_sel", _WHOLE)) != _WHOLE:
            x = bits.field(x, *_SDWA_PARTS[part], extend=operand.sign_extended)
        return x

    def bits(self, position: int, dtype: DType) -> Expr:
        """An operand as an unsigned integer of the size of `dtype`."""
        operand, x = self.operands[position], self.whole(position, dtype)
        if dtype.bitsize == 16:
            x = halves(x)[self._is_high(position)]
        if operand.absolute:
            x = x & sign_bit(dtype) - 1
        return x ^ sign_bit(dtype) if operand.negated else x

    def value_of(self, x: Expr, kind: Format) -> Expr:
        return kind.value_of(unsigned(self.flush(viewed(x, kind.stored), INPUTS)))

    def read(self, *kinds: str) -> list[Expr]:
        """The sources. One more than there are reads the destination, as `v_fmac` does."""
        positions = [*range(self.first_source, len(self.operands)), 0]
        pairs = zip(positions, [FORMATS[kind] for kind in kinds], strict=False)
        return [self.value_of(self.bits(position, kind.stored), kind) for position, kind in pairs]

    def read_mask(self, position: int) -> Expr:
        operand = self.operands[position]
        if operand.kind is Kind.SCALAR:
            return self.registers.lanes_of(self.registers.mask(operand.number))
        return self.registers.lanes_of(self.raw(operand, self.registers.mask_dtype))

    def _keeps_subnormal(self, dtype: DType, which: int) -> bool:
        return bool(self.lifting.mode >> (4 if dtype is float32 else 6) & which)

    def flush(self, x: Expr, which: int) -> Expr:
        return flushed(x) if x.dtype.is_float and not self._keeps_subnormal(x.dtype, which) else x

    # ---- Writing ----

    def stored(self, value: Expr, kind: Format) -> Expr:
        """A result in its own type, after the output modifiers of floats."""
        value = self.flush(kind.rounded(value), RESULTS)
        if not kind.stored.is_float:
            return value
        # Before RDNA4, a mode that keeps subnormal results turns scaling off.
        keeps = self._keeps_subnormal(value.dtype, RESULTS)
        if (self.architecture == "gfx1201" or not keeps) and (scale := self.modifier("omod")):
            value = output_scaled(value, (1, 2, 4, 0.5)[scale])
        return clamped(value) if self.modifier("clamp") else value

    def write(self, value: Expr, kind: str) -> None:
        self.write_bits(self.stored(value, FORMATS[kind]))

    def write_bits(self, value: Expr) -> None:
        """To the destination, or the part of it that the instruction selects."""
        operand = self.operands[0]
        if value.dtype.bitsize == 16:
            keeps = not self.is_cdna or self._is_high(0) or _KEEPS_OTHER_HALF.match(self.name)
            if keeps and not self.is_scalar:
                value = self.with_half(operand, value, self._is_high(0))
            else:
                value = resized(unsigned(value), uint32)
        if (part := self.modifier("dst_sel", _WHOLE)) != _WHOLE:
            (start, width), unused = _SDWA_PARTS[part], self.modifier("dst_unused")
            value = bits.field(unsigned(value), 0, width, extend=unused == _EXTEND) << start
            if unused == _PRESERVE:
                value |= self.raw(operand) & ~word((1 << width) - 1 << start)
        self.put(operand, value)

    def with_half(self, operand: Operand, half: Expr, is_high: bool) -> Expr:
        old, new = self.raw(operand), resized(unsigned(half), uint32)
        return old & 0xFFFF | new << 16 if is_high else old & 0xFFFF_0000 | new

    def put(self, operand: Operand, value: Expr) -> None:
        """32 or 64 bits, as they are."""
        if operand.kind is Kind.SCALAR:
            self.put_scalar(operand.number, value)
        elif operand.kind is not Kind.NULL:
            self.put_vector(self.number_of(operand), value)

    def put_scalar(self, number: int, value: Expr) -> None:
        self._scalars.append((number, value))

    def put_vector(self, number: int, value: Expr) -> None:
        active = self.registers.active
        for n, part in enumerate(halves(value) if value.dtype.bitsize == 64 else (value,), number):
            if self.enabled is not None:
                part = self.enabled.where(unsigned(part), self.vector(n))
            self._vectors.append((n, part, active))

    def new_mask(self, lanes: Expr) -> Expr:
        """Lanes that are off give 0."""
        lanes &= self.registers.active
        return self.registers.new_mask(lanes if self.enabled is None else lanes & self.enabled)

    def set_scc(self, condition: Expr) -> None:
        self.put_scalar(SCC, condition.cast(uint32))

    def commit(self) -> None:
        for number, value, guard in self._vectors:
            self.registers.set_vector(number, value, guard)
        for number, value in self._scalars:
            self.registers.set_scalar(number, value)
        self._vectors, self._scalars = [], []

    def settle(self) -> None:
        """For an instruction that goes on with all lanes. It is not tried again after this."""
        self.commit()
        self.registers.settle()

    # ---- All lanes at once ----

    def place(self, number: Size, lane: Expr) -> Size:
        """Of a lane of a register in memory."""
        return number * self.wave + Lookup(lane & self.wave - 1, self.wave - 1)

    def from_lane(self, number: Size, lane: Expr) -> Expr:
        """The register must be settled, and stay unchanged for as long as the result is in use."""
        return Load(VECTORS, self.place(number, lane))

    def call(self, routine: Routine, *arguments: Expr | int, work: Expr | None = None) -> None:
        """Every routine takes the wave, its vector registers and the instruction's offset."""
        routines = self.lifting.routines
        address = routines.setdefault(routine, Load(ROUTINES, len(routines)))
        buffers = (HEADER, VECTORS) if work is None else (HEADER, VECTORS, work)
        self.b.add(
            CallKernel(routine.name, address, (*buffers, self.instruction.offset, *arguments))
        )
