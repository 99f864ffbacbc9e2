"""The gradient of a convolution's input where that has few channels, as an image does.

oneDNN works on whole blocks of channels. One matrix product gives the gradient of every patch, and
a C++ kernel adds those up. ``python -m tools.benchmark --picks`` is the sweep behind the choice.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from batchrules import native
from batchrules.authoring import Batched, Family, aten, only, per_sample
from batchrules.rules.conv.convolution import Window, patches_of
from batchrules.rules.sizes import WORTH_PYTHON

family = Family("convolution")

# The patches may take this many times the memory of the cotangent.
_MOST_GROWTH = 4


@family.rule(
    aten.convolution_backward.default,
    replaces="is slower at the gradient of an input with few channels",
    when=native.BUILT
    & only.cpu("input")
    & only.batched("grad_output")
    & only.shared("weight")
    & only.dtype("weight", torch.float32)  # oneDNN serves no float64.
    & only.large(WORTH_PYTHON, "grad_output")
    & (only.size("weight", 1, 1) | only.size("weight", 1, 2) | only.size("weight", 1, 3)),
)
def image_gradient(grad: Batched, x: Batched, weight: Batched, *options: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    if not wanted[0] or transposed or groups != 1 or not grad.ndim == x.ndim == weight.ndim > 2:
        return NotImplemented
    window = Window.of(weight, stride, padding, dilation)
    patches = math.prod(weight.shape[1:])
    if not (
        native.serves_directly(grad.value, x.value, weight.value)
        and weight.shape[1] < patches <= _MOST_GROWTH * weight.shape[0]
        and _fit(grad, x, weight, window)
    ):
        return NotImplemented
    others = (None,) * 3
    if any(wanted[1:]):
        rest = *options[:-1], [False, *wanted[1:]]
        others = per_sample(aten.convolution_backward, grad, x, weight, *rest)
    return Batched(_by_patches(grad.move(), x.shape, weight.value, window)), *others[1:]


def _by_patches(grad: Tensor, shape: torch.Size, weight: Tensor, window: Window) -> Tensor:
    batch, images, _, *places = grad.shape
    axes = len(places)
    by_image = grad.flatten(3).flatten(0, 1)
    patches = torch.bmm(weight.flatten(1).T.expand(len(by_image), -1, -1), by_image)
    values = patches.view(batch * images, *weight.shape[1:], *places)
    values = values.permute(0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
    padded = [side + 2 * margin for side, margin in zip(shape[2:], window.padding, strict=True)]
    total = native.windows.summed(
        values, (batch * images, shape[1], *padded), lambda x: patches_of(x, window)
    )
    for axis, (side, margin) in enumerate(zip(shape[2:], window.padding, strict=True)):
        total = total.narrow(2 + axis, margin, side)
    return total.contiguous().view(batch, *shape)


def _fit(grad: Batched, x: Batched, weight: Batched, window: Window) -> bool:
    """Whether these are the sizes of a convolution, in the usual layout. ATen takes the rest."""
    return (
        window.fits(x, weight)
        and grad.shape == (x.shape[0], weight.shape[0], *window.places(x.shape[2:]))
        and x.move()[0].is_contiguous()
        and weight.value.is_contiguous()
    )
