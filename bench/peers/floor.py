"""The floor: one kernel that reads each input byte once, writes C, and multiplies nothing.

Every program has its whole share of the inputs in flight at once. It writes their checksum into
its share of C, so no load can be dropped, and `check` can tell that all of them happened.
"""

import statistics
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from mxfp4_mm._evaluator.timing import cold_time_ns
from task import input_t

__all__ = ["check", "prepare"]

# (programs per CU, warps)
_LAUNCHES = ((1, 8), (2, 4), (4, 4))
# Shares are whole units, in 4-byte words: cache lines of an input, 16 values of C.
_READ_UNIT, _WRITE_UNIT = tl.constexpr(32), tl.constexpr(8)


@triton.constexpr_function
def _passes(words: int, unit: int, programs: int, width: int) -> int:
    return triton.next_power_of_2(triton.cdiv(triton.cdiv(words // unit, programs) * unit, width))


@triton.jit
def _share(
    WORDS: tl.constexpr, UNIT: tl.constexpr, PROGRAMS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """This program's first word, the offsets from it, and which of those are its own."""
    first = tl.program_id(0) * (WORDS // UNIT) // PROGRAMS * UNIT
    end = (tl.program_id(0) + 1) * (WORDS // UNIT) // PROGRAMS * UNIT
    passes = tl.arange(0, _passes(WORDS, UNIT, PROGRAMS, WIDTH))
    offsets = passes[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return first, offsets, offsets < end - first


@triton.jit
def _read(
    words: tl.tensor, WORDS: tl.constexpr, PROGRAMS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    first, offsets, is_own = _share(WORDS, _READ_UNIT, PROGRAMS, WIDTH)
    return tl.load(words + first + offsets, is_own, 0, eviction_policy="evict_first")


@triton.jit
def _floor_kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    c: tl.tensor,
    WORDS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    a_words = _read(a, WORDS[0], PROGRAMS, WIDTH)
    code_words = _read(codes, WORDS[1], PROGRAMS, WIDTH)
    scale_words = _read(scales, WORDS[2], PROGRAMS, WIDTH)
    checksum = tl.sum(tl.sum(a_words, 0) + tl.sum(code_words, 0) + tl.sum(scale_words, 0))
    first, offsets, is_own = _share(WORDS[3], _WRITE_UNIT, PROGRAMS, WIDTH)
    tl.store(c + first + offsets, tl.where(offsets == 0, checksum, 0), is_own)


def _input_words(data: input_t) -> list[torch.Tensor]:
    a, b, _, b_shuffle, b_scale_sh = data
    used_scales = b_scale_sh.view(torch.uint8)[: triton.cdiv(len(b), 32) * 32]
    return [x.view(torch.uint8).view(torch.int32) for x in (a, b_shuffle, used_scales)]


def launch(data: input_t, programs_per_cu: int, warps: int) -> Callable[[], torch.Tensor]:
    """Return the call for one way of launching the kernel."""
    driver = triton.runtime.driver.active
    cus = driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    c = data[0].new_ones((len(data[0]), len(data[1])))  # a word left unwritten spoils the checksum
    tensors = (*_input_words(data), c.view(torch.int32))
    words = tuple(tensor.numel() for tensor in tensors)
    programs = min(programs_per_cu * cus, words[3] // _WRITE_UNIT.value)
    width = warps * driver.get_current_target().warp_size * 4  # 16 bytes a lane

    def call() -> torch.Tensor:
        _floor_kernel[(programs,)](*tensors, words, programs, width, num_warps=warps)
        return c

    return call


def prepare(data: input_t) -> Callable[[], torch.Tensor]:
    """Return the fastest of a few launches. The median leaves out the run that compiles."""
    calls = [launch(data, *choice) for choice in _LAUNCHES]
    return min(calls, key=lambda call: statistics.median(cold_time_ns(call) for _ in range(21)))


def check(data: input_t, output: torch.Tensor) -> tuple[bool, str]:
    read = sum(int(words.sum()) for words in _input_words(data))
    if (read - int(output.view(torch.int32).sum())) % 2**32:
        return False, "the checksum of C differs from that of the inputs"
    return True, ""
