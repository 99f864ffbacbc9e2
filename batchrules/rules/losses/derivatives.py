"""Forward mode over the backward of a loss, as in Hessian-vector products.

PyTorch has no tangent for some of these kernels. Its formula for the others divides in place a
term that may be an immutable zero, as it is whenever the target has no tangent.
"""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, ask, aten, only

family = Family("derivatives")

_MEAN = 1


def _has_tangent(grad: Tensor, x: Tensor, y: Tensor, *_: Any) -> bool:
    return ask.has_tangent(grad, x, y)


@family.rewrite(aten.mse_loss_backward.default, when=only.forward_mode & _has_tangent)
def mse_loss_backward(grad: Tensor, x: Tensor, y: Tensor, reduction: int) -> Tensor:
    return _weighted(2 * (x - y), grad, x, reduction)


@family.rewrite(aten.huber_loss_backward.default, when=only.forward_mode & _has_tangent)
def huber_loss_backward(grad: Tensor, x: Tensor, y: Tensor, reduction: int, delta: float) -> Tensor:
    error = x - y
    return _weighted(
        torch.where(error.abs() < delta, error, delta * _sign(error)), grad, x, reduction
    )


@family.rewrite(aten.smooth_l1_loss_backward.default, when=only.forward_mode & _has_tangent)
def smooth_l1_loss_backward(
    grad: Tensor, x: Tensor, y: Tensor, reduction: int, beta: float
) -> Tensor:
    error = x - y
    slopes = torch.where(error.abs() < beta, error / (beta or 1), _sign(error))
    return _weighted(slopes, grad, x, reduction)


def _sign(error: Tensor) -> Tensor:
    """A NaN stays one, as in the kernels."""
    return torch.where(error.isnan(), error, error.sign())


def _weighted(slopes: Tensor, grad: Tensor, x: Tensor, reduction: int) -> Tensor:
    terms = slopes * grad
    return (terms / x.numel() if reduction == _MEAN else terms).to(x.dtype)
