"""Normalisation of half-precision activations with float32 parameters, as autocast makes them.

The kernels compute in float32 and return the activations' dtype. PyTorch's rules apply the
parameters in an op of their own, which gives float32 forward and raises backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from batchrules._torch import layers
from batchrules._torch.dispatcher import OpOverload
from batchrules.core.batched import Batched
from batchrules.core.ops import aten
from batchrules.core.registry import rewrite_for_each
from batchrules.core.signature import signature
from batchrules.rules._orders import plain_autograd_records

_ACTIVATIONS = ("input", "grad_out", "grad_output")
_PARAMETERS = ("weight", "bias", "running_mean")


def _is_half(first: Tensor, *args: Any) -> bool:
    return first.dtype in (torch.float16, torch.bfloat16)


@rewrite_for_each(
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
    when=_is_half,
)
def in_float32(op: OpOverload, first: Tensor, *args: Any) -> Any:
    if not layers.under_vmap():
        return NotImplemented
    named = dict(zip(signature(op).names.values(), (first, *args), strict=True))
    parameters = (named.get(name) for name in _PARAMETERS)
    if not any(p is not None and p.dtype == torch.float32 for p in parameters):
        return NotImplemented
    if op is aten.native_layer_norm_backward.default and _only_cotangent_varies(first, *args):
        wants_input, *wanted = named["output_mask"]
        x_grad, *_ = _widened(op, named | {"output_mask": [wants_input, False, False]})
        return x_grad, *_parameter_gradients(op, wanted, first, *args[:-1])
    return _widened(op, named)


def _widened(op: OpOverload, named: dict[str, Any]) -> Any:
    dtype = next(iter(named.values())).dtype
    result = op(*(x.float() if name in _ACTIVATIONS else x for name, x in named.items()))
    if isinstance(result, Tensor):
        return result.to(dtype)
    activations, *rest = result
    return None if activations is None else activations.to(dtype), *rest


def _only_cotangent_varies(grad: Tensor, *args: Any) -> bool:
    """As in ``jacrev``, on the CPU, with nothing that differentiates the call."""
    others = [arg for arg in args if isinstance(arg, Tensor)]
    return (
        layers.transforms() == ["Vmap"]
        and layers.vmap_sizes() != [0]
        and grad.is_cpu
        and bool(layers.batch_levels(grad))
        and not any(map(layers.batch_levels, others))
        and not plain_autograd_records(grad, *others)
    )


def _parameter_gradients(
    op: OpOverload,
    wanted: Sequence[bool],
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor | None]:
    """The CPU kernel sums each column by itself, in half precision. With the slices as more
    columns, it rounds just as it does in the loop."""
    (level,) = layers.batch_levels(grad)
    (size,), dim = layers.vmap_sizes(), x.dim() - len(shape)

    def as_columns(tensor: Tensor | None, dim: int) -> Tensor | None:
        if tensor is None:
            return None
        return Batched(*layers.unwrap(tensor, level), size).expand(dim).contiguous()

    columns = as_columns(grad, dim), as_columns(x, dim), [size, *shape]
    parameters = as_columns(weight, 0), as_columns(bias, 0)
    _, *found = op(*columns, mean, rstd, *parameters, [False, *wanted])
    return [None if sums is None else layers.wrap(sums, 0, level) for sums in found]
