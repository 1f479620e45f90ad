"""A decoded instruction, in terms that are the same for all three architectures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

# Scalar registers with a job. RDNA encodes m0 as 125, and the decoder gives it this number too.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126


class Kind(Enum):
    SCALAR = auto()  # `value` is the number of the first register, as for the next two.
    VECTOR = auto()
    ACCUMULATOR = auto()
    NULL = auto()  # Reads as 0, and drops what is written. Also an address that is `off`.
    INTEGER = auto()  # An inline constant from -16 to 64.
    FLOAT = auto()  # An inline constant, such as 0.5 or 1 / 2pi.
    LITERAL = auto()  # The 32 bits that follow the instruction, unsigned.
    IMMEDIATE = auto()  # A field that is a number, such as a branch's distance. As encoded.
    NAMED = auto()  # A value that the hardware supplies, such as "src_scc" or "src_shared_base".


@dataclass(frozen=True, slots=True)
class Operand:
    kind: Kind
    value: int | float | str = 0
    count: int = 1  # Its width in registers, also for a constant.
    negated: bool = False  # `-v0`. Packed instructions have modifiers instead.
    absolute: bool = False  # `|v0|`
    sign_extended: bool = False  # `sext(v0)`, with SDWA.
    high: bool = False  # `v0.h`, in RDNA's 32-bit encodings. The long ones have `op_sel`.

    @property
    def number(self) -> int:
        assert isinstance(self.value, int)
        return self.value


@dataclass(frozen=True, slots=True)
class Instruction:
    """One decoded instruction: its mnemonic, operands and modifiers."""

    offset: int
    data: bytes
    name: str  # LLVM's mnemonic, without _e32, _e64, _dpp or _sdwa.
    format: str  # "SOP2", "VOP3P", "GLOBAL" and so on.
    operands: tuple[Operand, ...]  # In the order in which LLVM prints them, `vcc` included.
    modifiers: Mapping[str, int] = field(default_factory=dict)  # The other fields, as encoded.
    second: Instruction | None = None  # The other half of a dual issue.

    @property
    def end(self) -> int:
        return self.offset + len(self.data)
