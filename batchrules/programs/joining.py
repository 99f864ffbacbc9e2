"""Putting the results of groups, chunks or slices together in the order of the batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from batchrules._torch import layers, stock_vmap
from batchrules.programs.arguments import as_index

_LARGE = 2**12

# Some slices, and what the function returned for them.
Part = tuple[Sequence[int], Any]


def of_groups(parts: list[Part], out_dims: Any, first_row: int = 0) -> Any:
    """Each result has its batch dim where ``out_dims`` says. Errors count from ``first_row``.

    ``parts`` is emptied, so that each tensor's memory is free again once it has been copied.
    """
    groups = [rows for rows, _ in parts]
    names = [rows[0] + first_row for rows in groups]
    order = [row for rows in groups for row in rows]
    inverse = None if order == sorted(order) else as_index(order).argsort()

    def join(column: list[Tensor], dim: int) -> Tensor:
        first, axis = column[0], dim % column[0].dim()
        _require_alike(names, "shapes", [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in column])
        if inverse is None:
            return torch.cat(column, axis)
        is_large = first.numel() >= _LARGE and not (layers.transforms() or layers.in_forward_mode())
        if not (is_large and all(_is_bare(x, first) for x in column)):
            return torch.cat(column, axis).index_select(axis, inverse.to(first.device))
        # Per-sample gradients are large, and this copies them once, in their own layout.
        layout = sorted(range(first.dim()), key=lambda at: (at != axis, -first.stride()[at]))
        shape = *first.shape[:axis], len(order), *first.shape[axis + 1 :]
        joined = torch.empty_permuted(shape, layout, dtype=first.dtype, device=first.device)
        for rows, part in zip(groups, column, strict=True):
            joined.permute(layout)[as_index(rows)] = part.permute(layout)
        return joined

    outputs = [output for _, output in parts]
    parts.clear()
    return _join(names, outputs, out_dims, join)


def of_slices(outputs: list[Any], out_dims: Any, first_row: int) -> Any:
    names = range(first_row, first_row + len(outputs))

    def stack(column: list[Tensor], dim: int) -> Tensor:
        _require_alike(names, "shapes", [tuple(x.shape) for x in column])
        return torch.stack(column, dim)

    return _join(names, outputs, out_dims, stack)


def _is_bare(tensor: Tensor, like: Tensor) -> bool:
    return (
        stock_vmap.is_ordinary(tensor) and not tensor.requires_grad and tensor.dtype == like.dtype
    )


def _join(
    names: Sequence[int], outputs: list[Any], out_dims: Any, join: Callable[[Any, int], Tensor]
) -> Any:
    if isinstance(out_dims, int) and all(isinstance(output, Tensor) for output in outputs):
        return join(outputs, out_dims)
    spec = pytree.tree_structure(outputs[0])
    columns = _columns(names, outputs, spec)
    outputs.clear()
    joined = []
    for dim in stock_vmap.dims_of_outputs(out_dims, spec):
        column = columns.popleft()
        if dim is None:
            if not all(_is_same(column[0], other) for other in column[1:]):
                raise ValueError("vmap: an output whose out_dim is None differs between slices")
            joined.append(column[0])
        elif all(isinstance(leaf, Tensor) for leaf in column):
            joined.append(join(column, dim))
        else:
            kind = next(type(leaf) for leaf in column if not isinstance(leaf, Tensor))
            raise ValueError(f"vmap: the function must only return Tensors, got type {kind}")
    return pytree.tree_unflatten(joined, spec)


def _columns(names: Sequence[int], outputs: list[Any], spec: pytree.TreeSpec) -> deque[list[Any]]:
    leaves = [_leaves_as(spec, output) for output in outputs]
    for name, output, found in zip(names, outputs, leaves, strict=True):
        if found is None:
            specs = spec, pytree.tree_structure(output)
            _require_alike([names[0], name], "structures", [*map(pytree.treespec_pprint, specs)])
    return deque(map(list, zip(*filter(None, leaves), strict=True)))


def _leaves_as(spec: pytree.TreeSpec, output: Any) -> list[Any] | None:
    """Two branches may fill a dict in different orders."""
    try:
        leaves = spec.flatten_up_to(output)
    except ValueError:
        return None
    return leaves if all(map(pytree.tree_is_leaf, leaves)) else None


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or (a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all()))
    return type(a) is type(b) and a == b


def _require_alike(names: Sequence[int], what: str, found: Sequence[Any]) -> None:
    """``names`` holds a slice of each part."""
    for name, other in zip(names, found, strict=True):
        if other != found[0]:
            (first, one), (second, another) = sorted([(names[0], found[0]), (name, other)])
            raise RuntimeError(
                f"vmap: the function returned different {what}: {one} for slice {first}, but "
                f"{another} for slice {second}. They cannot be stacked: pad them, or return a mask."
            )
