"""From a HIP file to gfx950 assembly."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from . import support, toolchain
from .modules import OTHER_CHIPS
from .sources import Flags

# hipcc includes clang's wrapper before every file; ours stands in for it.
HIP = ("-xhip", "--offload-arch=gfx950", "-nogpulib", "-nogpuinc", "-includeemulator/wrapper.h")

_SCALED_MATRIX_CALL = re.compile(
    r"^(.* call .*@llvm\.amdgcn\.mfma\.scale\..*), "
    r"i32 (\d+), i32 (?:noundef )?([^,]+), i32 (\d+), i32 (?:noundef )?([^,)]+)(\).*)$",
    re.MULTILINE,
)
_CONVERT_OF_A_MIDDLE_BYTE = re.compile(
    r"^( *%([\w.]+) = .*@llvm\.amdgcn\.cvt\.scalef32\.(?:pk\.\w+\.fp4|f32\.(?:fp|bf)8)\()"
    r"i32 (?:noundef )?([^,]+)(, float [^,]+, i32 )([12])(\).*)$",
    re.MULTILINE,
)
# Its two scales are its last operands.
_SCALAR_SCALE = re.compile(r"v_mfma_scale_(?!.*, v\d+, v\d+(?:\s|$))")


def compile_to_listing(scratch: Path, source: Path, flags: Flags, listing: str) -> None:
    """zig's clang writes unoptimised IR, and the chosen back end does the rest."""
    if not flags.fits_the_chip:  # no error until one of its kernels is wanted
        (scratch / listing).write_text(f"{OTHER_CHIPS} {', '.join(flags.targets)}")
        return
    libraries = [
        word
        for file in support.device_libraries()
        for word in ("-Xclang", "-mlink-builtin-bitcode", "-Xclang", file)
    ]
    ir, level = scratch / f"{source.name}.ll", f"-O{flags.level}"
    toolchain.clang(
        scratch,
        *(*HIP, *flags.front_end, *flags.includes, level, *libraries, "--cuda-device-only"),
        *("-gline-tables-only", "-emit-llvm", "-Xclang", "-disable-llvm-passes"),
        *("-S", source, "-o", ir),
    )
    options = ("-amdgpu-internalize-symbols", *flags.llvm)
    if rocm := toolchain.rocm_library():
        script = (sys.executable, "-I", toolchain.HERE / "rocm_back_end.py")
        toolchain.run(scratch, *script, rocm, ir, listing, flags.level, *options)
    else:
        _with_zig(scratch, ir, listing, [level, *(f"-mllvm={option}" for option in options)])


def _with_zig(scratch: Path, ir: Path, listing: str, options: Sequence[str]) -> None:
    text = _with_mended_converts(ir.read_text(encoding="utf-8"))
    for in_vector_registers in (False, True):  # which hinders the scheduler, so only if needed
        ir.write_text(_with_mended_scales(text, in_vector_registers), encoding="utf-8")
        toolchain.device_clang(scratch, *options, "-S", ir, "-o", listing)
        if not _SCALAR_SCALE.search((scratch / listing).read_text(encoding="utf-8")):
            break
    # Inline asm reaches the listing unread: only the assembler can reject it.
    toolchain.device_clang(scratch, "-c", listing, "-o", "/dev/null")


def _with_mended_converts(ir: str) -> str:
    """Shifts bytes 1 and 2 into place, as LLVM 20 takes one for the other (llvm-project 151286)."""

    def rewrite(call: re.Match[str]) -> str:
        start, result, word, middle, byte, end = call.groups()
        shifted = f"%mended.byte.{result}"
        shift = f"  {shifted} = lshr i32 {word}, {8 * int(byte)}"
        return f"{shift}\n{start}i32 {shifted}{middle}0{end}"

    return _CONVERT_OF_A_MIDDLE_BYTE.sub(rewrite, ir)


def _with_mended_scales(ir: str, in_vector_registers: bool) -> str:
    """Works around two faults that LLVM 20 has in the scaled matrix instructions, and ROCm has not.

    It drops the operand that picks a scale's byte, so that byte is shifted into place. And it may
    leave a scale in a scalar register or a constant, which the chip would read as a float.
    """
    names = (f"%mended.scale.{number}" for number in itertools.count())

    def rewrite(call: re.Match[str]) -> str:
        lines, scales = [], []
        unscaled = call[3] == call[5] == "0"  # both compilers take that for no scales at all
        for selector, scale in (call.group(2, 3), call.group(4, 5)):
            steps = []
            if int(selector) in (1, 2, 3):
                steps.append(f"lshr i32 {{}}, {8 * int(selector)}")
                selector = "0"
            if in_vector_registers and not unscaled:
                steps.append('call i32 asm "", "=v,0"(i32 {})')
            for step in steps:
                lines.append(f"  {(result := next(names))} = {step.format(scale)}\n")
                scale = result
            scales.append(f", i32 {selector}, i32 {scale}")
        return "".join([*lines, call[1], *scales, call[6]])

    return _SCALED_MATRIX_CALL.sub(rewrite, ir)
