"""All that one call knows about tensors from before it, and how its writes to them take effect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules._torch import layers, wrappers
from batchrules.programs import arguments, cells, ledger
from batchrules.programs.arguments import Arguments
from batchrules.programs.cells import Cell, Shadows
from batchrules.programs.run import Hints, Run
from batchrules.programs.verdicts import Loop, Restart, Verdict


class Effects(NamedTuple):
    """What a finished run would write."""

    rows: Sequence[int]
    arguments: Arguments
    page: ledger.Page
    shadows: Shadows | None


class State:
    def __init__(self, size: int) -> None:
        self.size = size
        # The memory that careful runs have read, apart from their own.
        self.reads: set[int] = set()
        self.cells: dict[int, Cell] = {}
        # The shared tensors of which each slice wants a gradient, by id.
        self.differentiated: dict[int, Tensor] = {}
        self.is_traced, self.is_replayed = True, False

    def operand(self, run: Run, tensor: Tensor) -> Tensor:
        """What a careful run uses in the place of ``tensor``."""
        if run.batches(tensor):
            return tensor
        memory = wrappers.memory_of(tensor)
        if memory in self.cells and run.shadows:
            return run.shadows.in_place_of(run, tensor, memory, self.cells[memory])
        if memory not in run.fresh:
            self.reads.add(memory)
        if id(tensor) not in self.differentiated:
            return tensor
        if id(tensor) not in run.widened:
            with torch.enable_grad():
                run.widened[id(tensor)] = run.per_slice(tensor)
        return run.widened[id(tensor)]

    def before_write(self, run: Run, target: Tensor, operands: Sequence[Tensor]) -> None:
        """All slices write to this one tensor."""
        if layers.records_grad(*operands) or layers.in_forward_mode():
            cause = "all slices write to one tensor, and the write is differentiated"
            run.drop(Loop(cause, cells.WAY_OUT))
        if len(layers.vmap_sizes()) > 1 and min(layers.vmap_randomness()) < run.level:
            run.drop(Loop("all slices of nested vmaps write to one tensor", cells.WAY_OUT))
        memory = wrappers.memory_of(target)
        if memory not in self.cells:
            self.cells[memory] = Cell(run, target, self.size)
            self.is_traced &= memory not in self.reads
            self.is_replayed = False

    def objection(self, effects: Sequence[Effects], hints: Hints) -> Verdict | None:
        """Why a pass over the batch is not what the loop does; None if it is."""
        seen = self.reads | self.cells.keys()
        if any(seen & effect.arguments.written_memory() for effect in effects):
            cause = "a mapped argument is written to, and also reached in another way"
            return Loop(cause, arguments.ALIAS_WAY_OUT)
        if any(seen & effect.page.keys() for effect in effects):
            hints.reads_statistics = True
            return Restart("a running statistic is also read")
        if not self.cells:
            return None
        with wrappers.unseen(), torch.no_grad():
            return self._unsettled([effect.shadows for effect in effects if effect.shadows])

    def _unsettled(self, runs: list[Shadows]) -> Verdict | None:
        lasting = {memory: cell for memory, cell in self.cells.items() if not cell.was_temporary()}
        ends = {memory: cells.ends_of(memory, cell, runs) for memory, cell in lasting.items()}
        if all(cells.follow_on(lasting[m].starts, ends[m], self.is_replayed) for m in lasting):
            for memory, cell in lasting.items():
                cell.starts = ends[memory]
            self.cells = lasting
            return None
        if self.is_traced:
            cells.guess_again(self.cells, runs)
        self.cells = lasting
        self.is_replayed, self.is_traced = self.is_traced, True
        return Restart("each slice starts from the state that the one before it leaves")

    def commit(self, effects: Sequence[Effects], level: int) -> None:
        for effect in effects:
            effect.arguments.write_back()
        ledger.settle([(effect.rows, effect.page) for effect in effects], level)
        with wrappers.unseen():
            for cell in self.cells.values() if self.size else ():
                cell.flat.copy_(cell.starts[-1])
