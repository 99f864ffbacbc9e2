"""Where a weight's entries lie in a sample's row of numbers, and where a view finds them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from batchrules.core.modes import Mode, Modes, coalesced
from batchrules.factored.terms import Unfit


class Place(NamedTuple):
    """The modes that a stack's groups, rows and columns each spread over."""

    sides: tuple[Modes, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Place:
        return cls(tuple(coalesced([mode]) for mode in contiguous(shape)))

    @property
    def modes(self) -> Modes:
        return sum(self.sides, ())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(size for size, _ in side) for side in self.sides)

    @property
    def end(self) -> int:
        return self.offset + reach(self.modes) + 1

    @property
    def footprint(self) -> tuple[int, Modes]:
        """Equal for two places that cover the same entries, in whatever order."""
        return self.offset, coalesced(sorted(self.modes, key=lambda mode: -mode[1]))

    @property
    def is_transposed(self) -> bool:
        _, left, right = self.sides
        return bool(left and right) and left[0][1] < right[0][1]

    def transposed(self) -> Place:
        groups, left, right = self.sides
        return Place((groups, right, left), self.offset)

    def within(self, rows: Tensor) -> Tensor:
        """A view of these entries of every row, with one dim for each mode."""
        modes, (between, step) = self.modes, rows.stride()
        return rows.as_strided(
            (len(rows), *(size for size, _ in modes)),
            (between, *(stride * step for _, stride in modes)),
            rows.storage_offset() + self.offset * step,
        )


class Window(NamedTuple):
    """Of a dim with ``stride``, the ``size`` entries from ``start``. They get ``new_stride``."""

    stride: int
    start: int
    size: int
    new_stride: int


class Cut(NamedTuple):
    """Of a mode of ``size`` entries, the ``kept`` from ``first`` are kept."""

    size: int
    first: int
    kept: int


def windows(modes: Modes, offset: int) -> list[Window]:
    """A view of a row as slices of the dims that its strides imply, outermost first."""
    new_strides = (stride for _, stride in contiguous([size for size, _ in modes]))
    dims = sorted(zip(modes, new_strides, strict=True), key=lambda dim: -dim[0][1])
    if not dims or dims[-1][0][1] != 1:
        dims.append(((1, 1), 0))
    found: list[Window] = []
    for (size, stride), new_stride in dims:
        start, offset = divmod(offset, stride)
        if found and (found[-1].stride % stride or (start + size) * stride > found[-1].stride):
            raise Unfit
        found.append(Window(stride, start, size, new_stride))
    return found


def moved(place: Place, dims: Sequence[Window]) -> tuple[Place, list[list[Cut]]] | None:
    """The place as seen through the windows and what they cut from each side, if any is left."""
    bounds = [dim.stride for dim in dims]
    sides = [[part for mode in side for part in split(mode, bounds)] for side in place.sides]
    cuts: dict[Mode, Cut] = {}
    strides: dict[Mode, int] = {}
    remaining = sorted((mode for side in sides for mode in side), key=lambda mode: -mode[1])
    rest, offset = place.offset, 0
    for dim in dims:
        own = [mode for mode in remaining if mode[1] >= dim.stride]
        remaining = remaining[len(own) :]
        if any(stride % dim.stride for _, stride in own):
            raise Unfit
        start, rest = divmod(rest, dim.stride)
        if rest + reach(remaining) >= dim.stride:
            raise Unfit  # The place runs on from the middle of one entry of this dim to the next.
        steps = [(size, stride // dim.stride) for size, stride in own]
        kept = _cut(steps, start - dim.start, dim.size)
        if kept is None:
            return None
        offset += kept[0] * dim.new_stride
        for mode, (_, step), cut in zip(own, steps, kept[1], strict=True):
            cuts[mode], strides[mode] = cut, step * dim.new_stride
    new = (coalesced((cuts[mode].kept, strides[mode]) for mode in side) for side in sides)
    return Place(tuple(new), offset), [[cuts[mode] for mode in side] for side in sides]


def _cut(modes: Sequence[Mode], start: int, length: int) -> tuple[int, list[Cut]] | None:
    """What lies in [0, length) of the modes that begin at ``start``, and where that begins."""
    cuts = [Cut(size, 0, size) for size, _ in modes]
    for i, (size, step) in enumerate(modes):
        inner = reach(modes[i + 1 :])
        first, last = (
            max(0, -((start + inner) // step)),
            min(size - 1, (length - 1 - start) // step),
        )
        if first > last:
            return None
        start += first * step
        cuts[i] = Cut(size, first, last - first + 1)
        if first < last:
            if start < 0 or start + (last - first) * step + inner >= length:
                raise Unfit  # The cut is ragged.
            break
    return (start, cuts) if 0 <= start < length else None


def split(mode: Mode, bounds: Iterable[int]) -> list[Mode]:
    """The mode in parts, none of which straddles one of the descending strides ``bounds``."""
    (size, stride), parts = mode, []
    for bound in bounds:
        if stride < bound <= (size - 1) * stride:
            if bound % stride or size % (bound // stride):
                raise Unfit
            parts.append((size * stride // bound, bound))
            size = bound // stride
    return [*parts, (size, stride)]


def contiguous(sizes: Sequence[int]) -> Modes:
    return tuple((size, math.prod(sizes[i + 1 :])) for i, size in enumerate(sizes))


def reach(modes: Iterable[Mode]) -> int:
    """From the first entry to the last."""
    return sum((size - 1) * stride for size, stride in modes)


def is_whole(modes: Iterable[Mode], length: int) -> bool:
    return coalesced(modes) == (((length, 1),) if length != 1 else ())
