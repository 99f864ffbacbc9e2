"""The mapped arguments of one run. Writes to them go to copies, until all groups have finished."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers, wrappers
from batchrules._torch.stock_vmap import Inputs
from batchrules.programs import captured
from batchrules.programs.run import Run
from batchrules.programs.verdicts import Loop, Restart

ALIAS_WAY_OUT = "Pass a clone of that argument, or write out of place."


def as_index(rows: Sequence[int]) -> Tensor:
    """Several times as fast as ``torch.tensor``."""
    return torch.frombuffer(array.array("q", rows), dtype=torch.int64)


class Arguments:
    def __init__(self, whole: Inputs, rows: list[int] | None, copies: bool) -> None:
        """``rows`` are the slices of the group; None is all."""
        self.whole, self.rows, self.copies = whole, rows, copies
        self.parts: dict[int, Tensor] = {}
        leaves, dims = list(whole.leaves), list(whole.dims)
        self.index = None if rows is None else as_index(rows)
        for place, dim in enumerate(whole.dims):
            if dim is None:
                continue
            part = leaves[place]
            if self.index is not None or copies:
                part, dims[place] = part.movedim(dim, 0) if dim else part, 0
                part = part.clone() if self.index is None else part[self.index]
            # The program may reshape its argument in place, or ask for its gradient.
            self.parts[place] = part
            leaves[place] = part[...] if part.layout == torch.strided else part
        self.inputs = Inputs(whole.size if rows is None else len(rows), dims, leaves, whole.spec)
        self.versions = [wrappers.version(part) for part in self.parts.values()]
        self.histories = {p: _history(part) for p, part in self.parts.items()} if copies else {}
        self.written: set[int] = set()
        self._places: dict[int, int] | None = None

    def before_write(self, run: Run, target: Tensor) -> None:
        if self._places is None:
            self._places = {wrappers.memory_of(part): p for p, part in self.parts.items()}
        place = self._places.get(wrappers.memory_of(target))
        if place is None:
            return
        if not self.copies:
            run.hints.copies_arguments = run.hints.is_careful = True
            run.drop(Restart("a mapped argument is written to"))
        if place not in self.written and self._is_shared(place):
            cause = "a mapped argument is written to, and shares memory with another or with itself"
            run.drop(Loop(cause, ALIAS_WAY_OUT))
        self.written.add(place)

    def changed(self) -> set[int]:
        """The places that were written, also by calls that were not known to write."""
        counted = zip(self.parts.items(), self.versions, strict=True)
        return self.written | {p for (p, part), old in counted if wrappers.version(part) != old}

    def written_memory(self) -> set[int]:
        return {wrappers.memory_of(self.whole.leaves[place]) for place in self.changed()}

    def write_back(self) -> None:
        for place in self.changed() if self.copies or self.rows else ():
            part, target = self.parts[place], self.whole.leaves[place]
            is_recorded = _history(part) != self.histories.get(place)
            rows = ... if self.index is None else self.index
            with torch.set_grad_enabled(is_recorded):
                moved = target.movedim(self.whole.dims[place], 0)
                captured.write(Tensor.__setitem__, (moved, rows, part), {})

    def _is_shared(self, place: int) -> bool:
        written = self.whole.leaves[place]
        others = (x for p, x in enumerate(self.whole.leaves) if p != place and torch.is_tensor(x))
        aliases = [x for x in others if wrappers.memory_of(x) == wrappers.memory_of(written)]
        sizes = zip(written.shape, written.stride(), strict=True)
        is_broadcast = any(size > 1 and stride == 0 for size, stride in sizes)
        return is_broadcast or any(_overlap(written, alias) for alias in aliases)


def _history(tensor: Tensor) -> list[Any]:
    with wrappers.without_function_modes():
        return [layer.grad_fn for layer in layers.peel(tensor)]


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Of two views of one memory, such as two columns of a table."""
    with wrappers.unseen():
        a, b = wrappers.innermost(a), wrappers.innermost(b)
        if a.dtype != b.dtype:
            return True
        size = a.untyped_storage().nbytes() // a.itemsize
        taken = torch.zeros(size, dtype=torch.bool, device="cpu")
        taken.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
        return bool(taken.as_strided(b.shape, b.stride(), b.storage_offset()).any())
