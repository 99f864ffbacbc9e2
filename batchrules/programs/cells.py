"""State that the program both reads and writes, such as spectral norm's vectors.

In the loop each slice starts from what the one before it left. Here each slice gets a shadow of
the state, filled with a guess of that. A pass over the batch stands if every slice ends where the
next one began. Otherwise its trace makes a better guess.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from batchrules._torch import layers, wrappers
from batchrules.programs.run import Run
from batchrules.programs.trace import Trace
from batchrules.programs.verdicts import Loop

WAY_OUT = "Pass that tensor as a mapped argument, or return what is written and combine it outside."
_MOST_BYTES = 2**28


class Cell:
    """One piece of memory from before the call, and what each slice is taken to find in it."""

    def __init__(self, run: Run, target: Tensor, size: int) -> None:
        plain = wrappers.innermost(target)
        if not (layers.owns_dense_memory(plain) and layers.has_values(plain)):
            run.drop(Loop("all slices write to one tensor, which is not a dense one", WAY_OUT))
        with wrappers.unseen():
            self.storage = plain.untyped_storage()
            nbytes = self.storage.nbytes()
            self.flat = plain.detach().as_strided((nbytes // plain.itemsize,), (1,), 0).detach()
            self.starts = self.flat.clone().expand(size, -1)
        if nbytes * size > _MOST_BYTES:
            run.drop(Loop("all slices write to one large tensor", WAY_OUT))

    def was_temporary(self) -> bool:
        """The program made it in a way that no mode sees, as by ``torch.Tensor(3)``."""
        return wrappers.count_aliases(self.flat) == 2  # ``flat`` and ``storage``.


class Shadows:
    """One run's copies of the cells."""

    def __init__(self, level: int, rows: Sequence[int]) -> None:
        self.rows = list(rows)
        self.values: dict[int, Tensor] = {}
        self.trace = Trace(level)

    def in_place_of(self, run: Run, operand: Tensor, memory: int, cell: Cell) -> Tensor:
        plain = wrappers.innermost(operand)
        if layers.records_grad(operand) or plain.dtype != cell.flat.dtype:
            run.drop(Loop("all slices write to one tensor, which is also differentiated", WAY_OUT))
        with wrappers.unseen():
            if memory not in self.values:
                self.values[memory] = cell.starts[self.rows]
            shadow = self.values[memory]
            shape, strides, offset = layout = plain.shape, plain.stride(), plain.storage_offset()
            rows = shadow.as_strided((run.size, *shape), (shadow.stride(0), *strides), offset)
        view = wrappers.writable(layers.wrap(rows, 0, run.level))
        self.trace.note_view(view, memory, layout)
        return view


def ends_of(memory: int, cell: Cell, runs: Sequence[Shadows]) -> Tensor:
    ends = cell.starts.clone()
    for shadows in runs:
        if memory in shadows.values:
            ends[shadows.rows] = shadows.values[memory]
    return ends


def follow_on(starts: Tensor, ends: Tensor, to_rounding: bool) -> bool:
    """Whether each slice began where the one before it ended."""
    began, ended = starts[1:], ends[:-1]
    if not (to_rounding and ended.numel() and (ended.is_floating_point() or ended.is_complex())):
        return bool(((began == ended) | ((began != began) & (ended != ended))).all())
    # A replay rounds as the loop does, and a batched kernel in its own way.
    rounding = min(64 * torch.finfo(ended.dtype).eps, 0.02)
    scale = ended.abs().nan_to_num(0, 0, 0).amax(1, keepdim=True)
    is_near = (began - ended).abs() <= rounding * scale
    return bool((is_near | (began == ended) | (began.isnan() & ended.isnan())).all())


def guess_again(cells: dict[int, Cell], runs: Sequence[Shadows]) -> None:
    for shadows in runs:
        shadows.trace.prune(
            [wrappers.memory_of(x) for m, x in shadows.values.items() if m in cells]
        )
    owners = {row: (s.trace, at) for s in runs for at, row in enumerate(s.rows)}
    state = {memory: cell.flat.clone() for memory, cell in cells.items()}
    starts = {memory: cell.starts.clone() for memory, cell in cells.items()}
    for row, (trace, position) in sorted(owners.items()):
        for memory, flat in state.items():
            starts[memory][row] = flat
        trace.replay(position, state)
    for memory, cell in cells.items():
        cell.starts = starts[memory]
