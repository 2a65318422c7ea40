"""Asynchronous copies, which end well after they begin, and the barriers that count their bytes."""

from dataclasses import dataclass

import numpy as np

from .memory import bytes_of, reach, reach_as
from .program import PARAMETER_PITCH, decodes
from .values import EVERY, LANE

_RANK_SHIFT = 24  # an address in another block has its rank above these bits
_UNDEFINED = 0xFF  # as bf16, as a scale and as fp32, this is NaN


@dataclass
class _Barrier:
    count: int
    arrivals: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    heard: object = 0  # what all who have arrived knew
    news: object = 0  # that, as of the last phase's end

    def update(self, arrivals, awaited_bytes, known):
        self.heard = np.maximum(self.heard, known)
        self.arrivals += arrivals
        self.awaited_bytes += awaited_bytes
        assert self.arrivals <= self.count, "too many arrivals at a barrier"
        if self.arrivals == self.count and not self.awaited_bytes:
            self.arrivals, self.phase, self.news = 0, self.phase + 1, self.heard


def swizzled(addresses):
    return addresses ^ (addresses >> 7 & 7) << 4


@decodes("mbarrier.init")
def _set_up(it):
    address, (count,) = it.address(0), it.sources(1)

    def execute(warp, lanes):
        for lane in LANE[lanes]:
            warp.block.barriers[address(warp)[lane]] = _Barrier(int(count(warp)[lane]))

    return execute


@decodes("mbarrier.arrive")
def _arrive(it):
    address, size = it.address(1), it.source(it.operands[2] if "expect_tx" in it.parts else "0")

    def execute(warp, lanes):
        for lane in LANE[lanes]:
            barrier = warp.block.barriers[address(warp)[lane]]
            barrier.update(1, int(size(warp)[lane]), warp.clock.signal([lane]))

    return execute


@decodes("mbarrier.try_wait.parity")
def _wait(it):
    address, (parity,) = it.address(1), it.sources(2)

    def execute(warp, lanes):
        barrier, own = warp.block.barriers[address(warp)[lanes][0]], parity(warp)[lanes][0]
        warp.write(it.operands[0], EVERY.astype(np.uint64), lanes)

        def may_go_on():
            if has_ended := barrier.phase % 2 != own:
                warp.clock.learn(lanes, barrier.news)
            return has_ended

        return may_go_on

    return execute


@decodes("mapa")
def _address_in_block(it):
    (address,), (rank,) = it.sources(1), it.sources(2)
    return lambda warp, lanes: warp.write(
        it.operands[0], address(warp) | rank(warp) << _RANK_SHIFT, lanes
    )


@decodes("st.async")
def _send(it):
    to, sources, barrier = it.address(0), it.sources(1), it.address(2)

    def execute(warp, lanes):
        rank, own_barrier = divmod(barrier(warp)[lanes][0], 1 << _RANK_SHIFT)
        block, data = warp.block.cluster[rank], bytes_of(sources, 4, warp, lanes)
        assert block.threads, "a store to a block that has ended"
        array, where = reach(block, "shared", to(warp)[lanes] - (rank << _RANK_SHIFT), 16)
        array[where] = data
        block.history.add("write", warp.clock, LANE[lanes], where)
        block.barriers[own_barrier].update(0, -data.size, warp.clock.signal(lanes))

    return execute


@decodes("cp.async.ca.shared.global", "cp.async.cg.shared.global")
def _copy_by_lane(it):
    to, start, size = it.address(0), it.address(1), int(it.operands[2])
    gives_zeros = it.source([*it.operands, "0"][3])

    def execute(warp, lanes):
        assert warp.has_waited[lanes].all(), "a copy before the wait for the previous kernel"
        shared, in_shared = reach_as("write", warp, lanes, "shared", to(warp), size)
        data, reads = np.zeros((32, size), np.uint8), lanes & (gives_zeros(warp) & 1 == 0)
        array, where = reach(warp.block, "global", start(warp)[reads], size)
        data[reads], shared[in_shared] = array[where], _UNDEFINED
        warp.copies[-1].append((LANE[lanes], in_shared, data[lanes]))

    return execute


@decodes("cp.async.commit_group")
def _commit_copies(it):
    return lambda warp, lanes: warp.copies.append([])


@decodes("cp.async.wait_group")
def _await_copies(it):
    def execute(warp, lanes):
        while len(warp.copies) - 1 > int(it.operands[0]):
            for own_lanes, in_shared, data in warp.copies.pop(0):
                warp.block.shared[in_shared] = data
                warp.block.history.add("write", warp.clock, own_lanes, in_shared)

    return execute


def _box(warp, lane, sources, start):
    """Where a box's words are in shared memory, which lie in the tensor, and where those are."""
    assert warp.has_waited[lane], "a copy before the wait for the previous kernel"
    assert start % 128 == 0, "a misaligned box"
    parameter, *corner = (int(source(warp)[lane]) for source in sources)
    base, (_, sizes, pitches, box) = warp.block.maps[parameter // PARAMETER_PITCH]
    places = np.indices(box[::-1]).reshape(3, -1)[::-1].T + corner
    inside, shared = (places < sizes).all(1), start + 4 * np.arange(len(places))
    _, in_shared = reach(warp.block, "shared", swizzled(shared) if box[0] == 32 else shared, 4)
    return in_shared, inside, *reach(warp.block, "global", base + places[inside] @ (4, *pitches), 4)


def _start_load(warp, lanes, barrier, in_shared, inside, array, where):
    block, (lane,) = warp.block, LANE[lanes]
    done, block.shared[in_shared] = block.barriers[barrier(warp)[lane]], _UNDEFINED
    block.history.add("write", warp.clock, lane, in_shared)
    known = warp.clock.signal(lanes)

    def land():
        block.shared[in_shared] = 0
        block.shared[in_shared[inside]] = array[where]
        done.update(0, -in_shared.size, known)

    block.loads.append(land)


@decodes("cp.async.bulk.tensor.3d.shared::cluster")
def _load_box(it):
    to, sources, barrier = it.address(0), it.sources(1), it.address(2)

    def execute(warp, lanes):
        (lane,) = LANE[lanes]
        _start_load(warp, lanes, barrier, *_box(warp, lane, sources, to(warp)[lane]))

    return execute


@decodes("cp.async.bulk.shared::cluster.global")
def _load_bytes(it):
    to, start, (size,), barrier = it.address(0), it.address(1), it.sources(2), it.address(3)

    def execute(warp, lanes):
        units = np.arange(0, int(size(warp)[lanes][0]), 16)
        _, in_shared = reach(warp.block, "shared", to(warp)[lanes] + units, 16)
        array, where = reach(warp.block, "global", start(warp)[lanes] + units, 16)
        _start_load(warp, lanes, barrier, in_shared, ..., array, where)

    return execute


@decodes("cp.async.bulk.tensor.3d.global")
def _store_box(it):
    sources, start = it.sources(0), it.address(1)

    def execute(warp, lanes):
        (lane,) = LANE[lanes]
        in_shared, inside, array, where = _box(warp, lane, sources, start(warp)[lane])
        warp.stores.append((lane, array, where, in_shared[inside]))
        warp.block.history.add("read", warp.clock, lane, in_shared[inside])

    return execute


@decodes("cp.async.bulk.wait_group")
def _await_stores(it):
    def execute(warp, lanes):
        for lane, array, where, in_shared in warp.stores:
            array[where] = warp.block.shared[in_shared]
            warp.block.history.add("read", warp.clock, lane, in_shared)
        warp.stores.clear()

    return execute
