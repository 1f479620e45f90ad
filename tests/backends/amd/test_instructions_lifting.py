"""Each opcode is lifted to valid kernel IR, or refused by name before anything is compiled."""

import random
import re
from itertools import islice

import pytest
from amd_support.machine import MACHINES, USUAL
from amd_support.sampling import EVERYTHING, some

from weftgrad.backends.amd.isa.decoder import UnknownInstruction, decode
from weftgrad.backends.amd.isa.disassembler import text_of
from weftgrad.backends.amd.isa.formats import DUAL_FIRST, layouts
from weftgrad.backends.amd.isa.tables import opcodes
from weftgrad.backends.amd.lifter.flow import Program, find_graph
from weftgrad.backends.amd.lifter.lift import check_known, lift
from weftgrad.backends.amd.lifter.meanings import meaning_of
from weftgrad.backends.amd.lifter.native import processor
from weftgrad.errors import FormatError
from weftgrad.ir.kernel.verifier import verify

# Registers with a job, constants, the clock's message, what the hardware supplies, a literal, and
# the last vectors.
CODES = (0, 104, 106, 108, 124, 125, 126, 128, 131, 192, 208, 235, 240, 248, 251, 253, 255)
CODES += 508, 511
# The opcodes that docs/amd.md lists as not lifted.
REFUSED = re.compile(
    r"buffer_\w+_format_.*|buffer_load_lds_.*|(global|scratch)_(load|store)_block|.*_ordered_.*|"
    r"s_(buffer_)?(atomic|store)_.*|s_scratch_.*|s_dcache_discard.*|"
    r"ds_(gws_.*|append|consume|.*_gs_reg_rtn|bvh_.*|condxchg.*|wrxchg2.*|storexchg_2addr.*)|"
    r"s_barrier_(init|join|leave|signal_isfirst)|s_get_barrier_state|s_wakeup_barrier|"
    r"s_cbranch_(cdbg.*|._fork|join)|s_subvector_.*|s_setvskip|s_rfe_.*|s_endpgm_saved|"
    r"s_sendmsghalt|s_setkill|s_code_end|v_illegal|"
    r"._movrelsd_2_b32|v_swaprel_b32|v_mullit_f32|v_screen_partition_4se_b32"
)
REFUSED_FORMS = re.compile(r"v_movrel\w+ in .*DPP.*")
REFUSED_ON = {
    ("gfx942", 64): "s_setreg_b32 in SOPK",  # Its source must be known, and only RDNA has `null`.
    ("gfx1201", 64): "v_swmmac_i32_16x16x32_iu4 in VOP3P",
}


def random_instruction(chance, machine, key):
    layout = next(x for x in layouts(machine[0]) if x.name == key[0])
    opcode, (name, form) = key[1], opcodes(machine[0])[key]
    for _ in range(5000):
        bits = chance.choice(sorted(layout.patterns)) & ~layout.opcode.mask
        bits |= opcode << layout.opcode.low | chance.getrandbits(32) << 8 * layout.size
        slots = [layout.slots[x.slot] for x in form.parameters if x.slot in layout.slots]
        if layout.name == "VOPD":
            slots += DUAL_FIRST.slots.values()
            bits |= chance.getrandbits(4) << DUAL_FIRST.opcode.low
        for slot in slots:
            code = chance.choice((chance.choice(CODES), 256 + 4 * chance.randrange(8)))
            code = chance.choice((0, 1, 0x3801, 0xFFFF)) if slot.width == 16 else code
            flags = slot.negated, slot.absolute, slot.sign_extended, slot.scalar, slot.accumulator
            bits |= code // slot.scale << slot.low & slot.mask
            bits |= sum(flag for flag in flags if chance.random() < 0.2)
        for field in layout.modifiers.values():
            bits |= chance.getrandbits(field.width) * chance.getrandbits(1) << field.low
        try:
            return decode(
                (bits & ~form.fixed_mask | form.fixed_bits).to_bytes(16, "little"), 0, *machine
            )
        except UnknownInstruction:
            continue
    raise AssertionError(f"no encoding of {name} is valid")


def program_of(instruction, machine, mode=0xF0):
    """It ends after the instruction, and wherever that may branch to."""
    last = next(op for (_, op), (name, _) in opcodes(machine[0]).items() if name == "s_endpgm")
    code = instruction.data + (0xBF80_0000 | last << 16).to_bytes(4, "little") * 0x3802
    return Program("test", *machine, code, 0, mode, (range(len(code)),))


def keys_of(architecture, refused):
    table = opcodes(architecture).items()
    return [key for key, (name, _) in table if bool(REFUSED.fullmatch(name)) == refused]


@pytest.mark.parametrize("machine", USUAL, ids=str)
def test_what_the_docs_list_is_refused_by_the_check_at_load(machine):
    chance = random.Random(0)
    for key in keys_of(machine[0], refused=True):
        instruction = random_instruction(chance, machine, key)
        program = program_of(instruction, machine)
        words = rf"`{instruction.name}.*\({instruction.data.hex(' ')}\) at 0x0 .* does not have"
        with pytest.raises(FormatError, match=words):
            check_known(program, find_graph(program))


@pytest.mark.parametrize("machine", USUAL, ids=str)
def test_every_other_opcode_has_a_meaning(machine):
    names = {name for name, _ in opcodes(machine[0]).values() if not REFUSED.fullmatch(name)}
    assert [name for name in names if not meaning_of(name)] == []


def is_lifted(chance, machine, key):
    instruction = random_instruction(chance, machine, key)
    program = program_of(instruction, machine, chance.choice((0, 0xF0)))
    try:
        verify(lift(program, find_graph(program), processor().target(1)).kernel)
    except FormatError:  # For an operand or a mode.
        return False
    except Exception as error:
        error.add_note(text_of(instruction, machine[0]))
        raise
    return True


@pytest.mark.parametrize("machine", MACHINES if EVERYTHING else USUAL, ids=str)
def test_each_form_is_lifted_in_some_random_encoding_and_none_crashes(machine):
    chance, never = random.Random(f"{machine}"), []
    for key in some(keys_of(machine[0], refused=False), 17):
        if key[0] == "VOPD" and machine[1] == 64:  # Only waves of 32 have dual issue.
            continue
        tries = (is_lifted(chance, machine, key) for _ in range(1000))
        first = list(islice(tries, 3 if EVERYTHING else 1))  # All are made, as any may crash.
        if not any(first) and not any(tries):
            never.append(f"{opcodes(machine[0])[key][0]} in {key[0]}")
    never = [form for form in never if form != REFUSED_ON.get(machine)]
    assert [form for form in never if not REFUSED_FORMS.fullmatch(form)] == []


def test_a_relative_move_from_what_is_not_a_register_is_refused():
    machine = "gfx1100", 32
    program = program_of(decode(bytes.fromhex("fd4180be"), 0, *machine), machine)  # From src_scc.
    with pytest.raises(FormatError, match=r"s_movrels_b64.*not a register"):
        lift(program, find_graph(program), processor().target(1))


def test_only_a_wave_of_64_has_four_index_keys():
    code = bytes.fromhex("045850cc0011321c")
    assert text_of(decode(code, 0, "gfx1201", 64), "gfx1201").endswith("index_key:3")
    with pytest.raises(UnknownInstruction, match="no such index key"):
        decode(code, 0, "gfx1201", 32)
