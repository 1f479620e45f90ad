"""`weftgrad.amd` as its users meet it: arguments, faults, bad files, bare code and the command."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from amd_support.corpus import KERNELS, built, needs_clang

from weftgrad import Context, Tensor, amd
from weftgrad.backends.amd.lifter import native
from weftgrad.backends.cpu.pool import Pool
from weftgrad.cli.main import main
from weftgrad.errors import DeviceError, DTypeError, FormatError, KernelError, ShapeError, WaitError
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.printer import print_kernel

pytestmark = needs_clang

OPENCL = """
#include "gpu.h"
kernel void scale(global float *to, global const float *from, float by, int shift) {
  to[GLOBAL_X] = from[GLOBAL_X + shift] * by;
}
kernel void two(global float *a, global float *b) { a[0] = -0.0f; b[3] = 20; }
kernel void uniform_read(global int *to, constant int *from, int at) { to[LOCAL_X] = from[at]; }
kernel void in_lds(global int *to, local int *kept, int shift) {
  kept[LOCAL_X + shift] = 1;
  BARRIER();
  to[LOCAL_X] = kept[0];
}
kernel void in_scratch(global int *to, int at) {
  volatile int kept[100];
  kept[at] = 1;
  to[LOCAL_X] = kept[0];
}
kernel void count(global char *at, int shift) {
  __atomic_fetch_add((global int *)(at + shift), 1, __ATOMIC_RELAXED);
}
kernel void refuse(global int *to) { if (to[LOCAL_X] == 7) __builtin_trap(); }
kernel void wait_for_last_wave(volatile global int *flag, int last) {
  if (__builtin_amdgcn_readfirstlane(LOCAL_X) == last) flag[0] = 5;
  while (!flag[0]) {}
  flag[1 + LOCAL_X] = flag[0];
}
kernel __attribute__((reqd_work_group_size(8, 2, 1))) void fixed(global int *to) { *to = 1; }
"""
HIP = """
#include "gpu.h"
namespace demo {
__attribute__((global)) void fill(short *to, short x, double y) { to[LOCAL_X] = x + (int)y; }
}
__attribute__((global)) void twice(int *to) { *to *= 2; }
__attribute__((global)) void twice(float *to) { *to *= 2; }
struct scale { float by; };
namespace v2 { template <int N> __attribute__((global)) void add(scale *to) { to->by += N; } }
template __attribute__((global)) void v2::add<3>(scale *);
__attribute__((global)) void apply(scale s, float *to) { *to = s.by; }
"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    def build(name, text, architecture="gfx1100"):
        (source := tmp_path_factory.mktemp("amd") / name).write_text(text)
        return built(source, architecture, 2)

    return build


@pytest.fixture(scope="module")
def path(build):
    return build("running.cl", OPENCL)


@pytest.fixture(scope="module")
def module(path):
    return amd.load(path)


def assembled(text, architecture):
    command = ["llvm-mc-19", "-triple=amdgcn-amd-amdhsa", f"-mcpu={architecture}", "-show-encoding"]
    lines = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    encodings = [
        line.split("encoding: [")[1][:-1] for line in lines.splitlines() if "encoding" in line
    ]
    return bytes(int(byte, 16) for line in encodings for byte in line.split(","))


def floats(count):
    return np.arange(count, dtype=np.float32)


# ---- Arguments ----


def test_tensors_are_written_and_earlier_expressions_keep_their_values(module):
    x = Tensor(floats(12)).reshape(3, 4).T
    before, row = x + 0, x[1]
    module["scale"](x, x, 2, 0, grid=2, block=6)
    want = floats(12).reshape(3, 4).T
    assert (x.tolist(), row.tolist()) == ((2 * want).tolist(), (2 * want[1]).tolist())
    assert before.tolist() == want.tolist()


def test_writes_through_two_views_of_a_tensor_both_stay(module):
    x = Tensor([np.nan, 1, 0, 3, 4])
    module["two"](x[2:], x, grid=1, block=1)
    assert x.numpy().tobytes() == np.float32([np.nan, 1, -0.0, 20, 4]).tobytes()


def test_a_tensor_of_a_type_that_numpy_lacks(build):
    x = Tensor.zeros(3, dtype="bfloat16")
    amd.load(build("names.hip", HIP))["fill"](x, 0x4000, 64.5, grid=1, block=2)
    assert x.tolist() == [3, 3, 0]


def test_one_lifting_serves_every_grid_and_the_next_process(path, monkeypatch):
    kernel, to = amd.load(path.read_bytes())["scale"], floats(600)
    kernel.compile()
    monkeypatch.setattr(native, "lift", None)
    native._programs.clear()
    native._routines.clear()
    for grid, block in ((1, 1), (0, 5), (5, 37), (3, 200)):
        to[:] = -1
        kernel(to, floats(600), 3.0, 0, grid=grid, block=block)
        assert to.tolist() == [*range(0, 3 * grid * block, 3), *[-1] * (600 - grid * block)]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({3: ...}, DTypeError, r"takes 4 arguments \(float\*, float\*, float, int\), not 3"),
        ({0: 1.0}, DTypeError, "argument 0 is a pointer"),
        ({0: [0.0] * 4}, DTypeError, "argument 0 is a pointer"),
        ({1: np.zeros(4)}, DTypeError, "points to float32, and the array has float64"),
        ({1: floats(8)[::2]}, ShapeError, "not contiguous"),
        ({1: floats(4).astype(">f4")}, DTypeError, "cannot read"),
        ({2: floats(4)}, DTypeError, "takes float32 by value, not 16 bytes"),
        ({2: np.int32(1)}, DTypeError, "takes float32 by value"),
        ({2: "2"}, DTypeError, "takes a number"),
        ({3: 0.5}, DTypeError, "cannot hold 0.5"),
        ({3: 2**32}, DTypeError, "integer of 32 bits"),
        ({"grid": (1, 1, 1, 1)}, ShapeError, "grid is up to three"),
        ({"grid": 1.5}, ShapeError, "grid is up to three"),
        ({"grid": -1}, ShapeError, "none negative"),
        ({"grid": (1, 70000)}, ShapeError, "groups in y"),
        ({"block": 0}, ShapeError, "from 1 to 1024"),
        ({"block": 512}, ShapeError, "at most 256 threads"),
        ({"block": (70000, 0)}, ShapeError, "from 1 to 1024"),
        ({"shared": 2**32}, ShapeError, "4,294,967,296 bytes of LDS"),
        ({"shared": (4, 1 << 20)}, ShapeError, "shared is a number of bytes"),
        ({"shared": 70000}, ShapeError, "70,000 bytes of LDS"),
    ],
)
def test_wrong_arguments(module, change, error, words):
    to = floats(4)
    given = {0: to, 1: floats(4), 2: 2.0, 3: 0, "grid": 1, "block": 4} | change
    values = [given.pop(number) for number in range(4)]
    with pytest.raises(error, match=words):
        module["scale"](*(value for value in values if value is not ...), **given)
    assert to.tolist() == [0, 1, 2, 3]


def test_a_required_block(module):
    with pytest.raises(ShapeError, match=r"blocks of \(8, 2, 1\)"):
        module["fixed"](np.zeros(1, np.int32), grid=1, block=16)


def test_names(module, build):
    assert "scale" in module and "scales" not in module
    with pytest.raises(KeyError, match="no kernel is called 'scal': choose from scale, "):
        module["scal"]
    mangled = amd.load(build("names.hip", HIP))
    assert mangled["fill"].name == "_ZN4demo4fillEPssd"
    with pytest.raises(KeyError, match="more than one kernel is called 'twice'"):
        mangled["twice"]
    mangled["_Z5twicePi"](x := np.array([4], np.int32), grid=1, block=1)
    assert x == 8


def test_a_plain_name_is_the_functions_own(build):
    module = amd.load(build("names.hip", HIP))
    assert module["add"] is module["v2::add"] and module["add"].name.startswith("_ZN2v23addILi3E")
    assert module["apply"].name == "_Z5apply5scalePf"
    assert not any(name in module for name in ("scale", "v2", "demo", "demo::add"))


# ---- Faults ----


def offset_of(kernel, mnemonic):
    return next(
        line.split(":")[0].strip() for line in kernel.assembly().splitlines() if mnemonic in line
    )


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1201", "gfx942"])
@pytest.mark.parametrize("shift", [1, -1, 2**31 - 999])
def test_a_read_outside_names_its_instruction_and_thread(build, architecture, shift):
    kernel, both = amd.load(build("running.cl", OPENCL, architecture))["scale"], floats(1000)
    with pytest.raises(KernelError) as caught:
        kernel(floats(256), both[300:556], 1.0, shift, grid=1, block=256)
    message = str(caught.value)
    assert f"thread ({255 * (shift == 1)}, 0, 0) of group (0, 0, 0): `global_load" in message
    assert f"at 0x{offset_of(kernel, 'global_load')} reads" in message
    assert (f"byte {1024 if shift == 1 else -4:,} of argument 1" in message) == (abs(shift) == 1)


def test_a_write_outside_touches_nothing_there(module):
    room = np.zeros(300, np.float32)
    with pytest.raises(KernelError, match=r"thread \(36, 0, 0\) of group \(1, 0, 0\).* writes"):
        module["scale"](room[:100], floats(128) + 1, 1.0, 0, grid=2, block=64)
    assert not room[100:].any()
    room.flags.writeable = False
    with pytest.raises(KernelError, match="is read-only"):
        module["scale"](room, floats(128), 1.0, 0, grid=1, block=64)


@pytest.mark.parametrize(
    ("name", "fine", "faulty", "words"),
    [
        ("scale", [floats(64), 1.0, 0], [None, 1.0, 0], "reads 0x0,"),
        ("uniform_read", [np.ones(8, np.int32), 7], [np.ones(8, np.int32), 12], "`s_load_b32"),
        ("in_lds", [256, 0], [256, 1], "byte 256 of LDS, of which there are 256"),
        ("in_scratch", [99], [200], "of scratch"),
        ("count", [4], [2], "not a multiple of its size"),
    ],
)
def test_other_faults(module, name, fine, faulty, words):
    to = np.zeros(64, np.int32)
    with pytest.raises(KernelError, match=words):
        module[name](to, *faulty, grid=1, block=64)
    module[name](to, *fine, grid=1, block=64)


def test_a_trap(module):
    module["refuse"](np.arange(7, dtype=np.int32), grid=1, block=7)
    with pytest.raises(KernelError, match="is a trap"):
        module["refuse"](np.arange(8, dtype=np.int32), grid=1, block=8)


def test_a_wave_that_spins_lets_the_others_run(module):
    flag = np.zeros(97, np.int32)
    module["wait_for_last_wave"](flag, 64, grid=1, block=96)
    assert (flag == 5).all()


def test_a_kernel_that_never_ends_can_be_stopped(module):
    kernel, flag = module["wait_for_last_wave"], np.zeros(97, np.int32)
    kernel.compile()
    with Context(WAIT_TIMEOUT=0.05), pytest.raises(WaitError, match="wait_for_last_wave has not"):
        kernel(flag, -1, grid=100, block=96)
    assert (Tensor([1, 2]) + 1).tolist() == [2, 3]


def test_ctrl_c_is_raised_only_once_the_kernel_has_let_go_of_its_memory(module, monkeypatch):
    kernel, run, ended = module["wait_for_last_wave"], Pool.run, []

    def interrupted_twice(*job):
        time.sleep(0.03)
        os.kill(os.getpid(), signal.SIGINT)
        run(*job)
        time.sleep(0.2)
        if not ended:  # Or it would interrupt pytest.
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
        ended.append("kernel")

    monkeypatch.setattr(Pool, "run", interrupted_twice)
    with pytest.raises(KeyboardInterrupt):
        kernel(np.zeros(97, np.int32), -1, grid=100, block=96)
    ended.append("call")
    assert ended == ["kernel", "call"]


# ---- Files ----


def with_first_word(path, word):
    """Of the kernel `scale`."""
    data, first = path.read_bytes(), amd.load(path)["scale"]._graph.instructions[:3]
    at = data.index(b"".join(instruction.data for instruction in first))
    return data[:at] + word + data[at + 4 :]


def test_an_unknown_instruction_is_reported_at_load(path):
    data = with_first_word(path, assembled("s_rfe_b64 s[0:1]", "gfx1100"))
    with pytest.raises(FormatError, match=r"`s_rfe_b64 s\[0:1\]` \(00 4a 80 be\) at 0x0 in scale"):
        amd.load(data)
    assert list(amd.load(data, only=["count"])) == ["count"]
    assert "s_rfe_b64" in amd.load(data, check=False)["scale"].assembly()
    with pytest.raises(FormatError, match=r"unknown .* at offset 0x0 \(bytes 00 00 ff bf\)"):
        amd.load(with_first_word(path, bytes.fromhex("0000ffbf")))


def test_files_that_are_something_else(path, build, tmp_path):
    for data, words in (
        (b"", "empty"),
        (OPENCL.encode(), "not an ELF file"),
        (b"__CLANG_OFFLOAD_BUNDLE__" + bytes(99), "--no-gpu-bundle-output"),
        (path.read_bytes()[:2000], "cut off"),
        (Path(sys.executable).read_bytes()[:4096], "not for AMD GPUs"),
        (build("old.cl", "kernel void k() {}", "gfx90a").read_bytes(), "it is for gfx90a"),
        (build("none.cl", "int f() { return 1; }").read_bytes(), "has no kernel"),
        (
            build(
                "ids.cl", "kernel void k(global int *a) { a[get_global_id(0)] = 1; }"
            ).read_bytes(),
            "uses _Z13get_global_idj, which it does not define",
        ),
    ):
        (file := tmp_path / "k.o").write_bytes(data)
        with pytest.raises(FormatError, match=f"k.o: .*{words}"):
            amd.load(file)


@pytest.mark.parametrize("name", ["dense.cl", "functions.hip"])
def test_damage_anywhere_gives_a_format_error_or_a_module(name):
    data, rng, refused = built(KERNELS / name, "gfx942", 2).read_bytes(), random.Random(0), 0
    for _ in range(int(os.environ.get("FUZZ_PROGRAMS", 40))):
        damaged = bytearray(data)
        for _ in range(rng.choice((1, 5, 30))):
            damaged[rng.randrange(len(data))] = rng.choice((0, 255, rng.randrange(256)))
        try:
            amd.load(damaged)
        except FormatError:
            refused += 1
    assert refused


# ---- Bare code ----


@pytest.mark.parametrize("architecture", ["gfx1100", "gfx1201"])
def test_bare_code(architecture):
    group = "ttmp9" if architecture == "gfx1201" else "s5"
    text = f"""
        s_load_b64 s[6:7], s[0:1], 0
        v_lshl_add_u32 v1, {group}, 2, v0
        v_add_nc_u32 v2, s2, v1
        scratch_store_b32 off, v2, off offset:4
        scratch_load_b32 v3, off, off offset:4
        v_lshlrev_b32 v1, 2, v1
        ds_store_b32 v1, v3 offset:480
        ds_load_b32 v4, v1 offset:480
        global_store_b32 v1, v4, s[6:7]
        s_endpgm"""
    code, to = assembled(text, architecture), np.zeros(8, np.int32)
    options = {
        "grid": 2,
        "block": 4,
        "rsrc2": 5 << 1 | 1 << 7 | 1 << 15,  # User registers, the group's x, and 512 bytes of LDS.
        "user_registers": [np.array([to.ctypes.data], np.uint64), -3],
        "buffers": [to],
        "scratch_bytes": 8,
    }
    amd.run(code, architecture, **options)
    assert to.tolist() == list(range(-3, 5))
    for change, error, words in (
        ({"buffers": []}, KernelError, "global_store"),
        ({"scratch_bytes": 4}, KernelError, "scratch_store"),
        ({"lds_bytes": 500}, KernelError, "ds_store"),
        ({"rsrc2": 2 << 1}, DTypeError, "declares 2 user registers, and 3"),
        ({"user_registers": [0.5]}, DTypeError, "array or 32 bits"),
        ({"wave": 16}, DeviceError, "no waves of 16"),
    ):
        with pytest.raises(error, match=words):
            amd.run(code, architecture, **options | change)
    with pytest.raises(FormatError, match="runs out of its code"):
        amd.run(code[:-4], architecture, **options)
    with pytest.raises(DeviceError, match="not 'gfx90a'"):
        amd.run(code, "gfx90a", **options)


def test_a_wild_jump():
    with pytest.raises(KernelError, match="jumps to 0x0"):
        amd.run(assembled("s_setpc_b64 s[0:1]", "gfx942"), "gfx942", grid=1, block=1, rsrc2=0)


@pytest.mark.parametrize(
    ("architecture", "change"),
    [("gfx1100", "s_denorm_mode 0"), ("gfx942", "s_set_gpr_idx_on s0, gpr_idx(SRC0)")],
)
def test_a_mode_is_not_dropped_at_a_computed_jump(architecture, change):
    jump = "s_getpc_b64 s[4:5]\ns_add_u32 s4, s4, 12\ns_addc_u32 s5, s5, 0\ns_setpc_b64 s[4:5]"
    code = assembled(f"{change}\n{jump}\ns_endpgm", architecture)
    with pytest.raises(FormatError, match=r"s_setpc_b64.* in force beyond it"):
        amd.run(code, architecture, grid=1, block=1, rsrc2=0)


# ---- The command ----


def test_each_stage_is_shown(path, capsys):
    def shown(*flags):
        assert main(["lift", str(path), "--kernel", "refuse", *flags]) == 0
        heading, _, rest = capsys.readouterr().out.partition("\n")
        assert heading == "# refuse: gfx1100, waves of 32"
        return rest

    assert "blocks, ready to run" in shown()
    assert "bfb00000                    s_endpgm" in shown("--asm")
    assert shown("--cfg").count("-> end") >= 2
    text = shown("--ir").strip()
    assert "call('report_fault'" in text
    assert "lane_bits(" in print_kernel(parse_kernel(text))
    assert main(["lift", __file__]) == 1
    assert "not an ELF file" in capsys.readouterr().err
