"""Group normalisation on the CPU, in its fused kernels.

PyTorch's rules apply the weight in passes of their own, and under ``grad`` its backward is a dozen
elementwise ops. But groups are independent, so all images of all slices can be the channels of one
image: each then has its own weight, and gets its own gradient of it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Batched, Family, ask, aten, gradients, only, with_backward
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("group_norm")


@family.rule(
    aten.native_group_norm.default,
    replaces="is slower: it applies the weight in passes of its own",
    when=only.large(WORTH_PYTHON),
)
def group_norm(x: Batched, weight: Batched | None, bias: Batched | None, *options: Any) -> Any:
    images, channels, pixels, groups, eps = options
    if x.is_shared or not _fits(x, weight, bias, images, channels, pixels, groups):
        return NotImplemented
    count = x.batch_size * images
    out, mean, rstd = aten.native_group_norm.default(
        *(_as_channels(x), _per_image(weight, images), _per_image(bias, images)),
        *(1, count * channels, pixels, count * groups, eps),
    )
    statistics = (Batched(s.view(x.batch_size, images, groups)) for s in (mean, rstd))
    return Batched(out.view(x.batch_size, *x.shape)), *statistics


@family.rule(
    aten.native_group_norm_backward.default,
    replaces="is slower: it applies the weight in passes of its own",
    when=only.large(WORTH_PYTHON),
)
def group_norm_backward(
    grad: Batched, x: Batched, mean: Batched, rstd: Batched, weight: Batched | None, *options: Any
) -> Any:
    images, channels, pixels, groups, output_mask = options
    if x.is_shared or not _fits(x, weight, None, images, channels, pixels, groups):
        return NotImplemented
    if weight is None and any(output_mask[1:]):
        return NotImplemented
    count = x.batch_size * images
    x_grad, *per_image = aten.native_group_norm_backward.default(
        *(_as_channels(grad), _as_channels(x)),
        *(statistic.expand().flatten()[None].contiguous() for statistic in (mean, rstd)),
        *(_per_image(weight, images), 1, count * channels, pixels, count * groups, output_mask),
    )
    return (
        Batched(x_grad.view(x.batch_size, *x.shape)) if output_mask[0] else None,
        *(
            Batched(g.view(x.batch_size, images, channels).sum(1)) if wanted else None
            for g, wanted in zip(per_image, output_mask[1:], strict=True)
        ),
    )


@family.rewrite(aten.group_norm.default, when=only.innermost("Grad") & only.large(WORTH_PYTHON))
def keep_the_fused_backward(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, _cudnn: bool
) -> Tensor:
    """``grad`` asks for a backward that can be differentiated, although nothing will."""
    if weight is None or bias is None or x.dim() < 2 or not ask.batch_levels(x):
        return NotImplemented
    sizes = x.size(0), x.size(1), math.prod(x.shape[2:]), groups
    if (
        not any(map(ask.is_differentiated, (x, weight, bias)))
        or ask.beyond_one_reverse_pass()
        or not ask.allows_reverse_only_function()
        or not _fits(x, weight, bias, *sizes)
    ):
        return NotImplemented

    def forward(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        return aten.native_group_norm.default(x, weight, bias, *sizes, eps)

    def backward(wanted: Any, grad: Tensor, *saved: Tensor) -> Any:
        mean, rstd, x, weight, bias = saved
        if ask.backward_is_differentiated(x) or ask.plain_autograd_records(grad, x, weight):
            return gradients(lambda *args: forward(*args)[0], (x, weight, bias), grad, wanted)
        return aten.native_group_norm_backward.default(grad, x, mean, rstd, weight, *sizes, wanted)

    return with_backward(forward, backward, x.contiguous(), weight, bias)


def _fits(x: Batched | Tensor, weight: Any, bias: Any, *sizes: int) -> bool:
    """Whether the call is valid, not empty, on the CPU, and in one full-precision dtype."""
    images, channels, pixels, groups = sizes
    parameters = [p for p in (weight, bias) if p is not None]
    return (
        x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.float64)
        and all(p.dtype == x.dtype and p.shape == (channels,) for p in parameters)
        and x.shape[:2] == (images, channels)
        and math.prod(x.shape) == images * channels * pixels > 0
        and groups > 0
        and channels % groups == 0
    )


def _as_channels(x: Batched) -> Tensor:
    channels, pixels = x.batch_size * x.shape[0] * x.shape[1], math.prod(x.shape[2:])
    return x.expand().contiguous().view(1, channels, pixels)


def _per_image(parameter: Batched | None, images: int) -> Tensor | None:
    if parameter is None:
        return None
    return parameter.expand(ndim=2).expand(-1, images, -1).flatten().contiguous()
