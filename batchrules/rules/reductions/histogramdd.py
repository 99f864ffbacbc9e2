"""``histogramdd``: find each point's cell, then one ``scatter_add``."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import (
    Batched,
    Family,
    OpOverload,
    aten,
    map_batched,
    map_tensors,
    per_sample,
    rehearse,
)

family = Family("histogramdd")

family.composite(aten.histogramdd)


@family.rule(aten._histogramdd_bin_edges, with_op=True)
def bin_edges(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    def edges(axes: list[Tensor], bins: list[int], range: Any, **_: Any) -> list[Tensor]:
        return _edges(axes, bins, range)

    return _by_axes(edges, op, *args, **kwargs)


@family.rule(aten._histogramdd_from_bin_cts, with_op=True)
def from_bin_counts(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    def histogram(axes: list[Tensor], bins: list[int], range: Any, **options: Any) -> Tensor:
        return _histogram(axes, _edges(axes, bins, range), **options)

    return _by_axes(histogram, op, *args, **kwargs)


@family.rule(aten._histogramdd_from_bin_tensors, with_op=True)
def from_bin_edges(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return _by_axes(_histogram, op, *args, **kwargs)


def _by_axes(
    function: Callable[..., Any], op: OpOverload, x: Batched, bins: Any, **options: Any
) -> Any:
    """Give ``function`` the points as one dense vector per axis, since strided ones are slow."""

    def of_one_slice(points: Tensor, bins: Any, **options: Any) -> Any:
        axes = [values.clone() for values in points.detach().flatten(0, -2).unbind(1)]
        return function(axes, bins, **options)

    rehearse(op, x, bins, **options)
    if not bins:  # No axes, so no values either: every slice has the result of the first.
        first, named = map_batched(lambda operand: operand.move()[0].detach(), (x, options))
        return map_tensors(lambda t: Batched(t, None), op(first, bins, **named))
    return per_sample(of_one_slice, *map_batched(Batched.contiguous, (x, bins)), **options)


def _edges(axes: list[Tensor], bins: list[int], limits: Sequence[float] | None) -> list[Tensor]:
    """Along each axis, those of the 1-d histogram of the two extremes."""
    edges = []
    for axis, (values, count) in enumerate(zip(axes, bins, strict=True)):
        if limits is None and values.size(0):
            extremes = torch.stack([values.amin(), values.amax()])
        else:
            extremes = torch.empty(0, dtype=values.dtype, device=values.device)
        edges.append(torch.histogram(extremes, count, range=limits and limits[2 * axis :][:2])[1])
    return edges


def _histogram(
    axes: list[Tensor], edges: list[Tensor], weight: Tensor | None, density: bool
) -> Tensor:
    x, shape = axes[0], [along.size(0) - 1 for along in edges]
    cells = torch.zeros(x.size(0), dtype=torch.int64, device=x.device)
    inside = torch.ones_like(cells, dtype=torch.bool)
    for values, along, count in zip(axes, edges, shape, strict=True):
        # The last bin includes its right edge, so only the inner edges are searched.
        cells = torch.searchsorted(along[1:-1].clone(), values, right=True).add(cells, alpha=count)
        inside = inside & (values >= along[0]) & (values <= along[-1])
    addends = inside.to(x.dtype) if weight is None else torch.where(inside, weight.flatten(), 0)
    zeros = torch.zeros(math.prod(shape), dtype=x.dtype, device=x.device)
    totals = zeros.scatter_add(0, cells, addends).view(shape)
    if density:
        totals = totals / totals.sum()
        for axis, along in enumerate(edges):
            totals = totals / along.diff()[(..., *[None] * (len(edges) - 1 - axis))]
    return totals
