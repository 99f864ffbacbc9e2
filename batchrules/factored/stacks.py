"""One weight's gradients, for all samples: what can be asked of them, and the simple kinds."""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from batchrules.factored.terms import Index, chunk_size


class Stack(abc.ABC):
    """``count`` matrices of ``shape`` (groups, m, n). It never changes.

    It computes in ``dtype``, which is at least float32. Every tensor that it returns is new.
    """

    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    # How many entrywise ops wait to be done, one on the result of the other.
    depth = 0

    @property
    def is_thin(self) -> bool:
        """False if its factors hold more numbers than its entries."""
        return True

    @abc.abstractmethod
    def take(self, rows: Index) -> Stack:
        """Some of the samples."""

    @abc.abstractmethod
    def pick(self, side: int, index: Tensor) -> Stack:
        """Some of the groups, rows or columns of every matrix."""

    @abc.abstractmethod
    def transposed(self) -> Stack: ...

    @abc.abstractmethod
    def widened(self) -> Stack:
        """The same, computing in float64."""

    @abc.abstractmethod
    def dense(self) -> Tensor:
        """Contiguous, of shape (count, *shape)."""

    def scaled(self, scale: Tensor) -> Stack:
        """Each sample times its entry of a float64 vector."""
        return Scaled(self, scale)

    def squares(self) -> Tensor:
        """Each sample's squared norm, in float64."""
        return torch.cat([squares_of(values) for _, values in self.chunks()])

    def totals(self) -> Tensor:
        """The sum of each sample's entries."""
        return torch.cat([values.sum((1, 2, 3)) for _, values in self.chunks()])

    def combine(self, weights: Tensor) -> Tensor:
        """From weights (k, count), the k weighted sums of the samples."""
        total = self.zeros(len(weights), math.prod(self.shape))
        for rows, values in self.chunks(len(weights)):
            total.addmm_(weights[:, rows].to(self.dtype), values.flatten(1))
        return total.view(-1, *self.shape)

    def project(self, directions: Tensor) -> Tensor:
        """From directions (k, *shape), the (count, k) inner products."""
        columns = directions.flatten(1).to(self.dtype).T
        return torch.cat([part.flatten(1) @ columns for _, part in self.chunks(len(directions))])

    def folded(self, count: int) -> Stack:
        """The sums of ``count`` equal runs of adjacent samples."""
        length = self.count // count
        ones = self.zeros(1, length) + 1
        runs = (self.take(slice(start, start + length)) for start in range(0, self.count, length))
        return Dense(torch.cat([run.combine(ones) for run in runs]))

    def chunks(self, fewest: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """The samples made dense, a few at a time."""
        step = max(fewest, chunk_size(self.device) // math.prod(self.shape))
        for start in range(0, self.count, step):
            rows = slice(start, start + step)
            yield rows, self.take(rows).dense()

    def zeros(self, *sizes: int) -> Tensor:
        return torch.zeros(sizes, dtype=self.dtype, device=self.device)

    def _resemble(self, *others: Stack) -> None:
        self.count, self.shape, self.device = others[0].count, others[0].shape, others[0].device
        self.dtype = working_dtype(*(other.dtype for other in others))
        self.depth = max(other.depth for other in others)


class Dense(Stack):
    """Gradients too small to factor, such as a bias's in a flat vector."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.count, self.shape = len(values), tuple(values.shape[1:])
        self.dtype, self.device = working_dtype(values.dtype), values.device

    def take(self, rows: Index) -> Stack:
        return Dense(self.values[rows])

    def pick(self, side: int, index: Tensor) -> Stack:
        return Dense(self.values.index_select(side + 1, index))

    def transposed(self) -> Stack:
        return Dense(self.values.mT)

    def widened(self) -> Stack:
        return Dense(self.values.double())

    def dense(self) -> Tensor:
        return self.values.to(self.dtype, copy=True, memory_format=torch.contiguous_format)

    def chunks(self, fewest: int = 1) -> Iterator[tuple[slice, Tensor]]:
        yield slice(None), self.values.to(self.dtype)


class Scaled(Stack):
    """The scale is kept apart, so that a norm and a later clipped sum see the very same factors."""

    def __init__(self, base: Stack, scale: Tensor) -> None:
        self.base, self.scale = base, scale
        self._resemble(base)

    def take(self, rows: Index) -> Stack:
        return Scaled(self.base.take(rows), self.scale[rows])

    @property
    def is_thin(self) -> bool:
        return self.base.is_thin

    def pick(self, side: int, index: Tensor) -> Stack:
        return Scaled(self.base.pick(side, index), self.scale)

    def transposed(self) -> Stack:
        return Scaled(self.base.transposed(), self.scale)

    def widened(self) -> Stack:
        return Scaled(self.base.widened(), self.scale)

    def dense(self) -> Tensor:
        return self.base.dense().mul_(self.scale.to(self.dtype).view(-1, 1, 1, 1))

    def scaled(self, scale: Tensor) -> Stack:
        return Scaled(self.base, self.scale * scale)

    def squares(self) -> Tensor:
        return self.base.squares() * self.scale.square()

    def totals(self) -> Tensor:
        return self.base.totals() * self.scale

    def combine(self, weights: Tensor) -> Tensor:
        return self.base.combine(weights * self.scale)

    def project(self, directions: Tensor) -> Tensor:
        return self.base.project(directions) * self.scale[:, None]


class Groups(Stack):
    """Samples of unlike kinds: part i holds those numbered ``places[i]``."""

    def __init__(self, parts: Sequence[Stack], places: Sequence[Tensor]) -> None:
        self.parts, self.places = parts, places
        self._resemble(*parts)
        self.count = sum(part.count for part in parts)

    def take(self, rows: Index) -> Stack:
        # Where each wanted sample lies once the parts are laid end to end.
        wanted = torch.cat(list(self.places)).argsort()[rows]
        parts, places, start = [], [], 0
        for part in self.parts:
            (found,) = torch.where((wanted >= start) & (wanted < start + part.count))
            if len(found):
                parts.append(part.take(wanted[found] - start))
                places.append(found)
            start += part.count
        return parts[0] if len(parts) == 1 else Groups(parts, places)

    def pick(self, side: int, index: Tensor) -> Stack:
        return Groups([part.pick(side, index) for part in self.parts], self.places)

    def transposed(self) -> Stack:
        return Groups([part.transposed() for part in self.parts], self.places)

    def widened(self) -> Stack:
        return Groups([part.widened() for part in self.parts], self.places)

    def dense(self) -> Tensor:
        return self.gathered(lambda part, _: part.dense().to(self.dtype))

    def scaled(self, scale: Tensor) -> Stack:
        return Groups([part.scaled(scale[rows]) for part, rows in self.members()], self.places)

    def squares(self) -> Tensor:
        return self.gathered(lambda part, _: part.squares())

    def totals(self) -> Tensor:
        return self.gathered(lambda part, _: part.totals().double())

    def combine(self, weights: Tensor) -> Tensor:
        sums = (part.combine(weights[:, rows]) for part, rows in self.members())
        total = next(sums).to(self.dtype)
        for other in sums:
            total += other
        return total

    def project(self, directions: Tensor) -> Tensor:
        return self.gathered(lambda part, _: part.project(directions).double())

    def members(self) -> Iterator[tuple[Stack, Tensor]]:
        return zip(self.parts, self.places, strict=True)

    def gathered(self, function: Callable[[Stack, Tensor], Tensor]) -> Tensor:
        """What ``function`` gives for each part and its places, in the samples' order."""
        result = None
        for part, rows in self.members():
            values = function(part, rows)
            if result is None:
                result = values.new_empty(self.count, *values.shape[1:])
            result[rows] = values.to(result.dtype)
        assert result is not None
        return result


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


def squares_of(values: Tensor) -> Tensor:
    """In two steps, since one long float32 sum would lose digits."""
    return torch.linalg.vector_norm(values, dim=3).double().square_().sum((1, 2))


def unscaled(stack: Stack) -> tuple[Stack, Tensor | None]:
    return (stack.base, stack.scale) if isinstance(stack, Scaled) else (stack, None)
