"""Where each format keeps its opcode, operands and modifiers.

An instruction is read as one little-endian integer, so bit 32 is the first of its second word.
Which operands an opcode has, and how wide they are, is left to the tables.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache


@dataclass(frozen=True, slots=True)
class Field:
    low: int
    width: int = 1
    signed: bool = False

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) << self.low

    def read(self, bits: int) -> int:
        value = (bits >> self.low) & ((1 << self.width) - 1)
        return value - (value >> (self.width - 1) << self.width) if self.signed else value


@dataclass(frozen=True, slots=True)
class Slot(Field):
    """The field of an operand, and masks of the bits elsewhere that change its meaning."""

    scale: int = 1  # Aligned registers are encoded without their low bits.
    negated: int = 0
    absolute: int = 0
    sign_extended: int = 0
    scalar: int = 0  # Makes a vector register's number a scalar source, with SDWA.
    accumulator: int = 0  # Makes a vector register an accumulator, on CDNA.


@dataclass(frozen=True, slots=True)
class Layout:
    """One encoding: the bits that identify it, and the fields of its opcode and operands."""

    name: str  # The format, and after a "+" its variant.
    size: int  # In bytes, without a literal.
    mask: int
    patterns: frozenset[int]  # What the bits under `mask` may be.
    opcode: Field
    slots: Mapping[str, Slot] = field(default_factory=dict)
    modifiers: Mapping[str, Field] = field(default_factory=dict)

    @property
    def format(self) -> str:
        return self.name.partition("+")[0]

    def where(self, part: Field, values: Iterable[int]) -> Layout:
        """Narrows the layout to instructions that have one of `values` in `part`."""
        patterns = frozenset(p | value << part.low for value in values for p in self.patterns)
        return replace(self, mask=self.mask | part.mask, patterns=patterns)

    def variant(
        self, name: str, words: int, slots: Mapping[str, Slot], modifiers: Mapping[str, Field]
    ) -> Layout:
        return replace(
            self,
            name=f"{self.name}+{name}",
            size=self.size + 4 * words,
            slots={**self.slots, **slots},
            modifiers={**self.modifiers, **modifiers},
        )


def _layout(name: str, size: int, prefix: str, opcode: Field, **fields: Field) -> Layout:
    """`prefix` is the top bits of the first word, which tell the formats apart."""
    top = Field(32 - len(prefix), len(prefix))
    slots = {key: part for key, part in fields.items() if isinstance(part, Slot)}
    modifiers = {key: part for key, part in fields.items() if key not in slots}
    patterns = frozenset([int(prefix, 2) << top.low])
    return Layout(name, size, top.mask, patterns, opcode, slots, modifiers)


def _scalar() -> list[Layout]:
    sdst, ssrc0, ssrc1, simm16 = Slot(16, 7), Slot(0, 8), Slot(8, 8), Slot(0, 16)
    return [
        _layout("SOPP", 4, "101111111", Field(16, 7), simm16=simm16),
        _layout("SOPC", 4, "101111110", Field(16, 7), ssrc0=ssrc0, ssrc1=ssrc1),
        _layout("SOP1", 4, "101111101", Field(8, 8), sdst=sdst, ssrc0=ssrc0),
        _layout("SOPK", 4, "1011", Field(23, 5), sdst=sdst, simm16=simm16),
        _layout("SOP2", 4, "10", Field(23, 7), sdst=sdst, ssrc0=ssrc0, ssrc1=ssrc1),
    ]


def _with_dpp(base: Layout, rdna: bool) -> list[Layout]:
    """A special value of src0 announces one more word, with the real src0 and the lanes to read."""
    at, marker = 8 * base.size, base.slots["src0"]
    moved = {"src0": replace(marker, low=at, width=8)}
    slots = dict(moved)
    if base.size == 4:  # The long formats have these bits already.
        slots["src0"] = Slot(32, 8, negated=1 << 52, absolute=1 << 53)
        if "src1" in base.slots:
            slots["src1"] = Slot(9, 8, negated=1 << 54, absolute=1 << 55)
    controls = {
        "dpp_ctrl": Field(at + 8, 9),
        "bound_ctrl": Field(at + 19),
        "bank_mask": Field(at + 24, 4),
        "row_mask": Field(at + 28, 4),
    }
    if not rdna:
        return [base.where(marker, [250]).variant("DPP16", 1, slots, controls)]
    lanes = {"dpp8": Field(at + 8, 24), "fi": Field(marker.low + 1)}
    return [
        base.where(marker, [250]).variant("DPP16", 1, slots, controls | {"fi": Field(at + 18)}),
        base.where(marker, [233, 234]).variant("DPP8", 1, moved, lanes),
    ]


def _with_sdwa(base: Layout) -> Layout:
    """As for DPP, one more word follows. It picks a byte or a half of each operand."""
    slots: dict[str, Slot] = {}
    modifiers: dict[str, Field] = {}
    for name, low, at in (("src0", 32, 48), ("src1", 9, 56)):
        if name in base.slots:
            modifiers[f"{name}_sel"] = Field(at, 3)
            sext, neg, absolute, scalar = (1 << (at + bit) for bit in (3, 4, 5, 7))
            slots[name] = Slot(
                low, 8, sign_extended=sext, negated=neg, absolute=absolute, scalar=scalar
            )
    if base.name == "VOPC":
        slots["sdst"] = Slot(40, 7)
        modifiers["sd"] = Field(47)
    else:
        modifiers |= {"dst_sel": Field(40, 3), "dst_unused": Field(43, 2)}
        modifiers |= {"clamp": Field(45), "omod": Field(46, 2)}
    return base.where(base.slots["src0"], [249]).variant("SDWA", 1, slots, modifiers)


def _short_vector(rdna: bool) -> list[Layout]:
    vdst, src0, src1 = Slot(17, 8), Slot(0, 9), Slot(9, 8)
    found = []
    for base in (
        _layout("VOP1", 4, "0111111", Field(9, 8), vdst=vdst, src0=src0),
        _layout("VOPC", 4, "0111110", Field(17, 8), src0=src0, src1=src1),
        _layout("VOP2", 4, "0", Field(25, 6), vdst=vdst, src0=src0, src1=src1),
    ):
        found += [*_with_dpp(base, rdna), *([] if rdna else [_with_sdwa(base)]), base]
    return found


_SOURCES = {f"src{i}": Slot(32 + 9 * i, 9) for i in range(3)}


def _vop3(prefix: str, with_scalar_result: Iterable[int]) -> list[Layout]:
    """A second destination, such as a carry, takes the place of `abs` and `op_sel`."""
    negated = {k: replace(s, negated=1 << (61 + i)) for i, (k, s) in enumerate(_SOURCES.items())}
    both = {k: replace(s, absolute=1 << (8 + i)) for i, (k, s) in enumerate(negated.items())}
    opcode, common = Field(16, 10), {"vdst": Slot(0, 8), "clamp": Field(15), "omod": Field(59, 2)}
    second = _layout("VOP3+SDST", 8, prefix, opcode, sdst=Slot(8, 7), **common, **negated)
    plain = _layout("VOP3", 8, prefix, opcode, op_sel=Field(11, 4), **common, **both)
    return [second.where(opcode, with_scalar_result), plain]


def _vop3p(prefix: str) -> Layout:
    return _layout(
        "VOP3P", 8, prefix, Field(16, 7), vdst=Slot(0, 8), **_SOURCES,
        neg_hi=Field(8, 3), op_sel=Field(11, 3), op_sel_hi2=Field(14), clamp=Field(15),
        op_sel_hi=Field(59, 2), neg_lo=Field(61, 3),
    )  # fmt: skip


def _mfma() -> Layout:
    layout = _layout(
        "VOP3P+MFMA", 8, "110100111", Field(16, 7), vdst=Slot(0, 8, accumulator=1 << 15),
        src0=Slot(32, 9, accumulator=1 << 59), src1=Slot(41, 9, accumulator=1 << 60),
        src2=Slot(50, 9, accumulator=1 << 15),
        cbsz=Field(8, 3), abid=Field(11, 4), blgp=Field(61, 3),
    )  # fmt: skip
    return layout.where(layout.opcode, set(range(62, 128)) - {88, 89})  # Those two are moves.


# The halves of a dual issue share their opcodes. The tables list them once, for the second.
DUAL_FIRST = _layout(
    "VOPD", 8, "110010", Field(22, 4), vdst=Slot(56, 8), src0=Slot(0, 9), src1=Slot(9, 8)
)
DUAL_SECOND = _layout(
    "VOPD", 8, "110010", Field(17, 5), vdst=Slot(49, 7, scale=2), src0=Slot(32, 9), src1=Slot(41, 8)
)


def _rdna_vector() -> list[Layout]:
    found = [DUAL_SECOND, *_short_vector(rdna=True)]
    for base in (*_vop3("110101", [*range(288, 291), *range(764, 771)]), _vop3p("110011000")):
        found += [*_with_dpp(base, rdna=True), base]
    return found


def _second_word(*names: str, accumulator: int = 0) -> dict[str, Slot]:
    """Memory formats give a byte to each vector register."""
    slots = (Slot(32 + 8 * i, 8, accumulator=accumulator) for i in range(4))
    return {name: slot for name, slot in zip(names, slots, strict=False) if name}


def _ds(opcode: Field, accumulator: int = 0, **modifiers: Field) -> Layout:
    registers = _second_word("vaddr", "data0", "data1", "vdst", accumulator=accumulator)
    offsets = {"offset": Field(0, 16), "offset0": Field(0, 8), "offset1": Field(8, 8)}
    return _layout("DS", 8, "110110", opcode, **registers, **offsets, **modifiers)


def _segments(layout: Layout, segment: Field) -> list[Layout]:
    """FLAT, SCRATCH and GLOBAL are one encoding. Before RDNA4, FLAT cannot reach backwards."""
    flat, scratch, whole = (
        replace(layout.where(segment, [number]), name=name)
        for number, name in enumerate(("FLAT", "SCRATCH", "GLOBAL"))
    )
    if layout.size == 8:
        flat = replace(flat, modifiers={**flat.modifiers, "offset": Field(0, 13)})
    return [flat, scratch, whole]


_SMEM = {"sdata": Slot(6, 7), "sbase": Slot(0, 6, scale=2), "soffset": Slot(57, 7)}
_BUFFER = {"offset": Field(0, 12), "srsrc": Slot(48, 5, scale=4), "soffset": Slot(56, 8)}


def _gfx942() -> list[Layout]:
    smem = _layout(
        "SMEM", 8, "110000", Field(18, 8), **_SMEM,
        soffset_en=Field(14), glc=Field(16), imm=Field(17), offset=Field(32, 21, signed=True),
    )  # fmt: skip
    flat = _layout(
        "FLAT", 8, "110111", Field(18, 7), saddr=Slot(48, 7),
        **_second_word("vaddr", "vdata", "", "vdst", accumulator=1 << 55),
        offset=Field(0, 13, signed=True), sve=Field(13), sc0=Field(16), nt=Field(17), sc1=Field(25),
    )  # fmt: skip
    buffer = _layout(
        "MUBUF", 8, "111000", Field(18, 7), **_BUFFER,
        **_second_word("vaddr", "vdata", accumulator=1 << 55),
        offen=Field(12), idxen=Field(13), sc0=Field(14), sc1=Field(15), lds=Field(16), nt=Field(17),
    )  # fmt: skip
    return [
        *_short_vector(rdna=False),
        *_scalar(),
        _mfma(),
        _vop3p("110100111"),
        *_vop3("110100", [*range(281, 287), 480, 481, 488, 489]),
        smem,
        _ds(Field(17, 8), accumulator=1 << 25, gds=Field(16)),
        *_segments(flat, Field(14, 2)),
        buffer,
        _layout("MTBUF (typed buffer)", 8, "111010", Field(15, 4)),
        _layout("MIMG (image)", 8, "111100", Field(18, 7)),
        _layout("EXP (export)", 8, "110001", Field(4, 6)),
    ]


_RDNA_GRAPHICS = (
    _layout("VINTERP (interpolation)", 8, "11001101", Field(16, 7)),
    _layout("LDSDIR (interpolation)", 4, "11001110", Field(20, 2)),
    _layout("EXP (export)", 8, "111110", Field(4, 6)),
)


def _gfx1100() -> list[Layout]:
    caching = {"dlc": Field(13), "glc": Field(14)}
    smem = _layout(
        "SMEM", 8, "111101", Field(18, 8), **_SMEM, **caching, offset=Field(32, 21, signed=True)
    )
    flat = _layout(
        "FLAT", 8, "110111", Field(18, 7), **_second_word("vaddr", "vdata", "", "vdst"), **caching,
        saddr=Slot(48, 7), offset=Field(0, 13, signed=True), slc=Field(15), sve=Field(55),
    )  # fmt: skip
    buffer = _layout(
        "MUBUF", 8, "111000", Field(18, 8), **_BUFFER, **_second_word("vaddr", "vdata"), **caching,
        slc=Field(12), tfe=Field(53), offen=Field(54), idxen=Field(55),
    )  # fmt: skip
    return [
        *_scalar(),
        *_rdna_vector(),
        smem,
        _ds(Field(18, 8), gds=Field(17)),
        *_segments(flat, Field(16, 2)),
        buffer,
        _layout("MTBUF (typed buffer)", 8, "111010", Field(15, 4)),
        _layout("MIMG (image)", 8, "111100", Field(18, 8)),
        *_RDNA_GRAPHICS,
    ]


def _gfx1201() -> list[Layout]:
    smem = _layout(
        "SMEM", 8, "111101", Field(13, 6), **_SMEM,
        scope=Field(21, 2), th=Field(23, 2), offset=Field(32, 24, signed=True),
    )  # fmt: skip
    common = {"scope": Field(50, 2), "th": Field(52, 3), "offset": Field(72, 24, signed=True)}
    flat = _layout(
        "FLAT", 12, "111011", Field(14, 8), **common, sve=Field(49),
        saddr=Slot(0, 7), vdst=Slot(32, 8), vdata=Slot(55, 8), vaddr=Slot(64, 8),
    )  # fmt: skip
    # AMD calls this one VBUFFER. It keeps the older name here, for it does the same job.
    buffer = _layout(
        "MUBUF", 12, "110001", Field(14, 7), **common, tfe=Field(22), offen=Field(62),
        idxen=Field(63), soffset=Slot(0, 7), vdata=Slot(32, 8), srsrc=Slot(41, 7),
        vaddr=Slot(64, 8),
    )  # fmt: skip
    return [
        *_scalar(),
        *_rdna_vector(),
        smem,
        _ds(Field(18, 8)),
        *_segments(flat, Field(24, 2)),
        buffer.where(Field(21), [0]),
        _layout("MTBUF (typed buffer)", 12, "110001", Field(14, 4)),
        _layout("VIMAGE (image)", 12, "110100", Field(14, 8)),
        _layout("VSAMPLE (image)", 12, "111001", Field(14, 8)),
        *_RDNA_GRAPHICS,
    ]


@cache
def layouts(architecture: str) -> tuple[Layout, ...]:
    """Narrow layouts come before those that they overlap. Those for graphics have no slots."""
    return tuple({"gfx1100": _gfx1100, "gfx1201": _gfx1201, "gfx942": _gfx942}[architecture]())


def layout_of(bits: int, architecture: str) -> Layout | None:
    for layout in layouts(architecture):
        if bits & layout.mask in layout.patterns:
            return layout
    return None
