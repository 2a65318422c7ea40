"""Executes one launch, a batch of workgroups at a time, and sums up its counts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from ._addresses import TensorSlots
from ._batch import Batch
from ._dispatch import Dispatch
from ._fault import KernelFault, NotEmulated, Severity, Violation
from ._launch import Launch
from ._machine.clock import Clock
from ._machine.events import Observer
from ._machine.local_memory import Lds, Scratch
from ._machine.memory import AddressSpace, GlobalMemory
from ._machine.selection import Array
from ._machine.steps import Step
from ._machine.waves import Waves
from ._observers import Watch
from ._observers.coherence import UnrecordedReads
from ._observers.headway import Headway
from ._observers.standstill import Standstill
from ._observers.undo import Undo
from ._program import Program, program_of
from ._span import Span
from ._start import place_arguments, place_segments, set_registers

_BATCH_WAVES = 1024  # enough to hide NumPy's cost per call; more only falls out of the host's cache
_SEED, _COHORTS = 950, 3

# The names of the tensors that each program has been seen to read before it writes them.
_in_place: WeakKeyDictionary[Program, set[str]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Settings:
    """What all the launches of one chip share."""

    instruction_limit: int
    keep_going: bool
    warn: Callable[[KernelFault], None]
    slots: TensorSlots = field(default_factory=TensorSlots)
    clock: Clock = field(default_factory=Clock)


class Execution:
    """`observers` follow the launch too. They see only the run in which waves keep in step."""

    def __init__(
        self,
        dispatch: Dispatch,
        protected: Mapping[str, Span],
        settings: Settings,
        observers: Sequence[Observer] = (),
    ) -> None:
        self._dispatch, self._settings, self._guests = dispatch, settings, observers
        self._program = program_of(dispatch.kernel)
        self._space = AddressSpace(protected, settings.slots, dispatch.find)
        place_segments(dispatch.kernel, self._space)
        self._arguments = place_arguments(dispatch, self._space)
        self._warned: set[tuple[str, int]] = set()
        self._circumstances = ""
        self._undo, self._headway = Undo(), Headway()

    def run(self) -> Launch:
        launch = self._dispatch.static_facts()
        size = _BATCH_WAVES // self._dispatch.waves_per_workgroup
        if self._program.may_spin:  # a workgroup may count on all that the chip runs beside it
            size = max(size, launch.resident_workgroups)
        batches = np.split(np.arange(launch.workgroups), range(size, launch.workgroups, size))
        watch = self._run_batches(batches, 1, self._guests)
        if watch.coherence.communicates and launch.workgroups > 1:
            self._run_out_of_step(batches)
        return watch.with_counts(launch, self._program)

    def _run_out_of_step(self, batches: list[Array]) -> None:
        """The chip promises no order, so this run's results stand: they owe less to luck."""
        in_step = self._undo.results()
        self._undo.restore()
        generator = np.random.default_rng(_SEED)
        self._circumstances = " (with the workgroups in a shuffled order)"
        self._run_batches([_shuffled(batch, generator) for batch in batches], _COHORTS, ())
        for region, first in in_step.items():
            differs = first != region.content.data
            if differs.any() and not region.is_runtimes:
                name = self._dispatch.kernel.name
                warning = KernelFault(
                    f"order-dependent result in {name}: {region.name} ends up different, first at "
                    f"offset {differs.argmax():,}, when the workgroups run in another order",
                    kind="order-dependent result",
                    tensor=region.name,
                )
                warning.kernel = name
                self._settings.warn(warning)

    def _run_batches(self, batches: list[Array], cohorts: int, guests: Sequence[Observer]) -> Watch:
        in_place = _in_place.setdefault(self._program, set())
        while True:
            watch = Watch(
                self._dispatch, self._report, in_place, [self._undo, self._headway, *guests]
            )
            watch.begin_launch()
            try:
                with np.errstate(all="ignore"):
                    for workgroups in batches:
                        self._run_batch(workgroups, cohorts, watch)
                return watch
            except UnrecordedReads as tensor:
                in_place.add(tensor.name)
                self._undo.restore()

    def _run_batch(self, workgroups: Array, cohorts: int, observer: Observer) -> None:
        dispatch, each = self._dispatch, self._dispatch.waves_per_workgroup
        count, kernel = len(workgroups) * each, dispatch.kernel
        waves = Waves(
            count,
            kernel.descriptor["next_free_vgpr"],
            GlobalMemory(self._space, observer, self._report),
            Lds(len(workgroups), each, dispatch.lds_bytes, observer, self._report),
            Scratch(count, kernel.scratch_bytes, observer),
            observer,
            self._settings.clock,
        )
        waves.clock.begin_batch()
        self._batch, self._waves = workgroups, waves
        set_registers(waves, dispatch, self._arguments, workgroups.repeat(each))
        observer.begin_batch(workgroups, each)
        limit, standstill = self._settings.instruction_limit, Standstill(waves, self._undo)
        batch = Batch(self._program, waves, each, observer, limit, self._headway, standstill)
        try:
            batch.run(cohorts)
        except Violation as violation:
            raise self._fault(violation) from None
        finally:
            del self._waves
        observer.end_batch()

    def _report(self, violation: Violation, step: Step) -> None:
        violation.instruction = step.instruction
        tolerated = Severity.SURVIVABLE if self._settings.keep_going else Severity.WARNING
        if violation.severity > tolerated:
            raise violation
        if (violation.kind, step.index) not in self._warned:
            self._warned.add((violation.kind, step.index))
            self._settings.warn(self._fault(violation))

    def _fault(self, violation: Violation) -> KernelFault:
        dispatch, instruction, waves = self._dispatch, violation.instruction, self._waves
        assert instruction is not None
        workgroup, wave = divmod(int(waves.indices[violation.row]), dispatch.waves_per_workgroup)
        x, y, z = dispatch.position(self._batch[workgroup])
        lane = violation.lane
        if lane is None:  # the fault is the whole wave's
            lane = 0 if waves.active is None else int(waves.active[violation.row].argmax())
        fault = (NotEmulated if violation.kind == NotEmulated.kind else KernelFault)(
            f"{violation.kind} in {dispatch.kernel.name}, workgroup {x, y, z}, wave {wave}, "
            f"lane {lane}, at {instruction}: {violation.why}{self._circumstances}",
            kind=violation.kind,
            tensor=violation.tensor,
        )
        fault.kernel = dispatch.kernel.name
        fault.workgroup, fault.wave, fault.lane = (x, y, z), wave, lane
        fault.instruction, fault.source = instruction.text, instruction.source
        return fault


def _shuffled(workgroups: Array, generator: np.random.Generator) -> Array:
    """The last goes first and the first goes last, since it is those two that programs count on."""
    if len(workgroups) == 1:
        return workgroups
    return np.concatenate(
        [workgroups[-1:], generator.permutation(workgroups[1:-1]), workgroups[:1]]
    )
