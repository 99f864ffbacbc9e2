"""Layer normalisation, whose kernels take one weight and sum its gradient over all rows.

PyTorch's rules allocate a tensor of the input's size for each step around the kernel. These
reuse one, which is faster on the CPU, wherever nothing else needs to see the steps.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, OpOverload, ask, aten, only
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("layer_norm")

# They save only allocations, which on smaller inputs are cheap.
_IS_LARGE = only.large(4 * WORTH_PYTHON)
# In the C++ kernel each row ends in two sums across the lanes.
_NARROWEST = 8

# What RMSNorm records on a GPU.
family.decomposes(aten._fused_rms_norm_backward)


@family.rule(
    aten.native_layer_norm,
    replaces="is slower: it allocates a tensor for each step around the kernel",
    with_op=True,
    when=only.batched("weight") & _IS_LARGE,
)
def layer_norm(
    op: OpOverload,
    x: Batched,
    shape: Sequence[int],
    weight: Batched,
    bias: Batched | None,
    eps: float,
) -> Any:
    if not _can_reuse(x, shape, weight, bias):
        return NotImplemented
    out, mean, rstd = op(x.move(), shape, None, None, eps)
    out.mul_(weight.move(ndim=x.ndim))
    if bias is not None:
        out.add_(bias.move(ndim=x.ndim))
    return Batched(out), Batched(mean), Batched(rstd)


@family.rule(
    aten.native_layer_norm_backward,
    replaces="is slower: it allocates a tensor for each step around the kernel",
    when=only.batched("weight") & _IS_LARGE,
)
def layer_norm_backward(
    grad: Batched,
    x: Batched,
    shape: Sequence[int],
    mean: Batched,
    rstd: Batched,
    weight: Batched | None,
    bias: Batched | None,
    output_mask: Sequence[bool],
) -> Any:
    if weight is None or not _can_reuse(x, shape, weight, bias) or ask.records_grad(grad.value):
        return NotImplemented

    def over_rows(terms: Tensor) -> Batched:
        rows = x.shape[: x.ndim - len(shape)]
        return Batched(terms.reshape(x.batch_size, math.prod(rows), *shape).sum(1))

    x_grad = weight_grad = bias_grad = scratch = None
    if output_mask[1]:
        scratch = (x.move() - mean.move()).mul_(rstd.move()).mul_(grad.move())
        weight_grad = over_rows(scratch)
    if output_mask[2] and bias is not None:
        bias_grad = over_rows(grad.expand())
    if output_mask[0]:
        if not weight.is_shared:
            scaled = grad.expand().clone() if scratch is None else scratch.copy_(grad.move())
            grad, weight = Batched(scaled.mul_(weight.move(ndim=x.ndim))), None
        del scratch
        x_grad = _input_grad(grad, x, shape, mean, rstd, weight)
    return x_grad, weight_grad, bias_grad


@family.rule(
    aten.native_layer_norm_backward,
    replaces="is several times slower at each slice's gradient of the weight on the CPU",
    when=native.BUILT & only.cpu("input") & only.large(2 * WORTH_PYTHON),
)
def backward_in_one_pass(
    grad: Batched,
    x: Batched,
    shape: Sequence[int],
    mean: Batched,
    rstd: Batched,
    weight: Batched | None,
    bias: Batched | None,
    output_mask: Sequence[bool],
) -> Any:
    if weight is None or not output_mask[1] or x.batch_size < torch.get_num_threads():
        return NotImplemented
    values = (t.value for t in (grad, x, mean, rstd, weight))
    if (grad.is_shared and x.is_shared) or not native.serves_directly(*values):
        return NotImplemented
    whole, width = x.shape, math.prod(shape)
    if not (_fits(x, shape, weight, bias) and grad.shape == whole and width >= _NARROWEST):
        return NotImplemented
    rows = whole.numel() // width
    if not (rows and mean.shape.numel() == rstd.shape.numel() == rows):
        return NotImplemented
    grads, inputs = (t.move().reshape(-1, rows, width) for t in (grad, x))
    means, scales = (t.move().reshape(-1, rows) for t in (mean, rstd))
    weights = weight.move().reshape(-1, width)
    found = native.norms.layer_norm_backward(grads, inputs, means, scales, weights, output_mask[0])
    wanted = *output_mask[:2], output_mask[2] and bias is not None
    return tuple(
        Batched(gradient.view(x.batch_size, *sizes)) if need else None
        for gradient, sizes, need in zip(found, (whole, shape, shape), wanted, strict=True)
    )


def _input_grad(
    grad: Batched,
    x: Batched,
    shape: Sequence[int],
    mean: Batched,
    rstd: Batched,
    shared_weight: Batched | None,
) -> Batched:
    dense_grad, dense_x, *statistics = (t.expand().contiguous() for t in (grad, x, mean, rstd))
    weight = None if shared_weight is None else shared_weight.value.contiguous()
    backward, only_x = aten.native_layer_norm_backward.default, [True, False, False]
    return Batched(backward(dense_grad, dense_x, shape, *statistics, weight, None, only_x)[0])


def _fits(x: Batched, shape: Sequence[int], *parameters: Batched | None) -> bool:
    last = x.shape[-len(shape) :]
    return (
        len(shape) > 0
        and list(last) == list(shape)
        and all(p is None or (p.dtype == x.dtype and p.shape == last) for p in parameters)
    )


def _can_reuse(x: Batched, shape: Sequence[int], weight: Batched, bias: Batched | None) -> bool:
    """Whether the call is valid, and a result of the input's size and dtype may be overwritten."""
    parameters = [weight] if bias is None else [weight, bias]
    return (
        not x.is_shared
        and x.value.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and _fits(x, shape, weight, bias)
        and not ask.transforms()
        and not ask.records_grad(x.value, *(p.value for p in parameters))
    )
