"""Ops that are spelt in other ops, which keep their operands factored.

Each function takes the op's own arguments, tensors and all, and may raise ``Unfit``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules._torch.dispatcher import OpOverload
from batchrules.core.ops import aten, overloads
from batchrules.factored import memory
from batchrules.factored.ops.table import require
from batchrules.factored.view import wrap_dim

FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {}


def _respells(*ops: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def _foreach(single: Callable[..., Tensor], writes: bool) -> Callable[..., Any]:
    def function(tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
        require(not any(isinstance(arg, Tensor) and arg.dim() for arg in args))
        columns = [arg if isinstance(arg, list) else [arg] * len(tensors) for arg in args]
        require(all(len(column) == len(tensors) for column in columns))
        results = [single(*row, **kwargs) for row in zip(tensors, *columns, strict=True)]
        return None if writes else results

    return function


for _name in ("abs", "add", "div", "mul", "neg", "pow", "sub", "copy", "zero"):
    for _method in {_name + "_", _name} - {"copy", "zero"}:
        _ops = (op for op in overloads(f"aten::_foreach_{_method}") if "And" not in str(op))
        _respells(*_ops)(_foreach(getattr(Tensor, _method), writes=_method != _name))


@_respells(aten._foreach_norm.Scalar)
def norms(tensors: Sequence[Tensor], order: Any = 2, dtype: Any = None) -> list[Tensor]:
    require(order == 2)
    return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]


def _renorm_scale(x: Tensor, order: Any, dim: int, most: Any) -> Tensor:
    require(order == 2 and x.dim() > 1 and type(most) in (int, float) and most >= 0)
    others = [other for other in range(x.dim()) if other != wrap_dim(dim, x.dim())]
    dtype = torch.promote_types(x.dtype, torch.float32)
    lengths = torch.linalg.vector_norm(x, 2, others, keepdim=True, dtype=dtype)
    return torch.where(lengths > most, most / (lengths + 1e-7), 1).to(x.dtype)


@_respells(aten.renorm.default)
def renorm(x: Tensor, *options: Any) -> Tensor:
    return (x * _renorm_scale(x, *options)).contiguous()


@_respells(aten.renorm_.default)
def renorm_(x: Tensor, *options: Any) -> Tensor:
    return x.mul_(_renorm_scale(x, *options))


@_respells(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    return _reordered(x, dims, lambda numbers: numbers.flip(0))


@_respells(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    require(len(shifts) == 1)
    return _reordered(x, dims, lambda numbers: numbers.roll(shifts[0]))


def _reordered(x: Tensor, dims: Sequence[int], reorder: Callable[[Tensor], Tensor]) -> Tensor:
    require(len(dims) == 1 and x.is_contiguous())
    dim = wrap_dim(dims[0], x.dim())
    return x.index_select(dim, reorder(torch.arange(x.size(dim), device=x.device)))


@_respells(aten.index_add.default)
def index_add(total: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    require(not memory.is_hollow(total))
    return index_add_(total.clone(memory_format=torch.contiguous_format), *args, **kwargs)


@_respells(aten.index_add_.default)
def index_add_(total: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    """A sum of gradients for each user or class."""
    require(not memory.is_hollow(total) and total.dtype == source.dtype and dim == 0)
    require(total.dim() > 1 and index.dim() == 1 and source.numel())
    require(source.shape == (len(index), *total.shape[1:]) and total.device == source.device)
    require(
        index.dtype in (torch.int32, torch.int64) and 0 <= index.min() <= index.max() < len(total)
    )
    for row in index.unique().tolist():
        total[row].add_(source[index == row].sum(0), alpha=alpha)
    return total


@_respells(aten._euclidean_dist.default)
def distances(a: Tensor, b: Tensor) -> Tensor:
    """From inner products in float64, which has the digits that close gradients cancel."""
    require(a.dtype == b.dtype and a.dim() > 1 and b.dim() > 1 and a.size(-1) == b.size(-1))
    wide, other = a.double(), b.double()
    squares = wide.square().sum(-1)[..., None] + other.square().sum(-1)[..., None, :]
    return squares.sub_(wide @ other.mT, alpha=2).clamp_(min=0).sqrt_().to(a.dtype)


@_respells(aten._cdist_forward.default)
def cdist(a: Tensor, b: Tensor, order: float, compute_mode: int | None) -> Tensor:
    require(order == 2 and a.dtype == b.dtype and a.dim() == b.dim() == 2 and len(a))
    require(a.size(1) == b.size(1) and a.dtype in (torch.float32, torch.float64))
    if a.dtype == torch.float32:
        return distances(a, b)
    return torch.stack([(b - row).norm(dim=1) for row in a])


@_respells(aten._pdist_forward.default)
def pdist(x: Tensor, order: float = 2) -> Tensor:
    table = cdist(x, x, order, None)
    return table[tuple(torch.triu_indices(len(x), len(x), 1, device=x.device))]


@_respells(aten.dist.default)
def dist(a: Tensor, b: Tensor, order: Any = 2) -> Tensor:
    return torch.linalg.vector_norm(a - b, order)


@_respells(aten.mse_loss.default)
def mse_loss(a: Tensor, b: Tensor, reduction: int = 1) -> Tensor:
    require(reduction and a.dtype == b.dtype)
    squares = (a - b).square()
    return squares.mean() if reduction == 1 else squares.sum()


def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """PyTorch's definition broadcasts first, and so copies a shared direction for each sample."""
    require(a.dtype == b.dtype and eps >= 0)
    a, b = a[(None,) * (b.dim() - a.dim())], b[(None,) * (a.dim() - b.dim())]
    dim = wrap_dim(dim, a.dim())
    require(all(m == n or 1 in (m, n) for m, n in zip(a.shape, b.shape, strict=True)))
    require(a.size(dim) == b.size(dim))
    units = (F.normalize(x, dim=dim, eps=eps).movedim(dim, -1) for x in (a, b))
    return torch.einsum("...k,...k->...", *units).contiguous()
