"""A GPU's loaded kernels. A call waits for its own, and those that later calls may need follow."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from ctypes import c_void_p

from .plan import Kernel
from .runtime import Runtime

_MOST_THREADS = 8


class Loader:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._functions: dict[Kernel, Future[c_void_p]] = {}
        self._wanted: deque[Iterator[Kernel]] = deque()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()

    def function(self, kernel: Kernel) -> c_void_p:
        """A failure is not remembered: the next call tries again, and reports it again."""
        own: Future[c_void_p] = Future()
        if (future := self._functions.setdefault(kernel, own)) is own:
            try:
                own.set_result(self._runtime.load(kernel))
            except BaseException as error:
                del self._functions[kernel]
                own.set_exception(error)
        return future.result()

    def load_ahead(self, kernels: Iterator[Kernel]) -> None:
        """Loading waits for the GPU, so it is no work to leave to a call in a busy server."""
        count = min(len(os.sched_getaffinity(0)) // 2, _MOST_THREADS) or 1
        with self._lock:
            self._wanted.append(kernels)
            while len(self._threads) < count:
                self._threads.add(thread := threading.Thread(target=self._work, daemon=True))
                thread.start()
            atexit.unregister(self._stop)
            atexit.register(self._stop)

    def wait(self) -> None:
        """Returns once nothing is being loaded ahead."""
        for thread in [*self._threads]:
            thread.join()

    def _work(self) -> None:
        while kernel := self._next():
            with suppress(Exception):  # the call that needs this kernel will raise it
                self.function(kernel)

    def _next(self) -> Kernel | None:
        with self._lock:
            while self._wanted:
                for kernel in self._wanted[0]:
                    if kernel not in self._functions:
                        return kernel
                self._wanted.popleft()
            self._threads.remove(threading.current_thread())
            return None

    def _stop(self) -> None:
        """A thread that is still inside the compiler would crash the process as it ends."""
        with self._lock:
            self._wanted.clear()
        self.wait()
