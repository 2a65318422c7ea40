"""Warps and blocks, their control flow, and the run of a schedule in a seeded, shuffled order."""

import itertools
import random
import struct
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from mxfp4_mm._backends.plan import Address, TensorMap

from .program import PARAMETER_PITCH, decodes, program_of
from .races import Clock, History
from .values import EVERY, LANE, UNWRITTEN

_ENDED = -1
_TURNS = 20, 300, 3000  # instructions, so that warps get far ahead of one another


@decodes("bra")
def _branch(it):
    target = int(it.source(it.operands[0])(None)[0])
    return lambda warp, lanes: target


@decodes("ret")
def _end(it):
    return lambda warp, lanes: _ENDED


@decodes("griddepcontrol.wait")
def _await_previous_kernel(it):
    return lambda warp, lanes: warp.has_waited.__setitem__(lanes, True)


@decodes(
    *("fence", "prefetch", "setmaxnreg", "griddepcontrol.launch_dependents"),
    *("wgmma.fence", "cp.async.bulk.commit_group", "barrier.cluster.arrive"),
    "cp.async.bulk.prefetch",
)
def _without_effect_here(it):
    return lambda warp, lanes: None


@decodes("bar.warp.sync")
def _meet_in_warp(it):
    return lambda warp, lanes: warp.clock.learn(lanes, warp.clock.signal(lanes))


@decodes("bar.arrive", "bar.sync", "barrier.sync", "barrier.cluster.wait")
def _meet(it):
    sources = [*map(it.source, it.operands)]

    def execute(warp, lanes):
        name, *count = [int(source(warp)[lanes][0]) for source in sources] or ["cluster"]
        blocks = [warp.block] if sources else warp.block.cluster
        arrived, rounds, news = blocks[0].arrived, blocks[0].rounds, blocks[0].news
        arrived[name] += lanes.sum()
        own_round = rounds[name]
        news[name, own_round] = np.maximum(news[name, own_round], warp.clock.signal(lanes))

        def may_go_on():
            if arrived[name] >= sum(count or (block.threads for block in blocks)):
                arrived[name], rounds[name] = 0, rounds[name] + 1
            if has_met := rounds[name] > own_round:
                warp.clock.learn(lanes, news[name, own_round])
            return has_met

        return None if it.parts[1] == "arrive" else may_go_on

    return execute


@dataclass(eq=False)
class _Path:
    """Some lanes of a warp that are at the same instruction."""

    place: int
    lanes: np.ndarray
    may_go_on: object = None


class _Warp:
    def __init__(self, block, index, ids, clock):
        self.clock = clock
        self.block, self.paths, self.has_waited = block, [_Path(0, EVERY)], ~EVERY
        # These have begun, and have not been waited for.
        self.stores, self.copies, self.products = [], [[]], [[]]
        self.registers = {name: np.full(32, value, np.uint64) for name, value in ids.items()}
        self.registers["%laneid"] = LANE.astype(np.uint64)
        self.registers["%tid.x"] = (32 * index + LANE).astype(np.uint64)

    def write(self, name, values, lanes):
        if lanes is not EVERY:
            values = np.where(lanes, values, self.registers.get(name, UNWRITTEN))
        self.registers[name] = values

    def _next_path(self, program):
        """The one that is furthest behind, so that paths meet again."""
        free = {}
        for path in [*self.paths]:
            if path.may_go_on and not path.may_go_on():
                continue
            path.may_go_on = None
            if (other := free.setdefault(path.place, path)) is not path:
                both = other.lanes | path.lanes
                other.lanes = EVERY if both.all() else both
                self.paths.remove(path)
        for place in sorted(free):
            if len(self.paths) == 1 or not program.at(place).needs_whole_warp:
                return free[place]
        return None

    def step(self, program):
        """Whether an instruction could be executed."""
        if not (path := self._next_path(program)):
            return False
        it, lanes = program.at(path.place), path.lanes
        path.place += 1
        if it.guard and not (is_on := it.guard(self) & 1 > 0)[lanes].all():
            lanes = lanes & is_on
        try:
            outcome = it.execute(self, lanes) if lanes is path.lanes or lanes.any() else None
        except Exception as error:
            error.add_note(f"at {it.text}")
            raise
        if outcome is not None and lanes is not path.lanes:
            self.paths.append(_Path(path.place, path.lanes & ~lanes))
            path.lanes = lanes
        if callable(outcome):
            path.may_go_on = outcome
        elif outcome == _ENDED:
            self.paths.remove(path)
            self.block.threads -= lanes.sum()
        elif outcome is not None:
            path.place = outcome
        return True


class _Block:
    def __init__(self, program, launch, place, tensors):
        self.threads = launch.threads or program.threads  # that have not ended
        self.shared = np.full(program.shared_bytes + launch.shared_bytes + 3 & ~3, 255, np.uint8)
        self.parameters, self.maps = _packed(launch.arguments, tensors)
        storages = (x.untyped_storage() for x in tensors.values())
        self.tensors = np.array([(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages])
        self.barriers, self.loads, self.arrived, self.rounds = {}, [], Counter(), Counter()
        ids = {"%ntid.x": self.threads}
        for axis, own, size in zip("xyz", place, launch.grid, strict=True):
            ids |= {f"%ctaid.{axis}": own, f"%nctaid.{axis}": size}
        own_warps = self.threads // 32
        first, warps = place[2] * own_warps, launch.grid[2] * own_warps
        self.warps = [_Warp(self, i, ids, Clock(first + i, warps)) for i in range(own_warps)]
        self.history, self.news = History(len(self.shared), warps), Counter()


def _packed(arguments, tensors):
    def value(field):
        is_address = isinstance(field, Address)
        return tensors[field.tensor].data_ptr() + field.offset if is_address else field or 0

    parameters, maps = np.zeros(len(arguments) * PARAMETER_PITCH, np.uint8), {}
    for index, argument in enumerate(arguments):
        if isinstance(argument, TensorMap):
            maps[index] = value(argument.base), argument
            continue
        fields = argument if type(argument) is tuple else (argument,)
        layout = "".join({int: "I", float: "f"}.get(type(field), "P") for field in fields)
        struct.pack_into(layout, parameters, index * PARAMETER_PITCH, *map(value, fields))
    return parameters, maps


def _run_cluster(program, blocks, shuffler):
    warps = [warp for block in blocks for warp in block.warps]
    while any(block.threads for block in blocks):
        has_moved = False
        for warp in shuffler.sample(warps, len(warps)):
            for _ in range(shuffler.choice(_TURNS)):
                if not warp.step(program):
                    break
                has_moved = True
        for loads in (block.loads for block in blocks if block.threads):
            while loads and (not has_moved or shuffler.random() < 0.7):
                loads.pop(shuffler.randrange(len(loads)))()
                has_moved = True
        assert has_moved, "a deadlock"
    unfinished = [block.loads for block in blocks] + [warp.stores for warp in warps]
    unfinished += [batch for warp in warps for batch in warp.copies]
    assert not any(unfinished), "a block ended before its copies"


@np.errstate(all="ignore")
def run(schedule, tensors, seed=0):
    """`tensors` are on the CPU, and named as the schedule has them."""
    shuffler = random.Random(seed)
    scratch = torch.full((schedule.scratch_bytes,), 255, dtype=torch.uint8)
    counters = torch.zeros(schedule.counter_words, dtype=torch.int32)
    tensors = tensors | {"scratch": scratch, "counters": counters}
    for launch in schedule.launches:
        program, (across, down, splits) = program_of(launch.kernel), launch.grid
        clusters = [*itertools.product(range(across), range(down))]
        for x, y in shuffler.sample(clusters, len(clusters)):
            blocks = [_Block(program, launch, (x, y, z), tensors) for z in range(splits)]
            for block in blocks:
                block.cluster = blocks
            _run_cluster(program, blocks, shuffler)
    assert not counters.any(), "counters that are not zero at the end"
