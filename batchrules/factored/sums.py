"""A stack that is a sum of terms, and the guard that keeps its norms true where they cancel.

Let ``a`` be the norm that a sample would have if no position cancelled another, and ``r`` its real
norm. With a unit of rounding ``u``, Gram matrices give ``r**2`` to about ``u * a**2``, and a
weighted sum carries an error of about ``u * a`` for that sample. So a large ``a / r`` spoils first
the norm, and then the sum, which could hold far more of the sample than its norm admits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from batchrules._torch import subclasses
from batchrules.factored import terms
from batchrules.factored.stacks import Stack, squares_of, working_dtype
from batchrules.factored.terms import Index, Outer, Patches, Shared, Term

# Beyond this a / r, the Gram matrices are made again in float64.
_DOUBTFUL = 2**4
# Beyond this, the sample is made dense in float64, alike for its norm and for every sum.
_FRAGILE = 2**8
# One row in this many is read to bound a dense sample's norm from below.
_SPOT_CHECK = 32
# A norm below this may have lost its square to underflow.
_FLOOR = {torch.float32: 1e-15, torch.float64: 1e-150}
# Writing and reading a dense entry costs about as much as this many multiplications.
ENTRY_COST = 48


class Measure(NamedTuple):
    """One entry per sample."""

    squares: Tensor
    is_doubtful: Tensor
    is_fragile: Tensor


class Sum(Stack):
    def __init__(
        self, parts: Sequence[Term], count: int, shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.parts, self.count, self.shape, self.device = tuple(parts), count, shape, device
        self.dtype = working_dtype(*(term.dtype for term in parts))
        # Holds the measure once it is taken. A transpose has the same one.
        self._measured: list[Measure] = []

    @classmethod
    def of_samples(cls, sums: Sequence[Sum]) -> Sum:
        """Sums of one ``structure``, one after the other."""
        columns = zip(*(each.terms for each in sums), strict=True)
        joined = [terms.concatenated(column, dim=0) for column in columns]
        result = cls(joined, sum(each.count for each in sums), sums[0].shape, sums[0].device)
        if all(each._measured for each in sums):
            fields = zip(*(each.measure for each in sums), strict=True)
            result._measured.append(Measure(*map(torch.cat, fields)))
        return result

    @property
    def terms(self) -> tuple[Term, ...]:
        """Merged when first used, so that a weight used at each of many steps is copied once."""
        self.parts = terms.merged(self.parts)
        return self.parts

    @property
    def structure(self) -> tuple[object, ...]:
        return tuple(map(_structure, self.terms))

    @property
    def positions(self) -> int:
        return sum(term.left.size(2) for term in self.parts if isinstance(term, Outer | Patches))

    @property
    def is_thin(self) -> bool:
        held = sum(term.left.numel() + term.right.numel() for term in self.parts)
        return held < self.count * math.prod(self.shape)

    @property
    def safe_dtype(self) -> torch.dtype:
        """In which to change the factors, whose rounding must not undo a cancelling."""
        return torch.float64 if self.fragile_samples() else self.dtype

    def equals(self, other: Sum) -> bool:
        if self._measured is other._measured and self.parts is other.parts:
            return True
        mine, theirs = (
            [t for term in s.terms for t in term if isinstance(t, Tensor)] for s in (self, other)
        )
        return len(mine) == len(theirs) and all(
            a is b or (a.dtype == b.dtype and torch.equal(a, b))
            for a, b in zip(mine, theirs, strict=True)
        )

    def take(self, rows: Index) -> Sum:
        count = len(range(self.count)[rows]) if isinstance(rows, slice) else len(rows)
        result = Sum([term.take(rows) for term in self.terms], count, self.shape, self.device)
        result._measured += [Measure(*(field[rows] for field in m)) for m in self._measured]
        return result

    def pick(self, side: int, index: Tensor) -> Sum:
        shape = (*self.shape[:side], len(index), *self.shape[side + 1 :])
        return Sum([term.pick(side, index) for term in self.terms], self.count, shape, self.device)

    def transposed(self) -> Sum:
        groups, m, n = self.shape
        result = Sum([t.transposed() for t in self.parts], self.count, (groups, n, m), self.device)
        result._measured = self._measured
        return result

    def widened(self) -> Sum:
        return Sum(self.cast(torch.float64), self.count, self.shape, self.device)

    def folded(self, count: int) -> Sum:
        return Sum([term.folded(count) for term in self.terms], count, self.shape, self.device)

    def times(self, scale: Tensor) -> Sum:
        """With the scale multiplied into the factors."""
        dtype = self.safe_dtype
        scaled = [term.scaled(scale.to(dtype)) for term in self.cast(dtype)]
        return Sum(scaled, self.count, self.shape, self.device)

    def cast(self, dtype: torch.dtype) -> list[Term]:
        return [term.to(dtype) for term in self.terms]

    def dense(self) -> Tensor:
        result = self._unguarded_dense(self.dtype)
        if self._can_cancel and (self._measured or not self._is_plainly_sound(result)):
            for sample in self.fragile_samples():
                result[sample] = self.exact(sample)[0]
        return result

    def squares(self) -> Tensor:
        return self.measure.squares.clone()

    def side_squares(self, of_rows: bool) -> Tensor | None:
        """The squared norm of each row or each column, unless the Gram sums may have cancelled."""
        (term, *others), dtype = self.terms or [None], self._gram_dtype
        if others or not isinstance(term := term and terms.spelt_out(term), Outer):
            return None
        kept, gone = (term if of_rows else term.transposed()).to(dtype)
        squares = (terms.gram(gone, gone) @ kept).mul_(kept).sum(2)
        lengths = vector_norm(gone, dim=3, keepdim=True).add_(_FLOOR[dtype])
        most = (lengths.mT @ kept.abs())[:, :, 0].square_()
        is_sound = (most <= _DOUBTFUL**2 * squares) & (squares < math.inf)
        return squares.flatten(1) if is_sound.all() else None

    def totals(self) -> Tensor:
        total = self.zeros(self.count)
        for term in map(terms.spelt_out, self.cast(self.dtype)):
            if isinstance(term, Shared):
                total += term.left * term.right.sum()
            else:
                left = term.left.sum(3) if isinstance(term, Outer) else 1
                total += (left * term.right.sum(3)).sum((1, 2))
        return total

    def combine(self, weights: Tensor) -> Tensor:
        if not self._has_cheap_products(len(weights)):
            return super().combine(weights)
        if fragile := self.fragile_samples():
            (sound,) = torch.where(~self._is_fragile)
            total = self.zeros(len(weights), *self.shape)
            if len(sound):
                total = self.take(sound).combine(weights[:, sound])
            for sample in fragile:
                total += weights[:, sample].view(-1, 1, 1, 1) * self.exact(sample)
            return total
        cast, sums = self.cast(self.dtype), []
        for row in weights.to(self.dtype):
            into = None
            for term in cast:
                into = term.combine(row, into)
            sums.append(self.zeros(*self.shape) if into is None else into)
        return sums[0][None] if len(sums) == 1 else torch.stack(sums)

    def project(self, directions: Tensor) -> Tensor:
        if not self._has_cheap_products(len(directions)):
            return super().project(directions)
        result = self.zeros(self.count, len(directions))
        for term in self.cast(self.dtype):
            for column, direction in zip(result.T, directions, strict=True):
                column += term.project(direction.to(self.dtype))
        return result

    @property
    def measure(self) -> Measure:
        if not self._measured:
            self._measured.append(self._measure())
        return self._measured[0]

    @property
    def _gram_dtype(self) -> torch.dtype:
        return torch.float64 if subclasses.rounds_float32_products(self.device) else self.dtype

    def _measure(self) -> Measure:
        dtype = self._gram_dtype
        if (measure := self._measure_of_one_position()) is not None:
            return measure
        squares, most = self._from_grams(dtype)
        is_sound = (most <= _DOUBTFUL**2 * squares) & (squares < math.inf)
        is_doubtful = ~(is_sound & (squares > _FLOOR[dtype] ** 2))
        is_fragile = torch.zeros_like(is_doubtful)
        (doubtful,) = torch.where(is_doubtful)
        if len(doubtful):
            again, most = self.take(doubtful)._from_grams(torch.float64)
            # The slack is for the samples whose factors are zero, which need no care.
            is_sound = (most <= _FRAGILE**2 * again + 1e-200) & (again < math.inf)
            squares[doubtful], is_fragile[doubtful] = again.clamp(min=0), ~is_sound
            for sample in doubtful[~is_sound].tolist():
                squares[sample] = squares_of(self.exact(sample))[0]
        return Measure(squares, is_doubtful, is_fragile)

    def _measure_of_one_position(self) -> Measure | None:
        """A product of two norms, in which nothing cancels. Their squares must be in range."""
        if not (len(self.parts) == self.positions == 1 and isinstance(self.parts[0], Outer)):
            return None
        left, right = (vector_norm(x, dim=(2, 3), dtype=self.dtype) for x in self.parts[0])
        norms = torch.stack([left, right]).double()
        least, most = (bound.item() for bound in norms.aminmax())
        if not _FLOOR[self.dtype] < least <= most < math.inf:
            return None
        never = torch.zeros(self.count, dtype=torch.bool, device=self.device)
        return Measure(norms.prod(0).square_().sum(1), never, never)

    def _from_grams(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Each sample's ``r**2`` and ``a**2``."""
        cast = self.cast(dtype)
        squares, most = torch.zeros(2, self.count, dtype=torch.float64, device=self.device)
        for term in cast:
            own, magnitude = term.sizes(_FLOOR[dtype])
            squares += own
            most += magnitude
        for a, b in itertools.combinations(cast, 2):
            squares.add_(terms.inner(a, b, self.count).flatten(), alpha=2)
        return squares, most.square()

    def fragile_samples(self) -> list[int]:
        flags = self._is_fragile.tolist() if self._can_cancel else []
        return [sample for sample, is_fragile in enumerate(flags) if is_fragile]

    @property
    def _is_fragile(self) -> Tensor:
        """Products in TF32 or bfloat16 round so coarsely that they bear less cancelling."""
        is_coarse = self._gram_dtype != self.dtype
        return self.measure.is_doubtful if is_coarse else self.measure.is_fragile

    @property
    def _can_cancel(self) -> bool:
        return bool(self.parts) and not (len(self.parts) == 1 and self.positions == 1)

    def _is_plainly_sound(self, dense: Tensor) -> bool:
        """A few rows are nearly always enough to show that, at no cost of Gram matrices."""
        least = vector_norm(dense[:, :, ::_SPOT_CHECK], dim=(1, 2, 3))
        most = sum(term.magnitude(_FLOOR[self.dtype]) for term in self.cast(self.dtype))
        limit = _FRAGILE if self._gram_dtype == self.dtype else _DOUBTFUL
        return bool(((most <= limit * least) & (least < math.inf)).all())

    def exact(self, sample: int) -> Tensor:
        return self.take(torch.tensor([sample], device=self.device))._unguarded_dense(torch.float64)

    def _unguarded_dense(self, dtype: torch.dtype) -> Tensor:
        into = None
        for term in self.cast(dtype):
            into = term.dense(into)
        return self.zeros(self.count, *self.shape).to(dtype) if into is None else into

    def _has_cheap_products(self, count: int) -> bool:
        """Whether ``count`` products with the factors cost less than making the samples dense."""
        return (count - 1) * self.positions <= ENTRY_COST


def _structure(term: Term) -> object:
    if isinstance(term, Shared):
        return id(term.right)
    taps = tuple(term.taps.flatten().tolist()) if isinstance(term, Patches) else ()
    return term.left.shape[1:], term.right.shape[1:], term.dtype, taps
