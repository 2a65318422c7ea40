"""One GPU as the library sees it: which plan a job gets, and where its launch goes."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mxfp4_mm import _amd, _hopper
from mxfp4_mm._hopper import shortcuts
from mxfp4_mm._problem import submission as entry

from .job import Job, range_top, whole_rows
from .store import Store
from .unrounded import PlainTorch

_MOST_CHOICES = 1 << 16  # that are remembered; a server has a new job with each new m
_GRAPH_COUNTER_WORDS = 1 << 20  # 4 MiB, for some hundreds of captured launches


class _Chip(entry._Chip):
    """The leaderboard forbids the entry to name a stream, so its HIP launch learns of ours here.

    Triton's launches, and Hopper's, follow torch's current stream anyway.
    """

    prelude = """
static thread_local hipStream_t callers_stream;
extern "C" void set_stream(hipStream_t stream) { callers_stream = stream; }
#define LAUNCH_QUEUE callers_stream
"""

    def __init__(self, driver: Any, device: torch.device) -> None:
        super().__init__(driver, device)
        self._counters_by_stream: dict[int, Tensor] = {}
        self._for_graphs: Tensor = torch.zeros(0)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "virtual MI355X"
        self.store = Store(f"{name} {self.compute_units}")
        self.plan = functools.lru_cache(_MOST_CHOICES)(self._choose)
        self._families = functools.cache(self._build_families)

    def counters(self, words: int) -> Tensor:
        """Launches that can overlap must not share counters.

        So each stream has its own. A graph may be replayed on any stream, so each captured launch
        takes its own for good, from a reserve. Without one, the graph clears new counters itself.
        """
        if self._capturing():
            with self._lock:
                taken, self._for_graphs = self._for_graphs[:words], self._for_graphs[words:]
            return taken if len(taken) == words else self._zeros(words)
        stream = self._stream()
        counters = self._counters_by_stream.get(stream)
        if counters is None or len(counters) < words:
            counters = self._counters_by_stream[stream] = self._zeros(words)
            with self._lock:
                if not self._for_graphs.untyped_storage().size():
                    self._for_graphs = self._zeros(_GRAPH_COUNTER_WORDS)
        return counters

    def _zeros(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self.device)

    def _stream(self) -> int:
        return self.driver.get_current_stream(self.driver.get_current_device())

    def _capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def hip_launcher(self, plan: entry._HipSplitK) -> entry._HipLauncher:
        launch, set_stream = super().hip_launcher(plan), self.hip_library().set_stream
        set_stream.argtypes, set_stream.restype = [ctypes.c_void_p], None

        def launch_on_current_stream(*arguments: int) -> bytes | None:
            set_stream(self._stream())
            return launch(*arguments)

        return launch_on_current_stream

    def job(self, m: int, n: int, k: int, activations: str, exact: bool) -> Job:
        has_fp8_plans = self.arch == "sm90" and activations == "mxfp4"
        return Job(whole_rows(m), n, k, activations, exact or not has_fp8_plans)

    def plans(self, job: Job) -> Iterator[Any]:
        """The candidates whose kernels build, the default first. There is at least one."""
        m, n, k, activations, exact = job
        if self.arch == "sm90":
            families = self._families(activations, exact)
            own = _hopper.candidates(m, n, k, self.compute_units, families)
        else:
            own = _amd.candidates(m, n, k, activations, self._entry_plans(job))
        plan = None
        for candidate in own:
            with suppress(entry._BuildError):
                self.launcher(candidate)
                yield (plan := candidate)
        if plan is None and activations == "bf16":
            yield PlainTorch()
        elif plan is None:
            yield from (it for it in self._entry_plans(job) if isinstance(it, entry._TritonPlan))

    def _entry_plans(self, job: Job) -> tuple[entry._Plan, ...]:
        m = min(job.m, 2**31 - 1)  # rounding it up may have passed the limit
        return entry.candidates(self.arch, m, job.n, job.k, compute_units=self.compute_units)

    def _build_families(self, activations: str, exact: bool) -> tuple[_hopper.Family, ...]:
        """Those that build. All are built at once, or else a later m would stall for its own."""
        built = []
        for family in _hopper.families(activations, exact):
            with suppress(entry._BuildError):
                family.loaded(self)
                built.append(family)
        return tuple(built)

    def _choose(self, job: Job) -> Any:
        """The stored winner, or else the default. Nothing is timed, so nothing waits.

        The winner at the top of m's range serves too, if it beat the plan that is the default here.
        """
        default = next(self.plans(job))
        for tuned in job, job._replace(m=range_top(job.m)):
            if name := self.store.winners.get(str(tuned)):
                plans = {str(plan): plan for plan in self.plans(tuned)}
                if name in plans and next(iter(plans)) == str(default):
                    return plans[name]
                if name not in plans and not self._lacks_kernels():
                    self.store.warn(f"names an unknown plan for {tuned}, so the default runs")
        return default

    def _lacks_kernels(self) -> bool:
        return any(isinstance(library, str) for library in self._libraries.values())

    def keep(self, job: Job, winner: Any) -> None:
        self.store.add(str(job), str(winner))
        self.plan.cache_clear()
        shortcuts.table.forget()

    def lean_plan(self, job: Job) -> Any:
        """The best plan that allocates nothing."""
        last_resort = PlainTorch() if job.activations == "bf16" else entry._PLAIN
        return next((plan for plan in self.plans(job) if _is_lean(plan, job)), last_resort)

    def launch(
        self,
        plan: Any,
        a: Tensor,
        b: Tensor,
        scales: Tensor,
        out: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        if bias is None:
            return super().launch(plan, a, b, scales, out)
        if isinstance(plan, entry._TritonPlan):
            return super().launch(plan, a, b, scales, out).add_(bias)
        bias = bias if entry._is_dense(bias) else bias.clone(memory_format=torch.contiguous_format)
        return super().launch(_WithBias(plan, bias), a, b, scales, out)

    def launcher(self, plan: Any) -> Any:
        return plan.launcher(self) if isinstance(plan, _WithBias) else super().launcher(plan)


class _WithBias(NamedTuple):
    """A plan for one launch. The entry knows no bias, but every C++ launcher takes one."""

    plan: Any
    bias: Tensor

    def launcher(self, chip: entry._Chip) -> entry._Launcher:
        return functools.partial(cast(Any, chip.launcher(self.plan)), bias=self.bias)


def _is_lean(plan: Any, job: Job) -> bool:
    if isinstance(plan, _hopper.Plan):
        return not plan.scratch_bytes(job.m, job.n, job.k)
    division = getattr(plan, "division", plan)  # of a gfx950 plan for bf16 activations
    return isinstance(division, entry._HipSplitK) and division.kernel.hand_over == "UNSPLIT"


_chip = functools.cache(_Chip)
