"""The convolution over (time, batch, channel) tensors, as an ordinary one.

The op has no tangent, and its own backward adds into gradients that are not batched.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Family, ask, aten, gradients, map_tensors

family = Family("conv_tbc")

# The copy of the cotangent for each tap may take this many times the memory of the input.
_MOST_GROWTH = 4


@family.rewrite(aten.conv_tbc)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    if not (_is_beyond_kernel(x, weight, bias) and _is_well_formed(x, weight, bias, padding)):
        return NotImplemented
    taps, inputs, outputs = weight.shape
    if taps * outputs > inputs or x.dtype.itemsize < 4:
        return _by_conv1d(x, weight, bias, padding)
    # Each tap's term is smaller than the copies that would put the channels first.
    terms = (x @ weight.transpose(0, 1).flatten(1)).unflatten(-1, (taps, outputs))
    padded = F.pad(terms, (0, 0, 0, 0, 0, 0, padding, padding))
    steps = padded.size(0) - taps + 1
    return sum((padded[tap : tap + steps, :, tap] for tap in range(taps)), bias).contiguous()


@family.rewrite(aten.conv_tbc_backward)
def conv_tbc_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, padding: int
) -> tuple[Tensor | None, ...]:
    if not (_is_beyond_kernel(grad, x, weight, bias) and _is_well_formed(x, weight, bias, padding)):
        return NotImplemented
    taps, inputs, outputs = weight.shape
    shape = x.size(0) + 2 * padding - taps + 1, x.size(1), outputs
    if grad.shape != shape or grad.dtype != x.dtype or taps * outputs > _MOST_GROWTH * inputs:
        found = gradients(_by_conv1d, (x, weight, bias, padding), grad, (True, True, True, False))
        return map_tensors(Tensor.contiguous, found[:3])
    # A row for each step of the input: the gradients of the outputs that its taps reach.
    padded = F.pad(grad, (0, 0, 0, 0, taps - 1 - padding, taps - 1 - padding))
    shifted = [padded.narrow(0, tap, x.size(0)) for tap in reversed(range(taps))]
    reached = torch.cat(shifted, -1).flatten(0, 1)
    of_x = reached @ weight.transpose(1, 2).flatten(0, 1).conj()
    of_weight = (x.flatten(0, 1).mH @ reached).view(inputs, taps, outputs).transpose(0, 1)
    return of_x.view(x.shape), of_weight.contiguous(), grad.sum((0, 1))


def _by_conv1d(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    signals = x.permute(1, 2, 0)
    if padding < 0:
        signals, padding = F.pad(signals, (padding, padding)), 0
    out = F.conv1d(signals, weight.permute(2, 1, 0), bias, padding=padding)
    return out.permute(2, 0, 1).contiguous()


def _is_beyond_kernel(*tensors: Tensor) -> bool:
    return any(map(ask.batch_levels, tensors)) or ask.has_tangent(*tensors)


def _is_well_formed(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> bool:
    """Anything else is left to PyTorch, to refuse or to answer with an empty result."""
    return (
        x.dim() == weight.dim() == 3
        and 0 not in (*x.shape, *weight.shape)
        and (x.size(2), *bias.shape) == weight.shape[1:]
        and (x.is_floating_point() or x.is_complex())
        and x.dtype == weight.dtype == bias.dtype
        and x.size(0) + 2 * padding >= weight.size(0)
    )
