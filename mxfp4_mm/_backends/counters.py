"""The counters of split-K kernels: zeros, which every launch leaves as it found them."""

import threading

import torch
from torch import Tensor

from .runtime import Runtime

_GRAPH_WORDS = 1 << 20  # 4 MiB, for some hundreds of captured launches


class Counters:
    """Launches that can overlap must not share counters.

    So each stream has its own. A graph may be replayed on any stream, so each captured launch
    takes its own for good, from a reserve. Without one, the graph clears new counters itself.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._lock = runtime, threading.Lock()
        self._by_stream: dict[int, Tensor] = {}
        self._for_graphs: Tensor | None = None

    def take(self, stream: int, words: int) -> Tensor:
        if self._runtime.is_capturing():
            with self._lock:
                if (reserve := self._for_graphs) is None or len(reserve) < words:
                    return self._zeros(words)
                self._for_graphs = reserve[words:]
                return reserve[:words]
        counters = self._by_stream.get(stream)
        if counters is None or counters.numel() < words:
            counters = self._by_stream[stream] = self._zeros(words)
            with self._lock:
                if self._for_graphs is None:
                    self._for_graphs = self._zeros(_GRAPH_WORDS)
        return counters

    def _zeros(self, words: int) -> Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self._runtime.device)
