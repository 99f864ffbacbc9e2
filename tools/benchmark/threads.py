"""What the C++ kernels gain from a second thread."""

import contextlib
import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from ctypes import c_int32, c_int64, c_void_p
from unittest import mock

import torch

import batchrules
from batchrules.native import library
from tools.benchmark import kernels
from tools.benchmark.measure import settings
from tools.benchmark.table import Row, chosen, ratio

# As in batchrules/native/cpp/call.h.
_Tasks = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_void_p)
_Pool = ctypes.CFUNCTYPE(c_int32, c_int64, c_int64, c_int64, _Tasks, c_void_p)

_COLUMNS = "by the split", "in the kernels", "whole call"


def second_thread(pattern: str) -> Iterator[Row]:
    """The time on one thread over that on two. "By the split" holds on a busy machine too."""
    builders, gains = dict(kernels.jobs()), []
    for name in chosen(builders, pattern):
        torch.manual_seed(0)
        run = builders[name]().vmapped
        with batchrules.installed():
            rounds = [_round(run) for _ in range(settings.rounds)]
        fastest = [min(times) for times in zip(*rounds, strict=True)]
        gains.append([one / two for one, two in zip(fastest[::2], fastest[1::2], strict=True)])
        yield _row(name, gains[-1]) | {"kernels, ms": f"{fastest[2] * 1e3:.2f}"}
    if len(gains) > 1:
        for title, of in {"geometric mean": statistics.geometric_mean, "least": min}.items():
            yield _row(title, [of(column) for column in zip(*gains, strict=True)])


def _row(name: str, gains: list[float]) -> Row:
    return {"op and shape": name, **dict(zip(_COLUMNS, map(ratio, gains), strict=True))}


def _round(run: Callable[[], object]) -> list[float]:
    """For each column, the time on one thread and on two."""
    one, two = (_on_threads(run, threads) for threads in (1, 2))
    return [_longest_share(run, 1), _longest_share(run, 2), one[0], two[0], one[1], two[1]]


def _on_threads(run: Callable[[], object], threads: int) -> tuple[float, float]:
    """The wall-clock time inside the kernels, and that of the whole call."""
    inside, call = [], library.Library.call

    def timed(*args: object) -> None:
        start = time.perf_counter()
        call(*args)
        inside.append(time.perf_counter() - start)

    with _threads(threads):
        run()  # This wakes the pool.
        with mock.patch.object(library.Library, "call", timed):
            start = time.perf_counter()
            run()
            return sum(inside), time.perf_counter() - start


def _longest_share(run: Callable[[], object], threads: int) -> float:
    """The kernels' CPU time if the threads ran side by side. Here each share runs in its turn."""
    longest = []

    @_Pool
    def pool(begin: int, end: int, grain: int, tasks: Callable[..., None], context: int) -> int:
        shares = min(threads, -((begin - end) // grain))
        size, times = -((begin - end) // shares), []
        for first in range(begin, end, size):
            start = time.thread_time()
            tasks(first, min(first + size, end), context)
            times.append(time.thread_time() - start)
        longest.append(max(times))
        return 0

    with _threads(1), mock.patch.object(library.current(), "_thread_pool", pool):
        run()
    return sum(longest)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
