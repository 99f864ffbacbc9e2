"""``cov`` with weights that differ between slices."""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten, require

family = Family("covariance")


@family.rewrite(aten.cov)
def cov(x: Tensor, *, correction: int, fweights: Tensor | None, aweights: Tensor | None) -> Any:
    """The op branches on whether a degree of freedom is left, and slices may disagree on that."""
    given = [weights.flatten() for weights in (fweights, aweights) if weights is not None]
    if not any(map(ask.batch_levels, given)):
        return NotImplemented
    # On ones, the op checks the shapes and the dtypes.
    ones = aten.cov(_ones(x), correction=0, fweights=_ones(fweights), aweights=_ones(aweights))
    for weights in given:
        require(weights >= 0, "cov(): weights cannot be negative")
    weights = given[0] * given[1] if len(given) == 2 else given[0]
    total = weights.sum(0, keepdim=True)
    require(total != 0, "cov(): weights sum to zero, can't be normalized")

    lost = 1 if aweights is None else (weights * aweights).sum(0, keepdim=True) / total
    freedom = total - correction * lost
    rows = torch.atleast_2d(x)
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    products = centred @ (centred * weights).mH
    return (products / freedom.masked_fill(freedom <= 0, 0)).to(ones.dtype).squeeze()


def _ones(like: Tensor | None) -> Tensor | None:
    return None if like is None else torch.ones(like.shape, dtype=like.dtype, device=like.device)
