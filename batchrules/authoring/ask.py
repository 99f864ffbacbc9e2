"""What a rule or a rewrite may ask about the call that it serves."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrules._torch import dispatcher, layers
from batchrules._torch.dispatcher import OpOverload
from batchrules._torch.layers import (
    allows_reverse_only_function,
    batch_levels,
    has_values,
    is_differentiated,
    records_grad,
    transforms,
    under_vmap,
)
from batchrules._torch.layers import is_autocast_on as under_autocast
from batchrules._torch.values import memory_of, write_count
from batchrules._torch.values import of_all_slices as all_values
from batchrules.core.agreement import agreed
from batchrules.core.ops import overloads
from batchrules.core.signature import signature

__all__ = [
    "agreed",
    "all_values",
    "allows_reverse_only_function",
    "autocast_composites",
    "backward_is_differentiated",
    "batch_levels",
    "beyond_one_reverse_pass",
    "derivative_order",
    "extremes",
    "has_tangent",
    "has_values",
    "is_constant",
    "is_differentiated",
    "memory_of",
    "plain_autograd_records",
    "records_grad",
    "tangent_is_differentiated",
    "transforms",
    "under_autocast",
    "under_vmap",
    "vmaps",
    "write_count",
    "writes",
]


class Vmap(NamedTuple):
    level: int
    batch_size: int
    randomness: str


def vmaps() -> list[Vmap]:
    """The active vmaps, outermost first."""
    settings = zip(layers.vmap_randomness().items(), layers.vmap_sizes(), strict=True)
    return [Vmap(level, size, randomness) for (level, randomness), size in settings]


def derivative_order(*tensors: Tensor | None) -> int:
    """How many of the active transforms differentiate: a call on ``tensors``, if any are given."""
    return len(_derivatives(*tensors))


def beyond_one_reverse_pass(*tensors: Tensor | None) -> bool:
    """Whether those transforms take a forward-mode derivative, or more than one reverse.

    A fused kernel whose only derivative is its backward kernel does not serve those.
    """
    is_one_pass = _derivatives() in ([], ["Grad"]) and not layers.in_forward_mode()
    return not is_one_pass and _derivatives(*tensors) not in ([], ["Grad"])


def has_tangent(*tensors: Tensor | None) -> bool:
    """Whether forward mode differentiates a call on these."""
    return layers.in_forward_mode() and "Jvp" in _derivatives(*tensors)


def is_constant(*tensors: Tensor | None) -> bool:
    """Whether no transform maps or differentiates a call on these."""
    is_mapped = any(batch_levels(tensor) for tensor in tensors if tensor is not None)
    return not (is_mapped or layers.derivatives(*tensors))


def backward_is_differentiated(saved: Tensor, *others: Tensor | None) -> bool:
    """Whether a transform differentiates the backward op that got this input of its forward.

    ``grad`` is still active while its own backward runs, and does not count; ``vjp`` has ended.
    Given the op's ``others`` tensors, a transform that concerns none of them does not count either.
    """
    is_own = layers.is_from_innermost_grad(saved)
    if derivative_order() <= is_own and not layers.in_forward_mode():
        return False
    levels = layers.derivatives(saved, *others).keys()
    return not others or bool(levels - {layers.current_level()} if is_own else levels)


def tangent_is_differentiated(*tensors: Tensor) -> bool:
    """Whether these have a tangent, which an outer transform or plain autograd differentiates."""
    if "Jvp" not in transforms():
        return False
    orders = _derivatives(*tensors)
    return "Jvp" in orders[1:] or ("Jvp" in orders and plain_autograd_records(*tensors))


def plain_autograd_records(*tensors: Tensor) -> bool:
    """Whether ``backward()``, outside all transforms, could later reach a call on these."""
    return torch.is_grad_enabled() and any(layers.plain(x).requires_grad for x in tensors)


def extremes(tensor: Tensor) -> tuple[Any, Any] | None:
    """The least and the greatest element over all vmaps; None if it is empty or being traced."""
    if not (has_values(tensor) and tensor.numel()):
        return None
    low, high = torch.aminmax(_unexpanded(tensor))
    if not batch_levels(tensor):
        return low.item(), high.item()
    lows, highs = all_values(low), all_values(high)
    return (min(lows), max(highs)) if lows else None


def writes(op: OpOverload) -> bool:
    """Whether ``op`` writes to one of its arguments."""
    return bool(signature(op).written)


def autocast_composites() -> list[OpOverload]:
    """The aten ops that autocast casts as a whole, although they are defined in other ops."""
    names = (name for name in dispatcher.autocast_op_names() if name.startswith("aten::"))
    ops = (op for name in names for op in overloads(name if "." in name else f"{name}.default"))
    return list(filter(dispatcher.is_composite, ops))


def _derivatives(*tensors: Tensor | None) -> list[str]:
    """Outermost first."""
    if tensors:
        return [kind for _, kind in sorted(layers.derivatives(*tensors).items())]
    return [transform for transform in transforms() if transform in ("Grad", "Jvp")]


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undo ``expand``: each dim of stride 0 gets size 1."""
    strides = tensor.stride()
    if all(stride != 0 for stride in strides):
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in strides)]
