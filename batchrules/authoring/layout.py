"""Giving a result the layout that it has in eager, so that the same views work on it."""

from torch import Tensor


def laid_out_like(model: Tensor, result: Tensor) -> Tensor:
    """``result``, dense, and with its dims in memory in the order of ``model``'s.

    It is copied only if need be. A ``model`` whose order is unknown counts as contiguous.
    """
    strides = model.stride()
    if not all(isinstance(stride, int) and stride for stride in strides):
        return result.contiguous()
    order = sorted(range(model.dim()), key=lambda dim: -strides[dim])
    back = sorted(range(model.dim()), key=order.__getitem__)
    if order == sorted(order):
        return result.contiguous()
    return result.permute(order).contiguous().permute(back)
