"""Putting the results of groups, chunks or slices together in the order of the batch."""

from __future__ import annotations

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


def of_groups(parts: Sequence[Part], out_dims: Any, first_row: int = 0) -> Any:
    """Each result has its batch dim where ``out_dims`` says. Errors count from ``first_row``."""
    named = [((rows[0] + first_row,), output) for rows, output in parts]
    order = [row for rows, _ in parts for row in rows]
    inverse = None if order == sorted(order) else as_index(order).argsort()

    def join(column: Sequence[Tensor], dim: int) -> Tensor:
        axis = dim % column[0].dim()
        _require_alike(named, "shapes", [(*x.shape[:axis], *x.shape[axis + 1 :]) for x in column])
        if inverse is None:
            return torch.cat(list(column), axis)
        first = column[0]
        if (
            first.numel() < _LARGE
            or layers.transforms()
            or layers.in_forward_mode()
            or not all(_is_bare(x, first) for x in column)
        ):
            return torch.cat(list(column), axis).index_select(axis, inverse.to(first.device))
        # Per-sample gradients are large, and this copies them once.
        joined = first.new_empty(*first.shape[:axis], len(order), *first.shape[axis + 1 :])
        for (rows, _), part in zip(parts, column, strict=True):
            joined.index_copy_(axis, as_index(rows).to(first.device), part)
        return joined

    return _join(named, out_dims, join)


def of_slices(outputs: Sequence[Any], out_dims: Any, first_row: int) -> Any:
    parts = [((row,), output) for row, output in enumerate(outputs, first_row)]

    def stack(column: Sequence[Tensor], dim: int) -> Tensor:
        _require_alike(parts, "shapes", [tuple(x.shape) for x in column])
        return torch.stack(list(column), dim)

    return _join(parts, out_dims, stack)


def _is_bare(tensor: Tensor, like: Tensor) -> bool:
    return (
        stock_vmap.is_ordinary(tensor) and not tensor.requires_grad and tensor.dtype == like.dtype
    )


def _join(parts: Sequence[Part], out_dims: Any, join: Callable[[Any, int], Tensor]) -> Any:
    outputs = [output for _, output in parts]
    if all(isinstance(output, Tensor) for output in outputs) and isinstance(out_dims, int):
        return join(outputs, out_dims)
    spec = pytree.tree_structure(outputs[0])
    leaves = [_leaves_as(spec, output) for output in outputs]
    for (rows, output), found in zip(parts, leaves, strict=True):
        if found is None:
            structures = [
                pytree.treespec_pprint(pytree.tree_structure(o)) for o in (outputs[0], output)
            ]
            _require_alike([parts[0], (rows, output)], "structures", structures)
    joined = []
    columns = zip(*filter(None, leaves), strict=True)
    for column, dim in zip(columns, stock_vmap.dims_of_outputs(out_dims, spec), strict=True):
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


def _require_alike(parts: Sequence[Part], what: str, found: Sequence[Any]) -> None:
    for (rows, _), other in zip(parts, found, strict=True):
        if other != found[0]:
            (first, one), (second, another) = sorted([(parts[0][0][0], found[0]), (rows[0], other)])
            raise RuntimeError(
                f"vmap: the function returned different {what}: {one} for slice {first}, but "
                f"{another} for slice {second}. They cannot be stacked: pad them, or return a mask."
            )
