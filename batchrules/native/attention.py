"""Attention over few keys. These are no ops, and take what ``serves_directly`` accepts.

Each tensor is that of ATen's fused CPU kernel with the batch in front. Leading dims broadcast.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules.native import library
from batchrules.native.op import batch_of, dense_rows

# Keys, and features. Kept in step with ``cpp/attention.cpp``.
MOST = 256


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    is_causal: bool
    scale: float | None

    def fits(self) -> bool:
        query, key, value, mask, *_ = self
        if not query.dim() == key.dim() == value.dim() == 5 or 0 in (*query.shape, *key.shape):
            return False
        _, count, heads, length, features = query.shape
        scores = count, heads, length, key.size(3)
        return (
            key.shape[1:] == value.shape[1:] == (count, heads, key.size(3), features)
            and max(key.size(3), features) <= MOST
            and query.dtype == key.dtype == value.dtype
            and (mask is None or (mask.dtype == query.dtype and _broadcasts(mask, scores)))
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        """The result and the logsumexp."""
        batch, operands = self._operands()
        out = _heads_inside(self.query, batch, self.query.shape[1:])
        logsumexp = _heads_inside(self.query, batch, self.query.shape[1:-1])
        if batch:
            library.call("attention", out, logsumexp, *operands)
        return out, logsumexp

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> list[Tensor]:
        """The gradients of the query, the key and the value, one for each slice."""
        if not self.fits_results(grad, out, logsumexp):
            raise RuntimeError("attention_backward expects a gradient and a result per query")
        batch, operands = self._operands(grad, out, logsumexp)
        found = [_heads_inside(x, batch, x.shape[1:]) for x in self[:3]]
        if batch:
            results = dense_rows(grad), dense_rows(out), logsumexp
            library.call("attention_backward", found, *results, *operands)
        return found

    def fits_results(self, grad: Tensor, out: Tensor, logsumexp: Tensor) -> bool:
        shape, dtypes = self.query.shape[1:], {x.dtype for x in (self.query, grad, out, logsumexp)}
        are_whole = grad.shape[1:] == out.shape[1:] == shape and logsumexp.shape[1:] == shape[:-1]
        return are_whole and len(dtypes) == 1

    def _operands(self, *others: Tensor) -> tuple[int, list[Any]]:
        if not self.fits():
            raise RuntimeError(
                f"attention expects fitting sizes, and up to {MOST} keys or features"
            )
        query, key, value, mask, is_causal, scale = self
        scores = query if mask is None else mask.expand(-1, -1, -1, query.size(3), key.size(3))
        batch = batch_of(query, key, value, scores, *others)
        scale = 1 / math.sqrt(query.size(-1)) if scale is None else float(scale)
        tensors = map(dense_rows, (query, key, value))
        return batch, [*tensors, scores, mask is not None, is_causal, scale]


def _broadcasts(mask: Tensor, scores: tuple[int, ...]) -> bool:
    return mask.dim() == 5 and all(
        size in (1, full) for size, full in zip(mask.shape[1:], scores, strict=True)
    )


def _heads_inside(like: Tensor, batch: int, shape: torch.Size) -> Tensor:
    """ATen's layout, in which callers join the heads with a view."""
    count, heads, length, *features = shape
    return like.new_empty(batch, count, length, heads, *features).transpose(2, 3)
