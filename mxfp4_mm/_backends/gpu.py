"""One GPU: which plan a call gets, and the launch of that plan on the call's tensors."""

import functools
import threading
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from .call import LONGEST, MOST_ROWS, Call, range_top
from .counters import Counters
from .launcher import Launcher
from .loader import Loader
from .plan import Address, Backend, Kernel, Plan, Schedule
from .repeats import ALIGNMENT, Repeats, Start, Tensors, may_overlap
from .runtime import Runtime
from .store import Store

_MOST_CHOICES = 1 << 12  # that are remembered; a server has a new call with each new m
_MOST_LAUNCHERS = 128  # for the long way; the short way keeps its own
_MOST_GRID_ROWS = 1 << 18  # a grid is at most 65,535 workgroups high
_LIKELY_ROWS = [size << power for power in range(2, 13) for size in (2, 3)]


class Gpu:
    def __init__(self, backend: Backend, runtime: Runtime, repeats: Repeats) -> None:
        self.backend, self.runtime, self.repeats = backend, runtime, repeats
        self.store = Store(f"{runtime.name} {runtime.units}")
        self.loader, self._counters = Loader(runtime), Counters(runtime)
        self._chosen = functools.lru_cache(_MOST_CHOICES)(self._choose)
        self._launcher = functools.lru_cache(_MOST_LAUNCHERS)(self._new_launcher)
        self._foreseen: set[Call] = set()

    def candidates(self, call: Call) -> list[Plan]:
        return self.backend.candidates(call.for_choosing(), self.runtime.units)

    def plan(self, call: Call) -> Plan | None:
        """None if this chip has no kernel for such a call. Nothing is timed, so nothing waits."""
        return self._chosen(call.for_choosing())

    def prefer(self, call: Call, winner: Plan) -> None:
        self.store.add(call.for_choosing(), winner)
        self._chosen.cache_clear()
        self.repeats.forget()

    def run(
        self,
        call: Call,
        plan: Plan,
        names: Sequence[str],
        tensors: Tensors,
        shape: Sequence[int],
        options: Hashable = None,
    ) -> Tensor:
        """Takes tensors of any strides: A first, and last the output or None.

        With `options`, a later call with the same ones on like tensors finds a short way.
        """
        (a, *others, out), named = tensors, zip(names, tensors, strict=True)
        names = (*(name for name, x in named if x is not None and name != names[-1]), names[-1])
        if call.m >= MOST_ROWS:
            raise ValueError(f"m is {call.m}; it must be below 2^31")
        a, padding = _with_one_pitch(a)
        inputs = [a, *(_dense(x) for x in others if x is not None)]
        with self.runtime.selected():
            is_direct = out is not None and _is_dense(out) and not may_overlap(out, inputs)
            c = out if is_direct else a.new_empty(shape)
            if c.numel():
                launch = self._launch(call._replace(padding=padding), plan, names, [*inputs, c])
                given = (x for x in tensors if x is not None)
                pairs = zip(given, [*inputs, c], strict=False)
                if options and launch and all(x.data_ptr() == y.data_ptr() for x, y in pairs):
                    self.repeats.keep(options, tensors, c, self.runtime, launch)
        if is_direct:
            torch.autograd.graph.increment_version(c)  # torch cannot see a kernel's write
        return c if out is None or is_direct else out.copy_(c)

    def _launch(
        self, call: Call, plan: Plan, names: tuple[str, ...], tensors: Sequence[Tensor]
    ) -> Start | None:
        """Returns what launched it, unless there was no room for the plan's scratch."""
        launch = self._launcher(thread := threading.get_ident(), call, plan, names).start
        self._foresee(call)
        try:
            launch([x.data_ptr() for x in tensors])
            return launch
        except torch.OutOfMemoryError:
            plans = (
                it for it in self.candidates(call) if not self.schedule(call, it).scratch_bytes
            )
            if (slower := next(plans, None)) is None:
                raise
        self._launcher(thread, call, slower, names).start([x.data_ptr() for x in tensors])
        return None

    def _new_launcher(
        self, thread: int, call: Call, plan: Plan, names: tuple[str, ...]
    ) -> Launcher:
        """Each thread has its own, as a call writes its addresses into it."""
        return Launcher(self.runtime, self.loader, self._counters, self.schedule(call, plan), names)

    def schedule(self, call: Call, plan: Plan) -> Schedule:
        """A product with too many rows for one grid runs a part at a time."""
        a, c, units = Address("a"), Address("c"), self.runtime.units
        rows = call.m if call.experts else _MOST_GRID_ROWS
        parts = [
            self.backend.schedule(
                call._replace(m=min(rows, call.m - row)), plan, units,
                a._replace(offset=row * call.a_pitch),
                c._replace(offset=row * call.n * torch.bfloat16.itemsize),
            )
            for row in range(0, call.m, rows)
        ]  # fmt: skip
        return parts[0]._replace(launches=[it for part in parts for it in part.launches])

    def _choose(self, call: Call) -> Plan | None:
        """The stored winner, or else the default.

        The winner at the top of m's range serves too, if it beat the plan that is the default here.
        """
        default = next(iter(self.candidates(call)), None)
        for tuned in call, call._replace(m=range_top(call.m)):
            if self.store.has(tuned):
                plans = self.candidates(tuned)
                if (winner := self.store.winner(tuned, plans)) and plans[0] == default:
                    return winner
        return default

    def _foresee(self, call: Call) -> None:
        """Has the kernels for other sizes built, or else a later m would stall for its own."""
        kind = call._replace(m=0, n=0, padding=0)
        if self.runtime.compiles_ahead and kind not in self._foreseen:
            self._foreseen.add(kind)
            self.loader.load_ahead(self._kernels_like(call))

    def _kernels_like(self, call: Call) -> Iterator[Kernel]:
        """First those that this layer needs for other m."""
        likely = (self.plan(call._replace(m=m)) for m in _LIKELY_ROWS)
        for plans in likely, self.backend.variants(call):
            for plan in filter(None, plans):
                yield from (launch.kernel for launch in self.schedule(call, plan).launches)


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0


def _dense(x: Tensor) -> Tensor:
    if _is_dense(x):
        return x
    x = x.view(torch.uint8) if x.itemsize == 1 else x  # torch cannot copy FP4
    return x.clone(memory_format=torch.contiguous_format)


def _with_one_pitch(a: Tensor) -> tuple[Tensor, int]:
    """A as rows that the kernels can read, and how many values lie between two of them."""
    rows = a.reshape(-1, k := a.shape[-1])
    pitch, stride = rows.stride()
    aligned = (rows.data_ptr() | pitch * a.itemsize) % ALIGNMENT == 0
    if len(rows) > 1 and stride == 1 and aligned and k < pitch < LONGEST:
        return rows, pitch - k
    return _dense(rows), 0
