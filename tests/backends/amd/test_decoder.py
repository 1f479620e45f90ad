"""The decoder and disassembler, against LLVM's."""

import random
import re
import shutil
import subprocess

import derive_amd_opcodes as llvm
import pytest
from amd_support import corpus
from amd_support.sampling import EVERYTHING, some
from runtimes import needs

from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.backends.amd.isa.decoder import UnknownInstruction, decode
from weftgrad.backends.amd.isa.disassembler import text_of
from weftgrad.backends.amd.isa.formats import DUAL_FIRST, layout_of, layouts
from weftgrad.backends.amd.isa.instruction import EXEC, M0, TTMP, VCC, Kind, Operand
from weftgrad.backends.amd.isa.tables import opcodes, parse
from weftgrad.errors import FormatError

OBJDUMP = "llvm-objdump-19"
needs_llvm = needs(shutil.which(llvm.LLVM_MC) and shutil.which(OBJDUMP), "needs llvm-19")
NULL = Operand(Kind.NULL)


def usual_wave(architecture):
    return 64 if architecture == "gfx942" else 32


def assemble(texts, architecture, wave):
    """The bytes of each line, or none where LLVM refuses it."""
    command = [llvm.LLVM_MC, "-triple=amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-show-encoding"]
    source = "".join(f"{text}\n{llvm.SEPARATOR_TEXT}\n" for text in texts)
    command.append(f"-mattr=+wavefrontsize{wave}")
    output = subprocess.run(command, input=source, capture_output=True, text=True).stdout
    parts = output.split(llvm.SEPARATOR_TEXT)[:-1]
    found = (re.search(r"\n\t[a-z].*encoding: \[([0-9a-fx,]+)\]", part) for part in parts)
    return [bytes(int(x, 16) for x in match[1].split(",")) if match else b"" for match in found]


def decoded(text, architecture, wave=None):
    wave = wave or usual_wave(architecture)
    (data,) = assemble([text], architecture, wave)
    instruction = decode(data, 0, architecture, wave)
    assert (text_of(instruction, architecture), instruction.data) == (text, data)
    return instruction


def s(number, count=1):
    return Operand(Kind.SCALAR, number, count)


def v(number, count=1, **flags):
    return Operand(Kind.VECTOR, number, count, **flags)


# Codes at the edges of the ranges of registers and constants.
EDGES = (0, 100, 102, 104, 106, 107, 108, 120, 123, 124, 125, 126, 127, 128, 192, 193, 208, 209)
EDGES += (235, 238, 239, 240, 247, 248, 251, 253, 254, 255, 255, 255, 256, 383, 384, 510, 511)


def random_code(chance, slot):
    if slot.width == 16:
        return chance.getrandbits(chance.choice((4, 8, 10, 16, 16)))
    aligned = 256 + 4 * chance.randrange(26)
    choices = (chance.choice(EDGES), aligned, aligned, chance.getrandbits(9))
    return chance.choice(choices) // slot.scale


def random_encoding(chance, layout, forms):
    """Uniform bits are seldom valid, so most of these are built to be, and some are then spoilt."""
    opcode = chance.getrandbits(layout.opcode.width)
    if chance.random() < 0.9:
        opcode = chance.choice(list(forms))
    form = forms.get(opcode)
    bits = chance.choice(sorted(layout.patterns)) & ~layout.opcode.mask
    bits |= opcode << layout.opcode.low
    slots = list(layout.slots.items())
    if layout.name == "VOPD":
        slots += DUAL_FIRST.slots.items()
        bits |= chance.getrandbits(4) << DUAL_FIRST.opcode.low
    used = {parameter.slot for parameter in form.parameters} if form else layout.slots
    for name, slot in slots:
        if name in used:
            bits |= random_code(chance, slot) << slot.low & slot.mask
        flags = (slot.negated, slot.absolute, slot.sign_extended, slot.scalar, slot.accumulator)
        bits |= sum(flag for flag in flags if chance.random() < 0.2)
    for field in layout.modifiers.values():
        bits |= chance.choice((0, chance.getrandbits(field.width))) << field.low & ~layout.mask
    if form and chance.random() < 0.9:
        bits = bits & ~form.fixed_mask | form.fixed_bits
    if chance.random() < 0.15:
        bits ^= 1 << chance.randrange(8 * layout.size)
    literal = chance.choice((0, 64, 65, chance.getrandbits(16), chance.getrandbits(32)))
    return bits.to_bytes(layout.size, "little") + literal.to_bytes(8, "little")


def random_encodings(architecture, each, seed):
    chance = random.Random(seed)
    for layout in layouts(architecture):
        rows = opcodes(architecture).items()
        if forms := {opcode: form for (name, opcode), (_, form) in rows if name == layout.name}:
            yield from (random_encoding(chance, layout, forms) for _ in range(each))


def is_later_than_llvm_19(instruction, architecture):
    """Whether only later versions read it: see `LATER_ENCODINGS` for examples."""
    if architecture == "gfx942":
        return False
    halves = [instruction, instruction.second or instruction]
    if any(half.name in llvm.LATER[architecture].split() for half in halves):
        return True
    if any(operand.high for operand in instruction.operands):
        return True
    if instruction.format not in ("VOP3", "VOP3P"):
        return False
    bits = int.from_bytes(instruction.data, "little")
    layout = layout_of(bits, architecture)
    _, form = opcodes(architecture)[layout.name, layout.opcode.read(bits)]
    unused = {"src0", "src1", "src2"} - {parameter.slot for parameter in form.parameters}
    return any(layout.slots[name].read(bits) for name in unused)


def is_explained(instruction, ours, theirs, architecture):
    """The known differences between our text and LLVM 19's, which is empty for a refusal."""
    if is_later_than_llvm_19(instruction, architecture):
        return True
    picks_halves = instruction.format == "VOP3" and llvm.has_halves(instruction.name)
    if picks_halves and instruction.modifiers["op_sel"] and architecture != "gfx942":
        without = (re.sub(r" op_sel:\S+", "", text) for text in (ours, theirs))
        return not theirs or len(set(without)) == 1  # It drops or refuses some or all of the bits.
    if re.search(r"(exec\w*|m0|ttmp\d+)/\*Invalid register", theirs):
        return True  # We do not know which special registers each operand excludes.
    return bool(re.search(r"\|v\d+, vcc\w*\|", theirs))  # LLVM misplaces the bar.


# LLVM assembles these, but we refuse them: `sext` without SDWA, a literal with DPP, direct LDS, and
# a scalar as the sum of a matrix product.
REFUSED = re.compile(
    r"^(?!.*_sdwa).*sext\(|_dpp.*, \S*0x|src_lds_direct|(mfma|wmma).*, (src_|null)"
)


def disagreements(architecture, wave, each, seed):
    """Returns them, and how many of the encodings were accepted and refused."""
    marker = llvm.LITERAL.to_bytes(4, "little")  # It is read as itself only if the lengths agree.
    accepted, refused = [], []
    for data in random_encodings(architecture, each, seed):
        try:
            accepted.append(decode(data, 0, architecture, wave))
        except UnknownInstruction as error:
            # LLVM crashes on SDWA's reserved values.
            if not re.search("reserved SDWA|for graphics", str(error)) and data[0] != 249:
                refused.append(data)
    probes = [instruction.data + marker for instruction in accepted] + refused
    answers = llvm.disassemble(probes, architecture, wave)
    found = []
    for instruction, lines in zip(accepted, answers, strict=False):
        ours, theirs = text_of(instruction, architecture), "".join(lines[:1])
        if lines != [ours, "s_movk_i32 s0, 0x1234"] and not is_explained(
            instruction, ours, theirs, architecture
        ):
            found.append(f"{instruction.data.hex()} is {lines}, not {ours}")
    # LLVM's disassembler is lenient. What its assembler can also produce is surely valid.
    texts = ["".join(lines[:1]) for lines in answers[len(accepted) :]]
    texts = ["" if "/*" in text or REFUSED.search(text) else text for text in texts]
    for data, text, again in zip(refused, texts, assemble(texts, architecture, wave), strict=True):
        if again and data.startswith(again):
            found.append(f"{again.hex()} is {text}, but was refused")
    return found, len(accepted), len(refused)


@needs_llvm
@pytest.mark.parametrize(
    ("architecture", "wave"),
    [("gfx1100", 32), ("gfx1100", 64), ("gfx1201", 32), ("gfx1201", 64), ("gfx942", 64)],
)
def test_random_encodings_agree_with_llvm_mc(architecture, wave):
    found, accepted, refused = disagreements(architecture, wave, each=200, seed=wave)
    assert not found, "\n".join(found[:20])
    assert accepted > 2 * refused > 1000


@needs_llvm
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tables_are_what_the_script_derives(architecture):
    step = 1 if EVERYTHING else 3
    derived = parse(llvm.derive(architecture, step=step))
    assert derived == {key: opcodes(architecture).get(key) for key in derived}
    assert derived.keys() >= {key for key in opcodes(architecture) if key[1] % step == 0}


@pytest.mark.slow(keep=1)
@needs_llvm
@corpus.needs_clang
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_corpus_agrees_with_llvm_objdump(architecture):
    objects = {32: [], 64: []}
    for turn, source in enumerate(corpus.SOURCES):
        asks_for_64 = "-mwavefrontsize64" in corpus.FLAGS.get(source.name, ())
        wave = 64 if asks_for_64 else usual_wave(architecture)
        levels = some(corpus.LEVELS, 4, turn + list(ARCHITECTURES).index(architecture))
        objects[wave] += (corpus.built(source, architecture, level) for level in levels)
    names = set()
    for wave in (wave for wave, paths in objects.items() if paths):
        command = [OBJDUMP, "-d", f"--mattr=+wavefrontsize{wave}", *objects[wave]]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        for text, words in set(re.findall(r"\n\t([^/\n]*)// \w+:((?: \w{8})+)", listing)):
            data = b"".join(bytes.fromhex(word)[::-1] for word in words.split())
            instruction = decode(data + bytes(8), 0, architecture, wave)
            assert (text_of(instruction, architecture), instruction.data) == (text.strip(), data)
            names.add(instruction.name)
    assert len(names) > 200


# Assembled by llvm-mc 22, which writes `.l` and `.h` on every such register.
LATER_ENCODINGS = [
    ("81070265", "v_add_f16", (v(1, high=True), v(1, high=True), v(3)), None),
    ("8117027e", "v_cvt_f32_f16", (v(1), v(1, high=True)), None),
    ("0215027f", "v_cvt_f16_f32", (v(1, high=True), v(2)), None),
    ("82cd027e", "v_swap_b16", (v(1), v(2, high=True)), None),
    ("014832d501050200", "v_add_f16", (v(1), v(1), v(2)), 0b1001),
    ("01489cd502010000", "v_mov_b16", (v(1), v(2)), 0b1001),
    ("010003d502070202", "v_add_f32", (v(1), v(2), v(3)), 0),  # The unused source is not 0.
]


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1201"])
def test_encodings_that_only_later_llvm_reads(architecture):
    for data, *expected in LATER_ENCODINGS:
        found = decode(bytes.fromhex(data), 0, architecture, 32)
        assert [found.name, found.operands, found.modifiers.get("op_sel")] == expected
    swap = decode(bytes.fromhex("82cd027e"), 0, architecture, 32)
    assert text_of(swap, architecture) == "v_swap_b16 v1, v2.h"


# Equal text does not show these, for the disassembler could undo a mistake of the decoder's.
@needs_llvm
@pytest.mark.parametrize(
    ("architecture", "text", "operands", "modifiers"),
    [
        ("gfx1100", "s_add_u32 m0, ttmp1, exec_lo", [s(M0), s(TTMP + 1), s(EXEC)], {}),
        ("gfx942", "s_add_u32 m0, ttmp1, exec_lo", [s(M0), s(TTMP + 1), s(EXEC)], {}),
        ("gfx1100", "s_branch 65534", [Operand(Kind.IMMEDIATE, 65534)], {}),
        ("gfx1201", "s_load_b64 s[2:3], s[4:5], -0x8", [s(2, 2), s(4, 2), NULL], {"offset": -8}),
        ("gfx942", "s_load_dword s2, s[4:5], s9", [s(2), s(4, 2), s(9)], {"offset": 0}),
        ("gfx1100", "v_cmp_lt_f32_e32 vcc_lo, s1, v2", [s(VCC), s(1), v(2)], {}),
        (
            "gfx942",
            "v_fma_f64 v[0:1], -|v[2:3]|, 0.5, -2",
            [
                v(0, 2),
                v(2, 2, negated=True, absolute=True),
                Operand(Kind.FLOAT, 0.5, 2),
                Operand(Kind.INTEGER, -2, 2),
            ],
            {},
        ),
        (
            "gfx1100",
            "v_fma_mix_f32 v0, -v1, |v2|, v3 op_sel_hi:[0,0,1]",
            [v(0), v(1), v(2), v(3)],
            {"neg_lo": 1, "neg_hi": 2, "op_sel_hi": 4},
        ),
        (
            "gfx1201",
            "global_atomic_add_u32 v1, v[2:3], v4, off offset:-4 th:TH_ATOMIC_RETURN",
            [v(1), v(2, 2), v(4), Operand(Kind.NULL, 0, 2)],
            {"returns": 1, "offset": -4},
        ),
        ("gfx942", "global_atomic_add v2, v4, s[6:7] sc1", [v(2), v(4), s(6, 2)], {"returns": 0}),
    ],
)
def test_operands_and_modifiers(architecture, text, operands, modifiers):
    instruction = decoded(text, architecture)
    assert list(instruction.operands) == operands
    assert modifiers.items() <= instruction.modifiers.items()


@needs_llvm
def test_the_halves_of_a_dual_issue_share_a_literal():
    both = decoded("v_dual_mov_b32 v2, 0x123 :: v_dual_fmaak_f32 v5, v1, v3, 0x123", "gfx1100")
    literal = Operand(Kind.LITERAL, 0x123)
    assert (both.name, both.operands, both.end) == ("v_dual_mov_b32", (v(2), literal), 12)
    assert both.second.operands == (v(5), v(1), v(3), literal)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("000000af", r"0x4 \(bytes 00 00 00 af\): SOP2 opcode 94 of gfx1100: there is no such"),
        ("ff02007e3412", r"VOP1 opcode 1 \(v_mov_b32\) of gfx1100: it has 8 bytes, but is cut off"),
        ("010003d5", r"\(v_add_f32\).* cut off"),
        ("0000", r"\(bytes 00 00\): it is cut off"),
        ("", r"\(bytes none\): it is cut off"),
        ("000f00f000000000", r"MIMG \(image\) opcode 0"),
        ("ffffffff", "gfx1100 has no such format"),
        ("000181be", r"\(s_mov_b64\) of gfx1100: 2 scalar registers cannot start at 1"),
    ],
)
def test_what_is_no_instruction_is_reported(data, message):
    with pytest.raises(UnknownInstruction, match=message) as caught:
        decode(bytes(4) + bytes.fromhex(data), 4, "gfx1100", 32)
    assert caught.value.offset == 4


def test_another_architecture_is_refused():
    with pytest.raises(FormatError, match="cannot decode gfx90a"):
        decode(bytes(4), 0, "gfx90a", 64)
