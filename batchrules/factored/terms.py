"""The factors. A term stands for one (groups, m, n) matrix per sample, and is never written to.

``dense`` and ``combine`` add to ``into``, or make a new tensor if that is None.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

# Some of the samples, or some of the entries along one side.
Index = Tensor | slice
GROUPS, LEFT, RIGHT = range(3)
# How many entries to make dense at once, where no closed form exists. On the CPU they should stay
# in cache. Elsewhere the limit only bounds the memory.
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**24
# The most float32 products to add up in one go. On like numbers, the rounding errors add up too.
_LONGEST_SUM = 512


class Unfit(Exception):
    """The factors cannot serve this call. The op then runs on dense tensors."""


class Outer(NamedTuple):
    """The sum over positions of the outer product of ``left`` and ``right``."""

    left: Tensor  # (samples, groups, positions, m)
    right: Tensor  # (samples, groups, positions, n)

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.left.dtype, self.right.dtype)

    def to(self, dtype: torch.dtype) -> Outer:
        return Outer(self.left.to(dtype), self.right.to(dtype))

    def take(self, rows: Index) -> Outer:
        return Outer(self.left[rows], self.right[rows])

    def scaled(self, scale: Tensor) -> Outer:
        scale = scale.view(-1, 1, 1, 1)
        if self.left.size(3) < self.right.size(3):
            return Outer(self.left * scale, self.right)
        return Outer(self.left, self.right * scale)

    def folded(self, count: int) -> Outer:
        return Outer(_folded(self.left, count), _folded(self.right, count))

    def pick(self, side: int, index: Tensor) -> Outer:
        left, right = self
        if side == GROUPS:
            return Outer(left[:, index], right[:, index])
        return Outer(left[..., index], right) if side == LEFT else Outer(left, right[..., index])

    def transposed(self) -> Outer:
        return Outer(self.right, self.left)

    def mapped(self, basis: Tensor, on_left: bool) -> Term:
        left, right = self
        return Outer(left @ basis, right) if on_left else Outer(left, right @ basis)

    def dense(self, into: Tensor | None) -> Tensor:
        left, right = self.left.mT, self.right
        if into is not None:
            into.flatten(0, 1).baddbmm_(left.flatten(0, 1), right.flatten(0, 1))
            return into
        return (left * right).contiguous() if right.size(2) == 1 else left @ right

    def combine(self, weights: Tensor, into: Tensor | None) -> Tensor:
        left, right = (factor[0] for factor in self.scaled(weights).folded(1))
        return left.mT @ right if into is None else into.baddbmm_(left.mT, right)

    def project(self, direction: Tensor) -> Tensor:
        if self.left.size(3) < self.right.size(3):
            return self.transposed().project(direction.mT)
        left, right = (factor[0] for factor in self.folded(1))
        return (left @ direction).mul_(right).view(len(left), len(self.left), -1).sum((0, 2))

    def magnitude(self, floor: float) -> Tensor:
        """The norm that each sample would have if no position cancelled another."""
        left, right = (vector_norm(factor, dim=3).add_(floor) for factor in self)
        return vector_norm(left.mul_(right).sum(2), dim=1)

    def sizes(self, floor: float) -> tuple[Tensor, Tensor]:
        """Each sample's squared norm, and its magnitude."""
        return _sizes_from_grams(gram(self.left, self.left), gram(self.right, self.right), floor)


class Patches(NamedTuple):
    """An ``Outer`` whose right factor is the patches that a convolution's kernel saw.

    Patches overlap, so only their pixels are held. Padding is a pixel of zeros.
    """

    left: Tensor  # (samples, groups, positions, m)
    right: Tensor  # (samples, groups, pixels, channels)
    taps: Tensor  # (positions, n / channels), the pixel under each tap of the kernel

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.left.dtype, self.right.dtype)

    def as_outer(self) -> Outer:
        return Outer(self.left, patches_of(self.right, self.taps))

    def to(self, dtype: torch.dtype) -> Patches:
        return Patches(self.left.to(dtype), self.right.to(dtype), self.taps)

    def take(self, rows: Index) -> Patches:
        return Patches(self.left[rows], self.right[rows], self.taps)

    def scaled(self, scale: Tensor) -> Patches:
        return self._replace(left=self.left * scale.view(-1, 1, 1, 1))

    def folded(self, count: int) -> Patches:
        run = torch.arange(len(self.left) // count, device=self.taps.device)
        taps = (self.taps + self.right.size(2) * run.view(-1, 1, 1)).flatten(0, 1)
        return Patches(_folded(self.left, count), _folded(self.right, count), taps)

    def pick(self, side: int, index: Tensor) -> Term:
        if side == RIGHT:
            return self.as_outer().pick(side, index)
        return Patches(*Outer(self.left, self.right).pick(side, index), self.taps)

    def transposed(self) -> Outer:
        return self.as_outer().transposed()

    def mapped(self, basis: Tensor, on_left: bool) -> Term:
        if on_left:
            return self._replace(left=self.left @ basis)
        return self.as_outer().mapped(basis, on_left)

    def dense(self, into: Tensor | None) -> Tensor:
        if into is not None:
            return self.as_outer().dense(into)
        count, groups, _, m = self.left.shape
        into = self.left.new_empty(count, groups, m, self.right.size(3) * self.taps.size(1))
        for rows in self._chunks():
            left, right = self.take(rows).as_outer()
            torch.matmul(left.mT, right, out=into[rows])
        return into

    def combine(self, weights: Tensor, into: Tensor | None) -> Tensor:
        for rows in self._chunks():
            left, right = self.take(rows).scaled(weights[rows])._side_by_side()
            into = left.mT @ right.mT if into is None else into.baddbmm_(left.mT, right.mT)
        assert into is not None
        return into

    def project(self, direction: Tensor) -> Tensor:
        parts = []
        for part in map(self.take, self._chunks()):
            left, right = part._side_by_side()
            products = (right.mT @ direction.mT).mul_(left)
            parts.append(products.view(-1, len(part.left), left.size(2)).sum((0, 2)))
        return torch.cat(parts)

    def magnitude(self, floor: float) -> Tensor:
        left = vector_norm(self.left, dim=3).add_(floor)
        right = vector_norm(vector_norm(self.right, dim=3)[:, :, self.taps], dim=3).add_(floor)
        return vector_norm(left.mul_(right).sum(2), dim=1)

    def sizes(self, floor: float) -> tuple[Tensor, Tensor]:
        """Two patches' inner product is the sum, over the taps, of two pixels'."""
        left, right, taps = self
        pairs = (taps[:, None] * right.size(2) + taps).flatten(0, 1)
        of_pixels = gram(right, right).view(-1, right.size(2) ** 2).T.contiguous()
        of_patches = F.embedding_bag(pairs, of_pixels, mode="sum").T.contiguous()
        grams = gram(left, left)
        return _sizes_from_grams(grams, of_patches.view_as(grams), floor)

    def _side_by_side(self) -> tuple[Tensor, Tensor]:
        """As (groups, k, m) and (groups, n, k). With the samples last, whole runs are gathered."""
        count, groups, pixels, _ = self.right.shape
        left = self.left.permute(1, 2, 0, 3).flatten(1, 2)
        right = self.right.permute(1, 3, 2, 0).contiguous().view(-1, pixels, count)
        return left, right.index_select(1, self.taps.T.flatten()).view(groups, -1, left.size(1))

    def _chunks(self) -> list[slice]:
        count, groups, _, channels = self.right.shape
        step = max(1, 2 * chunk_size(self.right.device) // (groups * channels * self.taps.numel()))
        return [slice(start, start + step) for start in range(0, count, step)]


class Lookup(NamedTuple):
    """An ``Outer`` whose left factor is one-hot: each position adds to one row of a table."""

    left: Tensor  # (samples, 1, positions), the rows
    right: Tensor  # (samples, 1, positions, n)
    height: int

    @property
    def dtype(self) -> torch.dtype:
        return self.right.dtype

    def to(self, dtype: torch.dtype) -> Lookup:
        return self._replace(right=self.right.to(dtype))

    def take(self, rows: Index) -> Lookup:
        return Lookup(self.left[rows], self.right[rows], self.height)

    def scaled(self, scale: Tensor) -> Lookup:
        return self._replace(right=self.right * scale.view(-1, 1, 1, 1))

    def folded(self, count: int) -> Lookup:
        return Lookup(_folded(self.left, count), _folded(self.right, count), self.height)

    def pick(self, side: int, index: Tensor) -> Lookup:
        if side == RIGHT:
            return self._replace(right=self.right[..., index])
        renumbered = index.new_full((self.height,), -1)
        renumbered[index] = torch.arange(len(index), device=index.device)
        rows = renumbered[self.left]
        return Lookup(rows.clamp(min=0), self.right.masked_fill(rows[..., None] < 0, 0), len(index))

    def transposed(self) -> Lookup:
        raise Unfit

    def mapped(self, basis: Tensor, on_left: bool) -> Term:
        if on_left:
            return Outer(basis[self.left], self.right)
        return self._replace(right=self.right @ basis)

    def dense(self, into: Tensor | None) -> Tensor:
        count, _, _, width = self.right.shape
        if into is None:
            into = self.right.new_zeros(count, 1, self.height, width)
        into.view(-1, width).index_add_(0, self._places(), self.right.flatten(0, 2))
        return into

    def combine(self, weights: Tensor, into: Tensor | None) -> Tensor:
        return self.scaled(weights).folded(1).dense(None if into is None else into[None])[0]

    def project(self, direction: Tensor) -> Tensor:
        return direction[0][self.left].mul_(self.right).sum((1, 2, 3))

    def magnitude(self, floor: float) -> Tensor:
        return vector_norm(self.right, dim=3).add_(floor).sum((1, 2))

    def sizes(self, floor: float) -> tuple[Tensor, Tensor]:
        samples, _, entries = self.coalesced()
        squares = entries.new_zeros(len(self.left), dtype=torch.float64)
        squares.index_add_(0, samples, entries.square_().sum(1).double())
        return squares, self.magnitude(floor)

    def coalesced(self) -> tuple[Tensor, Tensor, Tensor]:
        """The sample, the row and the entries of each row that was looked up."""
        places, slots = self._places().unique(return_inverse=True)
        entries = self.right.new_zeros(len(places), self.right.size(3))
        entries.index_add_(0, slots, self.right.flatten(0, 2))
        return places // self.height, places % self.height, entries

    def _places(self) -> Tensor:
        samples = torch.arange(len(self.left), device=self.left.device)
        return (self.left + self.height * samples.view(-1, 1, 1)).flatten()


class Shared(NamedTuple):
    """One dense matrix, of which each sample has some amount: weight decay, or a mean."""

    left: Tensor  # (samples,), the amounts
    right: Tensor  # (groups, m, n)

    @property
    def dtype(self) -> torch.dtype:
        return self.right.dtype

    def to(self, dtype: torch.dtype) -> Shared:
        return Shared(self.left.to(dtype), self.right.to(dtype))

    def take(self, rows: Index) -> Shared:
        return Shared(self.left[rows], self.right)

    def scaled(self, scale: Tensor) -> Shared:
        return Shared(self.left * scale, self.right)

    def folded(self, count: int) -> Shared:
        return Shared(self.left.reshape(count, -1).sum(1), self.right)

    def pick(self, side: int, index: Tensor) -> Shared:
        return Shared(self.left, self.right.index_select(side, index))

    def transposed(self) -> Shared:
        return Shared(self.left, self.right.mT)

    def mapped(self, basis: Tensor, on_left: bool) -> Term:
        return Shared(self.left, basis.mT @ self.right if on_left else self.right @ basis)

    def dense(self, into: Tensor | None) -> Tensor:
        amounts = self.left.view(-1, 1, 1, 1)
        if into is None:
            return (amounts * self.right).contiguous()
        return into.addcmul_(amounts, self.right)

    def combine(self, weights: Tensor, into: Tensor | None) -> Tensor:
        return self.scaled(weights).folded(1).dense(None if into is None else into[None])[0]

    def project(self, direction: Tensor) -> Tensor:
        return self.left * (self.right * direction).sum()

    def magnitude(self, floor: float) -> Tensor:
        return self.left.abs() * (vector_norm(self.right) + floor)

    def sizes(self, floor: float) -> tuple[Tensor, Tensor]:
        return self.left.double().square() * self.right.square().sum(), self.magnitude(floor)


Term = Outer | Patches | Lookup | Shared


def patches_of(pixels: Tensor, taps: Tensor) -> Tensor:
    """From (..., pixels, channels) to (..., positions, channels * taps)."""
    # Gathering by number is several times faster than copying windows of a few entries each.
    *lead, count, channels = pixels.shape
    numbers = taps[:, None] * channels + torch.arange(channels, device=taps.device)[:, None]
    patches = pixels.reshape(-1, count * channels).index_select(1, numbers.flatten())
    return patches.view(*lead, len(taps), -1)


def spelt_out(term: Term) -> Outer | Lookup | Shared:
    return term.as_outer() if isinstance(term, Patches) else term


def merged(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The same sum, with the positions of like terms in one term."""
    if len(terms) < 2:
        return tuple(terms)
    kinds: dict[tuple[int, int], list[Term]] = {}
    for number, term in enumerate(terms):
        taps = term.taps.size(1) if isinstance(term, Patches) else 0
        kind = _KINDS.index(type(term)), number if isinstance(term, Shared) else taps
        kinds.setdefault(kind, []).append(term)
    return tuple(concatenated(alike, dim=2) for _, alike in sorted(kinds.items()))


_KINDS = (Outer, Patches, Lookup, Shared)


def concatenated(terms: Sequence[Term], dim: int) -> Term:
    """Terms of one kind, joined along the samples (0) or the positions (2)."""
    first = terms[0]
    if len(terms) == 1:
        return first
    left = torch.cat([term.left for term in terms], dim)
    if isinstance(first, Shared):
        return Shared(left, first.right)
    right = torch.cat([term.right for term in terms], dim)
    if isinstance(first, Patches) and dim:
        starts = itertools.accumulate((term.right.size(2) for term in terms), initial=0)
        taps = [cast(Patches, term).taps + at for term, at in zip(terms, starts, strict=False)]
        return Patches(left, right, torch.cat(taps))
    return first._replace(left=left, right=right)


def inner(a: Term, b: Term, pairs: int) -> Tensor:
    """Cut the samples of each into ``pairs`` runs. All inner products between matching runs."""
    if isinstance(b, Shared):
        return a.project(b.right).view(pairs, -1, 1) * b.left.view(pairs, 1, -1)
    a, b = (spelt_out(a),) * 2 if a is b else (spelt_out(a), spelt_out(b))
    if isinstance(a, Shared) or (isinstance(a, Lookup) and isinstance(b, Outer)):
        return inner(b, a, pairs).mT
    left, other = _folded(a.left, pairs), _folded(b.left, pairs)
    products = gram(_folded(a.right, pairs), _folded(b.right, pairs))
    if isinstance(b, Outer):
        products *= gram(left, other)
    elif isinstance(a, Outer):
        products *= left.gather(3, other[:, :, None].expand_as(products))
    else:
        products *= left[..., None] == other[:, :, None]
    sizes = itertools.chain(*((len(t.left) // pairs, t.left.size(2)) for t in (a, b)))
    return products.view(pairs, -1, *sizes).sum((1, 3, 5))


def gram(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each position of one factor with each of another's."""
    length = a.size(3)
    if length <= _LONGEST_SUM or a.dtype == torch.float64:
        return a @ b.mT
    count = -(-length // _LONGEST_SUM)
    lefts, rights = a.flatten(0, 1).chunk(count, 2), b.flatten(0, 1).mT.chunk(count, 1)
    total = lefts[0] @ rights[0]
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total += left @ right
    return total.view(*a.shape[:3], -1)


def _sizes_from_grams(left: Tensor, right: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    a, b = (side.diagonal(dim1=2, dim2=3).sqrt().add_(floor) for side in (left, right))
    return left.mul_(right).sum((1, 2, 3)), vector_norm(a.mul_(b).sum(2), dim=1)


def _folded(factor: Tensor, count: int) -> Tensor:
    """Runs of adjacent samples become ``count`` samples of more positions."""
    if count == len(factor):
        return factor
    return torch.unflatten(factor, 0, (count, -1)).transpose(1, 2).flatten(2, 3)


def chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK
