"""Blanking out a triangle, or filling the diagonal, in place."""

from torch.types import Number

from batchrules.authoring import Batched, Family, aten, refuse

family = Family("in_place")

family.takes_leading_dims(aten.tril_, aten.triu_, ndim=2)


@family.rule(aten.fill_diagonal_)
def fill_diagonal_(x: Batched, value: Number, wrap: bool) -> None:
    if x.ndim < 2 or (x.ndim > 2 and any(size != x.shape[0] for size in x.shape)):
        return refuse(aten.fill_diagonal_, x, value, wrap)
    diagonal = x.move()
    if wrap and x.ndim == 2:  # The diagonal starts anew after a gap of one row.
        height, period = x.shape[0], x.shape[1] + 1
        whole = height - height % period
        blocks = diagonal[:, :whole].unflatten(1, (height // period, period))
        blocks.diagonal(dim1=-2, dim2=-1).fill_(value)
        diagonal = diagonal[:, whole:]
    while diagonal.dim() > 2:
        diagonal = diagonal.diagonal(dim1=-2, dim2=-1)
    diagonal.fill_(value)
