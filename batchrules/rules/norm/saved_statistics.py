"""Derivatives of a normalisation's weight gradient, as in ``jacrev(jacrev(f))`` and meta-learning.

PyTorch's rules form that gradient from the mean and deviation that the forward pass saved. Those
are constants to autograd, so its derivative by the input is silently wrong. Here they are tied to
the input again.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from batchrules.authoring import Batched, Family, ask, aten, only, per_sample
from batchrules.rules.norm.standardize import standardize

family = Family("saved_statistics")

_MAY_BE_DIFFERENTIATED = only.requires_grad("input") | only.under("Jvp")


@family.rule(
    aten.native_layer_norm_backward,
    replaces="takes the saved statistics for constants in the derivative of the weight's gradient",
    when=_MAY_BE_DIFFERENTIATED,
)
def layer_norm_backward(*args: Any) -> Any:
    _, x, _, _, _, weight, _, output_mask = args
    if not _is_differentiated(x, weight, output_mask):
        return NotImplemented
    return per_sample(_layer_norm_backward, *args)


@family.rule(
    aten.native_batch_norm_backward,
    replaces="takes the saved statistics for constants in the derivative of the weight's gradient",
    when=only.equal("train", True) & _MAY_BE_DIFFERENTIATED,
)
def batch_norm_backward(*args: Any) -> Any:
    _, x, weight, *_, training, _, output_mask = args
    if not training or not _is_differentiated(x, weight, output_mask):
        return NotImplemented
    return per_sample(_batch_norm_backward, *args)


@family.rule(
    aten.cudnn_batch_norm_backward,
    aten.miopen_batch_norm_backward,
    replaces="takes the saved statistics for constants in the derivative of the weight's gradient",
)
def vendor_batch_norm_backward(x: Batched, grad: Batched, weight: Batched, *args: Any) -> Any:
    """These are for training alone."""
    *statistics, eps = args[:5]
    return batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _is_differentiated(x: Batched, weight: Batched | None, output_mask: Sequence[bool]) -> bool:
    if weight is None or not output_mask[1]:
        return False
    return ask.records_grad(x.value) or "Jvp" in ask.transforms()


def _layer_norm_backward(*args: Any) -> tuple[Tensor, ...]:
    grad, x, shape, _, rstd, weight, _, _ = args
    terms = grad * standardize(x, list(range(-len(shape), 0)), rstd=rstd)
    return _with_weight_grad(aten.native_layer_norm_backward, args, terms.sum_to_size(weight.shape))


def _batch_norm_backward(*args: Any) -> tuple[Tensor, ...]:
    grad, x, _, _, _, _, rstd, *_ = args
    dims = [0, *range(2, x.dim())]
    terms = grad * standardize(x, dims, rstd=rstd.view(x.size(1), *[1] * (x.dim() - 2)))
    return _with_weight_grad(aten.native_batch_norm_backward, args, terms.sum(dims))


def _with_weight_grad(op: Any, args: Sequence[Any], weight_grad: Tensor) -> tuple[Tensor, ...]:
    *operands, (for_x, _, for_bias) = args
    x_grad, _, bias_grad = op(*operands, [for_x, False, for_bias])
    return x_grad, weight_grad, bias_grad
