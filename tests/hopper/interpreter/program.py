"""A kernel's PTX, as instructions that are decoded when a warp first reaches them."""

import functools
import re

import numpy as np

from mxfp4_mm._backends.compiler import Compiler
from mxfp4_mm._backends.hopper.runtime import nvrtc

from .values import UNWRITTEN, bits

PARAMETER_PITCH, RESERVED_SHARED = 4096, 1024
_DECODERS = {}
_FOR_WHOLE_WARP = "shfl", "vote", "elect", "mma", "ldmatrix", "stmatrix", "wgmma", "bar.warp"


def decodes(*starts):
    """Registers a function that makes `execute(warp, lanes)` of an instruction.

    That may return where the lanes go next, or a function that says when they may go on.
    """

    def register(decoder):
        _DECODERS.update(dict.fromkeys(starts, decoder))
        return decoder

    return register


class Instruction:
    def __init__(self, text, symbols):
        self.text, self._symbols = text, symbols
        guard, self.name, operands = re.match(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        self.guard, self.parts = guard and self.source(guard), self.name.split(".")
        self.operands = [x.strip() for x in re.findall(r"(?:\[.*?\]|\{.*?\}|[^,])+", operands)]
        self.needs_whole_warp = self.name.startswith(_FOR_WHOLE_WARP)

    @functools.cached_property
    def execute(self):
        starts = (".".join(self.parts[:end]) for end in range(len(self.parts), 0, -1))
        if decoder := next(filter(None, map(_DECODERS.get, starts)), None):
            return decoder(self)
        raise NotImplementedError(f"the interpreter lacks {self.name}")

    def source(self, text):
        if text[0] == "!":
            return lambda warp: warp.registers[text[1:]] ^ 1
        if text in self._symbols:
            value = self._symbols[text]
        elif re.match(r"-?\d", text):
            value = int(text.replace("0f", "0x", 1) if text[:2] == "0f" else text.rstrip("U"), 0)
        else:
            return lambda warp: warp.registers.get(text, UNWRITTEN)
        constant = np.full(32, value % 2**64, np.uint64)
        return lambda warp: constant

    def names(self, index):
        """Of the registers in a vector."""
        return re.findall(r"[^\s,{}\[\]]+", self.operands[index])

    def sources(self, index):
        return [*map(self.source, self.names(index))]

    def address(self, index):
        name, _, offset = self.operands[index].strip("[]").partition("+")
        base, mask = self.source(name), 2**32 - 1 if re.match(r"%r\d", name) else 2**63 - 1
        return lambda warp: base(warp).view(np.int64) + int(offset or 0) & mask


class Program:
    def __init__(self, ptx):
        signature, body = re.sub(r"//.*", "", ptx).split(".entry", 1)[1].split("{", 1)
        self.threads = int(re.search(r"maxntid (\d+)", signature)[1])
        parameters = re.findall(r"\w+_param_\d+", signature)
        symbols = {name: index * PARAMETER_PITCH for index, name in enumerate(parameters)}
        self.shared_bytes = self._lay_out_shared(ptx, symbols)
        statements = []
        for statement in body.split(";"):
            labels, text = re.match(r"((?:[\s{}]|[$\w]+:(?!:))*)(.*)", statement, re.S).groups()
            symbols |= dict.fromkeys(re.findall(r"[$\w]+", labels), len(statements))
            if text and text[0] != ".":
                # Inline assembly repeats a label's name, and always after the label.
                text = text.replace("bra again", f"bra {symbols.get('again')}")
                statements.append(" ".join(text.split()))
        self.at = functools.cache(lambda index: Instruction(statements[index], symbols))

    @staticmethod
    def _lay_out_shared(ptx, symbols):
        """Each variable is as aligned as it asks to be, and no more."""
        end = RESERVED_SHARED
        pattern = r"(\.extern )?\.shared \.align (\d+) \.(\w+) (\w+)(?:\[(\d*)\])?"
        for is_dynamic, alignment, kind, name, count in sorted(re.findall(pattern, ptx)):
            symbols[name] = end = end + (int(alignment) - end) % (2 * int(alignment))
            end += 0 if is_dynamic else int(count or 1) * bits(kind) // 8
        return end


def program_of(kernel):
    compiler = Compiler(nvrtc()._library, "nvrtc", ["-arch=compute_90a", "-default-device"])
    compiler._output = "PTX"
    return Program(compiler.cached(kernel).code.rstrip(b"\0").decode())
