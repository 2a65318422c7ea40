"""What the worker process does with an entry: import it, call it, check it and measure it."""

import inspect
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mxfp4_mm._evaluator import chips, timing, variants
from mxfp4_mm._evaluator.cases import Case, CaseError
from mxfp4_mm._evaluator.loading import load_file
from mxfp4_mm._evaluator.outcome import Emulated, Estimated, Remarks
from mxfp4_mm._evaluator.trial import INPUT_NAMES, Trial, WrongOutput
from mxfp4_mm._problem import reference, task

_RANKED_SEED_STEP = 13
_TIMING_SECONDS = 30
_LAUNCH_FIELDS = ("kernel", "grid", "waves", "vector_registers", "lds_bytes", "spills")


class OurLimit(Exception):
    """The entry needs something that the runner has, and the emulator or this machine lacks."""


@dataclass(frozen=True)
class Options:
    kind: chips.ChipKind = chips.ChipKind.BEST
    estimate: bool = False  # tuners on the emulator choose by estimated time
    keep_going: bool = False
    aiter: Path | None = None
    save_to: Path | None = None  # for the tensors of a wrong output


class Session:
    """One entry on one chip. `prepare` makes the case that the later methods work on."""

    def __init__(self) -> None:
        self.entry_path: Path | None = None
        self._options, self._device = Options(), "cuda"
        self._emulator: Any = None
        self._served: Any = None
        self._trials: list[Trial] = []
        self._until_exit = ExitStack()

    def open(self, options: Options) -> chips.Chip:
        self._options, self._chip = options, chips.choose(options.kind)
        # These need Triton, whose absence `choose` has explained.
        from mxfp4_mm._evaluator import runner
        from mxfp4_mm.gfx950 import emulate

        enter = self._until_exit.enter_context
        if self._chip.emulated:
            execute = options.kind is not chips.ChipKind.COMPILER
            self._emulator = enter(
                emulate(execute=execute, estimate=options.estimate, keep_going=options.keep_going)
            )
        self._served = enter((runner.emulated if self._emulator else runner.on_gpu)(options.aiter))
        return self._chip

    def load(self, entry: Path) -> None:
        """Import the entry as the runner does: as `submission`, beside `task` and `reference`."""
        self.entry_path = entry
        sys.modules["task"], sys.modules["reference"] = task, reference
        self._entry = load_file(entry, "submission")
        if not callable(getattr(self._entry, "custom_kernel", None)):
            raise AttributeError(f"{entry.name} defines no function custom_kernel(data)")

    def with_plans(self, cases: list[Case]) -> list[Case]:
        """Those for which the entry offers plans."""
        if not variants.offers_plans(self._entry):
            return []
        return [case for case in cases if not self.refusal([case])]

    def refusal(self, cases: list[Case]) -> CaseError | None:
        """The first case that the entry's `candidates` refuses, before any input is made for it."""
        for case in cases:
            try:
                variants.offered_plans(self._entry, self._chip.arch, case)
            except ValueError as error:
                return CaseError(f"{case.origin}: the entry refuses it: {error}")
        return None

    def prepare(self, case: Case) -> str:
        """Make the case's input and check one call. Return the entry's plan, if it names one."""
        self._begin(case)
        self._check(self._entry.custom_kernel, self._trials[0])
        return self._plan()

    def build(self, case: Case) -> int:
        """Call the entry without checking its output, and count the kernels built so far."""
        self._begin(case)
        # Nothing executes, so an entry that checks its own results would warn in vain, and a tuner
        # that does would find no right plan. So an entry's plans are built one by one.
        calls = [plan.call for plan in variants.plans(self._entry, self._chip.arch, case)]
        with warnings.catch_warnings(action="ignore"):
            for call in calls or [self._entry.custom_kernel]:
                self._call(call, self._trials[0])
        return len({launch.assembly for launch in self._emulator.launches})

    def call_again(self, estimate: bool = False, ranked: bool = False) -> Emulated | None:
        """Check a second call. It is free of the first one's tuning, so it is the one counted.

        As in the official modes, only a benchmark gives it the same input.
        """
        same_input = estimate and not ranked
        if not same_input:
            self._trials.append(self._next_trial())
        if self._emulator:
            self._emulator.launches.clear()
        output = self._call(self._entry.custom_kernel, self._trials[-1])
        emulated = self._emulated(estimate, ranked) if self._emulator else None
        try:
            self._trials[-1].check(output, self._options.save_to)
        except WrongOutput as wrong:
            which = "the same" if same_input else "another"
            raise WrongOutput(f"on a second call, with {which} input: {wrong}") from None
        return emulated

    def list_variants(self) -> tuple[list[str], list[str]]:
        """The names of the entry's plans and of its configurations. `force` counts through both."""
        trial = self._trials[0]
        self._protect(trial)
        plans = variants.plans(self._entry, self._chip.arch, trial.case)
        configurations = variants.configurations(self._entry, trial.data)
        self._variants = plans + configurations
        return [it.name for it in plans], [it.name for it in configurations]

    def force(self, index: int) -> bool:
        """Check a variant on both inputs, so that what it leaves behind shows. False if unfit."""
        try:
            for trial in self._trials:
                self._check(self._variants[index].call, trial)
        except variants.CannotRun:
            return False
        except RuntimeError as error:
            if compiler := self._chip.missing_compiler:
                raise OurLimit(f"put {compiler} on PATH: this machine has none") from error
            raise
        if self._emulator:
            self._emulator.launches.clear()
        return True

    def time(self, ranked: bool) -> timing.Stats:
        self.time_once()  # the first fill allocates its buffer
        deadline = time.monotonic() + _TIMING_SECONDS
        time_once, max_runs = (self._time_ranked, 100) if ranked else (self.time_once, 1000)
        return timing.sample(time_once, max_runs, lambda: time.monotonic() < deadline)

    def time_once(self) -> float:
        data = self._trials[-1].data
        return timing.cold_time_ns(lambda: self._entry.custom_kernel(data))

    def profile(self) -> str:
        activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
            self._call(self._entry.custom_kernel, self._trials[-1])
        return profiler.key_averages().table(sort_by="self_device_time_total", row_limit=20)

    def profile_estimate(self, timeline: Path, every_instruction: bool) -> str:
        """Where the estimated time of `call_again` goes."""
        self._estimate.write_timeline(timeline)
        text = self._estimate.profile(instructions=every_instruction)
        return f"{text}\n\ntimeline of the busiest CU, for ui.perfetto.dev: {timeline}"

    def remarks(self) -> Remarks:
        found = self._emulator.warnings if self._emulator else ()
        stand_ins = self._served.stand_ins if self._served else ()
        return Remarks(tuple(map(str, found)), tuple(sorted(stand_ins)))

    def is_emulating(self) -> bool:
        return bool(self._emulator and self._emulator.busy)

    def first_error(self, raised: BaseException | None) -> BaseException | None:
        """What went wrong first in a job, even if the entry caught it and went on."""
        return self._emulator.faults[0] if self._emulator and self._emulator.faults else raised

    def is_our_limit(self, error: BaseException) -> bool:
        if isinstance(error, ImportError):  # the next line would fail too, without Triton
            return False
        from mxfp4_mm.gfx950 import NotEmulated

        return isinstance(error, OurLimit | NotEmulated)

    def _begin(self, case: Case) -> None:
        if self._trials and self._served:  # the first case also has the remarks on the import
            self._served.stand_ins.clear()
            if self._emulator:
                self._emulator.warnings.clear()
        self._trials, self._variants = [], []  # frees the last case first
        self._trials = [Trial(case, self._device)]

    def _next_trial(self) -> Trial:
        case = self._trials[-1].case
        return Trial(replace(case, seed=case.seed + _RANKED_SEED_STEP), self._device, case.wide)

    def _time_ranked(self) -> float:
        trial, outputs = self._next_trial(), []
        self._trials = [trial]
        elapsed = timing.cold_time_ns(lambda: outputs.append(self._entry.custom_kernel(trial.data)))
        trial.check(outputs[0], self._options.save_to)
        return elapsed

    def _protect(self, trial: Trial) -> None:
        if self._emulator:
            self._emulator.protect(**dict(zip(INPUT_NAMES, trial.data, strict=True)))

    def _call(self, function: Callable[[task.input_t], object], trial: Trial) -> object:
        self._protect(trial)
        output = function(trial.data)
        torch.cuda.synchronize()
        return output

    def _check(self, function: Callable[[task.input_t], object], trial: Trial) -> None:
        trial.check(self._call(function, trial), self._options.save_to)

    def _emulated(self, estimate: bool, ranked: bool) -> Emulated:
        from mxfp4_mm.gfx950 import detail, summary

        launches, estimated = self._emulator.launches, None
        if estimate:
            model = self._estimate = self._emulator.estimate()
            microseconds, *alternatives = (
                each.ranked_microseconds if ranked else each.microseconds
                for each in (model, *model.alternatives)
            )
            estimated = Estimated(microseconds, model.error, model.rough, tuple(alternatives))
        return Emulated(
            [{name: getattr(launch, name) for name in _LAUNCH_FIELDS} for launch in launches],
            sum(launch.busiest_cu_instructions for launch in launches),
            summary(launches),
            detail(launches),
            estimated,
        )

    def _plan(self) -> str:
        best_plan = getattr(self._entry, "best_plan", None)
        ours = ["a", "b_shuffle", "b_scale_sh"]  # another entry may mean something else by the name
        if not callable(best_plan) or list(inspect.signature(best_plan).parameters) != ours:
            return ""
        a, _, _, b_shuffle, b_scale_sh = self._trials[0].data
        return str(best_plan(a, b_shuffle, b_scale_sh))
