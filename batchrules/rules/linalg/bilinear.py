"""``Bilinear``. It and its derivatives are all ``_trilinear``: a sum over a product of three."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, ask, aten

family = Family("bilinear")

# The batch is one more dim of the product, before all of the op's own.
_BATCH = 0
# On the CPU, a partial product of up to this many elements is not worth the kernel's loop to avoid.
_SMALL = 2**22

family.composite(aten.bilinear)


@family.rule(aten._trilinear)
def trilinear(
    a: Batched,
    b: Batched,
    c: Batched,
    absent_from_a: list[int],
    absent_from_b: list[int],
    absent_from_c: list[int],
    summed: list[int],
    unroll_dim: int,
) -> Batched:
    """Two contractions, unless their partial product is large. The kernel forms that in parts."""
    rank = a.ndim + len(absent_from_a)
    tensors = [x.value if x.is_shared else x.move() for x in (a, b, c)]
    absent = [
        [_BATCH] * x.is_shared + _after_batch(dims, rank)
        for x, dims in ((a, absent_from_a), (b, absent_from_b), (c, absent_from_c))
    ]
    summed = _after_batch(summed, rank)
    factors = [_Factor(x, _others(dims, rank)) for x, dims in zip(tensors, absent, strict=True)]
    result = _contract(factors, _others(summed, rank))
    if result is None:
        result = aten._trilinear(*tensors, *absent, summed, unroll_dim + 1)
    return Batched(result).contiguous()


class _Factor(NamedTuple):
    tensor: Tensor
    dims: list[int]


def _contract(factors: Sequence[_Factor], kept: list[int]) -> Tensor | None:
    """Two contractions, in the order that writes least; None if the partial product is large."""
    sizes = {dim: size for x in factors for dim, size in zip(x.dims, x.tensor.shape, strict=True)}
    if not sizes.keys() >= set(kept) or len({x.tensor.dtype for x in factors}) > 1:
        return None

    def count(dims: list[int]) -> int:
        return math.prod(sizes[dim] for dim in dims)

    def partial_dims(a: _Factor, b: _Factor, c: _Factor) -> list[int]:
        return sorted({*a.dims, *b.dims} & {*c.dims, *kept})

    def copied(dims: list[int], partner: list[int], third: list[int]) -> int:
        """A matmul copies a tensor in which dims of the same role are not adjacent."""
        roles = [(dim in partner, dim in third) for dim in dims if sizes[dim] != 1]
        return count(dims) if len(list(itertools.groupby(roles))) > len(set(roles)) else 0

    def written(order: Sequence[_Factor]) -> int:
        (a, b, c), between = (x.dims for x in order), partial_dims(*order)
        steps = (a, b, between), (b, a, between), (c, between, kept), (kept, between, c)
        return count(between) + sum(itertools.starmap(copied, steps))

    a, b, c = min(([*factors[i:], *factors[:i]] for i in range(3)), key=written)
    between = partial_dims(a, b, c)
    limits = _SMALL if a.tensor.is_cpu else 0, count(kept), *(x.tensor.numel() for x in factors)
    if ask.has_values(a.tensor) and count(between) > max(limits):
        return None
    return _product(_product(a, b, between), c, kept).tensor


def _product(a: _Factor, b: _Factor, kept: list[int]) -> _Factor:
    """einsum lays out the first factor's own dims before the second's."""
    own = [dim for dim in kept if (dim in a.dims) != (dim in b.dims)]
    first, second = (b, a) if own and own[-1] in a.dims else (a, b)
    return _Factor(torch.einsum(*first, *second, kept), kept)


def _after_batch(dims: list[int], rank: int) -> list[int]:
    return [dim + 1 if dim >= 0 else dim + rank + 1 for dim in dims]


def _others(dims: list[int], rank: int) -> list[int]:
    return [dim for dim in range(rank + 1) if dim not in dims]
