"""One call of stock vmap on some of the slices, and which such runs this thread is in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from batchrules._torch import layers, stock_vmap, wrappers
from batchrules.programs.verdicts import Dropped, Loop, Verdict

if TYPE_CHECKING:
    from batchrules.programs.arguments import Arguments
    from batchrules.programs.cells import Shadows
    from batchrules.programs.draws import Generators, Tape
    from batchrules.programs.ledger import Page
    from batchrules.programs.picks import Pick
    from batchrules.programs.state import State

# A call in the program: its code object, and the instruction in it.
Site = tuple[Any, int]


@dataclass
class Hints:
    """What dropped runs have taught about a program. Later calls start from it."""

    # The calls whose results are batched from the start, because each slice will write its own.
    born_batched: set[Site] = field(default_factory=set)
    # It writes to memory from before the call, so what it reads matters too.
    is_careful: bool = False
    copies_arguments: bool = False
    # It reads a statistic that it also updates, so updates cannot wait in the ledger.
    reads_statistics: bool = False


class Run:
    __slots__ = (
        *("arguments", "generators", "hints", "level", "randomness", "size", "state", "tape"),
        *("cumulative", "detached", "fresh", "page", "picks", "shadows", "verdict", "widened"),
        *("_markers", "is_sequential"),
    )

    def __init__(
        self,
        size: int,
        randomness: str,
        hints: Hints,
        arguments: Arguments,
        state: State,
        tape: Tape,
        generators: Generators,
    ) -> None:
        self.level = wrappers.depth() + 1
        self.size, self.randomness, self.hints = size, randomness, hints
        self.arguments, self.state, self.tape, self.generators = arguments, state, tape, generators
        self.verdict: Verdict | None = None
        self.is_sequential = False
        # Where the unbatched tensors of this run were made: by memory, and by id if detached.
        self.fresh: dict[int, Site] = {}
        self.detached: dict[int, Site] = {}
        self.picks: list[Pick] = []
        self.page: Page = {}
        self.cumulative: Tensor | None = None
        self.shadows: Shadows | None = None
        self.widened: dict[int, Tensor] = {}
        self._markers: dict[torch.device, Tensor] = {}

    def drop(self, verdict: Verdict) -> NoReturn:
        """A bare ``except:`` may swallow the exception, so the first verdict is also kept."""
        self.verdict = self.verdict or verdict
        raise Dropped

    def batches(self, tensor: Tensor) -> bool:
        return wrappers.is_batched_at(tensor, self.level)

    def is_open(self) -> bool:
        """False while a ``vmap`` staticmethod or the like works on the tensors beneath this run."""
        return wrappers.depth() >= self.level and self in open_runs()

    def marker(self, device: torch.device) -> Tensor:
        """True in each slice, and batched by this run alone."""
        if device not in self._markers:
            with wrappers.unseen():
                plain = torch.ones(self.size, dtype=torch.bool, device=device)
            self._markers[device] = layers.wrap(plain, 0, self.level)
        return self._markers[device]

    def per_slice(self, shared: Tensor) -> Tensor:
        """A copy for each slice, through which derivatives flow."""
        return torch.where(self.marker(shared.device), shared, shared)


class Scope(NamedTuple):
    """A thread's place within calls of ``batchrules.vmap``."""

    runs: tuple[Run, ...]
    # The tape of each vmap that draws, by level.
    tapes: dict[int, Tape]
    # The loops to warn of, once the outermost call is done.
    loops: list[Loop]
    is_looping: bool = False


def current_scope() -> Scope | None:
    return stock_vmap.scope()


def open_runs() -> tuple[Run, ...]:
    """Outermost first."""
    scope = stock_vmap.scope()
    return () if scope is None else scope.runs


def scope_beneath(level: int) -> Scope:
    """The current scope, without what belongs to ``level`` and to the layers inside it."""
    scope = current_scope()
    if scope is None:
        return Scope((), {}, [])
    runs = tuple(run for run in scope.runs if run.level < level)
    return Scope(runs, {at: tape for at, tape in scope.tapes.items() if at < level}, scope.loops)


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    before = stock_vmap.scope()
    try:
        stock_vmap.set_scope(scope)
        yield
    finally:
        stock_vmap.set_scope(before)


@contextlib.contextmanager
def one_slice_at_a_time(level: int) -> Iterator[None]:
    """Tell the run at ``level``, if there is one, that a call now stands for a single slice."""
    runs = [run for run in open_runs() if run.level == level and not run.is_sequential]
    try:
        for run in runs:
            run.is_sequential = True
        yield
    finally:
        for run in runs:
            run.is_sequential = False
