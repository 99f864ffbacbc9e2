"""CPU stand-ins for cuDNN's and MIOpen's batch norm, which always train and take dense input."""

import torch

from batchrules.authoring import aten
from tools.stand_ins import stand_ins


def vendor_batch_norm():
    return stand_ins(
        cudnn_batch_norm=lambda *args: (*_forward(*args), torch.empty(0, dtype=torch.uint8)),
        cudnn_batch_norm_backward=lambda *args: _backward(*args[:-1]),
        miopen_batch_norm=_forward,
        miopen_batch_norm_backward=_backward,
    )


def _forward(x, *args):
    _require_dense(x)
    return aten.native_batch_norm(x, *args)


def _backward(x, grad, weight, mean, variance, saved_mean, saved_rstd, eps):
    _require_dense(x)
    statistics = mean, variance, saved_mean, saved_rstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _require_dense(x):
    if not (x.is_contiguous() or (x.dim() > 3 and x.movedim(1, -1).is_contiguous())):
        raise RuntimeError("the kernel needs a dense input")
