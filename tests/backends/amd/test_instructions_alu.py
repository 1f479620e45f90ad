"""Arithmetic instructions against the reference, in random encodings.

Encodings are made from the decoder's tables, since LLVM 19 cannot assemble the halves of registers.
Each opcode runs once, on one architecture. AMD_CORPUS=all runs each form of each many times on all.
"""

import random
import re
import zlib

import numpy as np
import pytest
from amd_support.machine import MACHINES, USUAL, Wave, assemble, needs_assembler
from amd_support.reference.interpreter import IMPLIED, Interpreter, forgive, has_mask_result
from amd_support.reference.numbers import bits_of, is_float, shape_of, size_of, type_of, width_of
from amd_support.reference.table import op_named
from amd_support.sampling import EVERYTHING, some

from weftgrad.backends.amd.isa.decoder import UnknownInstruction, decode
from weftgrad.backends.amd.isa.disassembler import text_of
from weftgrad.backends.amd.isa.formats import DUAL_FIRST, DUAL_SECOND, layouts
from weftgrad.backends.amd.isa.instruction import EXEC, Kind
from weftgrad.backends.amd.isa.tables import opcodes
from weftgrad.backends.amd.lifter.meanings import meaning_of

pytestmark = needs_assembler

# Each type has three sources, from this register on and two apart. Results come after them all.
SOURCES = {"f16": 4, "f32": 10, "bf16": 10, "f64": 16, "int": 22}
FIRST_RESULT, SAVED_EXEC = 32, 30
ALU = ("SOP1", "SOP2", "SOPC", "SOPK", "VOP1", "VOP2", "VOPC", "VOP3", "VOP3P")
# The opcodes of these formats that are not arithmetic, or that have tests of their own.
ELSEWHERE = re.compile(
    r"wmma|mfma|lane|movrel|_div_|v_swap|gpr_idx|pc_b64|[gs]etreg|s_call|s_(wait|version|sleep)|"
    r"sendmsg|barrier|v_(nop|pipeflush|clrexcp)"
)


def _edges(kind):
    if kind == "int":
        words = [0, 1, 2, 3, 7, 12, 31, 32, 33, 63, 64, 255, 0x7FFF, 0x8000, 0xFFFF, 0x10000]
        words += [0x7F_FFFF, 0x80_0000, 2**31 - 1, 2**31, 0x0B0A_0908, 0x0407_0C0D, 0x7FFF_8000]
        return words + [-word % 2**32 for word in words] + [0x8_0004, 0x20_0000, 0x28_001C]
    facts, top = np.finfo(type_of(kind)), bits_of(np.inf, kind)
    values = [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 240, 248, 255.5, 448, 464, 465, 2.0**-10]
    values += [32767, 32768, 57344, 61440, 65504, 65520, 2.0**31, 2.0**32, np.inf, np.nan, 1e-7]
    values += [facts.max, facts.smallest_normal, facts.smallest_subnormal, facts.eps]
    with np.errstate(over="ignore"):
        bits = [bits_of(value, kind) for value in values]
    bits += [bits[2] - 1, bits[4] - 1, bits[4] + 1, bits[-3] - 1, 2 * bits[-3] - 1, top + 1]
    return bits + [x | 1 << size_of(kind) - 1 for x in bits]


EDGES = {kind: np.array(_edges(kind), np.uint64) for kind in ("int", "f16", "f32", "f64")}


def family_of(kind):
    element = "f32" if kind in ("mix32", "bf16") else shape_of(kind)[1]
    return element if element in EDGES else "int"


def values(family, rng, count):
    """Two words of each: a mix of edges, any bits, and numbers of a modest size."""
    size = 32 if family == "int" else size_of(family)
    dtype, count = np.dtype(f"u{size // 8}"), count * 64 // size
    modest = rng.integers(-160, 160, count).astype(dtype)
    if family != "int":
        modest = (rng.normal(size=count) * 4.0 ** rng.integers(-3, 5, count)).astype(
            f"f{size // 8}"
        )
    edges = rng.choice(EDGES[family], count).astype(dtype)
    choices = [edges, edges, modest.view(dtype), rng.integers(0, 2**size, count, dtype)]
    return np.choose(rng.integers(0, 4, count), choices).view(np.uint32).reshape(-1, 2).T


def random_wave(architecture, lanes, rng, results, vectors, scalars):
    """`results` has the family of each destination, since some instructions read theirs."""
    wave = Wave.random(architecture, lanes, rng, vectors, scalars)
    sources = {SOURCES[family] + 2 * i: family for family in EDGES for i in range(3)}
    for first, family in (sources | results).items():
        words = values(family, rng, lanes + 1 if first < vectors else 1)
        wave.s[first : first + 2 * (first < scalars)] = words[: 2 * (first < scalars), 0]
        if first < vectors:
            wave.v[first : first + 2] = words[:, 1:]
    for first in (SOURCES[family] for family in EDGES):  # Equal sources are an edge too.
        wave.v[first + 2 : first + 4, :6] = wave.v[first : first + 2, :6]
        if rng.random() < 0.15:
            wave.s[first + 2 : first + 4] = wave.s[first : first + 2]
    wave.s[SAVED_EXEC : SAVED_EXEC + 2] = wave.s[EXEC:]
    return wave


# ---- Random encodings ----


def _source_code(chance, parameter, register, is_plain):
    kinds = [k for k in parameter.kinds if k != "a"]
    kind = kinds[0] if is_plain or chance.random() < 0.6 else chance.choice(kinds)
    constant = chance.choice((chance.randrange(128, 209), chance.randrange(240, 249), 248))
    half = 256 + register + 128 * chance.getrandbits(1)
    return {"v": 256 + register, "h": half, "s": register, "c": constant, "l": 255}[kind]


def _modifiers(chance, name, op, layout):
    """Those that AMD defines for the opcode."""
    element, coin = shape_of(op.gives)[1], chance.getrandbits
    gives_float = is_float(element) and size_of(element) > 8 and not re.search("dot|_[bf].8", name)
    found = {"sd": coin(1), "omod": coin(2) * coin(1) * gives_float}
    found["clamp"] = coin(1) * coin(1) * gives_float or coin(1) * op.saturates
    if layout.format == "VOP3P":
        picks = 7 if re.search("pk|mix", name) else 3 * ("dot2" in name)
        signs = 3 if "iu" in name else 4 if "dot4_f" in name else 7 * is_float(element)
        found |= {"op_sel": coin(3) & picks, "neg_lo": coin(3) & signs}
        high = coin(3) | 7 - picks
        neg_hi = coin(3) & signs & (0 if "iu" in name else 3 if "dot2" in name else 7)
        return found | {"op_sel_hi": high & 3, "op_sel_hi2": high >> 2, "neg_hi": neg_hi}
    sizes = [0 if kind in (*IMPLIED, "flag") else width_of(kind) for kind in (op.gives, *op.takes)]
    halves = sum((size == 16) << i for i, size in enumerate(sizes[1:4])) | (sizes[0] == 16) << 3
    found["op_sel"] = coin(4) & (halves | 3 * (sizes[1] == 8) | 12 * (sizes[0] == 8))
    found["op_sel"] *= not name.startswith("v_s_")
    for key, kind in zip(("dst_sel", "src0_sel", "src1_sel"), (op.gives, *op.takes), strict=False):
        is_half = kind == "f16" or (key != "dst_sel" and kind[:2] == "2x")
        is_whole = kind in ("f32", "2xf32")
        found[key] = 6 if is_whole else chance.randrange(4 * is_half, 7)
    found["dst_unused"] = chance.choice((0, 2) if is_float(element) else (0, 1, 2))
    return found


def random_fields(chance, layout, name, form, to, mask, is_plain=False, sources=SOURCES):
    op, bits = op_named(name), 0
    results = 0 if op.gives == "flag" else 1 + has_mask_result(name)
    first = len(form.parameters) - 2 if op.gives == "flag" else results
    for position, parameter in enumerate(form.parameters):
        if (slot := layout.slots.get(parameter.slot)) is None:
            continue
        kind = op.takes[position - first] if position >= first else None
        if kind is None:
            is_vector = parameter.kinds[0] in "vh"
            code = to if is_vector or name.startswith(("s_", "v_s_")) else mask
            code += 128 * chance.getrandbits(1) * (parameter.kinds[0] == "h")
        elif parameter.kinds == "i":
            code = chance.choice((0, 1, 0x7FFF, 0x8000, 0xFFFF, chance.getrandbits(16)))
        else:
            tested = name[-3:] if "class" in name and position == first else kind
            register = sources["int" if kind == "mask" else family_of(tested)] + 2 * (
                position - first
            )
            is_fixed = is_plain or kind == "mask" or "8" in kind[-1]
            code = _source_code(chance, parameter, register, is_fixed)
            bits |= slot.scalar * (code < 256)
            if not is_plain and (tested in ("f16", "f32", "f64") or re.search("cnd|v_mov", name)):
                flags = (slot.negated, slot.absolute) if kind != "mask" else ()
                bits |= sum(flag for flag in flags if chance.random() < 0.3)
            elif chance.random() < 0.5 and not re.search("f.?8", kind):
                bits |= slot.sign_extended
        bits |= code // slot.scale << slot.low & slot.mask
    modifiers = _modifiers(chance, name, op, layout)
    for key, field in layout.modifiers.items():
        is_needed = "_sel" in key or not is_plain
        bits |= modifiers[key] * is_needed << field.low
    return bits


def encode(chance, machine, layout, opcode, to, mask, **options):
    name, form = opcodes(machine[0])[layout.name, opcode]
    for _ in range(50):
        bits = min(layout.patterns) & ~layout.opcode.mask | opcode << layout.opcode.low
        bits |= random_fields(chance, layout, name, form, to, mask, **options)
        literal = int(chance.choice(EDGES[chance.choice(("int", "f32"))]))
        bits = bits & ~form.fixed_mask | form.fixed_bits | literal << 8 * layout.size
        try:
            return decode(bits.to_bytes(16, "little"), 0, *machine)
        except UnknownInstruction:
            continue
    raise AssertionError(f"no encoding of {name} is valid")


def forms_of(architecture):
    """For each name that the reference has: its layouts and opcodes, but for those with DPP."""
    by_name, found = {layout.name: layout for layout in layouts(architecture)}, {}
    for (layout, opcode), (name, _) in opcodes(architecture).items():
        is_plain = "DPP" not in layout and "accvgpr" not in name
        if by_name[layout].format in ALU and is_plain and op_named(name):
            found.setdefault(name, []).append((by_name[layout], opcode))
    return found


# ---- Running and comparing ----


def instructions_in(code, machine):
    offset = 0
    while offset < len(code):
        yield (instruction := decode(code, offset, *machine))
        offset = instruction.end


def words_of(instruction):
    return ".long " + ", ".join(map(str, np.frombuffer(instruction.data, np.uint32)))


def differences(wave, code, instructions):
    """The registers that differ from the reference's, each with an example."""
    found, interpreter = wave.after(code), Interpreter(expected := wave.copy())
    for instruction in instructions:
        interpreter.execute(instruction)
    forgive(interpreter.floats, found, expected)
    wrong = {}
    for n in np.flatnonzero(found.s != expected.s).tolist():
        wrong["s", n] = None, f"s{n} is {found.s[n]:#x}, not {expected.s[n]:#x}"
    for n, lane in np.argwhere(found.v != expected.v).tolist():
        wrong["v", n] = lane, f"v{n}[{lane}] is {found.v[n, lane]:#x}, not {expected.v[n, lane]:#x}"
    return wrong


def _explained(instruction, wave, lane, fault):
    sources = [
        (wave.s if x.kind is Kind.SCALAR else wave.v[:, lane or 0])[x.value : x.value + x.count]
        for x in instruction.operands
        if x.kind in (Kind.SCALAR, Kind.VECTOR)
    ]
    before = " ".join(words[::-1].astype(">u4").tobytes().hex() for words in sources)
    return f"{text_of(instruction, wave.architecture)}: {fault}, from {before}"


def check_apart(machine, cases, seed, rounds, mode):
    """Each instruction has results of its own, so that a fault names it."""
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    lines, owners, results = [f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 8), {mode}"], {}, {}
    vectors = scalars = FIRST_RESULT
    for layout, opcode, is_plain in cases:
        name, _ = opcodes(machine[0])[layout.name, opcode]
        op, is_scalar = op_named(name), name.startswith(("s_", "v_s_"))
        to = scalars if is_scalar else vectors
        instruction = encode(chance, machine, layout, opcode, to, scalars, is_plain=is_plain)
        lines.append(words_of(instruction))
        if op.gives != "flag":
            results[to] = family_of(op.gives)
            count = max(width_of(op.gives) // 32, 2)
            owners |= {("s" if is_scalar else "v", to + i): instruction for i in range(count)}
            scalars, vectors = (scalars + 2, vectors) if is_scalar else (scalars, vectors + count)
        pair, first = f"s[{scalars}:{scalars + 1}]", scalars
        if name.startswith("s_"):
            lines.append(f"s_cselect_b64 {pair}, {'exec' if 'exec' in name else 1}, 0")
            scalars += 2
        elif op.gives == "flag" or has_mask_result(name):
            writes_vcc = any(x.value == 106 and x.kind is Kind.SCALAR for x in instruction.operands)
            if writes_vcc or "cmpx" in name:
                lines.append(f"s_xor_b64 {pair}, {pair}, {'exec' if 'cmpx' in name else 'vcc'}")
            scalars += 2
        if re.search("exec|cmpx", name):
            lines.append(f"s_mov_b64 exec, s[{SAVED_EXEC}:{SAVED_EXEC + 1}]")
        owners |= {("s", n): instruction for n in range(first, scalars)}

    code = assemble("\n".join(lines), *machine)
    instructions, faults = list(instructions_in(code, machine)), {}
    for _ in range(rounds):
        wave = random_wave(*machine, rng, results, vectors, scalars)
        for key, (lane, fault) in differences(wave, code, instructions).items():
            owner = owners.get(key)
            faults[id(owner)] = _explained(owner, wave, lane, fault) if owner else fault
    assert not faults, "\n".join(faults.values())


def batches():
    """Of what one kernel has registers for."""
    tables = {architecture: forms_of(architecture) for architecture, _ in USUAL}
    for machine in MACHINES if EVERYTHING else USUAL:
        groups = {"scalar": [], "mask": [], "vector": []}
        for name, forms in tables[machine[0]].items():
            chance, has_it = random.Random(name), [a for a in tables if name in tables[a]]
            is_comparison = bool(re.match("._cmp.?_(?!class)", name))
            if EVERYTHING:
                cases = [
                    (*form, i == 0)
                    for form in forms
                    for i in range(is_comparison, 3 - is_comparison)
                ]
            elif chance.choice(has_it) != machine[0] or (is_comparison and chance.random() < 0.7):
                continue
            else:
                cases = [(*chance.choice(forms), False)]
            has_mask = name.startswith("v_cmp") or has_mask_result(name)
            group = "scalar" if re.match("(v_)?s_", name) else "mask" if has_mask else "vector"
            groups[group] += cases
        for group, size in (("scalar", 17), ("mask", 34), ("vector", 42)):
            if machine not in USUAL and group != "mask":  # The others do not depend on the size.
                continue
            random.Random(0).shuffle(groups[group])
            for at in range(0, len(groups[group]), size):
                label = f"{machine[0]}-{machine[1]}-{group}-{at // size}"
                mode = 0xF0 * (at // size % 3 != 1)  # Without those bits, subnormals are flushed.
                yield pytest.param(machine, groups[group][at : at + size], group, mode, id=label)


@pytest.mark.slow(keep=7)
@pytest.mark.parametrize(("machine", "cases", "group", "mode"), list(batches()))
def test_opcodes(machine, cases, group, mode, request):
    rounds = 30 if group == "scalar" else 2
    check_apart(machine, cases, zlib.crc32(request.node.name.encode()), rounds, mode)


@pytest.mark.parametrize("architecture", [name for name, _ in USUAL])
def test_the_reference_has_every_arithmetic_opcode(architecture):
    table = opcodes(architecture).items()
    names = {name for (layout, _), (name, _) in table if layout.partition("+")[0] in ALU}
    lacking = [name for name in names if meaning_of(name) and not op_named(name)]
    assert not [name for name in lacking if not ELSEWHERE.search(name)]


def check_together(machine, text, seed=0, rounds=4, mode=0xF0):
    """Instructions that may use each other's results."""
    code = assemble(f"s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 8), {mode}\n{text}", *machine)
    instructions, rng = list(instructions_in(code, machine)), np.random.default_rng(seed)
    for _ in range(rounds):
        wrong = differences(random_wave(*machine, rng, {}, 64, 36), code, instructions)
        listing = "\n".join(text_of(instruction, machine[0]) for instruction in instructions)
        assert not wrong, f"{list(wrong.values())} after\n{listing}"


CORNERS = {
    "gfx1100": """
        v_mul_f32 v32, v10, v12 mul:2
        v_add_f64 v[34:35], v[16:17], 0.15915494309189532
        v_dot2acc_f32_f16 v12, 2.0, v4
        v_cvt_floor_i32_f32 v36, v10
        v_cvt_pk_rtz_f16_f32 v37, v10, v14 clamp
        s_max_i32 s32, s22, s22""",
    "gfx1201": """
        v_cvt_f32_i32 v32, v22 div:2
        v_mul_f16 v33, v4, v6 div:2
        v_cvt_f64_f32 v[34:35], v10 mul:4
        v_dot2_f32_bf16 v36, v10, 1.0, v14
        v_cvt_nearest_i32_f32 v37, v10
        v_fma_dx9_zero_f32 v38, v10, v12, v14""",
    "gfx942": """
        v_lshl_add_u64 v[32:33], v[22:23], v24, v[26:27]
        v_mad_f16 v34, v4, v6, v8
        v_mad_legacy_u16 v35, v22, v24, v26
        v_pk_mul_f32 v[36:37], v[10:11], 2.0 op_sel_hi:[1,0]
        s_max_u32 s32, s22, s22""",
}


@pytest.mark.parametrize("machine", USUAL, ids=str)
def test_corners_of_the_manuals(machine):
    check_together(machine, CORNERS[machine[0]], rounds=12)


@pytest.mark.parametrize("machine", some(USUAL[:2], 2), ids=str)
def test_both_halves_of_a_dual_issue_read_before_they_write(machine):
    chance = random.Random(0)
    table = {op: entry for (layout, op), entry in opcodes(machine[0]).items() if layout == "VOPD"}
    lines = []
    for turn, second in enumerate(table):
        first = [opcode for opcode in table if opcode < 16][-turn % 14]
        bits = min(DUAL_SECOND.patterns) | 0x3FC0_0000 << 64
        for layout, opcode in ((DUAL_FIRST, first), (DUAL_SECOND, second)):
            bits |= random_fields(chance, layout, *table[opcode], 32 + 2 * turn % 32, 0, True)
            bits |= opcode << layout.opcode.low
        lines.append(words_of(decode(bits.to_bytes(12, "little"), 0, *machine)))
    check_together(
        machine, "\n".join([*lines[:16], "v_dual_mov_b32 v22, v23 :: v_dual_mov_b32 v23, v22"])
    )
    check_together(machine, "\n".join(lines[16:]))


# What mixes masks, scalars and vectors. V, W, S and M stand for any of a few registers.
TANGLE = """
    v_cmp_lt_u32 M, V, V | v_cmp_gt_i32 M, S, V | v_cmp_eq_u32 M, S, 0 | v_cmp_t_i32 M, V, V
    v_cndmask_b32_e64 V, V, V, M | v_add_co_u32 V, M, V, V | CARRY V, M, V, V, M
    v_xor_b32 V, S, V | v_mov_b32 V, S | v_alignbit_b32 V, V, V, 7 | v_mbcnt_lo_u32_b32 V, S, V
    v_lshlrev_b64 W, V, W | v_mad_u64_u32 W, M, V, V, W | v_mad_u16 V, V, V, V
    s_and_bN M, M, M | s_xor_bN M, M, exec | s_orn2_bN M, M, M | s_not_bN M, M | s_mov_bN M, exec
    s_cselect_bN M, M, M | s_bcnt1_i32_bN S, M | s_addc_u32 S, S, S | s_xor_b32 S, S, S
    s_or_saveexec_bN M, M | s_and_saveexec_bN M, M | s_or_bN exec, exec, M | s_mov_bN exec, -1
    s_xor_bN exec, exec, M | s_mov_bN exec, M | v_cmpx_ne_u32_e32 TO V, V"""


@pytest.mark.parametrize("seed", range(40 if EVERYTHING else 1))
@pytest.mark.parametrize("machine", MACHINES[1:4], ids=str)
def test_tangled_registers(machine, seed):
    """Within a run, the lifter has neither vectors in memory nor the bits of masks."""
    chance, (architecture, lanes) = random.Random(f"{machine}{seed}"), machine
    is_cdna = architecture == "gfx942"
    choices = {
        "V": ["v22", "v23", "v24", "v25", "v26"],
        "W": ["v[22:23]", "v[24:25]"] + ["v[23:24]"] * (not is_cdna),
        "S": ["s22", "s23", "s24", "vcc_lo"],
        "M": ["s22", "s24", "vcc_lo"] if lanes == 32 else ["s[22:23]", "s[24:25]", "vcc"],
        "N": [str(lanes)],
        "TO": ["vcc," * is_cdna],
        "CARRY": ["v_addc_co_u32" if is_cdna else "v_add_co_ci_u32"],
    }
    patterns = re.split(
        r"\||\n", TANGLE.strip().replace(" exec", " exec_lo" if lanes == 32 else " exec")
    )
    patterns = [x for x in patterns if architecture != "gfx1201" or "cmp_t" not in x]
    lines = []
    for turn in range(60):
        line = chance.choice(patterns)
        lines.append(re.sub("[A-Z]+", lambda x: chance.choice(choices[x[0]]), line))
        if turn % 4 == 3:  # Or most results would be overwritten unseen.
            lines.append(f"v_xor_b32 v{32 + turn // 4}, v{22 + turn % 5}, v{22 + turn % 3}")
    check_together(machine, "\n".join(lines), seed)


# ---- Division ----


def _division(size, lanes):
    """What compilers emit for a correctly rounded quotient."""
    text = """
        v_div_scale_fN D, M, B, B, A
        v_rcp_fN R, D
        v_div_scale_fN T, C, A, B, A
        v_fma_fN E, -D, R, 1.0
        v_fma_fN R, E, R, R
        v_mul_fN Q, T, R
        v_fma_fN E, -D, Q, T
        v_fma_fN Q, E, R, Q
        v_fma_fN E, -D, Q, T
        v_div_fmas_fN Q, E, R, Q
        v_div_fixup_fN O, Q, B, A"""
    names = {letter: 4 + 2 * i for i, letter in enumerate("ABODTREQ")}
    words = {k: f"v[{n}:{n + size // 32 - 1}]" for k, n in names.items()} | {"N": str(size)}
    words |= {"M": "s4", "C": "vcc_lo"} if lanes == 32 else {"M": "s[4:5]", "C": "vcc"}
    return re.sub("[A-Z]", lambda x: words[x[0]], text)


@pytest.mark.parametrize("size", [32, 64])
def test_division_is_correctly_rounded(size):
    machine, rng, kind = USUAL[2], np.random.default_rng(size), f"f{size}"
    dtype, facts = np.dtype(f"f{size // 8}"), np.finfo(f"f{size // 8}")
    code = assemble(_division(size, machine[1]), *machine)
    edges = EDGES[kind].astype(f"u{size // 8}").view(dtype)
    count = 64 * (1500 if EVERYTHING else 30)

    def spread(exponents):
        """Short significands make for ties."""
        places = rng.choice([2, 6, facts.nmant], count)
        return np.ldexp(1 + rng.integers(0, 2**places) / 2.0**places, exponents).astype(dtype)

    with np.errstate(all="ignore"):
        below = rng.integers(facts.minexp - facts.nmant, facts.maxexp, count)
        tiny = facts.minexp - rng.integers(-2, facts.nmant + 3, count)
        gaps = [tiny, facts.maxexp - rng.integers(-1, 40, count), rng.permutation(below) - below]
        above = below + np.choose(rng.integers(0, 3, count), gaps)
        a = np.concatenate([np.repeat(edges, len(edges)), spread(above)])
        b = np.concatenate([np.tile(edges, len(edges)), -spread(below)])
        exact = a / b
    wave = Wave.random(*machine, rng, vectors=20)
    wave.turn_all_on()
    for at in range(len(a) % 64, len(a), 64):
        part, words = slice(at, at + 64), size // 32
        for first, x in ((4, a), (6, b)):
            wave.v[first : first + words] = x[part].view(np.uint32).reshape(64, words).T
        found = wave.after(code).v[8 : 8 + words].T.copy().view(dtype).ravel()
        is_same = (found == exact[part]) & (np.signbit(found) == np.signbit(exact[part]))
        wrong = ~(is_same | np.isnan(found) & np.isnan(exact[part]))
        assert not wrong.any(), (a[part][wrong], b[part][wrong], found[wrong])
