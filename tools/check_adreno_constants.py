"""Compares the QCOM driver's numbers with Qualcomm's header and Mesa's register descriptions.

    python tools/check_adreno_constants.py msm_kgsl.h mesa-22.3.6/src/freedreno

The header is `include/uapi/linux/msm_kgsl.h` of github.com/qualcomm-linux/kgsl, and needs a C
compiler for a 64-bit Linux. The folder is from Mesa 22.3, which `apt-get source mesa` gives on
Debian 12. Later releases rename many registers. It also has command streams that were recorded on
real GPUs, and each packet's header in those must be the one that the driver would make.
"""

import argparse
import ctypes
import gzip
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from weftgrad.backends.qcom import ioctls, launch, registers
from weftgrad.backends.qcom.binary import Kind, Parameter, Shader
from weftgrad.backends.qcom.chips import CHIPS
from weftgrad.backends.qcom.packets import Stream, command_header, write_header
from weftgrad.backends.qcom.registers import Event, Opcode, Register, State
from weftgrad.backends.qcom.textures import SAMPLERS, Layout
from weftgrad.ir.kernel.cost import Cost
from weftgrad.runtime.program import Code, Program

STRUCTS = {  # Each with its ioctl, if it has one.
    ioctls.DeviceInfo: ("devinfo", None),
    ioctls.Constraint: ("device_constraint", None),
    ioctls.CommandObject: ("command_object", None),
    ioctls.GetProperty: ("device_getproperty", "DEVICE_GETPROPERTY"),
    ioctls.SetProperty: ("device_getproperty", "SETPROPERTY"),
    ioctls.CreateContext: ("drawctxt_create", "DRAWCTXT_CREATE"),
    ioctls.DestroyContext: ("drawctxt_destroy", "DRAWCTXT_DESTROY"),
    ioctls.Allocate: ("gpuobj_alloc", "GPUOBJ_ALLOC"),
    ioctls.Free: ("gpuobj_free", "GPUOBJ_FREE"),
    ioctls.Submit: ("gpu_command", "GPU_COMMAND"),
    ioctls.WaitForTimestamp: ("device_waittimestamp_ctxtid", "DEVICE_WAITTIMESTAMP_CTXTID"),
}
REGISTERS = {
    "CLOCK": "CP_ALWAYS_ON_COUNTER",
    "SHADER_CONTROL": "SP_CS_CTRL_REG0",
    "SHARED_SIZE": "SP_CS_UNKNOWN_A9B1",
    "BRANCH_CONDITION": "SP_CS_BRANCH_COND",
    "ENTRY_OFFSET": "SP_CS_OBJ_FIRST_EXEC_OFFSET",
    "CODE_ADDRESS": "SP_CS_OBJ_START",
    "PRIVATE_PER_THREAD": "SP_CS_PVT_MEM_PARAM",
    "STACK_ADDRESS": "SP_CS_PVT_MEM_ADDR",
    "PRIVATE_PER_CORE": "SP_CS_PVT_MEM_SIZE",
    "MOST_TEXTURES": "SP_CS_TEX_COUNT",
    "RESOURCES": "SP_CS_CONFIG",
    "CODE_LENGTH": "SP_CS_INSTRLEN",
    "STACK_OFFSET": "SP_CS_PVT_MEM_HW_STACK_OFFSET",
    "IDS_AGAIN": "SP_CS_CNTL_0",
    "SAMPLER_TABLE": "SP_CS_TEX_SAMP",
    "TEXTURE_TABLE": "SP_CS_TEX_CONST",
    "IMAGE_TABLE": "SP_CS_IBO",
    "MOST_IMAGES": "SP_CS_IBO_COUNT",
    "SHADER_MODE": "SP_MODE_CONTROL",
    "COUNTED_STAGES": "SP_PERFCTR_ENABLE",
    "BORDER_COLOURS": "SP_PS_TP_BORDER_COLOR_BASE_ADDR",
    "TEXTURE_MODE": "SP_TP_MODE_CNTL",
    "TEXTURE_DEBUG": "TPL1_DBG_ECO_CNTL",
    "FRAGMENT_INPUTS": "HLSQ_CONTROL_2_REG",
    "CONSTANTS_LENGTH": "HLSQ_CS_CNTL",
    "RANGE": "HLSQ_CS_NDRANGE_0",
    "IDS": "HLSQ_CS_CNTL_0",
    "GROUPS": "HLSQ_CS_KERNEL_GROUP_X",
    "SHARED_SIZE_AGAIN": "HLSQ_CS_UNKNOWN_B9D0",
    "DROP_STATE": "HLSQ_INVALIDATE_CMD",
}
VALUES = {
    "CP_NOP": Opcode.NOTHING,
    "CP_WAIT_MEM_WRITES": Opcode.WAIT_FOR_WRITES,
    "CP_WAIT_FOR_IDLE": Opcode.WAIT_FOR_IDLE,
    "CP_RUN_OPENCL": Opcode.RUN,
    "CP_LOAD_STATE6_FRAG": Opcode.LOAD_STATE,
    "CP_WAIT_REG_MEM": Opcode.WAIT_FOR_VALUE,
    "CP_REG_TO_MEM": Opcode.STORE_REGISTER,
    "CP_EVENT_WRITE": Opcode.EVENT,
    "CP_SET_MARKER": Opcode.SET_MODE,
    "CACHE_FLUSH_TS": Event.WRITE_BACK,
    "CACHE_INVALIDATE": Event.INVALIDATE,
    "RM6_COMPUTE": registers.COMPUTE_MODE,
}
STATES = {
    State.SAMPLERS: ("SB6_CS_TEX", "ST6_SHADER"),
    State.TEXTURES: ("SB6_CS_TEX", "ST6_CONSTANTS"),
    State.CODE: ("SB6_CS_SHADER", "ST6_SHADER"),
    State.CONSTANTS: ("SB6_CS_SHADER", "ST6_CONSTANTS"),
    State.IMAGES: ("SB6_CS_SHADER", "ST6_IBO"),
}
SUBMISSION, BUFFER, COMMANDS, CONTENTS, GPU_ID = 2, 3, 6, 12, 13  # Types of records in a recording.
UNEXPLAINED = 1 << 3  # In the first word of a texture's descriptor. Mesa has no field there.
# What Mesa's fields must hold for the launch of `sample_launch`. It has 4096 threads to a core.
SAMPLE_FIELDS = {
    "SP_CS_CTRL_REG0": {"HALFREGFOOTPRINT": 5, "FULLREGFOOTPRINT": 11, "BRANCHSTACK": 3},
    "SP_CS_UNKNOWN_A9B1": {"SHARED_SIZE": 4, "UNK6": 1},
    "HLSQ_CS_UNKNOWN_B9D0": {"SHARED_SIZE": 4, "UNK6": 1},
    "SP_CS_PVT_MEM_PARAM": {"MEMSIZEPERITEM": 1536},
    "SP_CS_PVT_MEM_SIZE": {"TOTALPVTMEMSIZE": 1536 * 4096},
    "SP_CS_PVT_MEM_HW_STACK_OFFSET": {"OFFSET": 2048 * 4096},
    "SP_CS_CONFIG": {"ENABLED": 1, "NTEX": 3, "NSAMP": 2, "NIBO": 1},
    "SP_PERFCTR_ENABLE": {"CS": 1},
    "HLSQ_CS_CNTL": {"CONSTLEN": 256, "ENABLED": 1},
    "HLSQ_CS_NDRANGE_0": {"KERNELDIM": 3, "LOCALSIZEX": 95},
    "HLSQ_CS_NDRANGE_1": {"GLOBALSIZE_X": 7 * 96},
    "HLSQ_CS_NDRANGE_3": {"GLOBALSIZE_Y": 1},
    "HLSQ_CS_NDRANGE_5": {"GLOBALSIZE_Z": 1},
    "HLSQ_CS_CNTL_1": {"LINEARLOCALIDREGID": 0xFC},
    "SP_CS_CNTL_1": {"LINEARLOCALIDREGID": 0xFC},
}


def against_header(header):
    """Each comparison is a name, our number and theirs."""
    ours = {
        f"KGSL_{name}": value
        for name, value in vars(ioctls).items()
        if name.isupper() and isinstance(value, int) and not name.startswith("_")
    }
    for layout, (name, call) in STRUCTS.items():
        ours[f"sizeof(struct kgsl_{name})"] = ctypes.sizeof(layout)
        for field, kind in layout._fields_:
            ours[f"offsetof(struct kgsl_{name}, {field})"] = getattr(layout, field).offset
            ours[f"sizeof(((struct kgsl_{name}*)0)->{field})"] = ctypes.sizeof(kind)
        if call:
            ours[f"IOCTL_KGSL_{call}"] = ioctls.REQUESTS[layout]
    includes = "<stddef.h>", "<stdio.h>", "<sys/ioctl.h>", f'"{header.resolve()}"'
    source = "".join(f"#include {name}\n" for name in includes) + "int main(void) {\n"
    source += "".join(f'printf("%lu\\n", (unsigned long)({name}));\n' for name in ours) + "}\n"
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-D__user=", "-xc", "-", "-o", program := f"{folder}/numbers"]
        subprocess.run(command, input=source, text=True, check=True)
        theirs = map(int, subprocess.check_output([program]).split())
    return zip(ours, ours.values(), theirs, strict=True)


class Descriptions:
    def __init__(self, *paths):
        self.elements = [x for path in paths for x in ElementTree.parse(path).iter()]

    def find(self, name, *tags):
        """The last of that name, since earlier ones are for older chips."""
        found = (x for x in reversed(self.elements) if x.get("name") == name)
        return next(x for x in found if x.tag.endswith(tags))

    def value(self, name):
        return int(self.find(name, "value").get("value"), 0)

    def offset(self, name):
        return int(self.find(name, "reg32", "reg64").get("offset"), 0)

    def pack(self, name, word=None, **fields):
        """A register, or a word of a packet or a descriptor. A field may be a value's name."""
        place = self.find(name, "reg32") if word is None else self.find(name, "domain")
        if word is not None:
            place = next(x for x in place if x.get("offset") == str(word))
        inherited = self.find(kind, "bitset") if (kind := place.get("type")) else ()
        known, packed = {x.get("name"): x for x in (*place, *inherited)}, 0
        for field, value in fields.items():
            number, bits = self.value(value) if isinstance(value, str) else value, known[field]
            packed |= number >> int(bits.get("shr", 0)) << int(bits.get("low", bits.get("pos")))
        return packed


def sample_launch():
    """What the driver writes to each register."""
    kinds = Kind.TEXTURE, Kind.TEXTURE, Kind.TEXTURE, Kind.IMAGE
    parameters = tuple(Parameter(kind, 0) for kind in kinds)
    shader = Shader(bytes(300), 0, 11, 5, 3, 1100, 5000, 1, bytes(2048), parameters)
    code = Code("", b"", 0, threads=96, maps=[(i, 1, 1, 64, 4) for i in range(4)])
    written, stream, zero = {}, Stream(0, (0, 0)), (0, 0)
    stream.write = lambda first, *values: written.update(enumerate(values, first))
    with mock.patch.object(launch, "parse", return_value=shader):
        launcher = launch.Launcher(Program("", "sample", 7, Cost(), code), CHIPS[660])
    grid = launch.Grid(*launch.grid_of(7, 96))
    launcher.encode(stream, grid, [zero] * 4, launch.Places(zero, zero, zero))
    return written


def against_mesa(mesa):
    for register in Register:
        yield register.name, register, mesa.offset(REGISTERS[register.name])
    for name, ours in VALUES.items():
        yield name, ours, mesa.value(name)
    for state, (block, kind) in STATES.items():
        fields = {"STATE_BLOCK": block, "STATE_TYPE": kind, "STATE_SRC": "SS6_INDIRECT"}
        (stream := Stream(0, (0, 0))).load(state, 9, (0, 0))
        yield state.name, stream.packets[1], mesa.pack("CP_LOAD_STATE6", 0, NUM_UNIT=9, **fields)
    written = sample_launch()
    for name, fields in SAMPLE_FIELDS.items():
        yield name, written[mesa.offset(name)], mesa.pack(name, **fields)

    texture = Layout(100, 8, 1792, 4).descriptor((0, 0), is_written=False)
    image = Layout(100, 8, 1792, 2).descriptor((0, 0), is_written=True)
    order = {f"SWIZ_{channel}": f"A6XX_TEX_{channel}" for channel in "XYZW"}
    clamps = {f"WRAP_{axis}": "A6XX_TEX_CLAMP_TO_BORDER" for axis in "STR"}
    at_least = {"FUNCTION": "WRITE_GE", "POLL_MEMORY": 1}
    for ours, name, word, fields in (
        (registers.COMPUTE_STATE, "HLSQ_INVALIDATE_CMD", None, {"CS_STATE": 1, "CS_IBO": 1}),
        (registers.MEMORY_AT_LEAST, "CP_WAIT_REG_MEM", 0, at_least),
        (registers.TWO_WORDS, "CP_REG_TO_MEM", 0, {"CNT": 2, "64B": 1}),
        (
            texture[0] & ~UNEXPLAINED,
            "A6XX_TEX_CONST",
            0,
            {"FMT": "FMT6_32_32_32_32_FLOAT", **order},
        ),
        (image[0], "A6XX_TEX_CONST", 0, {"FMT": "FMT6_16_16_16_16_FLOAT"}),
        (texture[1], "A6XX_TEX_CONST", 1, {"WIDTH": 100, "HEIGHT": 8}),
        (texture[2], "A6XX_TEX_CONST", 2, {"PITCHALIGN": 2, "PITCH": 1792, "TYPE": "A6XX_TEX_2D"}),
        (SAMPLERS[0][0], "A6XX_TEX_SAMP", 0, clamps),
        (SAMPLERS[0][1], "A6XX_TEX_SAMP", 1, {"CUBEMAPSEAMLESSFILTOFF": 1, "UNNORM_COORDS": 1}),
    ):
        yield f"{name} {list(fields)}", ours, mesa.pack(name, word, **fields)


def submissions(recording):
    """The words of each submission to a 6xx. A record is its type, its length and its bytes."""
    data, at, buffers = gzip.decompress(recording.read_bytes()), 0, {}
    while at < len(data):
        kind, length = struct.unpack_from("<II", data, at)
        if kind == length == 0xFFFFFFFF:  # Padding.
            at += 8
            continue
        record, at = data[at + 8 : at + 8 + length], at + 8 + length
        if kind == GPU_ID and int.from_bytes(record, "little") // 100 != 6:
            return
        if kind == SUBMISSION:
            buffers = {}
        if kind in (BUFFER, COMMANDS):
            low, count, high = struct.unpack("<III", record.ljust(12, b"\0"))
            address = high << 32 | low
        if kind == CONTENTS:
            buffers[address] = record
        if kind == COMMANDS:
            for start, contents in buffers.items():  # The bytes of some were not recorded.
                if start <= address <= start + len(contents) - 4 * count:
                    yield struct.unpack_from(f"<{count}I", contents, address - start)
                    break


def against_recordings(folder):
    for recording in sorted(folder.glob("*.rd.gz")):
        for words in submissions(recording):
            at = 0
            while at < len(words):
                if (theirs := words[at]) >> 28 == 4:
                    ours = write_header(theirs >> 8 & 0x7FFFF, count := theirs & 0x7F)
                else:
                    ours = command_header(theirs >> 16 & 0x7F, count := theirs & 0x3FFF)
                yield f"a header in {recording.name}", ours, theirs
                at += 1 + count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("header", "freedreno"):
        parser.add_argument(name, type=Path)
    paths = parser.parse_args()
    folder = paths.freedreno / "registers/adreno"
    sources = {
        "header": against_header(paths.header),
        "XML": against_mesa(Descriptions(folder / "a6xx.xml", folder / "adreno_pm4.xml")),
        "recordings": against_recordings(paths.freedreno / ".gitlab-ci/traces"),
    }
    differences = 0
    for source, found in sources.items():
        if not (compared := list(found)):
            sys.exit(f"found nothing to compare in the {source}")
        for name, ours, theirs in compared:
            if ours != theirs:
                print(f"{name} is {ours:#x} here, and {theirs:#x} in the {source}")
                differences += 1
        print(f"compared {len(compared)} numbers with the {source}")
    print(f"{differences} differ")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())
