"""Taking one vmap's batch apart and putting it together, from under any other transforms.

Both steps are linear and each is the other's transpose, which gives every derivative. The vmap
is named by a ``marker``: an empty tensor that it batches and no other does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from batchrules._torch import autograd_graph, layers
from batchrules.core.batched import Batched


def marker_for(level: int, batch_size: int) -> Tensor:
    plain = layers.plain(torch.empty(batch_size, 0, device="cpu"))
    return layers.wrap(plain, 0, level)


def _size(marker: Tensor, dim: int) -> int:
    """Not ``info.batch_size``, which is 1 while a slice draws its own random numbers."""
    return marker.size(dim)


class _AtMarkedVmap(torch.autograd.Function):
    @staticmethod
    def forward(marker: Tensor, *tensors: Tensor) -> Any:
        raise RuntimeError("a sequential part was differentiated after its vmap had returned")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.marker = inputs[0]


class Unstack(_AtMarkedVmap):
    """A tensor's slices, which the vmap does not batch. An empty batch gives one of zeros."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], marker: Tensor, tensor: Tensor) -> Any:
        marker_dim, dim = in_dims
        if marker_dim is None:
            return Unstack.apply(marker, tensor), dim
        batch = Batched(tensor, dim, max(_size(marker, marker_dim), 1)).expand()
        return (batch.unbind() if len(batch) else (batch.sum(0, dtype=batch.dtype),)), None

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, Stack.apply(ctx.marker, *grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        with autograd_graph.forward_mode_enabled():
            return Unstack.apply(ctx.marker, tangents[1])


class Stack(_AtMarkedVmap):
    """The tensor that the vmap sees as these slices."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], marker: Tensor, *slices: Tensor) -> Any:
        marker_dim, *dims = in_dims
        batches = [Batched(x, dim, info.batch_size) for x, dim in zip(slices, dims, strict=True)]
        if marker_dim is None:
            return Stack.apply(marker, *(batch.expand() for batch in batches)), 0
        # A slice is still batched if it met a batched tangent; its own entry is the one.
        own = [x.value if x.is_shared else x.move()[i] for i, x in enumerate(batches)]
        return torch.stack(own)[: _size(marker, marker_dim)], 0

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *Unstack.apply(ctx.marker, *grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        with autograd_graph.forward_mode_enabled():
            return Stack.apply(ctx.marker, *tangents[1:])
