"""A kernel's code, decoded block by block as waves reach it."""

from __future__ import annotations

from functools import lru_cache

from ._fault import Violation, unsupported
from ._instruction import Instruction
from ._isa import Context, decode
from ._kernel import Kernel
from ._machine.steps import EXEC, Block, Unit


class Program:
    def __init__(self, kernel: Kernel) -> None:
        self.instructions, self._labels, self._addresses, self._symbols = kernel.code()
        self._descriptor = kernel.descriptor
        self._indices = {address: index for index, address in enumerate(self._addresses[:-1])}
        self._targets = {self._target(instruction) for instruction in self.instructions}
        self._blocks: dict[int, Block] = {}
        self._in_loop: dict[int, bool] = {}
        self.may_spin = any(map(_may_wait, self.instructions))
        """Whether a workgroup might wait for another one."""

    def block(self, start: int) -> Block:
        if start not in self._blocks:
            self._blocks[start] = self._decode(start)
        return self._blocks[start]

    def index_at(self, address: int) -> int | None:
        return self._indices.get(address)

    def in_loop(self, start: int) -> bool:
        last = len(self.instructions) - 1
        while (
            start < last
            and start + 1 not in self._targets
            and self.successors(start) == [start + 1]
        ):
            start += 1  # straight code has one answer
        if start not in self._in_loop:
            self._in_loop[start] = self._reaches_itself(start)
        return self._in_loop[start]

    def _reaches_itself(self, start: int) -> bool:
        reached, frontier = set(), self.successors(start)
        while frontier and start not in reached:
            index = frontier.pop()
            if index not in reached and index < len(self.instructions):
                reached.add(index)
                frontier += self.successors(index)
        return start in reached

    def _target(self, instruction: Instruction) -> int | None:
        is_branch = instruction.opcode.startswith(("s_branch", "s_cbranch"))
        return self._labels.get(instruction.operands[0]) if is_branch else None

    def successors(self, index: int) -> list[int]:
        instruction = self.instructions[index]
        target = self._target(instruction)
        falls_through = instruction.opcode not in ("s_branch", "s_setpc_b64", "s_endpgm")
        return [index + 1] * falls_through + ([] if target is None else [target])

    def _decode(self, start: int) -> Block:
        steps, indexed = [], ""
        for index in range(start, len(self.instructions)):
            instruction = self.instructions[index]
            context = Context(self._descriptor, self._symbols, self._addresses[index + 1], indexed)
            step = decode(instruction, index, context)
            steps.append(step)
            if instruction.opcode == "s_set_gpr_idx_on":
                indexed = instruction.operands[1]
            elif instruction.opcode == "s_set_gpr_idx_off":
                indexed = ""
            # The clock advances by a block at a time.
            is_last = step.unit is Unit.CONTROL or step.writes >> EXEC & 3 or step.reads_clock
            if is_last or index + 1 in self._targets:
                target = self._target(instruction)
                if indexed:
                    violation = unsupported("register indexing that outlasts a block")
                elif target is None and "branch" in instruction.opcode:
                    violation = unsupported("a branch to anything but a label in the kernel")
                else:
                    loop = [] if target is None else self.instructions[target:index]
                    signals = any(_may_wait(step.instruction) for step in steps)
                    return Block(
                        steps, start, index + 1, target, signals, any(map(_may_wait, loop))
                    )
                break
        else:
            violation = Violation(
                "endless kernel", "the wave runs past the kernel's last instruction"
            )
            instruction = self.instructions[-1]
        violation.instruction = instruction
        raise violation


def _may_wait(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    is_coherent_load = "load" in opcode and "sc1" in instruction.modifiers
    return "atomic" in opcode or opcode == "s_sleep" or is_coherent_load


program_of = lru_cache(maxsize=64)(Program)
