"""The operand of a rule, and the four things to do with its batch dim."""

from __future__ import annotations

import torch
from torch import Tensor


class Batched:
    """A tensor that holds one slice per sample, or one slice that all samples share.

    ``value`` is the physical tensor and ``dim`` is its batch dim, or None if it is shared.
    ``shape``, ``ndim`` and the dims that ``merge`` and ``split`` take are those of one slice.
    """

    __slots__ = ("batch_size", "dim", "value")

    def __init__(self, value: Tensor, dim: int | None = 0, batch_size: int = 1) -> None:
        """``batch_size`` matters only for a shared value: it is how far ``expand`` goes."""
        self.value = value
        if dim is None:
            self.dim: int | None = None
            self.batch_size = batch_size
        else:
            self.batch_size = value.size(dim)
            self.dim = dim if dim >= 0 else dim + value.dim()

    @property
    def is_shared(self) -> bool:
        return self.dim is None

    @property
    def shape(self) -> torch.Size:
        shape, dim = self.value.shape, self.dim
        if dim == 0:  # Each operation on a ``torch.Size`` is slow.
            return shape[1:]
        return shape if dim is None else shape[:dim] + shape[dim + 1 :]

    @property
    def ndim(self) -> int:
        return self.value.dim() - (self.dim is not None)

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.device

    def move(self, dim: int = 0, *, ndim: int | None = None) -> Tensor:
        """A view with the batch at ``dim``. A shared operand has size 1 there, and broadcasts.

        ``ndim`` first pads each slice to that rank with leading 1s, as broadcasting does.
        """
        if ndim is not None and ndim > self.ndim:
            padded = self.move()[(slice(None),) + (None,) * (ndim - self.ndim)]
            return padded.movedim(0, dim) if dim else padded
        if self.dim is None:
            return self.value.unsqueeze(dim)
        return self.value if self.dim == dim else self.value.movedim(self.dim, dim)

    def expand(self, dim: int = 0, *, ndim: int | None = None) -> Tensor:
        """Like ``move``, but a shared operand has the batch's size at ``dim``, with stride 0."""
        moved = self.move(dim, ndim=ndim)
        if self.dim is not None:
            return moved
        sizes = list(moved.shape)
        sizes[dim] = self.batch_size
        return moved.expand(sizes)

    def merge(self, dim: int = 0, *, inner: bool = False) -> Tensor:
        """The batch folded into a slice's ``dim``: slice after slice, or interleaved if ``inner``.

        This copies unless the strides allow a view. For a shared operand they do only where
        ``dim`` has size 1.
        """
        dim = _wrap_dim(dim, self.ndim)
        return self.expand(dim + inner).flatten(dim, dim + 1)

    @staticmethod
    def split(merged: Tensor, dim: int, batch_size: int, *, inner: bool = False) -> Batched:
        """Undo ``merge``: take the batch back out of ``dim``. Never copies."""
        dim = _wrap_dim(dim, merged.dim())
        size = merged.size(dim) // batch_size if batch_size else 0
        sizes = (size, batch_size) if inner else (batch_size, size)
        return Batched(torch.unflatten(merged, dim, sizes), dim + inner)

    def contiguous(self) -> Batched:
        """The same slices, each dense in memory, for a result that the caller may ``view``."""
        if self.dim is None:
            return Batched(self.value.contiguous(), None, self.batch_size)
        return Batched(self.move().contiguous())

    def physical_dim(self, dim: int) -> int:
        """Where a slice's ``dim`` lies in ``move(ndim=1)``. As in eager, a 0-d slice has dim 0."""
        return _wrap_dim(dim, max(self.ndim, 1)) + 1

    def __repr__(self) -> str:
        where = "shared" if self.dim is None else f"dim={self.dim}"
        return f"Batched({self.batch_size} x {tuple(self.shape)}, {where}, {self.dtype})"


def _wrap_dim(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], "
            f"but got {dim})"
        )
    return dim + ndim if dim < 0 else dim
