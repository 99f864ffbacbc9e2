"""One row of numbers per sample, in which each weight's stack has its place."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules.core.modes import coalesced
from batchrules.factored import places
from batchrules.factored.places import Modes, Place, Window
from batchrules.factored.stacks import Dense, Stack, unscaled
from batchrules.factored.sums import Sum
from batchrules.factored.terms import Shared, Unfit


class Block(NamedTuple):
    stack: Stack
    place: Place


class Matrix(NamedTuple):
    """``height`` samples by ``width`` entries. Blocks do not overlap, and the rest is zero."""

    height: int
    width: int
    blocks: tuple[Block, ...]
    device: torch.device

    @classmethod
    def of(cls, stack: Stack) -> Matrix:
        block = Block(stack, Place.whole(stack.shape))
        return cls(stack.count, math.prod(stack.shape), (block,), stack.device)

    @classmethod
    def holding(cls, rows: Tensor) -> Matrix:
        return cls.of(_stack_holding(rows[:, None, None]))

    @property
    def is_dense(self) -> bool:
        return self.is_covered and all(isinstance(stack, Dense) for stack, _ in self.blocks)

    @property
    def is_covered(self) -> bool:
        return sum(math.prod(stack.shape) for stack, _ in self.blocks) == self.width

    def map(self, function: Callable[[Stack], Stack], height: int | None = None) -> Matrix:
        blocks = tuple(Block(function(stack), place) for stack, place in self.blocks)
        return Matrix(height or self.height, self.width, blocks, self.device)

    def take(self, rows: Tensor) -> Matrix:
        return self.map(lambda stack: stack.take(rows), len(rows))

    def rows(self, start: int, count: int) -> Matrix:
        return self.map(lambda stack: stack.take(slice(start, start + count)), count)

    def as_one(self, shape: tuple[int, int]) -> tuple[Stack, bool] | None:
        """If each row is one weight's matrix of this shape: its stack, and whether transposed."""
        whole = Place.whole((1, *shape))
        if len(self.blocks) == 1 and self.blocks[0].place in (whole, whole.transposed()):
            return self.blocks[0].stack, self.blocks[0].place != whole
        return None

    def viewed(self, rows: Modes, row: int, columns: Modes, column: int) -> Matrix:
        """Like ``as_strided``, on the rows from ``row`` and on the columns from ``column``."""
        result = self
        if not places.is_whole(columns, self.width):
            width = math.prod(size for size, _ in columns)
            result = result.moved(places.windows(coalesced(columns), column), width)
        if places.is_whole(rows, self.height):
            return result
        count = math.prod(size for size, _ in rows)
        if places.is_whole(rows, count):
            return result.rows(row, count)
        # Repeating the factors of a narrow slice would take more memory than its entries do.
        if count > self.height and not all(stack.is_thin for stack, _ in result.blocks):
            raise Unfit
        return result.take(strided_numbers(rows, row, self.device))

    def moved(self, windows: Sequence[Window], width: int, offset: int = 0) -> Matrix:
        blocks = []
        for stack, old in self.blocks:
            if (found := places.moved(old, windows)) is None:
                continue
            place = Place(found[0].sides, found[0].offset + offset)
            for side, cuts in enumerate(found[1]):
                if any(cut.kept < cut.size for cut in cuts):
                    numbers = torch.arange(stack.shape[side], device=self.device)
                    kept = tuple(slice(cut.first, cut.first + cut.kept) for cut in cuts)
                    stack = stack.pick(side, numbers.view([c.size for c in cuts])[kept].flatten())
            if place.is_transposed:  # Results then come out in the order of their memory.
                with contextlib.suppress(Unfit):
                    stack, place = stack.transposed(), place.transposed()
            blocks.append(Block(stack, place))
        return Matrix(self.height, width, tuple(blocks), self.device)

    def cut_alike(self, rows: Tensor) -> Matrix:
        """A copy of dense rows, in blocks at this matrix's places."""
        if not self.is_covered:
            raise Unfit
        cut = (Block(_stack_holding(_entries_at(rows, p)), p) for _, p in self.blocks)
        return Matrix(len(rows), self.width, tuple(cut), self.device)

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self._is_one_stack and dtype.itemsize >= 4:
            return self.blocks[0].stack.dense().view(self.height, self.width).to(dtype)
        # What must be moved or narrowed is not held twice for all samples at once.
        result = self._blank(self.height, dtype)
        for stack, place in self.blocks:
            for rows, values in stack.chunks():
                target = place.within(result[rows])
                target.copy_(values.reshape(target.shape))
        return result

    def combine(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        if self._is_one_stack:
            return self.blocks[0].stack.combine(weights).view(-1, self.width).to(dtype)
        result = self._blank(len(weights), dtype)
        for stack, place in self.blocks:
            target = place.within(result)
            target.copy_(stack.combine(weights).view(target.shape))
        return result

    def project(self, directions: Tensor) -> Tensor:
        parts = (stack.project(_entries_at(directions, place)) for stack, place in self.blocks)
        return sum(parts, self.zeros(self.height, len(directions)))

    def total(self, function: Callable[[Stack], Tensor]) -> Tensor:
        """The sum over the blocks of one number per sample."""
        if len(self.blocks) == 1:
            return function(self.blocks[0].stack).double()
        return sum((function(stack) for stack, _ in self.blocks), self.zeros(self.height))

    def zeros(self, *sizes: int) -> Tensor:
        return torch.zeros(sizes, dtype=torch.float64, device=self.device)

    @property
    def _is_one_stack(self) -> bool:
        return len(self.blocks) == 1 and places.is_whole(self.blocks[0].place.modes, self.width)

    def _blank(self, count: int, dtype: torch.dtype) -> Tensor:
        make = torch.empty if self.is_covered else torch.zeros
        return make(count, self.width, dtype=dtype, device=self.device)


def aligned(matrices: Sequence[Matrix]) -> list[tuple[Place, list[Stack]]]:
    """For each place that any of the matrices uses, what each of them holds there."""
    first = [place for _, place in matrices[0].blocks]
    if all([place for _, place in other.blocks] == first for other in matrices[1:]):
        return [(place, [m.blocks[i].stack for m in matrices]) for i, place in enumerate(first)]
    found: dict[object, dict[int, Block]] = {}
    for number, matrix in enumerate(matrices):
        for block in matrix.blocks:
            found.setdefault(block.place.footprint, {})[number] = block
    # Dense entries can take any order, and a table of lookups only its own.
    leaders = [min(blocks.values(), key=_pliancy).place for blocks in found.values()]
    if any(len(blocks) < len(matrices) for blocks in found.values()):
        spans = sorted((place.offset, place.end) for place in leaders)
        if any(end > start for (_, end), (start, _) in itertools.pairwise(spans)):
            raise Unfit
    return [
        (place, [_stack_at(place, blocks.get(i), matrix) for i, matrix in enumerate(matrices)])
        for place, blocks in zip(leaders, found.values(), strict=True)
    ]


def zipped(function: Callable[..., Stack], *matrices: Matrix, height: int | None = None) -> Matrix:
    blocks = tuple(Block(function(*stacks), place) for place, stacks in aligned(matrices))
    return matrices[0]._replace(blocks=blocks, height=height or matrices[0].height)


def strided_numbers(modes: Modes, start: int, device: torch.device) -> Tensor:
    numbers = torch.arange(start + places.reach(modes) + 1, device=device)
    return numbers.as_strided([n for n, _ in modes], [step for _, step in modes], start).flatten()


def _pliancy(block: Block) -> int:
    return (
        2 if isinstance(unscaled(block.stack)[0], Dense) else 0 if block.place.is_transposed else 1
    )


def _stack_at(place: Place, block: Block | None, matrix: Matrix) -> Stack:
    if block is None:
        return Sum([], matrix.height, place.shape, matrix.device)
    if block.place == place:
        return block.stack
    if block.place.transposed() == place:
        return block.stack.transposed()
    if not isinstance(unscaled(block.stack)[0], Dense):
        raise Unfit
    own = Block(block.stack, block.place._replace(offset=0))
    rows = Matrix(matrix.height, own.place.end, (own,), matrix.device).dense(block.stack.dtype)
    return Dense(_entries_at(rows, place._replace(offset=0)))


def _entries_at(rows: Tensor, place: Place) -> Tensor:
    """Of shape (rows, groups, m, n). Rows that share their memory still do."""
    if len(rows) > 1 and rows.stride(0) == 0:
        return _entries_at(rows[:1], place).expand(len(rows), -1, -1, -1)
    return place.within(rows).reshape(len(rows), *place.shape)


def _stack_holding(values: Tensor) -> Stack:
    count, shape = len(values), tuple(values.shape[1:])
    is_shared = count > 1 and values.stride(0) == 0
    # The first test is nearly free, and nearly always enough.
    if not (values[0, 0, 0, :8].any() or (values[0] if is_shared else values).any()):
        return Sum([], count, shape, values.device)
    if is_shared:
        term = Shared(values.new_ones(count), values[0].clone())
        return Sum([term], count, shape, values.device)
    return Dense(values.clone(memory_format=torch.contiguous_format))
