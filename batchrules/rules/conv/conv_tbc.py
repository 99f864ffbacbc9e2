"""The convolution over (time, batch, channel) tensors."""

import torch.nn.functional as F
from torch import Tensor

from batchrules.authoring import Family, ask, aten

family = Family("conv_tbc")


@family.rewrite(aten.conv_tbc)
def conv_tbc(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """One product for all taps. The op's own backward adds into gradients that are not batched."""
    if not ask.under_vmap() or x.dim() != 3 or weight.dim() != 3:
        return NotImplemented
    if not weight.size(0) or bias.shape != weight.shape[2:] or bias.dtype != x.dtype:
        return NotImplemented
    products = (x @ weight.transpose(0, 1).flatten(1)).unflatten(2, weight.shape[::2])
    padded = F.pad(products, (0, 0) * 3 + (padding, padding))
    steps = padded.size(0) - weight.size(0) + 1
    return sum((tap.narrow(0, t, steps) for t, tap in enumerate(padded.unbind(2))), bias)
