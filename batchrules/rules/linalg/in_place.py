"""``addmm_`` and its kin. They write straight into the batch."""

import torch
from torch.types import Number

from batchrules.authoring import Batched, Family, aten, merged_for_writing, refuse

family = Family("in_place")


@family.rule(aten.addmm_)
def addmm_(target: Batched, left: Batched, right: Batched, **scales: Number) -> None:
    if (target.ndim, left.ndim, right.ndim) != (2, 2, 2):
        return refuse(aten.addmm_, target, left, right, **scales)
    target.move().baddbmm_(left.expand(), right.expand(), **scales)


@family.rule(aten.addmv_)
def addmv_(target: Batched, matrix: Batched, vector: Batched, **scales: Number) -> None:
    if (target.ndim, matrix.ndim, vector.ndim) != (1, 2, 1):
        return refuse(aten.addmv_, target, matrix, vector, **scales)
    if matrix.is_shared:
        target.move().addmm_(vector.expand(), matrix.value.mT, **scales)
    else:
        target.move()[:, None].baddbmm_(vector.expand()[:, None], matrix.move().mT, **scales)


@family.rule(aten.addbmm_)
def addbmm_(target: Batched, left: Batched, right: Batched, **scales: Number) -> None:
    """A sum of products is one product, of the left factors side by side and the right stacked."""
    if (target.ndim, left.ndim, right.ndim) != (2, 3, 3) or left.shape[::2] != right.shape[:2]:
        return refuse(aten.addbmm_, target, left, right, **scales)
    wide, tall = left.move().transpose(1, 2).flatten(2), right.move().flatten(1, 2)
    wide, tall = (factor.expand(target.batch_size, -1, -1) for factor in (wide, tall))
    target.move().baddbmm_(wide, tall, **scales)


@family.rule(aten.baddbmm_)
def baddbmm_(target: Batched, left: Batched, right: Batched, **scales: Number) -> None:
    """The batch is more matrices; or more rows or columns, to spare a large shared factor."""
    if (target.ndim, left.ndim, right.ndim) != (3, 3, 3):
        return refuse(aten.baddbmm_, target, left, right, **scales)
    rows, inner, columns = *left.shape[1:], right.shape[2]
    if right.is_shared and rows < inner:
        dim, factors = 1, (left.merge(1), right.value)
    elif left.is_shared and columns < inner:
        dim, factors = 2, (left.value, right.merge(2))
    else:
        dim, factors = 0, (left.merge(), right.merge())
    with merged_for_writing(target, dim) as merged:
        aten.baddbmm_(merged, *factors, **scales)


@family.rule(aten.addr_)
def addr_(target: Batched, u: Batched, v: Batched, *, beta: Number, alpha: Number) -> None:
    if (u.ndim, v.ndim) != (1, 1) or target.shape != u.shape + v.shape:
        return refuse(aten.addr_, target, u, v, beta=beta, alpha=alpha)
    # The op's own checks of dtypes and scalars, before anything is written.
    empty = (torch.empty((0,) * x.ndim, dtype=x.dtype, device=x.device) for x in (target, u, v))
    aten.addr_(*empty, beta=beta, alpha=alpha)

    matrices, columns, rows = target.move(), u.move()[:, :, None], v.move()[:, None]
    if beta == 0:
        matrices.zero_()  # NaN too.
    elif beta != 1:
        matrices.mul_(beta)
    if target.dtype == torch.bool:
        matrices.add_(columns & rows, alpha=bool(alpha))
    else:
        matrices.addcmul_(columns, rows, value=alpha)
