"""Reads kernels from a code object (.co, .hsaco): a linked ELF file, alone or in a bundle.

LLVM's AMDGPUUsage, under "Code Object V3 and Above", gives the notes and the kernel descriptor.
"""

from __future__ import annotations

import io
import re
import struct
from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import msgpack
import torch
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ._addresses import CODE, slot_address
from ._disassembler import disassemble
from ._fault import NotEmulated
from ._instruction import parse
from ._kernel import Code, Kernel, Segment, byte_tensor

_BUNDLE, _COMPRESSED_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_GFX950, _MACHINE_MASK = 0x4F, 0xFF
_METADATA_NOTE = 32
_ABSOLUTE_64, _RELATIVE_64 = 3, 13  # the relocations that a linked file can hold
_WRITABLE = 1  # among a section's flags
_PRELOAD_PROLOGUE = 256  # bytes that firmware skips when it has preloaded the arguments
_BRANCH = re.compile(r"(s_c?branch\w*) (-?\d+)")
# A field's first bit and its width, in the descriptor's 512 bits.
_DESCRIPTOR = {
    "accum_offset": (352, 6),
    "next_free_vgpr": (384, 6),
    "float_round_mode_32": (396, 2),
    "float_round_mode_16_64": (398, 2),
    "float_denorm_mode_32": (400, 2),
    "float_denorm_mode_16_64": (402, 2),
    "dx10_clamp": (405, 1),
    "ieee_mode": (407, 1),
    "fp16_overflow": (410, 1),
    "user_sgpr_count": (417, 5),
    "system_sgpr_workgroup_id_x": (423, 1),
    "system_sgpr_workgroup_id_y": (424, 1),
    "system_sgpr_workgroup_id_z": (425, 1),
    "user_sgpr_dispatch_ptr": (449, 1),
    "user_sgpr_queue_ptr": (450, 1),
    "user_sgpr_kernarg_segment_ptr": (451, 1),
    "user_sgpr_dispatch_id": (452, 1),
    "user_sgpr_private_segment_size": (454, 1),
    "user_sgpr_kernarg_preload_length": (464, 7),
    "user_sgpr_kernarg_preload_offset": (471, 9),
}
_GRANULES = {"accum_offset": 4, "next_free_vgpr": 8}


def read_code_object(data: bytes) -> dict[str, Kernel]:
    """Every kernel, by symbol. Raises `ValueError` if the data is no code object for gfx950."""
    try:
        image = _Image(_unbundled(data))
        kernels = [_LinkedKernel(entry, image) for entry in image.notes["amdhsa.kernels"]]
    except (ELFError, struct.error, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"this is not a code object, or it is damaged: {error!r}") from error
    return {kernel.symbol: kernel for kernel in kernels}


def _unbundled(data: bytes) -> bytes:
    if data.startswith(_COMPRESSED_BUNDLE):
        raise NotEmulated("the emulator reads no compressed bundle: omit --offload-compress")
    if not data.startswith(_BUNDLE):
        return data
    (count,), at, targets = struct.unpack_from("<Q", data, len(_BUNDLE)), len(_BUNDLE) + 8, []
    for _ in range(count):
        offset, size, length = struct.unpack_from("<3Q", data, at)
        at += 24 + length
        targets.append(data[at - length : at].decode())
        if "gfx950" in targets[-1]:
            return data[offset : offset + size]
    raise ValueError(f"the bundle has no code for gfx950, only for {', '.join(targets)}")


class _Image:
    """The file as a loader lays it out in memory. Offsets are the file's own addresses."""

    def __init__(self, data: bytes) -> None:
        elf: Any = ELFFile(io.BytesIO(data))  # the class of a section depends on its type
        self._elf = elf
        if elf["e_machine"] != "EM_AMDGPU" or elf["e_flags"] & _MACHINE_MASK != _GFX950:
            raise ValueError("the code object was built for another chip than gfx950")
        if elf["e_type"] != "ET_DYN":
            raise ValueError("the code object is not linked: pass it through `ld.lld -shared`")
        self.notes: dict[str, Any] = {}
        for segment in elf.iter_segments("PT_NOTE"):
            for note in segment.iter_notes():
                if (note["n_name"], note["n_type"]) == ("AMDGPU", _METADATA_NOTE):
                    self.notes |= msgpack.unpackb(note["n_descdata"])
        self.symbols = {
            symbol.name: symbol.entry
            for kind in ("SHT_DYNSYM", "SHT_SYMTAB")
            for table in elf.iter_sections(kind)
            for symbol in table.iter_symbols()
            if isinstance(symbol["st_shndx"], int)
        }
        self.bytes = self._load()
        writable = any(
            elf.get_section(entry["st_shndx"])["sh_flags"] & _WRITABLE
            for entry in self._of_kind("STT_OBJECT").values()
        )
        content = byte_tensor(self.bytes)
        self.segment = Segment("the code object", slot_address(CODE), content, writable)

    def _load(self) -> bytes:
        loaded = list(self._elf.iter_segments("PT_LOAD"))
        memory = bytearray(max(it["p_vaddr"] + it["p_memsz"] for it in loaded))
        for segment in loaded:
            content = segment.data()
            memory[segment["p_vaddr"] : segment["p_vaddr"] + len(content)] = content
        for section in self._elf.iter_sections("SHT_RELA"):
            for relocation in section.iter_relocations():
                kind, target = relocation["r_info_type"], relocation["r_addend"]
                if kind == _ABSOLUTE_64:
                    table = self._elf.get_section(section["sh_link"])
                    target += table.get_symbol(relocation["r_info_sym"])["st_value"]
                elif kind != _RELATIVE_64:
                    raise NotEmulated(f"the emulator does not implement relocation {kind}")
                struct.pack_into("<Q", memory, relocation["r_offset"], slot_address(CODE) + target)
        return bytes(memory)

    def _of_kind(self, kind: str) -> dict[str, Any]:
        return {name: it for name, it in self.symbols.items() if it["st_info"]["type"] == kind}

    def functions(self) -> list[int]:
        """Where each starts, but for the kernels."""
        functions = self._of_kind("STT_FUNC").items()
        return sorted(
            {it["st_value"] for name, it in functions if f"{name}.kd" not in self.symbols}
        )

    def end_of_function(self, start: int) -> int:
        """Hand-written kernels often state no size."""
        functions = self._of_kind("STT_FUNC").values()
        ends = [it["st_value"] + it["st_size"] for it in functions if it["st_size"]]
        ends += [it["st_value"] for it in functions]
        ends += [it["sh_addr"] + it["sh_size"] for it in self._elf.iter_sections("SHT_PROGBITS")]
        return min(end for end in ends if end > start)

    def location(self, offset: int) -> tuple[str, int] | None:
        row = bisect_right(self._lines, offset, key=lambda it: it[0])
        return self._lines[row - 1][1] if row else None

    @cached_property
    def _lines(self) -> list[tuple[int, tuple[str, int] | None]]:
        """The source line from each offset on, where the file has DWARF's table of them."""
        if not self._elf.has_dwarf_info(strict=True):
            return []
        dwarf, rows = self._elf.get_dwarf_info(relocate_dwarf_sections=False), []
        for program in filter(None, map(dwarf.line_program_for_CU, dwarf.iter_CUs())):
            unlisted = [b""] * (program["version"] < 5)  # until then both lists counted from 1
            folders = [*unlisted, *program["include_directory"]]
            paths = unlisted + [
                it.name if it.name.startswith(b"/") else folders[it.dir_index] + b"/" + it.name
                for it in program["file_entry"]
            ]
            for state in filter(None, (entry.state for entry in program.get_entries())):
                known = state.line and not state.end_sequence
                rows += [
                    (state.address, (paths[state.file].decode(), state.line) if known else None)
                ]
        return sorted(rows, key=lambda row: (row[0], row[1] is not None))


class _LinkedKernel(Kernel):
    def __init__(self, notes: Mapping[str, Any], image: _Image) -> None:
        super().__init__(notes)
        self._image = image
        at = image.symbols[f"{self.symbol}.kd"]["st_value"]
        self._bits = int.from_bytes(image.bytes[at : at + 64], "little")
        self._entry = at + struct.unpack_from("<q", image.bytes, at + 16)[0]

    @cached_property
    def descriptor(self) -> dict[str, int]:
        fields = {name: self._bits >> at & (1 << n) - 1 for name, (at, n) in _DESCRIPTOR.items()}
        return fields | {name: (fields[name] + 1) * size for name, size in _GRANULES.items()}

    @cached_property
    def text(self) -> str:
        code = self.code()
        labels = {index: f"{label}:\n" for label, index in code.labels.items()}
        lines = (f"{labels.get(n, '')}\t{it.text}\n" for n, it in enumerate(code.instructions))
        return "".join([f"{self.symbol}:\n", *lines])

    def code(self) -> Code:
        return self._code

    @cached_property
    def _code(self) -> Code:
        image = self._image
        skipped = _PRELOAD_PROLOGUE * bool(self.descriptor["user_sgpr_kernarg_preload_length"])
        listed = self._listed(self._entry + skipped)
        if any(text.startswith("s_swappc") for _, text in listed):
            listed += [line for start in image.functions() for line in self._listed(start)]
        indices = {offset: index for index, (offset, _) in enumerate(listed)}
        instructions = []
        labels: dict[str, int] = {}
        for offset, text in listed:
            if branch := _BRANCH.fullmatch(text):
                words = (int(branch[2]) + 2**15) % 2**16 - 2**15
                target = offset + 4 + 4 * words
                text = f"{branch[1]} .L{target:x}"
                labels |= {f".L{target:x}": indices[target]} if target in indices else {}
            instructions.append(parse(text, image.location(offset)))
        offsets = [*indices, image.end_of_function(listed[-1][0])]
        return Code(instructions, labels, [slot_address(CODE) + it for it in offsets], None)

    def _listed(self, start: int) -> list[tuple[int, str]]:
        code = self._image.bytes[start : self._image.end_of_function(start)]
        return [(start + offset, text) for offset, text in disassemble(code)]

    def segments(self) -> list[Segment]:
        return [self._image.segment]

    def variable(self, symbol: str) -> torch.Tensor | None:
        entry = self._image.symbols.get(symbol)
        if entry is None or entry["st_info"]["type"] != "STT_OBJECT":
            return None
        return self._image.segment.content[entry["st_value"] :][: entry["st_size"]]
