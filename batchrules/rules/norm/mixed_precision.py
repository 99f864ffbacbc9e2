"""Normalisation of half-precision activations with float32 parameters, as autocast makes them.

The kernels compute in float32 and return the activations' dtype. PyTorch's rules apply the
parameters in an op of their own, which gives float32 forward and raises backward.
"""

from typing import Any

import torch
from torch import Tensor

from batchrules.authoring import Family, OpOverload, ask, aten, named_arguments, only

family = Family("mixed_precision")

_ACTIVATIONS = ("input", "grad_out", "grad_output")
_PARAMETERS = ("weight", "bias", "running_mean")


@family.rewrite(
    aten.layer_norm,
    aten.group_norm,
    aten.batch_norm,
    aten.instance_norm,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
    aten.native_group_norm,
    aten.native_group_norm_backward,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten.native_batch_norm_backward,
    aten.cudnn_batch_norm_backward,
    with_op=True,
    when=only.dtype(0, torch.float16, torch.bfloat16),
)
def in_float32(op: OpOverload, first: Tensor, *args: Any) -> Any:
    if not ask.under_vmap() or ask.is_constant(first, *(x for x in args if isinstance(x, Tensor))):
        return NotImplemented
    named = named_arguments(op, first, *args)
    parameters = (named.get(name) for name in _PARAMETERS)
    if not any(p is not None and p.dtype == torch.float32 for p in parameters):
        return NotImplemented
    result = op(*(x.float() if name in _ACTIVATIONS else x for name, x in named.items()))
    if isinstance(result, Tensor):
        return result.to(first.dtype)
    activations, *rest = result
    return None if activations is None else activations.to(first.dtype), *rest
