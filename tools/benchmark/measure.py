"""Timing several ways to do one job, in turns, so that the machine's mood hits all alike."""

import contextlib
import dataclasses
import gc
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import batchrules
from tools.harm import tidy_after_errors
from tools.memory import peak_bytes


@dataclasses.dataclass
class Settings:
    rounds: int = 7
    seconds_per_turn: float = 0.1
    clock: Callable[[], float] = time.perf_counter


settings = Settings()
# After other work, glibc takes up to this many calls to start reusing a job's large blocks.
_CALLS_TO_SETTLE, _LONGEST_WAIT = 9, 0.15


@dataclasses.dataclass(frozen=True)
class Contender:
    run: Callable[[], Any]
    with_rules: bool = False
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # For one that is so slow that a single turn must do.
    has_one_turn: bool = False

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        rules = batchrules.installed() if self.with_rules else contextlib.nullcontext()
        with rules, self.context(), _quiet_fallback():
            yield

    def peak(self) -> int:
        with self.turn():
            return peak_bytes(self.run)

    def fault(self, expected: Any) -> str | None:
        """None if the result is ``expected`` to rounding, else "raises" or "wrong"."""
        with self.turn():
            try:
                with tidy_after_errors():
                    result = self.run()
            except (RuntimeError, ValueError, IndexError):
                return "raises"
        return None if _agree(result, expected) else "wrong"


def race(
    contenders: dict[str, Contender], seconds_per_turn: float | None = None
) -> dict[str, float]:
    """Seconds per call: the median over the rounds of each turn's fastest call."""
    return race_each([contenders], seconds_per_turn)[0]


def race_each(
    races: list[dict[str, Contender]], seconds_per_turn: float | None = None, settles: bool = False
) -> list[dict[str, float]]:
    """``race`` several jobs, whose contenders of one name take their turn together. Installing
    takes longer than a short job's turn. ``settles`` makes a turn outlast the allocator's start."""
    times: list[dict[str, list[float]]] = [{name: [] for name in race} for race in races]
    # A turn inherits the allocator's state from the one before, so the order must vary.
    order = random.Random(0)
    for _ in range(settings.rounds):
        for name, first in order.sample(list(races[0].items()), len(races[0])):
            if first.has_one_turn and times[0][name]:
                continue
            seconds = seconds_per_turn or settings.seconds_per_turn
            with first.turn():
                for contenders, turns in zip(races, times, strict=True):
                    turns[name].append(_fastest(contenders[name].run, seconds, settles))
    return [{name: statistics.median(turns[name]) for name in turns} for turns in times]


def _fastest(run: Callable[[], Any], seconds: float, settles: bool) -> float:
    gc.disable()
    try:
        times = [_time(run), _time(run)]
        while sum(times) < (
            _LONGEST_WAIT if settles and len(times) < _CALLS_TO_SETTLE else seconds
        ):
            times.append(_time(run))
    finally:
        gc.enable()
    return min(times)


def _time(run: Callable[[], Any]) -> float:
    start = settings.clock()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return settings.clock() - start


def _agree(result: Any, expected: Any) -> bool:
    leaves, wanted = tree_leaves(result), tree_leaves(expected)
    return len(leaves) == len(wanted) and all(map(_is_close, leaves, wanted))


def _is_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.equal(got, wanted)
    rtol = max(1e-3, torch.finfo(wanted.dtype).eps)  # Half precision may round the other way.
    got, wanted = (
        t.to(torch.complex128 if t.is_complex() else torch.double) for t in (got, wanted)
    )
    scale = wanted.abs().nan_to_num(posinf=0).max().item()
    return torch.allclose(got, wanted, rtol=rtol, atol=1e-4 * scale, equal_nan=True)


@contextlib.contextmanager
def _quiet_fallback() -> Iterator[None]:
    """Stock warns on each fallback, which would flood the terminal and count against it."""
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
