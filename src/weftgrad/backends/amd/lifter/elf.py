"""Lays out an AMDGPU ELF file in memory as a loader would, be it linked or only compiled."""

from __future__ import annotations

import io
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.errors import FormatError
from weftgrad.support.extras import optional

MOST_BYTES = 1 << 30  # Of an image, with its variables.
_NAMES = {facts.elf_number: name for name, facts in ARCHITECTURES.items()}
_OTHERS = {
    **{0x2C: "gfx900", 0x2F: "gfx906", 0x30: "gfx908", 0x3F: "gfx90a", 0x40: "gfx940"},
    **{0x4B: "gfx941", 0x4F: "gfx950", 0x33: "gfx1010", 0x36: "gfx1030", 0x46: "gfx1101"},
    **{0x47: "gfx1102", 0x44: "gfx1103", 0x43: "gfx1150", 0x4A: "gfx1151", 0x48: "gfx1200"},
}
_WRITABLE, _ALLOCATED, _EXECUTABLE = 1, 2, 4
_HSA, _METADATA_NOTE, _PAGE = 64, 32, 4096
# For each relocation: whether it is to the symbol's entry in a table of addresses, whether it
# counts from its own place, the first bit that it takes, and its bytes.
_RELOCATIONS = {
    1: (False, False, 0, 4),
    2: (False, False, 32, 4),
    3: (False, False, 0, 8),
    4: (False, True, 0, 4),
    5: (False, True, 0, 8),
    7: (True, True, 0, 4),
    8: (True, True, 0, 4),
    9: (True, True, 32, 4),
    10: (False, True, 0, 4),
    11: (False, True, 32, 4),
    13: (False, False, 0, 8),  # It has no symbol, and so counts from the start of the image.
}


@dataclass(frozen=True)
class Image:
    architecture: str
    memory: np.ndarray  # Of bytes. Everything below is an offset in it.
    symbols: dict[str, range]
    text: tuple[range, ...]
    writable: tuple[range, ...]
    pointed_to: tuple[int, ...]  # Code whose address is in data.
    metadata: dict[str, Any]


def aligned_zeros(nbytes: int, alignment: int = 256) -> np.ndarray:
    block = np.zeros(nbytes + alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:nbytes]


def _architecture_of(data: bytes) -> str:
    if data.startswith((b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB")):
        raise FormatError("it is a bundle: unbundle it, or compile with --no-gpu-bundle-output")
    if not data.startswith(b"\x7fELF"):
        raise FormatError("it is not an ELF file" if data else "it is empty")
    if len(data) < 64:
        raise FormatError("it is cut off in its header")
    machine, table, flags, count = struct.unpack_from("<18xH20xQI8xH", data)
    if machine != 224:
        raise FormatError(f"it is not for AMD GPUs, but for ELF machine {machine}")
    if (name := _NAMES.get(flags & 0xFF)) is None:
        other = _OTHERS.get(flags & 0xFF, f"processor {flags & 0xFF:#x}")
        raise FormatError(f"it is for {other}, and not {' or '.join(ARCHITECTURES)}")
    if data[7] != _HSA:
        raise FormatError("it is not for the HSA runtime: compile for amdgcn-amd-amdhsa")
    if table + 64 * count > len(data):
        raise FormatError(f"it is cut off, after {len(data):,} of {table + 64 * count:,} bytes")
    return name


def load_image(data: bytes) -> Image:
    architecture = _architecture_of(data)
    elffile, msgpack = optional("elftools.elf.elffile", "amd"), optional("msgpack", "amd")
    damage = optional("elftools.common.exceptions", "amd").ELFError, msgpack.UnpackException
    try:
        return _Loader(elffile.ELFFile(io.BytesIO(data))).image(architecture, msgpack.unpackb)
    except FormatError:
        raise
    except (*damage, ValueError, LookupError, ArithmeticError, AttributeError, TypeError) as error:
        raise FormatError(f"it is damaged ({error})") from None


class _Loader:
    def __init__(self, elf: Any) -> None:
        self.sections, self.is_linked = list(elf.iter_sections()), elf["e_type"] != "ET_REL"
        self.places: dict[int, range] = {}
        end = 0
        for number, section in enumerate(self.sections):
            if section["sh_flags"] & _ALLOCATED:
                start = end + -end % max(section["sh_addralign"], 256)
                start = section["sh_addr"] if self.is_linked else start
                self.places[number] = range(start, start + section["sh_size"])
                end = max(end, start + section["sh_size"])
        self.relocations = [s for s in self.sections if s["sh_type"] == "SHT_RELA"]
        self.table = end + -end % 8  # Of addresses, with room for one for each relocation.
        end = self.table + sum(8 * s.num_relocations() for s in self.relocations)
        if end > MOST_BYTES:
            raise FormatError(f"it needs {end:,} bytes of memory, and the limit is {MOST_BYTES:,}")
        self.memory = aligned_zeros(end, _PAGE)
        self.pointed_to: set[int] = set()

    def with_flag(self, flag: int) -> tuple[range, ...]:
        return tuple(p for n, p in self.places.items() if self.sections[n]["sh_flags"] & flag)

    def place_of(self, symbol: Any) -> int | None:
        section, value = symbol["st_shndx"], int(symbol["st_value"])
        if section not in self.places:
            return None
        return value if self.is_linked else self.places[section].start + value

    def relocate(self, relocation: Any, symbol: Any, at: int) -> None:
        if (kind := relocation["r_info_type"]) not in _RELOCATIONS:
            raise FormatError(f"it has a relocation of type {kind}, which is not known here")
        through_table, is_relative, shift, nbytes = _RELOCATIONS[kind]
        if (place := self.place_of(symbol) if relocation["r_info_sym"] else 0) is None:
            advice = "link it with the device library or whatever else has that"
            raise FormatError(f"it uses {symbol.name}, which it does not define: {advice}")
        base, addend = self.memory.ctypes.data, relocation["r_addend"]
        if through_table:  # Code finds such a function through data too.
            self.pointed_to.add(place)
            self.write(self.table, base + place, 8)
            place, self.table = self.table, self.table + 8
        elif not is_relative:
            self.pointed_to.add(place + addend)
        self.write(at, place + addend + (-at if is_relative else base) >> shift, nbytes)

    def write(self, at: int, value: int, nbytes: int) -> None:
        self.memory.data[at : at + nbytes] = (value % 256**nbytes).to_bytes(nbytes, "little")

    def image(self, architecture: str, unpack: Any) -> Image:
        symbols, metadata = {}, dict[str, Any]()
        for number, section in enumerate(self.sections):
            if number in self.places and section["sh_type"] != "SHT_NOBITS":
                self.memory.data[self.places[number].start : self.places[number].stop] = (
                    section.data()
                )
            if section["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM"):
                for symbol in section.iter_symbols():
                    if (place := self.place_of(symbol)) is not None:
                        symbols[symbol.name] = range(place, place + symbol["st_size"])
            if section["sh_type"] == "SHT_NOTE":
                for note in section.iter_notes():
                    if note["n_name"] == "AMDGPU" and note["n_type"] == _METADATA_NOTE:
                        more = unpack(note["n_descdata"])  # Each file that was linked in has one.
                        kernels = metadata.get("amdhsa.kernels", []) + more["amdhsa.kernels"]
                        metadata = more | {"amdhsa.kernels": kernels}
        for section in self.relocations:
            if self.is_linked and not section["sh_flags"] & _ALLOCATED:
                continue
            if self.is_linked or section["sh_info"] in self.places:
                start = 0 if self.is_linked else self.places[section["sh_info"]].start
                for entry in section.iter_relocations():
                    symbol = self.sections[section["sh_link"]].get_symbol(entry["r_info_sym"])
                    self.relocate(entry, symbol, start + entry["r_offset"])
        text, writable = self.with_flag(_EXECUTABLE), self.with_flag(_WRITABLE)
        functions = {place.start for name, place in symbols.items() if f"{name}.kd" not in symbols}
        pointed_to = [p for p in sorted(self.pointed_to & functions) if any(p in t for t in text)]
        return Image(
            architecture, self.memory, symbols, text, writable, tuple(pointed_to), metadata
        )
