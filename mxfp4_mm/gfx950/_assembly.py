"""Reads the assembly text that Triton and clang print: kernels, their instructions and data.

Nothing here is assembled, so a function's address stands for its place in the text.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import yaml

from ._addresses import CODE, FIRST_TENSOR, FIRST_VARIABLE, LINKS, slot_address
from ._fault import NotEmulated
from ._instruction import Instruction, parse
from ._kernel import Code, Kernel, Segment, byte_tensor

_LABEL = re.compile(r"([\w.$]+):")
_QUOTED_LABEL = re.compile(r'^("[^"\n]+"):', re.MULTILINE)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"(?:\s+"([^"]*)")?', re.MULTILINE)
_TYPE = re.compile(r"\.type\s+([\w.$]+),\s*@(object|function)")
_SECTION = re.compile(r"^\s*(?:\.section\s+)?\.(rodata|data\.rel\.ro|data|bss|text)\b", re.M)
_REFERENCE = re.compile(r"(?<![\w.$])([\w.$]+)@(?:gotpc)?rel32@lo|\.quad\s+([A-Za-z_.$][\w.$]*)")
_DATUM = re.compile(r'^\s*(\.\w+)\s+(".*"|[^\s;]+)', re.MULTILINE)
# Any other directive, such as .rept in inline asm, may make code, and counts as an unknown opcode.
_BOOKKEEPING = re.compile(r"\.(file|cfi_\w+|p2align|section|size|set)\b")
_DATA_WIDTHS = {".byte": 1, ".short": 2, ".long": 4, ".quad": 8}


def read_kernels(listing: str) -> dict[str, Kernel]:
    """Every kernel of an assembly file, by symbol. They share one copy of its variables."""
    text = listing.partition(".amdgpu_metadata")[2].partition(".end_amdgpu_metadata")[0]
    notes, module = yaml.load(text.strip(), yaml.CSafeLoader) or {}, _Listing(listing)
    kernels = [_ListedKernel(entry, module) for entry in notes.get("amdhsa.kernels", ())]
    return {kernel.symbol: kernel for kernel in kernels}


class _Listing:
    def __init__(self, text: str) -> None:
        # A function that Triton does not inline has its constants in its name, which needs quotes.
        for quoted in _QUOTED_LABEL.findall(text):
            text = text.replace(quoted, re.sub(r"\W", lambda it: f"${ord(it[0]):x}", quoted[1:-1]))
        self.text = text
        self._variables: dict[str, Segment] = {}

    @cached_property
    def files(self) -> dict[str, str]:
        return {number: os.path.join(*path) for number, *path in _FILE.findall(self.text)}

    @cached_property
    def kinds(self) -> dict[str, str]:
        """Whether each symbol is an "object" or a "function"."""
        return {s: kind for s, kind in _TYPE.findall(self.text) if f"\n{s}:" in self.text}

    def start(self, symbol: str) -> int:
        return self.text.index(f"\n{symbol}:") + 1

    def body(self, symbol: str) -> str:
        start = self.start(symbol)
        end = re.compile(rf"\.size\s+{re.escape(symbol)},").search(self.text, start)
        return self.text[start : end.start() if end else None]

    def address(self, symbol: str) -> int:
        if self.kinds[symbol] == "function":
            return slot_address(CODE) + self.start(symbol)
        # Each variable has a slot of its own, for the sake of its bounds.
        objects = [name for name, kind in self.kinds.items() if kind == "object"]
        if (slot := FIRST_VARIABLE + objects.index(symbol)) >= FIRST_TENSOR:
            most = FIRST_TENSOR - FIRST_VARIABLE
            raise NotEmulated(f"the emulator takes at most {most} variables and strings in a file")
        return slot_address(slot)

    def reached_from(self, symbol: str) -> list[str]:
        """The functions and variables that it names, and those that they name in turn."""
        reached = [symbol]
        for known in reached:
            named = dict.fromkeys(a or b for a, b in _REFERENCE.findall(self.body(known)))
            reached += [name for name in named if name in self.kinds and name not in reached]
        return reached[1:]

    def variable(self, symbol: str) -> Segment:
        if symbol not in self._variables:
            *_, section = _SECTION.findall(self.text, 0, self.start(symbol))
            content = byte_tensor(b"".join(self._data(symbol)))
            name = f"the variable {torch._C._demangle(symbol) if symbol[:2] == '_Z' else symbol}"
            writable = section in ("data", "bss")
            self._variables[symbol] = Segment(name, self.address(symbol), content, writable)
        return self._variables[symbol]

    def _data(self, symbol: str) -> Iterator[bytes]:
        for directive, value in _DATUM.findall(self.body(symbol).partition("\n")[2]):
            if directive in _DATA_WIDTHS:
                width = _DATA_WIDTHS[directive]
                target, _, addend = value.partition("+")
                number = self.address(target) if target in self.kinds else _number(target)
                yield ((number + int(addend or 0)) % 256**width).to_bytes(width, "little")
            elif directive == ".zero":
                count, _, fill = value.partition(",")
                yield bytes([int(fill or 0)]) * int(count)
            elif directive in (".ascii", ".asciz"):
                yield ast.literal_eval("b" + value) + b"\0" * (directive == ".asciz")


def _number(text: str) -> int:
    """A symbol that the file does not define, such as `__cxa_pure_virtual`, is null."""
    return int(text, 0) if re.match(r"-?\d", text) else 0


class _ListedKernel(Kernel):
    def __init__(self, notes: Mapping[str, Any], listing: _Listing) -> None:
        super().__init__(notes)
        self._listing = listing

    @cached_property
    def text(self) -> str:
        """From the kernel's label to the end of its descriptor."""
        whole, start = self._listing.text, self._listing.start(self.symbol)
        return whole[start : whole.index(".end_amdhsa_kernel", start)]

    @cached_property
    def descriptor(self) -> dict[str, int]:
        fields = re.findall(r"^\s*\.amdhsa_(\w+)\s+(\d+)\s*$", self.text, re.MULTILINE)
        # In a kernel that calls functions these two are expressions, which the metadata resolves.
        total = self.metadata["vgpr_count"]
        resolved = {
            "next_free_vgpr": total,
            "accum_offset": total - self.metadata.get("agpr_count", 0),
        }
        return resolved | {name: int(value) for name, value in fields}

    @cached_property
    def _reached(self) -> list[str]:
        return self._listing.reached_from(self.symbol) if "rel32@lo" in self.text else []

    def code(self) -> Code:
        listing, whole = self._listing, self.text[: self.text.index(".amdhsa_kernel")]
        body = whole
        if self.descriptor.get("user_sgpr_kernarg_preload_length"):
            # Firmware that preloads arguments skips the 256 bytes of code that would load them.
            body = re.split(r"\.p2align\s+8|\.fill\s", body, maxsplit=1)[1].partition("\n")[2]
        bodies = {listing.start(self.symbol) + len(whole) - len(body): body}
        for symbol in self._reached:
            if listing.kinds[symbol] == "function":
                bodies[listing.start(symbol)] = listing.body(symbol).split(".amdhsa_kernel")[0]
        instructions: list[Instruction] = []
        labels: dict[str, int] = {}
        addresses: list[int] = []
        for start, body in bodies.items():
            address, location, is_inline = slot_address(CODE) + start, None, False
            for line in body.splitlines():
                is_inline = "#ASMSTART" in line or (is_inline and "#ASMEND" not in line)
                line = re.split(r";|//", line, maxsplit=1)[0].strip()
                if label := _LABEL.match(line):
                    labels[label[1]] = len(instructions)
                    line = line[label.end() :].strip()
                if line.startswith(".loc"):
                    _, file, row, *_ = line.split()
                    location = (listing.files[file].rstrip("/"), int(row)) if int(row) else None
                elif line and not _BOOKKEEPING.match(line):
                    instructions.append(parse(line, location, is_inline))
                    addresses.append(address)
                    address += 4
        addresses.append(address)
        symbols = {label: addresses[index] for label, index in labels.items()}
        for number, symbol in enumerate(self._reached):
            symbols[symbol] = listing.address(symbol)
            symbols[f"{symbol}@gotpc"] = slot_address(LINKS) + 8 * number
        return Code(instructions, labels, addresses, symbols)

    def segments(self) -> list[Segment]:
        return self._segments

    @cached_property
    def _segments(self) -> list[Segment]:
        listing = self._listing
        table = b"".join(listing.address(it).to_bytes(8, "little") for it in self._reached)
        links = Segment("the table of addresses", slot_address(LINKS), byte_tensor(table), False)
        objects = [symbol for symbol in self._reached if listing.kinds[symbol] == "object"]
        return [links, *map(listing.variable, objects)] if table else []

    def variable(self, symbol: str) -> torch.Tensor | None:
        is_variable = self._listing.kinds.get(symbol) == "object"
        return self._listing.variable(symbol).content if is_variable else None
