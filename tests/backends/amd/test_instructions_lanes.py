"""Instructions that move values between lanes or choose their registers, and the float modes."""

import itertools

import numpy as np
import pytest
from amd_support.machine import MACHINES, USUAL, Wave, needs_assembler
from amd_support.sampling import EVERYTHING, some

from weftgrad.backends.amd.isa.instruction import EXEC, M0, VCC
from weftgrad.errors import FormatError

pytestmark = needs_assembler
GFX1100, GFX1201, GFX942 = USUAL
RDNA = [machine for machine in MACHINES if machine != GFX942]
KEPT = object()  # For a lane that is not written.


def random_wave(machine, vectors=16):
    return Wave.random(*machine, np.random.default_rng(vectors), vectors)


def check(wave, cases):
    """A case is an instruction with D for its result, and what each lane gets. They start at v8."""
    found = wave.after(
        "\n".join(text.replace(" D,", f" v{n},") for n, (text, _) in enumerate(cases, 8))
    )
    on = wave.on
    for n, (text, value_of) in enumerate(cases, 8):
        values = [value_of(lane) if on[lane] else KEPT for lane in range(wave.lanes)]
        expected = [old if x is KEPT else x for old, x in zip(wave.v[n], values, strict=True)]
        assert found.v[n].tolist() == expected, text


def _in_row(lane, place):
    return lane // 16 * 16 + place if 0 <= place < 16 else None


def _controls(is_cdna):
    """Each with the lane that a lane reads, if any."""
    for n in some(range(1, 16), 15, 4):
        yield f"row_shl:{n}", lambda i, n=n: _in_row(i, i % 16 + n)
        yield f"row_shr:{n}", lambda i, n=n: _in_row(i, i % 16 - n)
        yield f"row_ror:{n}", lambda i, n=n: _in_row(i, (i - n) % 16)
        yield f"row_{'newbcast' if is_cdna else 'share'}:{n}", lambda i, n=n: _in_row(i, n)
        if not is_cdna:
            yield f"row_xmask:{n}", lambda i, n=n: _in_row(i, i % 16 ^ n)
    yield "quad_perm:[2,0,3,3]", lambda i: i // 4 * 4 + (2, 0, 3, 3)[i % 4]
    yield "row_mirror", lambda i: _in_row(i, 15 - i % 16)
    yield "row_half_mirror", lambda i: i // 8 * 8 + 7 - i % 8
    if is_cdna:
        yield "wave_shl:1", lambda i: i + 1 if i < 63 else None
        yield "wave_shr:1", lambda i: i - 1 if i > 0 else None
        yield "wave_rol:1", lambda i: (i + 1) % 64
        yield "wave_ror:1", lambda i: (i - 1) % 64
        yield "row_bcast:15", lambda i: i // 16 * 16 - 1 if i > 15 else i
        yield "row_bcast:31", lambda i: min(i, 31)


def _dpp_case(wave, control, source_of, rows, banks, zeros, any_lane):
    on = wave.on

    def value_of(lane):
        source = source_of(lane)
        is_valid = source is not None and (any_lane or on[source])
        if not (rows >> lane // 16 & 1 and banks >> lane % 16 // 4 & 1 and (is_valid or zeros)):
            return KEPT
        return (wave.v[4, source] if is_valid else 0) ^ wave.v[5, lane]

    flags = f"row_mask:{rows} bank_mask:{banks}{' bound_ctrl:1' * zeros}{' fi:1' * any_lane}"
    return f"v_xor_b32_dpp D, v4, v5 {control} {flags}", value_of


@pytest.mark.parametrize("machine", MACHINES if EVERYTHING else USUAL[1:], ids=str)
def test_dpp(machine):
    wave = random_wave(machine, 248 if EVERYTHING else 40)
    flags = itertools.cycle(itertools.product((0, 1), (0,) if wave.is_cdna else (0, 1)))
    masks = itertools.cycle([(15, 15), (15, 15), (0b1010, 15), (15, 0b0111), (0b1101, 0b1110)])
    controls = [control for control in _controls(wave.is_cdna) for _ in range(2 + EVERYTHING)]
    check(wave, [_dpp_case(wave, *control, *next(masks), *next(flags)) for control in controls])


@pytest.mark.parametrize("machine", some(RDNA, 4, 3), ids=str)
def test_permutations_in_rows(machine):
    wave, order = random_wave(machine, 24), (7, 0, 3, 3, 1, 6, 2, 5)
    v, on, picks = wave.v[4], wave.on, int(wave.s[4]) | int(wave.s[5]) << 32
    eight = [i // 8 * 8 + order[i % 8] for i in range(wave.lanes)]
    cases = [
        (f"v_mov_b32_dpp D, v4 dpp8:{list(order)}", lambda i: v[eight[i]] * on[eight[i]]),
        (f"v_mov_b32_e64_dpp D, v4 dpp8:{list(order)} fi:1", lambda i: v[eight[i]]),
        ("v_permlane64_b32 D, v4", lambda i: v[(i + 32) % 64] if wave.lanes == 64 else KEPT),
    ]
    forms = [("16_b32 D, v4, s4, s5", lambda i: picks >> i % 16 * 4 & 15)]
    forms += [("16_var_b32 D, v4, v5", lambda i: wave.v[5, i] % 16)] * (machine[0] == "gfx1201")
    for (text, pick), crosses, (any_lane, zeros) in itertools.product(
        forms, (0, 1), ((0, 0), (1, 0), (0, 1))
    ):
        sources = [(i // 16 ^ crosses) * 16 + pick(i) for i in range(wave.lanes)]
        values = [v[i] if on[i] or any_lane else 0 if zeros else KEPT for i in sources]
        text = f"v_permlane{'x' * crosses}{text} op_sel:[{any_lane},{zeros}]"
        cases.append((text, values.__getitem__))
    check(wave, cases)


# The manuals' own examples, in which lanes count from 1.
SWIZZLES = {
    0xE000: "1 11 9 19 5 15 d 1d 3 13 b 1b 7 17 f 1f 2 12 a 1a 6 16 e 1e 4 14 c 1c 8 18 10 20",
    0xE010: "1 9 5 d 3 b 7 f 2 a 6 e 4 c 8 10 11 19 15 1d 13 1b 17 1f 12 1a 16 1e 14 1c 18 20",
    0xC021: "1 4 3 6 5 8 7 a 9 c b e d 10 f 12 11 14 13 16 15 18 17 1a 19 1c 1b 1e 1d 20 1f 2",
    0xC421: "1f 2 1 4 3 6 5 8 7 a 9 c b e d 10 f 12 11 14 13 16 15 18 17 1a 19 1c 1b 1e 1d 20",
}


@pytest.mark.parametrize("machine", MACHINES if EVERYTHING else MACHINES[2:4], ids=str)
def test_swizzles_and_permutes(machine):
    wave = random_wave(machine, 20)
    v, span = wave.v[4] * wave.on, 32 if machine[0] == "gfx1100" else wave.lanes
    orders = {key: [int(x, 16) - 1 for x in text.split()] for key, text in SWIZZLES.items()}
    orders["swizzle(QUAD_PERM,1,3,0,0)"] = [i // 4 * 4 + (1, 3, 0, 0)[i % 4] for i in range(32)]
    orders["swizzle(SWAP,16)"] = [(i + 16) % 32 for i in range(32)]
    orders["swizzle(REVERSE,8)"] = [i // 8 * 8 + 7 - i % 8 for i in range(32)]
    orders["swizzle(BROADCAST,4,2)"] = [i // 4 * 4 + 2 for i in range(32)]
    cases = [
        (f"ds_swizzle_b32 D, v4 offset:{key}", lambda i, o=order: v[i // 32 * 32 + o[i % 32]])
        for key, order in orders.items()
    ]
    other = [i // span * span + (int(wave.v[5, i]) + 12) // 4 % span for i in range(wave.lanes)]
    sent = {other[i]: v[i] for i in np.flatnonzero(wave.on)}
    cases.append(("ds_bpermute_b32 D, v5, v4 offset:12", lambda i: v[other[i]]))
    cases.append(("ds_permute_b32 D, v5, v4 offset:12", lambda i: sent.get(i, 0)))
    if machine[0] == "gfx1201":
        # ds_bpermute_fi_b32 with the same operands, which LLVM 19 cannot assemble.
        words = f".long {0xD800_000C | 205 << 18}, {8 + len(cases) << 24 | 0x0405}"
        cases.append((words, lambda i: wave.v[4, other[i]]))
    check(wave, cases)


def test_dpp_reads_what_the_last_instruction_wrote_before_changing_it():
    wave = random_wave(GFX942)
    wave.turn_all_on()
    found = wave.after("""
        v_not_b32 v4, v4
        v_add_u32_dpp v4, v4, v4 wave_ror:1
        v_mov_b32_dpp v5, v4 wave_rol:1
        v_mov_b64_dpp v[6:7], v[6:7] row_newbcast:3
        v_floor_f32_dpp v8, -|v9| row_mirror""")
    total = ~wave.v[4] + np.roll(~wave.v[4], 1)
    assert (found.v[4:6] == [total, np.roll(total, -1)]).all()
    assert (found.v[6:8] == wave.v[6:8, 3::16].repeat(16, 1)).all()
    mirrored = wave.v[9].view(np.float32).reshape(4, 16)[:, ::-1].ravel()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found.v[8].view(np.float32), np.floor(-abs(mirrored)))


def test_lanes_one_at_a_time_and_halves():
    wave = random_wave(GFX1201)
    wave.s[EXEC], wave.s[4] = 0xFFFF_0A00, 32 + 7
    found = wave.after("""
        v_readfirstlane_b32 s5, v4
        v_readlane_b32 s6, v4, s4
        v_writelane_b32 v5, s6, 3
        v_cmp_lt_u32_dpp vcc_lo, v4, v7 row_shr:1 fi:1
        v_swap_b32 v8, v9
        .long 0x7f14cd0b  // v_swap_b16 v10.h, v11.l
        s_mov_b32 exec_lo, 0
        v_readfirstlane_b32 s7, v4""")
    v, on = wave.v, wave.on
    assert found.s[5:8].tolist() == v[4, [9, 7, 0]].tolist()
    assert found.v[5].tolist() == [*v[5, :3], v[4, 7], *v[5, 4:]]
    is_less = [bool(on[i] and i % 16 and v[4, i - 1] < v[7, i]) for i in range(32)]
    assert found.s[VCC] == sum(bit << i for i, bit in enumerate(is_less))
    swapped = [v[9], v[8], v[10] & 0xFFFF | v[11] << 16, v[11] & 0xFFFF_0000 | v[10] >> 16]
    assert (found.v[8:12] == np.where(on, swapped, v[8:12])).all()


def test_m0_chooses_registers():
    wave = random_wave(GFX1100, 20)
    wave.s[M0], expected = 2, wave.v.copy()
    found = wave.after("""
        v_movrels_b32 v8, v4
        v_movreld_b32 v9, v5
        v_movrelsd_b32 v10, v6
        s_movrels_b64 s[10:11], s[4:5]
        s_movreld_b32 s12, s10""")
    expected[[8, 11, 12]] = np.where(wave.on, wave.v[[6, 5, 6]], wave.v[[8, 11, 12]])
    assert (found.v == expected).all()
    assert found.s[10:16].tolist() == wave.s[[6, 7, 12, 13, 6, 15]].tolist()


def test_an_index_is_added_to_the_operands_that_it_is_turned_on_for():
    wave = random_wave(GFX942, 20)
    wave.s[4], v, expected = 0x703, wave.v, wave.v.copy()
    found = wave.after("""
        s_set_gpr_idx_on s4, gpr_idx(SRC0)
        v_sub_u32 v10, v4, v5
        v_sub_co_u32 v11, vcc, v4, v5
        s_set_gpr_idx_mode gpr_idx(SRC1,DST)
        s_set_gpr_idx_idx 1
        v_sub_u32 v11, v4, v5
        s_set_gpr_idx_off
        v_accvgpr_write_b32 a4, v5
        v_accvgpr_mov_b32 a10, a4
        v_accvgpr_read_b32 v13, a10""")
    results = [v[7] - v[5], v[7] - v[5], v[4] - v[6], v[5]]
    expected[10:14] = np.where(wave.on, results, v[10:14])
    assert (found.v == expected).all()


def test_a_saved_mode_can_be_set_again():
    wave = random_wave(GFX942)
    wave.turn_all_on()
    wave.v[4] = 5  # A subnormal.
    found = wave.after("""
        s_getreg_b32 s4, hwreg(HW_REG_MODE, 4, 2)
        s_setreg_imm32_b32 hwreg(HW_REG_MODE, 4, 2), 0
        v_add_f32 v5, v4, v4
        s_setreg_b32 hwreg(HW_REG_MODE, 4, 2), s4
        v_add_f32 v6, v4, v4
        s_getreg_b32 s5, hwreg(HW_REG_HW_ID, 8, 4)""")
    assert (found.v[5, 0], found.v[6, 0], found.s[4], found.s[5]) == (0, 10, 3, 0)


@pytest.mark.parametrize(
    ("machine", "text", "why"),
    [
        (GFX942, "s_setreg_b32 hwreg(HW_REG_MODE, 4, 2), s4", "not a constant"),
        (GFX942, "s_getreg_b32 s4, hwreg(HW_REG_HW_ID)", "compute unit"),
        (GFX942, "v_mfma_f32_16x16x16_f16 v[4:7], v[8:9], v[8:9], 0 blgp:1", "broadcast"),
        (GFX1100, "s_round_mode 1", "nearest"),
        (GFX1100, "v_movrels_b32_dpp v4, v5 row_mirror", "DPP and an index"),
        (GFX1201, "v_dot2_f32_f16 v4, v5, v6, v7 clamp", "clamped"),
        (GFX1201, "s_barrier_signal_isfirst -1", "does not have"),
    ],
)
def test_what_cannot_be_followed_is_refused(machine, text, why):
    with pytest.raises(FormatError, match=why):
        random_wave(machine).after(text)
