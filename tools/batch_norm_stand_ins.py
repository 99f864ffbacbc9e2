"""CPU stand-ins for the batch norm kernels that only a GPU has."""

import torch

from batchrules.authoring import aten
from tools.stand_ins import demand, stand_ins


def vendor_batch_norm():
    """cuDNN's and MIOpen's, which always train and take dense input."""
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
    demand(x.is_contiguous() or (x.dim() > 3 and _has_channels_last(x)), "a dense input")


def _has_channels_last(x):
    return x.movedim(1, -1).is_contiguous()


def synchronized_batch_norm():
    """The steps of ``nn.SyncBatchNorm``."""
    return stand_ins(
        batch_norm_stats=_statistics,
        batch_norm_gather_stats_with_counts=_pooled_statistics,
        batch_norm_elemt=_normalized,
        batch_norm_backward_reduce=_channel_sums,
        batch_norm_backward_elemt=_input_gradient,
    )


def _statistics(x, eps):
    variance, mean = torch.var_mean(x, _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _pooled_statistics(_x, means, rstds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    squares = counts @ (rstds**-2 - eps + (means - mean) ** 2)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(squares / (total - 1), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalized(x, weight, bias, mean, rstd, _eps):
    weight, bias, mean, rstd = _per_channel(x, weight, bias, mean, rstd)
    return (x - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)


def _channel_sums(grad, x, mean, rstd, weight, *wanted):
    demand(grad.shape == x.shape, "a cotangent of the input's shape")
    demand(weight is not None or not any(wanted[1:]), "a weight")
    centred = x - _per_channel(x, mean, rstd, weight)[0]
    sums, moments = grad.sum(_other_dims(x)), (grad * centred).sum(_other_dims(x))
    results = zip((sums, moments, moments * rstd, sums.clone()), (wanted[0], *wanted), strict=True)
    return tuple(result if is_wanted else None for result, is_wanted in results)


def _input_gradient(grad, x, *rest):
    *vectors, counts = rest
    demand(counts.dtype == torch.int32 and counts.is_contiguous(), "dense int32 counts")
    if grad.dim() != 3 and _has_channels_last(grad):  # This kernel takes bare pointers.
        demand(_has_channels_last(x), "an input in the cotangent's layout")
        demand(all(v is None or v.is_contiguous() for v in vectors), "dense vectors")
    mean, rstd, weight, sums, moments = _per_channel(x, *vectors)
    shift = (sums + (x - mean) * rstd**2 * moments) / counts.sum()
    return (grad - shift) * rstd * (1 if weight is None else weight)


def _per_channel(x, *vectors):
    demand(all(v is None or v.shape == x.shape[1:2] for v in vectors), "one entry a channel")
    return [v if v is None else v.view(-1, *[1] * (x.dim() - 2)) for v in vectors]


def _other_dims(x):
    return [0, *range(2, x.dim())]
